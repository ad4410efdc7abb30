"""The kernel that draws and preprocesses a mini-batch."""

import triton
import triton.language as tl
from torch import Tensor

from swarmfit.backends.interface import Batch, BatchSampler
from swarmfit.backends.triton.formulas import draw_integer, scale_features
from swarmfit.backends.triton.launch import launch_kernel

ROW_BLOCK, FEATURE_BLOCK = tl.constexpr(16), tl.constexpr(16)


def draw_batch(sampler: BatchSampler, iteration: Tensor, offset: int = 0) -> Batch:
    """Return the batch of `iteration + offset`. `iteration` is read on the device."""
    shape, feature_count = (len(sampler.keys), sampler.batch_size), sampler.x.shape[1]
    batch = Batch(
        sampler.y.new_empty(*shape, feature_count),
        sampler.y.new_empty(shape, dtype=sampler.target_dtype),
        sampler.y.new_empty(shape),
    )
    launch_kernel(
        draw_batch_kernel,
        (shape[0] * triton.cdiv(sampler.batch_size, ROW_BLOCK.value),),
        *(*sampler[:7], *batch[:3], iteration, offset),
        *(sampler.row_indices.shape[1], sampler.batch_size, feature_count),
        SQUASH=sampler.squash,
    )
    return batch


@triton.jit(do_not_specialize=["offset", "max_row_count", "batch_size", "feature_count"])
def draw_batch_kernel(
    table_ptr: tl.tensor,
    row_indices_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    class_weights_ptr: tl.tensor,
    row_counts_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    scaling_ptr: tl.tensor,
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    iteration_ptr: tl.tensor,
    offset: tl.tensor,
    max_row_count: tl.tensor,
    batch_size: tl.tensor,
    feature_count: tl.tensor,
    SQUASH: tl.constexpr,
) -> None:
    """Draw one block of one trial's rows."""
    block_count = tl.cdiv(batch_size, ROW_BLOCK)
    trial = (tl.program_id(0) // block_count).to(tl.int64)
    counters = tl.program_id(0) % block_count * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    key, salt = tl.load(keys_ptr + 2 * trial), tl.load(keys_ptr + 2 * trial + 1)
    iteration = tl.load(iteration_ptr).to(tl.int32) + offset
    indices = draw_integer(tl.load(row_counts_ptr + trial), key, salt, iteration, counters)
    indices += trial * max_row_count
    rows, row_mask = trial * batch_size + counters, counters < batch_size
    tl.store(y_ptr + rows, tl.load(targets_ptr + indices), row_mask)
    weights = tl.div_rn(tl.load(class_weights_ptr + indices), tl.cast(batch_size, tl.float32))
    tl.store(weight_ptr + rows, weights, row_mask)

    table_rows = tl.load(row_indices_ptr + indices).to(tl.int64)
    for start in range(0, feature_count, FEATURE_BLOCK):
        features = start + tl.arange(0, FEATURE_BLOCK)[None, :]
        mask, scaling = features < feature_count, scaling_ptr + trial * 5 * feature_count + features
        x = scale_features(
            tl.load(table_ptr + table_rows[:, None] * feature_count + features, mask),
            tl.load(scaling, mask),
            tl.load(scaling + feature_count, mask),
            tl.load(scaling + 2 * feature_count, mask),
            tl.load(scaling + 3 * feature_count, mask),
            tl.load(scaling + 4 * feature_count, mask),
            SQUASH,
            True,  # Compression is the identity within the limits, and costs less than a launch.
        )
        tl.store(x_ptr + rows[:, None] * feature_count + features, x, row_mask[:, None] & mask)
