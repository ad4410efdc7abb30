"""Function minimization: a loop over `Search`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import isfinite
from typing import Any

import torch

from swarmfit.compute.process_pool import MapFunction, Workers, require_workers
from swarmfit.errors import InputError, SwarmfitWarning, require_flag
from swarmfit.swarm.ask_tell import Search
from swarmfit.swarm.constraints import resolve_constraints
from swarmfit.swarm.evaluation import Evaluator, Function, resolve_args
from swarmfit.swarm.result import OptimizeResult


@torch.no_grad()
def minimize(
    function: Function,
    bounds: Any = None,
    *,
    args: Any = (),
    batched: bool = True,
    constraints: Any = None,
    workers: Workers | MapFunction = None,
    callback: Callable[[OptimizeResult], Any] | None = None,
    progress: bool = False,
    state: dict[str, Any] | None = None,
    **search_options: Any,
) -> OptimizeResult:
    """Search for the minimum of `function`. Ctrl-C returns the best result so far.

    Args:
        function: Maps points, (points, dims), and `args` to losses, (points,). It receives the
            feasible particles of all trials in one call, under `torch.no_grad()`.
        args: A tuple of further arguments, or one argument. Constraints that require further
            arguments also receive them.
        batched: False if `function` and the constraint functions take one point, (dims,).
        workers: A process count, an executor or a `map` function that evaluates `function`.
        callback: Called with the current result after each iteration. It stops the search by
            returning True or raising `StopIteration`.
        progress: Whether to show a progress bar.
        state: The `state` of an earlier result, from which the search resumes.
        search_options: The other arguments of `Search`.
    """
    require_flag("batched", batched)
    if not callable(workers):
        require_workers(workers)
    args = resolve_args(function, args)
    evaluate = Evaluator(function, "function", args, batched=batched, workers=workers)
    constraints = resolve_constraints(constraints, args, batched)
    if not batched and not _contains_tensor([bounds, search_options.get("x0")]):
        search_options.setdefault("numpy", True)
    search = Search(bounds, constraints=constraints, **search_options)
    if state is not None:
        search.load_state_dict(state)

    stop_reason = None
    try:
        with _show_progress(search, progress) as update_progress:
            while not (search.done or stop_reason):
                points = search.propose_points()
                search.record_losses(evaluate(points) if points.shape[0] else points[:, 0])
                if callback and _run_callback(callback, search.result):
                    stop_reason = "callback"
                update_progress()
    except KeyboardInterrupt:
        if not search.batch_count:
            raise
        stop_reason = "interrupted"
        warnings.warn("minimize was interrupted, and returns its best result", SwarmfitWarning, 3)
    result = search.result
    if not (stop_reason or isfinite(result.loss)):
        if not result.evaluations:
            raise InputError(
                f"No point satisfied the constraints; the smallest violation was at "
                f"{result.position}"
            )
        raise InputError("The loss was NaN or infinite for every particle")
    return replace(result, stopped=stop_reason or result.stopped)


def _run_callback(callback: Callable[[OptimizeResult], Any], result: OptimizeResult) -> bool:
    """Return whether `callback` requests a stop."""
    try:
        return bool(callback(result))
    except StopIteration:
        return True


def _contains_tensor(value: Any) -> bool:
    return torch.is_tensor(value) or (
        isinstance(value, list | tuple) and any(map(_contains_tensor, value))
    )


@contextmanager
def _show_progress(search: Search, enabled: bool) -> Iterator[Callable[[], None]]:
    if not enabled:
        yield lambda: None
        return
    from rich.progress import Progress

    with Progress() as bar:
        task = bar.add_task("", total=search.swarm.rule.iterations)
        yield lambda: bar.update(
            task, completed=search.swarm.iteration, description=f"Best {search.loss:.6g}"
        )
