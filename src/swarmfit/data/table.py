"""An encoded table, and the schema with which later files are encoded the same way."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.compute.thread_pool import CPU, map_in_threads, split_into_blocks
from swarmfit.data.split_constraints import NO_CONSTRAINT, SplitConstraint

DEFAULT_LATEST_YEAR = 2068


@dataclass(frozen=True)
class Categorical:
    """A column of text, stored as each row's index into `names`."""

    codes: NDArray[Any]
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Categorical:
        return Categorical(self.codes[rows], self.names)


class BlankRowMask(NamedTuple):
    """Marks the rows of a training file that were dropped because all their cells are empty."""

    is_kept: NDArray[np.bool_]  # one element for each of this rank's file rows
    first_row: int  # the index of this rank's first file row


@dataclass(frozen=True)
class Column:
    """A column of the source file that is used as a feature."""

    name: str
    position: int
    """The 0-based column index in the source file."""
    kind: Literal["number", "category", "date"] = "number"
    categories: list[str] = field(default_factory=list)
    unit: str = ""
    """The prefix or suffix of each number, such as `kg` or `$`."""
    notation: str | None = None
    """The decimal mark or date order, if detected. It resolves ambiguous cells in later files."""
    latest_year: int = DEFAULT_LATEST_YEAR
    """Two-digit years are read into the century that ends with this year."""


@dataclass(frozen=True)
class Schema:
    """How a file's columns became `x` and `y`."""

    columns: list[Column]
    target: str | None = None
    task: Literal["classification", "regression"] | None = None
    classes: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    """Other spellings of classes, such as the codes in a built-in data set's original file."""
    target_position: int | None = None
    width: int = 0
    """The number of columns in the source file, including unused ones."""
    named: bool = True
    """Whether the column names came from the file. If not, later files are matched by position."""
    ids: dict[str, int] = field(default_factory=dict)
    """The positions of the ID columns, by name. They are copied to the predictions."""
    sample_shape: list[int] = field(default_factory=list)
    """The shape of one sample, if the data is arrays instead of a table."""
    missing: list[str] = field(default_factory=list)
    """The values of `dataset.missing`."""

    @property
    def feature_names(self) -> list[str]:
        """A name for each column of `x`."""
        return [
            name
            for column in self.columns
            for name in [f"{column.name}={value}" for value in column.categories] or [column.name]
        ]

    @property
    def encoded_widths(self) -> list[int]:
        """The number of columns of `x` that encode each source column."""
        return [len(column.categories) or 1 for column in self.columns]

    @property
    def feature_kinds(self) -> list[str]:
        """For each column of `x`, the `kind` of its source column."""
        pairs = zip(self.columns, self.encoded_widths, strict=True)
        return [column.kind for column, width in pairs for _ in range(width)]

    @property
    def indicators(self) -> list[bool]:
        """For each column of `x`, whether it is a one-hot column."""
        return [kind == "category" for kind in self.feature_kinds]

    def to_dict(self) -> dict[str, Any]:
        """Return the schema as JSON-serializable values."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Schema:
        """Rebuild a schema from the result of `to_dict`."""
        return cls(**{**stored, "columns": [Column(**column) for column in stored["columns"]]})


@dataclass(frozen=True, eq=False)
class Table:
    """This rank's rows, in file order. The notes, counts and digest describe the whole table."""

    x: NDArray[np.float64]
    """(rows, features). A missing number is NaN; a missing or unseen category is all zeros."""
    y: NDArray[Any] | None
    """(rows,): int64 indices into `schema.classes` or -1; for regression, float64 values or NaN."""
    schema: Schema
    notes: list[str]
    """Short sentences on what was dropped, merged or inferred."""
    missing_cell_count: int
    """The number of feature cells without a value."""
    digest: str
    """Changes with any value, name or class; not with the file's dialect or the number of ranks."""
    first_row: int
    """The index of this rank's first row in the whole table."""
    total_row_count: int
    ids: dict[str, Categorical] = field(default_factory=dict)
    split_constraint: SplitConstraint = NO_CONSTRAINT
    blank_row_mask: BlankRowMask | None = None
    warnings: list[str] = field(default_factory=list)
    """The notes that report categories which the schema lacks."""

    @classmethod
    def from_shard(
        cls,
        x: NDArray[np.float64],
        y: NDArray[Any] | None,
        schema: Schema,
        notes: list[str],
        missing_category_count: int = 0,
        ranks: Ranks = SINGLE_PROCESS,
    ) -> Table:
        """Build this rank's table from its rows, and reduce the counts and digest over all ranks.

        Args:
            missing_category_count: This rank's missing categorical cells, which are not NaN in `x`.
        """
        first_row, row_count = ranks.locate_shard(len(x))
        nan_count, x_checksum = _count_nans_and_hash_rows(x, first_row)
        y_checksum = 0 if y is None else _count_nans_and_hash_rows(y[:, None], first_row)[1]
        rank_sums = ranks.all_gather([nan_count + missing_category_count, x_checksum, y_checksum])
        missing_count, *checksums = (sum(terms) % 2**64 for terms in zip(*rank_sums, strict=True))
        names = [name.casefold() for name in (*schema.feature_names, *schema.classes)]
        content = json.dumps([checksums, row_count, names, schema.task])
        digest = hashlib.sha256(content.encode()).hexdigest()[:32]
        return cls(x, y, schema, notes, missing_count, digest, first_row, row_count)

    @property
    def row_numbers(self) -> NDArray[np.int64]:
        """Each row's 1-based number among the file's data rows."""
        if self.blank_row_mask is None:
            return self.first_row + 1 + np.arange(len(self.x))
        return self.blank_row_mask.first_row + 1 + np.flatnonzero(self.blank_row_mask.is_kept)

    def insert_blank_rows(self, values: torch.Tensor, fill_value: Any) -> torch.Tensor:
        """Return `values`, (rows, ...), with a row of `fill_value` for each blank file row."""
        if self.blank_row_mask is None:
            return values
        padded = values.new_full((len(self.blank_row_mask.is_kept), *values.shape[1:]), fill_value)
        padded[torch.from_numpy(self.blank_row_mask.is_kept)] = values
        return padded

    def add_key_columns(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Prepend the `row` number and the ID columns, for joining `columns` to the input file.

        `columns` must include the blank rows; see `insert_blank_rows`.
        """
        first_row = self.blank_row_mask.first_row if self.blank_row_mask else self.first_row
        row_count = len(next(iter(columns.values())))
        key_columns: dict[str, Any] = {"row": first_row + 1 + np.arange(row_count)}
        for name, id_column in self.ids.items():
            while name in key_columns or name in columns:
                name += "_input"
            codes = self.insert_blank_rows(torch.tensor(id_column.codes), -1).numpy()
            key_columns[name] = Categorical(codes, id_column.names)
        return key_columns | columns


def _count_nans_and_hash_rows(values: NDArray[Any], first_row: int) -> tuple[int, int]:
    """Return the number of NaNs and the sum of the row hashes. Both are additive over ranks."""
    weights = _mix_bits(np.arange(1, values.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)

    def scan_block(rows: slice) -> tuple[int, int]:
        block = values[rows] + 0.0  # Zero and NaN are canonicalized, regardless of their sign.
        if nan_count := int(np.count_nonzero(is_nan := np.isnan(block))):
            np.putmask(block, is_nan, np.nan)
        bits = block.view(np.uint64)
        bits ^= bits >> np.uint64(32)  # Otherwise two sign changes in one row would cancel.
        indices = np.arange(first_row + rows.start, first_row + rows.stop, dtype=np.uint64)
        hashes = _mix_bits(np.einsum("rf,f->r", bits, weights) + _mix_bits(indices))
        return nan_count, int(hashes.sum())

    results = map_in_threads(
        scan_block, split_into_blocks(len(values), 16 * values.shape[1], CPU), CPU
    )
    return sum(nan_count for nan_count, _ in results), sum(checksum for _, checksum in results)


def _mix_bits(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the finalizer of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
