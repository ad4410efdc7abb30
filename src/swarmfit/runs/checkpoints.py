"""Saving a run's state periodically, and before it stops on a signal."""

from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.plugins.io import TorchCheckpointIO

from swarmfit import atomic_io
from swarmfit.compute.ranks import Ranks
from swarmfit.errors import InputError, Interrupted
from swarmfit.runs.signals import DeferredSignals
from swarmfit.storage.results import CHECKPOINT_FILE
from swarmfit.storage.serialization import load_archive, save_archive


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes Lightning's checkpoints atomically, and loads only those that the run wrote."""

    def save_checkpoint(self, checkpoint: dict, path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        save_archive(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = load_archive(Path(path))
        if not atomic_io.is_managed_file(Path(path)):
            raise InputError(
                f"{path} was not written by this run. Move it elsewhere to restart the run"
            )
        return checkpoint


class CheckpointCallback(Callback):
    """Replaces the run's checkpoint every `interval_seconds`, on a signal, and at the end.

    It saves before a step, when the previous step's validation and callbacks are complete.
    """

    def __init__(self, run_directory: Path, interval_seconds: float) -> None:
        self.path, self.interval_seconds = run_directory / CHECKPOINT_FILE, interval_seconds
        # Created before `Trainer.fit`, in which Lightning installs a SIGTERM handler that exits.
        self.signals = DeferredSignals()
        self._exit_stack = ExitStack()

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._next_save_time = monotonic() + self.interval_seconds
        self._has_stepped = False
        self._exit_stack.enter_context(self.signals.intercept_signals())

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._has_stepped:
            self._save_if_due(trainer)
        self._has_stepped = True

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        time_limits = (item.time_remaining() for item in callbacks if isinstance(item, Timer))
        is_out_of_time = any(seconds is not None and seconds <= 0 for seconds in time_limits)
        if trainer.should_stop and not Ranks.world().all_gather(is_out_of_time)[0]:
            task.stop_early()
        with self._exit_stack:
            self._save_if_due(trainer, force=True)

    def on_exception(self, *_: Any) -> None:
        self._exit_stack.close()

    def _save_if_due(self, trainer: Trainer, force: bool = False) -> None:
        """Save if the interval has passed or a signal is pending, and stop on such a signal."""
        received_signals = set(self.signals.pending)
        local_stop = not all(map(self.signals.has_host_handler, received_signals))
        local_save = bool(received_signals) or monotonic() >= self._next_save_time
        local_flags = torch.tensor([local_stop, local_save], dtype=torch.uint8)
        should_stop, should_save = Ranks.world().all_reduce_max(local_flags).tolist()
        if should_save or force:
            trainer.save_checkpoint(self.path)
            self._next_save_time = monotonic() + self.interval_seconds
        self.signals.forward_signals(received_signals)
        if should_stop:
            raise Interrupted(
                f"Stopped after saving a checkpoint. Continue with resume={self.path.parent}"
            )
