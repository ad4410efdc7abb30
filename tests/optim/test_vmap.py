"""Vectorised losses equal those that the closure computes for each particle."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from swarmfit import PSO, SwarmfitWarning
from swarmfit.compute import thread_pool
from swarmfit.optim.vmap.mlp_fusion import FusedMLP
from swarmfit.optim.vmap.tracer import Tracer


class ResidualMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 3), nn.Linear(3, 3)

    def forward(self, x):
        hidden = self.first(x).relu()
        return (self.second(hidden) + hidden).view(-1).view(len(x), 3)


def create_mlp(*hidden_layers, output_count=3, bias=True):
    return nn.Sequential(nn.Linear(4, 6, bias), *hidden_layers, nn.Linear(6, output_count, bias))


def create_mlp_with_frozen_bias():
    model = create_mlp(nn.Tanh())
    model[0].bias.requires_grad_(False)
    return model


FUSED_MODELS = {  # These are fused into one backend call.
    "linear": lambda: nn.Linear(4, 3),
    "tanh": lambda: create_mlp(nn.Tanh()),
    "two classes": lambda: create_mlp(nn.Sigmoid(), output_count=2),
    "deep": lambda: create_mlp(nn.ReLU(inplace=True), nn.Linear(6, 6), nn.ReLU(), bias=False),
    "mixed": lambda: create_mlp(nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.ReLU()),
    "smooth activations": lambda: create_mlp(
        nn.GELU(), nn.Linear(6, 6), nn.Softplus(), nn.Linear(6, 6), nn.ELU()
    ),
    "frozen bias": create_mlp_with_frozen_bias,
    "eval dropout": lambda: create_mlp(nn.ReLU(), nn.Dropout()).eval(),
}
UNFUSED_MODELS = {
    "elu": lambda: create_mlp(nn.Tanh(), nn.Linear(6, 6), nn.ELU(), nn.Tanh()),
    "custom slope": lambda: create_mlp(nn.LeakyReLU(0.5)),
    "custom beta": lambda: create_mlp(nn.Softplus(9)),
    "residual": ResidualMLP,
    "norms": lambda: create_mlp(nn.BatchNorm1d(6), nn.GELU(), nn.Dropout(), nn.LayerNorm(6)),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)).eval(),
    "grouped": lambda: nn.Sequential(
        *(nn.Unflatten(1, (4, 1, 1)), nn.Conv2d(4, 6, 3, 2, 2, groups=2, bias=False), nn.ReLU()),
        *(nn.Conv2d(6, 6, 1, groups=3).requires_grad_(False), nn.Conv2d(6, 3, 2), nn.Flatten()),
    ),
    "convolution": lambda: nn.Sequential(
        *(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 4, 2, padding=1), nn.ReLU()),
        *(nn.Conv2d(4, 3, 2), nn.MaxPool2d(2), nn.Flatten()),
    ),
}
LOSSES = {
    "cross entropy": functional.cross_entropy,
    "smoothed": lambda logits, y: functional.cross_entropy(logits, y, label_smoothing=0.2),
    "ignored rows": lambda logits, y: functional.cross_entropy(logits, y, ignore_index=0),
    "error rate": lambda logits, y: (logits.argmax(1) != y).float().mean(),
    "two terms": lambda logits, y: functional.cross_entropy(logits, y) / 2 + logits.square().mean(),
}


def compute_best_losses(model, closure, vectorise):
    """Return the personal best losses after one step, and restore the model's state."""
    initial_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = PSO(model.parameters(), 9, vectorise=vectorise, inertia=0, social=0)
    torch.manual_seed(1)
    optimizer.step(closure)
    model.load_state_dict(initial_state)
    return optimizer.swarms[0].best_loss


@pytest.mark.filterwarnings("error::swarmfit.SwarmfitWarning")
@pytest.mark.parametrize("loss_name", LOSSES)
@pytest.mark.parametrize("name", FUSED_MODELS | UNFUSED_MODELS)
def test_vectorised_losses_match_sequential_losses(name, loss_name, device, monkeypatch):
    monkeypatch.setattr(thread_pool, "CPU_BLOCK_BYTES", 1000)
    model = (FUSED_MODELS | UNFUSED_MODELS)[name]().to(device)
    x, y = torch.randn(40, 4, device=device), torch.randint(2, (40,), device=device)

    def closure():
        rows = torch.randint(40, (30,))
        return LOSSES[loss_name](model(x[rows]), y[rows])

    torch.testing.assert_close(
        compute_best_losses(model, closure, True),
        compute_best_losses(model, closure, False),
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.parametrize("name", FUSED_MODELS)
def test_mlp_and_cross_entropy_are_fully_fused(name):
    model = FUSED_MODELS[name]()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with Tracer(parameters, {}) as tracer:
        functional.cross_entropy(model(torch.randn(2, 4)), torch.tensor([0, 1]))
    assert len(FusedMLP.from_leading_calls(tracer.calls).calls) == len(tracer.calls)


def test_closure_runs_twice_per_step_after_first_step():
    x, calls = torch.ones(3, requires_grad=True), []
    optimizer = PSO([x], vectorise=True)
    for _ in range(2):
        calls.clear()
        optimizer.step(lambda: calls.append(1) or x.square().sum())
    assert len(calls) == 2


@pytest.mark.parametrize("operation", ["item", "branch", "numpy", "untraced"])
def test_unsupported_operation_falls_back_with_one_warning(operation, call_untraced):
    model, x = create_mlp(nn.Tanh()), torch.randn(20, 4)
    closure = {
        "item": lambda: model(x).square().mean().item(),
        "branch": lambda: model(x).mean() if model(x).mean() > 0 else model(x).std(),
        "numpy": lambda: model(x).detach().numpy().std(),
        "untraced": lambda: model[1:](call_untraced(model[0], x)).square().mean(),
    }[operation]
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        assert torch.equal(
            compute_best_losses(model, closure, True), compute_best_losses(model, closure, False)
        )
    assert [warning.category for warning in caught_warnings] == [SwarmfitWarning]
