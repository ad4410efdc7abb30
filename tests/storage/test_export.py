"""Exported models serve any batch size without swarmfit."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import swarmfit
from swarmfit.cli.train import main

BATCH_SIZES = 1, 7, 10_000
# onnxruntime has no build for Python 3.15, so `.ci/run` gives it an environment of its own.
ONNXRUNTIME_PYTHON = os.environ.get("ONNXRUNTIME_PYTHON")
SERVER_SCRIPT = """
import sys
sys.modules["swarmfit"] = None  # Importing it is now an error.
import numpy as np
for path in sys.argv[1:]:
    if path.endswith(".pt2"):
        import torch
        module = torch.export.load(path).module()
        predict = lambda x: module(torch.from_numpy(x)).numpy()
    else:
        import onnxruntime
        session = onnxruntime.InferenceSession(path)
        predict = lambda x: session.run(None, {"features": x})[0]
    x = np.load("x.npy")
    np.savez(path + ".npz", *(predict(x[:size]) for size in (1, 7, 10_000)))
"""
MODULE_SOURCE = """
from torch import nn
class Net(nn.Sequential):
    def __init__(self, features, outputs):
        hidden = nn.Linear(features, 5), nn.BatchNorm1d(5), nn.GELU()
        super().__init__(*hidden, nn.Linear(5, outputs))
"""
CASES = {  # The overrides, and the stored model's method that the export must match.
    "classifier": (["dataset.target=label"], "predict_proba"),
    "decision_rule": (["dataset.target=label", "loss=[[0,1],[9,0]]"], "predict"),
    "custom_module": (["dataset.target=label", "model._target_=my_net.Net"], "predict_proba"),
    "regression": (["dataset.target=level"], "predict"),
    "poisson": (["dataset.target=count", "task=regression"], "predict"),
    "kmeans": (["method=kmeans"], "predict"),
    "cosine": (["method=kmeans", "clustering.metric=cosine"], "predict"),
    "fuzzy": (["method=fcm"], "memberships"),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each case's stored model, and its expected outputs for the rows in `x.npy`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("export"))
        patch.syspath_prepend(directory)
        Path("my_net.py").write_text(MODULE_SOURCE)
        random = np.random.default_rng(0)
        x = random.normal([0, 5000, 0], [1, 100, 1], (10_000, 3)).astype(np.float32)
        targets = {"label": x[:, 0] > 0, "level": x.sum(1), "count": np.exp(x[:, 0]).round()}
        x[1, 0], x[2, 1], x[3, 2] = np.nan, -9999, 1e9
        np.save("x.npy", x)
        cases = {}
        for name, (overrides, method_name) in CASES.items():
            target = overrides[0].partition("=")[2]
            header, y = f"a,b,c,{target}", targets.get(target, targets["label"])
            np.savetxt(f"{name}.csv", np.c_[x, y][:200], "%.9g", ",", header=header, comments="")
            settings = ["trials=2", "pso.iterations=10", "report=false", "baselines=false"]
            if target not in targets:
                settings += ["dataset.drop=3", "dataset.target=null", "clusters=3"]
            main([f"dataset.path={name}.csv", *settings, *overrides, f"hydra.run.dir={name}"])
            model = swarmfit.load(name, trust_code=True)
            cases[name] = model, getattr(model, method_name)(x).astype(float)
        return directory, cases


def assert_outputs_match(actual, expected, name):
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("suffix", "python"),
    [(".pt2", sys.executable), (".onnx", ONNXRUNTIME_PYTHON)],
    ids=["pt2", "onnx"],
)
def test_exports_predict_like_the_stored_model(models, suffix, python):
    if python is None:
        pytest.skip("set ONNXRUNTIME_PYTHON to an interpreter that has onnxruntime")
    directory, cases = models
    for name, (model, _) in cases.items():
        model.export(directory / f"{name}{suffix}", labels=name == "decision_rule")
    command = [python, "-I", "-c", SERVER_SCRIPT, *(name + suffix for name in cases)]
    subprocess.run(command, cwd=directory, check=True)
    for name, (_, expected) in cases.items():
        outputs = np.load(directory / f"{name}{suffix}.npz").values()
        for size, actual in zip(BATCH_SIZES, outputs, strict=True):
            assert_outputs_match(actual, expected[:size], name)


@pytest.mark.parametrize("name", ["classifier", "regression", "fuzzy"])
def test_a_trace_generalizes_to_other_batch_sizes(models, name):
    directory, cases = models
    x, (model, expected) = torch.from_numpy(np.load(directory / "x.npy")), cases[name]
    for module in model.to_module(), model:
        shapes = ({0: torch.export.Dim("rows")},)
        traced = torch.export.export(module, (x[4:7].double(),), dynamic_shapes=shapes).module()
        assert_outputs_match(traced(x.double()).numpy(), expected, name)


def test_invalid_export_arguments_write_nothing(models):
    model, _ = models[1]["regression"]
    with pytest.raises(swarmfit.InputError, match=r"one of \.pt2, \.onnx; got '\.pt'"):
        model.export("model.pt")
    with pytest.raises(swarmfit.InputError, match="labels requires a classification model"):
        model.export("model.pt2", labels=True)
    with pytest.raises(swarmfit.InputError, match="Cannot write"):
        model.export("absent/model.pt2")
    assert not list(Path().iterdir())
