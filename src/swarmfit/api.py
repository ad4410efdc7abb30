"""`swarmfit.train`: a run of the command line, from Python."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from swarmfit.cli.compose import compose_config
from swarmfit.cli.overrides import quote_literal
from swarmfit.errors import InputError, SwarmfitWarning
from swarmfit.runs.config import get_search_path
from swarmfit.runs.experiment import Job, run_and_report
from swarmfit.storage.predictor import Predictor, load
from swarmfit.storage.results import Results

CONFIG_GROUPS = ("method", "protocol", "callbacks", "logger", "experiment")


@dataclass
class TrainingResult:
    """A finished run.

    Attributes:
        metrics: Each score's value in every trial, (trials,), by name.
        output_directory: The run directory, with the report and the predictions.
        notes: What the run inferred from the data, and what it selected.
    """

    metrics: dict[str, np.ndarray]
    output_directory: Path
    notes: list[str]
    _trust_code: bool = field(repr=False)

    @cached_property
    def model(self) -> Predictor:
        """The stored model, as `swarmfit.load` returns it."""
        return load(self.output_directory, self._trust_code)


def train(
    data: Any = None,
    target: str | int | None = "auto",
    method: str | None = None,
    trials: int | None = None,
    output_directory: str | os.PathLike[str] | None = None,
    **config: Any,
) -> TrainingResult:
    """Fit, score and store one run. An argument that is omitted has the command line's default.

    Args:
        data: A data set's name, a path, a DataFrame, an array, a pair of arrays `(x, y)`, a torch
            `Dataset` or a `LightningDataModule`. If omitted, it is that of `resume` or
            `experiment`.
        target: The target column's name or index, or `None` for none.
        output_directory: By default, a new directory in `outputs/`.
        config: Any other config keys. A section is a dictionary, such as `pso={"particles": 64}`,
            and a class or function stands for its import path.
    """
    if data is None and not config.keys() & {"resume", "experiment", "dataset"}:
        raise InputError("data must be a data set's name, a path or in-memory data; got None")
    is_resuming = config.get("resume") is not None
    is_in_memory = data is not None and not isinstance(data, str | os.PathLike)
    settings = {"method": method, "trials": trials, "hydra.run.dir": output_directory}
    settings = {key: value for key, value in settings.items() if value is not None}
    settings |= {} if target == "auto" else {"dataset.target": target}
    is_new_source = not is_resuming and (data is not None or "dataset" in config)
    overrides = _select_dataset(data, is_in_memory) if is_new_source else []
    overrides += [text for item in (settings | config).items() for text in _format_overrides(*item)]

    is_trusted = not is_resuming or config.get("trust_code") is True
    resolved_config, run_directory = compose_config(overrides, is_trusted)
    job = Job(
        resolved_config,
        run_directory,
        auto_increment=output_directory is None,
        overrides=tuple(text for text in overrides if not text.startswith("++hydra.")),
        data=data if is_in_memory else None,
    )
    directory = run_and_report(job) or run_directory
    results = Results.load(directory)
    for message in results.warnings:
        warnings.warn(message, SwarmfitWarning, stacklevel=2)
    metrics = {name: np.array(values) for name, values in results.metrics.items()}
    notes = [*results.notes, *results.remarks]
    return TrainingResult(metrics, directory.absolute(), notes, is_trusted)


def _select_dataset(data: Any, is_in_memory: bool) -> list[str]:
    if is_in_memory:
        return ["dataset=file", "dataset.name=data", "++dataset.in_memory=true"]
    names = {path.stem for root in get_search_path() for path in root.glob("dataset/*.yaml")}
    if data is None or data in names:
        return [f"dataset={data or 'file'}"]
    return ["dataset=file", f"dataset.path={_format_value(data)}"]


def _format_overrides(key: str, value: Any) -> Iterator[str]:
    """Yield the command-line overrides that set `key`, or each of its subkeys, to `value`."""
    if isinstance(value, Mapping) and value and key != "loss":
        for name, item in value.items():
            yield from _format_overrides(f"{key}.{name}", item)
    elif key in CONFIG_GROUPS and not isinstance(value, Mapping):
        names = value if isinstance(value, str) else f"[{','.join(value or [])}]"
        yield f"{'+' * (key == 'experiment')}{key}={names}"
    else:
        yield f"++{key}={_format_value(value)}"


def _format_value(value: Any) -> str:
    """Return `value` in Hydra's override grammar."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        return quote_literal(os.fspath(value))
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, bool | int | float | None):
        return json.dumps(value)
    if "<" in getattr(value, "__qualname__", "<"):
        raise InputError(
            "A config value must be a number, a string, a list, a dictionary, or a class or "
            f"function that is defined at the top level of a module; got {value!r}"
        )
    return f"{value.__module__}.{value.__qualname__}"
