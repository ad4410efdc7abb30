"""Writing the predictions, model and results of a finished task to its run directory."""

import platform
import shutil
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from swarmfit import atomic_io
from swarmfit.compute.ranks import Ranks, run_and_broadcast_errors
from swarmfit.data.write import write_csv
from swarmfit.runs.tensorboard import RunLogger
from swarmfit.storage.predictor import Columns
from swarmfit.storage.results import FAILURE_FILE, MODEL_FILE, TRACEBACK_FILE, Results
from swarmfit.storage.run_directory import RunManifest
from swarmfit.tasks.base import Task, TaskResult

RECORDED_PACKAGES = ("swarmfit", "torch", "pytorch-lightning", "numpy")


def save_run(
    run_directory: Path,
    manifest: RunManifest,
    task: Task,
    task_result: TaskResult,
    logger: RunLogger,
    warning_messages: list[str],
) -> None:
    """Write the outputs of `task` to `run_directory`. Every rank must call this."""
    for file_name, columns in task_result.predictions.items():
        _write_predictions(run_directory / file_name, columns, task.ranks)
    results = _build_results(manifest, task, task_result, warning_messages)
    run_on_rank_zero(
        task.ranks, partial(_write_outputs, run_directory, results, task, task_result, logger)
    )


def run_on_rank_zero(ranks: Ranks, function: Callable[[], Any]) -> Any:
    """Call `function` on rank 0, and return its result or raise its error on every rank."""
    return ranks.all_gather(
        run_and_broadcast_errors(function if ranks.rank == 0 else lambda: None, ranks)
    )[0]


def _write_predictions(path: Path, columns: Columns, ranks: Ranks) -> None:
    """Write a shard per rank and concatenate the files, so that no rows are sent between ranks."""
    shard_paths = [path.with_name(f".{path.name}.{rank}") for rank in range(ranks.size)]
    local_path = shard_paths[ranks.rank] if ranks.size > 1 else path
    run_and_broadcast_errors(lambda: write_csv(local_path, columns, header=ranks.rank == 0), ranks)
    if ranks.size > 1:
        run_on_rank_zero(ranks, partial(_concatenate_shards, path, shard_paths))


def _concatenate_shards(path: Path, shard_paths: list[Path]) -> None:
    with atomic_io.atomic_write(path) as temporary_path, temporary_path.open("wb") as output_file:
        for shard_path in shard_paths:
            with shard_path.open("rb") as shard_file:
                shutil.copyfileobj(shard_file, output_file)
            shard_path.unlink()


def _build_results(
    manifest: RunManifest, task: Task, task_result: TaskResult, warning_messages: list[str]
) -> Results:
    config, table = manifest.config, task.data.table
    schema, class_counts = table.schema, np.zeros(0, int)
    if schema.classes and table.y is not None:
        local_counts = np.bincount(table.y[table.y >= 0], minlength=len(schema.classes))
        class_counts = np.sum(task.ranks.all_gather(local_counts), 0)
    package_versions = {package: version(package) for package in RECORDED_PACKAGES}
    return Results(
        **{name: config[name]["name"] for name in ("dataset", "method", "protocol")},
        **task_result.result_fields,
        trials=config["trials"],
        seed=config["seed"],
        rows=table.total_row_count,
        features=len(schema.columns),
        fit_seconds=task.fit_seconds,
        metrics={name: values.double().tolist() for name, values in task_result.metrics.items()},
        digest=task.data.digest,
        backend=task.get_backend_name(),
        device=str(task.data.x.device),
        target=schema.target,
        classes=schema.classes,
        class_counts=class_counts.tolist(),
        missing_cells=table.missing_cell_count,
        feature_names=schema.feature_names,
        feature_kinds=schema.feature_kinds,
        columns=[column.name for column in schema.columns],
        notes=table.notes,
        warnings=warning_messages,
        overrides=manifest.overrides,
        config=config,
        versions={"python": platform.python_version(), **package_versions},
    )


def _write_outputs(
    run_directory: Path, results: Results, task: Task, task_result: TaskResult, logger: RunLogger
) -> None:
    details = {name: tensor.numpy(force=True) for name, tensor in task_result.details.items()}
    task_result.model.save(run_directory / MODEL_FILE)
    logger.log_results(results, details)
    for file_name in (FAILURE_FILE, TRACEBACK_FILE):
        atomic_io.remove_managed_file(run_directory / file_name)
    results.save(run_directory, details | task.get_curve_arrays())
