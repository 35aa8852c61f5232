"""Traces the sums of one operation by running the kernels again on the elements that they summed.

Overflow is found in every sum, by comparing it with one whose formats have a wider range. The
other causes are traced term by term, in sums that are drawn in proportion to their squared error.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from mpbench.analysis.causes import Cause, Direction, Fault, Part
from mpbench.analysis.drawn_sums import DrawnSums, ErrorCarriers
from mpbench.analysis.measures import noise
from mpbench.analysis.more_range import largest_magnitude, with_unbounded_stages, with_unbounded_sum
from mpbench.analysis.rounding_errors import RoundingErrors
from mpbench.formats import FLOAT32, ExactSum, KahanSum, KernelFormat, Spec
from mpbench.ops.contractions import Contraction, Intercepted
from mpbench.ops.passes import Pass

_REFERENCE = Spec(FLOAT32, accumulator=KahanSum(FLOAT32))
_REFERENCE_NOISE = 1e-12  # up to which a difference may be the reference's own error


def trace_sums(
    errors: RoundingErrors,
    direction: Direction,
    run: Pass,
    operation: Callable[[Pass], Tensor],
    signal: Tensor,
) -> Tensor:
    """Adds what an operation loses in its products and sums to `errors`.

    Args:
        errors: The layer's figures so far.
        direction: The pass that the operation belongs to.
        run: The operation's arithmetic and seed, which must have a sum format.
        operation: Computes the result in the arithmetic that it is given.
        signal: What the noise is measured against.

    Returns:
        The result from the same rounded operands, with products and sums that lose nothing.
    """

    def rerun(
        compute: Callable[[Contraction], Tensor],
        note_scales: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        return operation(Intercepted.of(run, compute, note_scales))

    overflows = _Overflows()
    carriers = ErrorCarriers()

    def measure(contraction: Contraction) -> Tensor:
        result = overflows.count(contraction)
        carriers.add(contraction, result - _with_ideal_sum(contraction))
        return result

    exact = rerun(_with_ideal_sum)
    unbounded = rerun(measure, carriers.note_scales)

    def noise_between(result: Tensor, reference: Tensor) -> float:
        # An operand that is not finite is no fault of the sum's.
        is_finite = exact.isfinite()
        return noise(result.where(is_finite, 0), reference.where(is_finite, 0), signal)

    with_bounded_products = unbounded
    if overflows.in_products.total():
        with_bounded_products = rerun(
            lambda contraction: contraction.result(with_unbounded_sum(contraction.run.spec))
        )
        cause = _cause_past_range(with_bounded_products, exact, run.spec.product)
        products_noise = noise_between(with_bounded_products, unbounded)
        errors.add_noise(Part.PRODUCTS.in_pass(direction), cause, products_noise)
    if overflows.in_sums.total():
        actual = operation(run)
        cause = _cause_past_range(actual, exact, run.spec.sum)
        sums_noise = noise_between(actual, with_bounded_products)
        errors.add_noise(Part.SUMS.in_pass(direction), cause, sums_noise)
    _add_shares(errors, direction, overflows, run.spec)
    _divide_noise(errors, direction, noise_between(unbounded, exact), carriers.squared_errors())
    if not run.spec.table:
        return exact
    without_table = rerun(lambda contraction: contraction.result(_REFERENCE))
    table_noise = noise_between(exact, without_table)
    errors.add_noise(Part.PRODUCTS.in_pass(direction), Cause.APPROXIMATION, table_noise)
    return without_table


def _with_ideal_sum(contraction: Contraction) -> Tensor:
    """Runs a contraction that rounds next to nothing. Any table multiplier stays."""
    spec = contraction.run.spec
    if spec.table:
        return contraction.result(replace(spec, accumulator=ExactSum()))
    if spec.accumulator.is_exact:  # which errs less than the usual reference
        return contraction.result(replace(spec.with_exact_products, accumulator=ExactSum()))
    return contraction.result(_REFERENCE)


def _add_shares(
    errors: RoundingErrors, direction: Direction, overflows: "_Overflows", spec: Spec
) -> None:
    """Adds the shares of products, sums and terms that are lost, and the range that sums lack."""
    products, sums = Part.PRODUCTS.in_pass(direction), Part.SUMS.in_pass(direction)
    for role, count in overflows.sums.items():
        if spec.product:
            errors.add_share(f"{products} overflow", 100 * overflows.in_products[role] / count)
        errors.add_share(f"{sums} overflow", 100 * overflows.in_sums[role] / count)
    excess = overflows.excess
    for contractions in overflows.contractions.values():
        drawn = DrawnSums.evenly(contractions)
        drawn.add_shares(errors, direction)
        excess = max(excess, drawn.excess)
    if overflows.in_sums.total() or overflows.in_products.total():
        errors.excess[sums] = max(excess, errors.excess.get(sums, 1))


def _divide_noise(
    errors: RoundingErrors,
    direction: Direction,
    remaining_noise: float,
    squared_errors: dict[Fault, float],
) -> None:
    """Divides the noise that is left after overflow among the causes that the trace found."""
    squared_errors = squared_errors or {Fault(Part.SUMS, Cause.UNMEASURED): 1.0}
    total = sum(squared_errors.values())
    for fault, squared_error in squared_errors.items():
        fault_noise = remaining_noise * squared_error / total if squared_error else 0
        if fault.cause is not Cause.UNMEASURED or fault_noise > _REFERENCE_NOISE:
            errors.add_noise(fault.part.in_pass(direction), fault.cause, fault_noise)


def _cause_past_range(result: Tensor, exact: Tensor, target: KernelFormat | None) -> Cause:
    """Tells what became of the values that left the range of `target`."""
    if (exact.isfinite() & ~result.isfinite()).any():
        return Cause.OVERFLOW
    return Cause.WRAPPING if target and target.wraps else Cause.SATURATION


def _differ(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


class _Overflows:
    """Counts the sums that overflow, which are those that a wider range changes.

    The counts are by role, which says whether the sums make the output or an operand's gradient.
    """

    def __init__(self) -> None:
        self.contractions: dict[int, list[Contraction]] = defaultdict(list)
        self.sums = Counter[int]()  # all the sums
        self.in_sums = Counter[int]()  # those whose running sum left its range
        self.in_products = Counter[int]()  # those with a product that did
        self.excess = 0.0  # the largest result, divided by the sum format's largest value

    def count(self, contraction: Contraction) -> Tensor:
        """Adds a contraction to the counts, and returns the result that it has with no overflow."""
        spec, role = contraction.run.spec, contraction.role
        assert spec.sum is not None
        actual = contraction.result(spec)
        unbounded_spec = with_unbounded_stages(spec)
        unbounded = actual if unbounded_spec == spec else contraction.result(unbounded_spec)
        wide_sum = unbounded
        if spec.product and _differ(actual, unbounded).any():
            wide_sum = contraction.result(with_unbounded_sum(spec))
            self.in_products[role] += int(_differ(wide_sum, unbounded).sum())
        overflowed = _differ(actual, wide_sum)
        if not unbounded.isfinite().all():
            # A matrix unit's range cannot be widened, but its overflow is never finite.
            exact = _with_ideal_sum(contraction)
            overflowed |= exact.isfinite() & ~unbounded.isfinite()
            unbounded = unbounded.where(unbounded.isfinite(), exact)
        if actual.numel() and contraction.loops.terms.count:
            self.contractions[role].append(contraction)
            self.sums[role] += actual.numel()
            self.in_sums[role] += int(overflowed.sum())
            largest = float(unbounded.nan_to_num(nan=0, posinf=0, neginf=0).abs().max())
            self.excess = max(self.excess, largest / largest_magnitude(spec.sum))
        return unbounded
