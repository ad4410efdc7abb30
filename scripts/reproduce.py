"""Run the whole study, and write docs/reproduction.md and the README's picture from its results.

    python scripts/reproduce.py [SWEEP]

The study is one sweep: five data sets, every method, both protocols, 50 trials. Given the directory
of such a sweep, the script only writes the page.
"""

import subprocess
import sys
from datetime import datetime
from pathlib import Path
from time import perf_counter

from bench.runs import BUILTIN_DATASETS, ROOT
from matplotlib.figure import Figure

from swarmfit.storage.results import RESULTS_FILE, Results, compute_mean_and_std

METHODS = ["fnn_pso", "fnn_adam", "kmeans", "fcm", "pso_kmeans"]
STUDY_ARGUMENTS = [
    "-m",
    f"dataset={','.join(BUILTIN_DATASETS)}",
    f"method={','.join(METHODS)}",
    "protocol=paper,default",
    "trials=50",
    "hydra/launcher=joblib",
]
TITLES = ["Iris", "Breast Cancer", "Seeds", "Mammographic Mass", "Sonar"]

# Pickens (2021), Tables 3 to 5: the mean and, where it is not zero, the standard deviation.
PUBLISHED = {
    "fnn_pso": {
        "accuracy": "99.16 ± 1.93, 94.04 ± 5.95, 81.71 ± 7.49, 78.83 ± 7.17, 71.27 ± 8.49",
        "gbest_loss": "0.048 ± 0.035, 0.154 ± 0.109, 0.465 ± 0.100, 0.486 ± 0.064, 0.546 ± 0.081",
    },
    "kmeans": {
        "accuracy": "84.35 ± 11.54, 95.95 ± 0.14, 89.30 ± 0.24, 66.20 ± 0.73, 52.64 ± 3.80",
        "inter_cluster_distance": "9.94 ± 0.51, 27.52 ± 0.03, 15.92 ± 0.12, 47.82 ± 0.22, "
        "2.51 ± 0.01",
        "intra_cluster_distance": "100.90 ± 9.15, 3050.43 ± 1.30, 313.47 ± 0.26, "
        "6993.75 ± 10.28, 235.14 ± 0.47",
        "quantization_error": "0.653 ± 0.017, 5.243 ± 0.007, 1.497 ± 0.000, 7.295 ± 0.005, "
        "1.127 ± 0.006",
    },
    "fcm": {
        "accuracy": "88.6667, 94.8424, 89.5238, 66.8750, 55.2885",
        "inter_cluster_distance": "9.9940, 26.9631, 16.1425, 48.7586, 1.8598",
        "intra_cluster_distance": "96.9562, 2681.0984, 312.5735, 7023.1509, 237.3494",
        "quantization_error": "0.6460, 4.7631, 1.4936, 7.3333, 1.1390",
    },
}

INTRODUCTION = """\
# Reproducing the papers

`python scripts/reproduce.py` runs this sweep and writes this page from its results. It needs the
`parallel` extra.

```sh
python train.py {command}
```

Each figure is the mean ± standard deviation over 50 trials. *Published* is from A. Pickens (2021),
*Benchmarking Clustering and Classification Tasks using K-Means, Fuzzy C-Means and Feedforward
Neural Networks optimized by PSO*, Honors College Theses 78, Murray State University. *Reproduced*
is `protocol=paper` and *default* is `protocol=default`. The thesis' F-score is the micro average,
which equals accuracy. [Speed and accuracy](speed.md#does-a-swarm-give-a-better-start) tests the
claim of the second paper, Pednekar's.

## Accuracy of every method

Networks are scored on held-out rows. Clusterings are scored on all rows, after the best matching of
clusters to classes, so the two kinds of figure are not a fair contest.
"""
SECTIONS = {
    "fnn_pso": """\
## The network trained by PSO (Table 5)

- The thesis leaves parts of its settings out. They are taken from the code that it cites: 20 tanh
  units, mean cross-entropy, 100 particles, 1,000 iterations, a start from U(0, 1), unscaled
  features and a 70/30 split. It sizes the output as inputs minus one; here each class has one.
- Each trial has a fresh split, and on unscaled features some swarms stall with saturated units.
  Both widen the spread. Apart from Iris, the means are within 3.5 points of the published ones.
- The published Iris figure is above what any method here reaches on fresh splits. It fits one
  fixed, easy split.
- The default scales the features, penalises the weights and uses another rule; see
  [the rules](swarm.md). Its `gbest_loss` includes the penalty, so the losses do not compare.
""",
    "kmeans": """\
## K-Means (Table 3)

- With two clusters the thesis counts the one distance between centres twice. The reproduced column
  counts each pair once, so it is half as large on Breast Cancer, Mammographic Mass and Sonar.
- Iris and Seeds differ by sampling alone: by how many starts end in a poor local optimum.
- The published figures fit files that had lost the first two rows of Breast Cancer and the first of
  Mammographic Mass, where one BI-RADS of 55 was also set to 5. Here the files are read whole.
- The published Sonar accuracy is lower than that of its local optima suggests, for no known reason.
- The default standardises the features, so its distances are in other units. That helps accuracy
  where one feature's range dwarfs the rest, and costs some on Iris, where the widest tell most.
""",
    "fcm": """\
## Fuzzy C-Means (Table 4)

- The thesis does not state its fuzzifier. With m = 1.7, Iris, Seeds and Sonar agree to the last
  digit, once the doubled distance between two centres is allowed for.
- Its Breast Cancer figures fit a file without the first row and the clump thickness column, and its
  Mammographic Mass figures the same altered file as for K-Means.
- The default standardises the features, and takes m = 2 unless centres would collapse, as on Sonar.
""",
}


def format_cell(run, metric, digits=1, always_show_std=True):
    scale = 100 if metric == "accuracy" else 1
    mean, std = (scale * value for value in compute_mean_and_std(run.metrics[metric]))
    return f"{mean:.{digits}f}" + f" ± {std:.{digits}f}" * (always_show_std or std > 1e-4)


def format_table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def format_page(runs):
    rows = [
        [
            f"`{method}`",
            protocol,
            *(format_cell(runs[name, method, protocol], "accuracy") for name in BUILTIN_DATASETS),
        ]
        for method in METHODS
        for protocol in ("paper", "default")
    ]
    parts = [
        INTRODUCTION.format(command=" ".join(STUDY_ARGUMENTS)),
        format_table(["Method", "Protocol", *TITLES], rows),
    ]
    for method, metrics in PUBLISHED.items():
        rows = []
        for metric, values in metrics.items():
            for name, title, published in zip(
                BUILTIN_DATASETS, TITLES, values.split(", "), strict=True
            ):
                style = (metric, len(published.rpartition(".")[2]), "±" in published)
                cells = (
                    format_cell(runs[name, method, protocol], *style)
                    for protocol in ("paper", "default")
                )
                rows.append(
                    [f"`{metric}`" * (name == BUILTIN_DATASETS[0]), title, published, *cells]
                )
        header = ["Score", "Data set", "Published", "Reproduced", "Default"]
        parts += [SECTIONS[method], format_table(header, rows)]
    return "\n".join(parts)


def plot_accuracy(runs):
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    series = [
        ("PSO, the thesis' settings", "fnn_pso", "paper", "#E69F00", "s"),
        ("PSO, default", "fnn_pso", "default", "#0072B2", "o"),
        ("Adam, default", "fnn_adam", "default", "#555555", "^"),
    ]
    for shift, (label, method, protocol, color, marker) in enumerate(series, -1):
        scores = (runs[name, method, protocol].metrics["accuracy"] for name in BUILTIN_DATASETS)
        means, stds = zip(
            *(compute_mean_and_std([100 * value for value in values]) for values in scores),
            strict=True,
        )
        positions = [index + 0.18 * shift for index in range(len(BUILTIN_DATASETS))]
        axes.errorbar(positions, means, stds, fmt=marker, color=color, label=label, capsize=3)
    axes.set_xticks(range(len(BUILTIN_DATASETS)), TITLES)
    axes.set(ylabel="Test accuracy, % (mean ± std)", ylim=(None, 101))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    if sys.argv[1:]:
        sweep = Path(sys.argv[1])
    else:
        sweep, start = Path(f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_study"), perf_counter()
        command = [sys.executable, ROOT / "train.py", *STUDY_ARGUMENTS, f"hydra.sweep.dir={sweep}"]
        subprocess.run(command, check=True)
        print(f"The study took {perf_counter() - start:.0f} s")
    results = (Results.load(path.parent) for path in sweep.rglob(RESULTS_FILE))
    runs = {(run.dataset, run.method, run.protocol): run for run in results}
    (ROOT / "docs/reproduction.md").write_text(format_page(runs), encoding="utf-8")
    plot_accuracy(runs).savefig(ROOT / "docs/accuracy.png", dpi=110)
