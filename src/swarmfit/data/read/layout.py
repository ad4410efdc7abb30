"""Separate a file's first rows into titles, the header and data."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, tee

from swarmfit.data.read import limits
from swarmfit.data.read.header import HeaderDetector
from swarmfit.data.read.raw_table import ReadRequest
from swarmfit.errors import InputError

type Row = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells."""

SAMPLE_ROW_COUNT = 200
COMMENT_PREFIXES = ("sep=", "#", "%")
TOTAL_LABELS = {"total", "totals", "total:", "grand total", "sum", "summe", "gesamt"}
TOTAL_LABELS |= {"average", "mean"}
_SEPARATOR_CELL = re.compile(r":?[-=_]+:?")


@dataclass(frozen=True)
class Layout:
    """A table's position and header, and its first data rows with `column_count` cells each."""

    header: list[str] | None
    first_line: int
    """The line number, from 1, of the first data row."""
    column_count: int
    sample: list[list[str]]
    notes: list[str]


def _sample_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the first `SAMPLE_ROW_COUNT` non-blank rows, stripped, or fewer if they are long."""
    non_blank_rows = (
        (line_number, cells) for line_number, cells in rows if any(map(str.strip, cells))
    )
    for row_count, (line_number, cells) in enumerate(islice(non_blank_rows, SAMPLE_ROW_COUNT), 1):
        yield line_number, list(map(str.strip, cells))
        if row_count >= 20 and sum(map(len, cells)) > 2000:
            return


def find_layout(all_rows: Iterable[Row], request: ReadRequest) -> Layout:
    """Separate the titles, the header and the data, using only the first rows of `all_rows`."""
    all_rows, replayed_rows = tee(all_rows)
    all_line_numbers = (line_number for line_number, _ in replayed_rows)
    if not (head := list(_sample_rows(all_rows))):
        raise InputError("The file is empty")
    line_numbers, rows = [line_number for line_number, _ in head], [cells for _, cells in head]
    column_count = Counter(map(len, reversed(rows[len(rows) // 3 :]))).most_common(1)[0][0]
    limits.check_shape(0, column_count)

    def build_detector(start: int) -> HeaderDetector:
        return HeaderDetector([row for row in rows[start:] if len(row) == column_count])

    top_index = (
        _count_titles(rows, column_count, build_detector) if request.options.skip is None else 0
    )
    notes = [f"Skipped the text above line {line_numbers[top_index]}."] if top_index else []
    report_inference = request.is_training and request.options.header is None
    if not (detector := build_detector(top_index + 1)).has_header(rows[top_index], request):
        notes += ["No header was detected; the first row is data."] * report_inference
        return Layout(
            None,
            line_numbers[top_index],
            column_count,
            _pad_rows(rows[top_index:], column_count),
            notes,
        )
    if report_inference and not (
        detector.has_column_names(rows[top_index]) or request.expected_names
    ):
        notes.append(
            "Inferred that the first row is a header; dataset.header=false overrides this."
        )

    data_index = top_index + 1
    if rows[data_index + 1 :] and _is_separator_row(rows[data_index], request.is_training):
        notes.append(f"Skipped line {line_numbers[data_index]}, a separator below the header.")
        data_index += 1
    if not rows[data_index:]:
        raise InputError("The file has a header but no rows")
    if request.options.header is None:
        _check_single_header(
            rows[data_index], line_numbers[data_index], build_detector(data_index + 1)
        )
    sample = _pad_rows(rows[data_index:], column_count)
    # Blank rows directly below the header are data rows.
    first_line = next(
        line_number
        for line_number in all_line_numbers
        if line_number > line_numbers[data_index - 1]
    )
    return Layout(
        _align_header(rows[top_index], sample, line_numbers[top_index]),
        first_line,
        column_count,
        sample,
        notes,
    )


def _check_single_header(row: list[str], line_number: int, detector: HeaderDetector) -> None:
    if detector.is_second_header_row(row):
        raise InputError(
            f"Line {line_number} looks like a second header row: {str(row)[:80]}. "
            "Remove it, or if it is data, set dataset.header=true"
        )


def _pad_rows(rows: list[list[str]], column_count: int) -> list[list[str]]:
    return [row[:column_count] + [""] * (column_count - len(row)) for row in rows]


def _is_separator_row(row: list[str], is_training: bool) -> bool:
    """Return whether `row` is a line of dashes below the header.

    Single dashes may be missing values. A file to predict keeps that row, so it gets a prediction.
    """
    is_all_dashes = all(map(_SEPARATOR_CELL.fullmatch, filter(None, row)))
    return is_all_dashes and (max(map(len, row)) > 1 or (is_training and all(row) and len(row) > 1))


def _count_titles(
    rows: list[list[str]], column_count: int, build_detector: Callable[[int], HeaderDetector]
) -> int:
    """Count the leading comment rows, and the rows above a header with more non-empty cells."""
    title_count, max_cell_count, detector = 0, 0, build_detector(len(rows) // 3 or 1)
    for index, row in enumerate(rows[:-1][:100]):
        cell_count, is_header = sum(map(bool, row)), detector.has_column_names(row)
        is_table_row = len(row) >= column_count > 1 and (
            is_header or (cell_count > 1 and row[0][:2] != "# ")
        )
        if index == title_count and row[0].startswith(COMMENT_PREFIXES) and not is_table_row:
            title_count += 1
            continue
        # Below a one-cell title, a header needs less evidence.
        if cell_count > max_cell_count == 1 and not is_header:
            is_header = (
                not detector.numeric_indices
                or build_detector(index + 1).is_numeric_header(row) is not False
            )
        if cell_count > max_cell_count and is_header:
            title_count = index
        max_cell_count = max(max_cell_count, cell_count)
        if (
            len(row) == column_count
            and cell_count >= max(2, column_count - 1)
            and index > title_count
        ):
            break
    return title_count


def _align_header(names: list[str], sample: list[list[str]], line_number: int) -> list[str]:
    """Return one name for each column of `sample`, with an empty string for an unnamed column."""
    column_count = len(sample[0])
    if names[0] == "#" and len(names) > column_count:  # The header format of numpy.savetxt.
        names = names[1:]
    names = [names[0].removeprefix("# "), *names[1:]]
    if len(names) == column_count - 1:  # A trailing delimiter on the rows; or R's row names.
        first_column = [row[0] for row in sample]
        if not any(row[-1] for row in sample):
            names = [*names, ""]
        elif (
            column_count > 2
            and len(set(first_column)) == len(first_column)
            and not any("." in cell for cell in first_column)
        ):
            names = ["", *names]
    if len(names) < column_count or any(names[column_count:]):
        raise InputError(
            f"Line {line_number} has {len(names)} column names; expected {column_count}, one for "
            "each cell of the rows below. "
            "Correct the file, or set dataset.delimiter, dataset.decimal=comma for a single column "
            "with decimal commas, or dataset.skip if that line is a title"
        )
    return names[:column_count]
