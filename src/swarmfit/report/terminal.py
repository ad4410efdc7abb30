"""Summaries for the terminal. Cells are `Text`, so that brackets are never parsed as markup."""

from collections.abc import Iterable

import numpy as np
from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from swarmfit.report import scores, tables
from swarmfit.report.baselines import format_baseline_warnings
from swarmfit.report.cluster_profiles import AMBIGUOUS_COLUMN, ClusterProfiles
from swarmfit.report.comparison import group_comparable_runs
from swarmfit.report.display_names import get_baseline_name
from swarmfit.report.importance_plots import describe_importance
from swarmfit.report.markup import replace_control_characters
from swarmfit.report.sweep import Sweep, group_by
from swarmfit.storage.results import Results

MAX_CLUSTERS = 12


def render_run_summary(results: Results, details: dict[str, np.ndarray]) -> RenderableType:
    """Return a run's key metrics, with its cluster profiles or most important features."""
    title = (
        f"{results.method} on {results.dataset}: {scores.format_count(results.trials, 'trial')} "
        f"in {scores.format_fit_seconds(results)} s, "
        f"scored on {scores.describe_evaluation_rows(results)}"
    )
    renderables: list[RenderableType] = [_create_text(title, "bold")]
    if profiles := ClusterProfiles.from_run(results, details):
        renderables += _render_clusters(profiles)
    renderables.append(_render_key_metrics(results))
    if warnings := format_baseline_warnings(results):
        renderables.append(_create_text(warnings, "bold"))
    return Group(*renderables, *map(_create_text, describe_importance(results, details)))


def render_sweep_summary(sweep: Sweep) -> RenderableType:
    """Return the runs' ranking metrics, best first within a data set, and the failed jobs."""
    renderables: list[RenderableType] = []
    groups_by_heading = group_by(group_comparable_runs(sweep.runs), tables.format_group_heading)
    for heading, groups in groups_by_heading.items():
        table = _create_table(["data set", "run"], ["mean ± std", "seconds"])
        for group in groups:
            for run in group.runs:
                score = tables.build_score_cell(run, group)
                cells = (run.dataset, run.label, score.text, scores.format_fit_seconds(run.results))
                table.add_row(*map(_create_text, cells), style="bold" if score.is_best else "")
        renderables += [_create_text(heading, "bold"), table, Text()]
    for failure in sweep.failures:
        title = " ".join([f"Failed: job {sweep.get_relative_path(failure)}", *failure.overrides])
        renderables += [_create_text(title, "bold red"), _create_text(f"  {failure.cause}")]
    return Group(*renderables)


def _render_key_metrics(results: Results) -> Table:
    baseline_columns = [get_baseline_name(results, name).lower() for name in results.baselines]
    table = _create_table(["metric"], ["mean ± std", *baseline_columns])
    for metric in [*scores.get_key_metrics(results), *scores.list_user_metrics(results)]:
        cells = (
            scores.format_mean_and_std(results, metric, baseline)
            for baseline in (None, *results.baselines)
        )
        table.add_row(*map(_create_text, (metric, *cells)))
    return table


def _render_clusters(profiles: ClusterProfiles) -> list[RenderableType]:
    summary = profiles.build_summary_table()
    # The feature descriptions need the width, and `describe_clustering` gives the ambiguous total.
    indices = [index for index, name in enumerate(summary.header) if name != AMBIGUOUS_COLUMN]
    table = _create_table([summary.header[index] for index in indices], [])
    for row in summary.rows[:MAX_CLUSTERS]:
        table.add_row(*(_create_text(row[index].text) for index in indices))
    omitted_count = len(profiles.centers) - MAX_CLUSTERS
    return [
        _create_text(" ".join(profiles.describe_clustering())),
        table,
        _create_text(f"... and {omitted_count} more" if omitted_count > 0 else ""),
    ]


def _create_table(text_columns: Iterable[str], number_columns: Iterable[str]) -> Table:
    return Table(
        *(Column(_create_text(name), overflow="fold") for name in text_columns),
        *(Column(_create_text(name), justify="right", no_wrap=True) for name in number_columns),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )


def _create_text(content: str, style: str = "") -> Text:
    return Text(replace_control_characters(content), style)
