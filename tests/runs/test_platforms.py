"""Runs on simulated platforms and launchers, and preservation of the host program's state."""

import gc
import logging
import os
import random
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import swarmfit
from swarmfit.cli import predict, report
from swarmfit.cli.train import main
from swarmfit.runs.launch import Launcher

SMALL_RUN = ["trials=2", "pso.iterations=10", "baselines=false", "report=false"]
SLURM_ENVIRONMENT = {
    "SLURM_NTASKS": "1",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_JOB_ID": "9",
    "SLURM_JOB_NAME": "fit",
    "SLURM_NODELIST": "127.0.0.1",
}
RANK_RECORDING_TASK = """
from swarmfit.tasks.swarm import SwarmTask

class RecordingTask(SwarmTask):
    def compute_result(self):
        open(f"rank {self.ranks.rank} of {self.ranks.size}", "w").close()
        return super().compute_result()
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a usable GPU")
def test_unusable_gpu_falls_back_to_cpu(train, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    (warning,) = train().results["warnings"]
    assert warning.startswith("The run used the CPU: there is a GPU, but torch cannot use it")
    with pytest.raises(SystemExit, match="requires a GPU, but torch cannot use it"):
        main(["trainer.accelerator=cuda"])


def test_unencodable_label_is_escaped_in_stdout(start_process, write_plants):
    write_plants(edit=lambda table: ([*row[:3], row[3].replace("oak", "橡树")] for row in table))
    Path("plants.csv").rename("树.csv")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = start_process("dataset.path=树.csv", *SMALL_RUN, env=environment, encoding="cp1252")
    assert "\\u6a61" in process.communicate()[0] and process.returncode == 0


@pytest.mark.parametrize("launcher", ["slurm", "joblib", "srun"])
def test_two_devices_start_two_ranks(start_process, launcher):
    Path("recording.py").write_text(RANK_RECORDING_TASK)
    arguments = [*SMALL_RUN, "method._target_=recording.RecordingTask"]
    arguments += ["trainer.devices=2", "trainer.accelerator=cpu"]
    environments = [SLURM_ENVIRONMENT]
    if launcher == "joblib":
        arguments, environments = [*arguments, "-m", "hydra/launcher=joblib"], [{}]
    if launcher == "srun":
        step = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "GLOO_SOCKET_IFNAME": "lo"}
        environments = [
            SLURM_ENVIRONMENT | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
            for rank in "01"
        ]
    processes = [
        start_process(*arguments, env=os.environ | environment) for environment in environments
    ]
    listening_addresses = set()
    while launcher == "slurm" and processes[0].poll() is None:
        rank_pids = {child.pid for child in psutil.Process(processes[0].pid).children()}
        listening_addresses |= {
            connection.laddr.ip
            for connection in psutil.net_connections()
            if connection.pid in rank_pids and connection.status == psutil.CONN_LISTEN
        }
        time.sleep(0.05)
    outputs = [process.communicate(timeout=100)[0] for process in processes]
    assert not any(process.returncode for process in processes), outputs
    assert sorted(path.name for path in Path().glob("rank *")) == ["rank 0 of 2", "rank 1 of 2"]
    assert listening_addresses == ({"127.0.0.1"} if launcher == "slurm" else set())


def test_multiple_ranks_are_rejected_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(swarmfit.InputError, match="not supported on Windows"):
        Launcher.from_config({"accelerator": "cpu", "devices": 2, "num_nodes": 1})


def capture_global_state():
    loggers = map(logging.getLogger, ["", "pytorch_lightning", "lightning_fabric", "swarmfit"])
    signal_numbers = signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM
    return {
        "logging": [
            logging.root.manager.disable,
            *((logger.level, [*logger.handlers]) for logger in loggers),
        ],
        "environment": dict(os.environ),
        "system": [[*sys.path], [*sys.argv], sys.stdout, sys.stdout.errors, [*warnings.filters]],
        "hooks": [threading.excepthook, sys.excepthook, *map(signal.getsignal, signal_numbers)],
        "gc": [gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()],
        "random": [random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()],
        "torch": [
            torch.get_num_threads(),
            torch.get_deterministic_debug_mode(),
            torch.is_grad_enabled(),
        ],
    }


def test_commands_restore_global_state(train, write_plants, monkeypatch):
    write_plants()
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    train()  # Lightning configures its loggers on import.
    expected_state = capture_global_state()
    run = train("dataset.path=plants.csv", "trainer.deterministic=true", "report=true")
    main(["-m", "method=fnn_adam,pso_kmeans", "adam.iterations=5", *SMALL_RUN])
    predict.main([str(run.directory), "plants.csv"])
    report.main([str(run.directory)])
    swarmfit.load(run.directory).predict("plants.csv")
    assert capture_global_state() == expected_state


def test_optimizer_step_does_not_reset_rng_for_other_threads():
    weights, samples = torch.nn.Parameter(torch.ones(3)), []

    def compute_loss():
        thread = threading.Thread(target=lambda: samples.append(torch.rand(1, dtype=float).item()))
        thread.start()
        thread.join()
        return weights.square().sum()

    optimizer = swarmfit.PSO([weights], 10)
    for _ in range(3):
        optimizer.step(compute_loss)
    assert len(set(samples)) == len(samples) > 30
