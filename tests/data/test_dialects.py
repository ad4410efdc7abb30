"""Each dialect gives the values of the reference file, or an error that names the cause."""

import csv
import gzip
import io
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from swarmfit.data.read import ReadOptions, read_like, read_table
from swarmfit.errors import InputError

REFERENCE = (
    "length,weight,colour,species\n"
    "5.1,1200,grün,setosa\n"
    "-4.25,,red,setosa\n"
    "6.3,78000,red,virginica\n"
    "5.8,900,grün,virginica\n"
)
EXPECTED_X = [[5.1, 1200, 1, 0], [-4.25, math.nan, 0, 1], [6.3, 78000, 0, 1], [5.8, 900, 1, 0]]
SEMICOLONS = REFERENCE.replace(",", ";")
DIALECTS = {
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1200", "1.200").replace("78", "78."),
    "thousands commas": REFERENCE.replace("1200", '"1,200"').replace("78000", '"78,000"'),
    "thousands spaces": REFERENCE.replace("1200", "1\u00a0200").replace("78", "78 "),
    "tabs": REFERENCE.replace(",", "\t"),
    "pipes": REFERENCE.replace(",", "|"),
    "runs of spaces": REFERENCE.replace(",,", ",?,").replace(",", "   "),
    "runs of tabs": REFERENCE.replace(",,", ",NA,").replace(",", "\t").replace("\tred", "\t\tred"),
    "comma and space": REFERENCE.replace(",", ", "),
    "all quoted": '"' + REFERENCE.replace(",", '","').replace("\n", '"\n"')[:-1],
    "BOM": REFERENCE.encode("utf-8-sig"),
    "UTF-16": REFERENCE.replace(",", "\t").encode("utf-16"),
    "cp1252": REFERENCE.encode("cp1252"),
    "decomposed accents": REFERENCE.replace("ü", "u\u0308", 1),
    "gzip": gzip.compress(REFERENCE.encode()),
    "CRLF": REFERENCE.replace("\n", "\r\n"),
    "CR": REFERENCE.replace("\n", "\r"),
    "mixed line ends": REFERENCE.replace("\n", "\r\n", 2),
    "no last line end": REFERENCE[:-1],
    "blank rows": "\n" + REFERENCE.replace("a\n", "a\n\n  \n", 1) + "\n\n",
    "rows of delimiters": REFERENCE + ",,,\n,,,\n",
    "title": "Plants, 2024\n\n" + REFERENCE,
    "padded titles": "Plants,,,\nRows:,4,,\n,,,\n" + REFERENCE,
    "comments": "# a comment\n" + REFERENCE,
    "numpy's header": "# " + REFERENCE,
    "sep line": "sep=;\n" + SEMICOLONS,
    "group names": "Size,,Looks,\n" + REFERENCE,
    "code fence": f"```csv\n{REFERENCE}```\n",
    "trailing delimiter": REFERENCE.replace("\n", ",\n"),
    "trailing delimiter on rows": REFERENCE.replace("a\n", "a,\n"),
    "totals": REFERENCE + "Total,80100,,\n",
    "Unicode minus": REFERENCE.replace("-", "\u2212"),
    "accounting negative": REFERENCE.replace("-4.25", "(4.25)"),
    "exponents": REFERENCE.replace("78000", "7.8E+04").replace("900", "9e2"),
    "currency": REFERENCE.replace("1200", "$1200")
    .replace("78000", "$78000")
    .replace("900", "$900"),
    "units": REFERENCE.replace("00,", "00 g,"),
    "label variants": REFERENCE.replace("setosa", "SETOSA ", 1).replace(
        "virginica", "virginica.", 1
    ),
}


@pytest.mark.parametrize("content", DIALECTS.values(), ids=DIALECTS)
def test_dialect_matches_reference_file(content, read_content, write_file):
    reference, table = read_content(REFERENCE), read_content(content)
    for actual in reference, table, read_like(write_file(content), table.schema):
        assert_array_equal(actual.x, EXPECTED_X)
        assert actual.y.tolist() == [0, 0, 1, 1]
        assert actual.schema.feature_names == ["length", "weight", "colour=grün", "colour=red"]
        assert (actual.missing_cell_count, actual.digest) == (1, reference.digest)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b,label\n", "no rows"),
        (
            REFERENCE.replace("6.3", "#DIV/0!"),
            r"Row 3 below the header, column 'length': '#DIV/0!'",
        ),
        (REFERENCE.replace("5.1", "12..5"), r"Row 1 below the header, column 'length': '12\.\.5'"),
        (REFERENCE.split("\n", 1)[1].replace("5.1", "#DIV/0!"), r"Row 1, column 'column_0'"),
        (REFERENCE.replace("6.3", "inf"), "Row 3.*'inf'"),
        (REFERENCE.replace("900", "900 kg"), "Row 4.*'900 kg' is not a number"),
        (REFERENCE.replace("virginica", "#REF!", 1), "Row 3.*'#REF!' is a spreadsheet error"),
        (REFERENCE.replace("species\n", "species\ncm,g,,\n"), "'cm' is not a number.*units"),
        (REFERENCE.replace("6.3,", ""), "Line 4 has 3 cells"),
        (REFERENCE.replace("6.3", "6,3"), "Line 4 has 5 cells"),
        (REFERENCE.replace("virginica", '"virginica', 1), "line 4.*quote"),
        ("a,y\n1,u\n2,v\n" * 3, "Row 3.*'a' is not a number"),
        ("a\ty\n1.200\tu\n560\tv\n", "dataset.decimal"),
        ("x\n1,5\n2,5\n3,5\n", "dataset.delimiter"),
        ('[{"a": 1}]', "Unsupported format"),
        (gzip.compress(REFERENCE.encode(), mtime=0)[:-12], "Cannot read"),
    ],
)
def test_invalid_file_error_names_the_cause(content, message, read_content):
    with pytest.raises(InputError, match=message):
        read_content(content)


@pytest.mark.parametrize(
    ("mark", "point_value", "comma_value"), [(",", 1234, 1.234), (".", 1.234, 1234)]
)
def test_ambiguous_decimal_mark_requires_option(mark, point_value, comma_value, read_content):
    content = f"a;label\n1{mark}234;x\n567;y\n"
    message = rf"{point_value} \(dataset.decimal=point\) or {comma_value} \(dataset.decimal=comma\)"
    with pytest.raises(InputError, match=message):
        read_content(content)
    assert read_content(content, decimal="point").x[0] == point_value
    assert read_content(content, decimal="comma").x[0] == comma_value


def test_first_row_with_missing_marker_is_data(read_content):
    table = read_content("?,1.5,a\n2,2.5,b\n3,3.5,a\n")
    assert_array_equal(table.x, [[math.nan, 1.5], [2, 2.5], [3, 3.5]])


@pytest.mark.parametrize(
    "header", ["0,1,2,3", "0,1,2,label", "2019,2020,2021,label", "4nm,5nm,6nm,label"]
)
def test_numeric_header_is_detected(header, read_content):
    table = read_content(f"{header}\n" + "0.5,1.5,2.5,0\n1.5,0.5,3.5,1\n" * 2)
    assert table.schema.feature_names == header.split(",")[:3]
    assert table.total_row_count == 4


def test_pandas_default_header_above_integers(read_content):
    values = np.random.default_rng(0).integers(0, 100, (50, 4))
    content = "\n".join(",".join(map(str, row)) for row in [range(4), *values])
    assert_array_equal(read_content(content, target=None).x, values)


def test_ambiguous_header_requires_option(read_content):
    content = "0,1,2\n1,1,3\n0,2,2\n"
    with pytest.raises(InputError, match=r"dataset\.header"):
        read_content(content)
    assert (
        read_content(content, header=True).total_row_count,
        read_content(content, header=False).total_row_count,
    ) == (2, 3)


@pytest.mark.parametrize("header", ["", "shape,colour,label\n", "shape,colour,a\n"])
def test_header_detection_in_text_only_table(header, read_content):
    assert read_content(header + "round,red,a\nflat,red,b\nround,blue,a\n" * 4).x.shape == (12, 4)


@pytest.mark.parametrize("header", [",a,b,label", "Unnamed: 0,a,b,label", "a,b,label"])
def test_index_column_is_dropped(header, read_content):
    table = read_content(f"{header}\n7,0.5,1,x\n2,1.5,1,y\n40,2.5,3,x\n")
    assert table.schema.feature_names == ["a", "b"]


@pytest.mark.parametrize(
    ("late_text", "expected"), [("1.5", 1.5), ("1,5", 1.5), ("n/a", math.nan), ("1e3", 1000)]
)
def test_non_integer_cell_after_sampled_rows(late_text, expected, read_content):
    table = read_content("a\tlabel\n" + "1\tx\n2\ty\n" * 25_000 + f"{late_text}\tz\n")
    assert_array_equal(table.x[-3:, 0], [1, 2, expected])
    assert table.schema.classes == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("late_text", "expected_values"),
    [
        ("\n \n,\n3,x\n,", [3]),
        ("?,x\n3,x", [math.nan, 3]),
        ('3,"x\n"\n4,y', [3, 4]),
        ('3, "x"', [3]),
        ("3,x\r4,y", [3, 4]),
        ("3,x,\n  NA ,y", [3, math.nan]),
        ("3,x\xa0".encode("cp1252"), [3]),
    ],
)
def test_irregular_formatting_after_sampled_rows(late_text, expected_values, read_content):
    late_text = late_text.encode() if isinstance(late_text, str) else late_text
    table = read_content(b"a,label\n" + b"1,x\n2,y\n" * 110 + late_text + b"\n1,x\n")
    assert_array_equal(table.x[:, 0], [1, 2] * 110 + expected_values + [1])
    assert table.schema.classes == ["x", "y"]


@pytest.mark.parametrize(
    ("delimiter", "late_text", "message"),
    [
        (",", "3,x", "Line 302 has 2 cells"),
        (" ", "3  x", "Line 302 has 2 cells"),
        (",", '3,4,"x', "line 302.*quote"),
        (",", "3,1e999,x", "Row 301.*'inf' is not finite"),
        (";", "3;1.234;x", "dataset.decimal"),
    ],
)
def test_invalid_row_after_sampled_rows_raises(delimiter, late_text, message, read_content):
    content = ("a,b,label\n" + "1,5,x\n2,6,y\n" * 150).replace(",", delimiter)
    with pytest.raises(InputError, match=message):
        read_content(f"{content}{late_text}\n" + "1,5,x\n".replace(",", delimiter))


def test_many_short_rows_over_several_blocks(read_content):
    table = read_content("a,label\n" + "1,x\n\n2,y\n" * 30_000 + "3,z")
    assert_array_equal(table.x[:, 0], [1, 2] * 30_000 + [3])
    assert_array_equal(table.y, table.x[:, 0] - 1)


def test_invalid_cell_in_last_row_reports_row_number(read_content):
    with pytest.raises(InputError, match="Row 50001 below the header, column 'a'"):
        read_content("a,label\n" + "1,x\n2,y\n" * 25_000 + "#DIV/0!,x\n")


def test_path_with_spaces_brackets_and_accents(write_file):
    write_file("a,label\n7,x\n8,y\n", "café 1.csv")
    assert read_table(write_file("a,label\n1,x\n2,y\n", "café [1].csv")).x.tolist() == [[1], [2]]


def test_sql_and_markup_are_read_literally(read_content):
    labels = ["$a_b$", "'); DROP", "<script>", "=1+1", "[bold]"]
    table = read_content(
        '"a\'); --",label\n' + "".join(f"{index}.5,{label}\n" for index, label in enumerate(labels))
    )
    assert sorted(table.schema.classes) == labels
    assert table.schema.feature_names == ["a'); --"]


def test_digest_depends_on_values_order_and_labels(read_content):
    rows = ["1.5,2,x", "3.5,4,y"]
    files = [
        rows,
        rows[::-1],
        ["-1.5,-2,x", rows[1]],
        ["1.5,2,y", "3.5,4,x"],
        ["2,1.5,x", "4,3.5,y"],
    ]
    assert len({read_content("\n".join(["a,b,label", *rows])).digest for rows in files}) == len(
        files
    )


@settings(max_examples=60)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=50),
    st.sampled_from(["%r", "%.18e", "%.3f", "%.17g", "%+.6E", "%.20f"]),
    st.integers(0, 99),
)
def test_parsed_numbers_equal_python_float(tmp_path_factory, edge_values, number_format, seed):
    rng = np.random.default_rng(seed)
    random_values = rng.normal(size=2000) * 10.0 ** rng.integers(-8, 18, 2000)
    cells = [
        number_format % value
        for value in [0.5, *random_values.tolist(), *edge_values]
        if abs(value) < 1e308
    ]
    (path := tmp_path_factory.getbasetemp() / "numbers.csv").write_text("\n".join(cells))
    assert read_table(path, ReadOptions(target=None)).x[:, 0].tolist() == list(map(float, cells))


@pytest.mark.parametrize(
    "cell", ["1.2.3", "1-2", "+", "1e", "e-05", "1e+0x", "1 2", "1_0", "é1", "0x1F"]
)
def test_malformed_number_raises(cell, read_content):
    with pytest.raises(InputError, match=r"Row 301.*is not a number"):
        read_content("a,label\n" + "1.5,x\n2.5,y\n" * 150 + f"{cell},x\n")


@settings(max_examples=150)
@given(st.data())
def test_random_tables_in_random_dialects(tmp_path_factory, data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    row_count, column_count = data.draw(st.integers(12, 60)), data.draw(st.integers(1, 5))
    x = (rng.normal(size=(row_count, column_count)) * draw_choice(1, 1000)).round(
        draw_choice(1, 4, 15)
    )
    x[rng.random(x.shape) < draw_choice(0, 0.1)] = np.nan
    class_names = draw_choice(
        ["a", "b"],
        ["Müller", "x y"],
        ["it's", "a long phrase"],
        ['5" nail', "a, b; c"],
        ["0", "1"],
        ["-1", "1"],
    )
    colours, y = rng.permuted([np.arange(row_count) % 2] * 2, axis=1)

    delimiter, decimal_mark = draw_choice(",", ";", "\t", "|", " "), draw_choice(".", ",")
    missing_marker = (
        draw_choice("?", "NA") if delimiter == " " else draw_choice("", "?", "NA", "NaN")
    )
    cells = [
        [
            missing_marker if math.isnan(value) else repr(value).replace(".", decimal_mark)
            for value in values
        ]
        + [["blue", "red"][colour], class_names[label]]
        for values, colour, label in zip(x.tolist(), colours, y, strict=True)
    ]
    header = draw_choice([], [[*(f"f{index}" for index in range(column_count)), "colour", "label"]])
    text = io.StringIO()
    text.write(draw_choice("", "Measurements\n\n") if header else "")
    quoting, line_end = (
        draw_choice(csv.QUOTE_MINIMAL, csv.QUOTE_ALL),
        draw_choice("\n", "\r\n", "\r"),
    )
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=line_end).writerows(
        header + cells
    )
    content = (text.getvalue() + draw_choice("", "\n")).encode(
        draw_choice("utf-8", "utf-8-sig", "utf-16", "cp1252")
    )
    path = tmp_path_factory.getbasetemp() / "random.csv"
    path.write_bytes(draw_choice(bytes, gzip.compress)(content))

    table = read_table(path)
    reread_table = read_like(path, table.schema)
    assert_array_equal(table.x, np.column_stack([x, colours == 0, colours == 1]))
    assert [table.schema.classes[code] for code in table.y] == [class_names[code] for code in y]
    assert reread_table.digest == table.digest
