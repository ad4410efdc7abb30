"""The file names of a run directory, and the files that reports read: results, details, failure.

This module does not import torch, so that reports are rebuilt without it.
"""

import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from swarmfit import atomic_io
from swarmfit.errors import InputError

FORMAT_VERSION = 3

RESULTS_FILE = "results.json"
DETAILS_FILE = "details.npz"
FAILURE_FILE = "failure.json"
TRACEBACK_FILE = "traceback.txt"
MODEL_FILE = "model.pt"
CHECKPOINT_FILE = "last.ckpt"
RUN_METADATA_DIRECTORY = ".hydra"
SWEEP_METADATA_DIRECTORY = ".sweep"
SWEEP_MANIFEST_FILE = f"{SWEEP_METADATA_DIRECTORY}/plan.json"

# Glob patterns of the files that swarmfit may write into a run directory and a sweep directory.
REPORT_FILES = ("report.html", "figures/*.svg")
RUN_FILES = (
    *(RESULTS_FILE, DETAILS_FILE, FAILURE_FILE, TRACEBACK_FILE, MODEL_FILE, CHECKPOINT_FILE),
    *(f"{RUN_METADATA_DIRECTORY}/*.yaml", *REPORT_FILES),
    *("predictions.csv", "test_predictions.csv", "splits.csv", "clusters.csv"),
    *("projector_config.pbtxt", "00000/rows/*.tsv"),
)
SWEEP_FILES = (
    *("summary.csv", "summary.md", "summary.tex", *REPORT_FILES),
    *("multirun.yaml", "optimization_results.yaml"),
)


@dataclass
class Results:
    """The metadata and metrics of one run. The field names are the keys of `results.json`."""

    dataset: str
    method: str
    protocol: str
    task: str  # classification, regression or clustering
    trials: int
    seed: int
    rows: int
    features: int  # the number of input columns, before one-hot encoding
    fit_seconds: float
    metrics: dict[str, list[float]]  # one value per trial; NaN where a metric is undefined
    digest: str  # a hash of the data's values
    backend: str | None = None  # the name of the backend that did the fitting
    device: str | None = None  # cpu, or cuda with its index
    target: str | None = None
    classes: list[str] = field(default_factory=list)
    class_counts: list[int] = field(default_factory=list)
    missing_cells: int = 0
    feature_names: list[str] = field(default_factory=list)  # the last axis of `details["rows"]`
    feature_kinds: list[str] = field(default_factory=list)  # number, category or date
    columns: list[str] = field(default_factory=list)  # the names of the input columns
    split: dict[str, Any] = field(default_factory=dict)  # networks only: kind, folds and sizes
    baselines: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # like `metrics`
    selection: dict[str, Any] = field(default_factory=dict)  # clusters=auto: index, k, score, best
    notes: list[str] = field(default_factory=list)  # messages from the table reader
    remarks: list[str] = field(default_factory=list)  # messages on automatic selections
    warnings: list[str] = field(default_factory=list)  # warnings raised during fitting
    overrides: list[str] = field(default_factory=list)  # `key=value`, from the command line
    config: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def save(self, run_directory: Path, details: dict[str, np.ndarray]) -> None:
        """Write `details.npz` and then `results.json`, whose presence marks a finished run."""
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **details)
        atomic_io.write_file(run_directory / DETAILS_FILE, buffer.getvalue())
        baselines = {name: _serialize_metrics(metrics) for name, metrics in self.baselines.items()}
        content = {"format": FORMAT_VERSION, **asdict(self)}
        content |= {"metrics": _serialize_metrics(self.metrics), "baselines": baselines}
        text = json.dumps(content, indent=2, ensure_ascii=False)
        atomic_io.write_file(run_directory / RESULTS_FILE, text + "\n")

    @classmethod
    def load(cls, run_directory: Path) -> Results:
        """Read `results.json`, of the current format or an earlier one."""
        path = run_directory / RESULTS_FILE
        try:
            content = json.loads(path.read_bytes())
            check_format_version(path, content.pop("format"))
            content["metrics"] = _deserialize_metrics(content["metrics"])
            baselines = content.get("baselines", {})  # Format 1 has no baselines.
            content["baselines"] = {
                name: _deserialize_metrics(metrics) for name, metrics in baselines.items()
            }
            return cls(**content)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is missing or corrupt: {error}") from error


def load_details(run_directory: Path) -> dict[str, np.ndarray]:
    """Return the arrays of `details.npz`, from which the figures of a run are plotted."""
    path = run_directory / DETAILS_FILE
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"{path} is missing or corrupt: {error}") from error


def save_failure(run_directory: Path, overrides: list[str], cause: str) -> None:
    """Write `failure.json`, with the error message `cause`, for a sweep job that has no results."""
    content = {"format": FORMAT_VERSION, "overrides": overrides, "cause": cause}
    atomic_io.write_file(run_directory / FAILURE_FILE, json.dumps(content, indent=2) + "\n")


def find_sweep_directory(run_directory: Path) -> Path | None:
    """Return the nearest sweep directory that contains `run_directory`, or `None`."""
    parents = run_directory.absolute().parents
    return next(
        (parent for parent in parents if (parent / SWEEP_METADATA_DIRECTORY).is_dir()), None
    )


def check_format_version(path: Path, format_version: int) -> None:
    """Raise `InputError` if the `format_version` of `path` is that of a later release."""
    if format_version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {format_version}; expected at most {FORMAT_VERSION}. "
            "Upgrade swarmfit."
        )


def flatten_config(config: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Return the nested `config` with dotted keys, and with values in command-line syntax."""
    flat_config: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat_config |= flatten_config(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            flat_config[prefix + key] = value
        else:
            flat_config[prefix + key] = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return flat_config


def drop_ignored_keys(flat_config: dict[str, str], config: dict[str, Any]) -> dict[str, str]:
    """Return `flat_config` without the keys and sections that `config` has in `method.ignores`."""
    prefixes = tuple(f"{key}." for key in config.get("method", {}).get("ignores", []))
    return {key: value for key, value in flat_config.items() if not f"{key}.".startswith(prefixes)}


def compute_mean_and_std(values: list[float]) -> tuple[float, float]:
    """Return the mean and sample standard deviation of the finite `values`.

    Both are NaN if no value is finite. The standard deviation of a single value is 0.
    """
    finite_values = np.array(values, float)[np.isfinite(values)]
    if len(finite_values) == 0:
        return np.nan, np.nan
    std = float(finite_values.std(ddof=1)) if len(finite_values) > 1 else 0.0
    return float(finite_values.mean()), std


def _deserialize_metrics(content: dict[str, Any]) -> dict[str, list[float]]:
    return {name: np.array(metric["values"], float).tolist() for name, metric in content.items()}


def _serialize_metrics(metrics: dict[str, list[float]]) -> dict[str, Any]:
    return {name: _serialize_metric(values) for name, values in metrics.items()}


def _serialize_metric(values: list[float]) -> dict[str, Any]:
    """Return `values` with their mean and std. JSON has no NaN, so a non-finite number is null."""
    mean, std, *trial_values = (
        value if np.isfinite(value) else None for value in (*compute_mean_and_std(values), *values)
    )
    return {"mean": mean, "std": std, "values": trial_values}
