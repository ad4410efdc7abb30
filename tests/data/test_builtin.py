"""Reading, downloading and verifying the built-in data sets."""

import os
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pooch
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_iris

from swarmfit.data import builtin
from swarmfit.data.builtin import BUILTIN_DATASETS, BUNDLED_DIRECTORY, read_builtin_dataset
from swarmfit.data.read import read_like, read_table
from swarmfit.errors import InputError

# The feature count, class sizes and missing cell count.
EXPECTED_SIZES = {
    "iris": (4, {"setosa": 50, "versicolor": 50, "virginica": 50}, 0),
    "breast_cancer": (9, {"benign": 458, "malignant": 241}, 16),
    "seeds": (7, {"Kama": 70, "Rosa": 70, "Canadian": 70}, 0),
    "mammographic_mass": (5, {"benign": 516, "malignant": 445}, 162),
    "sonar": (60, {"M": 111, "R": 97}, 0),
}


def test_sizes_match_published_values(builtin_dataset):
    table = read_builtin_dataset(builtin_dataset)
    sizes = dict(zip(table.schema.classes, np.bincount(table.y), strict=True))
    assert (table.x.shape[1], sizes, table.missing_cell_count) == EXPECTED_SIZES[builtin_dataset]


def test_breast_cancer_reports_its_recurring_ids_and_keeps_the_published_split():
    ids = np.loadtxt(BUNDLED_DIRECTORY / "breast_cancer.csv", delimiter=",", usecols=0)
    counts, table = np.unique(ids, return_counts=True)[1], read_builtin_dataset("breast_cancer")
    assert f"{(counts > 1).sum()} of the {len(counts)} IDs recur" in table.notes[0]
    assert (table.split_constraint.kind, table.split_constraint.reason) == (
        "random",
        "random by row, as published",
    )


def test_iris_matches_sklearn():
    assert_array_equal(read_builtin_dataset("iris").x, load_iris().data)


def test_original_uci_file_is_readable_for_training_and_prediction(builtin_dataset, write_file):
    dataset, table = BUILTIN_DATASETS[builtin_dataset], read_builtin_dataset(builtin_dataset)
    directory = os.environ["SWARMFIT_DATA"] if dataset.archive else BUNDLED_DIRECTORY
    text = Path(directory, dataset.file_name).read_text()
    for code, name in dataset.classes.items():
        text = text.replace(f",{name}\n", f",{code}\n")
    assert read_like(write_file(text), table.schema).digest == table.digest
    assert_array_equal(read_table(write_file(text)).x, table.x)
    unlabelled = "\n".join(" ".join(row.replace(",", " ").split()[:-1]) for row in text.split("\n"))
    assert_array_equal(read_like(write_file(unlabelled), table.schema).x, table.x)


def test_misspelled_name_error_suggests_closest_name():
    with pytest.raises(InputError, match="Did you mean sonar"):
        read_builtin_dataset("sonr")


@pytest.fixture
def serve_iris(tmp_path, monkeypatch):
    """Make Iris require a download, from a loopback server. The function sets its content."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(builtin, "UCI_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setitem(vars(BUILTIN_DATASETS["iris"]), "archive", "iris.zip")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("SWARMFIT_DATA", str(tmp_path))

        def write_archive(content):
            with zipfile.ZipFile(tmp_path / "iris.zip", "w") as archive:
                archive.writestr("iris.csv", content)

        yield write_archive
        server.shutdown()


IRIS_TEXT = (BUNDLED_DIRECTORY / "iris.csv").read_text()


def test_download_with_crlf_line_endings_is_cached(serve_iris, tmp_path):
    serve_iris(IRIS_TEXT.replace("\n", "\r\n"))
    assert read_builtin_dataset("iris").total_row_count == 150
    (tmp_path / "iris.zip").unlink()
    assert read_builtin_dataset("iris").total_row_count == 150


def test_download_with_wrong_digest_is_not_cached(serve_iris, tmp_path):
    serve_iris(IRIS_TEXT.replace("5.1", "5.2", 1))
    with pytest.raises(InputError, match="does not contain the expected values"):
        read_builtin_dataset("iris")
    assert not (tmp_path / "cache/iris.csv").exists()


def test_failed_download_error_describes_manual_installation(serve_iris, write_file):
    with pytest.raises(
        InputError, match=r"Extract iris\.csv from .*iris\.zip into .*SWARMFIT_DATA"
    ):
        read_builtin_dataset("iris")
    write_file(IRIS_TEXT, "iris.csv")
    assert read_builtin_dataset("iris").total_row_count == 150
    write_file(IRIS_TEXT[:-30], "iris.csv")
    with pytest.raises(InputError, match="corrupt"):
        read_builtin_dataset("iris")
