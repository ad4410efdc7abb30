"""Infer from a table's values whether to split it by group, by time or at random."""

from dataclasses import replace

import numpy as np

from swarmfit.data.read import column_roles, infer_types
from swarmfit.data.read.raw_column import RawColumn
from swarmfit.data.read.splitting.dates import find_time_column, read_date_columns
from swarmfit.data.read.splitting.dependence import has_drift_within_groups
from swarmfit.data.read.splitting.groups import Grouping, find_grouping, is_named_category
from swarmfit.data.read.splitting.inputs import SplitInputs
from swarmfit.data.split_constraints import NO_CONSTRAINT, SplitConstraint


def infer_split(inputs: SplitInputs) -> tuple[RawColumn | None, SplitConstraint]:
    """Return the column of subject IDs, if there is one, and the constraint on the split."""
    auto_keys = [key for key in ("group", "time") if getattr(inputs.options, key) == "auto"]
    if not auto_keys:
        return None, NO_CONSTRAINT
    dates = dict(read_date_columns(inputs)) if "time" in auto_keys else {}
    time = find_time_column(inputs, dates)
    grouping = find_grouping(inputs) if "group" in auto_keys else None
    is_forecast = grouping and time and _is_panel_forecast(inputs, grouping, dates[time])
    if grouping and not is_forecast and grouping.column not in inputs.categorical:
        constraint = _describe_grouping(inputs, grouping, time)
        return (None if grouping.is_measurement else grouping.column), constraint

    group = grouping.column if grouping else next(filter(is_named_category, inputs.columns), None)
    alternatives = []
    if group and "group" in auto_keys:
        key = f"split.group={_format_column(group)}"
        alternatives.append(f"To test on unseen values of {group.name!r}, set {key}.")
    if time:
        overrides = "split.time=null" + " split.group=null" * bool(grouping)
        alternatives.append(f"For a random split, set {overrides}.")
        return None, replace(
            column_roles.build_time_constraint(time), alternatives=tuple(alternatives)
        )
    if date := next(iter(dates), None):
        key = f"split.time={_format_column(date)}"
        alternatives.append(f"To test on later values of {date.name!r}, set {key}.")
    reason = f"random by row; no {' or '.join(auto_keys)} column was detected"
    if grouping:
        reason = f"random by row, because {grouping.column.name!r} is in dataset.categorical"
    return None, SplitConstraint(reason=reason, alternatives=tuple(alternatives))


def _is_panel_forecast(inputs: SplitInputs, grouping: Grouping, days: np.ndarray) -> bool:
    """Return whether the groups are parallel time series, such as the monthly sales of shops."""
    assert grouping.constraint.keys is not None
    if column_roles.is_named_like_subject(grouping.column):
        return False
    values = np.array([days, grouping.constraint.keys, inputs.target])
    return has_drift_within_groups(*inputs.gather(values[:, ~np.isnan(values).any(0)]))


def _describe_grouping(
    inputs: SplitInputs, grouping: Grouping, time: RawColumn | None
) -> SplitConstraint:
    """Return the constraint of `grouping`, with the config overrides for alternative splits."""
    column, overrides = grouping.column, "split.group=null" + " split.time=null" * bool(time)
    if grouping.is_measurement or column in inputs.dropped or infer_types.is_mostly_unique(column):
        alternatives = [f"For a random split, set {overrides}."]
    else:
        names = ",".join([*map(str, inputs.options.categorical), _format_column(column)])
        overrides += f" dataset.categorical={f'[{names}]' if inputs.options.categorical else names}"
        alternatives = [f"To use {column.name!r} as a category in a random split, set {overrides}."]
    if time:
        alternatives.append(f"To test on later rows, set split.time={_format_column(time)}.")
    return replace(grouping.constraint, alternatives=tuple(alternatives))


def _format_column(column: RawColumn) -> str:
    """Return the column's name, or its index if the name would need quoting on a command line."""
    return (
        column.name if column.name.isascii() and column.name.isidentifier() else str(column.index)
    )
