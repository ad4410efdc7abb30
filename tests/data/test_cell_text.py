"""Text encodings, date and number formats, and quoting."""

import csv
import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from swarmfit.data.read import read_like, read_table
from swarmfit.data.read.column_parsers import select_latest_year
from swarmfit.data.table import Schema
from swarmfit.errors import InputError

MONTHS = np.arange("2000-01", "2003-01", dtype="datetime64[M]").astype("datetime64[D]")


def build_csv(name, cells):
    return f"{name},y\n" + "".join(f"{cell},{index / 8}\n" for index, cell in enumerate(cells))


def get_years(table):
    return [day.year for day in table.x[:, 0].astype(int).astype("datetime64[D]").tolist()]


@pytest.mark.parametrize(
    "date_format", ["%Y%m%d", "%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%YM%m", "%Y%m%d 00:00"]
)
def test_short_dates_equal_iso_dates(date_format, read_content):
    expected = read_content(build_csv("when", MONTHS))
    table = read_content(build_csv("when", [day.strftime(date_format) for day in MONTHS.tolist()]))
    assert (table.schema, table.split_constraint.kind) == (
        expected.schema,
        expected.split_constraint.kind,
    )
    assert_array_equal(table.x[:, 0], MONTHS.astype(float))


def test_quarters_and_integer_dates(read_content, write_parquet):
    table = read_content(build_csv("when", ["1970Q1", "1970-Q2", "Q3 1970"]))
    assert table.x[:, 0].tolist() == [0, 90, 181]
    table = read_table(write_parquet({"when": [19700102, None, 19700201], "y": list("pqp")}))
    assert_array_equal(table.x[:, 0], [1, np.nan, 31])


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([19_500_000, 20_120_305, 20_450_950, 18_999_999], "number"),
        (["2009-10", "2010-11", "2011-12", "2012-13"] * 3, "category"),
        (["1mast", "2mast", "1.5sail"] * 4, "category"),
        (["1.5 kg", "2 kg", "2.5 kg"] * 4, "number"),
    ],
)
def test_column_kind(cells, kind, read_content):
    assert read_content(build_csv("value", cells)).schema.columns[0].kind == kind


@pytest.mark.parametrize(
    "years",
    [range(1940, 2006), range(1915, 1991), range(1935, 1961), range(1928, 2027), range(2020, 2036)],
)
def test_two_digit_years_are_contiguous(years):
    latest_year = select_latest_year(sorted(year % 100 for year in years), 2027)
    assert latest_year - 100 < years[0] and years[-1] <= latest_year


def test_schema_stores_the_century(read_content, write_file):
    table = read_content(build_csv("born", [f"13/01/{year}" for year in (45, 60, 75, 90, "05")]))
    schema = table.schema
    assert get_years(table) == [1945, 1960, 1975, 1990, 2005]
    path = write_file("born\n13/01/50\n")
    assert get_years(read_like(path, Schema.from_dict(schema.to_dict()))) == [1950]
    stored = schema.to_dict()
    del stored["columns"][0]["latest_year"]
    assert get_years(read_like(path, Schema.from_dict(stored))) == [2050]


@pytest.mark.parametrize(
    "cells",
    [
        [" $-   "] * 3 + ['" $1,200.50 "', " $(3.00)"],
        [" $   -   "] * 3 + ['" $   1,200.50 "', " $  (3.00)"],
        [" -   € "] * 3 + ["1200.50 €", "-3 €"],
    ],
)
def test_accounting_format(cells, read_content):
    assert read_content(build_csv("fee", cells)).x[:, 0].tolist() == [0, 0, 0, 1200.5, -3]


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [(["красный", "синий"], "cp1251"), (["Gdańsk", "Łódź"], "cp1250"), (["大阪", "東京"], "cp932")],
)
def test_other_code_pages_require_encoding_option(labels, encoding, read_content):
    content = ("a,y\n" + "1.5,{}\n2.5,{}\n".format(*labels) * 5).encode(encoding)
    with pytest.raises(InputError, match=r"dataset\.encoding"):
        read_content(content)
    assert read_content(content, encoding=encoding).schema.classes == labels


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_invalid_utf8_byte_raises(encoding, read_content):
    content = ("a,y\n" + "1.5,grün\n2.5,café\n" * 5).encode(encoding) + b"3.5,th\xe9\n"
    with pytest.raises(InputError, match=r"dataset\.encoding"):
        read_content(content)


@pytest.mark.parametrize("encoding", ["utf-9", "base64", ""])
def test_unknown_encoding_raises(encoding, read_content):
    with pytest.raises(InputError, match=r"dataset\.encoding must be"):
        read_content("a,y\n1,p\n", encoding=encoding)


@pytest.mark.parametrize(
    "cell", ["x" * 140_000, '"' + "a, b\n" * 30_000 + '"'], ids=["plain", "quoted"]
)
def test_cell_longer_than_csv_field_size_limit(cell, read_content):
    field_size_limit = csv.field_size_limit()
    rows = "1.5,short,p\n2.5,brief,q\n" * 3
    table = read_content(f"a,note,y\n{rows}3.5,{cell},p\n{rows}", drop="note")
    assert table.x[:, 0].tolist() == [1.5, 2.5] * 3 + [3.5] + [1.5, 2.5] * 3
    assert csv.field_size_limit() == field_size_limit


def test_ambiguous_delimiter_raises(read_content):
    content = "size;tags\n" + "1;x,y,z\n2;u,v,w\n" * 5
    with pytest.raises(InputError, match=r"dataset\.delimiter, for example to semicolon"):
        read_content(content)
    assert read_content(content, delimiter=";").schema.classes == ["u,v,w", "x,y,z"]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(("column_count", "repeat_count"), [(700, 1), (2, 400)])
def test_long_quoted_rows(delimiter, column_count, repeat_count, read_content):
    x = np.random.default_rng(0).normal(size=(12, column_count)).round(2)
    note = 'it\'s a "b", c; d | e\n' * repeat_count
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writerow(["note", *(f"f{index}" for index in range(column_count))])
    writer.writerows([note, *row] for row in x.tolist())
    assert_array_equal(read_content(text.getvalue(), drop="note", target=None).x, x)


@pytest.mark.parametrize("row_ends", [("", ","), (",", "")])
def test_inconsistent_trailing_delimiter(row_ends, read_content):
    rows = f"1.5,p{row_ends[0]}\n2.5,q{row_ends[0]}\n" * 3
    table = read_content(f"a,y\n{rows}3.5,p{row_ends[1]}\n{rows}")
    assert table.x[:, 0].tolist() == [1.5, 2.5] * 3 + [3.5] + [1.5, 2.5] * 3


def test_unmatched_quote_in_title_line(read_content):
    rows = 'a,y\n1.5,p\n2.5,"q"\n3.5,p\n4.5,q\n'
    assert read_content('Nails of 5" and "more\n' + rows).total_row_count == 4
    with pytest.raises(InputError, match=r"line 1 .*unmatched quote"):
        read_content('"Nails\n' + rows, quote="double")
    assert read_content('"Nails\n' + rows, skip=1).total_row_count == 4
