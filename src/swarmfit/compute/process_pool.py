"""Evaluating slow functions in parallel, in joblib's processes or on a user's executor."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any

from swarmfit.errors import require_count

type Workers = int | Executor | None
"""A process count, -1 for one process per core, an executor, or `None` for the calling thread."""

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""A callable with the signature of `map`, such as `multiprocessing.Pool.map`."""

EXECUTOR_CHUNK_COUNT = 16  # An executor or a map does not expose its worker count.


def require_workers(workers: object) -> None:
    """Raise `SettingError` unless `workers` is a valid `Workers` value."""
    if workers not in (None, -1) and not isinstance(workers, Executor):
        require_count("workers", workers)


def get_chunk_count(workers: Workers | MapFunction) -> int:
    """Return the number of chunks into which a batch is split for `workers`."""
    if isinstance(workers, Executor) or callable(workers):
        return EXECUTOR_CHUNK_COUNT
    if workers != -1:
        return workers or 1
    from joblib import cpu_count

    return cpu_count()


def map_with_workers(
    function: Callable[[Any], Any], items: Iterable[Any], workers: Workers | MapFunction
) -> list[Any]:
    """Return `function(item)` for each item. Each process has a private copy of `function`."""
    if workers in (None, 1):
        return [function(item) for item in items]
    from joblib import Parallel, delayed, wrap_non_picklable_objects

    map_items = workers.map if isinstance(workers, Executor) else workers
    if callable(map_items):
        # The pickler of multiprocessing would move the tensors of `function` to shared memory.
        return list(map_items(wrap_non_picklable_objects(function, keep_wrapper=False), items))
    # By default, joblib uses threads within another joblib job and maps large arrays read-only.
    parallel = Parallel(workers, backend="loky", mmap_mode="c")
    return parallel(delayed(function)(item) for item in items)
