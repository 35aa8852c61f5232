"""Traces a sample of an operation's sums term by term, to find what they lose and why.

A term is swallowed if adding it leaves the running sum as it was. A value vanishes if it is not
zero and rounds to zero.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mpbench.analysis.causes import Cause, Direction, Fault, Part
from mpbench.analysis.measures import percent
from mpbench.analysis.more_range import largest_magnitude, with_unbounded_stages
from mpbench.analysis.rounding_errors import RoundingErrors, split_by_cause
from mpbench.analysis.table_products import exact_and_table_products
from mpbench.formats import FLOAT32, KernelFormat, Multiplier, RoundedMultiplier
from mpbench.formats.float_format import fixed_point
from mpbench.formats.multipliers import EXACT
from mpbench.kernels.launch import Operand, combine
from mpbench.kernels.plans import Operation
from mpbench.ops import axes
from mpbench.ops.contractions import Contraction
from mpbench.ops.operands import Rounded
from mpbench.ops.packed_operands import with_scales_applied
from mpbench.ops.passes import OUTPUT, Pass

_DRAWN_TERMS = 2**20
_FEWEST_SUMS = 32
_MOST_SUMS = 1024
_MOST_BLOCKS = 64
_MANY_SWALLOWED = 0.25  # of the terms
_FAR_MORE = 16  # a sum with over this many times its traced squared error counts as unmeasured
_TABLE_PRODUCT_BITS = 20  # which hold any table's product, with the terms of the zero points


@dataclass(frozen=True)
class _ChosenSums:
    """Some sums of one contraction, by their numbers."""

    contraction: Contraction
    numbers: Tensor


@dataclass(frozen=True)
class _Carriers:
    """Sums of one contraction, drawn in proportion to their squared error after scaling."""

    choice: _ChosenSums
    squared_errors: Tensor  # of the chosen sums, before scaling
    total: float  # of all the contraction's sums, after scaling


class ErrorCarriers:
    """Finds the sums that carry an operation's error, however few they are.

    Sums are drawn at random, in proportion to their squared error. A contraction's scales come
    after its errors, so its draw waits for `note_scales` or the next call.
    """

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._by_role: dict[int, list[_Carriers]] = defaultdict(list)
        self._last: tuple[Contraction, Tensor] | None = None  # whose scales may still come

    def add(self, contraction: Contraction, errors: Tensor) -> None:
        """Takes the error of each of a contraction's results."""
        self._draw_from_last()
        if errors.numel() and contraction.loops.terms.count:
            self._last = (contraction, errors)

    def note_scales(self, scales: Tensor) -> None:
        """Takes the scales that the last contraction's results are multiplied by."""
        self._draw_from_last(scales)

    def squared_errors(self) -> dict[Fault, float]:
        """Returns the squared error of all the sums, divided among the faults.

        The faults name their parts as in the forward pass, whichever pass this is.
        """
        self._draw_from_last()
        by_fault: dict[Fault, float] = defaultdict(float)
        for carriers in self._by_role.values():
            totals = torch.tensor([block.total for block in carriers], dtype=torch.float64)
            count = len(carriers[0].choice.numbers)
            counts = _draw_by_weight(totals, count, self._generator).bincount().tolist()
            choices, measured = [], []
            for block, taken in zip(carriers, counts, strict=False):
                if taken:
                    choices.append(replace(block.choice, numbers=block.choice.numbers[:taken]))
                    measured.append(block.squared_errors[:taken])
            drawn = DrawnSums(choices, self._generator)
            for fault, share in drawn.shares_of_error(torch.cat(measured)).items():
                by_fault[fault] += share * float(totals.sum())
        return by_fault

    def _draw_from_last(self, scales: Tensor | float = 1.0) -> None:
        if self._last is None:
            return
        contraction, errors = self._last
        self._last = None
        errors = errors.double()
        weights = (errors * scales).nan_to_num(nan=0, posinf=0, neginf=0).square()
        total = float(weights.sum())
        if not total:
            return
        offsets = contraction.result_offsets()
        weights = weights.flatten().cpu()[offsets]
        numbers = _draw_by_weight(weights, _sums_to_draw(contraction), self._generator)
        squared_errors = errors.flatten().cpu()[offsets[numbers]].square()
        carriers = _Carriers(_ChosenSums(contraction, numbers), squared_errors, total)
        self._by_role[contraction.role].append(carriers)


class DrawnSums:
    """A sample of sums from contractions with the same arithmetic, with a row for each sum.

    They are added up again in formats with more range, so overflow plays no part here.
    """

    def __init__(self, choices: list[_ChosenSums], generator: torch.Generator) -> None:
        self._generator = generator
        first = choices[0].contraction
        assert first.run.spec.sum is not None
        self._format = first.run.spec.sum
        self._length = first.loops.terms.count
        spec = with_unbounded_stages(first.run.spec)
        self._run = Pass(spec, first.run.formats, first.run.starts, first.run.seed)
        operands = [choice.contraction.operands_of(choice.numbers) for choice in choices]
        a, b, biases = (torch.cat(rows) for rows in zip(*operands, strict=True))
        self._bias = Operand(biases, first.bias.format) if first.bias else None

        self._products: Rounded | None = None
        self._table_errors: Tensor | None = None
        self._factors = _as_factor(a, first.a.format), _as_factor(b, first.b.format)
        plain_a, plain_b = (with_scales_applied(factor).tensor for factor in self._factors)
        self._terms = self._exact = plain_a.double() * plain_b
        if spec.table:  # whose own error is measured in all the sums, and not here
            self._exact, products = exact_and_table_products(spec, *self._factors)
            self._table_errors = products - self._exact
            step_exponent = first.a.format.step_exponent + first.b.format.step_exponent
            self._take_as_terms(products.float(), fixed_point(_TABLE_PRODUCT_BITS, -step_exponent))
        elif spec.product:
            # Rounded here, so that each product's error is known even with stochastic rounding.
            products = combine(Operation.MULTIPLY, a, b, spec.product, keep_zero_sign=False)
            self._products = Rounded.of(self._exact, products, spec.product)
            self._take_as_terms(products, spec.product)

        self._results = self._sum(self._factors[0].tensor, self._factors[1].tensor, self._bias)
        self._totals = self._terms.sum(1) + biases[:, 0]
        running = self._terms.cumsum(1)
        if self._run.starts:  # each sum starts from its bias
            running = running + biases
        self._peaks = self._totals.abs()
        if not spec.accumulator.is_exact:  # which rounds no running sum
            self._peaks = running.abs().amax(1).maximum(self._peaks)
        self._find_swallowed_terms()

    def _take_as_terms(self, products: Tensor, target: KernelFormat) -> None:
        """Makes each sum one of these products, which `target` holds, times 1."""
        self._terms = products.double()
        self._factors = _as_factor(products, target), Operand(torch.ones_like(products), FLOAT32)
        multiplier: Multiplier = RoundedMultiplier(target) if target.has_zero else EXACT
        self._run = replace(self._run, spec=replace(self._run.spec, multiplier=multiplier))

    @classmethod
    def evenly(cls, contractions: list[Contraction]) -> "DrawnSums":
        """Draws sums uniformly, whatever their errors, from a sample of the contractions."""
        generator = torch.Generator().manual_seed(0)
        chosen = torch.randperm(len(contractions), generator=generator)[:_MOST_BLOCKS].tolist()
        count = math.ceil(_sums_to_draw(contractions[0]) / len(chosen))
        choices = []
        for index in chosen:
            numbers = torch.randint(contractions[index].sum_count, (count,), generator=generator)
            choices.append(_ChosenSums(contractions[index], numbers))
        return cls(choices, generator)

    @property
    def excess(self) -> float:
        """The largest running sum, divided by the largest value of the sum's format."""
        peak = float(self._peaks.nan_to_num(nan=0, posinf=0, neginf=0).max())
        return peak / largest_magnitude(self._format)

    def add_shares(self, errors: RoundingErrors, direction: Direction) -> None:
        """Adds the shares of products and sums that vanish, and of terms that are swallowed."""
        if self._products:
            vanished = self._products.values[self._exact != 0] == 0
            errors.add_share(direction.qualify("products vanish"), percent(vanished))
        if self._table_errors is not None:
            errors.add_share("products are inexact", percent(self._table_errors != 0))
            errors.add_share("products vanish", percent(self._terms[self._exact != 0] == 0))
        vanished = self._results[self._totals != 0] == 0
        errors.add_share(direction.qualify("sums vanish"), percent(vanished))
        all_terms = max(float(self._term_counts.sum()), 1)
        swallowed = float(self._term_counts[self._swallowed].sum()) / all_terms
        errors.add_share(direction.qualify("terms swallowed"), 100 * swallowed)

    def shares_of_error(self, measured: Tensor) -> dict[Fault, float]:
        """Divides the error among parts and causes, for sums that were drawn in proportion to it.

        Args:
            measured: The squared error that each sum had in the operation itself.
        """
        in_products = {}
        if self._products:
            for cause, terms in split_by_cause(self._exact, self._products).items():
                in_products[cause] = _squares((terms - self._exact).sum(1))
        in_sums = _squares(self._results - self._totals)
        traced = sum(in_products.values(), in_sums)
        accounted = traced > 0
        if not self._run.spec.stochastic:  # or else the trace has other random bits
            accounted &= _FAR_MORE * traced >= measured.to(traced.device)
        # The draw has weighted each sum by its error already, so each counts alike here.
        weights = torch.where(accounted, 1 / (traced * len(traced)), 0)

        shares: dict[Fault, float] = defaultdict(float)
        for cause, squared_errors in in_products.items():
            shares[Fault(Part.PRODUCTS, cause)] = float(squared_errors @ weights)
        if not self._format.is_fixed:
            subnormal = self._peaks < self._format.min_normal
            underflow = float(in_sums[subnormal] @ weights[subnormal])
            shares[Fault(Part.SUMS, Cause.UNDERFLOW)] = underflow
            weights = weights.where(~subnormal, 0)
        shares[Fault(Part.SUMS, self._cause_in_sums(in_sums, weights))] += float(in_sums @ weights)
        shares[Fault(Part.SUMS, Cause.UNMEASURED)] = float((~accounted).double().mean())
        return shares

    def _cause_in_sums(self, squared_errors: Tensor, weights: Tensor) -> Cause:
        """Returns why the additions lose accuracy.

        It is PRECISION, unless swallowed terms are many and large enough to make the error. Then it
        is UNDERFLOW if most of them are below the format's least step, and otherwise SWAMPING.
        """
        weighted_errors = squared_errors * weights
        swallowing = float(weighted_errors[self._swallowed].sum())
        lost = _squares((self._checked_terms * self._term_counts).where(self._swallowed, 0))
        are_many = swallowing >= _MANY_SWALLOWED * float(weighted_errors.sum())
        are_small = 4 * float(lost @ weights) < float(weighted_errors.sum())
        if not are_many or are_small:
            return Cause.PRECISION
        # A term below the format's least step is lost whatever the running sum is.
        tiny = self._swallowed & (self._checked_terms.abs() < self._format.smallest)
        return (
            Cause.UNDERFLOW
            if 2 * float(weighted_errors[tiny].sum()) > swallowing
            else Cause.SWAMPING
        )

    def _find_swallowed_terms(self) -> None:
        """Draws one non-zero term of each sum, and finds whether it is swallowed.

        The term is added as many times as the sum has terms, and is swallowed if the running sum
        stays as it was. Once would do for a plain sum, but Kahan's compensation, a chunk, a tree
        and a matrix unit can each hold a term that does not show in the result yet.
        """
        is_nonzero = self._terms != 0
        draws = torch.rand(is_nonzero.shape, generator=self._generator).to(is_nonzero.device)
        positions = (1 + draws).where(is_nonzero, 0).argmax(1, keepdim=True)
        self._checked_terms = self._terms.gather(1, positions)[:, 0]
        # The checked term stands for all of its sum's that are not zero.
        self._term_counts = is_nonzero.sum(1).where(self._results.isfinite(), 0)
        if self._run.spec.accumulator.is_exact:
            self._swallowed = torch.zeros_like(self._term_counts, dtype=torch.bool)
            return
        self._swallowed = self._stands_still(
            starts=0, positions=positions, ends=positions + self._length
        )
        chunk = self._run.spec.accumulator.chunk
        if chunk:  # its own chunk can swallow it as well as the total
            starts = positions - positions % chunk
            ends = (starts + chunk).clamp(max=self._length)
            self._swallowed |= self._stands_still(starts, positions, ends)

    def _stands_still(self, starts: Tensor | int, positions: Tensor, ends: Tensor) -> Tensor:
        """Tells for each row whether repeating one term leaves its running sum unchanged.

        The running sum is of the terms from `starts` up to `positions`. The term at `positions` is
        then added once for each index up to `ends`.
        """
        index = torch.arange(2 * self._length, device=positions.device)
        a, b = (factor.tensor.gather(1, index.minimum(positions)) for factor in self._factors)
        bias = self._bias if self._run.starts else None
        before = self._sum(a.where((starts <= index) & (index < positions), 0), b, bias)
        after = self._sum(a.where((starts <= index) & (index < ends), 0), b, bias)
        return (before == after) & before.isfinite()

    def _sum(self, a: Tensor, b: Tensor, bias: Operand | None) -> Tensor:
        """Adds up the products in each row, with the kernel."""
        first = Operand(a, self._factors[0].format)
        second = Operand(b, self._factors[1].format)
        if bias is None:
            return axes.sum_products(self._run, OUTPUT, first, second, (len(a), 1))[:, 0]
        return axes.forward(self._run, axes.UNNAMED, first, second, bias, (len(a), 1))[:, 0]


def _as_factor(tensor: Tensor, target: KernelFormat) -> Operand:
    """Names a format that holds a factor's values, and the zeros that stand for absent terms."""
    return Operand(tensor, target if target.has_zero else FLOAT32)


def _sums_to_draw(contraction: Contraction) -> int:
    return min(max(_DRAWN_TERMS // contraction.loops.terms.count, _FEWEST_SUMS), _MOST_SUMS)


def _draw_by_weight(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draws indices with replacement. `torch.multinomial` takes too few weights for a layer."""
    cumulative = weights.cumsum(0)
    draws = 1 - torch.rand(count, dtype=torch.float64, generator=generator)
    return torch.searchsorted(cumulative, draws * cumulative[-1])


def _squares(errors: Tensor) -> Tensor:
    return errors.nan_to_num(nan=0, posinf=0, neginf=0).square()
