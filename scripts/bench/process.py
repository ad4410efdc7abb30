"""Whole processes, from start to exit: start-up, growth with rows, reports and two ranks."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from runs import ROOT, run_process, run_training
from timing import print_header, print_row, run_benchmarks, time_candidates

from swarmfit.report import write_run
from swarmfit.storage.results import Results

TRAIN_SCRIPT = ROOT / "train.py"
PYSWARMS_SCRIPT = """
import numpy as np, pyswarms
random = np.random.default_rng(0)
x, y = random.normal(size=(145, 60)), random.integers(2, size=145)
def compute_loss(w):
    hidden = np.maximum(x @ w[:1200].reshape(60, 20) + w[1200:1220], 0)
    z = hidden @ w[1220:1260].reshape(20, 2) + w[1260:]
    return (np.logaddexp(z[:, 0], z[:, 1]) - z[np.arange(145), y]).mean() + 0.5 * w @ w / 145
for trial in range(2):
    options = dict(w=0.7298, c1=1.49618, c2=1.49618)
    swarm = pyswarms.single.GlobalBestPSO(50, 1262, options, velocity_clamp=(-0.05, 0.05))
    swarm.optimize(lambda points: np.array([compute_loss(w) for w in points]), 1000, verbose=False)
"""
TABLE_SCRIPT = """
import sys, numpy as np, pyarrow as pa, pyarrow.csv
random, y = np.random.default_rng(0), np.arange(int(sys.argv[2])) % 4
columns = {f"x{j}": (random.normal(size=len(y)) + y * (j % 3) / 4).round(4) for j in range(20)}
pa.csv.write_csv(pa.table({**columns, "y": np.array(list("abcd"))[y]}), sys.argv[1])
"""
IMPORT_SCRIPT = "import gc, os; gc.disable(); import {}; os._exit(0)"


def benchmark_start(_):
    """Start-up"""
    commands = {
        "Importing torch": ["-c", IMPORT_SCRIPT.format("torch")],
        "Importing torch and Lightning": ["-c", IMPORT_SCRIPT.format("pytorch_lightning")],
        "`train.py --help`": [TRAIN_SCRIPT, "--help"],
        "`train.py method=kmeans`": [TRAIN_SCRIPT, "method=kmeans"],
        "`train.py dataset=sonar`: 10 trials and the report": [TRAIN_SCRIPT, "dataset=sonar"],
        "pyswarms, 2 trials of that size": ["-c", PYSWARMS_SCRIPT],
    }
    seconds = time_candidates(
        {name: partial(run_process, *arguments) for name, arguments in commands.items()}
    ).seconds
    print_header("Start to exit", "Seconds")
    for name in commands:
        print_row(name, f"{seconds[name]:.1f}")


def write_table(directory, row_count):
    """Write a CSV file of 20 features and four classes."""
    path = Path(directory, f"{row_count}.csv")
    run_process("-c", TABLE_SCRIPT, path, str(row_count))
    return path


def benchmark_rows(_):
    """Large tables"""
    print_header("Rows × 20, default settings", "Method", "Seconds", "Of which fitting", "Peak MB")
    with tempfile.TemporaryDirectory() as directory:
        for row_count in (100_000, 1_000_000):
            path = write_table(directory, row_count)
            for method in ("fnn_pso", "kmeans"):
                run_directory = Path(directory, f"{method}{row_count}")
                overrides = [
                    f"dataset.path={path}",
                    f"method={method}",
                    f"hydra.run.dir={run_directory}",
                ]
                timings = time_candidates(
                    {method: partial(run_process, TRAIN_SCRIPT, *overrides)},
                    round_count=1,
                    warmup_count=0,
                )
                seconds, peak = timings.seconds[method], timings.results[method][0]
                fit_seconds = Results.load(run_directory).fit_seconds
                print_row(
                    f"{row_count:,}", method, f"{seconds:.1f}", f"{fit_seconds:.1f}", f"{peak:.0f}"
                )


def benchmark_reports(_):
    """Writing a run's page"""
    random, seconds = np.random.default_rng(0), {}

    def time_report(name, directory):
        seconds[name] = time_candidates({name: partial(write_run, directory)}).seconds[name]

    print_header("Run", "Seconds")
    with tempfile.TemporaryDirectory() as directory:
        wide_path = Path(directory, "wide.npy")
        np.save(wide_path, np.c_[random.normal(size=(400, 2000)), np.arange(400) % 2])
        long_table = f"dataset.path={write_table(directory, 1_000_000)}"
        cases = {
            "Sonar": ["dataset=sonar"],
            "Sonar, `kmeans`": ["dataset=sonar", "method=kmeans"],
            "2,000 columns": [f"dataset.path={wide_path}", "pso.iterations=20", "pso.penalty=1"],
            "2,000 columns, `kmeans`": [f"dataset.path={wide_path}", "method=kmeans"],
            "A million rows, 200 clusters": [
                long_table,
                "method=kmeans",
                "clusters=200",
                "trials=1",
            ],
        }
        for name, overrides in cases.items():
            run_training(*overrides, inspect_directory=partial(time_report, name))
            print_row(name, f"{seconds[name]:.2f}")


def benchmark_ranks(_):
    """Two ranks with a thread each, beside one process with one thread"""
    cases = {
        "fnn_pso, full batch": ["pso.batch_size=null", "pso.iterations=5", "trials=2"],
        "fnn_pso, batches of 4,096": ["pso.batch_size=4096", "pso.iterations=200", "trials=2"],
        "fnn_adam, full batch": ["method=fnn_adam", "adam.batch_size=null", "adam.iterations=30"],
        "kmeans, k = 64": ["method=kmeans", "clusters=64", "clustering.max_iter=50", "trials=4"],
        "fcm, k = 16": ["method=fcm", "clusters=16", "clustering.m=1.3", "clustering.max_iter=40"],
    }
    one_thread = "import torch; torch.set_num_threads(1); import swarmfit.cli.train as t; t.main()"
    print_header("300,000 × 20", "1 rank, s", "2 ranks, s", "Efficiency")
    with tempfile.TemporaryDirectory() as directory:
        path = write_table(directory, 300_000)
        for index, (name, overrides) in enumerate(cases.items()):
            seconds = np.zeros(2)
            for devices in (1, 2):
                run_directory = Path(directory, f"{index}-{devices}")
                shared_overrides = [
                    f"dataset.path={path}",
                    f"hydra.run.dir={run_directory}",
                    "report=false",
                ]
                shared_overrides += ["pso.penalty=1", "adam.penalty=1", "baselines=false"]
                run_process(
                    "-c", one_thread, *overrides, *shared_overrides, f"trainer.devices={devices}"
                )
                seconds[devices - 1] = Results.load(run_directory).fit_seconds
            print_row(name, *seconds.round(1), f"{seconds[0] / seconds[1] / 2:.0%}")


if __name__ == "__main__":
    run_benchmarks(__doc__, benchmark_start, benchmark_rows, benchmark_reports, benchmark_ranks)
