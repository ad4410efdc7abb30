"""`read_like` encodes a new file with the schema of the training file."""

import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from swarmfit.data.read import ReadOptions, read_like
from swarmfit.errors import InputError

TRAINING_CONTENT = "id,size,colour,code,label\n1,1.5,red,7,a\n2,2.5,blue,8,b\n3,3.5,red,7,b\n"


@pytest.fixture
def read_with_schema(read_content, write_file):
    """Read `content` with the schema that is inferred from `training_content`."""

    def read_with_schema(content, training_content=TRAINING_CONTENT, **options):
        schema = read_content(
            training_content, categorical=["code"] * ("code" in training_content)
        ).schema
        return read_like(write_file(content), schema, ReadOptions(**options))

    return read_with_schema


@pytest.mark.parametrize(
    ("content", "expected_y"),
    [
        ("label,code,colour,size\nb,8,red,4.5\n", [1]),
        ("Size ,remark,COLOUR,code\n4.5,fine, Red,8.0\n", None),
        ("size;colour;code;label\n4,5;red;8;\n", [-1]),
        ("9,4.5,red,8,b\n", [1]),
        ("9,4.5,red,8\n", None),
        ("4.5,red,8\n", None),
        ("4.5 red 8", None),
    ],
)
def test_columns_are_matched_by_name_or_index(content, expected_y, read_with_schema):
    table = read_with_schema(content)
    assert table.x.tolist() == [[4.5, 0, 1, 0, 1]]
    assert (None if table.y is None else table.y.tolist()) == expected_y


def test_missing_values_and_unseen_categories(read_with_schema):
    table = read_with_schema("size,colour,code\n,green,7\n,,9\n")
    assert_array_equal(table.x, [[nan, 0, 0, 1, 0], [nan, 0, 0, 0, 0]])
    assert table.missing_cell_count == 5
    assert "'green'" in table.notes[0]


def test_unseen_classes_are_appended(read_with_schema):
    table = read_with_schema("size,colour,code,label\n1,red,7,new\n1,red,7,B\n1,red,7,\n")
    assert (table.schema.classes, table.y.tolist()) == (["a", "b", "new"], [2, 1, -1])
    assert "not in the training data" in table.notes[0]


def test_target_none_skips_target_column(read_with_schema):
    assert (
        read_with_schema("x,y\n1,to do\n", "x,y\n1.5,0.1\n2.5,0.2\n3.5,0.4\n", target=None).y
        is None
    )


def test_file_with_header_matches_headerless_schema(read_with_schema):
    assert read_with_schema("a,b\n5,6\n", "1.5,2.5,x\n3.5,0.5,y\n").x.tolist() == [[5, 6]]


def test_label_equal_to_column_name_does_not_imply_header(read_with_schema):
    assert read_with_schema("5,6,a\n7,8,b\n", "a,b,y\n0.5,1.5,a\n1.5,2.5,b\n").y.tolist() == [0, 1]


def test_percent_column_requires_percent_sign(read_with_schema):
    training_content = "rate,y\n5%,a\n12.5%,b\n"
    assert read_with_schema("rate\n7%\n", training_content).x.tolist() == [[7]]
    with pytest.raises(InputError, match="is not a number in %"):
        read_with_schema("rate\n0.07\n", training_content)


def test_numeric_column_names_are_matched(read_with_schema):
    training_content = "0,1,2,label\n1.5,2.5,3.5,x\n3.5,0.5,1.5,y\n"
    assert read_with_schema("2,0,1\n7,5,6\n", training_content).x.tolist() == [[5, 6, 7]]


def test_schema_resolves_ambiguous_decimal_mark_and_date_order(read_with_schema):
    training_content = "size;when;y\n1,5;13/01/1970;a\n2,5;14/01/1970;b\n"
    assert read_with_schema("size;when\n1,234;01/02/1970\n", training_content).x.tolist() == [
        [1.234, 31]
    ]
    assert read_with_schema("size,when\n1.234,1970-01-02\n", training_content).x.tolist() == [
        [1.234, 1]
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("size,color,code\n1,red,7\n", "missing the feature columns 'colour'.*Did you mean color"),
        ("size,colour,code\nlarge,red,7\n", "Row 1 below the header, column 'size'"),
        ("size,colour,code\n4 cm,red,7\n", "'4 cm' is not a number"),
        ('size,colour,code\n"1,234",red,7\n', "dataset.decimal"),
        ("size,colour,code\n", "no rows"),
        ("4.5,red\n", "Cannot match"),
        ("4.5,red,8,a\n", "Cannot match"),
    ],
)
def test_incompatible_file_raises(content, message, read_with_schema):
    with pytest.raises(InputError, match=message):
        read_with_schema(content)
