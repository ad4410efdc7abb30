"""Running Hydra on a command line, and converting its exceptions to short error messages."""

import re
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict

from swarmfit.cli.overrides import is_working_directory_trusted, normalize_overrides
from swarmfit.compute import process_state
from swarmfit.errors import InputError, format_suggestion
from swarmfit.runs.config import (
    format_unknown_key,
    get_search_path,
    resolve_config,
)


def run_hydra(task_function: Callable[[DictConfig], object], arguments: list[str]) -> None:
    """Call `task_function` with the config of each job that `arguments` describe."""
    primary_directory, *other_directories = get_search_path(is_working_directory_trusted(arguments))
    flags = [f"--config-dir={directory}" for directory in other_directories]
    try:
        with (
            process_state.override_attribute(
                sys, "argv", [sys.argv[0], *normalize_overrides(arguments), *flags]
            ),
            # One of Hydra 1.3's help texts is not a string, which argparse would reject.
            process_state.override_attribute(
                ArgumentParser, "_check_help", lambda parser, action: None
            ),
        ):
            hydra.main(str(primary_directory), "config", version_base="1.3")(task_function)()
    except HydraException as error:
        raise InputError(_format_hydra_error(error)) from error


def compose_config(
    overrides: list[str], use_working_directory: bool
) -> tuple[dict[str, Any], Path]:
    """Return the resolved config and the run directory for `overrides`, without starting a job.

    Unlike `hydra.compose`, it takes several directories, and leaves a running application alone.
    """
    setup_globals()  # Registers Hydra's resolvers, such as ${now:...}.
    search_path = create_config_search_path(None)
    for directory in get_search_path(use_working_directory):
        search_path.prepend("main", str(directory), SearchPathQuery(provider="schema"))
    try:
        cfg = ConfigLoaderImpl(search_path).load_configuration("config", overrides, RunMode.RUN)
        with process_state.override_attribute(HydraConfig.instance(), "cfg", None):
            HydraConfig.instance().set_config(cfg)
            run_directory = Path(cfg.hydra.run.dir)
            with open_dict(cfg):
                del cfg["hydra"]
            return resolve_config(cfg), run_directory
    except HydraException as error:
        raise InputError(_format_hydra_error(error)) from error


def _format_hydra_error(error: HydraException) -> str:
    """Return a short message that names the key and its valid values."""
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        options = sorted(error.options)
        suggestion = format_suggestion(name, options)
        return f"{group} must be one of {', '.join(options)}; got {name!r}{suggestion}"
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot parse {error.override!r}; expected KEY=VALUE. Quote a value that has special "
            "characters"
        )
    if match := re.match(r"Could not override '([^']+)'", message):
        return format_unknown_key(match[1])
    if match := re.match(r"Ambiguous value for argument '(.+)'", message):
        return f"{match[1]} has multiple values. Add -m to sweep them, or write a list as [a,b]"
    return message.split("\n\n")[0]
