"""Squared distances from differences, which are exact to the rounding of the rows' dtype."""

import triton
import triton.language as tl
from torch import Tensor

from swarmfit.backends.triton.launch import launch_kernel

PAIR_ROW_BLOCK, PAIR_CENTER_BLOCK = tl.constexpr(128), tl.constexpr(16)
ROW_TILE = 2048  # rows × features in one step of a kernel that reads whole rows


def choose_row_tile(feature_count: int, max_feature_block: int = 128) -> dict[str, int]:
    """Return the compile-time arguments of a kernel that loops over the features of some rows."""
    feature_block = min(triton.next_power_of_2(feature_count), max_feature_block)
    return {
        "FEATURES": feature_count,
        "FEATURE_BLOCK": feature_block,
        "ROW_BLOCK": min(256, ROW_TILE // feature_block),
    }


def compute_pairwise_distances(x: Tensor, centers: Tensor) -> Tensor:
    """Return the squared distances between rows and centres, (trials, clusters, rows)."""
    flat_centers = centers.to(x.dtype).contiguous().flatten(0, 1)
    squares = x.new_empty(len(flat_centers), len(x))
    block_count = triton.cdiv(len(x), PAIR_ROW_BLOCK.value)
    launch_kernel(
        pairwise_distances_kernel,
        (block_count * triton.cdiv(len(flat_centers), PAIR_CENTER_BLOCK.value),),
        *(x, flat_centers, squares, len(x), len(flat_centers)),
        FEATURES=x.shape[1],
    )
    return squares.view(*centers.shape[:2], len(x))


def compute_assigned_distances(x: Tensor, centers: Tensor, labels: Tensor) -> Tensor:
    """Return each row's squared distance from the centre that `labels` gives, (trials, rows)."""
    squares, tile = x.new_empty(labels.shape), choose_row_tile(x.shape[1])
    launch_kernel(
        assigned_distances_kernel,
        (triton.cdiv(labels.numel(), tile["ROW_BLOCK"]),),
        *(x, centers.to(x.dtype).contiguous(), labels.long().contiguous(), squares),
        *(len(labels), len(x), centers.shape[1]),
        **tile,
    )
    return squares


@triton.jit(do_not_specialize=["row_count", "center_count"])
def pairwise_distances_kernel(
    x_ptr: tl.tensor,
    centers_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    row_count: tl.tensor,
    center_count: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    block_count = tl.cdiv(center_count, PAIR_CENTER_BLOCK)
    program = tl.program_id(0).to(tl.int64)
    rows = program // block_count * PAIR_ROW_BLOCK + tl.arange(0, PAIR_ROW_BLOCK)
    centers = program % block_count * PAIR_CENTER_BLOCK + tl.arange(0, PAIR_CENTER_BLOCK)
    squares = compute_pair_distances(
        x_ptr, rows, row_count, centers_ptr, centers, center_count, FEATURES
    )
    mask = (centers < center_count)[:, None] & (rows < row_count)[None, :]
    tl.store(squares_ptr + centers[:, None] * row_count + rows[None, :], squares, mask)


@triton.jit
def compute_pair_distances(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    centers_ptr: tl.tensor,
    centers: tl.tensor,
    center_count: tl.tensor,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """Return the squared distances, (centers, rows). An index past the end repeats the last."""
    rows_ptr = x_ptr + tl.minimum(rows, row_count - 1)[None, :] * FEATURES
    centers_ptr += tl.minimum(centers, center_count - 1)[:, None] * FEATURES
    squares = tl.zeros([centers.shape[0], rows.shape[0]], x_ptr.dtype.element_ty)
    for feature in tl.range(FEATURES, loop_unroll_factor=4):
        differences = tl.load(rows_ptr + feature) - tl.load(centers_ptr + feature)
        squares += differences * differences
    return squares


@triton.jit(do_not_specialize=["trial_count", "row_count", "cluster_count"])
def assigned_distances_kernel(
    x_ptr: tl.tensor,
    centers_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    trial_count: tl.tensor,
    row_count: tl.tensor,
    cluster_count: tl.tensor,
    FEATURES: tl.constexpr,
    FEATURE_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    indices = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    trials = indices // row_count
    mask = trials < trial_count
    rows_ptr = x_ptr + (indices - trials * row_count) * FEATURES
    centers_ptr += (trials * cluster_count + tl.load(labels_ptr + indices, mask, 0)) * FEATURES
    squares = compute_row_distances(rows_ptr, centers_ptr, mask, FEATURES, FEATURE_BLOCK)
    tl.store(squares_ptr + indices, squares, mask)


@triton.jit
def compute_row_distances(
    rows_ptr: tl.tensor,
    centers_ptr: tl.tensor,
    row_mask: tl.tensor,
    FEATURES: tl.constexpr,
    FEATURE_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the squared distance between each row and the centre with the same index."""
    squares = tl.zeros([rows_ptr.shape[0], FEATURE_BLOCK], rows_ptr.dtype.element_ty)
    for start in range(0, FEATURES, FEATURE_BLOCK):
        features = start + tl.arange(0, FEATURE_BLOCK)[None, :]
        mask = row_mask[:, None] & (features < FEATURES)
        differences = tl.load(rows_ptr[:, None] + features, mask, 0.0)
        differences -= tl.load(centers_ptr[:, None] + features, mask, 0.0)
        squares += differences * differences
    return tl.sum(squares, 1)
