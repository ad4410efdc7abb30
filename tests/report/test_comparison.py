from itertools import pairwise
from math import nan, sqrt

import numpy as np
import pytest
from scipy import stats

from swarmfit.report.comparison import (
    compare_runs,
    compute_confidence_interval,
    estimate_mean_score,
    group_comparable_runs,
)
from swarmfit.report.rank_tests import Ranking
from swarmfit.report.sweep import Sweep
from swarmfit.storage.results import Results

FIXED_SPLIT = {"train": 105, "test": 45, "fixed": True, "scored_on": "test"}
SHARED_SPLIT_RUN = {"split": FIXED_SPLIT, "config": {"split": {"shared": True}}}
SEEDED_SPLIT_RUN = {"split": FIXED_SPLIT, "config": {"split": {"shared": True, "seed": 7}}}


def load_groups(directory):
    return group_comparable_runs(Sweep.load(directory).runs)


@pytest.mark.parametrize(
    ("first", "second", "expected_test"),
    [
        ({}, {"trial_count": 9}, "corrected paired t"),
        ({}, {"seed": 1}, "corrected Welch t"),
        ({}, {"split": FIXED_SPLIT | {"fixed": False, "test": 30}}, "corrected Welch t"),
        ({}, {"config": {"split": {"stratify": False}}}, "corrected Welch t"),
        ({"split": FIXED_SPLIT}, {"split": FIXED_SPLIT}, "paired t"),
        ({"split": FIXED_SPLIT}, {"split": FIXED_SPLIT, "seed": 1}, "Welch t"),
        (SHARED_SPLIT_RUN, SHARED_SPLIT_RUN, "paired t"),
        (SHARED_SPLIT_RUN, SHARED_SPLIT_RUN | {"seed": 1}, "none"),
        (SEEDED_SPLIT_RUN, SEEDED_SPLIT_RUN | {"seed": 1}, "paired t"),
        ({"method": "kmeans"}, {"method": "fcm"}, "Welch t"),
    ],
)
def test_runs_are_paired_only_if_they_share_splits(
    tmp_path, make_run, first, second, expected_test
):
    runs = make_run(tmp_path / "a", **first), make_run(tmp_path / "b", score=0.8, **second)
    assert compare_runs(*runs, "accuracy")[0] == expected_test


@pytest.mark.parametrize(
    ("fields", "test_train_ratio"),
    [({}, 45 / 105), ({"split": FIXED_SPLIT}, 0), ({"method": "kmeans"}, 0)],
)
def test_only_resampled_splits_widen_confidence_interval(
    tmp_path, make_run, fields, test_train_ratio
):
    results = make_run(tmp_path / "a", **fields)
    values = results.metrics["accuracy"]
    standard_error = np.std(values, ddof=1) * sqrt(1 / 6 + test_train_ratio)
    expected = stats.t.interval(0.95, 5, np.mean(values), standard_error)
    assert compute_confidence_interval(results, "accuracy") == pytest.approx(expected)


def test_confidence_interval_is_clipped_to_metric_range(tmp_path, make_run):
    results = make_run(tmp_path / "a", metrics={"accuracy": [0.1, 0.9], "r2": [0.1, 0.9]})
    assert compute_confidence_interval(results, "accuracy") == (0, 1)
    assert compute_confidence_interval(results, "r2")[0] < 0


def test_runs_scored_on_different_rows_are_not_compared(tmp_path, make_run):
    make_run(tmp_path / "0")
    make_run(tmp_path / "1", "kmeans")
    make_run(tmp_path / "2", split=FIXED_SPLIT)
    make_run(tmp_path / "3", split=FIXED_SPLIT | {"scored_on": "validation"})
    make_run(tmp_path / "4", digest="other values")
    assert [group.pairwise_tests for group in load_groups(tmp_path)] == [[]] * 5


@pytest.mark.parametrize(
    ("other_fields", "expected"),
    [
        ({"score": 0.5}, "Significantly better than all other runs."),
        ({"score": 0.88}, "No significant difference from"),
        ({"score": 0.5, "trial_count": 1}, "Inconclusive: too few trials."),
    ],
)
def test_best_run_description(tmp_path, make_run, other_fields, expected):
    make_run(tmp_path / "a", "fnn_adam", **other_fields)
    make_run(tmp_path / "b")
    (group,) = load_groups(tmp_path)
    assert group.describe_best_run().startswith(expected)


def test_order_reversal_on_shared_trials_is_inconclusive(tmp_path, make_run):
    make_run(tmp_path / "a", metrics={"accuracy": [0.50, 0.51, 0.50, 1, 1, 1]})
    make_run(tmp_path / "b", "fnn_adam", trial_count=3, metrics={"accuracy": [0.7, 0.7, 0.7]})
    (group,) = load_groups(tmp_path)
    assert group.describe_best_run() == "Inconclusive: the order reverses on shared trials."


@pytest.mark.parametrize(("run_count", "test_count", "pair_count"), [(3, 3, 3), (14, 13, 91)])
def test_holm_family_contains_all_pairs(tmp_path, make_run, run_count, test_count, pair_count):
    for index in range(run_count):
        make_run(tmp_path / str(index), score=0.9 - index / 20)
    (group,) = load_groups(tmp_path)
    most_significant = min(group.pairwise_tests, key=lambda test: test.difference.p_value)
    assert len(group.pairwise_tests) == test_count
    expected = pair_count * most_significant.difference.p_value
    assert most_significant.adjusted_p_value == pytest.approx(expected)


def test_ranks_follow_metric_direction_and_skip_incomplete_runs(tmp_path, make_run):
    scores = {
        "a": ("accuracy", {"fnn_x": 0.9, "fnn_y": 0.8, "fnn_z": 1.0}),
        "b": ("rmse", {"fnn_x": 1.0, "fnn_y": 2.0}),
        "c": ("accuracy", {"fnn_x": 0.7, "fnn_y": 0.7}),
        "d": ("rmse", {"fnn_x": nan, "fnn_y": 9.0}),
    }
    for dataset, (metric, row) in scores.items():
        for method, score in row.items():
            make_run(tmp_path / dataset / method, method, dataset, metrics={metric: [score]})
    ranking = Ranking.from_groups(load_groups(tmp_path))
    assert ranking.mean_ranks == {"fnn_x": 5.5 / 4, "fnn_y": 6.5 / 4}


def test_friedman_and_nemenyi_across_data_sets(tmp_path, make_run):
    scores = np.random.default_rng(0).normal([0.6, 0.7, 0.72, 0.9], 0.03, (14, 4))
    for (dataset, method), score in np.ndenumerate(scores):
        make_run(
            tmp_path / f"{dataset}-{method}",
            f"fnn_{method}",
            f"set {dataset}",
            metrics={"accuracy": [score]},
        )
    ranking = Ranking.from_groups(load_groups(tmp_path))
    assert ranking.p_value == pytest.approx(stats.friedmanchisquare(*scores.T).pvalue)
    assert ranking.critical_difference == pytest.approx(1.25, abs=0.01)  # Demšar's example
    ranks = sorted(stats.rankdata(-scores, axis=1).mean(0))
    expected = [(low, high) for low, high in pairwise(ranks) if high - low < 1.25]
    assert ranking.find_cliques() == expected


def test_imbalanced_classes_are_ranked_by_balanced_accuracy(tmp_path, make_run):
    for method, accuracy, balanced_accuracy in [("fnn_pso", 0.9, 0.5), ("fnn_adam", 0.8, 0.7)]:
        metrics = {"accuracy": [accuracy], "balanced_accuracy": [balanced_accuracy]}
        make_run(tmp_path / method, method, metrics=metrics, class_counts=[80, 5, 5])
    (group,) = load_groups(tmp_path)
    assert (group.metric, group.runs[0].label) == ("balanced_accuracy", "fnn_adam")


def test_repeated_folds_do_not_reduce_standard_error(tmp_path, make_run):
    split = {"train": 100, "test": 50, "fixed": False, "scored_on": "test", "folds": 3}
    for repeat_count in (1, 4):
        scores = {"accuracy": [0.7, 0.8, 0.9] * repeat_count}
        make_run(
            tmp_path / str(repeat_count), trial_count=3 * repeat_count, metrics=scores, split=split
        )
        estimate = estimate_mean_score(Results.load(tmp_path / str(repeat_count)), "accuracy")
        assert estimate == pytest.approx((0.8, 0.1 * (1 / 3 + 1 / 2) ** 0.5, 2))
