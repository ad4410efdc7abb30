"""Run one of two gloo ranks and save results: `python distributed_worker.py DIRECTORY RANK`."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from swarmfit.cluster import FuzzyCMeans, KMeans, PSOKMeans
from swarmfit.cluster.selection import select_clusters
from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.errors import InputError
from swarmfit.metrics.clustering import clustering_scores


def compute_results(ranks, row_count, first_shard_size):
    generator = np.random.default_rng(0)
    y = np.sort(generator.integers(5, size=row_count))
    x = generator.normal(size=(5, 3))[y] * 4 + generator.normal(size=(row_count, 3))
    weight = generator.integers(3, size=row_count)
    distant_centers = np.concatenate([x[:4], [[99] * 3, [-99] * 3]])
    shard = [slice(first_shard_size), slice(first_shard_size, row_count)][ranks.rank]
    x, y, weight = (torch.tensor(array[shard]) for array in (x, y, weight))

    models = {
        "kmeans": KMeans(7, n_trials=2, max_iter=9).fit(x, ranks=ranks),
        "weighted": KMeans(4, init="random", max_iter=9).fit(x, weight, ranks=ranks),
        "relocated": KMeans(6, init=distant_centers, max_iter=9).fit(x, ranks=ranks),
        "fuzzy": FuzzyCMeans(5, max_iter=9).fit(x, ranks=ranks),
        "pso": PSOKMeans(5).fit(x, ranks=ranks),
    }
    results = {name: dict(module.state_dict()) for name, module in models.items()}
    results["scores"] = clustering_scores(x, models["kmeans"].centers, y, 2, ranks=ranks)
    results["selection"] = select_clusters(x, range(2, 7), ranks=ranks).score
    try:  # Only the last rank has the NaN rows, but all ranks must raise.
        KMeans(2).fit(x.where(y[:, None] < 4, torch.nan), ranks=ranks)
    except InputError:
        return results
    raise AssertionError("fit did not raise InputError for NaN in x")


if __name__ == "__main__":
    output_directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", (output_directory / "store").as_uri(), rank=rank, world_size=2)
    cases = [(20000, 3000), (200, 77), (200, 0)]
    torch.save(
        [compute_results(Ranks.world(), *case) for case in cases], output_directory / f"{rank}.pt"
    )
    dist.destroy_process_group()
    if rank == 0:
        torch.save(
            [compute_results(SINGLE_PROCESS, row_count, row_count) for row_count, _ in cases],
            output_directory / "single_process.pt",
        )
