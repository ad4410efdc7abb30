"""The five data sets of Pickens (2021). Their creators are credited in docs/datasets.md."""

import os
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from swarmfit import atomic_io
from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks, run_and_broadcast_errors
from swarmfit.data.split_constraints import SplitConstraint
from swarmfit.data.table import Column, Schema, Table
from swarmfit.errors import InputError, require_choice

UCI_URL = "https://archive.ics.uci.edu/static/public"
BUNDLED_DIRECTORY = Path(__file__).with_name("bundled")


@dataclass(frozen=True)
class BuiltinDataset:
    """A headerless file of numbers with the label last, and the digest of its values."""

    file_name: str
    features: list[str]
    target: str
    classes: dict[str, str]
    """Each class's name, by its spelling in UCI's file."""
    digest: str
    archive: str | None = None
    """The path under `UCI_URL` of the zip archive, for a data set that is not bundled."""
    id_column_count: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def schema(self) -> Schema:
        indexed_names = enumerate(self.features, self.id_column_count)
        columns = [Column(name, index) for index, name in indexed_names]
        target_index = self.id_column_count + len(columns)
        return Schema(
            columns,
            self.target,
            "classification",
            classes=list(self.classes.values()),
            aliases=self.classes,
            target_position=target_index,
            width=target_index + 1,
        )


BUILTIN_DATASETS = {
    "iris": BuiltinDataset(
        "iris.csv",
        ["sepal_length", "sepal_width", "petal_length", "petal_width"],
        "species",
        {f"Iris-{name}": name for name in ("setosa", "versicolor", "virginica")},
        digest="62517a576951ed461adde514147fda79",
    ),
    "breast_cancer": BuiltinDataset(
        "breast_cancer.csv",
        [
            "clump_thickness",
            "cell_size_uniformity",
            "cell_shape_uniformity",
            "marginal_adhesion",
            "epithelial_cell_size",
            "bare_nuclei",
            "bland_chromatin",
            "normal_nucleoli",
            "mitoses",
        ],
        "diagnosis",
        {"2": "benign", "4": "malignant"},
        digest="2596787b7e8542df5143aa8e7eeee131",
        id_column_count=1,
        notes=[
            "Dropped the sample ID. 46 of the 645 IDs recur, and the published split can assign "
            "rows with the same ID to both the training and the test set."
        ],
    ),
    "seeds": BuiltinDataset(
        "seeds_dataset.txt",
        [
            "area",
            "perimeter",
            "compactness",
            "kernel_length",
            "kernel_width",
            "asymmetry",
            "groove_length",
        ],
        "variety",
        {"1": "Kama", "2": "Rosa", "3": "Canadian"},
        digest="a1901addf2aa062b1726770faded4477",
        archive="236/seeds.zip",
    ),
    "mammographic_mass": BuiltinDataset(
        "mammographic_masses.data",
        ["bi_rads", "age", "shape", "margin", "density"],
        "severity",
        {"0": "benign", "1": "malignant"},
        digest="c2413468f86d7aeb8d22b49a4f57329f",
        archive="161/mammographic+mass.zip",
    ),
    "sonar": BuiltinDataset(
        "sonar.csv",
        [f"band_{band}" for band in range(1, 61)],
        "object",
        {"M": "M", "R": "R"},
        digest="e06456c4ceb2794d703de906f7321bce",
    ),
}


def read_builtin_dataset(name: str, ranks: Ranks = SINGLE_PROCESS) -> Table:
    """Return this rank's rows of a built-in data set, and download it if necessary."""
    require_choice("dataset", name, BUILTIN_DATASETS)
    dataset = BUILTIN_DATASETS[name]

    def read_file() -> Table:
        path = _fetch_file(dataset) if dataset.archive else BUNDLED_DIRECTORY / dataset.file_name
        error_message = f"{path} is corrupt or was modified. Delete or replace it"
        return _parse_table(dataset, path.read_bytes(), error_message)

    table = run_and_broadcast_errors(read_file, ranks)
    assert table.y is not None
    rows = ranks.get_shard(table.total_row_count)
    constraint = SplitConstraint(reason="random by row, as published")
    return replace(
        table, x=table.x[rows], y=table.y[rows], first_row=rows.start, split_constraint=constraint
    )


def _parse_table(dataset: BuiltinDataset, content: bytes, error_message: str) -> Table:
    """Parse `content`, and verify its values, not its bytes: copies differ in line endings."""
    schema = dataset.schema
    try:
        text = content.decode("utf-8-sig").replace(",", " ").replace("?", "nan")
        rows = [line.split() for line in text.splitlines() if line.strip()]
        x = np.array([row[dataset.id_column_count : -1] for row in rows], np.float64, ndmin=2)
        y = np.array([schema.classes.index(dataset.classes.get(row[-1], row[-1])) for row in rows])
    except ValueError:
        raise InputError(error_message) from None
    table = Table.from_shard(x, y, schema, list(dataset.notes))
    if table.digest != dataset.digest:
        raise InputError(error_message)
    return table


def _fetch_file(dataset: BuiltinDataset) -> Path:
    """Return the file's path in SWARMFIT_DATA, or else in the cache, downloading it if absent."""
    file_name, data_directory = dataset.file_name, os.environ.get("SWARMFIT_DATA")
    if data_directory and (local_path := Path(data_directory, file_name).expanduser()).is_file():
        return local_path

    import pooch

    cache_path = Path(pooch.os_cache("swarmfit"), file_name)
    if cache_path.is_file():
        return cache_path
    url = f"{UCI_URL}/{dataset.archive}"
    advice = (
        f"Extract {file_name} from {url} into {cache_path.parent}, "
        "or into the directory in the environment variable SWARMFIT_DATA"
    )
    try:
        with TemporaryDirectory() as temporary_directory:
            archive_path = Path(temporary_directory, "download.zip")
            pooch.HTTPDownloader(timeout=20)(url, archive_path, None)
            with zipfile.ZipFile(archive_path) as archive, archive.open(file_name) as file:
                content = file.read(2**20)
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        cause = type(error).__name__
        raise InputError(f"Cannot download {file_name} ({cause}). {advice}") from error
    _parse_table(dataset, content, f"The download does not contain the expected values. {advice}")
    atomic_io.write_file(cache_path, content)
    return cache_path
