"""Inference of the target, the task, IDs, and column types."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from swarmfit.data.read import ReadOptions
from swarmfit.data.table import Schema
from swarmfit.errors import InputError

ROW_COUNT = 120
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=ROW_COUNT).round(2)
LABELS = np.repeat(["a", "b"], ROW_COUNT // 2)
INDICES = np.arange(ROW_COUNT)


def build_csv(has_header=True, **columns):
    rows = [list(columns)] * has_header + list(zip(*columns.values(), strict=True))
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", INDICES),
        ("plant", INDICES + 1),
        ("plant", INDICES + 1001),
        ("plant", RNG.permutation(ROW_COUNT)),
        ("plant", np.r_[1, np.sort(RNG.choice(150, ROW_COUNT - 1, replace=False) + 2)]),
        ("PatientID", INDICES // 4 * 17),
        ("Sample code number", RNG.integers(10**6, 10**7, ROW_COUNT)),
        ("plant", [f"P-{row:04}" for row in INDICES]),
        ("ticket", [f"A/{row}" if row % 4 == 0 else row * 7 for row in INDICES]),
        (None, INDICES + 1),
    ],
)
def test_id_column_is_dropped(name, values, read_content):
    content = build_csv(name is not None, **{name or "": values}, size=NOISE, label=LABELS)
    table = read_content(content)
    assert_array_equal(table.x[:, 0], NOISE)
    assert table.x.shape == (ROW_COUNT, 1)
    assert any(f"Dropped {name or 'column_0'!r}: an ID" in note for note in table.notes)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("income", np.sort(RNG.choice(10**6, ROW_COUNT, replace=False))),
        ("founded", INDICES + 1900),
        ("age", INDICES),
        ("pressure", INDICES * 5),
        ("level", INDICES + 20),
        ("acid", RNG.choice(10**4, ROW_COUNT, replace=False)),
        ("index", INDICES / 8),
        (None, np.sort(RNG.choice(90_000, ROW_COUNT, replace=False))),
    ],
)
def test_unique_or_sorted_features_are_kept(name, values, read_content):
    table = read_content(
        build_csv(name is not None, **{name or "": values}, size=NOISE, label=LABELS)
    )
    assert_array_equal(table.x, np.column_stack([values, NOISE]))


def test_low_cardinality_id_is_categorical(read_content):
    table = read_content(build_csv(shop_id=INDICES % 2 + 7, label=LABELS))
    assert table.schema.feature_names == ["shop_id=7", "shop_id=8"]


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("y", NOISE, "regression"),
        ("y", RNG.integers(50, 900, ROW_COUNT) * 1000, "regression"),
        ("y", RNG.integers(18, 60, ROW_COUNT), "regression"),
        ("y", np.repeat(range(8), [10, 25, 35, 25, 14, 7, 3, 1]), "regression"),
        ("age", INDICES % 5 + 18, "regression"),
        ("y", INDICES % 3, "classification"),
        ("y", INDICES % 2 * 2 + 2, "classification"),
        ("y", INDICES % 4 * 100, "classification"),
        ("y", INDICES % 20 + 1, "classification"),
        ("class", INDICES % 30 * 7, "classification"),
    ],
)
def test_task_inference(name, values, task, read_content):
    table = read_content(build_csv(size=NOISE, **{name: values}))
    assert table.schema.task == task
    if task == "regression":
        assert (table.y.dtype, table.y.tolist()) == (np.float64, values.tolist())
    else:
        assert table.y.dtype == np.int64
        assert table.schema.classes == list(map(str, np.unique(values)))
        assert [int(table.schema.classes[code]) for code in table.y] == values.tolist()


def test_task_option_overrides_inference(read_content):
    assert (
        read_content(build_csv(size=NOISE, y=INDICES % 3), task="regression").y.dtype == np.float64
    )
    assert (
        len(
            read_content(build_csv(size=NOISE, y=INDICES / 2), task="classification").schema.classes
        )
        == ROW_COUNT
    )
    with pytest.raises(InputError, match="'a' is not a number"):
        read_content(build_csv(size=NOISE, y=LABELS), task="regression")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([""] * ROW_COUNT, "empty"),
        ([f"r{row}" for row in INDICES], "ID"),
        (["2024-01-31"] * ROW_COUNT, "dates"),
    ],
)
def test_invalid_target_raises(values, message, read_content):
    with pytest.raises(InputError, match=rf"{message}.*dataset\.target"):
        read_content(build_csv(size=NOISE, y=values))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["Setosa", "Setosa", "setosa ", "SETOSA", "other"], ["other", "Setosa"]),
        (["01", "02", "10"], ["01", "02", "10"]),
        (["1.0", "0.0", "1.0", "1"], ["0.0", "1.0"]),
        (["+", "-", "?"], ["+", "-"]),
        (["None", "Apnea", "NA"], ["Apnea", "None"]),
        (["EU", "NA", "AS"], ["AS", "EU", "NA"]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (list("abcdeABCDE"), list("ABCDEabcde")),
    ],
)
def test_class_names_keep_most_frequent_variant(labels, classes, read_content):
    assert (
        read_content(build_csv(size=NOISE[: 3 * len(labels)], y=labels * 3)).schema.classes
        == classes
    )


def test_match_case_distinguishes_labels(read_content):
    content = build_csv(size=NOISE[:4], y=["m", "M", "M", "f"])
    assert read_content(content).y.tolist() == [1, 1, 1, 0]
    assert read_content(content, match_case=True).schema.classes == ["M", "f", "m"]


def test_notes_report_dropped_columns_and_missing_labels(read_content):
    table = read_content(
        "same,none,size,tick,label\n7,,1.5,1,a\n7,,2.5,,a\n7,?,3.5,1,rare\n7,,4.5,,\n"
    )
    assert table.x.tolist() == [[1.5, 1], [2.5, 0], [3.5, 1], [4.5, 0]]
    assert table.y.tolist() == [0, 0, 1, -1]
    assert table.notes == [
        "1 row has no label.",
        "Classes with only one row: 'rare'.",
        "Dropped 'same': constant.",
        "Dropped 'none': empty.",
    ]


def test_constant_columns_in_dataset_keep_are_kept(read_content):
    content = build_csv(dose=[7] * ROW_COUNT, site=["north"] * ROW_COUNT, size=NOISE, label=LABELS)
    table = read_content(content, keep=["dose", "site"])
    assert table.schema.feature_names == ["dose", "site=north", "size"]
    assert (table.x[:, :2] == [7, 1]).all() and not table.notes


def test_ordinal_scale_is_categorical_and_typo_raises(read_content):
    children = np.array(["0", "1", "2", "3+"])[INDICES % 4]
    assert read_content(build_csv(children=children, label=LABELS)).schema.indicators == [True] * 4
    with pytest.raises(InputError, match=r"Row 120.*'l' is not a number"):
        read_content(build_csv(children=[*INDICES[1:] % 2, "l"], label=LABELS))


@pytest.mark.parametrize(
    "dates",
    [
        ["1970-01-31", "1970-02-03"],
        ["31/01/1970", "03/02/1970"],
        ["1/31/70", "2/3/70"],
        ["31.01.1970", "03.02.1970"],
        ["1970/01/31 00:00", "1970/02/03 12:00 AM"],
        ["31 Jan 1970", '"February 3, 1970"'],
        ["1970-01-31T00:00:00Z", "1970-02-03T02:00:00+02:00"],
    ],
)
def test_dates_are_encoded_as_days(dates, read_content):
    assert_allclose(read_content(build_csv(when=dates, label="ab")).x[:, 0], [30, 33])


def test_ambiguous_date_order_requires_option(read_content):
    content = build_csv(when=["01/02/1970", "02/02/1970"], label="ab")
    with pytest.raises(InputError, match=r"1970-02-01 \(dataset.dates=day_first\) or 1970-01-02"):
        read_content(content)
    assert read_content(content, dates="day_first").x[:, 0].tolist() == [31, 32]
    assert read_content(content, dates="month_first").x[:, 0].tolist() == [1, 32]
    with pytest.raises(InputError, match=r"Row 3.*not a date in the column's format"):
        read_content(build_csv(when=["13/01/1970", "14/01/1970", "01/15/1970"], label="aba"))


def test_columns_are_selected_by_name_or_index(read_content):
    content = build_csv(id=INDICES, label=LABELS, code=INDICES % 2, size=NOISE)
    for target in "label", "Label", 1, -3:
        assert read_content(content, target=target).schema.feature_names == ["code", "size"]
    assert read_content(content, drop="size", target=-1).schema.target == "code"
    table = read_content(content, target=None, drop=["label", -1], keep="id", categorical=2)
    assert table.schema.feature_names == ["id", "code=0", "code=1"]
    assert (table.y, table.schema.task, table.schema.target) == (None, None, None)
    with pytest.raises(InputError, match=r"dataset\.target.*Did you mean label"):
        read_content(content, target="lable")


def test_duplicate_column_names_get_suffixes(read_content):
    assert read_content("a,a,y\n1.5,2.5,u\n2.5,0.5,v\n").schema.feature_names == ["a", "a_2"]


def test_skip_and_delimiter_options(read_content):
    table = read_content("1:2:3\nsize:label\n1.5:a\n2.5:b\n", skip=1, delimiter=":")
    assert table.x.tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize(
    "option",
    [{"decimal": "coma"}, {"header": "yes"}, {"target": 1.5}, {"drop": [None]}, {"skip": -1},
     {"delimiter": "tabs"}, {"dates": "dmy"}, {"task": "clustering"}],
)  # fmt: skip
def test_invalid_option_error_names_the_key(option):
    with pytest.raises(InputError, match=next(iter(option))):
        ReadOptions(**option)


def test_schema_json_round_trip(read_content):
    content = "cost;when;colour;y\n1,5 €;13/01/2024;red;a\n2,5 €;14/01/2024;blue;b\n"
    schema = read_content(content).schema
    assert Schema.from_dict(json.loads(json.dumps(schema.to_dict()))) == schema
    assert schema.indicators == [False, False, True, True]
