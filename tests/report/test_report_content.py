"""Reports of trained runs, checked against pandas and scikit-learn, and in a browser."""

import shlex
import shutil
from contextlib import nullcontext
from functools import cache
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn import calibration, inspection, metrics
from sklearn.base import BaseEstimator, RegressorMixin
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

import swarmfit
from swarmfit.backends import selection
from swarmfit.cli.train import main
from swarmfit.data.builtin import read_builtin_dataset
from swarmfit.report import probability_plots
from swarmfit.report.cluster_profiles import ClusterProfiles
from swarmfit.storage.results import Results, load_details
from swarmfit.tasks import timing
from swarmfit.tasks.clustering import ClusteringTask

CHROMIUM = shutil.which("chromium")
FIND_CLIPPED_SCRIPT = """[...document.querySelectorAll("td, th, img, p, code, .card")]
.filter(element => {
    const box = element.getBoundingClientRect();
    return box.right > innerWidth + 1
        || element.scrollWidth > element.clientWidth + 1 && element.clientWidth
        || matchMedia("print").matches && !element.checkVisibility();
}).map(element => element.outerHTML.slice(0, 80))"""


def read_page(directory):
    return unescape(Path(directory, "report.html").read_text("utf-8"))


@pytest.fixture
def shoppers():
    """A table with three segments, also written to shoppers.csv."""
    rng, segment = np.random.default_rng(0), np.arange(150) % 3
    table = pd.DataFrame(
        {"size": rng.normal(np.take([20, 40, 40], segment)), "noise": rng.normal(size=150)}
    )
    table["spend"] = rng.normal(np.take([500, 500, 900], segment), 20)
    table["town"] = np.take(["Ely", "Ely", "Rye"], segment)
    table.round(3).to_csv("shoppers.csv", index=False)
    return table.round(3)


def test_cluster_profiles_use_original_columns_and_units(train, shoppers, capsys):
    overrides = (
        "dataset.path=shoppers.csv",
        "dataset.target=null",
        "method=pso_kmeans",
        "report=true",
    )
    shoppers = shoppers.drop(columns="noise")
    shoppers.to_csv("shoppers.csv", index=False)
    run = train(*overrides, "pso.iterations=1", "clusters=auto")
    labels = pd.read_csv(run.directory / "predictions.csv")["prediction"]
    cluster_table = pd.read_csv(run.directory / "clusters.csv", index_col="cluster")
    expected = pd.get_dummies(shoppers, prefix_sep="=").groupby(labels).mean()
    np.testing.assert_allclose(cluster_table[expected.columns], expected, atol=1e-6)
    assert (
        cluster_table["cluster_size"].tolist()
        == labels.value_counts().sort_index().tolist()
        == [50] * 3
    )
    for phrase in (
        "3 clusters, selected automatically",
        "low size: ",
        "high spend: ",
        "town=Rye: 100%",
    ):
        assert phrase in read_page(run.directory)
    assert "low size: " in capsys.readouterr().out

    details = load_details(run.directory)
    assert (labels[details["typical_rows"].ravel() - 1] == np.arange(9) // 3).all()
    np.testing.assert_allclose(
        details["typical"][..., 0].ravel(), shoppers["size"][details["typical_rows"].ravel() - 1]
    )
    np.testing.assert_allclose(details["paths"][:, -1], details["centers"], rtol=1e-5, atol=1e-5)
    projector_rows = np.loadtxt(run.directory / "00000/rows/tensors.tsv")
    assert projector_rows.mean(0) == pytest.approx(0, abs=1e-5)


def test_fuzzy_profiles_use_row_means_instead_of_centers(train):
    run = train("dataset=sonar", "method=fcm", "report=true")
    results, details = Results.load(run.directory), load_details(run.directory)
    rows = pd.DataFrame(read_builtin_dataset("sonar").x)
    means = rows.groupby(pd.read_csv(run.directory / "predictions.csv")["cluster"]).mean()
    expected = (means - rows.mean()) / rows.std(ddof=0)
    assert expected.abs().max(axis=1).min() > 0.5
    legacy_details = {name: details[name] for name in details.keys() - {"means", "deviation"}}
    for stored_details in (details, legacy_details):
        np.testing.assert_allclose(
            ClusterProfiles.from_run(results, stored_details).z_scores, expected, atol=1e-6
        )
    assert "standard deviations of the mean in every column" not in read_page(run.directory)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_profiles_use_all_rows_and_ignore_missing_values(train, metric):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal([1e6, 5, 0], 1, (2500, 3)), columns=["a", "b", "c"])
    table["b"] = table["b"].mask(rng.random(2500) < 0.3)
    table.to_csv("table.csv", index=False)
    overrides = "dataset.path=table.csv", "dataset.target=null", "method=kmeans", "clusters=3"
    run = train(*overrides, f"clustering.metric={metric}", "scale=standard")
    profiles = ClusterProfiles.from_run(Results.load(run.directory), load_details(run.directory))
    means = table.groupby(pd.read_csv(run.directory / "predictions.csv")["prediction"]).mean()
    np.testing.assert_allclose(profiles.means, means, rtol=1e-9)
    np.testing.assert_allclose(
        profiles.z_scores, (means - table.mean()) / table.std(ddof=0), atol=1e-6
    )


def test_hparams_declare_each_metric_by_name(train):
    declared_tags = []
    for override, metric in [("method=fnn_pso", "accuracy"), ("method=kmeans", "silhouette")]:
        run = train(override)
        events = EventAccumulator(str(run.directory)).Reload()
        content = events.PluginTagToContent("hparams")["_hparams_/experiment"]
        experiment = HParamsPluginData.FromString(content).experiment
        declared_tags.append([info.name.tag for info in experiment.metric_infos])
        logged_tags = {tag for tag in events.Tags()["scalars"] if tag.startswith("final/")}
        assert logged_tags == {f"final/{name}" for name in [*run.scores, "seconds"]}
        assert events.Scalars(f"final/{metric}")[0].value == pytest.approx(run.get_mean(metric))
    assert declared_tags[0] == declared_tags[1]
    assert {"final/accuracy", "final/balanced_accuracy", "final/rmse"} <= set(declared_tags[0])


def test_fit_time_excludes_backend_startup_and_curves(train, monkeypatch):
    from numba.core.compiler_lock import global_compiler_lock

    monkeypatch.setenv("SWARMFIT_BACKEND", "numba")
    clock = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr("numba.core.event.timer", lambda: clock[0])

    def add_delay(target, name, seconds, context=None):
        function = getattr(target, name)

        def call_with_delay(*args, **kwargs):
            with context or nullcontext():
                clock[0] += seconds
            return function(*args, **kwargs)

        monkeypatch.setattr(target, name, call_with_delay)

    add_delay(selection, "_load_backend", 1000)
    monkeypatch.setattr(selection, "_load_backend", cache(selection._load_backend))
    add_delay(swarmfit.KMeans, "fit", 100, global_compiler_lock)
    add_delay(ClusteringTask, "_compute_curve_point", 10)
    add_delay(swarmfit.KMeans, "fit", 1)
    assert train("method=kmeans").results["fit_seconds"] == 1


def test_center_paths_start_at_rows_and_end_at_centers(train):
    details = load_details(train("method=kmeans", "clustering.init=random").directory)
    for path, centers in zip(details["paths"], details["centers"], strict=True):
        assert (
            cdist(path[0], details["rows"]).min(1).max()
            < 1e-5
            < cdist(centers, details["rows"]).min()
        )
        np.testing.assert_allclose(path[-1], centers, rtol=1e-5)


def test_ambiguous_memberships_are_counted(train):
    run = train("method=fcm", "report=true")
    memberships = np.sort(pd.read_csv(run.directory / "predictions.csv").filter(like="membership"))
    ambiguous_count = (memberships[:, -1] < 2 * memberships[:, -2]).sum()
    assert f"Ambiguous membership in {ambiguous_count} rows (" in read_page(run.directory)


@pytest.mark.parametrize("model", ["swarmfit.models.FeedForward", "torch.nn.Linear"])
def test_importance_matches_sklearn_and_ranks_strongest_feature_first(train, shoppers, model):
    shoppers.assign(price=9 * (shoppers["town"] == "Rye") + 2 * shoppers["noise"]).drop(
        columns="spend"
    ).to_csv("t.csv", index=False)
    overrides = (
        "dataset.path=t.csv",
        "method=fnn_adam",
        "adam.iterations=300",
        "trials=1",
        "split.test=0.6",
    )
    run = train(*overrides, f"model._target_={model}", "report=true")
    predictor, table = swarmfit.load(run.directory, trust_code=True), pd.read_csv("t.csv")
    test_rows = table[pd.read_csv(run.directory / "splits.csv")["trial_0"] == "test"]

    class PredictorAdapter(RegressorMixin, BaseEstimator):
        def fit(self):
            pass

        def predict(self, rows):
            return predictor.predict(pd.get_dummies(rows).to_numpy(float))

    expected = inspection.permutation_importance(
        PredictorAdapter(),
        test_rows.iloc[:, :3],
        test_rows["price"],
        scoring="neg_root_mean_squared_error",
        n_repeats=20,
        random_state=0,
    )
    assert load_details(run.directory)["importance"][0] == pytest.approx(
        expected.importances_mean, rel=0.12, abs=0.05
    )
    assert "Most important features: town, noise" in read_page(run.directory)


def test_probability_curves_and_class_metrics_match_sklearn(train):
    run = train("dataset=sonar", "report=true")
    details = load_details(run.directory)
    probabilities = details["probabilities"][:, 1].astype(float).round(2)
    is_positive = details["their_truth"] == 1
    false_positive_rate, recall, precision = probability_plots.compute_threshold_rates(
        probabilities, is_positive
    )
    np.testing.assert_allclose(
        [false_positive_rate, recall],
        np.array(metrics.roc_curve(is_positive, probabilities, drop_intermediate=False)[:2])[:, 1:],
    )
    np.testing.assert_allclose(
        precision[::-1], metrics.precision_recall_curve(is_positive, probabilities)[0][:-1]
    )
    expected = calibration.calibration_curve(
        is_positive, probabilities, n_bins=10, strategy="quantile"
    )
    np.testing.assert_allclose(
        probability_plots.compute_calibration_curve(probabilities, is_positive), expected[::-1]
    )
    table = probability_plots.build_class_table(Results.load(run.directory), details["confusion"])
    expected = metrics.precision_recall_fscore_support(
        is_positive, details["probabilities"].argmax(1), average=None
    )
    assert [[cell.text for cell in row[2:]] for row in table.rows] == [
        [f"{value:.3f}" for value in row] for row in np.transpose(expected[:3])
    ]
    figures = {path.stem for path in run.directory.glob("figures/*.svg")}
    assert {"roc", "precision-recall", "calibration", "importance", "swarm"} <= figures
    assert details["swarm_iteration"][[0, -1]].tolist() == [0, 30] and details["swarm"].size < 2e5

    logged_std = (
        EventAccumulator(str(run.directory)).Reload().Scalars("test_accuracy/std")[-1].value
    )
    assert logged_std == pytest.approx(torch.tensor(run.scores["accuracy"]).std().item(), rel=1e-4)


def test_page_command_reproduces_run(train, write_plants, load_run):
    write_plants("my plants.csv")
    run = train("dataset.path=my plants.csv", "seed=4", "model.hidden=[3,2]", "report=true")
    page = read_page(run.directory)
    program, *arguments = shlex.split(page.partition("<code>")[2].partition("</code>")[0])
    main([*arguments, "hydra.run.dir=rerun"])
    assert " dataset.path='my plants.csv' seed=4 model.hidden='[3,2]' report=true<" in page
    assert program == "swarmfit-train" and load_run(Path("rerun")).scores == run.scores


def test_sweep_deduplicates_jobs_and_pages_have_no_clipped_elements():
    arguments = [
        "-m",
        "dataset=iris,sonar",
        "method=fnn_pso,fnn_adam,fcm",
        "pso.topology=ring,elite",
    ]
    main([*arguments, "trials=2", "pso.iterations=9", "adam.iterations=9", "hydra.sweep.dir=all"])
    assert sorted(set(pd.read_csv("all/summary.csv")["run"])) == [
        *("fcm", "fnn_adam"),
        *(
            "fnn_pso pso.topology=elite pso.rule=elite",
            "fnn_pso pso.topology=ring pso.rule=classic",
        ),
    ]
    run_directories = sorted(Path("all").glob("*_sonar_*"))
    assert len(run_directories) == 4
    assert 'href="../report.html"' in read_page(run_directories[0])
    assert "Friedman's test over 2 data sets" in read_page("all")
    assert shlex.join(arguments) in read_page("all")
    assert "MLP (Adam)" in Path("all/summary.tex").read_text()
    if not CHROMIUM:
        pytest.skip("install Chromium to check the page layout")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        for directory in (Path("all"), *run_directories):
            page.goto((directory / "report.html").absolute().as_uri())
            for media, width in (("print", 718), ("screen", 390), ("screen", 900)):  # A4: 718 px
                page.emulate_media(media=media)
                page.set_viewport_size({"width": width, "height": 900})
                assert page.evaluate(FIND_CLIPPED_SCRIPT) == [], (directory, media)
                page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
