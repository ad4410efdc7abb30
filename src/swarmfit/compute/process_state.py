"""Context managers that override process-wide state and restore it on exit."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from threading import Lock
from typing import Any


class SharedContext:
    """A process-wide setting that threads may enter and exit in any order.

    The first entry calls `create_context` and enters its result, and the last exit exits it. With
    a context for each thread, one would save another's temporary value and make it permanent.
    """

    def __init__(self, create_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._create_context = create_context
        self._lock, self._entry_count = Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._context = self._create_context()
                self._context.__enter__()
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._context.__exit__(None, None, None)


@contextmanager
def override_environment(**variables: str | None) -> Iterator[None]:
    """Set environment variables; `None` unsets one. Changes made in the body are reverted too."""
    previous_variables = dict(os.environ)
    try:
        _update_environment(variables)
        yield
    finally:
        _update_environment(dict.fromkeys(os.environ) | previous_variables)


@contextmanager
def override_attribute(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set the attribute `name` of `owner` to `value` for the duration of the context."""
    previous_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous_value)


@contextmanager
def override_logger_level(name: str, level: int) -> Iterator[None]:
    """Set the level of the logger `name` for the duration of the context."""
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


@contextmanager
def disable_logging(level: int) -> Iterator[None]:
    """Suppress log records of `level` or below, in all loggers."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, level))
    try:
        yield
    finally:
        logging.disable(previous_level)


def allow_cwd_imports(enabled: bool = True) -> AbstractContextManager[None]:
    """Append the working directory to `sys.path` if `enabled`, for a user's model or loss."""
    return override_attribute(sys, "path", [*sys.path, *[str(Path.cwd())] * enabled])


def _update_environment(variables: dict[str, Any]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
