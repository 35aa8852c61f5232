"""Sizes the accumulators of a grid's entry, and makes the entries that have those widths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from mpbench.analysis.accumulators import Accumulators, measure_accumulators
from mpbench.analysis.editing import conversion_of
from mpbench.analysis.findings import AccumulatorFinding
from mpbench.analysis.flags import flags_for
from mpbench.analysis.layer_sums import LayerSums, joined_by_layer
from mpbench.analysis.probe import Probe, routes_of
from mpbench.analysis.resizing import with_sums_to_size, with_widths
from mpbench.analysis.sum_widths import sum_format, width_of, with_sum_width
from mpbench.data.batches import InOrder, Selection
from mpbench.errors import InputError
from mpbench.suite.entries import Entry
from mpbench.suite.images import ScoringSet
from mpbench.transforms.model_inputs import ModelInputs

_MOST_SAMPLES_AT_ONCE = 16

_WidthOf = Callable[[LayerSums], int | None]


@dataclass(frozen=True)
class SizingResult:
    """What was found, and three entries that differ only in the widths of their sums.

    Attributes:
        original: The grid's entry, with int32 where it had no sum.
        safe: With widths that no input overflows.
        observed: With widths that the samples do not overflow.
    """

    finding: AccumulatorFinding
    original: Entry
    safe: Entry
    observed: Entry


@dataclass(frozen=True)
class _Resized:
    """An entry with new widths, and the layers that it leaves too narrow or had to widen."""

    entry: Entry
    too_narrow: list[str]
    widened: list[str]


class Sizing:
    """Sizes one entry on so many of the samples that a run would score.

    Raises:
        InputError: The entry has no sum that can be sized.
    """

    def __init__(self, probe: Probe, entry: Entry, samples: int) -> None:
        self.probe = probe
        self.samples = samples
        self._as_typed = entry
        self._entry = with_sums_to_size(entry)
        self._converted = probe.converted(self._entry)
        self._routes = routes_of(self._converted)
        self._counted = probe.count_macs(self._converted)

    def run(self) -> SizingResult:
        """Measures the entry, and then settles the safe widths and the observed ones."""
        group, entry = self.probe.group, self._entry
        measured = self._measure(entry, self.samples, "partial sums")
        if not measured.layers:
            raise InputError(f"no layer of {group.model.label} has a sum to size in {entry.label}")
        safe = self._settled(measured.layers, lambda layer: layer.safe_width, samples=1)
        observed = self._settled(measured.layers, lambda layer: layer.observed_width, self.samples)

        title = f"{group.model.label} in {entry.label}"
        if settings := self._as_typed.columns.describe_settings(False):
            title += f" ({settings})"
        flags = f"{flags_for(entry, group, for_study=True)} --samples {self.samples}"
        finding = AccumulatorFinding(
            title=title,
            origin=self.probe.origin([entry], flags),
            samples=sum(len(chosen) for _, chosen in self._drawn(self.samples)),
            assumes_int32=self._sums_of(entry) != self._sums_of(self._as_typed),
            layers=measured.layers,
            left_out=measured.left_out,
            unsafe=safe.too_narrow,
            widened=list(dict.fromkeys([*safe.widened, *observed.widened])),
        )
        return SizingResult(finding, entry, safe.entry, observed.entry)

    @staticmethod
    def _sums_of(entry: Entry) -> set[object]:
        conversion = conversion_of(entry)
        specs = (settings.spec for settings in (conversion.default, *conversion.rules.values()))
        return {spec for spec in specs if spec and spec.sum}

    def _settled(self, layers: list[LayerSums], needed: _WidthOf, samples: int) -> _Resized:
        """Gives each layer the width that it needs in the very model that has those widths.

        Post-training steps fit other weights under other sums, a checkpoint's ranges hold only for
        its own formats, and fewer exponent bits round small sums more coarsely. So such a model is
        measured again, and its layers are widened until none needs it.
        """
        may_change = (
            bool(self._entry.post_training_steps)
            or self.probe.group.model.fine_tuning is not None
            or any(layer.is_float for layer in layers)
        )
        first_widths = widths = {layer.key: self._width(layer, needed) for layer in layers}
        while True:
            entry = with_widths(self._entry, self._converted, self._counted, widths)
            if not may_change:
                break
            layers = self._measure(entry, samples, "checking new widths").layers
            wider = {
                layer.key: self._width(layer, needed)
                for layer in layers
                if self._width(layer, needed) > widths.get(layer.key, 0)
            }
            if not wider:
                break
            widths = widths | wider
        too_narrow = []
        for layer in layers:
            width = needed(layer)
            if width is None or width > widths[layer.key]:
                too_narrow.append(layer.name)
        widened = [key[0] for key, width in widths.items() if width != first_widths.get(key)]
        return _Resized(entry, too_narrow, widened)

    def _width(self, layer: LayerSums, needed: _WidthOf) -> int:
        """Gives the width that a layer needs, or else the widest that a spec can have."""
        spec = self._routes[layer.name][layer.kind].forward
        return width_of(sum_format(with_sum_width(spec, needed(layer))))

    def _measure(self, entry: Entry, samples: int, what: str) -> Accumulators:
        """Measures each model that a run would deploy: two, if each half calibrates the other."""
        group = self.probe.group
        layers: list[LayerSums] = []
        left_out: dict[str, str] = {}
        for scoring_set, chosen in self._drawn(samples):
            model = self.probe.build_model(entry, scoring_set)
            batch_size = min(group.config.batch_size, _MOST_SAMPLES_AT_ONCE)
            batches = InOrder(chosen, batch_size, group.coding(entry, scoring_set))
            torch.manual_seed(group.seed)
            measured = measure_accumulators(model, self._inputs(batches, len(chosen), what))
            layers += measured.layers
            left_out |= measured.left_out
        return Accumulators(joined_by_layer(layers), left_out)

    def _inputs(self, batches: InOrder, count: int, what: str) -> Iterator[ModelInputs]:
        group = self.probe.group
        description = f"{group.model.label}: {self._entry.label}: {what}"
        with group.display.working(description, count) as advance:
            for codes, targets in batches:
                yield ModelInputs((codes.to(group.device),), {})
                advance(len(targets))

    def _drawn(self, samples: int) -> list[tuple[ScoringSet, Selection]]:
        """Shares some samples among the scoring sets. Each gets one at least."""
        images = self.probe.group.images
        scoring_sets = images.scoring_sets(self._entry.calibrates)
        drawn = []
        for number, scoring_set in enumerate(scoring_sets):
            count = max((samples + number) // len(scoring_sets), 1)
            places = scoring_set.scored.places
            if count < len(places):
                scored = images.evaluated.subset(places.numpy())
                places = places[torch.as_tensor(scored.sample(count, self.probe.group.seed).chosen)]
            drawn.append((scoring_set, Selection(images.test, places)))
        return drawn
