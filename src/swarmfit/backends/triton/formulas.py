"""The functions and constants of `backends.formulas`, in the form that Triton compiles."""

from types import FunctionType
from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from swarmfit.backends import formulas
from swarmfit.backends.triton import operations


def _define_formulas(namespace: dict[str, Any]) -> None:
    """Bind each formula to `namespace`, in which the operations are Triton's."""
    namespace["Values"] = tl.tensor  # Triton evaluates the annotations in a function's source.
    for name, value in vars(formulas).items():
        if isinstance(value, int | float):
            namespace[name] = tl.constexpr(value)
        elif isinstance(value, FunctionType) and not name.startswith("__"):
            if value.__module__ == formulas.__name__:
                namespace[name] = triton.jit(FunctionType(value.__code__, namespace))
            else:
                namespace[name] = getattr(operations, name)


if TYPE_CHECKING:
    from swarmfit.backends.formulas import *  # noqa: F403
else:
    _define_formulas(globals())
