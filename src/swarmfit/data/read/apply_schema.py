"""Encode a file's columns with a schema that was inferred from another file."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swarmfit.data.read import infer_types, limits
from swarmfit.data.read.cell_parsers import SPREADSHEET_ERROR
from swarmfit.data.read.column_parsers import find_categories, read_codes, read_dates, read_numbers
from swarmfit.data.read.raw_column import RawColumn, find_columns
from swarmfit.data.split_constraints import NO_CONSTRAINT, SplitConstraint
from swarmfit.data.table import Categorical, Column, Schema
from swarmfit.errors import InputError, format_items, format_suggestion


class EncodedTable(NamedTuple):
    """This rank's rows, encoded with `schema`."""

    schema: Schema
    features: list[NDArray[Any]]  # numbers or category codes for each of the schema's columns
    y: NDArray[Any] | None
    ids: dict[str, Categorical]
    constraint: SplitConstraint = NO_CONSTRAINT


def encode_with_schema(
    columns: list[RawColumn], schema: Schema, include_target: bool
) -> EncodedTable:
    """Encode the `columns` that `schema` lists, and the target if present and `include_target`."""
    match_by_name = schema.named and columns[0].table.header is not None
    features, target = (_match_names if match_by_name else _match_positions)(columns, schema)
    values = list(map(_read_feature, features, schema.columns, strict=True))
    if match_by_name:
        other_columns = [column for column in columns if column not in (*features, target)]
        id_columns = [*filter(None, find_columns(other_columns, list(schema.ids)))]
        id_columns += [
            column
            for column in other_columns
            if column not in id_columns and infer_types.get_id_name_confidence(column) == "certain"
        ]
    else:
        other_columns = [
            column for column in columns[: schema.width] if column not in (*features, target)
        ]
        id_columns = [column for column in other_columns if column.index in schema.ids.values()]
    schema, y = read_target(target, schema) if target and include_target else (schema, None)
    return EncodedTable(schema, values, y, {column.name: column.id_labels for column in id_columns})


def read_target(column: RawColumn, schema: Schema) -> tuple[Schema, NDArray[Any]]:
    """Return `schema` with any unseen classes appended, and this rank's targets, (rows,)."""
    y: NDArray[Any]
    if schema.task == "regression":
        y = np.array(read_numbers(column)[1])
        is_unlabelled = np.isnan(y)
    else:
        schema, y = _read_classes(column, schema)
        is_unlabelled = y < 0
    if unlabelled_count := column.sum_over_ranks(np.count_nonzero(is_unlabelled)):
        subject = "row has" if unlabelled_count == 1 else "rows have"
        column.add_note(f"{unlabelled_count:,} {subject} no label.")
    return schema, y


def _read_classes(column: RawColumn, schema: Schema) -> tuple[Schema, NDArray[np.int64]]:
    is_error = [bool(SPREADSHEET_ERROR.fullmatch(name)) for name in column.labels.names]
    column.raise_for_first(
        is_error, "is a spreadsheet error, not a label. Correct or clear the cell"
    )
    codes, unseen_counts = read_codes(column, [*schema.classes, *schema.aliases])
    if unseen_counts:
        new_classes = find_categories(column, unseen_counts)
        advice = "Check that the column contains the labels"
        limits.check_limit(
            f"new classes in {column.name!r}", len(new_classes), limits.MAX_CLASSES, advice
        )
        column.add_note(
            f"Classes not in the training data cannot be predicted: {format_items(new_classes)}."
        )
        schema = replace(schema, classes=[*schema.classes, *new_classes])
        codes, _ = read_codes(column, [*schema.classes, *schema.aliases])
    if not schema.aliases:
        return schema, codes
    alias_indices = map(schema.classes.index, schema.aliases.values())
    class_indices = [*range(len(schema.classes)), *alias_indices, -1]
    return schema, np.array(class_indices, np.int64)[codes]


def _read_feature(column: RawColumn, schema_column: Column) -> NDArray[Any]:
    if schema_column.kind == "number":
        return read_numbers(column, schema_column)[1]
    if schema_column.kind == "date":
        return read_dates(column, schema_column)[1]
    codes, unseen_counts = read_codes(column, schema_column.categories)
    if unseen_counts:
        names = format_items(sorted(unseen_counts))
        message = f"Encoded unseen categories in {column.name!r} as missing values: {names}."
        column.add_note(message)
        column.table.warnings.append(message)
    return codes


def _match_names(
    columns: list[RawColumn], schema: Schema
) -> tuple[list[RawColumn], RawColumn | None]:
    names = [schema_column.name for schema_column in schema.columns]
    *features, target = find_columns(columns, [*names, schema.target or ""])
    if missing_names := [name for name, column in zip(names, features, strict=True) if not column]:
        other_names = [column.name for column in set(columns).difference(features)]
        raise InputError(
            "The file is missing the feature columns "
            f"{format_items(missing_names)}{format_suggestion(missing_names[0], other_names)}"
        )
    return list(filter(None, features)), target


def _match_positions(
    columns: list[RawColumn], schema: Schema
) -> tuple[list[RawColumn], RawColumn | None]:
    """Match the feature and target columns by index.

    The file may have all training columns or only the feature columns, with or without the target.
    """
    feature_indices = [schema_column.position for schema_column in schema.columns]
    target_index = schema.target_position
    layouts = {
        tuple(
            index
            for index in range(schema.width)
            if (has_target if index == target_index else index in kept_indices)
        )
        for kept_indices in (range(schema.width), set(feature_indices))
        for has_target in (True, False)
    }
    while len(columns) not in map(len, layouts) and len(columns) > 1 and columns[-1].is_padding:
        columns = columns[:-1]
    matches = [
        dict(zip(layout, columns, strict=True))
        for layout in sorted(layouts)
        if len(layout) == len(columns)
    ]
    if len(matches) > 1 and schema.task == "classification":
        known_classes = [*schema.classes, *schema.aliases]
        matches = [
            match
            for match in matches
            if target_index not in match or not read_codes(match[target_index], known_classes)[1]
        ]
    if len(matches) != 1:
        names = format_items([schema_column.name for schema_column in schema.columns])
        raise InputError(
            f"Cannot match the file's {len(columns)} columns to the {len(feature_indices)} feature "
            f"columns by index. Provide all {schema.width} columns of the training file"
            + (f", or a header that names {names}" if schema.named else "")
        )
    features = [matches[0][index] for index in feature_indices]
    return features, None if target_index is None else matches[0].get(target_index)
