"""From the `dataset` section of a config to the training table and the fixed test table."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities.model_helpers import is_overridden

from swarmfit.compute.ranks import Ranks
from swarmfit.config.dataset import DatasetConfig
from swarmfit.config.run import RunConfig
from swarmfit.config.split import Split
from swarmfit.data.builtin import read_builtin_dataset
from swarmfit.data.read import ReadOptions, arrays, read_like, read_table
from swarmfit.data.read.splitting.format2 import Format2ReadOptions
from swarmfit.data.read.torch_data import collect_samples
from swarmfit.data.table import Table
from swarmfit.errors import InputError
from swarmfit.import_policy import instantiate
from swarmfit.runs.artifacts import run_on_rank_zero

type Tables = tuple[Table, Table | None]


def load_tables(config: RunConfig, data: Any, is_supervised: bool, ranks: Ranks) -> Tables:
    """Return this rank's rows of the training table, and of the fixed test table if there is one.

    Args:
        data: The in-memory data that was passed to `swarmfit.train`, or `None`.
        is_supervised: Whether the method requires a target and splits the rows.
    """
    dataset, split = config.dataset, config.split
    options_class = Format2ReadOptions if dataset.format_2_inference else ReadOptions
    options = options_class(**dataset.to_dict(), task=config.task)
    group, time = (split.group, split.time) if is_supervised else (None, None)
    table_options = replace(options, group=group, time=time, needs_target=is_supervised)
    test_table = None
    if dataset.built_in:
        has_source = dataset.path or dataset._target_
        has_other_target = options.target not in ("auto", -1) or options.task == "regression"
        if has_source or has_other_target or _has_table_options(options, split):
            raise InputError(
                f"dataset={dataset.name} is built in, and takes no path or reader options; "
                "use dataset=file"
            )
        table = read_builtin_dataset(dataset.name, ranks)
    elif _is_table(source := _open_source(dataset, data)):
        table = read_table(source, table_options, ranks)
        if options.target == "auto" and (target := table.schema.target) is not None:
            note = f"Inferred that {target!r} is the target; set dataset.target to override."
            table.notes.insert(0, note)
    elif _has_table_options(options, split):
        raise InputError(
            "Samples from arrays or a Dataset have no columns, so they take no reader options, "
            "split.group or split.time. Save them as a table"
        )
    else:
        samples, test_samples = _load_samples(source, options.target, ranks)
        table = arrays.build_sample_table(samples, ranks, options.task)
        if test_samples is not None:
            test_table = arrays.encode_samples(test_samples, table.schema, ranks)
    if dataset.test_path is not None:
        test_table = read_like(Path(dataset.test_path), table.schema, table_options, ranks)
    return table, test_table


def _is_table(source: Any) -> bool:
    """Return whether `source` is a DataFrame or a table file, as opposed to array samples."""
    return hasattr(source, "columns") or (
        isinstance(source, Path) and not arrays.is_sample_file(source)
    )


def _has_table_options(options: ReadOptions, split: Split) -> bool:
    """Return whether a key is set that applies only to a table file, besides the target's."""
    split_columns = {split.group, split.time} - {None, "auto"}
    return bool(split_columns) or replace(options, target="auto", task="auto") != ReadOptions()


def _open_source(dataset: DatasetConfig, data: Any) -> Any:
    """Return `data`, the object that `dataset._target_` creates, or the path of the file."""
    if dataset.in_memory:
        if data is None:
            raise InputError(
                "This run's data was in memory. Pass it again: swarmfit.train(data, resume=RUN)"
            )
        return data
    if dataset._target_:
        defaults = {"path": dataset.path} if dataset.path else {}
        spec = {"_target_": dataset._target_, **dataset.arguments}
        return instantiate("dataset", spec, **defaults)
    return Path(str(dataset.path))


def _load_samples(
    source: Any, target: str | int | None, ranks: Ranks
) -> tuple[arrays.Samples, arrays.Samples | None]:
    """Return the training samples of `source`, and its test samples if it has any."""
    test_samples = None
    if isinstance(source, Path):
        return arrays.load_samples(source, target)
    if isinstance(source, LightningDataModule):
        run_on_rank_zero(ranks, source.prepare_data)
        source.setup("fit")
        samples = collect_samples(source.train_dataloader())
        is_defined = partial(is_overridden, instance=source, parent=LightningDataModule)
        if is_defined("test_dataloader"):
            source.setup("test")
            test_samples = collect_samples(source.test_dataloader())
        elif is_defined("val_dataloader"):
            test_samples = collect_samples(source.val_dataloader())
    elif isinstance(source, tuple) and len(source) == 2:
        samples = arrays.Samples(*map(np.asarray, source))
    elif hasattr(source, "__array__"):
        samples = arrays.Samples(np.asarray(source), None)
    else:
        samples = collect_samples(source)
    return samples._replace(y=None) if target is None else samples, test_samples
