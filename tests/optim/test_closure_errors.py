"""A closure's error propagates once and unchanged. Only a vmap failure causes the fallback."""

import pytest
import torch
from torch import nn

from swarmfit import PSO, SwarmfitWarning
from swarmfit.optim.vmap.mlp_fusion import FusedMLP

pytestmark = pytest.mark.filterwarnings("error::swarmfit.SwarmfitWarning")


@pytest.fixture(params=[False, True], ids=["sequential", "vectorised"])
def vectorise(request):
    return request.param


@pytest.mark.parametrize("error_type", [RuntimeError, NotImplementedError, ValueError])
@pytest.mark.parametrize("failing_call", [1, 3])
def test_transient_closure_error_propagates_without_retry(vectorise, error_type, failing_call):
    x, error, call_count = torch.ones(2, requires_grad=True), error_type("simulator failed"), 0

    def closure():
        nonlocal call_count
        call_count += 1
        if call_count == failing_call:
            raise error
        return x.square().sum()

    with pytest.raises(error_type) as raised:
        PSO([x], 8, vectorise=vectorise).step(closure)
    assert raised.value is error
    assert error.__context__ is None
    assert call_count == failing_call


def test_torch_error_in_closure_propagates_without_retry(vectorise):
    x, calls = torch.ones(2, requires_grad=True), []
    with pytest.raises(RuntimeError, match="must match the size") as raised:
        PSO([x], vectorise=vectorise).step(lambda: calls.append(1) or x + torch.ones(3))
    assert (raised.type, len(calls)) == (RuntimeError, 1)


def test_error_for_one_particle_does_not_warn_or_disable_vectorising():
    x, offset, calls = torch.ones(1, 1, requires_grad=True), torch.zeros(()), []
    optimizer = PSO([x], vectorise=True, spread=10)

    def closure():
        calls.append(1)
        return torch.linalg.cholesky(x + offset).sum()

    with pytest.raises(torch.linalg.LinAlgError) as raised:
        optimizer.step(closure)
    assert raised.value.__context__ is None
    offset += 1e4
    optimizer.step(closure)
    calls.clear()
    optimizer.step(closure)
    assert len(calls) <= 3


def test_error_that_closure_handles_causes_fallback():
    x = torch.ones(1, 1, requires_grad=True)

    def closure():
        try:
            return torch.linalg.cholesky(x).sum()
        except torch.linalg.LinAlgError:
            return torch.inf

    with pytest.warns(SwarmfitWarning, match="one by one"):
        assert PSO([x], vectorise=True, spread=10).step(closure, iterations=5) < 1


def test_backend_error_does_not_cause_fallback(monkeypatch):
    def raise_error(*_):
        raise RuntimeError("kernel failed")

    monkeypatch.setattr(FusedMLP, "compute_results", raise_error)
    model, x = nn.Linear(2, 1), torch.ones(3, 2)
    with pytest.raises(RuntimeError, match="kernel failed"):
        PSO(model.parameters(), vectorise=True).step(lambda: model(x).sum())


@pytest.mark.parametrize(
    "use_autograd",
    [
        lambda loss, x: loss.backward(),
        lambda loss, x: torch.autograd.backward(loss),
        lambda loss, x: torch.autograd.grad(loss, x),
        lambda loss, x: loss.retain_grad(),
        lambda loss, x: loss.register_hook(print),
    ],
)
def test_autograd_call_enables_gradients(use_autograd):
    x = torch.ones(2, requires_grad=True)

    def closure():
        use_autograd(loss := x.square().sum(), x)
        return loss

    assert PSO([x], 8).step(closure, iterations=3) < 2


def test_invalid_backward_call_raises_torch_error(vectorise):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="only for scalar outputs") as raised:
        PSO([x], vectorise=vectorise).step(lambda: x.square().backward())
    assert (raised.type, raised.value.__context__) == (RuntimeError, None)
