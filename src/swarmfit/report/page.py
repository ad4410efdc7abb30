"""The structure of an HTML report, and its rendering with the template `page.html`."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from swarmfit.report import markup
from swarmfit.report.markup import TextTable
from swarmfit.report.plotting import RenderedFigure

PAGE_FILE_NAME = "report.html"
RESAMPLED_SPLIT_NOTE = (
    "Random splits overlap between trials, so confidence intervals and t-tests use Nadeau and "
    "Bengio's variance correction, which widens the intervals. Trials that repeat a fold are "
    "averaged and count as one."
)
FIXED_SPLIT_NOTE = (
    "The trials of a clustering, or of a network with fixed or later test rows, differ only in "
    "their random numbers. Their intervals and tests apply to these rows, and not to new data."
)
SIGNIFICANCE_NOTE = (
    "Runs with the same splits get a paired t-test, and others Welch's t-test. A difference is "
    "significant if p is below 0.05 after Holm's correction over all pairs in the table. "
    "“No significant difference” does not mean equal."
)

type FileContents = dict[Path, str | bytes]


class Card(NamedTuple):
    """A headline score at the top of a page."""

    title: str
    score: str
    run_title: str
    note: str


@dataclass
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    tables: Sequence[TextTable] = ()
    figures: Sequence[RenderedFigure] = ()


@dataclass
class Page:
    """The content of one HTML report.

    Attributes:
        cards: The cards by heading; an empty heading is not displayed.
        command: The shell command that reproduces the run or sweep.
        summary: Sentences that follow the title.
        links: Extra navigation URLs, by link text.
    """

    title: str
    subtitle: str
    cards: dict[str, list[Card]]
    sections: list[Section]
    command: str
    summary: Sequence[str] = ()
    links: dict[str, str] = field(default_factory=dict)

    def render_files(self, directory: Path) -> FileContents:
        """Return the HTML and SVG files for `directory`, omitting empty tables and sections."""
        for section in self.sections:
            section.tables = [table for table in section.tables if table.rows]
        sections = [
            section
            for section in self.sections
            if any(section.paragraphs) or section.tables or section.figures
        ]
        svg_files: FileContents = {
            directory / "figures" / f"{figure.name}.svg": figure.svg
            for section in sections
            for figure in section.figures
        }
        html = _load_template().render(vars(self), sections=sections)
        return svg_files | {directory / PAGE_FILE_NAME: html}


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader("swarmfit.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: (
            value if isinstance(value, Markup) else markup.replace_control_characters(value)
        ),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: Markup(b64encode(content).decode())
    return environment.get_template("page.html")
