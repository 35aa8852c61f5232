"""A layer's calibrated ranges: which tensors can have one, and how a `state_dict` carries them.

A range is the `(low, high)` that fixes a format's scale, and a depthwise layer's input has one for
each channel. Without one the scale is dynamic, and follows the data. The ranges are held in the
layer's route, which is its arithmetic. They are saved in the state's metadata, so that the state
has the same keys as the float32 model's.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from mpbench.conversion.routing import Route, route_of
from mpbench.formats import Format
from mpbench.formats.base import ChannelRanges, FixedRange, Range
from mpbench.formats.settings import CALIBRATED_KINDS
from mpbench.ops.precision import Precision
from mpbench.torch_internals import Metadata

Slot = tuple[str, str]  # a kind of operator and one of its tensors, as ("conv", "input")

_METADATA_KEY = "mpbench_ranges"
_TIED = "_mpbench_ranges_tied"


def calibratable(route: Route) -> dict[Slot, Format]:
    """Returns the formats in a layer that calibration may give a range, with no range set.

    These are the inputs of convolutions and linear layers, and every output that is rounded. A
    format with a range of the user's own is not among them.
    """
    formats = {}
    for kind, precision in route.precisions.items():
        targets = {"output": precision.quantisers.get("output")}
        if kind in CALIBRATED_KINDS:
            targets["input"] = precision.format("input")
            if precision.forward.requant:
                targets["output"] = precision.format("output")
        for role, target in targets.items():
            if not (isinstance(target, Format) and target.can_calibrate):
                continue
            if target.calibrated is None or role in precision.calibrated_roles:
                formats[kind, role] = target.with_range(None)
    return formats


def ranges_of(route: Route) -> dict[Slot, FixedRange]:
    """Returns the ranges that calibration or a loaded state gave a layer."""
    ranges = {}
    for kind, role in calibratable(route):
        target = route.precisions[kind].quantisers.get(role)
        if isinstance(target, Format) and target.calibrated:
            ranges[kind, role] = target.calibrated
    return ranges


def set_ranges(route: Route, ranges: Mapping[Slot, FixedRange]) -> None:
    """Replaces all of a layer's calibrated ranges. A slot that is left out becomes dynamic."""
    precisions = dict(route.precisions)
    for (kind, role), target in calibratable(route).items():
        if (kind, role) in ranges or role in precisions[kind].calibrated_roles:
            ranged = target.with_range(ranges.get((kind, role)))
            precisions[kind] = _with_format(precisions[kind], role, ranged)
    route.precisions = precisions


def tie_ranges_to_weights(layer: nn.Module) -> None:
    """Notes that a layer's ranges are for an equalised input, which other weights do not give."""
    vars(layer)[_TIED] = True


def save_ranges(layer: nn.Module, metadata: Metadata) -> None:
    """Adds a layer's ranges to its entry of the metadata, in types that `weights_only` reads."""
    route = route_of(layer)
    if route is None:
        return
    ranges = ranges_of(route) if route.loaded_ranges is None else route.loaded_ranges
    metadata[_METADATA_KEY] = {slot: _stored(fixed) for slot, fixed in ranges.items()}


def load_ranges(layer: nn.Module, metadata: Metadata) -> None:
    """Gives a layer the ranges in its entry of the metadata.

    Loading the state of a converted model that was not calibrated clears the layer's ranges.
    Loading a state that says nothing of ranges, such as a float32 model's, leaves them as they are,
    except that a float32 model's clears those that are tied to the weights.
    """
    route = route_of(layer)
    is_float32_state = "version" in metadata and _METADATA_KEY not in metadata
    if route is not None and is_float32_state and vars(layer).pop(_TIED, False):
        set_ranges(route, {})
    if route is None or _METADATA_KEY not in metadata:
        return
    ranges = {slot: _restored(stored) for slot, stored in metadata[_METADATA_KEY].items()}
    set_ranges(route, ranges)
    if route.pending_ends:  # the layer may yet get other formats, which need the ranges
        route.loaded_ranges = ranges


def _stored(fixed: FixedRange) -> Range | dict[str, tuple[float, ...]]:
    if isinstance(fixed, ChannelRanges):
        return {"lows": fixed.lows, "highs": fixed.highs}
    return fixed


def _restored(stored: Any) -> FixedRange:
    return ChannelRanges(**stored) if isinstance(stored, dict) else stored


def _with_format(precision: Precision, role: str, target: Format) -> Precision:
    """Returns a Precision with a format that has gained or lost its calibrated range."""
    amended = precision.amended(**{role: target})
    if target.calibrated:
        return replace(amended, calibrated_roles=amended.calibrated_roles | {role})
    if role == "input" and target == precision.forward.operands:  # as before it was calibrated
        quantisers = dict(amended.quantisers)
        del quantisers[role]
        return replace(amended, quantisers=quantisers)
    return amended
