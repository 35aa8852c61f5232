import inspect
from typing import Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.report import show_run
from mpbench.report.terminal import say
from mpbench.suite.config import load_config
from mpbench.suite.keys import FILE_KEYS, Config

CELL_FAILED, INTERRUPTED = 1, 130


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


def run(
    suite: Annotated[
        str | None,
        typer.Argument(
            help="A YAML file or a shipped suite. Its keys are these options, which win."
        ),
    ] = None,
    *,
    show_layers: Annotated[
        bool, typer.Option("--show-layers", help="Only print each layer's arithmetic and MACs.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list the cells and their estimated time.")
    ] = False,
    **flags: Any,
) -> None:
    """Evaluate or train models in each format of a grid, and compare them with float32."""
    config = load_config(suite, flags)

    from mpbench.report.preview import print_layers, print_plan
    from mpbench.report.progress import ProgressDisplay
    from mpbench.suite.runner import Run

    checked = Run.check(config, models_by_flag=flags["models"] is not None)
    if show_layers:
        print_layers(Console(), checked)
    if dry_run:
        print_plan(Console(), checked)
    if show_layers or dry_run:
        return
    messages = Console(stderr=True)
    display = ProgressDisplay(messages, checked.cell_count, len(config.seed) > 1)
    try:
        with display:
            checked.execute(display)
    except KeyboardInterrupt:
        if display.computed:
            show_run(checked.store)
        say(messages, "Stopped. Finished cells are kept, and the same command goes on from there.")
        raise typer.Exit(INTERRUPTED) from None
    rows = show_run(checked.store)
    say(messages, f"{display.computed} cells computed, {display.reused} reused.", "dim")
    if any(row["status"] == "failed" for row in rows):
        raise typer.Exit(CELL_FAILED)


# Typer reads the options from the signature, which gets one for each key of a suite.
_suite, *_previews, _ = inspect.signature(run).parameters.values()
_flags = [_flag(name) for name in Config.model_fields if name not in FILE_KEYS]
run.__signature__ = inspect.Signature([_suite, *_flags, *_previews])  # type: ignore[attr-defined]
run.__annotations__ = {one.name: one.annotation for one in (_suite, *_flags, *_previews)}
