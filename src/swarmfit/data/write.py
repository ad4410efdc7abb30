"""Writing a CSV file that is safe to open in a spreadsheet."""

import csv
from codecs import getwriter
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from swarmfit.atomic_io import atomic_write
from swarmfit.data.csv_escape import escape_formulas
from swarmfit.data.table import Categorical

ROWS_PER_BLOCK = 1000


def write_csv(
    destination: Path | IO[bytes],
    columns: Mapping[str, NDArray[Any] | Categorical],
    header: bool = True,
) -> None:
    """Write columns of equal length as UTF-8. NaN and the category code -1 become empty cells."""
    if isinstance(destination, Path):
        with atomic_write(destination) as temporary_path, temporary_path.open("wb") as file:
            return write_csv(file, columns, header)
    formatted_columns = (chain.from_iterable(_format_blocks(column)) for column in columns.values())
    header_rows = [list(map(escape_formulas, columns))] * header
    writer = csv.writer(getwriter("utf-8")(destination), lineterminator="\n")
    writer.writerows(chain(header_rows, zip(*formatted_columns, strict=True)))
    return None


def _format_blocks(column: NDArray[Any] | Categorical) -> Iterator[list[str]]:
    """Yield the cells of `column` as text, `ROWS_PER_BLOCK` at a time."""
    if not isinstance(column, Categorical) and column.dtype == bool:
        column = Categorical(column.view(np.uint8), ["false", "true"])
    if isinstance(column, Categorical):
        escaped_names = np.array([*map(escape_formulas, column.names), ""], object)
    for start in range(0, len(column), ROWS_PER_BLOCK):
        block = column[start : start + ROWS_PER_BLOCK]
        if isinstance(block, Categorical):
            yield escaped_names[block.codes].tolist()
        else:
            number_format = "%.7g" if block.dtype == np.float32 else "%r"
            yield [number_format % value if value == value else "" for value in block.tolist()]
