import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from swarmfit.data.read import ReadOptions, read_table


@pytest.fixture
def write_file(tmp_path):
    """Write text or bytes to a file unchanged, and return its path."""

    def write(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read_content(write_file):
    """Read text or bytes as a training file."""
    return lambda content, **options: read_table(write_file(content), ReadOptions(**options))


@pytest.fixture
def write_workbook(tmp_path):
    """Write an xlsx file, with one keyword argument of rows for each sheet, and return its path."""

    def write(**sheets):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        workbook.save(tmp_path / "table.xlsx")
        return tmp_path / "table.xlsx"

    return write


@pytest.fixture
def write_parquet(tmp_path):
    """Write `columns` as a Parquet file with small row groups, and return its path."""

    def write(columns, name="table.parquet"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        parquet.write_table(pa.table(columns), path, row_group_size=1000)
        return path

    return write
