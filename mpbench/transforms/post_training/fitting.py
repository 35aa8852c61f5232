"""Takes a calibrated model through the post-training steps, one layer after another.

The simulated model and a float32 copy run on all the batches in step. At each layer they stop, the
layer is fitted to what reached it, and they go on with the fitted layer. So memory holds one
layer's activations, however many layers there are.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic

import torch
from torch import Tensor, nn

from mpbench.conversion.adjustments import (
    ADDED_BIAS,
    INPUT_GAIN,
    INPUT_ROTATION,
    adjusted_arguments,
    adjustment,
    set_adjustment,
)
from mpbench.conversion.convert import route_all, settle
from mpbench.conversion.copies import Model, copy_of
from mpbench.conversion.ranges import tie_ranges_to_weights
from mpbench.conversion.routing import ROUTE, Call, Operator, route_of
from mpbench.errors import InputError
from mpbench.formats import Spec
from mpbench.heap import freeing_large_blocks
from mpbench.transforms.base import Fitting, Working
from mpbench.transforms.dataflow import Dataflow, Node, trace_dataflow
from mpbench.transforms.handovers import requantising
from mpbench.transforms.model_inputs import ModelInputs, measuring, tensors_in
from mpbench.transforms.post_training.fittable import (
    fittable_products,
    fitting_work,
    simulated_products,
)
from mpbench.transforms.post_training.gain_folding import foldable_layers, with_gains_folded
from mpbench.transforms.post_training.layer_fit import FitSettings, LayerFit
from mpbench.transforms.post_training.lockstep import PausingRun, pausing_runs
from mpbench.transforms.post_training.product import Product
from mpbench.transforms.post_training.samples import InputPair, LayerSamples
from mpbench.transforms.post_training.versions import Version
from mpbench.transforms.post_training.whole_model import HeldOutOutputs

_OMISSIONS = "_mpbench_fit_omissions"  # on a fitted model, as a dict, which any release unpickles


@dataclass(frozen=True)
class FitOmissions:
    """What a fit left undone."""

    layers: tuple[str, ...] = ()  # which cannot be fitted
    steps: tuple[str, ...] = ()  # which were dropped, since they harmed the whole model


def fit_layers(
    model: Model,
    batches: Sequence[ModelInputs],
    settings: FitSettings,
    working: Working,
    purpose: Fitting = Fitting.DEPLOYED,
) -> Model:
    """Returns a copy of a converted model, with each layer fitted by the steps that help it.

    Args:
        model: The model, with any calibrated ranges in place.
        batches: The calibration samples.
        settings: The steps, and how the ranges were chosen.
        working: Shows the progress.
        purpose: Whether the model is to be used, or studied layer by layer.
    """
    _check_samples(batches)
    direct = copy_of(model).eval()
    with measuring(model), freeing_large_blocks():
        settle(direct, batches[0].args, batches[0].kwargs)
        integer_layers = _set_requant_aside(direct)
        float32_model = copy_of(direct)
        route_all(float32_model, precisions={})
        for copied, weight in zip(float32_model.parameters(), direct.parameters(), strict=True):
            copied.data = weight.data  # which saves memory, since neither is ever written
        dataflow = trace_dataflow(float32_model, batches[0])
        unequalized = {layer for layer, _ in integer_layers}
        if unequalized and "equalize" in settings.steps:  # integers alone can apply no gain
            unequalized -= foldable_layers(direct, dataflow, batches[0])
        fit = _Fit(direct, float32_model, dataflow, batches, working, unequalized)
        if purpose is Fitting.EACH_ALONE:
            fitted = fit.layer_by_layer(settings, each_alone=True)
        else:
            fitted = fit.if_helpful(settings)
    if purpose is Fitting.DEPLOYED:
        fitted = with_gains_folded(fitted, dataflow, batches[0])
    _restore_requant(fitted, integer_layers)
    for module, original in zip(fitted.modules(), model.modules(), strict=True):
        module.training = original.training
    return fitted


def omissions_in_fit(model: nn.Module) -> FitOmissions:
    """Says what the post-training steps left undone in a model."""
    return FitOmissions(**vars(model).get(_OMISSIONS, {}))


def _set_requant_aside(model: nn.Module) -> dict[Operator, Spec]:
    """Takes `:requant` off a model's layers, in place, and returns the specs that had it.

    An output's range depends on the next layer's fit, so it can only be fixed afterwards.
    """
    routes = {name: route for name, layer in model.named_modules() if (route := route_of(layer))}
    specs = {}
    for name, kind in requantising(routes):
        route = routes[name]
        specs[Operator(name, kind)] = route.precisions[kind].forward
        route.precisions = {**route.precisions, kind: route.precisions[kind].without_requant}
    return specs


def _restore_requant(model: nn.Module, specs: Mapping[Operator, Spec]) -> None:
    for (name, kind), spec in specs.items():
        route = vars(model.get_submodule(name))[ROUTE]
        route.precisions = {**route.precisions, kind: replace(route.precisions[kind], forward=spec)}


def _check_samples(batches: Sequence[ModelInputs]) -> None:
    inputs = [tensors_in([batch.args, batch.kwargs]) for batch in batches]
    if any(tensor.isnan().any() for tensors in inputs for tensor in tensors):
        raise InputError("a calibration sample holds NaN, so no layer can be fitted to it")
    if all(len(tensors) == 1 and tensors[0].dim() > 1 for tensors in inputs):
        samples = [sample for (tensor,) in inputs for sample in tensor]
        if all(sample.equal(samples[0]) for sample in samples):
            raise InputError("the calibration samples are all the same, and the steps need variety")


@dataclass(frozen=True)
class _Fit(Generic[Model]):
    """A direct cast, with what it takes to fit copies of it."""

    direct: Model
    float32_model: nn.Module
    dataflow: Dataflow
    batches: Sequence[ModelInputs]
    working: Working
    unequalized: Collection[str]  # the layers that may get no gain

    def if_helpful(self, settings: FitSettings) -> Model:
        """Returns the fitted model, unless its outputs are further from float32's than before.

        It is then fitted again without the bias, which can mistake what narrow sums lose for an
        offset. If that is no better, the direct cast stands.
        """
        held_out = HeldOutOutputs(self.float32_model, self.batches)
        direct_distance = held_out.distance(self.direct)
        without_bias = tuple(step for step in settings.steps if step != "bias")
        for steps in dict.fromkeys([settings.steps, without_bias, ()]):
            fitted = self.direct
            if steps:
                fitted = self.layer_by_layer(replace(settings, steps=steps), each_alone=False)
            if not steps or held_out.distance(fitted) <= direct_distance:
                break
        omissions = vars(fitted).setdefault(_OMISSIONS, {})
        omissions["steps"] = tuple(step for step in settings.steps if step not in steps)
        return fitted

    def layer_by_layer(self, settings: FitSettings, each_alone: bool) -> Model:
        """Returns a copy in which each layer has the steps that help that layer."""
        fitted = copy_of(self.direct)
        products = fittable_products(fitted, self.dataflow, self.batches[0])
        batch_count = len(self.batches)
        work = {name: fitting_work(fitted, node, batch_count) for name, node in products.items()}
        unfitted = simulated_products(fitted, self.dataflow)
        waiting = set(products)
        with (
            self.working("fitting layers", sum(work.values())) as advance,
            pausing_runs(self.float32_model, self.batches, waiting) as reference_runs,
            pausing_runs(fitted, [] if each_alone else self.batches, waiting) as runs,
        ):
            for name, product in products.items():
                allowed = _without_equalize(settings) if name in self.unequalized else settings
                if _fit_layer(fitted, product, runs or reference_runs, reference_runs, allowed):
                    del unfitted[name]
                waiting.remove(name)
                advance(work[name])
        vars(fitted)[_OMISSIONS] = {"layers": tuple(unfitted)}
        return fitted


def _fit_layer(
    model: nn.Module,
    node: Node,
    runs: Sequence[PausingRun],
    reference_runs: Sequence[PausingRun],
    settings: FitSettings,
) -> bool:
    """Brings all the runs to a layer, and fits it in place. False if too few samples reach it."""
    assert node.layer is not None
    layer = model.get_submodule(node.layer)
    calls = []
    for run, reference_run in zip(runs, reference_runs, strict=True):
        call, reference_call = run.call_of(node.layer), reference_run.call_of(node.layer)
        if call is not None:
            calls.append((call, reference_call or call))
    samples = LayerSamples.of(_input_pair(layer, *pair) for pair in calls)
    if not samples.held_out:
        return False
    if adjustment(layer, INPUT_ROTATION) is not None:  # by an earlier fit; no gain can follow it
        settings = _without_equalize(settings)
    direct = _direct_cast(layer, calls[0][0])
    _put_in_place(model, node, direct, LayerFit(direct, samples, settings).best_version())
    return True


def _without_equalize(settings: FitSettings) -> FitSettings:
    return replace(settings, steps=tuple(step for step in settings.steps if step != "equalize"))


def _input_pair(layer: nn.Module, call: Call, reference_call: Call) -> InputPair:
    def input_of(call: Call) -> Tensor:
        (x, *_), _ = adjusted_arguments(layer, call.args, call.kwargs)
        return Product.of(call).batched(x).float()

    simulated, reference = input_of(call), input_of(reference_call)
    # The shapes differ if the model chose its samples by their values, as a detector does boxes.
    return InputPair(simulated, reference if reference.shape == simulated.shape else simulated)


def _direct_cast(layer: nn.Module, call: Call) -> Version:
    (_, weight, bias, *_), _ = adjusted_arguments(layer, call.args, call.kwargs)
    product = Product.of(call)
    weights = product.as_matrices(weight.detach().float())
    bias = None if bias is None else bias.detach().float()
    return Version(product, weights, weights, bias, vars(layer)[ROUTE].precisions[call.kind])


def _put_in_place(model: nn.Module, node: Node, direct: Version, version: Version) -> None:
    assert node.layer is not None
    assert node.weight is not None
    layer = model.get_submodule(node.layer)
    weight = model.get_parameter(node.weight)
    route = vars(layer)[ROUTE]
    route.precisions = {**route.precisions, node.kind: version.precision}
    if version.gain is not None or version.rotation is not None:
        tie_ranges_to_weights(layer)
    if version.gain is not None:
        gain = version.gain * _or_else(adjustment(layer, INPUT_GAIN), 1)
        set_adjustment(layer, INPUT_GAIN, gain.to(weight.dtype))
    if version.rotation is not None:
        set_adjustment(layer, INPUT_ROTATION, version.rotation.to(weight.dtype))
    if version.bias is not None and version.bias is not direct.bias:
        shift = version.bias - _or_else(direct.bias, 0)
        if node.bias is not None:
            model.get_parameter(node.bias).add_(shift)
        else:
            added = shift + _or_else(adjustment(layer, ADDED_BIAS), 0)
            set_adjustment(layer, ADDED_BIAS, added.to(weight.dtype))
    weight.copy_(version.product.as_weight(version.weights))


def _or_else(tensor: Tensor | None, value: float) -> Tensor:
    return torch.tensor(value) if tensor is None else tensor
