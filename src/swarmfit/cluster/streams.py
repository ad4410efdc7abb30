"""Reading rows in blocks: from an iterable of batches, or from an array that must not be copied."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarmfit.cluster.validation import to_feature_matrix, to_float_tensor
from swarmfit.compute.rng import create_generator
from swarmfit.compute.thread_pool import split_range
from swarmfit.errors import InputError

BLOCK_ELEMENTS = 2**22
# A pass over blocks keeps no bounds, so it is slower. A smaller array is converted whole.
MAX_CONVERTED_ELEMENTS, MAX_NORMALIZED_ELEMENTS = 2**24, 2**28
MAX_MAPPED_ROWS = 2**24  # A fit on a whole table keeps 12 bytes for each row.


class Block(NamedTuple):
    x: Tensor  # (rows, features), in float32 or float64
    weight: Tensor | None = None  # (rows,)


def is_batch_iterable(x: Any) -> bool:
    """Return whether `x` yields batches of rows, as opposed to being one table."""
    if (
        hasattr(x, "shape")
        or hasattr(x, "__array__")
        or isinstance(x, str)
        or not isinstance(x, Iterable)
    ):
        return False
    if isinstance(x, Sequence):  # It may be a list of rows.
        return bool(x) and getattr(_get_features(x[0]), "ndim", 0) == 2
    return True


def requires_blocks(x: Any, is_spherical: bool, is_weighted: bool = False) -> bool:
    """Return whether `x` is a large array that using it whole would copy."""
    if not isinstance(x, Tensor | np.ndarray) or x.ndim != 2:
        return False
    element_count = x.shape[0] * x.shape[1]
    if element_count <= MAX_CONVERTED_ELEMENTS:
        return False
    if isinstance(x, np.memmap):
        is_usable = x.dtype in (np.float32, np.float64) and x.flags.c_contiguous
        return not is_usable or is_spherical or is_weighted or len(x) > MAX_MAPPED_ROWS
    return x.itemsize <= 2 or (is_spherical and element_count > MAX_NORMALIZED_ELEMENTS)


def split_into_row_blocks(x: Tensor | np.ndarray) -> list[slice]:
    return split_range(len(x), -(-x.shape[0] * x.shape[1] // BLOCK_ELEMENTS))


@dataclass
class RowStream:
    """The rows of `source` on `device`, where `None` leaves a tensor on its own device.

    Attributes:
        source: An array, or an iterable of arrays or of tuples that start with one.
        weight: For an array, the weight of each row.
        min_row_count: Small batches are concatenated into blocks of at least this many rows.
    """

    source: Any
    weight: Tensor | None
    device: torch.device | None
    min_row_count: int

    def __post_init__(self) -> None:
        if self.weight is not None and is_batch_iterable(self.source):
            raise InputError(
                "sample_weight must be None for an iterable of batches. Pass each batch and its "
                "weights to partial_fit"
            )
        if self.weight is not None and self.weight.shape != (len(self.source),):
            raise InputError(
                f"sample_weight must have one number for each of the {len(self.source)} rows"
            )

    @property
    def is_repeatable(self) -> bool:
        return not isinstance(self.source, Iterator)

    def __iter__(self) -> Iterator[Block]:
        if not is_batch_iterable(self.source):
            yield from map(self._read_rows, split_into_row_blocks(self.source))
            return
        batches: list[Tensor] = []
        row_count, feature_count = 0, None
        for batch in self.source:
            x = to_feature_matrix(_get_features(batch), self.device).detach()
            if (feature_count := feature_count or x.shape[1]) != x.shape[1]:
                raise InputError(
                    f"Every batch must have {feature_count} features; got {x.shape[1]}"
                )
            batches.append(x.clone())  # A loader may reuse its buffer.
            if (row_count := row_count + len(x)) >= self.min_row_count:
                yield Block(torch.cat(batches) if len(batches) > 1 else batches[0])
                batches, row_count = [], 0
        if row_count:
            yield Block(torch.cat(batches))

    def iterate_after_sample(self, seed: int) -> Iterator[Block]:
        """Yield all blocks. For an array, which may be sorted, a random sample comes first."""
        if not is_batch_iterable(self.source):
            rng, row_count = create_generator(seed, "stream sample"), len(self.source)
            indices = np.unique(rng.integers(row_count, size=self.min_row_count))
            yield self._read_rows(slice(None) if row_count <= self.min_row_count else indices)
        yield from self

    def _read_rows(self, rows: slice | np.ndarray) -> Block:
        x = to_feature_matrix(self.source[rows], self.device).detach()
        if self.weight is None:
            return Block(x)
        return Block(x, to_float_tensor("sample_weight", self.weight[rows], x.device))


def _get_features(batch: Any) -> Any:
    """Return `x` from a batch such as `(x, y)`, and any other batch unchanged."""
    is_tuple = isinstance(batch, list | tuple) and batch and getattr(batch[0], "ndim", 0) >= 2
    return batch[0] if is_tuple else batch
