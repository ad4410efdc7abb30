import csv
import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from swarmfit.cli.train import main

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")

if "SWARMFIT_DATA" in os.environ:  # Each test has its own working directory.
    os.environ["SWARMFIT_DATA"] = str(Path(os.environ["SWARMFIT_DATA"]).resolve())

if not torch.cuda.is_available():  # Triton reads this when a kernel is defined.
    os.environ["TRITON_INTERPRET"] = "1"

DOWNLOADED_FILES = {"seeds": "seeds_dataset.txt", "mammographic_mass": "mammographic_masses.data"}
TRAIN_SCRIPT = Path(__file__).parents[1] / "train.py"
QUICK_OVERRIDES = {"trials": 3, "pso.iterations": 30, "adam.iterations": 30, "report": "false"}


class Run:
    """A finished run's directory, read without swarmfit's own readers."""

    def __init__(self, directory):
        self.directory = directory
        self.results = json.loads((directory / "results.json").read_text())
        self.scores = {name: metric["values"] for name, metric in self.results["metrics"].items()}

    def get_mean(self, metric_name):
        return self.results["metrics"][metric_name]["mean"]

    def read_csv(self, name="predictions.csv"):
        with (self.directory / name).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def isolate_process_state(tmp_path, monkeypatch):
    """Give each test its own working directory, import path and seeded global generator."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    """Each available device."""
    return torch.device(request.param)


@pytest.fixture(params=["iris", "breast_cancer", "seeds", "mammographic_mass", "sonar"])
def builtin_dataset(request):
    """The name of each built-in data set that can be read without a download."""
    file_name = DOWNLOADED_FILES.get(request.param)
    if file_name and not Path(os.environ.get("SWARMFIT_DATA", ""), file_name).is_file():
        pytest.skip(f"set SWARMFIT_DATA to a directory that contains {file_name}")
    return request.param


@pytest.fixture
def call_untraced():
    """Call `function(x)` so that the tracer cannot record it, as with a C extension."""

    def call_function(function, x):
        with torch._C.DisableTorchFunction():
            return function(x)

    return call_function


@pytest.fixture
def load_run():
    return Run


@pytest.fixture
def train():
    """Run the command line in this process. `quick` adds the `QUICK_OVERRIDES` that are unset."""
    run_numbers = count()

    def run_training(*arguments, quick=True):
        directory = Path(f"run{next(run_numbers)}")
        keys = {argument.partition("=")[0] for argument in arguments}
        defaults = [f"{key}={value}" for key, value in QUICK_OVERRIDES.items() if key not in keys]
        main([*(defaults if quick else []), *arguments, f"hydra.run.dir={directory}"])
        return Run(directory)

    return run_training


@pytest.fixture
def start_process():
    """Start `train.py` in a subprocess, which is killed when the test ends."""
    processes = []

    def start_training(*arguments, launcher=(), **options):
        command = [sys.executable, *launcher, TRAIN_SCRIPT, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, **pipes, **options))
        return processes[-1]

    yield start_training
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def write_plants():
    """Write a table whose species and yield are functions of its size, depth and soil."""

    def write_table(path="plants.csv", row_count=121, target="species", seed=0, edit=None):
        random = np.random.default_rng(seed)
        size, depth = random.normal([10, 500], [2, 50], (row_count, 2)).round(3).T
        soil = random.choice(["clay", "sand"], row_count)
        score = (size - 10) / 2 + (depth - 500) / 100 + (soil == "clay")
        labels = {"species": np.where(score > 0.5, "oak", "élm"), "yield": 1000 + 100 * score}
        table = [list(row) for row in zip(size, depth, soil, labels[target], strict=True)]
        with Path(path).open("w", newline="", encoding="utf-8") as file:
            header = ["size", "depth", "soil", target]
            csv.writer(file).writerows([header, *(edit(table) if edit else table)])
        return table

    return write_table
