"""The arithmetic of one layer: a spec for each pass, and what rounds each of its tensors.

A role is what a tensor is to the layer: its input, weight, bias, output or gradient. A quantiser
rounds the tensor of one role, and is a format or a user's function.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from mpbench.errors import InputError
from mpbench.formats import FLOAT32, Format, Spec, parse_spec
from mpbench.formats.integer_layers import checked_for_requant
from mpbench.formats.mixed import backward_spec
from mpbench.formats.names import NATIVE_ENTRY
from mpbench.formats.numbers import Number, format_of, spec_of
from mpbench.formats.settings import ROLES, parse_rule, settings_text
from mpbench.ops.library import round_op
from mpbench.ops.passes import BIAS, Pass
from mpbench.ops.seeds import draw_seed
from mpbench.pickling import Reduction, described

TensorFunction = Callable[[Tensor], Tensor]
Quantiser = Format | TensorFunction
Quant = Number | tuple[Number, str] | TensorFunction  # a quantiser, as a user gives it

_OPERANDS = ("input", "weight", "bias")
_INTEGER_ROLES = ("input", "weight", "output")  # under `:requant`


def round_to(x: Tensor, target: Format, leading: int = 0) -> Tensor:
    """Rounds a float32 tensor to a format, and passes gradients on unless a fixed range clips.

    In a format with scales, each index of the `leading` axes has a scale of its own.
    """
    # The compiler cannot trace the lock of a cached property.
    key = str(target) if torch.compiler.is_compiling() else target.key
    return round_op(x, key, draw_seed(target.stochastic), leading)


def quantiser_of(value: Quant, rounding: str = "nearest", random_bits: int = 0) -> Quantiser:
    """Returns the quantiser for a format, a pair (format, rounding), or any function of a tensor.

    `rounding` and `random_bits` are as for `format_of`.
    """
    if isinstance(value, tuple):
        if len(value) != 2:
            raise InputError(f"a quantiser's pair is (format, rounding), not {value!r}")
        return format_of(format_of(*value, random_bits), rounding, random_bits)
    if isinstance(value, Format) or not callable(value):
        return format_of(value, rounding, random_bits)
    return StraightThrough(value)


def apply_quantiser(quantiser: Quantiser, x: Tensor, by_first_axis: bool = False) -> Tensor:
    """Rounds a tensor. With `by_first_axis`, each sample or output channel has its own scale."""
    if callable(quantiser):
        return quantiser(x)
    if by_first_axis and x.dim() > 1 and x.numel() > len(x):  # so not a scale for each element
        return round_to(x, quantiser, leading=1)
    return round_to(x, quantiser)


@dataclass(frozen=True)
class StraightThrough:
    """A user's function, which gradients pass unchanged. It may overwrite the copy it gets."""

    function: TensorFunction

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the function's result, in float32."""
        if x.requires_grad and torch.is_grad_enabled():
            return _StraightThrough.apply(x, self)
        out = self.function(x.clone())
        if not isinstance(out, Tensor) or out.shape != x.shape:
            raise InputError(f"the quantiser {self} must return a tensor of its input's shape")
        return out.detach().float()

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __reduce__(self) -> Reduction:
        return described("straight-through function", function=self.function)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: TensorFunction) -> Tensor:
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class LoadedWeight:
    """A weight from an exported file: its packed parts, and the values that they stand for.

    Scales found anew from the rounded values could differ from the file's scales. So the file's are
    used for as long as the layer's weight has these values. After that, the weight is rounded as
    any other is.
    """

    def __init__(self, parts: dict[str, Tensor], values: Tensor) -> None:
        self.parts = parts
        self.values = values

    def values_on(self, device: torch.device) -> Tensor:
        """Returns the values on a device, where they then stay."""
        values = self.values.to(device)
        if not torch.compiler.is_compiling():  # a traced tensor must not outlive its trace
            self.values = values
        return values


@dataclass(frozen=True)
class Precision:
    """The arithmetic of one layer. It pickles as a versioned description, in text and tensors."""

    forward: Spec
    backward: Spec
    # By role, in place of the spec's operand format. An output is rounded only if it has one.
    quantisers: Mapping[str, Quantiser] = field(default_factory=dict)
    weight_scale: Tensor | None = field(default=None, compare=False)  # from an exported file
    loaded_weight: LoadedWeight | None = field(default=None, compare=False)
    # The roles whose range came from calibration, and may be replaced. A user's own range holds.
    calibrated_roles: frozenset[str] = field(default=frozenset(), compare=False)

    def __post_init__(self) -> None:
        if self.forward.requant:
            for role in _INTEGER_ROLES:
                if role in self.quantisers:
                    checked_for_requant(role, self.quantisers[role])

    def __reduce__(self) -> Reduction:
        quantisers = {
            role: quantiser if callable(quantiser) else str(quantiser)
            for role, quantiser in self.quantisers.items()
        }
        description: dict[str, object] = {
            "forward": str(self.forward),
            "backward": str(self.backward),
            "quantisers": quantisers,
            "calibrated_roles": sorted(self.calibrated_roles),
            "weight_scale": self.weight_scale,
        }
        if self.loaded_weight is not None:
            description["loaded_parts"] = self.loaded_weight.parts
            description["loaded_values"] = self.loaded_weight.values
        return described("precision", **description)

    @staticmethod
    def from_description(
        forward: str,
        backward: str,
        quantisers: Mapping[str, str | TensorFunction],
        calibrated_roles: list[str],
        weight_scale: Tensor | None,
        loaded_parts: dict[str, Tensor] | None = None,
        loaded_values: Tensor | None = None,
    ) -> "Precision":
        """Returns the Precision that a pickle describes."""
        parsed_quantisers = {
            role: quantiser if callable(quantiser) else format_of(quantiser)
            for role, quantiser in quantisers.items()
        }
        loaded_weight = None
        if loaded_parts is not None and loaded_values is not None:
            loaded_weight = LoadedWeight(loaded_parts, loaded_values)
        return Precision(
            parse_spec(forward),
            parse_spec(backward),
            parsed_quantisers,
            weight_scale,
            loaded_weight,
            frozenset(calibrated_roles),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies the tensors and the functions, and shares the formats, with no parsing."""
        duplicate = memo[id(self)] = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    @staticmethod
    def parse(
        spec: object, backward: Spec | Number | None = None, base: "Precision | None" = None
    ) -> "Precision":
        """Returns the arithmetic that a user's text or value stands for.

        Args:
            spec: A spec, a format, the settings of a rule, or a Precision.
            backward: The spec of the backward pass, unless the settings have their own.
            base: What settings with no spec amend, by default float32.

        Raises:
            InputError: A spec, a format or a setting is bad.
        """
        if isinstance(spec, Precision):
            return spec.amended()._with_backward(backward)
        if isinstance(spec, str) and NATIVE_ENTRY.fullmatch(spec.strip().lower()):
            raise InputError(f"{spec} is not simulated, so it can only be an entry of a grid")
        settings = parse_rule(spec)
        quantisers = {role: quantiser_of(settings[role]) for role in ROLES if role in settings}
        if "spec" in settings or base is None:
            forward = spec_of(settings.get("spec", "fp32"))
            precision = Precision(forward, forward, quantisers)._with_backward(backward)
        else:
            precision = base.amended(**quantisers)
        return precision._with_backward(settings.get("backward"))

    def _with_backward(self, backward: Spec | Number | None) -> "Precision":
        """Returns a copy with a user's spec for the backward pass, or itself if there is none."""
        if backward is None:
            return self
        return replace(self, backward=backward_spec(spec_of(backward), self.format("weight")))

    def __str__(self) -> str:
        settings = {"spec": str(self.forward)}
        if self.backward != self.forward:
            settings["backward"] = str(self.backward)
        for role, quantiser in self.quantisers.items():
            settings[role] = str(quantiser)
        return settings_text(settings)

    @cached_property
    def is_float32(self) -> bool:
        """Whether it leaves a layer as it is, in both passes."""
        return self.forward.is_float32 and self.backward.is_float32 and not self.quantisers

    @property
    def hides_overflow(self) -> bool:
        """Whether the backward pass can overflow without leaving an infinity or a NaN."""
        return replace(self.backward.unmixed, operands=self.format("gradient")).hides_overflow

    @property
    def takes_byte_codes(self) -> bool:
        """Whether an image's own bytes can be its input.

        A table multiplier needs its own codes, and `:requant` can take no mean off in float32.
        """
        takes_any_codes = not (self.forward.table or self.forward.requant)
        return self.format("input").has_byte_codes and takes_any_codes

    @cached_property
    def without_requant(self) -> "Precision":
        """The same with its sum scaled in float32, and no output range but the user's own."""
        if not self.forward.requant:
            return self
        quantisers = {**self.quantisers, "input": self.format("input")}
        if "output" in self.calibrated_roles or not self.format("output").calibrated:
            quantisers.pop("output", None)
        return replace(
            self,
            forward=self.forward.without_requant,
            quantisers=quantisers,
            calibrated_roles=self.calibrated_roles - {"output"},
        )

    def format(self, role: str) -> Format:
        """Returns the format that a kernel takes a tensor in: float32, if a function rounds it."""
        if role in self.quantisers:
            quantiser = self.quantisers[role]
        elif role == "gradient":
            quantiser = self.backward.operands.for_gradients()
        elif role == "bias":
            quantiser = self.forward.bias_format
        elif role == "weight":
            quantiser = self.forward.weight_format
        elif role == "output" and self.forward.requant:
            quantiser = self.format("input").with_range(None)
        else:
            quantiser = self.forward.operands
        if self.forward.requant and role in _INTEGER_ROLES:
            return checked_for_requant(role, quantiser)
        return FLOAT32 if callable(quantiser) else quantiser

    def rounded(self, role: str, x: Tensor) -> Tensor:
        """Rounds an operand or a gradient as its role says."""
        quantiser = self.quantisers.get(role) or self.format(role)
        if quantiser == FLOAT32:
            return x
        return apply_quantiser(quantiser, x, by_first_axis=role != "gradient")

    def amended(self, **quantisers: Quantiser) -> "Precision":
        """Returns a copy, as a plain Precision, with other quantisers for the given roles."""
        return Precision(
            self.forward,
            self.backward,
            {**self.quantisers, **quantisers},
            weight_scale=None if "weight" in quantisers else self.weight_scale,
            loaded_weight=None if "weight" in quantisers else self.loaded_weight,
            calibrated_roles=self.calibrated_roles.difference(quantisers),
        )

    def loaded_values(self, device: torch.device) -> Tensor | None:
        """Returns the layer's weight as it came from an export, if it did."""
        return None if self.loaded_weight is None else self.loaded_weight.values_on(device)

    def swapped(self) -> "Precision":
        """Returns a copy with the input's and the weight's quantisers swapped, for `w @ x`."""
        opposite = {"input": "weight", "weight": "input"}
        quantisers: dict[str, Quantiser] = dict(self.quantisers)
        if self.forward.is_mixed:
            quantisers = self.forward.sides | quantisers
        swapped = {opposite.get(role, role): quantiser for role, quantiser in quantisers.items()}
        forward = self.forward
        if self.forward.table:
            forward = forward.with_sides(input=forward.weight_format, weight=forward.operands)
            table = replace(self.forward.table, swapped=not self.forward.table.swapped)
            forward = replace(forward, multiplier=table)
        return Precision(forward, self.backward, swapped)

    def prepare(self, *operands: Any) -> tuple[Any, ...]:
        """Returns a product's input, weight and bias, each put through its role's function, if any.

        A quantiser that is a format is left for the kernel to apply.
        """
        if not self.quantisers:
            return operands
        prepared = []
        for role, operand in zip(_OPERANDS, operands, strict=True):
            quantiser = self.quantisers.get(role)
            if callable(quantiser) and operand is not None:
                prepared.append(quantiser(operand))
            else:
                prepared.append(operand)
        return tuple(prepared)

    def run(
        self,
        op: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *settings: list[int],
        starts: bool = False,
    ) -> Tensor:
        """Runs a product from ops/library.py on operands from `prepare`, and rounds its output.

        With `starts`, the bias is each sum's initial value, and not its last term.
        """
        forward_key, backward_key, stochastic = self._passes
        if starts:
            forward_key = self._starting_pass_key
        seed = draw_seed(stochastic)
        from_export = self.weight_scale, self.loaded_values(weight.device)
        out = op(x, weight, bias, forward_key, backward_key, seed, *settings, *from_export)
        on_gradient = self.quantisers.get("gradient")
        if callable(on_gradient) and out.requires_grad:
            out.register_hook(on_gradient)
        return out if self.forward.requant else self.finish(out)  # which has rounded it already

    def finish(self, out: Tensor) -> Tensor:
        """Rounds a layer's output, if it has a quantiser."""
        quantiser = self.quantisers.get("output")
        return out if quantiser is None else apply_quantiser(quantiser, out, by_first_axis=True)

    @cached_property
    def _passes(self) -> tuple[str, str, bool]:
        """The keys of the forward and backward passes, and whether the first needs a seed."""
        forward_formats = [self.format(role) for role in _OPERANDS]
        # A pass names each tensor's format, so its spec need not name the weights' again.
        spec = self.forward.unmixed
        if spec.table:  # which is read by the signs of the formats that the operands do have
            inputs, weights = self.format("input"), self.format("weight")
            spec.table.reading_for(inputs, weights)
            spec = spec.with_sides(input=inputs, weight=weights)
        output = self.format("output") if spec.requant else self.forward.operands
        forward = Pass(spec, (*forward_formats, output))
        backward_formats = [self.backward.operands] * len(_OPERANDS)
        backward = Pass(
            self.backward.for_gradients.unmixed, (*backward_formats, self.format("gradient"))
        )
        return forward.key, backward.key, forward.stochastic

    @cached_property
    def _starting_pass_key(self) -> str:
        """The key of a forward pass whose bias is the initial value of each sum.

        That value is held as the running sum is, which a matrix unit does in float32.
        """
        forward_key, _, _ = self._passes
        forward = Pass.from_key(forward_key)
        formats = list(forward.formats)
        sum_format = self.forward.accumulator.own_format
        formats[BIAS] = FLOAT32 if sum_format is None or forward.is_scaled else sum_format
        return Pass(forward.spec, tuple(formats), starts=True).key


PLAIN_FLOAT32 = Precision.parse("fp32")
