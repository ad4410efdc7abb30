"""Stored runs of earlier formats load, predict and resume. Invalid files are rejected."""

import shutil
from math import nan
from pathlib import Path

import pandas as pd
import pytest
import torch

import swarmfit
from swarmfit.cli import report
from swarmfit.cli.train import main
from swarmfit.errors import InputError
from swarmfit.storage.serialization import load_archive

STORED_RUNS = Path(__file__).parents[1] / "runs" / "stored"
# The second row has an outlier and a missing value.
IRIS_ROWS = [[5.7, 2.7, 4, 1.2], [5, 1e6, 1.4, nan]]


def test_corrupt_newer_and_unsafe_models_are_rejected():
    model_bytes, path = (STORED_RUNS / "networks/model.pt").read_bytes(), Path("model.pt")
    weights = swarmfit.load(STORED_RUNS / "networks").ensemble.weights.numpy().tobytes()
    for corrupt_bytes in (b"", model_bytes[:-99], model_bytes.replace(weights, weights[::-1])):
        path.write_bytes(corrupt_bytes)
        with pytest.raises(InputError, match="corrupt"):
            swarmfit.load(path)
    for content, message in (({"format": 99}, "Upgrade"), ({"code": Path()}, "other than tensors")):
        torch.save(content, path)
        with pytest.raises(InputError, match=message):
            swarmfit.load(path)


def test_format_1_predictions_are_unchanged():
    probabilities = swarmfit.load(STORED_RUNS / "networks").predict_proba(IRIS_ROWS)
    expected = [0.03792184, 0.93399721, 0.90692556, 0.05232171]
    assert probabilities[:, :2].ravel() == pytest.approx(expected, 1e-5)
    predictions = swarmfit.load(STORED_RUNS / "regression").predict([[0.5, -1], [900, nan]])
    assert predictions == pytest.approx([58.35298143, 7160.21430851])


def test_format_2_predictions_are_unchanged():
    probabilities = swarmfit.load(STORED_RUNS / "format2/networks").predict_proba(IRIS_ROWS)
    expected = [0.00150466, 0.995621, 0.999358, 0.00043726]
    assert probabilities[:, :2].ravel() == pytest.approx(expected, 1e-4)
    rows = pd.DataFrame({"size": [0.5, 9], "kind": ["a", "b"]})
    predictions = swarmfit.load(STORED_RUNS / "format2/regression").predict(rows)
    assert predictions == pytest.approx([115.5368, 5260.887], 1e-5)


def test_format_2_sweep_resumes(load_run):
    shutil.copytree(STORED_RUNS / "format2/sweep", "sweep")
    run_directory = Path("sweep/1_iris_fcm_default")
    expected = load_run(run_directory).scores["objective"]
    for file_name in ("results.json", "last.ckpt"):
        (run_directory / file_name).unlink()
    main(["resume=sweep"])
    assert load_run(run_directory).scores["objective"] == pytest.approx(expected, 1e-4)


def test_format_1_checkpoint_resumes_training(load_run):
    run_directory = Path(shutil.copytree(STORED_RUNS / "networks", "run"))
    stored_run = load_run(run_directory)
    (run_directory / "results.json").unlink()
    checkpoint = load_archive(run_directory / "last.ckpt")
    checkpoint["progress"]["total"] = 400  # Simulate an interrupted run.
    torch.save(checkpoint, run_directory / "last.ckpt")
    main(["resume=run"])
    resumed_run = load_run(run_directory)
    assert resumed_run.scores["iterations"] == [400, 400]
    assert resumed_run.get_mean("gbest_loss") < stored_run.get_mean("gbest_loss")


@pytest.mark.parametrize("name", ["networks", "clusters", "format2/networks", "format2/clusters"])
def test_stored_run_supports_predict_report_and_resume(name, load_run):
    run_directory = Path(shutil.copytree(STORED_RUNS / name, name))
    rows = [[5.0, 3.5, 1.4, 0.2], [5.7, 2.7, 4.0, 1.2], [7.2, 3.1, 6.1, 2.2]]
    assert list(swarmfit.load(run_directory).predict(rows)) == ["setosa", "versicolor", "virginica"]
    report.main([name])
    assert "versicolor" in (run_directory / "report.html").read_text()

    expected = load_run(run_directory).scores["accuracy"]
    (run_directory / "results.json").unlink()
    main([f"resume={name}"])  # Recomputes the results from the checkpoint.
    assert load_run(run_directory).scores["accuracy"] == pytest.approx(expected)
