"""The `split` section."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from swarmfit.config.validation import (
    Auto,
    CountFromTwo,
    Fraction,
    NonNegativeInteger,
    ValidatedConfig,
)
from swarmfit.errors import SettingError, require_number

# A data set's file may set these under its own `split`, as the defaults for its runs.
DATASET_SPLIT_KEYS = ("test", "stratify", "shared", "seed", "group", "time")


@dataclass(frozen=True)
class Split(ValidatedConfig):
    """Which rows each trial holds out.

    Attributes:
        test: The fraction of rows held out.
        stratify: Whether each class is held out in proportion.
        shared: Whether all trials hold out the first trial's test rows.
        validation: If above 0, the shared test rows are excluded, and each trial is scored on
            this fraction of the training rows instead.
        monitor: The fraction of the training rows that is held out for `val_loss`. The run
            resolves `auto`, from its callbacks.
        folds: If set, trials cycle through this many folds, and `test` is ignored.
        group, time: The column that defines the table's `SplitConstraint`, `None`, or `auto`.
        seed: If set, it determines the test rows instead of the run's seed.
    """

    key_prefix = "split."

    test: Annotated[float, partial(require_number, above=0, below=1)] = 0.3
    stratify: bool = True
    shared: bool = False
    validation: Fraction = 0
    folds: CountFromTwo | None = None
    group: str | int | None = "auto"
    time: str | int | None = "auto"
    seed: NonNegativeInteger | None = None
    monitor: Fraction | Auto = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds and (self.shared or self.validation):
            expected = "null with split.shared or split.validation"
            raise SettingError("split.folds", expected, self.folds)
