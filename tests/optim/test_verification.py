"""Vectorised losses are rejected for a real difference, and accepted for a rounding difference."""

from math import inf, nan

import pytest
import torch
from torch import nn
from torch.nn import functional

from swarmfit import PSO, SwarmfitWarning
from swarmfit.optim.evaluators import SequentialEvaluator, VmapEvaluator
from swarmfit.optim.scoring import ClosureCache

pytestmark = pytest.mark.filterwarnings("error::swarmfit.SwarmfitWarning")


@torch.no_grad()
def evaluate_particles(evaluator_class, closure, parameters, stacks):
    evaluator = evaluator_class(closure, parameters, ClosureCache())
    evaluator.compute_initial_loss()
    return evaluator.compute_losses(stacks)


@pytest.mark.parametrize("is_discontinuous", [False, True])
@pytest.mark.parametrize("penalty", [0.02, 100, inf, nan])
def test_difference_in_one_particle_is_rejected(call_untraced, penalty, is_discontinuous):
    x, stack = torch.zeros(1, requires_grad=True), torch.arange(7.0)[:, None] + 0.5

    def closure():
        loss = (x.floor() if is_discontinuous else x).square().sum()
        return loss + call_untraced(lambda x: torch.where(x[0] > 6, penalty, 0), x)

    with pytest.warns(SwarmfitWarning, match="losses differ"):
        losses = evaluate_particles(VmapEvaluator, closure, [x], [stack])
    expected = evaluate_particles(SequentialEvaluator, closure, [x], [stack])
    torch.testing.assert_close(losses, expected, rtol=0, atol=0, equal_nan=True)


def test_difference_only_at_best_particle_is_rejected(call_untraced):
    x = torch.zeros(1, requires_grad=True)
    optimizer = PSO([x], vectorise=True, inertia=1, cognitive=2, social=2, clamp=3)

    def closure():
        # The unstable swarm passes through this interval, but does not remain in it.
        return (x - 1).abs().sum() + call_untraced(lambda x: ((x - 1).abs() < 0.01).sum(), x)

    with pytest.warns(SwarmfitWarning, match="losses differ"):
        optimizer.step(closure, iterations=100)
    assert optimizer.step(closure, iterations=20) < 0.1


@pytest.mark.parametrize("loss_name", ["error rate", "sign activation", "saturated tanh"])
def test_rounding_flips_are_accepted(loss_name):
    model, stack = nn.Linear(64, 2, bias=False), torch.randn(7, 2, 64)
    # Each particle has 20 rows that are orthogonal to its weights, up to rounding.
    basis = torch.linalg.qr(stack.double().mT).Q
    rows = torch.randn(7, 20, 64).double()
    x = (rows - rows @ basis @ basis.mT).flatten(0, 1).float()
    y = torch.randint(2, (len(x),))
    if loss_name == "saturated tanh":
        x = 2 * torch.randn(2000, 64)

    def closure():
        if loss_name == "sign activation":
            return functional.cross_entropy(model(x).sign(), y)
        if loss_name == "saturated tanh":
            return (model(x).tanh().argmax(1) != 0).float().mean()
        return (model(x).argmax(1) != y).float().mean()

    losses, expected = (
        evaluate_particles(evaluator_class, closure, [model.weight], [stack])
        for evaluator_class in (VmapEvaluator, SequentialEvaluator)
    )
    if losses.allclose(expected, rtol=1e-4):
        pytest.skip("both paths round identically on this CPU")
    torch.testing.assert_close(losses, expected, rtol=0, atol=0.1)


def test_sign_network_stays_vectorised_on_error_rate():
    hidden_layer, output_layer, x = nn.Linear(8, 16), nn.Linear(16, 3), torch.randn(2000, 8)
    y, calls = x[:, :3].argmax(1), []
    optimizer = PSO([*hidden_layer.parameters(), *output_layer.parameters()], vectorise=True)

    def closure():
        calls.append(1)
        return (output_layer(hidden_layer(x).sign()).argmax(1) != y).float().mean()

    losses = [optimizer.step(closure) for _ in range(60)]
    assert losses[-1] < losses[0]
    assert len(calls) < 60 * 5
