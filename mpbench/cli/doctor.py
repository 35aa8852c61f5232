"""The `doctor` command."""

import typer
from rich.console import Console

from mpbench.report.terminal import Legend, print_legend, say_wrapped

_MEANINGS = {
    "kernel": "Code for one arithmetic, which is compiled on first use and cached.",
    "Compiler": "Builds the kernels for the CPU.",
    "Vectors": "The CPU's vector instructions that the kernels use.",
    "NVRTC": "NVIDIA's compiler, which builds the kernels for a GPU.",
}


def doctor() -> None:
    """Check the compiler, the GPU and the kernel cache, and one small case on each device."""
    from mpbench.diagnostics.doctor import examine

    console = Console()
    failed = False
    for diagnosis in examine():
        topic = f"{diagnosis.topic:<15} "
        if diagnosis.fault:
            say_wrapped(console, diagnosis.text, "red", label=f"FAIL {topic}")
            failed = True
        else:
            say_wrapped(console, diagnosis.text, label=f"ok   {topic}")
    console.print()
    print_legend(console, Legend.of(_MEANINGS))
    if failed:
        raise typer.Exit(1)
