"""Infer column types (number, date, category or ID), and whether a target is continuous."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swarmfit.data.read import limits
from swarmfit.data.read.cell_parsers import (
    NUMERIC_MISSING_MARKERS,
    SPREADSHEET_ERROR,
    format_number,
    parse_date,
    parse_number,
    split_words,
)
from swarmfit.data.read.raw_column import HEAD_ROW_COUNT, RawColumn
from swarmfit.data.table import Categorical


def _build_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ID_WORDS = _build_word_set("id uuid guid identifier")
_ROW_INDEX_NAMES = _build_word_set("index idx rowid rownames unnamed0 level0 sno srno slno")
_NUMBERING_WORDS = _build_word_set("number no nr num code key ref name #")
_ENTITY_WORDS = _build_word_set(
    "account animal case client customer employee entry invoice item member obs observation order "
    "participant passenger patient person phone record respondent row sample serial specimen "
    "student subject ticket transaction user"
)
_QUANTITY_WORDS = _build_word_set(
    "age amount cost count counts days distance dose duration height hours income length minutes "
    "population price qty quantity revenue salary sales score seconds speed temp temperature "
    "time total visits weight years"
)
_COORDINATE_WORDS = _build_word_set(
    "day depth hour minute month period position rank size step t week x year"
)
_CLASS_WORDS = _build_word_set(
    "category class cluster code digit group id kind label labels species type"
)


class Summary(NamedTuple):
    """The count and range of a column's non-missing values."""

    value_count: int
    minimum: float
    maximum: float


@dataclass
class ColumnStatistics:
    """Lazily computed statistics of a numeric column on all ranks. `values` is the local shard."""

    column: RawColumn
    values: NDArray[np.float64]

    @cached_property
    def head(self) -> NDArray[np.float64]:
        """The non-missing values in the first `HEAD_ROW_COUNT` rows."""
        local_heads = self.column.ranks.all_gather(self.values[:HEAD_ROW_COUNT])
        head = np.concatenate(local_heads)[:HEAD_ROW_COUNT]
        return head[~np.isnan(head)]

    @cached_property
    def summary(self) -> Summary:
        valid_values = self.values[~np.isnan(self.values)]
        local_summary = (
            len(valid_values),
            valid_values.min(initial=np.inf),
            valid_values.max(initial=-np.inf),
        )
        counts, minima, maxima = zip(*self.column.ranks.all_gather(local_summary), strict=True)
        return Summary(sum(counts), min(minima), max(maxima))

    @property
    def has_variation(self) -> bool:
        """Whether the column has at least two distinct values."""
        return bool(
            (self.head != self.head[:1]).any() or self.summary.minimum < self.summary.maximum
        )

    @property
    def is_integer(self) -> bool:
        """Whether `head` is non-empty and contains only integers."""
        return bool(len(self.head) and (self.head == self.head.round()).all())

    def count_values(self) -> Counter[float]:
        """Count each value's occurrences. Each rank reports at most `MAX_CLASSES + 1` values."""
        values, counts = np.unique(self.values[~np.isnan(self.values)], return_counts=True)
        local_counts = dict(
            zip(values[: limits.MAX_CLASSES + 1].tolist(), counts.tolist(), strict=False)
        )
        return sum(self.column.ranks.all_gather(Counter(local_counts)), Counter[float]())


def infer_kind(column: RawColumn) -> Literal["number", "date", "category"]:
    """Return the kind of most cells, so that invalid text among numbers is reported as an error."""
    if column.is_categorical:
        return "category"
    if not isinstance(column.cells, Categorical):
        return "date" if _has_compact_dates(column, column.cells) else "number"
    if column.index in column.table.days:
        return "date"
    head_counts = Counter(cell for cell in column.head if not SPREADSHEET_ERROR.fullmatch(cell))
    if not head_counts:
        return "number" if column.head or column.is_empty else "category"
    if all(map(_is_year_range, head_counts)):
        return "category"
    date_count = sum(count for cell, count in head_counts.items() if parse_date(cell))
    if 2 * date_count > head_counts.total():
        return "date"
    number_count = sum(count for cell, count in head_counts.items() if parse_number(cell))
    if 2 * number_count < head_counts.total():
        return "category"
    # The column's name among its cells is a repeated header, not a label of a scale.
    may_be_scale = len(head_counts) <= 30 and column.header_name not in column.value_counts
    return "category" if may_be_scale and _is_ordinal_scale(column.value_counts) else "number"


def _has_compact_dates(column: RawColumn, values: NDArray[np.float64]) -> bool:
    """Return whether nearly all of the first `values` are valid dates of the form `20000131`."""
    if not column.sum_over_ranks(np.count_nonzero(values[:HEAD_ROW_COUNT] > 18_000_000)):
        return False
    head = ColumnStatistics(column, values).head
    if 2 * np.count_nonzero((head > 18_000_000) & (head < 21_000_000)) <= len(head):
        return False
    date_count = sum(bool(parse_date(format_number(value))) for value in head.tolist())
    return date_count > 0.9 * len(head) and get_id_name_confidence(column) != "certain"


def _is_year_range(text: str) -> bool:
    """Return whether `text` is a season such as `2011-12`, whose suffix is the following year."""
    match = re.fullmatch(r"(\d{4})[-/](\d\d)", text)
    return match is not None and (int(match[1]) + 1) % 100 == int(match[2])


def _is_ordinal_scale(value_counts: Counter[str]) -> bool:
    """Return whether a few numbers mix with repeated labels: 0, 1, 2, 3+; or 1mast, 1.5sail."""
    candidates = {
        text: parse_number(text) for text in value_counts if text not in NUMERIC_MISSING_MARKERS
    }
    labels = [text for text, parsed in candidates.items() if not parsed or parsed.unit]
    if any(SPREADSHEET_ERROR.fullmatch(text) or not text.strip("0123456789.,") for text in labels):
        return False
    suffix_counts: Counter[str] = Counter()
    for text in labels:
        suffix_counts[candidates[text].unit] += value_counts[text]
    has_suffixes = sum(suffix != "" and count > 1 for suffix, count in suffix_counts.items()) > 1
    numbers = [parsed for parsed in candidates.values() if not (has_suffixes and parsed.unit)]
    if any(parsed and parsed.first % 1 != 0 for parsed in numbers):
        return False
    if len(labels) != 1 and len({candidates[text].unit or text for text in labels}) <= 1:
        return False
    label_row_count = sum(value_counts[text] for text in labels)
    return label_row_count >= max(2 * len(labels), value_counts.total() / 50)


def get_id_name_confidence(column: RawColumn) -> Literal["certain", "possible"] | None:
    """Return how strongly the name of `column` indicates an ID.

    The result is `certain` for `id` or `patientID`; `possible` for `index`, `order no` or an
    unnamed first column; and otherwise None.
    """
    if not (name_words := split_words(column.header_name)):
        return "possible" if column.table.header and column.index == 0 else None
    joined_name = "".join(name_words)
    if _ID_WORDS & {name_words[0], name_words[-1]} or (
        joined_name.endswith("id") and joined_name[:-2] in _ENTITY_WORDS
    ):
        return "certain"
    is_numbering = name_words[0] in _ENTITY_WORDS | _NUMBERING_WORDS
    is_numbering &= _NUMBERING_WORDS.issuperset(name_words[1:])
    is_index = (
        joined_name in _ROW_INDEX_NAMES or column.index in column.table.declarations.row_index
    )
    return "possible" if is_numbering or is_index else None


def is_mostly_unique(column: RawColumn) -> bool:
    """Return whether a text column has too many distinct values per row to be categorical."""
    row_count, distinct_count = column.value_counts.total(), len(column.value_counts)
    if distinct_count > limits.MAX_CATEGORIES:  # `value_counts` may be truncated.
        row_count = column.total_row_count
        distinct_count = column.sum_over_ranks(np.count_nonzero(column.local_counts))
    if distinct_count > 50 or get_id_name_confidence(column):
        max_distinct_fraction = 0.5
    else:
        max_distinct_fraction = 0.9 if distinct_count >= 10 else 1
    return distinct_count > max_distinct_fraction * row_count


def is_text_id(column: RawColumn) -> bool:
    """Return whether a text column is an ID or free text. An ID may repeat, like a patient's."""
    return is_mostly_unique(column) or (
        get_id_name_confidence(column) == "certain" and len(column.value_counts) > 20
    )


def is_number_id(statistics: ColumnStatistics) -> bool:
    """Return whether a numeric column is an ID. Being unique or sorted is not sufficient."""
    if not statistics.is_integer:
        return False
    column, head = statistics.column, statistics.head
    distinct_count, id_confidence = len(np.unique(head)), get_id_name_confidence(column)
    if id_confidence == "certain":
        id_count = len(statistics.count_values())
        return id_count > 20 or 2 * id_count > statistics.summary.value_count
    if id_confidence or distinct_count <= 0.9 * len(head):
        return distinct_count > 0.9 * len(head)
    row_count, minimum, maximum = statistics.summary
    name_words = split_words(column.header_name)
    if row_count < 10 or not (_QUANTITY_WORDS | _COORDINATE_WORDS).isdisjoint(name_words):
        return False
    is_first_column = column.index == 0
    # Rows may have been filtered after they were numbered.
    max_skipped_ids = row_count if row_count >= 30 else 0
    if distinct_count == len(head) and 0 <= maximum - minimum + 1 - row_count <= max_skipped_ids:
        is_year = minimum >= 1800 and maximum <= 2100
        return minimum in (0, 1) or (
            is_first_column and minimum >= (100 if column.header_name else 0) and not is_year
        )
    # An unnamed first column of long, mostly increasing serial numbers, beside much smaller values.
    if (
        not is_first_column
        or column.header_name
        or np.mean(np.diff(head) > 0) < 0.75
        or np.median(head) < 10**5
    ):
        return False
    other_columns = [
        cells for cells in column.table.columns[1:] if not isinstance(cells, Categorical)
    ]
    return not column.sum_over_ranks(any((np.abs(cells) >= 10**4).any() for cells in other_columns))


def is_continuous(statistics: ColumnStatistics) -> bool:
    """Return whether a numeric target is a quantity rather than a set of class codes."""
    values, counts = np.array(sorted(statistics.count_values().items())).T
    column, distinct_count, row_count = statistics.column, len(values), counts.sum()
    name_words = split_words(column.header_name)
    is_integer = (values == values.round()).all()
    if distinct_count > 2 and column.index in column.table.declarations.continuous:
        return True
    if distinct_count <= 2 or (
        _CLASS_WORDS.intersection(name_words[-1:])
        and (is_integer or row_count >= 10 * distinct_count)
    ):
        return False
    if (
        not is_integer
        or distinct_count > limits.MAX_CLASSES
        or _QUANTITY_WORDS.intersection(name_words)
        or "of" in name_words
    ):
        return True
    span = values[-1] - values[0] + 1
    if distinct_count > 6 and span < 2 * distinct_count and _is_unimodal(counts):
        return True
    is_enumeration = span == distinct_count and values[0] in (0, 1)
    if distinct_count <= 12:
        return not (is_enumeration or row_count >= 2 * distinct_count)
    return not (is_enumeration and counts.min() >= max(5, counts.mean() / 4))


def _is_unimodal(counts: NDArray[np.float64]) -> bool:
    """Return whether `counts` decrease from one mode to a thin tail, as those of count data do."""
    mode_index = int(counts.argmax())
    outward_steps = np.concatenate([np.diff(counts[mode_index::-1]), np.diff(counts[mode_index:])])
    return bool(outward_steps.max() <= np.sqrt(counts.max()) and 10 * counts.min() < counts.max())
