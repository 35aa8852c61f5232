"""Fixes the scales of a converted model's activations, from what it sees on sample data.

A range is the (low, high) of the values that a scale is chosen for. A layer's route holds its
arithmetic for each kind of operator. A slot names one of the layer's tensors by that kind and the
tensor's role, as ("conv", "input") does.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from numbers import Real
from typing import Any

from torch import Tensor, nn

from mpbench.conversion.convert import route_all, settle
from mpbench.conversion.copies import Model, copy_of
from mpbench.conversion.ranges import Slot, calibratable, ranges_of, set_ranges
from mpbench.conversion.routing import Operator, Route, route_of
from mpbench.errors import InputError, nearest
from mpbench.formats import Format
from mpbench.formats.base import FixedRange
from mpbench.formats.settings import CALIBRATED_KINDS, CALIBRATION_METHODS
from mpbench.ops.precision import PLAIN_FLOAT32, Precision
from mpbench.ops.scales import has_channel_scales
from mpbench.torch_internals import AnyConvolution
from mpbench.transforms.base import Fitting, Working
from mpbench.transforms.calibration_batches import BatchReservoir, inputs_of_batches
from mpbench.transforms.dataflow import trace_dataflow
from mpbench.transforms.handovers import Handover, find_handovers, requantising, share_ranges
from mpbench.transforms.model_inputs import ModelInputs, measuring
from mpbench.transforms.observers import Observer
from mpbench.transforms.omissions import warn_of_layers
from mpbench.transforms.post_training.fitting import fit_layers, omissions_in_fit
from mpbench.transforms.post_training.layer_fit import FitSettings
from mpbench.transforms.post_training.names import LEAST_SAMPLES_TO_FIT, STEP_NAMES, parse_steps
from mpbench.transforms.working import working_on_terminal

_LINEAR_LAYERS = (nn.Linear, nn.Bilinear, nn.MultiheadAttention)


def calibrate(
    model: Model,
    batches: Iterable[object],
    method: str = "minmax",
    percentile: float = 99.99,
    steps: str | Iterable[str] | None = None,
    samples: int = 128,
) -> Model:
    """Gives a converted model fixed scales, and fits its layers with any post-training steps.

    The input of each convolution and linear layer gets one range, and so does each rounded output.
    A depthwise convolution's input gets one for each channel, unless its format is `:pertensor`.
    A range that the user set is left alone, and one from an earlier calibration is replaced. A
    `LayersLeftWarning` names the layers that the batches give no range, which keep dynamic scales,
    and those that the steps cannot fit.

    Args:
        model: A converted model, or one with simulated layers. It is not changed.
        batches: Read once. Each is an input, a tuple or list that starts with one, or a mapping of
            the model's keyword arguments.
        method: What to keep of the float32 model's values: all (`minmax`), a `percentile` of the
            magnitudes, or the range with the least squared error (`mse`). With steps it may be
            `dynamic`, which fixes no scale.
        percentile: For the method `percentile`; over 0 and at most 100.
        steps: `"ptq"`, or some of `"equalize"`, `"clip"`, `"gptq"` and `"bias"`.
        samples: How many samples the steps hold in memory. If there are more, whole batches are
            drawn from among them. The ranges start from all of them.

    Returns:
        A copy of the model. Pickling, `state_dict` and `export` all keep what was done to it.

    Raises:
        InputError: The model is not converted, the batches do not suit it, or a setting is wrong.

    Example:
        >>> narrow = mpbench.convert(model, "int8/int32")
        >>> narrow = mpbench.calibrate(narrow, loader, "percentile", percentile=99.9)
        >>> fitted = mpbench.calibrate(mpbench.convert(model, "w4a8"), loader, steps="ptq")
    """
    settings = FitSettings(parse_steps(steps), method, percentile)
    _check_settings(model, settings, samples)
    calibrated = copy_of(model)
    float32_model = _in_float32(model)
    kept = BatchReservoir(samples if settings.steps else 0)
    with measuring(model):
        calls = map(kept.offer, inputs_of_batches(float32_model, batches))
        saw_only_zeros = _fix_ranges(calibrated, float32_model, calls, settings)
    if method != "dynamic":
        warn_of_layers(
            "calibration never reached these layers or saw only zeros, so they keep dynamic scales",
            [*uncalibrated_layers(calibrated), *saw_only_zeros],
        )
    if not settings.steps:
        return calibrated
    _check_enough_samples(kept.sample_count)
    fitted = fit_calibrated(calibrated, kept.batches, settings, working_on_terminal)
    omissions = omissions_in_fit(fitted)
    warn_of_layers("the post-training steps cannot fit these layers", omissions.layers)
    warn_of_layers("these steps harmed the model's outputs, and were dropped", omissions.steps)
    return fitted


def fit_calibrated(
    model: Model,
    batches: Sequence[ModelInputs],
    settings: FitSettings,
    working: Working,
    purpose: Fitting = Fitting.DEPLOYED,
) -> Model:
    """Does what `fit_layers` does, and then fixes the outputs of any `:requant` layers anew."""
    fitted = fit_layers(model, batches, settings, working, purpose)
    if settings.method != "dynamic" and requantising(_routes(fitted)):
        with measuring(model):
            _fix_ranges(fitted, _in_float32(fitted), iter(batches), settings, is_fitted=True)
    return fitted


def _in_float32(model: nn.Module) -> nn.Module:
    float32_model = copy_of(model).eval()
    route_all(float32_model, precisions={})
    return float32_model


def _fix_ranges(
    model: nn.Module,
    float32_model: nn.Module,
    calls: Iterator[ModelInputs],
    settings: FitSettings,
    is_fitted: bool = False,
) -> list[str]:
    """Sets a model's ranges from what its float32 copy sees. Names the layers that saw zeros.

    A fitted model keeps the ranges that it has, but for the outputs of `:requant` layers.
    """
    first_call = next(calls)
    # Rules for the first and last layers take effect only once the model has had an input.
    settle(model, first_call.args, first_call.kwargs)
    routes = _routes(model)
    if settings.method == "dynamic":
        deque(calls, maxlen=0)  # the steps draw their batches from all of them
        for route in routes.values():
            set_ranges(route, {})
        return []
    handovers = {}
    if requantising(routes):
        handovers = find_handovers(trace_dataflow(float32_model, first_call), routes)
    observers = {
        name: _observers(route, handovers, settings, is_fitted) for name, route in routes.items()
    }
    route_all(float32_model, {name: _observing_precisions(observers[name]) for name in routes})
    for inputs in chain([first_call], calls):
        inputs.run(float32_model)
    ranges = {name: ranges_of(route) if is_fitted else {} for name, route in routes.items()}
    for name in routes:
        ranges[name] |= _chosen_ranges(observers[name])
    share_ranges(ranges, handovers, routes)
    for name, route in routes.items():
        set_ranges(route, ranges[name])
    return [
        name for name in routes if any(each.saw_only_zeros for each in observers[name].values())
    ]


def uncalibrated_layers(model: nn.Module) -> list[str]:
    """Lists the convolutions and linear layers that have a scale left to calibrate.

    Args:
        model: A converted model, calibrated or not.

    Returns:
        Their names, as `named_modules` gives them.
    """
    names = []
    for name, route in _routes(model).items():
        layer = model.get_submodule(name)
        if isinstance(layer, (AnyConvolution, *_LINEAR_LAYERS)):
            layer_kind = "linear" if isinstance(layer, _LINEAR_LAYERS) else "conv"
            dynamic_slots = calibratable(route).keys() - ranges_of(route).keys()
            if any(kind == layer_kind for kind, _ in dynamic_slots):
                names.append(name)
    return names


def scaled_inputs(model: nn.Module) -> dict[tuple[str, str], Format]:
    """Returns the input formats that can have a range, by layer and by kind: `conv` or `linear`."""
    formats = {}
    for name, route in _routes(model).items():
        for kind in CALIBRATED_KINDS:
            target = route.precisions.get(kind, PLAIN_FLOAT32).format("input")
            if target.can_calibrate:
                formats[name, kind] = target
    return formats


def _check_settings(model: nn.Module, settings: FitSettings, samples: int) -> None:
    if settings.method == "dynamic" and not settings.steps:
        raise InputError("dynamic scales are what convert gives, and need no calibration")
    if settings.method not in (*CALIBRATION_METHODS, "dynamic"):
        hint = nearest(str(settings.method), CALIBRATION_METHODS)
        if str(settings.method) in STEP_NAMES:
            hint = f"; give it as steps={settings.method!r}"
        raise InputError(f"there is no calibration {settings.method!r}{hint}")
    if not (isinstance(settings.percentile, Real) and 0 < settings.percentile <= 100):
        hint = "; steps go in steps=" if isinstance(settings.percentile, str | list) else ""
        raise InputError(f"a percentile is over 0 and at most 100, not {settings.percentile}{hint}")
    _check_enough_samples(samples)
    if not (isinstance(model, nn.Module) and _routes(model)):
        raise InputError("calibrate takes a converted model; call mpbench.convert first")


def _check_enough_samples(count: int) -> None:
    if not isinstance(count, int) or count < LEAST_SAMPLES_TO_FIT:
        raise InputError(f"the steps need at least {LEAST_SAMPLES_TO_FIT} samples, not {count}")


def _routes(model: nn.Module) -> dict[str, Route]:
    """Returns the route of each simulated layer, by the layer's name."""
    routes = {name: route_of(layer) for name, layer in model.named_modules()}
    return {name: route for name, route in routes.items() if route is not None}


def _observers(
    route: Route, handovers: Mapping[Operator, Handover], settings: FitSettings, is_fitted: bool
) -> dict[Slot, Observer]:
    """Returns an observer for each of a layer's slots that needs a range."""
    observers = {}
    for (kind, role), target in calibratable(route).items():
        handover = handovers.get(Operator(route.name, kind))
        if handover and role == "output":
            # The largest logits are the ones that matter, so none of them is cut.
            method = "minmax" if handover.is_result else settings.method
            observers[kind, role] = Observer(target, method, settings.percentile, handover.clamp)
        elif not is_fitted:
            observers[kind, role] = Observer(target, settings.method, settings.percentile)
    return observers


def _observing_precisions(observers: Mapping[Slot, Observer]) -> dict[str, Precision]:
    """Returns float32 arithmetic for one layer, in which each observer sees its slot's tensor."""
    precisions: dict[str, Precision] = {}
    for (kind, role), observer in observers.items():
        precisions[kind] = precisions.get(kind, PLAIN_FLOAT32).amended(**{role: observer})
    if ("conv", "input") in observers:
        conv = precisions["conv"]
        precisions["conv"] = _ObservingConvolution(conv.forward, conv.backward, conv.quantisers)
    return precisions


class _ObservingConvolution(Precision):
    """Shows a convolution's input to its observer only once the call's groups are known."""

    def prepare(self, *operands: Tensor | None) -> tuple[Tensor | None, ...]:
        """Returns the operands unobserved."""
        return operands

    def run(self, op: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Observes the input, and runs the convolution."""
        observer = self.quantisers["input"]
        assert isinstance(observer, Observer)
        _weight, _bias, (groups, *_) = args
        observer.note(x, by_channel=has_channel_scales(observer.target, groups, x.shape[1]))
        return super().run(op, x, *args, **kwargs)


def _chosen_ranges(observers: Mapping[Slot, Observer]) -> dict[Slot, FixedRange]:
    """Chooses a range for each of a layer's slots that saw a value other than zero."""
    ranges = {slot: observer.chosen_range() for slot, observer in observers.items()}
    return {slot: fixed for slot, fixed in ranges.items() if fixed is not None}
