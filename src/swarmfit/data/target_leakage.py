"""Detecting target leakage, such as a column `alive` when the target is `survived`."""

import numpy as np

from swarmfit.data.table import Schema

MIN_ROW_COUNT = 50  # With fewer rows, a column can determine the target by chance.
MIN_MARKED_ROW_COUNT = 8


def find_leaking_columns(schema: Schema, x: np.ndarray, y: np.ndarray) -> list[str]:
    """Return the names of the columns that determine the target by themselves.

    Args:
        x: A sample of labelled rows, (rows, features).
        y: Their class codes or target values, (rows,).
    """
    if len(y) < MIN_ROW_COUNT:
        return []
    column_blocks = np.split(x, np.cumsum(schema.encoded_widths)[:-1], 1)
    determines_target = _determines_class if schema.classes else _determines_continuous_target
    leaking_names = []
    for column, features in zip(schema.columns, column_blocks, strict=True):
        values = features @ np.arange(1, 1 + features.shape[1])
        is_valid = ~np.isnan(values)
        is_filled = values > 0 if column.categories else is_valid
        if _missingness_predicts_target(is_filled, y, bool(schema.classes)) or (
            2 * is_valid.sum() > len(y) and determines_target(values[is_valid], y[is_valid])
        ):
            leaking_names.append(column.name)
    return leaking_names


def _missingness_predicts_target(is_filled: np.ndarray, y: np.ndarray, has_classes: bool) -> bool:
    """Return whether the filled or the empty cells mark one class, or `y` above a threshold."""
    if min(is_filled.sum(), (~is_filled).sum()) < MIN_MARKED_ROW_COUNT:
        return False
    for is_marked in is_filled, ~is_filled:
        if has_classes:
            is_positive = y == np.bincount(y[is_marked]).argmax()
        else:
            is_positive = y > y[~is_marked].max()
        baseline_error_count = min(is_positive.sum(), (~is_positive).sum())
        precision, error_count = is_positive[is_marked].mean(), (is_marked != is_positive).sum()
        if precision >= 0.95 and error_count <= 0.7 * baseline_error_count:
            return True
    return False


def _determines_class(values: np.ndarray, y: np.ndarray) -> bool:
    """Return whether each of a few distinct values has one class, or thresholds separate them."""
    distinct_values, value_codes = np.unique(values, return_inverse=True)
    class_count = y.max() + 1
    pair_codes, pair_counts = np.unique(value_codes * class_count + y, return_counts=True)
    majority_counts = np.zeros(len(distinct_values), int)
    np.maximum.at(majority_counts, pair_codes // class_count, pair_counts)
    baseline_error_count = len(y) - np.bincount(y).max()
    if baseline_error_count < 5 or len(y) - majority_counts.sum() > baseline_error_count / 100:
        return False
    threshold_count = np.count_nonzero(np.diff(y[values.argsort()]))
    has_few_values = len(distinct_values) <= baseline_error_count / 5
    return bool(has_few_values or threshold_count < len(np.unique(y)))


def _determines_continuous_target(values: np.ndarray, y: np.ndarray) -> bool:
    """Return whether the rank correlation is almost ±1, which holds for any change of unit."""
    value_ranks, y_ranks = (np.unique(array, return_inverse=True)[1] for array in (values, y))
    if not (value_ranks.any() and y_ranks.any()):
        return False
    return bool(abs(np.corrcoef(value_ranks, y_ranks)[0, 1]) > 0.9995)
