"""What a format loses of a layer's values: the shares that overflow, vanish or are swallowed."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpbench.formats import FLOAT32, FloatFormat, Format, ScaledFormat, Spec
from mpbench.quant.functional import PerAxis, per_axis, product
from mpbench.quant.precision import Precision, round_to
from mpbench.quant.reroute import Call
from mpbench.train.evaluate import percent

Shares = dict[str, float]  # in percent, by names such as "weights vanish"

_SUMS = 256  # outputs that are traced term by term
_STEPS = 48  # places in each of them where a term is checked


def operand_shares(what: str, x: Tensor, rounded: Tensor, target: Format) -> Shares:
    """Overflow is of all the values, and vanishing of those that are not zero."""
    if isinstance(target, ScaledFormat):
        low, high = target.calibrated or (-math.inf, math.inf)
        past = (x < low) | (x > high)
    else:
        past = _overflows(x, rounded, target)
    return {f"{what} overflow": percent(past), f"{what} vanish": percent(rounded[x != 0] == 0)}


def _overflows(exact: Tensor, rounded: Tensor, target: FloatFormat) -> Tensor:
    half_step = 2.0 ** (target.max_exponent - target.man - 1)
    beyond = (exact >= target.largest + half_step) | (exact < target.lowest - half_step)
    return exact.isfinite() & (beyond | ~rounded.isfinite())


def underflow_share(x: Tensor, rounded: Tensor, target: Format) -> float:
    """How much of the squared error is that of values below the normal range."""
    floor = target.min_normal if isinstance(target, FloatFormat) and not target.is_fixed else 0
    errors = (rounded.double() - x).square().nan_to_num(0, 0)
    return float(errors[(x.abs() < floor) | (rounded == 0)].sum() / errors.sum().clamp(min=1e-300))


def sum_shares(prefix: str, spec: Spec, a: Tensor, b: Tensor) -> Shares:
    """From the rounded factors of some sums, one sum a row."""
    if spec.sum is None or isinstance(spec.operands, ScaledFormat) or not a.numel():
        return {}
    exact = (a * b).nan_to_num(0, 0, 0)
    terms = round_to(exact, spec.product) if spec.product else exact
    shares = operand_shares(f"{prefix}products", exact, terms, spec.product or FLOAT32)
    # A column of ones that stops at term k gives the kernel's own running sum there.
    count, terms = terms.shape[1], terms.nan_to_num(0, 0, 0)
    places = torch.linspace(0, count - 1, min(count, _STEPS), device=a.device).long()
    stops = torch.cat([places, places + 1])
    ones = (torch.arange(count, device=a.device)[:, None] < stops).float()
    summing = replace(spec, operands=FLOAT32, product=None)
    before, after = product(Precision(summing, summing), terms, ones).chunk(2, 1)
    running = terms.double().cumsum(1)[:, places]
    shares[f"{prefix}sums overflow"] = percent(_overflows(running, after, spec.sum).any(1))
    shares[f"{prefix}sums vanish"] = percent(after[:, -1][running[:, -1] != 0] == 0)
    live = (terms[:, places] != 0) & after.isfinite()
    # A chunk's running sum is not seen from outside, and a matrix unit adds a run at once.
    if not (spec.chunk or spec.unit or spec.kahan):
        shares[f"{prefix}terms swallowed"] = percent((before == after)[live])
    return shares


class Terms:
    """Draws sums from a convolution or a linear layer, with their terms in the kernel's order."""

    def __init__(self, call: Call, x: Tensor, weight: Tensor) -> None:
        """`x` and `weight` are the call's own, rounded."""
        if call.function == "linear":
            self._windows, self._axes = x.reshape(-1, 1, x.shape[-1]), 0
            self._weight = weight.reshape(1, -1, x.shape[-1])
        else:
            self._convolve(x, weight, *call.args[2:], **call.kwargs)
        self._generator = torch.Generator().manual_seed(0)

    @staticmethod
    def suits(call: Call) -> bool:
        return call.function in ("linear", "conv1d", "conv2d", "conv3d") and len(call.args) > 1

    def of_outputs(self) -> tuple[Tensor, Tensor]:
        places = [self._draw(size) for size in self._windows.shape[: 2 + self._axes]]
        rows = self._weight[places[1], self._draw(self._weight.shape[1])]
        return self._windows[tuple(places)].flatten(1), rows

    def of_weight_gradient(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        groups, rows, _ = self._weight.shape
        by_channel = gradient.movedim(1 if self._axes else -1, 0).reshape(groups, rows, -1)
        first = 2 + self._axes
        by_tap = self._windows.permute(1, *range(first, self._windows.dim()), 0, *range(2, first))
        places = [self._draw(size)[: _SUMS // 4] for size in by_tap.shape[: -1 - self._axes]]
        return by_channel[places[0], self._draw(rows)[: _SUMS // 4]], by_tap[tuple(places)].flatten(
            1
        )

    def _draw(self, size: int) -> Tensor:
        return torch.randint(size, (_SUMS,), generator=self._generator)

    def _convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> None:
        self._axes = axes = weight.dim() - 2
        spacings = per_axis("dilation", dilation, axes, 1)
        reaches = [(taps - 1) * d for taps, d in zip(weight.shape[2:], spacings, strict=True)]
        if isinstance(padding, str):
            margins = [(r // 2, r - r // 2) if padding == "same" else (0, 0) for r in reaches]
        else:
            margins = [(amount, amount) for amount in per_axis("padding", padding, axes, 0)]
        x = pad(x.reshape(-1, *x.shape[-1 - axes :]), [m for pair in margins[::-1] for m in pair])
        for i, step in enumerate(per_axis("stride", stride, axes, 1)):
            x = x.unfold(2 + i, reaches[i] + 1, step)[..., :: spacings[i]]
        self._windows = x.unflatten(1, (groups, -1)).movedim(2, 2 + axes)
        self._weight = weight.flatten(1).unflatten(0, (groups, -1))
