"""The inputs of split inference."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from swarmfit.config.dataset import ReadOptions
from swarmfit.data.read.column_parsers import Feature
from swarmfit.data.read.raw_column import RawColumn

SAMPLE_ROW_COUNT = 6000


@dataclass(frozen=True)
class SplitInputs:
    """This rank's part of a table whose features are known.

    Attributes:
        columns: Every column but the target, in file order.
        features: The columns that are features, with their values.
        ids: The columns that were dropped as IDs.
        dropped: The columns in `dataset.drop`. They can still determine the split.
        categorical: The columns in `dataset.categorical`.
        target: Class codes or target values as floats, NaN where missing, (rows,).
    """

    columns: list[RawColumn]
    features: dict[RawColumn, Feature]
    ids: list[RawColumn]
    dropped: Collection[RawColumn]
    categorical: Collection[RawColumn]
    target: np.ndarray
    options: ReadOptions

    @property
    def sample_fraction(self) -> float:
        """The expected fraction of keys, and so of rows, that `sample_groups` selects."""
        return min(1, SAMPLE_ROW_COUNT / self.columns[0].total_row_count)

    def sample_groups(self, keys: np.ndarray) -> np.ndarray:
        """Return the indices of the labelled rows whose key is sampled.

        A hash of the key decides, so groups stay whole in any order of rows and on any ranks.
        """
        if self.sample_fraction == 1:
            return np.flatnonzero(~np.isnan(keys + self.target))
        hashes = (keys + 0.5).view(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing
        row_indices = np.flatnonzero(hashes < np.uint64(2**64 * self.sample_fraction))
        return row_indices[~np.isnan(keys[row_indices] + self.target[row_indices])]

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Concatenate every rank's `values` along the last axis."""
        return np.concatenate(self.columns[0].ranks.all_gather(values), -1)
