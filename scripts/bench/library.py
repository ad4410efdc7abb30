"""Time the optimizer, the minimiser and the estimators beside their peers, in one run.

Data is random, since only shapes matter here. Candidates run in interleaved rounds, and each one's
median round counts. Peers come from the `peers` extra; EvoX is timed both compiled and not.
"""

import contextlib
import tempfile
import warnings
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from networks import compute_error_rate
from timing import print_speedups, run_benchmarks, time_candidates
from torch import nn
from torch.nn import functional

import swarmfit

PARTICLE_COUNT = 100
COEFFICIENTS = (0.7298, 1.49618, 1.49618)  # inertia, cognitive, social
NETWORKS = [  # rows, features, hidden units, classes, activation
    (105, 4, [20], 3, nn.Tanh),
    (672, 5, [20], 2, nn.Tanh),
    (145, 60, [20], 2, nn.Tanh),
    (256, 30, [32], 3, nn.ReLU),
    (512, 16, [64, 32], 10, nn.ReLU),
]


def time_steps(candidates):
    return time_candidates(candidates, round_count=5, warmup_count=3).seconds


def generate_networks():
    torch.manual_seed(0)
    for row_count, feature_count, hidden, class_count, activation in NETWORKS:
        layers = []
        for input_count, output_count in zip(
            [feature_count, *hidden], [*hidden, class_count], strict=True
        ):
            layers += [nn.Linear(input_count, output_count), activation()]
        widths = "-".join(map(str, [feature_count, *hidden, class_count]))
        case = f"{row_count} rows, {widths}, {activation.__name__}"
        x, y = torch.randn(row_count, feature_count), torch.randint(class_count, (row_count,))
        yield case, nn.Sequential(*layers[:-1]), x, y


def prepare_swarmfit(
    model, x, y, loss=functional.cross_entropy, iterations=1, rule="classic", **settings
):
    """Return a step function. The peers implement only the classic rule, so it is the default."""
    model = deepcopy(model)
    optimizer = swarmfit.PSO(model.parameters(), PARTICLE_COUNT, rule=rule, **settings)
    return partial(optimizer.step, lambda: loss(model(x), y), iterations=iterations)


def prepare_torch_pso(model, x, y):
    from torch_pso import ParticleSwarmOptimizer

    model = deepcopy(model)
    optimizer = ParticleSwarmOptimizer(model.parameters(), *COEFFICIENTS, PARTICLE_COUNT, 1, -1)
    return torch.no_grad()(partial(optimizer.step, lambda: functional.cross_entropy(model(x), y)))


def prepare_swarmtorch(model, x, y, loss):
    from swarmtorch import PSO

    model = deepcopy(model)
    optimizer = PSO(model.parameters(), PARTICLE_COUNT, *COEFFICIENTS)
    optimizer.set_functional_closure(model, lambda forward: loss(forward(x), y))
    return optimizer.step


def prepare_evox(model, x, y, loss, compiled):
    from evox.algorithms import PSO
    from evox.core import Problem, compile
    from evox.utils import ParamsAndVector
    from evox.workflows import StdWorkflow

    model = deepcopy(model).requires_grad_(False)

    def compute_loss(weights):
        return loss(torch.func.functional_call(model, weights, x), y)

    class Training(Problem):
        def evaluate(self, population):
            return torch.vmap(compute_loss)(population)

    limit = torch.ones(sum(parameter.numel() for parameter in model.parameters()))
    swarm = PSO(PARTICLE_COUNT, -limit, limit, *COEFFICIENTS)
    workflow = StdWorkflow(swarm, Training(), solution_transform=ParamsAndVector(model))
    workflow.init_step()
    torch.compiler.reset()  # Otherwise later shapes get slower, dynamic-shape code.
    return torch.no_grad()(compile(workflow.step) if compiled else workflow.step)


def time_vectorised_steps(model, x, y, loss=functional.cross_entropy):
    times = time_steps(
        {
            "swarmfit": prepare_swarmfit(model, x, y, loss, vectorise=True),
            "default rule": prepare_swarmfit(model, x, y, loss, rule="auto", vectorise=True),
            "10 at a time": prepare_swarmfit(model, x, y, loss, iterations=10, vectorise=True),
            "swarmtorch": prepare_swarmtorch(model, x, y, loss),
            "EvoX": prepare_evox(model, x, y, loss, compiled=False),
            "EvoX, compiled": prepare_evox(model, x, y, loss, compiled=True),
        }
    )
    times["10 at a time"] /= 10
    return times


def benchmark_closure(_):
    """A step with a plain closure"""
    cases = (
        (
            case,
            time_steps(
                {"swarmfit": prepare_swarmfit(*problem), "torch-pso": prepare_torch_pso(*problem)}
            ),
        )
        for case, *problem in generate_networks()
    )
    print_speedups(cases)


def benchmark_mlp(_):
    """A vectorised iteration of a fully connected network"""

    def time_cases():
        problems = list(generate_networks())
        for case, *problem in problems:
            yield case, time_vectorised_steps(*problem)
        case, *problem = problems[3]
        yield f"{case}, error rate", time_vectorised_steps(*problem, compute_error_rate)

    print_speedups(time_cases(), swarmfit_count=3)


def benchmark_conv(_):
    """A vectorised iteration of a convolutional network"""

    def time_cases():
        for row_count, image_size, channel_count in ((128, 8, 4), (32, 28, 8)):
            model = nn.Sequential(
                *(nn.Conv2d(1, channel_count, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
                *(
                    nn.Conv2d(channel_count, 2 * channel_count, 3, padding=1),
                    nn.ReLU(),
                    nn.MaxPool2d(2),
                ),
                *(nn.Flatten(), nn.Linear(2 * channel_count * (image_size // 4) ** 2, 10)),
            )
            x, y = (
                torch.randn(row_count, 1, image_size, image_size),
                torch.randint(10, (row_count,)),
            )
            case = f"{row_count} images of {image_size}×{image_size}, "
            case += f"{channel_count} and {2 * channel_count} channels"
            yield case, time_vectorised_steps(model, x, y)

    print_speedups(time_cases(), swarmfit_count=3)


def sphere(x):
    return (x * x).sum(1)


def rosenbrock(x):
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)


def benchmark_minimize(_):
    """100 iterations of 50 particles, by the classic rule"""
    iterations, particles = 100, 50

    def run_pyswarms(function, bounds, trial_count):
        options = dict(zip(("w", "c1", "c2"), COEFFICIENTS, strict=True))
        for _ in range(trial_count):  # `nearest` is its fastest boundary handler.
            swarm = GlobalBestPSO(particles, len(bounds[0]), options, bounds, "nearest")
            swarm.optimize(function, iterations, verbose=False)

    def time_cases():
        for trial_count, dim_count in ((1, 5), (1, 1000), (50, 30)):
            bounds = (np.full(dim_count, -5.0), np.full(dim_count, 5.0))
            run = partial(
                swarmfit.minimize,
                rule="classic",
                trials=trial_count,
                particles=particles,
                iterations=iterations,
            )
            for function in (sphere, rosenbrock):
                for kind, typed_bounds in (
                    ("numpy", bounds),
                    ("torch", [side.tolist() for side in bounds]),
                ):
                    candidates = {
                        "swarmfit": partial(run, function, typed_bounds),
                        "pyswarms": partial(run_pyswarms, function, bounds, trial_count),
                    }
                    yield (
                        f"{trial_count} × {dim_count} dimensions, {function.__name__}, {kind}",
                        time_candidates(candidates).seconds,
                    )

    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
    ):  # for its log file
        from pyswarms.single import GlobalBestPSO

        print_speedups(time_cases())


def benchmark_estimators(_):
    """The estimators beside scikit-learn's, to fit and predict with default settings"""
    from sklearn import cluster, datasets, neural_network

    from swarmfit import sklearn

    def time_cases():
        for row_count, feature_count in (300, 6), (3_000, 25), (100_000, 16):
            x, _ = datasets.make_blobs(
                row_count, feature_count, centers=9, cluster_std=6, random_state=1
            )
            x, y = (x - x.mean(0)) / x.std(0), np.sin(x[:, 0] / 8) + x[:, 1] * x[:, 2] / 64
            network = {"hidden_layer_sizes": (20,), "max_iter": 1000, "random_state": 0}
            pairs = [
                (sklearn.KMeans(9, random_state=0), cluster.KMeans(9, random_state=0), None),
                (sklearn.PSOClassifier(), neural_network.MLPClassifier(**network), y > 0),
                (sklearn.PSORegressor(), neural_network.MLPRegressor(**network), y),
            ]
            for estimator, peer, target in pairs:
                candidates = {
                    name: lambda model=model, x=x, y=target: model.fit(x, y).predict(x)
                    for name, model in {"swarmfit": estimator, "scikit-learn": peer}.items()
                }
                yield (
                    f"{type(estimator).__name__}, {row_count:,} × {feature_count}",
                    time_candidates(candidates).seconds,
                )

    with warnings.catch_warnings(action="ignore"):
        print_speedups(time_cases())


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        benchmark_closure,
        benchmark_mlp,
        benchmark_conv,
        benchmark_minimize,
        benchmark_estimators,
    )
