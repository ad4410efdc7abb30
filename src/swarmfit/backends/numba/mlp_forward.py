"""The forward pass of `LANES` networks at once, as `models.FeedForward` defines it."""

from typing import NamedTuple

import numpy as np

from swarmfit.backends.formulas import ACTIVATION_NAMES, IDENTITY, RELU, TANH, apply_activation
from swarmfit.backends.interface import MLPSpec
from swarmfit.backends.numba.dense import (
    BLOCK_ROWS,
    TILE_ROWS,
    UNIT_STRIDE,
    apply_first_layer,
    apply_inner_layer,
    load_row_block,
)
from swarmfit.backends.numba.jit import jit_helper, jit_inline
from swarmfit.backends.numba.simd_lanes import transpose_block
from swarmfit.backends.numba.simd_math import TANH_SATURATION, compute_bounded_tanh
from swarmfit.backends.numba.simd_memory import (
    allocate_aligned,
    load_strided_rows,
    load_vector,
    store_block,
)
from swarmfit.backends.numba.simd_types import LANES


class PackedMLP(NamedTuple):
    """An architecture, and one thread's buffers for `LANES` networks."""

    widths: np.ndarray  # from the features to the outputs
    activations: np.ndarray  # the index in `ACTIVATION_NAMES`, for each layer
    weights: np.ndarray  # (dims, LANES), followed by padding that `pack_weights` overwrites
    tiles: np.ndarray  # (2, widest layer + 1, TILE_ROWS, LANES); layers alternate between the two

    @classmethod
    def from_spec(cls, spec: MLPSpec) -> PackedMLP:
        widths, dim_count = spec.widths, sum(spec.layer_sizes)
        assert len(spec.activations) == len(widths) - 2 and min(widths) > 0
        activations = np.array([*map(ACTIVATION_NAMES.index, spec.activations), IDENTITY], np.int64)
        weights = allocate_aligned(np.float32, dim_count + LANES, LANES)[:dim_count]
        tiles = allocate_aligned(np.float32, 2, spec.max_width + 1, TILE_ROWS, LANES)
        return cls(np.array(widths, np.int64), activations, weights, tiles)


@jit_helper
def pack_weights(position: np.ndarray, first_particle: int, weights: np.ndarray) -> None:
    """Transpose `LANES` rows of `position`, (particles, dims), into `weights`, (dims, LANES).

    Lanes beyond the last particle repeat it.
    """
    particle_count, dim_count = position.shape
    max_displacement = (min(LANES, particle_count - first_particle) - 1) * dim_count
    for dim in range(0, dim_count, LANES):
        offset = first_particle * dim_count + dim
        block = load_strided_rows(position, offset, dim_count, max_displacement, dim_count - dim)
        store_block(weights, dim * LANES, transpose_block(block), LANES)


@jit_inline
def subtract_first_output(network: PackedMLP) -> None:
    """Make the second of two outputs their difference, so that the first can be skipped."""
    weights, weight_stride = network.weights, (network.widths[-2] + 1) * LANES
    for offset in range(weights.size - weight_stride, weights.size, LANES):
        difference = load_vector(weights, offset) - load_vector(weights, offset - weight_stride)
        store_block(weights, offset, difference)


@jit_inline
def run_forward(
    network: PackedMLP, x: np.ndarray, first_row: int, row_count: int, first_output: int
) -> None:
    """Write the outputs from `first_output` on, for `row_count` rows of `x`, to `tiles[0]`."""
    widths, weights = network.widths, network.weights
    offset, layer_count = 0, len(widths) - 1
    for layer in range(layer_count):
        input_count, output_count = widths[layer], widths[layer + 1]
        activation = network.activations[layer]
        if layer == layer_count - 1:
            offset += first_output * (input_count + 1) * LANES
            output_count -= first_output
        source = network.tiles[(layer_count - layer) & 1]
        target = network.tiles[(layer_count - layer - 1) & 1]
        bound = 0 if activation == RELU else -TANH_SATURATION if activation == TANH else -np.inf
        if layer:
            apply_inner_layer(
                weights, offset, input_count, output_count, source, 0, row_count, target, bound
            )
        else:
            x_offset = first_row * input_count
            apply_first_layer(
                weights, offset, input_count, output_count, x, x_offset, row_count, target, bound
            )
        if activation > RELU:
            _activate_tile(target, output_count, row_count, activation)
        offset += output_count * (input_count + 1) * LANES


@jit_helper
def _activate_tile(tile: np.ndarray, unit_count: int, row_count: int, activation: int) -> None:
    for start in range(0, unit_count * UNIT_STRIDE, UNIT_STRIDE):
        if activation == TANH:
            for offset in range(start, start + row_count * LANES, BLOCK_ROWS * LANES):
                store_block(tile, offset, compute_bounded_tanh(load_row_block(tile, offset, LANES)))
        else:
            padded_row_count = row_count + -row_count % BLOCK_ROWS
            for offset in range(start, start + padded_row_count * LANES, LANES):
                store_block(tile, offset, apply_activation(load_vector(tile, offset), activation))
