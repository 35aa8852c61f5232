"""Measures the rounding errors of each simulated operation, on the tensors that its kernel gets.

An operand's role is INPUT, WEIGHT, BIAS, or OUTPUT for the gradient that enters. A `Pass` is the
arithmetic and the seed of one forward or backward call.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mpbench.analysis.causes import Cause, Direction, Part
from mpbench.analysis.measures import noise, percent
from mpbench.analysis.rounding_errors import RoundingErrors, split_by_cause
from mpbench.analysis.sums import trace_sums
from mpbench.formats import FLOAT32, Format, TableFormat
from mpbench.formats.parse import format_with_key
from mpbench.formats.settings import PRODUCT_KINDS
from mpbench.kernels.plans import Operation
from mpbench.ops import scaled
from mpbench.ops.layers import layer_of_operation
from mpbench.ops.operands import Rounded, round_along, trace_operand
from mpbench.ops.operators.elementwise import is_weight
from mpbench.ops.passes import BIAS, INPUT, OUTPUT, WEIGHT, Pass
from mpbench.ops.precision import Precision
from mpbench.ops.product_layer import BackwardCall, ProductLayer
from mpbench.ops.requantisation import after_fused_activation
from mpbench.ops.rounding import along_rows
from mpbench.torch_internals import TorchDispatchMode, running_autograd_node

_PARTS = {INPUT: Part.INPUTS, WEIGHT: Part.WEIGHTS, BIAS: Part.BIASES, OUTPUT: Part.GRADIENTS}
_EXACT_OPERATIONS: dict[Operation, Callable[[Tensor, Tensor], Tensor]] = {
    Operation.ADD: torch.add,
    Operation.MULTIPLY: torch.mul,
    Operation.DIVIDE: torch.div,
}
_FLOAT32 = Pass.from_key("fp32")
_FAR_MORE = 4  # operands with over this many times their traced noise count as unmeasured
_FLOAT32_NOISE = 1e-10  # which another order of float32 additions can make

Operands = dict[int, Tensor]  # by role


class Tracer(TorchDispatchMode):
    """Traces every simulated operation that runs, so it suits a model with one simulated layer.

    Where a product's result is not finite, float32's takes its place, so that later operations and
    the backward pass can be traced too. `replaced_nonfinite` says if that happened. Any other value
    that is not finite when it reaches an operation is traced as zero.
    """

    def __init__(self, precisions: Mapping[str, Precision]) -> None:
        """Takes the layer's arithmetic, by the kinds of operator that it runs."""
        super().__init__()
        self.errors = RoundingErrors()
        self.replaced_nonfinite = False
        self._precisions = precisions

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs an operation, and traces it if it is one of ours."""
        result = func(*args, **(kwargs or {}))
        if func.namespace != "mpbench" or func is torch.ops.mpbench.clipped.default:
            return result
        name = func.__name__.partition(".")[0]
        if name == "round":
            self._trace_rounding(*args)
        elif name == "combine":
            self._trace_step(result, *args)
        elif name.endswith("_backward"):
            self._trace_backward(name.removesuffix("_backward"), *args)
        else:
            reference = self._trace_forward(name, *args)
            # An operand that is not finite, such as an attention mask, is meant to pass through.
            operands = [tensor for tensor in args[:3] if tensor is not None]
            if not result.isfinite().all() and all(x.isfinite().all() for x in operands):
                self.replaced_nonfinite = True
                result.copy_(result.where(result.isfinite(), reference))
        return result

    def _trace_rounding(
        self, x: Tensor, format_key: str, seed: Tensor | None, leading: int = 0
    ) -> None:
        """Traces a tensor that is rounded outside a product."""
        exact = torch.atleast_1d(_nonfinite_as_zero(x))
        if exact.numel():
            target = format_with_key(format_key)
            rounded = round_along(
                exact, target, along_rows(exact, target, leading), _seed_value(seed)
            )
            part = self._part_of(x, target)
            self._add_direct_noise(part, exact, rounded, target)
            self._note_lost_infinities(part, x, target)

    def _note_lost_infinities(self, part: Part, x: Tensor, target: Format) -> None:
        """Counts as overflow an infinity, as in an attention mask, that a format turns to NaN."""
        if math.isnan(target.element.overflow) and x.isinf().any():
            self.errors.add_share(f"{part} overflow", percent(x.isinf()))
            self.errors.add_noise(part, Cause.OVERFLOW, math.inf)

    def _part_of(self, x: Tensor, target: Format) -> Part:
        """Tells which part of the layer a tensor is, from the format that it is rounded to."""
        if _present_direction() is Direction.BACKWARD:
            return Part.GRADIENTS
        for kind, precision in self._precisions.items():
            # A product rounds its inputs itself, but any other operator's might be this tensor.
            could_be_input = kind not in PRODUCT_KINDS and target == precision.format("input")
            if target == precision.quantisers.get("output") and not could_be_input:
                return Part.OUTPUTS
        if is_weight(x) or "embedding" in self._precisions:
            return Part.WEIGHTS
        return Part.INPUTS

    def _trace_step(
        self,
        result: Tensor,
        operation: str,
        a: Tensor,
        b: Tensor | None,
        format_key: str,
        seed: Tensor | None,
    ) -> None:
        """Traces one step of an operator other than a product, which is rounded once."""
        exact = a.double() if b is None else _EXACT_OPERATIONS[Operation(operation)](a.double(), b)
        finite = exact.isfinite()
        if finite.any():
            target = format_with_key(format_key).element
            rounded = Rounded.of(exact[finite], result[finite], target)
            part = Part.RESULTS.in_pass(_present_direction())
            self._add_direct_noise(part, exact[finite], rounded, target)

    def _add_direct_noise(
        self, part: Part, exact: Tensor, rounded: Rounded, target: Format
    ) -> None:
        """Adds the noise of a tensor that no product takes, measured against itself."""
        for cause, values in self._note_shares_and_split(part, exact, rounded, target).items():
            self.errors.add_noise(part, cause, noise(values, exact))

    def _note_shares_and_split(
        self, part: Part, exact: Tensor, rounded: Rounded, target: Format
    ) -> dict[Cause, Tensor]:
        """Notes the shares of a tensor that left the range, and splits its rounding by cause."""
        if target.is_opaque:  # with no known range, its error cannot be told apart
            return {Cause.UNMEASURED: rounded.values}
        self.errors.add_shares(part, exact, rounded)
        if isinstance(target.element, TableFormat):
            self.errors.add_raised_share(part, rounded)
        return split_by_cause(exact, rounded)

    def _trace_forward(
        self,
        operation: str,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        spec: str,
        backward_spec: str,
        seed: Tensor | None,
        *rest: Any,
    ) -> Tensor:
        """Traces a product's forward pass, and returns its result in float32."""
        run = Pass.from_key(spec, _seed_value(seed))
        layer = layer_of_operation(operation, rest)
        operands = {INPUT: _nonfinite_as_zero(x), WEIGHT: _nonfinite_as_zero(weight)}
        if bias is not None:
            operands[BIAS] = _nonfinite_as_zero(bias)
            self._note_lost_infinities(_PARTS[BIAS], bias, run.formats[BIAS])

        def compute(arithmetic: Pass, tensors: Operands) -> Tensor:
            return scaled.forward(
                layer, arithmetic, tensors[INPUT], tensors[WEIGHT], tensors.get(BIAS)
            )

        if run.spec.requant:
            run = replace(run, spec=run.spec.without_requant)
            self._trace_requantisation(compute(run, operands), run.formats[OUTPUT])
        direction = _present_direction()
        # An operator such as pooling adds its values up as an einsum with a single weight of 1.
        # No operand is rounded in that einsum, so only its sums are traced.
        if operation == "einsum" and weight.numel() == 1:
            # A mean near zero is no measure of the signal, so the magnitudes are added for that.
            signal = compute(_FLOAT32, operands | {INPUT: operands[INPUT].abs()})
            return self._trace_product(direction, layer, run, {}, operands, compute, signal)
        passes = dict.fromkeys(operands, run)
        return self._trace_product(direction, layer, run, passes, operands, compute)

    def _trace_requantisation(self, scaled_sums: Tensor, target: Format) -> None:
        """Traces an integer layer's last step, as a rounding of its output."""
        exact = after_fused_activation(scaled_sums, target)
        if exact.numel():
            rounded = round_along(exact, target, along_rows(exact, target, leading=1), seed=0)
            self._add_direct_noise(Part.OUTPUTS, exact, rounded, target)

    def _trace_backward(
        self,
        operation: str,
        forward_spec: str,
        forward_seed: Tensor | None,
        spec: str,
        seed: Tensor | None,
        gradient: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        wanted: Sequence[bool],
        *rest: Any,
    ) -> None:
        """Traces the gradient of a product's input, and then those of its parameters."""
        layer = layer_of_operation(operation, rest)
        if not gradient.isfinite().all():
            self.errors.add_untraced("gradients that are not finite when they arrive")
        forward_run = Pass.from_key(forward_spec, _seed_value(forward_seed))
        forward_run = replace(forward_run, spec=forward_run.spec.without_requant)
        run = Pass.from_key(spec, _seed_value(seed))
        operands = {
            OUTPUT: _nonfinite_as_zero(gradient),
            INPUT: _nonfinite_as_zero(x),
            WEIGHT: _nonfinite_as_zero(weight),
        }
        passes = {OUTPUT: run, INPUT: forward_run, WEIGHT: forward_run}

        def trace(is_wanted: list[bool]) -> None:
            def compute(arithmetic: Pass, tensors: Operands) -> Tensor:
                forward = _FLOAT32 if arithmetic is _FLOAT32 else forward_run
                call = BackwardCall(
                    forward,
                    arithmetic,
                    tensors[OUTPUT],
                    tensors[INPUT],
                    tensors[WEIGHT],
                    bias,
                    is_wanted,
                )
                gradients = scaled.backward(layer, call)
                return torch.cat([tensor.flatten() for tensor in gradients])

            if any(is_wanted):
                self._trace_product(Direction.BACKWARD, layer, run, passes, operands, compute)

        # The three flags ask for the gradients of the input, the weight and the bias.
        trace([wanted[INPUT], False, False])
        # Together, since a bias before a batch normalisation has no gradient to measure against.
        trace([False, wanted[WEIGHT], wanted[BIAS]])

    def _trace_product(
        self,
        direction: Direction,
        layer: ProductLayer,
        run: Pass,
        passes: Mapping[int, Pass],
        operands: Operands,
        compute: Callable[[Pass, Operands], Tensor],
        signal: Tensor | None = None,
    ) -> Tensor:
        """Traces a product, and returns its result in float32.

        `passes` has the pass that rounds each operand, and `run` makes the products and sums.
        """
        reference = compute(_FLOAT32, operands)
        if not all(tensor.numel() for tensor in operands.values()):
            return reference
        signal = reference if signal is None else signal
        explained = 0.0
        for role, rounding in passes.items():
            exact, target = operands[role], rounding.formats[role]
            if target == FLOAT32:
                continue
            rounded = trace_operand(layer, role, exact, target, rounding.seed)
            for cause, values in self._note_shares_and_split(
                _PARTS[role], exact, rounded, target
            ).items():
                cause_noise = noise(compute(_FLOAT32, operands | {role: values}), reference, signal)
                self.errors.add_noise(_PARTS[role], cause, cause_noise)
                explained += cause_noise
        if run.on_pytorch:
            self.errors.add_untraced("PyTorch's float32 sums")
            return reference
        summed = trace_sums(
            self.errors, direction, run, lambda arithmetic: compute(arithmetic, operands), signal
        )
        # The backward pass of a scaled format takes new blocks and scales along its own sums.
        from_operands = noise(summed, reference, signal)
        if from_operands > _FAR_MORE * explained + _FLOAT32_NOISE:
            self.errors.add_noise(Part.OPERANDS.in_pass(direction), Cause.UNMEASURED, from_operands)
        return reference


def _present_direction() -> Direction:
    return Direction.FORWARD if running_autograd_node() is None else Direction.BACKWARD


def _nonfinite_as_zero(tensor: Tensor) -> Tensor:
    return tensor.detach().nan_to_num(nan=0, posinf=0, neginf=0)


def _seed_value(seed: Tensor | None) -> int:
    return 0 if seed is None else int(seed)
