"""What a report's "Methods" says of each format's arithmetic, and of how it got its weights."""

from dataclasses import replace

from mpbench.formats.native import NATIVE_TYPES
from mpbench.report.phrases import for_each, grouped, in_words, named_by_format, shortened
from mpbench.report.rows import Row
from mpbench.report.summary import Line
from mpbench.suite.columns import BASELINE, DIRECT_CAST, FINE_TUNED, TRAINED

_METHODS = {
    DIRECT_CAST: "rounded as they were (a direct cast)",
    "ptq": "fitted to the format by +ptq",
    TRAINED: "trained in the format from random ones",
    FINE_TUNED: "fine-tuned in the format from trained ones",
}
_PTQ = (
    "Layer by layer, +ptq equalises channels (SmoothQuant), clips ranges, rounds by GPTQ and "
    "corrects biases, and keeps each step only if it helps on held-out samples."
)
_TRAINING_SETTINGS = {
    "opt": "optimizer",
    "lr": "peak learning rate",
    "momentum": "momentum",
    "weight_decay": "weight decay",
    "sched": "schedule",
    "batch_size": "batch size",
}


def arithmetic_sentences(lines: list[Line]) -> list[str]:
    """Says how each format multiplied and added, in the backward pass too if it trained."""
    compared = [line for line in lines if not line.is_baseline]
    simulated = [line for line in compared if line.first.cell.arithmetic.is_simulated]
    sentences = ["The baseline, fp32, is the unchanged model in PyTorch's float32."]
    if simulated:
        sentences.append(
            "The formats were simulated in the models' sums of products, such as convolutions and "
            "linear layers; other operations stayed in float32 unless they are named here."
        )
    datapaths = named_by_format([(line, _datapath_with_rules(line)) for line in compared])
    sentences += [f"In {names}, {text}." for text, names in shortened(grouped(datapaths)).items()]
    if any("fp8-hybrid" in line.first.cell.arithmetic.operands for line in simulated):
        sentences.append("fp8-hybrid has scaled e4m3fn operands.")
    if lines and lines[0].first.cell.mode == "train":
        topics = {
            "Backward pass": _backward,
            "Loss scale": _loss_scale,
            "The optimizer's weights and moments": _optimizer_state,
        }
        for topic, describe in topics.items():
            described = [(line, describe(line.first)) for line in compared]
            sentences.append(for_each(topic, named_by_format(described)))
    settings = [(line, _settings(line.first)) for line in compared]
    sentences.append(for_each("Further settings", named_by_format(settings)))
    if any("acc=" in (line.first.cell.arithmetic.opt_spec or "") for line in compared):
        sentences.append("In the optimizer, acc is the copy of the weights that takes the updates.")
    return sentences


def weights_sentences(lines: list[Line]) -> list[str]:
    """Says how the weights came to each format, and how any training went."""
    described = [
        (line, ", then ".join(_METHODS.get(step, step) for step in line.method.split(", ")))
        for line in lines
        if not line.is_baseline
    ]
    sentences = [for_each("Weights", named_by_format(described))]
    if any("ptq" in line.method.split(", ") for line in lines):
        sentences.append(_PTQ)
    sentences.append(for_each("Training", [(line.model, _training(line.first)) for line in lines]))
    if any(line.first.cell.arithmetic.operands.startswith("wage:") for line in lines):
        sentences.append("WAGE used its own optimizer, learning rate and loss.")
    return sentences


def _datapath_with_rules(line: Line) -> str:
    if rules := line.first.cell.arithmetic.rules:
        return f"these layers had their own specs: {rules}. In any other layer, {_datapath(line)}"
    return _datapath(line)


def _datapath(line: Line) -> str:
    arithmetic = line.first.cell.arithmetic
    operands, product, sum_format = arithmetic.operands, arithmetic.product, arithmetic.sum
    if operands in NATIVE_TYPES:
        return "the model ran in PyTorch's own type, with no simulation"
    if not arithmetic.is_simulated:
        return f"the operands were {operands}"
    # Formats whose names spell their operands can share one sentence.
    is_spelled = line.format.startswith(operands)
    if operands == product == sum_format:
        target = "that format" if is_spelled else operands
        return f"the operands, every product and every partial sum were rounded to {target}"
    weights, _, inputs = operands.partition("@")
    if inputs:
        factors = f"the weights were {weights} and the inputs {inputs}"
    elif is_spelled and sum_format == "pytorch":
        factors = "the operands were rounded"
    else:
        factors = f"the operands were {operands}"
    if sum_format == "pytorch":
        return f"{factors}, and PyTorch multiplied and added them in float32"
    if line.first.cell.multiplier_error:
        product = f"from the approximate multiplier {product}"
    return f"{factors}, the products {product} and the sums {sum_format}"


def _backward(row: Row) -> str:
    arithmetic = row.cell.arithmetic
    if not arithmetic.is_simulated:
        return ""
    if arithmetic.own_backward:
        return "in float32" if arithmetic.backward == BASELINE else f"in {arithmetic.own_backward}"
    if row.cell.multiplier_error is not None:
        return "simulated like the forward pass, but with exact products"
    if "fp8-hybrid" in arithmetic.operands:
        return "simulated like the forward pass, but with scaled e5m2 gradients"
    return "simulated like the forward pass"


def _optimizer_state(row: Row) -> str:
    arithmetic = row.cell.arithmetic
    if arithmetic.opt_spec:
        return f"rounded as {arithmetic.opt_spec}"
    return "in float32" if arithmetic.is_simulated else ""


def _loss_scale(row: Row) -> str:
    scales = {epoch.get("loss_scale") or 1 for epoch in row.measurements.epochs or ()}
    if scales <= {1}:
        return "none"
    for step in row.identity.steps:
        match step:
            case [_, ["ScaleLoss", {"loss_scale": float(scale)}]]:
                return f"{scale:g}"
            case [_, ["ScaleLoss", {"loss_scale": "dynamic"}]]:
                return "dynamic"
    return f"up to {max(scales):g}"  # a record of release 0.1.0 lists no steps


def _settings(row: Row) -> str:
    """Lists what no other sentence says, and any MACs that the simulation did not reach."""
    unsaid = replace(row.cell.arithmetic, rules="", ops="", opt_spec=None)
    parts = [unsaid.describe_settings(training=False)]
    if operators := row.cell.arithmetic.ops.split(",")[1:]:  # the products come first
        parts.append(f"{in_words(operators)} operators were simulated too")
    coverage = row.measurements.mac_coverage
    if coverage is not None and coverage < 100 and row.cell.arithmetic.is_simulated:
        parts.append(f"{coverage:.4g}% of the multiply-accumulates ran in the format")
    return "; ".join(filter(None, parts))


def _training(row: Row) -> str:
    """Describes a model's training, in its format or beforehand in float32, if it had any."""
    settings = dict(row.identity.settings)
    if row.measurements.learning_rate:  # the settings have no rate if the run took the default
        settings["lr"] = row.measurements.learning_rate
    epochs = settings.get("epochs") or len(row.measurements.epochs or ())
    if not epochs:
        return ""
    where = "" if row.cell.mode == "train" else " in float32"
    parts = [f"{epochs} {'epoch' if epochs == 1 else 'epochs'}{where}"]
    for key, name in _TRAINING_SETTINGS.items():
        if settings.get(key) is not None:
            parts.append(f"{name} {settings[key]}")
    return ", ".join(parts)
