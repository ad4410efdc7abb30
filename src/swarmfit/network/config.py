"""The configuration of PSO training for networks. Its defaults are `protocol=default`."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from swarmfit.backends.losses import Loss
from swarmfit.compute import thread_pool
from swarmfit.compute.memory import require_memory
from swarmfit.compute.rng import create_generator
from swarmfit.config.methods import PSOConfig
from swarmfit.config.rule import PRESETS
from swarmfit.data.batches import MAX_FULL_BATCH_ROWS
from swarmfit.errors import InputError
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.low_rank import LowRankSwarms
from swarmfit.optim.low_rank.swarm import VECTORISED_PARTICLE_COUNT
from swarmfit.swarm import Rule, Swarm
from swarmfit.swarm.presets import create_position_update, resolve_rule

# Particles start near one network. Weights interpolated between unrelated networks have a higher
# loss than either, so a swarm of those can stall without improving on its initial personal bests.
INITIAL_SPREAD = 0.15
# On a full batch, and on mini-batches. The fused kernels of other rules suit a smaller network.
LOW_RANK_MIN_WEIGHT_COUNTS, LOW_RANK_MIN_ITERATION_COUNTS = (100_000, 15_000), (300, 3000)

ELITE_DEFAULTS: dict[str, Any] = PRESETS["elite"] | {
    "rule": "elite",
    "particles": 32,
    "clamp": (0.002, 0.04),
}
# On a piecewise constant loss, large steps cross the plateaus, and memory retains improvements.
NONSMOOTH_ELITE_DEFAULTS = ELITE_DEFAULTS | {
    "particles": 48,
    "inertia": 0.7,
    "cognitive": 0.5,
    "social": 4.0,
    "clamp": (0.002, 0.2),
    "memory": True,
}


@dataclass(frozen=True)
class PSOTrainingConfig(PSOConfig, Rule):
    """A `PSOConfig` that selects its defaults for a table, and creates the swarm."""

    @classmethod
    def from_table(
        cls,
        row_count: int,
        loss: Loss,
        class_count: int = 2,
        weight_count: int = 0,
        **overrides: Any,
    ) -> PSOTrainingConfig:
        """Return the config with `overrides`, and with other fields suited to the table and loss.

        Args:
            row_count: The number of training rows.
            class_count: 0 for regression.
            weight_count: The number of weights in the network.
        """
        # A swarm only ranks losses, so a regression batch must be large enough to hold a
        # representative sample of the large errors.
        default_batch_size = (
            (144 if class_count else 480) if row_count > MAX_FULL_BATCH_ROWS else None
        )
        batch_size = overrides.get("batch_size", default_batch_size)
        is_batched = batch_size is not None and not (
            isinstance(batch_size, int) and batch_size >= row_count
        )
        is_cost_sensitive = loss.is_discrete and overrides.get("decision", "cheapest") == "cheapest"
        is_smooth = loss.differentiable or (is_cost_sensitive and overrides.get("warm_up") != 0)
        rule = resolve_rule(
            overrides.pop("rule", "auto"),
            overrides,
            "network",
            is_noisy=is_batched and is_smooth,
            matrix_weight_count=weight_count
            * (weight_count > LOW_RANK_MIN_WEIGHT_COUNTS[is_batched]),
        )

        defaults: dict[str, Any] = {"penalty": "auto", "warm_up": 0 if loss.differentiable else 0.5}
        iteration_count = cls.iterations
        if rule in ("elite", "noisy"):
            defaults |= ELITE_DEFAULTS if is_smooth or is_batched else NONSMOOTH_ELITE_DEFAULTS
            if rule == "noisy":
                defaults |= PRESETS["noisy"]
            if not is_smooth:
                defaults["clamp"] = NONSMOOTH_ELITE_DEFAULTS["clamp"]
            elif is_batched:
                defaults["clamp"] = 0.0007, 0.025 if class_count else 0.015
            else:  # On a tiny table an iteration is cheap, and users often expect a close fit.
                iteration_count = min(max(800, 100_000 // row_count), 3000)
        elif rule == "adaptive":
            defaults["memory"] = not is_batched
        defaults["rule"] = rule
        if is_batched and class_count:
            iteration_count = min(2000 * class_count + 180 * class_count**2, 200_000)
        elif is_batched:  # More rows determine a more detailed function, which takes longer to fit.
            iteration_count = min(3 * max(row_count, MAX_FULL_BATCH_ROWS), 50_000)
        if rule == "low_rank":
            defaults["particles"] = VECTORISED_PARTICLE_COUNT
            iteration_count = max(LOW_RANK_MIN_ITERATION_COUNTS[is_batched], iteration_count // 10)
        # In cost-sensitive training, the warm-up is a complete fit.
        defaults["iterations"] = iteration_count * (2 if is_cost_sensitive else 1)
        overrides["batch_size"] = batch_size if is_batched else None
        config = cls(**defaults | overrides)
        if config.clamp == ELITE_DEFAULTS["clamp"] and "clamp" not in overrides:
            # With fewer iterations, the steps must be larger.
            max_velocity = min(max(0.04, 1.1 / config.iterations**0.5), 0.1)
            return replace(config, clamp=(0.002, round(max_velocity, 3)))
        return config

    def get_warm_up_config(self) -> PSOTrainingConfig:
        """Return a copy whose schedules end with the warm-up."""
        return replace(self, iterations=int(self.warm_up * self.iterations))

    def get_penalty_search_settings(self) -> dict[str, Any]:
        """Return the settings of the short fits in `select_penalty`."""
        smooth_iteration_count = int(self.warm_up * self.iterations) or self.iterations
        overrides: dict[str, Any] = {
            "iterations": min(max(60, smooth_iteration_count // 10), 400),
            "warm_up": 0,
            "inertia": 0.5,
        }
        if self.rule == "low_rank":
            return asdict(self) | overrides
        overrides |= (
            {"clamp": (0.005, 0.05)} if self.batch_size else {"clamp": (0.01, 0.1), "particles": 16}
        )
        return asdict(self) | ELITE_DEFAULTS | overrides

    def create_swarm(self, ensemble: Ensemble, seed: int) -> Swarm | LowRankSwarms:
        """Return a swarm over the weights of `ensemble`, with its trial count and device."""
        if self.rule == "low_rank":
            if self.bounds is not None:
                raise InputError("rule=low_rank requires bounds=null. With bounds, use rule=auto")
            return LowRankSwarms(ensemble, self.particles, seed)
        weights = ensemble.weights
        trial_count, dim_count = weights.shape
        require_memory(
            4 * self.particles * weights.nbytes,
            weights.device,
            f"{trial_count} swarms of {self.particles} particles with {dim_count:,} weights each",
        )
        position = weights.new_empty(trial_count, self.particles, dim_count)
        velocity = torch.zeros_like(position)

        def initialize_trial(trial: int) -> None:
            generator = create_generator(seed, "start", trial)
            if self.start == "fan_in":
                samples = ensemble.sample_initial_weights(generator, self.particles)
                position[trial] = samples[0].lerp(samples, INITIAL_SPREAD)
            else:
                uniforms = generator.random((2, self.particles, dim_count), np.float32)
                position[trial], velocity[trial] = torch.from_numpy(uniforms)

        thread_pool.map_in_threads(initialize_trial, range(trial_count), weights.device)
        bounds = None if self.bounds is None else tuple(weights.new_tensor(self.bounds))
        update = create_position_update(self.rule)
        swarm = Swarm(position, self, seed=seed, velocity=velocity, bounds=bounds, update=update)
        swarm.spread *= INITIAL_SPREAD
        return swarm


def get_fixed_penalty(penalty: float | str) -> float:
    """Return the `penalty` setting as a number. `auto` gives 0, for when none is selected."""
    return 0.0 if penalty == "auto" else float(penalty)
