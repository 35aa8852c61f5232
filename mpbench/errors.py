"""The errors that are the user's to mend, as opposed to faults in mpbench."""

from collections.abc import Iterable
from difflib import get_close_matches


class MpbenchError(Exception):
    """The base of mpbench's errors, whose message is one line that names the cause."""


class InputError(MpbenchError, ValueError):
    """A bad spec, name, rule, config, file or device."""


class DamagedFileError(InputError):
    """A file that is missing or cannot be read. If mpbench wrote it, it can be made again."""


class KernelError(MpbenchError, RuntimeError):
    """A kernel could not be built or launched, or failed its self-check."""


class UnsupportedProductError(MpbenchError, NotImplementedError):
    """A converted model multiplied in a way that cannot be simulated."""


class TorchVersionError(MpbenchError, RuntimeError):
    """The installed PyTorch lacks one of the private names that mpbench needs."""


class DisplayClosed(BaseException):
    """Whatever read a run's progress is gone, such as a worker's parent or the end of a pipe.

    Like KeyboardInterrupt it is no `Exception`, so it stops the work and fails no cell.
    """


def nearest(word: str, choices: Iterable[str], cutoff: float = 0) -> str:
    """Writes the end of an error message, which suggests the choice that is closest to `word`.

    Args:
        word: What the user typed.
        choices: What they could have typed. Those that start with `word` are preferred.
        cutoff: The least similarity, from 0 to 1. If no choice has it, the result is empty.
    """
    choices = list(choices)
    completions = [choice for choice in choices if choice.startswith(word)]
    matches = get_close_matches(word[:200], completions or choices, n=1, cutoff=cutoff)
    return f"; did you mean {matches[0]!r}?" if matches else ""


def first_line(error: BaseException) -> str:
    """Sums up any exception in one line."""
    if isinstance(error, SystemExit):
        return f"the model's code called sys.exit({error.code!r})"
    lines = str(error).strip().splitlines()
    if isinstance(error, MpbenchError):
        return " ".join(lines)
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
