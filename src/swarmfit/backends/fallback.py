"""Disabling a backend on a device where it does not work."""

import warnings

import torch

from swarmfit.errors import SwarmfitWarning

FAILED_DEVICES: set[tuple[str, torch.device]] = set()
"""The (backend name, device) pairs that have fallen back to torch."""


def fall_back_to_torch(name: str, device: torch.device, error: Exception) -> None:
    """Disable the backend `name` on `device` for the rest of the process, and warn once."""
    if (name, device) not in FAILED_DEVICES:
        FAILED_DEVICES.add((name, device))
        reason = " ".join(str(error).split())[-300:]
        message = (
            f"The {name} backend failed on {device}, so the slower torch backend is used. "
            f"{type(error).__name__}: {reason}"
        )
        warnings.warn(message, SwarmfitWarning, stacklevel=1)
