"""Each backend's networks equal those of torch in float64, within float32 rounding."""

from math import nan

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from swarmfit.backends import select_backend
from swarmfit.backends.interface import Batch, MLPSpec
from swarmfit.backends.losses import (
    BALANCED_CROSS_ENTROPY,
    LOSSES,
    compute_negative_expected_cost,
    make_cost_loss,
)
from swarmfit.backends.torch import TorchBackend
from swarmfit.config.rule import TOPOLOGIES
from swarmfit.data.batches import TrainingSet, TrialSubset
from swarmfit.models import ACTIVATIONS, FeedForward
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.losses import wrap_loss_function
from swarmfit.network.training import PSOTrainer
from swarmfit.swarm.loop import run_iterations

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LOSS_CASES = [*LOSSES, "balanced", "cost", "decision_rule", "function"]


def choose_option(generator, options):
    return options[generator.integers(len(options))]


def make_loss(loss_name, class_count, generator):
    """Return a loss and the number of outputs that it needs."""
    decision = torch.tensor(generator.random((2, class_count, class_count)))
    custom_losses = {
        "balanced": BALANCED_CROSS_ENTROPY,
        "cost": make_cost_loss(generator.normal(size=(class_count, class_count))),
        "decision_rule": LOSSES["f1_macro"].with_decision_rule(decision),
        "function": wrap_loss_function(lambda outputs, y: (outputs[:, -1] - y).abs().mean()),
    }
    loss = (LOSSES | custom_losses)[loss_name]
    return loss, 1 if loss.task == "regression" else class_count


def prepare_network(target, spec, loss, batch):
    batch = Batch(*target.move_tensors(*batch[:3]))
    return select_backend(batch.x).prepare_network(spec, loss, batch)


def check_losses(target, generator, loss_name, hidden, class_count, row_count, particle_count):
    loss, output_count = make_loss(loss_name, class_count, generator)
    feature_count, activation = hidden.pop(0), choose_option(generator, list(ACTIVATIONS))
    spec = MLPSpec((feature_count, *hidden, output_count), (activation,) * len(hidden))
    ensemble = Ensemble(FeedForward(feature_count, output_count, hidden, activation), 2)
    position = torch.stack(
        [ensemble.sample_initial_weights(generator, particle_count) for _ in range(2)]
    )
    position[1, -1, generator.integers(position.shape[2])] = nan
    scale = choose_option(generator, [1e-3, 1, 1, 30])
    x = torch.tensor(generator.normal(size=(2, row_count, feature_count)) * scale).float()
    y = torch.tensor(generator.integers(class_count, size=(2, row_count)))
    y = y * 4 if loss_name == "robust_error" else y
    weight = torch.tensor(generator.dirichlet(np.ones(row_count), 2)).float()
    weight[0, 1::3] = 0
    batch, decay = Batch(x, y if output_count > 1 else y.float(), weight), torch.tensor([0.01, 0])

    reference_batch = batch._replace(x=x.double(), weight=weight.double())
    reference = TorchBackend().prepare_network(spec, loss, reference_batch)
    expected = reference.compute_losses(position.double(), decay.double())
    outputs = reference.compute_outputs(position.double())
    network = prepare_network(target, spec, loss, batch)
    actual = network.compute_losses(*target.move_tensors(position, decay.double())).cpu()

    assert actual.isnan().nonzero().tolist() == [[1, particle_count - 1]]
    rounding = 4e-6 * max(1, scale)  # of an output, which sums terms as large as the inputs
    is_compared = expected == expected
    if loss.is_discrete:  # Rounding decides the class of a row whose best two scores nearly tie.
        scores = (
            outputs
            if loss.decision is None
            else compute_negative_expected_cost(outputs.softmax(2), loss.decision)
        )
        is_compared &= scores.topk(2, 2).values.diff(dim=2).abs().amin((2, 3)) > rounding
    rtol = 1e-5 + rounding * (loss_name == "poisson")  # exp makes an absolute error relative.
    assert_close(actual[is_compared], expected[is_compared], rtol=rtol, atol=rounding)
    return is_compared.double().mean()


@pytest.mark.parametrize("loss_name", LOSS_CASES)
@pytest.mark.parametrize("depth", [0, 1, 2, 3])
def test_losses(target, loss_name, depth):
    is_slow = target.is_interpreted and (depth, loss_name) != (1, "cross_entropy")
    compared_fractions = [
        check_losses(
            *(target, generator, loss_name, generator.integers(1, 20, depth + 1).tolist()),
            class_count=choose_option(generator, [2, 2, 3, 4, 7, 30]),
            row_count=generator.integers(1, 61),
            particle_count=generator.integers(2, 5 if is_slow else 50),
        )
        for generator in target.make_generators(15)
    ]
    assert np.mean(compared_fractions) > 0.6


@pytest.mark.parametrize(
    ("hidden", "class_count", "row_count"),
    [
        ([60, 20], 2, 145),
        ([300, 10], 2, 56),
        ([20, 128], 9, 300),
        ([70, 100, 30], 3, 70),
        ([3, 200, 5], 3, 9),
        ([2, 2], 2, 5000),
    ],
    ids=str,
)
def test_losses_of_larger_shapes(target, hidden, class_count, row_count):
    generator = np.random.default_rng(0)
    check_losses(target, generator, "cross_entropy", list(hidden), class_count, row_count, 3)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(target, name):
    magnitudes = np.r_[np.linspace(0, 12, 601), np.geomspace(1e-30, 1e30, 101)]
    x = torch.tensor(np.r_[magnitudes, -magnitudes, nan], dtype=torch.float32)[None]
    spec, batch = MLPSpec((1, 1, 1), (name,)), Batch(x[..., None], x, x)
    identity_weights = torch.tensor([[[1.0, 0, 1, 0]]], device=target.device)
    actual = prepare_network(target, spec, LOSSES["squared_error"], batch).compute_outputs(
        identity_weights
    )
    expected = ACTIVATIONS[name](x.double())
    assert_close(
        actual.cpu().double().view(1, -1), expected, rtol=1e-6, atol=1.2e-6, equal_nan=True
    )


@pytest.mark.parametrize("loss_name", LOSS_CASES)
@pytest.mark.parametrize("class_count", [2, 3])
def test_overflow_gives_nonfinite_loss(target, loss_name, class_count):
    loss, output_count = make_loss(loss_name, class_count, np.random.default_rng(0))
    spec = MLPSpec((2, 3, output_count), ("relu",))
    position = torch.linspace(1e17, 1e18, sum(spec.layer_sizes)).repeat(2, 1, 1)
    y = torch.arange(18).view(2, 9) % 2
    batch = Batch(
        torch.full((2, 9, 2), 1e18), y if output_count > 1 else y.float(), torch.ones(2, 9)
    )
    network = prepare_network(target, spec, loss, batch)
    assert (
        not network.compute_losses(*target.move_tensors(position, torch.zeros(2).double()))
        .isfinite()
        .any()
    )


def make_trainer(target, x, y, row_mask, class_count, hidden, loss, settings):
    samples = TrialSubset(*target.move_tensors(torch.tensor(x), torch.tensor(y)), row_mask)
    training_set = TrainingSet(
        samples, class_count, class_weight="balanced" if class_count else None
    )
    ensemble = Ensemble(FeedForward(x.shape[1], class_count or 1, hidden, "tanh"), len(row_mask))
    trainer = PSOTrainer(ensemble.to(target.device), training_set, loss, settings)
    trainer.select_hyperparameters()
    return trainer


@pytest.mark.parametrize("batch_size", [None, 1, 17])
@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_fused_iterations_equal_single_steps(target, topology, batch_size):
    """Rounding makes backends diverge, so fused and single steps use the same backend."""
    for generator in target.make_generators(5):
        loss, output_count = make_loss(
            choose_option(generator, LOSS_CASES[:-2]), generator.integers(2, 5), generator
        )
        class_count, x = 0 if output_count == 1 else output_count, generator.normal(size=(50, 3))
        y = np.arange(50) % class_count if class_count else generator.normal(size=50)
        settings = {
            "topology": topology,
            "inertia": choose_option(generator, [0.7, (0.4, 0.9)]),
            "schedule": choose_option(generator, ["random", "linear"]),
            "clamp": choose_option(generator, [None, (0.01, 1)]),
            "boundary": choose_option(generator, ["clip", "reflect"]),
            "memory": choose_option(generator, [False, True]),
            "particles": int(generator.integers(2, 8 if target.is_interpreted else 36)),
            "batch_size": batch_size,
            "bounds": (-1, 1),
            "iterations": 5,
            "warm_up": 0,
            "penalty": 0.3,
        }
        arguments = x, y, generator.random((2, 50)) < 0.7, class_count, [3], loss, settings
        fused, stepped = (make_trainer(target, *arguments) for _ in range(2))
        fused.run_iterations(1), fused.run_iterations(2), fused.run_iterations(2)

        def compute_losses(position, objective=stepped.objective, swarm=stepped.swarm):
            objective.network.load_batch(swarm.iteration)
            return objective.network.compute_losses(position, objective.decay)

        rescoring = bool(batch_size) and settings["memory"]
        run_iterations(stepped.swarm, compute_losses, 5, is_stale=True, reevaluate_bests=rescoring)
        tolerance = 0 if target.device.type == "cpu" and target.backend != "triton" else 1e-6
        assert_close(
            fused.swarm.state_dict(), stepped.swarm.state_dict(), rtol=tolerance, atol=tolerance
        )


@pytest.mark.parametrize("batch_size", [None, 300])
def test_result_is_independent_of_thread_and_trial_counts(target, batch_size):
    if target.backend == "torch":
        pytest.skip("torch's matrix products round differently for each batch size")
    generator = np.random.default_rng(0)
    x, row_mask = generator.normal(size=(600, 60)), generator.random((3, 600)) < 0.7
    hidden, thread_counts = ([150], (1, 2, 7)) if target.backend == "numba" else ([2], (1,))

    def train_swarm(trial_count, thread_count):
        torch.set_num_threads(thread_count)
        settings = {
            "batch_size": batch_size,
            "penalty": 0,
            "particles": 4 if target.is_interpreted else 32,
        }
        arguments = row_mask[:trial_count], 3, hidden, LOSSES["cross_entropy"], settings
        trainer = make_trainer(target, x, np.arange(600) % 3, *arguments)
        return trainer.run_iterations(4)[0], trainer.ensemble.weights[0]

    previous_thread_count = torch.get_num_threads()
    try:
        first, *other_results = (
            train_swarm(trial_count, thread_count)
            for trial_count in (1, 3)
            for thread_count in thread_counts
        )
    finally:
        torch.set_num_threads(previous_thread_count)
    assert_close(other_results, [first] * len(other_results), rtol=0, atol=0)
