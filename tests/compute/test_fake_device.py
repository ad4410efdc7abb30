"""Every method on a fake accelerator."""

import json
import sys
from functools import wraps

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from swarmfit import PSO, FuzzyCMeans, KMeans, PSOKMeans, minimize
from swarmfit.backends.torch.steps import TorchStep
from swarmfit.cli.train import main
from swarmfit.compute import process_state
from swarmfit.lightning import SwarmMixin
from swarmfit.tasks.base import Task

PARAMETRIZE_METHOD = pytest.mark.parametrize("method", [KMeans, FuzzyCMeans, PSOKMeans])
X = torch.tensor(make_blobs(200, 3, centers=4, random_state=0)[0]).float()


def allow_tf32():
    return process_state.override_attribute(torch.backends.mkldnn.matmul, "fp32_precision", "tf32")


def run_training(directory, overrides):
    """Run a small job from the command line, and return its metrics."""
    defaults = ["trials=2", "report=false", "baselines=false", "pso.particles=4"]
    main([*defaults, *overrides, f"hydra.run.dir={directory}"])
    return json.loads((directory / "results.json").read_text())["metrics"]


@pytest.fixture
def patch_trainer_device(monkeypatch, tmp_path):
    """Return a function that makes Lightning's CPU accelerator use a fake device."""

    def patch_device(fake_accelerator):
        monkeypatch.chdir(tmp_path)
        device = property(lambda _: fake_accelerator.device)
        monkeypatch.setattr(SingleDeviceStrategy, "root_device", device)
        monkeypatch.setattr(CPUAccelerator, "setup_device", lambda *_: None)
        monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)

    return patch_device


def test_fake_device_rejects_invalid_operations(mps):
    x = torch.full((2, 2), 1 + 2**-12).to(mps.device)
    with pytest.raises(TypeError, match="float64"):
        x.double()
    for operation in (lambda: x + torch.ones(2), lambda: x.median(0), lambda: x.cumsum(0)):
        with pytest.raises(AssertionError):
            operation()
    with allow_tf32():
        assert (x @ x).tolist() == [[2, 2]] * 2 and float(x.sum()) > 4 and mps.sync_count == 2


@PARAMETRIZE_METHOD
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("device_type", ["cuda", "mps"])
def test_clustering_matches_cpu(method, metric, device_type, request):
    expected = method(4, metric=metric).fit(X)
    device = request.getfixturevalue(device_type).device
    fitted = method(4, metric=metric).to(device).fit(X.to(device))
    assert {buffer.device for buffer in fitted.buffers()} == {device}
    assert_close(fitted.objective.cpu(), expected.objective, rtol=1e-4, atol=0)
    assert adjusted_rand_score(fitted.predict(X.to(device)).cpu(), expected.predict(X)) == 1
    distances = fitted.distances(X.to(device)).cpu(), expected.distances(X)
    assert_close(*(matrix.sort().values for matrix in distances), rtol=0, atol=1e-2)


@allow_tf32()
def test_tf32_does_not_change_labels(cuda):
    x = torch.rand(10_000, 2, generator=torch.Generator().manual_seed(0))
    fitted = KMeans(256, init=x[:256], max_iter=2).fit(x.to(cuda.device))
    nearest = torch.cdist(x.double(), fitted.centers[0].cpu().double()).argmin(1)
    assert fitted.predict(x.to(cuda.device)).cpu().equal(nearest)


@pytest.mark.parametrize("vectorise", [False, True])
def test_optimizer_needs_no_float64_and_syncs_only_between_steps(mps, vectorise):
    model, x = nn.Linear(3, 1).to(mps.device), X.to(mps.device)
    optimizer = PSO(model.parameters(), 8, vectorise=vectorise, bounds=(-2, 2), weight_decay=1e-3)

    def run_step(iterations):
        initial_count = mps.sync_count
        loss = optimizer.step(lambda: model(x).square().mean(), iterations=iterations)
        return mps.sync_count - initial_count, float(loss)

    _, first_loss = run_step(1)
    short_sync_count, _ = run_step(1)
    long_sync_count, last_loss = run_step(20)
    assert long_sync_count == short_sync_count and last_loss < first_loss


def test_minimize_needs_no_float64_and_never_syncs_in_an_iteration(mps):
    bounds = torch.full((3,), -5.0).to(mps.device), torch.full((3,), 5.0).to(mps.device)

    def run_minimize(iterations):
        initial_count = mps.sync_count
        result = minimize(lambda x: x.square().sum(1), bounds, iterations=iterations)
        return mps.sync_count - initial_count, result

    (short_sync_count, _), (long_sync_count, result) = run_minimize(2), run_minimize(40)
    assert long_sync_count == short_sync_count
    assert result.loss < 0.01 and result.position.device == mps.device


def test_mixin_needs_no_float64(mps, patch_trainer_device):
    class Net(SwarmMixin, pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch, _):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return PSO(self.parameters(), 8)

    patch_trainer_device(mps)
    net = Net()
    initial_loss = net.training_step(X, 0)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(accelerator="cpu", max_epochs=5, **options).fit(net, DataLoader(X, len(X)))
    assert net.training_step(X, 0) < initial_loss


@pytest.mark.parametrize(
    ("overrides", "iterations_key"),
    [
        ("method=fnn_pso pso.penalty=1", "pso.iterations"),
        ("method=fnn_pso loss=f1_macro pso.penalty=1 pso.batch_size=16", "pso.iterations"),
        ("method=fnn_adam adam.penalty=1", "adam.iterations"),
        ("method=kmeans", None),
        ("method=fcm clustering.m=2 clustering.tol=0", None),
        ("method=pso_kmeans", None),
    ],
)
def test_runs_match_cpu_and_never_sync_in_an_iteration(
    overrides, iterations_key, request, patch_trainer_device, monkeypatch, tmp_path
):
    def run_job(name, *extra_overrides):
        arguments = ["pso.iterations=20", *overrides.split(), *extra_overrides]
        return run_training(tmp_path / name, arguments)

    iteration_overrides = [f"{iterations_key}=20"] if iterations_key else []
    expected = run_job("cpu", *iteration_overrides)
    cuda = request.getfixturevalue("cuda")
    patch_trainer_device(cuda)
    sync_counts = []

    def record_syncs(function):
        @wraps(function)
        def call_and_record(*arguments, **options):
            initial_count, result = cuda.sync_count, function(*arguments, **options)
            sync_counts.append(cuda.sync_count - initial_count)
            return result

        return call_and_record

    if iterations_key:
        monkeypatch.setattr("swarmfit.tasks.supervised.CURVE_POINT_COUNT", 2)
        monkeypatch.setattr(Task, "training_step", record_syncs(Task.training_step))
    else:
        monkeypatch.setattr(
            TorchStep, "run_to_convergence", record_syncs(TorchStep.run_to_convergence)
        )
        iteration_overrides = ["clustering.max_iter=40"]
    actual = run_job("cuda", *iteration_overrides, "trainer.deterministic=true")
    assert actual["accuracy"]["mean"] == pytest.approx(expected["accuracy"]["mean"], abs=0.1)
    if iterations_key:  # Doubling the iterations per training step adds no synchronization.
        max_sync_count = max(sync_counts)
        run_job("longer", f"{iterations_key}=40")
        assert 0 < max_sync_count == max(sync_counts)
    else:  # 40 iterations include at most five convergence checks.
        assert 0 < max(sync_counts) <= 5


@pytest.mark.parametrize(
    "overrides", ["pso.topology=random pso.inertia=[0.4,0.9] pso.memory=true", "method=fnn_adam"]
)
def test_a_captured_function_reads_its_arguments_on_the_device(
    overrides, cuda, patch_trainer_device, monkeypatch, tmp_path
):
    """A CUDA graph would replay any number that the function read on the host unchanged."""
    sync_counts = []

    def capture_graph(function, device):
        def run_on_device(*arguments):
            initial_count = cuda.sync_count
            function(*(argument.to(device) for argument in arguments))
            sync_counts.append(cuda.sync_count - initial_count)

        return run_on_device

    def compute_log_losses(name):
        arguments = [
            f"{method}.{setting}"
            for method in ("pso", "adam")
            for setting in ("iterations=5", "batch_size=9", "penalty=1")
        ]
        return run_training(tmp_path / name, [*arguments, *overrides.split()])["log_loss"]["values"]

    patch_trainer_device(cuda)
    expected = compute_log_losses("eager")
    for module in "backends.torch.network", "network.adam":
        monkeypatch.setattr(f"swarmfit.{module}.capture_graph", capture_graph)
    assert compute_log_losses("captured") == pytest.approx(expected, rel=1e-5)
    assert sync_counts[1:] == [0] * 4  # The first call fills caches, and is never captured.
