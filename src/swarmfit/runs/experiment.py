"""One run from config to run directory: read the data, build, fit and evaluate the task, save."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback

from swarmfit import atomic_io
from swarmfit.compute.memory import handle_out_of_memory
from swarmfit.compute.ranks import Ranks
from swarmfit.config.run import RunConfig
from swarmfit.data.table import Table
from swarmfit.errors import InputError, SwarmfitWarning
from swarmfit.import_policy import import_object, list_untrusted_imports, require_trust
from swarmfit.report import write_run
from swarmfit.report.scores import METRIC_DEFINITIONS
from swarmfit.runs.artifacts import run_on_rank_zero, save_run
from swarmfit.runs.callbacks import (
    check_loggers,
    check_monitors,
    create_callbacks,
    create_loggers,
    needs_validation,
)
from swarmfit.runs.data_loading import load_tables
from swarmfit.runs.launch import Launcher
from swarmfit.runs.trainer import fit_task, start_trainer
from swarmfit.storage.results import (
    DETAILS_FILE,
    MODEL_FILE,
    RESULTS_FILE,
    RUN_FILES,
    RUN_METADATA_DIRECTORY,
    Results,
    load_details,
)
from swarmfit.storage.run_directory import (
    RunManifest,
    create_output_directory,
    find_requeued_directory,
)
from swarmfit.storage.serialization import load_archive
from swarmfit.tasks.base import Task
from swarmfit.tasks.datamodule import TableDataModule
from swarmfit.tasks.timing import measure_time

DEFAULT_MONITOR_FRACTION = 0.2

type Config = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """The specification of a run.

    Attributes:
        config: The result of `resolve_config`.
        run_directory: The requested output directory.
        auto_increment: If `run_directory` is in use, whether to add a suffix instead of raising.
        overrides: The command-line overrides, which are stored in the manifest.
        manifest: The manifest that `run_directory` already has for this run, if any.
        on_table_read: Called on rank 0 with the training table.
        data: The data itself, if `dataset.in_memory` is set.
    """

    config: Config
    run_directory: Path
    auto_increment: bool = False
    overrides: tuple[str, ...] = ()
    manifest: RunManifest | None = None
    on_table_read: Callable[[Table], None] | None = None
    data: Any = None


def run_and_report(job: Job) -> Path | None:
    """Call `run_job`, and write the run's report unless its config or the job's disables that."""
    directory = run_job(job)
    if directory is not None and job.config["report"] and Results.load(directory).config["report"]:
        write_run(directory)
    return directory


def run_job(job: Job) -> Path | None:
    """Run or resume `job`. Return the run directory on rank 0, and `None` on other ranks."""
    job = _resolve_resume(job)
    if job.manifest and _is_finished(job.run_directory):
        return job.run_directory
    config = RunConfig.from_dict(job.config)  # Validated before a process starts or data is read.
    for name in config.metrics:
        if name in METRIC_DEFINITIONS or name == "loss":
            raise InputError(f"metrics.{name} has the name of a built-in score; use another name")
    check_loggers(config.logger)
    launcher = Launcher.from_config(config.trainer)
    return launcher.run_on_ranks(partial(_run_rank, job, config, launcher))


def _resolve_resume(job: Job) -> Job:
    """Return `job` with the stored config if it continues a run; otherwise return it unchanged.

    A job continues a run if `resume` is set, if Slurm requeued it, or if it has a `manifest`.
    """
    cli_config, overrides = job.config, list(job.overrides)
    if cli_config["resume"] is not None:
        run_directory = Path(cli_config["resume"])
        manifest = RunManifest.load(run_directory)
        config, cli_imports = _apply_resume_overrides(manifest.config, cli_config, overrides), []
    else:
        requeued_directory = find_requeued_directory(
            job.run_directory, job.auto_increment, RunManifest.FILE, overrides=overrides
        )
        if requeued_directory is None and job.manifest is None:
            return job
        run_directory = requeued_directory or job.run_directory
        manifest = RunManifest.load(run_directory)
        config, cli_imports = manifest.config, list_untrusted_imports(cli_config)
    if not cli_config["trust_code"]:
        untrusted_imports = [
            name for name in list_untrusted_imports(config) if name not in cli_imports
        ]
        require_trust(run_directory, untrusted_imports, "trust_code=true")
    atomic_io.register_files(run_directory, RUN_FILES)
    return replace(
        job,
        config=config,
        run_directory=run_directory,
        auto_increment=False,
        overrides=tuple(manifest.overrides),
        manifest=manifest,
    )


def _apply_resume_overrides(config: Config, cli_config: Config, overrides: list[str]) -> Config:
    """Copy the overridden values into the stored `config`. Raise if one could change the result."""
    for override in overrides:
        key = override.partition("=")[0].lstrip("+~")
        *sections, name = key_parts = key.split(".")
        is_path_key = name in ("path", "test_path")
        if is_path_key or key_parts[0] in ("trainer", "report", "checkpoint_seconds"):
            stored_section = config[sections[0]] if sections else config
            cli_section = cli_config[sections[0]] if sections else cli_config
            stored_section[name] = cli_section[name]
        elif name not in ("resume", "trust_code"):
            raise InputError(f"{key} cannot change in a resumed run; start a new run")
    return config


def _is_finished(run_directory: Path) -> bool:
    """Return whether the results, details and model all exist. Raise if any of them is corrupt."""
    loaders = {
        RESULTS_FILE: lambda: Results.load(run_directory),
        DETAILS_FILE: lambda: load_details(run_directory),
        MODEL_FILE: lambda: load_archive(run_directory / MODEL_FILE),
    }
    existing_files = [name for name in loaders if (run_directory / name).exists()]
    try:
        for name in existing_files:
            loaders[name]()
    except InputError as error:
        raise InputError(
            f"{error}. Move it elsewhere, and resume= regenerates it from the checkpoint"
        ) from error
    return len(existing_files) == len(loaders)


def _run_rank(job: Job, config: RunConfig, launcher: Launcher) -> Path | None:
    task_class, callbacks = _get_task_class(config), create_callbacks(config.callbacks)
    config = _resolve_monitor_fraction(config, task_class, callbacks)
    should_validate = bool(config.split.monitor)
    with start_trainer(launcher, callbacks, should_validate) as trainer, handle_out_of_memory():
        ranks = Ranks.world()
        tables = load_tables(config, job.data, task_class.needs_target, ranks)
        data = TableDataModule(*tables, trainer.strategy.root_device, ranks)
        if job.manifest and job.manifest.digest not in (None, data.digest):
            raise InputError(
                f"resume: the data has changed since the run in {job.run_directory} started"
            )
        if job.on_table_read and ranks.rank == 0:
            job.on_table_read(data.table)

        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always", SwarmfitWarning)
            for message in data.test_table.warnings if data.test_table else ():
                warnings.warn(f"dataset.test_path: {message}", SwarmfitWarning, stacklevel=1)
            task = _build_task(task_class, config, data)
            task.has_callbacks = bool(callbacks)
            check_monitors(callbacks, task.list_validation_metrics())
            effective_config = _get_effective_config(job.config, task)
            manifest = RunManifest(effective_config, list(job.overrides), data.digest)
            run_directory = run_on_rank_zero(ranks, partial(_prepare_directory, job, manifest))
            loggers = create_loggers(config.logger, run_directory)
            logger = fit_task(trainer, task, run_directory, config.checkpoint_seconds, loggers)
            task_result = task.compute_result()
        unique_messages = dict.fromkeys(
            str(warning.message)
            for warning in caught_warnings
            if warning.category is SwarmfitWarning
        )
        warning_messages = [*launcher.warning_messages, *unique_messages]
        save_run(run_directory, manifest, task, task_result, logger, warning_messages)
    return run_directory if ranks.rank == 0 else None


def _get_task_class(config: RunConfig) -> type[Task]:
    import_path = config.method["_target_"]
    task_class = import_object("method._target_", import_path)
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise InputError(f"method._target_ must name a Task subclass; got {import_path}")
    return task_class


def _resolve_monitor_fraction(
    config: RunConfig, task_class: type[Task], callbacks: list[Callback]
) -> RunConfig:
    """Replace `split.monitor=auto`: rows are held out for validation if a callback needs them."""
    fraction, is_needed = config.split.monitor, any(map(needs_validation, callbacks))
    if fraction == "auto":
        fraction = DEFAULT_MONITOR_FRACTION if is_needed else 0
    if not task_class.supports_validation:
        fraction = 0
    return replace(config, split=replace(config.split, monitor=fraction))


def _build_task(task_class: type[Task], config: RunConfig, data: TableDataModule) -> Task:
    if config.scale == "robust" and len(data.table.schema.sample_shape) > 1:
        config = replace(config, scale="global")  # Neighbouring pixels stay comparable.
    with measure_time(data.x) as duration:
        task = task_class(data, config)
    task.fit_seconds = duration.seconds
    return task


def _get_effective_config(config: Config, task: Task) -> Config:
    """Return `config` with the defaults that `task` resolved, which a later release may change."""
    return config | json.loads(json.dumps(task.resolved_config))


def _prepare_directory(job: Job, manifest: RunManifest) -> Path:
    """Create the run directory with `manifest`, or clean up the existing one. Return its path."""
    if job.manifest is None:
        return create_output_directory(
            job.run_directory, manifest.save, auto_increment=job.auto_increment
        )
    atomic_io.remove_temporary_files(job.run_directory)
    if job.manifest.digest is None:
        manifest.save(job.run_directory / RUN_METADATA_DIRECTORY)
    return job.run_directory
