"""Proposes changes to an entry's specs, rules and scales, from the faults in its layers.

A fault is a part of a layer with what rounding does to it, such as sums that overflow.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

from mpbench.analysis.causes import PAST_RANGE, Cause, Direction, Fault, Part
from mpbench.analysis.editing import (
    FLOAT32_SPEC,
    Rule,
    amended,
    calibration_of,
    conversion_of,
    rule_for,
    with_backward,
    with_rules,
    with_spec,
    with_steps,
)
from mpbench.analysis.findings import LayerStudy, common_loss_scales
from mpbench.analysis.flags import pattern_for
from mpbench.analysis.spec_changes import other_specs, roles_at_fault, roomier_sums
from mpbench.analysis.table_changes import table_changes, table_is_at_fault
from mpbench.analysis.wider_integers import wider_integers
from mpbench.formats import FLOAT32, Spec
from mpbench.formats.float_format import FLOAT16
from mpbench.formats.settings import LayerSettings
from mpbench.suite.entries import Entry
from mpbench.transforms.base import Spelled, spelled
from mpbench.transforms.post_training.names import STEPS
from mpbench.transforms.steps import ScaleLoss

_HARMFUL = 1 / 20  # a layer's faults count if it does this share of the worst layer's harm
_COUNTS_OF_WORST = (1, 2, 4, 8, 16)
_COUNTS_COMBINED = (1, 4)  # those that are also tried with scales, and with post-training steps
_FLOAT16_OPERANDS = Spelled(Spec(FLOAT16), "fp16/fp32")
_FLOAT32_BIAS = Spelled(LayerSettings(bias=FLOAT32), "bias=fp32")


@dataclass(frozen=True)
class Candidate:
    """A remedy that has yet to be measured."""

    words: str  # what it changes, for the table of remedies
    entry: Entry
    meets_cause: bool = False  # whether it widens sums that left their range in the worst layer
    suits_steps: bool = True  # whether it is worth a fit, to try it with post-training steps

    @property
    def needs_fit(self) -> bool:
        """Whether it has post-training steps, which take far longer than a direct cast."""
        return bool(self.entry.post_training_steps)


def candidates_for(entry: Entry, layers: list[LayerStudy], training: bool) -> list[Candidate]:
    """Lists the remedies that are worth measuring. `layers` starts with the worst."""
    harmful = [layer for layer in layers if layer.harm >= _HARMFUL * layers[0].harm]
    faults = {Fault(layer.part.in_pass(Direction.FORWARD), layer.cause) for layer in harmful}
    candidates = list(_with_room_for_sums(entry, layers))
    with_scales = []
    spec = conversion_of(entry).spec
    for change in (*table_changes(spec.value, faults), *other_specs(spec, faults)):
        candidate = Candidate(change.words, with_spec(entry, change.spec))
        candidates.append(candidate)
        if change.adds_scale:
            with_scales.append(candidate)
    for change in wider_integers(spec.value, faults):
        candidates.append(Candidate(change.words, with_spec(entry, change.spec)))
    if any(fault.part is Part.BIASES for fault in faults):
        candidates.append(Candidate("biases in float32", _with_float32_biases(entry)))
    if Fault(Part.INPUTS, Cause.SATURATION) in faults and _has_fixed_scales(entry):
        dynamic = replace(calibration_of(entry), calibration="dynamic", percentile=None)
        words = "a scale for each sample, with no calibrated range"
        candidates.append(Candidate(words, entry.replacing(dynamic)))
    if training:
        candidates += _for_training(entry, layers, faults)
    if table_is_at_fault(spec.value, faults):
        exact_products = rule_for(spelled(spec.value.with_exact_products))
        candidates += _with_worst_layers(entry, layers, exact_products, "on exact products")
    if not table_is_at_fault(spec.value, faults) or roles_at_fault(faults):
        wide = _wide_spec(spec.value, layers[0], training)
        words = "kept in fp32" if wide is FLOAT32_SPEC else "kept in fp16"
        candidates += _with_worst_layers(entry, layers, rule_for(wide), words, with_scales)
    candidates = _without_repeats(candidates)
    return candidates if training else _with_and_without_steps(entry, candidates, layers[0], faults)


def _without_repeats(candidates: list[Candidate]) -> list[Candidate]:
    """Keeps the first of those with the same arithmetic, which two faults may both suggest."""
    kept: list[Candidate] = []
    for candidate in candidates:
        if all(candidate.entry != other.entry for other in kept):
            kept.append(candidate)
    return kept


def _with_and_without_steps(
    entry: Entry, candidates: list[Candidate], worst: LayerStudy, faults: Set[Fault]
) -> list[Candidate]:
    """Adds the direct cast of an entry that has steps, and `+ptq` to one that lacks any of them."""
    if entry.post_training_steps:
        candidates = [_keeping_steps(candidate) for candidate in candidates]
        candidates.insert(0, cast_directly(Candidate("as it is", entry)))
    steps_may_help = roles_at_fault(faults) or table_is_at_fault(
        conversion_of(entry).spec.value, faults
    )
    if steps_may_help and entry.post_training_steps != STEPS:
        return [*candidates, *_with_post_training(entry, candidates, worst)]
    return candidates


def cast_directly(candidate: Candidate) -> Candidate:
    """Returns the candidate with no post-training steps, so that it takes no fit."""
    words = f"{candidate.words}, but cast directly"
    return replace(candidate, words=words, entry=with_steps(candidate.entry, ()))


def _keeping_steps(candidate: Candidate) -> Candidate:
    """Leaves a candidate its entry's steps only if it is worth a fit."""
    return candidate if candidate.suits_steps else cast_directly(candidate)


def _has_fixed_scales(entry: Entry) -> bool:
    return calibration_of(entry).fixes_scales and conversion_of(entry).has_scales_to_calibrate


def _with_post_training(
    entry: Entry, others: list[Candidate], worst: LayerStudy
) -> Iterator[Candidate]:
    """Yields `+ptq`. A direct cast also gets one quick step, and `+ptq` after other remedies."""
    yield Candidate("the post-training steps, +ptq", with_steps(entry, STEPS))
    if entry.post_training_steps:
        return
    if worst.part is Part.INPUTS:
        yield Candidate("equalisation alone, +equalize", with_steps(entry, ("equalize",)))
    elif worst.part is Part.WEIGHTS or (
        worst.part is Part.PRODUCTS and conversion_of(entry).spec.value.table
    ):
        yield Candidate("bias correction alone, +bias", with_steps(entry, ("bias",)))
    for other in others:
        if other.suits_steps:
            yield replace(
                other, words=f"{other.words}, and +ptq", entry=with_steps(other.entry, STEPS)
            )


def _with_float32_biases(entry: Entry) -> Entry:
    rules = {}
    for pattern, rule in conversion_of(entry).layer.items():
        is_float32 = rule == rule_for(FLOAT32_SPEC)
        rules[pattern] = rule if is_float32 else amended(rule, _FLOAT32_BIAS)
    rules.setdefault("*", _FLOAT32_BIAS)
    return with_rules(entry, rules)


def _with_room_for_sums(entry: Entry, layers: list[LayerStudy]) -> Iterator[Candidate]:
    """Yields sum formats that hold the largest sums that were seen, in both passes."""
    conversion, worst = conversion_of(entry), layers[0]
    forward_excess = max(layer.excess.get(Part.SUMS, 0) for layer in layers)
    backward_excess = max(layer.excess.get(Part.GRADIENT_SUMS, 0) for layer in layers)
    is_in_sums = worst.part.in_pass(Direction.FORWARD) in (Part.SUMS, Part.PRODUCTS)
    meets_cause = is_in_sums and worst.cause in PAST_RANGE

    for_backward = []
    if conversion.backward is None:  # so one spec must hold the sums of both passes
        forward_excess = max(forward_excess, backward_excess)
    elif backward_excess:
        for change in roomier_sums(conversion.backward, backward_excess):
            words = f"in the backward pass, {change.words}"
            for_backward.append(Candidate(words, with_backward(entry, change.spec), meets_cause))
    yield from for_backward

    if not forward_excess:
        return
    for change in roomier_sums(conversion.spec, forward_excess):
        if for_backward:
            words = f"{change.words}, and room in the backward pass"
            yield Candidate(words, with_spec(for_backward[0].entry, change.spec), meets_cause)
        else:
            yield Candidate(change.words, with_spec(entry, change.spec), meets_cause)


def _for_training(
    entry: Entry, layers: list[LayerStudy], faults: Set[Fault]
) -> Iterator[Candidate]:
    """Yields a static loss scale, and other specs for the backward pass alone."""
    if loss_scales := common_loss_scales(layers):
        least, greatest = loss_scales
        scale = 2.0 ** min(greatest - 2, least + 4)  # inside both limits, if there is room
        yield Candidate(f"a loss scale of {scale:g}", entry.replacing(ScaleLoss(scale)))
    conversion = conversion_of(entry)
    backward = conversion.backward or conversion.spec
    # The weights' format is the forward pass's to choose, and only that pass looks products up.
    if backward.value.is_mixed or backward.value.table:
        backward = spelled(backward.value.for_gradients.unmixed)
    for change in (*table_changes(backward.value, faults), *other_specs(backward, faults)):
        if change.spec.value.is_mixed:
            continue
        yield Candidate(f"in the backward pass, {change.words}", with_backward(entry, change.spec))


def _with_worst_layers(
    entry: Entry,
    layers: list[LayerStudy],
    worst_rule: Rule,
    rule_words: str,
    with_scales: Sequence[Candidate] = (),
) -> Iterator[Candidate]:
    """Yields the entry with a rule for more and more of the worst layers, up to half of the MACs.

    Some of those are also tried together with each candidate in `with_scales`.
    """
    conversion = conversion_of(entry)
    named = [layer for layer in layers if layer.name]  # no rule names the model's own forward
    for count in _COUNTS_OF_WORST:
        worst_layers = named[:count]
        if count > len(named) or (count > 1 and 2 * _macs(worst_layers) > _macs(layers)):
            return
        rules = {pattern_for(layer.name): worst_rule for layer in worst_layers}
        for pattern, rule in conversion.layer.items():
            rules.setdefault(pattern, rule)
        words = "the worst layer" if count == 1 else f"the {count} worst layers"
        words += f" {rule_words}"
        if any(not layer.name for layer in layers[:count]):
            words += ", besides the model's own forward"
        yield Candidate(words, with_rules(entry, rules), suits_steps=count in _COUNTS_COMBINED)
        if count in _COUNTS_COMBINED:
            for scaled in with_scales:
                yield Candidate(f"{words}, and {scaled.words}", with_rules(scaled.entry, rules))


def _wide_spec(spec: Spec, worst: LayerStudy, training: bool) -> Spelled[Spec]:
    """Gives fp16 operands where they are wider and likely to have the range, or else float32."""
    widest_bits = max(side.bits for side in spec.sides.values())
    if training or widest_bits >= FLOAT16.bits or worst.cause is Cause.OVERFLOW:
        return FLOAT32_SPEC
    return _FLOAT16_OPERANDS


def _macs(layers: list[LayerStudy]) -> int:
    return sum(layer.macs for layer in layers)
