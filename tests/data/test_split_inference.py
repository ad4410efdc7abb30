"""The inferred split depends on a table's values, not on its row order or column names."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn import datasets

from swarmfit.data.read import ReadOptions, read_table
from swarmfit.data.read.splitting import dependence
from swarmfit.data.read.splitting.format2 import Format2ReadOptions

SEEDS = range(5)
CLASSES = np.array(["p", "q"])


@pytest.fixture
def read_frame(read_content):
    return lambda frame, **options: read_content(frame.to_csv(index=False), **options)


def make_dates(days):
    return pd.Timestamp("2000-01-01") + pd.to_timedelta(days, "D")


def make_subjects(rng, name="unit", format_id=int, subject_count=60, repeat_count=5):
    """Return rows that are similar within each subject, with a random label for each subject."""
    subject = np.arange(subject_count).repeat(repeat_count)
    x = rng.normal(size=(subject_count, 3))[subject] + rng.normal(size=(len(subject), 3)) / 5
    labels = rng.permutation(np.resize(CLASSES, subject_count))[subject]
    frame = pd.DataFrame(x).add_prefix("f")
    return frame.assign(**{name: [*map(format_id, subject)]}, y=labels)


def make_lambs(rng):
    """Return subjects that are numbered in class order, and have no other similarity."""
    lamb, week = np.divmod(np.arange(144), 6)
    kg = 4 + week + rng.normal(size=144) / 2
    return pd.DataFrame({"lamb": lamb + 1, "week": week, "kg": kg, "y": CLASSES[lamb // 12]})


def make_effects(rng, name, levels, row_count=300, effect=15):
    """Return a table whose target depends on one category and one number."""
    level, hours = rng.integers(len(levels), size=row_count), rng.uniform(0, 10, row_count)
    means = effect * rng.permutation(np.linspace(-1.7, 1.7, len(levels)))
    y = means[level] + hours + rng.normal(size=row_count)
    return pd.DataFrame({name: np.array(levels)[level], "hours": hours, "y": y})


def make_clinic(rng, name, year_count, has_age):
    days = np.sort(rng.integers(-365 * year_count, 0, 300))
    age = -days // 365
    is_ill = age / year_count + rng.normal(size=300) / 20 > 0.4
    frame = pd.DataFrame({name: make_dates(days), "a": age, "bmi": rng.normal(size=300)})
    return frame.drop(columns=[] if has_age else "a").assign(y=CLASSES[is_ill * 1])


def make_shops(rng, shop_effect=0, name="shop"):
    shop, month = np.divmod(np.arange(24 * 18), 18)
    sales = shop_effect * rng.normal(size=24)[shop] + 3 * rng.normal(size=18).cumsum()[month]
    return pd.DataFrame(
        {
            name: [f"shop {index}" for index in shop],
            "date": pd.date_range("2022-01-01", periods=18, freq="MS")[month],
            "promo": rng.random(len(shop)),
            "y": sales + rng.normal(size=len(shop)),
        }
    )


def make_series(rng, days):
    walk = rng.normal(size=len(days)).cumsum()
    return pd.DataFrame({"when": make_dates(days), "x": rng.normal(size=len(days)), "y": walk})


def make_measurement(rng, name, values, function):
    noise = rng.normal(size=len(values))
    return pd.DataFrame({name: values, "x": noise, "y": function(values, noise)})


def make_visits(rng):
    frame = make_subjects(rng)
    frame.insert(0, "date", make_dates(np.arange(300) % 15 * 7))
    return frame


def make_cancellations(rng):
    has_left = rng.random(300) < 0.3
    ended = make_dates(rng.integers(900, size=300)).where(has_left)
    return pd.DataFrame({"ended": ended, "x": rng.normal(size=300), "y": CLASSES[has_left * 1]})


def make_unlabelled_repeats(rng):
    frame = make_subjects(rng)
    return frame.assign(y=frame.y.where(np.arange(300) % 5 > 1))


def make_encoded_quantity(rng):
    benefit = rng.normal(150, 30, 1000).astype(int) * 3
    frame = pd.DataFrame({"benefit": benefit, "code": benefit % 7})
    return frame.assign(y=benefit + 50 * rng.normal(size=1000))


MONTHS = [f"month {letter}" for letter in "abcdefghijkl"]
TOWNS = [f"town {index}" for index in range(30)]
# For each table: its generator, the kind of split, and the columns that are not features.
TABLES = {
    "numbered subjects": (make_subjects, "group", ["unit"]),
    "text subjects": (lambda rng: make_subjects(rng, "k", "plot {}".format), "group", ["k"]),
    "sparse tags": (
        lambda rng: make_subjects(rng, "tag", lambda index: index**3 * 7919 % 99991),
        "group",
        ["tag"],
    ),
    "pairs": (lambda rng: make_subjects(rng, "k", "e{}".format, 150, 2), "group", ["k"]),
    "few small subjects": (
        lambda rng: make_subjects(rng, "k", "e{}".format, 12, 6),
        "group",
        ["k"],
    ),
    "large subjects": (lambda rng: make_subjects(rng, "k", "e{}".format, 30, 100), "group", ["k"]),
    "few patients": (lambda rng: make_subjects(rng, "patient", int, 8, 50), "group", ["patient"]),
    "sampled subjects": (lambda rng: make_subjects(rng, subject_count=3000), "group", ["unit"]),
    "subjects named like a quantity": (lambda rng: make_subjects(rng, "age"), "group", []),
    "unlabelled repeats": (make_unlabelled_repeats, "group", ["unit"]),
    "subjects of unequal size": (
        lambda rng: make_subjects(rng, subject_count=80, repeat_count=rng.geometric(0.25, 80)),
        "group",
        ["unit"],
    ),
    "a quantity that another feature encodes": (make_encoded_quantity, "random", []),
    "lambs": (make_lambs, "group", ["lamb"]),
    "lambs with dropouts": (
        lambda rng: make_lambs(rng).sample(120, random_state=rng),
        "group",
        ["lamb"],
    ),
    "weights of lambs": (
        lambda rng: make_lambs(rng)[["lamb", "week", "y", "kg"]],
        "group",
        ["lamb"],
    ),
    "products": (
        lambda rng: make_effects(rng, "product_id", range(100, 125)),
        "group",
        ["product_id"],
    ),
    "visits": (make_visits, "group", ["unit"]),
    "patients on one calendar": (lambda rng: make_shops(rng, 9, "patient"), "group", ["patient"]),
    "school subjects": (lambda rng: make_effects(rng, "subject", MONTHS[:6]), "random", []),
    "the only feature": (lambda rng: make_effects(rng, "town", TOWNS)[["town", "y"]], "random", []),
    "months": (lambda rng: make_effects(rng, "m", MONTHS, 120), "random", []),
    "towns with a weak effect": (
        lambda rng: make_effects(rng, "town", TOWNS, effect=1),
        "random",
        [],
    ),
    "towns with many rows": (lambda rng: make_effects(rng, "town", TOWNS, 3000), "random", []),
    "smooth function": (
        lambda rng: make_measurement(
            rng,
            "v",
            rng.integers(1, 60, 400),
            lambda values, noise: np.sin(values / 5) + noise / 50,
        ),
        "random",
        [],
    ),
    "threshold": (
        lambda rng: make_measurement(
            rng, "v", rng.integers(18, 70, 400), lambda values, _: CLASSES[values // 45]
        ),
        "random",
        [],
    ),
    "dose design": (
        lambda rng: make_measurement(
            rng, "dose", np.arange(144) // 6, lambda values, _: CLASSES[values // 12]
        ),
        "random",
        [],
    ),
    "birth dates": (lambda rng: make_clinic(rng, "date_of_birth", 5, False), "random", []),
    "dates with an age": (lambda rng: make_clinic(rng, "hired", 8, True), "random", []),
    "dates over decades": (lambda rng: make_clinic(rng, "built", 60, False), "random", []),
    "dates of some rows": (make_cancellations, "random", []),
    "shops": (make_shops, "time", []),
    "shops that differ": (lambda rng: make_shops(rng, 20), "time", []),
    "business days": (
        lambda rng: make_series(rng, np.flatnonzero(np.arange(420) % 7 < 5)),
        "time",
        [],
    ),
    "event log": (lambda rng: make_series(rng, np.sort(rng.integers(700, size=300))), "time", []),
    "events over decades": (
        lambda rng: make_series(rng, np.sort(rng.integers(9000, size=300))),
        "time",
        [],
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_split_kind_and_schema_are_independent_of_row_order(name, read_frame):
    make_table, expected_kind, expected_ids = TABLES[name]
    for seed in SEEDS:
        frame = make_table(np.random.default_rng(seed))
        table, shuffled = map(read_frame, (frame, frame.sample(frac=1, random_state=seed)))
        expected_features = [column for column in frame.columns[:-1] if column not in expected_ids]
        assert table.split_constraint.kind == expected_kind, seed
        assert [column.name for column in table.schema.columns] == expected_features, seed
        assert shuffled.schema == table.schema
        for key in "kind", "reason", "alternatives":
            assert getattr(shuffled.split_constraint, key) == getattr(table.split_constraint, key)


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d/%m/%Y", "%d %b %Y", "%Y/%m/%d 08:00"])
def test_date_format_does_not_change_the_split(date_format, read_content):
    frame = make_series(np.random.default_rng(0), np.arange(100))
    constraint = read_content(frame.to_csv(index=False, date_format=date_format)).split_constraint
    assert constraint.kind == "time" and (np.diff(constraint.keys) > 0).all()


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "diabetes", "digits"])
def test_scikit_learn_tables_are_split_at_random(name, read_frame):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    table = read_frame(frame)
    assert table.split_constraint.kind == "random"
    assert table.schema == read_frame(frame, group=None, time=None).schema


@pytest.mark.parametrize("seed", SEEDS)
def test_independent_integer_columns_form_no_groups(seed, read_frame):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.lognormal(2, 2.5, 150), (80, 150))
    frame = pd.DataFrame(counts).add_prefix("gene").assign(y=rng.choice(CLASSES, 80))
    assert read_frame(frame).split_constraint.kind == "random"


def test_id_has_priority_over_per_subject_constant(read_frame):
    frame = make_subjects(np.random.default_rng(0))
    frame.insert(0, "income", (frame.groupby("unit").f0.transform("mean") * 9000).round())
    table = read_frame(frame)
    assert list(table.schema.ids) == ["unit"] and "income" in table.schema.feature_names


def test_dropped_columns_still_determine_the_split(read_frame):
    rng = np.random.default_rng(0)
    assert read_frame(make_subjects(rng), drop="unit").split_constraint.kind == "group"
    assert read_frame(make_shops(rng), drop="date").split_constraint.kind == "time"


def test_low_cardinality_subject_column_is_categorical(read_frame):
    table = read_frame(make_effects(np.random.default_rng(0), "subject", range(6)))
    assert table.schema.feature_names == [*(f"subject={code}" for code in range(6)), "hours"]
    assert table.split_constraint.alternatives == (
        "To test on unseen values of 'subject', set split.group=subject.",
    )


def test_categorical_option_prevents_group_split(read_frame):
    constraint = read_frame(
        make_subjects(np.random.default_rng(0)), categorical="unit"
    ).split_constraint
    assert constraint.reason == "random by row, because 'unit' is in dataset.categorical"
    assert "split.group=unit" in constraint.alternatives[0]


def test_reason_lists_only_auto_keys(read_frame):
    frame = make_subjects(np.random.default_rng(0))
    assert (
        read_frame(frame, group=None).split_constraint.reason
        == "random by row; no time column was detected"
    )
    assert read_frame(frame, group=None, time=None).split_constraint.reason == ""


def test_intraclass_correlation_matches_known_values():
    keys = np.array([0, 0, 1, 1, 2, 2.0])
    columns = np.array([[1, 2, 3, 4, 5, 6], [7, 7, 1, 1, 4, 4], [1, 6, 2, 5, 3, 4.0]])
    # Ranks 1 to 6 have variance 3.5; the variances within groups are 1/2, 0 and 35/6.
    result = dependence.measure_similarity(keys, columns, test_count=1)
    assert result.correlation == pytest.approx([6 / 7, 1, -2 / 3])
    assert not result.is_similar.any()  # Six rows are not significant.


@pytest.mark.parametrize(
    ("name", "expected_kind", "expected_features"),
    [
        ("birth dates", "time", ["date_of_birth", "bmi"]),
        ("school subjects", "group", ["hours"]),
        ("lambs", "random", ["lamb", "week", "kg"]),
        ("shops", "random", ["shop", "date", "promo"]),
    ],
)
def test_format_2_options_reproduce_format_2_split(
    name, expected_kind, expected_features, write_file
):
    frame = TABLES[name][0](np.random.default_rng(0)).assign(constant=7)
    options = Format2ReadOptions(target=-2, keep="constant")
    table = read_table(path := write_file(frame.to_csv(index=False)), options)
    assert table.split_constraint.kind == expected_kind
    assert [column.name for column in table.schema.columns] == expected_features
    assert_array_equal(read_table(path, ReadOptions(target=-2, keep="constant")).x[:, -1], 7)
