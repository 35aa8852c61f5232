"""Each layer's cost and harm in each spec, and the cheapest mixture under a budget of harm.

A mixture gives each layer its own spec. Its harm is estimated as the sum of its layers' harms.
"""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse
from torch import Tensor, nn

from mpbench.analysis.isolation import Isolation
from mpbench.analysis.probe import Probe
from mpbench.conversion.audit import Audit
from mpbench.conversion.counting import count_by_arithmetic
from mpbench.errors import InputError
from mpbench.formats.costs import MacCount
from mpbench.suite.energy import EnergyTable, NoPriceError
from mpbench.suite.entries import Entry
from mpbench.suite.images import ScoringSet

_SOLVER_SECONDS = 10
_TINY = 1e-9  # in place of a zero that would be divided by

Choice = tuple[int, ...]  # for each layer, the number of its spec


class Cost(StrEnum):
    """What a search makes least. Each member's value is its name for `--cost`."""

    MACS = "macs"
    BYTES = "bytes"
    ENERGY = "energy"

    def describe(self, table: EnergyTable) -> str:
        """Says in words what it counts."""
        if self is Cost.ENERGY:
            return f"microjoules a sample, an estimate of the arithmetic alone, from {table.source}"
        if self is Cost.MACS:
            return "operand and accumulator bits a MAC, with scales"
        return "bytes of weights, with scales"


@dataclass(frozen=True)
class LayerCosts:
    """What each layer that multiplies adds to the model's cost, in each spec.

    Attributes:
        names: The layers, in the order of the rows.
        costs: A row for each layer, and a column for each spec.
        network: A model with these layers, for rules to be checked against.
        counted: Each layer's MACs and kinds of operator.
    """

    names: list[str]
    costs: NDArray[np.float64]
    network: nn.Module
    counted: Audit

    def cost_of(self, choice: Choice) -> float:
        """Adds up the layers' costs in their chosen specs."""
        return float(self.costs[range(len(choice)), choice].sum())

    @property
    def least_cost(self) -> float:
        """The cost with each layer in its cheapest spec."""
        return self.cost_of(tuple(self.costs.argmin(1).tolist()))


@dataclass(frozen=True)
class Sensitivity:
    """Two tables, with a row for each layer that multiplies and a column for each spec.

    Attributes:
        harms: The task's divergence from float32, with that layer alone simulated.
        costs: What that layer adds to the model's cost.
    """

    harms: NDArray[np.float64]
    costs: NDArray[np.float64]

    def budget_range(self) -> tuple[float, float]:
        """Gives the total harm of the least harmful choice, and that of the cheapest."""
        least = max(float(self.harms.min(1).sum()), _TINY)
        of_cheapest = float(self.harms[range(len(self.harms)), self.costs.argmin(1)].sum())
        return least, max(of_cheapest, least)

    def cheapest_within(self, budget: float) -> Choice:
        """Finds the least cost whose layers' harms add up to no more than the budget.

        If the solver finds nothing in its time, each layer gets its least harmful spec.
        """
        layer_count, spec_count = self.harms.shape
        # There is one unknown for each layer and spec, which is 1 if the layer takes that spec.
        harms = (self.harms / budget).clip(max=2).ravel()
        specs_of_layer = sparse.kron(sparse.eye(layer_count), np.ones((1, spec_count)))
        one_spec_each = optimize.LinearConstraint(specs_of_layer, lb=1, ub=1)
        within_budget = optimize.LinearConstraint(harms, ub=1)
        costs = 1000 * self.costs.ravel() / max(self.costs.max(1).sum(), _TINY)
        solution = optimize.milp(
            costs + 1e-3 * harms,  # of two specs that cost the same, the less harmful one wins
            integrality=np.ones(harms.size, int),
            bounds=optimize.Bounds(0, 1),
            constraints=[one_spec_each, within_budget],
            options={"time_limit": _SOLVER_SECONDS},
        )
        if solution.x is None:
            return tuple(self.harms.argmin(1).tolist())
        return tuple(solution.x.reshape(layer_count, spec_count).argmax(1).tolist())


def count_costs(probe: Probe, entries: list[Entry], cost: Cost) -> LayerCosts:
    """Works out each layer's cost in each entry's arithmetic.

    Raises:
        InputError: No layer multiplies, or the cost is energy and some arithmetic has no price.
    """
    network = probe.converted(entries[0])
    counted = probe.count_macs(network)
    group = probe.group
    example = group.model.example().to(group.device)
    by_entry = [count_by_arithmetic(probe.converted(entry), example) for entry in entries]
    names = [name for name, layer in counted.layers.items() if layer.macs or name in by_entry[0]]
    if not names:
        raise InputError("the model has no layer that multiplies")
    table = group.config.energy_table()
    costs = np.zeros((len(names), len(entries)))
    for column, (entry, layers) in enumerate(zip(entries, by_entry, strict=True)):
        macs = sum(count.macs for counts in layers.values() for count in counts)
        for row, name in enumerate(names):
            counts = layers.get(name)
            if not counts:  # a normalisation, which is no product
                continue
            if cost is Cost.MACS:
                costs[row, column] = sum(count.macs * count.bits_per_mac for count in counts) / macs
            elif cost is Cost.BYTES:
                weight_count = _weight_count(network.get_submodule(name))
                costs[row, column] = weight_count * counts[0].weight_bits / 8
            else:
                costs[row, column] = _energy(table, counts, f"layer {name!r} of {entry.label}")
    return LayerCosts(names, costs, network, counted)


def _energy(table: EnergyTable, counts: list[MacCount], owner: str) -> float:
    try:
        return table.microjoules(counts)
    except NoPriceError as error:
        raise InputError(f"{owner} has no price: {error}") from None


def measure_harms(
    probe: Probe, entries: list[Entry], names: list[str], scoring_set: ScoringSet
) -> NDArray[np.float64]:
    """Simulates each named layer alone in each entry's arithmetic, on a scoring set's samples."""
    harms = np.zeros((len(names), len(entries)))
    task = probe.group.task
    exact: list[Tensor] = []
    with probe.group.display.working("each layer in each spec", harms.size) as advance:
        for column, entry in enumerate(entries):
            isolation = Isolation(probe, entry, scoring_set)
            if not exact:
                batches = probe.batches(isolation.float32_model, scoring_set)
                exact = [outputs for outputs, _ in batches]
            for row, name in enumerate(names):
                with isolation.only(name) as model:
                    batches = probe.batches(model, scoring_set)
                    for (outputs, _), expected in zip(batches, exact, strict=True):
                        share = len(expected) / len(scoring_set.scored)
                        harms[row, column] += share * task.divergence(outputs, expected)
                advance(1)
    return harms


def _weight_count(layer: nn.Module) -> int:
    """Counts a layer's own weights, without its biases."""
    return sum(weight.numel() for weight in layer.parameters(recurse=False) if weight.dim() > 1)
