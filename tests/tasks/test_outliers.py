"""Runs on tables with outliers, counts and heavy tails."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn import metrics

import swarmfit
from swarmfit.cli.train import main

parametrize_methods = pytest.mark.parametrize("method", ["method=fnn_pso", "method=fnn_adam"])
TABLE_OVERRIDE = "dataset.path=table.csv"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def fit_table(train):
    """Train on `x` and `y`, and return the run with the contents of its `predictions.csv`."""

    def train_on_table(x, y, *arguments):
        write_table(x, y)
        task = "regression" if y.dtype.kind in "fi" else "classification"
        overrides = f"task={task}", "baselines=false", "report=false", "trials=3"
        run = train(TABLE_OVERRIDE, *overrides, *arguments, quick=False)
        return run, pd.read_csv(run.directory / "predictions.csv")

    return train_on_table


def write_table(x, y):
    pd.DataFrame(x).add_prefix("f").assign(y=y).to_csv("table.csv", index=False)


def get_remarks(run):
    return " ".join(run.results["remarks"])


@parametrize_methods
def test_feature_outliers_on_the_trend_are_fitted(fit_table, rng, method):
    area = np.r_[rng.uniform(50, 200, 285), rng.uniform(4000, 9000, 15)]
    run, _ = fit_table(area[:, None], 2.5 * area + rng.normal(0, 15, 300), method)
    assert min(run.scores["r2"]) > 0.98 and "compressed: 15 in 'f0'" in get_remarks(run)


@parametrize_methods
@pytest.mark.parametrize("outlier_mean", [50_000, -50_000])
def test_target_outliers_predictable_from_a_feature_are_fitted(
    fit_table, rng, method, outlier_mean
):
    x, is_marked = rng.normal(size=1000), rng.permutation(1000) < 30
    y = np.where(is_marked, outlier_mean + 2000 * rng.normal(size=1000), 100 + 10 * x)
    run, predictions = fit_table(np.c_[x, is_marked], y, method)
    assert np.median(predictions.prediction[is_marked]) == pytest.approx(outlier_mean, rel=0.05)
    assert metrics.r2_score(y[~is_marked], predictions.prediction[~is_marked]) > 0.98
    assert "Outliers in the target 'y': 30" in get_remarks(run)


@pytest.mark.parametrize("code", [999999999, -9999, 1e45, 1.7e308])
@pytest.mark.parametrize("is_regression", [True, False])
def test_missing_code_in_feature_does_not_degrade_other_rows(fit_table, rng, code, is_regression):
    x = rng.normal(size=(400, 3))
    score, is_clean = x[:, 0] + x[:, 1] / 2, ~np.isin(np.arange(400), [5, 150, 300])
    x[~is_clean, 0] = code
    y = score if is_regression else np.where(score > 0, "p", "q")
    run, predictions = fit_table(x, y, "pso.iterations=300")
    is_scored = is_clean & predictions.held_out
    metric = metrics.r2_score if is_regression else metrics.accuracy_score
    assert metric(
        y[is_scored], predictions.prediction[is_scored]
    ) > 0.97 and "3 in 'f0'" in get_remarks(run)
    assert not is_regression or predictions.prediction.abs().max() < 25 * score.std()


@pytest.mark.parametrize("code", [999999999, -9999])
def test_missing_code_only_in_held_out_rows_is_imputed(fit_table, rng, code):
    x = rng.normal(size=(400, 3))
    y = x[:, 0] + x[:, 1] / 2
    x[[5, 150, 300], 0] = code
    run, _ = fit_table(x, y, "pso.iterations=300")
    roles = pd.read_csv(run.directory / "splits.csv").trial_2[[5, 150, 300]]
    assert (roles == "test").all() and min(run.scores["r2"]) > 0.95
    assert f"treated as missing in 1 of 3 trials: {code}." in get_remarks(run)
    assert abs(swarmfit.load(run.directory).predict([[code, 0, 0]])) < 2


def test_dataset_missing_values_are_equivalent_to_empty_cells(train, rng):
    x = rng.normal(size=(200, 2))
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "kind": ["p", "q"] * 100, "y": x.sum(1)})
    table.loc[::20, "a"] = table.loc[3::20, "y"] = table.loc[7::20, "kind"] = np.nan
    table.to_csv("table.csv", index=False)
    coded = table.fillna({"a": -9999, "y": 9999.5, "kind": "unknown"})
    coded.to_csv("coded.csv", index=False)
    expected = train(TABLE_OVERRIDE)
    actual = train("dataset.path=coded.csv", "dataset.missing=[-9999,9999.5,unknown]")
    assert actual.scores == expected.scores
    expected_predictions = swarmfit.load(expected.directory).predict(table)
    for source in coded, "coded.csv":
        assert swarmfit.load(actual.directory).predict(source) == pytest.approx(
            expected_predictions
        )


@pytest.mark.parametrize("code", [999999999, -9999, 9999.5])
@pytest.mark.parametrize("is_count", [False, True])
def test_missing_code_in_target_is_scored_and_does_not_degrade_other_rows(
    fit_table, rng, code, is_count
):
    x, is_code = rng.normal(size=(600, 2)), np.arange(600) % 50 == 0
    mean = np.exp(x[:, 0] / 2 + 1) if is_count else x[:, 0]
    y = np.where(is_code, code, rng.poisson(mean) if is_count else mean)
    run, predictions = fit_table(x, y)
    assert metrics.r2_score(mean, predictions.prediction) > (0.9 if is_count else 0.98)
    splits = pd.read_csv(run.directory / "splits.csv")
    assert splits.trial_0.notna().all() and (splits.trial_0 == "test").sum() == 180


@parametrize_methods
def test_predictions_far_outside_the_training_range_are_monotone(fit_table, rng, method):
    x = rng.uniform(0, 10, (200, 1))
    run, _ = fit_table(x, 3 * x[:, 0] + rng.normal(size=200), method)
    predicted = swarmfit.load(run.directory).predict([[10], [20], [40], [100], [1000], [1e9]])
    assert (np.diff(predicted) > 0).all() and predicted[2] > 75 and predicted[-1] < 200


@parametrize_methods
def test_predictions_preserve_sum_of_heavy_tailed_target(fit_table, rng, method):
    x = rng.normal(size=(1000, 2))
    y = np.exp(5 + x[:, 0] / 2 + 1.4 * rng.normal(size=1000))
    run, predictions = fit_table(x, y, method, "baselines=true")
    assert predictions.prediction.sum() / y.sum() == pytest.approx(1, abs=0.1)
    assert "Poisson" in get_remarks(run)
    assert run.results["baselines"]["linear"]["r2"]["mean"] > 0


@parametrize_methods
@pytest.mark.parametrize("batch_size", ["null", "128"])
def test_count_predictions_are_non_negative(fit_table, rng, method, batch_size):
    x = rng.normal(size=(600, 2))
    y = rng.poisson(rate := np.exp(0.2 + x[:, 0]))
    run, predictions = fit_table(
        x, y, method, f"pso.batch_size={batch_size}", f"adam.batch_size={batch_size}"
    )
    assert (
        predictions.prediction.min() > 0 and metrics.r2_score(rate, predictions.prediction) > 0.85
    )
    model = swarmfit.load(run.directory)
    assert model.predict(x).sum() / y.sum() == pytest.approx(1, abs=0.05)
    extremes = model.predict([[-1e9, 0], [1e9, 0]])
    assert extremes[0] >= 0 and extremes[1] < 100 * y.max()


def test_feature_outliers_do_not_stall_adam_with_poisson_loss(fit_table, rng):
    x = rng.normal(size=(3000, 6))
    y = rng.poisson(rate := np.exp(1 + x[:, 0]))
    x[:12] = 1e9 * rng.choice([-1, 1], (12, 6))
    _, predictions = fit_table(x, y, "method=fnn_adam", "adam.iterations=1000", "adam.penalty=0.1")
    assert metrics.r2_score(rate[12:], predictions.prediction[12:]) > 0.9


def test_log_target_and_loss_override_the_poisson_loss(train, rng):
    x = rng.normal(size=(400, 2))
    write_table(x, y := np.exp(3 * x[:, 0] + rng.normal(size=400) / 5))
    for override in "log_target=false", "loss=squared_error":
        assert "log" not in get_remarks(train(TABLE_OVERRIDE, override))
    run = train(TABLE_OVERRIDE, "log_target=true", "pso.iterations=300", "trials=1")
    predictions = pd.read_csv(run.directory / "predictions.csv")
    assert np.median(abs(predictions.prediction / y - 1)) < 0.25 and "log scale" in get_remarks(run)
    expected = metrics.r2_score(
        y[predictions.held_out], predictions.prediction[predictions.held_out]
    )
    assert run.get_mean("r2") == pytest.approx(expected, 1e-3)
    with pytest.raises(SystemExit, match="log_target must be auto or false"):
        train(TABLE_OVERRIDE, "loss=poisson", "log_target=true")
    write_table(x, x[:, 0])
    with pytest.raises(SystemExit, match="loss=poisson requires every target to be >= 0"):
        train(TABLE_OVERRIDE, "loss=poisson")


@pytest.mark.parametrize(
    ("arguments", "expected_mae"),
    [
        (["method=fnn_adam"], [4.47272, 3.06531, 3.34979]),
        (["pso.batch_size=32", "pso.penalty=0"], [8.38808, 6.73846, 7.2311]),
    ],
)
def test_format_2_run_resumes_with_format_2_preprocessing(
    train, load_run, rng, arguments, expected_mae
):
    """`expected_mae` was measured with format 2, which imputes outliers and log-transforms y."""
    x = rng.normal(size=(200, 2))
    y = np.exp(2 * x[:, 0])
    x[::50, 0], y[7::50] = 1e6, -9999
    write_table(x, y)
    run_directory = train(TABLE_OVERRIDE, *arguments).directory
    for name in "results.json", "last.ckpt":
        (run_directory / name).unlink()
    path = Path(run_directory, ".hydra/run.yaml")
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"format": 2}))
    main([f"resume={run_directory}"])
    assert load_run(run_directory).scores["mae"] == pytest.approx(expected_mae, rel=1e-3)
    model = swarmfit.load(run_directory)
    assert model.predict([[1e6, 0]]) == model.predict([[np.nan, 0]])
