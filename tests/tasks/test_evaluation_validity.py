"""Default runs on realistic tables give unbiased scores, and predictions that match input rows."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn import linear_model, metrics
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import swarmfit
from swarmfit.cli import predict
from swarmfit.cli.train import main
from swarmfit.data.preprocess import Target

TABLE_OVERRIDE = "dataset.path=table.csv"
LONG_TRAINING = ("pso.iterations=300", "adam.iterations=300")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def write_table(x, **columns):
    """Write features `f0`, `f1`, ... and then the named columns."""
    table = pd.DataFrame(x).add_prefix("f").assign(**columns)
    table.to_csv("table.csv", index=False)
    return table


def read_output(run, name="predictions.csv"):
    return pd.read_csv(run.directory / name)


def get_messages(run):
    return " ".join(run.results["remarks"] + run.results["warnings"] + run.results["notes"])


@pytest.mark.parametrize("outlier", [999999999, -9999, 1e45, 1.7e308])
def test_feature_outliers_do_not_reduce_classifier_accuracy(train, rng, outlier):
    x = rng.normal(size=(400, 3))
    score = x[:, 0] + x[:, 1] / 2
    x[[5, 150, 300], 0] = outlier
    write_table(x, y=np.where(score > 0, "p", "q"))
    run = train(TABLE_OVERRIDE, *LONG_TRAINING)
    assert min(run.scores["accuracy"]) > 0.95 and "3 in 'f0'" in get_messages(run)


def test_regression_extrapolates_linear_trend(train, rng):
    x = rng.uniform(0, 10, (200, 1))
    write_table(x, y=3 * x[:, 0] + rng.normal(size=200))
    predicted = swarmfit.load(train(TABLE_OVERRIDE, *LONG_TRAINING).directory).predict([[20], [40]])
    assert (predicted > [45, 75]).all()  # No training row is much above 30.


def test_clustering_overflow_error_names_value_and_column(train, rng):
    x = rng.normal(size=(50, 2))
    x[7, 1] = 1.7e308
    write_table(x, y=["p", "q"] * 25)
    with pytest.raises(SystemExit, match=r"1.7e\+308 in 'f1'"):
        train(TABLE_OVERRIDE, "method=kmeans")


def test_report_counts_trials_with_non_finite_scores(train, write_plants, monkeypatch):
    write_plants(target="yield")
    original, factors = Target.inverse_transform, torch.tensor([1, torch.nan, 1]).view(3, 1, 1)
    monkeypatch.setattr(
        Target, "inverse_transform", lambda self, values: original(self, values) * factors
    )
    run = train("dataset.path=plants.csv", "report=true")
    assert "1 of 3 trials failed" in (run.directory / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "format_id", "overrides"),
    [
        ("patient_id", int, []),
        ("subject", "S{}".format, ["split.folds=4"]),
        ("ward", int, ["split.group=ward"]),
        ("name", None, []),
        ("lamb", int, []),
        ("batch", "lot {}".format, ["split.folds=4"]),
    ],
)
def test_group_split_scores_random_subject_labels_at_chance(train, rng, name, format_id, overrides):
    subject = rng.permutation(np.arange(400) % 80)
    x = rng.normal(size=(80, 10))[subject] + rng.normal(size=(400, 10)) / 20
    if format_id:
        ids = [*map(format_id, subject)]
    else:
        repeat_index = pd.Series(subject).groupby(subject).cumcount()
        ids = [*map("R{}_{}".format, subject, repeat_index, strict=True)]
    write_table(x, **{name: ids}, y=rng.choice(["p", "q"], 80)[subject])
    run = train(TABLE_OVERRIDE, *LONG_TRAINING, "trials=8", *overrides)
    assert run.get_mean("accuracy") < 0.65 and name not in run.results["feature_names"]
    roles = read_output(run, "splits.csv").filter(like="trial")
    assert (roles.groupby(subject).nunique() == 1).all(axis=None)
    assert np.median(run.scores["penalty"]) >= 2  # The validation split is grouped too.
    if not overrides and format_id:
        assert train(TABLE_OVERRIDE, *LONG_TRAINING, "split.group=null").get_mean("accuracy") > 0.9


@pytest.mark.parametrize("overrides", [[], ["split.folds=3"]])
@pytest.mark.parametrize("order", ["ascending", "descending", "shuffled"])
def test_time_split_scores_autocorrelated_random_labels_at_chance(train, rng, overrides, order):
    indices = rng.permutation(1200) if order == "shuffled" else np.arange(1200)
    indices = indices[::-1] if order == "descending" else indices
    period, days = indices // 4, pd.date_range("2020-01-01", periods=600)[indices // 2]
    x = rng.normal(size=(300, 10))[period] + rng.normal(size=(1200, 10)) / 20
    write_table(x, day=days, y=rng.choice(["p", "q"], 300)[period])
    run = train(TABLE_OVERRIDE, *LONG_TRAINING, *overrides)
    assert run.get_mean("accuracy") < 0.65 and "later in 'day'" in get_messages(run)
    for _, roles in read_output(run, "splits.csv").filter(like="trial").items():
        assert days[roles == "train"].max() < days[roles == "test"].min()


@pytest.mark.parametrize("overrides", [[], ["split.folds=5"]])
def test_random_labels_score_at_chance_with_baseline_warning(train, rng, overrides, capsys):
    write_table(rng.normal(size=(400, 8)), y=rng.choice(["p", "q"], 400, p=[0.6, 0.4]))
    run = train(TABLE_OVERRIDE, *LONG_TRAINING, "trials=5", "report=true", *overrides)
    assert abs(run.get_mean("auc") - 0.5) < 0.08 and run.get_mean("log_loss") < 0.7
    for output in capsys.readouterr().out, (run.directory / "report.html").read_text():
        assert (
            "Not significantly better than majority class" in output
            and "logistic regression" in output.lower()
        )


def test_rows_sorted_by_birth_date_use_random_split(train, rng):
    age_days = np.sort(rng.integers(8000, 30000, 300))[::-1]
    dates = pd.Timestamp("2024-01-01") - pd.to_timedelta(age_days, "D")
    is_ill = age_days + 900 * rng.normal(size=300) > 16000
    write_table(age_days[:, None] // 365, since=dates, y=np.where(is_ill, "ill", "well"))
    run = train(TABLE_OVERRIDE, *LONG_TRAINING)
    assert run.results["split"]["kind"] == "random" and run.get_mean("accuracy") > 0.9


@pytest.mark.parametrize(("name", "level_count"), [("subject", 6), ("product_id", 25)])
def test_category_is_a_feature_by_default_or_with_suggested_overrides(
    train, rng, name, level_count
):
    level, x = rng.integers(level_count, size=300), rng.normal(size=(300, 1))
    write_table(x, **{name: level + 100}, y=10 * rng.normal(size=level_count)[level] + x[:, 0])
    run = train(TABLE_OVERRIDE, *LONG_TRAINING)
    if name == "product_id":
        assert run.results["split"]["kind"] == "group" and "dataset.keep" not in get_messages(run)
        suggested = run.results["remarks"][0].partition(", set ")[2].removesuffix(".").split()
        run = train(TABLE_OVERRIDE, *LONG_TRAINING, *suggested)
    assert run.results["split"]["kind"] == "random" and run.get_mean("r2") > 0.95


def test_constant_columns_in_dataset_keep_do_not_reduce_r2(train, rng):
    x = rng.normal(size=(100, 1))
    write_table(x, dose=7, site="north", y=x[:, 0])
    run = train(TABLE_OVERRIDE, *LONG_TRAINING, "dataset.keep=[dose,site]")
    assert run.results["feature_names"] == ["f0", "dose", "site=north"]
    assert run.get_mean("r2") > 0.98


def test_trials_cycle_through_stratified_folds(train):
    run = train("split.folds=3", "trials=5")
    is_test = read_output(run, "splits.csv").filter(like="trial") == "test"
    assert (is_test.iloc[:, :3].sum(axis=1) == 1).all() and is_test.trial_3.equals(is_test.trial_0)
    assert is_test.groupby(np.arange(150) // 50).sum().isin([16, 17]).all(axis=None)


@pytest.mark.parametrize("class_count", [2, 4])
def test_scores_and_baselines_match_sklearn(train, rng, class_count):
    x = rng.normal(size=(300, 4))
    y = (x[:, :class_count] + rng.normal(size=(300, class_count)) + np.arange(class_count)).argmax(
        1
    )
    write_table(x, y=[f"c{label}" for label in y])
    run = train(TABLE_OVERRIDE, *LONG_TRAINING, "trials=1", "squash=null")
    is_test = (read_output(run, "splits.csv").trial_0 == "test").to_numpy()
    probabilities = read_output(run).filter(like="probability").to_numpy()[is_test]
    reported_classes = [0] if class_count == 2 else range(class_count)  # The rarer of two classes.
    y_true = y[is_test]
    averaging = {"labels": reported_classes, "average": "macro", "zero_division": 0}
    expected = {
        "auc": np.mean(
            [
                metrics.roc_auc_score(y_true == label, probabilities[:, label])
                for label in reported_classes
            ]
        ),
        "average_precision": np.mean(
            [
                metrics.average_precision_score(y_true == label, probabilities[:, label])
                for label in reported_classes
            ]
        ),
        "log_loss": -np.log(probabilities[np.arange(len(y_true)), y_true]).mean(),
        "precision": metrics.precision_score(y_true, probabilities.argmax(1), **averaging),
        "recall": metrics.recall_score(y_true, probabilities.argmax(1), **averaging),
    }
    assert {name: run.get_mean(name) for name in expected} == pytest.approx(expected, 1e-4)

    constant, linear = run.results["baselines"].values()
    assert constant["accuracy"]["mean"] == pytest.approx(np.mean(y_true == class_count - 1))
    # A binary scikit-learn model has one output. Two outputs halve the effective penalty.
    inverse_penalty = 2 if class_count == 2 else 1
    reference = make_pipeline(StandardScaler(), linear_model.LogisticRegression(C=inverse_penalty))
    reference_loss = metrics.log_loss(
        y_true, reference.fit(x[~is_test], y[~is_test]).predict_proba(x[is_test])
    )
    assert linear["log_loss"]["mean"] == pytest.approx(reference_loss, abs=0.02)


@pytest.mark.parametrize("method", ["fnn_pso", "fnn_adam"])
def test_selected_penalty_increases_with_noise(train, rng, method):
    x = rng.normal(size=(150, 20))
    write_table(x, y=x[:, 0] + 3 * rng.normal(size=150))
    noise_penalties = train(TABLE_OVERRIDE, *LONG_TRAINING, f"method={method}").scores["penalty"]
    write_table(x[:, :1], y=np.sin(2 * x[:, 0]))
    signal_penalties = train(TABLE_OVERRIDE, *LONG_TRAINING, f"method={method}").scores["penalty"]
    assert max(signal_penalties) < 0.5 < min(noise_penalties)


def test_cost_matrix_loss_approaches_bayes_cost(train, rng):
    x = rng.normal(size=(900, 15))
    probability = 1 / (1 + np.exp(1 - 1.5 * x[:, 0]))
    is_positive = rng.random(900) < probability
    write_table(x, y=is_positive.astype(int))
    run = train(TABLE_OVERRIDE, "loss=[[0,1],[5,0]]", "pso.iterations=600", "trials=2")
    bayes_decision = probability > 1 / 6
    bayes_cost = np.mean(bayes_decision * ~is_positive + 5 * ~bayes_decision * is_positive)
    assert run.get_mean("cost") < bayes_cost + 0.08
    predictions = read_output(run)
    assert (predictions.prediction == (predictions.probability_1 > 1 / 6)).all()
    assert swarmfit.load(run.directory).predict(x).astype(int).mean() > 1.5 * is_positive.mean()


def test_f1_loss_improves_f1_for_rare_class(train, rng):
    x = rng.normal(size=(1500, 2))
    write_table(x, y=np.where(rng.random(1500) < 0.3 * (x[:, 0] > 1.1), "rare", "common"))
    default_run, f1_run = (
        train(TABLE_OVERRIDE, *LONG_TRAINING, f"loss={loss}") for loss in ("auto", "f1_macro")
    )
    assert default_run.get_mean("recall") < 0.15 and default_run.get_mean("auc") > 0.85
    assert "highest probability" in get_messages(default_run)
    assert f1_run.get_mean("f1_macro") > default_run.get_mean("f1_macro") + 0.08


def test_fine_tuning_is_selected_when_it_reduces_cost(train, rng):
    """Mislabelled outliers bias a linear model's probabilities, but not its optimal boundary."""
    x = rng.uniform(-1, 1, (600, 2))
    y = x[:, 0] > 0
    x[:30], y[:30] = [-6, 0], True
    write_table(x, y=y)
    run = train(
        TABLE_OVERRIDE, "loss=error_rate", "model.hidden=[]", "pso.iterations=1000", "scale=none"
    )
    linear_cost = run.results["baselines"]["linear"]["cost"]["mean"]
    assert run.scores["fine_tuned"] == [1] * 3 and run.get_mean("cost") < linear_cost - 0.03


@pytest.mark.parametrize("kind", ["patient", "day", "loss", "continuous"])
def test_hyperparameters_and_weights_are_independent_of_test_rows(train, rng, kind):
    x = rng.normal(size=(200, 3))
    columns = {"patient": np.arange(200) % 40, "day": pd.date_range("2020-01-01", periods=200)}
    y = np.exp(2 * x[:, 0]) if kind == "continuous" else np.where(x[:, 0] > x[:, 1] ** 2, "p", "q")
    table = write_table(x, **{name: columns[name] for name in columns if name == kind}, y=y)
    overrides = [TABLE_OVERRIDE, "trials=1", *["loss=f1_macro"] * (kind == "loss")]
    before = train(*overrides)
    is_test = read_output(before, "splits.csv").trial_0 == "test"
    table.loc[is_test, ["f0", "f1"]] = rng.normal(size=(is_test.sum(), 2)) * [1e6, 3]
    if kind in ("day", "continuous"):  # Otherwise the labels determine the split.
        table.loc[is_test, "y"] = "p" if kind == "day" else -5.5
    table.to_csv("table.csv", index=False)
    after = train(*overrides)
    assert before.scores != after.scores
    for name in ("penalty", "fine_tuned"):
        assert before.scores.get(name) == after.scores.get(name)
    states = (swarmfit.load(run.directory).state_dict() for run in (before, after))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fnn_pso", "kmeans"])
@pytest.mark.parametrize("extension", ["csv", "xlsx"])
def test_predictions_align_with_input_rows_including_blank_rows(
    train, rng, method, extension, capsysbinary
):
    x = rng.normal(size=(300, 2)) + 9 * (np.arange(300) % 2)[:, None]
    table = write_table(x, id=[f"{index:05}" for index in range(300)], y=["p", "q"] * 150)
    table = table.reindex(np.insert(np.arange(300), [0, 7, 280], -1)).reset_index(drop=True)
    getattr(table, "to_csv" if extension == "csv" else "to_excel")(f"t.{extension}", index=False)
    run = train(f"dataset.path=t.{extension}", f"method={method}", *LONG_TRAINING)
    capsysbinary.readouterr()
    predict.main([str(run.directory), f"t.{extension}"])
    for file in run.directory / "predictions.csv", io.BytesIO(capsysbinary.readouterr().out):
        predictions = pd.read_csv(file, dtype={"id": str})
        assert predictions.row.tolist() == [*range(1, 304)] and predictions.id.equals(table.id)
        assert (predictions.prediction == table.y).sum() == 300
    frame = table[["f0", "f1"]].reindex(range(305))
    assert (swarmfit.load(run.directory).predict(frame)[:303] == table.y).sum() == 300
    assert len(swarmfit.load(run.directory).predict(frame)) == 305


def test_target_is_inferred_by_name_and_clustering_keeps_numeric_last_column(train, rng):
    x = rng.normal(size=(80, 2))
    write_table(x, diagnosis=["B", "M"] * 40, area=rng.uniform(size=80))
    run = train(TABLE_OVERRIDE)
    assert run.results["target"] == "diagnosis" and "Inferred that 'diagnosis'" in get_messages(run)
    write_table(x, score=rng.integers(100, size=80))
    assert train(TABLE_OVERRIDE, "method=kmeans").results["feature_names"] == ["f0", "f1", "score"]


def test_leakage_warning_names_column_that_determines_target(train, rng):
    x, y = rng.normal(size=(200, 2)), rng.integers(2, size=200)
    write_table(x, alive=np.array(["no", "yes"])[y], sex=rng.choice(["f", "m"], 200), survived=y)
    (warning,) = train(TABLE_OVERRIDE).results["warnings"]
    assert warning.startswith("Possible target leakage: 'alive' determines 'survived'")
    write_table(x, cents=np.exp(x[:, 0]) + x[:, 1], price=(np.exp(x[:, 0]) + x[:, 1]) / 100)
    assert (
        train(TABLE_OVERRIDE).results["warnings"][0].startswith("Possible target leakage: 'cents'")
    )


def test_leakage_warning_names_column_filled_for_one_class(train, rng):
    churn = rng.random(300) < 0.3
    write_table(rng.normal(size=(300, 1)), exit_fee=np.where(churn, rng.random(300), None), y=churn)
    (warning,) = train(TABLE_OVERRIDE).results["warnings"]
    assert warning.startswith("Possible target leakage: 'exit_fee' determines 'y'")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dataset.path=plants.csv", "class_weight=balanced"], "class_weight must be null"),
        (["tune=pso", "method=fnn_adam"], "requires method=fnn_pso"),
        (["split.folds=1"], "split.folds must be"),
        (["split.folds=151"], "too few labelled rows"),
        (["split.folds=3", "split.shared=true"], "split.folds must be null"),
        (["dataset.path=plants.csv", "split.group=sol"], "split.group.*Did you mean soil"),
        (["dataset.path=plants.csv", "split.group=soil", "split.folds=3"], "too few groups"),
    ],
)
def test_invalid_config_fails_before_creating_run_directory(write_plants, arguments, message):
    write_plants(target="yield")
    with pytest.raises(SystemExit, match=message):
        main(arguments)
    assert not list(Path().rglob(".hydra"))


def test_tuned_adam_learning_rate_is_used_by_later_runs(train):
    search = ["tune=adam", "trials=2", "adam.iterations=20", "hydra.sweeper.n_trials=3"]
    main([*search, "hydra.sweep.dir=t"])
    Path("conf/dataset").mkdir(parents=True)
    tuned = yaml.safe_load(Path(shutil.copy("t/iris.yaml", "conf/dataset")).read_text())["adam"]
    adam_config = train("method=fnn_adam").results["config"]["adam"]
    assert adam_config["learning_rate"] == tuned["default"]["learning_rate"]


@pytest.mark.parametrize("key", ["split.group=ward", "split.time=ward", "split.stratify=false"])
def test_runs_after_tuning_hold_out_rows_excluded_from_search(train, rng, key):
    x = rng.normal(size=(120, 2))
    write_table(x, ward=rng.integers(10, size=120), y=np.where(x[:, 0] > 0, "p", "q"))
    search = ["tune=pso", "trials=1", "pso.iterations=5", "hydra.sweeper.n_trials=1"]
    main([TABLE_OVERRIDE, key, *search, "hydra.sweep.dir=search"])
    name, value = key.removeprefix("split.").split("=")
    saved = yaml.safe_load(Path("search/table.yaml").read_text())
    assert saved["split"][name] == yaml.safe_load(value)
    Path("conf/dataset").mkdir(parents=True)
    shutil.copy("search/table.yaml", "conf/dataset")
    is_in_search = pd.read_csv(next(Path("search").rglob("splits.csv"))).trial_0.notna()
    for protocol in "default", "paper":
        run = train("dataset=table", f"protocol={protocol}")
        assert (read_output(run, "splits.csv").trial_0 == "test").equals(~is_in_search)
