"""Find the column that identifies subjects: many small groups of similar rows."""

from collections.abc import Iterator
from heapq import nsmallest
from math import ceil
from typing import NamedTuple

import numpy as np

from swarmfit.data.read import column_roles, infer_types
from swarmfit.data.read.cell_parsers import split_words
from swarmfit.data.read.raw_column import RawColumn
from swarmfit.data.read.splitting.dependence import GroupSimilarity, measure_similarity
from swarmfit.data.read.splitting.inputs import SAMPLE_ROW_COUNT, SplitInputs
from swarmfit.data.split_constraints import SplitConstraint
from swarmfit.data.table import Categorical

MIN_GROUPS = 5
MANY_GROUPS = 15  # More than the months of a year, which are a category.
MAX_CATEGORY_LEVELS = 20
MAX_CANDIDATES = MAX_COMPARED_FEATURES = 20  # These bound the time on wide tables.
ORDINAL_WORDS = {"age", "day", "days", "dose", "hour", "hours", "hr", "minute", "month", "months"}
ORDINAL_WORDS |= {"period", "step", "tenure", "time", "week", "weeks", "year", "years", "yr"}


class Grouping(NamedTuple):
    """A column of subjects.

    Attributes:
        is_measurement: Whether the column is a quantity, and so stays a feature.
        similarity: The mean intraclass correlation of the compared columns, if it was needed.
    """

    column: RawColumn
    constraint: SplitConstraint
    is_measurement: bool = False
    similarity: float = 0


class Candidate(NamedTuple):
    """A sample of the groups that a column would form.

    Attributes:
        row_indices: The indices of this rank's sampled rows.
        keys: The key of every rank's sampled rows.
        distinct_keys, group_sizes: The sampled groups, in ascending order of key.
        has_many_small_groups: If not, only a target that is constant in each group is evidence.
    """

    column: RawColumn
    constraint: SplitConstraint
    is_number: bool
    row_indices: np.ndarray
    keys: np.ndarray
    distinct_keys: np.ndarray
    group_sizes: np.ndarray
    has_many_small_groups: bool


def find_grouping(inputs: SplitInputs) -> Grouping | None:
    """Return a column that is named like subjects, else the one with the most similar rows."""
    subject_columns = [
        column for column in inputs.columns if column_roles.is_named_like_subject(column)
    ]
    unused_columns = [
        column for column in inputs.columns if column in inputs.ids or column in inputs.dropped
    ]
    named_columns = [*subject_columns, *filter(infer_types.get_id_name_confidence, unused_columns)]
    # A name replaces the similarity test, but not the checks of group count and size.
    for column in named_columns:
        for constraint in _propose_constraints(inputs, column):
            group_count, row_count = column_roles.count_groups(column, constraint)
            is_large = row_count > group_count * max(15, 1.5 * group_count)
            is_category = is_large and group_count <= MAX_CATEGORY_LEVELS
            if MIN_GROUPS <= group_count < 0.99 * row_count and not is_category:
                return Grouping(column, constraint)

    all_candidates = (
        candidate
        for column in inputs.columns
        if column in named_columns or _can_identify_subjects(inputs, column)
        for constraint in _propose_constraints(inputs, column)
        if (candidate := _sample_candidate(inputs, column, constraint, column in named_columns))
    )
    candidates = nsmallest(MAX_CANDIDATES, all_candidates, _get_priority)
    compared_columns = [*inputs.features][:: ceil(len(inputs.features) / MAX_COMPARED_FEATURES)]
    test_count = len(inputs.columns) * (1 + len(compared_columns))
    groupings = (
        _test_candidate(inputs, candidate, compared_columns, test_count) for candidate in candidates
    )
    return max(
        filter(None, groupings),
        key=lambda grouping: (not grouping.is_measurement, round(grouping.similarity, 6)),
        default=None,
    )


def is_named_category(column: RawColumn) -> bool:
    """Return whether a column is named like subjects, but has only a few values that recur."""
    if not column_roles.is_named_like_subject(column):
        return False
    group_count, row_count = column_roles.count_groups(
        column, column_roles.build_group_constraint(column)
    )
    return MIN_GROUPS <= group_count <= min(MAX_CATEGORY_LEVELS, row_count / 2)


def _can_identify_subjects(inputs: SplitInputs, column: RawColumn) -> bool:
    """Return whether a column contains text or integers."""
    if column not in inputs.features:
        return column in inputs.ids or (
            column in inputs.dropped and infer_types.infer_kind(column) != "date"
        )
    if len(inputs.features) == 1:  # Dropping the only feature would leave none.
        return False
    schema_column, values = inputs.features[column]
    if schema_column.kind == "category":
        return len(schema_column.categories) >= MIN_GROUPS
    return (
        schema_column.kind == "number"
        and not schema_column.unit
        and infer_types.ColumnStatistics(column, values).is_integer
    )


def _propose_constraints(inputs: SplitInputs, column: RawColumn) -> Iterator[SplitConstraint]:
    """Yield the groups by value and, for IDs such as `S01_1`, by prefix."""
    yield column_roles.build_group_constraint(column)
    is_unused_text = column not in inputs.features and isinstance(column.cells, Categorical)
    if is_unused_text and (prefix_constraint := column_roles.build_prefix_constraint(column)):
        yield prefix_constraint


def _sample_candidate(
    inputs: SplitInputs, column: RawColumn, constraint: SplitConstraint, is_named: bool
) -> Candidate | None:
    """Return a sample of the groups, or None if their number and sizes rule out subjects."""
    assert constraint.keys is not None
    schema_column, values = inputs.features.get(column, (None, constraint.keys))
    is_number = (
        schema_column.kind == "number"
        if schema_column
        else not isinstance(column.cells, Categorical)
    )
    local_keys = values if is_number else constraint.keys
    row_indices = inputs.sample_groups(local_keys)
    if not 0 < column.sum_over_ranks(len(row_indices)) <= 4 * SAMPLE_ROW_COUNT:
        return None
    keys = inputs.gather(local_keys[row_indices])
    distinct_keys, sizes = np.unique(keys, return_counts=True)
    recurring_sizes = sizes[sizes > 1]
    # A feature has to recur in most rows; grouping by an ID loses nothing, however few recur.
    min_recurring_rows = (0.02 if column in inputs.ids else 0.5) * len(keys)
    if len(recurring_sizes) < MIN_GROUPS or recurring_sizes.sum() < min_recurring_rows:
        return None
    if is_number and (distinct_keys % 1).any():
        return None

    group_count = len(sizes) / inputs.sample_fraction
    group_size = sizes @ sizes / len(keys)  # the mean over rows, so one dominant value counts
    is_small = bool(group_size <= max(MAX_CATEGORY_LEVELS, group_count))
    has_many_small_groups = is_small and len(recurring_sizes) >= MANY_GROUPS
    if not has_many_small_groups:
        if not (is_named or len(sizes) > MAX_CATEGORY_LEVELS or group_size <= group_count):
            return None
        largest_group = keys == distinct_keys[sizes.argmax()]
        if np.ptp(inputs.gather(inputs.target[row_indices])[largest_group]):
            return None
    is_number = is_number and not is_named and column not in inputs.ids
    return Candidate(
        column,
        constraint,
        is_number,
        row_indices,
        keys,
        distinct_keys,
        sizes,
        has_many_small_groups,
    )


def _get_priority(candidate: Candidate) -> tuple[bool, float]:
    """Order text before numbers, and groups of equal size before those of a bell curve."""
    sizes = candidate.group_sizes
    return candidate.is_number, len(sizes) * (sizes @ sizes) / len(candidate.keys) ** 2


def _test_candidate(
    inputs: SplitInputs, candidate: Candidate, compared: list[RawColumn], test_count: int
) -> Grouping | None:
    """Return a `Grouping` if the rows of each group are similar in the target or in `compared`."""
    column, row_indices = candidate.column, candidate.row_indices
    features = [
        inputs.target,
        *(inputs.features[other][1] for other in compared if other is not column),
    ]
    sample = inputs.gather(np.array([values[row_indices] for values in features], float))
    is_repeated = np.isin(candidate.keys, candidate.distinct_keys[candidate.group_sizes > 1])
    result = measure_similarity(candidate.keys[is_repeated], sample[:, is_repeated], test_count)
    if not (candidate.has_many_small_groups or result.is_constant[0]):
        return None
    is_subject, is_measurement = bool(result.is_similar.any()), False
    if candidate.is_number:
        is_subject, is_measurement = _classify_number(candidate, result, inputs.sample_fraction)
    similarity = float(result.correlation.mean())
    return (
        Grouping(column, candidate.constraint, is_measurement, similarity) if is_subject else None
    )


def _classify_number(
    candidate: Candidate, result: GroupSimilarity, sample_fraction: float
) -> tuple[bool, bool]:
    """Return whether a column of numbers identifies subjects, and whether it is a measurement.

    Rows with the same measurement are similar in every column that depends on it, so similarity
    alone is no evidence. Index 0 of `result` is the target.
    """
    keys, sizes = candidate.distinct_keys, candidate.group_sizes
    is_local = result.is_locally_similar
    steps = np.diff(keys) * sample_fraction
    is_ordinal = bool(ORDINAL_WORDS.intersection(split_words(candidate.column.header_name)))
    is_dense, is_even = np.median(steps) <= 2, sizes.std() <= sizes.mean() / 2
    is_numbering = steps.mean() <= 1.15 or (is_dense and is_even)
    if is_ordinal or (not is_numbering and result.has_trend.any()):
        return bool(is_local[0] and is_local.mean() > 0.5), True
    if not is_numbering:
        return bool(is_local.any() if is_even else is_local[0]), False
    # Subjects can be numbered class by class, which makes consecutive ones similar too.
    is_balanced, starts_at_one = sizes.var() <= sizes.mean() / 4, 1 <= keys[0] < 2 / sample_fraction
    has_constant = (
        result.is_constant.any() if is_balanced else starts_at_one and result.is_constant[0]
    )
    return bool(has_constant or is_local.any()), False
