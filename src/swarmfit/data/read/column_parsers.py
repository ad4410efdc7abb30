"""Parse a column as numbers, days or category codes. An invalid cell raises `InputError`."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swarmfit.config.dataset import DATE_ORDERS, DECIMAL_MARKS
from swarmfit.data.read.cell_parsers import (
    MISSING_MARKERS,
    NUMERIC_MISSING_MARKERS,
    ParseCandidates,
    compile_number_pattern,
    format_float32,
    format_number,
    get_two_digit_year,
    normalize_label,
    normalize_whitespace,
    parse_date,
    parse_number,
)
from swarmfit.data.read.raw_column import RawColumn
from swarmfit.data.table import DEFAULT_LATEST_YEAR, Categorical, Column
from swarmfit.errors import InputError, format_items

type Feature = tuple[Column, NDArray[Any]]
"""A column's schema entry, and this rank's numbers or category codes."""

MIN_CENTURY_GAP, MAX_FUTURE_SPAN, MAX_FUTURE_MIDPOINT = 10, 40, 5  # years
_CURRENCIES = frozenset("$€£¥₹")


def read_numbers(column: RawColumn, training_column: Column | None = None) -> Feature:
    """Parse `column` as float64, with NaN for missing values.

    If `training_column` is provided, cells must have its unit, and its decimal mark resolves
    ambiguous cells.
    """
    unit, notation = (
        (training_column.unit, training_column.notation) if training_column else (None, None)
    )
    advice = "Correct or clear the cell"
    if unit is None:
        advice += ", or add the column to dataset.categorical or dataset.drop"
    file_decimal = column.table.decimal
    if not isinstance(column.cells, Categorical) and unit != "%":  # A bare 5 could be 5% or 500%.
        if column.sum_over_ranks(np.isinf(column.cells).any()):
            column.raise_for_first(
                ["inf" in name for name in column.labels.names], f"is not finite. {advice}"
            )
        notation = file_decimal if file_decimal == "comma" else None
        return Column(column.name, column.index, notation=notation), column.cells

    if unit is None:
        unit_counts = Counter(parsed.unit for parsed in map(parse_number, column.head) if parsed)
        unit = max(unit_counts, key=unit_counts.__getitem__, default="")
        allowed_units = {unit, ""} if unit in _CURRENCIES else {unit}
    else:
        allowed_units = {"%": {"%"}, "": {"", *_CURRENCIES}}.get(unit, {unit, ""})
    names = column.labels.names
    candidates = [
        parsed if parsed.unit in allowed_units or parsed.first == 0 else ParseCandidates()
        for parsed in map(parse_number, names)
    ]

    has_commas = column.sum_over_ranks(any("," in name for name in names))
    notation = file_decimal if file_decimal in DECIMAL_MARKS else notation
    if not (notation or has_commas or file_decimal == "ambiguous"):
        notation = "point"
    values, notation = _resolve_notation(
        column, candidates, "decimal", tuple(DECIMAL_MARKS), notation, _format_number_candidates
    )
    _check_parsed(column, values, f"is not a number{f' in {unit}' if unit else ''}. {advice}")
    schema_column = Column(
        column.name, column.index, unit=unit, notation=notation if has_commas else None
    )
    return schema_column, values[column.labels.codes]


def read_dates(column: RawColumn, training_column: Column | None = None) -> Feature:
    """Parse `column` as days since 1970, with NaN for missing values.

    If `training_column` is provided, its date order and century resolve ambiguous cells.
    """
    if column.index in column.table.days:
        return Column(column.name, column.index, "date"), column.table.days[column.index]
    if training_column:
        latest_year = training_column.latest_year
    else:
        local_years = {get_two_digit_year(name) for name in column.labels.names}
        all_years = {
            year
            for shard in column.ranks.all_gather(local_years)
            for year in shard
            if year is not None
        }
        latest_year = select_latest_year(sorted(all_years), date.today().year)
    candidates = [parse_date(name, latest_year) for name in column.labels.names]
    notation = training_column.notation if training_column else None
    days, notation = _resolve_notation(
        column, candidates, "dates", DATE_ORDERS, notation, _format_date_candidates
    )
    _check_parsed(column, days, "is not a date in the column's format. Correct or clear the cell")
    schema_column = Column(
        column.name, column.index, "date", notation=notation, latest_year=latest_year
    )
    return schema_column, days[column.labels.codes]


def select_latest_year(two_digit_years: list[int], current_year: int) -> int:
    """Return the last year of the century that holds the sorted, distinct `two_digit_years`.

    The century starts in the widest interval that has no data, so that the years are contiguous.
    They pass `current_year` only if they span at most `MAX_FUTURE_SPAN` years, as due dates do.
    """
    if not two_digit_years:
        return DEFAULT_LATEST_YEAR
    cycle = [*two_digit_years, two_digit_years[0] + 100]
    gap, first_year = max((later - earlier, later) for earlier, later in pairwise(cycle))
    span = 100 - gap
    latest_start = current_year + MAX_FUTURE_MIDPOINT - span // 2
    first_year = latest_start - (latest_start - first_year) % 100
    if gap < MIN_CENTURY_GAP or (first_year + span > current_year and span > MAX_FUTURE_SPAN):
        return current_year
    return min(first_year + 99, max(current_year, first_year + span + gap // 2))


def find_categories(column: RawColumn, value_counts: Counter[str]) -> list[str]:
    """Return the sorted categories in `value_counts`, each in its most frequent variant."""
    is_case_sensitive = column.options.match_case or _is_case_sensitive(value_counts)
    if column.is_categorical:  # Declared categories are never merged.
        is_case_sensitive |= len(set(map(normalize_label, value_counts))) < len(value_counts)
    variants: dict[str, list[str]] = {}
    for text in sorted(value_counts, key=lambda text: (-value_counts[text], text)):
        variants.setdefault(text if is_case_sensitive else normalize_label(text), []).append(text)
    if merged := sorted(" = ".join(group) for group in variants.values() if len(group) > 1):
        column.add_note(f"Merged label variants in {column.name!r}: {format_items(merged, 3)}.")
    is_numeric = all(np.isfinite(parse_number(key).first) for key in variants)
    sorted_keys = sorted(
        variants, key=lambda key: (parse_number(key).first if is_numeric else 0, key)
    )
    return [variants[key][0] for key in sorted_keys]


def read_codes(
    column: RawColumn, categories: Sequence[str]
) -> tuple[NDArray[np.int64], Counter[str]]:
    """Return each row's index in `categories` or -1, and the counts of the unseen labels."""
    exact_codes = {category: code for code, category in reversed(list(enumerate(categories)))}
    normalized_codes = {normalize_label(category): code for category, code in exact_codes.items()}
    if column.is_float32:  # The schema may hold a category at float64 precision.
        numeric_labels = filter(compile_number_pattern(".").fullmatch, normalized_codes)
        normalized_codes = {
            format_float32(float(text)): normalized_codes[text] for text in numeric_labels
        } | normalized_codes

    def find_code(text: str) -> int:
        if text in exact_codes or text in MISSING_MARKERS:
            return exact_codes.get(text, -1)
        return normalized_codes.get(normalize_label(text), -1)

    codes = np.array(
        [find_code(normalize_whitespace(text)) for text in column.labels.names], np.int64
    )
    unseen_counts = Counter(
        {text: count for text, count in column.value_counts.items() if find_code(text) < 0}
    )
    return codes[column.labels.codes], unseen_counts


def _resolve_notation(
    column: RawColumn,
    candidates: list[ParseCandidates],
    option_name: str,
    notations: tuple[str, ...],
    fallback: str | None,
    format_candidates: Callable[[str], Sequence[str]],
) -> tuple[NDArray[np.float64], str | None]:
    """Select the first or second of all `candidates`, and return the values and their notation.

    The option `option_name` has priority, then the majority of the unambiguous cells, then
    `fallback`. If none applies, a cell whose two candidates differ raises `InputError`.
    """
    values = np.array(
        [[parsed.first for parsed in candidates], [parsed.second for parsed in candidates]]
    )
    is_valid = ~np.isnan(values)
    votes = [
        column.sum_over_ranks(column.local_counts[is_exclusive].sum())
        for is_exclusive in is_valid & ~is_valid[::-1]
    ]
    detected = notations[int(np.argmax(votes))] if any(votes) else None
    if notation := getattr(column.options, option_name) or detected or fallback:
        return values[notations.index(notation)], notation
    if ambiguous_cell := column.find_first_cell(is_valid.all(0) & (values[0] != values[1])):
        location, text = ambiguous_cell
        choices = " or ".join(
            f"{value} (dataset.{option_name}={name})"
            for value, name in zip(format_candidates(text), notations, strict=True)
        )
        raise InputError(f"{location}: {text!r} could be {choices}. Set dataset.{option_name}")
    return values[0], None


def _format_number_candidates(text: str) -> list[str]:
    return [format_number(number) for number in parse_number(text)[:2]]


def _format_date_candidates(text: str) -> list[str]:
    return [str(np.datetime64(int(days // 1), "D")) for days in parse_date(text)[:2]]


def _check_parsed(column: RawColumn, values: NDArray[np.float64], error_message: str) -> None:
    """Raise for the first cell whose entry in `values` is NaN but that is not a missing marker."""
    nan_flags = zip(np.isnan(values).tolist(), column.labels.names, strict=True)
    is_invalid = np.array(
        [
            is_nan and normalize_whitespace(name) not in NUMERIC_MISSING_MARKERS
            for is_nan, name in nan_flags
        ],
        bool,
    )
    if column.sum_over_ranks(column.first_row == 0 and is_invalid[column.labels.codes[:1]].any()):
        if column.table.header:
            error_message += ". If that row contains units, remove it"
        else:
            error_message += ". If that row contains column names, set dataset.header=true"
    column.raise_for_first(is_invalid, error_message)


def _is_case_sensitive(value_counts: Counter[str]) -> bool:
    """Return whether the labels are letters in both cases, or genotypes such as AA, Aa and aa."""
    letter_pair_count = sum(
        len(text) == 1 and text.islower() and text.upper() in value_counts for text in value_counts
    )
    has_genotype = any(
        len(text) == 2 and text[0] != text[1] == text[0].lower() for text in value_counts
    )
    return letter_pair_count >= 5 or (has_genotype and all(len(text) == 2 for text in value_counts))
