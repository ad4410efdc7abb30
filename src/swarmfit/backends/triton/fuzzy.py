"""The sums of Fuzzy C-Means.

One kernel stores the squared distances and each row's normalization. The other turns them into the
weights `u**m`, and multiplies those by the rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from swarmfit.backends.triton.cluster_sums import Table, load_shifted, load_weights
from swarmfit.backends.triton.distances import (
    PAIR_CENTER_BLOCK,
    PAIR_ROW_BLOCK,
    compute_pair_distances,
)
from swarmfit.backends.triton.formulas import compute_unnormalized_membership
from swarmfit.backends.triton.launch import launch_kernel
from swarmfit.backends.triton.matmul import multiply_matrices, split_tf32
from swarmfit.backends.triton.operations import clamp, power

SUM_ROW_BLOCK = tl.constexpr(32)
MAX_TILE_COUNT = 4096  # for each trial, in `fuzzy_sums_kernel`
TIGHTNESS = tl.constexpr(2.0**-16)
TOTAL_COUNT = 4  # the weight, the objective, and the sums of u**2 and -u ln u


def compute_fuzzy_sums(
    table: Table, centers: Tensor, m: Tensor, active: Tensor, with_scores: bool
) -> Tensor:
    """Return each cluster's weighted sum of `x - origin`, followed by `TOTAL_COUNT` totals.

    `centers` are contiguous and in the units and dtype of the rows, and `m` is on the device.
    """
    x, (trial_count, cluster_count, feature_count) = table.x, centers.shape
    limits = torch.finfo(x.dtype)
    squares = x.new_empty(trial_count, cluster_count, len(x))
    normalizers = x.new_empty(trial_count, 2, len(x))
    arguments = m, active, squares, normalizers, len(x), cluster_count
    launch_kernel(
        normalize_kernel,
        (trial_count * triton.cdiv(len(x), PAIR_ROW_BLOCK.value),),
        *(x, centers, *arguments),
        FEATURES=feature_count,
        TINY=limits.tiny,
        HUGE=limits.max * 2.0**-32,
    )

    block_count = triton.cdiv(len(x), SUM_ROW_BLOCK.value)
    feature_block = min(max(16, triton.next_power_of_2(feature_count)), 64)
    tile_count = triton.cdiv(cluster_count, PAIR_CENTER_BLOCK.value)
    feature_block_count = triton.cdiv(feature_count, feature_block)
    split_count = min(block_count, triton.cdiv(MAX_TILE_COUNT, tile_count * feature_block_count))
    parts = table.origin.new_zeros(
        trial_count, split_count, cluster_count, feature_count + TOTAL_COUNT
    )
    launch_kernel(
        fuzzy_sums_kernel,
        (trial_count * tile_count, feature_block_count, split_count),
        *(*table, *arguments, parts),
        FEATURES=feature_count,
        FEATURE_BLOCK=feature_block,
        WITH_SCORES=with_scores,
        num_warps=feature_block // 16,
        num_stages=1,
    )
    return parts.sum(1)


@triton.jit(do_not_specialize=["row_count", "cluster_count"])
def normalize_kernel(
    x_ptr: tl.tensor,
    centers_ptr: tl.tensor,
    m_ptr: tl.tensor,
    active_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    normalizers_ptr: tl.tensor,
    row_count: tl.tensor,
    cluster_count: tl.tensor,
    FEATURES: tl.constexpr,
    TINY: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """Store each row's squared distances, their minimum, and its sum of raw memberships."""
    block_count = tl.cdiv(row_count, PAIR_ROW_BLOCK)
    program = tl.program_id(0).to(tl.int64)
    trial, rows = (
        program // block_count,
        program % block_count * PAIR_ROW_BLOCK + tl.arange(0, PAIR_ROW_BLOCK),
    )
    if tl.load(active_ptr + trial) == 0:
        return
    centers_ptr += trial * cluster_count * FEATURES
    m = tl.load(m_ptr)
    min_squares, totals = (
        tl.full([PAIR_ROW_BLOCK], HUGE, m.dtype),
        tl.zeros([PAIR_ROW_BLOCK], m.dtype),
    )
    for start in range(0, cluster_count, PAIR_CENTER_BLOCK):
        centers = start + tl.arange(0, PAIR_CENTER_BLOCK)
        squares = compute_pair_distances(
            x_ptr, rows, row_count, centers_ptr, centers, cluster_count, FEATURES
        )
        squares, mask = clamp(squares, TINY, HUGE), centers[:, None] < cluster_count
        offsets = (trial * cluster_count + centers[:, None]) * row_count + rows[None, :]
        tl.store(squares_ptr + offsets, squares, mask & (rows[None, :] < row_count))
        previous, min_squares = min_squares, tl.minimum(min_squares, tl.min(squares, 0))
        totals *= compute_unnormalized_membership(previous, min_squares, m)[0]
        memberships = compute_unnormalized_membership(squares, min_squares[None, :], m)[0]
        totals += tl.sum(tl.where(mask, memberships, 0.0), 0)
    tl.store(normalizers_ptr + 2 * trial * row_count + rows, min_squares, rows < row_count)
    tl.store(normalizers_ptr + (2 * trial + 1) * row_count + rows, totals, rows < row_count)


@triton.jit(do_not_specialize=["row_count", "cluster_count"])
def fuzzy_sums_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    m_ptr: tl.tensor,
    active_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    normalizers_ptr: tl.tensor,
    row_count: tl.tensor,
    cluster_count: tl.tensor,
    parts_ptr: tl.tensor,
    FEATURES: tl.constexpr,
    FEATURE_BLOCK: tl.constexpr,
    WITH_SCORES: tl.constexpr,
) -> None:
    """Sum one block of a trial's centres and one block of features over one split of the rows."""
    block_count = tl.cdiv(cluster_count, PAIR_CENTER_BLOCK)
    trial = (tl.program_id(0) // block_count).to(tl.int64)
    if tl.load(active_ptr + trial) == 0:
        return
    centers = tl.program_id(0) % block_count * PAIR_CENTER_BLOCK + tl.arange(0, PAIR_CENTER_BLOCK)
    features = tl.program_id(1) * FEATURE_BLOCK + tl.arange(0, FEATURE_BLOCK)
    squares_ptr += (trial * cluster_count + tl.minimum(centers, cluster_count - 1)) * row_count
    normalizers_ptr += 2 * trial * row_count
    m = tl.load(m_ptr)
    sums = tl.zeros([PAIR_CENTER_BLOCK, FEATURE_BLOCK], tl.float64)
    total_weights = tl.zeros([PAIR_CENTER_BLOCK, SUM_ROW_BLOCK], m.dtype)
    objective, coefficient, entropy = total_weights, total_weights, total_weights
    stride = tl.num_programs(2) * SUM_ROW_BLOCK
    for start in range(tl.program_id(2) * SUM_ROW_BLOCK, row_count, stride):
        rows = (start + tl.arange(0, SUM_ROW_BLOCK)).to(tl.int64)
        row_mask = rows < row_count
        min_squares = tl.load(normalizers_ptr + rows, row_mask, 0.0)[None, :]
        totals = tl.load(normalizers_ptr + row_count + rows, row_mask, 1.0)[None, :]
        row_weights = load_weights(weight_ptr, rows, row_mask).to(m.dtype)[None, :]
        squares = tl.load(squares_ptr[:, None] + rows[None, :], row_mask[None, :], 1.0)
        memberships, weights = compute_unnormalized_membership(squares, min_squares, m)
        weights *= power(totals, -m) * row_weights
        values = load_shifted(x_ptr, origin_ptr, rows, row_mask, features, FEATURES, m.dtype)
        # Float32 would lose the digits of clusters that are this tight, relative to their extent.
        if m.dtype == tl.float64 or tl.max(min_squares) < TIGHTNESS * tl.max(values * values):
            sums = tl.dot(
                weights.to(tl.float64), values.to(tl.float64), sums, "ieee", out_dtype=tl.float64
            )
        else:
            sums += multiply_matrices(split_tf32(weights), values)
        total_weights += weights
        objective += weights * squares
        if WITH_SCORES:
            u = memberships / totals
            coefficient += u * u * row_weights
            entropy -= tl.where(u > 0, u * tl.log(u), 0.0) * row_weights

    parts_ptr += ((trial * tl.num_programs(2) + tl.program_id(2)) * cluster_count + centers) * (
        FEATURES + 4
    )
    mask = centers < cluster_count
    tl.store(
        parts_ptr[:, None] + features[None, :], sums, mask[:, None] & (features < FEATURES)[None, :]
    )
    if tl.program_id(1) == 0:
        results = total_weights, objective, coefficient, entropy
        for index in tl.static_range(4):
            tl.store(parts_ptr + FEATURES + index, tl.sum(results[index].to(tl.float64), 1), mask)
