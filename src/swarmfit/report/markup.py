"""A table of text cells, and its Markdown and LaTeX formats. Cell text is always escaped."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil
from typing import NamedTuple

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | {"²": "$^2$"}
    # After the `\\` that ends a row, `[` and `*` would be parsed as its options.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)
# An underscore inside a word is not emphasis, so metric names need no escapes.
MARKDOWN_SPECIAL_PATTERN = r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])"
MAX_COLUMNS = 8


class Cell(NamedTuple):
    text: str
    is_best: bool = False
    link: str = ""


@dataclass
class TextTable:
    """A table that is independent of the output format.

    Attributes:
        alignment: One letter per column: l for a name, w for a few words, p for a paragraph,
            and r for a right-aligned number.
        is_collapsed: Whether the HTML page initially shows only the title.
    """

    title: str
    header: list[str]
    rows: list[list[Cell]]
    alignment: str
    note: str
    is_collapsed: bool

    def split_columns(self) -> list[TextTable]:
        """Split into tables of at most `MAX_COLUMNS`, which all repeat the leading name columns."""
        name_count = len(self.alignment) - len(self.alignment.lstrip("l"))
        value_columns = range(name_count, len(self.header))
        part_count = max(1, ceil(len(value_columns) / (MAX_COLUMNS - name_count)))
        offsets = [index * len(value_columns) // part_count for index in range(part_count + 1)]
        return [
            self._select_columns([*range(name_count), *value_columns[start:stop]])
            for start, stop in pairwise(offsets)
        ]

    def _select_columns(self, indices: list[int]) -> TextTable:
        return replace(
            self,
            header=[self.header[index] for index in indices],
            rows=[[row[index] for index in indices] for row in self.rows],
            alignment="".join(self.alignment[index] for index in indices),
        )


def build_table(
    title: str,
    header: list[str],
    rows: Iterable[Iterable[str | Cell]],
    alignment: str = "l",
    note: str = "",
    is_collapsed: bool = False,
) -> TextTable:
    """Return a `TextTable`, with strings wrapped in cells and `alignment` padded with "r"."""
    cells = [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    return TextTable(title, header, cells, alignment.ljust(len(header), "r"), note, is_collapsed)


def replace_control_characters(text: object) -> str:
    """Return `text` as one line, with spaces for terminal control codes and invalid XML."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", " ", str(text))


def format_markdown(table: TextTable) -> str:
    """Return a heading, a pipe table with the best cells in bold, and the note."""
    header = [_escape_markdown(name) for name in table.header]
    delimiter_row = ["--:" if letter == "r" else ":--" for letter in table.alignment]
    body = [[_escape_markdown(cell.text, cell.is_best) for cell in row] for row in table.rows]
    lines = [f"| {' | '.join(row)} |\n" for row in [header, delimiter_row, *body]]
    note = f"\n{_escape_markdown(table.note)}\n" if table.note else ""
    return f"## {_escape_markdown(table.title)}\n\n{''.join(lines)}{note}"


def format_latex(table: TextTable) -> str:
    """Return a `table` environment that needs no package; with graphicx it shrinks to fit."""
    column_spec = table.alignment.replace("w", "l").replace("p", "p{0.4\\linewidth}")
    body = [[_escape_latex(cell.text, cell.is_best) for cell in row] for row in table.rows]
    lines = [
        r"\begin{table}\centering\small",
        rf"\caption{{{_escape_latex(f'{table.title}. {table.note}'.strip())}}}",
        r"\providecommand{\resizebox}[3]{#3}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{column_spec}}}\hline",
        " & ".join(map(_escape_latex, table.header)) + r" \\ \hline",
        *(" & ".join(row) + r" \\" for row in body),
        r"\hline\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escape_markdown(text: str, is_bold: bool = False) -> str:
    text = re.sub(MARKDOWN_SPECIAL_PATTERN, r"\\\g<0>", replace_control_characters(text))
    text = text.replace("&", "&amp;").replace("<", "&lt;")
    return f"**{text}**" if is_bold else text


def _escape_latex(text: str, is_bold: bool = False) -> str:
    text = replace_control_characters(text).translate(LATEX_ESCAPES)
    return rf"\textbf{{{text}}}" if is_bold else text
