"""`torch.vmap` with a fallback to a Python loop."""

from collections.abc import Callable

import torch
from torch import Tensor


def vmap_or_loop(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Map `function` over the first axis of its arguments, in a loop once `vmap` has failed."""
    use_vmap = True

    def map_function(*tensors: Tensor) -> Tensor:
        nonlocal use_vmap
        if use_vmap:
            try:
                return torch.vmap(function, randomness="same")(*tensors)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # If vmap is not the cause, the loop raises the error again.
                use_vmap = False
        return torch.stack([function(*arguments) for arguments in zip(*tensors, strict=True)])

    return map_function
