"""Grouping of comparable runs, selection of a t-test for each pair, and the resulting verdicts."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import comb, inf, isfinite, isnan, nan
from typing import NamedTuple

from swarmfit.report import scores, statistics
from swarmfit.report.statistics import Estimate
from swarmfit.report.sweep import Run, group_by
from swarmfit.report.verdicts import Verdict, decide_verdict
from swarmfit.storage.results import Results, compute_mean_and_std

NO_TEST = "none"
MAX_RUNS_FOR_ALL_PAIRS = 12  # In a larger group, runs are tested only against the best.


class PairwiseTest(NamedTuple):
    """The test of two runs. `difference` is the score of `first` minus that of `second`."""

    first: Run
    second: Run
    test_name: str
    difference: Estimate
    adjusted_p_value: float
    metric: str

    def get_verdict(self, run: Run) -> Verdict:
        """Return the verdict on `run`, which is `first` or `second`, against the other."""
        difference = self.difference
        if run is not self.first:
            difference = difference._replace(mean=-difference.mean)
        is_comparable = self.test_name != NO_TEST
        return decide_metric_verdict(self.metric, difference, self.adjusted_p_value, is_comparable)

    def describe_verdict(self, run: Run) -> str:
        """Return the verdict on `run` as text, qualified if the pairing excluded trials."""
        verdict = self.get_verdict(run)
        is_subset = (
            "paired" in self.test_name and self.first.results.trials != self.second.results.trials
        )
        if is_subset and (verdict.is_better or verdict.is_worse):
            return f"{verdict} (shared trials)"
        return verdict.value


@dataclass
class ComparisonGroup:
    """Runs with the same data set, evaluation rows and ranking metric, sorted best first."""

    dataset: str
    evaluation_rows: str
    metric: str
    runs: list[Run]

    @property
    def is_clustering(self) -> bool:
        return self.runs[0].results.task == "clustering"

    @cached_property
    def pairwise_tests(self) -> list[PairwiseTest]:
        """The best run against every other, followed by the remaining pairs of a small group.

        Holm's family is always all pairs, because the best run was selected by these scores.
        """
        pairs = [(self.runs[0], other_run) for other_run in self.runs[1:]]
        if len(self.runs) <= MAX_RUNS_FOR_ALL_PAIRS:
            pairs += combinations(self.runs[1:], 2)
        tests = [
            compare_runs(first.results, second.results, self.metric) for first, second in pairs
        ]
        p_values = statistics.adjust_p_values(
            [difference.p_value for _, difference in tests], comb(len(self.runs), 2)
        )
        return [
            PairwiseTest(*pair, test_name, difference, p_value, self.metric)
            for pair, (test_name, difference), p_value in zip(pairs, tests, p_values, strict=True)
        ]

    def describe_best_run(self) -> str:
        """Return a sentence on whether the best run is significantly better than the others."""
        best_run_tests = self.pairwise_tests[: len(self.runs) - 1]
        tests_by_verdict = group_by(best_run_tests, lambda test: test.get_verdict(self.runs[0]))
        if not tests_by_verdict:
            return "The only run."
        if any(verdict.is_worse for verdict in tests_by_verdict):
            return "Inconclusive: the order reverses on shared trials."
        if ties := tests_by_verdict.get(Verdict.NOT_SIGNIFICANT):
            suffix = f" and {scores.format_count(len(ties) - 1, 'other')}" if len(ties) > 1 else ""
            return f"No significant difference from {ties[0].second.title}{suffix}."
        if untested := [verdict for verdict in tests_by_verdict if not verdict.is_better]:
            return f"Inconclusive: {untested[0]}."
        if Verdict.ALWAYS_BETTER in tests_by_verdict:
            return "Better than all other runs."
        return "Significantly better than all other runs."


def group_comparable_runs(runs: list[Run]) -> list[ComparisonGroup]:
    """Group the runs that have metrics. Within a data set, networks precede clusterings."""
    scored_runs = [run for run in runs if run.results.metrics]
    return [
        ComparisonGroup(dataset, *key, sorted(group_runs, key=get_signed_score, reverse=True))
        for dataset, dataset_runs in group_by(scored_runs, lambda run: run.dataset).items()
        for key, group_runs in sorted(group_by(dataset_runs, _get_group_key).items(), reverse=True)
    ]


def get_signed_score(run: Run) -> float:
    """Return the mean of the ranking metric, signed so that higher is better; -inf if undefined."""
    metric = scores.get_key_metrics(run.results)[0]
    mean = estimate_mean_score(run.results, metric).mean
    return -inf if isnan(mean) else _apply_metric_sign(metric, mean)


def estimate_mean_score(results: Results, metric: str) -> Estimate:
    """Estimate the mean of `metric`, corrected for overlapping splits and repeated folds."""
    fold_means = _average_by_fold(results, results.metrics[metric])
    return statistics.estimate_mean(fold_means, get_test_train_ratio(results))


def compute_confidence_interval(results: Results, metric: str) -> tuple[float, float]:
    """Return the 95% confidence interval of the mean of `metric`, clipped to its valid range."""
    low, high = estimate_mean_score(results, metric).confidence_interval
    if metric in scores.HIGHER_IS_BETTER:
        high = min(high, 1.0)
    if metric in scores.METRIC_DEFINITIONS and metric not in scores.SIGNED_METRICS:
        low = max(low, 0.0)
    return low, high


def compare_runs(first: Results, second: Results, metric: str) -> tuple[str, Estimate]:
    """Return the name of the test for two runs on one data set, and `first` minus `second`."""
    if first.split and _get_split_key(first) == _get_split_key(second):
        difference = estimate_trial_difference(first, first.metrics[metric], second.metrics[metric])
        return get_test_name(first, "paired"), difference
    difference = statistics.estimate_unpaired_difference(
        estimate_mean_score(first, metric), estimate_mean_score(second, metric)
    )
    if any(run.split and run.config.get("split", {}).get("shared") for run in (first, second)):
        # With `split.shared` a run has a single split, so the variance between splits is unknown.
        return NO_TEST, Estimate(difference.mean, nan, nan)
    return get_test_name(first, "Welch"), difference


def estimate_trial_difference(
    results: Results, values: list[float], reference_values: list[float]
) -> Estimate:
    """Estimate `values - reference_values`, which have one score per trial of `results`."""
    # A trial that is undefined on either side is dropped first, so that fold means stay paired.
    pairs = [
        pair if all(map(isfinite, pair)) else (nan, nan)
        for pair in zip(values, reference_values, strict=False)
    ]
    first, second = (_average_by_fold(results, list(side)) for side in zip(*pairs, strict=True))
    return statistics.estimate_paired_difference(first, second, get_test_train_ratio(results))


def get_test_name(results: Results, kind: str) -> str:
    """Return the display name of a t-test whose `kind` is "paired" or "Welch"."""
    return f"corrected {kind} t" if get_test_train_ratio(results) > 0 else f"{kind} t"


def decide_metric_verdict(
    metric: str, difference: Estimate, p_value: float, is_comparable: bool = True
) -> Verdict:
    """Return the verdict on a subject whose `metric` exceeds a reference's by `difference`."""
    advantage = difference._replace(mean=_apply_metric_sign(metric, difference.mean))
    return decide_verdict(advantage, p_value, is_comparable)


def get_test_train_ratio(results: Results) -> float:
    """Return test rows / training rows if the split is resampled per trial, and otherwise 0."""
    split = results.split
    is_resampled = split and (not split["fixed"] or split["scored_on"] == "validation")
    return split["test"] / split["train"] if is_resampled else 0.0


def _average_by_fold(results: Results, values: list[float]) -> list[float]:
    """Return one value per split. Trials that repeat a fold add no rows, so they are averaged."""
    fold_count = min(results.split.get("folds") or len(values), len(values))
    return [compute_mean_and_std(values[fold::fold_count])[0] for fold in range(fold_count)]


def _apply_metric_sign(metric: str, value: float) -> float:
    return value if metric in scores.HIGHER_IS_BETTER else -value


def _get_split_key(results: Results) -> tuple:
    """Return all that determines the splits of a data set. Sizes alone omit stratification."""
    split_config = results.config.get("split", {})
    seed = results.seed if split_config.get("seed") is None else split_config["seed"]
    return results.split, split_config | {"seed": seed}


def _get_group_key(run: Run) -> tuple[str, str]:
    return scores.describe_evaluation_rows(run.results), scores.get_key_metrics(run.results)[0]
