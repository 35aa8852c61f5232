"""One forward or backward pass of a product: the format of each tensor, and the seeds.

A role is what a tensor is to the product: its `INPUT`, `WEIGHT` or `BIAS`, or `OUTPUT` for the
output and its gradient. A torch operation takes no objects, so a pass goes in as its key, which is
text. A staged operand is one that has been rounded for a kernel to read.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from mpbench.formats import FLOAT32, FloatFormat, Format, Spec
from mpbench.formats.float_format import FLOAT16
from mpbench.formats.parse import format_with_key, spec_with_key
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.launch import Operand, contract
from mpbench.kernels.layout import Loops

_ROLES = 4
INPUT, WEIGHT, BIAS, OUTPUT = range(_ROLES)
# Rounding a tensor adds its role to the call's seed. The sums that make the output, or a tensor's
# gradient, add _FIRST_SUM_SEED as well.
_FIRST_SUM_SEED = _ROLES
SEEDS_PER_CALL = 2 * _ROLES
_STARTS = "starts"


@dataclass(frozen=True)
class Pass:
    """The arithmetic and the seed of one forward or backward call.

    The backward pass gets the operands as the forward pass rounded them by rounding them again
    with the same seed, so no rounded copy has to be kept.
    """

    spec: Spec
    formats: tuple[Format, ...]  # by role; OUTPUT's is for a gradient, or for `:requant`
    starts: bool = False  # the bias is the initial value of each sum
    seed: int = 0

    @classmethod
    def from_key(cls, key: str, seed: int = 0) -> "Pass":
        """Returns the pass that a torch operation was given as its `key`."""
        return cls(*_fields_of_key(key), seed)

    @property
    def key(self) -> str:
        """The pass as text: the spec, each role's format if any differs, and maybe `starts`."""
        words = [self.spec.key]
        if set(self.formats) != {self.spec.operands}:
            words += [target.key for target in self.formats]
        if self.starts:
            words.append(_STARTS)
        return " ".join(words)

    @property
    def is_scaled(self) -> bool:
        """Whether any of its tensors has scales."""
        return any(target.scale for target in self.formats)

    @property
    def stochastic(self) -> bool:
        """Whether any of its roundings takes random bits."""
        return self.spec.stochastic or any(target.stochastic for target in self.formats)

    @property
    def on_pytorch(self) -> bool:
        """Whether PyTorch's float32 kernel multiplies and adds."""
        return self.spec.sum is None

    @property
    def may_rearrange(self) -> bool:
        """Whether `contract` may get a contraction's outputs in any order."""
        return True

    @property
    def may_join_contractions(self) -> bool:
        """Whether a shortcut may take the place of calls to `contract`."""
        return True

    def operand(self, tensor: Tensor, role: int) -> Operand:
        """Returns a tensor whose format has no scales, as a kernel takes it."""
        target = self.formats[role]
        if target.is_opaque:
            tensor = target.round(tensor)
        element = target.element
        # A narrower format that holds the same values allows a faster kernel. Not for a matrix
        # unit, whose result depends on where its operands' format has subnormals.
        if element == FLOAT32 and tensor.is_cpu and self.spec.accumulator.own_format:
            element = _format_holding(tensor)
        return Operand(tensor, element, self.seed + role)

    def contract(
        self, role: int, loops: Loops, a: Operand, b: Operand, bias: Operand | None = None
    ) -> Tensor:
        """Returns the output, or the gradient of the operand with `role`, from staged operands.

        Under `:requant` the result is in float64, which holds each integer sum whole.
        """
        if self.spec.requant:
            return self.whole_sums(role, loops, a, b)
        return self._launch(role, loops, a, b, bias)

    def whole_sums(self, role: int, loops: Loops, a: Operand, b: Operand) -> Tensor:
        """Returns a contraction's sums in float64, with all the bits of a wide integer sum.

        A kernel rounds its results to float32. Where that may have lost bits, a second launch takes
        each result off its own sum, which leaves those bits.
        """
        nearest = self._launch(role, loops, a, b, bias=None)
        sum_format = self.spec.for_factors(a.format, b.format).sum
        assert sum_format is not None
        step = sum_format.step_exponent
        limit = 2.0 ** (FLOAT32.precision + step)
        if not (sum_format.is_fixed and (nearest.abs() >= limit).any()):
            return nearest.double()
        # Float32's precision, in whole steps of the sum.
        result_format = FloatFormat(5, FLOAT32.man, own_bias=1 - FLOAT32.man - step)
        negated = Operand(0 - nearest, result_format)
        return nearest.double() + self._launch(role, loops.with_bias_like_output(), a, b, negated)

    def _launch(
        self, role: int, loops: Loops, a: Operand, b: Operand, bias: Operand | None
    ) -> Tensor:
        seed = self.sum_seed(role)
        if bias is None:
            arithmetic = Arithmetic(a.format, b.format, self.spec)
            return contract(loops, arithmetic, a.tensor, b.tensor, bias=None, seed=seed)
        arithmetic = Arithmetic(a.format, b.format, self.spec, bias.format, self.starts)
        return contract(loops, arithmetic, a.tensor, b.tensor, bias.tensor, seed)

    def sum_seed(self, role: int) -> int:
        """Returns the seed of the sums that make the output, or an operand's gradient."""
        return self.seed + _FIRST_SUM_SEED + role

    def apply_scales(self, sums: Tensor, scales: Tensor) -> None:
        """Multiplies the result of the last `contract`, in place, by its operands' scales."""
        if not self.spec.requant:  # whose multiplier and shift stand for the scales
            sums.mul_(scales)

    def bias_gradient(self, loops: Loops, gradient: Operand) -> Tensor:
        """Sums a staged gradient, as a contraction whose other factor is 1."""
        # Rounding to the gradient's own format changes nothing, and needs no second kernel.
        spec = self.spec
        if spec.product != gradient.format:
            spec = spec.with_exact_products
        ones = gradient._replace(tensor=gradient.tensor.new_ones(1))
        return replace(self, spec=spec).contract(BIAS, loops, ones, gradient)


@lru_cache(maxsize=4096)
def _fields_of_key(key: str) -> tuple[Spec, tuple[Format, ...], bool]:
    spec_key, *words = key.split()
    spec = spec_with_key(spec_key)
    if len(words) < _ROLES:
        return spec, (spec.operands,) * _ROLES, words == [_STARTS]
    formats = tuple(format_with_key(word) for word in words[:_ROLES])
    return spec, formats, words[_ROLES:] == [_STARTS]


def _format_holding(tensor: Tensor) -> FloatFormat:
    """Returns a format that leaves every element as it is, narrow if possible.

    A hand-written layer rounds its operands with the user's own functions, so its spec takes them
    as float32. Naming a narrower format changes no bit, and allows a much faster kernel. This is
    for CPU tensors only, since reading a GPU's would make the host wait.
    """
    bits = tensor.detach().view(torch.int32)
    bits_in_use = int(np.bitwise_or.reduce(bits.numpy(), axis=None))
    bits_in_use |= 1 << (FLOAT32.man - 2)  # so that the format has two fraction bits at least
    lowest_bit = bits_in_use & -bits_in_use
    man = FLOAT32.man + 1 - lowest_bit.bit_length()
    if man > FLOAT16.man:
        return FLOAT32
    narrow = FloatFormat(FLOAT16.exp, man)
    fits = torch.equal(Operand(tensor, narrow).rounded().view(torch.int32), bits)
    return narrow if fits else FloatFormat(FLOAT32.exp, man)


def for_pytorch(operand: Operand) -> Tensor:
    """Returns an operand's rounded values, for one of PyTorch's own kernels."""
    return operand.tensor if operand.format == FLOAT32 else operand.rounded()
