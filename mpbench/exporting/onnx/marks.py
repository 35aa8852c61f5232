"""Makes a layer compute in float32, with a mark on each tensor that it would have rounded.

A mark is a call of `torch.ops.mpbench_onnx.mark`, which a trace keeps. Its number leads to a
`Rounding`, and it becomes that rounding's ONNX nodes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from mpbench.conversion.routing import describe_layer, route_of
from mpbench.exporting.onnx.limits import InexpressibleError
from mpbench.formats import FLOAT32, Format
from mpbench.ops.conv import Conv
from mpbench.ops.layers import layer_of_operation
from mpbench.ops.library import conv_op, einsum_op, linear_op
from mpbench.ops.precision import Precision
from mpbench.ops.product_layer import ProductLayer
from mpbench.ops.transposed import TransposedConv

_LIBRARY = torch.library.Library("mpbench_onnx", "DEF")
_LIBRARY.define("mark(Tensor x, int number) -> Tensor")
MARK = torch.ops.mpbench_onnx.mark.default
torch.library.register_fake(MARK, lambda x, _: torch.empty_like(x), lib=_LIBRARY)


@dataclass(frozen=True)
class Site:
    """One kind of operator in one layer.

    Attributes:
        name: The layer's name in the model.
        description: Its name and class, for a message.
        kind: The kind of operator.
    """

    name: str
    description: str
    kind: str


@dataclass(frozen=True)
class Rounding:
    """What one call of a layer does to one of its tensors.

    Attributes:
        site: The layer.
        precision: Its arithmetic.
        role: What the tensor is to it: its "input", "weight", "bias" or "output".
        product: The product that takes the tensor, or None for an output.
        is_transposed: Whether the mark is on the transpose of what the product takes.
    """

    site: Site
    precision: Precision
    role: str
    product: ProductLayer | None
    is_transposed: bool = False

    @property
    def format(self) -> Format:
        """What the tensor is rounded to."""
        return self.precision.format(self.role)


def mark_layers(model: nn.Module) -> list[Rounding]:
    """Changes a model in place, and returns the list to which each mark will add its rounding."""
    roundings: list[Rounding] = []
    for name, module in model.named_modules():
        route = route_of(module)
        if route is None:
            continue
        route.name = name  # which differs if the layer was converted apart from the model
        description = describe_layer(name, module)
        route.precisions = {
            kind: _Marking.of(precision, Site(name, description, kind), roundings)
            for kind, precision in route.precisions.items()
        }
    return roundings


@dataclass(frozen=True, kw_only=True)
class _Marking(Precision):
    """A layer's arithmetic, which marks its tensors and leaves their product to PyTorch."""

    site: Site
    roundings: list[Rounding] = field(compare=False)

    @classmethod
    def of(cls, precision: Precision, site: Site, roundings: list[Rounding]) -> "_Marking":
        return cls(
            precision.forward,
            precision.backward,
            precision.quantisers,
            loaded_weight=precision.loaded_weight,
            site=site,
            roundings=roundings,
        )

    def swapped(self) -> Precision:
        return _Marking.of(super().swapped(), self.site, self.roundings)

    def run(
        self,
        op: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *settings: list[int],
        starts: bool = False,
    ) -> Tensor:
        if op is einsum_op:
            remedy = "write it as a matrix product, or keep the layer in fp32 with a rule"
            raise InexpressibleError.of(self.site.description, "a simulated einsum", remedy)
        name = "linear" if op is linear_op else "conv" if op is conv_op else "conv_transpose"
        product = layer_of_operation(name, settings)
        x = self._marked(x, "input", product)
        if op is linear_op and not (x.dim() == weight.dim() == 2):
            # MatMul takes the transpose, and runtimes expect it to come from DequantizeLinear.
            weight = self._marked(weight.mT, "weight", product, is_transposed=True).mT
        else:
            weight = self._marked(weight, "weight", product)
        if bias is not None:
            bias = self._marked(bias, "bias", product)
        return self.finish(_in_float32(product, x, weight, bias))

    def finish(self, out: Tensor) -> Tensor:
        return self._marked(out, "output", None) if "output" in self.quantisers else out

    def _marked(
        self, tensor: Tensor, role: str, product: ProductLayer | None, is_transposed: bool = False
    ) -> Tensor:
        if self.format(role) == FLOAT32:
            return tensor
        self.roundings.append(Rounding(self.site, self, role, product, is_transposed))
        return MARK(tensor, len(self.roundings) - 1)


def terms_in_a_sum(product: ProductLayer, weight: Tensor) -> int:
    """Returns how many products are added for each output, at most."""
    if isinstance(product, Conv):
        return math.prod(weight.shape[1:])
    if isinstance(product, TransposedConv):
        return weight.shape[0] // product.geometry.groups * math.prod(weight.shape[2:])
    return weight.shape[-1]


def _in_float32(product: ProductLayer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes a product by the functions that PyTorch's exporter knows, for any batch size."""
    if isinstance(product, Conv):
        return _convolution(product, x, weight, bias)
    if isinstance(product, TransposedConv):
        geometry = product.geometry
        settings = geometry.stride, geometry.padding, geometry.dilation
        return torch.convolution(
            x, weight, bias, *settings, True, geometry.output_padding, geometry.groups
        )
    if weight.dim() == 2 and (bias is None or bias.dim() == 1):
        return functional.linear(x, weight, bias)
    out = x @ weight.mT
    return out if bias is None else out + bias


def _convolution(product: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    geometry = product.geometry
    if geometry.padding_after != geometry.padding_before:  # "same", with an even kernel
        extra_padding: list[int] = []
        for before, after in zip(geometry.padding_before, geometry.padding_after, strict=True):
            extra_padding = [0, after - before, *extra_padding]
        x = functional.pad(x, extra_padding)
    settings = geometry.stride, geometry.padding_before, geometry.dilation
    no_output_padding = [0] * len(geometry.stride)
    return torch.convolution(x, weight, bias, *settings, False, no_output_padding, geometry.groups)
