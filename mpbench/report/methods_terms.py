"""Defines the terms that a report's "Methods" uses, for a paper's reader who has no manual."""

import re

from mpbench.report.rows import Row

_DEFAULTS = (
    "Unless a format says otherwise, rounding is to nearest with ties to even, and a simulated sum "
    "adds its terms in order."
)
# By a pattern that finds the term in a spec.
_DEFINITIONS = {
    r"/int\d": "A sum in intN saturates, unless :wrap makes it wrap around.",
    r"\bunit:terms\d+:bits": (
        "A unit:termsN:bitsF adds N products at once, aligned to the largest exponent with F "
        "fraction bits."
    ),
    r":promote\d": "Under :promoteN, the unit's sums of N terms are added in float32.",
    r":chunk\d": "Under :chunkN, each run of N terms is added first, and then the runs' sums.",
    r":tree\d": "Under :treeN, each run of N terms is added pairwise, and then the runs' sums.",
    r":kahan": "Under :kahan, a sum has Kahan's compensation.",
    r":requant": "Under :requant, a layer adds an int32 bias and rescales in integers.",
    r":sr": "Under :sr, rounding is stochastic.",
    r":rz": "Under :rz, rounding is toward zero.",
    r":ru": "Under :ru, rounding is upward.",
    r":rd": "Under :rd, rounding is downward.",
    r":ra\b": "Under :ra, ties round away from zero.",
    r":ro\b": "Under :ro, rounding is to odd.",
    r":sat": "Under :sat, an overflow gives the largest value.",
    r":nosub": "Under :nosub, there are no subnormals.",
    r":ftz": "Under :ftz, a subnormal result becomes zero.",
}
_TENSOR_SCALED = re.compile(r"^u?int\d+(:|$)|:scaled|^fp8-hybrid")
_OTHER_SCALES = re.compile(r":block\d|:range")


def term_sentences(rows: list[Row]) -> list[str]:
    """Says how the rows' specs round, add and scale, where their names alone do not."""
    simulated = [row for row in rows if row.cell.arithmetic.is_simulated]
    if not simulated:
        return []
    specs = " ".join(map(_specs_of, simulated))
    definitions = [text for pattern, text in _DEFINITIONS.items() if re.search(pattern, specs)]
    return [_DEFAULTS, *definitions, _scales(simulated)]


def _specs_of(row: Row) -> str:
    arithmetic = row.cell.arithmetic
    forward = f"{arithmetic.operands}/{arithmetic.product}/{arithmetic.sum}"
    others = arithmetic.own_backward, arithmetic.rules, arithmetic.opt_spec, arithmetic.eval_spec
    return " ".join([forward, *filter(None, others)])


def _scales(rows: list[Row]) -> str:
    """Says what shares a scale, in the formats that have no blocks and no range of the user's."""
    scaled = [row for row in rows if _has_tensor_scales(row)]
    if not scaled:
        return ""
    sentence = (
        "In scaled formats without blocks, the weights have a scale for each output channel, and a "
        "layer's input has one scale"
    )
    if all(map(_scales_depthwise_channels, scaled)):
        return f"{sentence}, or one for each channel if the layer is depthwise."
    if any(map(_scales_depthwise_channels, scaled)):
        return f"{sentence}, or one for each channel if it is depthwise and not :pertensor."
    return f"{sentence}."


def _has_tensor_scales(row: Row) -> bool:
    sides = row.cell.arithmetic.operands.split("@")
    return any(_TENSOR_SCALED.search(side) and not _OTHER_SCALES.search(side) for side in sides)


def _scales_depthwise_channels(row: Row) -> bool:
    is_from_first_release = row.identity.arithmetic_version == 1
    return not is_from_first_release and ":pertensor" not in row.cell.arithmetic.operands
