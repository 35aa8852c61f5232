"""Checks a kernel on one small case against the reference."""

import ctypes
import math
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mpbench.errors import KernelError
from mpbench.formats import FLOAT32, KernelFormat, Scale
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.block_scales import PackedFormat, pack
from mpbench.kernels.fusion import TABLE_SIZE, TABLED_FRACTION_BITS, Chain, Fusion
from mpbench.kernels.jobs import contraction_job, fusion_job, point_to_table, rounding_job
from mpbench.kernels.layout import BLOCK_SCALES, EXTREMES, Axis, Loops, pack_axes
from mpbench.kernels.plans import KernelPlan, Operation
from mpbench.kernels.product_tables import coded_operand
from mpbench.kernels.reference import dot, random_word
from mpbench.kernels.rounding_reference import Exact, exact, round_exactly
from mpbench.kernels.scale_rules import ScaleRule

Launch = Callable[[ctypes.Structure], None]
Check = Callable[[KernelPlan, Launch, torch.device], None]

_SEED = 20250101
_ROWS, _COLUMNS, _TERMS = 3, 5, 37
_PRODUCT = Loops(
    out_shape=(_ROWS, _COLUMNS),
    batch=pack_axes([]),
    rows=pack_axes([Axis(_ROWS, a=_TERMS, out=_COLUMNS)]),
    columns=pack_axes([Axis(_COLUMNS, b=_TERMS, out=1, bias=1)]),
    terms=pack_axes([Axis(_TERMS, a=1, b=1)]),
)
_OPERATORS: dict[Operation, Callable[[Exact, Exact], Exact]] = {
    Operation.ROUND: lambda x, _: x,
    Operation.NARROW: lambda x, _: x,
    Operation.ADD: operator.add,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: operator.truediv,
    Operation.SCALE: operator.truediv,
    Operation.RESCALE: operator.truediv,
}
_FUSED_STEPS: dict[Chain, list[Callable[[Exact, Exact], Exact]]] = {
    Chain.ADD: [operator.add],
    Chain.MULTIPLY: [operator.mul],
    Chain.NORMALISE: [operator.sub, operator.mul, operator.mul, operator.add],
}


@dataclass(frozen=True)
class _Outcome:
    """What a kernel computed for one case, and what the reference did."""

    actual: Tensor
    expected: list[float]


def check_kernel(plan: KernelPlan, launch: Launch, device: torch.device) -> None:
    """Checks that a kernel computes what the reference does.

    Args:
        plan: The kernel's plan.
        launch: Runs the kernel on a job.
        device: Where the job's tensors go.

    Raises:
        KernelError: A result differs.
    """
    if isinstance(plan.computes, KernelFormat):
        name = str(plan.computes)
        outcomes = [_run_rounding(plan, plan.computes, launch, device)]
    elif isinstance(plan.computes, ScaleRule):
        name = f"the scales of {plan.computes.element}"
        outcomes = [_run_scaling(plan, plan.computes, launch, device)]
    elif isinstance(plan.computes, Fusion):
        name = f"the fused steps of {plan.computes.operand}"
        outcomes = [_run_fusion(plan, plan.computes, launch, device)]
    elif plan.computes is None:
        name = "extremes"
        outcomes = [_run_extremes(launch, device)]
    else:
        name = str(plan.computes.spec)
        outcomes = [
            _run_contraction(plan, plan.computes, launch, device, overflows=False),
            _run_contraction(plan, plan.computes, launch, device, overflows=True),
        ]
    for outcome in outcomes:
        _compare(outcome, name)


def check_block_sums(plan: KernelPlan, launch: Launch, device: torch.device) -> None:
    """Does the same for the kernel that sums blocks, on two blocks with a scale for each factor."""
    arithmetic = plan.computes
    assert isinstance(arithmetic, Arithmetic)
    generator = random.Random(_SEED)
    a_blocks, b_blocks = (
        [_random_values(rows * _TERMS, target, generator, overflows) for overflows in (False, True)]
        for rows, target in ((_ROWS, arithmetic.a), (_COLUMNS, arithmetic.b))
    )
    scales = [0.75, 5.0]
    a, b = (
        torch.tensor(blocks, dtype=torch.float32, device=device) for blocks in (a_blocks, b_blocks)
    )
    scale_tensor = _tensor(scales, device, torch.float64)
    out = a.new_empty(_PRODUCT.out_shape)
    job = contraction_job(plan, _PRODUCT, a, b, None, out, _SEED)
    shared = pack_axes([])  # by all the rows, or all the columns
    blocks = pack_axes([(len(scales), a.stride(0), b.stride(0), 1, 1)])
    address, seed_step = scale_tensor.data_ptr(), 1
    block_scales = BLOCK_SCALES(address, address, seed_step, shared, shared, shared, blocks)
    launch(plan.lane.block_contraction(job, block_scales))

    expected = torch.zeros(out.numel(), dtype=torch.float32, device="cpu")
    for number, scale in enumerate(scales):
        sums = _sums(a_blocks[number], b_blocks[number], None, arithmetic, _SEED + number)
        expected += _tensor(sums, expected.device) * (scale * scale)
    _compare(_Outcome(out, expected.tolist()), f"the blocks of {arithmetic.spec}")


def _compare(outcome: _Outcome, name: str) -> None:
    # A kernel stores float32, which rounds an int32 sum.
    stored = _tensor(outcome.expected, torch.device("cpu")).tolist()
    for actual, expected in zip(outcome.actual.flatten().tolist(), stored, strict=True):
        if actual != expected and not (math.isnan(actual) and math.isnan(expected)):
            raise KernelError(
                f"a kernel for {name} on {outcome.actual.device} failed its self-check: it gave "
                f"{actual!r} for {expected!r}; please report this, with the output of "
                "`mpbench doctor`"
            )


def _tensor(
    values: list[float], device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def _run_rounding(
    plan: KernelPlan, target: KernelFormat, launch: Launch, device: torch.device
) -> _Outcome:
    """Rounds numbers from all over the format's range, and from beyond it."""
    generator = random.Random(_SEED)
    exponents = [target.step_exponent, target.min_exponent, 0, target.max_exponent]
    values = [math.ldexp(generator.uniform(-2, 2), exponent) for exponent in exponents * 8]
    values += [2 * target.largest, -math.inf, math.nan]
    source_dtype = torch.float64 if plan.operation is Operation.NARROW else torch.float32
    source = _tensor(values, device, source_dtype)
    other = _tensor([generator.uniform(0.25, 2) for _ in values], device)
    out = torch.empty_like(other)
    if plan.operation in (Operation.SCALE, Operation.RESCALE):
        other = other.double()
    job = rounding_job(plan, source, out.data_ptr(), (1,), _SEED, keep_zero_sign=True, other=other)
    zero_points = torch.ones_like(out)
    job.zero_points = zero_points.data_ptr()
    launch(job)

    expected = []
    for i, (a, b) in enumerate(zip(source.tolist(), other.tolist(), strict=True)):
        result = _OPERATORS[plan.operation](exact(a), exact(b))
        expected.append(float(round_exactly(result, target, random_word(_SEED, i))))
    if job.top_code:
        expected = torch.tensor(expected).clamp(-1, job.top_code - 1).tolist()
    if plan.operation is Operation.RESCALE:
        expected = (torch.tensor(expected).double() * other.cpu()).float().tolist()
    return _Outcome(out, expected)


def _run_fusion(plan: KernelPlan, fusion: Fusion, launch: Launch, device: torch.device) -> _Outcome:
    generator = random.Random(_SEED)
    source = _tensor([generator.uniform(-2, 2) for _ in range(_TERMS)], device)
    values = [float(round_exactly(exact(x), fusion.operand)) for x in source.tolist()]
    if fusion.chain is Chain.LOOK_UP:
        others = torch.arange(TABLE_SIZE, dtype=torch.float32, device=device)[None]
        patterns = _tensor(values, torch.device("cpu")).view(torch.int32)
        values = ((patterns >> (FLOAT32.man - TABLED_FRACTION_BITS)) % TABLE_SIZE).tolist()
    else:
        steps = _FUSED_STEPS[fusion.chain]
        rows = [_random_values(_TERMS, fusion.operand, generator, False) for _ in steps]
        others = torch.tensor(rows, dtype=torch.float32, device=device)
        for step, row in zip(steps, rows, strict=True):
            results = map(step, map(exact, values), map(exact, row))
            values = [float(round_exactly(result, fusion.sum)) for result in results]
    out = torch.empty_like(source)
    launch(fusion_job(plan, source, others[0], others.stride(0), out))
    return _Outcome(out, values)


def _blocks() -> list[list[float]]:
    """Returns blocks of several sizes of number, one of zeros, and one that is not all finite."""
    generator = random.Random(_SEED)
    blocks = [[generator.uniform(-2, 3) * 5**size for _ in range(_TERMS)] for size in range(-3, 3)]
    blocks[0][:2] = math.nan, -math.inf
    return torch.tensor([*blocks, [0.0] * _TERMS]).tolist()


def _range_of(block: list[float]) -> tuple[float, float]:
    finite = [0.0, *filter(math.isfinite, block)]
    return min(finite), max(finite)


def _run_extremes(launch: Launch, device: torch.device) -> _Outcome:
    blocks = _blocks()
    source = torch.tensor(blocks, device=device)
    slices = 3
    ends = source.new_empty(len(blocks), 2 * slices)
    axes, members = pack_axes([(len(blocks), _TERMS)]), pack_axes([(_TERMS, 1)])
    launch(EXTREMES(source.data_ptr(), ends.data_ptr(), slices, axes, members))
    actual = torch.stack([ends.amin(1), ends.amax(1)], 1)
    return _Outcome(actual, [end for block in blocks for end in _range_of(block)])


def _run_scaling(
    plan: KernelPlan, rule: ScaleRule, launch: Launch, device: torch.device
) -> _Outcome:
    blocks = _blocks()
    source = torch.tensor(blocks, device=device)
    out = torch.empty_like(source)
    tensor_scale = _tensor([3 / 256], device, torch.float64)
    job = type(plan.job).from_buffer_copy(plan.job)
    job.source, job.target = source.data_ptr(), out.data_ptr()
    job.tensor_scales = tensor_scale.data_ptr()
    job.seed, job.rescales = _SEED, True
    job.axes = pack_axes([(len(blocks), _TERMS, _TERMS, 0, _TERMS)])
    job.members = pack_axes([(_TERMS, 1, 1, 0, 1)])
    point_to_table(job.grid, rule.element, plan, device)
    launch(job)

    expected: list[float] = []
    for block in blocks:
        scale, zero_point = rule.reference(*_range_of(block), float(tensor_scale))
        for x in block:
            random_bits = random_word(_SEED, len(expected))
            element = float(round_exactly(exact(x) / exact(scale), rule.element, random_bits))
            if rule.sort is Scale.ZERO_POINT:
                element = min(max(element, -zero_point), rule.steps - zero_point)
            expected.append(element * scale)
    return _Outcome(out, expected)


def _run_contraction(
    plan: KernelPlan, arithmetic: Arithmetic, launch: Launch, device: torch.device, overflows: bool
) -> _Outcome:
    """Multiplies two small matrices. With `overflows`, each holds its format's largest value."""
    generator = random.Random(_SEED)
    a = _random_values(_ROWS * _TERMS, arithmetic.a, generator, overflows)
    b = _random_values(_COLUMNS * _TERMS, arithmetic.b, generator, overflows)
    if arithmetic.spec.table:
        a = _as_coded(a, arithmetic.a, is_input=True)
        b = _as_coded(b, arithmetic.b, is_input=False)
    if isinstance(arithmetic.a, PackedFormat):
        a, b = _with_scales(a, generator), _with_scales(b, generator)
    bias = _random_values(_COLUMNS, arithmetic.bias, generator, overflows)
    # The job holds only addresses, so these names keep the tensors alive.
    a_tensor, b_tensor, bias_tensor = (_tensor(values, device) for values in (a, b, bias))
    out = a_tensor.new_empty(_PRODUCT.out_shape)
    launch(contraction_job(plan, _PRODUCT, a_tensor, b_tensor, bias_tensor, out, _SEED))
    return _Outcome(out, _sums(a, b, bias, arithmetic, _SEED))


def _sums(
    a: list[float], b: list[float], bias: list[float] | None, arithmetic: Arithmetic, seed: int
) -> list[float]:
    """Returns the reference's results for `_PRODUCT`."""
    sums = []
    for index in range(_ROWS * _COLUMNS):
        row, column = divmod(index, _COLUMNS)
        pairs = [(a[row * _TERMS + k], b[column * _TERMS + k]) for k in range(_TERMS)]
        sums.append(dot(pairs, bias[column] if bias else None, arithmetic, seed, index))
    return sums


def _as_coded(values: list[float], target: KernelFormat, is_input: bool) -> list[float]:
    centred = torch.tensor(values) / 2.0**target.step_exponent
    return coded_operand(centred, None, is_input).tolist()


def _with_scales(elements: list[float], generator: random.Random) -> list[float]:
    """Gives each element a scale, close enough to the others for a group's sum to be exact."""
    scales = [2.0 ** generator.randint(-6, 0) for _ in elements]
    return pack(torch.tensor(elements), torch.tensor(scales, dtype=torch.float64)).tolist()


def _random_values(
    count: int, target: KernelFormat, generator: random.Random, with_largest: bool
) -> list[float]:
    """Returns values of a format from several binades. `with_largest` puts its largest first."""
    top_exponent = target.max_exponent if target.has_even_steps else 0  # with no small values
    values = [
        math.ldexp(generator.uniform(-1, 1), top_exponent - generator.randint(0, 6))
        for _ in range(count)
    ]
    if with_largest:
        values[0] = target.largest
    return [float(round_exactly(exact(x), target)) for x in values]
