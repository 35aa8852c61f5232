"""Takes a product's sums out of the kernels: before any scale, and term by term."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mpbench.kernels.launch import Operand
from mpbench.kernels.layout import Axis, Loops, pack_axes
from mpbench.ops.contractions import Contraction, Intercepted
from mpbench.ops.passes import Pass

# Outputs at even steps of a whole fraction of the tensor would all lie in a channel's corner.
_UNEVENNESS = (3 - math.sqrt(5)) / 2


class _Unscaled(Intercepted):
    def apply_scales(self, sums: Tensor, scales: Tensor) -> None:
        """Leaves the sums as they are."""


@dataclass(frozen=True)
class Sums:
    """The launches that make one output of a layer.

    Attributes:
        contractions: One, or in a block format one for each block and tap, in order.
        places: Has the output's shape, and says where each sum lies in a contraction's result.
    """

    contractions: list[Contraction]
    places: Tensor

    @classmethod
    def of(cls, this_pass: Pass, operation: Callable[[Pass], Tensor]) -> "Sums":
        """Gathers the launches of an operation with no bias, and runs none of them."""
        contractions: list[Contraction] = []

        def number_the_sums(contraction: Contraction) -> Tensor:
            shape = contraction.loops.out_shape
            contractions.append(contraction)
            if len(contractions) > 1:  # which is added to the first
                return torch.zeros(()).expand(shape)
            return torch.arange(math.prod(shape), dtype=torch.float64).view(shape)

        places = operation(_Unscaled.of(this_pass, number_the_sums))
        return cls(contractions, places.long())

    def whole(self) -> Tensor:
        """Returns the sums of the one contraction, in float64 and in the output's shape."""
        (contraction,) = self.contractions
        sums = contraction.run.whole_sums(
            contraction.role, contraction.loops, contraction.a, contraction.b
        )
        return sums.cpu().flatten()[self.places]

    def running(self, count: int) -> tuple[Tensor, Tensor]:
        """Follows the sums of some outputs, which start with the first.

        Returns:
            Each output's index, and what its sum would be if it ended after each term.
        """
        count = min(count, self.places.numel())
        spacing = max(int(self.places.numel() / (count + _UNEVENNESS)), 1)
        places = spacing * torch.arange(count)
        flat_indices = self.places.flatten().argsort()[places]
        indices = torch.stack(torch.unravel_index(flat_indices, self.places.shape), dim=1)
        numbers = self.contractions[0].result_offsets().argsort()[places]
        by_contraction = [_running_sums(each, numbers, spacing) for each in self.contractions]
        return indices, torch.cat(by_contraction, dim=1)


def _running_sums(contraction: Contraction, numbers: Tensor, spacing: int) -> Tensor:
    """Runs the kernel on the first term of some sums, then on the first two, and so on."""
    a_terms, b_terms, _ = contraction.staged_operands_of(numbers)
    a, b = Operand(a_terms, contraction.a.format), Operand(b_terms, contraction.b.format)
    count, terms = a_terms.shape
    run = contraction.run
    # A sum's random bits depend on its place in the result, so it must lie where it did.
    is_stochastic = any(stage.stochastic for stage in run.spec.stages)
    step = spacing if is_stochastic else 1
    outputs = pack_axes([Axis(count, a=terms, b=terms, out=step)])
    no_axes = pack_axes([])
    columns = []
    for length in range(1, terms + 1):
        first_terms = pack_axes([Axis(length, a=1, b=1)])
        loops = Loops((count * step,), outputs, no_axes, no_axes, first_terms, padded=True)
        if is_stochastic:
            columns.append(Pass.contract(run, contraction.role, loops, a, b)[::step].double())
        else:
            columns.append(run.whole_sums(contraction.role, loops, a, b))
    return torch.stack(columns, dim=1).cpu()
