from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn

from swarmfit.backends.interface import Batch
from swarmfit.backends.losses import LOSSES
from swarmfit.compute import thread_pool
from swarmfit.config.rule import TOPOLOGIES
from swarmfit.data.batches import TrainingSet, TrialSubset
from swarmfit.metrics import supervised
from swarmfit.models import ACTIVATIONS, FeedForward
from swarmfit.network.config import PSOTrainingConfig
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.losses import resolve_loss
from swarmfit.network.objective import TrainingLoss
from swarmfit.network.training import PSOTrainer


@pytest.fixture(params=["default", "torch"])
def select_backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setenv("SWARMFIT_BACKEND", "torch")


def make_objective(ensemble, loss, batch, decay=0.0):
    return TrainingLoss(ensemble, loss, batch, batch.weight.new_full((2,), decay).double())


def compute_losses(training_loss, position):
    return training_loss.network.compute_losses(position, training_loss.decay)


def make_problem(
    module, feature_count, class_count, row_count=23, trial_count=2, particle_count=3, device="cpu"
):
    generator = np.random.default_rng(0)
    ensemble = Ensemble(module, trial_count)
    position = torch.stack(
        [ensemble.sample_initial_weights(generator, particle_count) for _ in range(trial_count)]
    )
    x = torch.tensor(
        generator.normal(size=(trial_count, row_count, feature_count)), dtype=torch.float32
    )
    y = torch.tensor(generator.integers(class_count, size=(trial_count, row_count)))
    batch = Batch(
        *(
            tensor.to(device)
            for tensor in (x, y, torch.full((trial_count, row_count), 1 / row_count))
        )
    )
    return ensemble.to(device), position.to(device), batch


def compute_reference_outputs(ensemble, weights, x):
    """Compute outputs with torch's layers or the user-defined module, bypassing `Ensemble`."""
    chunks = weights.split(ensemble.sizes)
    if not ensemble.is_feed_forward:
        nn.utils.vector_to_parameters(weights, ensemble.module.parameters())
        return ensemble.module(x)
    for index, (chunk, shape) in enumerate(zip(chunks, ensemble.shapes.values(), strict=True)):
        x = ACTIVATIONS[ensemble.module.activation](x) if index else x
        x = nn.functional.linear(x, chunk.view(shape)[:, :-1], chunk.view(shape)[:, -1])
    return x


def assert_losses_match(ensemble, position, batch, loss, reference, decay=0.0):
    actual = compute_losses(make_objective(ensemble, loss, batch, decay), position).cpu()
    for trial, particle in np.ndindex(actual.shape):
        weights = position[trial, particle]
        outputs = compute_reference_outputs(ensemble, weights, batch.x[trial]).cpu()
        expected = reference(outputs, batch.y[trial].cpu()) + decay * weights.square().sum().cpu()
        assert actual[trial, particle].item() == pytest.approx(float(expected), rel=1e-4, abs=1e-6)


@given(
    st.integers(1, 9),
    st.lists(st.integers(1, 12), max_size=3),
    st.integers(2, 5),
    st.sampled_from(list(ACTIVATIONS)),
)
def test_batched_loss_matches_reference_module(feature_count, hidden, class_count, activation):
    problem = make_problem(
        FeedForward(feature_count, class_count, hidden, activation), feature_count, class_count
    )
    assert_losses_match(*problem, LOSSES["cross_entropy"], nn.functional.cross_entropy, decay=0.01)


@pytest.mark.parametrize("block_bytes", [2**9, 2**21])
def test_loss_is_independent_of_block_size_and_backend(
    block_bytes, device, monkeypatch, select_backend
):
    monkeypatch.setattr(thread_pool, "CPU_BLOCK_BYTES", block_bytes)
    problem = make_problem(FeedForward(4, 3, [70, 5], "tanh"), 4, 3, device=device)
    assert_losses_match(*problem, LOSSES["cross_entropy"], nn.functional.cross_entropy)


COSTS = [[0, 1, 5], [2, 0, 1], [9, 3, 0]]


def compute_kappa_with_numpy(outputs, y):
    return metrics.cohen_kappa_score(y.numpy(force=True), outputs.argmax(1).numpy(force=True))


@pytest.mark.parametrize(
    ("setting", "reference"),
    [
        ("error_rate", lambda outputs, y: metrics.zero_one_loss(y, outputs.argmax(1))),
        (
            "f1_macro",
            lambda outputs, y: 1 - metrics.f1_score(y, outputs.argmax(1), average="macro"),
        ),
        (COSTS, lambda outputs, y: np.array(COSTS)[y, outputs.argmax(1)].mean()),
        ("torch.nn.functional.multi_margin_loss", nn.functional.multi_margin_loss),
        (compute_kappa_with_numpy, compute_kappa_with_numpy),
    ],
)
def test_nondifferentiable_losses_match_reference(
    setting, reference, device, monkeypatch, select_backend
):
    monkeypatch.setattr(thread_pool, "CPU_BLOCK_BYTES", 2**13)  # Particles come in several blocks.
    assert_losses_match(
        *make_problem(FeedForward(4, 3), 4, 3, device=device), resolve_loss(setting, 3), reference
    )


def test_regression_losses_match_scikit_learn(select_backend):
    ensemble, position, batch = make_problem(FeedForward(4, 1), 4, 9)
    problem = (ensemble, position, batch._replace(y=batch.y.float()))
    assert_losses_match(
        *problem,
        LOSSES["squared_error"],
        lambda outputs, y: metrics.mean_squared_error(y, outputs) / 2,
    )
    assert_losses_match(
        *problem,
        LOSSES["absolute_error"],
        lambda outputs, y: metrics.mean_absolute_error(y, outputs),
    )


def test_poisson_loss_is_half_of_scikit_learn_deviance():
    generator = np.random.default_rng(0)
    outputs, y = generator.normal(size=50), generator.poisson(1, 50) * 0.7
    weight = torch.full((1, 1, 50), 1 / 50, dtype=torch.float64)
    sums = LOSSES["poisson"].compute_sums(
        torch.tensor(outputs).view(1, 1, 1, 50), torch.tensor(y), weight
    )
    assert sums.item() == pytest.approx(metrics.mean_poisson_deviance(y, np.exp(outputs)) / 2)


def test_robust_error_matches_manual_calculation():
    outputs, y = torch.ones(1, 1, 1, 3), torch.tensor([4.0, 10, -8])
    assert (
        LOSSES["robust_error"].compute_sums(outputs, y, torch.ones(1, 1, 3)).item() == 4.5 + 9 + 9
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(1, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.cell(x.unsqueeze(2))[1][0])


@pytest.mark.parametrize(
    "module",
    [nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 2)), Recurrent()],
)
def test_user_defined_module_loss_matches_reference(module):
    assert_losses_match(
        *make_problem(module, 4, 2), LOSSES["cross_entropy"], nn.functional.cross_entropy
    )


@pytest.mark.parametrize("name", ["cross_entropy", "error_rate", "f1_macro"])
def test_nan_weights_give_nan_loss(name, select_backend):
    ensemble, position, batch = make_problem(FeedForward(4, 3), 4, 3)
    position[0, 1] = torch.nan
    loss = compute_losses(make_objective(ensemble, LOSSES[name], batch), position)
    assert loss.isnan().tolist() == [[False, True, False], [False] * 3]


def test_personal_bests_are_reevaluated_on_each_mini_batch(select_backend):
    ensemble, _, batch = make_problem(FeedForward(4, 3), 4, 3)
    training_set = TrainingSet(
        TrialSubset(batch.x[0].double(), batch.y[0], np.ones((2, 23), bool)), 3
    )
    overrides = {"particles": 5, "batch_size": 2, "memory": True}
    trainer = PSOTrainer(ensemble, training_set, LOSSES["cross_entropy"], overrides)
    trainer.run_iterations(5)
    last_batch, swarm = trainer.objective.get_batch(5), trainer.swarm
    expected = compute_losses(replace(trainer.objective, batches=last_batch), swarm.best_position)
    torch.testing.assert_close(swarm.best_loss, expected)


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("loss", ["cross_entropy", "f1_macro"])
def test_iteration_stays_on_device_without_synchronization(topology, loss):
    """Meta tensors have no values, so any `item` or `nonzero`, or a stray CPU tensor, raises."""
    ensemble, _, batch = make_problem(FeedForward(4, 3, [6, 5], "tanh"), 4, 3, device="meta")
    config = PSOTrainingConfig(inertia=(0.4, 0.9), topology=topology, bounds=(-1, 1))
    swarm = config.create_swarm(ensemble, 0)
    make_objective(ensemble, LOSSES[loss], batch, 0.1).minimize(swarm, 2, is_stale=True)
    assert swarm.iteration == 2 and swarm.get_best()[0].is_meta


def test_loss_compiles_to_one_graph(monkeypatch):
    original_compile = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function: original_compile(function, backend="aot_eager", fullgraph=True),
    )
    ensemble, position, batch = make_problem(FeedForward(4, 3, [6], "tanh"), 4, 3)
    eager_objective = make_objective(ensemble, LOSSES["cross_entropy"], batch)
    with torch.inference_mode():
        losses = [
            compute_losses(objective, position)
            for objective in (eager_objective, replace(eager_objective, compiled=True))
        ]
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)


def test_setting_a_coefficient_selects_classic_rule():
    def make_config(row_count=100, **overrides):
        return PSOTrainingConfig.from_table(row_count, LOSSES["cross_entropy"], **overrides)

    assert (make_config().topology, make_config().batch_size) == ("elite", None)
    assert (make_config(inertia=0.5).topology, make_config(inertia=0.5).social) == (
        "global",
        1.49618,
    )
    assert make_config(inertia=0.5, topology="elite").social == make_config().social
    assert (make_config(10_000).batch_size, make_config(10_000, batch_size=None).batch_size) == (
        144,
        None,
    )


def test_mini_batch_regression_iterations_scale_with_row_count():
    def get_iteration_count(row_count, **overrides):
        return PSOTrainingConfig.from_table(
            row_count, LOSSES["squared_error"], 0, **overrides
        ).iterations

    assert [*map(get_iteration_count, (3000, 10_000, 1_000_000))] == [9000, 30_000, 50_000]
    assert get_iteration_count(500, batch_size=64) == 6000


@pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:A single label")
@given(st.integers(0, 999), st.integers(2, 6), st.integers(2, 30))
def test_scores_match_scikit_learn(seed, class_count, row_count):
    y_true, predicted = torch.tensor(
        np.random.default_rng(seed).integers(class_count, size=(2, 3, row_count))
    )
    valid_mask = torch.ones(3, row_count, dtype=torch.bool)
    counts = supervised.compute_class_counts(predicted, y_true, valid_mask, class_count)
    actual = supervised.compute_classification_scores(counts)
    y_true = y_true + torch.arange(row_count) * 1e-1
    sums = supervised.compute_error_sums(predicted.float(), y_true, valid_mask)
    actual |= supervised.compute_regression_scores(sums, torch.tensor(2.0))
    for trial, (y, y_pred) in enumerate(zip(y_true, predicted, strict=True)):
        labels = (y - torch.arange(row_count) * 1e-1).round().long()
        expected = {
            "accuracy": metrics.accuracy_score(labels, y_pred),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, y_pred),
            "f1_macro": metrics.f1_score(labels, y_pred, average="macro"),
            "f1_micro": metrics.f1_score(labels, y_pred, average="micro"),
            "rmse": metrics.root_mean_squared_error(2 * y, 2 * y_pred),
            "mae": metrics.mean_absolute_error(2 * y, 2 * y_pred),
            "r2": metrics.r2_score(y, y_pred),
        }
        assert {name: scores[trial].item() for name, scores in actual.items()} == pytest.approx(
            expected, 1e-4, 1e-5
        )
