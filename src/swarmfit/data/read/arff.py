"""Read Weka's ARFF format, and KEEL's extension of it with ranges, `@inputs` and `@outputs`."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import pyarrow as pa

from swarmfit.data.read import limits
from swarmfit.data.read.arrow_columns import ArrowTable, is_digit_text
from swarmfit.data.read.cell_parsers import NUMERIC_MISSING_MARKERS, normalize_label
from swarmfit.data.read.raw_table import Declarations
from swarmfit.errors import InputError, format_items

_QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_TOKEN = re.compile(rf"{_QUOTED}|[^\s,{{}}]++")
_COMMA_CELL = re.compile(rf"(?:^|,)\s*+((?:{_QUOTED})(?=\s*(?:,|$))|[^,]*+)")
_BEFORE_COMMENT = re.compile(rf"(?:(?<![^\s,{{])(?:{_QUOTED})|[^%]|(?<=[^\s,'\"}}])%)*+")
_KEYWORD = re.compile(r"@(relation|attribute|inputs?|outputs?|data|end)\s*", re.IGNORECASE)
_ATTRIBUTE = re.compile(rf"({_TOKEN.pattern})\s*(?:\{{(.*)\}}|([a-zA-Z]+)\s*(.*))")
_WEIGHT = re.compile(r"(?<=[,\s}])\{([^{}]*)\}$")
_SPARSE_ENTRY = re.compile(rf"(?<!\d)(\d{{1,9}})\s+({_TOKEN.pattern})")
_MISSING_TOKENS = {"?", "<null>", ""}
_JAVA_DATE_FIELDS = {
    "yyyy": "%Y",
    "y": "%Y",
    "yy": "%y",
    "MMMM": "%B",
    "MMM": "%b",
    "MM": "%m",
    "M": "%m",
    "EEEE": "%A",
    "E": "%a",
    "d": "%d",
    "D": "%j",
    "H": "%H",
    "h": "%I",
    "m": "%M",
    "s": "%S",
    "S": "%f",
    "a": "%p",
    "Z": "%z",
    "X": "%z",
}


class Attribute(NamedTuple):
    """One `@attribute` declaration."""

    name: str
    kind: str  # nominal, numeric, real, integer, string or date
    categories: list[str]
    date_format: str


def is_arff(lines: Iterator[str]) -> bool:
    """Return whether the first line that is not a comment starts with `@relation`."""
    return next(_remove_comments(lines, 0), (0, ""))[1].lower().startswith("@relation")


def read_arff(lines: Iterator[str], skip_count: int) -> ArrowTable:
    """Read the attributes and instances in `lines`, which follow the first `skip_count` lines."""
    numbered_lines = _remove_comments(lines, skip_count)
    attributes, inputs, outputs = _read_header(numbered_lines)
    rows, line_numbers = [], []
    for line_number, line in numbered_lines:
        rows.append(_split_instance(line, line_number, attributes))
        line_numbers.append(line_number)
        limits.check_shape(len(rows), len(attributes))
    if not rows:
        raise InputError("The file has a header but no rows")
    arrays = [
        _build_array(attribute, cells, line_numbers)
        for attribute, cells in zip(attributes, zip(*rows, strict=True), strict=True)
    ]
    names = [attribute.name for attribute in attributes]
    if undeclared_names := [
        name for name in inputs if name.casefold() not in map(str.casefold, names)
    ]:
        raise InputError(
            f"@inputs names {format_items(undeclared_names)}, which no @attribute declares"
        )
    used_names = {name.casefold() for name in (*inputs, *(outputs or names[-1:]))}
    declarations = Declarations(
        continuous={
            index
            for index, attribute in enumerate(attributes)
            if attribute.kind in ("numeric", "real")
        },
        unused={
            index
            for index, name in enumerate(names)
            if inputs and name.casefold() not in used_names
        },
        outputs=outputs,
    )
    return ArrowTable(pa.table(arrays, names), declarations=declarations)


def _remove_comments(lines: Iterator[str], skip_count: int) -> Iterator[tuple[int, str]]:
    for line_number, line in enumerate(lines, skip_count + 1):
        if "%" in line and (match := _BEFORE_COMMENT.match(line)):
            line = match[0]
        if line := line.strip():
            yield line_number, line


def _read_header(lines: Iterator[tuple[int, str]]) -> tuple[list[Attribute], list[str], list[str]]:
    """Consume `lines` through `@data`, and return the attributes, inputs and outputs."""
    statements: list[tuple[int, str, list[str]]] = []
    for line_number, line in lines:
        if not (keyword := _KEYWORD.match(line)):
            statements[-1][2].append(line)  # A declaration may continue on the next line.
        elif keyword[1].lower() == "data":
            break
        else:
            statements.append((line_number, keyword[1].lower(), [line[keyword.end() :]]))
    else:
        raise InputError("The file has an ARFF header but no @data line")
    attributes: list[Attribute] = []
    name_lists: dict[str, list[str]] = {}
    for line_number, name, parts in statements:
        if name == "attribute":
            attributes.append(_parse_attribute(" ".join(parts).strip(), line_number))
            limits.check_shape(0, len(attributes))
        else:
            name_lists[name.removesuffix("s")] = list(
                map(_unquote, _TOKEN.findall(" ".join(parts)))
            )
    return attributes, name_lists.get("input", []), name_lists.get("output", [])


def _parse_attribute(text: str, line_number: int) -> Attribute:
    match = _ATTRIBUTE.fullmatch(text)
    if match and match[2] is not None:
        return Attribute(
            _unquote(match[1]), "nominal", [*map(_unquote, _split_cells(match[2]))], ""
        )
    if not match or match[3].lower() not in ("numeric", "real", "integer", "string", "date"):
        raise InputError(
            f"Line {line_number} must give an ARFF attribute's name, and then numeric, integer, "
            f"string, date or {{categories}}; got {text[:60]!r}"
        )
    return Attribute(_unquote(match[1]), match[3].lower(), [], _unquote(match[4]))


def _split_cells(text: str) -> list[str]:
    """Split `text` at the commas outside quotes, or at whitespace if there are none."""
    cells = _COMMA_CELL.findall(text) if "'" in text or '"' in text else text.split(",")
    return [cell.strip() for cell in cells] if len(cells) > 1 else _TOKEN.findall(text)


def _split_instance(line: str, line_number: int, attributes: list[Attribute]) -> list[str | None]:
    """Return one token for each attribute, or None where a sparse instance omits it."""
    if line.endswith("}") and (weight := _WEIGHT.search(line)):
        if normalize_label(weight[1]) != "1":
            raise InputError(
                f"Line {line_number} has the instance weight {weight[0][:20]}, and weights are not "
                "supported. Remove them, or repeat the rows"
            )
        line = line[: weight.start()].rstrip().removesuffix(",")
    cells: list[str | None]
    if line.startswith("{"):
        cells = [None] * len(attributes)
        for index, value in _SPARSE_ENTRY.findall(line):
            if int(index) >= len(cells):
                raise InputError(
                    f"Line {line_number} has the attribute index {index}; expected 0 to "
                    f"{len(cells) - 1}"
                )
            cells[int(index)] = value
        return cells
    cells = [*_split_cells(line)]
    if cells[len(attributes) :] == [""]:
        cells.pop()
    if len(cells) != len(attributes):
        raise InputError(
            f"Line {line_number} has {len(cells)} cells; expected {len(attributes)}, one for each "
            f"@attribute: {line[:80]!r}"
        )
    return cells


def _build_array(
    attribute: Attribute, tokens: Sequence[str | None], line_numbers: list[int]
) -> pa.Array:
    """Convert each distinct token once, to the type that `attribute` declares."""
    date_format = _translate_date_format(attribute)
    categories = {normalize_label(category): category for category in attribute.categories}
    exact_categories = set(attribute.categories)

    def convert_token(token: str | None) -> str | float | datetime | None:
        if token is None:  # A sparse instance omits zeros and first categories.
            if attribute.kind == "date":
                return _parse_date(
                    datetime(1970, 1, 1, tzinfo=UTC).strftime(date_format or "%F"), date_format
                )
            text = attribute.categories[0] if attribute.categories else "0"
        elif token in _MISSING_TOKENS:
            return None
        else:
            text = _unquote(token)
        if attribute.kind == "nominal":
            return text if text in exact_categories else categories[normalize_label(text)]
        if attribute.kind == "string":
            return text
        if text in NUMERIC_MISSING_MARKERS:
            return None
        return _parse_date(text, date_format) if attribute.kind == "date" else float(text)

    values = {}
    for token in dict.fromkeys(tokens):
        try:
            values[token] = convert_token(token)
        except KeyError, ValueError, OverflowError:
            expected = (
                format_items(attribute.categories) or f"{attribute.kind} {attribute.date_format}"
            )
            raise InputError(
                f"Line {line_numbers[tokens.index(token)]}, column {attribute.name!r}: "
                f"{str(token)[:60]!r} does not match the declared type ({expected.strip()})"
            ) from None
    array = pa.array([values[token] for token in tokens])
    is_code = attribute.kind == "string" and is_digit_text(array)
    is_categorical = attribute.kind == "nominal" or is_code
    return array.cast(pa.string()).dictionary_encode() if is_categorical else array


def _translate_date_format(attribute: Attribute) -> str:
    """Translate a date attribute's Java SimpleDateFormat pattern for `strptime`."""

    def translate_field(match: re.Match[str]) -> str:
        if match[1] is not None:
            return match[1] or "'"
        if field := _JAVA_DATE_FIELDS.get(match[0], _JAVA_DATE_FIELDS.get(match[2])):
            return field
        raise InputError(
            f"The date format {attribute.date_format!r} of {attribute.name!r} has the "
            f"unsupported field {match[0]!r}"
        )

    pattern = attribute.date_format if attribute.kind == "date" else ""
    return re.sub(r"'([^']*)'|([a-zA-Z])\2*", translate_field, pattern.replace("%", "%%"))


def _parse_date(text: str, date_format: str) -> datetime | str:
    """Return a naive UTC datetime, or text if the schema must supply the year's century."""
    try:
        timestamp = (
            datetime.strptime(text, date_format) if date_format else datetime.fromisoformat(text)
        )
    except re.PatternError as error:  # The format repeats a field.
        raise ValueError(error) from None
    if timestamp.tzinfo:
        timestamp = timestamp.astimezone(UTC).replace(tzinfo=None)
    return f"{timestamp:%d %b %y %H:%M:%S.%f}" if "%y" in date_format else timestamp


def _unquote(token: str) -> str:
    is_quoted = len(token) > 1 and token[0] == token[-1] and token[0] in "'\""
    if not is_quoted:
        return token
    escapes = {"n": "\n", "r": "\r", "t": "\t"}
    return re.sub(r"\\(.)", lambda match: escapes.get(match[1], match[1]), token[1:-1])
