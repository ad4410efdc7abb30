"""Time the clustering modules beside their peers, in one run.

Candidates run in interleaved rounds and the median round counts. All get the same rows, in float32
or with `--dtype float64`; faiss computes only in the first, and the fuzzy peers only in the second.
`lloyd` needs `--python PATH`, an interpreter that has scikit-learn-intelex.
`swarm` needs `--data DIRECTORY`, under which lie the CSV files named in `TABLES`. Peers come from
the `peers` extra. fuzzy-c-means 2.3 asks for numpy 1 but runs on 2:

    pip install --no-deps fuzzy-c-means==2.3.0 && pip install pydantic tqdm
"""

import subprocess
import sys
import warnings
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import mean

import embeddings
import numpy as np
import pandas as pd
import torch
from external_peer import time_external_peer
from runs import BUILTIN_DATASETS
from sklearn import cluster, metrics
from sklearn.datasets import make_blobs
from threadpoolctl import ThreadpoolController
from timing import bind_seeds, print_speedups, run_benchmarks, time_candidates

from swarmfit.cluster import FuzzyCMeans, KMeans, PSOKMeans
from swarmfit.data.builtin import read_builtin_dataset
from swarmfit.metrics.clustering import clustering_scores

SHAPES = [  # rows, features, clusters
    (150, 4, 3),
    (2_000, 40, 6),
    (10_000, 16, 26),
    (100_000, 2, 100),
    (2_000_000, 3, 5),
    (300_000, 8, 8),
    (30_000, 8, 1000),
    (500_000, 16, 32),
    (100_000, 32, 64),
    (200_000, 64, 128),
    (100_000, 128, 8),
    (60_000, 130, 20),
    (50_000, 128, 256),
    (20_000, 768, 50),
]
# The swarm's defaults were chosen on other sets than these.
TABLES = {"vehicle": 30, "ionosphere": 12, "concrete": 20, "wisc_bc_data": 15, "housing": 40}
OVERLAPPING_SHAPES = [(6_000, 3, 45), (20_000, 24, 60), (8_000, 200, 30), (100_000, 6, 80)]
PEAK_MEMORY_SCRIPT = """
import re, torch
from swarmfit.cluster import {0}
read_kb = lambda name: int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
{0}(4).fit(torch.randn(99_999, 16)).predict(torch.randn(9, 16))  # Load the kernels.
before, x = read_kb("VmRSS"), torch.randn(5_000_000, 16)
x.view(-1, 64, 16).add_(torch.randn(64, 16) * 3)
{0}(64, max_iter=10).fit(x).predict(x)
print((read_kb("VmHWM") - before) * 1024 / x.nbytes)
"""


def make_overlapping_blobs(row_count, feature_count, cluster_count, dtype):
    x, _ = make_blobs(
        row_count,
        feature_count,
        centers=cluster_count,
        cluster_std=1 + feature_count / 9,
        random_state=0,
    )
    return x.astype(dtype)


def load_builtin(name, dtype):
    table = read_builtin_dataset(name)
    x = np.where(np.isnan(table.x), np.nanmean(table.x, 0), table.x)
    return x.astype(dtype), len(set(table.y))


def load_standardized(name, options):
    x = pd.read_csv(next(options.data.rglob(f"{name}.csv"))).select_dtypes("number").dropna()
    x = x.drop(columns=["id", "class"], errors="ignore")
    return ((x - x.mean()) / x.std()).fillna(0).to_numpy(options.dtype).copy("C")


def compute_sse(x, centers):
    """Return the SSE in float64, computed in the same way for every candidate."""
    centers = np.asarray(centers, float).reshape(-1, x.shape[1])
    return (metrics.pairwise_distances_argmin_min(x.astype(float), centers)[1] ** 2).sum()


def format_sse_gap(x, results):
    """Return the percentage by which swarmfit's mean SSE exceeds the first peer's."""
    swarmfit_sse, peer_sse = (
        mean(compute_sse(x, centers) for centers in fits) for fits in [*results.values()][:2]
    )
    return f"SSE {100 * (swarmfit_sse / peer_sse - 1):+.3f}%"


def compare_on_shapes(time_case, options):
    print_speedups(
        (shape, *time_case(make_overlapping_blobs(*shape, options.dtype), shape[2]))
        for shape in SHAPES
    )


def benchmark_lloyd(options):
    """K-Means from the same start, up to 50 iterations"""
    import faiss

    def time_case(x, k):
        start = x[np.random.default_rng(0).choice(len(x), k, replace=False)]
        model = KMeans(k, init=start, max_iter=50, tol=0).fit(x)
        peer = cluster.KMeans(k, init=start, max_iter=50, tol=0)

        def fit_faiss():  # faiss has no convergence test, so it gets a fixed count.
            no_subsampling = {"min_points_per_centroid": 1, "max_points_per_centroid": len(x)}
            faiss_model = faiss.Kmeans(x.shape[1], k, niter=peer.n_iter_, **no_subsampling)
            faiss_model.train(x, init_centroids=start)

        candidates = {
            "swarmfit": lambda: KMeans(k, init=start, max_iter=50, tol=0).fit(x).centers,
            "scikit-learn": lambda: peer.fit(x).cluster_centers_,
            **({"faiss": fit_faiss} if x.dtype == "float32" else {}),
        }
        seconds, results = time_candidates(candidates, options.rounds, x.size < 10**6)
        seconds["intelex"] = time_external_peer(options.python, "intelex", x, start)[0]
        counts = f"{model.iterations.item()} and {peer.n_iter_} iterations"
        return (
            seconds,
            counts,
            format_sse_gap(x, {name: fits[:1] for name, fits in results.items()}),
        )

    # Once faiss is loaded, scikit-learn no longer keeps BLAS to one thread inside its own loops,
    # and is slowed severalfold. So that is done here, and this benchmark runs last.
    with ThreadpoolController().select(threading_layer="pthreads").limit(limits=1):
        blobs = ((make_overlapping_blobs(*shape, options.dtype), shape[2]) for shape in SHAPES)
        tables = (
            (embeddings.load_embeddings(name).astype(options.dtype), k)
            for name, (_, k) in embeddings.TABLES.items()
        )
        print_speedups(((*x.shape, k), *time_case(x, k)) for x, k in chain(blobs, tables))


def benchmark_fit(options):
    """A whole default K-Means fit, seeding included"""

    def time_case(x, k):
        candidates = {
            "swarmfit": bind_seeds(lambda seed: KMeans(k, seed=seed).fit(x).centers),
            "scikit-learn": bind_seeds(
                lambda seed: cluster.KMeans(k, random_state=seed).fit(x).cluster_centers_
            ),
        }
        seconds, results = time_candidates(candidates, warmup_count=2 * (x.size < 10**6))
        return seconds, format_sse_gap(x, results)

    compare_on_shapes(time_case, options)


def benchmark_predict(options):
    """Labelling rows with the same centres"""

    def time_case(x, k):
        model = KMeans(k, init=x[:k], max_iter=1).fit(x)
        peer = cluster.KMeans(k, init=x[:k], max_iter=1).fit(x)
        candidates = {
            "swarmfit": lambda: model.predict(x),
            "scikit-learn": lambda: peer.predict(x),
        }
        return [time_candidates(candidates, warmup_count=2).seconds]

    compare_on_shapes(time_case, options)


def benchmark_small(options):
    """50 trials of K-Means"""

    def time_case(name, init):
        x, k = load_builtin(name, options.dtype)
        candidates = {
            "swarmfit": bind_seeds(lambda seed: KMeans(k, 50, init, seed=seed).fit(x)),
            "scikit-learn": lambda: cluster.KMeans(k, init=init, n_init=50).fit(x),
        }
        return f"{name}, {init}", time_candidates(candidates, warmup_count=2).seconds

    print_speedups(
        time_case(name, init) for init in ("k-means++", "random") for name in BUILTIN_DATASETS
    )


def benchmark_fuzzy(options):
    """Fuzzy C-Means, a random start and 30 iterations a trial"""
    import skfuzzy
    from fcmeans import FCM

    def time_case(case, x, k, trial_count, m):
        def fit_fcmeans():  # It has no way to turn off its stopping rule.
            fitted = FCM(n_clusters=k, m=m, max_iter=30, n_init=trial_count)
            fitted.error = 0
            fitted.fit(x)

        fit_model = partial(FuzzyCMeans(k, trial_count, "random", 30, 0, m=m).fit, x)
        iterations = fit_model().iterations.double().mean().item()
        candidates = {
            "swarmfit": fit_model,
            "scikit-fuzzy": lambda: [skfuzzy.cmeans(x.T, k, m, 0, 30) for _ in range(trial_count)],
            "fuzzy-c-means": fit_fcmeans,
        }
        seconds = time_candidates(candidates, warmup_count=trial_count > 1).seconds
        seconds["swarmfit"] *= 30 / iterations  # swarmfit stops at an exact fixed point.
        return f"{case}, {trial_count} trials, m = {m}", seconds

    large_shapes = [(100_000, 16, 10), (50_000, 2, 30), (20_000, 64, 8)]
    cases = [(name, *load_builtin(name, options.dtype), 50) for name in BUILTIN_DATASETS]
    cases += [
        (shape, make_overlapping_blobs(*shape, options.dtype), shape[2], 1)
        for shape in large_shapes
    ]
    print_speedups(time_case(*case, m) for m in (2, 1.7) for case in cases)


def benchmark_swarm(options):
    """PSOKMeans beside breathing k-means"""
    from bkmeans import BKMeans

    def time_case(name, x, k):
        candidates = {
            "swarmfit": bind_seeds(lambda seed: PSOKMeans(k, seed=seed).fit(x).centers),
            "bkmeans": bind_seeds(
                lambda seed: BKMeans(n_clusters=k, random_state=seed).fit(x).cluster_centers_
            ),
        }
        seconds, results = time_candidates(candidates, options.seeds, warmup_count=0)
        return f"{name}, k = {k}", seconds, format_sse_gap(x, results)

    cases = [(name, load_standardized(name, options), k) for name, k in TABLES.items()]
    cases += [
        (shape[:2], make_overlapping_blobs(*shape, options.dtype), shape[2])
        for shape in OVERLAPPING_SHAPES
    ]
    print_speedups(time_case(*case) for case in cases)


def benchmark_memory(_):
    """Peak memory beyond the imports, data included, for 5,000,000 × 16 and k = 64 (Linux)"""
    for name in "KMeans", "FuzzyCMeans", "PSOKMeans":
        peak = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT.format(name)])
        print(f"{name}: {float(peak):.2f} times the data", flush=True)


def benchmark_growth(options):
    """Ten iterations and the scores, with ten times the rows, clusters or trials"""

    def prepare_case(row_count, k, trial_count):
        x = torch.from_numpy(make_overlapping_blobs(row_count, 16, k, options.dtype))
        fitted = KMeans(k, trial_count, max_iter=10, tol=0)
        return lambda: clustering_scores(x, fitted.fit(x).centers)

    cases = {"100,000 rows, k = 50, 2 trials": (100_000, 50, 2), "rows": (1_000_000, 50, 2)}
    cases |= {"clusters": (100_000, 500, 2), "trials": (100_000, 50, 20)}
    seconds = time_candidates({name: prepare_case(*case) for name, case in cases.items()}).seconds
    for name, time in seconds.items():
        print(f"{name}: {time:.2f} s, {time / min(seconds.values()):.1f} times the minimum")


def benchmark_scores(_):
    """All our scores beside the five that scikit-learn has"""

    def time_case(row_count, feature_count, k, trial_count):
        x, y = make_blobs(row_count, feature_count, centers=k, cluster_std=4, random_state=0)
        x = x.astype(np.float32)
        centers = KMeans(k, trial_count, max_iter=3).fit(x).centers

        def score_with_sklearn():
            for trial_centers in centers.numpy():
                labels = metrics.pairwise_distances_argmin(x, trial_centers)
                metrics.adjusted_rand_score(y, labels)
                metrics.normalized_mutual_info_score(y, labels)
                metrics.davies_bouldin_score(x, labels)
                metrics.calinski_harabasz_score(x, labels)
                metrics.silhouette_score(x, labels, sample_size=3000)

        candidates = {
            "swarmfit": lambda: clustering_scores(torch.from_numpy(x), centers, torch.tensor(y)),
            "scikit-learn": score_with_sklearn,
        }
        return f"{(row_count, feature_count, k)}, {trial_count} trials", time_candidates(
            candidates, warmup_count=0
        ).seconds

    print_speedups([time_case(1000, 5, 3, 50), time_case(1_000_000, 16, 20, 3)])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = (
        benchmark_fit,
        benchmark_predict,
        benchmark_small,
        benchmark_fuzzy,
        benchmark_swarm,
        benchmark_memory,
        benchmark_growth,
        benchmark_scores,
        benchmark_lloyd,
    )
    run_benchmarks(
        __doc__, *parts, data=Path(), dtype="float32", seeds=7, rounds=3, python=sys.executable
    )
