"""Squared distances from matrix products, without their cancellation error."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from swarmfit.compute import process_state
from swarmfit.compute.devices import compute_median
from swarmfit.compute.thread_pool import split_into_blocks

MAX_FLOAT32_CLUSTERS = 4096  # The float32 method needs a table of all distances between centres.

_PRECISION_LOCK = threading.RLock()


def split_row_blocks(x: Tensor, centers: Tensor) -> list[slice]:
    """Return blocks of rows whose distances from all of `centers` fit in working memory."""
    return split_into_blocks(len(x), 8 * (centers[..., 0].numel() + x.shape[1]), x.device)


def compute_float64_distances(x: Tensor, centers: Tensor) -> Tensor:
    """Return the squared distances from `x` to (..., clusters, features), (..., clusters, rows).

    The product is taken about an origin among the centres. A result within its rounding error is
    set to 0, since that row coincides with a centre.
    """
    origin = compute_median(centers.detach().flatten(0, -2)[:63].double())
    x, centers = x - origin, centers - origin
    row_squares = x.square().sum(-1).unsqueeze(-2)
    squares = centers.square().sum(-1, keepdim=True) - 2 * centers @ x.mT + row_squares
    return squares.masked_fill(squares <= row_squares * (4 * torch.finfo(x.dtype).eps), 0)


def compute_float32_distances(x: Tensor, centers: Tensor, origin: Tensor) -> Tensor:
    """Return the squared distances from `x` to `centers` in float32, (trials, clusters, rows).

    `|x|² - 2xc + |c|²` has an error proportional to `|x|²`, so it only selects an anchor centre a
    near each row. With `r = x - a`, the result is `|r|² + |c - a|² - 2r(c - a)`, whose error is
    like that of rounding x to float32. The smallest distance is then measured directly.
    """
    shifted = centers - origin
    with use_full_precision(x.device):
        scores = shifted.square().sum(2, keepdim=True) / 2 - shifted @ (x - origin).T
        anchors = scores.argmin(1, keepdim=True)
        residuals = x - centers.take_along_dim(anchors.mT, 1)
        products = shifted @ residuals.mT
    center_distances = compute_float64_distances(centers, centers).float()
    offsets = center_distances.gather(2, anchors.expand_as(products))
    squares = offsets - 2 * (products - products.gather(1, anchors))
    squares = (squares + residuals.square().sum(2).unsqueeze(1)).clamp_min(0)
    nearest = squares.argmin(1, keepdim=True)
    residuals = x - centers.take_along_dim(nearest.mT, 1)
    return squares.scatter(1, nearest, residuals.square().sum(2).unsqueeze(1))


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast, TF32 and bfloat16 for the float32 matrix products on `device`."""
    is_cuda = device.type == "cuda"
    library: Any = torch.backends.cuda if is_cuda else torch.backends.mkldnn
    settings = library.matmul
    with _PRECISION_LOCK, ExitStack() as stack:
        stack.enter_context(torch.autocast("cuda" if is_cuda else "cpu", enabled=False))
        if settings.fp32_precision not in ("none", "ieee"):
            stack.enter_context(
                process_state.override_attribute(settings, "fp32_precision", "ieee")
            )
        yield
