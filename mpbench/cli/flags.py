"""Gives a command an option for each key of a suite's file: `--batch-size` for `batch_size`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_origin

import typer
from pydantic.fields import FieldInfo

from mpbench.cli.help import TOPIC_OF_KEY
from mpbench.suite.keys import FILE_KEYS, Config

Command = TypeVar("Command", bound=Callable[..., None])
Suite = Annotated[
    str | None,
    typer.Argument(help="A YAML file of these options, or a shipped suite. Flags override it."),
]


def with_suite_flags(*left_out: str) -> Callable[[Command], Command]:
    """Makes a decorator that gives a command an option for each key but those `left_out`.

    The command takes a suite, then any options of its own, and then `**flags`. Typer reads its
    signature, in which the new options take the place of `**flags`.
    """

    def add_flags(command: Command) -> Command:
        declared = list(inspect.signature(command).parameters.values())
        keys = [key for key in Config.model_fields if key not in (*FILE_KEYS, *left_out)]
        parameters = declared[:-1] + [_parameter_for(key) for key in keys]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return add_flags


def _parameter_for(key: str) -> inspect.Parameter:
    """Makes a key's option. It defaults to None, so that leaving it out hides no suite's value."""
    field = Config.model_fields[key]
    flag = key.replace("_", "-")
    if field.annotation is bool:
        option = typer.Option(f"--{flag}/--no-{flag}", help=_help(field), show_default=False)
    else:
        option = typer.Option(f"--{flag}", metavar=field.title, help=_help(field))
    option.rich_help_panel = TOPIC_OF_KEY[key]
    annotation = Annotated[_option_type(key, field) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _option_type(key: str, field: FieldInfo) -> Any:
    """Returns the type that Typer parses an option as. Values stay text, for `Config` to check."""
    if field.annotation is bool:
        return bool
    if key == "input_size":
        return tuple[str, str, str]
    if get_origin(field.annotation) in (list, dict):  # the option may be repeated
        return list[str]
    return str


def _help(field: FieldInfo) -> str | None:
    if field.is_required() or not field.default:
        return field.description
    default = field.default
    if isinstance(default, list):
        default = ",".join(map(str, default))
    return f"{field.description}  [default: {default}]"
