"""Running kernels on as many threads as torch may use."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from swarmfit.compute import thread_pool
from swarmfit.compute.native_threads import swap_thread_counts

WAKE_CYCLES = 400_000  # The minimum work, in CPU cycles, that justifies waking a thread.
MAX_CHUNK_CYCLES = 2e8  # Python handles Ctrl-C only between chunks.
CHUNKS_PER_THREAD = 4  # Several chunks per thread balance the load.


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Run this thread's torch operations serially, and leave its thread count to the kernels.

    After each small operation, torch's idle threads spin for milliseconds on the same cores.
    """
    token = thread_pool.WORKER_COUNT.set(thread_pool.get_worker_count(thread_pool.CPU))
    previous_counts = swap_thread_counts(1, 1)
    try:
        yield
    finally:
        swap_thread_counts(*previous_counts)
        thread_pool.WORKER_COUNT.reset(token)


def run_threads(worker: Callable[[Iterator[int]], None], index_count: int) -> None:
    """Call `worker(indices)` once per thread, on one shared iterator over `range(index_count)`.

    The calling thread is one of the workers, so a thread that wakes late causes little delay.
    """
    thread_count, indices = thread_pool.get_worker_count(thread_pool.CPU), iter(range(index_count))
    worker_count = min(thread_count, index_count) - 1
    futures = [
        thread_pool.get_pool(thread_count).submit(worker, indices) for _ in range(worker_count)
    ]
    try:
        worker(indices)
    finally:
        deque(indices, maxlen=0)  # After an error or Ctrl-C, the workers get no further index.
        for future in futures:
            if not future.cancel():
                future.result()


def run_jobs(
    kernel: Callable[..., None],
    create_workspace: Callable[[], Any],
    job_count: int,
    total_cycles: float,
) -> None:
    """Call `kernel(workspace, start, stop)` on chunks of `range(job_count)`.

    Each thread creates one workspace. `total_cycles`, the estimated cost of all jobs, determines
    the number of chunks.
    """
    if job_count == 1 or total_cycles < 2 * WAKE_CYCLES:
        return kernel(create_workspace(), 0, job_count)
    min_chunk_count = CHUNKS_PER_THREAD * thread_pool.get_worker_count(thread_pool.CPU)
    chunk_count = int(max(min_chunk_count, total_cycles / MAX_CHUNK_CYCLES))
    chunks = thread_pool.split_range(job_count, chunk_count)

    def run_chunks(chunk_indices: Iterator[int]) -> None:
        workspace = create_workspace()
        for chunk in map(chunks.__getitem__, chunk_indices):
            kernel(workspace, chunk.start, chunk.stop)

    return run_threads(run_chunks, len(chunks))
