"""Bounds every partial sum that any finite input can give a contraction.

Rounding never puts a greater number below a lesser one. So in a sum that runs in order, in chunks
or in trees, no partial sum falls when a term rises, and each is at its highest when all the terms
are. The bound is thus what the kernel itself reaches on those terms, with all its rounding.
Stochastic rounding is bounded by rounding up, and down. Kahan's sum subtracts, and has its own
proof.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mpbench.analysis.more_range import largest_magnitude
from mpbench.analysis.sum_widths import sum_format
from mpbench.analysis.worst_inputs import KnownOperands, WorstCase, factor_roles, worst_cases
from mpbench.conversion.product_calls import ProductCall
from mpbench.formats import (
    FLOAT32,
    FloatFormat,
    KernelFormat,
    RoundingMode,
    SequentialSum,
    Underflow,
)
from mpbench.formats.float_format import fixed_point
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.layout import Axis, Loops, pack_axes
from mpbench.kernels.partial_sums import PartialSums, partial_sums
from mpbench.kernels.styles import NEAREST_MODES
from mpbench.ops.contractions import Contraction
from mpbench.ops.passes import BIAS

_FLOAT64_MARGIN = 1 + 2.0**-30  # for the rounding of a bound's own arithmetic


def bound_partial_sums(
    call: ProductCall, contraction: Contraction, known: KnownOperands
) -> tuple[float, float]:
    """Returns what no partial sum of a contraction can be below, and above. Either may be infinite.

    A product that overflows to an infinity or a NaN is no fault of the sum's, and is left out.
    """
    formats = call.this_pass.formats
    a_format, b_format = (formats[role].element for role in factor_roles(call))
    bias_format = formats[BIAS].element if contraction.bias else None
    run = contraction.run
    arithmetic = Arithmetic(a_format, b_format, run.spec, bias_format, run.starts)
    total = sum_format(run.spec)
    rounds_sums = not total.has_integer_codes or arithmetic.term_step < total.step_exponent
    adds_exactly = not rounds_sums and run.spec.product is None
    downward = _outward(arithmetic, RoundingMode.DOWN)
    upward = _outward(arithmetic, RoundingMode.UP)

    lowest = highest = 0.0
    for low, high in worst_cases(call, contraction, known, adds_exactly):
        low_run, high_run = (downward, low), (upward, high)
        if not _products_keep_order(arithmetic, low, high):
            low_run = _any_products(downward, low, sign=-1)
            high_run = _any_products(upward, high, sign=1)
        if run.spec.accumulator.compensated and rounds_sums:
            biases = [abs(case.bias) for case in (low, high) if case.bias is not None]
            bias = torch.maximum(*biases) if biases else torch.zeros(len(low.a))
            reach = _kahan_bound(_terms(*low_run), _terms(*high_run), bias, total)
            lowest, highest = min(lowest, -reach), max(highest, reach)
        else:
            lowest = min(lowest, _sums(*low_run).lowest)
            highest = max(highest, _sums(*high_run).highest)
    return lowest, highest


def _outward(arithmetic: Arithmetic, mode: RoundingMode) -> Arithmetic:
    """Puts a direction in place of stochastic rounding, and makes products saturate."""

    def directed(stage: KernelFormat) -> KernelFormat:
        return replace(stage, rounding=mode) if stage.stochastic else stage

    spec = arithmetic.spec.map_stages(directed)
    multiplier = spec.multiplier.map_format(lambda stage: replace(stage, saturate=True))
    return replace(arithmetic, spec=replace(spec, multiplier=multiplier))


def _products_keep_order(arithmetic: Arithmetic, low: WorstCase, high: WorstCase) -> bool:
    """Whether rounding leaves the extreme products extreme, and a product of zero as zero."""
    product = arithmetic.spec.product
    if product is None:
        return True
    if not product.wraps:
        return product.has_zero
    lowest = (low.a.double() * low.b).min()
    highest = (high.a.double() * high.b).max()
    return bool(product.lowest <= lowest and highest <= product.largest)


def _any_products(
    arithmetic: Arithmetic, case: WorstCase, sign: int
) -> tuple[Arithmetic, WorstCase]:
    """Returns a sum whose terms are all as large as the products' format allows."""
    product = arithmetic.spec.product
    assert product is not None
    magnitude = max(largest_magnitude(product), -product.lowest)
    exact = replace(arithmetic, a=FLOAT32, b=FLOAT32, spec=arithmetic.spec.with_exact_products)
    terms = torch.full_like(case.a, sign * magnitude)
    return exact, WorstCase(terms, torch.ones_like(terms), case.bias)


def _sums(arithmetic: Arithmetic, case: WorstCase) -> PartialSums:
    """Runs a sum for each row."""
    rows, terms = case.a.shape
    loops = Loops(
        (rows,),
        batch=pack_axes([Axis(rows, a=terms, b=terms, out=1, bias=1)]),
        rows=pack_axes([]),
        columns=pack_axes([]),
        terms=pack_axes([Axis(terms, a=1, b=1)]),
    )
    bias = None if case.bias is None else case.bias.contiguous()
    return partial_sums(loops, arithmetic, case.a.contiguous(), case.b.contiguous(), bias, seed=0)


def _terms(arithmetic: Arithmetic, case: WorstCase) -> Tensor:
    """Returns each rounded product, in float64, as a sum of one term that rounds nothing."""
    on_grid = SequentialSum(fixed_point(FLOAT32.bits, -arithmetic.term_step))
    alone = replace(arithmetic, spec=replace(arithmetic.spec, accumulator=on_grid), starts=False)
    each = WorstCase(case.a.reshape(-1, 1), case.b.reshape(-1, 1), bias=None)
    return _sums(alone, each).sums.view(case.a.shape)


def _kahan_bound(low: Tensor, high: Tensor, bias: Tensor, total: FloatFormat) -> float:
    """Bounds the magnitude of all that Kahan's sum rounds, for terms between `low` and `high`.

    A step is y = p - c + e1, t = s + y + e2, g = t - s + e3, c' = g - y + e4, where each e is a
    rounding error. So c' = e2 + e3 + e4, and t - c' = s - c + p + e1 - e3 - e4. The sum less its
    compensation therefore drifts from the exact sum by e1, e3 and e4 alone, and never by the large
    e2. Each name below bounds a magnitude. The bias counts from the start, wherever it is added.
    """
    relative, absolute = _rounding_error(total)

    def error(magnitude: np.ndarray) -> np.ndarray:
        return relative * magnitude + absolute

    terms = torch.maximum(-low, high).T.numpy()
    exact_sums = (torch.maximum(-low.cumsum(1), high.cumsum(1)) + bias[:, None]).T.numpy()
    running = reach = bias.double().numpy()
    compensation = drift = np.zeros_like(running)
    with np.errstate(over="ignore", invalid="ignore"):  # with few fraction bits it has no bound
        for term, exact_sum in zip(terms, exact_sums, strict=True):
            e1 = error(term + compensation)
            corrected = term + compensation + e1
            e2 = error(running + corrected)
            e3 = error(corrected + e2)
            e4 = error(e2 + e3)
            drift = drift + e1 + e3 + e4
            compensation = e2 + e3 + e4
            running = exact_sum + drift + compensation
            reach = np.maximum(reach, np.maximum(running, corrected + e2 + e3))
        largest = float((reach + error(reach)).max())  # since adding the bias rounds once more
    return largest * _FLOAT64_MARGIN if math.isfinite(largest) else math.inf


def _rounding_error(target: FloatFormat) -> tuple[float, float]:
    """Returns u and d such that rounding x to the format is off by no more than u |x| + d."""
    if target.has_integer_codes:
        return 0, target.smallest
    halving = 1 if target.rounding in NEAREST_MODES else 0
    is_gradual = target.underflow is Underflow.GRADUAL
    return 2.0 ** (-target.man - halving), target.smallest if is_gradual else target.min_normal
