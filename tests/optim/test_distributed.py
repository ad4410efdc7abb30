"""Under DistributedDataParallel, two ranks train the model that one process would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

WORKER_SCRIPT = Path(__file__).with_name("distributed_worker.py")


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, WORKER_SCRIPT, directory, str(rank)],
            env=os.environ | loopback | {"LOCAL_RANK": str(rank)},
            cwd=directory,
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    "case",
    [
        *("sequential", "vectorised", "rank_seed", "backward", "fallback"),
        *("automatic", "automatic_vectorised", "manual", "manual_vectorised"),
    ],
)
def test_ranks_equal_one_process_on_all_rows(rank_results, case):
    first, second = (results[case]["tensors"] for results in rank_results)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, rank_results[0]["single_process"]["tensors"])


@pytest.mark.parametrize("case", ["no_seed", "automatic_no_seed", "manual_no_seed", "buffers"])
def test_ranks_have_equal_parameters_and_buffers(rank_results, case):
    first, second = (results[case]["tensors"] for results in rank_results)
    assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "call_count"),
    [("vectorised", 2), ("manual_vectorised", 2), ("automatic_vectorised", 3)],
)
def test_vectorise_does_not_call_the_closure_for_each_particle(rank_results, case, call_count):
    for results in rank_results:
        assert results[case]["warning_count"] == 0
        assert results[case]["call_count"] <= call_count + 1  # A rejected step adds a call.


def test_all_ranks_fall_back_if_one_cannot_vectorise(rank_results):
    assert [results["fallback"]["warning_count"] for results in rank_results] == [1, 1]


def test_step_returns_the_local_loss(rank_results):
    first, second = (results["sequential"]["loss"] for results in rank_results)
    assert first != second
    assert_close((first + second) / 2, rank_results[0]["single_process"]["loss"])


def test_models_that_share_no_process_group_train_independently(rank_results):
    for results in rank_results:
        assert_close(results["subgroup"]["tensors"], results["unwrapped"]["tensors"])
    first, second = (results["unwrapped"]["tensors"][0] for results in rank_results)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("different_settings", "differ between ranks"),
        ("different_weights", "differ between ranks"),
        ("workers", "workers=None"),
    ],
)
def test_every_rank_raises_the_error(rank_results, case, message):
    assert all(message in results[case]["error"] for results in rank_results)


@pytest.mark.parametrize("case", ["low_rank", "low_rank_wide"])
def test_low_rank_trains_one_model_and_exchanges_only_losses(rank_results, case):
    first, second = (results[case] for results in rank_results)
    assert_close(first["tensors"], second["tensors"], rtol=0, atol=0)
    assert first["loss_ratio"] < 0.9
    assert first["max_message_size"] == 12
