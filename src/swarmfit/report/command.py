"""The shell command that reproduces a run or a sweep."""

import re
import shlex
from collections.abc import Iterable

from swarmfit.storage.overrides import DIRECTORY_KEYS


def format_command(arguments: Iterable[str]) -> str:
    """Return a POSIX command line with `arguments`, which writes to a new output directory."""
    retained = [argument for argument in arguments if not argument.startswith(DIRECTORY_KEYS)]
    if any(
        argument.startswith("dataset.path=") for argument in retained
    ):  # It implies dataset=file.
        retained = [argument for argument in retained if argument != "dataset=file"]
    return " ".join(["swarmfit-train", *map(_quote_argument, retained)])


def _quote_argument(argument: str) -> str:
    """Quote only the value of `key=value`, and only if the shell would interpret it."""
    if re.fullmatch(r"[\w@%+=:,./-]+", argument):  # Unlike shlex, this allows non-ASCII letters.
        return argument
    key = match[0] if (match := re.match(r"[\w@+./]+=", argument)) else ""
    value = argument.removeprefix(key)
    if "'" in value and not re.search(r'["$`\\!]', value):
        return f'{key}"{value}"'
    return key + shlex.quote(value)
