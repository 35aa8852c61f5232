"""Runs kernels on the CPU, on PyTorch's threads.

A plan says which kernel to build, and a job is the C struct that is the kernel's argument.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from mpbench.kernels.cache import translation_unit
from mpbench.kernels.compiler import host_compiler
from mpbench.kernels.layout import DOUBLE
from mpbench.kernels.plans import KernelPlan


class Pool(ctypes.Structure):
    """PyTorch's thread pool, as csrc/cpu/tasks.h takes it."""

    _fields_ = (("parallel_for", ctypes.c_void_p), ("threads", ctypes.c_int64))


class CpuBackend:
    """Builds each CPU kernel when it is first needed, and calls it."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, str], Callable[..., bool]] = {}

    def round(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a rounding job, and returns when it is done."""
        self._run("cpu/round.cpp", plan, job)

    def contract(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a contraction's job, and returns when it is done."""
        self._run("cpu/contract.cpp", plan, job)

    def sum_blocks(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a contraction's job for each block, and adds the sums times their scales."""
        self._run("cpu/block_sums.cpp", plan, job)

    def fuse(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a chain of steps, and returns when it is done."""
        self._run("cpu/fuse.cpp", plan, job)

    def find_extremes(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a job that finds extremes, and returns when it is done."""
        self._run("cpu/extremes.cpp", plan, job)

    def scale(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Runs a job that finds the scales of blocks, and returns when it is done."""
        self._run("cpu/scale.cpp", plan, job)

    def watch_partial_sums(self, plan: KernelPlan, job: ctypes.Structure) -> None:
        """Runs a job from kernels/partial_sums.py, and returns when it is done."""
        self._run("cpu/partial_sums.cpp", plan, job)

    def _run(self, entry: str, plan: KernelPlan, job: ctypes.Structure) -> None:
        key = entry, plan.prelude
        if key not in self._kernels:
            self._kernels[key] = _load(entry, plan)
        pool = Pool(_parallel_for(), torch.get_num_threads())
        succeeded = self._kernels[key](ctypes.byref(job), ctypes.byref(pool))
        if not succeeded:
            raise MemoryError("a CPU kernel could not allocate its working memory")


def _load(entry: str, plan: KernelPlan) -> Callable[..., bool]:
    """Builds a kernel's library, and returns its entry point."""
    compiler = host_compiler()
    if plan.lane is DOUBLE:
        compiler = compiler.with_interleaving()
    library = compiler.build(translation_unit(entry, plan.prelude))
    kernel = ctypes.CDLL(str(library)).run
    kernel.restype = ctypes.c_bool
    return kernel


@cache
def _parallel_for() -> ctypes.c_void_p:
    """Returns the address of the C function that shares a loop among PyTorch's threads."""
    library = next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"))
    return ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p)
