"""What kernels do to tensors: round one, combine two element by element, and contract two.

To contract is to compute sums of products. Its operands are staged first: rounded, and written to a
buffer that also holds any padding.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mpbench.errors import InputError
from mpbench.formats import FLOAT32, KernelFormat
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.cpu import CpuBackend
from mpbench.kernels.cuda import CudaBackend
from mpbench.kernels.fusion import Fusion
from mpbench.kernels.jobs import contraction_job, fusion_job, phase_job, rounding_job
from mpbench.kernels.layout import ELEMENT_BYTES, Loops
from mpbench.kernels.plans import (
    KernelPlan,
    Operation,
    contraction_plan,
    fusion_plan,
    rounding_plan,
)
from mpbench.kernels.shortcuts import may_skip_zeros

# Kernels read -0 as padding, and rounding for a contraction turns every true zero into +0.
PADDING = -0.0


class Backend(Protocol):
    """What runs the kernels for one type of device."""

    def round(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a job from `rounding_job`."""

    def contract(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a job from `contraction_job`."""

    def sum_blocks(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a job of the type `Lane.block_contraction`."""

    def fuse(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a job from `fusion_job`."""

    def find_extremes(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a job of the type `EXTREMES`."""

    def scale(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a job of the type `SCALING`."""


BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend()}


@contextmanager
def using_backend(device_type: str, backend: Backend) -> Iterator[None]:
    """Sends the jobs of "cpu" or "cuda" tensors to another backend, within a `with` block."""
    previous = BACKENDS[device_type]
    BACKENDS[device_type] = backend
    try:
        yield
    finally:
        BACKENDS[device_type] = previous


@dataclass(frozen=True)
class Staging:
    """Where a tensor's rounded elements go in a flat buffer. The rest of it is padding."""

    size: int
    strides: tuple[int, ...]
    start: int = 0


class Operand(NamedTuple):
    """A float32 tensor and how to round it. The same seed always gives the same bits."""

    tensor: Tensor
    format: KernelFormat
    seed: int = 0

    def rounded(self, keep_zero_sign: bool = True) -> Tensor:
        """Returns a new tensor of the rounded values, with `tensor`'s strides if that is dense."""
        target = torch.empty_like(self.tensor)
        self.round_into(target.data_ptr(), target.stride(), keep_zero_sign)
        return target

    def staged(self, staging: Staging | None = None) -> "Operand":
        """Returns the rounded operand as `contract` reads it: with no -0, except as padding."""
        if staging is None:
            return Operand(self.rounded(keep_zero_sign=False), self.format)
        buffer = self.tensor.new_empty(staging.size)
        if staging.size > self.tensor.numel():
            buffer.fill_(PADDING)
        address = buffer.data_ptr() + ELEMENT_BYTES * staging.start
        self.round_into(address, staging.strides, keep_zero_sign=False)
        return Operand(buffer, self.format)

    def round_into(self, address: int, strides: tuple[int, ...], keep_zero_sign: bool) -> None:
        """Writes the rounded values from this address on, at these strides."""
        source = self.tensor
        if not source.numel():
            return
        plan = rounding_plan(self.format)
        job = rounding_job(plan, source, address, strides, self.seed, keep_zero_sign)
        backend_of(source.device).round(plan, job, source.device)


def copy_into(target: Tensor, source: Tensor) -> None:
    """Copies float32 values, several times as fast as PyTorch does where the layouts differ."""
    Operand(source, FLOAT32).round_into(target.data_ptr(), target.stride(), keep_zero_sign=True)


def combine(
    operation: Operation,
    a: Tensor,
    b: Tensor | None,
    target: KernelFormat,
    seed: int = 0,
    keep_zero_sign: bool = True,
    zero_points: Tensor | None = None,
) -> Tensor:
    """Returns the exact results of `operation`, each rounded once.

    `b` has the rank of `a`, and broadcasts to it. Any `zero_points` lie as `b` does, and keep the
    results among an unsigned format's codes.
    """
    out = torch.empty_like(a, dtype=torch.float32)
    if out.numel():
        plan = rounding_plan(target, operation, zero_points is not None)
        job = rounding_job(plan, a, out.data_ptr(), out.stride(), seed, keep_zero_sign, b)
        if zero_points is not None:
            job.zero_points = zero_points.data_ptr()
        backend_of(out.device).round(plan, job, out.device)
    return out


def fuse(fusion: Fusion, x: Tensor, other: Tensor, other_gap: int = 0) -> Tensor:
    """Returns each element of `x`, taken through a chain of steps.

    `other` is a look-up's table, or else the first step's other operand, which has x's shape. That
    of each later step lies `other_gap` elements further on.
    """
    out = torch.empty_like(x)
    if out.numel():
        plan = fusion_plan(fusion)
        backend_of(out.device).fuse(plan, fusion_job(plan, x, other, other_gap, out), out.device)
    return out


def contract(
    loops: Loops, arithmetic: Arithmetic, a: Tensor, b: Tensor, bias: Tensor | None, seed: int
) -> Tensor:
    """Returns the sums of products that `loops` describes.

    Args:
        loops: The output's shape, and the strides at which each tensor is read.
        arithmetic: The operands' formats, and how products and sums are rounded.
        a: The first factors, from `Operand.staged`.
        b: The second factors, likewise.
        bias: What is added to each sum, already rounded.
        seed: The seed of stochastic rounding.
    """
    out = a.new_empty(loops.out_shape)
    if not out.numel():
        return out
    backend = backend_of(out.device)
    plan = plan_on(out.device, arithmetic)
    job = contraction_job(plan, loops, a, b, bias, out, seed)
    if runs_in_phases(loops, arithmetic, out.device):
        for phase in loops.phases:
            backend.contract(plan, phase_job(job, loops, phase), out.device)
    else:
        backend.contract(plan, job, out.device)
    return out


def plan_on(device: torch.device, arithmetic: Arithmetic) -> KernelPlan:
    """Returns the plan of a contraction that suits a device."""
    return contraction_plan(arithmetic, for_gpu=runs_cuda(device))


def runs_cuda(device: torch.device) -> bool:
    """Tells whether a device's jobs go to the CUDA kernels."""
    return isinstance(backend_of(device), CudaBackend)


def runs_in_phases(loops: Loops, arithmetic: Arithmetic, device: torch.device) -> bool:
    """Tells whether `contract` runs each phase of the loops, and so leaves out their other terms.

    The CPU gains nothing by that, since its kernels skip zeros themselves.
    """
    return bool(loops.phases) and runs_cuda(device) and may_skip_zeros(arithmetic)


def backend_of(device: torch.device) -> Backend:
    """Returns what runs a device's kernels, or raises InputError if nothing does."""
    if device.type not in BACKENDS:
        raise InputError(f"mpbench has no kernels for {device.type!r} tensors, only cpu and cuda")
    return BACKENDS[device.type]
