"""Parse and normalize the text of one cell. Numbers and dates have two candidate values."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache, lru_cache
from math import isfinite, isnan, nan
from typing import NamedTuple

import numpy as np
from dateutil import parser

from swarmfit.data.table import DEFAULT_LATEST_YEAR

MISSING_MARKERS = {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT"}
MISSING_MARKERS |= {"NULL", "null", "<null>", "\\N"}
NUMERIC_MISSING_MARKERS = MISSING_MARKERS | {"-", "--", "–", "—", "."}
NUMERIC_MISSING_MARKERS |= {"na", "n.a.", "None", "none", "missing", "NAN"}
"""In a text column `-` or `None` is often a category; in a numeric column it is a missing value."""
SPREADSHEET_ERROR = re.compile(r"#[A-Z][A-Z/0_]+[!?]|#{3,}|Err:\d+")

_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {
    ord(unicode_character): ord(ascii_character)
    for unicode_character, ascii_character in zip(
        "\u2212\u2013\xa0\u202f\u2009\u2019", "--   '", strict=True
    )
}
_NUMBER = re.compile(
    r"(?P<open>[-+(]?)(?P<currency>[$€£¥₹]?) *(?P<sign>[-+(]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)"
    r"(?P<exponent>[eE][-+]?\d+)? ?(?P<unit>[%$€£¥₹]|°?[^\W\d_][^\W\d]{0,9}(?:/\w{1,5})?|°)?"
    r"(?P<close>[-)]?)"
)
_ACCOUNTING_ZERO = re.compile(r"([$€£¥₹]) *-+|-+ *([$€£¥₹])")
_DECIMAL_POINT_DIGITS = re.compile(
    r"(\d*|[1-9]\d{0,2}(?:[, ']\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.(\d*))?"
)
_DECIMAL_COMMA_DIGITS = re.compile(r"(\d*|[1-9]\d{0,2}(?:[. ']\d{3})+)(?:,(\d+))?")
_REMOVE_SEPARATORS = str.maketrans("", "", ".,' ")
_DATETIME = re.compile(
    r"(?P<day>(?P<lead>\d{4}|\d\d?|[a-z]{3,9})([-/. ]) ?(?P<middle>\d\d?|[a-z]{3,9})(?:\3|, ) ?"
    r"(?P<last>\d{4}|\d\d?))?(?:(?(day)(?:,? |T))(?P<minute>\d\d?:\d\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?(?P<rest> ?[ap]m| ?Z| UTC| ?[-+]\d\d(?::?\d\d)?)?)?",
    re.IGNORECASE | re.ASCII,
)
"""The accepted forms of a date, a time or both. `dateutil` would also accept `May` and `12`."""
_YEAR = r"(?P<year>(?:1[89]|20)\d\d)"
_MONTH_NAME = r"(?P<month>(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6})"
_SHORT_DATES = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)(?P<time>[ T]\d\d?:.+)?",
        rf"{_YEAR}[-/M](?P<month>\d\d)",
        rf"(?P<month>\d\d)[-/]{_YEAR}",
        rf"{_MONTH_NAME}[- ]{_YEAR}",
        rf"{_YEAR}[- ]{_MONTH_NAME}",
        rf"{_YEAR}[- ]?Q(?P<quarter>[1-4])",
        rf"Q(?P<quarter>[1-4])[- ]{_YEAR}",
    )
]
_DURATION = re.compile(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:\.\d+)?)", re.ASCII)
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0-\x08\x0e-\x1b\x7f\u200b\ufeff]")
_WORD, _CAMEL_CASE_BOUNDARY = re.compile(r"[^\W_]+|[#%]"), re.compile(r"(?<=[a-z])(?=[A-Z])")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class ParseCandidates(NamedTuple):
    """The two possible values of a cell, NaN where invalid. It is falsy if both are NaN.

    Attributes:
        first: The value with a decimal point, or with the day before the month.
        second: The value with a decimal comma, or with the month before the day.
        unit: The currency symbol or unit of a number.
    """

    first: float = nan
    second: float = nan
    unit: str = ""

    def __bool__(self) -> bool:
        return not (isnan(self.first) and isnan(self.second))


def parse_number(text: str) -> ParseCandidates:
    """Parse a number such as `-1.5e3`, `1.234,5`, `(12)`, `$1,200`, `40 kg` or `$ -` (zero)."""
    text = text.strip() if text.isascii() else text.translate(_TO_ASCII).strip()
    match = _NUMBER.fullmatch(text)
    if not match:
        if zero_match := _ACCOUNTING_ZERO.fullmatch(text):
            return ParseCandidates(0.0, 0.0, zero_match[1] or zero_match[2])
        return ParseCandidates()
    signs = match["open"] + match["sign"] + match["close"]
    if signs not in ("", "+", "-", "()"):
        return ParseCandidates()

    def parse_digits(pattern: re.Pattern[str]) -> float:
        if not (digits := pattern.fullmatch(match["digits"])):
            return nan
        number = float(
            f"{digits[1].translate(_REMOVE_SEPARATORS)}.{digits[2] or 0}{match['exponent'] or ''}"
        )
        return nan if not isfinite(number) else number if signs in ("", "+") else -number

    return ParseCandidates(
        parse_digits(_DECIMAL_POINT_DIGITS),
        parse_digits(_DECIMAL_COMMA_DIGITS),
        match["currency"] + (match["unit"] or ""),
    )


def parse_date(text: str, latest_year: int = DEFAULT_LATEST_YEAR) -> ParseCandidates:
    """Parse a date, a time or both as days since 1970. The default time zone is UTC.

    A two-digit year is in the century that ends with `latest_year`. A month or a quarter is parsed
    as its first day, and a duration such as `26:30:00` as its length.
    """
    text = text.strip()
    if (duration := _DURATION.fullmatch(text)) and int(duration[1]) >= 24:
        seconds = int(duration[1]) * 3600 + int(duration[2]) * 60 + float(duration[3])
        return ParseCandidates(seconds / 86400, seconds / 86400)
    match = _DATETIME.fullmatch(text) or _DATETIME.fullmatch(_expand_short_date(text))
    if not (match and match[0]):
        return ParseCandidates()
    date_text, first_part, _, middle_part, last_part, hour_minute, second, suffix = match.groups("")
    if len(last_part) == 1 and len(first_part) != 4:  # Such as the version 1.2.3.
        return ParseCandidates()
    if len(first_part) == 4 or not (first_part + middle_part).isdigit():
        date_seconds = [_parse_timestamp(date_text, latest_year) if date_text else 0.0] * 2
    else:
        orders = (middle_part, first_part), (first_part, middle_part)
        date_seconds = [
            _parse_timestamp(f"{month}/{day}/{last_part}", latest_year)
            if 0 < int(month) <= 12
            else nan
            for month, day in orders
        ]
    time_seconds = (
        _parse_timestamp(hour_minute + suffix.upper()) + float(second.replace(",", ".") or 0)
        if hour_minute
        else 0
    )
    return ParseCandidates(
        (date_seconds[0] + time_seconds) / 86400, (date_seconds[1] + time_seconds) / 86400
    )


def _expand_short_date(text: str) -> str:
    """Return `20000131`, `2000-01` or `2000Q1` as year-month-day, and other text as empty."""
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _SHORT_DATES)), None)
    if not match:
        return ""
    parts = match.groupdict("")
    month = parts.get("month") or 3 * int(parts["quarter"]) - 2
    if str(month).isdigit() and not 0 < int(month) <= 12:  # dateutil would swap it with the day.
        return ""
    return f"{parts['year']}-{month}-{parts.get('day', '01')}{parts.get('time', '')}"


def get_two_digit_year(text: str) -> int | None:
    """Return the year of a date such as `31/01/95`, or None if it does not have two digits."""
    match = _DATETIME.fullmatch(text.strip())
    if (
        match
        and len(match["last"] or "") == 2
        and not (len(match["lead"]) == 4 and match["lead"].isdigit())
    ):
        return int(match["last"])
    return None


@cache
def _get_parser_info(latest_year: int) -> parser.parserinfo:
    class ParserInfo(parser.parserinfo):
        def convertyear(self, year: int, century_specified: bool = False) -> int:
            is_complete = century_specified or year > 99
            return year if is_complete else latest_year - (latest_year - year) % 100

    return ParserInfo()


@lru_cache(2**16)
def _parse_timestamp(text: str, latest_year: int = DEFAULT_LATEST_YEAR) -> float:
    """Return the seconds since 1970 of a date, or of a time on 1970-01-01; NaN if invalid."""
    try:
        return parser.parse(text, _get_parser_info(latest_year), default=_EPOCH).timestamp()
    except ValueError, OverflowError:
        return nan


@cache
def compile_number_pattern(mark: str) -> re.Pattern[str]:
    """Return a pattern for numbers with the decimal mark `mark`, and no separators or unit."""
    return re.compile(rf" *[-+]?(\d+([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)? *", re.ASCII)


def detect_decimal_mark(cells: Sequence[str]) -> str | None:
    """Return `point` or `comma` if some `cells` require that decimal mark and none the other."""
    point_candidates = (parse_number(cell) for cell in cells if "." in cell or cell.count(",") > 1)
    has_point = any(parsed and isnan(parsed.second) for parsed in point_candidates)
    comma_candidates = (parse_number(cell) for cell in cells if "," in cell or cell.count(".") > 1)
    has_comma = any(parsed and isnan(parsed.first) for parsed in comma_candidates)
    return None if has_point == has_comma else "point" if has_point else "comma"


def format_number(number: float) -> str:
    """Return the shortest text that parses as `number`: `1`, not `1.0`."""
    return repr(float(number) + 0.0).removesuffix(".0")


def format_float32(number: float) -> str:
    """Return the shortest text that rounds to the same float32 as `number`: `0.1`."""
    with np.errstate(over="ignore"):
        return format_number(float(str(np.float32(number))))


def normalize_whitespace(text: str) -> str:
    """Collapse whitespace, remove ANSI colour codes and control characters, and apply NFC."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", text).split()))


def normalize_label(text: str) -> str:
    """Return a key that is equal for `Setosa`, ` setosa` and `SETOSA.`, and for `1` and `1.0`."""
    text = unicodedata.normalize("NFKC", normalize_whitespace(text))
    text = text.strip("'\"").removesuffix(".") or text
    is_exact_number = compile_number_pattern(".").fullmatch(text) and abs(float(text)) < 2**53
    return format_number(float(text)) if is_exact_number else text.casefold()


def split_words(name: str) -> list[str]:
    """Split a column name into lowercase words: `patientID` gives `patient` and `id`."""
    return _WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", normalize_whitespace(name)).casefold())


def normalize_column_name(name: str) -> str:
    """Return a key for the column `name` that ignores case, whitespace and punctuation."""
    return "".join(split_words(name)) or name
