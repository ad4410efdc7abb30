"""A run on two ranks gives the same results as a run in one process."""

import multiprocessing
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port

from swarmfit.cli.train import main

SMALL_RUN = ["trials=2", "report=false", "trainer.accelerator=cpu"]


@pytest.fixture(autouse=True)
def use_forkserver(monkeypatch):
    """Fork the ranks, so that torch is imported once. test_platforms.py covers spawning them."""
    multiprocessing.set_forkserver_preload(["swarmfit.runs.experiment", "swarmfit.cli.job"])
    fork_processes = partial(torch.multiprocessing.start_processes, start_method="forkserver")
    monkeypatch.setattr(torch.multiprocessing, "spawn", fork_processes)


def assert_runs_match(actual, expected):
    assert actual.scores.keys() == expected.scores.keys()
    for name, values in actual.scores.items():
        assert values == pytest.approx(expected.scores[name], rel=1e-3), name
    for actual_row, expected_row in zip(actual.read_csv(), expected.read_csv(), strict=True):
        assert actual_row["prediction"] == expected_row["prediction"]
        assert actual_row.get("held_out") == expected_row.get("held_out")


def train_on_one_and_two_ranks(arguments, directory_key="hydra.run.dir"):
    """Run `arguments` with one device and with two, and return the two output directories."""
    directories = Path("one_rank"), Path("two_ranks")
    for device_count, directory in enumerate(directories, 1):
        main([*arguments, f"trainer.devices={device_count}", f"{directory_key}={directory}"])
    return directories


@pytest.mark.parametrize("methods", ["fnn_pso,kmeans,fcm", "fnn_adam,pso_kmeans"])
def test_two_ranks_with_uneven_shards_match_one_process(methods, write_plants, load_run):
    # The rows are sorted by class, so that a shard can lack a class.
    write_plants(edit=lambda table: sorted(table, key=lambda row: row[3]))
    Path("shards").mkdir()
    for name, rows in (("a", slice(30)), ("b", slice(30, None))):
        pd.read_csv("plants.csv")[rows].to_parquet(f"shards/{name}.parquet", index=False)
    arguments = ["-m", "dataset.path=shards", f"method={methods}", *SMALL_RUN, "pso.iterations=5"]
    arguments += ["adam.iterations=20", "adam.batch_size=16", "class_weight=balanced"]
    expected_directory, actual_directory = train_on_one_and_two_ranks(arguments, "hydra.sweep.dir")
    job_names = [path.parent.name for path in actual_directory.glob("*/results.json")]
    assert len(job_names) == len(methods.split(",")) and not Path("outputs").exists()
    for name in job_names:
        assert_runs_match(load_run(actual_directory / name), load_run(expected_directory / name))


def test_groups_blank_rows_and_outliers_match_on_two_ranks(write_plants, load_run):
    write_plants(target="yield")
    table = pd.read_csv("plants.csv").assign(patient=[f"P{index % 30}" for index in range(121)])
    table.loc[100, "depth"] = -99999
    table.reindex(np.insert(np.arange(121), [3, 60, 60], -1)).to_csv("plants.csv", index=False)
    arguments = ["dataset.path=plants.csv", "dataset.target=yield", "method=fnn_adam", *SMALL_RUN]
    arguments += ["adam.iterations=5", "split.folds=2"]
    expected, actual = map(load_run, train_on_one_and_two_ranks(arguments))
    assert actual.read_csv("splits.csv") == expected.read_csv("splits.csv")
    assert actual.results["remarks"] == expected.results["remarks"]
    assert len(actual.read_csv()) == 124
    assert actual.scores["rmse"] == pytest.approx(expected.scores["rmse"], rel=1e-3)


@pytest.mark.parametrize("split_kind", ["group", "time"])
def test_inferred_split_matches_on_two_ranks(split_kind, load_run):
    rng = np.random.default_rng(0)
    group_ids = rng.permutation(np.arange(7000) // 7)  # More rows than the inference samples.
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(group_ids, "D")
    x = rng.normal(size=1000)[group_ids]
    columns = {
        "unit": group_ids if split_kind == "group" else dates,
        "count": rng.poisson(90, 7000),
    }
    pd.DataFrame(columns | {"x": x, "y": x**2}).to_parquet("table.parquet", index=False)
    arguments = ["dataset.path=table.parquet", "method=fnn_adam", "adam.iterations=2"]
    arguments += ["baselines=false", *SMALL_RUN]
    expected, actual = map(load_run, train_on_one_and_two_ranks(arguments))
    assert expected.results["split"]["kind"] == split_kind
    assert actual.results["remarks"] == expected.results["remarks"]
    assert actual.read_csv("splits.csv") == expected.read_csv("splits.csv")


def test_two_torchrun_nodes_write_one_run_directory(start_process, train, load_run, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    arguments = ["method=fnn_adam", "adam.iterations=20", *SMALL_RUN]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun += ["--local-addr=127.0.0.1", f"--master-port={find_free_network_port()}"]
    processes = [
        start_process(
            *arguments, "trainer.num_nodes=2", launcher=[*torchrun, f"--node-rank={node}"]
        )
        for node in (0, 1)
    ]
    outputs = [process.communicate(timeout=100)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    (run_directory,) = Path("outputs").iterdir()
    assert_runs_match(load_run(run_directory), train(*arguments))


@pytest.mark.parametrize("loss", ["cross_entropy", "f1_macro"])
def test_low_rank_trains_on_shards_that_lack_a_class(train, loss):
    arguments = ["pso.rule=low_rank", "pso.iterations=120", "pso.particles=16", "pso.penalty=0"]
    arguments += ["trials=1", "pso.decision=likeliest", "trainer.accelerator=cpu"]
    assert train(*arguments, f"loss={loss}", "trainer.devices=2").get_mean("accuracy") > 0.8
