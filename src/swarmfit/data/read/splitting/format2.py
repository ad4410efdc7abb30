"""The split inference of storage formats 1 and 2. It is frozen, because their runs resume with it.

Those formats stored `split.group=auto` and `split.time=auto`, and not the columns that were found.
"""

import numpy as np

from swarmfit.config.dataset import ReadOptions
from swarmfit.data.read import column_roles, infer_types
from swarmfit.data.read.raw_column import RawColumn
from swarmfit.data.read.splitting.dates import read_date_columns
from swarmfit.data.read.splitting.inputs import SplitInputs
from swarmfit.data.split_constraints import NO_CONSTRAINT, SplitConstraint


class Format2ReadOptions(ReadOptions):
    """Options that give a table the split and the features that it had up to format 2."""


def infer_split(inputs: SplitInputs) -> tuple[RawColumn | None, SplitConstraint]:
    """Group by a recurring column that is named like an ID, or split by a sorted date."""
    if inputs.options.group == "auto":
        id_columns = inputs.ids + [column for column in inputs.columns if column in inputs.dropped]
        subjects = filter(column_roles.is_named_like_subject, inputs.columns)
        named_ids = [*filter(infer_types.get_id_name_confidence, id_columns)]
        for column in [*subjects, *named_ids]:
            constraint = column_roles.build_group_constraint(column)
            if _has_recurring_keys(column, constraint, 5):
                return column, constraint
            is_id = column in inputs.ids or column in named_ids
            prefix_constraint = column_roles.build_prefix_constraint(column) if is_id else None
            if prefix_constraint and _has_recurring_keys(column, prefix_constraint, 10):
                return column, prefix_constraint
    if inputs.options.time == "auto":
        for column, days in read_date_columns(inputs):
            steps = np.diff(np.concatenate(column.ranks.all_gather(days[~np.isnan(days)])))
            backward_count, forward_count = sorted([(steps > 0).sum(), (steps < 0).sum()])
            if forward_count >= 10 and backward_count <= forward_count / 20:
                return None, column_roles.build_time_constraint(column)
    return None, NO_CONSTRAINT


def _has_recurring_keys(
    column: RawColumn, constraint: SplitConstraint, min_group_count: int
) -> bool:
    group_count, row_count = column_roles.count_groups(column, constraint)
    return min_group_count <= group_count < 0.99 * row_count
