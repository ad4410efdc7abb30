"""Drawing a mini-batch, as `TorchBackend.draw_batch` defines it, with one feature per lane."""

from typing import NamedTuple

import numpy as np
import torch

from swarmfit.backends.formulas import draw_integer, scale_features
from swarmfit.backends.interface import Batch, BatchSampler
from swarmfit.backends.numba.jit import jit_helper, jit_kernel
from swarmfit.backends.numba.simd_lanes import extract_lane, make_iota
from swarmfit.backends.numba.simd_memory import load_masked, store_masked
from swarmfit.backends.numba.simd_types import LANES
from swarmfit.backends.operations import to_float32


class SamplerArrays(NamedTuple):
    """The fields of a `BatchSampler` that the kernel reads, with arrays for tensors."""

    x: np.ndarray
    row_indices: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    row_counts: np.ndarray
    keys: np.ndarray
    scaling: np.ndarray
    squash: float
    compress: bool

    @classmethod
    def from_sampler(cls, sampler: BatchSampler | None) -> SamplerArrays:
        """Convert `sampler`. `None` gives empty arrays, so full batches use the same kernel."""
        if sampler is None:
            integers, floats = np.empty((0, 0), np.int32), np.empty((0, 0), np.float32)
            x, row_counts, scaling = np.empty((0, 0)), np.empty(0, np.int64), np.empty((0, 0, 0))
            return cls(x, integers, floats, floats, row_counts, integers, scaling, 0.0, False)
        arrays = cls._make(
            [*(tensor.numpy() for tensor in sampler[:7]), sampler.squash, sampler.compress]
        )
        assert arrays.scaling.shape == (len(arrays.row_indices), 5, arrays.x.shape[1])
        assert arrays.row_counts.min() > 0
        return arrays


def draw_batch(sampler: BatchSampler, iteration: int) -> Batch:
    """Return every trial's mini-batch for `iteration`, with scaled float32 features."""
    shape = len(sampler.row_indices), sampler.batch_size
    arrays = [np.empty(size, np.float32) for size in ((*shape, sampler.x.shape[1]), shape, shape)]
    _draw_batch_kernel(SamplerArrays.from_sampler(sampler), iteration, *arrays)
    x, y, weight = map(torch.from_numpy, arrays)
    return Batch(x, y.to(sampler.target_dtype), weight)


@jit_kernel
def _draw_batch_kernel(
    sampler: SamplerArrays, iteration: int, x: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> None:
    for trial in range(len(x)):
        draw_trial_batch(sampler, trial, iteration, x[trial], y[trial], weight[trial])


@jit_helper
def draw_trial_batch(
    sampler: SamplerArrays,
    trial: int,
    iteration: int,
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
) -> None:
    """Write one trial's mini-batch to `x`, (rows, features), and to `y` and `weight`, (rows,)."""
    feature_count, scaling = x.shape[1], sampler.scaling[trial]
    iteration_vector = make_iota(0) * 0 + iteration
    key, salt = sampler.keys[trial, 0], sampler.keys[trial, 1]
    for start in range(0, len(y), LANES):
        sample_indices = draw_integer(
            sampler.row_counts[trial], key, salt, iteration_vector, make_iota(start)
        )
        for batch_row in range(start, min(start + LANES, len(y))):
            sample_index = extract_lane(sample_indices, batch_row - start)
            source_row = sampler.row_indices[trial, sample_index]
            target = sampler.y[trial, sample_index]
            row_weight = sampler.weight[trial, sample_index] / len(y)
            y[batch_row], weight[batch_row] = target, row_weight
            for feature in range(0, feature_count, LANES):
                lane_count = feature_count - feature
                scaled = scale_features(
                    load_masked(sampler.x, source_row * feature_count + feature, lane_count),
                    load_masked(scaling, feature, lane_count),
                    load_masked(scaling, feature + feature_count, lane_count),
                    load_masked(scaling, feature + 2 * feature_count, lane_count),
                    load_masked(scaling, feature + 3 * feature_count, lane_count),
                    load_masked(scaling, feature + 4 * feature_count, lane_count),
                    sampler.squash,
                    sampler.compress,
                )
                store_masked(x, batch_row * feature_count + feature, lane_count, to_float32(scaled))
