"""Each backend's swarm operations equal those of torch in float64, within rounding."""

from copy import deepcopy
from math import inf, nan

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from swarmfit.config.rule import TOPOLOGIES
from swarmfit.data.batches import TrainingSet, TrialSubset
from swarmfit.swarm import Rule, Swarm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RULE_OPTIONS = {
    "inertia": [0, 0.7, (0.4, 0.9)],
    "schedule": ["random", "linear"],
    "cognitive": [0, 1.5],
    "clamp": [None, 0.3, (0.01, 1)],
    "boundary": ["clip", "reflect"],
    "memory": [False, True],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_move_and_update(target, topology, dtype):
    for generator in target.make_generators(20):
        options = {
            name: values[generator.integers(len(values))] for name, values in RULE_OPTIONS.items()
        }
        rule = Rule(**options, topology=topology, iterations=3)
        shape, seed = (
            (2, generator.integers(2, 41), generator.integers(1, 71)),
            int(generator.integers(2**31)),
        )
        position, velocity = torch.tensor(generator.normal(size=(2, *shape)), dtype=dtype)
        velocity[0, 0, 0], velocity[1, -1, -1] = generator.choice([nan, inf, -inf, 1e30], 2)
        bounds = -position[0, 0].abs(), torch.tensor(inf if seed % 2 else 1.0)
        bounds = bounds if generator.random() < 0.5 else None
        reference = Swarm(position.double().clone(), rule, seed=seed, bounds=bounds)
        position, velocity = target.move_tensors(position, velocity)
        bounds = bounds and tuple(target.move_tensors(*bounds))
        swarm = Swarm(position, rule, seed=seed, velocity=velocity, bounds=bounds)
        swarm.iteration = seed % 3 if seed % 5 else 2**31 - 9
        if generator.random() < 0.25:
            swarm.velocity_limit, reference.velocity_limit = (
                position.new_tensor(0.5),
                torch.tensor(0.5),
            )
        for _ in range(3):
            reference.load_state_dict(swarm.state_dict())
            terms = torch.cat(reference.state[:3], 1).nan_to_num(0, 1e30, 1e30)
            scale = terms.abs().amax(1, keepdim=True).clamp(min=1)
            losses = torch.tensor(
                generator.choice([nan, inf, -inf, -0.0, *range(-3, 9)], shape[:2])
            )
            swarm.tell(losses.to(target.device))
            swarm.move()
            with target.use_reference():
                reference.tell(losses)
                unbounded = deepcopy(reference)
                unbounded.bounds = None
                reference.move(), unbounded.move()
            for bound in reference.bounds or ():  # Rounding decides whether these reflect.
                is_borderline = (unbounded.position - bound).abs() < 1e-6 * scale
                reference.velocity[is_borderline] = swarm.velocity.cpu().double()[is_borderline]
            # The random inertia is a float32 number.
            tolerance = 1e-14 if dtype == torch.float64 and rule.inertia != (0.4, 0.9) else 1e-6
            assert swarm.best_loss.cpu().equal(reference.best_loss)
            for actual, expected in zip(swarm.state[:3], reference.state[:3], strict=True):
                actual, expected = actual.cpu() / scale, expected / scale
                assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def test_uniforms_are_identical(target):
    for generator in target.make_generators(20):
        position = torch.zeros(*generator.integers(1, [4, 40, 70]).tolist())
        swarm, reference = (
            Swarm(x, Rule(), seed=5) for x in (position.to(target.device), position)
        )
        swarm.iteration = reference.iteration = int(generator.integers(2**31))
        with target.use_reference():
            expected = [reference.uniforms(), reference.uniforms()]
        actual = [swarm.uniforms(), swarm.uniforms()]
        assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("class_count", [0, 2, 5])
def test_mini_batches(target, class_count):
    for generator in target.make_generators(20):
        x = generator.standard_cauchy((50, generator.integers(1, 41))) * 1e6 + 1e9
        x[generator.random(x.shape) < 0.1] = nan
        x[:2, 0] = [x[:2, 0], (-1e12, 1.7e308)][x.shape[1] % 3 > 0]
        y = np.arange(50) % class_count if class_count else generator.normal(size=50) * 50
        samples = TrialSubset(
            *target.move_tensors(torch.tensor(x), torch.tensor(y)), generator.random((3, 50)) < 0.7
        )
        class_weight = "balanced" if class_count and x.shape[1] % 2 else None
        training_set = TrainingSet(samples, class_count, class_weight=class_weight, seed=3)
        size, iteration = generator.integers(1, [71, 2**30]).tolist()
        assert_close(
            training_set.make_batches(size)(iteration)[:3],
            training_set.draw_batch(samples, size, iteration)[:3],
        )
