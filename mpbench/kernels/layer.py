"""What matrix products and convolutions share: who is rounded how, in each pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mpbench.formats import FLOAT32, Spec
from mpbench.kernels.launch import Operand, contract
from mpbench.kernels.layout import Loops
from mpbench.kernels.recipe import Arithmetic

# Each use of random bits within a call adds its own number to the call's seed.
INPUT, WEIGHT, BIAS, OUTPUT = range(4)
_SUM_OF = 4


@dataclass(frozen=True)
class Pass:
    """The spec and the seed of one forward or backward call.

    The backward pass gets the operands as the forward pass rounded them by rounding them again
    with the same seed, so no rounded copy has to be kept.
    """

    spec: Spec
    seed: int

    @property
    def on_pytorch(self) -> bool:
        return self.spec.sum is None

    def operand(self, tensor: Tensor, role: int) -> Operand:
        return Operand(tensor, self.spec.operands, self.seed + role)

    def contract(
        self, role: int, loops: Loops, a: Operand, b: Operand, bias: Tensor | None = None
    ) -> Tensor:
        """The output, or the gradient of the operand that has `role`, from staged operands."""
        arithmetic = Arithmetic(a.format, b.format, self.spec)
        return contract(loops, arithmetic, a.tensor, b.tensor, bias, self.seed + _SUM_OF + role)

    def bias_gradient(self, loops: Loops, gradient: Operand) -> Tensor:
        """A sum with no products: each term is 1 times an element of the staged gradient."""
        spec = self.spec
        # Rounding to the operands' own format changes nothing, and needs no second kernel.
        summing = (
            self if spec.product == spec.operands else Pass(replace(spec, product=None), self.seed)
        )
        return summing.contract(
            BIAS, loops, gradient._replace(tensor=gradient.tensor.new_ones(1)), gradient
        )


def for_pytorch(operand: Operand) -> Tensor:
    return operand.tensor if operand.format == FLOAT32 else operand.rounded()


@contextmanager
def strict_float32(device: torch.device) -> Iterator[None]:
    """Keeps PyTorch's kernels from using TF32, bfloat16 or autocast."""
    backends: Any = torch.backends
    on_gpu = device.type == "cuda"
    settings = (
        (backends.cuda.matmul, backends.cudnn.conv)
        if on_gpu
        else (backends.mkldnn.matmul, backends.mkldnn.conv)
    )
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision
