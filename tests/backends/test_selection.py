"""Backend selection, and the fallback to torch when a backend fails."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

from swarmfit import InputError, KMeans, SwarmfitWarning
from swarmfit.backends import select_backend
from swarmfit.backends.fallback import FAILED_DEVICES

FIT_SCRIPT = """
import sys, torch, swarmfit
from swarmfit.backends import select_backend
x = torch.arange(8.0).view(4, 2)
objectives = [swarmfit.KMeans(2, init=x[1:3]).fit(x).objective.item() for _ in range(2)]
print(select_backend(x).name, objectives, "swarmfit.backends.triton.points" in sys.modules)
"""


def run_fit(setup="", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-W", "always::UserWarning", "-c", setup + FIT_SCRIPT]
    return subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, check=True
    )


def test_default_backend_depends_on_device_and_dtype(device):
    expected = "numba" if device.type == "cpu" else "triton"
    assert select_backend(torch.zeros(1, device=device)).name == expected
    assert select_backend(torch.zeros(1, device=device).bfloat16()).name == "torch"
    assert select_backend(torch.zeros(1, device="meta")).name == "torch"


def test_unknown_backend_name_is_rejected(monkeypatch):
    monkeypatch.setenv("SWARMFIT_BACKEND", "tritn")
    with pytest.raises(InputError, match=r"SWARMFIT_BACKEND must be .* Did you mean triton"):
        select_backend(torch.zeros(1))


def test_cpu_fit_does_not_import_triton():
    assert run_fit().stdout == "numba [8.0, 8.0] False\n"


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("", "TRITON_INTERPRET=1"),
        ("import sys; sys.modules['triton'] = None", "ModuleNotFoundError"),
    ],
)
def test_unavailable_requested_backend_warns_once(setup, reason):
    process = run_fit(setup, SWARMFIT_BACKEND="triton")
    assert process.stdout.startswith("torch [8.0, 8.0]")
    assert (
        process.stderr.count("The triton backend failed on cpu") == 1 and reason in process.stderr
    )


def fail_to_launch(*arguments, **constants):
    raise RuntimeError("out of resource: shared memory")


def return_zeros(x, centers, labels):
    return x.new_zeros(labels.shape)


@pytest.mark.parametrize(
    ("name", "replacement", "reason"),
    [
        ("assignment.launch_kernel", fail_to_launch, "shared memory"),
        ("cluster_sums.launch_kernel", fail_to_launch, "shared memory"),
        ("distances.compute_assigned_distances", return_zeros, "differs from torch"),
    ],
)
def test_clustering_falls_back_after_kernel_failure(
    triton_target, name, replacement, reason, monkeypatch
):
    monkeypatch.setattr("swarmfit.backends.triton.verification._CHECKED", set())
    monkeypatch.setattr(f"swarmfit.backends.triton.{name}", replacement)
    x = torch.arange(8.0, device=triton_target.device).view(4, 2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        models = [KMeans(2, init=x[1:3]).fit(x) for _ in range(2)]
    assert [warning.category for warning in caught] == [SwarmfitWarning]
    assert reason in str(caught[0].message) and select_backend(x).name == "torch"
    for model in models:
        assert_close(model.centers.cpu(), torch.tensor([[[1.0, 2], [5, 6]]]))
    FAILED_DEVICES.clear()


@pytest.mark.parametrize("module", ["swarm", "network", "batches"])
def test_run_falls_back_after_kernel_failure(triton_target, train, module, monkeypatch):
    monkeypatch.setattr("swarmfit.backends.triton.verification._CHECKED", set())
    monkeypatch.setattr(f"swarmfit.backends.triton.{module}.launch_kernel", fail_to_launch)
    overrides = (
        "trials=2",
        "pso.particles=3",
        "pso.iterations=4",
        "pso.penalty=1",
        "pso.batch_size=9",
    )
    results = train(triton_target, "run", *overrides)
    assert results["backend"] == "torch" and len(results["warnings"]) == 1
    with triton_target.use_reference():
        expected = train(triton_target, "reference", *overrides)
    actual, expected = (run["metrics"]["gbest_loss"]["values"] for run in (results, expected))
    assert actual == pytest.approx(expected, rel=1e-4)
    FAILED_DEVICES.clear()
