"""CSV formatting, formula escaping and atomic writes."""

import csv
import io

import numpy as np
import pytest

from swarmfit.data import write
from swarmfit.data.csv_escape import escape_formulas
from swarmfit.data.table import Categorical
from swarmfit.data.write import write_csv
from swarmfit.errors import InputError


def write_and_read_csv(columns, **options):
    write_csv(buffer := io.BytesIO(), columns, **options)
    return list(csv.reader(io.StringIO(buffer.getvalue().decode(), newline="")))


def test_columns_are_formatted_by_dtype(monkeypatch):
    monkeypatch.setattr(write, "ROWS_PER_BLOCK", 2)
    columns = {
        "row": np.arange(3),
        "label": Categorical(np.array([1, 0, -1]), ['é, "b"\nc', "nan"]),
        "p": np.array([0.1, 1, np.nan], np.float32),
        "exact": np.array([1 / 3, -1e-30, 2.0]),
        "held_out": np.array([True, False, True]),
    }
    assert write_and_read_csv(columns) == [
        list(columns),
        ["0", "nan", "0.1", "0.3333333333333333", "true"],
        ["1", 'é, "b"\nc', "1", "-1e-30", "false"],
        ["2", "", "", "2.0", "true"],
    ]


def test_row_with_single_empty_cell_is_written():
    assert write_and_read_csv({"y": np.array([np.nan, 1.5])}, header=False) == [[""], ["1.5"]]


@pytest.mark.parametrize("text", ["=1+1", "@x", "+cmd", "-1+2", " =A1", "\t=1"])
def test_formulas_are_escaped(text):
    assert write_and_read_csv({text: Categorical(np.array([0]), [text])}) == [[f"'{text}"]] * 2


def test_formula_after_semicolon_or_tab_is_escaped():
    assert escape_formulas("a;=1\t@b; c") == "a;'=1\t'@b; c"


@pytest.mark.parametrize("text", ["-1", "+2.5", "-1e-05", "-", "a=b", "<script>", ""])
def test_numbers_and_plain_text_are_not_escaped(text):
    assert escape_formulas(text) == text


def test_failed_write_preserves_existing_file(tmp_path):
    write_csv(path := tmp_path / "out.csv", {"a": np.arange(2)})
    with pytest.raises(ValueError, match="zip"):
        write_csv(path, {"a": np.arange(2), "b": np.arange(3)})
    assert path.read_text() == "a\n0\n1\n"
    assert len([*tmp_path.iterdir()]) == 2  # The CSV file and the manifest.
    with pytest.raises(InputError, match="Cannot write"):
        write_csv(tmp_path / "absent/out.csv", {"a": np.arange(2)})
