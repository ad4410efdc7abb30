"""Holdout, validation and k-fold masks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmfit.config.split import Split
from swarmfit.data import splits
from swarmfit.data.split_constraints import SplitConstraint
from swarmfit.data.splits import make_split_masks
from swarmfit.errors import InputError


def test_classes_are_held_out_in_proportion():
    y = np.repeat([0, 1, 2, -1], [70, 29, 1, 5])
    train, test = make_split_masks(Split(), y, trial_count=4, seed=0)
    assert [np.bincount(y[mask], minlength=3).tolist() for mask in test] == [[21, 9, 0]] * 4
    assert ((train ^ test) == (y >= 0)).all()
    assert len({mask.tobytes() for mask in test}) == 4


@given(st.lists(st.integers(0, 4), min_size=6, max_size=60), st.integers(0, 99), st.booleans())
def test_split_is_independent_of_trial_count(labels, seed, stratify):
    y, split = np.array(labels), Split(stratify=stratify)
    train, test = make_split_masks(split, y, 3, seed)
    _, two_trial_test = make_split_masks(split, y, 2, seed)
    assert (test[:2] == two_trial_test).all() and test.any(1).all()
    assert not stratify or all(set(y[mask]) == set(y) for mask in train)


def test_chunked_shuffle_holds_out_exact_row_count(monkeypatch):
    monkeypatch.setattr(splits, "SHUFFLE_CHUNK_SIZE", 16)
    _, test = make_split_masks(Split(), np.zeros(1000), 2, 0)
    assert test.sum(1).tolist() == [300, 300]


def test_validation_split_excludes_shared_test_rows():
    y = np.arange(100) % 2
    _, test = make_split_masks(Split(shared=True), y, 5, 0)
    train, validation = make_split_masks(Split(validation=0.25), y, 5, 0)
    assert ((train ^ validation) == ~test[0]).all() and (test == test[0]).all()
    assert len({mask.tobytes() for mask in validation}) == 5


def test_split_of_single_row_classes_raises():
    with pytest.raises(InputError, match="too few"):
        make_split_masks(Split(), np.arange(3), 1, 0)


@given(st.sampled_from(["random", "group", "time"]), st.integers(2, 5), st.integers(0, 999))
def test_folds_preserve_groups_and_hold_out_rows_at_most_once(kind, fold_count, seed):
    rng = np.random.default_rng(seed)
    y, keys = rng.integers(-1, 3, 80), rng.integers(12, size=80).astype(float)
    constraint = SplitConstraint(kind, None if kind == "random" else keys)
    train_masks, test_masks = make_split_masks(
        Split(folds=fold_count), y, fold_count, seed, constraint=constraint
    )
    assert not (train_masks & test_masks).any()
    assert not (train_masks | test_masks)[:, y < 0].any()
    assert test_masks.any(1).all() and train_masks.any(1).all()
    assert test_masks.sum(0).max() == 1
    for train, test in zip(train_masks, test_masks, strict=True):
        assert kind == "random" or not set(keys[train]) & set(keys[test])
        if kind == "time":
            assert keys[train].max() < keys[test].min()
        else:
            assert (train | test)[y >= 0].all()
