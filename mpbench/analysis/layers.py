"""Studies one layer in a model where it alone is simulated, so that its inputs are exact."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from mpbench.analysis.causes import PAST_RANGE, Cause, Fault, Part
from mpbench.analysis.findings import LayerStudy, LossScales
from mpbench.analysis.isolation import Isolation
from mpbench.analysis.measures import decibels, noise, percent
from mpbench.analysis.passes import Batch, Observed
from mpbench.analysis.rounding_errors import RoundingErrors
from mpbench.analysis.table_changes import accurate_range
from mpbench.analysis.tracing import Tracer
from mpbench.conversion.audit import LayerCount
from mpbench.conversion.routing import ROUTE
from mpbench.formats import KernelFormat, TableFormat
from mpbench.ops.precision import PLAIN_FLOAT32, Precision
from mpbench.ops.requantisation import after_fused_activation
from mpbench.tasks.base import Task

_NEAR_WORST_DECIBELS = 6
_LARGEST_HARM = 1e6
_MOST_PERCENT = 50
_FEWEST_FIXED_STEPS = 8  # below which a fixed-point gradient counts as subnormal


@dataclass(frozen=True)
class References:
    """A batch, and what it gives with no layer simulated and with every layer simulated."""

    batch: Batch
    in_float32: Observed
    all_simulated: Observed


def study_layer(
    name: str, count: LayerCount, isolation: Isolation, references: References, task: Task
) -> LayerStudy:
    """Measures a layer's harm and its cause.

    Args:
        name: The layer's name.
        count: The layer's MACs, and the kinds of operator that it runs.
        isolation: What gives a model that simulates no other layer.
        references: The batch to study the layer on, and the results to compare with.
        task: What measures the harm to the model's outputs.
    """
    batch = references.batch
    exact = references.in_float32
    all_simulated = references.all_simulated
    with isolation.only(name) as model:
        layer = model.get_submodule(name)
        routed = getattr(layer, ROUTE).precisions
        precisions = {kind: routed[kind] for kind in count.kinds if kind in routed}
        with Tracer(precisions) as tracer:
            alone = batch.run(model, [name])
        if tracer.replaced_nonfinite:  # so those were not the model's true outputs
            alone = batch.run(model, [name])
    _measure_fitted_weights(name, isolation, references, tracer.errors)

    fault = tracer.errors.worst()
    turns_nonfinite = exact.outputs.isfinite().all() and not alone.outputs.isfinite().all()
    if turns_nonfinite and fault.cause not in PAST_RANGE:  # the noise that was traced is all finite
        fault = Fault(Part.VALUES, Cause.UNMEASURED)
    call_number = _first_harmed_call(name, alone, references)
    exact_call = exact.calls_of(name)[call_number]
    expected = _as_layer_gives_it(exact_call.output, precisions)
    study = LayerStudy(
        name=name,
        type=type(layer).__name__,
        macs=count.macs,
        harm=task.divergence(alone.outputs, exact.outputs),
        part=fault.part,
        cause=fault.cause,
        shares=tracer.errors.shares,
        excess=tracer.errors.excess,
        untraced=tracer.errors.untraced,
        snr_alone=decibels(alone.calls_of(name)[call_number].output, expected),
        snr_so_far=decibels(all_simulated.calls_of(name)[call_number].output, expected),
    )
    if not batch.loss_scale:
        return study

    loss_scales = None
    if exact_call.gradient is not None:
        gradient = exact_call.gradient / batch.loss_scale
        precision = next(iter(precisions.values()))
        loss_scales = _loss_scales(precision, gradient, _largest_parameter_gradient(name, exact))
    return replace(
        study,
        harm=min(noise(alone.whole_gradient, exact.whole_gradient), _LARGEST_HARM),
        gradient_snr_alone=decibels(alone.weight_gradient(name), exact.weight_gradient(name)),
        gradient_snr_so_far=decibels(
            all_simulated.weight_gradient(name), exact.weight_gradient(name)
        ),
        loss_scales=loss_scales,
    )


def _as_layer_gives_it(output: Tensor | None, precisions: Mapping[str, Precision]) -> Tensor | None:
    """Applies to float32's output any activation that is part of an integer layer's clamp."""
    for precision in precisions.values():
        if precision.forward.requant and output is not None:
            return after_fused_activation(output, precision.format("output"))
    return output


def _measure_fitted_weights(
    name: str, isolation: Isolation, references: References, errors: RoundingErrors
) -> None:
    """Measures the noise of weights that the steps rewrote against the original ones.

    A trace sees only the new weights, which may round with no error at all. And their errors are
    made to cancel, so they are measured together: as the layer's noise with nothing else rounded.
    """
    weights = isolation.rewritten_weight(name)
    exact = references.in_float32.calls_of(name)[0].output
    if weights is None or exact is None:
        return
    with isolation.only(name) as model:
        route = getattr(model.get_submodule(name), ROUTE)
        route.precisions = {
            kind: PLAIN_FLOAT32.amended(weight=precision.format("weight"))
            for kind, precision in route.precisions.items()
        }
        output = references.batch.run(model, [name]).calls_of(name)[0].output
    assert output is not None
    measured = noise(output, exact)

    original, fitted = weights
    vanished = percent(fitted[original != 0] == 0)
    errors.add_share(f"{Part.WEIGHTS} vanish", vanished)
    traced = errors.take_noises(Part.WEIGHTS)
    if traced and 2 * max(traced.values()) >= measured:
        cause = max(traced, key=lambda cause: traced[cause])
    else:
        cause = Cause.UNDERFLOW if vanished > _MOST_PERCENT else Cause.PRECISION
    errors.add_noise(Part.WEIGHTS, cause, measured)


def _first_harmed_call(name: str, alone: Observed, references: References) -> int:
    """Finds the call of a layer where its harm starts. Those after it inherit its error.

    That is the first call whose SNR is within `_NEAR_WORST_DECIBELS` of the worst call's.
    """
    # A model that branches on its values may call the layer more often in one run than in another.
    calls = zip(
        alone.calls_of(name),
        references.in_float32.calls_of(name),
        references.all_simulated.calls_of(name),
        strict=False,
    )
    snrs = [decibels(call.output, exact_call.output) or 0 for call, exact_call, _ in calls]
    near_worst = min(snrs) + _NEAR_WORST_DECIBELS
    return next(number for number, snr in enumerate(snrs) if snr <= near_worst)


def _largest_parameter_gradient(name: str, observed: Observed) -> float:
    magnitudes = [
        float(gradient.abs().max())
        for parameter_name, gradient in observed.gradients.items()
        if parameter_name.rpartition(".")[0] == name
    ]
    return max(magnitudes, default=0)


def _loss_scales(precision: Precision, gradient: Tensor, largest_sum: float) -> LossScales | None:
    """Returns log2 of the least and of the greatest loss scale that is safe for a layer.

    At the least, no more than 1% of the gradient's power is subnormal. Past the greatest, the
    gradient or a sum overflows. It is None if the gradient is all zero, or has no format that the
    kernels round to.

    Args:
        precision: The layer's arithmetic.
        gradient: The gradient of the layer's output, in float32 and with no loss scale.
        largest_sum: The largest value that the backward pass's sums must hold, with no loss scale.
    """
    target = precision.format("gradient").kernel_format
    magnitudes = gradient[(gradient != 0) & gradient.isfinite()].abs().double().sort().values
    if target is None or not len(magnitudes):
        return None
    power = magnitudes.square().cumsum(0)
    negligible_count = int((power < power[-1] / 100).sum())
    least_normal, largest = _normal_range(target)
    least_scale = least_normal / float(magnitudes[negligible_count])

    greatest_scale = largest / float(magnitudes[-1])
    sum_format = precision.backward.sum
    if sum_format and 0 < largest_sum < math.inf:
        greatest_scale = min(greatest_scale, _normal_range(sum_format)[1] / largest_sum)
    return math.ceil(math.log2(least_scale)), math.floor(math.log2(greatest_scale))


def _normal_range(target: KernelFormat) -> tuple[float, float]:
    """Gives the magnitudes between which a format keeps some bits. A posit's ends keep none."""
    if isinstance(target, TableFormat):
        return accurate_range(target)
    least = _FEWEST_FIXED_STEPS * target.smallest if target.is_fixed else target.min_normal
    return least, target.largest
