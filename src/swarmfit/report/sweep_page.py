"""The HTML report and the summary files of a directory of runs."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from swarmfit import atomic_io
from swarmfit.report import curve_plots, markup, plotting, scores, tables
from swarmfit.report.command import format_command
from swarmfit.report.comparison import ComparisonGroup, group_comparable_runs
from swarmfit.report.comparison_plots import plot_comparisons
from swarmfit.report.local_paths import strip_directories
from swarmfit.report.page import (
    FIXED_SPLIT_NOTE,
    RESAMPLED_SPLIT_NOTE,
    SIGNIFICANCE_NOTE,
    Card,
    FileContents,
    Page,
    Section,
)
from swarmfit.report.plotting import RenderedFigure
from swarmfit.report.projection_plots import plot_clusters
from swarmfit.report.rank_tests import Ranking
from swarmfit.report.run_page import plot_run_results
from swarmfit.report.sweep import Run, Sweep, group_by
from swarmfit.storage.results import (
    SWEEP_FILES,
    SWEEP_MANIFEST_FILE,
    SWEEP_METADATA_DIRECTORY,
    compute_mean_and_std,
    load_details,
)

EVALUATION_NOTE = (
    "Networks are scored on held-out rows. Clusterings are fitted without labels and scored on all "
    "rows. The scores are not comparable, so the two are ranked separately and never tested "
    "against each other."
)


def write_sweep(folder: Path | str, write_html: bool = True) -> Sweep:
    """Write `summary.csv`, `summary.md` and `summary.tex` for the runs under a directory.

    Args:
        folder: The directory to search for runs, and to write to.
        write_html: Whether to also write `report.html` and `figures/`.

    Returns:
        The runs and failed jobs that were found.
    """
    sweep = Sweep.load(Path(folder))
    groups = group_comparable_runs(sweep.runs)
    summary_tables = [
        *tables.build_overview_tables(groups),
        *tables.build_task_tables(sweep.runs, include_all_metrics=False),
    ]
    if sweep.failures:
        summary_tables.append(tables.build_failure_table(sweep))
    files: FileContents = {
        sweep.directory / "summary.csv": tables.format_summary_csv(sweep).encode(errors="replace"),
        sweep.directory / "summary.md": "\n".join(map(markup.format_markdown, summary_tables)),
        sweep.directory / "summary.tex": "\n".join(map(markup.format_latex, summary_tables)),
    }
    if (sweep.directory / SWEEP_METADATA_DIRECTORY).is_dir():
        atomic_io.register_files(sweep.directory, SWEEP_FILES)
    if write_html:
        files |= _build_page(sweep, groups).render_files(sweep.directory)
    atomic_io.write_files(files)
    return sweep


def _build_page(sweep: Sweep, groups: list[ComparisonGroup]) -> Page:
    failure_section = Section("Failed jobs", tables=[tables.build_failure_table(sweep)])
    command = _get_sweep_command(sweep)
    if not sweep.runs:
        return Page("Every job failed", "", {}, [failure_section], command)
    cards: dict[str, list[Card]] = {}
    for group in groups:
        best_run = group.runs[0]
        score = scores.format_mean_and_std(best_run.results, group.metric)
        card = Card(group.dataset, score, best_run.title, group.describe_best_run())
        cards.setdefault(tables.format_group_heading(group), []).append(card)
    groups_by_dataset = group_by(groups, lambda group: group.dataset)
    dataset_table = tables.build_dataset_table({run.dataset: run.results for run in sweep.runs})
    sections = [
        failure_section,
        Section("Warnings", tables=[tables.build_warning_table(sweep.runs)]),
        Section(
            "Overview",
            [EVALUATION_NOTE] if len(groups) > 1 else [],
            tables.build_overview_tables(groups),
            _plot_rank_diagrams(groups),
        ),
        *(
            _build_dataset_section(sweep, dataset_number, dataset_groups)
            for dataset_number, dataset_groups in enumerate(groups_by_dataset.values(), 1)
        ),
        Section(
            "All metrics", tables=tables.build_task_tables(sweep.runs, include_all_metrics=True)
        ),
        Section(
            "Data and configuration", tables=[dataset_table, tables.build_pso_table(sweep.runs)]
        ),
        Section("Statistical methods", [RESAMPLED_SPLIT_NOTE, FIXED_SPLIT_NOTE, SIGNIFICANCE_NOTE]),
    ]
    title = f"{scores.format_count(len(sweep.runs), 'run')} on "
    title += scores.format_count(len(groups_by_dataset), "data set")
    if sweep.failures:
        title += f"; {scores.format_count(len(sweep.failures), 'job')} failed"
    subtitle = "The best run on each data set: mean ± standard deviation over its trials."
    return Page(title, subtitle if cards else "", cards, sections, command)


def _get_sweep_command(sweep: Sweep) -> str:
    """Return the command in the sweep's manifest, or the report command if there is none."""
    try:
        arguments = json.loads((sweep.directory / SWEEP_MANIFEST_FILE).read_bytes())["arguments"]
        return format_command(map(strip_directories, arguments))
    except OSError, ValueError, KeyError, TypeError:
        return "swarmfit-report DIR"


def _plot_rank_diagrams(groups: list[ComparisonGroup]) -> list[RenderedFigure]:
    groups_by_rows = group_by(groups, lambda group: group.evaluation_rows)
    with plotting.use_report_style():
        return [
            ranking.plot_diagram(f"ranks-{number}", f"On {evaluation_rows}")
            for number, (evaluation_rows, row_groups) in enumerate(groups_by_rows.items(), 1)
            if (ranking := Ranking.from_groups(row_groups))
        ]


def _build_dataset_section(
    sweep: Sweep, dataset_number: int, groups: list[ComparisonGroup]
) -> Section:
    """Return the rankings, tests and figures of `groups`, which share one data set."""
    dataset = groups[0].dataset
    with plotting.use_report_style():
        figures = list(plot_comparisons(groups))
        for group_number, group in enumerate(groups, 1):
            figures += (
                RenderedFigure(f"{prefix}-{group_number}-{name}", f"{run.title}. {caption}", svg)
                for prefix, run, (name, caption, svg) in _plot_example_runs(group.runs)
            )
    # `dataset_number` distinguishes names that are equal after sanitizing.
    dataset_prefix = f"{dataset_number}-{dataset[:40]}"
    figures = [
        figure._replace(name=re.sub(r"[^A-Za-z0-9_]+", "-", f"{dataset_prefix}-{figure.name}"))
        for figure in figures
    ]
    ranking_tables = [tables.build_ranking_table(group, sweep) for group in groups]
    pairwise_table = tables.build_pairwise_table(groups)
    return Section(dataset, tables=[*ranking_tables, pairwise_table], figures=figures)


def _plot_example_runs(runs: list[Run]) -> Iterator[tuple[str, Run, RenderedFigure]]:
    """Yield a file name prefix, a run and a figure for the results of the best run, `runs[0]`.

    Another run is added if it shows local optima, or `clusters=auto`, and the best does not.
    """
    best_run = runs[0]
    for figure in plot_run_results(best_run.results, load_details(best_run.directory)):
        yield "best", best_run, figure
    unstable_run = max(runs, key=_compute_objective_variation)
    if _compute_objective_variation(unstable_run) > _compute_objective_variation(best_run) + 0.01:
        details = load_details(unstable_run.directory)
        for figure in islice(plot_clusters(unstable_run.results, details), 2):
            yield "optima", unstable_run, figure
    auto_run = next((run for run in runs if run.results.selection), best_run)
    if auto_run is not best_run:
        yield "auto", auto_run, curve_plots.plot_cluster_selection(auto_run.results.selection)


def _compute_objective_variation(run: Run) -> float:
    """Return the coefficient of variation of the objective over trials, or 0 if undefined."""
    mean, std = compute_mean_and_std(run.results.metrics.get("objective", []))
    return std / mean if mean > 0 else 0.0
