"""Kill runs and sweeps of every method at random moments, and check their resumed results.

    python scripts/kill_runs.py [--kills 30] [--seed 0]

A command that is killed before it has created its directory is repeated; any other is resumed.
The exit status is 1 if a result differs.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
from bench.timing import print_header, print_row

from swarmfit.cli.train import main

METHODS = ["fnn_pso", "fnn_adam", "kmeans", "fcm", "pso_kmeans"]
SHARED_OVERRIDES = ["trials=4", "checkpoint_seconds=0", "pso.iterations=200", "adam.iterations=100"]


def train_silently(arguments):
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    main(arguments)


def run_command(arguments, timeout=None):
    """Run a command, kill it after `timeout` seconds, and return its duration and exit status."""
    process, start = context.Process(target=train_silently, args=(arguments,)), perf_counter()
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    return perf_counter() - start, process.exitcode


def read_outputs(directory):
    scores = [
        json.loads(path.read_text())["metrics"] for path in sorted(directory.rglob("results.json"))
    ]
    return scores, [path.read_bytes() for path in sorted(directory.rglob("predictions.csv"))]


def describe_progress(directory):
    counts = (
        len(list(directory.rglob(name))) for name in ("run.yaml", "last.ckpt", "results.json")
    )
    return "{} manifests, {} checkpoints, {} results".format(*counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", default=30, type=int)
    parser.add_argument("--seed", default=0, type=int)
    options = parser.parse_args()
    # Preloading the imports makes the kills interrupt training, not start-up.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["swarmfit.runs.experiment", "swarmfit.report", "numba"])
    random, all_identical = np.random.default_rng(options.seed), True
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        np.save("rows.npy", random.normal(size=(60_000, 8)))
        clustering = [
            "dataset.path=rows.npy",
            "dataset.target=null",
            "clusters=400",
            *SHARED_OVERRIDES[:2],
        ]
        clustering += ["clustering.max_iter=15", "clustering.m=1.05"]
        commands = {
            method: [f"method={method}", *(SHARED_OVERRIDES if "fnn" in method else clustering)]
            for method in METHODS
        }
        commands["sweep"] = ["-m", f"method={','.join(METHODS)}", *SHARED_OVERRIDES]
        print_header("Command", "Killed at, s", "With", "Same result")
        for index, (name, command) in enumerate(commands.items()):
            key = "hydra.sweep.dir" if name == "sweep" else "hydra.run.dir"
            run_command([*command, f"{key}=warm_{name}"])
            seconds, _ = run_command([*command, f"{key}={name}"])
            for kill in range(index, options.kills, len(commands)):
                directory, kill_time = Path(f"killed{kill}"), random.uniform(0.1, 1) * seconds
                run_command([*command, f"{key}={directory}"], kill_time)
                progress = describe_progress(directory)
                is_resumable = (directory / ".hydra").exists() or (directory / ".sweep").exists()
                status = run_command(
                    [f"resume={directory}"] if is_resumable else [*command, f"{key}={directory}"]
                )[1]
                is_identical = status == 0 and read_outputs(directory) == read_outputs(
                    Path(name)
                ) != ([], [])
                all_identical &= is_identical
                print_row(name, f"{kill_time:.2f} of {seconds:.2f}", progress, is_identical)
    sys.exit(not all_identical)
