"""Lightning's Trainer for one or several ranks, with a progress bar as its only output."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.callbacks import ProgressBar as LightningProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import rank_zero_only
from rich import progress

from swarmfit.compute import process_state
from swarmfit.errors import InputError, Interrupted
from swarmfit.runs.checkpoints import AtomicCheckpointIO, CheckpointCallback
from swarmfit.runs.launch import Launcher
from swarmfit.runs.tensorboard import RunLogger
from swarmfit.tasks.base import Task

RANK_TIMEOUT = timedelta(minutes=10)


class RowShardedStrategy(DDPStrategy):
    """DDP's process group without its gradient wrapper: tasks all-reduce their losses and sums."""

    def configure_ddp(self) -> None:
        pass


class ProgressBar(Callback):
    """Shows a task's completed and total units of work, and the remaining time."""

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn(task.progress_unit),
            progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            refresh_per_second=4,
        )
        self.task_id = self.bar.add_task("", total=task.total_units, completed=task.completed_units)
        self.bar.start()

    def on_train_batch_end(self, trainer: Trainer, task: Task, *_: Any) -> None:  # type: ignore[override]
        self.bar.update(self.task_id, total=task.total_units, completed=task.completed_units)

    def on_train_end(self, *_: Any) -> None:
        if hasattr(self, "bar"):
            self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


@contextmanager
def start_trainer(
    launcher: Launcher, callbacks: list[Callback], should_validate: bool
) -> Iterator[Trainer]:
    """Yield a Trainer with an initialized process group, which the ranks need to read the data."""
    default_options: dict[str, Any] = {
        "max_epochs": -1,  # The task sets `trainer.should_stop`.
        "logger": False,
        "log_every_n_steps": 1,
        "limit_val_batches": int(should_validate),
        "val_check_interval": 1,
        "check_val_every_n_epoch": None,  # There is one endless epoch.
        "inference_mode": False,  # Tensors that validation caches are used in training too.
        "enable_model_summary": False,
        "plugins": [AtomicCheckpointIO()],
    }
    if launcher.mode != "single":
        default_options["strategy"] = RowShardedStrategy(timeout=RANK_TIMEOUT)
    # Under Slurm, Lightning would load any `hpc_ckpt_N.ckpt` in `default_root_dir`.
    fixed_options: dict[str, Any] = {
        "default_root_dir": os.devnull,
        "callbacks": callbacks.copy(),
        "enable_checkpointing": any(isinstance(item, Checkpoint) for item in callbacks),
        "enable_progress_bar": any(isinstance(item, LightningProgressBar) for item in callbacks),
        "num_sanity_val_steps": 0,
    }
    with _isolate_lightning_state(), ExitStack() as stack:
        default_options["plugins"].append(launcher.create_cluster_environment())
        try:
            trainer = Trainer(**default_options | launcher.trainer_options | fixed_options)
            # Lightning's TCP rendezvous would listen on all network interfaces.
            if launcher.rendezvous_file is not None:
                torch.distributed.init_process_group(
                    "nccl" if launcher.trainer_options["accelerator"] == "cuda" else "gloo",
                    launcher.rendezvous_file.as_uri(),
                    RANK_TIMEOUT,
                    launcher.local_rank_count,
                    int(os.environ["LOCAL_RANK"]),
                )
            trainer.strategy.setup_environment()
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise InputError(f"trainer: {error}") from error
        if trainer.world_size > 1:
            stack.callback(torch.distributed.destroy_process_group)
        rank_zero_only.rank = trainer.global_rank  # type: ignore[attr-defined]
        is_bar_enabled = launcher.trainer_options.get("enable_progress_bar", True)
        if trainer.is_global_zero and is_bar_enabled and not trainer.progress_bar_callback:
            trainer.callbacks.append(ProgressBar())  # type: ignore[attr-defined]
        yield trainer


@contextmanager
def _isolate_lightning_state() -> Iterator[None]:
    """Suppress the output of Lightning and TensorBoard, and restore the global state they set."""

    def handle_thread_exception(arguments: threading.ExceptHookArgs) -> None:
        """Skip an OSError such as a full disk: TensorBoard raises it again on the next call."""
        if not isinstance(arguments.exc_value, OSError):
            previous_hook(arguments)

    previous_hook = threading.excepthook
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        for name in ("pytorch_lightning", "lightning_fabric"):
            stack.enter_context(process_state.override_logger_level(name, logging.ERROR))
            warnings.filterwarnings("ignore", module=name)
        # PL_GLOBAL_SEED would reseed the global generators. With the NVML check, which Lightning
        # enables on import, torch's optimizers fail on a GPU whose driver is too old.
        unset_variables = dict.fromkeys(["PL_GLOBAL_SEED", "PYTORCH_NVML_BASED_CUDA_CHECK"])
        stack.enter_context(process_state.override_environment(**unset_variables))
        stack.enter_context(
            process_state.override_attribute(threading, "excepthook", handle_thread_exception)
        )
        stack.enter_context(process_state.override_attribute(rank_zero_only, "rank", 0))
        cudnn = torch.backends.cudnn
        stack.enter_context(process_state.override_attribute(cudnn, "benchmark", cudnn.benchmark))
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        yield


def fit_task(
    trainer: Trainer,
    task: Task,
    run_directory: Path,
    checkpoint_seconds: float,
    loggers: list[Logger],
) -> RunLogger:
    """Fit `task`, resuming from the checkpoint in `run_directory` if any.

    Return the TensorBoard logger, which is used besides `loggers`.
    """
    logger = RunLogger(run_directory)
    trainer.loggers = [logger, *loggers]
    callback = CheckpointCallback(run_directory, checkpoint_seconds)
    trainer.callbacks.append(callback)  # type: ignore[attr-defined]
    resume_path = callback.path if callback.path.exists() else None
    try:
        trainer.fit(task, datamodule=task.data, ckpt_path=resume_path)
    except MisconfigurationException as error:
        raise InputError(f"callbacks: {error}") from error
    if task.completed_units < task.total_units:  # A Trainer limit, such as `max_time`, was reached.
        raise Interrupted(
            f"Stopped at a trainer limit. Increase it and continue with resume={run_directory}"
        )
    task.to(task.data.x.device)  # Lightning moves the module to the CPU after fitting.
    return logger
