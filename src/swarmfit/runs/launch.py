"""Selection of a run's accelerator, and the launch of its ranks.

Lightning would spawn the ranks inside `Trainer.fit`. Each rank must read its rows before that call
and evaluate them after it, so they are spawned around the whole run, unless torchrun or srun has
already started them.
"""

import multiprocessing
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import signature
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
import torch.multiprocessing
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from swarmfit.errors import (
    InputError,
    Interrupted,
    format_suggestion,
    require_choice,
    require_count,
)
from swarmfit.runs.signals import DeferredSignals


@dataclass
class Launcher:
    """The devices and processes of a run.

    Attributes:
        trainer_options: The validated `trainer.*` settings, with `auto` resolved.
        mode: How the ranks start. `single` runs in this process, and `spawn` in child processes.
        warning_messages: Warnings about the selected accelerator.
        rendezvous_file: The file through which spawned ranks initialize their process group.
    """

    trainer_options: dict[str, Any]
    mode: Literal["single", "spawn", "torchrun", "srun"]
    warning_messages: list[str] = field(default_factory=list)
    rendezvous_file: Path | None = None

    @classmethod
    def from_config(cls, options: dict[str, Any]) -> Launcher:
        """Validate the `trainer.*` `options`, and select the mode from them and the environment."""
        valid_keys = signature(Trainer).parameters
        for key in options.keys() - valid_keys:
            raise InputError(
                f"trainer.{key} is not an argument of Lightning's Trainer"
                f"{format_suggestion(key, valid_keys)}"
            )
        for key in "callbacks", "logger":
            if not isinstance(options.get(key), bool | None):
                raise InputError(
                    f"trainer.{key} is a config group of its own. Use +{key}.NAME._target_=CLASS"
                )
        require_count("trainer.num_nodes", node_count := options["num_nodes"])
        require_choice("trainer.precision", str(options.get("precision", 32)), ("32", "32-true"))
        accelerator, warning_messages = _select_accelerator(options["accelerator"])
        devices = options["devices"]
        if devices in ("auto", -1):
            devices = torch.cuda.device_count() if accelerator == "cuda" else 1
        if not (accelerator == "cuda" and isinstance(devices, list)):
            require_count("trainer.devices", devices)
        trainer_options = options | {"accelerator": accelerator, "devices": devices}
        launcher = cls(trainer_options, "single", warning_messages)

        world_size = process_count = launcher.local_rank_count * node_count
        slurm_task_count = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
        if "LOCAL_RANK" in os.environ:
            launcher.mode, process_count = "torchrun", int(os.environ.get("WORLD_SIZE", 1))
        elif world_size > 1 and slurm_task_count > 1:  # Single-device tasks are separate runs.
            launcher.mode, process_count = "srun", slurm_task_count
        elif node_count > 1:
            raise InputError(
                f"trainer.num_nodes={node_count} requires torchrun or Slurm to start the ranks"
            )
        elif world_size > 1:
            launcher.mode = "spawn"
        if process_count != world_size:
            raise InputError(
                f"trainer.devices × trainer.num_nodes must equal the {process_count} ranks that "
                f"{launcher.mode} started; got {world_size}"
            )
        if world_size == 1:
            launcher.mode = "single"
        elif sys.platform == "win32":
            raise InputError("Multiple ranks are not supported on Windows. Set trainer.devices=1")
        return launcher

    @property
    def local_rank_count(self) -> int:
        """The number of ranks per node."""
        devices = self.trainer_options["devices"]
        return len(devices) if isinstance(devices, list) else devices

    def create_cluster_environment(self) -> ClusterEnvironment:
        """Return the environment for `mode`. Lightning's autodetection would use any Slurm job."""
        if self.mode == "srun":
            # `srun -n` does not set this variable.
            os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(self.local_rank_count))
            return SLURMEnvironment(auto_requeue=False)
        return TorchElasticEnvironment() if self.mode == "torchrun" else LightningEnvironment()

    def run_on_ranks[Result](self, function: Callable[[], Result]) -> Result:
        """Return `function()`, called in this process or, in `spawn` mode, on every rank.

        In `spawn` mode, the result is that of rank 0.
        """
        if self.mode != "spawn":
            return function()
        result_queue = multiprocessing.get_context("spawn").SimpleQueue()
        with TemporaryDirectory() as temporary_directory:
            self.rendezvous_file = Path(temporary_directory, "ranks")
            signals = DeferredSignals()
            survives_sigterm = signals.has_host_handler(signal.SIGTERM)
            context = _spawn_ranks(function, self.local_rank_count, result_queue, survives_sigterm)

            def relay_signal(signal_number: int) -> None:
                if signal_number == signal.SIGTERM and survives_sigterm:
                    _signal_ranks(context, signal.SIGTERM)  # They save a checkpoint and continue.
                    signals.forward_signals({signal_number})
                else:
                    _signal_ranks(context, signal.SIGUSR1)

            with signals.intercept_signals(relay_signal):
                try:
                    while not context.join(grace_period=2):
                        pass
                except (ProcessExitedException, ProcessRaisedException) as error:
                    if result_queue.empty():
                        cause = str(error).strip().splitlines()[-1]
                        raise InputError(
                            f"Rank {error.error_index} exited unexpectedly ({cause}). "
                            "Continue with resume=RUN_DIRECTORY"
                        ) from error
                finally:  # The host's handler may have raised while the ranks are running.
                    _signal_ranks(context, signal.SIGUSR1)
        result = result_queue.get()
        if isinstance(result, BaseException):
            raise result
        return result


def _select_accelerator(requested: object) -> tuple[str, list[str]]:
    """Return `cpu` or `cuda`, and a warning if `auto` falls back from an unusable GPU."""
    require_choice("trainer.accelerator", requested, ("auto", "cpu", "cuda", "gpu"))
    if requested == "cpu":
        return "cpu", []
    gpu_count = torch.cuda.device_count()
    gpu_error = _probe_gpu() if gpu_count else "torch detects none"
    if gpu_error is None:
        return "cuda", []
    if requested != "auto":
        raise InputError(
            f"trainer.accelerator={requested} requires a GPU, but {gpu_error}. Use cpu or auto"
        )
    return "cpu", [f"The run used the CPU: there is a GPU, but {gpu_error}"] if gpu_count else []


def _probe_gpu() -> str | None:
    """Run one CUDA operation, and return an error message if it fails.

    `torch.cuda.device_count` includes GPUs whose driver or architecture torch does not support.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device="cuda").add_(1).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        return f"torch cannot use it ({cause})"
    return None


def _signal_ranks(process_context: Any, signal_number: int) -> None:
    for process in process_context.processes:
        if process.is_alive():
            os.kill(process.pid, signal_number)


def _spawn_ranks(
    function: Callable[[], object],
    rank_count: int,
    result_queue: SimpleQueue,
    survives_sigterm: bool,
) -> Any:
    """Start `rank_count` processes that use the loopback interface. Return their context."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback)
    environment |= {"NODE_RANK": "0", "GROUP_RANK": "0"}
    thread_count = max(1, torch.get_num_threads() // rank_count)
    # A child inherits the parent's start method, and joblib's is not registered in the child.
    previous_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        arguments = function, environment, thread_count, result_queue, survives_sigterm
        return torch.multiprocessing.spawn(_run_spawned_rank, arguments, rank_count, join=False)
    finally:
        multiprocessing.set_start_method(previous_method, force=True)


def _run_spawned_rank(
    rank: int,
    function: Callable[[], object],
    environment: dict,
    thread_count: int,
    result_queue: SimpleQueue,
    survives_sigterm: bool,
) -> None:
    os.environ.update(environment, LOCAL_RANK=str(rank))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent relays SIGINT as SIGUSR1.
    if survives_sigterm:  # Slurm signals every process, and the parent's handler decides for all.
        signal.signal(signal.SIGTERM, lambda *_: None)
    torch.set_num_threads(thread_count)
    try:
        result = function()
    except (InputError, Interrupted) as error:
        result_queue.put(error)
        sys.exit(1)
    if rank == 0:
        result_queue.put(result)
