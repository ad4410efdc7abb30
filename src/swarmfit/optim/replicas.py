"""Keeping a model identical across the ranks of `DistributedDataParallel` (DDP).

DDP averages gradients, and a swarm has none. So the ranks hold equal swarms and average losses.
"""

from collections.abc import Collection
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from swarmfit.errors import InputError


class Replicas:
    """The ranks of `wrappers`, whose collectives take tensors on `device`.

    Every rank must make the same calls in the same order.
    """

    def __init__(self, wrappers: list[DistributedDataParallel], device: torch.device) -> None:
        self.wrappers, self._group, self._device = wrappers, wrappers[0].process_group, device
        groups = (wrapper.process_group for wrapper in wrappers)
        if len({tuple(dist.get_process_group_ranks(group)) for group in groups}) > 1:
            raise InputError(
                "The parameters belong to DistributedDataParallel modules with different "
                "process_group ranks. Use one PSO for each process group"
            )

    def reduce_mean(self, tensor: Tensor) -> Tensor:
        """Return the elementwise mean of every rank's `tensor`."""
        total = tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._group)
        return total / self._group.size()

    def reduce_minimum(self, *values: int) -> list[int]:
        """Return the minimum over the ranks of each of `values`, which must fit in int64."""
        tensor = torch.tensor(values, device=self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._group)
        return tensor.tolist()

    def compare_values(self, *values: int) -> list[bool]:
        """Return whether each of `values` is equal on all ranks."""
        minima = self.reduce_minimum(*values, *(~value for value in values))
        pairs = zip(minima[: len(values)], minima[len(values) :], strict=True)
        return [minimum == ~inverted_maximum for minimum, inverted_maximum in pairs]

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """Return a copy of the first rank's `tensor`."""
        received = tensor.to(self._device, copy=True)
        dist.broadcast(received, group=self._group, group_src=0)
        return received.to(tensor.device)

    def synchronize_seeds(self, seeds: list[int], settings: object) -> list[int]:
        """Return the first rank's `seeds`. Raise unless all ranks' `settings` have one `repr`."""
        has_same_seeds, has_same_settings = self.compare_values(
            *(crc32(repr(values).encode()) for values in (seeds, settings))
        )
        if not has_same_settings:
            raise InputError(
                "Under DistributedDataParallel, the parameters, PSO settings or iteration counts "
                "differ between ranks. Give every rank the same settings and weights, and call "
                "load_state_dict on all ranks"
            )
        seeds = seeds.copy()
        if not has_same_seeds:
            dist.broadcast_object_list(seeds, group=self._group, device=self._device, group_src=0)
        return seeds

    def broadcast_buffers(self) -> None:
        """Synchronize buffers as DDP is configured to. Without autograd it does so only once."""
        for wrapper in self.wrappers:
            wrapper.require_forward_param_sync = True
            if wrapper.will_sync_module_buffers():
                wrapper._sync_buffers()
            wrapper.require_forward_param_sync = False


def find_replicas(modules: Collection[nn.Module], parameters: list[Tensor]) -> Replicas | None:
    """Return the ranks that replicate `parameters`, if the closure runs through their DDP wrapper.

    The wrapper is among the closure's `modules`, or the step itself runs inside the wrapper's
    forward pass, as in Lightning's manual optimization.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return None
    parameter_ids = {*map(id, parameters)}
    wrappers = [
        module
        for module in (*modules, DistributedDataParallel._get_active_ddp_module())
        if isinstance(module, DistributedDataParallel)
        and not parameter_ids.isdisjoint(map(id, module.parameters()))
    ]
    return Replicas(wrappers, parameters[0].device) if wrappers else None
