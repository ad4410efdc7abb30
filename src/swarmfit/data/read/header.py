"""Detect a header by comparing a row with the rows below it. A false positive loses a data row."""

import re
from collections.abc import Sequence
from itertools import pairwise

from swarmfit.data.read.cell_parsers import (
    NUMERIC_MISSING_MARKERS,
    SPREADSHEET_ERROR,
    normalize_column_name,
    parse_date,
    parse_number,
)
from swarmfit.data.read.raw_table import ReadRequest
from swarmfit.errors import InputError

_MALFORMED_NUMBER = re.compile(rf"[-+\d.,]+|[-+]?(?i:inf|infinity)|{SPREADSHEET_ERROR.pattern}")
MIN_SERIES_LENGTH = 6

type HeaderColumns = list[tuple[str, Sequence[str]]]
"""Pairs of a non-empty cell of a candidate header and the cells below it."""


class HeaderDetector:
    """Tests candidate header rows against a sample of the data rows below them."""

    def __init__(self, rows: list[list[str]]) -> None:
        self.columns = list(zip(*rows, strict=True))
        self.numeric_indices = [
            index for index, cells in enumerate(self.columns[:100]) if _is_mostly_numeric(cells)
        ]
        self.units = {"", *(parse_number(cell).unit for row in rows[-5:] for cell in row[:100])}

    def has_header(self, first_row: list[str], request: ReadRequest) -> bool:
        """Return whether `first_row` contains column names. The first matching rule decides."""
        expected_names = set(map(normalize_column_name, request.expected_names))
        actual_names = set(map(normalize_column_name, first_row))
        pairs = self._pair_with_columns(first_row)
        if request.options.header is not None:
            return request.options.header
        if self.has_column_names(first_row) or (expected_names and expected_names <= actual_names):
            return True
        if self.numeric_indices:
            if (is_header := self.is_numeric_header(first_row)) is None:
                raise InputError(
                    f"The first row, {','.join(first_row)[:60]}, could be a header or data. "
                    "Set dataset.header=true or dataset.header=false"
                )
            return is_header
        if not (self.columns or all(map(_is_word, filter(None, first_row)))):
            return False
        if not request.is_training:
            return 2 * len(expected_names & actual_names) >= len(expected_names) > 0
        # All columns are text. A category repeats in its column, whereas a column name does not.
        repeated_count = sum(name in cells for name, cells in pairs)
        unseen_count = sum(name not in cells and _has_repeats(cells, 5) for name, cells in pairs)
        return repeated_count <= unseen_count

    def has_column_names(self, row: list[str]) -> bool:
        """Return whether `row` mostly has text, or new units (`400nm`), above numbers and dates."""
        cells = [
            row[index]
            for index in self.numeric_indices
            if index < len(row) and row[index] not in NUMERIC_MISSING_MARKERS
        ]
        name_count = sum(
            _is_word(cell) or parse_number(cell).unit not in self.units for cell in cells
        )
        return 2 * name_count > len(cells)

    def is_second_header_row(self, row: list[str]) -> bool:
        """Return whether `row` is text that no categorical column has, like survey questions."""
        categorical_pairs = [
            (name, cells) for name, cells in self._pair_with_columns(row) if _has_repeats(cells, 3)
        ]
        is_unseen = (
            name not in (*cells, *NUMERIC_MISSING_MARKERS) for name, cells in categorical_pairs
        )
        return (
            len(categorical_pairs) > 1 and all(is_unseen) and all(map(_is_word, filter(None, row)))
        )

    def is_numeric_header(self, row: list[str]) -> bool | None:
        """Return whether `row` is a header like `0,1,2`, `city,2020,2021` or `400,402,class`.

        It must be a series that differs from the data. The result is None for an evenly spaced
        series that does not, which is ambiguous.
        """
        pairs = self._pair_with_columns(row)
        numeric_pairs = [(name, cells) for name, cells in pairs if parse_number(name)]
        text_pairs = [(name, cells) for name, cells in pairs if not parse_number(name)]
        numbers = [parse_number(name).first for name, _ in numeric_pairs]
        if not (series := _classify_series(numbers)):
            return False
        if any(
            name in (*cells, *NUMERIC_MISSING_MARKERS) or not _is_word(name)
            for name, cells in text_pairs
        ):
            return False
        if any(_is_mostly_numeric(cells) or _has_repeats(cells, 2) for _, cells in text_pairs):
            return True
        if _differs_from_data(series, numeric_pairs) or (series == "index" and not row[0]):
            return True
        steps = {later - earlier for earlier, later in pairwise(numbers)}
        return None if len(numbers) > 2 and len(steps) == 1 else False

    def _pair_with_columns(self, row: list[str]) -> HeaderColumns:
        return [(name, cells) for name, cells in zip(row, self.columns, strict=False) if name]


def _classify_series(numbers: list[float]) -> str | None:
    """Return `index` for 0, 1, 2, ...; `years`; `monotonic` for a long sorted series; or None."""
    steps = [later - earlier for earlier, later in pairwise(numbers)]
    if not (steps and (min(steps) > 0 or max(steps) < 0)):
        return None
    if numbers == list(range(len(numbers))):
        return "index"
    if all(number in range(1800, 2101) for number in numbers) and (steps == [1] or steps[1:]):
        return "years"
    return "monotonic" if len(numbers) >= MIN_SERIES_LENGTH else None


def _differs_from_data(series: str, numeric_pairs: HeaderColumns) -> bool:
    if all(name.isdecimal() for name, _ in numeric_pairs):
        fractional_count = sum(_is_mostly_fractional(cells) for _, cells in numeric_pairs)
        if 2 * fractional_count >= len(numeric_pairs):
            return True
    if series == "years":
        data_values = [parse_number(cell).first for _, cells in numeric_pairs for cell in cells]
        return 2 * sum(1500 < value < 2500 for value in data_values) < len(data_values)
    is_rare = all(len(cells) >= 10 * (cells.count(name) or 1) for name, cells in numeric_pairs)
    return series == "index" and (is_rare or len(numeric_pairs) >= MIN_SERIES_LENGTH)


def _is_word(cell: str) -> bool:
    return not (_MALFORMED_NUMBER.fullmatch(cell) or parse_number(cell) or parse_date(cell))


def _is_mostly_numeric(cells: Sequence[str]) -> bool:
    """Return whether most of the last non-missing `cells` are numbers or dates."""
    valid_cells = [cell for cell in cells if cell not in NUMERIC_MISSING_MARKERS][-15:]
    return 2 * sum(map(_is_word, valid_cells)) < len(valid_cells)


def _is_mostly_fractional(cells: Sequence[str]) -> bool:
    return 2 * sum("." in cell or "," in cell for cell in cells) > len(cells)


def _has_repeats(cells: Sequence[str], min_mean_count: int) -> bool:
    return min_mean_count * len(set(cells)) <= len(cells)
