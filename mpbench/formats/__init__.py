"""Number formats and precision specs, as immutable values. Nothing here imports torch."""

from mpbench.formats.floats import FLOAT32, FloatFormat, Rounding, Specials, Underflow
from mpbench.formats.parse import expand_grid, parse_format, parse_spec
from mpbench.formats.scaled import Format, Scale, ScaledFormat
from mpbench.formats.spec import ARITHMETIC_VERSION, Spec

__all__ = [
    "ARITHMETIC_VERSION",
    "FLOAT32",
    "FloatFormat",
    "Format",
    "Rounding",
    "Scale",
    "ScaledFormat",
    "Spec",
    "Specials",
    "Underflow",
    "expand_grid",
    "parse_format",
    "parse_spec",
]
