"""Capturing and replaying CUDA graphs. These need a GPU."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from swarmfit import KMeans
from swarmfit.backends.torch import graphs
from swarmfit.data.batches import TrainingSet, TrialSubset
from swarmfit.models import FeedForward
from swarmfit.network.adam import AdamTrainer
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.losses import resolve_loss
from swarmfit.network.training import PSOTrainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def compute_hinge_loss(outputs, target):
    return (1 - outputs.gather(1, target[:, None])).clamp(min=0).mean()


def compute_loss_on_host(outputs, target):
    return float(compute_hinge_loss(outputs, target).cpu())


def make_problem(module, loss):
    x = torch.randn(90, 4, generator=torch.Generator().manual_seed(0)).double().cuda()
    training_set = TrainingSet(TrialSubset(x, x[:, :3].argmax(1), np.ones((2, 90), bool)), 3)
    return Ensemble(module.requires_grad_(), 2).cuda(), training_set, resolve_loss(loss, 3)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("batch_size", [None, 16])
@pytest.mark.parametrize(
    ("module", "loss", "is_capturable"),
    [
        (FeedForward(4, 3), "auto", True),
        (FeedForward(4, 3), [[0, 1, 2], [3, 0, 1], [1, 1, 0]], True),
        (nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 3)), "auto", True),
        (FeedForward(4, 3), compute_hinge_loss, True),
        (FeedForward(4, 3), compute_loss_on_host, False),
    ],
)
def test_replayed_iterations_equal_eager_iterations(
    backend, batch_size, module, loss, is_capturable, monkeypatch
):
    monkeypatch.setenv("SWARMFIT_BACKEND", backend)
    settings = {
        "particles": 5,
        "penalty": 1,
        "warm_up": 0,
        "batch_size": batch_size,
        "memory": True,
    }

    def run_training():
        trainer = PSOTrainer(*make_problem(module, loss), settings | {"iterations": 60})
        trainer.select_hyperparameters()
        for _ in range(5):
            trainer.run_iterations(4)
        torch.cuda.set_sync_debug_mode("error" if is_capturable else "default")
        try:
            trainer.run_iterations(40)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return trainer.swarm.state_dict(), bool(trainer.objective.network._loop.run.graphs)

    replayed, was_captured = run_training()
    monkeypatch.setattr(graphs, "MAX_EAGER_CALLS", 0)
    eager, eager_was_captured = run_training()
    assert (was_captured, eager_was_captured) == (is_capturable, False)
    assert_close(replayed, eager, rtol=0, atol=0)


@pytest.mark.parametrize("batch_size", [None, 16])
def test_replayed_gradients_equal_eager_gradients(batch_size, monkeypatch):
    def run_training():
        trainer = AdamTrainer(*make_problem(FeedForward(4, 3), "auto"), {"batch_size": batch_size})
        trainer.run_iterations(range(20))
        return trainer.ensemble.weights, bool(trainer._compute_gradient.graphs)

    replayed, was_captured = run_training()
    monkeypatch.setattr(graphs, "MAX_EAGER_CALLS", 0)
    assert was_captured and replayed.equal(run_training()[0])


def test_failed_capture_falls_back_to_eager_calls():
    total = torch.zeros(1, device="cuda")

    def increment_total():
        total.add_(1)
        torch.cuda.synchronize()  # Torch's synchronization check does not report this call.

    function = graphs.capture_graph(increment_total, total.device)
    for _ in range(5):
        function()
    assert total.item() == 5 and not function.graphs
    assert torch.rand(3, device="cuda").isfinite().all()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_repeated_fits_retain_no_memory(backend, monkeypatch):
    monkeypatch.setenv("SWARMFIT_BACKEND", backend)
    x, reserved = torch.randn(5000, 8, device="cuda"), []
    for seed in range(12):
        KMeans(5, seed=seed).fit(x)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[3]
