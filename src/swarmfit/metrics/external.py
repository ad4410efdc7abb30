"""External clustering metrics, which compare clusters with classes in a contingency table."""

import numpy as np
import torch
from torch import Tensor


def compute_contingency_tables(
    cluster_labels: Tensor, class_labels: Tensor, cluster_count: int, class_count: int
) -> Tensor:
    """Return the row counts, (trials, clusters, classes). They are additive over ranks.

    Args:
        cluster_labels: The cluster index of each row, (trials, rows).
        class_labels: The class index of each row, (rows,). Rows labelled -1 are not counted.
    """
    cell_indices = torch.add(class_labels + 1, cluster_labels, alpha=class_count + 1)
    counts = cell_indices.new_zeros(len(cell_indices), cluster_count * (class_count + 1))
    counts.scatter_add_(1, cell_indices, cell_indices.new_ones(()).expand_as(cell_indices))
    return counts.view(-1, cluster_count, class_count + 1)[..., 1:].contiguous()


def find_best_matching(tables: Tensor) -> Tensor:
    """Return each cluster's class, (trials, clusters), in the most accurate one-to-one matching.

    `tables` are contingency tables, (trials, clusters, classes). An unmatched cluster has class -1.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    matching = np.full(tables.shape[:2], -1)
    for trial_matching, table in zip(matching, tables.numpy(force=True), strict=True):
        cluster_indices, class_indices = linear_sum_assignment(table, maximize=True)
        trial_matching[cluster_indices] = class_indices
    return torch.as_tensor(matching, device=tables.device)


def count_matched_rows(tables: Tensor, matching: Tensor) -> Tensor:
    """Return the number of rows of each cluster that have its matched class, (trials, clusters)."""
    return tables.gather(2, matching.clamp_min(0).unsqueeze(2)).squeeze(2) * (matching >= 0)


def compute_external_scores(tables: Tensor) -> dict[str, Tensor]:
    """Return accuracy and F1 under the best matching, adjusted Rand and NMI, each (trials,)."""
    counts = tables.cpu().double()  # Products of pair counts overflow int64.
    matching = find_best_matching(counts)
    true_positives = count_matched_rows(counts, matching)
    cluster_sizes, class_sizes, row_counts = counts.sum(2), counts.sum(1), counts.sum((1, 2))
    matched_class_sizes = class_sizes.gather(1, matching.clamp_min(0))
    f1 = (2 * true_positives / (cluster_sizes + matched_class_sizes)).nan_to_num(0)
    accuracy = true_positives.sum(1) / row_counts

    # Hubert and Arabie (1985): the pairs that share a cluster and a class, adjusted for chance.
    joint_pairs, cluster_pairs, class_pairs = map(
        _count_pairs, (counts, cluster_sizes, class_sizes)
    )
    expected_pairs = cluster_pairs * class_pairs / _count_pairs(row_counts[:, None])
    max_pairs = (cluster_pairs + class_pairs) / 2
    adjusted_rand = ((joint_pairs - expected_pairs) / (max_pairs - expected_pairs)).nan_to_num(1)

    mean_entropy = (_compute_entropy(cluster_sizes) + _compute_entropy(class_sizes)) / 2
    mutual_information = 2 * mean_entropy - _compute_entropy(counts)
    scores = {
        "accuracy": accuracy,
        "f1_macro": f1.sum(1) / (class_sizes > 0).sum(1),
        "f1_micro": accuracy,
        "adjusted_rand": adjusted_rand,
        "nmi": (mutual_information / mean_entropy).where(mean_entropy > 0, 1).clamp(0, 1),
    }
    return {name: values.to(tables.device) for name, values in scores.items()}


def _count_pairs(counts: Tensor) -> Tensor:
    return (counts * (counts - 1) / 2).flatten(1).sum(1)


def _compute_entropy(counts: Tensor) -> Tensor:
    return torch.special.entr(counts.flatten(1) / counts.flatten(1).sum(1, keepdim=True)).sum(1)
