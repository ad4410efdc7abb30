"""Input that exceeds a limit raises before the memory is allocated."""

import gzip
import os
import tracemalloc
from zipfile import ZipFile

import openpyxl
import pytest

from swarmfit.data.read import ReadOptions, limits, read_table
from swarmfit.errors import InputError


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_limit_error(path, message, **options):
    def read_and_expect_error():
        with pytest.raises(InputError, match=message):
            read_table(path, ReadOptions(**options))

    assert measure_peak_bytes(read_and_expect_error) < 100 * 2**20


def test_file_size_limit(write_file):
    os.truncate(path := write_file("a,b\n"), limits.MAX_FILE_BYTES + 1)
    assert_limit_error(path, "Too many bytes.*Parquet")


def test_decompressed_size_limit(write_file, write_workbook, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 2**27)
    assert_limit_error(
        write_file(gzip.compress(b"0,1\n" * 2**20) * 1000), "decompressed bytes.*Decompress it"
    )
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 1000)
    assert_limit_error(write_workbook(data=[[1, 2]]), "decompressed bytes.*CSV")


def test_sheet_cell_limit(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    workbook.save(tmp_path / "far.xlsx")
    assert_limit_error(tmp_path / "far.xlsx", "cells in the sheet.*stray cell")


def test_sheet_row_limit(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["A2"] = 1
    workbook.save(tmp_path / "near.xlsx")
    with (
        ZipFile(tmp_path / "near.xlsx") as valid_archive,
        ZipFile(tmp_path / "far.xlsx", "w") as invalid_archive,
    ):
        for name in valid_archive.namelist():
            invalid_archive.writestr(
                name, valid_archive.read(name).replace(b'<row r="2"', b'<row r="9999999"')
            )
    assert_limit_error(tmp_path / "far.xlsx", "rows in the sheet.*1,048,576")


@pytest.mark.parametrize("column_count", [limits.MAX_COLUMNS + 1, 3_000_000])
def test_column_limit(column_count, write_file):
    assert_limit_error(write_file(("1," * (column_count - 1) + "1\n") * 2), "Too many columns")


def test_category_limit(write_file):
    rows = "".join(f"c{row // 2},{row % 2}\n" for row in range(2 * limits.MAX_CATEGORIES + 2))
    assert_limit_error(write_file("city,y\n" + rows), "categories in 'city'.*10,000.*dataset.drop")


def test_class_limit(write_file):
    rows = "".join(f"{row / 8},c{row // 4}\n" for row in range(4 * limits.MAX_CLASSES + 4))
    assert_limit_error(write_file("x,y\n" + rows), "classes in 'y'.*1,000.*dataset.target")


def test_one_hot_cell_limit(write_file):
    rows = "".join(f"c{row},{row % 2}\n" for row in range(2000)) * 130
    assert_limit_error(write_file("city,y\n" + rows), "one-hot encoding.*'city'.*dataset.drop")


def test_cell_limit_per_process(write_file, write_parquet, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 1000)
    for path in write_file("1.5,2\n" * 501), write_parquet({"a": range(501), "b": [1] * 501}):
        assert_limit_error(path, "cells for one process")


def test_peak_memory_is_about_two_copies_of_the_values(write_file):
    def measure_read_memory(row_count):
        path = write_file(("1.5," * 20 + "a\n" + "2.5," * 20 + "b\n") * (row_count // 2))
        return measure_peak_bytes(lambda: read_table(path))

    assert measure_read_memory(400_000) - measure_read_memory(200_000) < 2.5 * 200_000 * 20 * 8
