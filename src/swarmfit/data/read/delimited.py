"""Read delimited text: the layout is detected from a sample, and Arrow parses the rows."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from swarmfit.compute.thread_pool import CPU, get_worker_count
from swarmfit.config.dataset import DECIMAL_MARKS
from swarmfit.data.read import limits
from swarmfit.data.read.arrow_columns import ArrowTable
from swarmfit.data.read.cell_parsers import (
    NUMERIC_MISSING_MARKERS,
    compile_number_pattern,
    detect_decimal_mark,
    format_number,
)
from swarmfit.data.read.dialect import Dialect, sniff_dialect
from swarmfit.data.read.layout import Layout, Row, find_layout
from swarmfit.data.read.raw_table import ReadRequest
from swarmfit.errors import InputError

_NULL_VALUES = [*NUMERIC_MISSING_MARKERS, *(f" {value}" for value in NUMERIC_MISSING_MARKERS)]
_SERIAL_NUMBER = re.compile(r"0\d+|\d{16,}")  # float64 would lose its leading zeros or last digits.


def read_text(content: bytes, request: ReadRequest) -> ArrowTable:
    """Read the table in `content`: UTF-8 text with LF line endings."""
    dialect = sniff_dialect(iterate_lines(content, request.skip_count), request.options)
    content = _remove_padding(content, dialect)
    _check_quotes(content, _get_line_offset(content, request.skip_count), dialect)
    with _allow_long_cells():
        layout = find_layout(_split_sample(content, dialect, request.skip_count), request)
    start = _get_line_offset(content, layout.first_line - 1)
    content = _normalize_row_ends(content, start, dialect, layout)
    if len(content) > limits.MAX_CELLS:  # Every cell takes at least one byte.
        limits.check_shape(content.count(b"\n", start), layout.column_count)

    samples = list(zip(*layout.sample, strict=True))
    decimal = request.options.decimal or detect_decimal_mark(list(chain(*samples[:100])))
    if not decimal and dialect.delimiter != ",":
        decimal = (
            "ambiguous"
            if dialect.delimiter == ";" or any(map(_may_have_thousands_points, samples))
            else None
        )
    # With an ambiguous decimal mark, a control character makes Arrow convert only integers.
    decimal_mark = DECIMAL_MARKS.get(decimal or "point", "\1")
    text_indices = [
        index for index, cells in enumerate(samples) if not _is_plain_numeric(cells, decimal_mark)
    ]
    table = _parse_rows(content, start, dialect, layout, text_indices, decimal_mark)
    table = table.rename_columns(layout.header or [""] * layout.column_count)
    return ArrowTable(table, layout.header is not None, layout.notes, decimal)


def iterate_lines(content: bytes, skip_count: int) -> Iterator[str]:
    """Yield the lines of `content` after the first `skip_count`."""
    lines = iter(partial(io.BytesIO(content).readline, limits.MAX_LINE_LENGTH), b"")
    for line in islice(lines, skip_count, None):
        if len(line) == limits.MAX_LINE_LENGTH:
            raise InputError(
                f"Too many columns, or too long a cell: a line exceeds the limit of {len(line):,} "
                "bytes"
            )
        yield line.decode()


def _get_line_offset(content: bytes, line_index: int) -> int:
    return sum(map(len, islice(io.BytesIO(content), line_index)))


def _parse_rows(
    content: bytes,
    start: int,
    dialect: Dialect,
    layout: Layout,
    text_indices: list[int],
    decimal_mark: str,
) -> pa.Table:
    """Parse `content[start:]`. A column outside `text_indices` is numeric if all its cells are."""
    invalid_rows: list[pyarrow.csv.InvalidRow] = []
    null_values = _NULL_VALUES
    # Arrow builds a trie of `null_values` for each column and candidate type.
    if layout.column_count > 1000:
        null_values = [value for value in null_values if value.encode() in content]

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        is_blank = not row.text.replace(dialect.delimiter, "").replace('""', "").strip()
        if is_blank or row.text.startswith("```"):
            return "skip"
        invalid_rows.append(row)
        return "error"

    try:
        return pyarrow.csv.read_csv(
            pa.py_buffer(content)[start:],
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(layout.column_count))),
                block_size=2 * limits.MAX_LINE_LENGTH,
                use_threads=get_worker_count(CPU) > 1,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quote or False,
                newlines_in_values=content.find((dialect.quote or "\0").encode(), start) >= 0,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types={str(index): pa.string() for index in text_indices},
                null_values=null_values,
                true_values=[],
                false_values=[],
                decimal_point=decimal_mark,
            ),
        )
    except pa.ArrowInvalid as error:
        if not invalid_rows:
            raise InputError(
                f"A row exceeds the limit of {limits.MAX_LINE_LENGTH:,} bytes, or is malformed "
                f"({error})"
            ) from None
        row = invalid_rows[0]
        offset = (b"\n" + content + b"\n").find(f"\n{row.text}\n".encode(), start)
        raise InputError(
            f"Line {content.count(b'\n', 0, offset) + 1} has {row.actual_columns} cells; "
            f"expected {layout.column_count}: {row.text[:80]!r}. Correct or remove it, or set "
            "dataset.delimiter, dataset.quote, or dataset.skip for lines above the table"
        ) from None


def _remove_padding(content: bytes, dialect: Dialect) -> bytes:
    """Remove the whitespace that aligns columns, or that precedes an opening quote."""
    if dialect.delimiter == " ":
        return b"".join(b" ".join(line.split()) + b"\n" for line in io.BytesIO(content))
    quote, delimiter = (dialect.quote or "\0").encode(), re.escape(dialect.delimiter).encode()
    if content.find(b" " + quote, 0, content.rfind(quote) + 1) < 0:
        return content
    quoted_cell = rb'"(?:[^"]++|"")*+"'.replace(b'"', quote)
    return re.sub(rb"(?<![^%s\n]) *+(%s)" % (delimiter, quoted_cell), rb"\1", content)


def _normalize_row_ends(content: bytes, start: int, dialect: Dialect, layout: Layout) -> bytes:
    """Add or remove trailing delimiters in unquoted rows that differ from the sample by those."""
    delimiter, quote = dialect.delimiter.encode(), (dialect.quote or "\0").encode()
    has_padding = not any(row[-1] for row in (*layout.sample, layout.header or [""]))
    escaped = re.escape(delimiter)
    row_end = rb"\n(?<![%s\n]\n)" % escaped if has_padding else rb"\n(?<=%s\n)" % escaped
    parts, copied_offset = [], 0
    for match in re.compile(row_end).finditer(content, start):
        end = match.start()
        line = content[content.rfind(b"\n", 0, end) + 1 : end]
        excess_count = line.count(delimiter) + 1 - layout.column_count
        is_repairable = (
            excess_count == -1
            if has_padding
            else excess_count > 0 and line.endswith(delimiter * excess_count)
        )
        if is_repairable and quote not in line:
            parts.append(
                content[copied_offset:end] + delimiter
                if has_padding
                else content[copied_offset : end - excess_count]
            )
            copied_offset = end
    return b"".join([*parts, content[copied_offset:]]) if parts else content


def _check_quotes(content: bytes, start: int, dialect: Dialect) -> None:
    """Raise if a quoted cell does not end at a delimiter: it would include the following rows."""
    quote, separators = dialect.quote, rf"\x{ord(dialect.delimiter):02x}\n"
    if not quote or (last_quote := content.rfind(quote.encode(), start)) < 0:
        return
    end = content.find(b"\n", last_quote) + 1 or len(content)
    cell_pattern = rf'"(?:[^"]|"")*" *|[^"{separators}][^{separators}]*|'.replace('"', quote)
    offsets = pa.py_buffer(np.array([start, end], np.int64))
    rows = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(content)])
    # Arrow's RE2 is several times as fast as `re`. This removes the longest valid prefix.
    remainder = pc.replace_substring_regex(
        rows, rf"\A(?:(?:{cell_pattern})(?:[{separators}]|\z))*", ""
    )
    if remainder_length := pc.binary_length(remainder)[0].as_py():
        line_number = content.count(b"\n", 0, end - remainder_length) + 1
        raise InputError(
            f"Cannot split line {line_number} into cells. Check it for an unmatched quote; "
            "dataset.quote=none reads quotes as text"
        )


@contextmanager
def _allow_long_cells() -> Iterator[None]:
    previous_limit = csv.field_size_limit(limits.MAX_FILE_BYTES // 8)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _split_sample(content: bytes, dialect: Dialect, skip_count: int) -> Iterator[Row]:
    """Yield rows of any length for `find_layout`, which consumes only the first few."""
    reader = csv.reader(
        iterate_lines(content, skip_count),
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
    )
    line_number = skip_count + 1
    for cells in reader:
        if cells and not cells[0].startswith("```"):
            yield line_number, cells
        line_number = skip_count + reader.line_num + 1


def _may_have_thousands_points(sample: Sequence[str]) -> bool:
    """Return whether `sample` has both `1.200` and `560`, as thousands separators would give."""
    return any(map(str.isdecimal, sample)) and any(cell[-4:-3] == "." for cell in sample)


def _is_plain_numeric(sample: Sequence[str], decimal_mark: str) -> bool:
    """Return whether `sample` converts to numbers without altering a label such as `01`."""
    cells = [cell for cell in sample if cell not in NUMERIC_MISSING_MARKERS][:50]
    round_trips = True
    for cell in cells:
        if not compile_number_pattern(decimal_mark).fullmatch(cell):
            return False
        if not (value := float(cell.replace(decimal_mark, "."))).is_integer():
            return True
        if _SERIAL_NUMBER.fullmatch(cell):
            return False
        round_trips &= format_number(value) == cell
    return bool(cells) and (round_trips or len(set(cells)) > 40)
