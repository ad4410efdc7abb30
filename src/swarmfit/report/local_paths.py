"""Removal of local directory names from reports, which are shared with other people."""

import re
from dataclasses import replace
from typing import Any

from swarmfit.storage.overrides import unquote_override
from swarmfit.storage.results import Results

# The directory part of an absolute POSIX or Windows path.
DIRECTORY_PATTERN = r"(?<![^\s='\"(])(?:[A-Za-z]:\\|[/\\]\\?(?!\s))(?:(?:(?! /)[^/\\\n])*[/\\])+"


def strip_local_paths(results: Results) -> Results:
    """Return a copy with only base names in the config, overrides, notes and warnings."""
    return replace(
        results,
        config=strip_directories(results.config),
        overrides=[strip_directories(unquote_override(item)) for item in results.overrides],
        notes=[*map(strip_directories, results.notes)],
        warnings=[*map(strip_directories, results.warnings)],
    )


def strip_directories(value: Any) -> Any:
    """Replace absolute paths by their base names in a string or a nested dict of strings.

    Values of other types are returned unchanged.
    """
    if isinstance(value, dict):
        return {key: strip_directories(item) for key, item in value.items()}
    return re.sub(DIRECTORY_PATTERN, "", value) if isinstance(value, str) else value
