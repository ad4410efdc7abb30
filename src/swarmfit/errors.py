"""User-facing exceptions and validators. The command line prints errors without a traceback."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from math import inf, isfinite, nan
from numbers import Integral, Real


class InputError(ValueError):
    """An invalid setting, file or tensor. The message gives the cause and the fix."""


class SettingError(InputError):
    """An invalid setting, reported as "`key` must be `expected`; got `value`" and `advice`."""

    def __init__(self, key: str, expected: str, value: object, advice: str = "") -> None:
        super().__init__(f"{key} must be {expected}; got {value!r}{advice}")
        self.key, self.details = key, (expected, value, advice)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return InputError, (str(self),)


class Interrupted(BaseException):
    """A run stopped on a signal, after saving a checkpoint. Like Ctrl-C, it also ends a sweep."""


class SwarmfitWarning(UserWarning):
    """A non-fatal condition, such as a fallback, that may affect results or speed."""


def require_count(name: str, value: object, minimum: int = 1, *, auto: bool = False) -> None:
    """Raise `SettingError` unless `value` is an integer >= `minimum`, or "auto" if `auto`."""
    is_valid = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum
    _require_valid(name, value, is_valid, f"an integer >= {minimum}", auto)


def require_number(
    name: str,
    value: object,
    minimum: float = -inf,
    *,
    above: float = -inf,
    below: float = inf,
    auto: bool = False,
) -> None:
    """Raise `SettingError` unless `value` is a finite number in range, or "auto" if `auto`.

    `minimum` is inclusive. `above` and `below` are exclusive.
    """
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else nan
    limits = {">=": minimum, ">": above, "<": below}
    conditions = [f" {symbol} {limit:g}" for symbol, limit in limits.items() if isfinite(limit)]
    is_valid = minimum <= number and above < number < below
    _require_valid(name, value, is_valid, "a finite number" + " and".join(conditions), auto)


def require_range(name: str, value: object, minimum: float = -inf, *, above: float = -inf) -> None:
    """Raise `SettingError` unless `value` is `[low, high]`, and both pass `require_number`."""
    if isinstance(value, list | tuple) and len(value) == 2:
        for endpoint in value:
            require_number(name, endpoint, minimum, above=above)
        if value[0] <= value[1]:
            return
    raise SettingError(name, "a range [low,high]", value)


def require_flag(name: str, value: object, *, auto: bool = False) -> None:
    """Raise `SettingError` unless `value` is a boolean, or "auto" if `auto`."""
    _require_valid(name, value, isinstance(value, bool), "true or false", auto)


def require_choice(name: str, value: object, allowed: Collection[str]) -> None:
    """Raise `SettingError`, with the closest match, unless `value` is in `allowed`."""
    if not isinstance(value, str) or value not in allowed:
        raise SettingError(
            name, f"one of {', '.join(allowed)}", value, format_suggestion(value, allowed)
        )


def _require_valid(
    name: str, value: object, is_valid: bool, expected: str, allow_auto: bool
) -> None:
    if not (is_valid or (allow_auto and isinstance(value, str) and value == "auto")):
        raise SettingError(name, f"auto or {expected}" if allow_auto else expected, value)


def format_suggestion(value: object, allowed: Collection[str]) -> str:
    """Return ". Did you mean x?" for the closest match x in `allowed`, or "" if none is close."""
    matches = get_close_matches(str(value), allowed, 1)
    return f". Did you mean {matches[0]}?" if matches else ""


def format_items(items: Sequence[str], max_count: int = 5) -> str:
    """Return the first `max_count` items, quoted and truncated, and the number omitted."""
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(repr(item[:60]) for item in items[:max_count]) + suffix


@contextmanager
def prefix_error_keys(section: str) -> Iterator[None]:
    """Prefix the key of a `SettingError` from the body with `section`: `pso.particles`."""
    try:
        yield
    except SettingError as error:
        raise SettingError(f"{section}.{error.key}", *error.details) from None
