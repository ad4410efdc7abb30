"""The reference backend, which runs on every device and dtype and defines the interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from math import inf

import torch
from torch import Tensor

from swarmfit.backends.cluster_sums import WEIGHT, compute_centers
from swarmfit.backends.formulas import draw_integer, draw_uniform_pair, scale_features
from swarmfit.backends.interface import Batch, BatchSampler, MLPSpec, ModuleSpec, Step, SwarmState
from swarmfit.backends.losses import Loss
from swarmfit.backends.torch.network import TorchNetwork
from swarmfit.backends.torch.points import TorchPoints
from swarmfit.backends.torch.swarm import (
    Iteration,
    apply_velocity_update,
    compute_attractor,
    replace_nonfinite_losses,
    split_keys,
    unpack_step,
)


class TorchBackend:
    """The operations that a backend may accelerate. None of them synchronizes with the host."""

    name = "torch"

    def check_device(self, device: torch.device) -> None:
        """Raise `NotImplementedError` if this backend cannot run tensors on `device`."""

    def create_execution_scope(self, position: Tensor) -> AbstractContextManager[None]:
        """Return the context in which to run a sequence of torch operations on `position`."""
        return nullcontext()

    def time_compilation(self, report: Callable[[float], None]) -> AbstractContextManager[object]:
        """Return a context that reports the seconds spent compiling or loading kernels, if any."""
        return nullcontext()

    def draw_uniforms(
        self, swarm: SwarmState, iteration: Iteration, first_counter: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return two tensors of uniform numbers in [0, 1), each like `swarm.position`."""
        x = swarm.position
        counters = first_counter + torch.arange(x[0].numel(), dtype=torch.int32, device=x.device)
        r1, r2 = draw_uniform_pair(*split_keys(swarm), iteration, counters.view_as(x[0]))
        return r1.to(x.dtype), r2.to(x.dtype)

    def move_particles(self, swarm: SwarmState, step: Step | Tensor) -> None:
        """Apply the velocity update. A tensor `step` is one row of a schedule."""
        values = step if isinstance(step, Step) else unpack_step(step)
        attractor = compute_attractor(swarm, values.iteration)
        uniforms = TorchBackend.draw_uniforms(self, swarm, values.iteration)
        apply_velocity_update(swarm, values, swarm.best_position, attractor, *uniforms)

    def update_bests(self, swarm: SwarmState, losses: Tensor) -> None:
        """Replace each personal best whose particle has a lower loss, (trials, particles)."""
        if not swarm.memory:
            swarm.best_loss.fill_(inf)
        losses = replace_nonfinite_losses(losses)
        is_improved = (losses < swarm.best_loss).unsqueeze(2)
        torch.where(is_improved, swarm.position, swarm.best_position, out=swarm.best_position)
        torch.minimum(swarm.best_loss, losses, out=swarm.best_loss)

    def draw_batch(self, sampler: BatchSampler, iteration: Iteration) -> Batch:
        """Return each trial's mini-batch for `iteration`."""
        counters = torch.arange(sampler.batch_size, dtype=torch.int32, device=sampler.x.device)
        key, salt = sampler.keys.split(1, 1)
        indices = draw_integer(sampler.row_counts[:, None], key, salt, iteration, counters)
        fill, shift, gain, low, high = sampler.scaling.split(1, 1)
        x = sampler.x[sampler.row_indices.gather(1, indices)]
        return Batch(
            scale_features(
                x, fill, shift, gain, low, high, sampler.squash, sampler.compress
            ).float(),
            sampler.y.gather(1, indices).to(sampler.target_dtype),
            sampler.weight.gather(1, indices) / sampler.batch_size,
        )

    def prepare_network(
        self, spec: MLPSpec | ModuleSpec, loss: Loss, batches: Batch | BatchSampler
    ) -> TorchNetwork:
        """Prepare to evaluate swarms of `spec` on one batch, or on a new batch per iteration."""
        return TorchNetwork(self, spec, loss, batches)

    def prepare_points(
        self,
        x: Tensor,
        weight: Tensor | None = None,
        origin: Tensor | None = None,
        min_weight: float = 0.0,
    ) -> TorchPoints:
        """Prepare a table for clustering; see `TorchPoints` for the arguments."""
        return TorchPoints(x, weight, origin, min_weight)

    def merge_clusters(self, sums: Tensor, merge_count: int) -> Tensor:
        """Merge, `merge_count` times, the two clusters that add the least SSE (Ward, 1963).

        `sums` is (sets, clusters, features + 2), and the result has `merge_count` fewer clusters.
        """
        set_indices = torch.arange(len(sums), device=sums.device)
        sums = sums.clone()
        for _ in range(merge_count):
            centers, inverse_weights = compute_centers(sums), 1 / sums[..., WEIGHT]
            costs = torch.cdist(centers, centers).square_()
            costs.div_(inverse_weights.unsqueeze(1) + inverse_weights.unsqueeze(2))
            costs.diagonal(dim1=1, dim2=2).fill_(inf)
            pair, cluster_count = costs.flatten(1).argmin(1), sums.shape[1]
            pair_indices = torch.stack([pair // cluster_count, pair % cluster_count])
            kept, removed = pair_indices.aminmax(dim=0)
            sums[set_indices, kept] += sums[set_indices, removed]
            sums[set_indices, removed] = sums[:, -1].clone()
            sums = sums[:, :-1]
        return sums
