"""Prints the findings of a command as they come."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console

if TYPE_CHECKING:
    from mpbench.api.studies import Study


def printed(studies: "Iterable[Study]", most_layers: int | None = None) -> "Iterator[Study]":
    """Prints each study and yields it. A model's first comes after its preprocessing."""
    from mpbench.report.rows import InputColumns
    from mpbench.report.screen import print_finding, print_inputs

    last_model = None
    for study in studies:
        if study.model != last_model:
            print_inputs(Console(), study.model, InputColumns.of(asdict(study.preprocessing)))
            last_model = study.model
        print_finding(Console(), study.finding, most_layers)
        yield study
