"""Validating a dataclass's fields against their type annotations."""

from collections.abc import Callable
from functools import cache, partial
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

from swarmfit.errors import require_choice, require_count, require_flag, require_number

type Validator = Callable[[str, Any], None]

Auto = Literal["auto"]
Count = Annotated[int, require_count]
CountFromTwo = Annotated[int, partial(require_count, minimum=2)]
NonNegativeInteger = Annotated[int, partial(require_count, minimum=0)]
NonNegativeNumber = Annotated[float, partial(require_number, minimum=0)]
PositiveNumber = Annotated[float, partial(require_number, above=0)]
Fraction = Annotated[float, partial(require_number, minimum=0, below=1)]


class ValidatedConfig:
    """A dataclass that validates its fields when it is created.

    A field is validated if its type is `bool`, a `Literal` or `Annotated[type, validator]`,
    optionally followed by `| Auto` or `| None`.

    Attributes:
        key_prefix: What precedes a field's name in error messages.
    """

    key_prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, validate, is_optional in _list_validators(type(self)):  # type: ignore[arg-type]
            if (value := getattr(self, name)) is not None or not is_optional:
                validate(self.key_prefix + name, value)


@cache
def _list_validators(config_class: Any) -> list[tuple[str, Validator, bool]]:
    """Return the name and validator of each validated field, and whether it may be `None`."""
    validators = []
    for name, annotation in get_type_hints(config_class, include_extras=True).items():
        is_union = get_origin(annotation) is Union
        field_type, *alternatives = get_args(annotation) if is_union else [annotation]
        if field_type is bool:
            validate: Any = require_flag
        elif get_origin(field_type) is Literal:
            validate = partial(require_choice, allowed=get_args(field_type))
        elif get_origin(field_type) is Annotated:
            validate = get_args(field_type)[1]
        else:
            continue
        validate = partial(validate, auto=True) if Auto in alternatives else validate
        validators.append((name, validate, NoneType in alternatives))
    return validators
