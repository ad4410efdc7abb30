"""The task function that Hydra calls for each run, in this process or in a launcher's worker."""

import traceback
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig
from rich.console import Console

from swarmfit import atomic_io
from swarmfit.cli.error_handling import escape_unencodable_output, handle_cli_errors
from swarmfit.config.run import get_default_config
from swarmfit.errors import InputError
from swarmfit.runs.config import resolve_config
from swarmfit.storage.results import (
    TRACEBACK_FILE,
    Results,
    compute_mean_and_std,
    load_details,
    save_failure,
)
from swarmfit.storage.run_directory import RunManifest
from swarmfit.storage.sweep_manifest import SweepManifest

if TYPE_CHECKING:
    from swarmfit.data.table import Table

MAX_PRINTED_CLASSES = 10


def run_hydra_job(cfg: DictConfig) -> float:
    """Execute one run. Return the validation loss for Hydra's sweepers to minimize, or infinity."""
    hydra_config = HydraConfig.get()
    run_directory = Path(hydra_config.runtime.output_dir)
    overrides = tuple(hydra_config.overrides.task)
    with suppress(ValueError):
        run_directory = run_directory.relative_to(Path.cwd())
    if hydra_config.mode == RunMode.MULTIRUN:
        sweep_directory = Path(hydra_config.sweep.dir)
        if jobs := SweepManifest.load(sweep_directory).jobs:
            # Use the manifest's subdirectory: Hydra's may contain a timestamp or a launcher's ID.
            _remove_empty_directory(run_directory)
            job = jobs[hydra_config.job.num]
            if "same_as" in job:
                return inf
            run_directory = sweep_directory / job["place"]
        return _run_sweep_job(cfg, Path(cfg.resume) if cfg.resume else run_directory, overrides)

    has_explicit_directory = any(
        override.startswith("hydra.run.dir=") for override in hydra_config.overrides.hydra
    )
    try:
        with handle_cli_errors():  # Otherwise Hydra would catch the error and print an extra line.
            output_directory = _run_and_write_report(
                resolve_config(cfg),
                run_directory,
                overrides,
                auto_increment=not has_explicit_directory,
                is_single_run=True,
            )
    finally:
        # Hydra created the directory, but a rejected or resumed run does not use it.
        _remove_empty_directory(run_directory)
    if output_directory is not None:
        _print_run_summary(output_directory)
    return inf


def resolve_sweep_job_config(cfg: DictConfig) -> dict[str, Any]:
    """Resolve `cfg` with no progress bar by default, and no file options for a built-in dataset."""
    cfg.trainer = {"enable_progress_bar": False, **cfg.trainer}
    if cfg.dataset.built_in and (cfg.dataset.path or cfg.dataset._target_) and not cfg.resume:
        # The path and reader options apply only to the sweep's dataset=file jobs.
        cfg.dataset.update(get_default_config()["dataset"], name=cfg.dataset.name, built_in=True)
        cfg.task, cfg.split.group, cfg.split.time = "auto", "auto", "auto"
    return resolve_config(cfg)


def _run_sweep_job(cfg: DictConfig, run_directory: Path, overrides: tuple[str, ...]) -> float:
    """Return the validation loss. Save a failure for the report, so that the sweep continues."""
    has_manifest = (run_directory / RunManifest.FILE).exists()
    manifest = RunManifest.load(run_directory) if has_manifest else None
    if manifest and not cfg.resume and manifest.overrides != list(overrides):
        raise InputError(f"{run_directory} contains a different run, which is never overwritten")
    try:
        output_directory = _run_and_write_report(
            resolve_sweep_job_config(cfg), run_directory, overrides, manifest=manifest
        )
    except Exception as error:
        message = str(error)
        if not isinstance(error, InputError):
            message = f"{type(error).__name__}: {error}"
            atomic_io.write_file(run_directory / TRACEBACK_FILE, traceback.format_exc())
        save_failure(run_directory, manifest.overrides if manifest else list(overrides), message)
        _print_lines(f"Failed {run_directory.name}")
        return inf
    if output_directory is None:
        return inf
    results = Results.load(output_directory)
    _print_lines(
        f"Finished {run_directory.name}", *(f"  Warning: {warning}" for warning in results.warnings)
    )
    loss = compute_mean_and_std(results.metrics.get("validation_loss", []))[0]
    return loss if loss < inf else inf  # NaN becomes infinity.


def _run_and_write_report(
    config: dict[str, Any],
    run_directory: Path,
    overrides: tuple[str, ...],
    *,
    auto_increment: bool = False,
    manifest: RunManifest | None = None,
    is_single_run: bool = False,
) -> Path | None:
    """Return the directory that the run wrote to, or `None` on a rank other than 0."""
    # Imported lazily, so that a config error is reported without waiting for torch.
    from swarmfit.runs.experiment import Job, run_and_report

    is_verbose = is_single_run and not config["dataset"]["built_in"]
    on_table_read = _print_table_summary if is_verbose else None
    return run_and_report(
        Job(config, run_directory, auto_increment, overrides, manifest, on_table_read)
    )


def _remove_empty_directory(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _print_table_summary(table: Table) -> None:
    """Print the shape and target of `table`, and the reader's notes."""
    schema, classes = table.schema, table.schema.classes
    if schema.target is None:
        target_text = "No target."
    elif classes:
        ellipsis = ", ..." if len(classes) > MAX_PRINTED_CLASSES else ""
        class_names = ", ".join(classes[:MAX_PRINTED_CLASSES]) + ellipsis
        target_text = f"Target: {schema.target}, with {len(classes)} classes: {class_names}."
    else:
        target_text = f"Target: {schema.target}, continuous (regression)."
    shape_text = f"Read {table.total_row_count:,} rows and {len(schema.columns):,} features."
    _print_lines(f"{shape_text} {target_text}", *table.notes)


def _print_run_summary(run_directory: Path) -> None:
    from swarmfit.report import terminal

    results = Results.load(run_directory)
    Console().print(terminal.render_run_summary(results, load_details(run_directory)))
    _print_lines(
        *results.remarks,
        *(f"Warning: {warning}" for warning in results.warnings),
        f"Run directory: {run_directory}",
    )


def _print_lines(*lines: str) -> None:
    from swarmfit.report.markup import replace_control_characters

    with escape_unencodable_output():  # A launcher's worker or a rank has not configured stdout.
        print(*map(replace_control_characters, lines), sep="\n", flush=True)
