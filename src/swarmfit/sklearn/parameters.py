"""Converting the constructor parameters that all estimators share."""

from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

from swarmfit.compute.thread_pool import CPU
from swarmfit.errors import InputError

type Device = str | torch.device
type RandomState = int | np.random.RandomState | None


def resolve_device(device: Device) -> torch.device:
    """Return `device`, or raise `InputError` if a float64 tensor cannot be allocated on it."""
    if device == "cpu":
        return CPU
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"device={device!r} cannot be used: {error}") from error


def resolve_seed(random_state: RandomState) -> int:
    """Return a seed. An integer is used as is, so that an estimator matches its module."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def drop_none_values(**settings: Any) -> dict[str, Any]:
    """Return the settings that are not `None`, so that the others take their defaults."""
    return {name: value for name, value in settings.items() if value is not None}
