"""Read one sheet of an Excel workbook into an Arrow table."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice, product
from typing import IO, Any
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

import pyarrow as pa
from openpyxl import load_workbook
from openpyxl.worksheet.cell_range import CellRange

from swarmfit.data.read import limits
from swarmfit.data.read.arrow_columns import ArrowTable, build_array, format_value
from swarmfit.data.read.cell_parsers import (
    NUMERIC_MISSING_MARKERS,
    detect_decimal_mark,
    normalize_label,
)
from swarmfit.data.read.layout import TOTAL_LABELS, find_layout
from swarmfit.data.read.raw_table import ReadRequest
from swarmfit.errors import InputError, format_items, format_suggestion

MIN_TABLE_CELLS = 400  # A sheet with this many non-empty cells is never treated as a cover page.
_NAMESPACE = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"


def read_workbook(file: IO[bytes], request: ReadRequest) -> ArrowTable:
    """Read `dataset.sheet`, or the first sheet that is more than a cover page."""
    try:
        archive = ZipFile(file)
        _check_archive(archive)
        with (
            warnings.catch_warnings(action="ignore"),  # They are about styles and drawings.
            closing(load_workbook(file, read_only=True, data_only=True)) as workbook,
        ):
            sheets = sorted(workbook.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
            sheet = _select_sheet(sheets, request.options.sheet)
            values = list(_iterate_rows(sheet))
            merged_ranges, unsaved_formulas = _scan_sheet(archive, sheet._worksheet_path)
    except InputError, MemoryError:
        raise
    except Exception as error:  # A corrupt workbook can raise many exception types.
        raise InputError(f"The file is not a valid xlsx workbook ({error})") from None

    used_indices = {index for row in values for index, value in enumerate(row) if value is not None}
    first_column, end_column = min(used_indices, default=0), max(used_indices, default=0) + 1
    rows = [[*row, *[None] * (end_column - len(row))][first_column:end_column] for row in values]
    last_line = max(
        (line_number for line_number, row in enumerate(rows, 1) if row.count(None) < len(row)),
        default=0,
    )
    notes = []
    if any(cell.min_row == last_line for cell in unsaved_formulas) and _is_total_row(
        rows[last_line - 1]
    ):
        notes.append("Dropped the last row, which contains totals.")
        unsaved_formulas = [cell for cell in unsaved_formulas if cell.min_row != last_line]
        del rows[last_line - 1 :]
    for cell in unsaved_formulas:
        if cell.min_row > request.skip_count:
            raise InputError(
                f"Cell {cell.coord} of the sheet {sheet.title!r} has a formula with no saved "
                "value. Open the workbook in Excel or LibreOffice, recalculate it and save it"
            )
    decimal = request.options.decimal
    text_rows = (
        (line_number, [format_value(value, decimal) for value in row])
        for line_number, row in enumerate(rows[request.skip_count :], request.skip_count + 1)
    )
    layout = find_layout(text_rows, request)
    for cells in merged_ranges:
        if cells.min_row >= layout.first_line:
            _fill_merged_range(rows, cells, first_column)
    columns = zip(*rows[layout.first_line - 1 :], strict=True)
    arrays = [_build_column(column, decimal) for column in columns]
    if len(sheets) > 1 and request.options.sheet is None:
        notes.append(f"Read the sheet {sheet.title!r}; dataset.sheet selects another.")
    return ArrowTable(
        pa.table(arrays, layout.header or [""] * layout.column_count),
        layout.header is not None,
        layout.notes + notes,
        decimal or detect_decimal_mark([cell for row in layout.sample for cell in row[:100]]),
    )


def _check_archive(archive: ZipFile) -> None:
    names = archive.namelist()
    if not any(name.startswith("xl/") and name.endswith("workbook.xml") for name in names):
        raise InputError(
            f"Unsupported format: a zip archive of {format_items(names, 3)}. Extract it, or "
            "save it as CSV, xlsx or Parquet"
        )
    size = sum(member.file_size for member in archive.infolist())
    limits.check_limit("decompressed bytes", size, limits.MAX_DECOMPRESSED_BYTES, "Save it as CSV")


def _scan_sheet(archive: ZipFile, path: str) -> tuple[list[CellRange], list[CellRange]]:
    """Return the merged ranges and the formula cells that have no saved value.

    openpyxl's streaming mode reports neither. XlsxWriter saves 0 for every formula, and sets
    `fullCalcOnLoad`.
    """
    merged_ranges, formula_values, row_number = [], {}, 0
    with archive.open(path) as sheet:
        for _, element in iterparse(sheet):
            if element.tag == f"{_NAMESPACE}mergeCell":
                merged_ranges.append(CellRange(element.get("ref")))
            elif element.tag == f"{_NAMESPACE}row":
                row_number = int(float(element.get("r", row_number + 1)))
                for cell in element.iterfind(f"*[{_NAMESPACE}f]"):
                    value = cell.findtext(f"{_NAMESPACE}v")
                    is_text = value is not None and cell.get("t") == "str"
                    formula_values[cell.get("r", f"A{row_number}")] = value or is_text
                element.clear()
    workbook_path = next(name for name in archive.namelist() if name.endswith("workbook.xml"))
    is_stale = b'fullCalcOnLoad="1"' in archive.read(workbook_path)
    has_placeholders = is_stale and set(formula_values.values()) == {"0"}
    unsaved = [name for name, value in formula_values.items() if has_placeholders or not value]
    return merged_ranges, list(map(CellRange, unsaved))


def _is_total_row(row: list[Any]) -> bool:
    return any(isinstance(value, str) and normalize_label(value) in TOTAL_LABELS for value in row)


def _fill_merged_range(rows: list[list[Any]], cells: CellRange, offset: int) -> None:
    """Copy the first value of `cells` to the whole range. `rows` starts at column `offset`."""
    first_row, first_column = cells.min_row - 1, cells.min_col - 1 - offset
    if (
        first_row >= len(rows)
        or not 0 <= first_column < len(rows[0])
        or _is_total_row(rows[first_row])
    ):
        return
    row_indices = range(first_row, min(cells.max_row, len(rows)))
    column_indices = range(first_column, min(cells.max_col - offset, len(rows[0])))
    if len(column_indices) == len(rows[0]) > 1:  # A section heading or a footnote.
        return
    for row, column in product(row_indices, column_indices):
        rows[row][column] = rows[first_row][first_column]


def _build_column(values: tuple[Any, ...], decimal: str | None) -> pa.Array:
    """Build an array in which markers such as `n/a` are null, unless the column has other text."""
    texts = {value.strip() for value in values if isinstance(value, str)}
    if (
        texts
        and texts <= NUMERIC_MISSING_MARKERS
        and any(not isinstance(value, str | bool | None) for value in values)
    ):
        values = tuple(None if isinstance(value, str) else value for value in values)
    return build_array(values, decimal)


def _select_sheet(sheets: list[Any], requested: str | int | None) -> Any:
    names = [sheet.title for sheet in sheets]
    if requested is None:
        cell_counts = list(map(_count_cells, sheets))
        pairs = zip(sheets, cell_counts, strict=True)
        return next(sheet for sheet, cell_count in pairs if 4 * cell_count >= max(cell_counts))
    if str(requested) in names:
        return sheets[names.index(str(requested))]
    if isinstance(requested, int) and -len(names) <= requested < len(names):
        return sheets[requested]
    raise InputError(
        f"dataset.sheet={requested} is not among the sheets "
        f"{', '.join(names)}{format_suggestion(requested, names)}"
    )


def _count_cells(sheet: Any) -> int:
    cells = chain.from_iterable(islice(_iterate_rows(sheet), 2 * MIN_TABLE_CELLS))
    return len([*islice((cell for cell in cells if cell is not None), MIN_TABLE_CELLS)])


def _iterate_rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    """Yield each row's values, up to its last cell."""
    sheet.reset_dimensions()  # Many programs write incorrect dimensions.
    column_count, advice = 1, "Clear any stray cell far from the table, or save it as CSV"
    for row_count, row in enumerate(sheet.values, 1):
        column_count = max(column_count, len(row))
        limits.check_limit("rows in the sheet", row_count, limits.MAX_SHEET_ROWS, advice)
        limits.check_limit(
            "cells in the sheet", row_count * column_count, limits.MAX_SHEET_CELLS, advice
        )
        yield tuple(row)
