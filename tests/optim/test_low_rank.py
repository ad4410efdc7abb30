"""`rule="low_rank"`: its evaluation against plain closure calls, and its use through `PSO`."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from swarmfit import PSO, InputError
from swarmfit.optim.evaluators import SequentialEvaluator
from swarmfit.optim.low_rank.swarm import LowRankSwarm
from swarmfit.optim.scoring import ClosureCache
from swarmfit.optim.vmap.rank_one import RankOneGraph, RankOneStack
from swarmfit.optim.vmap.tracer import Tracer

pytestmark = pytest.mark.filterwarnings("error::swarmfit.SwarmfitWarning")


class BinaryLinear(nn.Linear):
    def forward(self, x):
        return functional.linear(x, 0.3 * self.weight.sign(), self.bias)


class LanguageModel(nn.Module):
    """Its embedding is tied to its output layer."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(300, 6), nn.LayerNorm(6)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, tokens):
        hidden = self.norm(self.embedding(tokens).mean(1))
        return functional.linear(hidden, self.embedding.weight)[:, :3] * self.temperature


def create_mlp(*layers, width=5):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(True), *layers, nn.Linear(width, 3))


def create_convolution(layer, shape):
    return nn.Sequential(nn.Unflatten(1, shape), layer, nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))


MODELS = {
    "mlp": create_mlp,
    "large hidden layer": lambda: create_mlp(nn.Linear(150, 150), nn.Tanh(), width=150),
    "no bias": lambda: nn.Sequential(nn.Linear(8, 5, False), nn.Tanh(), nn.Linear(5, 3, False)),
    "binary weights": lambda: nn.Sequential(BinaryLinear(8, 16), nn.Tanh(), nn.Linear(16, 3)),
    "batch norm": lambda: create_mlp(nn.BatchNorm1d(5)),
    "conv1d": lambda: create_convolution(nn.Conv1d(2, 4, 2), (2, 4)),
    "conv2d": lambda: create_convolution(nn.Conv2d(1, 4, 2, padding=1), (1, 2, 4)),
    "grouped conv2d": lambda: create_convolution(nn.Conv2d(2, 4, 2, groups=2), (2, 2, 2)),
    "embedding": lambda: nn.Sequential(nn.Embedding(300, 4), nn.Flatten(), nn.Linear(32, 3)),
    "tied embedding": LanguageModel,
}


def create_problem(name="mlp", dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    x = torch.randn(48, 8, dtype=dtype)
    y = x[:, :3].argmax(1)
    x = (x > 0) + 2 * torch.arange(8) if "embedding" in name else x
    model, x, y = MODELS[name]().to(device, dtype), x.to(device), y.to(device)
    model(x)
    return model, lambda: functional.cross_entropy(model(x), y)


def train(model, closure, step_count=20, **settings):
    optimizer = PSO(model.parameters(), 16, rule="low_rank", **settings)
    for _ in range(step_count):
        optimizer.step(closure)
    return optimizer


def test_stack_holds_mirrored_rank_one_offsets():
    center, left, right = torch.ones(2, 2), torch.tensor([[1.0, 2]]), torch.tensor([[3.0, 0]])
    stack = RankOneStack(center, left, right, range(2))
    assert stack.materialize().tolist() == [[[4, 1], [7, 1]], [[-2, 1], [-5, 1]]]
    assert stack.compute_squared_norms().tolist() == pytest.approx([67, 31])
    stack[1:].write_particle(0, parameter := torch.empty(2, 2))
    assert parameter.tolist() == [[-2, 1], [-5, 1]]


@pytest.mark.parametrize("particles", [slice(3), slice(7, None), slice(1, 9, 3), slice(0, None, 7)])
def test_slice_of_a_stack_holds_the_same_particles(particles):
    stack = RankOneStack(torch.randn(3, 2, 2), torch.randn(5, 3), torch.randn(5, 4), range(10))
    assert stack[particles].materialize().equal(stack.materialize()[particles])


@torch.no_grad()
@pytest.mark.parametrize("is_guided", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_graph_equals_the_closure_on_each_particle(name, is_guided, device):
    model, closure = create_problem(name, torch.float64, device)
    parameters = [*model.parameters()]
    with Tracer(parameters, {}) as tracer:
        loss = closure()
    stacks = LowRankSwarm(parameters, 0).draw_particles(10, tracer.calls if is_guided else [])
    actual = RankOneGraph(parameters, tracer.calls, loss).compute_losses(stacks)
    assert_close(
        actual, SequentialEvaluator(closure, parameters, ClosureCache()).compute_losses(stacks)
    )
    assert len(actual.unique()) == 10


@pytest.mark.parametrize("name", MODELS)
def test_training_lowers_the_loss_and_returns_it(name, device):
    model, closure = create_problem(name, device=device)
    initial_loss = closure().item()
    loss = PSO(model.parameters(), 32, rule="low_rank", vectorise=True).step(closure, iterations=80)
    assert loss.item() == closure().item() < 0.8 * initial_loss


@pytest.mark.parametrize("settings", [{"vectorise": True}, {"workers": ThreadPoolExecutor(2)}])
def test_every_evaluator_gives_the_same_weights(settings):
    models = []
    for evaluator_settings in {}, settings:
        model, closure = create_problem(dtype=torch.float64)
        train(model, closure, **evaluator_settings)
        models.append(model.state_dict())
    assert_close(*models)
    assert not models[0]["0.weight"].equal(create_problem(dtype=torch.float64)[0][0].weight)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_resume_is_exact(is_pickled):
    expected, closure = create_problem()
    train(expected, closure, 30)
    model, closure = create_problem()
    optimizer = train(model, closure, 15)
    if is_pickled:
        parameters, optimizer = pickle.loads(pickle.dumps(([*model.parameters()], optimizer)))
        for (name, _), parameter in zip([*model.named_parameters()], parameters, strict=True):
            setattr(model.get_submodule(name[0]), name[2:], parameter)
    else:
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer = PSO(model.parameters())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for _ in range(15):
        optimizer.step(closure)
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_unused_embedding_rows_and_frozen_parameters_do_not_move():
    model, closure = create_problem("embedding")
    model[2].bias.requires_grad_(False)
    initial = copy.deepcopy(model)
    train(model, closure)
    assert model[0].weight[16:].equal(initial[0].weight[16:]) and model[2].bias.equal(
        initial[2].bias
    )
    assert (model[0].weight[:16] != initial[0].weight[:16]).all()


def test_buffers_are_updated_once_per_step():
    model, closure = create_problem("batch norm")
    train(model, closure, 12, vectorise=True)
    assert model[2].num_batches_tracked == 1 + 12


def test_exception_restores_the_weights():
    model, closure = create_problem()
    optimizer, calls = train(model, closure), iter(range(8))
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(StopIteration):
        optimizer.step(lambda: (next(calls), closure())[1])
    assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_maximize_weight_decay_and_external_changes_apply():
    model, closure = create_problem()
    initial_loss = closure().item()
    train(model, closure, 40, maximize=True)
    assert closure() > 1.1 * initial_loss
    optimizer, initial_norm = train(model, closure, 1, weight_decay=10), model[0].weight.norm()
    optimizer.step(closure, iterations=100)
    assert model[0].weight.norm() < 0.8 * initial_norm
    model[0].weight.data += 100
    optimizer.step(closure)
    assert model[0].weight.mean() > 90


def test_half_precision_parameters_train():
    model, closure = create_problem(dtype=torch.bfloat16)
    initial_loss = closure().item()
    train(model, closure, 100, vectorise=True)
    assert closure() < 0.9 * initial_loss


@pytest.mark.parametrize(
    ("shape", "settings", "expected"),
    [
        ((80, 80), {}, "low_rank"),
        ((40, 40), {}, "elite"),
        ((6400,), {}, "elite"),
        ((80, 80), {"bounds": (-9, 9)}, "elite"),
        ((80, 80), {"inertia": 0.5}, "classic"),
    ],
)
def test_auto_selects_low_rank_for_large_matrices(shape, settings, expected):
    optimizer = PSO([weight := nn.Parameter(torch.randn(shape))], 4, **settings)
    optimizer.step(lambda: weight.square().sum())
    assert optimizer.rules == [expected]


def test_unsupported_settings_and_losses_raise():
    model, closure = create_problem()
    with pytest.raises(InputError, match="requires bounds=None"):
        train(model, closure, bounds=(-1, 1))
    with pytest.raises(InputError, match="NaN or infinite for every particle"):
        train(model, lambda: closure() * torch.nan)
    groups = [{"params": model[0].parameters(), "rule": "elite"}, {"params": model[2].parameters()}]
    with pytest.raises(InputError, match="must apply to every parameter group"):
        PSO(groups, rule="low_rank").step(closure)
