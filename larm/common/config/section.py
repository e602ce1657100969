"""What all the groups of settings are made of."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def as_list(value: Any) -> Any:
    """Lets `key=a,b` and `key=a` stand for lists."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


SERVER_URL = re.compile(r"https?://[^\s/@?#]+(/[^\s?#]*)?")
"""It has no place for a key, because settings are stored with a run."""

Names = Annotated[list[str], BeforeValidator(as_list)]
Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class MayChange:
    """Marks a setting, or a section, that alters no step, so that a run can continue with another.

    It holds for the commands that it names, or else for all.
    """

    def __init__(self, *commands: str) -> None:
        self.commands = commands


class UnusedBy(MayChange):
    """Marks a section that these commands do not read, unless they are told to evaluate too."""


class Section(BaseModel):
    """A group of settings, which refuses unknown keys and cannot be changed."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @classmethod
    def marked(cls, kind: type[MayChange], command: str) -> set[str]:
        """Returns the dotted names of the settings and sections with this mark for the command."""
        names = set()
        for name, field in cls.model_fields.items():
            marks = [mark for mark in field.metadata if isinstance(mark, kind)]
            if any(not mark.commands or command in mark.commands for mark in marks):
                names.add(name)
            elif isinstance(field.default, Section):
                names |= {f"{name}.{inner}" for inner in field.default.marked(kind, command)}
        return names
