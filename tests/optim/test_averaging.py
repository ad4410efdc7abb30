"""The controller for noisy losses, and fine-tuning on mini-batches with it."""

import copy
from math import exp, inf

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

from swarmfit import PSO
from swarmfit.optim.averaging import AveragingController, ProbeLosses


def run_controller(*losses, count):
    controller = AveragingController(1, 1e-3, 1e3)
    for _ in range(count):
        controller.update(ProbeLosses(*losses))
    return controller


def test_first_update_matches_hand_computed_values():
    assert run_controller(2, 1.5, 1, count=1).step_size == pytest.approx(exp(0.5))
    controller = run_controller(2, 2, 3, count=1)
    assert (controller.step_size, controller.retreat_rate) == pytest.approx(
        (exp(-0.5), 1 - exp(-0.5))
    )
    assert controller.averaging_rate == 0


@pytest.mark.parametrize(
    ("losses", "is_growing", "is_following"),
    [
        ((2, 1.5, 1), True, True),
        ((2, 1.5, 3), False, True),
        ((2, 2.5, 3), False, False),
        ((2, inf, inf), False, False),
        ((inf, 1, 1), True, True),
    ],
)
def test_step_follows_the_center_and_average_follows_the_midpoint(losses, is_growing, is_following):
    controllers = [run_controller(*losses, count=count) for count in range(20, 30)]
    assert all((controller.step_size > 1) == is_growing for controller in controllers)
    assert any(controller.averaging_rate for controller in controllers) == is_following


def test_average_jumps_to_a_center_beyond_a_barrier():
    assert 1 in [run_controller(2, 3, 1, count=count).averaging_rate for count in range(10)]


def test_noise_alone_rarely_moves_the_average():
    controller, rates = AveragingController(1, 1, 1), []
    for losses in np.random.default_rng(0).normal(size=(1000, 3)):
        controller.update(ProbeLosses(*losses))
        rates.append(controller.averaging_rate)
    assert np.count_nonzero(rates) < 20


def compute_error_rate(outputs, y):
    return (outputs.argmax(1) != y).float().mean()


@pytest.mark.parametrize("compute_loss", [cross_entropy, compute_error_rate])
@pytest.mark.parametrize(
    ("feature_count", "widths", "rule"),
    [(9, [], "adaptive"), (64, [16], "noisy"), (64, [64], "low_rank")],
)
def test_default_fine_tuning_keeps_a_trained_model(feature_count, widths, rule, compute_loss):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = (x / 16).float()[:, torch.linspace(2, 61, feature_count).long()]
    layers = [layer for width in widths for layer in (nn.Linear(feature_count, width), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear([feature_count, *widths][-1], 10))
    adam = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(200):
        adam.zero_grad()
        cross_entropy(model(x), y).backward()
        adam.step()
    initial, optimizer = copy.deepcopy(model), PSO(model.parameters(), vectorise=True)
    for indices in torch.randint(len(x), (120, 32)):

        def closure(indices=indices):
            return compute_loss(model(x[indices]), y[indices])

        loss = closure().item()
        assert optimizer.step(closure) <= loss
    assert optimizer.rules[0] in (rule, "elite")  # Without errors, all batches are alike.
    assert compute_error_rate(model(x), y) <= compute_error_rate(initial(x), y) + 0.002


@pytest.mark.parametrize("shape", [(20,), (200,), (80, 80)])
def test_long_steps_fit_each_of_several_losses(shape):
    optimizer = PSO([weight := nn.Parameter(torch.randn(shape))], vectorise=True)
    for target in 1, -1, 2, -2:

        def closure(target=target):
            return (weight.mean() - target).square()

        assert optimizer.step(closure, iterations=200) < 0.1
