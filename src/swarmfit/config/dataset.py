"""The `dataset` section: where a table comes from, and how it is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, Self, get_args

from swarmfit.config.validation import NonNegativeInteger, ValidatedConfig
from swarmfit.errors import InputError, SettingError, require_choice

# Values are names, because Hydra parses a bare comma as a sweep.
DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "whitespace": " "}
DECIMAL_MARKS = {"point": ".", "comma": ","}
QUOTES = {"double": '"', "single": "'", "none": None}
DateOrder = Literal["day_first", "month_first"]
DATE_ORDERS = get_args(DateOrder)
TaskKind = Literal["auto", "classification", "regression"]


def _require_name_or_index(key: str, name: object) -> None:
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise SettingError(key, "a name or an index", name)


def _require_names_or_indices(key: str, names: Iterable[object]) -> None:
    for name in names:
        _require_name_or_index(key, name)


def _require_encoding(key: str, encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError, ValueError:
        raise SettingError(key, "a text encoding, such as utf-8 or cp1251", encoding) from None


NameOrIndex = Annotated[str | int, _require_name_or_index]
Columns = Annotated[Sequence[str | int], _require_names_or_indices]


@dataclass(frozen=True, kw_only=True)
class FileOptions(ValidatedConfig):
    """How a file is read. Unset values are inferred.

    A column is selected by name or by zero-based index. A single value may replace a list.

    Attributes:
        keep: Columns to use although they look like IDs.
        missing: Further cell values that mean a missing value in any column, such as `-9999`.
        match_case: Whether labels and categories that differ only in letter case are different.
        skip: The number of lines above the table.
        encoding: The Python codec of a text file, such as `cp1251`.
    """

    key_prefix = "dataset."

    target: NameOrIndex | None = "auto"
    drop: Columns = ()
    keep: Columns = ()
    categorical: Columns = ()
    missing: Sequence[Any] = ()
    match_case: bool | None = False
    header: bool | None = None
    skip: NonNegativeInteger | None = None
    encoding: Annotated[str, _require_encoding] | None = None
    delimiter: str | None = None
    quote: Literal["double", "single", "none"] | None = None
    decimal: str | None = None
    dates: DateOrder | None = None
    sheet: NameOrIndex | None = None

    def __post_init__(self) -> None:
        for key in ("drop", "keep", "categorical", "missing"):
            value = () if getattr(self, key) is None else getattr(self, key)
            items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            object.__setattr__(self, key, tuple(map(str, items) if key == "missing" else items))
        if self.encoding is not None:
            object.__setattr__(self, "encoding", str(self.encoding))  # Hydra reads 1251 as an int.
        super().__post_init__()
        self._normalize_choice(
            "decimal", {".": "point", ",": "comma", "dot": "point"}, DECIMAL_MARKS
        )
        delimiter_names = {mark: name for name, mark in DELIMITERS.items()}
        if not (isinstance(self.delimiter, str) and self.delimiter in tuple(":~^!#/&@*")):
            self._normalize_choice(
                "delimiter", delimiter_names | {"\\t": "tab", "space": "whitespace"}, DELIMITERS
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of `FileOptions`, without those of a subclass."""
        return {option.name: getattr(self, option.name) for option in fields(FileOptions)}

    def _normalize_choice(self, key: str, aliases: dict[str, str], choices: dict[str, str]) -> None:
        if (value := getattr(self, key)) is not None:
            choice = aliases.get(str(value), value)
            require_choice(self.key_prefix + key, choice, choices)
            object.__setattr__(self, key, choice)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(FileOptions):
    """Options for `read_table` and `read_like`.

    Attributes:
        task, group, time: The config keys `task`, `split.group` and `split.time`.
        needs_target: If false, a column is inferred as the target only if it has a target name or
            class labels.
    """

    task: str = "auto"
    group: str | int | None = "auto"
    time: str | int | None = "auto"
    needs_target: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("task", self.task, get_args(TaskKind))
        if self.group not in (None, "auto") and self.time not in (None, "auto"):
            raise InputError(
                f"Only one of split.group and split.time may name a column; got {self.group!r} and "
                f"{self.time!r}"
            )


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(FileOptions):
    """The source of a run's data. Users do not set the fields in `INTERNAL_DATASET_KEYS`.

    Attributes:
        _target_: The import path of a callable that returns a `Dataset` or `LightningDataModule`.
        arguments: The section's other keys, which are passed to `_target_`.
        in_memory: Whether the data was passed to `swarmfit.train`.
        format_2_inference: Whether the run started in format 2, and keeps that format's split.
    """

    name: str = "file"
    built_in: bool = False
    _target_: str | None = None
    path: str | None = None
    test_path: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    in_memory: bool = False
    format_2_inference: bool = False

    @classmethod
    def from_dict(cls, section: dict[str, Any]) -> Self:
        """Create it from the `dataset` section, whose unknown keys become `arguments`."""
        names = {option.name for option in fields(cls)} - {"arguments"}
        arguments = {key: value for key, value in section.items() if key not in names}
        return cls(**{key: section[key] for key in names & section.keys()}, arguments=arguments)


INTERNAL_DATASET_KEYS = ("arguments", "in_memory", "format_2_inference")
