"""Time swarm training of networks beside evosax, EvoX and swarmtorch, in one run.

Every candidate has the same network, rows and 100 particles, and the global topology. Ours is a run
of the command line, with its config, splits, Trainer, TensorBoard, checkpoint and scoring all
counted. The peers are timed warm, on iterations alone, and each counts with its fastest variant:
for evosax, trials by `vmap` or by `lax.map`, and rows on the first or the last axis. Candidates run
in interleaved rounds, and the median round counts.
"""

import tempfile
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import jax
import numpy as np
import torch
from evosax_peer import compile_evosax
from library import prepare_evox, prepare_swarmtorch
from runs import BUILTIN_DATASETS, OTHER_TABLES, run_training
from timing import print_speedups, run_benchmarks, time_candidates
from torch import nn

TRIAL_COUNT = 20
PEER_ITERATIONS = 20


def select_fastest(variants):
    seconds = time_candidates(dict(enumerate(variants)), round_count=1, warmup_count=2).seconds
    return variants[min(seconds, key=seconds.get)]


def run_steps(step, step_count=20):
    """Run a torch peer's `step` repeatedly, and synchronize with the GPU."""
    for _ in range(step_count):
        step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def time_case(case, data, hidden, options):
    jax.config.update("jax_platforms", options.device)
    overrides = [
        *data,
        "protocol=paper",
        f"model.hidden={hidden}".replace(" ", ""),
        f"trials={TRIAL_COUNT}",
    ]
    overrides += [f"model.activation={options.activation}", f"trainer.accelerator={options.device}"]
    results = run_training(*overrides, "pso.iterations=1")
    row_count, widths = results.split["train"], [results.features, *hidden, len(results.classes)]

    activation = {"tanh": nn.Tanh, "relu": nn.ReLU}[options.activation]
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    with torch.device(options.device):
        model = nn.Sequential(*layers[:-1]).to(options.device)
        problem = (
            model,
            torch.randn(row_count, widths[0]),
            torch.randint(widths[-1], (row_count,)),
        )
        problem += (nn.functional.cross_entropy,)
        torch_peers = {
            "EvoX": [prepare_evox(*problem, compiled=compiled) for compiled in (False, True)],
            "swarmtorch": [prepare_swarmtorch(*problem)],
        }
    variants = product(("vmap", "map"), (False, True))
    variants = [
        compile_evosax(
            TRIAL_COUNT, row_count, widths, options.activation, PEER_ITERATIONS, *variant
        )
        for variant in variants
    ]
    candidates = {
        "swarmfit": partial(run_training, *overrides, f"pso.iterations={options.iterations}"),
        "evosax": select_fastest(variants),
        **{
            name: select_fastest([partial(run_steps, s) for s in steps])
            for name, steps in torch_peers.items()
        },
    }
    if options.rule:
        candidates["swarmfit"] = partial(candidates["swarmfit"], f"pso.rule={options.rule}")
    counts = TRIAL_COUNT * options.iterations, TRIAL_COUNT * PEER_ITERATIONS, 20, 20
    seconds = time_candidates(candidates, options.rounds, warmup_count=0).seconds
    return case, {name: seconds[name] / n for name, n in zip(seconds, counts, strict=True)}


class Quantum:
    """The manual's example of a user's rule, for `--rule __main__.Quantum`."""

    def move(self, swarm):
        mixing_weight, uniform = swarm.uniforms()
        center = swarm.attractor().lerp(swarm.best_position, mixing_weight)
        width = (swarm.best_position.mean(1, keepdim=True) - swarm.position).abs()
        return center + 0.75 * width * (1 - uniform).log() * (swarm.uniforms()[0] - 0.5).sign()


def benchmark_named(options):
    """One iteration of one swarm, on the five sets"""
    print_speedups(time_case(name, [f"dataset={name}"], [20], options) for name in BUILTIN_DATASETS)


def benchmark_other(options):
    """One iteration of one swarm, on other shapes"""

    def time_cases():
        random = np.random.default_rng(0)
        for row_count, feature_count, hidden, class_count in OTHER_TABLES:
            with tempfile.TemporaryDirectory() as directory:
                table = np.c_[
                    random.normal(size=(row_count, feature_count)),
                    np.arange(row_count) % class_count,
                ]
                np.save(path := Path(directory, "table.npy"), table)
                case = (
                    f"{row_count} rows, {'-'.join(map(str, [feature_count, *hidden, class_count]))}"
                )
                yield time_case(case, [f"dataset.path={path}"], hidden, options)

    print_speedups(time_cases())


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        benchmark_named,
        benchmark_other,
        activation="tanh",
        device="cpu",
        rule="",
        iterations=1000,
        rounds=3,
    )
