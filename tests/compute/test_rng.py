"""Statistical tests of the counter-based hash from which swarms and mini-batches are drawn."""

import numpy as np
import pytest
import torch
from scipy import stats

from swarmfit.backends.formulas import draw_integer, hash_counter
from swarmfit.compute.rng import create_hash_keys

SIGNIFICANCE_LEVEL = 1e-4


@pytest.fixture(scope="module")
def hashes():
    """24-bit hashes, (r1 or r2, trials, iterations, particles, dims)."""
    key, salt = torch.from_numpy(create_hash_keys(0, "moves", range(4))).T[..., None, None]
    iteration, counter = torch.arange(256).int()[:, None], torch.arange(32 * 64).int()
    return torch.stack(hash_counter(key, salt, iteration, counter)).view(2, 4, 256, 32, 64).numpy()


def is_uniform(bin_indices, bin_count):
    """Return whether `bin_indices` pass a two-sided chi-squared test of uniformity."""
    p_value = stats.chisquare(np.bincount(bin_indices.ravel(), minlength=bin_count)).pvalue
    return SIGNIFICANCE_LEVEL < p_value < 1 - SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("shift", [0, 6, 12])
def test_all_24_bits_are_uniform(hashes, shift):
    assert all(is_uniform((values >> shift) & 4095, 4096) for values in hashes)


@pytest.mark.parametrize("axis", range(5))
@pytest.mark.parametrize("shift", [0, 18])
def test_adjacent_values_along_any_axis_are_independent(hashes, axis, shift):
    values = np.moveaxis((hashes >> shift) & 63, axis, 0)
    assert is_uniform(values[::2] * 64 + values[1::2], 4096)


def test_successive_triples_are_independent(hashes):
    first, second, third = np.moveaxis(hashes[..., :63].reshape(-1, 3) >> 20, 1, 0)
    assert is_uniform(first * 256 + second * 16 + third, 4096)


def test_sequences_of_different_iterations_do_not_overlap(hashes):
    sequences = hashes[0].astype(np.int64).reshape(4 * 256, -1)
    pairs = sequences[:, 1:] << 24 | sequences[:, :-1]
    assert pairs.size - len(np.unique(pairs)) <= 1


@pytest.mark.parametrize("row_count", [7, 3 * 10**9])
def test_row_indices_are_uniform_for_any_row_count(row_count):
    key, salt = torch.from_numpy(create_hash_keys(0, "batches", range(1)))[0]
    indices = draw_integer(row_count, key, salt, 5, torch.arange(10**6).int()).numpy()
    assert is_uniform(indices * 7 // row_count, 7) and is_uniform(indices % 7, 7)
