"""`StepSizeController` on swarms of four particles in 16 dimensions, where dims ** 0.25 is 2."""

from math import inf, nan

import pytest
import torch

from swarmfit import PSO
from swarmfit.optim.step_size import MAX_FAILED_ITERATIONS, StepSizeController
from swarmfit.swarm.adaptive import Adaptive
from swarmfit.swarm.core import Swarm
from swarmfit.swarm.rule import Rule

WEIGHTS = torch.full((16,), 2.0)


def create_controller(weights=WEIGHTS, bounds=None, group_index=0, **settings):
    settings = {"particles": 4, "seed": 0, "spread": "auto", "clamp": "auto", **settings}
    return StepSizeController.from_weights(settings, group_index, weights, bounds)


def create_swarm(controller, **options):
    return Swarm(controller.draw_initial_positions(WEIGHTS)[None], Rule(), **options)


def record_center_losses(controller, rule, losses):
    for loss in losses:
        controller.update_step_scale(rule, torch.tensor([[loss, -9, -9, -9]]).double())


@pytest.mark.parametrize(
    ("weight", "upper_bound", "expected"),
    [(2, None, 2), (0, None, 1), (2, 12, 2), (2, 120, 10), (2, inf, 2)],
)
def test_initial_scale_depends_on_weights_and_finite_bounds(weight, upper_bound, expected):
    bounds = upper_bound and (torch.zeros(16), torch.full((16,), float(upper_bound)))
    assert create_controller(torch.full((16,), float(weight)), bounds).scale == expected


@pytest.mark.parametrize(("spread", "expected"), [("auto", 2), (0.5, 0.5)])
def test_initial_offsets_are_log_spaced_up_to_spread(spread, expected):
    weights = torch.full((10_000,), 2.0)
    offsets = create_controller(weights, spread=spread).draw_initial_positions(weights) - weights
    expected_deviations = [0, expected * 0.01 ** (2 / 3), expected * 0.01 ** (1 / 3), expected]
    assert offsets.std(1).tolist() == pytest.approx(expected_deviations, rel=0.03)


def test_initial_positions_depend_on_seed_and_group_index():
    first, repeated, *others = (
        create_controller(**options).draw_initial_positions(WEIGHTS)
        for options in ({}, {}, {"seed": 1}, {"group_index": 1})
    )
    assert first.equal(repeated)
    assert not any(map(first.equal, others))


@pytest.mark.parametrize(
    ("rule", "iteration", "best_weight", "expected"),
    [
        ("classic", 150, 2, 3),
        ("classic", 0, 20, 30),
        ("classic", 0, 0, 3),
        ("elite", 0, 20, 6),
    ],
)
def test_velocity_limit_matches_formula(rule, iteration, best_weight, expected):
    swarm = create_swarm(controller := create_controller())
    swarm.iteration, swarm.best_position[0, 0] = iteration, best_weight
    assert controller.compute_velocity_limit(swarm, rule).item() == pytest.approx(expected)
    controller.step_state[0] = 0.5
    assert controller.compute_velocity_limit(swarm, rule).item() == pytest.approx(expected / 2)


def test_noisy_velocity_limit_follows_the_averaging_step_size():
    swarm = create_swarm(controller := create_controller())
    controller.set_averaging(True)
    swarm.best_position[0, 0] = 20
    assert controller.compute_velocity_limit(swarm, "noisy").item() == pytest.approx(8.5)
    controller.averaging.scale_step_size(0.5)
    assert controller.compute_velocity_limit(swarm, "noisy").item() == pytest.approx(4.25)


@pytest.mark.parametrize(("clamp", "update"), [(0.1, None), (None, None), ("auto", Adaptive())])
def test_explicit_clamp_or_update_disables_velocity_limit(clamp, update):
    swarm = create_swarm(controller := create_controller(clamp=clamp), update=update)
    assert controller.compute_velocity_limit(swarm, "classic") is None


@pytest.mark.parametrize(
    ("rule", "losses", "expected"),
    [
        ("elite", [5, 4], [1.02**2, 4]),
        ("elite", [5, 5, 6, nan], [1.02 * 0.97**3, 5]),
        ("elite", range(100, 0, -1), [3, 1]),
        ("elite", [5] * 600, [1e-7, 5]),
        ("classic", [5, 4], [1, inf]),
        ("noisy", [5, 4], [1, inf]),
    ],
)
def test_step_scale_tracks_center_loss_only_for_elite(rule, losses, expected):
    record_center_losses(controller := create_controller(), rule, losses)
    assert controller.step_state.tolist() == pytest.approx(expected)


def test_increase_spread_doubles_scale_up_to_limit():
    swarm = create_swarm(controller := create_controller())
    controller.step_state[0] = 0.1
    controller.increase_spread(swarm, WEIGHTS)
    assert (controller.scale, controller.step_state[0]) == (4, 1)
    torch.testing.assert_close(swarm.velocity, 2 * (swarm.position - WEIGHTS))
    for _ in range(20):
        controller.increase_spread(swarm, WEIGHTS)
    assert controller.scale == 2048


@pytest.mark.parametrize(("spread", "update"), [(0.5, None), ("auto", Adaptive())])
def test_explicit_spread_or_update_disables_spread_increase(spread, update):
    swarm = create_swarm(controller := create_controller(spread=spread), update=update)
    controller.increase_spread(swarm, WEIGHTS)
    assert controller.scale == 2
    assert not swarm.velocity.any()


@pytest.mark.parametrize(
    ("iteration", "speed", "is_stagnant"), [(5, 0.0019, True), (5, 0.0021, False), (0, 0, False)]
)
def test_only_stagnant_swarm_gets_new_velocities(iteration, speed, is_stagnant):
    swarm = create_swarm(controller := create_controller())
    swarm.iteration, swarm.velocity[:] = iteration, speed
    record_center_losses(controller, "elite", [5])
    controller.reinitialize_velocity(swarm)
    assert (swarm.velocity.abs().max() > 1) == is_stagnant
    assert controller.step_state.tolist() == pytest.approx([1, inf] if is_stagnant else [1.02, 5])


@pytest.mark.parametrize("rule", ["elite", "noisy", "classic"])
def test_consecutive_failures_contract_only_elite_swarm(rule):
    bounds = torch.tensor(-9.0), torch.tensor(5.5)
    swarm = create_swarm(controller := create_controller(), bounds=bounds)
    initial_position, best_weights = swarm.position.clone(), WEIGHTS + 3
    for _ in range(2):
        controller.record_success()
        controller.record_failure(swarm, rule, best_weights, MAX_FAILED_ITERATIONS - 1)
    assert swarm.position.equal(initial_position)

    controller.record_failure(swarm, rule, best_weights, 1)
    contracted_position = (best_weights + (initial_position - WEIGHTS) / 2).clamp(*bounds)
    assert swarm.position.equal(contracted_position if rule == "elite" else initial_position)
    assert swarm.best_position.equal(swarm.position)
    assert controller.step_state[0] == (0.5 if rule == "elite" else 1)
    assert controller.failed_iteration_count == 0


def test_state_dict_round_trip_copies_state():
    controller, restored = create_controller(3 * WEIGHTS), create_controller()
    record_center_losses(controller, "elite", [5])
    assert controller.state_dict().keys() == {"scale", "stride", "averaging"}
    restored.load_state_dict(controller.state_dict())
    controller.step_state.zero_()
    assert [restored.scale, *restored.step_state.tolist()] == pytest.approx([6, 1.02, 5])


def test_failure_count_persists_across_resume_new_groups_and_format2_pickles():
    x, y = torch.zeros(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    optimizer, resumed = PSO([x], 8, rule="elite"), PSO([x])
    optimizer.step(x.norm, iterations=3)  # Every move from the optimum fails.
    resumed.load_state_dict(optimizer.state_dict())
    resumed.add_param_group({"params": [y], "particles": 8, "rule": "elite"})
    resumed.step(lambda: x.norm() + y.norm(), iterations=4)
    assert resumed.state_dict()["setbacks"] == 7

    unpickled = PSO.__new__(PSO)
    unpickled.__setstate__(resumed.__getstate__() | {"_setbacks": 11})
    assert unpickled.state_dict()["setbacks"] == 11
