"""Results do not depend on ranks, threads or block sizes, and memory use is bounded."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from swarmfit.backends.numba import threads as numba_threads
from swarmfit.backends.torch import steps
from swarmfit.cluster import FuzzyCMeans, KMeans, PSOKMeans
from swarmfit.compute import thread_pool
from swarmfit.metrics.clustering import clustering_scores


def test_two_ranks_equal_one_process(tmp_path):
    command = [sys.executable, Path(__file__).with_name("distributed_worker.py"), tmp_path]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(100) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    expected, first, second = (
        torch.load(tmp_path / f"{name}.pt") for name in ("single_process", 0, 1)
    )
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("max_iter", [1, 11, 300])
@pytest.mark.parametrize("method", [KMeans, FuzzyCMeans])
def test_result_is_independent_of_check_interval(method, max_iter, monkeypatch):
    generator = np.random.default_rng(0)
    x, initial_centers = generator.normal(size=(40, 2)), generator.normal(size=(30, 12, 2)) * 3
    expected = method(12, 30, initial_centers, max_iter, tol=1e-3).fit(x)
    monkeypatch.setattr(steps, "get_check_interval", lambda device: 8)
    assert_close(
        method(12, 30, initial_centers, max_iter, tol=1e-3).fit(x).state_dict(),
        expected.state_dict(),
    )


def test_result_is_independent_of_block_size_and_threading(method, blobs, monkeypatch):
    def fit_and_score():
        fitted = method(5, n_trials=3, max_iter=4).fit(blobs)
        # Rounding breaks ties between particles whose centres are permutations of each other.
        order = fitted.centers[..., :1].argsort(1)
        state = fitted.state_dict() | {"centers": fitted.centers.take_along_dim(order, 1)}
        return state, clustering_scores(torch.tensor(blobs), fitted.centers)

    expected = fit_and_score()
    monkeypatch.setattr(thread_pool, "CPU_BLOCK_BYTES", 2**15)
    monkeypatch.setattr(numba_threads, "WAKE_CYCLES", 1)
    assert_close(fit_and_score(), expected)


class AllocationTracker(TorchDispatchMode):
    """Records the largest storage, in elements, that any operation returns."""

    max_element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result):
            element_count = result.untyped_storage().nbytes() // result.itemsize
            self.max_element_count = max(self.max_element_count, element_count)
        return result


@pytest.fixture
def single_thread():
    """Use one thread, because a dispatch mode is thread-local."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def test_no_allocation_is_much_larger_than_input(single_thread):
    x = torch.randn(50000, 512, generator=torch.Generator().manual_seed(0))
    x += 99 * torch.eye(64, 512)[torch.arange(50000) % 64]
    swarm_options = {"particles": 1, "swarm_iterations": 2, "sample_rows": 1}
    with AllocationTracker() as tracker:
        KMeans(64, init=x[:64], max_iter=1).fit(x).predict(x)
        initial_centers = PSOKMeans(64, max_iter=1, **swarm_options).fit(x).centers
        FuzzyCMeans(64, init=initial_centers, max_iter=1, m=1.1).fit(x)
    assert 0 < tracker.max_element_count < 1.01 * x.numel()


def test_silhouette_allocates_no_full_distance_matrix(single_thread):
    x = torch.randn(80000, 2, generator=torch.Generator().manual_seed(0))
    with AllocationTracker() as tracker:
        assert clustering_scores(x, x[None, :3])["silhouette"].isfinite()
    assert tracker.max_element_count <= 3000**2
