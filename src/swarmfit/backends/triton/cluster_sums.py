"""Cluster sums in int64 fixed point, which atomics update in any order with the same result.

Subtracting a row is exact too, so a Lloyd iteration touches only the rows whose label changed.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swarmfit.backends.cluster_sums import WEIGHT
from swarmfit.backends.torch.fixed_point import get_fixed_point_scale
from swarmfit.backends.triton.assignment import PROGRAM_COUNT, AssignmentBuffers, get_label_mask
from swarmfit.backends.triton.distances import choose_row_tile
from swarmfit.backends.triton.formulas import LOW_WORD_SCALE, split_fixed_point
from swarmfit.backends.triton.launch import launch_kernel

# Small sums are replicated up to this size, since atomics on one address are serialized.
REPLICATED_SIZE, MAX_REPLICAS = 2**15, 32
DECODE_BLOCK = tl.constexpr(256)


class Table(NamedTuple):
    x: Tensor
    weight: Tensor | None
    origin: Tensor


def compute_total_sums(table: Table) -> Tensor:
    """Return the sums of all rows as one cluster, (features + 2,)."""
    (row_count, feature_count), tile = table.x.shape, choose_row_tile(table.x.shape[1])
    block_count = triton.cdiv(feature_count, tile["FEATURE_BLOCK"])
    split_count = min(triton.cdiv(row_count, tile["ROW_BLOCK"]), triton.cdiv(1024, block_count))
    parts = table.origin.new_zeros(block_count, split_count, feature_count + 2)
    launch_kernel(total_sums_kernel, (split_count, block_count), *table, parts, row_count, **tile)
    return parts.sum((0, 1))


def get_scales(total_sums: Tensor) -> Tensor:
    """Return the fixed-point scales of a feature, of the weight and of the square, (3,)."""
    # By the Cauchy-Schwarz inequality, this bounds the absolute sum of any feature.
    feature_bound = total_sums[WEIGHT:].sqrt().prod(0, keepdim=True)
    return get_fixed_point_scale(torch.cat([feature_bound, total_sums[WEIGHT:]]))


def allocate_sums(table: Table, trial_count: int, cluster_count: int) -> Tensor:
    """Return zeros of shape (trials, replicas, 2 words, clusters, features + 2)."""
    column_count = table.x.shape[1] + 2
    replica_count = min(REPLICATED_SIZE // (cluster_count * column_count), len(table.x) // 4096)
    shape = trial_count, min(max(replica_count, 1), MAX_REPLICAS), 2, cluster_count, column_count
    return table.x.new_zeros(shape, dtype=torch.int64)


def update_sums(table: Table, scales: Tensor, buffers: AssignmentBuffers, words: Tensor) -> Tensor:
    """Move the listed rows to their new clusters in `words`, and return the sums in float64."""
    trial_count, replica_count, _, cluster_count, column_count = words.shape
    tile = choose_row_tile(table.x.shape[1])
    tile["ROW_BLOCK"] //= 2
    block_count = triton.cdiv(len(table.x), tile["ROW_BLOCK"])
    launch_kernel(
        move_rows_kernel,
        (trial_count, min(block_count, triton.cdiv(PROGRAM_COUNT, trial_count))),
        *(*table, scales, buffers.labels, buffers.keys, buffers.listed_rows, buffers.counts, words),
        *(len(table.x), cluster_count, get_label_mask(cluster_count), replica_count),
        **tile,
    )
    sums = table.origin.new_empty(trial_count, cluster_count, column_count)
    launch_kernel(
        decode_sums_kernel,
        (triton.cdiv(sums.numel(), DECODE_BLOCK.value),),
        *(words, scales, sums, trial_count, cluster_count, replica_count),
        FEATURES=column_count - 2,
    )
    return sums


@triton.jit
def load_weights(weight_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    """Return the rows' float64 weights, which are 0 outside `row_mask`."""
    if weight_ptr is None:
        weights = row_mask.to(tl.float64)
    else:
        weights = tl.load(weight_ptr + rows, row_mask, 0.0)
    return weights


@triton.jit
def load_shifted(
    x_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    features: tl.tensor,
    FEATURES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return `x - origin` in `DTYPE`, (rows, features), with zeros outside the table."""
    features = features[None, :]
    mask = row_mask[:, None] & (features < FEATURES)
    values = tl.load(x_ptr + rows[:, None] * FEATURES + features, mask, 0.0).to(DTYPE)
    origin = tl.load(origin_ptr + features, features < FEATURES, 0.0).to(DTYPE)
    return tl.where(mask, values - origin, 0.0)


@triton.jit(do_not_specialize=["row_count"])
def total_sums_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    row_count: tl.tensor,
    FEATURES: tl.constexpr,
    FEATURE_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    """Sum one block of features over one split of the rows."""
    features = tl.program_id(1) * FEATURE_BLOCK + tl.arange(0, FEATURE_BLOCK)
    sums = tl.zeros([ROW_BLOCK, FEATURE_BLOCK], tl.float64)
    squares, total_weights = sums, tl.zeros([ROW_BLOCK], tl.float64)
    for start in range(tl.program_id(0) * ROW_BLOCK, row_count, tl.num_programs(0) * ROW_BLOCK):
        rows = (start + tl.arange(0, ROW_BLOCK)).to(tl.int64)
        weights = load_weights(weight_ptr, rows, rows < row_count)
        values = load_shifted(
            x_ptr, origin_ptr, rows, rows < row_count, features, FEATURES, tl.float64
        )
        sums += weights[:, None] * values
        squares += weights[:, None] * values * values
        total_weights += weights
    parts_ptr += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * (
        FEATURES + 2
    )
    tl.store(parts_ptr + features, tl.sum(sums, 0), features < FEATURES)
    tl.store(parts_ptr + FEATURES, tl.sum(total_weights), tl.program_id(1) == 0)
    tl.store(parts_ptr + FEATURES + 1, tl.sum(squares))


@triton.jit(do_not_specialize=["row_count", "cluster_count", "label_mask", "replica_count"])
def move_rows_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    listed_rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    words_ptr: tl.tensor,
    row_count: tl.tensor,
    cluster_count: tl.tensor,
    label_mask: tl.tensor,
    replica_count: tl.tensor,
    FEATURES: tl.constexpr,
    FEATURE_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    """Apply the new labels of some of one trial's listed rows."""
    trial = tl.program_id(0).to(tl.int64)
    offset, count = trial * row_count, tl.load(counts_ptr + 2 * trial + 1)
    word_stride = cluster_count * (FEATURES + 2)
    words_ptr += (trial * replica_count + tl.program_id(1) % replica_count) * 2 * word_stride
    for start in range(tl.program_id(1) * ROW_BLOCK, count, tl.num_programs(1) * ROW_BLOCK):
        slots = start + tl.arange(0, ROW_BLOCK)
        rows = tl.load(listed_rows_ptr + offset + slots, slots < count, 0).to(tl.int64)
        old_labels = tl.load(labels_ptr + offset + rows, slots < count, 0)
        new_labels = (tl.load(keys_ptr + offset + rows, slots < count, 0) & label_mask).to(tl.int32)
        is_moved = new_labels != old_labels
        weights, squares = (
            load_weights(weight_ptr, rows, is_moved),
            tl.zeros([ROW_BLOCK], tl.float64),
        )
        for first_feature in range(0, FEATURES, FEATURE_BLOCK):
            features = first_feature + tl.arange(0, FEATURE_BLOCK)
            values = load_shifted(x_ptr, origin_ptr, rows, is_moved, features, FEATURES, tl.float64)
            squares += tl.sum(values * values, 1)
            values *= (weights * tl.load(scales_ptr))[:, None]
            move_values(
                words_ptr + features[None, :], word_stride, old_labels, new_labels, values, FEATURES
            )
        columns = tl.arange(0, 2)[None, :]
        values = tl.where(columns == 0, 1.0, squares[:, None]) * weights[:, None]
        values *= tl.load(scales_ptr + 1 + columns)
        move_values(
            words_ptr + FEATURES + columns, word_stride, old_labels, new_labels, values, FEATURES
        )
        tl.debug_barrier()  # Every thread must load the old labels before one overwrites them.
        tl.store(labels_ptr + offset + rows, new_labels, is_moved)


@triton.jit
def move_values(
    columns_ptr: tl.tensor,
    word_stride: tl.tensor,
    old_labels: tl.tensor,
    new_labels: tl.tensor,
    values: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """Move scaled `values` from `old_labels` to `new_labels`. A zero word skips its atomics."""
    old_ptr, new_ptr = (
        columns_ptr + old_labels[:, None] * (FEATURES + 2),
        columns_ptr + new_labels[:, None] * (FEATURES + 2),
    )
    words = split_fixed_point(values)
    for index in tl.static_range(2):
        word, offset = words[index], index * word_stride
        tl.atomic_add(new_ptr + offset, word, word != 0, sem="relaxed")
        tl.atomic_add(
            old_ptr + offset, -word, (word != 0) & (old_labels[:, None] >= 0), sem="relaxed"
        )


@triton.jit(do_not_specialize=["trial_count", "cluster_count", "replica_count"])
def decode_sums_kernel(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    trial_count: tl.tensor,
    cluster_count: tl.tensor,
    replica_count: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    indices = tl.program_id(0).to(tl.int64) * DECODE_BLOCK + tl.arange(0, DECODE_BLOCK)
    word_stride = cluster_count * (FEATURES + 2)
    trials, cells = indices // word_stride, indices % word_stride
    mask = trials < trial_count
    high = tl.zeros([DECODE_BLOCK], tl.int64)
    low = high
    for replica in tl.range(replica_count, loop_unroll_factor=4):
        cells_ptr = words_ptr + (trials * replica_count + replica) * 2 * word_stride + cells
        high += tl.load(cells_ptr, mask, 0)
        low += tl.load(cells_ptr + word_stride, mask, 0)
    scales = tl.load(scales_ptr + tl.maximum(cells % (FEATURES + 2) - FEATURES + 1, 0))
    sums = (high.to(tl.float64) + low.to(tl.float64) / LOW_WORD_SCALE) / scales
    tl.store(sums_ptr + indices, sums, mask)
