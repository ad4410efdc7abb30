from math import isnan, nan, sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from swarmfit.report.statistics import (
    adjust_p_values,
    estimate_mean,
    estimate_paired_difference,
    estimate_unpaired_difference,
)


@given(st.integers(0, 1000), st.integers(2, 30), st.integers(2, 30))
def test_uncorrected_t_tests_match_scipy(seed, first_count, second_count):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(0.5, 1, first_count), rng.normal(0, 3, second_count)
    paired_count = min(first_count, second_count)
    for actual, expected in [
        (estimate_mean(first), stats.ttest_1samp(first, 0)),
        (
            estimate_paired_difference(first, second),
            stats.ttest_rel(first[:paired_count], second[:paired_count]),
        ),
        (
            estimate_unpaired_difference(estimate_mean(first), estimate_mean(second)),
            stats.ttest_ind(first, second, equal_var=False),
        ),
    ]:
        assert actual.p_value == pytest.approx(expected.pvalue)
        assert actual.confidence_interval == pytest.approx(tuple(expected.confidence_interval()))


def test_corrected_t_test_matches_manual_calculation():
    # The differences 1, 2, 3 and 6 have mean 3 and variance 14/3.
    difference = estimate_paired_difference(
        [11, 22, 33, 46], [10, 20, 30, 40], test_train_ratio=0.25
    )
    standard_error = sqrt(14 / 3 * (1 / 4 + 1 / 4))
    assert difference == pytest.approx((3, standard_error, 3))
    assert difference.p_value == pytest.approx(2 * stats.t.sf(3 / standard_error, 3))
    assert difference.confidence_interval == pytest.approx(
        (3 - 3.182446 * standard_error, 3 + 3.182446 * standard_error)
    )


def test_correction_limits_false_positive_rate_on_overlapping_splits():
    """Two equally good models are scored on 30 random test sets from one table."""
    rng = np.random.default_rng(0)
    false_positive_counts = np.zeros(2)
    for _ in range(300):
        differences = rng.permuted(np.tile(rng.normal(size=100), (30, 1)), axis=1)[:, :30].mean(1)
        false_positive_counts += [
            estimate_mean(differences, ratio).p_value < 0.05 for ratio in (0, 30 / 70)
        ]
    uncorrected_rate, corrected_rate = false_positive_counts / 300
    assert uncorrected_rate > 0.5
    assert corrected_rate < 0.09


def test_nan_scores_are_dropped_pairwise():
    assert estimate_paired_difference([1, nan, 3, 8], [0, 5, nan, 5]) == pytest.approx((2, 1, 1))


@pytest.mark.parametrize("values", [[], [nan, nan], [0.9]])
def test_fewer_than_two_scores_give_no_interval_or_test(values):
    assert isnan(estimate_mean(values).p_value)
    assert isnan(estimate_mean(values).confidence_interval[0])
    assert isnan(estimate_unpaired_difference(estimate_mean(values), estimate_mean([1, 2])).p_value)


def test_float32_rounding_adds_no_variance_or_difference():
    scores = np.array([44, 41, 38]) / 45
    rounded, one_row_worse = np.float32(scores).tolist(), np.float32(scores - 1 / 45).tolist()
    assert estimate_paired_difference(rounded, scores).p_value == 1
    assert isnan(estimate_paired_difference(rounded, one_row_worse).p_value)
    assert (
        estimate_unpaired_difference(
            estimate_mean([0.7] * 3), estimate_mean(np.float32([0.7] * 3))
        ).p_value
        == 1
    )
    assert estimate_mean([0.7] * 3).confidence_interval == (0.7, 0.7)


def test_holm_correction_matches_manual_calculation():
    assert adjust_p_values([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert adjust_p_values([0.6, 0.7]) == [1, 1]
    assert adjust_p_values([0.02, 0.01], family_size=10) == pytest.approx([0.18, 0.1])
    assert adjust_p_values([nan, 0.01]) == pytest.approx([nan, 0.02], nan_ok=True)
    assert adjust_p_values([]) == []
