"""What the page says of a column when the pointer rests on its heading."""

from mpbench.report.cheapest import BY_MAC_BITS, OPERAND_BITS
from mpbench.report.definitions import DEFINITIONS
from mpbench.report.summary import Summary

# The columns that only a report has. Most are those of results.csv that no comparison shows.
_OTHER_COLUMNS = {
    OPERAND_BITS: "The mean of a weight's and an input's bits, with their share of the scales.",
    BY_MAC_BITS: "The format within noise whose operand and sum have the fewest bits together.",
    "layer": "The layer's name in the model.",
    "remedy, as measured": "A change to the arithmetic, which was run and scored.",
    "mode": "Whether the model was only evaluated in the format, or trained in it too.",
    "dataset": "The data that the model was scored on.",
    "seed": "The seed of everything random in this result.",
    "operands": "The format of the weights and inputs.",
    "product": "The format of each product; pytorch means PyTorch's own kernel.",
    "sum": "The format of each partial sum; pytorch means PyTorch's own kernel.",
    "backward": "The arithmetic of the backward pass.",
    "rules": "The layers that have an arithmetic of their own.",
    "ops": "The kinds of operation that were simulated.",
    "error": "Why the result failed or diverged.",
    "samples": "How many samples were scored.",
    "batch_size": "How many samples ran at once.",
    "device": "Where the model ran.",
    "threads": "The CPU threads that it used.",
    "p_value": "The p-value of the gap from fp32, by a paired test on the same samples.",
    "mac_coverage": "Percent of the multiply-accumulates that ran as the spec says.",
    "fold_bn": "Whether batch normalisations were folded into the weights.",
    "opt_spec": "The arithmetic of the optimizer.",
    "eval_spec": "The arithmetic that a trained model was evaluated in.",
    "calibration": "How the scales were chosen, and on which samples.",
    "fallbacks": "Embedding tables that are held in another format than the spec's.",
    "data_dtype": "The type that the samples were stored in.",
    "operand_bits": "An operand's width in the spec, without scales or rules.",
    "sum_bits": "The sum's width in the spec.",
    "shared_device": "Whether other workers used the device while this was timed.",
    "notes": "Anything else that is worth knowing of this result.",
    "sample_id": "Rows with the same id were scored on the same samples.",
    "weights_id": "Rows with the same id started from the same weights.",
    "input_size": "The channels, height and width of an input.",
    "crop_pct": "The share of a resized image's side that the crop keeps.",
    "crop_mode": "How an image was fitted to the model.",
    "mean": "What was subtracted from each channel.",
    "std": "What each channel was then divided by.",
    "energy_source": "Where the figures behind the estimate of energy are from.",
    "slowdown_spread": "The slowdown's uncertainty, in percent of it.",
    "noisy": "Whether the timing is too uncertain to use.",
}
_SUFFIXES = {
    "low": "The lower end of the 95% interval of {}.",
    "high": "The upper end of the 95% interval of {}.",
    "diff": "The {} minus that of the same model in fp32.",
    "p_value": "The p-value of the gap in {} from fp32.",
}


def tooltip(heading: str, summary: Summary | None) -> str | None:
    """Explains a heading, which may be a figure's, a column of results.csv or a pivot's model."""
    if text := DEFINITIONS.get(heading) or _OTHER_COLUMNS.get(heading):
        return text
    if summary is None:
        return None
    for figure in summary.figures:
        if heading in (figure.name, figure.heading):
            return DEFINITIONS.get(figure.heading, f"The task's metric {figure.heading}.")
    for metric in summary.task.metrics:
        if text := _SUFFIXES.get(heading.removeprefix(f"{metric.name}_")):
            return text.format(metric.heading)
    if any(line.model == heading for line in summary.lines):
        return "This model's figure in each format."
    return None
