"""What each column of a table means, for a terminal's legend and a page's tooltips."""

from collections.abc import Iterable

# By the column's heading. A plugin's or a user's own metric has no entry.
DEFINITIONS = {
    # The results of a run.
    "model": "The network that was tested.",
    "format": "The arithmetic, as it was named in the grid.",
    "method": "What was done to the weights; direct means only rounded.",
    "status": "Whether the run was ok, diverged or failed.",
    "top-1": "Percent of samples whose highest output is the right class.",
    "top-5": "Percent whose right class is among the five highest outputs.",
    "tied": "Percent whose right class is highest, or tied for highest.",
    "agree": "Percent of samples given the same class as in fp32.",
    "inf/NaN": "Percent of samples with an infinite or NaN output.",
    "mIoU": "Intersection over union in percent, averaged over the classes.",
    "pixels": "Percent of labelled pixels given the right class.",
    "mAP": "COCO's mean average precision, over overlaps of 0.5 to 0.95.",
    "mAP50": "Mean average precision at an overlap of 0.5.",
    "95% ±": "Half the width of the score's 95% confidence interval.",
    "sd": "The score's standard deviation over the seeds.",
    "seeds": "How many seeds were averaged.",
    "vs fp32": "The score minus that of the same model in fp32.",
    "largest p": "The p-value of the gap from fp32; the largest of any seed.",
    "bits a MAC": "An operand's bits plus the sum's, per multiply-accumulate (MAC).",
    "weight bits": "A weight's bits with its share of the scales, averaged over the MACs.",
    "input bits": "An input's bits with its share of the scales, averaged over the MACs.",
    "sum bits": "The accumulator's bits, averaged over the MACs.",
    "MACs": "The multiply-accumulates of one sample's forward pass.",
    "bytes": "The size of the weights and their scales.",
    "est. uJ": "Estimated microjoules a sample, for the arithmetic alone.",
    "mean error": "The mean absolute error of the multiplier's integer products.",
    "power": "The multiplier's power, as its definition gives it.",
    "samples/s": "The simulation's speed, not that of hardware built for the format.",
    "slowdown": "The simulation's time divided by fp32's.",
    # explain
    "most noise from": "The part of the layer that adds the most error, and the cause.",
    "harm": "How far the result moves from fp32's with only this layer simulated.",
    "SNR alone": "The output's signal-to-noise ratio in dB, given exact inputs.",
    "SNR so far": "The output's ratio in dB with the errors of the layers before it.",
    "gradient SNR alone": "The signal-to-noise ratio of the weights' gradient in dB, with only "
    "this layer simulated.",
    "gradient SNR so far": "The gradient's ratio in dB with every layer simulated.",
    "gradient SNR": "The whole gradient's signal-to-noise ratio against fp32's.",
    "loss scales that fit": "Those at which its gradients neither vanish nor overflow.",
    "what is lost": "The share of the layer's values that each fault affects.",
    "MACs not widened": "Percent of MACs that keep operands as narrow as the spec's.",
    # search
    "layers in each spec": "One spec for all layers, or how many layers get each.",
    "verdict": "Whether the drop is within the limit; best is the cheapest that is.",
    "cost": "What the search makes least, as --cost chooses it.",
    "drop": "The score lost against fp32, on the samples that were searched.",
    "held out": "The drop on samples that the search did not use.",
    # accumulators
    "terms": "How many products one sum adds up.",
    "largest": "The partial sum furthest from zero in these samples, before any scale.",
    "bound": "The partial sum furthest from zero that any input can give.",
    "seen": "The width that holds the largest sum of these samples.",
    "safe": "The width that holds the sums of any input.",
    "spec": "The width that the spec gives the sum.",
    "overflows": "How many sums pass that width, if earlier layers are wide enough.",
}


def definitions_of(headings: Iterable[str]) -> dict[str, str]:
    """Gives the definition of each of these headings that has one, in their order."""
    return {heading: DEFINITIONS[heading] for heading in headings if heading in DEFINITIONS}
