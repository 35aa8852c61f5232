"""The finding of `accumulators`, as a table and sentences."""

from mpbench.analysis.findings import AccumulatorFinding
from mpbench.analysis.layer_sums import LayerSums
from mpbench.report.definitions import definitions_of
from mpbench.report.phrases import listed
from mpbench.report.terminal import Grid, Legend

_HEADINGS = ["layer", "terms", "largest", "bound", "seen", "safe", "spec", "overflows"]
_MOST_DIGITS = 9


def accumulator_blocks(finding: AccumulatorFinding) -> list[Grid | str]:
    """Returns a row for each layer, a legend, and paragraphs that sum the rows up."""
    rows = [
        [
            label,
            f"{layer.terms:,}",
            _largest_text(layer.observed),
            _largest_text(layer.worst) if layer.worst else "none",
            width_text(layer, layer.observed_width),
            width_text(layer, layer.safe_width),
            width_text(layer, layer.width),
            f"{layer.overflows:,}",
        ]
        for label, layer in zip(layer_labels(finding), finding.layers, strict=True)
    ]
    return [
        Grid(_HEADINGS, rows, labels=1),
        Legend.of(definitions_of(_HEADINGS)),
        _measurement(finding),
        *_notes(finding),
        _conclusion(finding.layers),
    ]


def layer_labels(finding: AccumulatorFinding) -> list[str]:
    """Names each row by its layer, and by its kind of product if the layer has several."""
    names = [layer.name for layer in finding.layers]
    labels = []
    for layer in finding.layers:
        name = layer.name or "(model)"
        labels.append(f"{name} ({layer.kind})" if names.count(layer.name) > 1 else name)
    return labels


def width_text(layer: LayerSums, width: int | None) -> str:
    """Writes a width in bits, or as `e5` for a float's exponent bits."""
    if width is None:
        return "none"
    return f"e{width}" if layer.is_float else str(width)


def _largest_text(extremes: tuple[float, float]) -> str:
    """Writes the extreme that is further from zero, in full if it is a short integer."""
    value = max(reversed(extremes), key=abs)
    if value == int(value) and abs(value) < 10**_MOST_DIGITS:
        return str(int(value))
    return f"{value:.5g}"


def _measurement(finding: AccumulatorFinding) -> str:
    sums = sum(layer.sums for layer in finding.layers)
    units = []
    if not all(layer.is_float for layer in finding.layers):
        units.append("bits, with the sign")
    if any(layer.is_float for layer in finding.layers):
        units.append("exponent bits, as in e5")
    return (
        f"Measured on all {sums:,} sums of {_counted(finding.samples, 'sample')}. "
        f"Widths are in {', or '.join(units)}."
    )


def _notes(finding: AccumulatorFinding) -> list[str]:
    notes = []
    if finding.assumes_int32:
        notes.append("Integer operands with no sum of their own are sized as if with /int32.")
    if names := [layer.name for layer in finding.layers if not layer.from_weights]:
        notes.append(f"Bounded by their formats alone, with no fixed weights: {_listed(names)}.")
    if names := [layer.name for layer in finding.layers if layer.nonfinite]:
        sums = _counted(sum(layer.nonfinite for layer in finding.layers), "sum")
        notes.append(
            f"The figures leave out {sums} with an infinite or NaN operand or product, which no "
            f"width can mend, in: {_listed(names)}."
        )
    for reason in dict.fromkeys(finding.left_out.values()):
        names = [name for name, own_reason in finding.left_out.items() if own_reason == reason]
        notes.append(f"Not sized, since {reason}: {_listed(names)}.")
    if finding.widened:
        notes.append(
            "New widths change this model's weights, ranges or rounding, so it was measured again "
            f"with them. The suite has wider sums than the table in: {_listed(finding.widened)}."
        )
    if finding.unsafe:
        notes.append(
            "No sum that a spec can name is known to be safe in these layers, which get the widest "
            f"and may still overflow: {_listed(finding.unsafe)}."
        )
    return notes


def _conclusion(layers: list[LayerSums]) -> str:
    """Gives the one width that would serve all the layers, for each sort of sum."""
    sentences = []
    for is_float, unit in ((False, "bits"), (True, "exponent bits")):
        alike = [layer for layer in layers if layer.is_float == is_float]
        if not alike:
            continue
        seen = max(layer.observed_width for layer in alike)
        safe_widths = [layer.safe_width for layer in alike if layer.safe_width]
        for_any = "no bound was found for every input"
        if len(safe_widths) == len(alike):
            for_any = f"{max(safe_widths)} hold those of any input"
        sentences.append(f"{seen} {unit} hold every sum of these samples, and {for_any}.")
    if overflowing := sum(layer.overflows > 0 for layer in layers):
        sentences.append(f"At the spec's width, sums overflow in {_counted(overflowing, 'layer')}.")
    return " ".join(sentences)


def _listed(names: list[str]) -> str:
    return listed(name or "(model)" for name in names)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
