"""The dense-layer micro-kernel: a tile of rows through `LANES` networks, one network per lane.

A layer's weights are (outputs, inputs + 1, LANES), with the bias last. A tile of activations is
(units, TILE_ROWS, LANES).
"""

from collections.abc import Callable
from typing import Any

from swarmfit.backends.numba.jit import jit_helper, jit_inline
from swarmfit.backends.numba.simd_memory import make_loader, store_block
from swarmfit.backends.numba.simd_types import HAS_AVX512, LANES
from swarmfit.backends.operations import maximum

BLOCK_ROWS = 6 if HAS_AVX512 else 3  # With four units, the accumulators use most of the registers.
TILE_ROWS = 24  # A tile of a few dozen units stays in the L1 cache.
UNIT_STRIDE = TILE_ROWS * LANES  # in elements, between consecutive units of a tile

load_row_block = make_loader((1, BLOCK_ROWS))


def _make_unit_function(
    unit_count: int, load_inputs: Callable[..., Any], get_strides: Any
) -> Callable[..., Any]:
    """Return a function that computes `unit_count` consecutive outputs of a layer."""
    load_weights = make_loader((unit_count, 1))

    @jit_inline
    def compute_units(
        weights: Any,
        weight_offset: int,
        input_count: int,
        source: Any,
        source_offset: int,
        row_count: int,
        target: Any,
        first_unit: int,
        lower_bound: float,
    ) -> None:
        weight_stride = (input_count + 1) * LANES
        weight_offset += first_unit * weight_stride
        row_stride, input_stride = get_strides(input_count)
        for row in range(0, row_count, BLOCK_ROWS):
            row_offset = source_offset + row * row_stride
            bias = load_weights(weights, weight_offset + input_count * LANES, weight_stride)
            first_weight = load_weights(weights, weight_offset, weight_stride)
            total = bias + first_weight * load_inputs(source, row_offset, row_stride)
            for index in range(1, input_count):
                weight = load_weights(weights, weight_offset + index * LANES, weight_stride)
                total += weight * load_inputs(source, row_offset + index * input_stride, row_stride)
            target_offset = first_unit * UNIT_STRIDE + row * LANES
            store_block(target, target_offset, maximum(total, lower_bound), UNIT_STRIDE)

    return compute_units


def _make_layer_function(load_inputs: Callable[..., Any], get_strides: Any) -> Callable[..., Any]:
    """Return a function that writes `max(weights @ source + bias, lower_bound)` to a tile.

    `get_strides(input_count)` returns the source's strides between rows and between inputs.
    """
    compute_four_units, compute_two_units, compute_one_unit = (
        _make_unit_function(unit_count, load_inputs, get_strides) for unit_count in (4, 2, 1)
    )

    @jit_helper
    def apply_layer(
        weights: Any,
        weight_offset: int,
        input_count: int,
        output_count: int,
        source: Any,
        source_offset: int,
        row_count: int,
        target: Any,
        lower_bound: float,
    ) -> None:
        # fmt: off
        for unit in range(0, output_count - 3, 4):
            compute_four_units(
                weights, weight_offset, input_count, source, source_offset, row_count, target,
                unit, lower_bound,
            )
        if output_count & 2:
            compute_two_units(
                weights, weight_offset, input_count, source, source_offset, row_count, target,
                output_count & ~3, lower_bound,
            )
        if output_count & 1:
            compute_one_unit(
                weights, weight_offset, input_count, source, source_offset, row_count, target,
                output_count - 1, lower_bound,
            )
        # fmt: on

    return apply_layer


apply_first_layer = _make_layer_function(
    make_loader((1, BLOCK_ROWS), broadcast=True), jit_inline(lambda input_count: (input_count, 1))
)
"""Apply a layer whose source is a matrix, (rows, inputs), that all lanes share."""

apply_inner_layer = _make_layer_function(
    load_row_block, jit_inline(lambda input_count: (LANES, UNIT_STRIDE))
)
"""Apply a layer whose source is a tile."""
