"""K-Means peers that have no wheel for Python 3.15, and so run in another interpreter."""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np


def time_external_peer(python, name, x, start):
    """Return the seconds and the centres of the peer `name`, run by the interpreter `python`."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(path := Path(directory, "data.npz"), x=x, start=start)
        subprocess.run([python, __file__, name, path], check=True)
        with np.load(path) as result:
            return float(result["seconds"]), result["centers"]


def fit_intelex(x, start):
    from sklearnex.cluster import KMeans

    return KMeans(len(start), init=start, n_init=1, max_iter=50, tol=0).fit(x).cluster_centers_


def fit_superkmeans(x, start):
    """It selects its own start."""
    from superkmeans import SuperKMeans

    return SuperKMeans(*start.shape, hierarchical=False, sampling_fraction=1).train(x)


if __name__ == "__main__":
    fit = {"intelex": fit_intelex, "SuperKMeans": fit_superkmeans}[sys.argv[1]]
    x, start = dict(np.load(sys.argv[2])).values()
    fit(x[: 2 * len(start) + 999].copy(), start)  # A warm-up.
    times = []
    while sum(times) < 0.5:
        start_time, centers = perf_counter(), fit(x, start)
        times.append(perf_counter() - start_time)
    np.savez(sys.argv[2], seconds=np.median(times), centers=centers)
