"""Detect the delimiter and quote character of a text table."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import duckdb

from swarmfit.config.dataset import DELIMITERS, QUOTES, ReadOptions
from swarmfit.data.read.cell_parsers import compile_number_pattern, parse_date, parse_number
from swarmfit.data.read.layout import COMMENT_PREFIXES
from swarmfit.errors import InputError

SAMPLE_LINE_COUNT, SAMPLE_LINE_LENGTH, SAMPLE_LENGTH = 100, 2000, 100_000
_LIBSVM = re.compile(r"[-+]?[\d.]+( qid:\d+)?( +\d+:[-+\d.eE]+)+\s*")
_WORD = re.compile(r'"(?:[^"]|"")*+"(?!\S)|\S+')
_UNQUOTED_DELIMITER = re.compile(r'(?!"[^"]*(""[^"]*)*"$).*[,;|]')
_QUOTED_CELL = re.compile(  # The end of the sample may cut the last one.
    r'(?<![^,;|\s])"(?:(?:[^"]++|"")*+"(?![^,;|\s])|(?<! ")(?=\w)(?:[^"]++|"")*+\Z)'
)


class Dialect(NamedTuple):
    """The characters that separate and quote cells. `quote` is None if cells are never quoted."""

    delimiter: str  # A space stands for any run of whitespace.
    quote: str | None


def sniff_dialect(lines: Iterable[str], options: ReadOptions) -> Dialect:
    """Detect the dialect of `lines`. `options.delimiter` and `options.quote` override it."""
    sample = _build_sample(lines)
    body = sample[len(sample) // 3 :]  # Titles come first.
    delimiter = DELIMITERS.get(options.delimiter or "", options.delimiter)
    if not delimiter and body and all(map(_LIBSVM.fullmatch, body)):
        raise InputError("Unsupported format: LIBSVM. Save it as CSV, or set dataset.delimiter")
    if options.decimal == "comma" and all(
        compile_number_pattern(",").fullmatch(line) for line in body
    ):
        delimiter = delimiter or ";"  # A single column, in which every comma is a decimal mark.
    if not delimiter and _is_whitespace_table(body):
        delimiter = " "
    is_sniffed = not delimiter
    delimiter, quote = _run_sniffer(sample, delimiter)
    if is_sniffed:
        _check_unambiguous(sample, delimiter)
    if quote not in ('"', "'"):  # Between spaces, a quote character that encloses nothing is text.
        quote = None if delimiter == " " and any('"' in line for line in sample) else '"'
    return Dialect(delimiter, QUOTES[options.quote] if options.quote else quote)


def _build_sample(lines: Iterable[str]) -> list[str]:
    """Return the first rows, shortened so that no row is cut inside a double-quoted cell."""
    head: list[str] = []
    length = 0
    for line in islice(lines, 10 * SAMPLE_LINE_COUNT):
        head.append(line)
        length += len(line)
        if length > SAMPLE_LENGTH and len(head) >= 10:
            break
    rows = _QUOTED_CELL.sub('"x"', "".join(head)).split("\n")
    data_rows = (
        row for row in rows if row.strip() and not row.startswith((*COMMENT_PREFIXES, "```"))
    )
    return list(map(_truncate_row, islice(data_rows, SAMPLE_LINE_COUNT)))


def _truncate_row(row: str) -> str:
    if len(row) <= SAMPLE_LINE_LENGTH:
        return row
    end = max(row.rfind(mark, 0, SAMPLE_LINE_LENGTH) for mark in DELIMITERS.values())
    return row[: end if end > 0 else SAMPLE_LINE_LENGTH]


def _run_sniffer(sample: list[str], delimiter: str | None) -> tuple[str, str | None]:
    """Return the delimiter and quote character that DuckDB finds in `sample`."""
    arguments = "all_varchar=true, null_padding=true, comment=''"
    arguments += ", delim=$delimiter" if delimiter else ""
    with TemporaryDirectory() as directory, duckdb.connect(config={"threads": 1}) as connection:
        path = Path(directory, "sample.csv")
        path.write_bytes("".join(_mask_numbers(line) + "\n" for line in sample).encode() or b"0\n")
        parameters = {"path": str(path)} | ({"delimiter": delimiter} if delimiter else {})
        query = f"SELECT Delimiter, Quote FROM sniff_csv($path, {arguments})"
        try:
            return connection.execute(query, parameters).fetchall()[0]
        except duckdb.Error:
            raise InputError(
                "Cannot detect the delimiter and quote character. Set dataset.delimiter and "
                "dataset.quote"
            ) from None


def _check_unambiguous(sample: list[str], delimiter: str) -> None:
    """Raise if some line lacks `delimiter` and every line has another delimiter."""
    common_names = [
        name for name, mark in DELIMITERS.items() if all(mark in line for line in sample)
    ]
    common_names = [name for name in common_names if name != "whitespace"]
    if sample and common_names and delimiter not in map(DELIMITERS.get, common_names):
        raise InputError(
            f"The delimiter could be {delimiter!r} or {DELIMITERS[common_names[0]]!r}. Set "
            f"dataset.delimiter, for example to {common_names[0]}"
        )


def _mask_numbers(line: str) -> str:
    """Replace the numbers in `1,5;2,5`: the sniffer has no notion of a decimal comma."""
    cells = re.split(r"([;\t|])", line)
    if len(cells) == 1:
        return line
    return "".join("0" if "," in cell and parse_number(cell) else cell for cell in cells)


def _is_whitespace_table(lines: list[str]) -> bool:
    """Return whether most `lines` have the same number of words, separated only by whitespace."""
    rows = [_WORD.findall(line) for line in lines if not parse_date(line)]
    widths = Counter(
        len(row)
        for row in rows
        if all(parse_number(word) for word in row[:20] if _UNQUOTED_DELIMITER.match(word))
    )
    width, row_count = widths.most_common(1)[0] if widths else (0, 0)
    tab_counts = Counter(line.count("\t") for line in lines if "\t" in line)
    return (
        width > 1 and 2 * row_count > len(lines) and row_count > max(tab_counts.values(), default=0)
    )
