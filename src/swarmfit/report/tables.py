"""The tables in run and sweep reports, and `summary.csv`."""

import csv
import io
from math import isclose, isfinite
from urllib.parse import quote

from swarmfit.data.csv_escape import escape_formulas
from swarmfit.report import scores
from swarmfit.report.baselines import compare_with_baselines, format_baseline_warnings
from swarmfit.report.comparison import (
    ComparisonGroup,
    compute_confidence_interval,
    get_signed_score,
)
from swarmfit.report.display_names import GBEST_LOSS_DEFINITION, get_baseline_name, get_metric_name
from swarmfit.report.markup import Cell, TextTable, build_table
from swarmfit.report.page import PAGE_FILE_NAME
from swarmfit.report.rank_tests import Ranking
from swarmfit.report.statistics import RELATIVE_TOLERANCE
from swarmfit.report.sweep import Run, Sweep, group_by
from swarmfit.report.verdicts import format_p_value
from swarmfit.storage.results import Results, compute_mean_and_std, flatten_config

PSO_KEYS = ("particles", "iterations", "inertia", "cognitive", "social")
MAX_LISTED_CLASSES = 12
# The columns of the thesis' Tables 3 to 5, and their counterparts for other tasks.
SUMMARY_METRICS = {
    *("accuracy", "rmse", "r2", "cost", "f1_macro", "gbest_loss", "train_loss"),
    *("inter_cluster_distance", "intra_cluster_distance", "quantization_error"),
}


def build_metric_table(results: Results) -> TextTable:
    """Tabulate all metrics of one run and its baselines, with their definitions."""
    rows = []
    for metric in scores.list_metrics(results):
        finite_values = list(filter(isfinite, results.metrics[metric]))
        definition = scores.METRIC_DEFINITIONS.get(metric, "")
        if (undefined_count := results.trials - len(finite_values)) > 0:
            definition += f" (undefined in {scores.format_count(undefined_count, 'trial')})"
        value_range = (min(finite_values), max(finite_values)) if finite_values else None
        rows.append(
            [
                get_metric_name(metric),
                scores.format_mean_and_std(results, metric),
                scores.format_range(metric, compute_confidence_interval(results, metric)),
                scores.format_range(metric, value_range),
                *(scores.format_mean_and_std(results, metric, name) for name in results.baselines),
                definition,
            ]
        )
    baseline_columns = [
        f"{get_baseline_name(results, name)} baseline" for name in results.baselines
    ]
    header = ["Metric", "Mean ± std", "95% CI", "Range", *baseline_columns, "Definition"]
    return build_table("", header, rows, "lrrr" + "r" * len(baseline_columns) + "p")


def build_dataset_table(results_by_dataset: dict[str, Results]) -> TextTable:
    """Tabulate the shape, target and class sizes of every data set."""
    rows = []
    for dataset, results in results_by_dataset.items():
        classes, class_counts = results.classes, results.class_counts
        sizes = [f"{name}: {count:,}" for name, count in zip(classes, class_counts, strict=False)]
        if len(sizes) > MAX_LISTED_CLASSES:
            sizes = [f"{min(class_counts):,} to {max(class_counts):,}"]
        counts = (results.rows, results.features, len(classes), results.missing_cells)
        target = results.target or "none"
        rows.append([dataset, *(f"{count:,}" for count in counts), target, "; ".join(sizes)])
    header = ["Data set", "Rows", "Features", "Classes", "Missing values", "Target", "Class sizes"]
    return build_table("", header, rows, "lrrrrwp")


def build_config_table(results: Results) -> TextTable:
    """Tabulate the run's config values and library versions."""
    entries = flatten_config(results.config) | flatten_config(results.versions, "version of ")
    return build_table(
        "All config keys", ["Key", "Value"], entries.items(), "lp", is_collapsed=True
    )


def build_overview_tables(groups: list[ComparisonGroup]) -> list[TextTable]:
    """Return one table of runs by data sets for each kind of evaluation rows."""
    return [
        _build_overview_table(row_groups)
        for row_groups in group_by(groups, lambda group: group.evaluation_rows).values()
        if len(row_groups) > 1  # A single group would duplicate its ranking table.
    ]


def format_group_heading(group: ComparisonGroup) -> str:
    return f"{_get_model_kind(group)}: {get_metric_name(group.metric)} on {group.evaluation_rows}"


def build_score_cell(run: Run, group: ComparisonGroup) -> Cell:
    """Return the run's ranking metric, marked as best if it ties or exceeds all other runs'."""
    best_score = get_signed_score(group.runs[0])
    is_best = (
        len(group.runs) > 1
        and isfinite(best_score)
        and isclose(get_signed_score(run), best_score, rel_tol=RELATIVE_TOLERANCE)
    )
    return Cell(scores.format_mean_and_std(run.results, group.metric), is_best)


def build_ranking_table(group: ComparisonGroup, sweep: Sweep) -> TextTable:
    """Tabulate the runs of `group` against the best run, followed by that run's baselines."""
    verdicts = ["", *(test.describe_verdict(test.second) for test in group.pairwise_tests)]
    metric, best_results = group.metric, group.runs[0].results
    rows: list[list[str | Cell]] = [
        [
            _build_link_cell(run, sweep),
            build_score_cell(run, group),
            verdict,
            scores.format_range(metric, compute_confidence_interval(run.results, metric)),
            str(run.results.trials),
            scores.format_fit_seconds(run.results),
        ]
        for run, verdict in zip(group.runs, verdicts, strict=False)
    ]
    for baseline in best_results.baselines:
        score = scores.format_mean_and_std(best_results, metric, baseline)
        rows.append([f"{get_baseline_name(best_results, baseline)} baseline", score, *[""] * 4])
    header = ["Run", get_metric_name(metric), "Against the best", "95% CI", "Trials", "Seconds"]
    note = format_baseline_warnings(best_results)
    return build_table(format_group_heading(group), header, rows, "lrw", note)


def build_pairwise_table(groups: list[ComparisonGroup]) -> TextTable:
    """Tabulate the difference, p-values and verdict of every tested pair of runs."""
    rows = [
        [
            *(test.first.title, test.second.title, test.test_name),
            scores.format_score(group.metric, test.difference.mean),
            scores.format_range(group.metric, test.difference.confidence_interval),
            *map(format_p_value, (test.difference.p_value, test.adjusted_p_value)),
            test.describe_verdict(test.first),
        ]
        for group in groups
        for test in group.pairwise_tests
    ]
    header = ["Run", "Against", "Test", "Difference", "95% CI", "p", "Holm-adjusted p", "Verdict"]
    note = (
        "The difference and the verdict are those of the run in the first column. Confidence "
        "intervals are not adjusted for multiple comparisons; verdicts follow the Holm-adjusted p."
    )
    return build_table("Pairwise tests", header, rows, "llwrrrrw", note, is_collapsed=True)


def build_baseline_table(results: Results) -> TextTable:
    """Tabulate the network's test against each baseline."""
    metric = scores.get_main_metric(results)
    rows = (
        [
            f"{baseline_name} baseline",
            test_name,
            scores.format_score(metric, difference.mean),
            scores.format_range(metric, difference.confidence_interval),
            format_p_value(difference.p_value),
            verdict,
        ]
        for baseline_name, test_name, difference, verdict in compare_with_baselines(results)
    )
    header = ["Against", "Test", "Difference", "95% CI", "p", "Verdict"]
    note = f"{get_metric_name(metric)}: the difference and the verdict are the network's."
    return build_table("Tests against the baselines", header, rows, "lwrrrw", note)


def build_task_tables(runs: list[Run], include_all_metrics: bool) -> list[TextTable]:
    """Return one table of runs by metrics for each task and kind of evaluation rows.

    Without `include_all_metrics`, the columns are `SUMMARY_METRICS` and the ranking metrics.
    """
    tables = []
    for title, task_runs in group_by(runs, _format_task_title).items():
        metrics = scores.list_metrics(*(run.results for run in task_runs))
        if not include_all_metrics:
            ranking_metrics = (scores.get_key_metrics(run.results)[:1] for run in task_runs)
            selected_metrics = SUMMARY_METRICS.union(*ranking_metrics)
            metrics = [metric for metric in metrics if metric in selected_metrics]
        rows = (
            [
                *(run.dataset, run.title, str(run.results.trials)),
                *(scores.format_mean_and_std(run.results, metric) for metric in metrics),
                scores.format_fit_seconds(run.results),
            ]
            for run in task_runs
        )
        note = "Mean ± standard deviation over trials; seconds are for all trials together."
        if task_runs[0].results.task == "clustering":
            note += " Distances are in the space that was clustered, so they depend on the scaling."
        if "gbest_loss" in metrics:
            note += f" {GBEST_LOSS_DEFINITION}"
        header = ["Data set", "Run", "Trials", *map(get_metric_name, metrics), "Seconds"]
        tables.append(build_table(title, header, rows, "ll", note))
    return tables


def build_pso_table(runs: list[Run]) -> TextTable:
    """Tabulate the `PSO_KEYS` of the networks that were trained by PSO."""
    rows = []
    for run in runs:
        if run.results.method == "fnn_pso":
            config = flatten_config(run.results.config)
            values = (config.get(f"pso.{key}", "") for key in PSO_KEYS)
            rows.append([run.dataset, run.title, *values])
    header = ["Data set", "Run", *PSO_KEYS]
    return build_table("PSO hyperparameters", header, rows, "ll", is_collapsed=True)


def build_warning_table(runs: list[Run]) -> TextTable:
    rows = ([run.dataset, run.title, warning] for run in runs for warning in run.results.warnings)
    return build_table("", ["Data set", "Run", "Warning"], rows, "llp")


def build_failure_table(sweep: Sweep) -> TextTable:
    rows = (
        [sweep.get_relative_path(failure), failure.cause, " ".join(failure.overrides)]
        for failure in sweep.failures
    )
    return build_table("Failed jobs", ["Directory", "Cause", "Overrides"], rows, "lpp")


def format_summary_csv(sweep: Sweep) -> str:
    """Return one row per finished run, with its swept keys and all metrics in full precision."""
    records = [_build_summary_record(run, sweep) for run in sweep.runs]
    header = _merge_keys(records) or ["dataset", "run"]
    rows: list[list] = [header, *([record.get(key, "") for key in header] for record in records)]
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [escape_formulas(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return buffer.getvalue()


def _build_summary_record(run: Run, sweep: Sweep) -> dict[str, object]:
    results = run.results
    record: dict[str, object] = {
        "dataset": run.dataset,
        "run": run.label,
        "method": results.method,
        "protocol": results.protocol,
        **run.swept_values,
        "trials": results.trials,
        "seed": results.seed,
        "folder": sweep.get_relative_path(run),
        "scored_on": scores.describe_evaluation_rows(results),
        "fit_seconds": results.fit_seconds,
    }
    for metric in scores.list_metrics(results):
        mean, std = compute_mean_and_std(results.metrics[metric])
        low, high = compute_confidence_interval(results, metric)
        for suffix, value in {"mean": mean, "std": std, "low": low, "high": high}.items():
            if isfinite(value):
                record[f"{metric}_{suffix}"] = value
    return record


def _build_overview_table(groups: list[ComparisonGroup]) -> TextTable:
    ranking = Ranking.from_groups(groups)
    mean_ranks = ranking.mean_ranks if ranking else {}
    columns = [{run.title: build_score_cell(run, group) for run in group.runs} for group in groups]
    run_titles = dict.fromkeys(
        [*sorted(mean_ranks, key=mean_ranks.__getitem__), *_merge_keys(columns)]
    )
    if len({group.metric for group in groups}) == 1:
        heading = format_group_heading(groups[0])
        column_names = [group.dataset for group in groups]
    else:
        heading = f"{_get_model_kind(groups[0])} on {groups[0].evaluation_rows}"
        column_names = [f"{group.dataset}, {get_metric_name(group.metric)}" for group in groups]
    note = "Mean ± standard deviation over trials; the best is bold."
    if ranking:
        best_rank = min(mean_ranks.values())
        columns.append(
            {title: Cell(f"{rank:.2f}", rank == best_rank) for title, rank in mean_ranks.items()}
        )
        column_names.append("Mean rank")
        note += " Rank 1 is the best; runs that lack a data set are not ranked."
        note += f" {ranking.describe_verdict()}"
    rows = ([title, *(column.get(title, "") for column in columns)] for title in run_titles)
    return build_table(heading, ["Run", *column_names], rows, note=note)


def _merge_keys(mappings: list[dict]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _get_model_kind(group: ComparisonGroup) -> str:
    return "Clusterings" if group.is_clustering else "Networks"


def _format_task_title(run: Run) -> str:
    evaluation_rows = scores.describe_evaluation_rows(run.results)
    return f"{run.results.task.capitalize()}, scored on {evaluation_rows}"


def _build_link_cell(run: Run, sweep: Sweep) -> Cell:
    """Return the run's title, linked to its report if that exists."""
    url = quote(f"./{sweep.get_relative_path(run)}/{PAGE_FILE_NAME}", errors="surrogateescape")
    return Cell(run.title, link=url if (run.directory / PAGE_FILE_NAME).exists() else "")
