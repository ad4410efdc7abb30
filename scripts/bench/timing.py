"""The timing loop, Markdown tables and command line that all benchmarks share."""

import argparse
from itertools import count
from statistics import geometric_mean, median
from time import perf_counter, sleep
from typing import NamedTuple


class Timings(NamedTuple):
    seconds: dict  # each candidate's median time for one call
    results: dict  # each candidate's return value in each round


def time_candidates(candidates, round_count=3, warmup_count=1, min_seconds=0.15, pause=0.1):
    """Time a dictionary of functions in interleaved rounds, after `warmup_count` calls of each.

    With a warm-up, each round repeats a call for at least `min_seconds`.
    """

    def time_round(function):
        start, call_count, result = perf_counter(), 1, function()
        while warmup_count and perf_counter() - start < min_seconds:
            call_count, result = call_count + 1, function()
        return (perf_counter() - start) / call_count, result

    for function in [*candidates.values()] * warmup_count:
        function()
    times, results = {name: [] for name in candidates}, {name: [] for name in candidates}
    for _ in range(round_count):
        for name, function in candidates.items():
            sleep(pause)  # The previous candidate's idle threads spin for a while.
            seconds, result = time_round(function)
            times[name].append(seconds)
            results[name].append(result)
    return Timings({name: median(seconds) for name, seconds in times.items()}, results)


def bind_seeds(function):
    """Return a function that calls `function(seed)` with the next seed each time."""
    seeds = count()
    return lambda: function(next(seeds))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_speedups(cases, swarmfit_count=1):
    """Print each `(case, seconds, *notes)`. The first `swarmfit_count` times are not a peer's."""
    speedups = []
    for case, seconds, *notes in cases:
        if not speedups:
            print_header("Milliseconds", *seconds, "Speedup", *[""] * len(notes))
        times = list(seconds.values())
        speedups.append([min(times[swarmfit_count:]) / time for time in times[:swarmfit_count]])
        cells = (f"{1000 * time:.4g}" for time in times)
        print_row(case, *cells, ", ".join(f"{ratio:.2f}" for ratio in speedups[-1]), *notes)
    for column in zip(*speedups, strict=True):
        print(f"\nGeometric mean {geometric_mean(column):.2f}, minimum {min(column):.2f}")


def run_benchmarks(description, *benchmarks, **defaults):
    """Run the `benchmarks` that the command line names, or all. `defaults` become its options.

    A benchmark's name is that of its function, without the leading verb.
    """
    by_name = {function.__name__.partition("_")[2]: function for function in benchmarks}
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", choices=by_name, help="all by default")
    for name, value in defaults.items():
        parser.add_argument(f"--{name}", default=value, type=type(value), help=f"default: {value}")
    options = parser.parse_args()
    for name, benchmark in by_name.items():
        if name in (options.names or by_name):
            print(f"\n## {benchmark.__doc__}", flush=True)
            start = perf_counter()
            benchmark(options)
            print(f"\nThis benchmark took {perf_counter() - start:.0f} s.", flush=True)
