"""Finds the layers that the post-training steps can fit, and guesses the work in each."""

from collections import Counter

from torch import nn

from mpbench.conversion.adjustments import can_adjust
from mpbench.conversion.routing import ROUTE
from mpbench.ops.coded import CodedImages
from mpbench.ops.precision import PLAIN_FLOAT32, Precision
from mpbench.transforms.dataflow import Dataflow, Node
from mpbench.transforms.model_inputs import ModelInputs, tensors_in

_PASSES = 3  # over the samples, for one layer
_MACS_FOR_AN_OUTPUT = 200  # that rounding and comparing one take as long as


def simulated_products(model: nn.Module, dataflow: Dataflow) -> dict[str, Node]:
    """Returns the convolutions and linear layers that round anything, in the order of their use."""
    products: dict[str, Node] = {}
    for product in dataflow.products:
        assert product.layer is not None
        if not _precision(model, product.layer, product.kind).is_float32:
            products.setdefault(product.layer, product)
    return products


def fittable_products(model: nn.Module, dataflow: Dataflow, inputs: ModelInputs) -> dict[str, Node]:
    """Returns those whose weights are parameters that nothing else reads, nor a second call."""
    calls = Counter(product.layer for product in dataflow.products)
    has_codes = any(isinstance(tensor, CodedImages) for tensor in tensors_in(inputs))
    products = {}
    for name, product in simulated_products(model, dataflow).items():
        takes_codes = _precision(model, name, product.kind).takes_byte_codes
        if has_codes and takes_codes and product is dataflow.products[0]:
            continue  # it takes the images' own bytes, which no gain or range may touch
        owns_weights = product.weight is not None and dataflow.is_only_reader(product)
        if calls[name] == 1 and owns_weights and can_adjust(model.get_submodule(name)):
            products[name] = product
    return products


def fitting_work(model: nn.Module, product: Node, batches: int) -> int:
    """Guesses the MACs that fitting a layer takes, for the time left."""
    assert product.weight is not None
    columns = model.get_parameter(product.weight)[0].numel()
    return _PASSES * batches * product.elements * (columns + _MACS_FOR_AN_OUTPUT) + columns**3


def _precision(model: nn.Module, layer: str, kind: str) -> Precision:
    return vars(model.get_submodule(layer))[ROUTE].precisions.get(kind, PLAIN_FLOAT32)
