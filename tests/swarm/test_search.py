"""Stopping and resuming a search, built-in and user-defined rules, and benchmark problems."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from scipy.optimize import Bounds
from torch import nn

from swarmfit import PSO, InputError, Search, SwarmfitWarning, minimize
from swarmfit.sklearn import PSOClassifier

BOUNDS = np.full(4, -5.0), np.full(4, 5.0)


class Quantum:
    def move(self, swarm):
        mixing_weight, uniform = swarm.uniforms()
        local_attractor = swarm.attractor().lerp(swarm.best_position, mixing_weight)
        width = (swarm.best_position.mean(1, keepdim=True) - swarm.position).abs()
        return local_attractor + 0.75 * width * (1 - uniform).log() * swarm.normals().sign()


parametrize_rules = pytest.mark.parametrize(
    "rule", ["classic", "elite", "noisy", "adaptive", Quantum]
)


def compute_sphere(x):
    return ((x - 1) ** 2).sum(-1)


@parametrize_rules
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_every_rule_converges_at_any_scale(rule, scale):
    result = minimize(
        lambda x: compute_sphere(x / scale),
        (-5 * scale, 5 * scale),
        dims=4,
        rule=rule,
        iterations=300,
    )
    assert result.loss < 1e-2
    x = torch.full((4,), -scale, requires_grad=True)
    assert (
        PSO([x], rule=rule, vectorise=True).step(lambda: compute_sphere(x / scale), iterations=600)
        < 0.3
    )


@parametrize_rules
def test_every_rule_trains_an_estimator(rule):
    x = np.random.default_rng(0).normal(size=(80, 2))
    classifier = PSOClassifier(4, rule=rule, max_iter=200, penalty=0.01, random_state=0)
    assert classifier.fit(x, x.sum(1) > 0).score(x, x.sum(1) > 0) > 0.95


def test_default_rule_solves_rotated_ill_conditioned_problem_unlike_classic():
    transform = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0] * np.logspace(0, 3, 4)
    run_search = partial(
        minimize, lambda x: np.square((x - 1) @ transform).sum(1), BOUNDS, evaluations=8000
    )
    assert run_search().loss < 1e-10 and run_search(rule="classic").loss > 1e-4


@parametrize_rules
def test_ask_tell_resumes_exactly_and_equals_minimize(rule):
    settings = {"rule": rule, "trials": 2, "iterations": 25}
    search = Search(BOUNDS, **settings)
    for _ in range(12):
        search.tell(compute_sphere(search.ask()))
    pending, buffer = search.ask(), io.BytesIO()
    torch.save(search.state_dict(), buffer)
    state = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    (search := Search(BOUNDS, seed=None, **settings)).load_state_dict(state)
    assert (search.ask() == pending).all()
    resumed, uninterrupted = (
        minimize(compute_sphere, BOUNDS, **settings, state=initial_state)
        for initial_state in (state, None)
    )
    assert (
        resumed.history == uninterrupted.history
    ).all() and uninterrupted.stopped == "iterations"


def test_budget_target_patience_and_callback_stop_a_search():
    batch_sizes = []
    budget_result = minimize(
        lambda x: batch_sizes.append(len(x)) or compute_sphere(x),
        BOUNDS,
        evaluations=333,
        particles=10,
    )
    assert (budget_result.stopped, budget_result.evaluations, sum(batch_sizes)) == (
        "evaluations",
        330,
        330,
    )
    target_result = minimize(compute_sphere, BOUNDS, target=1e-3, trials=3)
    assert (
        target_result.stopped == "target"
        and target_result.history[:, -2].max() > 1e-3 >= target_result.losses.max()
    )
    assert target_result.losses[0] == minimize(compute_sphere, BOUNDS, target=1e-3).loss
    patience_result = minimize(lambda x: 0 * compute_sphere(x), BOUNDS, patience=7, progress=True)
    assert (patience_result.stopped, patience_result.history.shape) == ("patience", (1, 8))
    callback_result = minimize(
        compute_sphere, BOUNDS, particles=10, callback=lambda result: result.evaluations >= 30
    )
    assert (callback_result.stopped, callback_result.evaluations) == ("callback", 30)


def test_keyboard_interrupt_returns_resumable_best_result():
    losses = []

    def interrupt_sixth_call(x):
        if len(losses) == 5:
            raise KeyboardInterrupt
        losses.append(compute_sphere(x))
        return losses[-1]

    with pytest.warns(SwarmfitWarning, match="interrupted"):
        result = minimize(interrupt_sixth_call, BOUNDS, iterations=9)
    assert (result.stopped, result.loss) == ("interrupted", np.min(losses))
    assert (
        minimize(compute_sphere, BOUNDS, iterations=9, state=result.state).loss
        == minimize(compute_sphere, BOUNDS, iterations=9).loss
    )


@pytest.mark.parametrize(
    "bounds",
    [
        [(-5, 5), (-5, 5)],
        [(0, 2), (0, 5)],
        [(-5, 5)] * 3,
        Bounds([0, 0], [2, 3]),
        np.array([[0, 2]] * 3),
    ],
)
def test_scipy_bounds_formats_are_accepted(bounds):
    assert minimize(compute_sphere, bounds, iterations=100).loss < 1e-8


def test_unbatched_function_with_args_x0_and_maximize():
    result = minimize(
        lambda x, peak: peak - np.hypot(x[0] - 40, x[1]),
        x0=[1, 1],
        args=[7],
        batched=False,
        maximize=True,
        target=6.999,
    )
    assert 6.999 <= result.loss <= 7 and result.position == pytest.approx([40, 0], abs=1e-3)
    assert minimize(compute_sphere, BOUNDS, x0=np.ones(4), iterations=1).loss == 0


def test_pressure_vessel_optimum_with_integers_and_constraints():
    """Sandgren (1990). The two thicknesses are integer multiples of 1/16 of an inch."""

    def compute_cost(x):
        (shell, head), (radius, length) = x.T[:2] / 16, x.T[2:]
        material = 0.6224 * shell * radius * length + 1.7781 * head * radius**2
        return material + 3.1661 * shell**2 * length + 19.84 * shell**2 * radius

    constraints = [
        lambda x: np.array([0.0193, 0.00954]) * x[:, 2:3] - x[:, :2] / 16,
        lambda x: 1 - np.pi * x[:, 2] ** 2 * (x[:, 3] + 4 / 3 * x[:, 2]) / 1_296_000,
    ]
    bounds = [(1, 99), (1, 99), (10, 200), (10, 200)]
    solve = partial(minimize, compute_cost, bounds, integer=[0, 1], constraints=constraints)
    optimum = 6059.714
    target = optimum * 1.001

    result = solve(trials=40)
    assert result.position[:2].tolist() == [13, 7]
    assert result.loss == pytest.approx(optimum, rel=1e-6)
    assert np.isfinite(result.losses).all()
    # Within the default 1,000 iterations, 335 of 400 trials reach the target; most others are at
    # the local minimum 6090.5. Rounding decides which, so the count is binomial across processors,
    # and this threshold is about four standard deviations below its mean.
    assert np.mean(result.losses < target) > 0.6

    # Restarts escape the local minima: all 400 trials reach the target within 5,000 iterations.
    result = solve(trials=40, state=result.state, iterations=20_000, target=target)
    assert result.stopped == "target" and (result.losses <= target).all()


@pytest.mark.parametrize("log", [False, True])
def test_nist_mgh10_matches_certified_fit(log):
    """Meyer's thermistor data, and NIST's certified fit."""
    resistance = [
        34780,
        28610,
        23650,
        19630,
        16370,
        13720,
        11540,
        9744,
        8261,
        7030,
        6005,
        5147,
        4427,
        3820,
        3307,
        2872,
    ]

    def compute_squared_error(b):
        with np.errstate(over="ignore"):
            predicted = b[:, :1] * np.exp(b[:, 1:2] / (np.arange(50, 130, 5) + b[:, 2:]))
            return np.square(predicted - resistance).sum(1)

    result = minimize(compute_squared_error, [(1e-4, 10), (100, 1e5), (10, 1e4)], log=log)
    assert result.loss == pytest.approx(87.945855171, rel=1e-6)
    assert result.position == pytest.approx([5.6096364710e-3, 6181.3463463, 345.22363462], rel=1e-3)


@pytest.mark.parametrize("worker_type", ["joblib", "executor"])
def test_workers_give_the_serial_result(worker_type):
    def run_searches(workers):
        torch.manual_seed(0)
        model, x = (
            nn.Sequential(nn.Linear(3, 1), nn.Dropout(0.3 * (worker_type == "joblib"))),
            torch.randn(9, 3),
        )
        optimizer = PSO(model.parameters(), 5, workers=workers)
        losses = [optimizer.step(lambda: model(x).square().sum()).item() for _ in range(3)]
        results = (
            minimize(
                lambda x: ((x - 1) ** 2).sum(-1),
                BOUNDS,
                iterations=3,
                batched=batched,
                workers=workers,
            )
            for batched in (True, False)
        )
        return losses, [result.loss for result in results]

    with ThreadPoolExecutor(2) as executor:
        assert run_searches(2 if worker_type == "joblib" else executor) == run_searches(None)


def test_workers_reject_closure_over_global_parameters(tmp_path, monkeypatch):
    code = "import torch\nx = torch.ones(2, requires_grad=True)\ndef loss(): return x.sum()"
    Path(tmp_path, "with_global.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    import with_global

    with ThreadPoolExecutor(2) as executor, pytest.raises(InputError, match="partial"):
        PSO([with_global.x], workers=executor).step(with_global.loss)


@pytest.mark.parametrize("rule", ["auto", "classic", "elite"])
def test_optimizer_moves_from_tiny_weights_and_plateaus(rule):
    scalar = nn.Parameter(torch.tensor(1e-8))
    PSO([scalar], rule=rule, seed=None).step(lambda: (scalar - 1).square(), iterations=400)
    assert scalar.item() == pytest.approx(1, abs=0.01)
    threshold, values = nn.Parameter(torch.tensor(0.5)), torch.arange(40.5, 100)
    optimizer = PSO([threshold], rule=rule, bounds=(0, 100), maximize=True)
    assert (
        optimizer.step(lambda: ((values > threshold) == (values > 62)).sum(), iterations=100) == 60
    )


def test_auto_rule_depends_on_dimension_count_and_loss_changes():
    small_parameter, large_parameter = (
        torch.ones(5, requires_grad=True),
        torch.ones(500, requires_grad=True),
    )

    def get_rules(x, is_noisy=False, **settings):
        optimizer = PSO([x], 4, **settings)
        for step in range(4):
            optimizer.step(lambda offset=step * is_noisy: x.square().sum() + offset)
        return optimizer.rules

    assert get_rules(small_parameter) + get_rules(large_parameter) + get_rules(
        large_parameter, True
    ) == ["adaptive", "elite", "noisy"]
    assert get_rules(small_parameter, inertia=0.5) == ["classic"]
    with pytest.raises(InputError, match="Did you mean vectorise"):
        PSO([small_parameter], vectorize=True)


def test_untraced_loss_term_triggers_sequential_fallback(call_untraced):
    x, weight = torch.ones(6, requires_grad=True), torch.zeros(())
    penalty, optimizer = (
        partial(call_untraced, lambda values: values.square().sum()),
        PSO([x], vectorise=True),
    )

    def run_steps():
        return [
            optimizer.step(lambda: (x - 6).square().sum() + weight * penalty(x)) for _ in range(80)
        ]

    assert run_steps()[-1] < 0.01
    weight += 5
    with pytest.warns(SwarmfitWarning, match="one by one"):
        assert run_steps()[-1] == pytest.approx(180, rel=0.01)


def test_mini_batches_train_a_network_and_improve_a_trained_one():
    torch.manual_seed(0)
    x, model = torch.randn(2000, 30), nn.Linear(30, 5)
    y = x[:, :5].argmax(1)
    for min_accuracy in (0.9, 0.92):
        optimizer = PSO(model.parameters(), vectorise=True)
        for indices in torch.randint(2000, (300, 64)):
            optimizer.step(
                lambda indices=indices: nn.functional.cross_entropy(model(x[indices]), y[indices])
            )
        assert (model(x).argmax(1) == y).float().mean() > min_accuracy


@pytest.mark.parametrize("seed", range(3))
def test_cartpole_is_solved(seed):
    torch.manual_seed(seed)
    policy, environment = nn.Linear(4, 2), gymnasium.make("CartPole-v1")

    def run_episode():
        state, step_count, is_done = environment.reset(seed=seed)[0], 0, False
        while not is_done:
            state, _, *done_flags, _ = environment.step(
                int(policy(torch.from_numpy(state)).argmax())
            )
            step_count, is_done = step_count + 1, any(done_flags)
        return step_count

    optimizer = PSO(policy.parameters(), seed=seed, maximize=True)
    assert any(optimizer.step(run_episode) == 500 for _ in range(30))
