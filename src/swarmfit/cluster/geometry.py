"""Pairwise distances between centres, in float64."""

import torch
from torch import Tensor

from swarmfit.compute.thread_pool import split_into_blocks


def compute_center_distances(centers: Tensor, block: slice) -> Tensor:
    """Return the distances from `centers[:, block]` to all centres, (trials, block, clusters).

    The distance from a centre to itself is NaN.
    """
    centers, indices = centers.double(), torch.arange(centers.shape[1], device=centers.device)
    distances = torch.cdist(centers[:, block], centers, compute_mode="donot_use_mm_for_euclid_dist")
    return distances.masked_fill_(indices[block, None] == indices, torch.nan)


def split_center_blocks(centers: Tensor) -> list[slice]:
    """Return blocks of the cluster axis whose pairwise distances fit in working memory."""
    return split_into_blocks(centers.shape[1], 8 * centers[..., 0].numel(), centers.device)
