"""Each trial's training, validation and test masks."""

from math import ceil

import numpy as np

from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.compute.rng import create_generator
from swarmfit.config.split import Split
from swarmfit.data.split_constraints import (
    NO_CONSTRAINT,
    SplitConstraint,
    SplitMasks,
    TooFewGroupsError,
)
from swarmfit.errors import InputError

# A stratum is shuffled in chunks, so that a rank shuffles few rows that belong to other ranks.
SHUFFLE_CHUNK_SIZE = 2**16


def make_split_masks(
    split: Split,
    y: np.ndarray,
    trial_count: int,
    seed: int,
    ranks: Ranks = SINGLE_PROCESS,
    has_test_table: bool = False,
    constraint: SplitConstraint = NO_CONSTRAINT,
) -> SplitMasks:
    """Return the training and held-out masks, each (trials, rows).

    A row without a label is in neither. With `has_test_table`, `y` supplies no test rows.
    """
    is_labelled, strata = has_label(y), _get_strata(y, split.stratify)
    test_seed = seed if split.seed is None else split.seed
    if split.folds and has_test_table:
        raise InputError(f"split.folds must be null with dataset.test_path; got {split.folds}")
    if split.folds:
        rng = create_generator(test_seed, "folds")
        train, held_out = constraint.split_rows(is_labelled, strata, split.folds, rng, ranks)
    elif has_test_table:
        train, held_out = is_labelled[None], np.zeros((1, len(y)), bool)
    else:
        split_count = 1 if split.shared or split.validation else trial_count
        train, held_out = _make_holdout_masks(
            is_labelled, strata, constraint, split.test, test_seed, "test", split_count, ranks
        )
    if split.validation:
        fraction = split.validation
        train, held_out = _make_holdout_masks(
            train[0], strata, constraint, fraction, seed, "validation", trial_count, ranks
        )
    split_indices = np.arange(trial_count) % len(held_out)
    return train[split_indices], held_out[split_indices]


def make_validation_masks(
    y: np.ndarray,
    row_mask: np.ndarray,
    constraint: SplitConstraint,
    size: float,
    seed: int,
    ranks: Ranks,
    purpose: str = "choices",
) -> SplitMasks:
    """Split each trial's training rows, `row_mask`, into folds, (trials × folds, rows).

    Args:
        size: The number of folds, or if below 1 the fraction that a single fold holds out.
        purpose: The name of the random stream.
    """
    strata = _get_strata(y, True)

    def split_trial(trial: int, trial_constraint: SplitConstraint) -> SplitMasks:
        if size < 1:
            return _make_holdout_masks(
                row_mask[trial],
                strata,
                trial_constraint,
                size,
                seed,
                f"{purpose} {trial}",
                1,
                ranks,
            )
        rng = create_generator(seed, purpose, trial)
        return trial_constraint.split_rows(row_mask[trial], strata, size, rng, ranks)

    def split_trial_with_fallback(trial: int) -> SplitMasks:
        try:
            return split_trial(trial, constraint)
        except TooFewGroupsError:  # This can worsen the hyperparameters, but inflates no score.
            return split_trial(trial, NO_CONSTRAINT)

    train, held_out = zip(*map(split_trial_with_fallback, range(len(row_mask))), strict=True)
    return np.concatenate(train), np.concatenate(held_out)


def has_label(y: np.ndarray) -> np.ndarray:
    """Return which targets are present. A missing class code is -1, and a missing value NaN."""
    return y >= 0 if y.dtype.kind == "i" else ~np.isnan(y)


def _get_strata(y: np.ndarray, stratify: bool) -> np.ndarray:
    return y if stratify and y.dtype.kind == "i" else np.zeros(len(y), int)


def _make_holdout_masks(
    row_mask: np.ndarray,
    strata: np.ndarray,
    constraint: SplitConstraint,
    fraction: float,
    seed: int,
    purpose: str,
    split_count: int,
    ranks: Ranks,
) -> SplitMasks:
    if constraint.kind == "random":
        strata = np.where(row_mask, strata, -1)
        held_out = _draw_stratified_holdout(strata, fraction, seed, purpose, split_count, ranks)
    else:
        generators = (create_generator(seed, purpose, index) for index in range(split_count))
        held_out = np.concatenate(
            [constraint.split_rows(row_mask, strata, fraction, rng, ranks)[1] for rng in generators]
        )
    return row_mask & ~held_out, held_out


def _draw_stratified_holdout(
    strata: np.ndarray, fraction: float, seed: int, purpose: str, split_count: int, ranks: Ranks
) -> np.ndarray:
    """Return the held-out mask, (splits, rows), which does not depend on the number of ranks.

    Rows whose stratum is -1 are never held out.
    """
    stratum_count = max(ranks.all_gather(int(strata.max()) + 1))
    local_sizes = np.bincount(strata[strata >= 0], minlength=stratum_count)
    sizes_by_rank = np.array(ranks.all_gather(local_sizes))
    sizes, offsets = sizes_by_rank.sum(0), sizes_by_rank[: ranks.rank].sum(0)
    sorted_rows = np.argsort(strata, kind="stable")[(strata < 0).sum() :]
    rows_by_stratum = np.split(sorted_rows, local_sizes.cumsum()[:-1])
    quotas = _allocate_quotas(sizes, fraction)
    held_out = np.zeros((split_count, len(strata)), bool)
    for stratum, (rows, quota) in enumerate(zip(rows_by_stratum, quotas, strict=True)):
        offset, size = offsets[stratum], sizes[stratum]
        first_chunk_start = offset // SHUFFLE_CHUNK_SIZE * SHUFFLE_CHUNK_SIZE
        for start in range(first_chunk_start, offset + len(rows), SHUFFLE_CHUNK_SIZE):
            stop = min(start + SHUFFLE_CHUNK_SIZE, size)
            chunk_quota = quota * stop // size - quota * start // size
            for split_index in range(split_count):
                rng = create_generator(seed, purpose, split_index, stratum, start)
                indices = rng.permutation(stop - start)[:chunk_quota] + start - offset
                held_out[split_index, rows[indices[(indices >= 0) & (indices < len(rows))]]] = True
    return held_out


def _allocate_quotas(sizes: np.ndarray, fraction: float) -> list[int]:
    """Return each stratum's held-out row count, by the largest remainder method.

    Every stratum keeps at least one training row.
    """
    capacity = np.maximum(sizes - 1, 0)
    if not capacity.any():
        raise InputError(
            "There are too few labelled rows to hold any out: expected a class with at least 2 rows"
        )
    exact_quotas = sizes * fraction
    quotas = np.minimum(exact_quotas.astype(int), capacity)
    unallocated_count = ceil(round(sizes.sum() * fraction, 6)) - quotas.sum()
    by_remainder = np.argsort(quotas - exact_quotas, kind="stable")
    has_capacity = quotas[by_remainder] < capacity[by_remainder]
    quotas[by_remainder[has_capacity][:unallocated_count]] += 1
    return quotas.tolist()
