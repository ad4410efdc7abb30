"""Infer the schema of a training file: its target, its feature columns and their types."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swarmfit.config.dataset import ReadOptions
from swarmfit.data.read import column_roles, infer_types, limits
from swarmfit.data.read.apply_schema import EncodedTable, read_target
from swarmfit.data.read.column_parsers import (
    Feature,
    find_categories,
    read_codes,
    read_dates,
    read_numbers,
)
from swarmfit.data.read.raw_column import RawColumn, find_columns
from swarmfit.data.read.splitting import format2, infer_split
from swarmfit.data.read.splitting.groups import is_named_category
from swarmfit.data.read.splitting.inputs import SplitInputs
from swarmfit.data.split_constraints import NO_CONSTRAINT
from swarmfit.data.splits import has_label
from swarmfit.data.table import Categorical, Column, Schema
from swarmfit.errors import InputError, format_items, format_suggestion

_ID_REASON = "an ID or free text (dataset.keep overrides this)"
_GROUP_ID_REASON = "an ID that defines the groups of the split (split.group)"
_TARGET_ADVICE = "Set dataset.target to another column, or to null for no target"


def infer_schema_and_encode(columns: list[RawColumn], options: ReadOptions) -> EncodedTable:
    """Infer a schema and a split constraint from `columns`, and encode this rank's rows."""
    while len(columns) > 1 and columns[-1].is_padding:
        columns = columns[:-1]
    drop, keep, categorical = (
        {_get_column(columns, f"dataset.{key}", name) for name in getattr(options, key)}
        for key in ("drop", "keep", "categorical")
    )
    used_columns = [column for column in columns if column not in drop]
    schema = Schema([], width=len(columns), named=columns[0].table.header is not None)
    schema = replace(schema, missing=list(map(str, options.missing)))
    y = None
    group, time = (
        None if name is None or name == "auto" else _get_column(columns, f"split.{key}", name)
        for key, name in (("group", options.group), ("time", options.time))
    )
    target_candidates = [column for column in used_columns if column not in (group, time)]
    if target := _select_target(target_candidates, columns, options):
        schema, y = _infer_target(target, schema, target in categorical)
    used_columns = [column for column in used_columns if column is not target]
    is_format_2 = isinstance(options, format2.Format2ReadOptions)
    results = {
        column: _infer_feature(
            column, keep, categorical, len(used_columns) == 1, column in keep and not is_format_2
        )
        for column in used_columns
    }
    id_columns = [
        column
        for column in used_columns
        if results[column] is _ID_REASON and column_roles.is_id_column(column)
    ]

    constraint = NO_CONSTRAINT
    if group:
        constraint = column_roles.build_group_constraint(group)
    elif time:
        constraint = column_roles.build_time_constraint(time)
    features = {column: result for column, result in results.items() if not isinstance(result, str)}
    if constraint is NO_CONSTRAINT and features:
        other_columns = [column for column in columns if column is not target]
        labels = np.zeros(len(columns[0].cells)) if y is None else np.where(has_label(y), y, np.nan)
        inputs = SplitInputs(
            other_columns, features, id_columns, drop, categorical, labels, options
        )
        group, constraint = (format2.infer_split if is_format_2 else infer_split)(inputs)
        # Subject codes such as 1 to 6 have no order.
        for column, (schema_column, _) in features.items():
            if schema_column.kind == "number" and not is_format_2 and is_named_category(column):
                results[column] = _infer_categorical_feature(column)
    if group in results and group not in keep | categorical:
        results[group] = _GROUP_ID_REASON
        if group not in id_columns:
            id_columns.append(group)

    schema_columns, values = zip(*_collect_features(results, columns[0].table.notes), strict=True)
    id_indices = {column.name: column.index for column in id_columns}
    id_labels = {column.name: column.id_labels for column in id_columns}
    schema = replace(schema, columns=list(schema_columns), ids=id_indices)
    return EncodedTable(schema, list(values), y, id_labels, constraint)


def _select_target(
    used_columns: list[RawColumn], columns: list[RawColumn], options: ReadOptions
) -> RawColumn | None:
    if options.target is None or not used_columns:
        return None
    if options.target == -1:
        return used_columns[-1]
    if options.target != "auto":
        return _get_column(columns, "dataset.target", options.target)
    if len(outputs := columns[0].table.declarations.outputs) > 1:
        raise InputError(
            f"The file has the outputs {format_items(outputs)}. Set dataset.target to one, and "
            "add the others to dataset.drop"
        )
    if outputs:
        return _get_column(columns, "@outputs", outputs[0])
    while (
        len(used_columns) > 2
        and used_columns[-1].is_empty
        and not column_roles.find_named_target(used_columns[-1:])
    ):
        used_columns = used_columns[:-1]
    if named_column := column_roles.find_named_target(used_columns):
        return named_column
    last_column, kind = used_columns[-1], infer_types.infer_kind(used_columns[-1])
    if options.needs_target or options.task != "auto":
        return last_column
    if kind == "number":
        is_feature = last_column.is_empty or infer_types.is_continuous(
            infer_types.ColumnStatistics(last_column, read_numbers(last_column)[1])
        )
        return None if is_feature else last_column
    return last_column if kind == "category" and not infer_types.is_text_id(last_column) else None


def _get_column(columns: list[RawColumn], key: str, name_or_index: str | int) -> RawColumn:
    """Return the column that the config `key` selects. A name has priority over an index."""
    names = [column.name for column in columns]
    if isinstance(name_or_index, int) and str(name_or_index) not in names:
        if -len(columns) <= name_or_index < len(columns):
            return columns[name_or_index]
    elif match := find_columns(columns, [str(name_or_index)])[0]:
        return match
    raise InputError(
        f"{key}: column {name_or_index!r} is not among the {len(names)} columns "
        f"({format_items(names, 12)}){format_suggestion(name_or_index, names)}"
    )


def _infer_feature(
    column: RawColumn,
    keep: Collection[RawColumn],
    categorical: Collection[RawColumn],
    is_only_feature: bool,
    keep_constant: bool,
) -> Feature | str:
    """Return `column` as a feature, or the reason for dropping it."""
    skip_id_check = column in keep or column in categorical
    kind = "category" if column in categorical else infer_types.infer_kind(column)
    if kind == "category":
        is_id = not skip_id_check and infer_types.is_text_id(column)
        return _ID_REASON if is_id else _infer_categorical_feature(column, keep_constant)
    if is_only_feature and not infer_types.get_id_name_confidence(column):
        skip_id_check = True
    return _infer_numeric_feature(column, kind == "date", skip_id_check, keep_constant)


def _collect_features(results: dict[RawColumn, Feature | str], notes: list[str]) -> list[Feature]:
    """Return the features in `results`, and append the reasons for dropped columns to `notes`."""
    names_by_reason: dict[str, list[str]] = {}
    for column, result in results.items():
        if isinstance(result, str):
            names_by_reason.setdefault(result, []).append(column.name)
    drop_notes = [
        f"Dropped {format_items(names)}: {reason}." for reason, names in names_by_reason.items()
    ]
    if not (features := [result for result in results.values() if not isinstance(result, str)]):
        causes = " ".join(drop_notes) or "Check dataset.target, dataset.drop and dataset.delimiter"
        raise InputError(f"No feature columns remain. {causes}")
    notes += drop_notes
    return features


def _infer_numeric_feature(
    column: RawColumn, is_date: bool, skip_id_check: bool, keep_constant: bool
) -> Feature | str:
    id_confidence = None if skip_id_check or is_date else infer_types.get_id_name_confidence(column)
    if id_confidence and isinstance(
        column.cells, Categorical
    ):  # Such as 0042, 1234-5 and A/5 21171.
        is_fractional = all("." in cell or "," in cell for cell in column.head)
        if not is_fractional and infer_types.is_text_id(column):
            return _ID_REASON
    schema_column, values = read_dates(column) if is_date else read_numbers(column)
    statistics = infer_types.ColumnStatistics(column, values)
    if not statistics.has_variation:  # A single value among missing values is a category.
        if keep_constant and statistics.summary.value_count == column.total_row_count:
            return schema_column, values
        reasons = {0: "empty", column.total_row_count: "constant"}
        return reasons.get(statistics.summary.value_count) or _infer_categorical_feature(column)
    if not (skip_id_check or is_date) and infer_types.is_number_id(statistics):
        return _ID_REASON
    if id_confidence == "certain" and statistics.is_integer:  # A low-cardinality ID is a category.
        return _infer_categorical_feature(column)
    if is_date:
        column.add_note(f"Encoded the dates or times in {column.name!r} as days since 1970.")
    return schema_column, values


def _infer_categorical_feature(column: RawColumn, keep_constant: bool = False) -> Feature | str:
    categories = find_categories(column, column.value_counts)
    advice = "Add it to dataset.drop, or merge its rare values"
    limits.check_limit(
        f"categories in {column.name!r}", len(categories), limits.MAX_CATEGORIES, advice
    )
    is_constant = len(categories) == 1 and column.value_counts.total() == column.total_row_count
    if not categories or (is_constant and not keep_constant):
        return "constant" if categories else "empty"
    schema_column = Column(column.name, column.index, "category", categories)
    return schema_column, read_codes(column, categories)[0]


def _infer_target(
    column: RawColumn, schema: Schema, is_categorical: bool
) -> tuple[Schema, NDArray[Any]]:
    task = "classification" if is_categorical else column.options.task
    schema = replace(schema, target=column.name, target_position=column.index)
    if column.is_empty:
        raise InputError(f"The target {column.name!r} is empty. {_TARGET_ADVICE}")
    if task == "auto":
        task = _infer_task(column)
    if task == "regression":
        return read_target(column, replace(schema, task="regression"))
    classes = find_categories(column, column.value_counts)
    advice = f"{_TARGET_ADVICE}; if it is continuous, set task=regression"
    limits.check_limit(f"classes in {column.name!r}", len(classes), limits.MAX_CLASSES, advice)
    schema, y = read_target(column, replace(schema, task="classification", classes=classes))
    class_sizes = np.sum(
        column.ranks.all_gather(np.bincount(y + 1, minlength=len(classes) + 1)[1:]), 0
    )
    if len(classes) == 1:
        column.add_note(f"The target {column.name!r} has only one class.")
    elif singleton_classes := [
        name for name, size in zip(classes, class_sizes, strict=True) if size == 1
    ]:
        column.add_note(f"Classes with only one row: {format_items(singleton_classes)}.")
    return schema, y


def _infer_task(column: RawColumn) -> str:
    kind = infer_types.infer_kind(column)
    has_id_name = infer_types.get_id_name_confidence(column) == "certain"
    if kind == "date":
        raise InputError(
            f"The target {column.name!r} contains dates; expected classes or numbers. "
            f"{_TARGET_ADVICE}"
        )
    may_be_id = has_id_name or (kind == "category" and len(column.value_counts) >= 20)
    if may_be_id and infer_types.is_mostly_unique(column):
        raise InputError(
            f"The target {column.name!r} is unique in most rows, like an ID: too many classes. "
            f"{_TARGET_ADVICE}"
        )
    if kind == "category":
        return "classification"
    statistics = infer_types.ColumnStatistics(column, read_numbers(column)[1])
    if infer_types.is_continuous(statistics):
        column.add_note(
            f"Inferred that the target {column.name!r} is continuous; task=classification "
            "overrides this."
        )
        return "regression"
    column.add_note(
        f"Inferred that the numeric target {column.name!r} is categorical; task=regression "
        "overrides this."
    )
    return "classification"
