"""Collecting the samples of a torch `Dataset`, a `DataLoader` or a `LightningDataModule`."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler, SequentialSampler

from swarmfit.data.read import limits
from swarmfit.data.read.arrays import Samples
from swarmfit.errors import InputError

BATCH_SIZE = 256


def collect_samples(source: Any) -> Samples:
    """Iterate once over a `Dataset` or `DataLoader` whose items are `x` or `(x, y)`."""
    if isinstance(source, Dataset):
        loader = DataLoader(source, BATCH_SIZE)
    elif not isinstance(source, DataLoader):
        raise InputError(
            "The data must be a torch Dataset, a DataLoader or a LightningDataModule; "
            f"got {type(source).__name__}"
        )
    elif isinstance(source.sampler, RandomSampler | SequentialSampler) and source.batch_size:
        # In its original order, and with the last batch.
        loader = DataLoader(source.dataset, source.batch_size, collate_fn=source.collate_fn)
    else:
        loader = source

    features: list[np.ndarray] = []
    targets: list[np.ndarray] = []
    row_count = 0
    with torch.random.fork_rng(devices=[]):  # A resumed run must see the same random transforms.
        torch.default_generator.manual_seed(0)
        for batch in loader:
            x, *y = batch if isinstance(batch, list | tuple) else [batch]
            if not isinstance(x, torch.Tensor) or len(y) > 1:
                raise InputError(
                    "Each item of the data must be an array x or a pair (x, y); got a batch of "
                    f"type {type(batch).__name__} with {len(batch)} elements"
                )
            row_count += len(x)
            limits.check_shape(row_count, x[0].numel())
            if features and x.shape[1:] != features[0].shape[1:]:
                raise InputError(
                    f"All samples must have the shape {features[0].shape[1:]}; "
                    f"got {tuple(x.shape[1:])}"
                )
            features.append(_to_array(x))
            targets += map(_to_array, y)
    if not features:
        raise InputError("The data has no samples")
    return Samples(np.concatenate(features), np.concatenate(targets) if targets else None)


def _to_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
