"""Confidence intervals, t-tests and Holm's correction.

Trials that split one table at random share most of their training rows, so their scores vary less
than those of independent samples would. Nadeau and Bengio (2003), "Inference for the generalization
error", estimate the variance of the mean of n such scores as `s² (1/n + test_train_ratio)`, where
`test_train_ratio` is test rows / training rows. A ratio of 0 gives the ordinary t procedures.
"""

from collections.abc import Sequence
from math import isclose, nan, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtr, stdtrit

RELATIVE_TOLERANCE = 1e-6  # Scores are often float32, so smaller differences are rounding error.


class Estimate(NamedTuple):
    """A sample mean. With fewer than two values, the other fields are NaN."""

    mean: float
    standard_error: float
    degrees_of_freedom: float

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """The two-sided 95% interval."""
        half_width = 0.0
        if self.standard_error != 0:
            half_width = self.standard_error * float(stdtrit(self.degrees_of_freedom, 0.975))
        return self.mean - half_width, self.mean + half_width

    @property
    def p_value(self) -> float:
        """Two-sided, against a true mean of 0. NaN for a nonzero constant, which has no t."""
        if self.standard_error == 0:
            return 1.0 if self.mean == 0 else nan
        return 2 * float(stdtr(self.degrees_of_freedom, -abs(self.mean) / self.standard_error))


def estimate_mean(
    values: ArrayLike, test_train_ratio: float = 0.0, reference: ArrayLike = 0.0
) -> Estimate:
    """Estimate the mean of `values - reference` over the trials in which both are finite."""
    differences = np.subtract(values, reference, dtype=float)
    is_finite = np.isfinite(differences)
    tolerance = RELATIVE_TOLERANCE * np.abs(values)[is_finite].max(initial=0)
    differences = differences[is_finite]
    differences *= np.abs(differences).max(initial=0) > tolerance
    trial_count = len(differences)
    if trial_count < 2:
        return Estimate(float(differences[0]) if trial_count else nan, nan, nan)
    if np.ptp(differences) <= tolerance:
        return Estimate(float(differences[0]), 0.0, trial_count - 1)
    standard_error = sqrt(differences.var(ddof=1) * (1 / trial_count + test_train_ratio))
    return Estimate(float(differences.mean()), standard_error, trial_count - 1)


def estimate_paired_difference(
    first: Sequence[float], second: Sequence[float], test_train_ratio: float = 0.0
) -> Estimate:
    """Estimate `first - second` for scores on the same splits, truncated to equal length."""
    return estimate_mean(first[: len(second)], test_train_ratio, second[: len(first)])


def estimate_unpaired_difference(first: Estimate, second: Estimate) -> Estimate:
    """Estimate `first - second` for independent means, with Welch's degrees of freedom."""
    standard_error = float(np.hypot(first.standard_error, second.standard_error))
    degrees_of_freedom = nan
    if standard_error > 0:
        degrees_of_freedom = 1 / sum(
            (estimate.standard_error / standard_error) ** 4 / estimate.degrees_of_freedom
            for estimate in (first, second)
        )
    is_equal = isclose(first.mean, second.mean, rel_tol=RELATIVE_TOLERANCE)
    difference = 0.0 if is_equal else first.mean - second.mean
    return Estimate(difference, standard_error, degrees_of_freedom)


def adjust_p_values(p_values: Sequence[float], family_size: int = 0) -> list[float]:
    """Apply Holm's step-down correction. Tests missing from `family_size` count as p = 1."""
    unadjusted = np.array(p_values, float)
    order = np.argsort(unadjusted)  # NaN sorts last, so it does not propagate to other values.
    factors = max(family_size, len(unadjusted)) - np.arange(len(unadjusted))
    adjusted = np.empty_like(unadjusted)
    adjusted[order] = np.maximum.accumulate(unadjusted[order] * factors).clip(max=1)
    return adjusted.tolist()
