"""Read one rank's rows from a Parquet file or a directory of Parquet files."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from swarmfit.compute.ranks import Ranks
from swarmfit.compute.thread_pool import CPU, get_worker_count
from swarmfit.data.read import limits
from swarmfit.data.read.arrow_columns import ArrowTable, is_digit_text, is_numeric, is_text
from swarmfit.data.read.raw_table import Declarations
from swarmfit.errors import InputError

_UNNAMED_INDEX = "__index_level_"
CODE_SAMPLE_SIZE = 1000


def read_parquet(path: Path, ranks: Ranks) -> ArrowTable:
    """Read this rank's rows of a file, or of a directory's files in the order of their names."""
    paths = _list_parquet_files(path) if path.is_dir() else [path]
    try:
        types, index_names = _merge_schemas(paths)
        shard = ranks.get_shard(
            sum(parquet.read_metadata(file_path).num_rows for file_path in paths)
        )
        limits.check_shape(shard.stop - shard.start, len(types))
        row_groups = list(_read_row_groups(paths, shard))
        categorical_names = _find_categorical_names(paths[0], types)
        arrays = []
        for name, data_type in types.items():
            chunks = [
                chunk
                for row_group in row_groups
                for chunk in row_group[name].cast(data_type, False).chunks
            ]
            array = pa.chunked_array(chunks, data_type)
            is_encoded = name in categorical_names and not pa.types.is_dictionary(data_type)
            arrays.append(
                array.cast(pa.large_string()).dictionary_encode() if is_encoded else array
            )
    except (pa.ArrowException, KeyError) as error:
        raise InputError(f"The file is not valid Parquet ({str(error).splitlines()[0]})") from None
    notes = [f"Read {len(paths)} files, in the order of their names."] if len(paths) > 1 else []
    names = ["" if name.startswith(_UNNAMED_INDEX) else name for name in types]
    declarations = Declarations(row_index=set(range(len(index_names))))
    return ArrowTable(pa.table(arrays, names), notes=notes, declarations=declarations)


def _list_parquet_files(directory: Path) -> list[Path]:
    """List the Parquet files in `directory`, except the hidden files of Spark and macOS."""
    paths = sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in (".parquet", ".pq") and path.is_file()
        if not any(name.startswith((".", "_")) for name in path.relative_to(directory).parts)
    )
    if not paths:
        raise InputError("The directory has no .parquet files. Provide a file instead")
    if any("=" in str(path.parent.relative_to(directory)) for path in paths):
        raise InputError(
            "Partitioned (key=value) directories are not supported, because the files lack the "
            "partition column. Save the table unpartitioned"
        )
    return paths


def _merge_schemas(paths: list[Path]) -> tuple[dict[str, pa.DataType], list[str]]:
    """Return each column's type across `paths`, the pandas index first, and the index names."""
    schemas = list(map(parquet.read_schema, paths))
    file_types = [
        {
            field.name: field.type
            for field in schema
            if not (field.name.startswith(_UNNAMED_INDEX) and is_numeric(field.type))
        }
        for schema in schemas
    ]
    for path, types in zip(paths, file_types, strict=True):
        if difference := sorted(types.keys() ^ file_types[0].keys()):
            raise InputError(
                f"{paths[0].name} and {path.name} differ in the columns {', '.join(difference)}"
            )
    if not file_types[0]:
        raise InputError("The table has no columns")
    levels = (schemas[0].pandas_metadata or {}).get("index_columns", [])
    index_names = [level for level in levels if isinstance(level, str) and level in file_types[0]]
    names = dict.fromkeys([*index_names, *file_types[0]])
    merged_types = {name: _merge_types({types[name] for types in file_types}) for name in names}
    return merged_types, index_names


def _merge_types(types: set[pa.DataType]) -> pa.DataType:
    types = types - {pa.null()} or types
    if len(types) == 1:
        return next(iter(types))
    if all(map(pa.types.is_dictionary, types)):
        return pa.dictionary(pa.int32(), pa.large_string())
    return pa.float64() if all(map(is_numeric, types)) else pa.large_string()


def _find_categorical_names(path: Path, types: dict[str, pa.DataType]) -> set[str]:
    """Return the names of pandas categoricals, and of digit strings in a table that has numbers.

    Parquet restores the dictionary type only for strings. All ranks sample the same rows.
    """
    with parquet.ParquetFile(path) as file:
        columns = (file.schema_arrow.pandas_metadata or {}).get("columns", [])
        names = {
            column["field_name"] for column in columns if column["pandas_type"] == "categorical"
        }
        text_names = [name for name, data_type in types.items() if is_text(data_type)]
        if text_names and any(map(is_numeric, types.values())):
            for batch in islice(file.iter_batches(CODE_SAMPLE_SIZE, columns=text_names), 1):
                names |= {name for name in text_names if is_digit_text(batch[name])}
    return names


def _read_row_groups(paths: list[Path], shard: slice) -> Iterator[pa.Table]:
    """Yield the rows in `shard`, reading only the row groups that overlap it."""
    end = 0
    for path in paths:
        with parquet.ParquetFile(path) as file:
            for group_index in range(file.num_row_groups):
                start, end = end, end + file.metadata.row_group(group_index).num_rows
                if max(start, shard.start) < min(end, shard.stop):
                    rows = file.read_row_group(group_index, use_threads=get_worker_count(CPU) > 1)
                    yield rows[max(0, shard.start - start) : shard.stop - start]
