"""The verdicts that reports print, checked against SciPy's statistical tests."""

from math import nan, sqrt

import numpy as np
import pytest
from scipy import stats

from swarmfit.report import importance_plots, tables, write_run
from swarmfit.report.baselines import compare_with_baselines, format_baseline_warnings
from swarmfit.report.comparison import group_comparable_runs
from swarmfit.report.rank_tests import Ranking
from swarmfit.report.statistics import Estimate, adjust_p_values
from swarmfit.report.sweep import Sweep
from swarmfit.report.verdicts import Verdict, decide_verdict, format_p_value

BETTER, WORSE, NOT_SIGNIFICANT = (
    "significantly better",
    "significantly worse",
    "no significant difference",
)


def compute_corrected_p_value(first, second, test_train_ratio=45 / 105):
    """Nadeau and Bengio's test, from SciPy's paired t statistic."""
    trial_count = len(first)
    statistic = stats.ttest_rel(first, second).statistic / sqrt(1 + trial_count * test_train_ratio)
    return 2 * stats.t.sf(abs(statistic), trial_count - 1)


def get_expected_verdict(advantage, p_value):
    return NOT_SIGNIFICANT if p_value >= 0.05 else BETTER if advantage > 0 else WORSE


def get_cell_texts(table):
    return [[cell.text for cell in row] for row in table.rows]


@pytest.mark.parametrize(
    ("mean", "standard_error", "p_value", "expected"),
    [
        (1, 0.1, 0.049, Verdict.BETTER),
        (-1, 0.1, 0.049, Verdict.WORSE),
        (1, 0.1, 0.05, Verdict.NOT_SIGNIFICANT),
        (0, 0, 1, Verdict.NOT_SIGNIFICANT),
        (1, 0, nan, Verdict.ALWAYS_BETTER),
        (-1, 0, nan, Verdict.ALWAYS_WORSE),
        (1, nan, nan, Verdict.TOO_FEW_TRIALS),
        (nan, nan, nan, Verdict.TOO_FEW_TRIALS),
    ],
)
def test_decide_verdict(mean, standard_error, p_value, expected):
    assert decide_verdict(Estimate(mean, standard_error, 5), p_value) is expected
    assert (
        decide_verdict(Estimate(mean, standard_error, 5), p_value, False) is Verdict.NOT_COMPARABLE
    )


def test_formatted_p_value_stays_on_its_side_of_significance_level():
    formatted = [format_p_value(p_value, "p") for p_value in (0.0499, 0.05, 0.0004, nan)]
    assert formatted == ["p = 0.049", "p = 0.050", "p < 0.001", "n/a"]


@pytest.mark.parametrize(("metric", "sign"), [("accuracy", 1), ("rmse", -1)])
@pytest.mark.parametrize("seed", range(3))
def test_table_verdicts_refer_to_run_in_first_column(tmp_path, make_run, metric, sign, seed):
    trial_scores = np.random.default_rng(seed).normal([[0.5], [0.8], [0.51], [0.3]], 0.02, (4, 6))
    values = dict(zip(("fnn_a", "fnn_b", "fnn_c", "fnn_d"), trial_scores, strict=True))
    for method, scores in values.items():
        make_run(tmp_path / method, method, metrics={metric: scores.tolist()})
    sweep = Sweep.load(tmp_path)
    (group,) = group_comparable_runs(sweep.runs)
    rows = get_cell_texts(tables.build_pairwise_table([group]))
    p_values = adjust_p_values(
        [compute_corrected_p_value(values[row[0]], values[row[1]]) for row in rows]
    )
    expected = {}
    for (first, second, *_), p_value in zip(rows, p_values, strict=True):
        advantage = sign * (values[first] - values[second]).mean()
        expected[first, second] = get_expected_verdict(advantage, p_value)
        expected[second, first] = get_expected_verdict(-advantage, p_value)
    assert [row[-1] for row in rows] == [expected[row[0], row[1]] for row in rows]
    assert {row[-1] for row in rows} == {BETTER, NOT_SIGNIFICANT}
    best_row, *other_rows = get_cell_texts(tables.build_ranking_table(group, sweep))
    assert best_row[0] == {1: "fnn_b", -1: "fnn_d"}[sign]
    assert [row[2] for row in other_rows] == [expected[row[0], best_row[0]] for row in other_rows]


def test_verdict_on_trial_subset_is_qualified(tmp_path, make_run):
    make_run(tmp_path / "a", metrics={"accuracy": [0.50, 0.51, 0.50, 1, 1, 1]})
    make_run(tmp_path / "b", "fnn_adam", trial_count=3, metrics={"accuracy": [0.7, 0.7, 0.7]})
    (row,) = get_cell_texts(
        tables.build_pairwise_table(group_comparable_runs(Sweep.load(tmp_path).runs))
    )
    assert row[-1] == f"{WORSE} (shared trials)"


@pytest.mark.parametrize(("metric", "sign"), [("accuracy", 1), ("rmse", -1), ("cost", -1)])
@pytest.mark.parametrize(
    ("advantage", "expected"), [(0.01, NOT_SIGNIFICANT), (0.1, BETTER), (-0.1, WORSE)]
)
def test_baselines_use_corrected_paired_t_test(
    tmp_path, make_run, metric, sign, advantage, expected
):
    linear = np.array([0.5, 0.7, 0.6, 0.8, 0.4, 0.6])
    network = linear + sign * (advantage + np.array([0.02, -0.02, 0.01, -0.01, 0.015, -0.015]))
    fields = {"metrics": {metric: network.tolist()}, "baselines": {"linear": {metric: [*linear]}}}
    results = make_run(tmp_path / "run", edit_details=dict.clear, **fields)
    (test,) = compare_with_baselines(results)
    p_value = compute_corrected_p_value(network, linear)
    assert test.difference.p_value == pytest.approx(p_value)
    assert test.verdict == expected == get_expected_verdict(advantage, p_value)
    page = write_run(tmp_path / "run").read_text("utf-8")
    warning = "Not significantly better than logistic regression"
    assert (warning in page) == (expected != BETTER)
    assert f">{expected}<" in page


def test_single_trial_gives_baseline_warning(tmp_path, make_run):
    fields = {"metrics": {"accuracy": [0.9]}, "baselines": {"constant": {"accuracy": [0.89]}}}
    assert format_baseline_warnings(make_run(tmp_path / "run", trial_count=1, **fields)) == (
        "Not significantly better than majority class (Accuracy: too few trials)."
    )


def test_failed_trial_keeps_folds_paired(tmp_path, make_run):
    split = {"train": 100, "test": 50, "fixed": False, "scored_on": "test", "folds": 3}
    baselines = {"linear": {"rmse": [100, 1, 1, 1, 1, 1]}}
    metrics = {"rmse": [nan, 1, 1, 1, 1, 1]}
    results = make_run(tmp_path / "run", split=split, metrics=metrics, baselines=baselines)
    assert compare_with_baselines(results)[0].difference.mean == 0


def test_only_significant_importances_are_listed(tmp_path, make_run):
    results = make_run(tmp_path / "run", columns=["stable", "noisy", "unused"])
    importance = np.array([[1, 1.1, 0.9, 1, 1.2, 0.8], [4, 1, 0, 3, 0, 2], [0] * 6]).T
    assert stats.ttest_1samp(importance[:, 1], 0).statistic > 2
    assert compute_corrected_p_value(importance[:, 1], np.zeros(6)) > 0.05
    assert importance_plots.describe_importance(results, {"importance": importance}) == [
        "Important feature: stable."
    ]
    (sentence,) = importance_plots.describe_importance(
        results, {"importance": importance * [0, 1, 0]}
    )
    assert sentence == "The largest importance, of noisy, is not significantly above 0."


def build_ranking(directory, make_run, scores):
    for (dataset, method), score in np.ndenumerate(scores):
        path = directory / f"{dataset}-{method}"
        make_run(path, f"fnn_{method}", f"set {dataset}", metrics={"accuracy": [score]})
    return Ranking.from_groups(group_comparable_runs(Sweep.load(directory).runs))


def test_wilcoxon_verdict_identifies_better_run(tmp_path, make_run):
    differences = np.array([-1, 2, 3, 4, 5, 6, 7, 8, 9]) / 100
    ranking = build_ranking(tmp_path, make_run, np.stack([np.full(9, 0.5), 0.5 + differences], 1))
    assert ranking.p_value == pytest.approx(stats.wilcoxon(differences).pvalue)
    assert ranking.describe_verdict().endswith("fnn_0 is significantly worse than fnn_1.")
    assert "critical" not in ranking.plot_diagram("ranks", "All").caption


def test_diagram_shows_critical_difference(tmp_path, make_run):
    ranking = build_ranking(tmp_path, make_run, np.array([[0.5, 0.6, 0.7], [0.7, 0.5, 0.6]]))
    _, caption, svg = ranking.plot_diagram("ranks", "All")
    expected = "2.34"  # Demšar's table: q = 2.343 for three methods, times sqrt(3 * 4 / (6 * 2)).
    assert expected in caption and f"critical difference = {expected}" in svg.decode()
    assert ranking.describe_verdict().endswith(f"{NOT_SIGNIFICANT}.")
    assert ranking.find_cliques() == [(1.5, 2.5)]
