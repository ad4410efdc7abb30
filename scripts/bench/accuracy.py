"""Scores and time of the default networks beside scikit-learn's stock models, on the same splits.

`--data DIRECTORY` holds the tables that docs/speed.md names. Every peer follows mean imputation and
standard scaling, and is fitted on the rows that our run's `splits.csv` gives it. Ours is a whole
run of the command line, less the baselines; the peers' trials share both cores too, in two
processes. Times are seconds per trial, without imports.
"""

import csv
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from runs import BUILTIN_DATASETS, run_training
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import r2_score, root_mean_squared_error
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import print_header, print_row, run_benchmarks, time_candidates

from swarmfit.data.builtin import read_builtin_dataset
from swarmfit.data.read import ReadOptions, read_table

TARGETS = {"credit": "default", "parkinsons": "status", "concrete": "strength", "bike_day": "cnt"}
TARGETS |= {"planets": "orbital_period", "housing": "median_house_value", "diamonds": "price"}
DROPPED_COLUMNS = {"titanic": ["alive"], "bike_day": ["casual", "reg", "runsum"]}
MLP_SETTINGS = {"hidden_layer_sizes": (20,), "max_iter": 1000}
PEERS = {
    "MLPClassifier": lambda seed: MLPClassifier(**MLP_SETTINGS, random_state=seed),
    "logistic": lambda seed: LogisticRegressionCV(cv=3, scoring="neg_log_loss"),
    "boosting": lambda seed: HistGradientBoostingClassifier(random_state=seed),
    "MLPRegressor": lambda seed: TransformedTargetRegressor(
        MLPRegressor(**MLP_SETTINGS, random_state=seed), transformer=StandardScaler()
    ),
}
SMALL_TABLES = [*BUILTIN_DATASETS, "wine", "ionosphere", "glass", "vehicle"]
SMALL_TABLES += ["credit", "wisc_bc_data", "titanic", "penguins", "telco", "parkinsons"]


def score_peer(peer, x, y, roles, seed):
    warnings.simplefilter("ignore")
    model = make_pipeline(SimpleImputer(), StandardScaler(), PEERS[peer](seed))
    model.fit(x[roles == "train"], y[roles == "train"])
    x, y = x[roles == "test"], y[roles == "test"]
    if y.dtype.kind == "f":
        predicted = model.predict(x)
        return {"rmse": root_mean_squared_error(y, predicted), "r2": r2_score(y, predicted)}
    probabilities = model.predict_proba(x).astype(float)
    true_class_probabilities = (probabilities * (y[:, None] == model.classes_)).sum(1).clip(1e-15)
    return {
        "accuracy": np.mean(model.classes_[probabilities.argmax(1)] == y),
        "log_loss": -np.log(true_class_probabilities).mean(),
    }


def compare_models(name, peers, metric_names, trial_count, options):
    """Return each model's mean of each metric, followed by its seconds per trial."""
    if name in BUILTIN_DATASETS:
        table, overrides = read_builtin_dataset(name), [f"dataset={name}"]
    else:
        path, target, drop = (
            next(options.data.rglob(f"{name}.csv")),
            TARGETS.get(name, "auto"),
            DROPPED_COLUMNS.get(name, []),
        )
        table = read_table(path, ReadOptions(target=target, drop=drop))
        overrides = [
            f"dataset.path={path}",
            f"dataset.target={target}",
            f"dataset.drop=[{','.join(drop)}]",
        ]
    overrides += [f"trials={trial_count}", f"seed={options.seed}", "baselines=false"]

    splits = []

    def read_splits(directory):
        with (directory / "splits.csv").open(encoding="utf-8") as file:
            splits[:] = np.array(list(csv.reader(file)))[1:, -trial_count:].T

    def score_method(method):
        return run_training(*overrides, f"method={method}", inspect_directory=read_splits).metrics

    def score_peer_trials(peer):
        x = table.x.astype("float32")
        fits = (
            delayed(score_peer)(peer, x, table.y, roles, trial)
            for trial, roles in enumerate(splits)
        )
        trial_scores = Parallel(2)(fits)
        return {
            metric: [trial_score[metric] for trial_score in trial_scores] for metric in metric_names
        }

    candidates = {method: partial(score_method, method) for method in ("fnn_pso", "fnn_adam")}
    candidates |= {peer: partial(score_peer_trials, peer) for peer in peers}
    seconds, results = time_candidates(candidates, round_count=1, warmup_count=0)
    return [
        [
            *(np.mean(results[name][0][metric]) for metric in metric_names),
            seconds[name] / trial_count,
        ]
        for name in candidates
    ]


def print_scores(name, means, metric_names):
    formats = {"accuracy": "{:.1%}", "rmse": "{:,.0f}"}
    cells = [
        [
            formats.get(metric, "{:.3f}").format(value)
            for metric, value in zip(metric_names, model_means, strict=False)
        ]
        for model_means in means
    ]
    print_row(name, *map(", ".join, cells), *(f"{seconds:.2f}" for seconds in means[:3, -1]))


def print_comparison(names, peers, metric_names, trial_count, options):
    for method in ("fnn_pso", "fnn_adam"):  # Load the kernels, and start the peers' processes.
        run_training(
            f"method={method}", "pso.iterations=2", "adam.iterations=2", "adam.batch_size=9"
        )
    x, y, roles = np.eye(8), np.arange(8) % 2, np.repeat(["train", "test"], 4)
    Parallel(2)(delayed(score_peer)("MLPClassifier", x, y, roles, 0) for _ in range(8))

    models, results = ["`fnn_pso`", "`fnn_adam`", *peers], []
    print_header(", ".join(metric_names), *models, *(f"{model}, s" for model in models[:3]))
    for name in names:
        results.append(np.array(compare_models(name, peers, metric_names, trial_count, options)))
        print_scores(name, results[-1], metric_names)
    print_scores("Mean", np.mean(results, 0), metric_names)


def benchmark_small(options):
    """Small classification tables"""
    peers = ["MLPClassifier", "logistic", "boosting"]
    print_comparison(SMALL_TABLES, peers, ["accuracy", "log_loss"], options.trials, options)


def benchmark_regression(options):
    """Small regression tables"""
    names = ["concrete", "insurance", "planets", "bike_day"]
    print_comparison(names, ["MLPRegressor"], ["r2"], options.trials, options)


def benchmark_large(options):
    """Large tables, with a fifth of the trials"""
    trial_count = max(2, options.trials // 5)
    print_comparison(["pendigits", "letter"], ["MLPClassifier"], ["accuracy"], trial_count, options)
    print_comparison(
        ["housing", "diamonds"], ["MLPRegressor"], ["rmse", "r2"], trial_count, options
    )


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        benchmark_small,
        benchmark_regression,
        benchmark_large,
        data=Path(),
        trials=20,
        seed=0,
    )
