"""Encoding settings for `torch.load(weights_only=True)`, and migrating pickled attributes."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from swarmfit.errors import InputError


def convert_to_builtin(value: Any) -> Any:
    """Return `value` with its numbers, strings, sequences and arrays as built-ins or tensors."""
    if isinstance(value, bool | torch.Tensor):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # `str(value)` would give the name of an enumeration's member.
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.size > 2 and array.dtype.kind in "fiu":  # Two numbers are a range.
            return torch.from_numpy(np.array(array, np.float64, order="C"))
        return convert_to_builtin(array.tolist())
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(map(convert_to_builtin, value))
    return value


def encode_rule(rule: Any) -> Any:
    """Return a built-in rule's name or a dotted path as it is, and a class or object by name only.

    As with the functions of `LambdaLR`, a checkpoint then holds no code.
    """
    if isinstance(rule, str):
        return convert_to_builtin(rule)
    return {"class": (rule if isinstance(rule, type) else type(rule)).__name__}


def decode_rule(saved_rule: Any, current_rule: Any) -> Any:
    """Invert `encode_rule`, taking a class or object from the loading optimizer."""
    if not isinstance(saved_rule, dict):
        return saved_rule
    if saved_rule != encode_rule(current_rule):
        raise InputError(
            f"The state was saved with rule={saved_rule['class']}, but this optimizer has "
            f"rule={current_rule!r}. Pass the same rule to PSO before load_state_dict"
        )
    return current_rule


def rename_keys(state: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    """Return a copy of `state` in which each key that is in `new_names` is replaced."""
    return {new_names.get(name, name): value for name, value in state.items()}
