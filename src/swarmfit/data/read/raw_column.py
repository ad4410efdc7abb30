"""One column of a `RawTable`, across all ranks.

Decisions use statistics of the whole column, so all ranks agree and raise the same errors.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import SupportsInt

import numpy as np
from numpy.typing import ArrayLike, NDArray

from swarmfit.compute.ranks import Ranks
from swarmfit.config.dataset import ReadOptions
from swarmfit.data.read import limits
from swarmfit.data.read.cell_parsers import (
    MISSING_MARKERS,
    NUMERIC_MISSING_MARKERS,
    format_float32,
    format_number,
    normalize_column_name,
    normalize_whitespace,
)
from swarmfit.data.read.raw_table import Cells, RawTable
from swarmfit.data.table import Categorical
from swarmfit.errors import InputError

HEAD_ROW_COUNT = 1000
# In a column with any of these region codes, `NA` is North America and not a missing value.
_REGION_CODES = {"EU", "AS", "SA", "AF", "OC", "EMEA", "APAC"}


@dataclass(eq=False)
class RawColumn:
    """The column of `table` at `index`. `first_row` is the global index of the first local row."""

    name: str
    index: int
    table: RawTable
    options: ReadOptions
    first_row: int
    total_row_count: int
    ranks: Ranks

    @property
    def cells(self) -> Cells:
        """This rank's cells."""
        return self.table.columns[self.index]

    @property
    def header_name(self) -> str:
        """The column's name in the file's header, or an empty string."""
        return self.table.header[self.index] if self.table.header else ""

    @property
    def is_categorical(self) -> bool:
        """Whether the file declares the column categorical."""
        return self.index in self.table.declarations.categorical

    @property
    def is_float32(self) -> bool:
        """Whether the file stores the column in single precision."""
        return self.index in self.table.declarations.float32

    @property
    def is_padding(self) -> bool:
        """Whether the column exists only because rows end with a delimiter."""
        return (
            not self.header_name
            and isinstance(self.cells, Categorical)
            and not any(self.cells.names)
        )

    @property
    def is_empty(self) -> bool:
        """Whether every cell is missing."""
        if isinstance(self.cells, Categorical):
            return not (self.head or self.value_counts)
        return not self.sum_over_ranks(np.count_nonzero(~np.isnan(self.cells)))

    @cached_property
    def labels(self) -> Categorical:
        """This rank's cells as text."""
        if isinstance(self.cells, Categorical):
            return self.cells
        values = np.unique(self.cells)
        names = map(format_float32 if self.is_float32 else format_number, values.tolist())
        return Categorical(np.searchsorted(values, self.cells), list(names))

    @property
    def id_labels(self) -> Categorical:
        """`labels` with an empty string for NaN, as ID columns are written to predictions."""
        return Categorical(
            self.labels.codes, [name * (name != "nan") for name in self.labels.names]
        )

    @cached_property
    def local_counts(self) -> NDArray[np.intp]:
        """The number of this rank's rows that have each of `labels.names`."""
        return np.bincount(self.labels.codes, minlength=len(self.labels.names))

    @cached_property
    def head(self) -> list[str]:
        """The first `HEAD_ROW_COUNT` non-missing cells on all ranks."""
        names, codes = self.labels.names, self.labels.codes
        is_valid = np.array([name.strip() not in NUMERIC_MISSING_MARKERS for name in names], bool)
        codes = (
            codes[:HEAD_ROW_COUNT] if is_valid.all() else codes[is_valid[codes]][:HEAD_ROW_COUNT]
        )
        local_head = [names[code].strip() for code in codes]
        return list(islice(chain(*self.ranks.all_gather(local_head)), HEAD_ROW_COUNT))

    @cached_property
    def value_counts(self) -> Counter[str]:
        """The count of each non-missing text, truncated to `4 * MAX_CATEGORIES` texts per rank."""
        local_counts: Counter[str] = Counter()
        for code in np.flatnonzero(self.local_counts)[: 4 * limits.MAX_CATEGORIES].tolist():
            text = normalize_whitespace(self.labels.names[code])
            local_counts[text] += int(self.local_counts[code])
        global_counts = sum(self.ranks.all_gather(local_counts), Counter[str]())
        markers = (
            MISSING_MARKERS if _REGION_CODES.isdisjoint(global_counts) else MISSING_MARKERS - {"NA"}
        )
        markers = {""} if self.is_categorical else markers
        return Counter(
            {text: count for text, count in global_counts.items() if text not in markers}
        )

    def sum_over_ranks(self, count: SupportsInt) -> int:
        """Return the sum of `count` over all ranks."""
        return sum(self.ranks.all_gather(int(count)))

    def add_note(self, message: str) -> None:
        """Append `message` to the notes that are shown to the user."""
        self.table.notes.append(message)

    def find_first_cell(self, is_flagged: ArrayLike) -> tuple[str, str] | None:
        """Return the location and text of the first flagged cell on any rank, or None.

        `is_flagged` has one entry for each of `labels.names`.
        """
        local_cell, flags, labels = None, np.asarray(is_flagged, bool), self.labels
        if self.local_counts[flags].any():
            row_index = int(flags[labels.codes].argmax())
            header_suffix = " below the header" if self.table.header else ""
            location = f"Row {self.first_row + row_index + 1}{header_suffix}, column {self.name!r}"
            local_cell = location, labels.names[labels.codes[row_index]].strip()[:60]
        return next(filter(None, self.ranks.all_gather(local_cell)), None)

    def raise_for_first(self, is_flagged: ArrayLike, error_message: str) -> None:
        """Raise `InputError` for the first flagged cell, if any; see `find_first_cell`."""
        if cell := self.find_first_cell(is_flagged):
            location, text = cell
            raise InputError(f"{location}: {text!r} {error_message}")


def build_raw_columns(raw_table: RawTable, options: ReadOptions, ranks: Ranks) -> list[RawColumn]:
    """Return the columns of `raw_table` with unique names, and `options.missing` cleared."""
    raw_table = raw_table.clear_cells(options.missing)
    first_row, total_row_count = ranks.locate_shard(len(raw_table.columns[0]))
    if not total_row_count:
        raise InputError("The table has a header but no rows")
    columns: dict[str, RawColumn] = {}
    duplicate_counts: Counter[str] = Counter()
    for index, header_name in enumerate(raw_table.header or [""] * len(raw_table.columns)):
        name = base_name = normalize_whitespace(header_name) or f"column_{index}"
        while name in columns:
            duplicate_counts[base_name] += 1
            name = f"{base_name}_{duplicate_counts[base_name] + 1}"
        columns[name] = RawColumn(
            name, index, raw_table, options, first_row, total_row_count, ranks
        )
    return list(columns.values())


def find_columns(columns: list[RawColumn], names: Sequence[str]) -> list[RawColumn | None]:
    """Return the column for each of `names`, or None.

    An exact match has priority. Otherwise exactly one column must match, ignoring case and
    punctuation.
    """
    if not names:
        return []
    exact_matches = {column.name: column for column in columns}
    normalized_matches: dict[str, RawColumn | None] = {}
    for name in exact_matches.keys() - set(names):
        key = normalize_column_name(name)
        normalized_matches[key] = None if key in normalized_matches else exact_matches[name]
    return [
        exact_matches.get(name) or normalized_matches.pop(normalize_column_name(name), None)
        for name in names
    ]
