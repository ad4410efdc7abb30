"""Conversion of a statistical test's result to the verdict that a report prints."""

from enum import StrEnum
from math import isnan

from swarmfit.report.statistics import Estimate

SIGNIFICANCE_LEVEL = 0.05


class Verdict(StrEnum):
    """How a subject compares with a reference. Each value is the text that a report prints."""

    BETTER = "significantly better"
    WORSE = "significantly worse"
    ALWAYS_BETTER = "better in every trial"
    ALWAYS_WORSE = "worse in every trial"
    NOT_SIGNIFICANT = "no significant difference"
    TOO_FEW_TRIALS = "too few trials"
    NOT_COMPARABLE = "different test rows"

    @property
    def is_better(self) -> bool:
        return self in (Verdict.BETTER, Verdict.ALWAYS_BETTER)

    @property
    def is_worse(self) -> bool:
        return self in (Verdict.WORSE, Verdict.ALWAYS_WORSE)


def decide_verdict(advantage: Estimate, p_value: float, is_comparable: bool = True) -> Verdict:
    """Return the verdict on a subject, given its advantage over a reference.

    Args:
        advantage: The difference of their scores, positive if the subject's is better.
        p_value: Two-sided, after any adjustment. NaN if `advantage` is constant and not 0.
        is_comparable: Whether a test applies to the subject and the reference.
    """
    if not is_comparable:
        return Verdict.NOT_COMPARABLE
    if isnan(p_value):
        if advantage.standard_error != 0:
            return Verdict.TOO_FEW_TRIALS
        return Verdict.ALWAYS_BETTER if advantage.mean > 0 else Verdict.ALWAYS_WORSE
    if p_value >= SIGNIFICANCE_LEVEL or advantage.mean == 0:
        return Verdict.NOT_SIGNIFICANT
    return Verdict.BETTER if advantage.mean > 0 else Verdict.WORSE


def format_p_value(p_value: float, prefix: str = "") -> str:
    """Return `p_value` as text; `prefix="p"` gives `p = 0.45` or `p < 0.001`.

    A significant value is never rounded up to `SIGNIFICANCE_LEVEL`.
    """
    if isnan(p_value):
        return "n/a"
    if p_value < 0.001:
        return f"{prefix} < 0.001".lstrip()
    if p_value < SIGNIFICANCE_LEVEL:
        p_value = min(p_value, SIGNIFICANCE_LEVEL - 0.001)
    return f"{prefix} = {p_value:.3f}" if prefix else f"{p_value:.3f}"
