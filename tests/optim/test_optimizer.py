"""The optimizer's contract. `create_optimizer` runs a test with and without vectorising."""

import gc
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from fractions import Fraction
from functools import partial
from math import inf, nan

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import ListConfig
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

import swarmfit
from swarmfit import InputError

pytestmark = pytest.mark.filterwarnings("error::swarmfit.SwarmfitWarning")
# `recwarn` records the fallback warning, which then does not raise.
allow_fallback = pytest.mark.usefixtures("recwarn")


@pytest.fixture(params=[False, True], ids=["sequential", "vectorised"])
def create_optimizer(request):
    return partial(swarmfit.PSO, particles=16, vectorise=request.param)


def create_problem(*hidden_layers, device="cpu"):
    """Return an MLP and a closure for its loss on labels that are not linearly separable."""
    model = nn.Sequential(nn.Linear(3, 8), *hidden_layers, nn.Tanh(), nn.Linear(8, 2)).to(device)
    x = torch.randn(64, 3, device=device)
    y = (x[:, 0] * x[:, 1] > 0).long()
    return model, lambda model=model: cross_entropy(model(x), y)


def flatten_weights(model):
    return parameters_to_vector(model.parameters()).detach()


def run_steps(optimizer, closure, step_count):
    return [optimizer.step(closure).item() for _ in range(step_count)]


def create_parameter(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def test_defaults_train_untrained_network(device):
    model, closure = create_problem(device=device)
    assert swarmfit.PSO(model.parameters(), vectorise=True).step(closure, iterations=150) < 0.1


def test_step_returns_model_loss_and_never_increases_it(create_optimizer, device):
    model, closure = create_problem(device=device)
    optimizer, losses = create_optimizer(model.parameters()), [closure().item()]
    for _ in range(25):  # More than VERIFICATION_INTERVAL.
        losses.append(optimizer.step(closure).item())
        assert closure().item() == losses[-1] <= losses[-2]
    assert losses[-1] < losses[0] - 0.02


@pytest.mark.parametrize("settings", [{}, {"memory": False, "topology": "elite"}])
def test_fine_tuning_never_increases_loss(create_optimizer, settings):
    model, closure = create_problem()
    adam = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(40):
        adam.zero_grad()
        closure().backward()
        adam.step()
    initial_loss = closure().item()
    losses = run_steps(create_optimizer(model.parameters(), **settings), closure, 30)
    assert max(losses) <= initial_loss
    assert settings or losses[-1] < 0.9 * initial_loss


def test_optimal_initial_weights_are_kept(create_optimizer):
    x = create_parameter(3.0, -2.0)
    assert (
        run_steps(create_optimizer([x]), lambda: (x - torch.tensor([3, -2])).abs().sum(), 5)
        == [0] * 5
    )


@pytest.mark.parametrize(("start", "optimum"), [(0, 1000), (1e6, 3e6), (1e-6, -2e-6), (0, 1e-4)])
def test_defaults_converge_at_any_scale(start, optimum):
    x = create_parameter(*[start] * 3)
    swarmfit.PSO([x], vectorise=True).step(lambda: (x - optimum).square().sum(), iterations=200)
    assert x.tolist() == pytest.approx([optimum] * 3, rel=1e-3)


def test_clamp_limits_velocity_not_position(create_optimizer):
    x = create_parameter(1.0)
    optimizer = create_optimizer([x], clamp=0.1, spread=0.1)
    optimizer.step(lambda: (x + 1) ** 2, iterations=5)
    assert x > 0.2
    optimizer.step(lambda: (x + 1) ** 2, iterations=60)
    assert x.item() == pytest.approx(-1, abs=1e-3)


def test_nan_losses_rank_last(create_optimizer):
    x = create_parameter(0.0, 0.0)  # The logarithm is NaN for half of the swarm.
    create_optimizer([x]).step(lambda: (x[0].log() - 1).square() + x[1].square(), iterations=60)
    assert x.tolist() == pytest.approx([np.e, 0], abs=0.02)


@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_step_raises_if_no_loss_is_finite(create_optimizer, value):
    x = create_parameter(1.0)
    with pytest.raises(InputError, match="NaN or infinite"):
        create_optimizer([x]).step(lambda: x + value)
    assert x.item() == 1


@pytest.mark.parametrize("boundary", ["clip", "reflect"])
def test_unstable_swarm_evaluates_only_finite_positions_within_bounds(boundary):
    x, evaluated_values = create_parameter(0.5, 7.0), []

    def closure():
        evaluated_values.extend(x.tolist())
        return sum(evaluated_values[-2:])

    unstable_settings = {"inertia": 1, "cognitive": 2, "social": 2, "clamp": None}
    optimizer = swarmfit.PSO([x], 4, bounds=(0.01, 1), boundary=boundary, **unstable_settings)
    optimizer.step(closure, iterations=2000)
    assert len(evaluated_values) > 16_000
    assert all(0.01 <= value <= 1 for value in evaluated_values)


def test_memory_does_not_grow_with_steps():
    def count_tensor_bytes():
        gc.collect()
        return sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor)

    x = torch.ones(5000, requires_grad=True)
    optimizer = swarmfit.PSO([x], 100, vectorise=True)
    run_steps(optimizer, x.sum, 5)
    initial_byte_count = count_tensor_bytes()
    for _ in range(200):
        optimizer.step(lambda: torch.linalg.vector_norm(x), iterations=10)
    assert count_tensor_bytes() <= initial_byte_count


@pytest.mark.parametrize("settings", [{}, {"topology": "random", "inertia": (0.4, 0.9)}])
def test_resume_is_exact_and_preserves_global_rng_state(create_optimizer, settings, device):
    model, closure = create_problem(device=device)
    interrupted_model, resumed_model = deepcopy(model), create_problem(device=device)[0]
    rng_state = torch.get_rng_state()
    settings = {"seed": 3, "bounds": (-1, 1), **settings}
    expected_losses = run_steps(create_optimizer(model.parameters(), **settings), closure, 10)

    optimizer = create_optimizer(interrupted_model.parameters(), **settings)
    losses = run_steps(optimizer, partial(closure, interrupted_model), 5)
    torch.save([interrupted_model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    model_state, optimizer_state = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    optimizer = create_optimizer(resumed_model.parameters(), particles=2)
    optimizer.load_state_dict(optimizer_state)
    resumed_model.load_state_dict(model_state)
    losses += run_steps(optimizer, partial(closure, resumed_model), 5)

    assert losses == expected_losses
    assert torch.equal(flatten_weights(resumed_model), flatten_weights(model))
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("copy_objects", [deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_copied_optimizer_matches_original(create_optimizer, copy_objects):
    model, closure = create_problem()
    optimizer = create_optimizer(model.parameters(), bounds=(-2, 2))
    run_steps(optimizer, closure, 3)
    model_copy, optimizer_copy = copy_objects((model, optimizer))
    assert run_steps(optimizer_copy, partial(closure, model_copy), 4) == run_steps(
        optimizer, closure, 4
    )


def test_load_state_dict_rejects_incompatible_state():
    x = create_parameter(1.0)
    optimizer = swarmfit.PSO([x])
    optimizer.step(x.square)
    with pytest.raises(InputError, match=r"\[\(50, 1\)\]; expected \[\(50, 2\)\]"):
        swarmfit.PSO([create_parameter(1.0, 2.0)]).load_state_dict(optimizer.state_dict())
    with pytest.raises(InputError, match="not saved by PSO"):
        optimizer.load_state_dict(torch.optim.SGD([x]).state_dict())


@pytest.mark.parametrize("first_iteration_count", [1, 300])  # After 300, the swarm has stagnated.
def test_stale_best_is_replaced_after_loss_changes(create_optimizer, first_iteration_count):
    x = create_parameter(1.0)
    optimizer = create_optimizer([x])
    assert optimizer.step(lambda: (x - 1).square(), iterations=first_iteration_count) == 0
    run_steps(optimizer, lambda: (x - 3).square() + 5, 30)
    assert x.item() == pytest.approx(3, abs=0.05)


def test_personal_bests_are_reevaluated_only_when_loss_changes():
    x, offsets = create_parameter(1.0), []
    optimizer = swarmfit.PSO([x], particles=10, rule="classic")
    for offset in (0, 1, 1, 2):
        optimizer.step(lambda offset=offset: offsets.append(offset) or x.square() + offset)
    assert [offsets.count(offset) for offset in range(3)] == [22, 22 + 12, 22]


def test_closure_can_call_backward(create_optimizer):
    model, closure = create_problem()
    model_copy = deepcopy(model)
    optimizer = create_optimizer(model_copy.parameters())

    def compute_loss_and_gradients():
        optimizer.zero_grad()
        loss = closure(model_copy)
        loss.backward()
        return loss

    assert run_steps(optimizer, compute_loss_and_gradients, 4) == run_steps(
        create_optimizer(model.parameters()), closure, 4
    )


@allow_fallback
def test_closure_can_call_autograd_grad(create_optimizer):
    a, t = create_parameter(1.0), torch.ones(1, requires_grad=True)
    create_optimizer([a]).step(
        lambda: (torch.autograd.grad(a * t**2, t)[0] - 6).abs(), iterations=40
    )
    assert a.item() == pytest.approx(3, abs=0.01)


@allow_fallback
@pytest.mark.parametrize(
    "convert_loss", [float, np.float32, lambda loss: loss.detach().numpy(), lambda loss: loss]
)
def test_closure_can_return_any_scalar_including_parameter_view(create_optimizer, convert_loss):
    x = create_parameter(0.5)
    loss = create_optimizer([x], bounds=(0.25, 1)).step(
        lambda: convert_loss(x.detach()[0]), iterations=10
    )
    assert loss.shape == ()
    assert loss == x == 0.25


def test_frozen_and_tied_weights_are_preserved(create_optimizer):
    model, closure = create_problem(nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[1].weight
    model[0].requires_grad_(False)
    initial_model = deepcopy(model)
    optimizer = create_optimizer(model.parameters())
    run_steps(optimizer, closure, 5)
    assert torch.equal(flatten_weights(model[0]), flatten_weights(initial_model[0]))
    assert model[2].weight is model[1].weight
    assert not torch.equal(model[1].weight, initial_model[1].weight)

    model.requires_grad_(False)[0].requires_grad_(True)
    initial_model = deepcopy(model)
    run_steps(optimizer, closure, 5)
    assert not torch.equal(flatten_weights(model[0]), flatten_weights(initial_model[0]))
    assert torch.equal(flatten_weights(model[1:]), flatten_weights(initial_model[1:]))


def test_group_settings_are_independent_and_mutable(create_optimizer):
    a, b, c = (
        create_parameter(0.0),
        create_parameter(0.0, dtype=torch.float64),
        create_parameter(0.0),
    )
    optimizer = create_optimizer(
        [{"params": [a], "bounds": (None, 1)}, {"params": [b], "weight_decay": 2}]
    )
    optimizer.add_param_group({"params": [c], "topology": "ring"})

    def closure():
        return (a - 4).square() + (b - 4).square() + (c - 4).square()

    loss = optimizer.step(closure, iterations=80)
    assert [a.item(), b.item(), c.item()] == pytest.approx([1, 2, 4], abs=0.02)
    assert loss == closure()
    optimizer.param_groups[0]["bounds"] = (None, 0.5)
    optimizer.step(closure)
    assert a <= 0.5


def test_group_added_after_first_step_is_trained(create_optimizer):
    a, b = create_parameter(1.0), create_parameter(1.0)
    optimizer = create_optimizer([a])
    optimizer.step(lambda: a.square() + b.square(), iterations=30)
    optimizer.add_param_group({"params": b})
    assert optimizer.step(lambda: a.square() + b.square(), iterations=40) < 1e-3


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-9), (torch.float16, 1e-2), (torch.bfloat16, 1e-2), (torch.cfloat, 1e-3)],
)
def test_parameter_dtype_is_preserved(create_optimizer, dtype, tolerance):
    x, optimum = create_parameter(0.0, dtype=dtype), 1 / 3 + 0.5j if dtype.is_complex else 1 / 3
    create_optimizer([x]).step(lambda: (x - optimum).abs(), iterations=130)
    assert x.dtype == dtype
    assert abs(x.item() - optimum) < tolerance


def test_swarm_tracks_weights_changed_between_steps(create_optimizer):
    x = create_parameter(1.0)
    optimizer = create_optimizer([x])

    def compute_bimodal_loss():
        return torch.minimum(x.square(), (x - 100).square() - 50)

    optimizer.step(compute_bimodal_loss, iterations=100)
    x.data.fill_(90)
    optimizer.step(compute_bimodal_loss, iterations=40)
    assert x.item() == pytest.approx(100, abs=0.1)


def test_batch_norm_and_dropout_match_single_call_at_best_weights(create_optimizer, device):
    model, closure = create_problem(nn.BatchNorm1d(8), nn.Dropout(0.2), device=device)
    optimizer = create_optimizer(model.parameters())
    for step in range(3):
        model_copy = deepcopy(model)
        torch.manual_seed(step)
        loss = optimizer.step(closure)
        next_draw = torch.rand(1, device=device)
        torch.nn.utils.vector_to_parameters(flatten_weights(model), model_copy.parameters())
        torch.manual_seed(step)
        assert closure(model_copy) == loss
        assert torch.rand(1, device=device) == next_draw
        torch.testing.assert_close(model.state_dict(), model_copy.state_dict(), rtol=0, atol=0)
    run_steps(optimizer, closure, 300)
    assert closure(model.eval()) < 0.6


def test_particles_share_dropout_mask(create_optimizer):
    x = torch.zeros(1, requires_grad=True)
    optimizer = create_optimizer([x])
    loss = optimizer.step(lambda: nn.functional.dropout(0 * x + torch.arange(99)).sum())
    assert optimizer.swarms[0].best_loss.unique().tolist() == [loss]


@allow_fallback
def test_recurrent_network_trains(create_optimizer):
    model = nn.GRU(1, 2, num_layers=2, dropout=0.1)
    x = torch.randn(3, 8, 1)
    losses = run_steps(
        create_optimizer(model.parameters()), lambda: (model(x)[0][-1] - 0.5).square().mean(), 12
    )
    assert losses[-1] < losses[0] / 4


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_compiled_module_matches_eager_module(create_optimizer):
    model, closure = create_problem(nn.BatchNorm1d(8))
    compiled = torch.compile(deepcopy(model), backend="eager")
    losses = run_steps(create_optimizer(compiled.parameters()), partial(closure, compiled), 2)
    assert losses == run_steps(create_optimizer(model.parameters()), closure, 2)


def test_lazy_module_trains(create_optimizer):
    model, closure = create_problem(nn.LazyLinear(8))
    losses = run_steps(create_optimizer(model.parameters()), closure, 5)
    assert losses[-1] < losses[0]


def test_unbounded_loss_keeps_weights_finite():
    x = create_parameter(1.0)
    assert swarmfit.PSO([x], vectorise=True).step(x.sum, iterations=400) < -1e30
    assert x.isfinite()


def test_autocast_cache_is_cleared_between_particles():
    model, closure = create_problem()
    optimizer = swarmfit.PSO(model.parameters(), 10)
    with torch.autocast("cpu"):
        optimizer.step(closure)
    assert len(optimizer.swarms[0].best_loss.unique()) > 5


def test_interrupted_step_restores_model_state():
    model, closure = create_problem(nn.BatchNorm1d(8))
    initial_state, calls = deepcopy(model.state_dict()), iter(range(7))
    with pytest.raises(StopIteration):
        swarmfit.PSO(model.parameters()).step(lambda: closure() + 0 * next(calls))
    torch.testing.assert_close(model.state_dict(), initial_state, rtol=0, atol=0)


@given(st.lists(st.floats(-100, 100, width=32), min_size=1, max_size=4), st.integers(0, 9))
def test_step_ends_within_bounds_and_no_worse_than_clamped_start(start, seed):
    x = create_parameter(*start)
    clamped_start_loss = x.detach().clamp(-8, 8).sin().sum()
    assert (
        swarmfit.PSO([x], 4, seed, bounds=(-8, 8)).step(lambda: x.sin().sum()) <= clamped_start_loss
    )
    assert x.abs().max() <= 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"particles": 1}, "particles must be auto or an integer >= 2"),
        ({"topology": "rng"}, "Did you mean ring"),
        ({"spread": 0}, "spread"),
        ({"clamp": "fast"}, "clamp"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"bounds": (1, 0)}, "lower <= upper"),
        ({"bounds": ([0, 0], [1, 1])}, "bounds must be"),
    ],
)
def test_invalid_setting_raises_input_error(settings, message):
    x = create_parameter(1.0)
    with pytest.raises(InputError, match=message):
        swarmfit.PSO([x], **settings).step(x.square)


def test_invalid_closure_or_parameters_raise_input_error():
    x = create_parameter(1.0, 2.0)
    for closure, message in [(None, "step.closure"), (x.square, r"\(2,\)"), (lambda: None, "None")]:
        with pytest.raises(InputError, match=message):
            swarmfit.PSO([x]).step(closure)
    with pytest.raises(InputError, match="requires_grad"):
        swarmfit.PSO([x.detach()]).step(x.sum)
    with pytest.raises(InputError, match="parameters contain NaN"):
        swarmfit.PSO([create_parameter(nan)]).step(x.sum)
    with pytest.raises(InputError, match="same in every"):
        swarmfit.PSO([x]).add_param_group({"params": [create_parameter(0.0)], "particles": 3})


def reload_state(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("source", ["argument", "group", "assignment", "state", "pickle"])
def test_maximize_is_a_group_setting(create_optimizer, source):
    x = create_parameter(0.0)
    optimizer = create_optimizer([x], maximize=source in ("argument", "pickle"), bounds=(-1, 2))
    if source == "group":
        optimizer = create_optimizer([{"params": [x], "maximize": True}], bounds=(-1, 2))
    elif source == "assignment":
        assert optimizer.step(x.sum, iterations=10) == -1
        optimizer.param_groups[0]["maximize"] = True
    elif source == "state":
        optimizer.load_state_dict(
            reload_state(create_optimizer([x], maximize=True, bounds=(-1, 2)))
        )
    elif source == "pickle":
        x, optimizer = pickle.loads(pickle.dumps((x, optimizer)))
    assert optimizer.step(x.sum, iterations=60) == x == 2


def test_format2_state_and_pickle_preserve_maximize():
    x = create_parameter(0.0)
    optimizer = swarmfit.PSO([x], maximize=True, bounds=(-1, 2))
    state = optimizer.state_dict()
    del state["param_groups"][0]["maximize"]
    optimizer.load_state_dict(state)
    assert optimizer.param_groups[0].pop("maximize") is optimizer.defaults.pop("maximize") is True
    unpickled = swarmfit.PSO.__new__(swarmfit.PSO)
    unpickled.__setstate__(optimizer.__getstate__() | {"maximize": True})
    assert unpickled.step(x.sum, iterations=30) == 2


def test_groups_with_different_maximize_are_rejected():
    with pytest.raises(InputError, match=r"maximize must be the same.*True and False"):
        swarmfit.PSO(
            [
                {"params": [create_parameter(0.0)], "maximize": True},
                {"params": [create_parameter(0.0)]},
            ]
        )


class RandomWalk:
    def move(self, swarm):
        return swarm.attractor() + 0.1 * swarm.normals()


@pytest.mark.parametrize(
    "settings",
    [
        {"bounds": (np.full(3, -2.0), np.arange(4, 1, -1, dtype=np.float32)[::-1])},
        {"bounds": np.array([[-2, -2, -2], [2, 3, 4]])},
        {"bounds": (None, pd.Series([2, 3, 4]))},
        {"bounds": [np.float32(-2), [np.int64(2), 3, 4]]},
        {"inertia": np.float64(0.6), "social": Fraction(3, 2), "topology": np.str_("ring")},
        {"inertia": np.array([0.4, 0.9]), "clamp": ListConfig([0.1, 0.5])},
        {"particles": np.int64(6), "seed": np.uint8(3), "spread": np.float32(0.5)},
        {"rule": np.str_("elite"), "maximize": np.False_, "weight_decay": np.float16(0.25)},
        {"rule": RandomWalk},
        {"rule": RandomWalk()},
    ],
)
def test_any_accepted_setting_loads_with_weights_only(settings):
    x = create_parameter(1.0, -1.0, 0.5)
    optimizer = swarmfit.PSO([x], **settings)
    optimizer.step(x.norm, iterations=np.int64(2))
    optimizer.param_groups[0]["iterations"] = np.int32(50)
    x_copy = x.detach().clone().requires_grad_()
    resumed = swarmfit.PSO([x_copy], rule=settings.get("rule", "auto"))
    resumed.load_state_dict(reload_state(optimizer))
    assert run_steps(resumed, x_copy.norm, 3) == run_steps(optimizer, x.norm, 3)


def test_rejected_state_leaves_optimizer_unchanged():
    x, other_parameter = create_parameter(1.0), create_parameter(1.0, 2.0)
    optimizer, mismatched = swarmfit.PSO([x], 4), swarmfit.PSO([other_parameter], 9, maximize=True)
    optimizer.step(x.square)
    mismatched.step(other_parameter.sum)
    x_copy, reference_optimizer = deepcopy((x, optimizer))
    with pytest.raises(InputError, match=r"\[\(9, 2\)\]; expected \[\(9, 1\)\]"):
        optimizer.load_state_dict(mismatched.state_dict())
    with pytest.raises(InputError, match="saved with rule=RandomWalk"):
        optimizer.load_state_dict(swarmfit.PSO([x], rule=RandomWalk).state_dict())
    assert run_steps(optimizer, x.square, 3) == run_steps(reference_optimizer, x_copy.square, 3)


def test_state_dict_hooks_receive_and_replace_complete_state():
    x, loaded_iterations = create_parameter(1.0), []
    optimizer = swarmfit.PSO([x], 4)
    optimizer.step(x.square, iterations=3)
    optimizer.register_state_dict_post_hook(lambda _, state: {"nested": dict(state)})
    resumed = swarmfit.PSO([x])
    resumed.register_load_state_dict_pre_hook(lambda _, state: state["nested"])
    resumed.register_load_state_dict_post_hook(
        lambda loaded: loaded_iterations.append(loaded.swarms[0].iteration)
    )
    resumed.load_state_dict(optimizer.state_dict())
    assert loaded_iterations == [3]


def test_changed_coefficient_applies_at_next_step():
    x = create_parameter(1.0)
    optimizer = swarmfit.PSO([x], 4, inertia=0.5)
    optimizer.step(x.square)
    optimizer.param_groups[0]["inertia"] = 0.25
    optimizer.step(x.square)
    assert optimizer.swarms[0].rule.inertia == 0.25


NOISE_FUNCTIONS = {
    "keyword": lambda x, generator: x + torch.rand(3, generator=generator),
    "positional": lambda x, generator: x + torch.poisson(torch.full((3,), 99.0), generator),
    "in place": lambda x, generator: x + nn.init.normal_(torch.empty(3), generator=generator),
    "same shape": lambda x, generator: x + torch.randn_like(x, generator=generator),
    "dependent": lambda x, generator: x.clone().uniform_(generator=generator),
    "with default": lambda x, generator: x + torch.rand(3) * torch.rand(3, generator=generator),
}


@pytest.mark.parametrize("name", NOISE_FUNCTIONS)
@pytest.mark.parametrize("mode", ["sequential", "vectorised", "workers"])
def test_particles_share_draws_from_explicit_generator(name, mode):
    x, add_noise = create_parameter(0.0, 0.0, 0.0), NOISE_FUNCTIONS[name]
    generator, reference = (torch.Generator().manual_seed(1) for _ in range(2))
    settings = {"sequential": {}, "vectorised": {"vectorise": True}, "workers": {"workers": 1}}[
        mode
    ]
    optimizer = swarmfit.PSO([x], 6, rule="classic", **settings)
    for step in range(3):
        torch.manual_seed(step)
        expected = add_noise(torch.zeros(3), reference).sum()
        torch.manual_seed(step)
        assert optimizer.step(lambda: add_noise(0 * x, generator).sum()) == expected
        assert optimizer.swarms[0].best_loss.unique().tolist() == [expected]
        assert torch.equal(generator.get_state(), reference.get_state())


def test_workers_repeat_draws_of_module_level_generator(tmp_path, monkeypatch):
    (tmp_path / "global_generator.py").write_text(
        "import torch\n"
        "generator = torch.Generator()\n"
        "def compute_loss(x): return 0 * x.sum() + torch.rand((), generator=generator)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from global_generator import compute_loss

    x = create_parameter(0.0)
    with ThreadPoolExecutor(2) as executor:
        for workers in (1, executor):
            optimizer = swarmfit.PSO([x], 4, workers=workers)
            loss = optimizer.step(partial(compute_loss, x))
            assert optimizer.swarms[0].loss.unique().tolist() == [loss]


@allow_fallback
def test_fused_attention_is_not_detected_as_changing_loss(create_optimizer):
    model, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(4, 5, 8)
    optimizer = create_optimizer(model.parameters(), particles=4)
    run_steps(optimizer, lambda: (model(x) - x).square().mean(), 8)
    assert optimizer.state_dict()["changes"] == 0


def test_public_api_imports_dependencies_lazily():
    script = """
import sys, swarmfit
assert swarmfit.__version__ and "torch" not in sys.modules
from swarmfit import PSO
from swarmfit import KMeans
from swarmfit import minimize
assert not {"pytorch_lightning", "hydra", "sklearn", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
