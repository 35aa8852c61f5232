from typing import Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.report import show_run
from mpbench.report.terminal import say
from mpbench.suite.config import Config, load_config

CELL_FAILED, INTERRUPTED = 1, 130


def _option(name: str, metavar: str, text: str) -> Any:
    """The defaults live in Config, so that a flag that is left out does not hide a suite's key."""
    field = Config.model_fields[name]
    default = (
        ""
        if field.is_required() or field.default in (None, {})
        else f"  [default: {field.default}]"
    )
    return typer.Option(f"--{name.replace('_', '-')}", metavar=metavar, help=text + default)


def run(
    context: typer.Context,
    suite: Annotated[
        str | None,
        typer.Argument(
            help="A YAML file, or a shipped suite. Its keys are these options, which win."
        ),
    ] = None,
    grid: Annotated[
        list[str] | None,
        _option("grid", "A,B", "Specs, such as e4m2,e4m3fn/fp16,e5m2-10. fp32 is always added."),
    ] = None,
    models: Annotated[
        list[str] | None, _option("models", "A,B", "Names or wildcards; see `mpbench models`.")
    ] = None,
    data: Annotated[
        str | None,
        _option("data", "NAME|DIR", "A folder, or fashion-mnist, mnist, cifar-10 or cifar-100."),
    ] = None,
    mode: Annotated[
        str | None, _option("mode", "eval|train", "Evaluate, or train in each format.")
    ] = None,
    layer: Annotated[
        list[str] | None,
        _option(
            "layer",
            "PATTERN=SPEC",
            "Another spec for some layers. Repeat it; the first match wins.",
        ),
    ] = None,
    backward: Annotated[
        str | None, _option("backward", "SPEC", "The backward pass's spec, if not the forward one.")
    ] = None,
    checkpoint: Annotated[
        str | None, _option("checkpoint", "FILE", "Weights, as safetensors or a state dict.")
    ] = None,
    epochs: Annotated[str | None, _option("epochs", "N", "Epochs of training.")] = None,
    lr: Annotated[str | None, _option("lr", "RATE", "The peak learning rate.")] = None,
    limit: Annotated[
        str | None, _option("limit", "N", "Evaluate a seeded sample spread over the classes.")
    ] = None,
    batch_size: Annotated[str | None, _option("batch_size", "N", "Samples in a batch.")] = None,
    device: Annotated[
        str | None, _option("device", "D", "cpu, cuda or cuda:N; auto takes a GPU if there is one.")
    ] = None,
    seed: Annotated[
        str | None, _option("seed", "N", "Fixes weights, data order and stochastic rounding.")
    ] = None,
    out: Annotated[
        str | None, _option("out", "DIR", "Where results go.  [default: mpbench-runs/<suite>]")
    ] = None,
) -> None:
    """Evaluate or train models in each format of a grid, and compare them with float32."""
    flags = {name: context.params[name] for name in Config.model_fields}
    flags |= {"grid": grid or None, "models": models or None, "layer": layer or None}
    config = load_config(suite, flags)

    from mpbench.report.progress import ProgressDisplay
    from mpbench.suite.runner import Run

    checked, messages = Run.check(config), Console(stderr=True)
    display = ProgressDisplay(messages, len(checked.subjects) * len(checked.specs))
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
