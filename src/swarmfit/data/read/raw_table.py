"""A file's cells and declared types, before type inference."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import starmap
from math import isnan
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swarmfit.config.dataset import ReadOptions
from swarmfit.data.read.cell_parsers import normalize_whitespace, parse_number
from swarmfit.data.table import BlankRowMask, Categorical

Cells = NDArray[np.float64] | Categorical


@dataclass(frozen=True)
class ReadRequest:
    """The options and expectations with which a file is read."""

    options: ReadOptions
    expected_names: Collection[str]
    """Column names that the file is expected to have."""
    is_training: bool

    @property
    def skip_count(self) -> int:
        """The number of leading lines to skip without parsing."""
        return self.options.skip or 0


@dataclass
class Declarations:
    """What a file's types and metadata declare. The sets hold column indices."""

    categorical: set[int] = field(default_factory=set)
    """Columns whose every non-null value is a distinct category, including `NA`."""
    continuous: set[int] = field(default_factory=set)
    float32: set[int] = field(default_factory=set)
    row_index: set[int] = field(default_factory=set)
    """The levels of a pandas index."""
    unused: set[int] = field(default_factory=set)
    """Columns in neither `@inputs` nor `@outputs`."""
    outputs: list[str] = field(default_factory=list)
    """The names of the columns that the file declares as targets."""


@dataclass
class RawTable:
    """A table's columns, each either float64 with NaN for missing values, or categorical text."""

    columns: list[Cells]
    header: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    decimal: str | None = None
    """The file's decimal mark: `point`, `comma`, or `ambiguous` if 1.234 could also be 1234."""
    declarations: Declarations = field(default_factory=Declarations)
    days: dict[int, NDArray[np.float64]] = field(default_factory=dict)
    """The values in days of each column that has a temporal type, by column index."""
    blank_row_mask: BlankRowMask | None = None
    warnings: list[str] = field(default_factory=list)
    """The notes that report values which the schema cannot encode."""

    def clear_cells(self, missing_values: Collection[str]) -> RawTable:
        """Return a copy in which the cells that equal one of `missing_values` are empty."""
        texts = set(map(normalize_whitespace, missing_values))
        numbers = [parse_number(text).first for text in texts]

        def is_missing(name: str) -> bool:
            parsed = parse_number(name)
            number = parsed.second if self.decimal == "comma" else parsed.first
            return normalize_whitespace(name) in texts or (not isnan(number) and number in numbers)

        def clear_column(index: int, cells: Cells) -> Cells:
            if isinstance(cells, Categorical):
                return Categorical(
                    cells.codes, ["" if is_missing(name) else name for name in cells.names]
                )
            dtype = np.float32 if index in self.declarations.float32 else np.float64
            return np.where(np.isin(cells, np.array(numbers, dtype)), np.nan, cells)

        if not texts:
            return self
        return replace(self, columns=list(starmap(clear_column, enumerate(self.columns))))

    def select_rows(self, rows: slice | NDArray[Any]) -> RawTable:
        """Return a copy with only `rows`: a slice or an array of indices."""
        days = {index: values[rows] for index, values in self.days.items()}
        return replace(self, columns=[cells[rows] for cells in self.columns], days=days)
