"""Changes the sums of a grid's entry: int32 where it has none, and then a width for each layer."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from mpbench.analysis.editing import (
    Rule,
    amended,
    conversion_of,
    rule_for,
    with_rules,
    with_spec,
    without_formats,
)
from mpbench.analysis.flags import pattern_for
from mpbench.analysis.sum_widths import why_not_sized, with_sum_width
from mpbench.conversion.audit import Audit
from mpbench.conversion.patterns import OP_PREFIX
from mpbench.conversion.routing import ROUTE
from mpbench.conversion.rules import Rules
from mpbench.errors import InputError
from mpbench.formats import Spec, parse_spec
from mpbench.formats.settings import PRODUCT_KINDS, LayerSettings
from mpbench.ops.precision import PLAIN_FLOAT32, Precision
from mpbench.suite.entries import Entry
from mpbench.transforms.base import Spelled, spelled
from mpbench.transforms.steps import Convert

# The width of each layer's sums, by its name and the kind of product. None asks for the widest.
Widths = Mapping[tuple[str, str], int | None]


def with_sums_to_size(entry: Entry) -> Entry:
    """Returns the entry with an int32 sum wherever PyTorch would add integer operands.

    Raises:
        InputError: None of its specs has a sum that can be sized.
    """
    if not entry.find(Convert):
        raise InputError(f"{entry.label} has no spec, and so no accumulator to size")
    entry = without_formats(entry)
    conversion = conversion_of(entry)
    own_spec = conversion.spec
    default = _with_int32(own_spec, LayerSettings())
    rules = {}
    for pattern, rule in conversion.layer.items():
        settings = rule.value
        spec = _with_int32(spelled(settings.spec) if settings.spec else own_spec, settings)
        is_unchanged = spec.value == (settings.spec or default.value)
        rules[pattern] = rule if is_unchanged else amended(rule, rule_for(spec))
    specs = [default.value, *(rule.value.spec for rule in rules.values())]
    if all(why_not_sized(spec) for spec in specs if spec):
        raise InputError(
            f"{entry.label} has no accumulator to size: {why_not_sized(default.value)}; give it a "
            "sum in an integer, fixed-point or float format, as in int8/int32 or e4m3fn/fp16"
        )
    return with_rules(with_spec(entry, default), rules)


def _with_int32(spec: Spelled[Spec], settings: LayerSettings) -> Spelled[Spec]:
    """Gives a spec with no sum an int32 one, if its factors under a rule have integer codes."""
    factors = [target for target in (settings.input, settings.weight) if target]
    has_codes = all(target.element.has_integer_codes for target in factors)
    if spec.value.sum is not None or not has_codes:
        return spec
    text = f"{spec.text.removesuffix('/fp32')}/int32"
    try:
        return Spelled(parse_spec(text), text)
    except InputError:  # its operands have no integer codes
        return spec


def with_widths(entry: Entry, converted: nn.Module, counted: Audit, widths: Widths) -> Entry:
    """Returns the entry with a rule for each layer's products, which changes only their sum.

    Args:
        entry: An entry from `with_sums_to_size`.
        converted: The model in that entry's arithmetic, before any calibration.
        counted: The operators that each of its layers runs.
        widths: The layers to change.
    """
    operators = [(name, kind) for name, layer in counted.layers.items() for kind in layer.kinds]
    operators = list(dict.fromkeys([*operators, *widths]))
    products = [(name, kind) for name, kind in operators if kind in PRODUCT_KINDS]

    def precedence(product: tuple[str, str]) -> tuple[int, int]:
        """A rule covers the layers inside its own, and any that a `?` in it happens to match."""
        name, _ = product
        depth = len(name.split(".")) if name else 0
        return -depth, pattern_for(name).count("?")

    rules: dict[str, Rule] = {}
    for name, kind in sorted(products, key=precedence):
        layer = converted.get_submodule(name)
        precision = getattr(layer, ROUTE).precisions.get(kind, PLAIN_FLOAT32)
        forward = precision.forward
        if (name, kind) in widths:
            forward = with_sum_width(forward, widths[name, kind])
        parts = [pattern_for(name)] if name else []
        has_other_kinds = any(other != kind for owner, other in operators if owner == name)
        if not name or has_other_kinds or any(layer.children()):
            parts.append(OP_PREFIX + kind)
        rules.setdefault("&".join(parts), _rule(precision, forward))

    conversion = conversion_of(entry)
    backward = conversion.backward.value if conversion.backward else None
    multiplying = [name for name, _ in products]
    # The entry's own rules stay if they still have an effect, as on a normalisation.
    for pattern, rule in conversion.layer.items():
        extended = rules | {pattern: rules.get(pattern, rule)}
        settings = {each: extended[each].value for each in extended}
        parsed = Rules.parse(conversion.default, backward, settings, conversion.ops)
        if parsed.describe_idle_rule(converted, multiplying, operators) is None:
            rules = extended
    return with_rules(entry, rules)


def _rule(precision: Precision, forward: Spec) -> Rule:
    """Returns the rule that gives a layer its arithmetic, with another forward spec."""
    backward = forward if precision.backward == precision.forward else precision.backward
    text = str(replace(precision, forward=forward, backward=backward))
    return Spelled(LayerSettings.parse(text), text)
