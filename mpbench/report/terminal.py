"""Tables and messages for the terminal. Users' text is never read as markup."""

import re
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def plain(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def say(console: Console, text: object, style: str = "") -> None:
    """Prints one line, however long."""
    console.print(plain(text, style), soft_wrap=True)


def new_table(left: Iterable[str], right: Iterable[str] = ()) -> Table:
    """A table whose columns fold where they do not fit, and are never cut short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in left:
        table.add_column(plain(heading), overflow="fold")
    for heading in right:
        table.add_column(plain(heading), justify="right", no_wrap=True)
    return table
