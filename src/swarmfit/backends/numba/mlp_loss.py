"""The sums of a `Loss` over a tile of rows. Each lane is a network, so a label is a scalar."""

from typing import Any, NamedTuple

import numpy as np

from swarmfit.backends.formulas import (
    CLASS_ENTROPIES,
    COST,
    CROSS_ENTROPY,
    ERROR_RATE,
    LOSS_NAMES,
    POISSON,
    compute_cross_entropy,
    compute_regression_loss,
    compute_softplus,
    compute_zero_one_loss,
)
from swarmfit.backends.losses import Loss
from swarmfit.backends.numba.dense import BLOCK_ROWS, UNIT_STRIDE, load_row_block
from swarmfit.backends.numba.jit import jit_helper, jit_inline
from swarmfit.backends.numba.simd_memory import load_vector, store_block
from swarmfit.backends.numba.simd_types import LANES
from swarmfit.backends.operations import exp, maximum, where


class LossAccumulator(NamedTuple):
    """A loss, and one thread's running sums for it."""

    loss_code: int  # the index in `LOSS_NAMES`
    costs: np.ndarray  # (actual, predicted), or empty
    decision_costs: np.ndarray  # (trials, actual, predicted), or empty
    uses_margin: bool  # whether the tile holds only output 1 minus output 0
    sums: np.ndarray  # (1, LANES); or each class's numerator, then each class's denominator

    @classmethod
    def from_loss(cls, loss: Loss, output_count: int) -> LossAccumulator:
        loss_code = LOSS_NAMES.index(loss.name)
        costs, decision_costs = (
            np.ascontiguousarray(np.empty((0,) * ndim) if array is None else array, np.float32)
            for array, ndim in ((loss.costs, 2), (loss.decision, 3))
        )
        assert loss_code != COST or costs.shape == (output_count, output_count)
        assert not len(decision_costs) or decision_costs.shape[1:] == (output_count, output_count)
        uses_margin = loss_code >= CROSS_ENTROPY and output_count == 2 and not len(decision_costs)
        sums = np.empty((loss.get_sum_count(output_count), LANES))
        return cls(loss_code, costs, decision_costs, uses_margin, sums)


@jit_helper
def apply_decision_costs(tiles: np.ndarray, costs: np.ndarray, row_count: int) -> None:
    """Replace the logits in `tiles[0]` with unnormalized negative expected costs.

    `costs` is (actual, predicted). `tiles[1]` is overwritten.
    """
    outputs, exponentials, class_count = tiles[0], tiles[1], len(costs)
    for offset in range(0, row_count * LANES, LANES):
        max_logit = load_vector(outputs, offset)
        for label in range(1, class_count):
            max_logit = maximum(max_logit, load_vector(outputs, label * UNIT_STRIDE + offset))
        for label in range(class_count):
            logit = load_vector(outputs, label * UNIT_STRIDE + offset)
            store_block(exponentials, label * UNIT_STRIDE + offset, exp(logit - max_logit))
        for predicted in range(class_count):
            negative_cost = max_logit * 0
            for label in range(class_count):
                exponential = load_vector(exponentials, label * UNIT_STRIDE + offset)
                negative_cost -= exponential * costs[label, predicted]
            store_block(outputs, predicted * UNIT_STRIDE + offset, negative_cost)


@jit_helper
def accumulate_tile(
    accumulator: LossAccumulator,
    tile: np.ndarray,
    class_count: int,
    y: np.ndarray,
    weight: np.ndarray,
    first_row: int,
    row_count: int,
) -> None:
    """Add `row_count` rows from `first_row` on, whose outputs are in `tile`. It is overwritten."""
    loss_code, sums = accumulator.loss_code, accumulator.sums
    if loss_code <= POISSON:
        for row in range(row_count):
            output = load_vector(tile, row * LANES)
            loss = compute_regression_loss(output, y[first_row + row], loss_code)
            store_block(tile, row * LANES, loss)
    elif loss_code <= CLASS_ENTROPIES:
        _store_cross_entropies(tile, class_count, accumulator.uses_margin, y, first_row, row_count)
    else:
        _store_predictions(tile, class_count, accumulator.uses_margin, row_count)

    if loss_code <= CROSS_ENTROPY:
        total = load_vector(tile, 0) * weight[first_row]
        for row in range(1, row_count):
            total += load_vector(tile, row * LANES) * weight[first_row + row]
        _add_to_sum(sums, 0, total)
        return
    for row in range(row_count):
        value = load_vector(tile, row * LANES)  # a cross-entropy, or a predicted class
        label, row_weight = int(y[first_row + row]), weight[first_row + row]
        zero_or_nan = value * 0
        if loss_code == CLASS_ENTROPIES:
            _add_to_sum(sums, label, value * row_weight)
            _add_to_sum(sums, class_count + label, row_weight)
        elif loss_code == ERROR_RATE:
            _add_to_sum(sums, 0, compute_zero_one_loss(value, label) * row_weight)
        elif loss_code == COST:
            cost = zero_or_nan
            for predicted in range(class_count):
                cost = where(value == predicted, accumulator.costs[label, predicted], cost)
            _add_to_sum(sums, 0, cost * row_weight)
        else:
            # 1 - F1 = (FP + FN) / (2 TP + FP + FN), so a row counts towards both its actual class
            # and its predicted class.
            error = compute_zero_one_loss(value, label) * row_weight
            _add_to_sum(sums, label, error)
            _add_to_sum(sums, class_count + label, row_weight)
            for predicted in range(class_count):
                _add_to_sum(sums, predicted, where(value == predicted, error, 0))
                predicted_weight = where(value == predicted, zero_or_nan + row_weight, 0)
                _add_to_sum(sums, class_count + predicted, predicted_weight)


@jit_inline
def reduce_loss(sums: np.ndarray, lane: int) -> float:
    """Return the loss of the network in `lane`, from its sums over all rows."""
    if len(sums) == 1:
        return sums[0, lane]
    class_count, total, nonempty_count = len(sums) // 2, 0.0, 0
    for label in range(class_count):
        if sums[class_count + label, lane] > 0:
            total += sums[label, lane] / sums[class_count + label, lane]
            nonempty_count += 1
    return total / nonempty_count


@jit_inline
def _add_to_sum(sums: np.ndarray, index: int, term: Any) -> None:
    store_block(sums, index * LANES, load_vector(sums, index * LANES) + term)


@jit_inline
def _store_cross_entropies(
    tile: np.ndarray,
    class_count: int,
    uses_margin: bool,
    y: np.ndarray,
    first_row: int,
    row_count: int,
) -> None:
    """Write each row's cross-entropy to the first unit of `tile`."""
    if uses_margin:
        for row in range(row_count):
            margin = load_vector(tile, row * LANES)
            store_block(tile, row * LANES, margin * (1 - 2 * y[first_row + row]))
        for offset in range(0, row_count * LANES, BLOCK_ROWS * LANES):
            store_block(tile, offset, compute_softplus(load_row_block(tile, offset, LANES)))
        return
    target_offset = class_count * UNIT_STRIDE  # The extra unit holds the actual class's logit.
    for row in range(row_count):
        logit = load_vector(tile, int(y[first_row + row]) * UNIT_STRIDE + row * LANES)
        store_block(tile, target_offset + row * LANES, logit)
    for offset in range(0, row_count * LANES, BLOCK_ROWS * LANES):
        max_logit = load_row_block(tile, offset, LANES)
        for unit_offset in range(UNIT_STRIDE, class_count * UNIT_STRIDE, UNIT_STRIDE):
            max_logit = maximum(max_logit, load_row_block(tile, unit_offset + offset, LANES))
        exp_sum = exp(load_row_block(tile, offset, LANES) - max_logit)
        for unit_offset in range(UNIT_STRIDE, class_count * UNIT_STRIDE, UNIT_STRIDE):
            exp_sum += exp(load_row_block(tile, unit_offset + offset, LANES) - max_logit)
        target_logit = load_row_block(tile, target_offset + offset, LANES)
        store_block(tile, offset, compute_cross_entropy(exp_sum, max_logit, target_logit))


@jit_inline
def _store_predictions(
    tile: np.ndarray, class_count: int, uses_margin: bool, row_count: int
) -> None:
    """Write each row's predicted class to the first unit of `tile`; NaN for a non-finite output."""
    for offset in range(0, row_count * LANES, LANES):
        max_output = load_vector(tile, offset)
        predicted = zero_or_nan = max_output * 0
        if uses_margin:
            predicted = where(-max_output < 0, predicted + 1, predicted)
        for label in range(1, 1 if uses_margin else class_count):
            output = load_vector(tile, label * UNIT_STRIDE + offset)
            predicted = where(max_output < output, label, predicted)
            max_output = maximum(max_output, output)
            zero_or_nan += output * 0
        store_block(tile, offset, predicted + zero_or_nan)
