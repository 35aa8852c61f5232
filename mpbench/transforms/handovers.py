"""Finds where one `:requant` layer hands its output's codes to another, and gives both one range.

A giver is any layer under `:requant`. A taker is one whose input is a giver's output, after nothing
but functions that pick, move or clamp values. With the same range, it finds the same codes.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from mpbench.conversion.ranges import Slot, calibratable
from mpbench.conversion.routing import Operator, Route
from mpbench.formats import Format, Scale
from mpbench.formats.base import FixedRange, Range
from mpbench.formats.settings import CALIBRATED_KINDS
from mpbench.transforms.dataflow import Dataflow, Node

_UNBOUNDED = (-math.inf, math.inf)
_RELU, _RELU6 = (0, math.inf), (0, 6)
_MOVES = {
    *("flatten", "unflatten", "view", "reshape", "permute", "transpose", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "dropout", "dropout1d", "dropout2d", "dropout3d"),
    *(f"{pool}{rank}d" for pool in ("max_pool", "adaptive_max_pool") for rank in (1, 2, 3)),
}

Ranges = dict[str, dict[Slot, FixedRange]]  # by layer


@dataclass(frozen=True)
class Handover:
    """What becomes of a giver's output.

    Attributes:
        clamp: The ends of the ReLU or ReLU6 that all of it goes through, or else infinities.
        takers: The layers that take its codes.
        has_one_use: Whether its one taker is all that reads it.
        is_result: Whether the model returns it.
    """

    clamp: Range
    takers: tuple[Operator, ...]
    has_one_use: bool
    is_result: bool


def requantising(routes: Mapping[str, Route]) -> list[Operator]:
    """Lists the convolutions and linear layers that would run under `:requant`."""
    return [
        Operator(name, kind)
        for name, route in routes.items()
        for kind, precision in route.precisions.items()
        if kind in CALIBRATED_KINDS and precision.forward.requant
    ]


def find_handovers(dataflow: Dataflow, routes: Mapping[str, Route]) -> dict[Operator, Handover]:
    """Returns the handover of each giver that ran, in the order that they ran."""
    operators = set(requantising(routes))
    calls: dict[Operator, list[Node]] = defaultdict(list)
    for node in dataflow.products:
        if _operator_of(node) in operators:
            calls[_operator_of(node)].append(node)
    sources = {taker: set(map(_source_of, nodes)) for taker, nodes in calls.items()}
    handovers = {}
    for giver, nodes in calls.items():
        takers = tuple(taker for taker in calls if sources[taker] == {giver} and taker != giver)
        ends, clamps = zip(*map(_followed, nodes), strict=True)
        lows, highs = zip(*clamps, strict=True)
        readers = [reader for end in ends for reader in end.read_by]
        is_result = sum(end.readers for end in ends) > len(readers)
        has_one_use = len(readers) == 1 and not is_result and takers == (_operator_of(readers[0]),)
        handovers[giver] = Handover((min(lows), max(highs)), takers, has_one_use, is_result)
    return handovers


def share_ranges(
    ranges: Ranges, handovers: Mapping[Operator, Handover], routes: Mapping[str, Route]
) -> None:
    """Gives each giver and its takers one range, in place.

    That is the taker's if nothing else reads the output, and otherwise the giver's. A taker with
    another format, or with a range of the user's own, is left as it is.
    """
    for giver, handover in handovers.items():
        output = routes[giver.layer].precisions[giver.kind].format("output")
        takers = [
            taker
            for taker in handover.takers
            if calibratable(routes[taker.layer]).get((taker.kind, "input"))
            == output.with_range(None)
        ]
        shared = output.calibrated
        if (giver.kind, "output") in calibratable(routes[giver.layer]):
            shared = ranges[giver.layer].get((giver.kind, "output"))
            if takers and handover.has_one_use:
                shared = ranges[takers[0].layer].get((takers[0].kind, "input"), shared)
            if isinstance(shared, tuple):
                shared = _with_sign(shared, output, handover.clamp)
                ranges[giver.layer][giver.kind, "output"] = shared
        if shared is not None:
            for taker in takers:
                ranges[taker.layer][taker.kind, "input"] = shared


def _with_sign(bounds: Range, target: Format, clamp: Range) -> Range:
    """Keeps an intN output's negative codes unless a ReLU follows. Its scale stays the same."""
    low, high = bounds
    if target.scale is Scale.SYMMETRIC and low == 0 and clamp == _UNBOUNDED:
        return -high, high
    return bounds


def _operator_of(node: Node) -> Operator:
    return Operator(node.layer or "", node.kind)


def _source_of(product: Node) -> Operator | None:
    """Goes back from a layer's input to the first call that computes new values."""
    node = product
    while node.sources:
        node = node.sources[0]
        if _clamp_of(node) is None:
            return _operator_of(node)
    return None


def _followed(product: Node) -> tuple[Node, Range]:
    """Returns the last call that alone carries an output's codes on, and the clamp up to it."""
    node = product
    low, high = _UNBOUNDED
    while node.readers == len(node.read_by) == 1 and (clamp := _clamp_of(node.read_by[0])):
        node = node.read_by[0]
        low, high = max(low, clamp[0]), min(high, clamp[1])
    return node, (low, high)


def _clamp_of(node: Node) -> Range | None:
    """Returns the ends to which a call clamps codes, or None if it computes other values."""
    if node.function == "relu":
        return _RELU
    if node.function == "relu6" or (node.function == "hardtanh" and node.settings[:2] == [*_RELU6]):
        return _RELU6
    pads_with_zeros = node.function == "pad" and not node.settings[-1]
    return _UNBOUNDED if node.function in _MOVES or pads_with_zeros else None
