"""Finds each model's cheapest format that is within noise of float32."""

from mpbench.formats.costs import MeanBits
from mpbench.report.summary import Line, Summary, lines_by_model
from mpbench.report.terminal import Grid

CHEAPEST_TITLE = "The cheapest format within noise"
OPERAND_BITS = "operand bits"
BY_MAC_BITS = "fewest bits a MAC"


def bits_of(line: Line) -> MeanBits | None:
    """Gives a line's widths. An older record has its spec's, if all its layers are in that."""
    arithmetic = line.first.cell.arithmetic  # of its first seed, as of all
    if line.first.bits or arithmetic.rules or arithmetic.eval_spec:
        return line.first.bits
    operand, sum_bits = arithmetic.operand_bits, arithmetic.sum_bits
    return MeanBits(0, operand, operand, sum_bits, operand + sum_bits)


def operand_bits(bits: MeanBits) -> float:
    """Gives the mean of a weight's bits and an input's."""
    return (bits.mac_weight_bits + bits.mac_input_bits) / 2


def cheapest_table(summary: Summary) -> Grid:
    """Lays out a row for each model, which `cheapest_caption` explains."""
    by_model = lines_by_model(summary.lines)
    rows = [[model, *_choice(summary, lines)] for model, lines in by_model.items()]
    figures = [OPERAND_BITS, "sum bits", summary.headline.heading, summary.gap.heading]
    headings = ["model", "format", *figures, BY_MAC_BITS]
    if all(row[-1] in ("", row[1]) for row in rows):
        return Grid(headings[:-1], [row[:-1] for row in rows], labels=2)
    return Grid(headings, rows, labels=2)


def cheapest_caption(summary: Summary, table: Grid) -> str:
    """Says how the formats were chosen, and what that does not show."""
    caption = (
        f"Of the formats whose {summary.headline.heading} is within noise of fp32's (~) or above "
        "it, the one with the fewest operand bits, and then the narrowest sum. "
    )
    if BY_MAC_BITS in table.headings:
        caption += "The last column names the cheapest by an operand's bits plus the sum's. "
    return caption + "Within noise means that these samples show no loss; more samples may."


def _choice(summary: Summary, lines: list[Line]) -> list[str]:
    """Gives the cells that follow one model's name."""
    compared = [line for line in lines if not line.is_baseline and summary.drop(line) is not None]
    holding = [
        (line, bits) for line in compared if _holds(summary, line) and (bits := bits_of(line))
    ]
    if not holding:
        return ["none" if compared else "none compared", "", "", "", "", ""]
    holding.sort(key=lambda pair: summary.drop(pair[0]) or 0)  # which settles a tie in cost
    # Rounded as they are shown, so that a few scales do not outweigh a narrower sum.
    line, bits = min(
        holding, key=lambda pair: (round(operand_bits(pair[1]), 1), pair[1].mac_sum_bits)
    )
    by_mac_bits, _ = min(holding, key=lambda pair: pair[1].bits_per_mac)
    return [
        line.format,
        f"{operand_bits(bits):.1f}",
        f"{bits.mac_sum_bits:.3g}",
        summary.text(line, summary.headline),
        summary.text(line, summary.gap),
        by_mac_bits.format,
    ]


def _holds(summary: Summary, line: Line) -> bool:
    return line.status == "ok" and (line.within_noise or (summary.drop(line) or 0) <= 0)
