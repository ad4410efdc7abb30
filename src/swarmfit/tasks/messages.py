"""Messages on a supervised run's split, preprocessing and decision rule, for its summary."""

from collections.abc import Iterator

from torch import Tensor

from swarmfit.config.split import Split
from swarmfit.data.batches import TrainingSet
from swarmfit.data.split_constraints import SplitConstraint
from swarmfit.data.table import Schema

OUTLIER_ADVICE = "Scores include their rows. List any missing-value codes in dataset.missing."
MAX_LISTED_COLUMNS = 5


def describe_split(split: Split, constraint: SplitConstraint, trial_count: int) -> Iterator[str]:
    """Yield the reason for the split, and a message if some folds were not run."""
    if constraint.reason:
        yield " ".join([f"Split: {constraint.reason}.", *constraint.alternatives])
    if split.folds and trial_count < split.folds:
        yield f"Only {trial_count} of the {split.folds} folds were run. Set trials={split.folds}."


def describe_preprocessing(schema: Schema, training_set: TrainingSet) -> Iterator[str]:
    """Yield messages on outliers, missing-value codes and the transform of the target."""
    train, inputs, target = training_set.train, training_set.inputs, training_set.target
    # The first trial's limits are applied to all rows, so that held-out outliers are counted too.
    outlier_counts = train.ranks.all_reduce_sum(inputs.find_outliers(train.x).sum(0)).tolist()
    if entries := [
        f"{count:,} in {name!r}"
        for name, count in zip(schema.feature_names, outlier_counts, strict=True)
        if count
    ]:
        action = "compressed" if inputs.outlier_policy == "compress" else "clipped or imputed"
        suffix = ", ..." if len(entries) > MAX_LISTED_COLUMNS else ""
        columns = ", ".join(entries[:MAX_LISTED_COLUMNS]) + suffix
        yield f"Outliers were {action}: {columns}. {OUTLIER_ADVICE}"
    if (codes := inputs.unseen_codes) is not None:
        trials = _format_trial_count(codes.isfinite().flatten(1).any(1))
        values = ", ".join(f"{code:.0f}" for code in codes[codes.isfinite()].unique())
        yield f"Codes absent from the training rows were treated as missing{trials}: {values}."
    if target is None:
        return
    if target.loss_name == "poisson":
        yield f"{schema.target!r} was fitted with the Poisson loss and a log link."
    elif target.is_log_scaled.any():
        trials = _format_trial_count(target.is_log_scaled)
        yield f"{schema.target!r} was fitted on a log scale{trials}; scores are in original units."
    if outlier_count := int(train.ranks.all_reduce_sum(target.find_outliers(train.y).sum())):
        yield f"Outliers in the target {schema.target!r}: {outlier_count:,}. {OUTLIER_ADVICE}"


def describe_hyperparameters(
    schema: Schema, hyperparameters: dict[str, Tensor], reported_classes: list[int]
) -> Iterator[str]:
    """Yield messages on the decision rule and on fine-tuning."""
    if schema.classes:
        rule = "lowest expected cost" if "decision" in hyperparameters else "highest probability"
        averaging = (
            f"for {schema.classes[reported_classes[0]]!r}"
            if len(reported_classes) == 1
            else "macro averages"
        )
        yield f"Decision rule: {rule}. Precision and recall are {averaging}."
    if (is_tuned := hyperparameters.get("fine_tuned")) is not None:
        yield f"Validation selected fine-tuning in {int(is_tuned.sum())} of {len(is_tuned)} trials."


def _format_trial_count(trial_mask: Tensor) -> str:
    return "" if trial_mask.all() else f" in {int(trial_mask.sum())} of {len(trial_mask)} trials"
