"""Writes docs/commands.md and docs/api.md from the commands' help and the public docstrings."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import typer

from mpbench.cli import app

DOCS = Path(__file__).parents[1] / "docs"
PUBLIC_MODULES = ("mpbench", "mpbench.optim", "mpbench.utils", "mpbench.quant")
NOTICE = "<!-- Written by scripts/write_reference.py. Edit the source, and run that again. -->"
SECTION_TITLE = re.compile(r"^(Args|Attributes|Returns|Raises|Examples?):\n", re.MULTILINE)


def commands_page() -> str:
    """Returns a page with each command's `--help`, 80 columns wide."""
    group: Any = typer.main.get_command(app)
    parent = typer.Context(group, info_name="mpbench", terminal_width=80, **group.context_settings)
    overview = ["| Command | What it does |", "| --- | --- |"]
    sections = []
    for name, command in group.commands.items():
        context = typer.Context(command, info_name=name, parent=parent)
        overview.append(f"| [`{name}`](#mpbench-{name}) | {command.get_short_help_str(200)} |")
        sections.append(f"## `mpbench {name}`\n\n```text\n{command.get_help(context)}\n```")
    introduction = "Each section is what `mpbench COMMAND --help` prints."
    return "\n\n".join(["# Commands", NOTICE, introduction, "\n".join(overview), *sections]) + "\n"


def api_page() -> str:
    """Returns a page with the signature and the docstring of each public name."""
    parts = [
        "# Python API",
        NOTICE,
        "[From Python](python.md) and [Converting models](converting.md) show these at work.",
    ]
    for module_name in PUBLIC_MODULES:
        module = importlib.import_module(module_name)
        parts += [f"## `{module_name}`", inspect.getdoc(module) or ""]
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            member = getattr(module, name)
            parts += [
                f"### `{name}`",
                f"```text\n{_call_of(f'{module_name}.{name}', member)}\n```",
                _as_markdown(inspect.getdoc(member) or ""),
            ]
    return "\n\n".join(part for part in parts if part) + "\n"


def _call_of(name: str, member: Any) -> str:
    """Spells a call with its defaults. Annotations print differently in each Python, so they go."""
    signature = inspect.signature(member)
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
    ]
    call = name + str(inspect.Signature(parameters))
    call = re.sub(r"<function (\S+) at 0x\w+>", r"\1", call)
    call = re.sub(r"<([\w.]+): [^>]*>", r"\1", call)  # a member of an enum
    return textwrap.fill(call, 88, subsequent_indent="    ", break_on_hyphens=False)


def _as_markdown(docstring: str) -> str:
    """Turns the sections of a Google-style docstring into lists and code blocks."""
    summary, *sections = SECTION_TITLE.split(docstring)
    parts = [summary.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title.startswith("Example"):
            body = f"```pycon\n{body}\n```"
        elif title != "Returns":
            body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE)
        parts += ["**Arguments**" if title == "Args" else f"**{title}**", body]
    return "\n\n".join(parts)


PAGES = {"commands.md": commands_page, "api.md": api_page}

if __name__ == "__main__":
    for file_name, write_page in PAGES.items():
        (DOCS / file_name).write_text(write_page(), encoding="utf-8")
