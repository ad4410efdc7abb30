"""Parquet, xlsx, ARFF and DataFrames keep the types that they declare."""

from dataclasses import replace
from datetime import date, time, timedelta
from zipfile import ZipFile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from swarmfit.data.read import ReadOptions, encode_rows, read_like, read_table
from swarmfit.errors import InputError, SwarmfitWarning


def build_arff(attributes, rows):
    declarations = "".join(f"@attribute {attribute}\n" for attribute in attributes)
    return f"@relation r\n{declarations}@data\n{rows}"


def get_days(*dates):
    return np.array(dates, "datetime64[D]").astype(float)


def build_frame(seed):
    rng, row_count = np.random.default_rng(seed), 60
    columns = {
        "length": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
        "visits": rng.integers(0, 9, row_count),
        "colour": rng.choice(["red", "Dark blue", "it's green", None], row_count),
        "paid": rng.random(row_count) < 0.5,
        "day": pd.to_datetime(rng.integers(0, 20_000, row_count), unit="D"),
        "stamp": pd.to_datetime(rng.integers(0, 10**9, row_count), unit="s"),
        "id": rng.permutation(row_count),
    }
    names = rng.permutation(list(columns))[: rng.integers(3, 8)]
    targets = rng.normal(size=row_count), rng.choice(["No", "maybe", "Yes"], row_count)
    return pd.DataFrame({name: columns[name] for name in names} | {"y": targets[seed % 2]}).round(
        {"length": 6, "y": 6}
    )


def format_arff(frame):
    def quote_value(value):
        return "?" if pd.isna(value) else "'" + str(value).replace("'", "\\'") + "'"

    types = {"f": "real", "i": "integer", "M": "date 'yyyy-MM-dd HH:mm:ss'"}
    attributes = [
        f"{name} "
        + types.get(
            column.dtype.kind, f"{{{','.join(map(quote_value, column.dropna().unique()))}}}"
        )
        for name, column in frame.items()
    ]
    rows = (",".join(map(quote_value, row)) + "\n" for row in frame.itertuples(index=False))
    return build_arff(attributes, "".join(rows))


@pytest.mark.parametrize("seed", range(8))
def test_all_formats_give_equal_schemas(seed, tmp_path):
    frame = build_frame(seed)
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.arff").write_text(format_arff(frame))
    expected = read_table(tmp_path / "t.csv")
    for suffix in "xlsx", "parquet", "arff":
        table = read_table(tmp_path / f"t.{suffix}")
        assert (table.schema, table.split_constraint.kind) == (
            expected.schema,
            expected.split_constraint.kind,
        )
        assert_allclose(table.x, expected.x, rtol=1e-12)
        assert_array_equal(table.y, expected.y)
    assert_allclose(encode_rows(frame, expected.schema), expected.x, rtol=1e-12)


@pytest.mark.parametrize(
    ("date_format", "cells"),
    [
        ("yy-MM-dd", ["20-01-15", "20-02-03"]),
        ("dd/MM/yyyy", ["15/01/2020", "03/02/2020"]),
        ('"MMM d, yyyy"', ['"Jan 15, 2020"', '"Feb 3, 2020"']),
        ("\"yyyyMMdd'T'HHZ\"", ["20200115T02+0200", "20200203T00+0000"]),
        ("", ["2020-01-15T00:00:00", "2020-02-03T00:00:00"]),
    ],
)
def test_arff_dates_use_declared_format(date_format, cells, read_content):
    content = build_arff([f"when date {date_format}", "y {p,q}"], "{},p\n{},q\n".format(*cells))
    assert_array_equal(read_content(content).x[:, 0], get_days("2020-01-15", "2020-02-03"))


def test_arff_nominal_values_stay_distinct(read_content, write_file):
    table = read_content(
        build_arff(["a real", "y {bit,bIt,NA,'?'}"], "1,bit\n2,bIt\n3,NA\n4,?\n5,'?'\n")
    )
    assert (table.schema.classes, table.y.tolist()) == (["?", "NA", "bIt", "bit"], [3, 2, 1, -1, 0])
    assert read_like(write_file("a,y\n1,bIt\n2,NA\n3,bit\n"), table.schema).y.tolist() == [2, 1, 3]


@pytest.mark.parametrize(
    "content",
    [
        build_arff(["a real % cm", "y {p,q}"], "1.5,p % it's checked, twice\n2.5,'q'% x\n"),
        build_arff(["a real", "y\n  {p,\n q}"], "1.5,p\n2.5,q\n"),
        build_arff(["a real", "y {p,q}"], "1.5,p\n2.5,q\n").replace("attribute a", "attributea"),
        build_arff(["a real", "y {p q}"], "1.5\tp\n2.5 q\n"),
        build_arff(["a real", "y {p,q}"], "1.5,p, {1}\n{0 2.5, 1 q}, {1.0}\n"),
    ],
)
def test_arff_syntax(content, read_content):
    table = read_content(content)
    assert (table.x.tolist(), table.schema.classes) == ([[1.5], [2.5]], ["p", "q"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3,p, {5}", "Line 6 has the instance weight"),
        ("{0 3, 1 q}, {0.5}", "Line 6 has the instance weight"),
        ("3,r", r"Line 6, column 'y': 'r' does not match the declared type \('p', 'q'\)"),
        ("x,p", "Line 6, column 'a': 'x'"),
    ],
)
def test_arff_errors(row, message, read_content):
    with pytest.raises(InputError, match=message):
        read_content(build_arff(["a real", "y {p,q}"], f"1,p\n{row}\n"))


def test_keel_features_are_limited_to_inputs(read_content):
    content = build_arff(["a real", "b real", "y {p,q}\n@inputs a\n@outputs y"], "1,5,p\n2,7,q\n")
    assert read_content(content).schema.feature_names == ["a"]
    assert read_content(content, keep="b").schema.feature_names == ["a", "b"]


def test_parquet_index_categories_and_float32(tmp_path):
    frame = pd.DataFrame(
        {
            "store": [1007, 1001, 1040, 1022],
            "postcode": pd.Categorical([2000, 3000, 2000, 3000]),
            "area": ["02", "03", "03", "02"],
            "region": pd.Categorical(["NA", "na", "NA", None]),
            "dose": np.array([0.1, 0.2, 0.1, 0.2], np.float32),
        }
    )
    frame.set_index("store").to_parquet(path := tmp_path / "t.parquet")
    schema = read_table(path).schema
    assert (schema.target, schema.classes, schema.ids) == ("dose", ["0.1", "0.2"], {"store": 0})
    categories = [column.categories for column in schema.columns]
    assert categories == [["2000", "3000"], ["02", "03"], ["NA", "na"]]
    stored = replace(schema, classes=["0.10000000149011612", "0.20000000298023224"])
    assert read_like(path, stored).y.tolist() == [0, 1, 0, 1]


def test_xlsx_formula_without_saved_value_raises(write_workbook, tmp_path):
    rows = [["a", "b", "y"], [1.5, 2, "=A2*B2"], [2.5, 3, "=A3*B3"]]
    path = write_workbook(data=rows)

    def write_formula_values(*values):
        with ZipFile(path) as source, ZipFile(tmp_path / "saved.xlsx", "w") as copy:
            for name in source.namelist():
                content = source.read(name).replace(b"<v />", b"<v></v>")
                for value in values:
                    content = content.replace(b"<v></v>", b"<v>%g</v>" % value, 1)
                copy.writestr(name, content)
        return tmp_path / "saved.xlsx"

    for values, cell in ((), "C2"), ((3,), "C3"), ((0, 0), "C2"):
        with pytest.raises(InputError, match=f"Cell {cell} .* formula with no saved value"):
            read_table(write_formula_values(*values))
    assert read_table(write_formula_values(3, 7.5), ReadOptions(task="regression")).y.tolist() == [
        3,
        7.5,
    ]
    totals = [["a", "y"], [1.5, "p"], [2.5, "q"], ["=SUM(A2:A3)", "Total"]]
    assert read_table(write_workbook(data=totals)).x.tolist() == [[1.5], [2.5]]


def test_xlsx_merged_cells_are_filled(write_workbook):
    rows = [["Title"], ["site", "a", "y"], ["n", 1.5, "p"], [None, 2.5, "q"], ["s", 3.5], [None, 4]]
    workbook = openpyxl.load_workbook(path := write_workbook(data=rows))
    for cells in "A1:C1", "A3:A4", "A5:A6", "C4:C6":
        workbook["data"].merge_cells(cells)
    workbook.save(path)
    table = read_table(path)
    assert table.x.tolist() == [[1, 0, 1.5], [1, 0, 2.5], [0, 1, 3.5], [0, 1, 4]]
    assert table.y.tolist() == [0, 1, 1, 1]


def test_durations_are_encoded_as_days(write_workbook, write_parquet, read_content):
    durations = [timedelta(hours=6), timedelta(hours=36), timedelta(hours=240)]
    rows = [["took", "y"], [time(6), "p"], [durations[1], "q"], [durations[2], "p"]]
    tables = [
        read_table(write_workbook(data=rows)),
        read_table(write_parquet({"took": durations, "y": list("pqp")})),
        read_content("took,y\n6:00:00,p\n36:00:00,q\n240:00:00,p\n"),
    ]
    assert [table.x[:, 0].tolist() for table in tables] == [[0.25, 1.5, 10]] * 3


def test_npz_is_read_and_zip_error_names_the_format(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.ones((3, 2)))
    with ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", "a,b\n")
    assert read_table(tmp_path / "t.npz").x.tolist() == [[1, 1]] * 3
    with pytest.raises(InputError, match=r"zip archive of 't\.csv'"):
        read_table(tmp_path / "t.zip")


def test_data_frame_columns_and_index(read_content):
    schema = read_content("size,day,kind,y\n1.5,1970-01-02,a,p\n2.5,1970-01-03,b,q\n").schema
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(["b", None, "a"]),
            "size": [1.234, "2", None],
            "day": [date(1970, 1, 5), None, date(1970, 1, 1)],
            "unused": [[1], {}, None],
        }
    )
    expected = [[1.234, 4, 0, 1], [2, np.nan, 0, 0], [np.nan, 0, 1, 0]]
    for rows in frame, frame.set_index("kind"):
        assert_array_equal(encode_rows(rows, schema), expected)


def test_unseen_category_warns(read_content, write_file):
    schema = read_content("kind,y\na,p\nb,q\na,p\n").schema
    for rows in pd.DataFrame({"kind": ["a", "new"]}), write_file("kind\na\nnew\n"):
        with pytest.warns(SwarmfitWarning, match="'kind'.*'new'") as caught:
            assert encode_rows(rows, schema).tolist() == [[1, 0], [0, 0]]
        assert caught[0].filename == __file__


def test_unnamed_date_index_is_a_feature(tmp_path):
    frame = pd.DataFrame({"a": [1.5, 2.5], "y": ["p", "q"]}, pd.date_range("1970-01-02", periods=2))
    frame.to_parquet(tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet")
    assert table.x.tolist() == encode_rows(frame, table.schema).tolist() == [[1, 1.5], [2, 2.5]]
