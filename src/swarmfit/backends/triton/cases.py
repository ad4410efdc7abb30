"""The small, seeded cases on which `verification` compares the kernels with torch."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from swarmfit.backends.interface import Batch, BatchSampler, MLPSpec, Neighborhood, SwarmState
from swarmfit.backends.losses import BALANCED_CROSS_ENTROPY, LOSSES, make_cost_loss
from swarmfit.backends.torch import TorchBackend

ROW_COUNT, CLUSTER_COUNT, DIM_COUNT = 19, 3, 5
STEP = 7, 0.5, 0.2, 0.9, 1.5, 1.25


class SwarmSettings(NamedTuple):
    """The settings for which the swarm kernels are specialized."""

    dtype: torch.dtype = torch.float32
    particle_count: int = 3
    neighborhood: Neighborhood = Neighborhood(elite_count=1)
    reflect: bool = False
    memory: bool = True
    bounds_are_vectors: tuple[bool, ...] = ()
    has_velocity_limit: bool = False

    @classmethod
    def from_state(cls, swarm: SwarmState) -> Self:
        return cls(
            dtype=swarm.position.dtype,
            particle_count=swarm.position.shape[1],
            neighborhood=swarm.neighborhood,
            reflect=swarm.reflect,
            memory=swarm.memory,
            bounds_are_vectors=tuple(bound.numel() > 1 for bound in swarm.bounds or ()),
            has_velocity_limit=swarm.velocity_limit is not None,
        )


def run_swarm_case(
    backend: TorchBackend, device: torch.device, settings: SwarmSettings
) -> list[Tensor]:
    swarm = _make_swarm(device, settings, DIM_COUNT)
    backend.update_bests(swarm, swarm.best_loss.flip(1))
    backend.move_particles(swarm, torch.tensor(STEP, dtype=torch.float64, device="cpu"))
    return [*swarm[:4], *backend.draw_uniforms(swarm, 7, 11)]


def run_batch_case(
    backend: TorchBackend, device: torch.device, squash: float, target_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    return backend.draw_batch(_make_sampler(device, DIM_COUNT, 3, squash, target_dtype), 7)[:3]


def run_network_case(
    backend: TorchBackend,
    device: torch.device,
    spec: MLPSpec,
    loss_name: str,
    has_decision: bool,
    sampling: tuple[float, torch.dtype] | None,
    memory: bool | None,
) -> list[Tensor]:
    """Compute the outputs without a `loss_name`, the sums without `memory`, or an iteration."""
    feature_count, *_, output_count = spec.widths
    costs = _draw_values(device, torch.float64, output_count, output_count)
    losses = [*LOSSES.values(), BALANCED_CROSS_ENTROPY, make_cost_loss(costs.numpy(force=True))]
    loss = next(loss for loss in losses if loss.name == (loss_name or "squared_error"))
    loss = loss.with_decision_rule(costs[None]) if has_decision else loss
    target_dtype = torch.float32 if loss.task == "regression" else torch.int64
    sampler = _make_sampler(device, feature_count, output_count, *sampling or (0.0, target_dtype))
    batch: Batch = TorchBackend().draw_batch(sampler, 0)
    network = backend.prepare_network(spec, loss, sampler if sampling else batch)
    swarm = _make_swarm(device, SwarmSettings(memory=bool(memory)), sum(spec.layer_sizes))
    for tensor in swarm[:3]:  # Large weights would amplify the rounding errors of a deep network.
        tensor.mul_(max(spec.widths) ** -0.5)
    if not loss_name:
        return [network.compute_outputs(swarm.position)]
    if memory is None:
        return [network.compute_sums(swarm.position)]
    step, new_losses = costs.new_tensor(STEP), torch.empty_like(swarm.best_loss)
    step[-2:] = 0.5
    network.run_iteration(swarm, step, costs.new_full((1,), 0.01), new_losses)
    return [new_losses, swarm.best_loss]


def run_points_case(
    backend: TorchBackend,
    device: torch.device,
    operation: str,
    dtype: torch.dtype,
    feature_count: int,
    is_weighted: bool,
) -> tuple[Tensor, ...]:
    x = _draw_values(device, dtype, ROW_COUNT + CLUSTER_COUNT, feature_count)
    x, centers = x[:ROW_COUNT], x[None, ROW_COUNT:].clone()
    centers[0, 2] = centers[0, 0] + 1e-3 * x[0]  # The filter cannot separate these two centres.
    weight = x[:, 0].double().abs() if is_weighted else None
    points = backend.prepare_points(x, weight, x[0].double())
    labels = torch.arange(ROW_COUNT, device=device)[None] % CLUSTER_COUNT
    if operation == "assign":
        return points.assign_labels(centers, squared_distances=True)[1:]
    if operation == "sum":
        return points.compute_cluster_sums(), points.compute_cluster_sums(labels, CLUSTER_COUNT)
    if operation == "measure":
        return (points.compute_squared_distances(centers),)
    return points.prepare_fuzzy(1.7).compute_statistics(
        centers - points.origin, None, operation == "score"
    )


def _draw_values(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape)).to(device, dtype)


def _make_keys(device: torch.device) -> Tensor:
    return torch.tensor([[123, -456]], dtype=torch.int32, device=device)


def _make_swarm(device: torch.device, settings: SwarmSettings, dim_count: int) -> SwarmState:
    values = _draw_values(device, settings.dtype, 3, 1, settings.particle_count, dim_count)
    position, velocity, best_position = (tensor.clone() for tensor in values)
    bounds = [
        position.new_full((dim_count,) * is_vector, limit)
        for is_vector, limit in zip(settings.bounds_are_vectors, (-1, 1), strict=False)
    ]
    return SwarmState(
        *(position, velocity, best_position),
        best_loss=_draw_values(device, torch.float64, 1, settings.particle_count) + 3,
        keys=_make_keys(device),
        bounds=(bounds[0], bounds[1]) if bounds else None,
        velocity_limit=position.new_ones((), dtype=torch.float64)
        if settings.has_velocity_limit
        else None,
        neighborhood=settings.neighborhood,
        reflect=settings.reflect,
        memory=settings.memory,
    )


def _make_sampler(
    device: torch.device,
    feature_count: int,
    class_count: int,
    squash: float,
    target_dtype: torch.dtype,
) -> BatchSampler:
    x = _draw_values(device, torch.float64, ROW_COUNT, feature_count)
    rows = torch.arange(ROW_COUNT, dtype=torch.int32, device=device)[None]
    return BatchSampler(
        x=x,
        row_indices=rows,
        y=(rows % class_count).float(),
        weight=(1 + rows % 2).float(),
        row_counts=torch.tensor([ROW_COUNT], device=device),
        keys=_make_keys(device),
        scaling=x.new_tensor([0.1, 0.2, 0.9, -2, 2]).view(1, 5, 1).repeat(1, 1, feature_count),
        squash=squash,
        batch_size=ROW_COUNT,
        target_dtype=target_dtype,
    )
