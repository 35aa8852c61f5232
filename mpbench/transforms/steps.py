"""The built-in transforms, from which each entry of a suite's grid is made.

Their fields are named after the suite's settings, as `eval_spec` is after `--eval-spec`.
`Transform` says what each method is for. A rule gives the layers that match a pattern their own
arithmetic.

A suite is checked before torch is imported, so each transform imports its machinery when applied.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from mpbench.errors import InputError
from mpbench.formats import Format, ScaledFormat, Spec, parse_spec
from mpbench.formats.settings import LayerSettings, OptimizerFormats, settings_text
from mpbench.formats.wage import Wage
from mpbench.transforms.base import Context, Phase, Spelled, TrainingSetup, Transform
from mpbench.transforms.omissions import without_warnings_of_layers
from mpbench.transforms.post_training.names import steps_text

if TYPE_CHECKING:
    from torch import nn

    from mpbench.transforms.fine_tuning import FineTuning

_HALF_BITS = 16


@dataclass(frozen=True)
class Fold(Transform):
    """Folds batch normalisation into the convolutions."""

    def apply(self, model: nn.Module, context: Context) -> nn.Module:
        """Returns a folded copy."""
        from mpbench.transforms.fold import fold_batch_norm

        with without_warnings_of_layers():
            return fold_batch_norm(model, context.example)

    def check_mode(self, mode: str) -> None:
        """Refuses training, which needs the normalisations."""
        if mode == "train":
            raise InputError("--fold-bn is for evaluation, and this suite has --mode train")

    def notes(self, model: nn.Module) -> list[str]:
        """Names the normalisations that are left."""
        from mpbench.transforms.fold import unfolded_norms

        norms = unfolded_norms(model)
        return [f"not folded: {', '.join(norms)}"] if norms else []

    def settings(self) -> Mapping[str, object]:
        """Gives the suite's setting that asks for folding."""
        return {"fold_bn": True}


@dataclass(frozen=True, kw_only=True)
class _Conversion(Transform):
    """Calls `convert`. A subclass gives the `default` arithmetic, for layers with no rule."""

    simulates = True

    backward: Spelled[Spec] | None = None
    layer: Mapping[str, Spelled[LayerSettings]] = field(default_factory=dict)  # rules, by pattern
    ops: tuple[str, ...] = ()  # the kinds of operator to simulate besides products

    @property
    def default(self) -> LayerSettings:
        """The arithmetic of the layers that no rule covers."""
        raise NotImplementedError

    @property
    def rules(self) -> dict[str, LayerSettings]:
        """Each rule's settings by its pattern, in the order that they are tried."""
        return {pattern: rule.value for pattern, rule in self.layer.items()}

    def apply(self, model: nn.Module, context: Context) -> nn.Module:
        """Returns a converted copy."""
        from mpbench.conversion.convert import convert

        backward = self.backward.value if self.backward else None
        return convert(model, self.default, backward, self.rules, self.ops)

    @property
    def operands(self) -> dict[str, Format | None]:
        """The formats of the inputs, weights and outputs of the layers that no rule covers."""
        default = self.default
        sides = default.spec.sides if default.spec else {}
        roles = ("input", "weight", "output")
        return {role: getattr(default, role) or sides.get(role) for role in roles}

    @property
    def is_float32(self) -> bool:
        """Whether every layer's forward pass is left in float32."""
        for settings in (self.default, *self.rules.values()):
            if settings.spec not in (None, parse_spec("fp32")):
                return False
            if settings.input or settings.weight or settings.bias or settings.output:
                return False
        return True

    @property
    def requantises(self) -> bool:
        """Whether some layer has a spec with `:requant`."""
        specs = (settings.spec for settings in (self.default, *self.rules.values()))
        return any(spec and spec.requant for spec in specs)

    @property
    def has_scales_to_calibrate(self) -> bool:
        """Whether some layer's input or output has a scale, and no range of the user's."""
        if self.requantises:
            return True
        activations: list[Format | None] = []
        for settings in (self.default, *self.rules.values()):
            operands = settings.spec.operands if settings.spec else None
            activations += [settings.input or operands, settings.output]
        return any(
            isinstance(target, ScaledFormat) and target.can_calibrate and not target.calibrated
            for target in activations
        )


@dataclass(frozen=True)
class Convert(_Conversion):
    """Makes the model compute in a spec's simulated arithmetic, except where a rule differs."""

    spec: Spelled[Spec]
    # Formats that a recipe gives single tensors, by role, such as "weight" or "output".
    formats: Mapping[str, Spelled[Format]] = field(default_factory=dict)

    @property
    def default(self) -> LayerSettings:
        """The spec, amended by `formats`."""
        formats = {role: target.value for role, target in self.formats.items()}
        return LayerSettings(spec=self.spec.value, backward=None, **formats)

    @property
    def may_refuse_model(self) -> bool:
        """True if there are rules, since they may name layers that a model lacks."""
        return bool(self.layer)

    def notes(self, model: nn.Module) -> list[str]:
        """Counts the layers whose input needs more than rounding, after a fit now or earlier."""
        from mpbench.conversion.adjustments import INPUT_GAIN, INPUT_ROTATION, layers_with

        notes = []
        if layers := layers_with(model, INPUT_GAIN):
            notes.append(f"layers whose input +equalize scales by powers of two: {len(layers)}")
        if layers := layers_with(model, INPUT_ROTATION):
            notes.append(f"layers whose input +equalize rotates (Hadamard): {len(layers)}")
        return notes

    def columns(self) -> Mapping[str, object]:
        """Spells the spec out, with its widths and its rules as typed."""
        rules = [f"{pattern}={rule}" for pattern, rule in self.layer.items()]
        if self.formats:
            rules.append(f"(the rest)={settings_text(self.formats)}")
        operand_bits, sum_bits = self.spec.value.bits
        return {
            **self.spec.value.spelled_out(),
            "backward": str((self.backward or self.spec).value.for_gradients),
            "own_backward": str(self.backward) if self.backward else None,
            "rules": "; ".join(rules),
            "ops": ",".join(["products", *self.ops]),
            "operand_bits": operand_bits,
            "sum_bits": sum_bits,
        }


@dataclass(frozen=True)
class ConvertForEvaluation(_Conversion):
    """Gives a trained model another spec, under the same rules."""

    phase = Phase.AFTER_TRAINING

    eval_spec: Spelled[LayerSettings]

    @property
    def default(self) -> LayerSettings:
        """The spec to evaluate in."""
        return self.eval_spec.value

    def check_mode(self, mode: str) -> None:
        """Refuses a suite that trains nothing."""
        _check_trains("--eval-spec", mode)

    def settings(self) -> Mapping[str, object]:
        """Gives `eval_spec` alone, since the entry's `Convert` already gives the shared rules."""
        return {"eval_spec": self.eval_spec}


@dataclass(frozen=True)
class Calibrate(Transform):
    """Fixes the scales of the activations, and fits each layer with any post-training steps.

    Under the method `dynamic` no scale is fixed.
    """

    phase = Phase.AFTER_TRAINING

    calibration: str
    percentile: float | None = None  # for the method of that name
    steps: tuple[str, ...] = ()  # the post-training steps, as `parse_steps` gives them

    @property
    def method(self) -> str:
        """The method with any percentile, as in "percentile 99.9"."""
        if self.percentile is None:
            return self.calibration
        return f"percentile {self.percentile!r}".removesuffix(".0")

    @property
    def fixes_scales(self) -> bool:
        """True unless the scales are dynamic, and so come from each sample itself."""
        return self.calibration != "dynamic"

    @property
    def needs_calibration_data(self) -> bool:
        """True if scales are fixed, or layers are fitted."""
        return self.fixes_scales or bool(self.steps)

    def is_needed(self, steps: Sequence[Transform]) -> bool:
        """Tells whether layers are to be fitted, or a conversion leaves a scale to fix."""
        if self.steps:
            return True
        conversions = (step for step in steps if isinstance(step, _Conversion))
        return any(step.has_scales_to_calibrate for step in conversions)

    def keeps(self, fine_tuning: FineTuning, model: nn.Module) -> bool:
        """Tells whether a settled model's fine-tuning has already done all that this step asks.

        A suite's default method, mse, takes fixed ranges however they were chosen.
        """
        takes_any_ranges = self.calibration == "mse" and fine_tuning.calibration != "dynamic"
        has_method = takes_any_ranges or self.method == fine_tuning.calibration
        has_steps = set(self.steps) <= set(fine_tuning.steps)
        return has_method and has_steps and fine_tuning.has_formats_of(model)

    def apply(self, model: nn.Module, context: Context) -> nn.Module:
        """Returns a calibrated copy, which has its fine-tuning's ranges if it `keeps` them."""
        from mpbench.conversion.convert import settle
        from mpbench.conversion.copies import copy_of

        if context.fine_tuning:
            settled = copy_of(model)
            settle(settled, [context.example])
            if self.keeps(context.fine_tuning, settled):
                context.fine_tuning.restore_ranges(settled)
                return settled
        return self._calibrated(model, context)

    def _calibrated(self, model: nn.Module, context: Context) -> nn.Module:
        from mpbench.transforms.calibration import calibrate, fit_calibrated
        from mpbench.transforms.calibration_batches import inputs_of_batches
        from mpbench.transforms.model_inputs import measuring
        from mpbench.transforms.post_training.layer_fit import FitSettings

        settings = FitSettings(self.steps, self.calibration, self.percentile or 100)
        batches = context.calibration_batches
        if self.fixes_scales:
            with without_warnings_of_layers():
                model = calibrate(model, batches, settings.method, settings.percentile)
        if not self.steps:
            return model
        with measuring(model):
            inputs = list(inputs_of_batches(model, batches))
        return fit_calibrated(model, inputs, settings, context.working, context.fitting)

    def notes(self, model: nn.Module) -> list[str]:
        """Names the layers that the samples never reached, and those that could not be fitted."""
        from mpbench.transforms.calibration import uncalibrated_layers
        from mpbench.transforms.post_training.fitting import omissions_in_fit

        notes = []
        if self.fixes_scales and (layers := uncalibrated_layers(model)):
            notes.append(f"not calibrated, so with dynamic scales: {', '.join(layers)}")
        omissions = omissions_in_fit(model)
        if omissions.layers:
            notes.append(f"not fitted, so cast directly: {', '.join(omissions.layers)}")
        if omissions.steps:
            notes.append(f"dropped, since the outputs got worse: +{steps_text(omissions.steps)}")
        return notes

    def columns(self) -> Mapping[str, object]:
        """Gives the method, with its percentile."""
        return {"calibration": self.method}


@dataclass(frozen=True)
class NativeHalf(Transform):
    """Casts the model to one of PyTorch's 16-bit types, and simulates nothing."""

    name: str  # as in a grid
    scales_loss: bool  # which a type with float32's range does not need

    def apply(self, model: nn.Module, context: Context) -> nn.Module:
        """Returns a copy in that type."""
        from mpbench.transforms.native import to_native

        return to_native(model, self.name)

    def adapt_training(self, setup: TrainingSetup, model: nn.Module) -> TrainingSetup:
        """Turns the default loss scaling on, which `trainer` does only for simulated models."""
        from mpbench.optim.scaling import INITIAL_SCALE

        if self.scales_loss and setup.init_scale == "auto":
            return replace(setup, init_scale=INITIAL_SCALE)
        return setup

    def columns(self) -> Mapping[str, object]:
        """Names the type as the operands' format."""
        return _whole_model_columns(self.name, _HALF_BITS)


@dataclass(frozen=True)
class TrainWithWage(Transform):
    """Trains with integers alone, by the WAGE method, from weights that it draws itself."""

    simulates = True
    pixel_statistics = (0.5, 0.5)  # so that its inputs lie between -1 and 1

    widths: Wage
    wage_lr: float

    def apply(self, model: nn.Module, context: Context) -> nn.Module:
        """Returns a copy that computes as WAGE does."""
        from mpbench.transforms.wage import convert_to_wage

        return convert_to_wage(model, self.widths)

    def adapt_training(self, setup: TrainingSetup, model: nn.Module) -> TrainingSetup:
        """Gives WAGE's own update and loss, with no loss scale."""
        from mpbench.transforms.wage import WageSGD, squared_error

        return TrainingSetup(WageSGD(model.parameters(), self.widths, self.wage_lr), squared_error)

    def check_mode(self, mode: str) -> None:
        """Refuses a suite that trains nothing."""
        _check_trains("wage", mode)

    def check_weights(self, are_trained: bool) -> None:
        """Refuses trained weights, which it would throw away."""
        if are_trained:
            raise InputError("WAGE starts from weights of its own, and takes no others")

    @property
    def may_refuse_model(self) -> bool:
        """True, since WAGE refuses a model with biases or batch normalisation."""
        return True

    def weight_bytes(self, model: nn.Module) -> int:
        """Gives the weights' size at the width that the forward pass rounds them to."""
        bits = self.widths.weights
        return sum(math.ceil(weight.numel() * bits / 8) for weight in model.parameters())

    def columns(self) -> Mapping[str, object]:
        """Names the widths as the operands' format."""
        return {**_whole_model_columns(str(self.widths), self.widths.weights), "outputs_tie": True}


@dataclass(frozen=True)
class RoundOptimizer(Transform):
    """Holds the optimizer's state in narrow formats."""

    opt_spec: Spelled[OptimizerFormats]

    def adapt_training(self, setup: TrainingSetup, model: nn.Module) -> TrainingSetup:
        """Wraps the optimizer in `OptimMP`."""
        from mpbench.optim import OptimMP

        formats = self.opt_spec.value
        optimizer = OptimMP(
            setup.optimizer,
            weight_quant=formats.weight,
            grad_quant=formats.grad,
            momentum_quant=formats.momentum,
            acc_quant=formats.acc,
        )
        return replace(setup, optimizer=optimizer)

    def check_mode(self, mode: str) -> None:
        """Refuses a suite that trains nothing."""
        _check_trains("--opt-spec", mode)


@dataclass(frozen=True)
class ScaleLoss(Transform):
    """Multiplies the training loss by a scale, so that small gradients do not underflow."""

    loss_scale: str | float  # dynamic, off, or a static scale

    def adapt_training(self, setup: TrainingSetup, model: nn.Module) -> TrainingSetup:
        """Sets the initial loss scale, and whether it adapts to overflows."""
        if isinstance(self.loss_scale, float):
            return replace(setup, init_scale=self.loss_scale)
        if self.loss_scale == "dynamic":
            return replace(setup, init_scale="auto", dynamic_scale=True)
        return setup


def _check_trains(setting: str, mode: str) -> None:
    if mode != "train":
        raise InputError(f"{setting} needs --mode train")


def _whole_model_columns(name: str, bits: int) -> dict[str, object]:
    """Gives the results' columns for a model that has one format throughout, and no spec."""
    return {"operands": name, "backward": name, "ops": "products", "operand_bits": bits}
