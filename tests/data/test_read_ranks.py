"""Two ranks read the same table as one process, and both raise on an error."""

import os
import pickle
import subprocess
import sys

import numpy as np
from numpy.testing import assert_array_equal

from swarmfit.data.builtin import read_builtin_dataset
from swarmfit.data.read import read_table

WORKER_SCRIPT = """
import pickle, sys
from datetime import timedelta
import torch.distributed as dist
from swarmfit.data.builtin import read_builtin_dataset
from swarmfit.data.read import read_like, read_table
from swarmfit.errors import InputError
from swarmfit.compute.ranks import Ranks

rank, store, *paths = sys.argv[1:]
dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=30), 2, int(rank))
ranks = Ranks.world()
results = [read_builtin_dataset("iris", ranks)]
for path in paths:
    try:
        results.append(read_table(path.replace("RANK", rank), ranks=ranks))
    except InputError as error:
        results.append(str(error))
results.append(read_like(paths[-1], results[1].schema, ranks=ranks))
dist.destroy_process_group()
pickle.dump(results, sys.stdout.buffer)
"""


def build_columns(start, stop):
    indices = np.arange(start, stop)
    return {
        "plant": indices,
        "size": np.sin(indices),
        "late": np.where(indices < 2000, None, indices % 7).tolist(),
        "colour": [f"c{group}" for group in indices // 700],
        "step": indices // 1501 * 1.0,
        "day": np.where(indices == 3000, "13/02/2024", "01/02/2024"),
        "label": np.where(indices < 2500, "a", "B"),
    }


def test_two_ranks_match_single_process(write_file, write_parquet, tmp_path):
    for name, row_range in {"a": (0, 400), "b": (400, 2900), "c": (2900, 3001)}.items():
        directory = write_parquet(build_columns(*row_range), f"parts/{name}.parquet").parent
    csv_path = write_file("size,y\n1.5,1\n2.5,1\n3.5,2\n?,2\n5.5,\n")
    invalid_number_path = write_parquet(
        {"x": ["0.5", "1.5"] * 4 + ["12..5", "9.5"], "y": ["a"] * 10}
    )
    write_file("size,y\n1.5,a\n2.5,b\n", "only 0.csv")
    one_row_path = write_parquet(build_columns(0, 1), "one.parquet")
    paths = [directory, csv_path, invalid_number_path, tmp_path / "only RANK.csv", one_row_path]

    loopback_environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER_SCRIPT, rank, tmp_path / "store", *paths],
            stdout=subprocess.PIPE,
            env=os.environ | loopback_environment,
        )
        for rank in "01"
    ]
    results = [pickle.loads(process.communicate(timeout=60)[0]) for process in processes]
    *tables, invalid_number_errors, missing_file_errors, ambiguous_date_errors, one_row_shards = (
        zip(*results, strict=True)
    )

    expected_tables = read_builtin_dataset("iris"), read_table(directory), read_table(csv_path)
    assert expected_tables[1].schema.feature_names[:3] == ["size", "late", "colour=c0"]
    for shards, expected in zip(tables, expected_tables, strict=True):
        assert_array_equal(np.concatenate([shard.x for shard in shards]), expected.x)
        assert_array_equal(np.concatenate([shard.y for shard in shards]), expected.y)
        assert [shard.first_row for shard in shards] == [0, expected.total_row_count // 2]
        for shard in shards:
            for key in "schema", "notes", "digest", "missing_cell_count", "total_row_count":
                assert getattr(shard, key) == getattr(expected, key)
    assert all("Row 9 below the header, column 'x'" in message for message in invalid_number_errors)
    assert all("only 1.csv" in message for message in missing_file_errors)
    assert all(
        "Row 1 below the header, column 'day'" in message for message in ambiguous_date_errors
    )
    assert [len(shard.x) for shard in one_row_shards] == [0, 1]
