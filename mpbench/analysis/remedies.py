"""Tries the remedies that suit a spec's faults, and offers the cheapest that is seen to work."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpbench.analysis.passes import Batch, Observed, decibels
from mpbench.analysis.probe import (
    Probe,
    bit_widths,
    hits,
    pattern_for,
    product_precision,
    routes_of,
)
from mpbench.formats import FLOAT32, FloatFormat, Rounding, Spec, Specials, parse_spec
from mpbench.formats.floats import FLOAT16
from mpbench.formats.scaled import with_scale
from mpbench.formats.settings import settings_text
from mpbench.quant.convert import precisions_in
from mpbench.suite.entries import BASELINE, Entry
from mpbench.train.evaluate import percent

MOST_SAMPLES = 500  # that each remedy is measured on, unless the suite has a limit
_HARMLESS_POINTS, _HARMLESS_DECIBELS = 1, 20
_ENOUGH = 0.9  # of what the best remedy wins back

Layers = list[dict[str, Any]]


@dataclass(frozen=True)
class Remedies:
    probe: Probe
    entry: Entry
    batch: Batch
    clean: Observed

    def find(self, layers: Layers) -> dict[str, Any]:
        """A score is top-1 in percent, or in training the whole gradient's SNR in decibels."""
        group, training = self.probe.group, self.probe.group.training
        count = group.subject.config.limit or MOST_SAMPLES
        inputs = group.images.inputs(group.images.evaluated.sample(count, group.seed))
        narrow = parse_spec(self.entry.spec).bits[0]

        def measure(words: str, entry: Entry) -> dict[str, Any]:
            model = self.probe.model(entry)
            if training:
                scale = (
                    entry.loss_scale
                    if isinstance(entry.loss_scale, float)
                    else self.batch.loss_scale
                )
                gradient = replace(self.batch, loss_scale=scale).run(model).whole_gradient
                value = decibels(gradient, self.clean.whole_gradient)
            else:
                value = percent(hits(self.probe.logits(model, inputs), inputs.labels))
            return {
                "words": words,
                "score": value,
                "flags": _flags(entry),
                **self._cost(model, narrow),
            }

        own = measure("as it is", self.entry)
        goal = _HARMLESS_DECIBELS if training else measure(BASELINE, Entry(BASELINE))["score"]
        found = {
            "score": own["score"],
            "goal": goal,
            "scored_samples": len(self.batch.labels if training else inputs),
        }
        if not layers or own["score"] >= goal - _HARMLESS_POINTS * (not training):
            return found | {"harmless": True, "remedies": [], "remedy": None}
        candidates, tried = list(self._candidates(layers)), []
        with group.display.working("trying remedies", len(candidates)) as advance:
            for words, entry in candidates:
                tried.append(measure(words, entry))
                advance(1)
        return found | {
            "harmless": False,
            "remedies": [own, *tried],
            "remedy": _choose(own, tried, goal, training),
        }

    def _cost(self, model: Any, narrow: int) -> dict[str, float]:
        if not precisions_in(model):
            return {"bits": 2 * FLOAT32.bits, "narrow_macs": 0}
        counted, routes = self.probe.counted(model), routes_of(model)
        own = {name: product_precision(routes, counted, name) for name in counted.layers}
        widths = {name: bit_widths(precision) for name, precision in own.items()}
        if self.probe.group.training:  # two of a step's three products are in the backward pass
            backward = {name: np.array(precision.backward.bits) for name, precision in own.items()}
            widths = {name: tuple((2 * backward[name] + widths[name]) / 3) for name in own}
        shares = {name: layer.macs / max(counted.macs, 1) for name, layer in counted.layers.items()}
        return {
            "bits": sum(share * sum(widths[name]) for name, share in shares.items()),
            "narrow_macs": 100 * sum(s for name, s in shares.items() if widths[name][0] <= narrow),
        }

    def _candidates(self, layers: Layers) -> Iterator[tuple[str, Entry]]:
        entry, spec = self.entry, parse_spec(self.entry.spec)
        harmful = [layer for layer in layers if layer["harm"] >= layers[0]["harm"] / 20]
        whole = [(words, replace(entry, spec=str(new))) for words, new in _other_specs(spec)]
        yield from whole
        if any(layer["part"] == "biases" for layer in harmful):
            yield "biases in float32", replace(entry, formats=entry.formats | {"bias": BASELINE})
        if self.probe.group.training:
            yield from self._for_training(layers)
        wide = "fp16/fp32" if spec.operands.bits < FLOAT16.bits else BASELINE
        wide = BASELINE if self.probe.group.training or layers[0]["cause"] == "overflow" else wide
        named = [layer for layer in layers if layer["name"]]
        bases = [("", entry), *((f", and {w}", e) for w, e in whole if w.startswith("a scale"))]
        for count in (1, 2, 4, 8, 16):
            kept = named[:count]
            if count > len(named) or (count > 1 and 2 * _macs(kept) > _macs(layers)):
                return
            rules = {pattern_for(layer["name"]): wide for layer in kept}
            rules |= {
                pattern: text for pattern, text in entry.layer.items() if pattern not in rules
            }
            what = "the worst layer" if count == 1 else f"the {count} worst layers"
            for more, base in bases if count in (1, 4) else bases[:1]:
                yield f"{what} kept wide{more}", replace(base, layer=rules)

    def _for_training(self, layers: Layers) -> Iterator[tuple[str, Entry]]:
        entry = self.entry
        if ranges := [layer["loss_scales"] for layer in layers if layer["loss_scales"]]:
            scale = 2.0 ** min(
                min(high for _, high in ranges) - 2, max(low for low, _ in ranges) + 4
            )
            yield f"a loss scale of {scale:g}", replace(entry, loss_scale=scale)
        for words, new in _other_specs(parse_spec(entry.backward or entry.spec)):
            yield f"in the backward pass, {words}", replace(entry, backward=str(new))


def _macs(layers: Layers) -> int:
    return sum(layer["macs"] for layer in layers)


def _other_specs(spec: Spec) -> Iterator[tuple[str, Spec]]:
    operands, total = spec.operands, spec.sum
    own_sum = total is not None and not spec.unit
    if isinstance(operands, FloatFormat) and not operands.is_fixed and operands.max_exponent < 64:
        if not spec.unit:
            same = {k: _wider(operands) for k in ("product", "sum") if getattr(spec, k) == operands}
            yield "one more exponent bit", replace(spec, operands=_wider(operands), **same)  # type: ignore[arg-type]
        # A sum of scaled elements needs room for the square of the largest one.
        roomy = total is None or total.max_exponent > 2 * operands.max_exponent + 8
        scaled = replace(spec, operands=with_scale(operands), product=None)
        yield (
            ("a scale for each tensor", scaled)
            if roomy
            else ("a scale and a float32 sum", Spec(with_scale(operands)))
        )
    if total and own_sum and not (spec.chunk or spec.kahan):
        yield "a sum in chunks of 64", replace(spec, chunk=64)
    if total and own_sum and total.bits < FLOAT16.bits and isinstance(operands, FloatFormat):
        yield "exact products and an fp16 sum", replace(spec, product=None, sum=FLOAT16)
    if total and not Spec(operands).is_baseline:
        yield "a float32 sum", Spec(operands)


def _wider(target: FloatFormat) -> FloatFormat:
    rounding = Rounding.EVEN if target.man == 0 else target.rounding
    return replace(
        target,
        exp=target.exp + 1,
        man=max(target.man, 1),
        specials=Specials.IEEE,
        own_bias=None,
        rounding=rounding,
    )


def _choose(
    own: dict[str, Any], tried: list[dict[str, Any]], goal: float, training: bool
) -> dict[str, Any] | None:
    """The cheapest that comes near the best, keeping most MACs narrow if that wins half back."""
    start = max(own["score"], 0)
    gains = [(min(one["score"], goal) - start, one) for one in tried]
    gains = [(gain, one) for gain, one in gains if gain > (3 if training else 0)]
    narrow = [(g, one) for g, one in gains if one["narrow_macs"] > 50 and g >= (goal - start) / 2]
    pool = narrow or gains
    near = [one for gain, one in pool if gain >= _ENOUGH * max(gain for gain, _ in pool)]
    return min(near, key=lambda one: (round(one["bits"], 1), -one["score"]), default=None)


def _flags(entry: Entry) -> str:
    """All that `mpbench run` needs for this arithmetic, beside the model and the data."""
    rules = entry.layer | ({"*": settings_text(entry.formats)} if entry.formats else {})
    words = [
        "--grid",
        entry.spec,
        *(w for p, text in rules.items() for w in ("--layer", f"{p}={text}")),
    ]
    words += ["--backward", entry.backward] if entry.backward else []
    words += ["--ops", ",".join(entry.ops)] if entry.ops else []
    words += ["--fold-bn"] * entry.fold_bn
    words += ["--calibration", entry.calibration] if entry.calibration != "minmax" else []
    static = f"{entry.loss_scale:.17g}" if isinstance(entry.loss_scale, float) else entry.loss_scale
    return shlex.join(words + (["--loss-scale", static] if static != "dynamic" else []))
