"""Folds a layer's input gain into the layer before, where that changes no bit.

Multiplying a channel by a power of two commutes with rounding, and with functions such as ReLU and
pooling. So if only those lead from one layer's output to another's input, and nothing else reads
what lies between, the first layer's weights and bias can take the gain.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpbench.conversion.adjustments import (
    ADDED_BIAS,
    INPUT_GAIN,
    adjustment,
    can_adjust,
    layers_with,
    set_adjustment,
)
from mpbench.conversion.copies import Model, copy_of
from mpbench.conversion.routing import route_of
from mpbench.formats import FLOAT32, Scale
from mpbench.formats.settings import DEFAULT_KINDS
from mpbench.ops.precision import PLAIN_FLOAT32, Precision
from mpbench.transforms.dataflow import Dataflow, Node
from mpbench.transforms.model_inputs import ModelInputs, measuring, results_in

_NORMALISATIONS = ("batch_norm", "group_norm", "instance_norm", "layer_norm")
_POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
_COMMUTING = {
    *("relu", "leaky_relu", "dropout", "dropout2d", "mean"),
    *("flatten", "view", "reshape", "permute", "contiguous"),
    *(f"{pool}{rank}d" for pool in _POOLS for rank in (1, 2, 3)),
}
_SCALES_BY_CHANNEL = (Scale.SYMMETRIC, Scale.ZERO_POINT, Scale.POWER_OF_TWO)


@dataclass(frozen=True)
class _Fold:
    """The layer that has a gain, and the call whose parameters can take it."""

    layer: str
    producer: Node


def with_gains_folded(model: Model, dataflow: Dataflow, example: ModelInputs) -> Model:
    """Returns the model with each gain folded that can be, which the example confirms."""
    if _rounds_other_operators(model):
        return model
    folds = []
    for product in dataflow.products:
        assert product.layer is not None
        gain = adjustment(model.get_submodule(product.layer), INPUT_GAIN)
        producer = _producer_of(product)
        if gain is not None and producer and _can_take(model, dataflow, producer, gain):
            folds.append(_Fold(product.layer, producer))
    if not folds:
        return model
    return _with_harmless(model, folds, example, _outputs(model, example))


def foldable_layers(model: nn.Module, dataflow: Dataflow, example: ModelInputs) -> set[str]:
    """Names the layers whose gain would be folded, from a trial with gains that are made up."""
    trial = copy_of(model)
    generator = torch.Generator().manual_seed(0)
    tried = set()
    for product in dataflow.products:
        assert product.layer is not None
        layer = trial.get_submodule(product.layer)
        if product.weight is not None and can_adjust(layer) and _producer_of(product):
            gain = torch.randint(-1, 2, (product.input_channels,), generator=generator).exp2()
            set_adjustment(layer, INPUT_GAIN, gain.to(trial.get_parameter(product.weight)))
            tried.add(product.layer)
    return tried - set(layers_with(with_gains_folded(trial, dataflow, example), INPUT_GAIN))


def _rounds_other_operators(model: nn.Module) -> bool:
    """A rounded normalisation or activation has a range, which a gain would move values across."""
    routes = filter(None, map(route_of, model.modules()))
    return any(kind not in DEFAULT_KINDS for route in routes for kind in route.precisions)


def _producer_of(product: Node) -> Node | None:
    """Goes back through the commuting functions, as long as each result has no other reader."""
    node = product
    while len(node.sources) == 1 and node.sources[0].readers == 1:
        node = node.sources[0]
        if node.function not in _COMMUTING:
            return node
    return None


def _can_take(model: nn.Module, dataflow: Dataflow, producer: Node, gain: Tensor) -> bool:
    parameters = [model.get_parameter(name) for name in producer.parameters]
    if not (parameters and dataflow.is_only_reader(producer)):
        return False
    if any(parameter.shape[:1] != gain.shape for parameter in parameters):
        return False
    if producer.layer is None:
        return producer.function in _NORMALISATIONS
    route = route_of(model.get_submodule(producer.layer))
    assert route is not None
    is_plain = producer.weight is not None and "transpose" not in producer.function
    return is_plain and _scales_with_weights(route.precisions.get(producer.kind, PLAIN_FLOAT32))


def _scales_with_weights(precision: Precision) -> bool:
    """Tells whether doubling an output channel's weights and bias doubles its output exactly."""
    if precision.is_float32:
        return True
    weight = precision.format("weight")
    has_own_scales = weight.scale in _SCALES_BY_CHANNEL and not weight.calibrated
    rounds_afterwards = "output" in precision.quantisers or precision.format("bias") != FLOAT32
    return has_own_scales and not rounds_afterwards


def _with_harmless(
    model: Model, folds: Sequence[_Fold], example: ModelInputs, expected: list[Tensor]
) -> Model:
    """Makes the folds. If the outputs change, as when a reshape moves channels, tries each half."""
    folded = copy_of(model)
    for fold in folds:
        _make(folded, fold)
    outputs = _outputs(folded, example)
    if expected and len(outputs) == len(expected) and all(map(torch.equal, outputs, expected)):
        return folded
    if len(folds) == 1:
        return model
    middle = len(folds) // 2
    model = _with_harmless(model, folds[:middle], example, expected)
    return _with_harmless(model, folds[middle:], example, expected)


@torch.no_grad()
def _make(model: nn.Module, fold: _Fold) -> None:
    layer = model.get_submodule(fold.layer)
    gain = adjustment(layer, INPUT_GAIN)
    assert gain is not None
    tensors: list[Tensor | None] = [*map(model.get_parameter, fold.producer.parameters)]
    if fold.producer.layer is not None:
        tensors.append(adjustment(model.get_submodule(fold.producer.layer), ADDED_BIAS))
    for tensor in tensors:
        if tensor is not None:
            tensor.mul_(gain.view(-1, *[1] * (tensor.dim() - 1)))
    set_adjustment(layer, INPUT_GAIN, None)


def _outputs(model: nn.Module, example: ModelInputs) -> list[Tensor]:
    with measuring(model):
        return results_in(example.run(model))
