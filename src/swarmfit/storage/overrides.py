"""The keys whose values are literal text, and the inverse of quoting those for Hydra."""

import re

DIRECTORY_KEYS = ("hydra.run.dir", "hydra.sweep.dir")  # These may use Hydra's ${now:...}.
PATH_KEYS = ("dataset.path", "dataset.test_path", "resume", *DIRECTORY_KEYS)
NAME_KEYS = (
    *("dataset.target", "dataset.sheet", "dataset.name", "dataset.decimal", "dataset.delimiter"),
    *("split.group", "split.time"),
)
LIST_KEYS = ("dataset.drop", "dataset.keep", "dataset.categorical", "dataset.missing")

_QUOTED_PATTERN = r"'(?:[^'\\]|\\.)*'"


def unquote_override(override: str) -> str:
    """Return a single run's `override` as a user types it, inverting `normalize_overrides`."""
    key, _, value = override.partition("=")
    if key.startswith("++trainer."):
        return override.removeprefix("++")
    if key in (*PATH_KEYS, *NAME_KEYS) and re.fullmatch(_QUOTED_PATTERN, value):
        return f"{key}={_unquote_text(value)}"
    if key in LIST_KEYS:
        items = re.sub(_QUOTED_PATTERN, lambda match: _unquote_text(match[0], True), value)
        return f"{key}={items}"
    return override


def _unquote_text(quoted_text: str, is_list_item: bool = False) -> str:
    """Remove the quotes and escapes of `quoted_text`, unless the result has another meaning."""
    # Backslashes are doubled only before a quote, at the end, and before an interpolation.
    text = re.sub(r"(\\*)\1(?:\\(')|\Z)", r"\1\2", quoted_text[1:-1])
    if re.search(r"(?<!\\)(\\\\)*\$\{", text):  # An interpolation that the user requested
        return quoted_text
    text = re.sub(r"(\\*)\1\\\$\{", r"\1${", text)
    is_syntax = re.fullmatch(r"|null|-?\d+|['\"].*|.*\],\[.*", text)
    return quoted_text if is_syntax or (is_list_item and re.search(r",|^\s|\s$", text)) else text
