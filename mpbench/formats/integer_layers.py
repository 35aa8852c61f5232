"""Which formats a layer can have under `:requant`, where it computes with integers alone."""

from dataclasses import replace

from mpbench.errors import InputError
from mpbench.formats.base import ChannelRanges, Format, abridged
from mpbench.formats.float_format import RoundingMode
from mpbench.formats.scaled_format import ScaledFormat

_TO_NEAREST = (RoundingMode.EVEN, RoundingMode.AWAY)


def checked_for_requant(role: str, target: object) -> Format:
    """Returns the format that an integer layer's "input", "weight" or "output" is held in.

    An input or an output has one scale for all its channels, so that its codes can pass on.

    Raises:
        InputError: No such layer can hold the tensor in this format.
    """
    name = abridged(str(target))
    if not (isinstance(target, ScaledFormat) and target.is_integer and target.can_calibrate):
        raise InputError(f"requant takes each {role} in intN or uintN with no blocks, not {name}")
    if role == "weight":
        return target
    if isinstance(target.calibrated, ChannelRanges):
        raise InputError(f"requant takes one range for each {role}, and not one for each channel")
    if target.element.rounding not in _TO_NEAREST:
        raise InputError(f"requant takes each {role} rounded to nearest, and not as in {name}")
    return replace(target, per_tensor=True)
