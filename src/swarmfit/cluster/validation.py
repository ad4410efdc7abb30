"""Validation of array-like arguments, and their conversion to tensors."""

from math import isfinite

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from swarmfit.errors import InputError

type TensorLike = Tensor | ArrayLike


def to_float_tensor(name: str, values: TensorLike, device: torch.device | None = None) -> Tensor:
    """Convert `values` to a contiguous tensor, on `device` unless that is `None`.

    Floats of up to 32 bits become float32, and other dtypes float64. `name` is the parameter name
    for error messages.
    """
    if not isinstance(values, Tensor):
        require_unmasked(name, values)
        try:
            array = np.asarray(values)
            fits_float32 = array.dtype.kind == "f" and array.dtype.itemsize <= 4
            array_dtype = "c16" if array.dtype.kind == "c" else "f4" if fits_float32 else "f8"
            # Unlike `from_numpy`, this accepts a read-only array, such as a mapped file.
            values = torch.from_dlpack(np.require(array, array_dtype, ["C", "A", "E"]))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be a dense array of numbers: {error}") from error
    if values.is_complex() or values.layout != torch.strided:
        raise InputError(
            f"{name} must be a dense array of real numbers; "
            f"got dtype {values.dtype} and layout {values.layout}"
        )
    fits_float32 = values.is_floating_point() and values.element_size() <= 4
    dtype = torch.float32 if fits_float32 else torch.float64
    if values.dtype != dtype or device not in (None, values.device):
        values = values.to(device).to(dtype)
    return values.contiguous()


def to_feature_matrix(x: TensorLike, device: torch.device | None = None) -> Tensor:
    """Convert `x` with `to_float_tensor`, and require the shape (rows, features)."""
    x = to_float_tensor("x", x, device)
    if x.ndim != 2 or x.shape[1] == 0:
        raise InputError(
            f"x must have shape (rows, features); got {tuple(x.shape)}. "
            "For one feature, pass x.reshape(-1, 1)"
        )
    return x


def is_all_finite(values: Tensor) -> bool:
    """Return whether no element is NaN or infinite. A finite sum avoids allocating a mask."""
    return isfinite(values.sum()) or bool(values.isfinite().all())


def require_unmasked(name: str, values: object) -> None:
    """Reject masked elements, whose underlying values, such as -9999, `np.asarray` would expose."""
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise InputError(f"{name} contains masked values; impute or drop them first")


def require_finite(name: str, is_finite: bool) -> None:
    """Raise `InputError` for the parameter `name` unless `is_finite`."""
    if not is_finite:
        raise InputError(f"{name} contains NaN or infinite values; impute or drop them first")
