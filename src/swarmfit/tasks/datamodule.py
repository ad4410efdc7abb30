"""The LightningDataModule that holds a run's tables."""

from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from pytorch_lightning import LightningDataModule

from swarmfit.compute.memory import require_memory
from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.config.run import FORMAT_2_ROBUST
from swarmfit.config.split import Split
from swarmfit.data.batches import TrialSubset
from swarmfit.data.preprocess import Preprocessor
from swarmfit.data.splits import has_label, make_split_masks, make_validation_masks
from swarmfit.data.table import Table
from swarmfit.errors import InputError


class TableDataModule(LightningDataModule):
    """This rank's rows, on the device, and the table in `dataset.test_path` if there is one.

    A training step is many iterations, with different rows for each iteration and trial. So tasks
    index `x` and `y` directly, and the loaders only count steps.
    """

    def __init__(
        self,
        table: Table,
        test_table: Table | None = None,
        device: torch.device | str = "cpu",
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        super().__init__()
        self.table, self.test_table, self.ranks = table, test_table, ranks
        self.x = torch.from_numpy(table.x).to(device)
        self.y = None if table.y is None else torch.from_numpy(table.y).to(device)
        self.messages: list[str] = []

    @property
    def digest(self) -> str:
        return "+".join(table.digest for table in (self.table, self.test_table) if table)

    def train_dataloader(self) -> Iterator[int]:
        return count()

    def val_dataloader(self) -> list[int]:
        return [0]

    def drop_format_2_codes(self) -> None:
        """Set outlying targets such as -9999 to NaN, as format 2 did, to resume one of its runs."""
        if self.y is None or not self.y.is_floating_point():
            return
        is_all_nines = torch.isin(self.y.abs().floor() + 1, 10 ** torch.arange(2, 13).to(self.y))
        if not self.ranks.all_reduce_sum(is_all_nines.sum()):
            return
        scaler = Preprocessor.fit(self.y[:, None], scale=FORMAT_2_ROBUST, ranks=self.ranks)
        is_code = is_all_nines & ((self.y < scaler.low.item()) | (self.y > scaler.high.item()))
        if code_count := int(self.ranks.all_reduce_sum(is_code.sum())):
            self.y = self.y.masked_fill(is_code, torch.nan)
            self.messages.append(
                f"Targets treated as a missing-value code, such as -9999: {code_count:,}."
            )

    def split_rows(
        self, split: Split, trial_count: int, seed: int
    ) -> tuple[TrialSubset, TrialSubset | None, TrialSubset]:
        """Return each trial's rows to train on, for `split.monitor` if it is set, and to score."""
        if self.table.y is None or self.y is None:
            raise InputError("A network requires labels. Set dataset.target, or use method=kmeans")
        byte_count = 8 * trial_count * len(self.x)
        require_memory(byte_count, self.x.device, f"The splits of {trial_count} trials")
        labels, has_test_table = self.y.numpy(force=True), self.test_table is not None
        constraint = self.table.split_constraint
        train_mask, held_out_mask = make_split_masks(
            split, labels, trial_count, seed, self.ranks, has_test_table, constraint
        )
        validation = None
        if isinstance(split.monitor, float) and split.monitor:
            train_mask, validation_mask = make_validation_masks(
                labels,
                train_mask,
                constraint,
                split.monitor,
                seed,
                self.ranks,
                "monitor",
            )
            validation = TrialSubset(self.x, self.y, validation_mask, self.ranks)
        train = TrialSubset(self.x, self.y, train_mask, self.ranks)
        if self.test_table is None or split.validation:
            return train, validation, TrialSubset(self.x, self.y, held_out_mask, self.ranks)
        return train, validation, self._make_test_subset(self.test_table, trial_count)

    def _make_test_subset(self, test_table: Table, trial_count: int) -> TrialSubset:
        schema = self.table.schema
        if test_table.y is None or not any(self.ranks.all_gather(has_label(test_table.y).any())):
            raise InputError(f"dataset.test_path requires labels in the column {schema.target!r}")
        if unseen_classes := test_table.schema.classes[len(schema.classes) :]:
            raise InputError(
                "dataset.test_path has labels that are not in the training data: "
                f"{', '.join(unseen_classes[:10])}. "
                "Correct their spelling, add training rows for them, or remove their rows"
            )
        x, y = (torch.from_numpy(array).to(self.x.device) for array in (test_table.x, test_table.y))
        return TrialSubset(x, y, np.tile(has_label(test_table.y), (trial_count, 1)), self.ranks)
