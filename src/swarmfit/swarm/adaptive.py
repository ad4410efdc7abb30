"""The `adaptive` rule: covariance and step-size adaptation, with restarts on stagnation.

It is a bare-bones swarm (Kennedy, 2003): particles have no velocity, and are sampled around the
weighted mean of the best ones. The sampling distribution is learned from their ranks by the matrix
adaptation of Beyer and Sendhoff (2017), which simplifies Hansen's CMA-ES.
"""

from functools import lru_cache
from math import inf, log, sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.backends.formulas import reflect_position
from swarmfit.compute.memory import require_memory
from swarmfit.swarm.core import Swarm

RESTART_CHECK_INTERVAL = 5  # Iterations between checks for stalled trials.
# Samples up to BOUND_MARGIN * spread outside a bound are clipped; farther ones are reflected.
BOUND_MARGIN = 0.05
LOCAL_RESTART_PROBABILITY = 0.4
# A trial restarts if its losses exceed its best by this multiple of their range.
RESTART_GAP_FACTOR = 30


def get_particle_count(dim_count: int) -> int:
    """Return the default swarm size, which is even because samples come in antithetic pairs."""
    return 2 * round(7.5 + 6 * log(dim_count))


class AdaptationRates(NamedTuple):
    """Learning rates. They follow Hansen's tutorial (2016), with higher rates for the axes."""

    mean_weights: Tensor  # by rank, for the mean, (1, particles)
    covariance_weights: Tensor  # by rank, for the axes, (particles, 1)
    axes_decay: float  # keeps the expected axes constant under random ranks
    path_decay: float
    path_gain: float  # keeps the path's expected norm at that of a sample
    path_rate: float
    rank_rate: float
    step_size_rate: float
    expected_norm: float  # of a standard normal sample

    @staticmethod
    @lru_cache(maxsize=32)
    def from_shape(
        particle_count: int, dim_count: int, dtype: torch.dtype, device: torch.device
    ) -> AdaptationRates:
        """Compute the rates for a swarm of this size."""
        ranks = range(1, particle_count + 1)
        rank_weights = [log((particle_count + 1) / 2 / rank) for rank in ranks]
        positive_sum = sum(weight for weight in rank_weights if weight > 0)
        negative_sum = -sum(weight for weight in rank_weights if weight < 0)
        # The effective number of selected samples, in Hansen's notation.
        mu_eff = positive_sum**2 / sum(weight * weight for weight in rank_weights if weight > 0)
        path_rate = min(3 / ((dim_count + 1.3) ** 2 + mu_eff), 0.1)
        rank_rate = min(3 * (mu_eff - 1.75 + 1 / mu_eff) / ((dim_count + 2) ** 2 + mu_eff), 0.9)
        negative_weight_sum = 1.5 * min(
            1 + path_rate / rank_rate, (2 - path_rate - rank_rate) / (dim_count * rank_rate)
        )
        weights = [
            weight / positive_sum if weight > 0 else negative_weight_sum * weight / negative_sum
            for weight in rank_weights
        ]
        covariance_weights = torch.tensor(weights, dtype=dtype).to(device)[:, None]
        path_decay = (mu_eff + 2) / (dim_count + mu_eff + 5)
        damping = 1 + path_decay + 2 * max(0, sqrt((mu_eff - 1) / (dim_count + 1)) - 1)
        return AdaptationRates(
            mean_weights=covariance_weights.T.clamp(min=0),
            covariance_weights=covariance_weights,
            axes_decay=path_rate + rank_rate * sum(weights),
            path_decay=path_decay,
            path_gain=sqrt(path_decay * (2 - path_decay) * mu_eff),
            path_rate=path_rate,
            rank_rate=rank_rate,
            step_size_rate=path_decay / damping,
            expected_norm=sqrt(dim_count) * (1 - 1 / (4 * dim_count) + 1 / (21 * dim_count**2)),
        )


class Adaptive:
    """A `PositionUpdate` whose state is in `swarm.notes`, with a leading trial axis.

    The keys are stored in checkpoints.

    | Key      | Value                                                                      |
    |----------|----------------------------------------------------------------------------|
    | `center` | The mean of the sampling distribution, (1, dims)                           |
    | `axes`   | The matrix that transforms a standard normal sample, (dims, dims)          |
    | `throws` | The last standard normal samples, (particles, dims)                        |
    | `path`   | The evolution path: a decaying sum of the best samples, (1, dims)          |
    | `record` | The lowest median loss since the last restart, (1, 1)                      |
    | `idle`   | The number of iterations since that loss last decreased, (1, 1)            |
    | `reach`  | The factor on `swarm.spread` at the last restart, before bounds, (1, 1)    |
    """

    def move(self, swarm: Swarm) -> Tensor:
        """Adapt the distribution to `swarm.loss`, and sample the next positions from it."""
        with select_backend(swarm.position).create_execution_scope(swarm.position):
            return self._sample_positions(swarm)

    def _sample_positions(self, swarm: Swarm) -> Tensor:
        state, normals = swarm.notes, swarm.normals()
        if not state:
            _initialize_state(swarm)
        else:
            _adapt_distribution(state, swarm.loss)
            if swarm.iteration % RESTART_CHECK_INTERVAL == 0:
                _restart_stalled_trials(swarm)
        # Antithetic pairs reduce the variance of the update.
        particle_count = swarm.position.shape[1]
        samples = normals[:, particle_count // 2 :]
        state["throws"] = samples = torch.cat([samples, -samples], 1)[:, :particle_count]
        position = torch.baddbmm(state["center"], samples, state["axes"])
        if swarm.bounds is None:
            return position
        (lower, upper), margin = swarm.bounds, BOUND_MARGIN * swarm.spread
        return reflect_position(position, lower - margin, upper + margin)


def _initialize_state(swarm: Swarm) -> None:
    position = swarm.position
    trial_count, _, dim_count = position.shape
    require_memory(
        4 * trial_count * dim_count * position[0, 0].nbytes,
        position.device,
        f"rule=adaptive with {dim_count:,} dimensions",
        "Use rule=elite.",
    )
    swarm.notes |= {
        "center": swarm.get_best()[0].unsqueeze(1),
        "axes": swarm.spread.diag().repeat(trial_count, 1, 1),
        "path": position.new_zeros(trial_count, 1, dim_count),
        "record": swarm.best_loss.new_full((trial_count, 1, 1), inf),
        "idle": position.new_zeros(trial_count, 1, 1),
        "reach": position.new_ones(trial_count, 1, 1),
    }


def _adapt_distribution(state: dict[str, Tensor], loss: Tensor) -> None:
    samples, axes = state["throws"], state["axes"]
    _, particle_count, dim_count = samples.shape
    rates = AdaptationRates.from_shape(particle_count, dim_count, samples.dtype, samples.device)
    sorted_samples = samples.take_along_dim(loss.argsort(dim=1, stable=True).unsqueeze(2), 1)
    mean_step = rates.mean_weights @ sorted_samples
    state["center"] = torch.baddbmm(state["center"], mean_step, axes)
    state["path"] = path = torch.add(
        state["path"] * (1 - rates.path_decay), mean_step, alpha=rates.path_gain
    )

    # Increase the variance along the best samples and the path; decrease it along the worst.
    squared_norms = sorted_samples.square().sum(2, keepdim=True).clamp_min(1e-9)
    weights = rates.covariance_weights.where(
        rates.covariance_weights > 0, rates.covariance_weights * dim_count / squared_norms
    )
    axes_update = torch.baddbmm(
        path.mT * path,
        (sorted_samples * weights).mT,
        sorted_samples,
        beta=rates.path_rate,
        alpha=rates.rank_rate,
    )
    axes_update.diagonal(0, 1, 2).sub_(rates.axes_decay)
    # A path above its expected norm means that steps are correlated, so the step size increases.
    relative_norm = path.norm(dim=2, keepdim=True) / rates.expected_norm
    log_step_factor = ((relative_norm - 1) * rates.step_size_rate).clamp_max(1)
    state["axes"] = torch.baddbmm(axes, axes_update, axes, alpha=0.5) * log_step_factor.exp()


def _restart_stalled_trials(swarm: Swarm) -> None:
    state, (_, particle_count, dim_count) = swarm.notes, swarm.position.shape
    sorted_losses = swarm.loss.nan_to_num(inf, inf, inf).sort(1).values[:, :, None]
    min_loss, median_loss = sorted_losses[:, :1], sorted_losses[:, particle_count // 2, None]
    loss_range = sorted_losses[:, -1:] - min_loss
    has_improved = (median_loss < state["record"]) | (not swarm.rule.memory)
    state["record"] = median_loss.minimum(state["record"])
    state["idle"] = (state["idle"] + RESTART_CHECK_INTERVAL) * ~has_improved

    is_flat = ~(loss_range > 1e-12 * min_loss.abs())
    loss_gap = min_loss - swarm.best_loss.amin(1).view(-1, 1, 1)
    is_far_from_best = loss_gap > RESTART_GAP_FACTOR * loss_range
    is_idle = state["idle"] > 25 + 75 * dim_count / particle_count
    has_diverged = ~(state["axes"].abs().amax((1, 2), keepdim=True) < 1e33)
    is_stalled = is_flat | is_far_from_best | is_idle | has_diverged
    if is_stalled.is_cpu and not is_stalled.any():
        return

    # Equal losses at the first check mean that the spread is too small to change the loss.
    needs_larger_spread = is_flat & (state["record"] == median_loss) & has_improved
    spread_factor = (state["reach"] * 8).clamp_max(1e12).where(needs_larger_spread, 1)
    center, spread = swarm.get_best()[0].unsqueeze(1), swarm.spread * spread_factor
    if swarm.bounds is not None:
        # With finite bounds, a restart is either at a random point or local to the best position.
        lower, upper = swarm.bounds
        center_uniforms, restart_uniforms = (uniforms[:, :1] for uniforms in swarm.uniforms())
        is_bounded = (upper - lower).isfinite()
        is_local = restart_uniforms[..., :1] < LOCAL_RESTART_PROBABILITY
        random_center = lower.lerp(upper, 0.1 + 0.8 * center_uniforms)
        center = random_center.where(is_bounded & ~is_local, center)
        spread = spread.minimum((upper - lower) / 4) * torch.where(is_bounded & is_local, 0.15, 1)
    restart_state: dict[str, Any] = {
        "center": center,
        "axes": spread[:, 0].diag_embed(),
        "path": 0,
        "record": inf,
        "idle": 0,
        "reach": spread_factor,
    }
    for name, value in restart_state.items():
        state[name] = state[name].where(~is_stalled, value)
