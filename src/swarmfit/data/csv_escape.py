"""Escaping text so that a spreadsheet application does not evaluate it as a formula."""

import re

_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]")
_BEFORE_FORMULA = re.compile(r"^(?=[\t\n]|\s*[-+=@])|(?:;|(?<=.)\t)(?= *[-+=@])")


def escape_formulas(cell: str) -> str:
    """Insert an apostrophe into `cell` wherever a spreadsheet would start a formula.

    That includes after a semicolon or tab, which some applications treat as a delimiter.
    A number is returned unchanged.
    """
    if _PLAIN_NUMBER.fullmatch(cell):
        return cell
    return _BEFORE_FORMULA.sub(r"\g<0>'", cell.replace("\r", "\n"))
