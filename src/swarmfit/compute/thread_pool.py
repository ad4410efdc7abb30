"""Splitting work into blocks and running them on a thread pool.

On a CPU, small blocks stay in the cache, and one block per worker thread is faster and less
variable than torch's intra-op threading of small operations. On an accelerator, launch overhead
dominates, so blocks are large and run sequentially.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import cache
from itertools import pairwise

import torch

from swarmfit.compute.native_threads import swap_thread_counts

CPU = torch.device("cpu")
WORKER_COUNT: ContextVar[int | None] = ContextVar("worker_count", default=None)
"""If set, it replaces `torch.get_num_threads()` as the number of worker threads."""

CPU_BLOCK_BYTES = 2**21
ACCELERATOR_BLOCK_BYTES = 2**30


def get_worker_count(device: torch.device) -> int:
    """Return the thread count of `map_in_threads`. On a CPU it follows `torch.set_num_threads`."""
    return (WORKER_COUNT.get() or torch.get_num_threads()) if device.type == "cpu" else 1


def split_range(item_count: int, max_slice_count: int) -> list[slice]:
    """Split `range(item_count)` into at most `max_slice_count` slices of nearly equal length."""
    slice_count = max(1, min(max_slice_count, item_count))
    edges = [item_count * index // slice_count for index in range(slice_count + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def split_into_blocks(item_count: int, item_bytes: int, device: torch.device) -> list[slice]:
    """Split `range(item_count)` into slices that fit the block size of `device`.

    `item_bytes` is the working memory of one item.
    """
    block_bytes = CPU_BLOCK_BYTES if device.type == "cpu" else ACCELERATOR_BLOCK_BYTES
    items_per_block = max(1, block_bytes // max(1, item_bytes))
    return split_range(item_count, -(-item_count // items_per_block))


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    device: torch.device,
    threaded: bool = True,
) -> list[Result]:
    """Return `function(item)` for each item, without autograd, and in parallel if `threaded`."""
    thread_count = get_worker_count(device) if threaded else 1
    function = torch.no_grad()(function)
    if thread_count == 1 or len(items) == 1:
        return [function(item) for item in items]
    function = torch.inference_mode()(function) if torch.is_inference_mode_enabled() else function
    futures = [get_pool(thread_count).submit(function, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:  # After an error or Ctrl-C, no worker may still write to the caller's tensors.
        wait([future for future in futures if not future.cancel()])


def get_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return this process's pool of `thread_count` threads, each of which runs torch serially."""
    return _create_pool(thread_count, os.getpid())


@cache
def _create_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is part of the cache key, because a forked process inherits no threads."""
    return ThreadPoolExecutor(thread_count, "swarmfit", swap_thread_counts, (1, 1))
