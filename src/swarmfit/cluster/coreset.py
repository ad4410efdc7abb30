"""Coresets: small weighted samples that replace a large dataset during initialization.

The rows are drawn by importance sampling (Bachem, Lucic and Krause, 2018). A uniform sample would
miss a few distant rows that need a separate centre; here their inclusion probability is near 1.
"""

from dataclasses import replace

import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.cluster.dataset import MIN_RELATIVE_WEIGHT, ClusterDataset
from swarmfit.cluster.initialization import draw_uniforms
from swarmfit.compute.ranks import SINGLE_PROCESS
from swarmfit.compute.rng import create_generator
from swarmfit.compute.thread_pool import split_into_blocks

REFERENCE_ROW_COUNT = 32  # the number of random rows from which distances are measured


def get_coreset_size(cluster_count: int) -> int:
    """Return the default `size` of a coreset on which `cluster_count` centres are initialized."""
    return max(8192, 64 * cluster_count)


def sample_coreset(dataset: ClusterDataset, size: int, seed: int) -> ClusterDataset:
    """Return about `size` weighted rows, or all rows of a smaller dataset, on every rank."""
    if dataset.total_row_count <= size and dataset.ranks.size == 1:
        return dataset
    x, weight = dataset.x, dataset.points.weight
    if dataset.total_row_count > size:
        indices, weight = _draw_local_rows(dataset, size, seed)
        x = x[indices]

    def gather_rows(local_rows: Tensor) -> Tensor:
        return torch.cat(dataset.ranks.all_gather(local_rows.cpu())).to(local_rows.device)

    x, weight = gather_rows(x), None if weight is None else gather_rows(weight)
    min_weight = len(x) * MIN_RELATIVE_WEIGHT
    points = select_backend(x).prepare_points(x, weight, dataset.origin, min_weight)
    return replace(
        dataset, points=points, row_offset=0, total_row_count=len(x), ranks=SINGLE_PROCESS
    )


def _draw_local_rows(dataset: ClusterDataset, size: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return the indices of this rank's sampled rows, and their importance weights.

    A row's inclusion probability increases with its weight, and with its squared distance from the
    nearest reference row.
    """
    x, weight, row_count = dataset.x, dataset.points.weight, dataset.total_row_count
    reference_indices = create_generator(0, "landmarks").choice(
        row_count, min(row_count, REFERENCE_ROW_COUNT), replace=False
    )
    reference_rows = dataset.ranks.gather_rows(
        x, torch.as_tensor(reference_indices, device=x.device)
    )
    _, (squared_distances,), local_sse = dataset.points.assign_labels(
        reference_rows[None], squared_distances=True
    )
    mean_squared_distance = float(dataset.ranks.all_reduce_sum(local_sse)) / row_count

    sampled_indices, inverse_probabilities = [], []
    for block in split_into_blocks(len(x), 32, x.device):
        if mean_squared_distance:
            relative_distances = squared_distances[block].double() / mean_squared_distance
        else:
            relative_distances = squared_distances[block] + 1
        block_weight = 1.0 if weight is None else weight[block]
        probabilities = ((relative_distances + 1) * block_weight + 1) * (size / 3 / row_count)
        global_indices = range(dataset.row_offset + block.start, dataset.row_offset + block.stop)
        uniforms = draw_uniforms(seed, "sample", global_indices).to(x.device)
        block_indices = (uniforms < probabilities).nonzero()[:, 0]
        sampled_indices.append(block_indices + block.start)
        inverse_probabilities.append(1 / probabilities[block_indices].double().clamp_max(1))
    indices, importance_weights = torch.cat(sampled_indices), torch.cat(inverse_probabilities)
    return indices, importance_weights if weight is None else importance_weights * weight[indices]
