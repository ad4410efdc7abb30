"""Jobs that Slurm or submitit preempts and requeues."""

import signal
from pathlib import Path

import pytest

from swarmfit.cli import job
from swarmfit.cli.train import main
from swarmfit.errors import Interrupted
from swarmfit.storage.serialization import load_archive
from swarmfit.tasks.base import Task

SMALL_RUN = ["trials=2", "pso.iterations=10", "baselines=false", "report=false"]
SMALL_SWEEP = ["-m", "method=fnn_pso,kmeans", "seed=0,1", *SMALL_RUN]
SIGNALING_TASK = """
import os, signal, time
from multiprocessing import parent_process
from swarmfit.tasks.swarm import SwarmTask

class SignalingTask(SwarmTask):
    def run_step(self):
        super().run_step()
        if self.completed_units == 3:  # As Slurm does, signal every process of the job.
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(parent_process().pid, signal.SIGTERM)
        if self.completed_units == 6:
            if self.ranks.rank == 0:
                os.kill(parent_process().pid, signal.SIGUSR2)
            callbacks = self.trainer.callbacks
            [signals] = [callback.signals for callback in callbacks if hasattr(callback, "signals")]
            deadline = time.monotonic() + 30
            while signal.SIGUSR1 not in signals.pending and time.monotonic() < deadline:
                time.sleep(0.01)
"""


def load_completed_steps(checkpoint_path):
    return load_archive(Path(checkpoint_path))["progress"]["done"]


@pytest.fixture
def submitit_requeues(monkeypatch):
    """Install submitit's signal handlers. Yield a list of the checkpointed step at each requeue."""
    submitit = pytest.importorskip("submitit")
    requeue_steps = []

    def record_requeue(*_):
        requeue_steps.append(load_completed_steps("run/last.ckpt"))

    class CheckpointableFunction:
        def __call__(self):
            pass

        def checkpoint(self):
            return submitit.helpers.DelayedSubmission(self)

    for name, value in {"JOB_ID": "1", "GLOBALRANK": "0"}.items():
        monkeypatch.setenv(f"SUBMITIT_LOCAL_{name}", value)
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "local")
    environment, submission = submitit.JobEnvironment(), CheckpointableFunction().checkpoint()
    monkeypatch.setattr(environment, "_requeue", record_requeue)
    submission.set_timeout(60, 3)
    signal_numbers = signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}
    environment._handle_signals(submitit.core.utils.JobPaths(".", "1"), submission)
    yield requeue_steps
    for signal_number, handler in previous_handlers.items():
        signal.signal(signal_number, handler)


@pytest.mark.parametrize(
    "arguments",
    [SMALL_RUN, [*SMALL_RUN, "hydra.run.dir=outputs/explicit"], SMALL_SWEEP],
    ids=["run", "explicit_directory", "sweep"],
)
def test_requeued_slurm_job_resumes(interrupt_training, load_scores, arguments, monkeypatch):
    main([*arguments, "hydra.run.dir=reference", "hydra.sweep.dir=reference"])
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    with interrupt_training(3, signal.SIGUSR1):
        main(arguments)
    (checkpoint_path,) = Path("outputs").rglob("last.ckpt")
    assert load_completed_steps(checkpoint_path) == 3

    original_method, logged_iterations = Task.record_curve_point, []

    def record_iteration(task, iteration, values):
        logged_iterations.append(iteration)
        original_method(task, iteration, values)

    monkeypatch.setattr(Task, original_method.__name__, record_iteration)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    main(arguments)
    assert len(list(Path("outputs").iterdir())) == 1 and logged_iterations[0] == 4
    assert load_scores("outputs") == load_scores("reference")


def test_different_slurm_job_does_not_reuse_run_directory(interrupt_training, monkeypatch):
    arguments = [*SMALL_RUN, "hydra.run.dir=run"]
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    with interrupt_training(3):
        main(arguments)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(SystemExit, match="already contains a run"):
        main(arguments)


def test_sigterm_under_submitit_saves_checkpoint_and_continues(submitit_requeues, monkeypatch):
    original_step, checkpointed_steps = Task.training_step, []

    def step_and_signal(task, step_index):
        original_step(task, step_index)
        if step_index == 2:
            signal.raise_signal(signal.SIGTERM)
        if step_index == 5:
            checkpointed_steps.append(load_completed_steps("run/last.ckpt"))
            signal.raise_signal(signal.SIGUSR2)

    monkeypatch.setattr(Task, "training_step", step_and_signal)
    with pytest.raises(SystemExit, match=r"^-1$"):
        main([*SMALL_RUN, "hydra.run.dir=run"])
    assert (checkpointed_steps, submitit_requeues) == ([3], [6])


def test_ranks_under_submitit_survive_sigterm_until_requeue(submitit_requeues):
    Path("signaling.py").write_text(SIGNALING_TASK)
    arguments = ["trainer.devices=2", "trainer.accelerator=cpu", "hydra.run.dir=run"]
    with pytest.raises(SystemExit, match=r"^-1$"):
        main([*SMALL_RUN, *arguments, "method._target_=signaling.SignalingTask"])
    assert submitit_requeues == [6]


def test_sweep_job_resumes_when_submitit_retries_it(load_scores, monkeypatch):
    """Submitit requeues one job, with the same arguments, while the sweep waits for it."""
    main([*SMALL_SWEEP, "hydra.sweep.dir=reference"])
    original_job, original_step = job.run_hydra_job, Task.training_step
    pending_signals = [signal.SIGTERM]

    def step_and_signal(task, step_index):
        original_step(task, step_index)
        if step_index == 2 and pending_signals:
            signal.raise_signal(pending_signals.pop())

    def run_with_retry(cfg):
        try:
            return original_job(cfg)
        except Interrupted:
            return original_job(cfg)

    monkeypatch.setattr(Task, "training_step", step_and_signal)
    monkeypatch.setattr(job, "run_hydra_job", run_with_retry)
    main([*SMALL_SWEEP, "hydra.sweep.dir=requeued"])
    assert not pending_signals and load_scores("requeued") == load_scores("reference")
