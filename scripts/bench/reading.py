"""Time `read_table` beside pandas with its defaults, on files that this script writes."""

import gzip
import io
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv
from timing import print_speedups, run_benchmarks, time_candidates

from swarmfit.data.read import read_table

RANDOM = np.random.default_rng(0)
FEATURES = {
    "short": lambda row_count: RANDOM.uniform(-10, 10, row_count).round(4),
    "full": lambda row_count: RANDOM.uniform(-2, 2, row_count),
    "integer": lambda row_count: RANDOM.integers(0, 999, row_count),
    "missing": lambda row_count: pa.array(
        FEATURES["short"](row_count), mask=RANDOM.random(row_count) < 0.05
    ),
    "city": lambda row_count: RANDOM.choice([f"city {city}" for city in range(5)], row_count),
}
CASES = {  # Rows, and the kind of each feature.
    "four-decimals": (1_000_000, ["short"] * 20),
    "four-decimals-100k": (100_000, ["short"] * 20),
    "full-precision": (1_000_000, ["full"] * 20),
    "integers": (1_000_000, ["integer"] * 20),
    "text-and-missing": (1_000_000, ["missing"] * 16 + ["city"] * 4),
    "blank-rows": (1_000_000, ["short"] * 20),
    "decimal-commas": (1_000_000, ["short"] * 20),
    "all-quoted": (1_000_000, ["short"] * 20),
    "gzip": (1_000_000, ["short"] * 20),
    "wide": (200, ["short"] * 5000),
}
TRANSFORMS = {
    "blank-rows": lambda text: text.replace(b"virginica\n", b"virginica\n\n"),
    "decimal-commas": lambda text: text.translate(bytes.maketrans(b",.", b";,")),
    "all-quoted": lambda text: re.sub(rb'"?([^,"\n]+)"?', rb'"\1"', text),
    "gzip": lambda text: gzip.compress(text, 1),
}


def write_case(case, path):
    row_count, features = CASES[case]
    columns = {f"f{index}": FEATURES[kind](row_count) for index, kind in enumerate(features)}
    columns["species"] = np.resize(["setosa", "versicolor", "virginica"], row_count)
    csv.write_csv(pa.table(columns), text := io.BytesIO(), csv.WriteOptions(quoting_style="none"))
    path.write_bytes(TRANSFORMS.get(case, bytes)(text.getvalue()))


def benchmark_files(_):
    """Reading a CSV file"""

    def time_case(case):
        with TemporaryDirectory() as directory:
            write_case(
                case, path := Path(directory, "table.csv.gz" if case == "gzip" else "table.csv")
            )
            dialect = {"sep": ";", "decimal": ","} if case == "decimal-commas" else {}
            candidates = {
                "swarmfit": lambda: len(read_table(path).x),
                "pandas": lambda: len(pd.read_csv(path, **dialect)),
            }
            return f"{case}, {path.stat().st_size / 1e6:.0f} MB", time_candidates(
                candidates
            ).seconds

    print_speedups(map(time_case, CASES))


if __name__ == "__main__":
    run_benchmarks(__doc__, benchmark_files)
