"""ARFF and KEEL files, and header and delimiter detection in text files."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from swarmfit.data.read import read_like, read_table
from swarmfit.errors import InputError

ARFF_CONTENT = """% Made-up stones
@RELATION 'some stones'

@attribute length NUMERIC
@attribute 'place found' {'Ayr, north', "Bath"}
% A code, though it looks like a number.
@attribute grade { 1, 2 }
@attribute\tkind\t{flat,'it\\'s round'}
@data
4.1,'Ayr, north',1,flat
% A comment among the rows
?,Bath,2,'it\\'s round'

5.3, 'Ayr, north', 2, flat
"""
KEEL_CONTENT = """@relation stones
@attribute Kind {0, 1}
@attribute Weight integer[1,90]
@attribute Length real [0.5, 9.0]
@inputs Weight, Length
@outputs Kind
@data
0, 12, 0.5
1, <null>, 9.0
1, 90, 2.25
"""


def test_arff_attributes_and_rows(read_content, write_file):
    table = read_content(ARFF_CONTENT)
    names = ["length", "place found=Ayr, north", "place found=Bath", "grade=1", "grade=2"]
    assert (table.schema.feature_names, table.schema.classes) == (names, ["flat", "it's round"])
    assert_array_equal(table.x, [[4.1, 1, 0, 1, 0], [math.nan, 0, 1, 0, 1], [5.3, 1, 0, 0, 1]])
    assert (
        read_like(write_file(ARFF_CONTENT.replace("\n", "\r\n")), table.schema).digest
        == table.digest
    )


def test_keel_outputs_select_the_target(read_content):
    table = read_content(KEEL_CONTENT)
    assert (table.schema.target, table.y.tolist()) == ("Kind", [0, 1, 1])
    assert_array_equal(table.x, [[12, 0.5], [math.nan, 9], [90, 2.25]])


def test_numeric_target_is_continuous_and_sparse_rows_use_defaults(read_content):
    table = read_content(
        "@relation r\n@attribute a real\n@attribute b {no,'yes sir'}\n@attribute y numeric\n@data\n"
        + "{0 1.5, 2 1}\n{1 'yes sir', 2 2}\n{}\n" * 3
    )
    assert (table.schema.task, table.y[:3].tolist()) == ("regression", [1, 2, 0])
    assert table.x[:3].tolist() == [[1.5, 1, 0], [0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (KEEL_CONTENT.replace("@data\n", ""), "@data"),
        (
            KEEL_CONTENT.replace("@outputs Kind", "@outputs Kind, Length"),
            "outputs 'Kind', 'Length'",
        ),
        (KEEL_CONTENT.replace("integer", "relational"), "Line 3"),
        (KEEL_CONTENT + "1, 4\n", "Line 11 has 2 cells"),
        (KEEL_CONTENT + "{7 1}\n", "Line 11 has the attribute index 7"),
        ("+1 1:0.41 2:0.12 3:0.5\n-1 1:0.22 3:0.7\n", "LIBSVM"),
        ("1 1:25 2:30\n2 1:15 2:45\n", "LIBSVM"),
        (b"MATLAB 5.0 MAT-file Platform: posix\0\1\2", "MATLAB"),
    ],
)
def test_invalid_file_error_names_the_cause(content, message, read_content):
    with pytest.raises(InputError, match=message):
        read_content(content)


SURVEY_ROWS = "agree,often,free\ndisagree,never,paid\nagree,never,paid\n" * 4


@pytest.mark.parametrize("second_row", ["I like it,I use it,Which plan", "d,d,d\n,,class"])
def test_second_header_row_raises(second_row, read_content):
    with pytest.raises(InputError, match="Line 2 looks like a second header row"):
        read_content(f"Q1,Q2,Q3\n{second_row}\n{SURVEY_ROWS}")
    assert read_content(f"Q1,Q2,Q3\n{second_row}\n{SURVEY_ROWS}", header=True).total_row_count > 12


@pytest.mark.parametrize("separator", ["---,---,---", "-,-,-", "==,==,====", ":--,--:,"])
@pytest.mark.parametrize("rows", [SURVEY_ROWS, "1.5,2,a\n2.5,1,b\n"])
def test_separator_row_is_skipped(separator, rows, read_content):
    assert (
        read_content(f"a,b,c\n{separator}\n{rows}").digest == read_content(f"a,b,c\n{rows}").digest
    )


@pytest.mark.parametrize("values", [[9299.91, 8277.69, 1177.77], [52000, 61000, 7400]])
def test_row_of_years_is_detected_as_header(values, read_content, write_workbook):
    rows = [
        ["region", 1979, 1986, 2000],
        *([f"R{index}", *np.roll(values, index)] for index in range(3)),
    ]
    text = "".join(",".join(map(str, row)) + "\n" for row in rows)
    for table in read_content(text), read_table(write_workbook(data=[["Output by year"], *rows])):
        assert (table.total_row_count, table.schema.target) == (3, "2000")


def test_row_of_years_above_years_is_data(read_content):
    assert (
        read_content(
            "1950,1972,2001\n1961,1990,1999\n1948,1985,2010\n", target=None
        ).total_row_count
        == 3
    )


@pytest.mark.parametrize("header", ["level\n", ""])
def test_single_column_with_decimal_commas(header, read_content):
    table = read_content(header + "4,32\n5,64\n1,16\n", decimal="comma", target=None)
    assert table.x.tolist() == [[4.32], [5.64], [1.16]]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("text", ["sat on a mat", "red; green", "2020-01-31 10:15", '"a\nb"'])
def test_delimiter_detection_ignores_characters_in_text_cells(delimiter, text, read_content):
    text = text.replace(delimiter, "")
    content = (
        "note,size\n"
        + f"{text},7\n{text.replace('a', 'o').replace('e', 'i').replace('31', '30')},9\n" * 4
    )
    table = read_content(content.replace(",", delimiter), target=None)
    assert [column.name for column in table.schema.columns] == ["note", "size"]


def test_single_quote_is_detected(read_content):
    table = read_content("length,town,kind\n" + "6.4,'Ayr, north','flat'\n3.8,Bath,'round'\n" * 4)
    assert (table.x.shape, table.schema.classes) == ((8, 3), ["flat", "round"])


def test_apostrophe_is_not_detected_as_quote(read_content):
    table = read_content("size,era,name\n" + "1.5,'80s,O'Neil\n2.5,'90s,\"Lee, A\"\n" * 4)
    assert table.schema.classes == ["Lee, A", "O'Neil"]


def test_unpaired_quote_is_read_as_text(read_content):
    words = ["cat", ",", "dog", '"', "sun", "sea", "sky", "oak"]
    content = "".join(
        f"{word} {index}.5 {index}.25 {9 - index}.75\n" for index, word in enumerate(words)
    )
    assert read_content(content, drop=0, target=None).x[3].tolist() == [3.5, 3.25, 6.75]
    assert (
        read_content(content.replace(" ", ";"), quote="none", drop=0, target=None).total_row_count
        == 8
    )


def test_default_target_is_last_non_empty_column(read_content):
    assert (
        read_content("a,b,kind,Column1,Column2\n3.5,4,flat,,\n5.5,3,round,,\n").schema.target
        == "kind"
    )
