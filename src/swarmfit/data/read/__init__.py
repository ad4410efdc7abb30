"""Read a table file, either inferring a schema for training or applying an existing schema.

`formats` reads each format into an Arrow table and converts its columns. `infer_schema` or
`apply_schema` encodes each column, and this module stacks the results into the feature matrix.
"""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks, run_and_broadcast_errors
from swarmfit.compute.thread_pool import CPU, map_in_threads, split_range
from swarmfit.config.dataset import ReadOptions
from swarmfit.data.read import arrays, limits
from swarmfit.data.read.apply_schema import EncodedTable, encode_with_schema
from swarmfit.data.read.formats import read_raw_table
from swarmfit.data.read.infer_schema import infer_schema_and_encode
from swarmfit.data.read.raw_column import RawColumn, build_raw_columns, find_columns
from swarmfit.data.read.raw_table import RawTable, ReadRequest
from swarmfit.data.table import Schema, Table
from swarmfit.errors import SwarmfitWarning, format_items

__all__ = ["ReadOptions", "read_like", "read_table"]

DEFAULT_OPTIONS = ReadOptions()
CHUNK_ROW_COUNT = 4000


def read_table(
    path: Any, options: ReadOptions = DEFAULT_OPTIONS, ranks: Ranks = SINGLE_PROCESS
) -> Table:
    """Read this rank's rows of a training table, and infer its schema.

    Args:
        path: A table file, a directory of Parquet files, or a DataFrame.
        options: The `dataset.*` settings. Unset values are inferred.
        ranks: The processes that each read one shard of the rows. All of them must call this.
    """
    if arrays.is_sample_file(path):
        samples, _ = arrays.load_samples(Path(path), options.target)
        return arrays.build_sample_table(samples, ranks, options.task)
    column_keys = [options.target, *options.drop, *options.keep, *options.categorical]
    names = [name for name in column_keys if isinstance(name, str) and name != "auto"]
    columns = _read_columns(path, ReadRequest(options, names, is_training=True), ranks)
    raw_table = columns[0].table
    requested_columns = find_columns(columns, names)
    unused_names = [
        column.name
        for column in columns
        if column.index in raw_table.declarations.unused
        and not (column in requested_columns or column.index in column_keys)
    ]
    if unused_names:
        raw_table.notes.append(
            f"Dropped {format_items(unused_names)}: not in @inputs (dataset.keep overrides this)."
        )
        options = replace(options, drop=[*options.drop, *unused_names])
    return _build_table(infer_schema_and_encode(columns, options), raw_table, ranks)


def encode_rows(rows: Any, schema: Schema) -> np.ndarray:
    """Return a table file or a DataFrame encoded with `schema`, (rows, features).

    A category that `schema` lacks is encoded as missing, with a `SwarmfitWarning`.
    """
    table = read_like(rows, schema, ReadOptions(target=None))
    package_directory = str(Path(__file__).parents[2])
    for message in table.warnings:
        warnings.warn(message, SwarmfitWarning, skip_file_prefixes=(package_directory,))
    return table.x


def read_like(
    path: Any,
    schema: Schema,
    options: ReadOptions = DEFAULT_OPTIONS,
    ranks: Ranks = SINGLE_PROCESS,
) -> Table:
    """Read this rank's rows of a new file or DataFrame, encoded as `schema` describes.

    `y` is None if the file has no target column or `options.target` is None. Classes that are not
    in `schema` are appended to the returned table's `schema.classes`, so their rows are scored as
    misclassified. Of the other `options`, only those that describe the file format apply.
    """
    if arrays.is_sample_file(path):
        return arrays.encode_samples(
            arrays.load_samples(Path(path), options.target)[0], schema, ranks
        )
    options = replace(options, missing=schema.missing)
    request = ReadRequest(options, _get_column_names(schema), is_training=False)
    columns = _read_columns(path, request, ranks)
    encoded = encode_with_schema(columns, schema, include_target=options.target is not None)
    return _build_table(encoded, columns[0].table, ranks)


def _get_column_names(schema: Schema) -> list[str]:
    return [column.name for column in schema.columns] if schema.named else []


def _read_columns(source: Any, request: ReadRequest, ranks: Ranks) -> list[RawColumn]:
    raw_table = run_and_broadcast_errors(lambda: read_raw_table(source, request, ranks), ranks)
    return build_raw_columns(raw_table, request.options, ranks)


def _build_table(encoded: EncodedTable, raw_table: RawTable, ranks: Ranks) -> Table:
    schema, features, y, ids, constraint = encoded
    widths = schema.encoded_widths
    widest_name = schema.columns[int(np.argmax(widths))].name
    advice = f"Use fewer rows, or add {widest_name!r} ({max(widths):,} categories) to dataset.drop"
    cell_count = max(ranks.all_gather(len(features[0]))) * sum(widths)
    limits.check_limit("cells after one-hot encoding", cell_count, limits.MAX_CELLS, advice)
    x = run_and_broadcast_errors(lambda: _stack_features(features, widths), ranks)
    missing_category_count = sum(
        int(np.count_nonzero(codes < 0)) for codes in features if codes.dtype.kind == "i"
    )
    table = Table.from_shard(x, y, schema, raw_table.notes, missing_category_count, ranks)
    return replace(
        table,
        ids=ids,
        split_constraint=constraint,
        blank_row_mask=raw_table.blank_row_mask,
        warnings=raw_table.warnings,
    )


def _stack_features(features: list[NDArray[Any]], widths: list[int]) -> NDArray[np.float64]:
    """Stack `features` into a (rows, sum(widths)) matrix, one-hot encoding the integer codes."""
    x = np.empty((len(features[0]), sum(widths)))

    def fill_rows(rows: slice) -> None:
        encoded_columns = [
            values[rows] == np.arange(width)[:, None]
            if values.dtype.kind == "i"
            else values[None, rows]
            for values, width in zip(features, widths, strict=True)
        ]
        x[rows] = np.concatenate(encoded_columns).T

    map_in_threads(fill_rows, split_range(len(x), len(x) // CHUNK_ROW_COUNT), CPU)
    return x
