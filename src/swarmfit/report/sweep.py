"""Loading the runs under a directory, and labeling them by the config keys that differ."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from zlib import crc32

from swarmfit.errors import InputError
from swarmfit.report.display_names import get_method_name
from swarmfit.report.local_paths import strip_directories, strip_local_paths
from swarmfit.storage.overrides import unquote_override
from swarmfit.storage.results import (
    FAILURE_FILE,
    RESULTS_FILE,
    Results,
    drop_ignored_keys,
    flatten_config,
    load_details,
)

# Config keys that affect how a run is executed, but not its results.
EXECUTION_KEYS = {
    "resume",
    "report",
    "checkpoint_seconds",
    "trainer",
    "tune",
    "hydra",
    "trust_code",
}


@dataclass(eq=False)
class Run:
    """A finished run. The pair of `dataset` and `label` is unique within a sweep.

    Attributes:
        swept_values: The config values that `label` appends to the method, by key.
        style_index: The plot style, which is the same for one label on every data set.
    """

    directory: Path
    results: Results
    dataset: str = ""
    label: str = ""
    swept_values: dict[str, str] = field(default_factory=dict)
    style_index: int = 0

    @property
    def title(self) -> str:
        """`label`, with the method's display name in place of its key."""
        return get_method_name(self.results) + self.label.removeprefix(self.results.method)


@dataclass
class Failure:
    """A job without readable results."""

    directory: Path
    overrides: list[str]
    cause: str


@dataclass
class Sweep:
    """The finished runs and failed jobs under one directory."""

    directory: Path
    runs: list[Run]
    failures: list[Failure]

    @classmethod
    def load(cls, directory: Path) -> Sweep:
        """Load the jobs at any depth under `directory`. A damaged run becomes a `Failure`.

        Raises:
            InputError: If `directory` is not a directory, or contains no job.
        """
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory; expected a run or sweep directory.")
        sweep = cls(directory, [], [])
        for job_directory in _find_job_directories(directory):
            try:
                if (job_directory / RESULTS_FILE).exists():
                    results = strip_local_paths(Results.load(job_directory))
                    load_details(job_directory)  # Raises if the file is damaged.
                    sweep.runs.append(Run(job_directory, results))
                else:
                    sweep.failures.append(_load_failure(job_directory))
            except InputError as error:
                sweep.failures.append(Failure(job_directory, [], str(error)))
        for failure in sweep.failures:
            failure.cause, *failure.overrides = map(
                strip_directories, [failure.cause, *map(unquote_override, failure.overrides)]
            )
        if not sweep.runs and not sweep.failures:
            raise InputError(f"{directory} contains no runs: no {RESULTS_FILE} was found under it.")
        _assign_dataset_names(sweep.runs)
        _assign_labels(sweep.runs)
        for style_index, runs in enumerate(group_by(sweep.runs, lambda run: run.label).values()):
            for run in runs:
                run.style_index = style_index
        return sweep

    def get_relative_path(self, job: Run | Failure) -> str:
        """Return the directory of `job` relative to the sweep's, with forward slashes."""
        return job.directory.relative_to(self.directory).as_posix()


def group_by[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group `items` by `key(item)`, with keys in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _find_job_directories(root: Path) -> Iterator[Path]:
    """Yield job directories in natural order (2 before 10), once even if symlinks repeat them."""
    visited = set()
    for directory, subdirectories, file_names in os.walk(root, followlinks=True):
        if (real_path := Path(directory).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        if {RESULTS_FILE, FAILURE_FILE, ".hydra"} & {*file_names, *subdirectories}:
            yield Path(directory)
        subdirectories[:] = sorted(
            (name for name in subdirectories if not name.startswith(".")),
            key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name),
        )


def _load_failure(directory: Path) -> Failure:
    try:
        if (directory / FAILURE_FILE).exists():
            record = json.loads((directory / FAILURE_FILE).read_bytes())
            return Failure(directory, list(map(str, record["overrides"])), str(record["cause"]))
        overrides_path = directory / ".hydra" / "overrides.yaml"
        overrides_text = overrides_path.read_text("utf-8") if overrides_path.exists() else ""
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The job failed, and its record is damaged: {error}") from error
    cause = "No results: the job was interrupted or has not finished. Use resume= to continue."
    return Failure(directory, re.findall(r"^- (.*)", overrides_text, re.M), cause)


def _assign_dataset_names(runs: list[Run]) -> None:
    """Set `run.dataset`, with a checksum if tables with different values have the same name."""
    for name, dataset_runs in group_by(runs, lambda run: run.results.dataset).items():
        is_ambiguous = len({run.results.digest for run in dataset_runs}) > 1
        for run in dataset_runs:
            checksum = crc32(run.results.digest.encode())
            run.dataset = f"{name} ({checksum:08x})" if is_ambiguous else name


def _assign_labels(runs: list[Run]) -> None:
    """Set `run.label` to the method followed by the overrides that differ between runs.

    Duplicate labels are extended by the config values that differ, and then by a counter. Values
    from a data set's config file are excluded, so that a label identifies the same configuration
    on every data set.
    """

    def get_identity(run: Run) -> tuple[str, str]:
        return run.dataset, _format_label(run)

    _add_swept_values(runs, lambda results: _get_overrides(results, for_dataset=False))
    for dataset_runs in group_by(runs, lambda run: run.results.dataset).values():
        _add_swept_values(dataset_runs, lambda results: _get_overrides(results, for_dataset=True))
    for duplicates in group_by(runs, get_identity).values():
        _add_swept_values(duplicates, _get_config_values)
    for (_, label), duplicates in group_by(runs, get_identity).items():
        for number, run in enumerate(duplicates, 1):
            run.label = f"{label} #{number}" if len(duplicates) > 1 else label


def _format_label(run: Run) -> str:
    assignments = (f"{key}={value}" for key, value in run.swept_values.items())
    label = " ".join([run.results.method, *assignments])
    # A sweeper samples values with 16 digits; `swept_values` retains them all.
    return re.sub(r"\d+\.\d{10,}", lambda match: f"{float(match[0]):.4g}", label)


def _add_swept_values(runs: list[Run], get_values: Callable[[Results], dict[str, str]]) -> None:
    """Add to `run.swept_values` the entries of `get_values(run.results)` that differ by run."""
    run_values = [get_values(run.results) for run in runs]
    configs = [flatten_config(run.results.config) for run in runs]
    for key in dict.fromkeys(key for values in run_values for key in values):
        distinct_values = {values.get(key) for values in run_values}
        resolved_values = {config.get(key) for config in configs}
        # An override that only some runs have may equal the default of the others.
        is_constant = len(resolved_values) == 1 and None not in resolved_values
        has_no_effect = is_constant or key.partition(".")[0] in EXECUTION_KEYS
        if len(distinct_values) > 1 and not (None in distinct_values and has_no_effect):
            for run, values in zip(runs, run_values, strict=True):
                if key in values:
                    run.swept_values[key] = values[key]


def _get_overrides(results: Results, for_dataset: bool) -> dict[str, str]:
    """Return the run's effective `dataset.*` overrides if `for_dataset`, or else the others."""
    parts = (override.lstrip("+").partition("=") for override in results.overrides)
    overrides = {"protocol": results.protocol} | {key: value for key, _, value in parts}
    if "pso.topology" in overrides and "rule" in results.config.get("pso", {}):
        overrides["pso.rule"] = results.config["pso"]["rule"]  # The topology determines it.
    return {
        key: value
        for key, value in drop_ignored_keys(overrides, results.config).items()
        if key.startswith("dataset.") == for_dataset
        and key not in ("dataset", "method", "resume")
        and not key.startswith("hydra")
    }


def _get_config_values(results: Results) -> dict[str, str]:
    config = {key: value for key, value in results.config.items() if key not in EXECUTION_KEYS}
    return {"seed": str(results.seed), "trials": str(results.trials)} | flatten_config(config)
