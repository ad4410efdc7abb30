"""Read a table of any format. The format is detected from the magic bytes, not the file name."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from swarmfit.compute.ranks import Ranks
from swarmfit.data.read import limits
from swarmfit.data.read.cell_parsers import normalize_label
from swarmfit.data.read.layout import TOTAL_LABELS
from swarmfit.data.read.raw_table import RawTable, ReadRequest
from swarmfit.data.table import BlankRowMask, Categorical
from swarmfit.errors import InputError

if TYPE_CHECKING:
    from swarmfit.data.read.arrow_columns import ArrowTable

_PARQUET_MAGIC = b"PAR1"
_NPY_MAGIC = b"\x93NUMPY"
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_UNSUPPORTED_FORMATS = {
    "xls": rb"\xd0\xcf\x11",
    "MATLAB": rb"MATLAB \d",
    "HDF5": rb"\x89HDF",
    "an archive": rb"BZh9|\xfd7zXZ|\(\xb5/\xfd|\x1f\x8b|PK\x03\x04",
    "an image or PDF": rb"%PDF|\x89PNG|\xff\xd8\xff",
    "a pickle": rb"\x80[\4\5]",
    "Feather": rb"ARROW1",
    "SQLite": rb"SQLite f",
    "JSON": rb'\{["\n]|\[[{\n]',
    "XML or HTML": rb"<\?xml|<!DOC|<html",
    "gzipped Parquet or .npy": rb"PAR1|\x93NUMPY",
}


def read_raw_table(source: Any, request: ReadRequest, ranks: Ranks) -> RawTable:
    """Read this rank's shard of a file, a Parquet directory or a DataFrame."""
    # The readers' libraries are slow to import, and a built-in data set needs none of them.
    from swarmfit.data.read.arrow_columns import convert_table
    from swarmfit.data.read.frame import read_array, read_frame
    from swarmfit.data.read.parquet import read_parquet

    if hasattr(source, "columns"):
        raw_table = convert_table(read_frame(source, request.expected_names))
        if request.is_training:
            dtypes = enumerate(source.dtypes)
            raw_table.declarations.categorical |= {
                index for index, dtype in dtypes if dtype == "category"
            }
        return raw_table.select_rows(ranks.get_shard(len(source)))
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            return convert_table(read_parquet(path, ranks))
        if path.exists() and not path.is_file():
            raise InputError(
                "The path is a pipe or a device; expected a regular file. Save the table to a "
                "file first"
            )
        with path.open("rb", buffering=0) as file:
            magic_bytes = _peek_magic_bytes(file)
            if magic_bytes.startswith((_PARQUET_MAGIC, _NPY_MAGIC)):
                read_shard = read_parquet if magic_bytes.startswith(_PARQUET_MAGIC) else read_array
                return convert_table(read_shard(path, ranks))
            advice = "Save it as a directory of Parquet files"
            limits.check_limit("bytes", path.stat().st_size, limits.MAX_FILE_BYTES, advice)
            if magic_bytes.startswith(_ZIP_MAGIC):
                from swarmfit.data.read.xlsx import read_workbook

                arrow_table = read_workbook(file, request)
            else:
                is_gzip = magic_bytes.startswith(_GZIP_MAGIC)
                with _decompress_gzip(file) if is_gzip else file as text_file:
                    arrow_table = _read_text_file(text_file, request)
        raw_table = _drop_totals_row(_trim_blank_rows(convert_table(arrow_table)))
        if request.is_training and len(blank_rows := _find_blank_rows(raw_table)):
            return _shard_without_blank_rows(raw_table, blank_rows, ranks)
        return raw_table.select_rows(ranks.get_shard(len(raw_table.columns[0])))
    except (InputError, OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}. {cause}") from None


def _read_text_file(file: IO[bytes], request: ReadRequest) -> ArrowTable:
    from swarmfit.data.read.arff import is_arff, read_arff
    from swarmfit.data.read.decoding import decode_text
    from swarmfit.data.read.delimited import iterate_lines, read_text

    _check_text_format(_peek_magic_bytes(file))
    content = decode_text(file.read(), request.options.encoding)
    if is_arff(iterate_lines(content, request.skip_count)):
        return read_arff(iterate_lines(content, request.skip_count), request.skip_count)
    return read_text(content, request)


@contextmanager
def _decompress_gzip(file: IO[bytes]) -> Iterator[IO[bytes]]:
    with gzip.open(file) as compressed, TemporaryFile() as decompressed:
        while decompressed.write(compressed.read(2**22)):
            size = decompressed.tell()
            limits.check_limit(
                "decompressed bytes", size, limits.MAX_DECOMPRESSED_BYTES, "Decompress it first"
            )
        decompressed.seek(0)
        yield decompressed


def _peek_magic_bytes(file: IO[bytes]) -> bytes:
    magic_bytes = file.read(8)
    file.seek(0)
    return magic_bytes


def _check_text_format(magic_bytes: bytes) -> None:
    if not magic_bytes:
        raise InputError("The file is empty")
    for name, pattern in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, magic_bytes):
            raise InputError(f"Unsupported format: {name}. Save it as CSV, xlsx or Parquet")


def _find_blank_rows(raw_table: RawTable) -> NDArray[np.intp]:
    row_indices = np.arange(len(raw_table.columns[0]))
    for cells in raw_table.columns:
        if not len(row_indices):
            break
        if isinstance(cells, Categorical):
            is_blank = np.array([not name for name in cells.names], bool)
            row_indices = row_indices[is_blank[cells.codes[row_indices]]]
        else:
            row_indices = row_indices[np.isnan(cells[row_indices])]
    return row_indices


def _shard_without_blank_rows(
    raw_table: RawTable, blank_rows: NDArray[np.intp], ranks: Ranks
) -> RawTable:
    """Return this rank's shard of the rows that are not in `blank_rows`."""
    is_kept = np.ones(len(raw_table.columns[0]), bool)
    is_kept[blank_rows] = False
    row_indices = np.flatnonzero(is_kept)
    shard, boundaries = ranks.get_shard(len(row_indices)), np.r_[0, row_indices[1:], len(is_kept)]
    start, stop = boundaries[shard.start], boundaries[shard.stop]
    return replace(
        raw_table.select_rows(row_indices[shard]),
        blank_row_mask=BlankRowMask(is_kept[start:stop], int(start)),
    )


def _drop_totals_row(raw_table: RawTable) -> RawTable:
    """Drop a last row that has a label such as `Total`, and an empty cell, a sum or a mean."""
    text_columns = [
        cells for cells in raw_table.columns if isinstance(cells, Categorical) and len(cells) > 2
    ]
    numeric_columns = [cells for cells in raw_table.columns if not isinstance(cells, Categorical)]
    last_row_labels = [
        normalize_label(cells.names[cells.codes[-1]])
        for cells in text_columns
        if cells.codes[-1] not in cells.codes[:-1]
    ]

    def ends_with_aggregate(cells: NDArray[np.float64]) -> bool:
        return cells[-1] > 0 and any(
            np.isclose(cells[-1], [np.nansum(cells[:-1]), np.nanmean(cells)], 1e-3)
        )

    if not TOTAL_LABELS.isdisjoint(last_row_labels) and (
        "" in last_row_labels or any(map(ends_with_aggregate, numeric_columns))
    ):
        raw_table.notes.append("Dropped the last row, which contains totals.")
        return _trim_blank_rows(raw_table.select_rows(slice(-1)))
    return raw_table


def _trim_blank_rows(raw_table: RawTable) -> RawTable:
    """Return `raw_table` without the blank rows at its end."""
    blank_rows, row_count = _find_blank_rows(raw_table), len(raw_table.columns[0])
    trailing_count = np.count_nonzero(blank_rows == np.arange(-len(blank_rows), 0) + row_count)
    return raw_table.select_rows(slice(row_count - trailing_count)) if trailing_count else raw_table
