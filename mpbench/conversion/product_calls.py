"""Shows each simulated product that a model runs, with all that its kernel is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mpbench.conversion.routing import Call, watching
from mpbench.ops import scaled
from mpbench.ops.layers import layer_of_operation
from mpbench.ops.passes import Pass
from mpbench.ops.product_layer import ProductLayer
from mpbench.torch_internals import TorchDispatchMode

_PRODUCTS = ("linear", "conv", "conv_transpose", "einsum")


@dataclass(frozen=True)
class ProductCall:
    """One forward call of a simulated product. Its tensors are not rounded yet.

    Attributes:
        name: The layer that it belongs to.
        kind: The kind of operator that made it, such as `conv`, `linear`, `matmul` or `pool`.
        product: The convolution, matrix product or einsum, with its settings.
        this_pass: Its arithmetic and its seed.
        x: The input, after any gain and rotation.
        weight: The weight, or the second factor.
        bias: The bias, with any that the post-training steps added.
        from_export: The weight's scales and values, if the layer was loaded from an export.
    """

    name: str
    kind: str
    product: ProductLayer
    this_pass: Pass
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    from_export: tuple[Tensor | None, ...] = ()

    def run(self, other_pass: Pass | None = None) -> Tensor:
        """Returns the output, in the call's own pass or in another."""
        operands = self.x, self.weight, self.bias
        run = other_pass or self.this_pass
        return scaled.forward(self.product, run, *operands, *self.from_export)


@contextmanager
def computing_products(compute: Callable[[ProductCall], Tensor]) -> Iterator[None]:
    """Within the block, `compute` gives the output of each simulated product, as `call.run` does.

    A product that a rule keeps in float32 is not shown.
    """
    mode = _ProductMode(compute)
    with watching(mode.note_operator), mode:
        yield


class _ProductMode(TorchDispatchMode):
    def __init__(self, compute: Callable[[ProductCall], Tensor]) -> None:
        super().__init__()
        self._compute = compute
        self._name = self._kind = ""

    def note_operator(self, call: Call) -> None:
        self._name, self._kind = call.name, call.kind

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = func.__name__.partition(".")[0]
        if func.namespace != "mpbench" or operation not in _PRODUCTS:
            return func(*args, **(kwargs or {}))
        x, weight, bias, key, _backward_key, seed, *rest = args
        product = layer_of_operation(operation, rest)
        from_export = tuple(rest if operation == "linear" else rest[1:])  # after any settings
        this_pass = Pass.from_key(key, 0 if seed is None else int(seed))
        call = ProductCall(self._name, self._kind, product, this_pass, x, weight, bias, from_export)
        return self._compute(call)
