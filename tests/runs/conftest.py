import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from swarmfit.tasks.base import Task


@pytest.fixture
def interrupt_training(monkeypatch):
    """Return a context manager that raises a signal after `step_count` training steps.

    The command in its block must exit with status 130.
    """

    @contextmanager
    def interrupt_after(step_count, signal_number=signal.SIGTERM):
        original_step = Task.training_step

        def step_and_signal(task, step_index):
            original_step(task, step_index)
            if step_index == step_count - 1:
                signal.raise_signal(signal_number)

        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(Task, "training_step", step_and_signal)
            yield

    return interrupt_after


@pytest.fixture
def load_scores(load_run):
    """Return a function that lists the scores of all runs under a directory, sorted by path."""

    def load_directory_scores(directory):
        paths = sorted(Path(directory).rglob("results.json"))
        return [load_run(path.parent).scores for path in paths]

    return load_directory_scores
