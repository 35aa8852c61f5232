"""Fixes the scales of a converted model's activations, from what it sees on sample data."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mpbench.errors import InputError, nearest
from mpbench.formats import ScaledFormat
from mpbench.quant.convert import Model, copy_of, route_all, settle, sparing_generators
from mpbench.quant.precision import round_to
from mpbench.quant.reroute import ROUTE, Call, route_of, watching

METHODS = ("minmax", "percentile", "mse")
_BINS = 4096
_SHRINKS = torch.linspace(1, 0.02, 99).tolist()

Place = tuple[str, str]  # a layer's name, and the kind of its product


def calibrate(
    model: Model, batches: Iterable[Any], method: str = "minmax", percentile: float = 99.99
) -> Model:
    """A copy in which each convolution and linear layer has one scale for its input.

    A batch is an input, or a sequence that starts with one. The ranges are those of the float32
    model: whole, up to a percentile of the magnitudes, or with the least squared error.
    """
    if method == "dynamic":
        raise InputError("dynamic scales are what convert gives, and need no calibration")
    if method not in METHODS:
        raise InputError(f"there is no calibration {method!r}{nearest(str(method), METHODS)}")
    if not 0 < percentile <= 100:
        raise InputError(f"a percentile is over 0 and at most 100, not {percentile}")
    inputs = [batch[0] if isinstance(batch, list | tuple) else batch for batch in batches]
    if not (route_of(model) and inputs and all(hasattr(one, "to") for one in inputs)):
        raise InputError(
            "calibrate takes a converted model, and batches that are or start with tensors"
        )
    calibrated, device = copy_of(model), next(model.parameters()).device
    settle(calibrated, [inputs[0].to(device)])
    formats, ranges = scaled_inputs(calibrated), dict[Place, tuple[float, float]]()
    plain = copy_of(calibrated).eval()
    route_all(plain, {})

    def look(see: Callable[[Place, Tensor], None]) -> None:
        def watch(call: Call) -> None:
            if (call.name, call.kind) in formats and call.args and call.args[0].numel():
                see((call.name, call.kind), call.args[0].float().nan_to_num(0, 0, 0))

        with torch.no_grad(), sparing_generators(plain), watching(watch):
            for batch in inputs:
                plain(batch.to(device).clone())

    def widen(place: Place, x: Tensor) -> None:
        low, high = ranges.get(place, (0.0, 0.0))
        ranges[place] = min(low, float(x.min())), max(high, float(x.max()))

    look(widen)
    counts = {place: torch.zeros(_BINS, dtype=torch.float64) for place in ranges}

    def count(place: Place, x: Tensor) -> None:
        reach = _reach(ranges[place])
        bins = ((x.flatten() / reach + 1) * (_BINS / 2)).long().clamp_(0, _BINS - 1)
        # Zeros have no error under any scale, but they are among the values of a percentile.
        counted = bins[x.flatten() != 0] if method == "mse" else bins
        counts[place] += counted.bincount(minlength=_BINS).cpu()

    if method != "minmax":
        look(count)
    for (name, kind), ends in ranges.items():
        if ends[0] == ends[1]:  # it saw only zeros, and so keeps its dynamic scale
            continue
        target = formats[name, kind]
        if method == "percentile":
            ends = _within(ends, _percentile(counts[name, kind], percentile))
        elif method == "mse":
            ends = _least_error(target, ends, counts[name, kind])
        route = getattr(calibrated.get_submodule(name), ROUTE)
        own = route.precisions[kind].amended(input=replace(target, calibrated=ends))
        route.precisions = {**route.precisions, kind: own}
    return calibrated


def scaled_inputs(model: nn.Module) -> dict[Place, ScaledFormat]:
    """Where there is a scale to calibrate. Products of two activations keep dynamic ones."""
    found = {}
    for name, module in model.named_modules():
        for kind, precision in route.precisions.items() if (route := route_of(module)) else ():
            target = precision.format("input")
            if (
                kind in ("conv", "linear")
                and isinstance(target, ScaledFormat)
                and target.can_calibrate
            ):
                found[name, kind] = target
    return found


def _reach(ends: tuple[float, float]) -> float:
    return max(-ends[0], ends[1]) or 1


def _within(ends: tuple[float, float], share: float) -> tuple[float, float]:
    limit = float(torch.tensor(share * _reach(ends), dtype=torch.float32))
    return max(ends[0], -limit), min(ends[1], limit)


def _percentile(counts: Tensor, percentile: float) -> float:
    """As a share of the largest magnitude."""
    below = (counts[_BINS // 2 :] + counts[: _BINS // 2].flip(0)).cumsum(0)
    return (1 + int((below < below[-1] * percentile / 100).sum())) / len(below)


def _least_error(
    target: ScaledFormat, ends: tuple[float, float], counts: Tensor
) -> tuple[float, float]:
    centres = ((torch.arange(_BINS) + 0.5) / (_BINS / 2) - 1) * _reach(ends)

    def error(candidate: tuple[float, float]) -> float:
        rounded = round_to(centres, replace(target, calibrated=candidate))
        return float((rounded - centres).double().square() @ counts)

    with torch.random.fork_rng(devices=[]):
        return min((_within(ends, share) for share in _SHRINKS), key=error)
