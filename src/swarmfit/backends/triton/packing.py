"""Vectors as a float32 norm and a float16 direction, for approximate distances on tensor cores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swarmfit.backends.triton.distances import choose_row_tile, compute_row_distances
from swarmfit.backends.triton.launch import launch_kernel

# Up to this many features, a direction is split into a high and a low float16 part. Rows are packed
# as (high, high, low) and centres as (high, low, high), so one product is nearly as precise as
# float32. Neighbouring centres are too close for float16 in so few dimensions.
MAX_SPLIT_FEATURES = 10
ROW_LOW_PART, CENTER_LOW_PART = 2, 1


class PackedVectors(NamedTuple):
    directions: Tensor  # (vectors, packed width), float16
    norms: Tensor  # (vectors,), float32


def get_packed_width(feature_count: int) -> int:
    width = 3 * feature_count if feature_count <= MAX_SPLIT_FEATURES else feature_count
    return max(16, triton.next_power_of_2(width)) if width <= 64 else triton.cdiv(width, 64) * 64


def get_cosine_error(feature_count: int) -> float:
    """Return an upper bound on the error of the product of two packed directions."""
    rounding_error = 0 if feature_count <= MAX_SPLIT_FEATURES else 2.0**-10
    return rounding_error + (get_packed_width(feature_count) + 16) * 2.0**-23


def pack_vectors(vectors: Tensor, shift: Tensor, low_part: int) -> PackedVectors:
    """Pack `vectors - shift`, where `vectors` is contiguous, (vectors, features)."""
    vector_count, feature_count = vectors.shape
    width = get_packed_width(feature_count)
    packed = PackedVectors(
        vectors.new_empty(vector_count, width, dtype=torch.float16),
        vectors.new_empty(vector_count, dtype=torch.float32),
    )
    tile = choose_row_tile(width) | {"FEATURES": feature_count}
    launch_kernel(
        pack_kernel,
        (triton.cdiv(vector_count, tile["ROW_BLOCK"]),),
        *(vectors, shift, *packed, vector_count),
        **tile,
        WIDTH=width,
        LOW_PART=low_part if feature_count <= MAX_SPLIT_FEATURES else 0,
    )
    return packed


@triton.jit(do_not_specialize=["vector_count"])
def pack_kernel(
    vectors_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    vector_count: tl.tensor,
    FEATURES: tl.constexpr,
    FEATURE_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    LOW_PART: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    row_mask, rows_ptr = rows < vector_count, vectors_ptr + rows * FEATURES
    shifts_ptr = shift_ptr + tl.zeros([ROW_BLOCK], tl.int32)
    norms = tl.sqrt(compute_row_distances(rows_ptr, shifts_ptr, row_mask, FEATURES, FEATURE_BLOCK))
    tl.store(norms_ptr + rows, norms, row_mask)
    scales = tl.where(norms > 0, 1 / norms, 0.0)[:, None]
    for start in range(0, WIDTH, FEATURE_BLOCK):
        columns = start + tl.arange(0, FEATURE_BLOCK)[None, :]
        features = columns % FEATURES if LOW_PART else columns
        mask = columns < (3 * FEATURES if LOW_PART else FEATURES)
        values = tl.load(rows_ptr[:, None] + features, row_mask[:, None] & mask, 0.0)
        directions = ((values - tl.load(shift_ptr + features, mask, 0.0)) * scales).to(tl.float32)
        if LOW_PART:
            remainders = directions - directions.to(tl.float16).to(tl.float32)
            directions = tl.where(columns // FEATURES == LOW_PART, remainders, directions)
        offsets = rows[:, None] * WIDTH + columns
        tl.store(directions_ptr + offsets, directions, row_mask[:, None] & (columns < WIDTH))
