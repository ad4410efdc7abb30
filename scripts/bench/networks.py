"""Networks, losses and data for the benchmarks of large networks and fine-tuning."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional


class Sign(nn.Module):
    def forward(self, x):
        return x.sign()


class SpikingNetwork(nn.Module):
    """Leaky integrate-and-fire units, whose spike counts feed a linear layer."""

    def __init__(self, step_count=4):
        super().__init__()
        self.hidden, self.output = nn.Linear(784, 64), nn.Linear(64, 10)
        self.step_count = step_count

    def forward(self, x):
        current, potential, spike_count = self.hidden(x), 0, 0
        for _ in range(self.step_count):
            potential = 0.9 * potential + current
            spikes = (potential > 1).float()
            potential, spike_count = potential - spikes, spike_count + spikes
        return self.output(spike_count / self.step_count)


def create_mlp(widths, activation=nn.ReLU):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def create_convolutional_network():
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(400, 10)),
    )


def load_split(data_directory, name):
    """Return the training rows and the test rows, each as `(x, y)`. A fifth is held out."""
    path = next(Path(data_directory).rglob(f"{name}.csv*"))
    table = pd.read_csv(path, header=None if name == "mnist_5k" else 0)
    table = table.iloc[np.random.default_rng(0).permutation(len(table))]
    x = torch.tensor(table.iloc[:, :-1].to_numpy(np.float32))
    y, row_count = torch.tensor(pd.factorize(table.iloc[:, -1])[0]), len(x) * 4 // 5
    x = x / 255 if name == "mnist_5k" else (x - x[:row_count].mean(0)) / x[:row_count].std(0)
    return (x[:row_count], y[:row_count]), (x[row_count:], y[row_count:])


def draw_batch(rows, batch_size=64):
    indices = torch.randint(len(rows[0]), (batch_size,))
    return rows[0][indices], rows[1][indices]


def pretrain_model(model, rows, step_count):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / step_count)
        x, y = draw_batch(rows, 128)
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def compute_error_rate(outputs, y):
    return (outputs.argmax(1) != y).float().mean()


def compute_f1_loss(outputs, y):
    """Return 1 - macro F1, over the classes that are present or predicted."""
    classes = torch.arange(outputs.shape[1])
    predicted, true = (outputs.argmax(1)[:, None] == classes).float(), y[:, None] == classes
    totals = predicted.sum(0) + true.sum(0)
    return 1 - (2 * (predicted * true).sum(0) / totals.clamp(min=1)).sum() / (totals > 0).sum()
