"""Makes PyTorch's own kernels compute in float32, and repeat their results.

PyTorch's switches belong to the whole process, so each context here puts back what it changed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mpbench.torch_internals import get_fp32_precision, set_fp32_precision, without_cudnn_or_nnpack

_OPERATORS = ("conv", "matmul", "rnn")
_REDUCED = ("tf32", "bf16")


def _backend(device: torch.device) -> str:
    return "cuda" if device.type == "cuda" else "mkldnn"


def may_reduce_precision(device: torch.device) -> bool:
    """Whether PyTorch may now multiply float32 tensors in TF32 or bfloat16 on this device."""
    backend = _backend(device)
    return any(get_fp32_precision(backend, operator) in _REDUCED for operator in _OPERATORS)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Keeps TF32 and bfloat16 out of a call to PyTorch's float32 kernels.

    An operator's setting inherits from its backend's, which inherits from the generic setting, and
    PyTorch does not show whether a value is inherited. Going from the generic setting down changes
    only the settings that have a value of their own, so the others still inherit afterwards.
    """
    if not may_reduce_precision(device):
        yield
        return
    backend = _backend(device)
    changed = {("generic", "all"): get_fp32_precision("generic", "all")}
    try:
        set_fp32_precision("generic", "all", "ieee")
        for operator in ("all", *_OPERATORS):
            precision = get_fp32_precision(backend, operator)
            if precision in _REDUCED:
                changed[backend, operator] = precision
                set_fp32_precision(backend, operator, "ieee")
        yield
    finally:
        for setting, precision in changed.items():
            set_fp32_precision(*setting, precision)


@contextmanager
def full_precision_for_models(device: torch.device) -> Iterator[None]:
    """Does what `full_precision` does, around code that may read the older `allow_tf32` switches.

    PyTorch raises an error if one of those is read while it disagrees with the newer settings.
    """
    with ExitStack() as restore:
        if device.type == "cuda":
            # The user's own settings may disagree already, and then there is nothing to keep.
            with suppress(RuntimeError):
                _turn_off_cudnn_switch(restore)
            with suppress(RuntimeError):
                _turn_off_matmul_switch(restore)
        with full_precision(device):
            yield


def _turn_off_cudnn_switch(restore: ExitStack) -> None:
    def turn_on() -> None:
        torch.backends.cudnn.allow_tf32 = True
        if get_fp32_precision("cuda", "all") == "tf32":  # so conv and rnn go on inheriting it
            set_fp32_precision("cuda", "conv", "none")
            set_fp32_precision("cuda", "rnn", "none")

    if torch.backends.cudnn.allow_tf32:
        torch.backends.cudnn.allow_tf32 = False
        restore.callback(turn_on)


def _turn_off_matmul_switch(restore: ExitStack) -> None:
    switch = torch.get_float32_matmul_precision()
    if switch != "highest":
        for backend in ("cuda", "mkldnn"):  # the switch overwrites both
            restore.callback(
                set_fp32_precision, backend, "matmul", get_fp32_precision(backend, "matmul")
            )
        restore.callback(torch.set_float32_matmul_precision, switch)
        torch.set_float32_matmul_precision("highest")


@contextmanager
def strict_float32(device: torch.device) -> Iterator[None]:
    """Keeps whatever runs inside from using TF32, bfloat16 or autocast."""
    with full_precision_for_models(device), torch.autocast(device.type, enabled=False):
        yield


def float32_kernel(device: torch.device) -> AbstractContextManager[None]:
    """Keeps one call to PyTorch in float32, and leaves no trace in the settings."""
    if may_reduce_precision(device) or torch.is_autocast_enabled(device.type):
        return _without_reduced_precision(device)
    return nullcontext()  # the usual case, which every layer pays for


@contextmanager
def _without_reduced_precision(device: torch.device) -> Iterator[None]:
    with full_precision(device), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def direct_convolution(device: torch.device) -> Iterator[None]:
    """Keeps a convolution in float32, and makes it a plain sum of products.

    cuDNN and NNPACK may take Winograd's algorithm or an FFT, which multiply transforms of the
    operands, and PyTorch cannot rule those out one by one. PyTorch's own kernels use neither.
    """
    with without_cudnn_or_nnpack(), float32_kernel(device):
        yield


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """Asks for kernels that give the same bits on every run. PyTorch warns where it has none."""
    with ExitStack() as restore:

        def change(owner: object, name: str, value: bool) -> None:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if not torch.are_deterministic_algorithms_enabled():
            restore.callback(torch.set_deterministic_debug_mode, "default")
            torch.set_deterministic_debug_mode("warn")
            change(torch.utils.deterministic, "fill_uninitialized_memory", False)  # only slows
            if device.type == "cuda":  # in this mode fused attention keeps its unordered sums
                restore.enter_context(sdpa_kernel(SDPBackend.MATH))
        if device.type == "cuda":
            change(torch.backends.cudnn, "deterministic", True)
            change(torch.backends.cudnn, "benchmark", False)  # which picks an algorithm by timing
        yield
