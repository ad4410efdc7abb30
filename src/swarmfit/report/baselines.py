"""Paired tests of a network against the baselines that were scored on the same splits."""

from typing import NamedTuple

from swarmfit.report import scores
from swarmfit.report.comparison import (
    decide_metric_verdict,
    estimate_trial_difference,
    get_test_name,
)
from swarmfit.report.display_names import get_baseline_name, get_metric_name
from swarmfit.report.statistics import Estimate
from swarmfit.report.verdicts import Verdict, format_p_value
from swarmfit.storage.results import Results


class BaselineTest(NamedTuple):
    """`difference` is the network's score minus the baseline's; `verdict` is the network's."""

    baseline_name: str
    test_name: str
    difference: Estimate
    verdict: Verdict


def compare_with_baselines(results: Results) -> list[BaselineTest]:
    """Test the run's main metric against that of every baseline that has it."""
    metric, test_name = scores.get_main_metric(results), get_test_name(results, "paired")
    tests = []
    for baseline, baseline_metrics in results.baselines.items():
        if metric in baseline_metrics:
            difference = estimate_trial_difference(
                results, results.metrics[metric], baseline_metrics[metric]
            )
            verdict = decide_metric_verdict(metric, difference, difference.p_value)
            baseline_name = get_baseline_name(results, baseline)
            tests.append(BaselineTest(baseline_name, test_name, difference, verdict))
    return tests


def format_baseline_warnings(results: Results) -> str:
    """Return one sentence per baseline that the network is not significantly better than."""
    metric_name = get_metric_name(scores.get_main_metric(results))
    sentences = []
    for baseline_name, _, difference, verdict in compare_with_baselines(results):
        if verdict.is_better:
            continue
        evidence: str = verdict
        if verdict is Verdict.NOT_SIGNIFICANT:
            evidence = format_p_value(difference.p_value, "p")
        sentences.append(
            f"Not significantly better than {baseline_name.lower()} ({metric_name}: {evidence})."
        )
    return " ".join(sentences)
