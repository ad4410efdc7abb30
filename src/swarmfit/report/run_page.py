"""The HTML report of one run."""

import os
from collections.abc import Iterator
from pathlib import Path

from swarmfit import atomic_io
from swarmfit.report import (
    curve_plots,
    importance_plots,
    plotting,
    prediction_plots,
    probability_plots,
    projection_plots,
    scores,
    tables,
)
from swarmfit.report.baselines import format_baseline_warnings
from swarmfit.report.cluster_profiles import ClusterProfiles
from swarmfit.report.command import format_command
from swarmfit.report.comparison import compute_confidence_interval, get_test_train_ratio
from swarmfit.report.display_names import get_baseline_name, get_method_name, get_metric_name
from swarmfit.report.local_paths import strip_local_paths
from swarmfit.report.page import (
    FIXED_SPLIT_NOTE,
    PAGE_FILE_NAME,
    RESAMPLED_SPLIT_NOTE,
    Card,
    Page,
    Section,
)
from swarmfit.report.plotting import Details, RenderedFigure
from swarmfit.storage.results import RUN_FILES, Results, find_sweep_directory, load_details

MAX_METRIC_CARDS = 4


def write_run(folder: Path | str) -> Path:
    """Write `report.html` and `figures/` in the run directory `folder`; return the page's path."""
    directory = Path(folder)
    results, details = strip_local_paths(Results.load(directory)), load_details(directory)
    atomic_io.register_files(directory, RUN_FILES)
    profiles = ClusterProfiles.from_run(results, details)
    with plotting.use_report_style():
        sections = _build_sections(results, details, profiles)
    title = f"{get_method_name(results)} on {results.dataset}"
    subtitle = (
        f"Mean ± standard deviation over {scores.format_count(results.trials, 'trial')}, scored on "
        f"{scores.describe_evaluation_rows(results)}. Protocol {results.protocol}, "
        f"seed {results.seed}; fitted in {scores.format_fit_seconds(results)} s."
    )
    command = format_command(results.overrides)
    page = Page(title, subtitle, {"": _build_cards(results)}, sections, command)
    if profiles:
        page.summary = profiles.describe_clustering()
    else:
        page.summary = importance_plots.describe_importance(results, details)
    if sweep_directory := find_sweep_directory(directory):
        sweep_page_path = Path(os.path.relpath(sweep_directory, directory), PAGE_FILE_NAME)
        page.links["Sweep report"] = sweep_page_path.as_posix()
    atomic_io.write_files(page.render_files(directory))
    return directory / PAGE_FILE_NAME


def plot_run_results(results: Results, details: Details) -> Iterator[RenderedFigure]:
    """Plot the run's clusters or predictions, and its selection of the number of clusters."""
    yield from projection_plots.plot_clusters(results, details)
    if "confusion" in details:
        yield prediction_plots.plot_confusion_matrix(results, details["confusion"])
    if {"truth", "predicted"} <= details.keys():
        y_true, y_pred = details["truth"], details["predicted"]
        yield prediction_plots.plot_predictions(results, y_true, y_pred)
        if results.task == "regression":
            yield prediction_plots.plot_residuals(results, y_true, y_pred)
    if results.selection:
        yield curve_plots.plot_cluster_selection(results.selection)


def _build_sections(
    results: Results, details: Details, profiles: ClusterProfiles | None
) -> list[Section]:
    result_figures = [
        *plot_run_results(results, details),
        *probability_plots.plot_probability_curves(results, details),
    ]
    result_section = Section("Predictions", figures=result_figures)
    cluster_section = Section("Clusters")
    if profiles:
        cluster_section.tables = [profiles.build_summary_table(), *profiles.build_feature_tables()]
        result_section.title = "PCA projection" if profiles.centers.shape[1] > 2 else "Scatter plot"
    elif "confusion" in details:
        result_section.tables = [probability_plots.build_class_table(results, details["confusion"])]
    training_figures = [
        *curve_plots.plot_training_curves(results, details),
        *projection_plots.plot_swarm(details),
    ]
    return [
        Section("Warnings", [format_baseline_warnings(results), *results.warnings]),
        cluster_section,
        Section(
            "Feature importance", figures=[*importance_plots.plot_importance(results, details)]
        ),
        result_section,
        Section("Training curves", figures=training_figures),
        Section("Automatic settings", results.remarks),
        Section(
            "Metrics",
            [RESAMPLED_SPLIT_NOTE if get_test_train_ratio(results) else FIXED_SPLIT_NOTE],
            [tables.build_metric_table(results), tables.build_baseline_table(results)],
        ),
        Section("Data", results.notes, [tables.build_dataset_table({results.dataset: results})]),
        Section("Configuration", tables=[tables.build_config_table(results)]),
    ]


def _build_cards(results: Results) -> list[Card]:
    """Return cards for the main metric, the baselines' main metric, and the other key metrics."""
    main_metric = scores.get_main_metric(results)
    key_metrics = sorted(scores.get_key_metrics(results), key=lambda metric: metric != main_metric)
    cards = []
    for metric in key_metrics[:MAX_METRIC_CARDS]:
        interval = scores.format_range(metric, compute_confidence_interval(results, metric))
        note = "" if interval == "n/a" else f"95% CI: {interval}"
        score = scores.format_mean_and_std(results, metric)
        cards.append(Card(get_metric_name(metric), score, "", note))
    cards[1:1] = (
        Card(
            f"{get_baseline_name(results, baseline)} baseline",
            scores.format_mean_and_std(results, main_metric, baseline),
            "",
            f"{get_metric_name(main_metric)} on the same rows",
        )
        for baseline in results.baselines
    )
    return cards
