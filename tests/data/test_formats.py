"""xlsx, Parquet and .npy files give the same table as the equivalent CSV file."""

from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch

from swarmfit.data.read import ReadOptions, read_table
from swarmfit.errors import InputError

CSV = "size,when,ok,label\n1.234,2024-01-31,true,1\n,2024-02-03,false,2\n3,2024-03-01,true,1\n"
ROWS = [
    ["size", "when", "ok", "label"],
    [1.234, date(2024, 1, 31), True, 1],
    [None, date(2024, 2, 3), False, 2],
    [3, date(2024, 3, 1), True, 1],
]
COLUMNS = pa.table({name: values for name, *values in zip(*ROWS, strict=True)})


def test_xlsx_skips_cover_sheet_title_and_empty_columns(read_content, write_workbook):
    path = write_workbook(
        cover=[["Read me"]], data=[["Title"], [], *([None, *row] for row in ROWS)]
    )
    table = read_table(path)
    assert (table.digest, table.schema.classes) == (read_content(CSV).digest, ["1", "2"])
    assert any("sheet 'data'" in note for note in table.notes)


def test_sheet_is_selected_by_name_or_index(write_workbook):
    path = write_workbook(first=ROWS, second=ROWS + ROWS[1:])
    row_counts = [
        read_table(path, ReadOptions(sheet=sheet)).total_row_count for sheet in (None, "second", 1)
    ]
    assert row_counts == [3, 6, 6]
    with pytest.raises(InputError, match="Did you mean second"):
        read_table(path, ReadOptions(sheet="secnd"))


def test_xlsx_error_cell_raises(write_workbook):
    with pytest.raises(InputError, match="Row 4 below the header, column 'size': '#DIV/0!'"):
        read_table(write_workbook(data=[*ROWS, ["#DIV/0!", *ROWS[1][1:]]]))


def test_xlsx_numeric_cells_with_decimal_comma_text(write_workbook):
    path = write_workbook(data=[["a", "b", "y"], [1.234, "1,5", "u"], [5.678, "2,5", "v"]])
    assert read_table(path).x.tolist() == [[1.234, 1.5], [5.678, 2.5]]


def test_parquet_matches_csv(read_content, write_parquet):
    write_parquet({"other": [1]}, "it's 1.parquet")
    path = write_parquet(
        COLUMNS.append_column("__index_level_0__", [[5, 5, 5]]), "it's [1].parquet"
    )
    assert read_table(path).digest == read_content(CSV).digest


def test_parquet_types(read_content, write_parquet):
    columns = {
        "price": [Decimal("1.234"), Decimal("0.007"), None],
        "count": pa.array([2**60, None, 3], pa.uint64()),
        "when": pa.array([0, 86400 * 10**9, None], pa.timestamp("ns", "UTC")),
        "key": pa.array([bytes([byte]) * 16 for byte in (253, 254, 255)], pa.uuid()),
        "nothing": [None] * 3,
        "label": pa.array(["a", None, "b"]).dictionary_encode(),
    }
    table = read_table(write_parquet(columns), ReadOptions(drop="key"))
    content = f"price,count,when,label\n1.234,{2**60},1970-01-01,a\n0.007,,1970-01-02,\n,3,,b\n"
    assert table.digest == read_content(content).digest
    with pytest.raises(InputError, match="'a' has the nested type"):
        read_table(write_parquet({"a": [[1], [2]]}))


def test_x_is_compatible_with_torch_from_numpy(write_file, write_parquet, tmp_path):
    values = np.array([[1.5, 2.5, 0], [0.5, 3.5, 1]])
    np.save(tmp_path / "table.npy", values)
    parquet_path = write_parquet(dict(zip("aby", values.T, strict=True)))
    for path in write_file("1.5,2.5,0\n0.5,3.5,1\n"), parquet_path, tmp_path / "table.npy":
        for drop, expected in ((), values[:, :2]), (0, values[:, 1:2]):
            x = read_table(path, ReadOptions(drop=drop)).x
            assert (x.dtype, x.flags.writeable, x.strides[1]) == (np.float64, True, 8)
            assert torch.from_numpy(x).tolist() == expected.tolist()


def test_parquet_directory_is_concatenated_in_name_order(read_content, write_parquet, write_file):
    write_parquet(COLUMNS.select([3, 2, 1, 0])[1:], "parts/b.parquet")
    directory = write_parquet(COLUMNS[:1], "parts/a.parquet").parent
    write_file("", "parts/_SUCCESS")
    assert read_table(directory).digest == read_content(CSV).digest
    write_parquet(COLUMNS.drop_columns("ok"), "parts/c.parquet")
    with pytest.raises(InputError, match=r"a\.parquet and c\.parquet differ in the columns ok"):
        read_table(directory)


def test_npy_matches_csv(read_content, tmp_path):
    path = tmp_path / "table.npy"
    np.save(path, np.array([[1.5, -np.nan, 0], [2.5, 4, 1], [0.5, -0.0, 1]], np.float32))
    assert read_table(path).digest == read_content("1.5,,0\n2.5,4,1\n0.5,0,1\n").digest
    np.save(path, np.array([(1.5, "a"), (2.5, "b")], [("size", float), ("label", "U1")]))
    assert read_table(path).digest == read_content("size,label\n1.5,a\n2.5,b\n").digest
    np.save(path, np.array([3, 1, 2]))
    assert read_table(path, ReadOptions(target=None)).x.tolist() == [[3], [1], [2]]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[{}, 1]], object), "numbers or strings"),
        (np.zeros((0, 2)), "shape"),
        (np.ones((2, 2), complex), "real numbers"),
        (np.array([[1, 0], [np.inf, 1]]), "Row 2, column 'column_0': 'inf' is not finite"),
    ],
)
def test_invalid_array_raises(array, message, tmp_path):
    np.save(tmp_path / "table.npy", array)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "table.npy")


def test_truncated_and_missing_files_raise(write_file, write_workbook, write_parquet, tmp_path):
    np.save(tmp_path / "table.npy", np.ones((50, 2)))
    for valid_path in write_workbook(data=ROWS), write_parquet(COLUMNS), tmp_path / "table.npy":
        with pytest.raises(InputError, match=r"not (a )?valid"):
            read_table(write_file(valid_path.read_bytes()[:-40]))
    with pytest.raises(InputError, match="No such file"):
        read_table(tmp_path / "absent.csv")
