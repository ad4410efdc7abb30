"""Instantiating the `callbacks` and `logger` sections of a config."""

from pathlib import Path
from typing import Any

from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.model_helpers import is_overridden

from swarmfit.errors import InputError, require_choice
from swarmfit.import_policy import import_factory, instantiate

VALIDATION_HOOKS = [name for name in vars(Callback) if name.startswith("on_validation")]


def create_callbacks(section: Any) -> list[Callback]:
    """Instantiate `section`. Raise if a callback would select a model on test rows."""
    callbacks = _instantiate_section("callbacks", section, Callback)
    for monitor in filter(None, map(get_monitor, callbacks)):
        if monitor.startswith("test_"):
            raise InputError(
                f"A callback must not monitor test rows, which would inflate their scores; got "
                f"monitor={monitor}. Use val_loss"
            )
    return callbacks


def check_monitors(callbacks: list[Callback], logged_names: list[str]) -> None:
    """Raise if a callback monitors a `val_` value that is not in `logged_names`."""
    for monitor in filter(None, map(get_monitor, callbacks)):
        if monitor.startswith("val") and not logged_names:
            raise InputError(
                f"A callback monitors {monitor}, which requires a network method, such as "
                "method=fnn_pso, and split.monitor above 0"
            )
        if monitor.startswith("val"):
            require_choice("A callback's monitor", monitor, logged_names)


def check_loggers(section: Any) -> None:
    """Raise if a logger in `section` has an unknown class or argument. None is instantiated."""
    for name, spec in (section or {}).items():
        import_factory(f"logger.{name}", spec)


def create_loggers(section: Any, run_directory: Path) -> list[Logger]:
    """Instantiate `section`, with `run_directory` as each logger's default `save_dir`."""
    return _instantiate_section("logger", section, Logger, save_dir=str(run_directory))  # type: ignore[type-abstract]


def get_monitor(callback: Callback) -> str | None:
    """Return the name of the logged value that `callback` monitors, if any."""
    return getattr(callback, "monitor", None)


def needs_validation(callback: Callback) -> bool:
    """Return whether `callback` monitors a `val_` value, or is a user's with a validation hook."""
    if type(callback).__module__.startswith("pytorch_lightning"):
        return (get_monitor(callback) or "").startswith("val")
    return any(is_overridden(hook, callback, Callback) for hook in VALIDATION_HOOKS)


def _instantiate_section[T](
    section_name: str, section: Any, base_class: type[T], **defaults: Any
) -> list[T]:
    objects = []
    for name, spec in (section or {}).items():
        key = f"{section_name}.{name}"
        try:
            objects.append(instantiate(key, spec, **defaults))
        except MisconfigurationException as error:
            raise InputError(f"{key}: {error}") from error
        if not isinstance(objects[-1], base_class):
            raise InputError(
                f"{key}._target_ must name a pytorch_lightning {base_class.__name__}; "
                f"got {spec['_target_']}"
            )
    return objects
