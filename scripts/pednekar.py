"""Test Pednekar's claim that a start found by PSO saves K-Means most of its iterations.

    python scripts/pednekar.py [FILE.csv:CLUSTERS ...] [--trials 50]

Iris with the paper's k = 4 always runs. A file has a header, and its last column is left out. Every
start is followed by the same Lloyd iterations, until no label changes. The output is Markdown.
"""

import argparse
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd

from swarmfit.cluster import KMeans, PSOKMeans
from swarmfit.data.builtin import read_builtin_dataset

INITIALIZATIONS = {
    "Random rows": partial(KMeans, init="random"),
    "k-means++": KMeans,
    "Plain PSO": PSOKMeans.plain,
    "Ours, velocity off": partial(PSOKMeans, velocity=False),
    "Ours": PSOKMeans,
}


def compare_initializations(name, x, k, trial_count):
    x, fits = x.astype(np.float32), {}
    PSOKMeans(k, swarm_iterations=2).fit(x)  # Warm up.
    for initialization, create_model in INITIALIZATIONS.items():
        start_time = perf_counter()
        fits[initialization] = (
            create_model(k, n_trials=trial_count, tol=0).fit(x),
            perf_counter() - start_time,
        )
    best = min(fitted.objective.min() for fitted, _ in fits.values())
    for initialization, (fitted, seconds) in fits.items():
        excess = 100 * (fitted.objective.double() / best - 1)
        print(
            f"| {name}, {k} | {initialization} | {fitted.iterations.double().mean():.1f} "
            f"| {excess.mean():.3f} ± {excess.std() / trial_count**0.5:.3f} "
            f"| {1000 * seconds / trial_count:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", nargs="*", metavar="FILE.csv:CLUSTERS")
    parser.add_argument("--trials", type=int, default=50)
    options = parser.parse_args()
    print("| Set, k | Start | Lloyd iterations | SSE above the best, % | ms a trial |")
    print("|---|---|--:|--:|--:|")
    compare_initializations("iris", read_builtin_dataset("iris").x, 4, options.trials)
    for table in options.tables:
        path, k = table.rsplit(":", 1)
        compare_initializations(
            Path(path).stem, pd.read_csv(path).iloc[:, :-1].to_numpy(), int(k), options.trials
        )
