"""Calling a user's function on a batch of points, and converting the values that it returns."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from math import nan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarmfit.compute import devices
from swarmfit.compute.process_pool import MapFunction, Workers, get_chunk_count, map_with_workers
from swarmfit.compute.thread_pool import split_range
from swarmfit.errors import InputError

type Function = Callable[..., Any]
type Values = np.ndarray | Tensor

SCALAR_TYPES = frozenset({float, int, np.float64, np.float32, np.int64})  # They need no copy.


class Evaluator:
    """Maps points, (points, dims), to the values of `function(points, *args)`, (points, ...).

    Args:
        name: The name of `function` in error messages.
        batched: False if `function` takes one point, (dims,).
        allow_bool: Whether `function` may return booleans, which count as 0 and 1.
    """

    def __init__(
        self,
        function: Function,
        name: str,
        args: tuple[Any, ...] = (),
        *,
        batched: bool = True,
        workers: Workers | MapFunction = None,
        allow_bool: bool = True,
    ) -> None:
        self._name, self._batched, self._workers = name, batched, workers
        self._call = partial(_call_function, function, name, args, allow_bool)
        if workers is not None:
            self._call = partial(_call_without_grad, self._call)
        self._is_validated = False

    def __call__(self, points: Values) -> Values:
        if not self._batched:
            return _stack_rows(map_with_workers(self._call, points, self._workers), self._name)
        if not self._is_validated:
            return self._evaluate_first_batch(points)
        if self._workers is None:
            return check_row_count(self._call(points), points.shape[0], self._name)
        return self._evaluate_chunks(self._split_points(points))

    def _split_points(self, points: Values) -> list[Values]:
        return [
            points[row_slice]
            for row_slice in split_range(len(points), get_chunk_count(self._workers))
        ]

    def _evaluate_chunks(self, chunks: list[Values]) -> Values:
        results: list[Any] = [
            check_row_count(values, len(chunk), self._name)
            for chunk, values in zip(
                chunks, map_with_workers(self._call, chunks, self._workers), strict=True
            )
        ]
        return torch.cat(results) if torch.is_tensor(results[0]) else np.concatenate(results)

    def _evaluate_first_batch(self, points: Values) -> Values:
        """Evaluate `points` such that a function of one point fails the shape check."""
        # On a square chunk, it would take the rows for its variables and return the right shape.
        chunks = [
            chunk[row_slice]
            for chunk in self._split_points(points)
            for row_slice in split_range(len(chunk), 2 if len(chunk) == chunk.shape[1] else 1)
        ]
        try:
            values = self._evaluate_chunks(chunks)
        except InputError:
            raise
        except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
            is_tensor = torch.is_tensor(points)
            actual_type, other_type = (
                ("a tensor", "arrays") if is_tensor else ("an array", "tensors")
            )
            raise InputError(
                f"{self._name} failed on {actual_type} of points, {tuple(points.shape)}: {error}\n"
                f"If it takes one point, add batched=False. If it needs {other_type}, add "
                f"numpy={is_tensor}"
            ) from error
        self._is_validated = True
        return values


def resolve_args(function: Function, args: Any) -> tuple[Any, ...]:
    """Return `args` as the tuple of arguments that follow the points.

    SciPy's `differential_evolution` unpacks an array, and its `minimize` passes it as one
    argument. The signature of `function` selects between the two.
    """
    if args is None or (isinstance(args, Sequence) and not isinstance(args, str | bytes)):
        args = tuple(args or ())
    elif isinstance(args, np.ndarray | Tensor) and args.ndim and accepts_args(function, len(args)):
        if args.shape != (1,) and accepts_args(function, 1):
            raise InputError(
                f"args with shape {tuple(args.shape)} could be one argument or {len(args)}. Write "
                "args=(array,) for one argument, or args=tuple(array) to unpack it"
            )
        args = tuple(args)
    else:
        args = (args,)
    if args and not accepts_args(function, len(args)):
        raise InputError(
            f"function cannot be called with the points and {len(args)} more arguments. args must "
            "have one item per argument, as in args=(values,)"
        )
    return args


def accepts_args(function: Function, arg_count: int) -> bool:
    """Return whether `function` can be called with the points and `arg_count` more arguments."""
    try:
        signature(function, follow_wrapped=False).bind(*[None] * (1 + arg_count))
    except TypeError:
        return False
    except ValueError:  # Some compiled functions have no signature.
        pass
    return True


def copy_values(values: Any, name: str, allow_bool: bool = True) -> Values:
    """Copy the result of the function `name`, which may reuse its buffer, to an array or tensor.

    Each item of a list becomes one row. Masked values and `None` become NaN.
    """
    if isinstance(values, list | tuple):
        rows = [
            row if type(row) in SCALAR_TYPES else copy_values(row, name, allow_bool)
            for row in values
        ]
        return _stack_rows(rows, name)
    if isinstance(values, Tensor):
        _check_dtype(values.dtype.is_complex, not allow_bool and values.dtype == torch.bool, name)
        values = values.detach() if values.requires_grad else values
        return values.to(
            dtype=torch.float64 if values.is_cpu else devices.get_widest_dtype(values.device),
            copy=True,
        )
    array = np.asanyarray(values)
    if type(array) is np.ndarray and array.dtype.kind in "fiu":
        return array.astype(np.float64)
    _check_dtype(array.dtype.kind == "c", array.dtype.kind == "b" and not allow_bool, name)
    try:
        return np.asarray(np.ma.filled(array.astype(np.float64), nan))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must return real numbers: {error}") from None


def convert_to_array(values: Values) -> np.ndarray:
    """Return `values` as a float64 array, which may share their memory."""
    if isinstance(values, Tensor):
        return values.detach().cpu().double().numpy()
    return np.asarray(values, np.float64)


def check_row_count(values: Values, point_count: int, name: str) -> Values:
    """Return `values` with one row per point, or raise `InputError`."""
    if values.ndim and values.shape[0] == point_count:
        return values
    if point_count == 1 and not values.ndim:  # `squeeze` removes the axis of a single point.
        return values[None]
    value_name = "a loss" if name == "function" else "a value or a row of values"
    raise InputError(
        f"{name} must return {value_name} per point, with shape ({point_count},); got "
        f"{tuple(values.shape)}. For a function of one point, add batched=False"
    )


def _check_dtype(is_complex: bool, is_ambiguous_bool: bool, name: str) -> None:
    if is_complex:
        raise InputError(f"{name} must return real numbers; got complex numbers")
    if is_ambiguous_bool:
        raise InputError(
            f"{name} returned booleans, and True could mean satisfied or violated. Return a "
            "number that is at most 0 where the constraint is satisfied: for a >= b, return b - a"
        )


def _stack_rows(rows: list[Any], name: str) -> Values:
    """Stack floats, arrays and tensors of equal size into (rows,) or (rows, size)."""
    if SCALAR_TYPES.issuperset(map(type, rows)):
        return np.array(rows, np.float64)
    tensor = next((row for row in rows if isinstance(row, Tensor)), None)
    if tensor is None:
        rows = [np.ravel(row) for row in rows]
    else:
        rows = [
            torch.as_tensor(row, dtype=tensor.dtype, device=tensor.device).flatten() for row in rows
        ]
    if len(sizes := {len(row) for row in rows}) > 1:
        raise InputError(f"{name} must return results of one size; got sizes {sorted(sizes)}")
    return np.stack(rows) if tensor is None else torch.stack(rows)


def _call_function(
    function: Function, name: str, args: tuple[Any, ...], allow_bool: bool, points: Values
) -> Any:
    values = function(points, *args)
    if points.ndim == 1:
        if isinstance(values, Tensor) and values.is_cpu and not values.ndim:
            values = values.item()
        if type(values) in SCALAR_TYPES:
            return values
    return copy_values(values, name, allow_bool)


def _call_without_grad(function: Function, points: Values) -> Any:
    with torch.no_grad():  # A worker does not inherit the caller's grad mode.
        return function(points)
