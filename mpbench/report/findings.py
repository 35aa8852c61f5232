"""Findings as tables and sentences, for the terminal, Markdown and the page."""

import math
from dataclasses import dataclass

from mpbench.analysis.causes import Cause
from mpbench.analysis.findings import (
    MOST_DECIBELS,
    AccumulatorFinding,
    ExplainFinding,
    Finding,
    LayerStudy,
    LossScales,
    Point,
    SearchFinding,
    common_loss_scales,
)
from mpbench.report.accumulators import accumulator_blocks
from mpbench.report.definitions import definitions_of
from mpbench.report.sections import Section
from mpbench.report.terminal import Grid, Legend, cost_text
from mpbench.tasks.statistics import SIGNIFICANCE

_CAUSES = {
    Cause.OVERFLOW: "its {part} overflow",
    Cause.SATURATION: "its {part} saturate: they are held at the end of their range",
    Cause.WRAPPING: "its {part} wrap around: they pass the end of their range",
    Cause.UNDERFLOW: "its {part} underflow: they are too small for the format",
    Cause.SWAMPING: "its {part} are swamped: a large running sum swallows the terms that follow",
    Cause.PRECISION: "its {part} are rounded too coarsely",
    Cause.APPROXIMATION: "its {part} are inexact: they come from an approximate multiplier",
    Cause.UNMEASURED: "the noise comes from its {part}, for a reason that was not measured",
    Cause.NONE: "no rounding error was measured in it",
}
_CAUSE_MEANINGS = {
    Cause.OVERFLOW: "Values pass the format's range, and become infinite or NaN.",
    Cause.SATURATION: "Values pass the format's range, and are held at its end.",
    Cause.WRAPPING: "An integer sum passes its range, and wraps around.",
    Cause.UNDERFLOW: "Values are too small for the format.",
    Cause.SWAMPING: "A large running sum swallows the terms that follow.",
    Cause.PRECISION: "Values fit the range, but the format's steps are too coarse.",
    Cause.APPROXIMATION: "The multiplier's products are not exact.",
    Cause.UNMEASURED: "There is noise, but its cause was not found.",
    Cause.NONE: "The layer made no rounding error.",
}
# By a word in the name of a share, such as "weights vanish".
_LOSS_MEANINGS = {
    "overflow": "Said of values past the format's range, even if they saturate.",
    "vanish": "Said of non-zero values that become zero.",
    "swallowed": "Said of non-zero terms that leave the running sum as it was.",
}


@dataclass(frozen=True)
class Flags:
    """Flags for the reader to paste into a command."""

    text: str


Block = Grid | Flags | str  # a string is a paragraph


def blocks_of(finding: Finding, most_layers: int | None = None) -> list[Block]:
    """Returns a finding's tables, paragraphs and flags, with `explain`'s `most_layers` worst."""
    blocks: list[Block] = []
    if origin := finding.origin:
        blocks.append(
            f"Made on {origin.dataset} (samples {origin.sample_id}) and weights "
            f"{origin.weights_id}, with {origin.flags}"
        )
    if isinstance(finding, SearchFinding):
        return blocks + _front(finding) + [_conclusion(finding)]
    if isinstance(finding, AccumulatorFinding):
        return [*blocks, *accumulator_blocks(finding)]
    layers = finding.layers[:most_layers]
    if not layers:
        return [*blocks, "No layer is simulated."]
    blocks += _ranking(finding, layers)
    if finding.training:
        blocks += _gradients(finding, layers)
    return blocks + _lost_values(finding, layers) + _verdict(finding)


def heading_of(finding: Finding) -> str:
    """Names a finding among the others of a report."""
    return f"{finding.kind.title()}: {finding.title}"


def mismatch(finding: Finding, sections: list[Section]) -> str | None:
    """Warns of a finding that may not share its data and weights with any row of the results.

    It returns the warning's text, or None if there is nothing to warn of.
    """
    origin = finding.origin
    if origin is None:
        return (
            "Its data and weights are unknown: an older mpbench made it. Run it again to be sure."
        )
    rows = [row for section in sections for row in section.rows]
    if not rows:
        return None
    same_samples = [row for row in rows if row.cell.sample_id == origin.sample_id]
    if not same_samples:
        return "It was made on other data or samples than the results above."
    if all(row.weights_id != origin.weights_id for row in same_samples):
        return "It was made on other weights than the results above."
    return None


def layer_name(layer: LayerStudy) -> str:
    """Names a layer, or the model's own `forward`."""
    return layer.name or "(model)"


def point_name(point: Point) -> str:
    """Names a uniform choice by its spec, and a mixture by its number of layers in each."""
    if point.uniform:
        return next(iter(point.layers))
    return ", ".join(f"{count} {spec}" for spec, count in point.layers.items())


def _ranking(finding: ExplainFinding, layers: list[LayerStudy]) -> list[Block]:
    rows = [
        [
            layer_name(layer),
            f"{layer.part}: {layer.cause}",
            f"{layer.harm:.3g}",
            _snr_text(layer.snr_alone),
            _snr_text(layer.snr_so_far),
        ]
        for layer in layers
    ]
    harm = "the error in the whole gradient" if finding.training else finding.terms.divergence
    headings = ["layer", "most noise from", "harm", "SNR alone", "SNR so far"]
    meanings = definitions_of(headings)
    meanings["harm"] = f"With only this layer simulated, {harm}."
    meanings |= {str(layer.cause): _CAUSE_MEANINGS[layer.cause] for layer in layers}
    return [
        Grid(headings, rows, labels=2),
        Legend.of(meanings),
        f"The {len(layers)} worst of {len(finding.layers)} layers, on {finding.samples} samples.",
    ]


def _snr_text(decibels: float | None) -> str:
    if decibels is None:
        return ""
    if decibels >= MOST_DECIBELS:
        return "exact"
    if decibels <= -MOST_DECIBELS:
        return "-inf"
    return f"{decibels:.1f}"


def _gradients(finding: ExplainFinding, layers: list[LayerStudy]) -> list[Block]:
    rows = [
        [
            layer_name(layer),
            _scales_text(layer.loss_scales),
            _snr_text(layer.gradient_snr_alone),
            _snr_text(layer.gradient_snr_so_far),
        ]
        for layer in layers
    ]
    caption = f"At a loss scale of {finding.loss_scale:g}."
    if scales := common_loss_scales(finding.layers):
        caption += f" Scales that fit all: {_scales_text(scales)}."
    headings = ["layer", "loss scales that fit", "gradient SNR alone", "gradient SNR so far"]
    return [Grid(headings, rows, labels=2), Legend.of(definitions_of(headings)), caption]


def _scales_text(scales: LossScales | None) -> str:
    if scales is None:
        return ""
    low, high = scales
    if low > high:
        return f"none (needs 2^{low}, overflows past 2^{high})"
    return f"2^{low} to 2^{high}"


def _lost_values(finding: ExplainFinding, layers: list[LayerStudy]) -> list[Block]:
    """Lays out the share of each layer's values that overflow, vanish or are swallowed."""
    rows = [[layer_name(layer), _lost_values_text(layer)] for layer in layers]
    caption = "Every value stays finite."
    if finding.first_nonfinite:
        caption = f"The first value that is not finite is in {finding.first_nonfinite}."
    headings = ["layer", "what is lost"]
    meanings = definitions_of(headings)
    shown = [name for layer in layers for name, share in layer.shares.items() if share]
    for word, meaning in _LOSS_MEANINGS.items():
        if any(word in name for name in shown):
            meanings[word] = meaning
    if any(layer.untraced for layer in layers):
        meanings["not traced"] = "Names a part whose losses were not counted."
    return [Grid(headings, rows, labels=2), Legend.of(meanings), caption]


def _lost_values_text(layer: LayerStudy) -> str:
    if not layer.shares:
        return "nothing was traced"
    losses = ", ".join(f"{name} {share:.3g}%" for name, share in layer.shares.items() if share)
    if not layer.untraced:
        return losses or "nothing overflows or vanishes"
    untraced = ", ".join(layer.untraced)
    return f"{losses or 'no operand overflows or vanishes'}; not traced: {untraced}"


def _verdict(finding: ExplainFinding) -> list[Block]:
    """Says how much harm the spec does and, if it matters, its cause and the remedies."""
    figure = "gradient SNR" if finding.training else finding.terms.headline
    score = _score_text(finding, finding.score)
    if not finding.training:
        score += f", against {_score_text(finding, finding.goal)} in fp32"
    summary = f"On {finding.scored_samples} samples, {figure} is {score}."
    if finding.harmless:
        return [f"{summary} This spec does little harm, and needs no remedy."]
    rows = [
        [
            trial.words,
            _score_text(finding, trial.score),
            f"{trial.bits:.1f}",
            f"{trial.narrow_macs:.0f}%",
        ]
        for trial in finding.remedies
    ]
    worst = finding.layers[0]
    cause = _CAUSES[worst.cause].format(part=worst.part)
    headings = ["remedy, as measured", figure, "bits a MAC", "MACs not widened"]
    return [
        Grid(headings, rows, labels=1),
        Legend.of(definitions_of(headings)),
        summary,
        f"Cause: {_layer_phrase(worst)} does the most harm, and {cause}.",
        *_advice(finding),
    ]


def _layer_phrase(layer: LayerStudy) -> str:
    """Names a layer in a sentence, where a name such as 0 would puzzle by itself."""
    if not layer.name:
        return "the model's own forward"
    return f"layer `{layer.name}` ({layer.type})" if layer.type else f"layer `{layer.name}`"


def _score_text(finding: ExplainFinding, score: float) -> str:
    if not finding.training:
        terms = finding.terms
        unit = terms.unit if terms.unit in ("%", "") else f" {terms.unit}"
        return f"{score:{terms.number_format}}{unit}" if math.isfinite(score) else "not finite"
    return "not finite" if score <= -MOST_DECIBELS else f"{score:.1f} dB"


def _advice(finding: ExplainFinding) -> list[Block]:
    if remedy := finding.remedy:
        score = _score_text(finding, remedy.score)
        return [f"Remedy: {remedy.words}, which gives {score}:", Flags(remedy.flags)]
    if finding.origin and finding.origin.in_keywords:
        command = "mpbench.explain" if finding.training else "mpbench.search"
        return [f"Remedy: none of those tried helped. Give `{command}` a grid with wider formats."]
    if finding.training:
        return [
            "Remedy: none of those tried helped. Run `mpbench explain` again with wider formats, "
            "in place of this grid and any --layer or --backward:",
            Flags("--mode train --grid bf16/fp32,tf32/fp32"),
        ]
    return [
        "Remedy: none of those tried helped. Give `mpbench search` a grid with wider formats, "
        "to find the layers that need them."
    ]


def _front(finding: SearchFinding) -> list[Block]:
    """Lays out a search's uniform choices, its best one, and those that no other choice beats."""
    points = [
        point
        for point in finding.points
        if point.uniform or point.best or finding.is_on_front(point)
    ]
    rows = [_point_row(point, finding) for point in points]
    searched, held_out = finding.samples
    terms = finding.terms
    drop = f"Points of {terms.headline} below fp32"
    if terms.unit != "%":
        drop = f"How much worse {terms.headline} is than in fp32"
    headings = ["layers in each spec", "verdict", "cost", "drop", "held out"]
    meanings = definitions_of(headings) | {
        "cost": f"It is a proxy: {finding.cost}.",
        "drop": f"{drop}, on the {searched} samples that were searched.",
        "held out": f"The drop on {held_out} samples that the search did not use.",
    }
    if any(point_verdict(point, finding.max_drop) == "unsure" for point in points):
        meanings["unsure"] = f"Its {terms.headline} fits, but {terms.soft_headline} does not."
    if any(point.p_value >= SIGNIFICANCE for point in points):
        meanings["~"] = "Marks a drop within noise."
    caption = "Shown are each spec alone, and the mixtures that nothing cheaper beats."
    return [Grid(headings, rows, labels=2), Legend.of(meanings), caption]


def point_verdict(point: Point, max_drop: float) -> str:
    """Says whether a choice is the best, fits, is unsure or is too lossy."""
    if point.fits:
        return "best" if point.best else "fits"
    return "unsure" if point.drop <= max_drop else "too lossy"


def _point_row(point: Point, finding: SearchFinding) -> list[str]:
    number_format = ".2f" if finding.terms.unit == "%" else ".3g"
    noise_mark = "~" if point.p_value >= SIGNIFICANCE else ""
    return [
        point_name(point),
        point_verdict(point, finding.max_drop),
        cost_text(point.cost),
        f"{point.drop:{number_format}}",
        f"{noise_mark}{point.held_out_drop:{number_format}}",
    ]


def _conclusion(finding: SearchFinding) -> str:
    best, terms = finding.best, finding.terms
    if best is None:
        least_drop = min(point.drop for point in finding.points)
        least = f"{least_drop:.2f}" if terms.unit == "%" else f"{least_drop:.3g}"
        return f"Nothing fits within {terms.gap_text(finding.max_drop)}: the least drop is {least}."
    verb = "gains" if best.held_out_drop < 0 else "drops"
    if not terms.higher_is_better:
        verb = "improves by" if best.held_out_drop < 0 else "worsens by"
    change = f"{verb} {terms.gap_text(abs(best.held_out_drop), '.2f')}"
    if best.held_out_drop > finding.max_drop * (1 + 1e-9):  # and not by rounding alone
        change += f", which is more than the {finding.max_drop:g} asked for"
    return (
        f"Best: {point_name(best)}, at a cost of {cost_text(best.cost)}. "
        f"On the held-out samples it {change}."
    )
