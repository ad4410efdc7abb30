"""Starting a sweep, and resuming an interrupted one."""

import os
import shutil
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from swarmfit import atomic_io
from swarmfit.cli import job
from swarmfit.cli.compose import run_hydra
from swarmfit.cli.overrides import (
    drop_overrides,
    format_sweep_directory_override,
    get_override,
    quote_literal,
)
from swarmfit.errors import InputError, Interrupted
from swarmfit.import_policy import list_untrusted_imports, require_trust
from swarmfit.storage.results import (
    SWEEP_FILES,
    SWEEP_METADATA_DIRECTORY,
    drop_ignored_keys,
    flatten_config,
)
from swarmfit.storage.run_directory import (
    RunManifest,
    create_output_directory,
    find_requeued_directory,
)
from swarmfit.storage.sweep_manifest import SweepManifest


def start_sweep(arguments: list[str]) -> None:
    """Run the multirun or hyperparameter search that `arguments` describe, and report on it."""
    tune_section = get_override(arguments, "tune")
    _check_sweep_arguments(arguments, tune_section)
    sweep_directory = _prepare_sweep_directory(arguments, tune_section)
    SweepManifest.load(sweep_directory).create_run_directories(sweep_directory)
    arguments = drop_overrides(arguments, "hydra.sweep.dir=")
    try:
        _run_jobs(sweep_directory, [*arguments, format_sweep_directory_override(sweep_directory)])
    finally:
        if not any(
            path.is_dir() and path.name != SWEEP_METADATA_DIRECTORY
            for path in sweep_directory.iterdir()
        ):
            _remove_sweep_files(sweep_directory)  # A search was rejected before its first job.

    from swarmfit.cli import summary, tuning

    if tune_section:
        # The search may not improve on the current parameters, so evaluate those on the same rows.
        run_hydra(job.run_hydra_job, tuning.build_baseline_arguments(arguments, sweep_directory))
        tuning.write_tuned_config(sweep_directory, tune_section)
    else:
        write_html = get_override(arguments, "report") != "false"
        summary.report_sweep(sweep_directory, write_html)


def resume_sweep(sweep_directory: Path, arguments: list[str]) -> None:
    """Finish every job of the sweep in `sweep_directory`. `arguments` may select a launcher."""
    _check_sweep_arguments(arguments, None)
    if not (manifest := SweepManifest.load(sweep_directory)).jobs:
        raise InputError(
            f"resume: {sweep_directory} has no job list (a hyperparameter search stores none). "
            "Restart it, or resume its runs individually"
        )
    run_directories = manifest.create_run_directories(sweep_directory)
    configs = {directory: RunManifest.load(directory).config for directory in run_directories}
    if get_override(arguments, "trust_code") != "true":
        imports = dict.fromkeys(
            name for config in configs.values() for name in list_untrusted_imports(config)
        )
        require_trust(sweep_directory, list(imports), "trust_code=true")
    if configs:
        log_directory = Path(
            mkdtemp(prefix="resumed-", dir=sweep_directory / SWEEP_METADATA_DIRECTORY)
        )
        overrides = [
            *drop_overrides(arguments, "resume=", "hydra.sweep."),
            "resume=" + ",".join(quote_literal(str(directory)) for directory in configs),
            format_sweep_directory_override(log_directory),
        ]
        _run_jobs(sweep_directory, ["-m", *overrides])

    from swarmfit.cli import summary

    write_html = get_override([*manifest.arguments, *arguments], "report") != "false"
    summary.report_sweep(sweep_directory, write_html)


def _check_sweep_arguments(arguments: list[str], tune_section: str | None) -> None:
    if "LOCAL_RANK" in os.environ:
        raise InputError(
            "A sweep spawns its own ranks: run it without torchrun, and set trainer.devices"
        )
    dataset, method = get_override(arguments, "dataset"), get_override(arguments, "method")
    if tune_section and "," in (dataset or ""):
        raise InputError(f"tune={tune_section} requires a single dataset; got dataset={dataset}")
    if tune_section in ("pso", "adam") and method not in (None, f"fnn_{tune_section}"):
        raise InputError(
            f"tune={tune_section} requires method=fnn_{tune_section}; got method={method}. "
            "The available searches are tune=pso and tune=adam"
        )


def _prepare_sweep_directory(arguments: list[str], tune_section: str | None) -> Path:
    """Return the directory of a requeued sweep, or create a new one with its manifest."""
    if explicit_name := get_override(arguments, "hydra.sweep.dir"):
        setup_globals()  # Registers Hydra's ${now:...} resolver, which the name may use.
        directory = Path(OmegaConf.create({"directory": explicit_name.strip("'\"")}).directory)
    else:
        suffix = "tune" if tune_section else "sweep"
        directory = Path(f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{suffix}")
    auto_increment = not explicit_name
    if requeued_directory := find_requeued_directory(
        directory, auto_increment, SweepManifest.FILE, arguments=arguments
    ):
        return requeued_directory

    is_search = tune_section or get_override(arguments, "hydra/sweeper") not in (None, "basic")
    manifest = SweepManifest(arguments, [] if is_search else _list_jobs(arguments))
    if explicit_name and not (directory / SWEEP_METADATA_DIRECTORY).exists():
        for run_directory in (directory / entry["place"] for entry in manifest.jobs):
            if (run_directory / RunManifest.FILE).exists():
                raise InputError(
                    f"{run_directory} already contains a run. Specify a new hydra.sweep.dir"
                )
    return create_output_directory(
        directory, manifest.save, SWEEP_METADATA_DIRECTORY, SWEEP_FILES, auto_increment
    )


def _list_jobs(arguments: list[str]) -> list[dict[str, Any]]:
    """Return the `jobs` of a `SweepManifest`, from a dry run of Hydra."""
    jobs: list[dict[str, Any]] = []
    subdirectory_by_config: dict[str, str] = {}

    def append_job(cfg: DictConfig) -> None:
        hydra_config = HydraConfig.get()
        subdirectory = os.path.relpath(hydra_config.runtime.output_dir, temporary_directory)
        if subdirectory == "." or any(entry["place"] == subdirectory for entry in jobs):
            raise InputError(
                "hydra.sweep.subdir must be a distinct subdirectory for each job; "
                f"got {subdirectory!r}"
            )
        jobs.append({"place": subdirectory, "overrides": list(hydra_config.overrides.task)})
        try:
            config = job.resolve_sweep_job_config(cfg)
        except InputError as error:
            jobs[-1]["cause"] = str(error)
            return
        config_key = str(drop_ignored_keys(flatten_config(config), config))
        original = subdirectory_by_config.setdefault(config_key, subdirectory)
        jobs[-1] |= {"config": config} if original == subdirectory else {"same_as": original}

    with TemporaryDirectory() as temporary_directory:
        serial_arguments = [
            *drop_overrides(arguments, "hydra/launcher", "hydra.launcher", "hydra.sweep.dir="),
            "hydra/launcher=basic",
            format_sweep_directory_override(Path(temporary_directory)),
        ]
        run_hydra(append_job, serial_arguments)
    return jobs


def _run_jobs(sweep_directory: Path, arguments: list[str]) -> None:
    try:
        run_hydra(job.run_hydra_job, arguments)
    except Interrupted, KeyboardInterrupt:
        is_resumable = bool(SweepManifest.load(sweep_directory).jobs)
        advice = f" Continue with resume={sweep_directory}" if is_resumable else ""
        raise Interrupted(f"Stopped.{advice}") from None


def _remove_sweep_files(sweep_directory: Path) -> None:
    """Delete the sweep's metadata, and `sweep_directory` itself if it has no other content."""
    shutil.rmtree(sweep_directory / SWEEP_METADATA_DIRECTORY)
    (sweep_directory / "multirun.yaml").unlink(missing_ok=True)
    if [path.name for path in sweep_directory.iterdir()] == [atomic_io.MANIFEST_NAME]:
        shutil.rmtree(sweep_directory)
