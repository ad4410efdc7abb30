"""How well `minimize` and `PSO` search with their defaults, beside pycma with restarts."""

from functools import partial
from itertools import product
from time import sleep

import cma
import gymnasium
import ioh
import numpy as np
import torch
from runs import BUILTIN_DATASETS, run_training
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from timing import print_header, print_row, print_speedups, run_benchmarks, time_candidates
from torch import nn
from torch.nn.functional import cross_entropy

from swarmfit import PSO, minimize
from swarmfit.data.builtin import read_builtin_dataset


def run_swarmfit(function, dims, budget, target, seed, **settings):
    bounds = np.full(dims, -5.0), np.full(dims, 5.0)
    return minimize(function, bounds, evaluations=budget, target=target, seed=seed, **settings).loss


def run_pycma(function, dims, budget, target, seed):
    """IPOP: each restart has twice the population."""
    random, population_size, best_loss = (
        np.random.default_rng(seed),
        4 + int(3 * np.log(dims)),
        np.inf,
    )
    while True:
        options = {
            "seed": 1 + seed + budget,
            "verbose": -9,
            "popsize": population_size,
            "tolfun": 1e-9,
        }
        search = cma.CMAEvolutionStrategy(random.uniform(-4, 4, dims), 2, options)
        while not search.stop():
            losses = function(points := search.ask())
            best_loss, budget = min(best_loss, *losses[:budget]), budget - population_size
            if budget <= 0 or best_loss <= target:
                return best_loss
            search.tell(points, losses)
        population_size *= 2


def benchmark_bbob(options):
    """BBOB's 24 functions: the mean share of the decades from 1e2 to 1e-8 that a run descends"""

    def compute_score(method, dims):
        gaps = []
        # The defaults were chosen on instances 1 to 6.
        for function_id, instance in product(range(1, 25), range(11, 11 + options.instances)):
            problem = ioh.get_problem(function_id, instance, dims)
            best = problem.optimum.y
            gaps.append(method(problem, dims, options.budget * dims, best + 1e-8, instance) - best)
        return np.clip((2 - np.log10(np.maximum(gaps, 1e-8))) / 10, 0, 1).mean()

    methods = {
        "swarmfit": run_swarmfit,
        "`classic`": partial(run_swarmfit, rule="classic"),
        "pycma": run_pycma,
    }
    for method in list(methods.values())[:2]:  # Load the kernels.
        method(lambda x: x.sum(1), 2, 200, None, 0)
    print_header("Dimensions", *methods, "pycma's time ÷ ours")
    for dims in map(int, options.dims.split(",")):
        candidates = {
            name: partial(compute_score, method, dims) for name, method in methods.items()
        }
        seconds, scores = time_candidates(candidates, round_count=1, warmup_count=0)
        ratio = seconds["pycma"] / seconds["swarmfit"]
        print_row(dims, *(f"{rounds[0]:.3f}" for rounds in scores.values()), f"{ratio:.1f}")


def compute_test_accuracy(model, x, y, seed, batches, **settings):
    """Train on `batches(row_count)`, pairs of row indices and iterations, and score test rows."""
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.3, stratify=y, random_state=seed)
    optimizer = PSO(model.parameters(), seed=seed, vectorise=True, **settings)
    for rows, iterations in batches(len(x)):
        optimizer.step(lambda r=rows: cross_entropy(model(x[r]), y[r]), iterations=iterations)
    return (model(x_test).argmax(1) == y_test).float().mean().item()


def benchmark_digits(options):
    """Held-out accuracy on digits, after 600 batches of 64"""
    x, y = load_digits(return_X_y=True)
    x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
    models = {
        "64-16-10": lambda: [nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)],
        "Convolutional": lambda: [
            *(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3, padding=1), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 10)),
        ],
    }

    def draw_batches(row_count):
        return ((indices, 1) for indices in torch.randint(row_count, (600, 64)))

    for name, layers in models.items():
        torch.manual_seed(0)
        seeds = range(options.seeds // 4)
        scores = [
            compute_test_accuracy(nn.Sequential(*layers()), x, y, s, draw_batches) for s in seeds
        ]
        print(f"{name}: {np.mean(scores):.1%}", flush=True)


def benchmark_full_batch(options):
    """Held-out accuracy of 1,000 iterations of `PSO` on a full batch, beside the command line's"""

    def compute_mean_accuracy(name, **settings):
        table, scores = read_builtin_dataset(name), []
        x, y = torch.tensor(table.x, dtype=torch.float32), torch.tensor(table.y)
        x = ((x - x.nanmean(0)) / x.nan_to_num().std(0)).nan_to_num()
        torch.manual_seed(0)
        for seed in range(options.seeds):
            layers = nn.Linear(x.shape[1], 20), nn.ReLU(), nn.Linear(20, int(y.max()) + 1)
            model, full_batches = nn.Sequential(*layers), [(slice(None), 1000)]
            scores.append(
                compute_test_accuracy(
                    model, x, y, seed, lambda _, weights=full_batches: weights, **settings
                )
            )
        return np.mean(scores)

    print_header("Set", "`PSO`", "`weight_decay=0.01`", "Command line")
    for name in BUILTIN_DATASETS:
        run = run_training(f"dataset={name}", f"trials={options.seeds}")
        accuracies = (
            compute_mean_accuracy(name),
            compute_mean_accuracy(name, weight_decay=0.01),
            np.mean(run.metrics["accuracy"]),
        )
        print_row(name, *(f"{accuracy:.1%}" for accuracy in accuracies))


def run_episode(environment, policy, seed):
    state, total, is_done = environment.reset(seed=seed)[0], 0, False
    while not is_done:
        state, reward, *end_flags, _ = environment.step(policy(state))
        total, is_done = total + reward, any(end_flags)
    return total


def benchmark_control(options):
    """Policies: CartPole by `PSO`, and Pendulum by `minimize` beside pycma at 1,000 evaluations"""

    def is_solved(seed):
        torch.manual_seed(seed)
        layer, environment = nn.Linear(4, 2), gymnasium.make("CartPole-v1")
        reward = partial(
            run_episode, environment, lambda s: int(layer(torch.from_numpy(s)).argmax()), seed
        )
        optimizer = PSO(layer.parameters(), seed=seed, maximize=True)
        return any(optimizer.step(reward) == 500 for _ in range(30))

    print(
        f"CartPole: {sum(map(is_solved, range(options.seeds)))} of {options.seeds} seeds solve it"
    )
    environment = gymnasium.make("Pendulum-v1")

    def compute_cost(weights):
        def select_action(state):
            return 2 * np.tanh(
                np.tanh(weights[:12].reshape(4, 3) @ state + weights[12:16]) @ weights[16:, None]
            )

        return -np.mean([run_episode(environment, select_action, seed) for seed in range(2)])

    for name, method in {"swarmfit": run_swarmfit, "pycma": run_pycma}.items():
        costs = [
            method(lambda points: [*map(compute_cost, points)], 20, 1000, -1, seed)
            for seed in range(3)
        ]
        print(f"Pendulum, {name}: a cost of {np.mean(costs):.0f}", flush=True)


def evaluate_slowly(x):
    sleep(0.05)
    return x.sum()


def benchmark_workers(_):
    """Two workers beside one, on a function that takes 50 ms"""
    search = partial(
        minimize, evaluate_slowly, (-1, 1), dims=3, batched=False, particles=20, iterations=3
    )
    candidates = {"Two": partial(search, workers=2), "One": search}
    print_speedups([("80 points", time_candidates(candidates, round_count=1).seconds)])


if __name__ == "__main__":
    benchmarks = (
        benchmark_bbob,
        benchmark_digits,
        benchmark_full_batch,
        benchmark_control,
        benchmark_workers,
    )
    run_benchmarks(__doc__, *benchmarks, dims="2,5,10,20", instances=3, budget=2000, seeds=20)
