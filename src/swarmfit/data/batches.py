"""Each trial's subset of a shared table, and preprocessed batches of it for a network."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.backends.formulas import draw_integer
from swarmfit.backends.interface import Batch, BatchSampler
from swarmfit.backends.torch.swarm import Iteration
from swarmfit.compute import thread_pool
from swarmfit.compute.memory import require_memory
from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.compute.rng import create_hash_keys
from swarmfit.data.preprocess import STANDARDIZING_SCALES, Preprocessor, Target
from swarmfit.data.split_constraints import NO_CONSTRAINT, SplitConstraint
from swarmfit.data.splits import make_validation_masks
from swarmfit.errors import InputError, require_choice

DEFAULT_SQUASH = 3.0
MAX_FULL_BATCH_ROWS = 2000  # A larger training set uses mini-batches.
MAX_EVALUATION_ROWS = 2000  # for a curve point or a hyperparameter selection
VALIDATION_FOLD_COUNT, MIN_ROWS_FOR_VALIDATION = 3, 15


class TrialSubset:
    """Each trial's training, validation or test rows, stored as indices into a shared table.

    Args:
        x: This rank's features, (rows, features), in float64, NaN where missing.
        y: This rank's class codes or target values, (rows,).
        row_mask: Which rows belong to which trial, (trials, rows).

    Attributes:
        row_indices: Each trial's indices into `x`, padded with 0, (trials, longest subset).
        local_counts, offsets, global_counts: Each trial's number of rows on this rank, on lower
            ranks, and on all ranks, (trials,).
        row_count: The first trial's number of rows on all ranks.
    """

    def __init__(
        self, x: Tensor, y: Tensor, row_mask: np.ndarray, ranks: Ranks = SINGLE_PROCESS
    ) -> None:
        self.x, self.y, self.ranks = x, y, ranks
        self.row_mask = torch.from_numpy(row_mask).to(x.device)
        counts_by_rank = torch.from_numpy(np.array(ranks.all_gather(row_mask.sum(1))))
        self.row_count = int(counts_by_rank[:, 0].sum())
        max_local_count = max(1, int(counts_by_rank[ranks.rank].max()))
        indices = np.zeros((len(row_mask), max_local_count), np.int32)
        for trial_indices, mask in zip(indices, row_mask, strict=True):
            trial_indices[: mask.sum()] = mask.nonzero()[0]
        self.row_indices = torch.from_numpy(indices).to(x.device)
        counts_by_rank = counts_by_rank.to(x.device)
        self.local_counts = counts_by_rank[ranks.rank]
        self.offsets = counts_by_rank[: ranks.rank].sum(0)
        self.global_counts = counts_by_rank.sum(0)

    def is_local(self, indices: Tensor) -> Tensor:
        """Return which `indices` into each trial's subset are on this rank, (trials, indices)."""
        return (indices >= 0) & (indices < self.local_counts[:, None])

    def gather_rows(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, targets and valid mask at `indices` into each trial's subset.

        An index that is on another rank is padded with the trial's first row, and is not valid.
        """
        valid_mask = self.is_local(indices)
        table_indices = self.row_indices.gather(1, indices * valid_mask)
        x = self.x.index_select(0, table_indices.flatten()).view(*table_indices.shape, -1)
        return x, self.y[table_indices], valid_mask


class TrainingSet:
    """Training rows with the preprocessing and class weights that are fitted on them.

    Args:
        train: The training rows.
        class_count: The number of classes; 0 for regression.
        scale: How features are scaled; see `Preprocessor.fit`.
        squash: The limit of standardized features, for classification; see `Preprocessor`.
        log_target: Whether a regression learns its target's logarithm. `auto` learns none, but
            lets `loss=auto` select the Poisson loss and its log link.
        loss: The `loss` setting, on which the scaling of a regression's target depends.
        indicators: Which features are one-hot columns.
        class_weight: `None`, or `balanced` to give each class the same total weight.
        split_constraint: The constraint on the validation split.
        seed: Determines the mini-batches and the validation rows.

    Attributes:
        row_weights: `None`, or a weight with mean 1 for each row of the table, (rows,).
    """

    def __init__(
        self,
        train: TrialSubset,
        class_count: int,
        *,
        scale: str = "robust",
        squash: float | None = DEFAULT_SQUASH,
        log_target: bool | str = "auto",
        loss: Any = "auto",
        indicators: Sequence[bool] | None = None,
        class_weight: str | None = None,
        split_constraint: SplitConstraint = NO_CONSTRAINT,
        seed: int = 0,
    ) -> None:
        self.train, self.class_count, self.seed, self.ranks = train, class_count, seed, train.ranks
        self.split_constraint = split_constraint
        self.rng_keys = _make_rng_keys(seed, "batches", train)
        self.inputs = Preprocessor.fit(train.x, train.row_mask, scale, indicators, self.ranks)
        if class_count and scale in STANDARDIZING_SCALES:  # A regression may need to extrapolate.
            self.inputs.squash = squash
        self.target: Target | None = None
        self.class_weights: Tensor | None = None
        self.row_weights: Tensor | None = None
        if not class_count:
            if class_weight is not None:
                raise InputError(f"class_weight must be null for regression; got {class_weight!r}")
            self.target = Target.from_training_rows(
                train.y, train.row_mask, scale, log_target, loss, self.ranks
            )
        elif class_weight is not None:
            require_choice("class_weight", class_weight, ["balanced"])
            class_sizes = self.count_classes()
            mean_class_size = train.global_counts / (class_sizes > 0).sum(1)
            self.class_weights = mean_class_size[:, None] / class_sizes.clamp(1)

    @property
    def is_large(self) -> bool:
        return self.train.row_count > MAX_FULL_BATCH_ROWS

    def count_classes(self) -> Tensor:
        """Count each trial's training rows of each class, (trials, classes)."""
        y, row_mask = self.train.y, self.train.row_mask
        local_counts = [y[mask].bincount(minlength=self.class_count) for mask in row_mask]
        return self.ranks.all_reduce_sum(torch.stack(local_counts))

    @cached_property
    def validation_split(self) -> tuple[TrainingSet, Batch] | None:
        """The inner training set and validation batch for selecting hyperparameters.

        Both have one trial for each fold of each trial. `None` if there are too few rows.
        """
        train, constraint = self.train, self.split_constraint
        if train.row_count < MIN_ROWS_FOR_VALIDATION:
            return None
        fold_count = 1 if self.is_large or constraint.kind == "time" else VALIDATION_FOLD_COUNT
        y, row_mask = train.y.numpy(force=True), train.row_mask.numpy(force=True)
        size = 1 / VALIDATION_FOLD_COUNT if fold_count == 1 else fold_count
        masks = make_validation_masks(y, row_mask, constraint, size, self.seed, self.ranks)
        inner = copy(self)
        inner.train, held_out = (TrialSubset(train.x, train.y, mask, self.ranks) for mask in masks)
        inner.rng_keys = _make_rng_keys(self.seed, "validation batches", inner.train)
        inner.inputs = self.inputs.repeat_trials(fold_count)
        inner.target = self.target and self.target.repeat_trials(fold_count)
        if self.class_weights is not None:
            inner.class_weights = self.class_weights.repeat_interleave(fold_count, 0)
        return inner, inner.sample_batch(held_out, 4 * MAX_EVALUATION_ROWS)

    def make_batches(self, batch_size: int | None) -> Batch | MiniBatches:
        """Return a source of mini-batches, or for `batch_size=None` one batch of all rows."""
        if batch_size is not None:
            return MiniBatches(self, batch_size)
        value_count = self.train.row_indices.numel() * (self.train.x.shape[1] + 4)
        require_memory(8 * value_count, self.train.x.device, "The full batch of all trials")
        return self.make_full_batch(self.train)

    def compute_weight_decay(self, penalty: float | Tensor) -> Tensor:
        """Return the coefficient of the sum of squared weights in each trial's loss, (trials,)."""
        return penalty / self.train.global_counts.double()

    def make_full_batch(self, subset: TrialSubset) -> Batch:
        """Return all of this rank's rows in `subset` as one batch."""
        return Batch(*map(torch.hstack, zip(*self.iterate_batches(subset), strict=True)))

    def sample_batch(self, subset: TrialSubset, max_row_count: int = MAX_EVALUATION_ROWS) -> Batch:
        """Return a batch of at most `max_row_count` evenly spaced rows of each trial."""
        step = (-(-subset.global_counts // max_row_count))[:, None]
        start = -subset.offsets[:, None] % step
        row_count = min(max_row_count, subset.row_indices.shape[1])
        indices = start + step * torch.arange(row_count, device=step.device)
        return self._make_batch(subset, indices, -(-subset.global_counts[:, None] // step))

    def iterate_batches(self, subset: TrialSubset) -> Iterator[Batch]:
        """Yield all of this rank's rows in `subset`, in consecutive blocks."""
        trial_count, row_count = subset.row_indices.shape
        device = subset.x.device
        for rows in thread_pool.split_into_blocks(
            row_count, trial_count * subset.x[0].nbytes, device
        ):
            indices = torch.arange(rows.start, rows.stop, device=device)
            yield self._make_batch(subset, indices, subset.global_counts[:, None])

    def draw_batch(self, subset: TrialSubset, batch_size: int, iteration: Iteration) -> Batch:
        """Return this rank's part of a mini-batch, drawn with replacement from all ranks' rows."""
        counters = torch.arange(batch_size, dtype=torch.int32, device=self.rng_keys.device)
        key, salt = self.rng_keys.split(1, 1)
        indices = draw_integer(subset.global_counts[:, None], key, salt, iteration, counters)
        if self.ranks.size > 1:
            indices -= subset.offsets[:, None]
            is_local = subset.is_local(indices)
            local_first_order = (~is_local).argsort(dim=1, stable=True)
            max_local_count = max(1, int(is_local.sum(1).max()))
            indices = indices.gather(1, local_first_order[:, :max_local_count])
        return self._make_batch(subset, indices, batch_size)

    def encode_targets(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the targets `y`, (trials, rows), as the loss takes them, and their weights."""
        if self.target is not None:
            scaled = self.target(y.unsqueeze(2))
            return scaled[..., 0].float(), self.target.compute_weights(scaled)[..., 0].float()
        y = y.clamp(min=0)  # Padding may have no label.
        weights = (
            torch.ones_like(y) if self.class_weights is None else self.class_weights.gather(1, y)
        )
        return y, weights.float()

    def _make_batch(
        self, subset: TrialSubset, indices: Tensor, global_count: Tensor | int
    ) -> Batch:
        """Preprocess the rows at `indices`, and divide their weights by `global_count`."""
        x, y_true, valid_mask = subset.gather_rows(indices)
        y, weight = self.encode_targets(y_true)
        if self.row_weights is not None:
            weight = weight * self.row_weights[subset.row_indices.gather(1, indices * valid_mask)]
        return Batch(self.inputs(x).float(), y, weight * valid_mask / global_count, y_true)


def _make_rng_keys(seed: int, purpose: str, subset: TrialSubset) -> Tensor:
    keys = create_hash_keys(seed, purpose, range(len(subset.row_indices)))
    return torch.from_numpy(keys).to(subset.x.device)


@dataclass
class MiniBatches:
    """Draws `batch_size` training rows for each trial, independently at each iteration."""

    training_set: TrainingSet
    batch_size: int

    @property
    def is_fused(self) -> bool:
        """Whether a backend can draw the batches: there is one rank, and no outlier is replaced."""
        return (
            self.training_set.ranks.size == 1
            and self.training_set.inputs.outlier_policy != "replace"
        )

    @cached_property
    def sampler(self) -> BatchSampler:
        """The training set in the layout that a backend takes. It requires `is_fused`."""
        train, inputs = self.training_set.train, self.training_set.inputs
        y, weight = self.training_set.encode_targets(train.y[train.row_indices])
        if (row_weights := self.training_set.row_weights) is not None:
            weight = weight * row_weights[train.row_indices]
        return BatchSampler(
            x=train.x.double().contiguous(),
            row_indices=train.row_indices,
            y=y.float().contiguous(),
            weight=weight.contiguous(),
            row_counts=train.local_counts,
            keys=self.training_set.rng_keys,
            scaling=torch.cat(inputs.scaling_buffers, 1).double(),
            squash=float(inputs.squash or 0),
            batch_size=self.batch_size,
            target_dtype=y.dtype,
            compress=bool(inputs.count_outliers(train.x, train.row_mask, train.ranks).any()),
        )

    def __call__(self, iteration: Iteration) -> Batch:
        if not self.is_fused:
            return self.training_set.draw_batch(self.training_set.train, self.batch_size, iteration)
        return select_backend(self.sampler.x).draw_batch(self.sampler, iteration)
