"""Fine-tune Adam-trained networks directly on a cost that has no gradient.

    python scripts/example_cost.py [--splits 20]

Prints the mean cost of a held-out row. Everything is fitted on each split's training rows.
"""

import argparse
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from swarmfit import PSO

DIGITS = torch.arange(10.0)
TASKS = {  # data, hidden units, costs[true class, predicted class]
    "Digits, 2 hidden units": (load_digits, 2, (DIGITS[:, None] - DIGITS).square()),
    "Digits, 32 hidden units": (load_digits, 32, (DIGITS[:, None] - DIGITS).square()),
    "Breast cancer, 8 hidden units": (load_breast_cancer, 8, torch.tensor([[0, 10.0], [1, 0]])),
}


def compute_mean_cost(costs, outputs, y):
    return costs[y, outputs.argmax(1)].mean()


def compute_expected_cost(costs, outputs, y):
    """Return a differentiable surrogate of `compute_mean_cost`."""
    return (costs[y] * outputs.softmax(1)).sum(1).mean()


def train_with_adam(model, x, y, loss):
    adam = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=1e-3)
    for _ in range(300):
        adam.zero_grad()
        loss(model(x), y).backward()
        adam.step()


@torch.no_grad()
def tune_thresholds(model, x, y, cost):
    """Shift each class's bias in turn to minimize `cost`. The smallest shift wins a tie."""
    shifts = torch.tensor(sorted(np.linspace(-5, 5, 101), key=abs), dtype=torch.float32)
    bias = model[-1].bias
    for direction in torch.eye(len(bias)).repeat(2, 1):
        shifted = model(x) + shifts[:, None, None] * direction
        bias += shifts[torch.vmap(partial(cost, y=y))(shifted).argmin()] * direction


def fine_tune(model, x, y, cost):
    optimizer = PSO(model.parameters(), vectorise=True)
    optimizer.step(lambda: cost(model(x), y), iterations=200)


def evaluate_split(load, hidden, costs, seed):
    """Return the test cost after Adam, and after each method of adapting it to the cost."""
    x, y = load(return_X_y=True)
    parts = train_test_split(x.astype("float32"), y, test_size=0.3, stratify=y, random_state=seed)
    x, test_x, y, test_y = map(torch.from_numpy, parts)
    mean, std = x.mean(0), x.std(0).where(x.std(0) > 0, 1)
    x, test_x = (x - mean) / std, (test_x - mean) / std

    torch.manual_seed(seed)
    pretrained = nn.Sequential(
        nn.Linear(x.shape[1], hidden), nn.Tanh(), nn.Linear(hidden, len(costs))
    )
    train_with_adam(pretrained, x, y, nn.functional.cross_entropy)
    shifted, fine_tuned, smoothed = (deepcopy(pretrained) for _ in range(3))
    cost = partial(compute_mean_cost, costs)
    tune_thresholds(shifted, x, y, cost)
    fine_tune(fine_tuned, x, y, cost)
    train_with_adam(smoothed, x, y, partial(compute_expected_cost, costs))
    return [
        cost(model(test_x), test_y).item() for model in (pretrained, shifted, fine_tuned, smoothed)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--splits", type=int, default=20)
    split_count = parser.parse_args().splits
    print("| Task | Adam | Tuned thresholds | PSO | Smoothed | PSO − thresholds | Won, lost |")
    print("|---" * 7 + "|")
    for name, task in TASKS.items():
        results = np.array([evaluate_split(*task, seed) for seed in range(split_count)])
        gain = results[:, 2] - results[:, 1]
        means = " | ".join(f"{mean:.3f}" for mean in results.mean(0))
        record = f"{(gain < 0).sum()}, {(gain > 0).sum()}"
        print(f"| {name} | {means} | {gain.mean():+.3f} ± {gain.std(ddof=1):.3f} | {record} |")
