"""Nearest-centre assignment for rows of any magnitude."""

from math import inf

import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.backends.interface import Assignment


def assign_labels(x: Tensor, centers: Tensor) -> Tensor:
    """Return the index of each row's nearest centre, (trials, rows). The lowest index wins a tie.

    `x` is (rows, features) and `centers` is (trials, clusters, features), in any dtypes.
    """
    dtype = torch.float64 if torch.float64 in (x.dtype, centers.dtype) else torch.float32
    return compute_assignment(x.to(dtype), centers.to(dtype)).labels


def compute_assignment(x: Tensor, centers: Tensor) -> Assignment:
    """Return the labels of `assign_labels` and each trial's SSE, for float32 or float64 inputs."""
    x, centers = x.detach(), centers.detach()
    assignment = select_backend(x).prepare_points(x).assign_labels(centers, labels=True)
    if len(x) and x.dtype == torch.float32 and not 1e-24 < sum(assignment.errors.tolist()) < inf:
        # The squared distances may have underflowed or overflowed in float32.
        return compute_assignment(x.double(), centers)
    return assignment
