"""Importing and instantiating what a setting names, and the trust policy for stored configs."""

import re
from collections.abc import Iterator, Mapping
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from swarmfit.errors import InputError, format_suggestion

TRUSTED_TARGETS = (
    "swarmfit.models.FeedForward",
    "swarmfit.tasks.swarm.SwarmTask",
    "swarmfit.tasks.adam.AdamTask",
    "swarmfit.tasks.clustering.ClusteringTask",
    "swarmfit.tasks.clustering.FuzzyTask",
    "swarmfit.tasks.clustering.SwarmStartTask",
    "swarmfit.tasks.estimator.EstimatorTask",
    "swarmfit.tasks.estimator.GradientBoostingTask",
    "swarmfit.tasks.estimator.RandomForestTask",
    "pytorch_lightning.callbacks.EarlyStopping",
)
# These write files, so they are trusted only if no argument can leave the run directory.
TRUSTED_WRITERS = (
    "pytorch_lightning.callbacks.ModelCheckpoint",
    "pytorch_lightning.loggers.CSVLogger",
)
WRITER_ARGUMENTS = {"monitor", "mode", "filename", "name", "save_top_k", "save_last"}


def import_object(key: str, path: str) -> Any:
    """Import the object at the dotted `path`, such as `my_models.Net`. Errors name `key`."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"{key}: cannot import {path!r}: {error}") from error


def import_factory(key: str, spec: Any) -> Any:
    """Import `spec["_target_"]`, and check that it takes the other keys of `spec` as arguments.

    `key` is the config key of `spec`, for error messages.
    """
    if not (isinstance(spec, Mapping) and spec.get("_target_")):
        raise InputError(f"{key}._target_ must name a class or a function; got {key}={spec!r}")
    factory = import_object(f"{key}._target_", spec["_target_"])
    if not callable(factory):
        raise InputError(f"{key}._target_ must name a class or a function; got {factory!r}")
    parameters = signature(factory).parameters
    if not any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
        for name in spec.keys() - {"_target_", *parameters}:
            suggestion = format_suggestion(name, parameters)
            raise InputError(f"{key}.{name} is not an argument of {spec['_target_']}{suggestion}")
    return factory


def instantiate(key: str, spec: Any, **defaults: Any) -> Any:
    """Call `spec["_target_"]` with the rest of `spec`, after instantiating any nested specs.

    Unlike Hydra's `instantiate`, this resolves no interpolation, since `spec` may be stored data.

    Args:
        key: The config key of `spec`, for error messages.
        defaults: Arguments that are passed if the target has parameters of those names.
    """
    factory = import_factory(key, spec)
    parameters = signature(factory).parameters
    arguments = {name: value for name, value in defaults.items() if name in parameters}
    for name in spec.keys() - {"_target_"}:
        arguments[name] = _instantiate_nested(f"{key}.{name}", spec[name])
    try:
        return factory(**arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}: cannot create {spec['_target_']}: {error}") from error


def _instantiate_nested(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_instantiate_nested(f"{key}.{index}", item) for index, item in enumerate(value)]
    return instantiate(key, value) if isinstance(value, Mapping) and "_target_" in value else value


def is_import_path(setting: object) -> bool:
    """Return whether `setting` is a dotted import path, as opposed to a built-in name."""
    return isinstance(setting, str) and "." in setting


def list_untrusted_imports(config: Mapping[str, Any]) -> list[str]:
    """Return `key='path'` for each import path in `config` that is not trusted.

    `config` is a run's config, or a subset of its top-level keys.
    """
    paths = {"loss": config.get("loss"), "pso.rule": config.get("pso", {}).get("rule")}
    paths = {key: path for key, path in paths.items() if is_import_path(path)}
    specs = {key: spec for key, spec in _find_specs("", config) if not _is_trusted(spec)}
    paths = {f"{key}_target_": spec["_target_"] for key, spec in specs.items()} | paths
    return [f"{key}={path!r}" for key, path in paths.items()]


def _find_specs(prefix: str, value: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the key prefix and content of each mapping in `value` that has a `_target_`."""
    if isinstance(value, Mapping) and value.get("_target_") is not None:
        yield prefix, value
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _find_specs(f"{prefix}{key}.", item)


def _is_trusted(spec: Mapping[str, Any]) -> bool:
    if spec["_target_"] not in TRUSTED_WRITERS:
        return spec["_target_"] in TRUSTED_TARGETS
    return all(
        name in WRITER_ARGUMENTS and re.fullmatch(r"[\w-]+", str(spec[name]))
        for name in spec.keys() - {"_target_"}
    )


def require_trust(source: Path, untrusted_imports: list[str], option: str) -> None:
    """Raise `InputError` if the stored file `source` has any `untrusted_imports`.

    `option` is the argument with which the user can allow them.
    """
    if untrusted_imports:
        raise InputError(
            f"{source} refers to code outside swarmfit: {', '.join(untrusted_imports)}. Importing "
            f"it would execute it. If you trust its author, add {option}"
        )
