"""Permutation feature importance: its figure, significance tests and summary."""

from collections.abc import Iterator

import numpy as np

from swarmfit.report import plotting, statistics
from swarmfit.report.comparison import estimate_trial_difference
from swarmfit.report.plotting import COLORS, FOREGROUND, Details, RenderedFigure
from swarmfit.report.verdicts import Verdict, decide_verdict
from swarmfit.storage.results import Results

MAX_PLOTTED_COLUMNS, MAX_LISTED_COLUMNS = 15, 5
MIN_RELATIVE_IMPORTANCE = 0.1  # A listed column exceeds this fraction of the largest importance.


def describe_importance(results: Results, details: Details) -> list[str]:
    """Return a sentence that lists the most important columns, or [] if none was measured."""
    if "importance" not in details:
        return []
    order, mean, _ = _rank_columns(details["importance"])
    top_columns = order[(mean > 0) & (mean > MIN_RELATIVE_IMPORTANCE * mean[0])]
    if not len(top_columns):
        return ["No feature has a positive permutation importance."]
    verdicts = _decide_importance_verdicts(results, details["importance"])
    significant_columns = [column for column in top_columns if verdicts[column].is_better]
    if not significant_columns and verdicts[top_columns[0]] is not Verdict.TOO_FEW_TRIALS:
        name = results.columns[top_columns[0]]
        return [f"The largest importance, of {name}, is not significantly above 0."]
    listed_columns = (significant_columns or list(top_columns))[:MAX_LISTED_COLUMNS]
    names = ", ".join(results.columns[column] for column in listed_columns)
    adjective = "Most important" if listed_columns[0] == top_columns[0] else "Important"
    noun = "feature" if len(listed_columns) == 1 else "features"
    caveat = "" if significant_columns else f" ({Verdict.TOO_FEW_TRIALS} to test)"
    return [f"{adjective} {noun}: {names}{caveat}."]


def plot_importance(results: Results, details: Details) -> Iterator[RenderedFigure]:
    """Plot the largest permutation importances, if the run measured them."""
    if "importance" not in details:
        return
    order, mean, std = _rank_columns(details["importance"])
    error_name = "log loss" if results.classes else "RMSE"
    axes = plotting.create_axes(f"increase in {error_name} when permuted", "", grid="x")
    axes.barh(range(len(order)), mean, xerr=std, height=0.6, color=COLORS[4], ecolor=FOREGROUND)
    plotting.set_category_ticks(axes.yaxis, [results.columns[column] for column in order])
    axes.invert_yaxis()
    caption = (
        "Permutation importance on a sample of up to 1,000 held-out rows: mean and standard "
        "deviation over trials. Correlated features can all have a low importance."
    )
    if len(order) < len(results.columns):
        caption += f" The {len(order)} largest of {len(results.columns):,} are shown."
    height = 1.2 + 0.22 * max(len(order), 6)
    yield plotting.render_figure(axes, "importance", caption, height)


def _rank_columns(importance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the top columns of `importance`, (trials, columns): index, mean and std."""
    masked = np.ma.masked_invalid(importance.astype(float))
    mean, std = masked.mean(0).filled(0), masked.std(0, ddof=1).filled(0)
    order = np.argsort(-mean, kind="stable")[:MAX_PLOTTED_COLUMNS]
    return order, mean[order], std[order]


def _decide_importance_verdicts(results: Results, importance: np.ndarray) -> list[Verdict]:
    """Test each column of `importance`, (trials, columns), against 0, with Holm's correction."""
    zeros = [0.0] * len(importance)
    estimates = [
        estimate_trial_difference(results, values, zeros) for values in importance.T.tolist()
    ]
    p_values = statistics.adjust_p_values([estimate.p_value for estimate in estimates])
    return list(map(decide_verdict, estimates, p_values, strict=True))
