"""Inspecting command-line overrides, and normalizing them to Hydra's override grammar."""

import re
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from swarmfit.runs.config import escape_interpolations
from swarmfit.storage.overrides import DIRECTORY_KEYS, LIST_KEYS, NAME_KEYS, PATH_KEYS


def get_override(arguments: list[str], key: str) -> str | None:
    """Return the last value that `arguments` assign to `key`, or `None`."""
    assignments = (argument.lstrip("+").partition("=") for argument in arguments)
    return {name: value for name, separator, value in assignments if separator}.get(key)


def drop_overrides(arguments: list[str], *prefixes: str) -> list[str]:
    """Return the `arguments` that start with none of `prefixes`, ignoring a leading `+` or `~`."""
    return [argument for argument in arguments if not argument.lstrip("+~").startswith(prefixes)]


def is_sweep(arguments: list[str]) -> bool:
    """Return whether `arguments` request a multirun or a hyperparameter search."""
    return (
        "-m" in arguments
        or "--multirun" in arguments
        or get_override(arguments, "hydra.mode") == "MULTIRUN"
        or bool(get_override(arguments, "tune"))
    )


def is_resuming(arguments: list[str]) -> bool:
    """Return whether `arguments` set `resume` to a path."""
    return get_override(arguments, "resume") not in (None, "null")


def is_working_directory_trusted(arguments: list[str]) -> bool:
    """Return whether code and configs may be loaded from the working directory.

    When resuming, it may be a run directory from an untrusted source.
    """
    return not is_resuming(arguments) or get_override(arguments, "trust_code") == "true"


def normalize_overrides(arguments: list[str]) -> list[str]:
    """Quote literal values for Hydra, and add `dataset=file` and `--multirun` where implied."""
    is_multirun = is_sweep(arguments)
    normalized = [_normalize_argument(argument, is_multirun) for argument in arguments]
    has_source = any(get_override(arguments, key) for key in ("dataset.path", "dataset._target_"))
    if has_source and not (get_override(arguments, "dataset") or get_override(arguments, "resume")):
        normalized.append("dataset=file")
    # argparse requires the overrides to be contiguous, so flags and their values go last.
    flags = [argument for argument in normalized if re.match(r"-|[^~=]*$", argument)]
    overrides = [argument for argument in normalized if argument not in flags]
    return [*overrides, *flags, *["--multirun"] * is_multirun]


def quote_text(text: str) -> str:
    """Return `text` as a single-quoted Hydra string. Interpolations in it stay active."""
    return QuotedString(text, Quote.single).with_quotes()


def quote_literal(text: str) -> str:
    """Return `text` as a single-quoted Hydra string, with its interpolations escaped."""
    return quote_text(escape_interpolations(text))


def format_sweep_directory_override(sweep_directory: Path) -> str:
    """Return the override that sets `hydra.sweep.dir`."""
    return f"hydra.sweep.dir={quote_text(str(sweep_directory))}"


def _normalize_argument(argument: str, is_multirun: bool) -> str:
    key, _, value = argument.partition("=")
    if key.startswith("trainer."):  # Allow Trainer arguments that the config does not list.
        return f"++{argument}"
    if key in ("+dataset._target_", "+estimator._target_"):  # The config has these, as null.
        return argument[1:]
    if key not in (*PATH_KEYS, *NAME_KEYS, *LIST_KEYS):
        return argument
    if not value or value[0] in "'\"" or "],[" in value:
        return argument
    if key in LIST_KEYS and (value[0] == "[" or not is_multirun):
        items = value.removeprefix("[").removesuffix("]").split(",")
        return f"{key}=[{','.join(_quote_name(item.strip()) for item in items if item)}]"
    is_swept = is_multirun and value != "," and not Path(value).exists()
    items = value.split(",") if is_swept else [value]
    if key in PATH_KEYS and value != "null":
        quoted_items = map(quote_text if key in DIRECTORY_KEYS else quote_literal, items)
    else:
        quoted_items = map(_quote_name, items)
    return f"{key}={','.join(quoted_items)}"


def _quote_name(text: str) -> str:
    """Quote a column name. Return an integer index, `null` or quoted `text` unchanged."""
    return text if re.fullmatch(r"null|-?\d+|(['\"]).*\1", text) else quote_literal(text)
