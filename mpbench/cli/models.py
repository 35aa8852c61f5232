"""`mpbench models`."""

from typing import Annotated

import typer
from rich.console import Console

from mpbench.errors import InputError
from mpbench.report.terminal import say_wrapped


def models(
    pattern: Annotated[
        str,
        typer.Argument(help="Part of a name, or a wildcard. 'resnet18.*' lists timm's weights."),
    ] = "*",
) -> None:
    """List the models that --models takes, one a line."""
    from mpbench.models.registry import is_wildcard, list_models, nearest_model

    library, colon, name = pattern.rpartition(":")
    wildcard = pattern if is_wildcard(name) else f"{library}{colon}*{name}*"
    matching = list_models(wildcard)
    if not matching:
        raise InputError(f"no model matches {pattern!r}{nearest_model(pattern)}")
    print("\n".join(map(str, matching)), flush=True)
    # On stderr, so that a pipe gets the names alone.
    hint = "Give these to --models. A name with no library before it is built in."
    say_wrapped(Console(stderr=True), hint, "dim")
