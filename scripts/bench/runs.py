"""Whole runs, for the benchmarks and the reproduction."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from swarmfit.cli.train import main
from swarmfit.storage.results import Results

ROOT = Path(__file__).parents[2]
BUILTIN_DATASETS = ["iris", "breast_cancer", "seeds", "mammographic_mass", "sonar"]
OTHER_TABLES = [  # rows, features, hidden units, classes
    (400, 30, [32], 4),
    (1500, 10, [16], 2),
    (200, 12, [32, 16], 5),
    (80, 300, [10], 2),
    (300, 8, [12, 12, 12, 12, 12], 3),
    (250, 20, [128], 3),
    (40, 2, [3], 2),
    (600, 16, [24], 30),
]


def run_training(*arguments, inspect_directory=lambda directory: None):
    """Return the results of a run in this process, whose directory is then deleted."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        main([*arguments, "report=false", f"hydra.run.dir={directory}"])
        inspect_directory(Path(directory))
        return Results.load(Path(directory))


def run_process(*arguments):
    """Run Python with `arguments` in an empty directory, and return its peak memory in MB."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *arguments]
        child = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"Failed: {arguments}")
        return usage.ru_maxrss / 1024
