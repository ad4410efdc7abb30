import numpy as np
import pytest
from sklearn.datasets import make_blobs

from swarmfit.backends.numba import lloyd
from swarmfit.cluster import FuzzyCMeans, KMeans, PSOKMeans
from swarmfit.data.builtin import read_builtin_dataset


@pytest.fixture(params=[KMeans, FuzzyCMeans, PSOKMeans])
def method(request):
    return request.param


@pytest.fixture(params=["default", "torch"], autouse=True)
def backend(request, monkeypatch):
    """Run every test on the device's default backend and on the torch reference."""
    if request.param == "torch":
        monkeypatch.setenv("SWARMFIT_BACKEND", "torch")
    return request.param


@pytest.fixture(params=["fused", "sharded"])
def lloyd_execution_path(request, monkeypatch):
    """Run Lloyd's steps in one fused call or in shards, regardless of the dataset size."""
    if request.param == "sharded":
        monkeypatch.setattr(lloyd, "SHARD_CYCLES", 1)


@pytest.fixture(scope="session")
def blobs():
    """Six overlapping clusters in five features."""
    return make_blobs(900, 5, centers=6, cluster_std=2.5, random_state=0)[0]


@pytest.fixture(scope="session")
def read_imputed():
    """Read a built-in dataset as the thesis does: unscaled, with mean imputation."""

    def read_dataset(name):
        table = read_builtin_dataset(name)
        return np.where(np.isnan(table.x), np.nanmean(table.x, 0), table.x), table.y

    return read_dataset
