"""Comparison of runs across data sets by rank, following Demšar (2006).

Friedman's test determines whether any mean ranks differ. If so, Nemenyi's *critical difference*
determines which pairs differ. Two runs are compared with Wilcoxon's signed-rank test.
"""

from dataclasses import dataclass
from functools import cached_property
from textwrap import fill

import numpy as np

from swarmfit.report import plotting
from swarmfit.report.comparison import ComparisonGroup, get_signed_score
from swarmfit.report.plotting import FOREGROUND, RenderedFigure
from swarmfit.report.statistics import Estimate
from swarmfit.report.sweep import Run
from swarmfit.report.verdicts import SIGNIFICANCE_LEVEL, Verdict, decide_verdict, format_p_value

MAX_PLOTTED_RUNS = 25


@dataclass
class Ranking:
    """The runs whose label occurs on every data set, and their scores, (data sets, runs)."""

    runs: list[Run]
    signed_scores: np.ndarray

    @classmethod
    def from_groups(cls, groups: list[ComparisonGroup]) -> Ranking | None:
        """Return None for fewer than two groups or common labels. Scores tie at six digits."""
        group_scores = [
            {run.label: _round_score(get_signed_score(run)) for run in group.runs}
            for group in groups
        ]
        runs = [run for run in groups[0].runs if all(run.label in row for row in group_scores)]
        if len(groups) < 2 or len(runs) < 2:
            return None
        return cls(runs, np.array([[row[run.label] for run in runs] for row in group_scores]))

    @cached_property
    def ranks(self) -> np.ndarray:
        """(data sets, runs). The best run has rank 1, and tied runs get their average rank."""
        from scipy.stats import rankdata  # Slow to import.

        return rankdata(-self.signed_scores, axis=1)

    @property
    def mean_ranks(self) -> dict[str, float]:
        """The mean over data sets, by run title."""
        return {
            run.title: float(rank) for run, rank in zip(self.runs, self.ranks.mean(0), strict=True)
        }

    @cached_property
    def p_value(self) -> float:
        from scipy.stats import friedmanchisquare, wilcoxon

        if not np.ptp(self.ranks):
            return 1.0
        if len(self.runs) == 2:
            return float(wilcoxon(self._differences).pvalue)
        return float(friedmanchisquare(*self.ranks.T).pvalue)

    @cached_property
    def critical_difference(self) -> float:
        from scipy.stats import studentized_range

        dataset_count, run_count = self.signed_scores.shape
        quantile = studentized_range.ppf(1 - SIGNIFICANCE_LEVEL, run_count, np.inf)
        return float(quantile * np.sqrt(run_count * (run_count + 1) / (12 * dataset_count)))

    def describe_verdict(self) -> str:
        """Return the test's name, p-value and conclusion as text."""
        test_name = "Wilcoxon's test" if len(self.runs) == 2 else "Friedman's test"
        p_value = format_p_value(self.p_value, "p")
        result = f"{test_name} over {len(self.signed_scores)} data sets gives {p_value}"
        verdict = self._decide_overall_verdict()
        if verdict is Verdict.NOT_SIGNIFICANT:
            return f"{result}: {verdict}."
        if len(self.runs) == 2:
            return f"{result}: {self.runs[0].title} is {verdict} than {self.runs[1].title}."
        return (
            f"{result}. By Nemenyi's test, mean ranks more than "
            f"{self.critical_difference:.2f} apart differ significantly."
        )

    def find_cliques(self) -> list[tuple[float, float]]:
        """Return the maximal intervals of mean ranks in which no two runs differ significantly."""
        mean_ranks = sorted(self.mean_ranks.values())
        max_difference = self.critical_difference if len(mean_ranks) > 2 else 0.0
        if self._decide_overall_verdict() is Verdict.NOT_SIGNIFICANT:
            max_difference = np.inf
        low_by_high = {
            max(rank for rank in mean_ranks if rank - low <= max_difference): low
            for low in reversed(mean_ranks)
        }
        return sorted((low, high) for high, low in low_by_high.items() if low < high)

    def plot_diagram(self, name: str, heading: str) -> RenderedFigure:
        """Plot the mean ranks and cliques, and the critical difference for three or more runs."""
        mean_ranks = sorted(self.mean_ranks.items(), key=lambda item: item[1])[:MAX_PLOTTED_RUNS]
        style_indices = {run.title: run.style_index for run in self.runs}
        axes = plotting.create_axes("mean rank (1 is the best)", "", grid="x")
        for y, (title, rank) in enumerate(mean_ranks):
            axes.plot(rank, y, **plotting.get_marker_style(style_indices[title]), ms=8, zorder=3)
            axes.vlines(rank, -0.8, y, color="#c5cbd3", lw=0.8)
        cliques = self.find_cliques()
        for index, clique in enumerate(cliques):
            label = None if index else Verdict.NOT_SIGNIFICANT
            axes.plot(clique, [-0.8 - 0.3 * index] * 2, color=FOREGROUND, lw=3, label=label)
        top = -1.5 - 0.3 * len(cliques)
        caption = f"{heading}: mean ranks."
        if len(self.runs) > 2:
            caption = (
                f"{heading}: critical-difference diagram. Nemenyi's critical difference at "
                f"the {SIGNIFICANCE_LEVEL:.0%} level is {self.critical_difference:.2f} ranks."
            )
            axes.plot(
                [1, 1 + self.critical_difference],
                [top] * 2,
                "|-",
                color=plotting.COLORS[5],
                label=f"critical difference = {self.critical_difference:.2f}",
            )
        tick_labels = [fill(plotting.truncate_text(title, 64), 32) for title, _ in mean_ranks]
        axes.set_yticks(range(len(mean_ranks)), tick_labels, size=9)
        axes.set_ylim(len(mean_ranks) - 0.5, top - 0.5)
        if len(self.runs) > MAX_PLOTTED_RUNS:
            caption += f" The best {MAX_PLOTTED_RUNS} runs are shown."
        caption += f" {self.describe_verdict()}"
        return plotting.render_figure(axes, name, caption, height=1.9 + 0.35 * len(mean_ranks))

    @cached_property
    def _differences(self) -> np.ndarray:
        """The first run's signed score minus the second's, (data sets,)."""
        first, second = np.nan_to_num(self.signed_scores, neginf=-1e300).T
        return np.array([_round_score(difference) for difference in first - second])

    def _decide_overall_verdict(self) -> Verdict:
        """Return the verdict on the first of two runs, or else on the best mean rank."""
        from scipy.stats import rankdata

        advantage = np.ptp(self.ranks.mean(0))
        if len(self.runs) == 2:  # Wilcoxon's direction can differ from that of the mean ranks.
            differences = self._differences[self._differences != 0]
            advantage = np.sign(differences) @ rankdata(np.abs(differences))
        return decide_verdict(Estimate(float(advantage), np.nan, np.nan), self.p_value)


def _round_score(score: float) -> float:
    """Round to six significant digits, so that floating-point error does not break ties."""
    return float(f"{score:.6g}")
