"""Ranks a model's layers by the harm that a spec does to them, and finds the cause in each."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mpbench.analysis.editing import loss_scale_of, without_formats
from mpbench.analysis.findings import ExplainFinding
from mpbench.analysis.flags import flags_for
from mpbench.analysis.isolation import Isolation
from mpbench.analysis.layers import References, study_layer
from mpbench.analysis.passes import Batch, Observed
from mpbench.analysis.probe import Probe, routes_of
from mpbench.analysis.remedies import Remedies
from mpbench.data.batches import InOrder, Selection
from mpbench.data.mask_batches import ShuffledWithMasks
from mpbench.data.masks import MaskTargets
from mpbench.suite.entries import Entry
from mpbench.suite.group import CellGroup
from mpbench.suite.images import ScoringSet
from mpbench.transforms.base import Fitting

MOST_SAMPLES = 500  # that each remedy is measured on, unless the suite has a limit
_MOST_PIXELS = 2**20  # of whole images, since every layer's output is kept


def explain(probe: Probe, entry: Entry, samples: int) -> ExplainFinding:
    """Studies each simulated layer alone on `samples` images, and then measures remedies."""
    limited = probe.limited_to(MOST_SAMPLES)
    group = limited.group
    scoring_set = (
        group.images.whole if group.training else group.images.scoring_sets(entry.calibrates)[0]
    )
    # With no gain folded into it, each layer's output can be compared with the original's.
    model = limited.build_model(entry, scoring_set, Fitting.UNFOLDED)
    routes = routes_of(model)
    counted = limited.count_macs(model)
    simulated_layers = [
        name for name, layer in counted.layers.items() if routes[name].keys() & layer.kinds
    ]

    isolation = Isolation(limited, entry, scoring_set, built=model)
    batch = _batch(group, entry, scoring_set, model, samples)
    references = References(
        batch,
        in_float32=batch.run(isolation.float32_model, simulated_layers),
        all_simulated=batch.run(model, simulated_layers),
    )
    layers = []
    with group.display.working(
        f"{group.model.label}: each layer alone", len(simulated_layers)
    ) as advance:
        for name in simulated_layers:
            layers.append(
                study_layer(name, counted.layers[name], isolation, references, group.task)
            )
            advance(1)
    layers.sort(key=lambda layer: -layer.harm)

    printable_entry = without_formats(entry)
    verdict = Remedies(limited, printable_entry, references, model, counted).find(layers)
    flags = flags_for(printable_entry, group, for_study=True)
    if not group.training:  # which takes one batch, whatever `samples` is
        flags += f" --samples {samples}"
    return ExplainFinding(
        title=_title(group, entry),
        origin=probe.origin([entry], flags),
        terms=group.task.study_terms,
        samples=len(batch.targets),
        loss_scale=batch.loss_scale,
        layers=layers,
        first_nonfinite=_first_nonfinite(references.all_simulated),
        score=verdict.score,
        goal=verdict.goal,
        scored_samples=verdict.scored_samples,
        harmless=verdict.harmless,
        remedies=verdict.remedies,
        remedy=verdict.remedy,
    )


def _title(group: CellGroup, entry: Entry) -> str:
    title = f"{group.model.label} in {entry.label}"
    if settings := entry.columns.describe_settings(group.training):
        title += f" ({settings})"
    return f"{title}, training" if group.training else title


def _batch(
    group: CellGroup, entry: Entry, scoring_set: ScoringSet, model: nn.Module, count: int
) -> Batch:
    """Draws `count` samples. Training takes the suite's batch size, which scales the gradients."""
    coding = group.coding(entry, scoring_set)
    images = group.images
    if group.training:
        assert images.data.train is not None
        count = group.config.batch_size
        inputs = images.inputs(images.data.train.sample(count, group.seed))
        batches = InOrder(inputs, count, coding)
        if isinstance(inputs.targets, MaskTargets):  # which training brings to one size
            batches = ShuffledWithMasks(inputs, count, coding, group.seed, augment=())
    else:
        samples = scoring_set.scored.of_one_size(_MOST_PIXELS)
        if count < len(samples):
            scored = images.evaluated.subset(samples.places.numpy())
            chosen = torch.as_tensor(scored.sample(count, group.seed).chosen)
            samples = Selection(images.test, samples.places[chosen])
        batches = InOrder(samples, count, coding)
    codes, targets = next(iter(batches))
    batch = Batch(codes, targets, group.task.loss, group.device, group.seed)
    return batch.scaled_for(model, loss_scale_of(entry)) if group.training else batch


def _first_nonfinite(observed: Observed) -> str | None:
    """Names the first tensor that has an infinity or a NaN, or returns None if none has."""
    for description, tensor in _described_tensors(observed):
        if tensor is not None and not tensor.isfinite().all():
            return description
    return None


def _described_tensors(observed: Observed) -> Iterator[tuple[str, Tensor | None]]:
    """Yields the layers' tensors in the order that they were made, and then the model's."""
    calls = [(repr(call.name) if call.name else "the model", call) for call in observed.calls]
    for label, call in calls:
        yield f"the output of {label}", call.output
    for label, call in reversed(calls):
        yield f"the gradient that enters {label}", call.gradient
        yield f"the gradient of {label}'s weights", observed.weight_gradient(call.name)
    yield "the model's output", observed.outputs
    for name, gradient in observed.gradients.items():
        yield f"the gradient of {name!r}", gradient
