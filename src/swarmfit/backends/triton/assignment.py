"""Each row's nearest centre: a float16 filter on tensor cores, then an exact check of near ties.

The filter computes a rigorous lower bound on every squared distance, and an upper bound for the
centre with the smallest. A row is ambiguous if another centre's lower bound is below that. Only the
centres that pass this test are then measured, from differences in the rows' own dtype.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from swarmfit.backends.triton.distances import compute_row_distances
from swarmfit.backends.triton.launch import launch_kernel
from swarmfit.backends.triton.packing import PackedVectors, get_cosine_error
from swarmfit.backends.triton.swarm import INF

NORM_ERROR = tl.constexpr(2.0**-19)  # a bound on the relative error of a squared norm
MAX_SQUARE = tl.constexpr(1e36)  # Beyond this or its reciprocal, float32 bounds are unreliable.
PROGRAM_COUNT = 2048  # for a kernel that loops over a list whose length only the device knows


class Tiling(NamedTuple):
    row_block: int
    center_block: int
    width_block: int
    warp_count: int
    stage_count: int


def choose_tilings(width: int) -> tuple[Tiling, Tiling]:
    """Return the tilings of `filter_kernel` and `resolve_kernel` for a packed width."""
    if width <= 128:
        return Tiling(128, 64, width, 4, 2), Tiling(32, 128, min(width, 64), 4, 2)
    return Tiling(128, 128, 64, 8, 3), Tiling(32, 128, 64, 4, 3)


class AssignmentBuffers(NamedTuple):
    """The state of repeated assignments. The first five tensors are (trials, rows)."""

    labels: Tensor  # the labels that `cluster_sums.update_sums` last applied, or -1
    keys: Tensor  # for a listed row: a float64 squared distance whose low bits are the new label
    upper_bounds: Tensor  # for an ambiguous row
    ambiguous_rows: Tensor
    listed_rows: Tensor  # those that are ambiguous, or whose label differs from `labels`
    counts: Tensor  # (trials, 2): the lengths of those two lists

    @classmethod
    def from_rows(cls, x: Tensor, trial_count: int) -> Self:
        """Allocate buffers on the device of `x`, with every row unassigned."""
        shape = trial_count, len(x)
        dtypes = torch.int64, torch.float32, torch.int32, torch.int32
        return cls._make(
            [
                x.new_full(shape, -1, dtype=torch.int32),
                *(x.new_empty(shape, dtype=dtype) for dtype in dtypes),
                x.new_empty(trial_count, 2, dtype=torch.int32),
            ]
        )


def get_label_mask(cluster_count: int) -> int:
    """Return the bits of a key that hold the label."""
    return triton.next_power_of_2(cluster_count) - 1


def assign_rows(
    x: Tensor,
    packed_rows: PackedVectors,
    centers: Tensor,
    packed_centers: PackedVectors,
    buffers: AssignmentBuffers,
    active: Tensor,
) -> None:
    """Fill the lists and keys of the trials that are `active`. The others' lists become empty."""
    trial_count, cluster_count, feature_count = centers.shape
    width = packed_rows.directions.shape[1]
    arguments = *packed_rows, *packed_centers, *buffers, len(x), cluster_count
    constants = {"WIDTH": width, "COSINE_ERROR": get_cosine_error(feature_count)}
    filter_tiling, resolve_tiling = choose_tilings(width)
    buffers.counts.zero_()
    launch_kernel(
        filter_kernel,
        (trial_count * triton.cdiv(len(x), filter_tiling.row_block),),
        *(active, *arguments),
        **constants | _get_options(filter_tiling),
    )
    tile_count = trial_count * triton.cdiv(cluster_count, resolve_tiling.center_block)
    block_count = triton.cdiv(len(x), resolve_tiling.row_block)
    launch_kernel(
        resolve_kernel,
        (tile_count, min(block_count, triton.cdiv(PROGRAM_COUNT, tile_count))),
        *(x, centers, *arguments, get_label_mask(cluster_count)),
        **constants | _get_options(resolve_tiling),
        FEATURES=feature_count,
        FEATURE_BLOCK=min(triton.next_power_of_2(feature_count), 128),
    )


def _get_options(tiling: Tiling) -> dict[str, int]:
    names = "ROW_BLOCK", "CENTER_BLOCK", "WIDTH_BLOCK", "num_warps", "num_stages"
    return dict(zip(names, tiling, strict=True))


@triton.jit
def compute_lower_bounds(
    rows_ptr: tl.tensor,
    row_norms: tl.tensor,
    center_directions_ptr: tl.tensor,
    center_norms_ptr: tl.tensor,
    centers: tl.tensor,
    cluster_count: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    COSINE_ERROR: tl.constexpr,
) -> tl.tensor:
    """Return lower bounds on the squared distances, (rows, centers); infinity past the end."""
    columns = tl.arange(0, WIDTH_BLOCK)
    centers_ptr = center_directions_ptr + tl.minimum(centers, cluster_count - 1) * WIDTH
    cosines = tl.full([rows_ptr.shape[0], centers.shape[0]], COSINE_ERROR, tl.float32)
    for start in range(0, WIDTH, WIDTH_BLOCK):
        row_tile = tl.load(rows_ptr[:, None] + start + columns[None, :])
        cosines = tl.dot(
            row_tile, tl.load(centers_ptr[None, :] + start + columns[:, None]), cosines
        )
    center_norms = tl.load(
        center_norms_ptr + centers[None, :], centers[None, :] < cluster_count, INF
    )
    factors = center_norms * (1 - NORM_ERROR) + (-2 * row_norms)[:, None] * cosines
    return factors * center_norms + (row_norms * row_norms * (1 - NORM_ERROR))[:, None]


@triton.jit(do_not_specialize=["row_count", "cluster_count"])
def filter_kernel(
    active_ptr: tl.tensor,
    row_directions_ptr: tl.tensor,
    row_norms_ptr: tl.tensor,
    center_directions_ptr: tl.tensor,
    center_norms_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    upper_bounds_ptr: tl.tensor,
    ambiguous_rows_ptr: tl.tensor,
    listed_rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    row_count: tl.tensor,
    cluster_count: tl.tensor,
    WIDTH: tl.constexpr,
    COSINE_ERROR: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    CENTER_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
) -> None:
    """Filter one block of rows against all of one trial's centres."""
    trial_count = tl.num_programs(0) // tl.cdiv(row_count, ROW_BLOCK)
    trial = (tl.program_id(0) % trial_count).to(tl.int64)
    if tl.load(active_ptr + trial) == 0:
        return
    rows = tl.program_id(0) // trial_count * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    row_mask, rows = rows < row_count, tl.minimum(rows, row_count - 1)
    rows_ptr, row_norms = (
        row_directions_ptr + rows.to(tl.int64) * WIDTH,
        tl.load(row_norms_ptr + rows),
    )
    center_directions_ptr += trial * cluster_count * WIDTH
    center_norms_ptr += trial * cluster_count

    # Bounds are compared as int32 keys whose low bits are the column, so `min` is also `argmin`.
    columns, labels = tl.arange(0, CENTER_BLOCK), tl.zeros([ROW_BLOCK], tl.int32)
    first = tl.full([ROW_BLOCK], 0x7FFFFFFF, tl.int32)
    second = first
    for start in range(0, cluster_count, CENTER_BLOCK):
        bounds = compute_lower_bounds(
            rows_ptr, row_norms, center_directions_ptr, center_norms_ptr, start + columns,
            cluster_count, WIDTH, WIDTH_BLOCK, COSINE_ERROR,
        )  # fmt: skip
        keys = (bounds.to(tl.int32, bitcast=True) & -CENTER_BLOCK) | columns[None, :]
        smallest = tl.min(keys, 1)
        # The smallest key wraps around to the largest unsigned value.
        gaps = tl.min((keys + (-1 - smallest)[:, None]).to(tl.uint32, bitcast=True), 1)
        second_smallest = gaps.to(tl.int32, bitcast=True) + smallest + 1
        second = tl.minimum(tl.minimum(second, second_smallest), tl.maximum(first, smallest))
        labels = tl.where(smallest < first, start + (smallest & (CENTER_BLOCK - 1)), labels)
        first = tl.minimum(first, smallest)

    labels = tl.minimum(labels, cluster_count - 1)
    center_norms, lower = tl.load(center_norms_ptr + labels), first.to(tl.float32, bitcast=True)
    upper = lower + tl.abs(lower) * (CENTER_BLOCK * 2.0**-21) + 1 / MAX_SQUARE
    upper += 4 * COSINE_ERROR * row_norms * center_norms
    upper += 2 * NORM_ERROR * (row_norms * row_norms + center_norms * center_norms)
    upper = tl.where((upper < MAX_SQUARE) & (row_norms * row_norms < MAX_SQUARE), upper, INF)
    is_ambiguous = row_mask & ((second <= upper.to(tl.int32, bitcast=True)) | (upper == INF))

    offset = trial * row_count
    is_listed = is_ambiguous | (row_mask & (labels != tl.load(labels_ptr + offset + rows)))
    tl.store(keys_ptr + offset + rows, labels.to(tl.int64) | 0x7FF0000000000000, is_listed)
    tl.store(upper_bounds_ptr + offset + rows, upper, is_ambiguous)
    append_rows(ambiguous_rows_ptr + offset, counts_ptr + 2 * trial, rows, is_ambiguous)
    append_rows(listed_rows_ptr + offset, counts_ptr + 2 * trial + 1, rows, is_listed)


@triton.jit
def append_rows(
    list_ptr: tl.tensor, count_ptr: tl.tensor, rows: tl.tensor, mask: tl.tensor
) -> None:
    """Append `rows[mask]` to a list. Its order varies between runs, but no result depends on it."""
    flags = mask.to(tl.int32)
    count = tl.sum(flags)
    if count > 0:
        start = tl.atomic_add(count_ptr, count, sem="relaxed")
        tl.store(list_ptr + start + tl.cumsum(flags, 0) - 1, rows, mask)


@triton.jit(do_not_specialize=["row_count", "cluster_count", "label_mask"])
def resolve_kernel(
    x_ptr: tl.tensor,
    centers_ptr: tl.tensor,
    row_directions_ptr: tl.tensor,
    row_norms_ptr: tl.tensor,
    center_directions_ptr: tl.tensor,
    center_norms_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    upper_bounds_ptr: tl.tensor,
    ambiguous_rows_ptr: tl.tensor,
    listed_rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    row_count: tl.tensor,
    cluster_count: tl.tensor,
    label_mask: tl.tensor,
    WIDTH: tl.constexpr,
    COSINE_ERROR: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    CENTER_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    FEATURES: tl.constexpr,
    FEATURE_BLOCK: tl.constexpr,
) -> None:
    """Measure the candidates among one block of centres, for some of a trial's ambiguous rows."""
    block_count = tl.cdiv(cluster_count, CENTER_BLOCK)
    trial = (tl.program_id(0) // block_count).to(tl.int64)
    centers = tl.program_id(0) % block_count * CENTER_BLOCK + tl.arange(0, CENTER_BLOCK)
    center_directions_ptr += trial * cluster_count * WIDTH
    center_norms_ptr += trial * cluster_count
    offset, count = trial * row_count, tl.load(counts_ptr + 2 * trial)
    for start in range(tl.program_id(1) * ROW_BLOCK, count, tl.num_programs(1) * ROW_BLOCK):
        slots = start + tl.arange(0, ROW_BLOCK)
        rows = tl.load(ambiguous_rows_ptr + offset + tl.minimum(slots, count - 1)).to(tl.int64)
        bounds = compute_lower_bounds(
            row_directions_ptr + rows * WIDTH, tl.load(row_norms_ptr + rows), center_directions_ptr,
            center_norms_ptr, centers, cluster_count, WIDTH, WIDTH_BLOCK, COSINE_ERROR,
        )  # fmt: skip
        is_excluded = bounds > tl.load(upper_bounds_ptr + offset + rows)[:, None]
        remaining = tl.where(is_excluded, cluster_count, centers[None, :])
        candidates = tl.min(remaining, 1)
        while tl.min(candidates) < cluster_count:
            mask = candidates < cluster_count
            candidates_ptr = centers_ptr + (trial * cluster_count + candidates) * FEATURES
            squares = compute_row_distances(
                x_ptr + rows * FEATURES, candidates_ptr, mask, FEATURES, FEATURE_BLOCK
            )
            bits = squares.to(tl.float64).to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
            keys = (bits & ~tl.cast(label_mask, tl.int64)) | candidates
            tl.atomic_min(keys_ptr + offset + rows, keys, mask, sem="relaxed")
            remaining = tl.where(remaining > candidates[:, None], remaining, cluster_count)
            candidates = tl.min(remaining, 1)
