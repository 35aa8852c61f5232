"""One launch of a kernel, held so that its sums can be run again or taken apart.

A contraction is any set of sums of products, such as a matrix product or a convolution.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mpbench.formats import Spec
from mpbench.kernels.launch import Operand
from mpbench.kernels.layout import Axes, Loops
from mpbench.ops.packed_operands import decoded, with_scales_applied
from mpbench.ops.passes import Pass

_TENSORS = 4
_A, _B, _RESULT, _BIAS = range(_TENSORS)  # the order of a loop's strides


@dataclass(frozen=True)
class Contraction:
    """One launch of a kernel, with its operands. A block format has one for each block.

    Its sums are numbered along its batch, rows and columns.
    """

    run: Pass  # the arithmetic and the seed
    role: int  # OUTPUT, or the role of the operand whose gradient it computes
    loops: Loops
    a: Operand
    b: Operand
    bias: Operand | None

    def result(self, spec: Spec) -> Tensor:
        """Launches the kernel with the products and sums of `spec`, and the same random bits."""
        run = replace(self.run, spec=spec)
        a, b = self.a, self.b
        if self.run.spec.table and not spec.table:
            a, b = decoded(a), decoded(b)
        if not spec.accumulator.unit:
            a, b = with_scales_applied(a), with_scales_applied(b)
        # Not `run.contract`, which `Intercepted` overrides to come back here.
        return Pass.contract(run, self.role, self.loops, a, b, self.bias)

    @property
    def sum_count(self) -> int:
        """The number of its sums."""
        return math.prod(group.count for group in self._result_loops)

    def result_offsets(self) -> Tensor:
        """Gives where each sum lies in the result, in the order of the sums' numbers."""
        offsets = torch.zeros((), dtype=torch.int64)
        for group in self._result_loops:
            offsets = offsets[..., None] + _offsets(group, torch.arange(group.count))[_RESULT]
        return offsets.flatten()

    def operands_of(self, numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the factors `a` and `b` and the bias of the sums with these numbers.

        Each has a row for each sum. The factors have a column for each term, in the kernel's order,
        and the bias has one column, of zeros if there is no bias. All are finite.
        """
        # Adding zero turns padding, which is -0, into an ordinary zero.
        a, b, bias = (part.nan_to_num(0, 0, 0) + 0 for part in self.staged_operands_of(numbers))
        return a, b, bias

    def staged_operands_of(self, numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the same just as the kernel reads them, with padding as -0."""
        starts = numbers.new_zeros(_TENSORS, len(numbers))
        for group in reversed(self._result_loops):
            starts += _offsets(group, numbers % group.count)
            numbers = numbers // group.count
        terms = _offsets(self.loops.terms, torch.arange(self.loops.terms.count))
        a = _elements_at(self.a.tensor, starts[_A, :, None] + terms[_A])
        b = _elements_at(self.b.tensor, starts[_B, :, None] + terms[_B] + self.loops.b_start)
        if self.bias is None:
            return a, b, a.new_zeros(len(a), 1)
        return a, b, _elements_at(self.bias.tensor, starts[_BIAS, :, None])

    @property
    def _result_loops(self) -> tuple[Axes, Axes, Axes]:
        return self.loops.batch, self.loops.rows, self.loops.columns


@dataclass(frozen=True)
class Intercepted(Pass):
    """A pass that hands each of its contractions to a function, which gives the sums."""

    compute: Callable[[Contraction], Tensor] = field(kw_only=True)
    note_scales: Callable[[Tensor], None] | None = field(default=None, kw_only=True)

    @classmethod
    def of(
        cls,
        run: Pass,
        compute: Callable[[Contraction], Tensor],
        note_scales: Callable[[Tensor], None] | None = None,
    ) -> "Intercepted":
        """Returns the pass with the arithmetic and the seed of `run`."""
        return cls(
            run.spec, run.formats, run.starts, run.seed, compute=compute, note_scales=note_scales
        )

    @property
    def may_rearrange(self) -> bool:
        """False, since `compute` may pick outputs by their index."""
        return False

    @property
    def may_join_contractions(self) -> bool:
        """False, since `compute` must see each."""
        return False

    def apply_scales(self, sums: Tensor, scales: Tensor) -> None:
        """Shows the scales to `note_scales`, and applies them."""
        if self.note_scales:
            self.note_scales(scales)
        super().apply_scales(sums, scales)

    def contract(
        self, role: int, loops: Loops, a: Operand, b: Operand, bias: Operand | None = None
    ) -> Tensor:
        """Returns what `compute` makes of the contraction, with any intN stage as fixed point."""
        run = replace(self, spec=self.spec.for_factors(a.format, b.format))
        return self.compute(Contraction(run, role, loops, a, b, bias))


def _offsets(group: Axes, indices: Tensor) -> Tensor:
    """Returns the memory offset of each index into a group of axes, with a row for each tensor."""
    offsets = indices.new_zeros(_TENSORS, len(indices))
    for axis in reversed(range(group.rank)):
        strides = torch.tensor([[group.stride[tensor][axis]] for tensor in range(_TENSORS)])
        offsets += indices % group.size[axis] * strides
        indices = indices // group.size[axis]
    return offsets


def _elements_at(tensor: Tensor, offsets: Tensor) -> Tensor:
    """Reads at offsets in memory from the tensor's first element, as the kernels count."""
    return tensor.as_strided((int(offsets.max()) + 1,), (1,))[offsets.to(tensor.device)]
