"""Datasets, DataModules and array files as the data of a run."""

from pathlib import Path

import numpy as np
import pytest
import torch

import swarmfit
from swarmfit.cli import predict
from swarmfit.cli.train import main
from swarmfit.data.preprocess import Preprocessor

SOURCE = """
import torch
from pytorch_lightning import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

def make_images(count=90):
    y = torch.arange(count) % 3
    x = torch.randn(count, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    x[torch.arange(count), 1, y] += 4
    return TensorDataset(x, y)

class Images(LightningDataModule):
    def setup(self, stage):
        self.images = make_images()
    def train_dataloader(self):
        return DataLoader(Subset(self.images, range(70)), 32, shuffle=True, drop_last=True)
    def val_dataloader(self):
        return DataLoader(Subset(self.images, range(70, 90)))

class Net(nn.Sequential):
    def __init__(self, outputs):
        super().__init__(nn.Conv2d(2, 2, (1, 4)), nn.Flatten(), nn.Linear(6, outputs))
"""
NETWORK = "model._target_=my_images.Net", "pso.penalty=1", "adam.penalty=1", "trials=2"


@pytest.fixture
def images():
    Path("my_images.py").write_text(SOURCE)
    namespace = {}
    exec(SOURCE, namespace)
    return [tensor.numpy() for tensor in namespace["make_images"]().tensors]


@pytest.mark.parametrize("method", ["method=fnn_pso", "method=fnn_adam"])
def test_a_dataset_and_an_npz_file_give_the_same_run(train, images, method, capsys):
    x, y = images
    np.savez("images.npz", x=x, y=y)
    expected = train("dataset.path=images.npz", method, *NETWORK, "report=true")
    run = train("dataset._target_=my_images.make_images", "+dataset.count=90", method, *NETWORK)
    assert run.scores == expected.scores and run.get_mean("accuracy") > 0.9
    assert run.results["dataset"] == "make_images"

    model = swarmfit.load(run.directory, trust_code=True)
    labels = model.predict(x)
    assert np.mean(labels == y.astype(str)) > 0.9
    actual = model.to_module(labels=True)(torch.from_numpy(x))
    assert actual.tolist() == labels.astype(int).tolist()
    np.save("new.npy", x[:5])
    capsys.readouterr()
    predict.main([str(run.directory), "new.npy", "--trust-code"])
    assert [line.split(",")[1].strip('"') for line in capsys.readouterr().out.split()[1:]] == [
        *labels[:5]
    ]


def test_a_datamodule_keeps_its_split_and_all_its_rows(train, images):
    x, y = images
    np.savez("images.npz", x_train=x[:70], y_train=y[:70], x_test=x[70:], y_test=y[70:])
    run = train("+dataset._target_=my_images.Images")
    assert (run.results["split"]["train"], run.results["split"]["test"]) == (70, 20)
    assert run.scores == train("dataset.path=images.npz").scores
    with pytest.raises(SystemExit, match=r"dataset\._target_='my_images\.Images'"):
        main([f"resume={run.directory}"])


def test_an_array_of_images_is_clustered(train, images):
    np.save("images.npy", images[0])
    rows = train("dataset.path=images.npy", "method=kmeans", "clusters=3").read_csv()
    assert (
        len({(row["prediction"], label) for row, label in zip(rows, images[1], strict=True)}) == 3
    )


def test_global_scaling_uses_one_mean_and_deviation():
    x = torch.tensor([[0.0, 1, 7], [0, 3, 1]], dtype=torch.float64)
    expected = (x - x.mean()) / x.std(correction=0)
    torch.testing.assert_close(Preprocessor.fit(x, scale="global")(x)[0], expected)


@pytest.mark.parametrize(
    ("arrays", "override", "message"),
    [
        ({"a": np.ones((9, 2))}, "seed=0", "Expected an array named x or"),
        ({"x": np.ones((9, 2)), "y": np.eye(9)}, "seed=0", r"must have the shape \(9,\)"),
        ({"x": np.ones((9, 2)), "y": np.arange(9)}, "seed=0", "set task=regression"),
        ({"x": np.full((9, 2), np.inf)}, "method=kmeans", "infinite values"),
        ({"x": np.array([{}] * 9)}, "seed=0", "Cannot read"),
        ({"x": np.ones((9, 2))}, "dataset.drop=0", "take no reader options"),
        ({"x": np.ones((9, 2)), "x_test": np.ones((9, 3))}, "seed=0", r"shape \(2,\); got \(3,\)"),
    ],
)
def test_an_invalid_npz_file_gives_a_short_error(train, arrays, override, message):
    np.savez("samples.npz", **arrays)
    with pytest.raises(SystemExit, match=message):
        train("dataset.path=samples.npz", override)


def test_a_target_that_is_not_data_is_refused(train):
    with pytest.raises(SystemExit, match="must be a torch Dataset"):
        train("dataset._target_=torch.nn.ReLU")
    with pytest.raises(SystemExit, match="dataset=iris is built in"):
        train("dataset=iris", "dataset._target_=torch.nn.ReLU")
