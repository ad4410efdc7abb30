"""Imputation, scaling, outlier compression and the selection of a regression's loss."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler

from swarmfit.compute.ranks import SINGLE_PROCESS
from swarmfit.data.batches import TrainingSet, TrialSubset
from swarmfit.data.preprocess import Preprocessor, Target

SCALERS = {"standard": StandardScaler, "minmax": MinMaxScaler, "none": FunctionTransformer}


@given(st.integers(0, 999), st.sampled_from(list(SCALERS)))
def test_scaling_matches_sklearn_on_training_rows_of_each_trial(seed, scale):
    rng = np.random.default_rng(seed)
    x = rng.normal([0, 1e9, -5], [1, 10, 1e-6], (60, 3))
    x[rng.random(x.shape) < 0.1] = np.nan
    row_mask = rng.random((2, 60)) < 0.7
    preprocessor = Preprocessor.fit(torch.tensor(x), torch.tensor(row_mask), scale)
    for scaled, mask in zip(preprocessor(torch.tensor(x)), row_mask, strict=True):
        expected = make_pipeline(SimpleImputer(), SCALERS[scale]()).fit(x[mask]).transform(x)
        np.testing.assert_allclose(scaled, expected, atol=1e-5)


def test_columns_constant_in_training_rows_are_zeroed():
    x = torch.tensor([[0.1, 0, 1, np.nan], [0.1, 0, 0, np.nan], [0.1, 0, 0, np.nan], [9, 1, 1, 5]])
    row_mask, indicators = torch.tensor([[True, True, True, False]]), [False, True, True, False]
    preprocessor = Preprocessor.fit(x.double(), row_mask, indicators=indicators)
    assert preprocessor(x.double())[0, 3].tolist() == pytest.approx([0, 0, 2 / 3, 0])


def test_squashing_matches_known_values():
    preprocessor = Preprocessor.fit(torch.tensor([[-1.0], [1.0]]))
    preprocessor.squash = 3
    squashed = preprocessor(torch.tensor([[0.0], [4], [-1e9]]))
    assert squashed.flatten().tolist() == pytest.approx([0, 2.4, -3])


def test_balanced_class_weights_give_equal_class_totals():
    y = torch.tensor([0, 0, 0, 1, 1])
    subset = TrialSubset(torch.rand(5, 2).double(), y, np.array([[1, 1, 1, 1, 0]], bool))
    batch = TrainingSet(subset, 2, class_weight="balanced").make_full_batch(subset)
    assert batch.weight[0].tolist() == pytest.approx([1 / 6, 1 / 6, 1 / 6, 1 / 2])


@pytest.mark.parametrize(
    ("inliers", "outliers"),
    [
        (np.arange(100.0), [1e4, -9999]),
        (np.arange(100) % 5 + 1.0, [-9999] * 40),
        (np.arange(100) % 2 * 1.0, [99999]),
        (np.exp(np.random.default_rng(0).normal(size=5000) * 2), []),  # a long tail
        (np.r_[np.zeros(97), 1, 1, 100], []),
        (np.r_[np.arange(60.0), 1e6 + np.arange(40)], []),  # two populations
        (np.r_[np.arange(20.0), np.full(80, 999)], []),  # A majority is never outlying.
    ],
)
def test_robust_scaling_is_standard_scaling_of_the_inliers(inliers, outliers):
    x = torch.tensor(np.r_[inliers, outliers])[:, None]
    preprocessor = Preprocessor.fit(x, scale="robust")
    inlier_preprocessor = Preprocessor.fit(
        x.where(torch.arange(len(x))[:, None] < len(inliers), torch.nan)
    )
    torch.testing.assert_close(
        preprocessor(x[: len(inliers)]), inlier_preprocessor(x[: len(inliers)])
    )
    magnitudes = preprocessor(x[len(inliers) :]).abs()
    assert ((magnitudes > 10) & (magnitudes < 22)).all()


def test_compression_matches_known_values():
    preprocessor = Preprocessor.fit(torch.tensor([[-2.0], [2.0]]).double(), scale="robust")
    x = torch.tensor([[10], [20], [20 + 2 * np.expm1(4)], [-20 - 2 * np.expm1(12)], [np.nan]])
    assert preprocessor(x).flatten().tolist() == pytest.approx([5, 10, 13, -16, 0])


def draw_column(rng):
    """Draw 200 values of any location, scale and tail, up to 10 of which are outliers."""
    distribution = [rng.normal, rng.standard_cauchy, rng.lognormal][rng.integers(3)]
    column = (distribution(size=200) + rng.normal() * 100) * 10 ** rng.uniform(-6, 6)
    outlier_count = rng.integers(11)
    column[:outlier_count] = rng.choice([-1, 1], outlier_count) * 10 ** rng.uniform(
        0, 12, outlier_count
    )
    return torch.tensor(column)


@given(st.integers(0, 9999), st.sampled_from([None, 3.0]))
def test_feature_transform_is_strictly_monotone_and_bounded(seed, squash):
    x = draw_column(np.random.default_rng(seed))[:, None]
    preprocessor = Preprocessor.fit(x, scale="robust")
    preprocessor.squash = squash
    steps = torch.logspace(-3, 290, 2000, dtype=torch.float64)
    grid = (
        torch.cat([-steps.flip(0), steps])[:, None] * preprocessor.column_scale[0]
        + preprocessor.shift[0]
    )
    scaled = preprocessor(grid).flatten()
    assert (scaled.diff() > 0).all() and scaled.abs().max() < 200**0.5 + 12


@given(st.integers(0, 9999), st.booleans())
def test_target_transform_is_invertible_with_monotone_inverse(seed, log_target):
    y = draw_column(np.random.default_rng(seed))
    y = y.abs() if log_target else y
    row_mask = torch.ones(1, 200, dtype=torch.bool)
    target = Target.from_training_rows(y, row_mask, "robust", log_target, "auto", SINGLE_PROCESS)
    torch.testing.assert_close(
        target.inverse_transform(target(y[:, None])).flatten(), y, rtol=1e-8, atol=0
    )
    unseen = y[:, None] * 1000
    torch.testing.assert_close(
        target.inverse_transform_exactly(target(unseen))[0], unseen, rtol=1e-8, atol=0
    )
    predictions = target.inverse_transform(torch.linspace(-6, 40, 300).double()[:, None]).flatten()
    assert (predictions.diff() >= 0).all() and predictions.isfinite().all()


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (np.arange(200) % 7, "poisson"),
        (np.r_[np.arange(199) % 7, 999999999], "poisson"),
        (np.exp(np.linspace(0, 9, 200)), "poisson"),
        (np.r_[np.zeros(150), np.linspace(0.5, 9, 50)], "poisson"),
        (np.arange(200) + 100, "squared_error"),
        (np.linspace(0, 1, 200), "squared_error"),
        (np.arange(200) % 7 - 1, "squared_error"),
        (np.zeros(200), "squared_error"),
        (np.r_[np.linspace(0, 1, 199), 999999999], "robust_error"),
        (np.r_[np.arange(199) % 7, -9999], "robust_error"),
    ],
)
def test_default_loss_depends_only_on_training_targets(y, expected):
    y = torch.tensor(np.r_[y, -0.5])  # The last row is held out.
    subset = TrialSubset(y[:, None], y, np.arange(201)[None] < 200)
    assert TrainingSet(subset, 0).target.loss_name == expected
