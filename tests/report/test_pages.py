import csv
import re
from base64 import b64decode
from html import unescape
from math import nan
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from swarmfit.report import projection_plots, scores, terminal, write_run, write_sweep
from swarmfit.report.display_names import get_baseline_name, get_method_name
from swarmfit.storage.results import load_details, save_failure

pytestmark = pytest.mark.filterwarnings("error")

MARKUP_LABELS = ["<script>", "=1+1", "$a_b$", "[bold]", "a|b", r"\x{&%#~^}", "_a_ *b*", "日本語"]
SELECTION = {"index": "silhouette", "k": [2, 3, 4], "score": [0.4, 0.6, None], "best": 3}
PROJECTION_FIGURES = {"clusters-best", "clusters-worst", "clusters-3d"}
CLUSTERING_FIGURES = PROJECTION_FIGURES | {"confusion", "objective", "accuracy"}
NETWORK_FIGURES = {"predictions", "confusion", "loss", "accuracy"}


def read_figure_texts(directory):
    """Return the text elements of every SVG figure, by file stem."""
    return {
        path.stem: [element.text for element in ElementTree.parse(path).findall(".//{*}text")]
        for path in (directory / "figures").glob("*.svg")
    }


def render_to_text(renderable):
    console = Console(width=80, force_terminal=False)
    with console.capture() as capture:
        console.print(renderable)
    return capture.get()


def make_array_filler(value, *names):
    """Return an `edit_details` function that fills the arrays `names` with `value`."""
    return lambda details: [details[name].fill(value) for name in names]


def insert_non_finite_values(details):
    details["rows"][::2, 0] = details["rows"][:, 1] = nan
    details["curve_objective"][:, :3] = np.inf
    details["curve_accuracy"][:] = nan


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, NETWORK_FIGURES),
        ({"classes": ()}, {"predictions", "residuals", "loss", "rmse"}),
        (
            {"classes": [f"class {index}" * 20 for index in range(300)], "row_count": 2000},
            NETWORK_FIGURES,
        ),
        (
            {"metrics": {"accuracy": [nan] * 6}, "edit_details": make_array_filler(0, "confusion")},
            NETWORK_FIGURES,
        ),
        ({"metrics": {}, "edit_details": dict.clear}, set()),
        ({"method": "kmeans", "selection": SELECTION}, CLUSTERING_FIGURES | {"selection"}),
        ({"method": "kmeans", "classes": ()}, PROJECTION_FIGURES | {"objective"}),
        (
            {"method": "kmeans", "feature_count": 1, "cluster_count": 1},
            CLUSTERING_FIGURES - {"clusters-3d"},
        ),
        (
            {"method": "fcm", "feature_count": 2, "trial_count": 1},
            CLUSTERING_FIGURES - PROJECTION_FIGURES | {"clusters-best"},
        ),
        (
            {"method": "kmeans", "feature_count": 2000, "cluster_count": 300, "row_count": 400},
            CLUSTERING_FIGURES,
        ),
        (
            {"method": "kmeans", "edit_details": make_array_filler(0, "rows", "centers", "spread")},
            CLUSTERING_FIGURES,
        ),
        (
            {"method": "kmeans", "edit_details": insert_non_finite_values},
            CLUSTERING_FIGURES - {"accuracy"},
        ),
    ],
)
def test_run_page_embeds_figures_for_its_task(tmp_path, make_run, fields, expected):
    directory = tmp_path / "run"
    make_run(directory, **fields)
    page = write_run(directory).read_text("utf-8")
    assert set(read_figure_texts(directory)) == expected
    sources = re.findall(r'(?:src|href)="([^#].*?)"', page)
    embedded = {b64decode(source.removeprefix("data:image/svg+xml;base64,")) for source in sources}
    assert embedded == {path.read_bytes() for path in (directory / "figures").glob("*.svg")}
    assert not re.search(r"[> ]nan\b", page)
    assert len(page) < 1_000_000


def test_sweep_page_compares_runs_and_plots_best_run(tmp_path, make_run):
    for dataset in ("iris", "seeds"):
        make_run(tmp_path / dataset / "0", "fnn_adam", dataset, score=0.5)
        make_run(tmp_path / dataset / "1", "fnn_pso", dataset, config={"pso": {"social": 1.234}})
    make_run(tmp_path / "2", "kmeans")
    unstable_metrics = {"accuracy": [0.6] * 6, "objective": [1, 1, 1, 1, 1, 2]}
    make_run(tmp_path / "3", "fcm", metrics=unstable_metrics, selection=SELECTION)
    (tmp_path / "3/report.html").touch()
    write_sweep(tmp_path)

    figure_texts = read_figure_texts(tmp_path)
    assert {name.removeprefix("1-iris-") for name in figure_texts if "iris" in name} == {
        *("accuracy", "time", "curves-1", "curves-2", "auto-2-selection"),
        *("optima-2-clusters-best", "optima-2-clusters-worst"),
        *("best-1-predictions", "best-1-confusion", "best-2-confusion"),
        *(f"best-2-{name}" for name in PROJECTION_FIGURES),
    }
    expected_titles = {"MLP (Adam)", "MLP (PSO)", "K-Means", "Fuzzy C-Means"}
    assert expected_titles <= set(figure_texts["1-iris-accuracy"])
    assert figure_texts["2-seeds-time"].count("250") >= 2
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in ("Mean rank", "corrected paired t", "scored on all rows", "1.234"):
        assert text in page
    assert re.findall(r'href="([^#].*?)"', page) == ["./3/report.html"]


@pytest.mark.parametrize(
    ("stored_count", "test_count", "expected"),
    [
        (90, 90, "all 90"),
        (900, 900, "a sample of 300 of the 900"),
        (1500, 3000, "a sample of 300 of the 3,000"),
    ],
)
def test_captions_state_sample_size(tmp_path, make_run, stored_count, test_count, expected):
    def add_probabilities(details):
        details["probabilities"] = np.eye(3)[details["predicted"]]
        details["their_truth"] = details["truth"]
        details["confusion"] = np.diag([2 * test_count] * 3)

    split = {"train": 1000, "test": test_count, "fixed": False, "scored_on": "test"}
    make_run(tmp_path / "run", row_count=stored_count, split=split, edit_details=add_probabilities)
    page = write_run(tmp_path / "run").read_text("utf-8")
    captions = re.findall(r"<figcaption>(.*?)</figcaption>", page)
    assert (
        f"Actual and predicted labels, for {expected} held-out rows of the first trial." in captions
    )
    sample = f"a sample of {stored_count:,} of the {6 * test_count:,} held-out predictions"
    first_words = [caption.split()[0] for caption in captions if sample in caption]
    assert first_words == ["ROC", "Precision-recall", "Calibration"]
    assert ("Scored on a sample" in page) == (test_count > 2000)


@pytest.mark.parametrize("class_count", [2, 12])
def test_confusion_matrix_shows_counts(tmp_path, make_run, class_count):
    counts = 1000 + np.arange(class_count**2).reshape(class_count, -1)
    classes = [f"c{index}" for index in range(class_count)]
    make_run(
        tmp_path / "run",
        classes=classes,
        edit_details=lambda details: details.update(confusion=counts),
    )
    page = write_run(tmp_path / "run").read_text("utf-8")
    assert {f"{count:,}" for count in counts.flat} <= set(
        read_figure_texts(tmp_path / "run")["confusion"]
    )
    assert f"Confusion matrix of {counts.sum():,} predictions" in page


def test_cluster_labels_identify_matched_class(tmp_path, make_run):
    results = make_run(tmp_path / "run", "kmeans", classes=("1", "2", "3"))
    page = write_run(tmp_path / "run").read_text("utf-8")
    assert "the class that a cluster is matched to" in page
    assert " cluster 0 (class 1)" in read_figure_texts(tmp_path / "run")["clusters-best"]
    assert "Matched" in render_to_text(
        terminal.render_run_summary(results, load_details(tmp_path / "run"))
    )


def test_rows_of_unmatched_clusters_count_against_their_class(tmp_path, make_run):
    make_run(
        tmp_path / "run",
        "kmeans",
        edit_details=lambda details: details.update(confusion=np.diag([180, 90, 45])),
    )
    write_run(tmp_path / "run")
    assert {"100.0%", "50.0%", "25.0%", "75.0%", "no class"} <= set(
        read_figure_texts(tmp_path / "run")["confusion"]
    )


@pytest.mark.parametrize("feature_count", [3, 200])
def test_projection_matches_pca_of_scaled_rows(feature_count):
    rng = np.random.default_rng(0)
    scaled = rng.normal(size=(300, feature_count)) / np.arange(1, feature_count + 1)
    scale = rng.uniform(1, 1000, feature_count)
    rows = scaled * scale + 50
    project_points, _ = projection_plots.fit_projection(rows, scale, [])
    points, centers = project_points(rows), project_points(rows[None, :2])
    left_vectors, singular_values, _ = np.linalg.svd(scaled - scaled.mean(0), full_matrices=False)
    assert np.abs(points) == pytest.approx(np.abs(left_vectors * singular_values)[:, :3], abs=1e-3)
    assert centers[0] == pytest.approx(points[:2])


def test_run_report_escapes_markup_in_labels(tmp_path, make_run):
    directory = tmp_path / "run"
    metrics = {"[red]odd\x1b[2J": [1.0] * 6}
    results = make_run(
        directory,
        "kmeans",
        "[/b]",
        classes=MARKUP_LABELS,
        cluster_count=8,
        metrics=metrics,
        warnings=["<script>slow"],
    )
    page = write_run(directory).read_text("utf-8")
    assert "<script" not in page
    assert all(label in unescape(page) for label in [*MARKUP_LABELS, "[red]odd", "<script>slow"])
    assert set(MARKUP_LABELS) <= set(read_figure_texts(directory)["confusion"])
    assert {f" cluster {index} (class {name})" for index, name in enumerate(MARKUP_LABELS)} <= set(
        read_figure_texts(directory)["clusters-best"]
    )
    text = render_to_text(terminal.render_run_summary(results, load_details(directory)))
    assert "kmeans on [/b]" in text
    assert "[red]odd [2J" in text


def test_sweep_report_escapes_markup_in_names(tmp_path, make_run):
    for index, name in enumerate([*MARKUP_LABELS, "../up"]):
        make_run(
            tmp_path / str(index), dataset=name, overrides=[f"loss={name}"], edit_details=dict.clear
        )
    (tmp_path / "9").mkdir()
    save_failure(tmp_path / "9", [], "<script>\n[/bold]\x1b")
    text = render_to_text(terminal.render_sweep_summary(write_sweep(tmp_path)))

    assert all(f"fnn_pso loss={name}" in text for name in MARKUP_LABELS)
    assert "<script> [/bold]" in text
    assert "\x1b" not in text
    assert "<script" not in (tmp_path / "report.html").read_text("utf-8")
    assert "MLP (PSO) loss=../up" in read_figure_texts(tmp_path)["9-up-accuracy"]
    with (tmp_path / "summary.csv").open(encoding="utf-8", newline="") as file:
        names = [row["dataset"] for row in csv.DictReader(file)]
    assert names[:3] == ["<script>", "'=1+1", "$a_b$"]
    rendered = MarkdownIt().enable("table").render((tmp_path / "summary.md").read_text("utf-8"))
    assert set(MARKUP_LABELS) <= set(map(unescape, re.findall(r"<td[^>]*>([^<]*)</td>", rendered)))
    latex = (tmp_path / "summary.tex").read_text("utf-8")
    assert r"\textbackslash{}x\{\&\%\#\textasciitilde{}\textasciicircum{}\} & " in latex
    assert "\n{[}bold{]} & " in latex
    assert "\n\\$a\\_b\\$ & " in latex


def test_terminal_wraps_long_labels_without_truncating_scores(tmp_path, make_run):
    for job in range(2):
        overrides = [f"pso.{key}=0.{job}234567890123456" for key in ("inertia", "social", "x" * 70)]
        make_run(
            tmp_path / str(job), trial_count=1, metrics={"accuracy": [job]}, overrides=overrides
        )
    text = render_to_text(terminal.render_sweep_summary(write_sweep(tmp_path, write_html=False)))
    assert "…" not in text
    assert re.findall(r"[\d.]+%", text) == ["100.0%", "0.0%"]


def test_write_run_is_deterministic_and_restores_rc_params(tmp_path, make_run):
    make_run(tmp_path / "run")
    with matplotlib.rc_context({"svg.fonttype": "path"}):
        assert write_run(tmp_path / "run").read_bytes() == write_run(tmp_path / "run").read_bytes()
        assert matplotlib.rcParams["svg.fonttype"] == "path"


@pytest.mark.parametrize(
    ("metric", "values", "expected"),
    [
        ("accuracy", [0.8, nan, 0.9], "85.0 ± 7.1%"),
        ("accuracy", [0.8], "80.0%"),
        ("rmse", [nan], "n/a"),
        ("sse", [139.0, 141.0], "140.00 ± 1.41"),
        ("sse", [1e13, 3e13], "2e+13 ± 1.414e+13"),
        ("sse", [4e-8, 4e-8], "4e-08 ± 0"),
    ],
)
def test_format_mean_and_std(tmp_path, make_run, metric, values, expected):
    results = make_run(tmp_path / "run", metrics={metric: values})
    assert scores.format_mean_and_std(results, metric) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model": {"_target_": "swarmfit.models.FeedForward"}}, "MLP (PSO)"),
        ({"model": {"_target_": "torch.nn.Linear"}}, "Custom model (PSO)"),
    ],
)
def test_method_name_follows_model_class(tmp_path, make_run, config, expected):
    assert get_method_name(make_run(tmp_path / "run", config=config)) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ["Majority class", "Logistic regression"]),
        ({"metrics": {"cost": [1.0] * 6}}, ["Constant class", "Logistic regression"]),
        ({"classes": ()}, ["Mean predictor", "Linear regression"]),
    ],
)
def test_baseline_names_follow_task_and_loss(tmp_path, make_run, fields, expected):
    results = make_run(tmp_path / "run", **fields)
    assert [get_baseline_name(results, name) for name in ("constant", "linear")] == expected


def test_captions_define_elbow_ratio_and_diversity(tmp_path, make_run):
    def add_diversity(details):
        details["curve_diversity"] = details["curve_objective"]

    selection = SELECTION | {"index": "elbow_ratio"}
    make_run(tmp_path / "run", "pso_kmeans", selection=selection, edit_details=add_diversity)
    page = write_run(tmp_path / "run").read_text("utf-8")
    captions = " ".join(re.findall(r"<figcaption>(.*?)</figcaption>", page))
    assert "The elbow ratio of k is" in captions
    assert "Diversity is" in captions
