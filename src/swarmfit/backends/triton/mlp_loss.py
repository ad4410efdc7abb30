"""Kernels that sum the losses of a swarm of MLPs over rows, and update its bests."""

import triton
import triton.language as tl

from swarmfit.backends.triton.formulas import (
    CLASS_ENTROPIES,
    COST,
    F1_MACRO,
    NO_LOSS,
    POISSON,
    compute_cross_entropy,
    compute_regression_loss,
    compute_zero_one_loss,
)
from swarmfit.backends.triton.mlp_forward import forward_particle, forward_particles
from swarmfit.backends.triton.operations import exp
from swarmfit.backends.triton.swarm import ELEMENT_BLOCK, INF, replace_nonfinite_loss, update_best

SPLIT_BLOCK = tl.constexpr(8)


@triton.jit(do_not_specialize=["particle_count", "row_count", "split_size"])
def evaluate_kernel(
    position_ptr: tl.tensor,
    best_position_ptr: tl.tensor,
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    costs_ptr: tl.tensor,
    decision_ptr: tl.tensor,
    result_ptr: tl.tensor,
    particle_count: tl.tensor,
    row_count: tl.tensor,
    split_size: tl.tensor,
    DIMS: tl.constexpr,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    OFFSETS: tl.constexpr,
    ACTIVATIONS: tl.constexpr,
    LOSS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    PARTICLE_BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Evaluate one block of a trial's particles on one split of `split_size` rows.

    The grid is (trials × particle blocks, splits, sets), where set 1 is the personal bests. The
    result is the outputs if `LOSS` is `NO_LOSS`, and else (sets, trials, particles, splits, sums).
    """
    OUTPUTS: tl.constexpr = WIDTHS[len(OFFSETS)]
    BY_CLASS: tl.constexpr = (LOSS == CLASS_ENTROPIES) | (LOSS == F1_MACRO)
    block_count = tl.cdiv(particle_count, PARTICLE_BLOCK)
    trial = (tl.program_id(0) // block_count).to(tl.int64)
    first_particle = tl.program_id(0) % block_count * PARTICLE_BLOCK
    # Indices past the end repeat the last particle or row, so that their loads need no mask.
    particles = tl.minimum(first_particle + tl.arange(0, PARTICLE_BLOCK), particle_count - 1)
    weights_ptr = position_ptr if tl.program_id(2) == 0 else best_position_ptr
    weights_ptr += trial * particle_count * DIMS
    outputs = tl.arange(0, BLOCKS[len(OFFSETS)])
    numerators = tl.zeros([PARTICLE_BLOCK, outputs.shape[0] if BY_CLASS else 1], tl.float64)
    denominators = numerators
    if decision_ptr is not None:
        decision_ptr += trial * OUTPUTS * OUTPUTS

    first_row = tl.program_id(1) * split_size
    for start in range(first_row, tl.minimum(first_row + split_size, row_count), ROW_BLOCK):
        row_mask = start + tl.arange(0, ROW_BLOCK) < row_count
        rows = tl.minimum(start + tl.arange(0, ROW_BLOCK), row_count - 1)
        rows_ptr = x_ptr + (trial * row_count + rows) * WIDTHS[0]
        if PARTICLE_BLOCK == 1:
            particle_ptr = weights_ptr + first_particle.to(tl.int64) * DIMS
            logits = forward_particle(rows_ptr, particle_ptr, WIDTHS, BLOCKS, OFFSETS, ACTIVATIONS)
        else:
            block_ptr = weights_ptr + particles.to(tl.int64) * DIMS
            logits = forward_particles(
                rows_ptr, block_ptr, WIDTHS, BLOCKS, OFFSETS, ACTIVATIONS, UNROLL
            )
        if LOSS == NO_LOSS:
            units = (trial * particle_count + particles[:, None]) * OUTPUTS + outputs[None, :]
            offsets = units[None, :, :] * row_count + rows[:, None, None]
            tl.store(result_ptr + offsets, logits, outputs[None, None, :] < OUTPUTS)
        else:
            targets = tl.load(y_ptr + trial * row_count + rows).to(tl.float32)
            row_weights = tl.load(weight_ptr + trial * row_count + rows, row_mask, 0.0)
            numerator, denominator = sum_rows(
                logits, targets, row_weights, costs_ptr, decision_ptr, OUTPUTS, LOSS
            )
            numerators += numerator
            denominators += denominator

    if LOSS != NO_LOSS:
        trial += tl.program_id(2) * (tl.num_programs(0) // block_count)
        first_slots = (trial * particle_count + particles[:, None]) * tl.num_programs(1)
        slots = first_slots + tl.program_id(1)
        if BY_CLASS:
            sums_ptr = result_ptr + slots * 2 * OUTPUTS + outputs[None, :]
            tl.store(sums_ptr, numerators, outputs[None, :] < OUTPUTS)
            tl.store(sums_ptr + OUTPUTS, denominators, outputs[None, :] < OUTPUTS)
        else:
            tl.store(result_ptr + slots, numerators)


@triton.jit
def sum_rows(
    logits: tl.tensor,
    targets: tl.tensor,
    row_weights: tl.tensor,
    costs_ptr: tl.tensor,
    decision_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    LOSS: tl.constexpr,
) -> tl.tensor:
    """Return `Loss.compute_sums` as numerators and denominators, (particles, classes or 1)."""
    classes, targets = tl.arange(0, logits.shape[2])[None, None, :], targets[:, None]
    is_target, row_weights = classes == targets[:, :, None], row_weights[:, None]
    logits = tl.where(classes < OUTPUTS, logits, -INF)
    if LOSS <= POISSON:
        values = compute_regression_loss(
            tl.sum(tl.where(classes == 0, logits, 0.0), 2), targets, LOSS
        )
    elif LOSS <= CLASS_ENTROPIES:
        max_logit = tl.max(logits, 2)
        exp_sum = tl.sum(exp(logits - max_logit[:, :, None]), 2)
        values = compute_cross_entropy(
            exp_sum, max_logit, tl.sum(tl.where(is_target, logits, 0.0), 2)
        )
    else:
        predicted, nan_term = predict_classes(logits, decision_ptr, OUTPUTS)
        if LOSS == COST:
            values = tl.load(costs_ptr + targets.to(tl.int32) * OUTPUTS + predicted) + nan_term
        else:
            values = compute_zero_one_loss(predicted + nan_term, targets)
        # These sums are exact in float64, so equal error counts tie in any row order.
        row_weights = row_weights.to(tl.float64)
    values *= row_weights

    if (LOSS == CLASS_ENTROPIES) | (LOSS == F1_MACRO):
        counts = tl.broadcast_to(is_target, logits.shape).to(tl.int32)
        if LOSS == F1_MACRO:  # A row counts for its true class and for its predicted class.
            counts += (classes == predicted[:, :, None]).to(tl.int32)
        numerators = tl.sum(tl.where(counts > 0, counts * values[:, :, None], 0.0), 0)
        denominators = tl.sum(counts * row_weights[:, :, None], 0)
    else:
        numerators = tl.sum(values, 0)[:, None]
        denominators = numerators
    return numerators, denominators


@triton.jit
def predict_classes(logits: tl.tensor, decision_ptr: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """Return each row's predicted class, and a term that is NaN where an output is not finite."""
    classes = tl.arange(0, logits.shape[2])[None, None, :]
    nan_term = tl.sum(tl.where(classes < OUTPUTS, logits * 0, 0.0), 2)
    max_logit = tl.max(logits, 2)[:, :, None]
    if decision_ptr is None:
        predicted = tl.min(tl.where(logits == max_logit, classes, OUTPUTS - 1), 2)
    else:
        exponentials = exp(logits - max_logit)
        predicted, min_cost = tl.zeros(nan_term.shape, tl.int32), nan_term + INF
        for candidate in range(OUTPUTS):
            costs = tl.load(decision_ptr + classes * OUTPUTS + candidate, classes < OUTPUTS, 0.0)
            expected_cost = tl.sum(exponentials * costs, 2)
            predicted = tl.where(expected_cost < min_cost, candidate, predicted)
            min_cost = tl.minimum(expected_cost, min_cost)
    return predicted, nan_term


@triton.jit(do_not_specialize=["particle_count", "split_count"])
def finish_kernel(
    position_ptr: tl.tensor,
    best_position_ptr: tl.tensor,
    best_loss_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    particle_count: tl.tensor,
    split_count: tl.tensor,
    DIMS: tl.constexpr,
    SUM_COUNT: tl.constexpr,
    MEMORY: tl.constexpr,
    RESCORE: tl.constexpr,
) -> None:
    """Compute one particle's loss from its sums, and update its personal best."""
    particle = tl.program_id(0).to(tl.int64)
    decay = tl.load(decay_ptr + particle // particle_count)
    loss = finish_loss(sums_ptr, position_ptr, decay, particle, split_count, DIMS, SUM_COUNT)
    tl.store(losses_ptr + particle, loss)
    if RESCORE:
        sums_ptr += tl.num_programs(0).to(tl.int64) * split_count * SUM_COUNT
        best_loss = replace_nonfinite_loss(
            finish_loss(sums_ptr, best_position_ptr, decay, particle, split_count, DIMS, SUM_COUNT)
        )
    else:
        best_loss = tl.load(best_loss_ptr + particle) if MEMORY else INF
    update_best(position_ptr, best_position_ptr, best_loss_ptr, particle, DIMS, loss, best_loss)


@triton.jit
def finish_loss(
    sums_ptr: tl.tensor,
    position_ptr: tl.tensor,
    decay: tl.tensor,
    particle: tl.tensor,
    split_count: tl.tensor,
    DIMS: tl.constexpr,
    SUM_COUNT: tl.constexpr,
) -> tl.tensor:
    """Return `Loss.reduce_sums` of a particle's sums over all splits, plus its penalty."""
    CLASSES: tl.constexpr = (SUM_COUNT + 1) // 2
    classes = tl.arange(0, triton.next_power_of_2(CLASSES))[None, :]
    numerators = tl.zeros([SPLIT_BLOCK, classes.shape[1]], tl.float64)
    denominators = numerators
    for start in range(0, split_count, SPLIT_BLOCK):
        splits = start + tl.arange(0, SPLIT_BLOCK)[:, None]
        mask = (splits < split_count) & (classes < CLASSES)
        offsets = (particle * split_count + splits) * SUM_COUNT + classes
        numerators += tl.load(sums_ptr + offsets, mask, 0.0)
        if SUM_COUNT > 1:
            denominators += tl.load(sums_ptr + offsets + CLASSES, mask, 0.0)
    if SUM_COUNT > 1:
        class_weights = tl.sum(denominators, 0)
        ratios = tl.where(class_weights != 0, tl.sum(numerators, 0) / class_weights, 0.0)
        loss = tl.sum(ratios) / tl.sum((class_weights != 0).to(tl.int32))
    else:
        loss = tl.sum(numerators)
    if decay != 0:
        squares = tl.zeros([ELEMENT_BLOCK], tl.float32)
        for start in range(0, DIMS, ELEMENT_BLOCK):
            dims = start + tl.arange(0, ELEMENT_BLOCK)
            weights = tl.load(position_ptr + particle * DIMS + dims, dims < DIMS, 0.0)
            squares += weights * weights
        loss += decay * tl.sum(squares)
    return loss
