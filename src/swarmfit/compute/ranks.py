"""Collective operations on a table that is sharded by rows, contiguously and in rank order."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from swarmfit.errors import InputError


@dataclass(frozen=True)
class Ranks:
    """This process's rank in the default `torch.distributed` group, and that group's size.

    The default is a single process. Every rank must make the same calls in the same order, and
    never from a worker thread.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def world(cls) -> Ranks:
        """Return the default process group, or a single process if none is initialized."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Return the elementwise sum of every rank's `tensor`."""
        return self._all_reduce(tensor, "SUM")

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        """Return the elementwise maximum of every rank's `tensor`."""
        return self._all_reduce(tensor, "MAX")

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return every rank's `value`, a small picklable object, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def get_shard(self, row_count: int) -> slice:
        """Return this rank's rows of a table that has `row_count` rows in total."""
        return slice(row_count * self.rank // self.size, row_count * (self.rank + 1) // self.size)

    def locate_shard(self, local_row_count: int) -> tuple[int, int]:
        """Return the global index of this rank's first row, and the total row count."""
        row_counts = self.all_gather(local_row_count)
        return sum(row_counts[: self.rank]), sum(row_counts)

    def gather_rows(self, shard: Tensor, indices: Tensor) -> Tensor:
        """Return the rows at the global `indices` on every rank, given each rank's `shard`."""
        if self.size == 1:
            return shard[indices]
        local_indices = indices - self.locate_shard(len(shard))[0]
        is_local = (local_indices >= 0) & (local_indices < len(shard))
        rows = shard.new_zeros(*indices.shape, *shard.shape[1:])
        rows[is_local] = shard[local_indices[is_local]]
        return self.all_reduce_sum(rows)

    def _all_reduce(self, tensor: Tensor, operation: str) -> Tensor:
        if self.size == 1:
            return tensor
        # The configuration lists each device type with its backend: "cpu:gloo,cuda:nccl".
        device_types = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
        device = tensor.device if tensor.device.type in device_types else device_types[0]
        reduced = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(reduced, getattr(dist.ReduceOp, operation))
        return reduced.to(tensor.device)


SINGLE_PROCESS = Ranks()


def run_and_broadcast_errors[Value](function: Callable[[], Value], ranks: Ranks) -> Value:
    """Return this rank's `function()`, which must not call a collective operation.

    If it raises `InputError` or `MemoryError` on any rank, every rank raises `InputError` with the
    lowest such rank's message, so that no rank blocks in a later collective.
    """
    local_message = None
    try:
        result = function()
    except InputError as error:
        local_message = str(error)
    except MemoryError:
        local_message = (
            "The table does not fit in memory. Use fewer rows or columns, or more machines"
        )
    for error_message in filter(None, ranks.all_gather(local_message)):
        raise InputError(error_message)
    return result
