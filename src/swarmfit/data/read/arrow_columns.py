"""The Arrow table that every format is read into, and its conversion to NumPy columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from swarmfit.compute.thread_pool import CPU, map_in_threads
from swarmfit.data.read.cell_parsers import format_number, split_words
from swarmfit.data.read.raw_table import Cells, Declarations, RawTable
from swarmfit.data.table import Categorical
from swarmfit.errors import InputError

_TICKS_PER_DAY = {"s": 86400, "ms": 86400e3, "us": 86400e6, "ns": 86400e9}


@dataclass
class ArrowTable:
    """A file's data rows. A dictionary column is categorical; a string column is untyped text."""

    table: pa.Table
    has_header: bool = True
    notes: list[str] = field(default_factory=list)
    decimal: str | None = None
    """The decimal mark of the text columns; see `RawTable.decimal`."""
    declarations: Declarations = field(default_factory=Declarations)


def convert_table(arrow_table: ArrowTable) -> RawTable:
    """Convert each Arrow column to float64 or `Labels`, and record the type that it declares."""
    table, declarations = arrow_table.table, arrow_table.declarations
    arrays, names, days = table.columns, table.column_names, {}
    for index, (name, array) in enumerate(zip(names, arrays, strict=True)):
        if pa.types.is_nested(array.type):
            raise InputError(
                f"{name!r} has the nested type {array.type}; expected one scalar per cell"
            )
        if pa.types.is_dictionary(array.type):
            declarations.categorical.add(index)
        elif pa.types.is_float32(array.type):
            declarations.float32.add(index)
        elif pa.types.is_temporal(array.type):
            days[index] = _convert_to_days(array)
        elif pa.types.is_int64(array.type) or pa.types.is_uint64(array.type):
            # float64 holds 15 decimal digits, and an ID needs all of its digits.
            arrays[index] = array.cast(pa.string()) if "id" in split_words(name) else array
    return RawTable(
        map_in_threads(_convert_column, arrays, CPU),
        names if arrow_table.has_header else None,
        arrow_table.notes,
        arrow_table.decimal,
        declarations,
        days,
    )


def is_numeric(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is an integer, floating-point or decimal type."""
    types = pa.types
    return (
        types.is_integer(data_type) or types.is_floating(data_type) or types.is_decimal(data_type)
    )


def is_text(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a string type."""
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_digit_text(array: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether every non-null value of a string array consists of digits, as a code does."""
    return pc.all(pc.ascii_is_decimal(array.cast(pa.large_string()))).as_py() is True


def build_array(values: Sequence[Any], decimal: str | None = None) -> pa.Array:
    """Build a typed array from Python values of one kind, or a string array from mixed kinds."""
    value_types = set(map(type, values)) - {type(None)}
    if value_types and value_types <= {int, float}:
        numbers = [None if value is None else float(value) for value in values]
        if all(abs(value) <= 2**53 for value in values if type(value) is int):
            return pa.array(numbers, pa.float64())
    if timedelta in value_types and value_types <= {timedelta, time}:
        return pa.array(list(map(_convert_to_duration, values)), pa.duration("us"))
    if value_types == {datetime} and all(not value or value.time() == time() for value in values):
        return pa.array([value and value.date() for value in values], pa.date32())
    if value_types in ({datetime}, {date}, {time}, {bool}):
        return pa.array(values)
    return pa.array([format_value(value, decimal) for value in values], pa.large_string())


def format_value(value: Any, decimal: str | None = None) -> str:
    """Return text that the cell parsers read as `value`, given the option `decimal`."""
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    if not isinstance(value, float):
        return "" if value is None else str(value).strip().removesuffix(" 00:00:00")
    text = format_number(value)
    text += "0" * (text[-4:-3] == "." and "e" not in text)  # 1.2340 cannot be parsed as thousands.
    return text.replace(".", ",") if decimal == "comma" else text


def _convert_to_duration(value: time | timedelta | None) -> timedelta | None:
    return datetime.combine(date.min, value) - datetime.min if isinstance(value, time) else value


def _convert_to_days(array: pa.ChunkedArray) -> NDArray[np.float64]:
    """Return days since 1970 for dates and timestamps, and days for times and durations."""
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"), safe=False)
    ticks = array.cast(pa.int64() if array.type.bit_width == 64 else pa.int32())
    return ticks.cast(pa.float64(), safe=False).to_numpy() / _TICKS_PER_DAY[array.type.unit]


def _convert_column(array: pa.ChunkedArray) -> Cells:
    if pa.types.is_duration(array.type):
        return _convert_to_days(array)
    if pa.types.is_decimal(array.type):  # A direct cast does not round to the nearest float64.
        return array.cast(pa.string()).cast(pa.float64()).to_numpy()
    if is_numeric(array.type) or pa.types.is_null(array.type):
        return array.cast(pa.float64(), safe=False).to_numpy()
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if pa.types.is_boolean(array.type):
        array = pc.if_else(array, "True", "False")
    values = array.cast(pa.large_string(), safe=False).cast(pa.large_binary())
    encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
    names = [
        (name or b"").decode(errors="backslashreplace").strip()
        for name in encoded.dictionary.to_pylist()
    ]
    return Categorical(np.from_dlpack(encoded.indices).astype(np.intp), names)
