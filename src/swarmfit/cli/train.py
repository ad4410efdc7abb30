"""`swarmfit-train`, which is also `train.py`: one run, or a sweep that ends with a report."""

import logging
import sys
import warnings
from pathlib import Path

from swarmfit.cli import job, sweep
from swarmfit.cli.compose import run_hydra
from swarmfit.cli.error_handling import handle_cli_errors, run_entry_point
from swarmfit.cli.overrides import get_override, is_resuming, is_sweep, is_working_directory_trusted
from swarmfit.compute import process_state
from swarmfit.storage.results import SWEEP_METADATA_DIRECTORY

# With any of these, Hydra prints information and runs no job.
INFO_FLAGS = {"-h", "--help", "--hydra-help", "-c", "--cfg", "-i", "--info", "--version"}


def run_console_script() -> None:
    """Run `main` as the console script."""
    run_entry_point(main)


def main(arguments: list[str] | None = None) -> None:
    """Execute `arguments`, by default `sys.argv[1:]`, and restore the process's global state."""
    if arguments is None:
        arguments = sys.argv[1:]
    with (
        handle_cli_errors(),
        warnings.catch_warnings(),
        # With this variable, Hydra raises its errors instead of printing them.
        process_state.override_environment(HYDRA_FULL_ERROR="1"),
        process_state.allow_cwd_imports(is_working_directory_trusted(arguments)),
        process_state.disable_logging(logging.INFO),  # Optuna logs every candidate at this level.
    ):
        resume_directory = Path(str(get_override(arguments, "resume")).strip("'\""))
        if INFO_FLAGS.intersection(arguments):
            run_hydra(job.run_hydra_job, arguments)
        elif is_resuming(arguments) and (resume_directory / SWEEP_METADATA_DIRECTORY).is_dir():
            sweep.resume_sweep(resume_directory, arguments)
        elif is_sweep(arguments):
            sweep.start_sweep(arguments)
        else:
            run_hydra(job.run_hydra_job, arguments)
