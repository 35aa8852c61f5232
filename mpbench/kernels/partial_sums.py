"""Runs a contraction whose sums never overflow, and finds how far their partial sums reach.

A partial sum is the rounded result of any addition that makes a sum: a running sum, a chunk's, a
node of a tree, one of Kahan's four, or the sum with its bias. The kernel, which is
csrc/cpu/partial_sums.cpp, runs on the CPU wherever the tensors are.
"""

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.cpu import CpuBackend
from mpbench.kernels.jobs import contraction_job
from mpbench.kernels.layout import DOUBLE, Loops
from mpbench.kernels.plans import unbounded_plan

_BACKEND = CpuBackend()


@dataclass(frozen=True)
class PartialSums:
    """The sums of one contraction, with what their partial sums reached.

    Attributes:
        sums: The results in float64, which holds an integer sum exactly.
        lowest: The lowest partial sum of any finite sum, or zero.
        highest: The highest, or zero.
        overflows: The finite sums with a partial sum outside the range of the spec's own format.
        nonfinite: The sums that have an infinity or a NaN among their terms.
    """

    sums: Tensor
    lowest: float
    highest: float
    overflows: int
    nonfinite: int


class _Reach(ctypes.Structure):
    _fields_ = (
        ("lowest", ctypes.c_double),
        ("highest", ctypes.c_double),
        ("overflows", ctypes.c_int64),
        ("nonfinite", ctypes.c_int64),
    )


class _WatchedJob(ctypes.Structure):
    _fields_ = (
        ("contraction", DOUBLE.contraction),
        ("sums", ctypes.c_void_p),
        ("lowest", ctypes.c_double),
        ("largest", ctypes.c_double),
        ("reach", ctypes.POINTER(_Reach)),
    )


def partial_sums(
    loops: Loops, arithmetic: Arithmetic, a: Tensor, b: Tensor, bias: Tensor | None, seed: int
) -> PartialSums:
    """Computes what `contract` does from the same arguments, as if the sum had unbounded range.

    The sum must round one addition at a time, to fixed or floating point.
    """
    device = a.device
    a, b = _on_cpu(a), _on_cpu(b)
    bias = None if bias is None else _on_cpu(bias)
    sums = torch.empty(loops.out_shape, dtype=torch.float64, device="cpu")
    reach = _Reach()
    if sums.numel():
        plan = unbounded_plan(arithmetic)
        sum_format = arithmetic.with_integer_stages_resolved().sum
        contraction = contraction_job(plan, loops, a, b, bias, sums, seed)
        job = _WatchedJob(
            contraction,
            sums.data_ptr(),
            sum_format.lowest,
            sum_format.largest,
            ctypes.pointer(reach),
        )
        _BACKEND.watch_partial_sums(plan, job)
    return PartialSums(
        sums.to(device), reach.lowest, reach.highest, reach.overflows, reach.nonfinite
    )


def _on_cpu(tensor: Tensor) -> Tensor:
    """Returns the memory that a tensor spans, in which the loops' strides still hold."""
    if not tensor.numel():
        return tensor.cpu()
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((size - 1) * stride for size, stride in axes)
    return tensor.as_strided((extent,), (1,)).cpu()
