"""Concurrent steps and fits leave torch's process-wide settings unchanged."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch

from swarmfit import PSO, KMeans
from swarmfit.backends.numba.threads import limit_torch_threads
from swarmfit.compute import thread_pool

TIMEOUT = 60


@pytest.fixture
def use_three_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(previous_count)


def get_new_thread_count():
    """Return the intra-op thread count that a new thread adopts."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(torch.get_num_threads).result()


def is_compile_enabled():
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph
    )
    compiled(torch.ones(1))
    return bool(graphs)


@pytest.mark.parametrize("stance", ["default", "force_eager"])
def test_overlapping_steps_restore_the_compiler_stance(stance):
    """The first step to start is the first to finish, so the steps do not nest."""
    first_started, second_started, first_finished = Event(), Event(), Event()

    def run_step(started, awaited):
        x = torch.ones(1, requires_grad=True)

        def closure():
            started.set()
            assert awaited.wait(TIMEOUT)
            return x.square()

        PSO([x], 4).step(closure)

    with torch.compiler.set_stance(stance), ThreadPoolExecutor(2) as executor:
        first = executor.submit(run_step, first_started, second_started)
        assert first_started.wait(TIMEOUT)
        second = executor.submit(run_step, second_started, first_finished)
        first.result()
        first_finished.set()
        second.result()
        assert is_compile_enabled() == (stance == "default")


def test_a_thread_executor_leaves_compile_and_module_hooks_unchanged():
    x = torch.ones(2, requires_grad=True)
    with ThreadPoolExecutor(4) as executor:
        PSO([x], 16, workers=executor).step(lambda: time.sleep(0.001) or x.square().sum())
    assert is_compile_enabled()
    assert not torch.nn.modules.module._global_forward_pre_hooks


@pytest.mark.usefixtures("use_three_threads")
def test_a_thread_limit_applies_to_the_calling_thread_only():
    settings = torch.__config__.parallel_info()
    with limit_torch_threads():
        assert torch.get_num_threads() == 1
        assert "mkl_get_max_threads() : 3" not in torch.__config__.parallel_info()
        assert thread_pool.get_worker_count(thread_pool.CPU) == get_new_thread_count() == 3
    assert torch.__config__.parallel_info() == settings


@pytest.mark.usefixtures("use_three_threads")
def test_pool_workers_are_serial_and_new_threads_are_not():
    counts = thread_pool.map_in_threads(
        lambda _: (torch.get_num_threads(), get_new_thread_count()), range(6), thread_pool.CPU
    )
    assert counts == [(1, 3)] * 6


@pytest.mark.usefixtures("use_three_threads")
def test_concurrent_fits_keep_the_thread_count_and_equal_a_serial_fit():
    x = torch.randn(20_000, 16)

    def fit_centers(_):
        return KMeans(3, max_iter=3).fit(x).centers, torch.get_num_threads()

    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(fit_centers, range(8)))
    torch.testing.assert_close(results, [(fit_centers(0)[0], 3)] * 8, rtol=0, atol=0)
    assert torch.get_num_threads() == get_new_thread_count() == 3
