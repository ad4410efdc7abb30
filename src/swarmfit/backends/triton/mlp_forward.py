"""The forward pass of a block of rows, as logits of shape (rows, particles, padded outputs).

`WIDTHS` are the layer widths, `BLOCKS` their padded sizes, and `OFFSETS` each layer's position in a
particle.
"""

import triton
import triton.language as tl

from swarmfit.backends.triton.formulas import apply_activation
from swarmfit.backends.triton.matmul import multiply_matrices, split_tf32


@triton.jit
def forward_particle(
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    OFFSETS: tl.constexpr,
    ACTIVATIONS: tl.constexpr,
) -> tl.tensor:
    """Run one particle of any depth. The columns of each product are a layer's units."""
    units = tl.zeros([rows_ptr.shape[0], BLOCKS[1]], tl.float32)
    for start in range(0, WIDTHS[0], BLOCKS[0]):
        features = start + tl.arange(0, BLOCKS[0])
        x = tl.load(rows_ptr[:, None] + features[None, :], features[None, :] < WIDTHS[0], 0.0)
        matrix = load_matrix(weights_ptr, features, WIDTHS[0], WIDTHS[1], BLOCKS[1])
        units += multiply_matrices(split_tf32(x), matrix)
    units += load_bias(weights_ptr, WIDTHS[0], WIDTHS[1], BLOCKS[1])
    for depth in tl.static_range(1, len(OFFSETS)):
        layer_ptr, inputs = weights_ptr + OFFSETS[depth], tl.arange(0, BLOCKS[depth])
        matrix = load_matrix(layer_ptr, inputs, WIDTHS[depth], WIDTHS[depth + 1], BLOCKS[depth + 1])
        units = apply_activation(units, ACTIVATIONS[depth - 1])
        units = multiply_matrices(split_tf32(units), matrix)
        units += load_bias(layer_ptr, WIDTHS[depth], WIDTHS[depth + 1], BLOCKS[depth + 1])
    return tl.reshape(units, [units.shape[0], 1, units.shape[1]])


@triton.jit
def load_matrix(
    layer_ptr: tl.tensor,
    inputs: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load a layer's weights for `inputs`, transposed and padded with zeros."""
    outputs = tl.arange(0, OUTPUT_BLOCK)[None, :]
    mask = (inputs[:, None] < INPUTS) & (outputs < OUTPUTS)
    return tl.load(layer_ptr + outputs * (INPUTS + 1) + inputs[:, None], mask, 0.0)


@triton.jit
def load_bias(
    layer_ptr: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, OUTPUT_BLOCK: tl.constexpr
) -> tl.tensor:
    outputs = tl.arange(0, OUTPUT_BLOCK)[None, :]
    return tl.load(layer_ptr + outputs * (INPUTS + 1) + INPUTS, outputs < OUTPUTS, 0.0)


@triton.jit
def forward_particles(
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    OFFSETS: tl.constexpr,
    ACTIVATIONS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Run a block of particles with one hidden layer and up to four outputs.

    The columns of each product are one hidden unit of all particles. So the hidden layer needs no
    padding, and the output layer is elementwise.
    """
    FEATURES: tl.constexpr = WIDTHS[0]
    UNITS: tl.constexpr = WIDTHS[1]
    OUTPUTS: tl.constexpr = WIDTHS[2]
    features, weights_ptr = tl.arange(0, BLOCKS[0]), weights_ptr[None, :]
    x = tl.load(rows_ptr[:, None] + features[None, :], features[None, :] < FEATURES, 0.0)
    x_parts = split_tf32(tl.where(features[None, :] == FEATURES, 1.0, x))  # 1 multiplies the bias.
    zeros = tl.zeros([x.shape[0], weights_ptr.shape[1]], tl.float32)
    output_ptr, logits = weights_ptr + OFFSETS[1], []
    for output in tl.static_range(OUTPUTS):
        logits += [zeros + tl.load(output_ptr + output * (UNITS + 1) + UNITS)]
    for unit in tl.range(UNITS, loop_unroll_factor=UNROLL):
        unit_ptr = weights_ptr + unit * (FEATURES + 1)
        matrix = tl.load(unit_ptr + features[:, None], features[:, None] <= FEATURES, 0.0)
        hidden = apply_activation(multiply_matrices(x_parts, matrix), ACTIVATIONS[0])
        updated = []
        for output in tl.static_range(OUTPUTS):
            updated += [logits[output] + hidden * tl.load(output_ptr + output * (UNITS + 1) + unit)]
        logits = updated
    if OUTPUTS == 1:
        joined = logits[0]
    elif OUTPUTS == 2:
        joined = tl.join(logits[0], logits[1])
    else:
        joined = tl.join(tl.join(logits[0], logits[2]), tl.join(logits[1], logits[OUTPUTS - 1]))
    return tl.reshape(joined, [zeros.shape[0], zeros.shape[1], BLOCKS[2]])
