"""Makes jobs. A job is a kernel's argument: a plan's constants, with addresses and strides."""

import ctypes
from functools import lru_cache

import torch
from torch import Tensor

from mpbench.formats import KernelFormat, TableFormat
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.fusion import Chain, Fusion
from mpbench.kernels.layout import (
    ELEMENT_BYTES,
    Axes,
    Ints,
    Loops,
    Phase,
    contiguous_strides,
    pack_axes,
)
from mpbench.kernels.plans import KernelPlan
from mpbench.kernels.product_tables import differences_on
from mpbench.kernels.value_tables import kernel_table


def rounding_job(
    plan: KernelPlan,
    source: Tensor,
    target_address: int,
    target_strides: Ints,
    seed: int,
    keep_zero_sign: bool,
    other: Tensor | None = None,
) -> ctypes.Structure:
    """Returns the argument of a rounding kernel.

    Args:
        plan: A plan from `rounding_plan`.
        source: The tensor to round, or the first operand of the plan's operation.
        target_address: Where the first float32 result goes.
        target_strides: The results' strides, in elements.
        seed: The seed of stochastic rounding.
        keep_zero_sign: Whether a result may be -0, in a format that has it.
        other: The second operand, if the operation has one. It has `source`'s rank, and broadcasts.
    """
    target = plan.computes
    assert isinstance(target, KernelFormat)
    job = type(plan.job).from_buffer_copy(plan.job)
    job.source = source.data_ptr()
    job.target = target_address
    job.seed = seed
    job.keep_zero_sign = keep_zero_sign and target.has_negative_zero
    point_to_table(job.grid, target, plan, source.device)
    other_layout = None
    if other is not None:
        job.other = other.data_ptr()
        other_layout = other.shape, other.stride()
    job.axes = _rounding_axes(
        source.shape, source.stride(), target_strides, other_layout, target.stochastic
    )
    return job


def fusion_job(
    plan: KernelPlan, source: Tensor, other: Tensor, other_gap: int, out: Tensor
) -> ctypes.Structure:
    """Returns the argument of a kernel from `fusion_plan`. See `fuse` for the tensors."""
    assert isinstance(plan.computes, Fusion)
    job = type(plan.job).from_buffer_copy(plan.job)
    job.source = source.data_ptr()
    job.target = out.data_ptr()
    job.other = other.data_ptr()
    job.other_gap = other_gap
    other_layout = None if plan.computes.chain is Chain.LOOK_UP else (other.shape, other.stride())
    job.axes = _rounding_axes(source.shape, source.stride(), out.stride(), other_layout, False)
    return job


def contraction_job(
    plan: KernelPlan,
    loops: Loops,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor,
    seed: int,
) -> ctypes.Structure:
    """Returns the argument of a kernel that runs `loops` over rounded operands, into `out`."""
    job = type(plan.job).from_buffer_copy(plan.job)
    job.a = a.data_ptr()
    job.b = b.data_ptr() + ELEMENT_BYTES * loops.b_start
    job.out = out.data_ptr()
    job.bias = None if bias is None else bias.data_ptr()
    job.seed = seed
    job.padded = loops.padded
    job.batch = loops.batch
    job.rows = loops.rows
    job.columns = loops.columns
    job.terms = loops.terms
    assert isinstance(plan.computes, Arithmetic)
    spec = plan.computes.spec
    point_to_table(job.careful.product, spec.product, plan, out.device)
    point_to_table(job.careful.sum, spec.sum, plan, out.device)
    if spec.table:
        job.differences = differences_on(spec, out.device).data_ptr()
    return job


def phase_job(whole: ctypes.Structure, loops: Loops, phase: Phase) -> ctypes.Structure:
    """Returns the job for one phase of `loops`, from the job for all of them."""
    job = type(whole).from_buffer_copy(whole)
    job.a += ELEMENT_BYTES * phase.a_start
    job.b += ELEMENT_BYTES * (phase.loops.b_start - loops.b_start)
    job.out += ELEMENT_BYTES * phase.first_output
    job.columns = phase.loops.columns
    job.terms = phase.loops.terms
    job.is_phase = True
    job.first_output = phase.first_output
    job.first_term = phase.first_term
    return job


def point_to_table(
    grid: ctypes.Structure, target: KernelFormat | None, plan: KernelPlan, device: torch.device
) -> None:
    """Gives a job's grid the addresses of its format's table, if the format is one."""
    if isinstance(target, TableFormat):
        table = kernel_table(target, plan.lane, device)
        grid.table.starts = table.starts.data_ptr()
        grid.table.outputs = table.outputs.data_ptr()
        grid.table.size = table.size


@lru_cache(maxsize=4096)
def _rounding_axes(
    shape: Ints,
    source_strides: Ints,
    target_strides: Ints,
    other_layout: tuple[Ints, Ints] | None,
    stochastic: bool,
) -> Axes:
    """Returns the loops of a rounding job, in the order in which the target lies in memory."""
    zeros = (0,) * len(shape)
    # Only stochastic rounding needs each element's logical index. Without it, more axes merge.
    index_strides = contiguous_strides(shape) if stochastic else zeros
    other_strides = zeros
    if other_layout:
        other_strides = tuple(
            step if size > 1 else 0 for size, step in zip(*other_layout, strict=True)
        )
    strides = source_strides, target_strides, other_strides, index_strides
    axes = list(zip(shape, *strides, strict=True))
    slowest_first = sorted(range(len(shape)), key=lambda i: -target_strides[i])
    return pack_axes(axes[i] for i in slowest_first)
