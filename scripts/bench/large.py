"""Large networks and fine-tuning, with `PSO(parameters, vectorise=True)` and batches of 64 rows.

`--data DIRECTORY` holds mnist_5k.csv.gz and the tables that docs/speed.md names. The process runs
on one core, and times are CPU seconds. evosax is tuned on a fifth of the training rows.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from time import perf_counter, process_time

import networks
import numpy as np
import psutil
import torch
from networks import compute_error_rate, create_mlp, draw_batch, load_split, pretrain_model
from runs import run_training
from timing import print_header, print_row, run_benchmarks
from torch import nn
from torch.nn.functional import cross_entropy

import swarmfit

MNIST_MODELS = {
    "relu": partial(create_mlp, [784, 64, 10]),
    "sign": partial(create_mlp, [784, 64, 10], networks.Sign),
    "convolutional": networks.create_convolutional_network,
    "spiking": networks.SpikingNetwork,
}
PRETRAINED_MODELS = {  # The layer widths, and the number of Adam's steps.
    "pendigits": ([16, 20, 10], 3000),
    "letter": ([16, 128, 26], 3000),
    "mnist_5k": ([784, 64, 10], 1000),
}
LOSSES = {  # What is minimized, and the held-out loss that reports it.
    "cross-entropy": (cross_entropy, compute_error_rate),
    "error rate": (compute_error_rate, compute_error_rate),
    "F1": (networks.compute_f1_loss, networks.compute_f1_loss),
}


def take_step(optimizer, model, rows, compute_loss=cross_entropy):
    x, y = draw_batch(rows)
    optimizer.step(lambda: compute_loss(model(x), y))


@torch.no_grad()
def compute_score(model, rows, compute_loss=compute_error_rate):
    return 100 * (1 - float(compute_loss(model(rows[0]), rows[1])))


def record_accuracies(model, rows, test_rows, seconds):
    """Return the CPU time and the test accuracy after every ten steps."""
    optimizer, points, elapsed = swarmfit.PSO(model.parameters(), vectorise=True), [], 0
    while elapsed < seconds:
        start = process_time()
        for _ in range(10):
            take_step(optimizer, model, rows)
        elapsed += process_time() - start
        points.append((elapsed, compute_score(model, test_rows)))
    return points


def run_tuned_peers(activation, rows, test_rows, seconds):
    from evosax_strategies import SETTINGS, run_strategy

    row_count, accuracies = len(rows[0]) * 4 // 5, {}
    tuning_rows = [tensor[:row_count] for tensor in rows], [tensor[row_count:] for tensor in rows]
    for strategy, candidates in SETTINGS.items():
        scores = [
            run_strategy(strategy, *settings, activation, *tuning_rows, seconds / 4)
            for settings in candidates
        ]
        settings = candidates[np.argmax(scores)]
        accuracy = run_strategy(strategy, *settings, activation, rows, test_rows, seconds)
        accuracies[f"{strategy.__name__} {settings}"] = round(100 * accuracy, 1)
    return accuracies


def benchmark_mnist(options):
    """Test accuracy on 5,000 digits, from a random start"""
    rows, test_rows = load_split(options.data, "mnist_5k")
    print_header("Network", "Steps", "Accuracy", "evosax", "Seconds to evosax's best accuracy")
    for name, create_model in MNIST_MODELS.items():
        torch.manual_seed(0)
        points, peer_cells = record_accuracies(create_model(), rows, test_rows, options.seconds), []
        if name in ("relu", "sign"):
            accuracies = run_tuned_peers(name, rows, test_rows, options.seconds)
            times = (time for time, accuracy in points if accuracy >= max(accuracies.values()))
            peer_cells = [accuracies, f"{next(times, np.inf):.1f}"]
        print_row(name, 10 * len(points), f"{points[-1][1]:.1f}", *peer_cells)


def benchmark_fine_tuning(options):
    """The change in held-out accuracy or F1 after 500 steps on a trained network, for five seeds"""
    print_header("Data", "Loss", "Rule", "Before", "Changes")
    for name, (widths, step_count) in PRETRAINED_MODELS.items():
        rows, test_rows = load_split(options.data, name)
        torch.manual_seed(0)
        weights = pretrain_model(model := create_mlp(widths), rows, step_count).state_dict()
        weights = {key: tensor.clone() for key, tensor in weights.items()}
        for loss_name, (compute_loss, compute_test_loss) in LOSSES.items():
            changes = []
            for seed in range(5):
                torch.manual_seed(seed)
                model.load_state_dict(weights)
                before = compute_score(model, test_rows, compute_test_loss)
                optimizer = swarmfit.PSO(model.parameters(), seed=seed, vectorise=True)
                for _ in range(500):
                    take_step(optimizer, model, rows, compute_loss)
                changes.append(
                    f"{compute_score(model, test_rows, compute_test_loss) - before:+.2f}"
                )
            print_row(name, loss_name, *optimizer.rules, f"{before:.1f}", " ".join(changes))


def benchmark_quantized(options):
    """Fine-tuning 16-256-256-26 on letter, after replacing its tanh units with sign"""
    rows, test_rows = load_split(options.data, "letter")
    torch.manual_seed(0)
    model = pretrain_model(create_mlp([16, 256, 256, 26], nn.Tanh), rows, 3000)
    model[1] = model[3] = networks.Sign()
    optimizer = swarmfit.PSO(model.parameters(), vectorise=True)
    print_header("Steps", "Test accuracy")
    for step in range(2001):
        if step % 500 == 0:
            print_row(step, f"{compute_score(model, test_rows):.1f}")
        take_step(optimizer, model, rows)


def measure_steps(layer_count, vectorise):
    """Return the cells of one row of `benchmark_size`."""
    torch.set_num_threads(1)
    x, y = torch.randn(16, 1000), torch.randint(10, (16,))
    for widths in [1000, 10, 10], [1000] * (layer_count + 1) + [10]:  # The first is a warm-up.
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        initial_bytes, model = psutil.Process().memory_info().rss, create_mlp(widths)
        optimizer = swarmfit.PSO(model.parameters(), vectorise=vectorise)
        for _ in range(3):
            start = perf_counter()
            optimizer.step(lambda model=model: cross_entropy(model(x), y))
    seconds, weight_count = perf_counter() - start, sum(map(torch.numel, model.parameters()))
    peak_bytes = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    ratio = (peak_bytes - initial_bytes) / (4 * weight_count)
    return f"{weight_count:,}", vectorise, f"{seconds:.2f}", f"{ratio:.1f}"


def benchmark_size(_):
    """One step on 16 rows, and the peak memory of the model, optimizer and activations, on Linux"""
    print_header("Weights", "vectorise", "Seconds", "Peak memory ÷ the model's")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for case in product((3, 10, 30), (True, False)):
            print_row(*pool.submit(measure_steps, *case).result())


def benchmark_tables(options):
    """`pso.rule=low_rank` beside the default on large tables, scored on validation rows"""
    print_header("Table", "Rule", "Score", "Seconds of fitting")
    targets = {"letter": "class", "housing": "median_house_value", "diamonds": "price"}
    for (name, target), rule in product(targets.items(), ("auto", "low_rank")):
        path = next(Path(options.data).rglob(f"{name}.csv")).absolute()
        results = run_training(
            *(f"dataset.path={path}", f"dataset.target={target}", f"pso.rule={rule}"),
            *("trials=1", "split.validation=0.25", "baselines=false"),
        )
        score = results.metrics["accuracy" if name == "letter" else "rmse"][0]
        print_row(name, results.config["pso"]["rule"], f"{score:.5g}", f"{results.fit_seconds:.0f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.platform == "linux":  # XLA has no setting for its thread count.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    run_benchmarks(
        __doc__,
        benchmark_size,
        benchmark_mnist,
        benchmark_fine_tuning,
        benchmark_quantized,
        benchmark_tables,
        data=".",
        seconds=30,
    )
