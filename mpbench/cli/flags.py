"""Gives a command an option for each key of a suite."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from mpbench.suite.keys import FILE_KEYS, LAUNCH_KEYS, Config

SPREADING_KEYS = tuple(key for key in LAUNCH_KEYS if key not in ("device", "threads"))

Command = TypeVar("Command", bound=Callable[..., None])
Suite = Annotated[
    str | None,
    typer.Argument(help="A YAML file or a shipped suite. Its keys are these options, which win."),
]


def with_suite_flags(*left_out: str) -> Callable[[Command], Command]:
    """For a command that takes a suite, then options of its own, and then **flags."""

    def add(command: Command) -> Command:
        suite, *own, _ = inspect.signature(command).parameters.values()
        flags = [_flag(name) for name in Config.model_fields if name not in (*FILE_KEYS, *left_out)]
        command.__signature__ = inspect.Signature([suite, *own, *flags])  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in (suite, *own, *flags)}
        return command

    return add


def _flag(name: str) -> inspect.Parameter:
    """Its default is None, so that a flag that is left out does not hide a suite's key."""
    field, flag = Config.model_fields[name], name.replace("_", "-")
    default = None if field.is_required() or not field.default else field.default
    shown = ",".join(map(str, default)) if isinstance(default, list) else default
    text = f"{field.description}  [default: {shown}]" if default else field.description
    if field.annotation is bool:
        kind: Any = bool
        option = typer.Option(f"--{flag}/--no-{flag}", help=text, show_default=False)
    else:
        repeats = str(field.annotation).startswith(("list", "dict"))
        kind = tuple[str, str, str] if name == "input_size" else list[str] if repeats else str
        option = typer.Option(f"--{flag}", metavar=field.title, help=text)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
