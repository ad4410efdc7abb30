"""Test the backends on a GPU, then time them beside GPU peers, in one run.

    pip install -e ".[dev]" "jax[cuda13]" evosax flash-kmeans
    python scripts/bench/gpu.py

`check` runs the parity suite and the exact-resume tests, and a failure ends the run with status 1.
Candidates run in interleaved rounds, and the median round counts. `--device cpu` rehearses every
benchmark on small inputs without a GPU.
"""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean
from unittest.mock import patch

import numpy as np
import torch
from runs import OTHER_TABLES, ROOT, run_training
from timing import print_header, print_row, print_speedups, run_benchmarks, time_candidates

from swarmfit import FuzzyCMeans, KMeans, PSOKMeans
from swarmfit.backends.losses import LOSSES
from swarmfit.data.batches import TrainingSet, TrialSubset
from swarmfit.models import FeedForward
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.training import PSOTrainer

NETWORKS = {  # training rows and layer widths
    "Iris": (105, [4, 20, 3]),
    "Breast Cancer": (489, [9, 20, 2]),
    "Seeds": (147, [7, 20, 3]),
    "Mammographic Mass": (672, [5, 20, 2]),
    "Sonar": (145, [60, 20, 2]),
    **{
        "-".join(map(str, [features, *hidden, classes])): (
            rows * 7 // 10,
            [features, *hidden, classes],
        )
        for rows, features, hidden, classes in OTHER_TABLES
    },
}
TABLES = [  # rows, features, clusters
    (100_000, 32, 64),
    (4_000_000, 3, 100),
    (1_000_000, 16, 64),
    (2_000_000, 64, 16),
    (1_000_000, 128, 256),
    (300_000, 384, 512),
    (200_000, 768, 1024),
]
SWARM_ITERATIONS, LLOYD_ITERATIONS = 320, 50


def synchronize(function, device):
    """Return `function`, extended to wait until `device` has finished."""
    return lambda: (function(), getattr(torch, device).synchronize())[0]


def use_backend(name):
    return patch.dict(os.environ, SWARMFIT_BACKEND=name)


def run_check(options):
    """The parity suite and exact resume"""
    selection = "not (cpu or numba or compiles)" if options.device == "cuda" else "torch-cpu"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-k",
        selection,
        "tests/backends",
    ]
    command += ["-n", str(min(os.cpu_count(), 14)), "--dist", "worksteal"]
    if subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode:
        sys.exit(1)


def prepare_swarm(trial_count, row_count, widths, device):
    """Return a function that runs `SWARM_ITERATIONS` iterations, as training does."""
    random = np.random.default_rng(0)
    x = torch.tensor(random.normal(size=(row_count, widths[0])), device=device)
    y = torch.tensor(random.integers(widths[-1], size=row_count), device=device)
    rows = TrainingSet(TrialSubset(x, y, np.ones((trial_count, row_count), bool)), widths[-1])
    ensemble = Ensemble(FeedForward(widths[0], widths[-1], widths[1:-1], "tanh"), trial_count)
    settings = {"rule": "classic", "particles": 100, "penalty": 0}
    training = PSOTrainer(ensemble.to(device), rows, LOSSES["cross_entropy"], settings)
    return synchronize(partial(training.run_iterations, SWARM_ITERATIONS), device)


def benchmark_swarm(options):
    """One iteration of all trials' swarms of 100 particles, with tanh units"""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    from evosax_peer import compile_evosax

    cases = [(name, trial_count) for trial_count in (10, 50) for name in NETWORKS]
    cases = cases if options.device == "cuda" else cases[:1]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # XLA compiles without the GIL.
        futures = {
            (name, trial_count): [
                pool.submit(
                    compile_evosax,
                    trial_count,
                    *NETWORKS[name],
                    "tanh",
                    SWARM_ITERATIONS,
                    "vmap",
                    rows_last,
                )
                for rows_last in (False, True)
            ]
            for name, trial_count in cases
        }

    def time_case(name, trial_count):
        candidates = {"swarmfit": prepare_swarm(trial_count, *NETWORKS[name], options.device)}
        candidates |= enumerate(future.result() for future in futures[name, trial_count])
        swarmfit_seconds, *peer_seconds = time_candidates(
            candidates, warmup_count=2, min_seconds=0, pause=0
        ).seconds.values()
        seconds = {
            "swarmfit": swarmfit_seconds / SWARM_ITERATIONS,
            "evosax": min(peer_seconds) / SWARM_ITERATIONS,
        }
        return f"{name}, {trial_count} trials", seconds

    print_speedups(time_case(*case) for case in cases)


def make_blobs(row_count, feature_count, cluster_count, device):
    """Return overlapping float32 clusters, like those of the CPU benchmark."""
    random = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    row_count = row_count if device == "cuda" else row_count // 100
    means = 20 * torch.rand(cluster_count, feature_count, **random) - 10
    noise = (1 + feature_count / 9) * torch.randn(row_count, feature_count, **random)
    return noise.add_(means[torch.randint(cluster_count, (row_count,), **random)])


def benchmark_kmeans(options):
    """K-Means from the same start, for up to 50 iterations, on float32 rows"""
    if options.device == "cuda":
        from flash_kmeans import batch_kmeans_Euclid as fit_peer
    else:
        from flash_kmeans.torch_fallback import batch_kmeans_Euclid_torch_native as fit_peer
    half_ratios = []

    def time_case(row_count, feature_count, cluster_count):
        x = make_blobs(row_count, feature_count, cluster_count, options.device)
        model = KMeans(cluster_count, init=x[:cluster_count], max_iter=LLOYD_ITERATIONS, tol=0)
        iteration_count, half_x = int(model.fit(x).iterations), x.half()

        def run_peer(x, start, iteration_count):  # Its stopping rule is off, for equal work.
            return fit_peer(x[None], cluster_count, iteration_count, -1, start[None].clone())[0][0]

        candidates = {
            "swarmfit": partial(model.fit, x),
            "flash-kmeans": partial(run_peer, x, x[:cluster_count], iteration_count),
            "float16": partial(run_peer, half_x, half_x[:cluster_count], iteration_count),
        }
        candidates = {name: synchronize(fit, options.device) for name, fit in candidates.items()}
        seconds = time_candidates(candidates, 5, warmup_count=2, min_seconds=0, pause=0).seconds
        half_ratios.append(seconds.pop("float16") / seconds["swarmfit"])

        sample, centers = x[:100_000], model.centers[0]
        expected = torch.cdist(sample.double(), centers.double()).argmin(1)
        labels = (
            model.predict(sample),
            run_peer(sample, centers, 1),
            run_peer(sample.half(), centers.half(), 1),
        )
        wrong_counts = ", ".join(str(int((actual != expected).sum())) for actual in labels)
        return (
            *(f"{len(x):,} × {feature_count}, k = {cluster_count}", seconds),
            *(f"{iteration_count} iterations", f"float16 peer {half_ratios[-1]:.2f}"),
            f"wrong labels in {len(sample):,}: {wrong_counts}",
        )

    print_speedups(
        time_case(*shape) for shape in (TABLES if options.device == "cuda" else TABLES[:1])
    )
    print(f"Against float16: {geometric_mean(half_ratios):.2f}, minimum {min(half_ratios):.2f}")


def benchmark_library(options):
    """Default clustering calls on each backend"""
    backends = "triton" if options.device == "cuda" else "numba", "torch"
    print_header("Milliseconds", *backends)
    for shape in (20_000, 8, 10), (1_000_000, 64, 100):
        x, cluster_count = make_blobs(*shape, options.device), shape[2]
        calls = {
            "KMeans.fit": partial(KMeans(cluster_count).fit, x),
            "KMeans.predict": partial(KMeans(cluster_count, max_iter=1).fit(x).predict, x),
            "FuzzyCMeans.fit, 30 iterations": partial(
                FuzzyCMeans(cluster_count, max_iter=30, tol=0, m=1.2).fit, x
            ),
            "PSOKMeans.fit": partial(PSOKMeans(cluster_count).fit, x),
        }
        for name, call in calls.items():
            candidates = {
                backend: use_backend(backend)(synchronize(call, options.device))
                for backend in backends
            }
            seconds = time_candidates(candidates, min_seconds=0, pause=0).seconds
            print_row(f"{name}, {shape}", *(f"{1000 * time:.1f}" for time in seconds.values()))


def benchmark_runs(options):
    """Whole default runs on Sonar, in a process that has already imported its libraries"""
    columns = ("triton", "cuda"), ("torch", "cuda"), ("numba", "cpu")
    columns = columns if options.device == "cuda" else columns[2:]
    print_header(
        "Seconds in all, seconds of fitting, mean accuracy",
        *(" on ".join(column) for column in columns),
    )
    jobs = [f"method={method}" for method in ("fnn_pso", "fnn_adam", "kmeans", "fcm", "pso_kmeans")]
    for overrides in [*jobs, "protocol=paper"]:
        overrides = "dataset=sonar", overrides, f"trials={50 if options.device == 'cuda' else 2}"
        candidates = {
            backend: use_backend(backend)(
                partial(run_training, *overrides, f"trainer.accelerator={device}")
            )
            for backend, device in columns
        }
        seconds, results = time_candidates(candidates, round_count=1, min_seconds=0, pause=0)
        cells = [
            f"{total:.2f}, {run.fit_seconds:.2f}, {np.mean(run.metrics['accuracy']):.3f}"
            for total, (run,) in zip(seconds.values(), results.values(), strict=True)
        ]
        print_row(overrides, *cells)


if __name__ == "__main__":
    warnings.filterwarnings("error", "The triton backend failed")
    run_benchmarks(
        __doc__,
        run_check,
        benchmark_kmeans,
        benchmark_library,
        benchmark_runs,
        benchmark_swarm,
        device="cuda",
    )
