"""A suite's own formats and multipliers: the keys that define them, and their registration."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from mpbench.attributes import attribute_of
from mpbench.errors import InputError
from mpbench.formats import register_format, register_multiplier
from mpbench.formats.registration import circuit_named
from mpbench.formats.table_input import number_from, numbers_in
from mpbench.suite.key_types import NotNegative, Text
from mpbench.suite.plugins import import_module

DEFINING_KEYS = ("formats", "multipliers")
TABLE_KEYS = {"formats": "values", "multipliers": "table"}  # which may name a file

_LAST_SETTING = re.compile(r"(?:^|,)\s*(bits|power)=([^,]*)$")


def _as_values(value: object) -> object:
    if isinstance(value, list):
        return [number_from(item) for item in value]
    if not isinstance(value, str | None):
        raise ValueError("it takes a list of numbers, or a file's name")
    return value


class FormatDefinition(BaseModel):
    """A format's values, or the function that rounds to it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    values: Annotated[list[float] | str | None, BeforeValidator(_as_values)] = None
    function: Text | None = None
    bits: int | None = None

    def register(self, name: str) -> None:
        """Gives the format its name in this process, and imports its function if it has one."""
        function = _imported_function(self.function) if self.function else None
        register_format(name, values=self.values, function=function, bits=self.bits)

    def __str__(self) -> str:
        """The text that follows the name in a flag."""
        if self.function:
            return f"{self.function},bits={self.bits}"
        return (
            ",".join(map(repr, self.values)) if isinstance(self.values, list) else f"{self.values}"
        )


class MultiplierDefinition(BaseModel):
    """A multiplier's table and its power. One that has its name already may be given a power."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    table: Text | None = None
    power: NotNegative | None = None

    @model_validator(mode="after")
    def _check_not_empty(self) -> "MultiplierDefinition":
        if self.table is None and self.power is None:
            raise ValueError("it needs a table, as in {table: mul8s.npy}")
        return self

    def register(self, name: str) -> None:
        """Gives the multiplier its name in this process. The power stays with the suite."""
        if self.table is not None:
            register_multiplier(name, self.table)
        elif circuit_named(name) is None:
            raise InputError(f"the multiplier {name!r} needs a table, as in {{table: mul8s.npy}}")

    def __str__(self) -> str:
        """The text that follows the name in a flag."""
        parts = [self.table, None if self.power is None else f"power={self.power!r}"]
        return ",".join(filter(None, parts))


def in_long_form(key: str, given: object, folder: Path) -> object:
    """Writes `formats` or `multipliers` as a mapping for each name, with absolute paths.

    Args:
        key: Which of the two it is.
        given: A mapping, or flags such as `mine=-1,0,1` and `cheap=mul8s.npy,power=0.3`. Anything
            else is returned as it is, for the keys' check to refuse.
        folder: Where relative paths start.
    """
    if isinstance(given, list | tuple) and all("=" in str(flag) for flag in given):
        given = dict(str(flag).split("=", 1) for flag in given)
    if not isinstance(given, Mapping):
        return given
    return {
        str(name).strip().lower(): _long_definition(TABLE_KEYS[key], definition, folder)
        for name, definition in given.items()
    }


def _long_definition(table_key: str, definition: object, folder: Path) -> object:
    if isinstance(definition, str) and (setting := _LAST_SETTING.search(definition)):
        first_key = "function" if setting[1] == "bits" else table_key
        definition = {first_key: definition[: setting.start()] or None, setting[1]: setting[2]}
    elif isinstance(definition, str | list):
        definition = {table_key: definition}
    if not isinstance(definition, Mapping) or not isinstance(definition.get(table_key), str):
        return definition
    text = definition[table_key]
    if table_key == "values":
        with suppress(InputError):  # then it is a file's name
            return {**definition, table_key: numbers_in(text)}
    return {**definition, table_key: str(folder.resolve() / Path(text).expanduser())}


def _imported_function(text: str) -> Callable[..., Any]:
    module_name, _, attribute = text.strip().partition(":")
    if not (module_name and attribute):
        raise InputError(f"a function is named as in 'package.module:f', not {text!r}")
    module = import_module(module_name, "function's module")
    return attribute_of(module, attribute)
