from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swarmfit.config.rule import TOPOLOGIES
from swarmfit.errors import InputError
from swarmfit.swarm import Rule, Swarm


def make_1d_positions(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1)


def test_velocity_update_matches_manual_calculation(monkeypatch):
    rule = Rule(inertia=0.5, cognitive=1, social=2)
    swarm = Swarm(make_1d_positions(1, 2, 4), rule, velocity=make_1d_positions(1, -1, 0))
    swarm.tell(torch.tensor([[1.0, 4, 16]]))
    swarm.position.copy_(make_1d_positions(1, 3, 2))
    swarm.tell(torch.tensor([[1.0, 9, 4]]))  # The bests are now at 1, 2 and 2.
    monkeypatch.setattr(swarm, "uniforms", lambda *_: (0.5, 0.25))
    swarm.move_towards(swarm.best_position, swarm.attractor())
    # 0.5 + 0 + 0;  -0.5 + 0.5 (2 - 3) + 0.5 (1 - 3);  0 + 0 + 0.5 (1 - 2)
    assert swarm.velocity.equal(make_1d_positions(0.5, -2, -0.5))
    assert swarm.position.equal(make_1d_positions(1.5, 1, 1.5))


def test_only_a_lower_finite_loss_replaces_personal_best():
    swarm = Swarm(make_1d_positions(0, 0, 0, 0), Rule())
    swarm.tell(torch.ones(1, 4))
    swarm.position.fill_(7)
    swarm.tell(torch.tensor([[1, nan, -inf, 0.5]]))
    assert swarm.best_position.equal(make_1d_positions(0, 0, 0, 7))
    assert [tensor.item() for tensor in swarm.get_best()] == [7, 0.5]


def test_personal_best_is_current_position_without_memory():
    swarm = Swarm(make_1d_positions(0, 0), Rule(memory=False))
    swarm.tell(torch.zeros(1, 2))
    swarm.position.copy_(make_1d_positions(3, 4))
    swarm.tell(torch.tensor([[9.0, 8]]))
    assert [tensor.item() for tensor in swarm.get_best()] == [4, 8]


def run_without_losses(rule, iteration_count, bounds=None, velocity=1.0):
    swarm = Swarm(
        torch.zeros(1, 50, 1), rule, velocity=torch.full((1, 50, 1), velocity), bounds=bounds
    )
    for _ in range(iteration_count):
        swarm.move()
    return swarm


def test_inertia_and_clamp_schedules():
    inertia_only = {"cognitive": 0, "social": 0, "iterations": 3}
    decaying_swarm = run_without_losses(
        Rule(inertia=(0.4, 0.8), schedule="linear", **inertia_only), 4
    )
    assert decaying_swarm.velocity.unique().item() == pytest.approx(0.8 * 0.6 * 0.4 * 0.4)
    random_velocity = run_without_losses(Rule(inertia=(0.4, 0.8), **inertia_only), 1).velocity
    assert (
        len(random_velocity.unique()) == 50
        and 0.4 <= random_velocity.min() < 0.5
        and 0.7 < random_velocity.max() <= 0.8
    )
    clamped_swarm = run_without_losses(
        Rule(inertia=1, clamp=(0.1, 0.5), **inertia_only), 4, velocity=-1.0
    )
    assert clamped_swarm.position.unique().item() == pytest.approx(-0.5 - 0.3 - 0.1 - 0.1)


@pytest.mark.parametrize(("boundary", "expected"), [("clip", (0.75, 0)), ("reflect", (0.5, -1))])
def test_boundary_sets_position_and_velocity(boundary, expected):
    rule = Rule(inertia=1, cognitive=0, social=0, boundary=boundary)
    swarm = run_without_losses(rule, 1, bounds=(torch.tensor(-inf), torch.tensor(0.75)))
    assert (swarm.position.unique().item(), swarm.velocity.unique().item()) == expected


@pytest.mark.parametrize(
    ("topology", "expected"),
    [
        ("global", [4]),
        ("ring", [8, 1, 1, 4, 4, 4, 7, 8, 8]),
        ("von_neumann", [8, 4, 8, 4, 4, 4, 7, 4, 8]),  # ±1 and ±3
        ("random", [1, 1, 3, 4, 4, 6, 7, 8, 8]),  # Every informant here is the next particle.
        ("elite", [(4 + 8) / 2]),
    ],
)
def test_attractor_matches_manual_calculation(topology, expected, monkeypatch):
    swarm = Swarm(make_1d_positions(*range(9)), Rule(topology=topology))
    swarm.tell(torch.tensor([[5.0, 3, 8, 6, 0, 9, 7, 4, 1]]))
    offsets = torch.ones(1, 9, 3, dtype=torch.int64)
    monkeypatch.setattr("swarmfit.backends.torch.swarm.draw_integer", lambda *_: offsets)
    assert swarm.attractor().flatten().tolist() == expected


@given(st.sampled_from(TOPOLOGIES), st.integers(2, 9), st.integers(1, 70), st.integers(0, 99))
def test_batched_trials_equal_separate_trials(topology, particle_count, dim_count, seed):
    initial_position = torch.randn(
        3, particle_count, dim_count, generator=torch.Generator().manual_seed(seed)
    )
    rule = Rule(inertia=(0.5, 0.9), topology=topology, clamp=1)

    def run_swarm(position, first_trial):
        swarm = Swarm(position.clone(), rule, seed=seed, first_trial=first_trial)
        for _ in range(10):
            swarm.tell(swarm.position.square().sum(2))
            swarm.move()
        return swarm.position

    assert run_swarm(initial_position, 0)[2:].equal(run_swarm(initial_position[2:], 2))


@pytest.mark.parametrize(
    "settings",
    [
        {"inertia": (0.9, 0.4)},
        {"inertia": "x"},
        {"social": nan},
        {"clamp": 0},
        {"topology": "star"},
    ],
)
def test_invalid_rule_error_names_the_parameter(settings):
    with pytest.raises(InputError, match=f"^{next(iter(settings))} must"):
        Rule(**settings)
