"""Read a pandas DataFrame or a NumPy array file into an Arrow table."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from swarmfit.compute.ranks import Ranks
from swarmfit.data.read import limits
from swarmfit.data.read.arrow_columns import ArrowTable, build_array
from swarmfit.data.read.cell_parsers import normalize_column_name
from swarmfit.errors import InputError


def read_frame(frame: Any, expected_names: Collection[str]) -> ArrowTable:
    """Read the columns of `frame`, and the index levels that `expected_names` needs."""
    names = list(map(str, frame.columns))
    columns = [column for _, column in frame.items()]
    missing_names = set(map(normalize_column_name, expected_names)) - set(
        map(normalize_column_name, names)
    )
    for level, name in enumerate(frame.index.names):
        if name is None and frame.index.get_level_values(level).dtype.kind in "iuf":
            continue  # Row numbers, which the Parquet reader also omits.
        name = f"column_{level}" if name is None else str(name)
        if normalize_column_name(name) in missing_names:
            names.append(name)
            columns.append(frame.index.get_level_values(level).to_series())
    if not columns:
        raise InputError("The DataFrame has no columns")
    return ArrowTable(pa.table(list(map(_convert_series, columns)), names))


def _convert_series(series: Any) -> pa.Array:
    if isinstance(series.dtype, np.dtypes.DateTime64DType):
        is_date = (series.isna() | (series == series.dt.normalize())).all()
        return pa.array(series).cast(pa.date32()) if is_date else pa.array(series)
    if series.dtype.kind in "biufMm" and not hasattr(series, "sparse"):
        return pa.array(series)
    return build_array(series.astype(object).where(series.notna(), None).tolist())


def read_array(path: Path, ranks: Ranks) -> ArrowTable:
    """Read this rank's rows of the `.npy` file at `path`."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        raise InputError(f"The file is not a valid array of numbers or strings ({error})") from None
    names = array.dtype.names
    if array.ndim not in ((1,) if names else (1, 2)) or not array.size:
        raise InputError(f"The array must have shape (rows, columns); got {array.shape}")
    shard = np.asarray(array[ranks.get_shard(len(array))])
    limits.check_shape(len(shard), len(names) if names else array[0].size)

    def convert_column(values: NDArray[Any]) -> pa.Array:
        if values.ndim > 1 or values.dtype.kind not in "biufSUM":
            raise InputError(
                f"The array must contain real numbers or strings; got dtype {array.dtype}"
            )
        if values.dtype.kind == "M":
            return pa.array(values.astype("datetime64[us]"))
        if values.dtype.kind in "SU":
            return pa.array(values.astype(str))
        is_float32 = values.dtype.kind == "f" and values.itemsize == 4
        return pa.array(values.astype(np.float32 if is_float32 else np.float64))

    columns = [shard[name] for name in names] if names else np.atleast_2d(shard.T)
    table = pa.table(list(map(convert_column, columns)), list(names or [""] * len(columns)))
    return ArrowTable(table, has_header=bool(names))
