"""A grid's entries, each a list of steps from the model under test to the one that is scored.

A step is a `Transform`, such as folding, converting or calibrating. The baseline is the `fp32`
entry, and a recipe is an entry that the suite's file defines and names.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from mpbench.errors import InputError, nearest
from mpbench.files import Json
from mpbench.formats import Spec, expand_grid, parse_format, parse_spec
from mpbench.formats.mixed import backward_spec
from mpbench.formats.native import NATIVE_TYPES
from mpbench.formats.parse import MAX_GRID_SIZE
from mpbench.formats.settings import ROLES, LayerSettings, OptimizerFormats
from mpbench.formats.wage import parse_wage
from mpbench.suite.columns import BASELINE, ArithmeticColumns
from mpbench.suite.keys import ENTRY_KEYS, Config, Recipe
from mpbench.transforms.base import (
    Context,
    Phase,
    Spelled,
    Transform,
    find_transform,
    registered_name,
    spelled,
)
from mpbench.transforms.post_training.names import STEP_NAMES, parse_steps, steps_text
from mpbench.transforms.steps import (
    Calibrate,
    Convert,
    ConvertForEvaluation,
    Fold,
    NativeHalf,
    RoundOptimizer,
    ScaleLoss,
    TrainWithWage,
)

if TYPE_CHECKING:
    from torch import nn

Step = TypeVar("Step", bound=Transform)
Value = TypeVar("Value")

_BEFORE_STEP = re.compile(r"\+(?=[a-z])")  # and not the + of range0..1e+2
# The formats whose names no recipe may take. Never add to them: users' recipes may already have a
# newer format's name, and then win over it.
_RESERVED_FORMATS = re.compile(
    r"fp32|tf32|fp16|bf16|e[0-9-]+m[0-9-]+|e4m3fn|e3m2fn|e2m[13]fn|e4m3fnuz|e5m2fnuz|binary8p[1-7]"
    r"|fixed[0-9]+\.[0-9]+|(int|uint|bfp)([2-9]|1[0-6])|uint[48]row|fp8-hybrid|mxint8|mxfp4"
    r"|mxfp8_(e4m3|e5m2)|mxfp6_(e3m2|e2m3)|nvfp4"
)
_ARITHMETIC_COLUMNS = frozenset(column.name for column in fields(ArithmeticColumns))


@dataclass(frozen=True)
class Entry:
    """One entry of a grid. The baseline has no steps."""

    label: str  # as typed
    steps: tuple[Transform, ...] = ()

    @cached_property
    def needed_steps(self) -> list[Transform]:
        """The steps that have something to do. Calibration has nothing if no format is scaled."""
        return [step for step in self.steps if step.is_needed(self.steps)]

    @property
    def calibrates(self) -> bool:
        """Whether a step needs calibration samples, which are kept apart from the scored ones."""
        return any(step.needs_calibration_data for step in self.needed_steps)

    @property
    def post_training_steps(self) -> tuple[str, ...]:
        """The steps that fit its layers, such as "gptq". A direct cast has none."""
        calibrations = (step for step in self.steps if isinstance(step, Calibrate))
        return tuple(name for calibration in calibrations for name in calibration.steps)

    @property
    def has_scales(self) -> bool:
        """Whether some layer has a scale that calibration could fix."""
        conversions = (self.find(Convert), self.find(ConvertForEvaluation))
        return any(step.has_scales_to_calibrate for step in conversions if step)

    @property
    def start_of_fine_tuning(self) -> Calibrate | None:
        """The calibration that comes before fine-tuning, if the entry has a spec.

        Post-training steps are for the formats that are evaluated. If `--eval-spec` has other
        operands than those that train, the steps wait until after training.
        """
        calibration = self.find(Calibrate)
        trained = self.find(Convert)
        evaluated = self.find(ConvertForEvaluation)
        if calibration and trained and evaluated and evaluated.operands != trained.operands:
            return replace(calibration, steps=())
        return calibration

    def find(self, step_class: type[Step]) -> Step | None:
        """Returns the entry's step of this class, if it has one."""
        return next((step for step in self.steps if isinstance(step, step_class)), None)

    def replacing(self, new: Transform) -> Entry:
        """Returns the entry with `new` in place of its step of the same class."""
        steps = tuple(new if type(step) is type(new) else step for step in self.steps)
        return replace(self, steps=steps)

    def apply(self, phase: Phase, model: nn.Module, context: Context) -> nn.Module:
        """Returns the model after the steps of one phase: before training, or after it."""
        for step in self.needed_steps:
            if step.phase is phase:
                model = step.apply(model, context)
                if model is None:
                    raise InputError(f"{type(step).__name__}.apply must return the model")
        return model

    def notes(self, model: nn.Module) -> list[str]:
        """Says what the steps had to leave undone in the finished model."""
        notes = []
        for step in self.needed_steps:
            step_notes = step.notes(model)
            notes += [step_notes] if isinstance(step_notes, str) else step_notes
        return notes

    @cached_property
    def key(self) -> list[Json]:
        """The entry's part of a record's key, alike for entries that compute the same."""
        # Users' classes may share a name, so the name that each was registered under counts too.
        return [[registered_name(step), step.key()] for step in self.needed_steps]

    @cached_property
    def columns(self) -> ArithmeticColumns:
        """The entry's part of a row of the results."""
        values: dict[str, object] = {}
        for step in self.needed_steps:
            for name, value in step.columns().items():
                if name in _ARITHMETIC_COLUMNS:
                    values[name] = value
        return ArithmeticColumns(**values)  # type: ignore[arg-type]


def entries_of(config: Config) -> list[Entry]:
    """Lists a suite's entries: the baseline, which no setting touches, and then the grid."""
    entries = {BASELINE: Entry(BASELINE)}
    for text in config.grid:
        for entry in _entries_named(text, config):
            entries.setdefault(entry.label, entry)
        if len(entries) > MAX_GRID_SIZE + 1:
            raise InputError(f"the grid has more than {MAX_GRID_SIZE} specs")
    return list(entries.values())


def check_recipe_name(name: str, taken: Collection[str] = ()) -> None:
    """Raises InputError unless a recipe may have this name. `taken` has the suite's own formats."""
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise InputError("a recipe's name has only letters, digits and . _ + -")
    is_reserved = _RESERVED_FORMATS.fullmatch(name) and _is_spec(name)
    if is_reserved or name in ("wage", *NATIVE_TYPES, *taken):
        raise InputError("a recipe cannot have the name of a format")


def _is_spec(text: str) -> bool:
    try:
        expand_grid([text])
    except InputError:
        return False
    return True


def _entries_named(text: str, config: Config) -> Iterator[Entry]:
    """Reads one item of a grid: a recipe, a spec or a range of them, and then any `+step`.

    `e5m2-4+prune` gives the entries `e5m2+prune`, `e5m3+prune` and `e5m4+prune`, where `prune` is a
    transform that a plugin registered. Post-training steps, such as `+ptq`, become a setting of the
    entry's `Calibrate`.
    """
    name, step_names = _split_steps(text.lower(), config)
    post_training = parse_steps([step for step in step_names if step in STEP_NAMES])
    added_steps = [find_transform(step) for step in step_names if step not in STEP_NAMES]
    for label, steps in _built_in_steps(name, post_training, config):
        yield Entry("+".join([label, *step_names]), (*steps, *added_steps))


def _split_steps(text: str, config: Config) -> tuple[str, list[str]]:
    """Splits an item of a grid into a name and its steps. A recipe's name may hold a plus sign."""
    parts = _BEFORE_STEP.split(text)
    for count in range(len(parts), 1, -1):
        name = "+".join(parts[:count])
        if name in config.recipes:
            return name, parts[count:]
    return parts[0], parts[1:]


def _built_in_steps(
    name: str, post_training: tuple[str, ...], config: Config
) -> Iterator[tuple[str, list[Transform]]]:
    """Gives the label and the steps of each entry that a name stands for."""
    if name in config.recipes:
        yield name, _simulation_steps(config.recipes[name], post_training, config)
    elif post_training and (name in NATIVE_TYPES or parse_wage(name)):
        cause = "is PyTorch's own type" if name in NATIVE_TYPES else "trains its own weights"
        raise InputError(
            f"+{steps_text(post_training)} fits layers that are simulated in a spec, and {name} "
            f"{cause}"
        )
    elif name in NATIVE_TYPES:
        native = NativeHalf(name, scales_loss=NATIVE_TYPES[name] == "float16")
        yield name, [*_opening_steps(config), native]
    elif widths := parse_wage(name):
        yield name, [TrainWithWage(widths, config.wage_lr)]
    else:
        for spec in _specs_in(name, config):
            yield spec, _simulation_steps(Recipe(spec=spec), post_training, config)


def _specs_in(text: str, config: Config) -> list[str]:
    """Expands a spec or a range of specs. The error for a misspelt recipe suggests its name."""
    try:
        return expand_grid([text])
    except InputError:
        if hint := nearest(text, [*config.recipes, "wage", *NATIVE_TYPES], cutoff=0.7):
            raise InputError(f"there is no format or recipe {text!r}{hint}") from None
        raise


def _opening_steps(config: Config) -> list[Transform]:
    """Lists the steps that come before conversion: any loss scaling, and any folding."""
    steps: list[Transform] = []
    if config.mode == "train":
        steps.append(ScaleLoss(config.loss_scale))
    if config.fold_bn:
        steps.append(Fold())
    return steps


def _simulation_steps(
    recipe: Recipe, post_training: tuple[str, ...], suite: Config
) -> list[Transform]:
    """Lists the steps that simulate a recipe. A plain spec is a recipe with no settings."""
    config = _with_recipe(suite, recipe)
    formats = {role: getattr(recipe, role) for role in ROLES if getattr(recipe, role)}
    conversion = Convert(
        _parsed(parse_spec, recipe.spec),
        {role: _parsed(parse_format, text) for role, text in formats.items()},
        backward=_backward(config.backward, recipe) if config.backward else None,
        layer={name: _parsed(LayerSettings.parse, text) for name, text in config.layer.items()},
        ops=tuple(config.ops),
    )
    if conversion.requantises and config.mode == "eval":  # or every normalisation stays in float32
        config = config.model_copy(update={"fold_bn": True})
    steps = [*_opening_steps(config), conversion]
    if config.opt_spec:
        steps.append(RoundOptimizer(_parsed(OptimizerFormats.parse, config.opt_spec)))
    evaluated: Convert | ConvertForEvaluation = conversion
    if config.eval_spec:
        evaluated = ConvertForEvaluation(
            _parsed(LayerSettings.parse, config.eval_spec),
            backward=conversion.backward,
            layer=conversion.layer,
            ops=conversion.ops,
        )
        steps.append(evaluated)
    post_training = parse_steps([*recipe.steps, *post_training])
    if post_training and evaluated.is_float32 and config.eval_spec:
        raise InputError(
            f"+{steps_text(post_training)} fits the spec that is evaluated, and --eval-spec fp32 "
            "rounds nothing"
        )
    if post_training and evaluated.is_float32:
        raise InputError(
            f"+{steps_text(post_training)} makes up for rounding, and fp32 with no rules rounds "
            "nothing; put it after a narrower spec, as in int8+ptq"
        )
    percentile = config.percentile if config.calibration == "percentile" else None
    return [*steps, Calibrate(config.calibration, percentile, post_training)]


def _backward(text: str, recipe: Recipe) -> Spelled[Spec]:
    """Reads the backward pass's spec, which can name no other format for the recipe's weights."""
    backward = _parsed(parse_spec, text)
    if not backward.value.is_mixed:
        return backward
    weights = parse_spec(recipe.weight or recipe.spec).weight_format
    return spelled(backward_spec(backward.value, weights))


def _with_recipe(suite: Config, recipe: Recipe) -> Config:
    """Returns the suite's config under a recipe, whose settings win and whose rules come first."""
    settings = {key: getattr(recipe, key) for key in ENTRY_KEYS if key in recipe.model_fields_set}
    if not settings:
        return suite
    suite_rules = {name: rule for name, rule in suite.layer.items() if name not in recipe.layer}
    return suite.model_copy(update=settings | {"layer": recipe.layer | suite_rules})


def _parsed(parse: Callable[[str], Value], text: str) -> Spelled[Value]:
    return Spelled(parse(text), text)
