"""Builds and runs one model in one arithmetic after another, as `mpbench run` would."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from mpbench.analysis.findings import Origin
from mpbench.conversion.audit import Audit, audit
from mpbench.conversion.convert import settle
from mpbench.conversion.routing import ROUTE
from mpbench.errors import InputError
from mpbench.formats.costs import bits_given_up
from mpbench.formats.settings import PRODUCT_KINDS
from mpbench.models.outputs import main_output
from mpbench.ops.precision import PLAIN_FLOAT32, Precision
from mpbench.suite.cells import deployed, prepared, ready_to_train
from mpbench.suite.columns import BASELINE
from mpbench.suite.entries import Entry
from mpbench.suite.group import CellGroup
from mpbench.suite.identity import identity_of
from mpbench.suite.images import Images, ScoringSet
from mpbench.suite.records import key_of, short_id
from mpbench.suite.starting_weights import StartingWeights
from mpbench.transforms.base import Fitting, registered_name
from mpbench.transforms.post_training.names import LEAST_SAMPLES_TO_FIT
from mpbench.transforms.steps import Convert

# Each layer's arithmetic, by the layer's name and then by the kind of operator, such as "conv".
Routes = dict[str, Mapping[str, Precision]]


class Probe:
    """One model under test, with its data and weights.

    Raises:
        InputError: The data is synthetic, an entry is not simulated layer by layer, has a user's
            step or would be fitted before it trains, or the float32 model is no better than chance.
    """

    def __init__(self, group: CellGroup, weights: StartingWeights | None = None) -> None:
        if group.images.data.synthetic:
            raise InputError("synthetic data has no accuracy to explain or to keep")
        for entry in group.plan.entries[1:]:
            if not entry.find(Convert):
                raise InputError(
                    f"{entry.label} has no spec for each layer, so it cannot be studied"
                )
            if any(map(registered_name, entry.steps)):  # whose harm would be laid on the spec
                raise InputError(f"only specs can be studied, and {entry.label} has a step too")
            if group.training and entry.post_training_steps:
                raise InputError(
                    "a training step is studied on the model's own weights, which the steps of "
                    f"{entry.label} would rewrite; leave them out, or use --mode eval"
                )
        self.group = group
        self.weights = weights or StartingWeights(group)
        self.weights.check()

    def limited_to(self, count: int) -> "Probe":
        """Returns a probe that evaluates only `count` samples, as under `--limit`.

        It returns itself if the suite trains, has its own limit, or has no more samples than that.
        """
        group = self.group
        if group.config.limit or group.training or len(group.images.evaluated) <= count:
            return self
        plan = replace(group.plan, config=group.config.model_copy(update={"limit": count}))
        images = Images(group.images.data, plan.model, plan.config, group.seed)
        return Probe(replace(group, plan=plan, images=images), self.weights)

    def converted(self, entry: Entry) -> nn.Module:
        """Builds the model in an entry's arithmetic, and neither calibrates nor fits it."""
        network = self.weights.network  # before the seed is set, since it may draw random numbers
        torch.manual_seed(self.group.seed)
        model = prepared(network, entry, self._example)
        settle(model, [self._example])
        return model.train(self.group.training)

    def build_model(
        self, entry: Entry, scoring_set: ScoringSet, fitting: Fitting = Fitting.DEPLOYED
    ) -> nn.Module:
        """Builds the model in an entry's arithmetic. Unless it trains, the set calibrates it."""
        model = self.converted(entry)
        if self.group.training:
            return ready_to_train(self.group, model, entry).train()
        return deployed(self.group, model, entry, scoring_set, fitting)

    @cached_property
    def can_fit(self) -> bool:
        """Whether there are samples enough for post-training steps, apart from the scored ones."""
        try:
            return self.group.images.calibration_count >= LEAST_SAMPLES_TO_FIT
        except InputError:  # the samples cannot be split
            return False

    def count_macs(self, model: nn.Module) -> Audit:
        """Counts each layer's MACs, and raises InputError if a product escapes the simulation."""
        was_training = model.training
        counted = audit(model.eval(), self._example)
        model.train(was_training)
        if counted.escapes:
            raise InputError(f"products escaped the simulation: {counted.escapes[0]}")
        return counted

    @torch.no_grad()
    def batches(self, model: nn.Module, scoring_set: ScoringSet) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs a model on a set's scored samples, and yields each batch's outputs and targets."""
        torch.manual_seed(self.group.seed)  # as a cell does before it evaluates
        for codes, targets in self.group.test_batches(Entry(BASELINE), scoring_set):
            yield main_output(model, codes.to(self.group.device)).cpu(), targets

    def origin(self, entries: Sequence[Entry], flags: str) -> Origin:
        """Says what a study of these entries was made on. `flags` are those that repeat it."""
        columns = self.group.columns(entries[0])
        digest = self.weights.digest()
        names = {
            "model": columns.model,
            "dataset": columns.dataset,
            "sample_id": columns.sample_id,
            "weights_id": short_id(digest),
            "flags": flags,
        }
        identities = [identity_of(self.group, entry, digest).key for entry in entries]
        key = key_of({"origin": names, "identities": identities})
        return Origin(**names, key=key, in_keywords=False)

    @cached_property
    def _example(self) -> Tensor:
        return self.group.model.example().to(self.group.device)


def routes_of(model: nn.Module) -> Routes:
    """Reads the arithmetic of each module of a converted model."""
    return {name: getattr(module, ROUTE).precisions for name, module in model.named_modules()}


def product_precision(routes: Routes, counted: Audit, name: str) -> Precision:
    """Gives the arithmetic of a layer's first kind of product, or float32 if it has none."""
    for kind in counted.layers[name].kinds:
        if kind in PRODUCT_KINDS:
            return routes[name].get(kind, PLAIN_FLOAT32)
    return PLAIN_FLOAT32


@dataclass(frozen=True)
class Widths:
    """The bits that one pass's MACs are charged for.

    Attributes:
        operand: The mean of the two factors' bits.
        sum: The running sum's. An exact sum is as wide as a quire.
        given_up: What a table multiplier saves on an operand's: see `bits_given_up`.
    """

    operand: float
    sum: float
    given_up: float = 0

    @classmethod
    def of_forward(cls, precision: Precision) -> "Widths":
        """Gives those of a layer's forward pass."""
        sides = {role: precision.format(role) for role in precision.forward.sides}
        spec = precision.forward.with_sides(**sides)
        return cls(*spec.bits, given_up=bits_given_up(spec))

    @property
    def total(self) -> float:
        """The bits a MAC."""
        return self.operand - self.given_up + self.sum
