"""Runs kernels on the tensor's GPU and PyTorch's current stream, without waiting for them.

A plan says which kernel to build, and a job is the C struct that is the kernel's argument.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch

from mpbench.errors import KernelError
from mpbench.kernels import nvrtc
from mpbench.kernels.cuda_shapes import (
    THREADS,
    Kernel,
    block_sums_kernel,
    contraction_kernel,
    direct_kernel,
    extremes_kernel,
    fusion_kernel,
    rounding_kernel,
    scaling_kernel,
)
from mpbench.kernels.plans import KernelPlan
from mpbench.kernels.selfcheck import Check, check_block_sums, check_kernel

_MAX_BLOCKS = 2**31 - 1

Function = object  # a loaded kernel, which only the card that loaded it can use


class Card(Protocol):
    """What the backend needs of a GPU."""

    arch: int  # the compute capability, as 90 for sm_90
    multiprocessors: int

    def load(self, source: str) -> Function:
        """Compiles a kernel and loads it on this card."""

    def launch(self, function: Function, blocks: int, job: ctypes.Structure) -> None:
        """Queues a kernel on `blocks` blocks of threads, with `job` as its argument."""


class Gpu:
    """One GPU, reached through the driver in the primary context, which PyTorch uses too."""

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device = device
        self.arch: int = 10 * properties.major + properties.minor
        self.multiprocessors: int = properties.multi_processor_count
        _driver("cuInit", 0)
        handle = _driver("cuDeviceGet", device.index)
        self._context = _driver("cuDevicePrimaryCtxRetain", handle)

    def load(self, source: str) -> Function:
        """Compiles a kernel with NVRTC and loads it on this GPU."""
        image = nvrtc.build(source, self.arch).read_bytes()
        with self._in_context():
            module = _driver("cuModuleLoadData", image)
            return _driver("cuModuleGetFunction", module, b"run")

    def launch(self, function: Function, blocks: int, job: ctypes.Structure) -> None:
        """Queues a kernel on PyTorch's current stream for this GPU."""
        # The driver copies the argument before it returns.
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(job))
        stream = torch.cuda.current_stream(self.device).cuda_stream
        with self._in_context():
            _driver(
                "cuLaunchKernel",
                function,
                blocks,  # the grid's x, y and z
                1,
                1,
                THREADS,  # a block's x, y and z
                1,
                1,
                0,  # bytes of dynamic shared memory
                stream,
                ctypes.addressof(arguments),
                0,  # no extra options
            )

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """Makes this GPU's context the calling thread's current one.

        Autograd's threads may have no context yet, and the caller's may be another GPU's.
        """
        _driver("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _driver("cuCtxPopCurrent")


class CudaBackend:
    """Chooses a CUDA kernel for each job, checks it when it is first loaded, and launches it."""

    def __init__(self) -> None:
        self._functions: dict[tuple[torch.device, str], Function] = {}

    def card(self, device: torch.device) -> Card:
        """Returns the GPU that holds a device's tensors."""
        return _gpu(device)

    def choose(self, plan: KernelPlan, job: ctypes.Structure, card: Card) -> Kernel:
        """Returns the kernel that should be fastest for a contraction on this card."""
        return contraction_kernel(plan, job, card.arch, card.multiprocessors)

    def round(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Queues a rounding job."""
        self._run(rounding_kernel(plan), plan, job, device)

    def contract(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Queues a contraction's job."""
        kernel = self.choose(plan, job, self.card(device))
        self._run(kernel, plan, job, device)

    def sum_blocks(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Queues a contraction for each block, whose sums are scaled and added up."""
        kernel = block_sums_kernel(plan, has_one_row=job.block.rows.count == 1)
        self._run(kernel, plan, job, device, check_block_sums)

    def fuse(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Queues a chain of steps."""
        self._run(fusion_kernel(plan), plan, job, device)

    def find_extremes(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Queues a job that finds extremes."""
        self._run(extremes_kernel(), plan, job, device)

    def scale(self, plan: KernelPlan, job: ctypes.Structure, device: torch.device) -> None:
        """Queues a job that finds the scales of blocks."""
        self._run(scaling_kernel(plan), plan, job, device)

    def _run(
        self,
        kernel: Kernel,
        plan: KernelPlan,
        job: ctypes.Structure,
        device: torch.device,
        check: Check = check_kernel,
    ) -> None:
        card = self.card(device)
        key = device, kernel.source
        if key not in self._functions:
            function = card.load(kernel.source)
            # The self-check is the only time that the host waits for the GPU.
            check(plan, lambda case: card.launch(function, kernel.blocks(case), case), device)
            self._functions[key] = function
        blocks = kernel.blocks(job)
        if blocks > _MAX_BLOCKS:
            raise KernelError(f"an operation needs {blocks} CUDA blocks; use a smaller batch")
        card.launch(self._functions[key], blocks, job)


class PlainCudaBackend(CudaBackend):
    """A backend that never tiles, which the benchmark compares the tiled kernels with."""

    def choose(self, plan: KernelPlan, job: ctypes.Structure, card: Card) -> Kernel:
        """Returns the kernel with one thread for each output, whatever the shape."""
        return direct_kernel(plan)


@cache
def _gpu(device: torch.device) -> Gpu:
    return Gpu(device)


def _driver(function: str, *arguments: Any) -> Any:
    return nvrtc.call("driver", function, *arguments)
