"""Statistics of how rows depend on each other: within a group, or along a date.

No result depends on the order of the rows.
"""

from dataclasses import dataclass

import numpy as np

MIN_CORRELATION = 0.5  # intraclass correlation from which the rows of a group count as similar
MIN_LOCAL_CORRELATION = 0.4  # the same, after removing what consecutive keys have in common
FALSE_POSITIVE_RATE = 1e-3  # for all tests of one table
MIN_MINORITY_ROWS = 8  # rows that differ from a column's median; fewer can cluster by chance
DAYS_PER_UNIT = np.array([1, 7, 30.44, 365.25])


@dataclass(frozen=True)
class GroupSimilarity:
    """A one-way analysis of variance on the ranks of each column. All arrays are (columns,).

    Attributes:
        correlation: The intraclass correlation: 1 if each group is constant, 0 for random groups.
        is_similar: Whether `correlation` is large and significant.
        is_locally_similar: Whether that also holds between groups with consecutive keys. It does
            for an identifier, and not for a measurement that the column follows smoothly.
        is_constant: Whether the column is similar and does not vary within any group.
        has_trend: Whether the group means rise or fall with the key.
    """

    correlation: np.ndarray
    is_similar: np.ndarray
    is_locally_similar: np.ndarray
    is_constant: np.ndarray
    has_trend: np.ndarray


def measure_similarity(keys: np.ndarray, columns: np.ndarray, test_count: int) -> GroupSimilarity:
    """Compare the rows that share a key with other rows.

    Args:
        keys: (rows,), with at least three distinct values, each of which recurs.
        columns: (columns, rows), NaN where missing.
        test_count: The number of pairs of a key and a column that are tested in this table.
    """
    order = np.argsort(keys)
    _, starts, group_sizes = np.unique(keys[order], return_index=True, return_counts=True)
    group_count, row_count = len(group_sizes), len(keys)
    ranks = compute_ranks(columns[:, order])
    minority_counts = (ranks != np.median(ranks, 1, keepdims=True)).sum(1)
    ranks -= ranks.mean(1, keepdims=True)
    ranks /= np.maximum(ranks.std(1, ddof=1, keepdims=True), 1e-9)
    means = np.add.reduceat(ranks, starts, 1) / group_sizes
    residuals = ranks - means.repeat(group_sizes, 1)
    within_variance = (residuals**2).sum(1) / (row_count - group_count)
    critical_z = np.sqrt(2 * np.log(test_count / FALSE_POSITIVE_RATE))

    def is_significant(between_variance: np.ndarray, degrees: float) -> np.ndarray:
        """Apply Fisher's normal approximation to log F; only minority rows count as `degrees`."""
        variance = sum(
            2 / minority_counts.clip(1, limit) for limit in (degrees, row_count - group_count)
        )
        threshold = np.maximum(within_variance, 1e-4) * np.exp(critical_z * np.sqrt(variance))
        return (between_variance > threshold) & (minority_counts >= MIN_MINORITY_ROWS)

    correlation = np.where(minority_counts > 0, 1 - within_variance, 0)
    between_variance = means**2 @ group_sizes / (group_count - 1)
    is_similar = is_significant(between_variance, group_count - 1)
    is_similar &= correlation >= MIN_CORRELATION

    steps, step_noise = np.diff(means) ** 2, 1 / group_sizes[1:] + 1 / group_sizes[:-1]
    local_correlation = (steps.mean(1) - within_variance * step_noise.mean()) / 2
    # Consecutive differences overlap, which leaves two thirds of their degrees of freedom.
    is_local = is_significant((steps / step_noise).mean(1), 2 * (group_count - 1) / 3)

    positions = np.arange(group_count) - (group_count - 1) / 2
    trend_z = means @ positions / positions.std() / np.maximum(means.std(1), 1e-9)
    return GroupSimilarity(
        correlation,
        is_similar,
        is_similar & is_local & (local_correlation >= MIN_LOCAL_CORRELATION),
        is_similar & (within_variance < 1e-12),
        np.abs(trend_z) > 3 * np.sqrt(group_count),
    )


def compute_ranks(columns: np.ndarray) -> np.ndarray:
    """Return twice the mid-rank of each value in its column, (columns, rows). NaN ranks last."""
    ranks = np.empty(columns.shape)
    for index, column in enumerate(columns):
        _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
        ranks[index] = (2 * counts.cumsum() - counts)[inverse]
    return ranks


def is_regular_series(days: np.ndarray) -> bool:
    """Return whether dates are evenly spaced, except for weekends, with similar row counts."""
    dates, sizes = np.unique(days, return_counts=True)
    steps = np.diff(dates)
    is_even = np.abs(steps / np.median(steps) - 1) < 0.15
    return bool(is_even.mean() >= 0.7 and sizes.var() <= sizes.mean() / 4)


def is_age(days: np.ndarray, values: np.ndarray) -> bool:
    """Return whether `values` is the time since each date, in days, weeks, months or years."""
    is_known = np.abs(values) < 1e6
    days, values = days[is_known], values[is_known]
    if len(days) < 3 or not np.ptp(days) or not np.ptp(values):
        return False
    correlation = np.corrcoef(days, values)[0, 1]
    slope = correlation * values.std() / days.std()
    return bool(correlation < -0.95 and (np.abs(slope * DAYS_PER_UNIT + 1) < 0.1).any())


def is_autocorrelated(days: np.ndarray, target: np.ndarray) -> bool:
    """Return whether the target differs less between consecutive dates than between nearby ones.

    A smooth trend under noise, such as the effect of age, does not count.
    """
    _, inverse, sizes = np.unique(days, return_inverse=True, return_counts=True)
    means = np.bincount(inverse, compute_ranks(target[None])[0]) / sizes
    steps, lag = np.diff(means), max(4, len(means) // 30)
    is_smoother = np.mean(steps**2) < 0.6 * np.mean((means[lag:] - means[:-lag]) ** 2)
    return bool(is_smoother and np.count_nonzero(steps) >= 10)


def has_drift_within_groups(days: np.ndarray, keys: np.ndarray, target: np.ndarray) -> bool:
    """Return whether the date explains part of the target's deviation from its group mean."""
    ranks = compute_ranks(target[None])[0]
    _, group_indices, group_sizes = np.unique(keys, return_inverse=True, return_counts=True)
    residuals = ranks - (np.bincount(group_indices, ranks) / group_sizes)[group_indices]
    _, date_indices, date_sizes = np.unique(days, return_inverse=True, return_counts=True)
    if 2 * len(date_sizes) > len(days):  # The groups have too few dates in common.
        return False
    explained = (np.bincount(date_indices, residuals) ** 2 / date_sizes).sum()
    unexplained = (residuals**2).sum() - explained
    return bool(
        explained / len(date_sizes) > 5 * unexplained / (len(days) - len(date_sizes)) + 1e-9
    )
