"""Imputation and scaling, fitted for each trial on its training rows only."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from math import inf
from typing import Any, Self

import torch
from torch import Tensor, nn

from swarmfit.backends.formulas import MAX_COMPRESSED, scale_features
from swarmfit.compute import thread_pool
from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.config.run import FORMAT_2_ROBUST, require_scale
from swarmfit.data.column_statistics import (
    TrialMasks,
    compute_standard_deviation,
    iterate_blocks,
    summarize_columns,
)
from swarmfit.data.loss_selection import select_log_trials, should_use_poisson_loss
from swarmfit.data.outliers import find_unseen_codes, summarize_inliers
from swarmfit.errors import InputError

STANDARDIZING_SCALES = ("robust", "standard", FORMAT_2_ROBUST)
BUFFER_NAMES = ("fill", "shift", "gain", "low", "high")

MIN_FEATURE_LIMIT, MIN_TARGET_LIMIT = 10, 4  # No value within this many deviations is compressed.
REPORTED_OUTLIER_FACTOR = 5  # A reported outlier is this many times farther out than the limit.
MAX_LOG_TARGET = 20  # A Poisson target is compressed above exp(MAX_LOG_TARGET) times its mean.


class Preprocessor(nn.Module):
    """Replaces missing values with `fill`, then computes `(x - shift) * gain`.

    The buffers `fill`, `shift`, `gain`, `low` and `high` are (trials, 1, features).

    Attributes:
        outlier_policy: How a value outside the limits `low` and `high` is treated. `compress`
            applies `formulas.compress_distance` to its scaled distance from the limit, and `keep`
            ignores the limits. `replace`, for models of format 2, clips it if `squash` is set and
            imputes it otherwise.
        squash: If set, the result is then mapped monotonically to within ± `squash`.
        unseen_codes: (trials, 2, features), NaN for none: a column's minimum and maximum, where
            that is a missing-value code and the trial's training rows have no outlier on its side.
            The trial cannot learn what it means, so it is missing, as an unseen category is.
    """

    outlier_policy: str = "replace"  # Pickles of formats 1 and 2 lack the attribute.
    squash: float | None = None
    unseen_codes: Tensor | None

    fill: Tensor
    shift: Tensor
    gain: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, *buffers: Tensor, outlier_policy: str = "keep") -> None:
        super().__init__()
        self.outlier_policy = outlier_policy
        for name, buffer in zip(BUFFER_NAMES, buffers, strict=True):
            self.register_buffer(name, buffer)
        self.register_buffer("unseen_codes", None)

    @classmethod
    def fit(
        cls,
        x: Tensor,
        row_mask: Tensor | None = None,
        scale: str = "standard",
        indicators: Sequence[bool] | None = None,
        ranks: Ranks = SINGLE_PROCESS,
        min_limit: float = MIN_FEATURE_LIMIT,
    ) -> Preprocessor:
        """Fit on each trial's rows. A column that is constant there is zeroed.

        Args:
            x: This rank's rows, (rows, features), NaN where missing.
            row_mask: (trials, rows). If `None`, all trials share one fit on all rows.
            scale: One of `SCALES`. `robust` is `standard` fitted on the inliers. `global` is
                `standard` with one mean and deviation for all features, as suits pixels.
            indicators: Which features are one-hot columns. They are not rescaled, so that a rare
                category does not dominate the other features.
            min_limit: With `robust`, the limits are the inlier range, widened to this many
                standard deviations.
        """
        policy = {"robust": "compress", FORMAT_2_ROBUST: "replace"}.get(scale, "keep")
        masks: TrialMasks = [None] if row_mask is None else list(row_mask)
        summary = full_summary = summarize_columns(x, masks, ranks)
        if policy == "keep":
            require_scale("scale", scale)
            limits = torch.full_like(summary.mean, -inf), torch.full_like(summary.mean, inf)
        else:
            summary, limits = summarize_inliers(x, masks, full_summary, ranks)
        mean, minimum, maximum = summary.mean, summary.minimum, summary.maximum

        shift, divisor = minimum.nan_to_num(0, 0), maximum - minimum
        if scale in STANDARDIZING_SCALES:
            shift, divisor = mean, compute_standard_deviation(x, masks, summary, ranks)
        if scale == "global":
            variances = compute_standard_deviation(x, masks, summary, ranks).square()
            shift = mean.mean(1, keepdim=True).expand_as(mean).clone()
            divisor = (
                (variances + (mean - shift).square()).mean(1, keepdim=True).sqrt().expand_as(mean)
            )
        if (divisor == inf).any():
            raise InputError(
                f"The value {float(torch.maximum(-minimum, maximum).max()):g} is too large to "
                "scale without overflow. Correct it or leave the cell empty"
            )
        is_indicator = torch.tensor(indicators or [False], device=x.device)
        gain = 1 / divisor.masked_fill(is_indicator, 1)
        if scale == "none":
            shift, gain = torch.zeros_like(mean), torch.ones_like(mean)
        is_unused = ~(maximum > minimum) if scale != "none" else is_indicator & (maximum == 0)
        if scale == "global":
            is_unused = divisor == 0

        unseen_codes = None
        if policy == "compress":
            if row_mask is not None:
                unseen_codes = find_unseen_codes(x, full_summary.value_range, limits, ranks)
            margin = min_limit / gain
            limits = minimum.minimum(mean - margin), maximum.maximum(mean + margin)
        buffers = mean, shift, gain.masked_fill(is_unused, 0), *limits
        preprocessor = Preprocessor(
            *(buffer.unsqueeze(1) for buffer in buffers), outlier_policy=policy
        )
        preprocessor.unseen_codes = unseen_codes
        return preprocessor

    @property
    def scaling_buffers(self) -> list[Tensor]:
        """The buffers in `BUFFER_NAMES`, in that order."""
        return [getattr(self, name) for name in BUFFER_NAMES]

    @property
    def column_scale(self) -> Tensor:
        """The divisor of each column; 0 for a column that is zeroed."""
        return self.gain.reciprocal().nan_to_num(0, 0)

    def forward(self, x: Tensor) -> Tensor:
        """Map (rows, features) or (trials, rows, features) to (trials, rows, features)."""
        return self._scale_rows(x, self.outlier_policy)

    def transform_table(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Apply the first trial's fit to `x`, (rows, features), without large temporaries."""
        policy = self.outlier_policy if self.high.isfinite().any() else "keep"
        result = torch.empty_like(x, dtype=dtype)

        def scale_block(rows: slice) -> None:
            result[rows].copy_(self._scale_rows(x[rows], policy)[0])

        row_slices = thread_pool.split_into_blocks(len(x), 4 * x[:1].nbytes, x.device)
        thread_pool.map_in_threads(scale_block, row_slices, x.device)
        return result

    def inverse_transform(self, values: Tensor) -> Tensor:
        """Undo `shift` and `gain`, but neither compression nor squashing."""
        return values * self.column_scale + self.shift

    def find_outliers(self, x: Tensor) -> Tensor:
        """Return which values of `x`, (rows, features), are far beyond the first trial's limits.

        A value just beyond a limit is part of a tail, and compression hardly changes it.
        """
        factor = REPORTED_OUTLIER_FACTOR if self.outlier_policy == "compress" else 1
        center, limits = self.shift[0], (self.low[0], self.high[0])
        low, high = (center + factor * (limit - center) for limit in limits)
        return ((x < low) | (x > high)) & (self.gain[0] > 0)

    def count_outliers(self, x: Tensor, row_mask: Tensor, ranks: Ranks) -> Tensor:
        """Count the values outside the limits in each trial's rows, (trials, features)."""
        counts = torch.zeros_like(self.low[:, 0], dtype=torch.int64)
        for count, mask, low, high in zip(counts, row_mask, self.low, self.high, strict=True):
            for block in iterate_blocks(x, mask):
                count += ((block < low) | (block > high)).sum(0)
        return ranks.all_reduce_sum(counts)

    def repeat_trials(self, repeat_count: int) -> Self:
        """Return a copy in which each trial's fit occurs `repeat_count` consecutive times."""
        return self._map_buffers(lambda buffer: buffer.repeat_interleave(repeat_count, 0))

    def select_trial(self, trial: int) -> Self:
        """Return a copy that has only the fit of `trial`."""
        return self._map_buffers(lambda buffer: buffer[trial, None])

    def _map_buffers(self, function: Callable[[Tensor], Tensor]) -> Self:
        mapped = deepcopy(self)
        for name, buffer in self.named_buffers(remove_duplicate=False):
            setattr(mapped, name, function(buffer))
        return mapped

    def _scale_rows(self, x: Tensor, policy: str) -> Tensor:
        fill, shift, gain, low, high = self.scaling_buffers
        if policy == "replace":
            clipped = x.clamp(low, high)
            x = clipped if self.squash else clipped.where(clipped == x, torch.nan)
        if self.unseen_codes is not None:
            low_code, high_code = self.unseen_codes.split(1, 1)
            x = x.where((x != low_code) & (x != high_code), torch.nan)
        compress = policy == "compress"
        return scale_features(x, fill, shift, gain, low, high, self.squash or 0, compress)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrate a pickle: format 1 has no limits, and format 2 no `unseen_codes`."""
        buffers = state["_buffers"]
        state["_buffers"] = make_infinite_limits(buffers["fill"]) | buffers
        state["_buffers"].setdefault("unseen_codes", None)
        super().__setstate__(state)


class Target(Preprocessor):
    """Scales a regression's target, and maps a network's outputs back to the target's units.

    Attributes:
        ceiling: The logarithm of the largest training value, in a trial that scales the target's
            logarithm; otherwise inf. An error in a logarithm multiplies the prediction, so above
            the ceiling predictions grow only linearly.
        min_excess, max_excess: How far below `low` and above `high` the scaled training targets
            extend. `inverse_transform` undoes the compression only that far, for the same reason.
        loss_name: The loss that `loss=auto` resolves to. For `poisson` a network's output is the
            scaled logarithm, and the loss takes its exponential as the target.
        inlier_limit: For `poisson`, the largest inlier in the units of the loss.
    """

    EXTRA_BUFFER_NAMES = ("ceiling", "min_excess", "max_excess")
    loss_name = "squared_error"

    ceiling: Tensor
    min_excess: Tensor
    max_excess: Tensor
    inlier_limit: Tensor

    def __init__(self, *buffers: Tensor, outlier_policy: str = "keep") -> None:
        super().__init__(*buffers[: len(BUFFER_NAMES)], outlier_policy=outlier_policy)
        for name, buffer in zip(self.EXTRA_BUFFER_NAMES, buffers[len(BUFFER_NAMES) :], strict=True):
            self.register_buffer(name, buffer)

    @classmethod
    def from_training_rows(
        cls,
        y: Tensor,
        row_mask: Tensor,
        scale: str,
        log_target: bool | str,
        loss: Any,
        ranks: Ranks,
    ) -> Target:
        """Fit on each trial's rows of `y`, (rows,), given the config keys of the same names."""
        scale = scale if scale in STANDARDIZING_SCALES else "standard"
        y_and_log = torch.stack([y, y.where(y > 0, torch.nan).log()], 1)
        scaler = Preprocessor.fit(y_and_log, row_mask, scale, None, ranks, MIN_TARGET_LIMIT)
        summary = summarize_columns(y_and_log, list(row_mask), ranks)
        minima, maxima = summary.minimum[:, 0], summary.maximum[:, 0]
        is_poisson = loss == "poisson"
        if loss == "auto" and log_target == "auto":
            mean, deviation = scaler.fill[0, 0, 0], scaler.column_scale[0, 0, 0]
            is_poisson = should_use_poisson_loss(y, row_mask, mean, deviation, minima, ranks)
        if is_poisson:
            if log_target is True:
                raise InputError(
                    "loss=poisson has a log link, so log_target must be auto or false; got true"
                )
            return cls._fit_poisson(scaler, minima, maxima)

        # Format 2 imputes outliers, so their sign does not matter there.
        lower_bound = scaler.low[:, 0, :1] if scaler.outlier_policy == "replace" else -inf
        use_log = select_log_trials(y, row_mask, log_target, lower_bound, ranks).view(-1, 1, 1)
        ceiling = summary.maximum[:, 1].view(-1, 1, 1).where(use_log, inf)
        column_index, value_range = use_log.long(), summary.value_range
        buffers = [buffer.gather(2, column_index) for buffer in scaler.scaling_buffers]
        excess = scaler(value_range) - scaler(value_range.clamp(scaler.low, scaler.high))
        excess = excess.gather(2, column_index.expand(-1, 2, -1)) * (
            scaler.outlier_policy == "compress"
        )
        target = cls(*buffers, ceiling, *excess.split(1, 1), outlier_policy=scaler.outlier_policy)
        if excess.any():
            target.loss_name = "robust_error"
        return target

    @classmethod
    def _fit_poisson(cls, scaler: Preprocessor, minima: Tensor, maxima: Tensor) -> Target:
        if minima.min() < 0:
            raise InputError(
                f"loss=poisson requires every target to be >= 0; got {float(minima.min()):g}"
            )
        mean, inlier_limit = scaler.fill[..., :1], scaler.high[..., :1]
        mean = mean.where(mean > 0, 1e-30)
        shift, zeros = mean.log(), torch.zeros_like(mean)
        ceiling = maxima.view(-1, 1, 1).maximum(mean).log()
        high = shift + MAX_LOG_TARGET
        buffers = shift, shift, zeros + 1, zeros - inf, high, ceiling, zeros, zeros
        target = cls(*buffers, outlier_policy="compress")
        target.loss_name = "poisson"
        target.register_buffer("inlier_limit", inlier_limit / mean, persistent=False)
        return target

    @property
    def is_log_scaled(self) -> Tensor:
        """Whether each trial scales the target's logarithm, (trials, 1, 1)."""
        return self.ceiling < inf

    def forward(self, x: Tensor) -> Tensor:
        """Map targets, (trials, rows, 1), to the values that the loss takes."""
        scaled = super().forward(x.where(x > 0, torch.nan).log().where(self.is_log_scaled, x))
        return scaled.exp().where(x > 0, 0) if self.loss_name == "poisson" else scaled

    def find_outliers(self, y: Tensor) -> Tensor:
        """Return which targets of `y`, (rows,), are far beyond the first trial's limits."""
        if self.loss_name == "poisson":
            return y > REPORTED_OUTLIER_FACTOR * (self.inlier_limit * self.shift.exp())[0, 0]
        scaled = ((y.log().where(self.is_log_scaled[0, 0], y) - self.shift) * self.gain)[0, 0]
        low, high = (REPORTED_OUTLIER_FACTOR * limit[0, 0] for limit in self._scale_limits())
        return (scaled < low) | (scaled > high)

    def compute_weights(self, scaled: Tensor) -> Tensor:
        """Return the row weights for a result of `forward`.

        The gradient of the Poisson deviance grows with the target, so an outlier's is divided by
        it. The other losses for outliers bound their gradient themselves.
        """
        if self.loss_name != "poisson":
            return torch.ones_like(scaled)
        return scaled.reciprocal().where(scaled > self.inlier_limit * (1 + 1e-9), 1)

    def inverse_transform(self, values: Tensor) -> Tensor:
        """Map a network's outputs to the target's units, strictly monotonically."""
        if self.outlier_policy == "compress":
            values = self._decompress_values(values, self.min_excess, self.max_excess)
        values = super().inverse_transform(values)
        capped = values.minimum(self.ceiling)
        return (capped.exp() * (1 + values - capped)).where(self.is_log_scaled, values)

    def inverse_transform_exactly(self, scaled: Tensor) -> Tensor:
        """Invert `forward` exactly, also outside the training range, for a user-defined loss."""
        if self.outlier_policy == "compress":
            scaled = self._decompress_values(scaled, -inf, inf)
        values = super().inverse_transform(scaled)
        return values.exp().where(self.is_log_scaled, values)

    def _scale_limits(self) -> tuple[Tensor, Tensor]:
        return (self.low - self.shift) * self.gain, (self.high - self.shift) * self.gain

    def _decompress_values(self, values: Tensor, min_excess: Any, max_excess: Any) -> Tensor:
        """Undo the compression up to these distances from the limits, and continue linearly."""
        excess = (values - values.clamp(*self._scale_limits())).clamp(min_excess, max_excess)
        distance = (excess.abs() / (1 - excess.abs() / MAX_COMPRESSED)).expm1()
        return values - excess + distance * excess.sign()


def make_infinite_limits(template: Tensor) -> dict[str, Tensor]:
    """Return `low` and `high` buffers, shaped as `template`, that exclude no value."""
    return {"low": torch.full_like(template, -inf), "high": torch.full_like(template, inf)}
