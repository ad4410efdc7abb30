"""Constraints on a split: rows of one group stay together, or test rows are later in time."""

from dataclasses import dataclass
from math import ceil
from typing import Literal

import numpy as np

from swarmfit.compute.ranks import Ranks
from swarmfit.errors import InputError

type SplitMasks = tuple[np.ndarray, np.ndarray]
"""The training mask and the held-out mask, each (splits, rows)."""


@dataclass(frozen=True, eq=False)
class SplitConstraint:
    """Assigns rows to groups. A split never divides a group.

    Attributes:
        kind: `random` if each row is a group, `group` for subjects, or `time`.
        keys: This rank's subjects or times, (rows,). Rows with the same key form a group. A row
            with NaN is a group by itself, and for `time` it is ordered first.
        reason: A clause that says how the rows are split, and why.
        alternatives: Sentences that give the config keys for other reasonable splits.
    """

    kind: Literal["random", "group", "time"] = "random"
    keys: np.ndarray | None = None
    reason: str = ""
    alternatives: tuple[str, ...] = ()

    def split_rows(
        self,
        row_mask: np.ndarray,
        strata: np.ndarray,
        folds_or_fraction: int | float,
        rng: np.random.Generator,
        ranks: Ranks,
    ) -> SplitMasks:
        """Split the rows in `row_mask`, (rows,), with stratification by `strata`, (rows,).

        Args:
            folds_or_fraction: An int is the number of folds, and a float is the fraction to hold
                out. For `time`, each fold trains on all earlier rows.

        Raises:
            TooFewGroupsError: If a part of the split would be empty.
        """
        keys = np.full(len(row_mask), np.nan) if self.keys is None else self.keys
        local_count = int(row_mask.sum())
        offset = ranks.locate_shard(local_count)[0]
        keys, strata = (
            np.concatenate(ranks.all_gather(array[row_mask])) for array in (keys, strata)
        )
        group_indices, group_count = self._order_groups(keys, strata, rng)
        group_indices = group_indices[offset : offset + local_count]
        if isinstance(folds_or_fraction, int):
            block_count = folds_or_fraction + (self.kind == "time")
            self._require_groups(group_count, block_count)
            row_blocks = group_indices * block_count // group_count
            test_blocks = np.arange(block_count - folds_or_fraction, block_count)[:, None]
        else:
            self._require_groups(group_count, 2)
            train_group_count = max(1, group_count - ceil(group_count * folds_or_fraction))
            row_blocks, test_blocks = group_indices >= train_group_count, np.ones((1, 1), bool)
        train_mask, held_out_mask = np.zeros((2, len(test_blocks), len(row_mask)), bool)
        held_out_mask[:, row_mask] = row_blocks == test_blocks
        train_mask[:, row_mask] = (
            row_blocks < test_blocks if self.kind == "time" else row_blocks != test_blocks
        )
        return train_mask, held_out_mask

    def _require_groups(self, group_count: int, min_count: int) -> None:
        if group_count < min_count:
            noun = {"random": "labelled rows", "group": "groups", "time": "times"}[self.kind]
            raise TooFewGroupsError(
                f"There are too few {noun} to split: got {group_count}, expected at least "
                f"{min_count}. Change split.folds, split.group or split.time"
            )

    def _order_groups(
        self, keys: np.ndarray, strata: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, int]:
        """Return each row's group index and the number of groups.

        Times are in ascending order. Other groups are shuffled so that every contiguous range of
        indices contains the strata in proportion.
        """
        if self.kind == "time":
            times, time_indices = np.unique(np.nan_to_num(keys, nan=-np.inf), return_inverse=True)
            return time_indices, len(times)
        _, first_rows, row_groups = np.unique(
            keys, return_index=True, return_inverse=True, equal_nan=False
        )
        group_count = len(first_rows)
        nan_rows = np.flatnonzero(np.isnan(keys))  # NumPy does not specify the order of these.
        row_groups[nan_rows] = np.arange(group_count - len(nan_rows), group_count)
        first_rows[row_groups[nan_rows]] = nan_rows
        group_strata, permutation = strata[first_rows], rng.permutation(group_count)
        order, sizes = np.lexsort((permutation, group_strata)), np.bincount(group_strata)
        index_in_stratum = np.argsort(order) - (sizes.cumsum() - sizes)[group_strata]
        interleaved = np.lexsort((permutation, (index_in_stratum + 0.5) / sizes[group_strata]))
        return np.argsort(interleaved)[row_groups], group_count


class TooFewGroupsError(InputError):
    """A split needs more subjects, times or rows than there are."""


NO_CONSTRAINT = SplitConstraint()
