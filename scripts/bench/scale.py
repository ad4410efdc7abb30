"""Clustering at the scale of embeddings, and one trial on several cores.

`superkmeans` needs `--python PATH`, an interpreter that has SuperKMeans, which has no wheel for
Python 3.15. `mapped` writes a temporary file of 4 GB, and needs Linux.
"""

import sys
import tempfile
import threading
from functools import partial
from pathlib import Path
from time import perf_counter, sleep

import numpy as np
import torch
from clustering import compute_sse, format_sse_gap, make_overlapping_blobs
from embeddings import TABLES, load_embeddings
from external_peer import time_external_peer
from sklearn.cluster import MiniBatchKMeans
from timing import print_header, print_row, print_speedups, run_benchmarks, time_candidates

from swarmfit import FuzzyCMeans, KMeans, PSOKMeans, sklearn

STREAM_SHAPES = [(200_000, 3, 50), (200_000, 16, 32), (100_000, 64, 128), (100_000, 128, 8)]


def benchmark_superkmeans(options):
    """From random rows, until the SSE is no higher than SuperKMeans' after its ten iterations"""

    def time_case(name, k):
        x = load_embeddings(name)
        peer_seconds, centers = time_external_peer(options.python, "SuperKMeans", x, x[:k])
        peer_sse = compute_sse(x, centers)
        history = KMeans(k, init="random", max_iter=40).fit(x, record_iterations=range(40)).history
        reached = history.iterations[history.objective[0] <= peer_sse]
        iteration_count = int(reached[0]) if len(reached) else 40
        start = perf_counter()
        model = KMeans(k, init="random", max_iter=iteration_count).fit(x)
        seconds = {"swarmfit": perf_counter() - start, "SuperKMeans": peer_seconds}
        gap = f"SSE {100 * (model.objective.item() / peer_sse - 1):+.2f}%"
        return (*x.shape, k), seconds, f"{iteration_count} iterations", gap

    print_speedups(time_case(name, k) for name, (_, k) in TABLES.items())


def benchmark_stream(_):
    """One pass of `partial_fit` in batches of 1,024 rows. Neither candidate labels the batches"""

    def run_pass(create_model, x):
        model = create_model()
        for start in range(0, len(x), 1024):
            model.partial_fit(x[start : start + 1024])
        return model.cluster_centers_ if hasattr(model, "cluster_centers_") else model.centers

    def time_case(x, k):
        x = x[np.random.default_rng(0).permutation(len(x))]
        models = {
            "swarmfit": partial(KMeans, k),
            "MiniBatchKMeans": partial(MiniBatchKMeans, k, compute_labels=False, random_state=0),
        }
        candidates = {name: partial(run_pass, model, x) for name, model in models.items()}
        seconds, results = time_candidates(candidates, min_seconds=0)
        first_results = {name: fits[:1] for name, fits in results.items()}
        return (*x.shape, k), seconds, format_sse_gap(x, first_results)

    cases = [(make_overlapping_blobs(*shape, "float32"), shape[2]) for shape in STREAM_SHAPES]
    name, (_, k) = next(iter(TABLES.items()))
    print_speedups(time_case(*case) for case in [*cases, (load_embeddings(name), k)])


def measure_peak_memory(function):
    """Call `function`, and return its peak memory in MB, without that of mapped files."""

    def read_memory():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024

    samples, thread = [read_memory()], threading.Thread(target=function)
    thread.start()
    while thread.is_alive():
        samples.append(read_memory())
        sleep(0.005)
    return max(samples) - samples[0]


def benchmark_mapped(_):
    """Two iterations on a mapped file of 4 GB, with 256 columns and k = 16"""
    print_header("Rows", "Metric", "Seconds", "Other memory, MB")
    block = make_overlapping_blobs(2**14, 256, 16, "float32")
    for dtype, metrics in ("float32", ("euclidean", "cosine")), ("float16", ("euclidean",)):
        with tempfile.TemporaryDirectory() as directory:
            with (path := Path(directory, "rows.bin")).open("wb") as file:
                data = block.astype(dtype).tobytes()
                file.writelines([data] * (2**32 // len(data)))
            x = np.memmap(path, dtype, "r").reshape(-1, 256)
            for metric in metrics:
                model = KMeans(16, max_iter=2, metric=metric).fit(block)  # This loads the kernels.
                start, peak = perf_counter(), measure_peak_memory(partial(model.fit, x))
                print_row(dtype, metric, f"{perf_counter() - start:.0f}", f"{peak:.0f}")


def benchmark_cores(_):
    """One trial on two cores and on one"""

    def run_on_threads(thread_count, function):
        torch.set_num_threads(thread_count)
        function()

    def time_case(name, function):
        candidates = {
            f"{count} threads": partial(run_on_threads, count, function) for count in (2, 1)
        }
        return name, time_candidates(candidates, min_seconds=0).seconds

    x = make_overlapping_blobs(100_000, 32, 64, "float32")
    y = np.sin(x[:, 0] / 8) + x[:, 1] * x[:, 2] / 64
    settings = {"penalty": 0.1, "max_iter": 1000, "random_state": 0}
    cases = {
        "PSOClassifier, 300 × 32": partial(
            sklearn.PSOClassifier(**settings).fit, x[:300], y[:300] > 0
        ),
        "PSOClassifier, 5,000 × 8": partial(
            sklearn.PSOClassifier(**settings).fit, x[:5000, :8], y[:5000] > 0
        ),
        "PSORegressor, 5,000 × 16": partial(
            sklearn.PSORegressor(**settings).fit, x[:5000, :16], y[:5000]
        ),
        "KMeans, 100,000 × 32": partial(KMeans(64).fit, x),
        "FuzzyCMeans": partial(FuzzyCMeans(16, m=1.05, max_iter=30).fit, x),
        "PSOKMeans": partial(PSOKMeans(64).fit, x),
    }
    print_speedups(time_case(*case) for case in cases.items())


if __name__ == "__main__":
    parts = benchmark_mapped, benchmark_superkmeans, benchmark_stream, benchmark_cores
    run_benchmarks(__doc__, *parts, python=sys.executable)
