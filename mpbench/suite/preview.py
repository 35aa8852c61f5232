"""What a suite would do, found without running it: its layers' arithmetic, and its cells' times."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from mpbench.conversion.audit import Audit, audit
from mpbench.conversion.routing import ROUTE
from mpbench.errors import InputError
from mpbench.formats.base import abridged
from mpbench.formats.settings import PRODUCT_KINDS
from mpbench.models.outputs import main_output
from mpbench.ops.precision import PLAIN_FLOAT32
from mpbench.quant.lookup import fallbacks
from mpbench.suite.cells import prepared
from mpbench.suite.columns import CellColumns
from mpbench.suite.entries import Entry
from mpbench.suite.group import CellGroup, Display, ModelPlan
from mpbench.suite.identity import identity_of
from mpbench.suite.plan import Run
from mpbench.suite.starting_weights import StartingWeights
from mpbench.suite.store import Store
from mpbench.training.timing import device_time

_LEAST_SECONDS = 0.03  # of a timed batch, so that the cost of a call does not swamp it


@dataclass(frozen=True)
class LayerLine:
    """The operators of one layer that run in one arithmetic."""

    name: str
    type: str
    kinds: str  # the kinds of operator, joined by commas
    arithmetic: str
    macs: int


@dataclass(frozen=True)
class PlannedCell:
    """A cell, and an estimate of the time that it would take."""

    columns: CellColumns
    seconds: float | None  # None if a record of it is there already


@dataclass(frozen=True)
class LayerListing:
    """One model's layers in one entry, with the count of one sample's MACs."""

    title: str
    lines: list[LayerLine]
    audit: Audit  # the MACs, and any products that escaped the simulation


def layers_of(run: Run) -> Iterator[LayerListing]:
    """Lists the layers of each model in each entry that simulates."""
    for plan in run.plans:
        model = plan.model
        network = model.skeleton().eval()
        model.run_example_on_cpu(network)
        for entry in plan.entries:
            if any(step.simulates for step in entry.steps):
                simulated = prepared(network, entry, model.example()).to(run.device)
                counted = audit(simulated, model.example().to(run.device))
                lines = list(_lines(simulated, counted))
                yield LayerListing(f"{model.label} in {entry.label}", lines, counted)


def _lines(model: nn.Module, counted: Audit) -> Iterator[LayerLine]:
    """Lists each layer's products, its other simulated operators, and any that escaped."""
    fallback_specs = fallbacks(model)
    for name, layer in counted.layers.items():
        module = model.get_submodule(name)
        label = name or "(model)"
        layer_type = type(module).__name__
        note = f", served in {fallback_specs[name]}" if name in fallback_specs else ""
        macs = layer.macs - layer.escaped
        for arithmetic, kinds in _kinds_by_arithmetic(module, layer.kinds).items():
            if macs or arithmetic != str(PLAIN_FLOAT32):
                yield LayerLine(label, layer_type, ",".join(kinds), arithmetic + note, macs)
            macs = 0  # all the MACs go on the first line, which is that of the products
        if layer.escaped:
            yield LayerLine(label, layer_type, "", "ESCAPED" + note, layer.escaped)


def _kinds_by_arithmetic(module: nn.Module, kinds: Collection[str]) -> dict[str, list[str]]:
    """Groups the kinds of operator that a layer ran by their arithmetic, with products first."""
    precisions = getattr(module, ROUTE).precisions
    products = [kind for kind in kinds if kind in PRODUCT_KINDS]
    others = [kind for kind in kinds if kind not in PRODUCT_KINDS]
    groups: dict[str, list[str]] = {}
    for kind in products + others:
        arithmetic = abridged(str(precisions.get(kind, PLAIN_FLOAT32)))
        groups.setdefault(arithmetic, []).append(kind)
    return groups


def plan_cells(run: Run, display: Display) -> Iterator[PlannedCell]:
    """Lists a suite's cells with their estimated times.

    An estimate comes from a small batch of the model in that spec, with random weights.
    """
    finished_keys_without_weights = _keys_without_weights(run.store)
    timer = None
    for group in run.groups(display):
        if timer is None or timer.plan is not group.plan:
            timer = _Timer(group.plan, run.device)
        digest = StartingWeights(group).known_digest()
        for entry in group.plan.entries:
            key = identity_of(group, entry, digest).key
            if digest:
                is_done = run.store.reusable_record(key) is not None
            else:  # weights are not fetched or trained here, so they are taken to be unchanged
                is_done = key in finished_keys_without_weights
            seconds = None if is_done else _estimated_seconds(group, entry, timer)
            yield PlannedCell(group.columns(entry), seconds)


def _keys_without_weights(store: Store) -> set[str]:
    """Gives the keys that the folder's finished cells would have if weights did not count."""
    try:
        records = [store.reusable_record(cell.key) for cell in store.read_cells()]
    except InputError:  # nothing has run in this folder
        return set()
    return {replace(record.identity, weights=None).key for record in records if record}


def _estimated_seconds(group: CellGroup, entry: Entry, timer: "_Timer") -> float:
    """Estimates the time of a cell's evaluations and of any training."""
    epochs = group.config.epochs
    evaluations = 1 + epochs if group.training else 1
    seconds = (
        evaluations * len(group.images.evaluated) * timer.seconds_per_sample(entry, training=False)
    )
    # The one training in float32 counts toward the baseline, the entry with no steps.
    if group.training or (group.pretrains and not entry.steps):
        seconds += epochs * len(group.images.train) * timer.seconds_per_sample(entry, training=True)
    return seconds


class _Timer:
    """Times one model, once for each entry whatever the seed."""

    def __init__(self, plan: ModelPlan, device: torch.device) -> None:
        self.plan = plan
        self._device = device
        self._seconds: dict[tuple[str, bool], float] = {}

    def seconds_per_sample(self, entry: Entry, training: bool) -> float:
        if (entry.label, training) not in self._seconds:
            model = prepared(self._network, entry, self.plan.model.example())
            model.to(self._device).train(training)
            self._seconds[entry.label, training] = self._time_a_sample(model)
        return self._seconds[entry.label, training]

    @cached_property
    def _network(self) -> nn.Module:
        return self.plan.model.skeleton()

    def _time_a_sample(self, model: nn.Module) -> float:
        """Returns the seconds a sample, in a batch that grows until it is long enough to time."""
        batch_size = self.plan.config.batch_size
        samples = 2
        while True:
            seconds = self._time_a_batch(model, samples)
            if seconds >= _LEAST_SECONDS or samples >= batch_size:
                return seconds / samples
            samples = min(4 * samples, batch_size)

    def _time_a_batch(self, model: nn.Module, samples: int) -> float:
        images = self.plan.model.example(samples).to(self._device)
        for _ in range(2):  # the first is a warm-up
            start = device_time(self._device)
            with torch.set_grad_enabled(model.training):
                outputs = main_output(model, images)
                if model.training:
                    outputs.mean().backward()
        return device_time(self._device) - start
