"""`swarmfit.train`, and the config that it shares with the command line."""

import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import pandas as pd
import pytest
import torch

import swarmfit

QUICK = {"trials": 3, "pso": {"iterations": 30}, "report": False}


def test_a_path_and_a_dataframe_give_the_command_lines_run(train, write_plants):
    write_plants(path := Path("my plants, ${1}.csv"))
    expected = train(f"dataset.path={path}", "model.hidden=[4,3]")
    for data in path, pd.read_csv(path):
        result = swarmfit.train(data, "species", model={"hidden": (4, 3)}, **QUICK)
        assert {name: list(values) for name, values in result.metrics.items()} == expected.scores
        assert set(result.model.predict(data)) == {"oak", "élm"}
    assert len(list(Path("outputs").iterdir())) == 2 and result.output_directory.is_dir()

    (result.output_directory / "results.json").unlink()
    with pytest.raises(swarmfit.InputError, match="Pass it again"):
        swarmfit.train(resume=result.output_directory)
    resumed = swarmfit.train(data, resume=result.output_directory)
    assert list(resumed.metrics["log_loss"]) == expected.scores["log_loss"]


def test_groups_classes_and_arrays_are_accepted():
    x = np.random.default_rng(0).normal(size=(60, 2))
    result = swarmfit.train(
        (x, x[:, 0] > 0),
        method="fnn_adam",
        trials=2,
        output_directory="run",
        model={"_target_": torch.nn.Linear},
        callbacks="early_stopping",
        logger=["csv"],
    )
    assert result.metrics["accuracy"].min() > 0.85 and Path("run/report.html").exists()
    assert "val_loss" in Path("run/csv/version_0/metrics.csv").read_text()


def test_a_categorical_column_of_numbers_stays_categorical():
    frame = pd.DataFrame({"code": pd.Categorical([1, 2, 3] * 9), "y": list("abc") * 9})
    assert swarmfit.train(frame, **QUICK).model.schema.columns[0].kind == "category"


def test_a_running_hydra_application_is_not_affected():
    Path("app").mkdir()
    Path("app/settings.yaml").write_text("size: 3")
    with hydra.initialize_config_dir(str(Path("app").absolute()), version_base="1.3"):
        assert swarmfit.train("iris", method="kmeans", report=False).metrics["sse"].shape == (10,)
        assert hydra.compose("settings").size == 3


def test_an_experiment_file_serves_both_interfaces(train):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/small.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /dataset: sonar\n  - override /method: fcm\n"
        "size: 4\nclusters: ${size}\n"
    )
    run, result = train("+experiment=small"), swarmfit.train(experiment="small", **QUICK)
    assert (run.results["dataset"], run.results["config"]["clusters"]) == ("sonar", 4)
    assert list(result.metrics["sse"]) == run.scores["sse"]


@pytest.mark.parametrize(
    ("key", "suggestion"),
    [
        ("trails", "trials"),
        ("pso.particle", "pso.particles"),
        ("adam.learningrate", "adam.learning_rate"),
        ("clustering.maxiter", "clustering.max_iter"),
        ("dataset.targt", "dataset.target"),
        ("split.fold", "split.folds"),
    ],
)
def test_a_key_that_nothing_reads_is_an_error(train, key, suggestion):
    message = rf"Unknown key {key};.*Did you mean {suggestion}\?"
    with pytest.raises(SystemExit, match=message):
        train(f"+{key}=1")
    with pytest.raises(swarmfit.InputError, match=message):
        swarmfit.train("iris", **{key: 1})


def test_a_value_that_cannot_be_stored_is_refused():
    with pytest.raises(swarmfit.InputError, match="top level of a module"):
        swarmfit.train("iris", loss=lambda outputs, y: outputs.sum())


def test_first_call_in_a_process_names_its_own_output_directory():
    script = "import swarmfit; swarmfit.train('iris', method='kmeans', trials=1, report=False)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(list(Path().glob("outputs/*_iris_kmeans/results.json"))) == 1
