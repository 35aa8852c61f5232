"""Finds how wide each layer's accumulator must be: for some samples, and for any input."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from mpbench.analysis.input_dependence import InputDependence
from mpbench.analysis.layer_sums import LayerSums, joined_by_layer
from mpbench.analysis.sum_bounds import bound_partial_sums
from mpbench.analysis.sum_widths import sum_format, why_not_sized, width_of, width_to_hold
from mpbench.analysis.worst_inputs import KnownOperands
from mpbench.conversion.product_calls import ProductCall, computing_products
from mpbench.formats.settings import PRODUCT_KINDS
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.partial_sums import partial_sums
from mpbench.ops.contractions import Contraction, Intercepted
from mpbench.ops.passes import BIAS, INPUT, WEIGHT
from mpbench.transforms.model_inputs import ModelInputs, measuring, tensors_in


@dataclass(frozen=True)
class Accumulators:
    """The sums of a model's products.

    Attributes:
        layers: Those that can be sized, in the order that they ran.
        left_out: Why each other simulated layer cannot be, by its name.
    """

    layers: list[LayerSums]
    left_out: dict[str, str]


def measure_accumulators(model: nn.Module, batches: Iterable[ModelInputs]) -> Accumulators:
    """Runs a model with sums that never overflow, and measures and bounds their partial sums.

    Args:
        model: A converted model as it is deployed: calibrated, fitted, and in evaluation mode.
        batches: The arguments of each call, on the model's device. They are read once.

    Returns:
        The figures of each convolution, linear layer and matrix product that the batches reach.

    Example:
        >>> narrow = mpbench.calibrate(mpbench.convert(model, "int8/int32"), loader).eval()
        >>> for layer in measure_accumulators(narrow, inputs_of_batches(narrow, loader)).layers:
        ...     print(layer.name, layer.observed_width, layer.safe_width)
    """
    layers: list[LayerSums] = []
    left_out: dict[str, str] = {}
    with measuring(model):
        for inputs in batches:
            watch = _Watch(InputDependence(tensors_in([inputs.args, inputs.kwargs])))
            with computing_products(watch.compute), watch.dependence:
                model(*inputs.args, **inputs.kwargs)
            layers = joined_by_layer([*layers, *watch.parts])
            left_out |= watch.left_out
    return Accumulators(layers, left_out)


class _Watch:
    """Computes the products of one call of a model, and keeps each contraction's figures."""

    def __init__(self, dependence: InputDependence) -> None:
        self.dependence = dependence
        self.parts: list[LayerSums] = []
        self.left_out: dict[str, str] = {}

    def compute(self, call: ProductCall) -> Tensor:
        if call.kind not in PRODUCT_KINDS or not (call.x.numel() and call.weight.numel()):
            return call.run()
        if reason := why_not_sized(call.this_pass.spec):
            self.left_out[call.name] = reason
            return call.run()
        known = self._known_operands(call)
        return call.run(Intercepted.of(call.this_pass, lambda each: self._sums(call, each, known)))

    def _known_operands(self, call: ProductCall) -> KnownOperands:
        """Finds the operands that neither an input nor stochastic rounding can change."""
        formats = call.this_pass.formats
        varies = self.dependence.varies
        factor = None
        if not varies(call.weight):
            factor = WEIGHT
        elif not varies(call.x):  # as in `weight @ x`
            factor = INPUT
        if factor is not None and formats[factor].stochastic:
            factor = None
        knows_bias = call.bias is not None and not (varies(call.bias) or formats[BIAS].stochastic)
        return KnownOperands(factor, knows_bias)

    def _sums(self, call: ProductCall, contraction: Contraction, known: KnownOperands) -> Tensor:
        run, a, b, bias = contraction.run, contraction.a, contraction.b, contraction.bias
        bias_format, bias_values = (bias.format, bias.tensor) if bias else (None, None)
        arithmetic = Arithmetic(a.format, b.format, run.spec, bias_format, run.starts)
        seed = run.sum_seed(contraction.role)
        seen = partial_sums(contraction.loops, arithmetic, a.tensor, b.tensor, bias_values, seed)
        lowest, highest = bound_partial_sums(call, contraction, known)

        total = sum_format(run.spec)
        unit = total.smallest if sum_format(call.this_pass.spec).counts_codes else 1
        observed_width = width_to_hold(total, seen.lowest, seen.highest)
        assert observed_width is not None
        safe_width = width_to_hold(total, lowest, highest)
        self.parts.append(
            LayerSums(
                name=call.name,
                kind=call.kind,
                accumulator=str(call.this_pass.spec.accumulator),
                is_float=not total.has_integer_codes,
                width=width_of(total),
                terms=contraction.loops.terms.count,
                sums=contraction.sum_count,
                overflows=seen.overflows,
                nonfinite=seen.nonfinite,
                observed=(seen.lowest / unit, seen.highest / unit),
                observed_width=observed_width,
                worst=(lowest / unit, highest / unit) if safe_width else None,
                safe_width=safe_width,
                from_weights=known.factor is not None,
            )
        )
        return seen.sums if call.this_pass.spec.requant else seen.sums.float()
