"""The variables of a function, and the coordinates in which a swarm searches them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarmfit.compute import devices
from swarmfit.compute.rng import create_generator
from swarmfit.errors import InputError, require_count, require_flag
from swarmfit.swarm.bounds import parse_bounds, round_bounds, split_bounds

INITIAL_SPREAD = 0.2  # The initial spread, as a fraction of the bounds' width.
MIN_DISTINCT_VALUES = 2**12  # A dtype resolves a real variable if its range has this many values.


class Space:
    """Maps positions to points: it exponentiates `log` variables and rounds `integer` ones.

    See `Search` for the arguments.

    Attributes:
        bounds: The lower and upper bounds of the positions, (dims,).
        spread: The typical distance between particles along each dimension, (dims,).
    """

    def __init__(
        self, bounds: Any, dims: int | None, x0: Any, integer: Any, log: Any, numpy: bool | None
    ) -> None:
        require_count("dims", 1 if dims is None else dims)
        raw_bounds = (None, None) if bounds is None else split_bounds(bounds)
        initial_point = None if x0 is None else _parse_point(x0, dims)
        dims = dims if initial_point is None else len(initial_point)
        lower, upper = (bound.numpy() for bound in parse_bounds(raw_bounds, dims, torch.float64))
        is_integer = _parse_mask("integer", integer, len(lower))
        is_log = _parse_mask("log", log, len(lower))
        if initial_point is None and not np.isfinite([lower, upper]).all():
            raise InputError(f"bounds must be finite, unless x0 is given; got {bounds}")
        if initial_point is not None and not np.allclose(
            initial_point.clip(lower, upper), initial_point, 1e-6, 0
        ):
            raise InputError(f"x0 must lie within the bounds; got {x0!r}")
        lower, upper = _round_integer_bounds(lower, upper, is_integer)
        for index in np.flatnonzero(is_log & (lower <= 0)):
            raise InputError(
                f"log variable {index} needs a lower bound above 0; got {lower[index]:g}"
            )

        inputs = [*raw_bounds, x0]
        self.numpy = (
            any(isinstance(value, np.ndarray) for value in inputs) if numpy is None else numpy
        )
        require_flag("numpy", self.numpy)
        tensors = [value for value in inputs if torch.is_tensor(value)]
        self.device = tensors[0].device if tensors else torch.device("cpu")
        float_dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        dtypes = [torch.float64] if self.numpy else float_dtypes
        dtype = dtypes[0] if dtypes else torch.get_default_dtype()
        if not dtypes and not _can_resolve(dtype, lower, upper, is_integer, is_log):
            dtype = devices.get_widest_dtype(self.device)
        extreme_points = [lower, upper] if initial_point is None else [lower, upper, initial_point]
        _check_integer_precision(dtype, extreme_points, is_integer, is_log)

        self._is_integer, self._is_log = torch.from_numpy(is_integer), torch.from_numpy(is_log)
        self._is_identity = not (is_integer | is_log).any()
        limits = round_bounds(torch.from_numpy(lower), torch.from_numpy(upper), dtype)
        # With this margin, the first and last integers are as likely as the others.
        margin = 0.499 * self._is_integer
        low, high = self._encode_points(limits[0] - margin), self._encode_points(limits[1] + margin)
        spread, self._initial_position = INITIAL_SPREAD * (high - low), None
        if initial_point is not None:
            center = self._encode_points(torch.from_numpy(initial_point).to(dtype))
            self._initial_position = center
            unbounded_spread = (center.abs() / 2).where((center != 0) & ~self._is_log, 1)
            spread = spread.where(spread.isfinite(), unbounded_spread)
        elif not spread.isfinite().all():
            raise InputError(f"The width of bounds overflows {dtype}; got {bounds}")
        self._limits = limits[0].to(self.device), limits[1].to(self.device)
        self.bounds = low.to(self.device), high.to(self.device)
        self.spread = spread.to(self.device)
        self._is_integer = self._is_integer.to(self.device)
        self._is_log = self._is_log.to(self.device)

    def sample_positions(self, trial_count: int, particle_count: int, seed: int) -> Tensor:
        """Draw uniformly within the bounds; or put one particle at `x0` and the rest around it."""
        shape = particle_count, len(self.spread)
        generators = [create_generator(seed, "start", trial) for trial in range(trial_count)]
        if self._initial_position is None:
            arrays = [generator.random(shape) for generator in generators]
        else:
            arrays = [generator.normal(size=shape) for generator in generators]
        samples = torch.from_numpy(np.stack(arrays)).to(self.spread.dtype).to(self.device)
        if self._initial_position is None:
            return self.bounds[0].lerp(self.bounds[1], samples)
        scales = torch.cat([torch.zeros(1), torch.logspace(-2, 0, particle_count - 1)]).to(samples)
        return self._initial_position.to(self.device) + samples * scales[:, None] * self.spread

    def decode_points(self, position: Tensor) -> Tensor:
        """Return the variables' values at `position`, (..., dims). It may return `position`."""
        if self._is_identity:
            return position
        values = position.exp().where(self._is_log, position)
        # Adding 0.0 converts -0.0 to 0.0.
        values = (values.round() + 0.0).where(self._is_integer, values)
        return values.clamp(*self._limits)

    def copy_points(self, points: Tensor, indices: np.ndarray | None = None) -> Any:
        """Copy `points`, (..., dims), or the rows at `indices`, to the user's (points, dims)."""
        if self.numpy:
            array = points.numpy() if points.is_cpu else points.numpy(force=True)
            array = array.reshape(-1, array.shape[-1])
            return array.copy() if indices is None else array[indices]
        points = points.flatten(0, -2)
        return points.clone() if indices is None else points[torch.from_numpy(indices)]

    def describe_variables(self) -> list[np.ndarray]:
        """Return the float64 lower and upper limits, and the integer and log masks."""
        limits = [limit.cpu().double().numpy() for limit in self._limits]
        return [*limits, self._is_integer.cpu().numpy(), self._is_log.cpu().numpy()]

    def convert_output(self, values: Tensor) -> Any:
        """Return `values` as an array if the user works with arrays."""
        return values.numpy(force=True) if self.numpy else values

    def _encode_points(self, values: Tensor) -> Tensor:
        return values.log().where(self._is_log, values)


def _parse_point(x0: Any, dims: int | None) -> np.ndarray:
    point = (
        x0.detach().cpu().double().numpy().copy() if torch.is_tensor(x0) else np.array(x0, float)
    )
    if point.ndim != 1 or not np.isfinite(point).all():
        raise InputError(f"x0 must be one finite number per dimension; got {x0!r}")
    if dims not in (None, len(point)):
        raise InputError(f"x0 has {len(point)} values; expected dims={dims}")
    return point


def _parse_mask(name: str, selection: Any, dim_count: int) -> np.ndarray:
    """Return a mask, (dims,), from booleans, SciPy's mask of 0 and 1, or distinct indices."""
    selection = selection.tolist() if torch.is_tensor(selection) else selection
    values = np.asarray(False if selection is None else selection)
    if values.dtype == bool and values.shape in ((), (1,), (dim_count,)):
        return np.full(dim_count, values)
    candidate_masks = []
    if values.dtype.kind in "iuf" and values.ndim <= 1:
        if values.shape in ((), (dim_count,)) and np.isin(values, (0, 1)).all():
            candidate_masks.append(np.full(dim_count, values == 1))
        is_index = values.dtype.kind != "f" or not values.size
        if is_index and ((-dim_count <= values) & (values < dim_count)).all():
            mask = np.zeros(dim_count, bool)
            mask[values.astype(int)] = True
            if mask.sum() == values.size:
                candidate_masks.append(mask)
    if not candidate_masks:
        raise InputError(
            f"{name} must be a boolean, a mask of length {dim_count}, or distinct indices below "
            f"{dim_count}; got {values.tolist()}"
        )
    if len(candidate_masks) > 1:
        raise InputError(
            f"{name}={values.tolist()} could be a mask, as in SciPy, or indices. For the mask, "
            f"write {name}={candidate_masks[0].tolist()}; for the indices, "
            f"{name}={candidate_masks[1].tolist()}"
        )
    return candidate_masks[0]


def _round_integer_bounds(
    lower: np.ndarray, upper: np.ndarray, is_integer: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    rounded_lower = np.where(is_integer, np.ceil(lower), lower)
    rounded_upper = np.where(is_integer, np.floor(upper), upper)
    for index in np.flatnonzero(rounded_lower > rounded_upper):
        raise InputError(
            f"integer variable {index} has no integer within bounds "
            f"[{lower[index]:g}, {upper[index]:g}]"
        )
    return rounded_lower, rounded_upper


def _compute_spacing(dtype: torch.dtype, magnitude: np.ndarray, is_log: np.ndarray) -> np.ndarray:
    """Return the approximate spacing of each variable's representable values at `magnitude`."""
    log_magnitude = np.log(np.where(is_log, magnitude, 1))
    return torch.finfo(dtype).eps * magnitude * (0.5 + np.abs(log_magnitude))


def _can_resolve(
    dtype: torch.dtype,
    lower: np.ndarray,
    upper: np.ndarray,
    is_integer: np.ndarray,
    is_log: np.ndarray,
) -> bool:
    """Return whether `dtype` has the range and the precision for every variable."""
    info, magnitudes = torch.finfo(dtype), np.abs([lower, upper])
    overflows = (magnitudes[np.isfinite(magnitudes)] > info.max / 2).any()
    if overflows or (lower[is_log] < info.tiny).any():
        return False
    spacing, width = _compute_spacing(dtype, magnitudes.max(0), is_log) + info.tiny, upper - lower
    max_spacing = np.where(is_integer, 1, np.where(width > 0, width / MIN_DISTINCT_VALUES, np.inf))
    return bool((spacing <= max_spacing).all())


def _check_integer_precision(
    dtype: torch.dtype, points: list[np.ndarray], is_integer: np.ndarray, is_log: np.ndarray
) -> None:
    """Raise `InputError` if `dtype` skips integers below the finite values of `points`."""
    if not is_integer.any():
        return
    magnitude = np.nan_to_num(np.abs(points), posinf=0).max(0)
    for index in np.flatnonzero(is_integer & (_compute_spacing(dtype, magnitude, is_log) > 1)):
        advice = "" if dtype == torch.float64 else ", or pass float64 bounds and x0"
        raise InputError(
            f"integer variable {index} reaches {magnitude[index]:g}, where {dtype} cannot "
            f"represent every integer. Narrow its bounds{advice}"
        )
