"""Finds the cheapest assignment of a grid's specs to layers that keeps a model's accuracy.

A choice gives each layer a spec. It is uniform if all have the same one, and otherwise a mixture.
Its drop is how far the task's main metric, the headline, falls below float32's, and it fits if the
drop is small enough. The soft drop is the same in a smoother metric, such as the right class's mean
probability.

Post-training steps reach all of a model's layers, so a mixture gets each step that the grid names.
"""

import json
import math
import shlex
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from mpbench.analysis.editing import (
    FLOAT32_SPEC,
    conversion_of,
    rule_for,
    with_rules,
    with_spec,
    with_steps,
)
from mpbench.analysis.findings import Point, SearchFinding
from mpbench.analysis.flags import (
    FLOAT32_IN_GRID,
    flags_for,
    pattern_for,
    with_steps_text,
    without_hidden_rules,
)
from mpbench.analysis.probe import Probe
from mpbench.analysis.sensitivity import (
    Choice,
    Cost,
    LayerCosts,
    Sensitivity,
    count_costs,
    measure_harms,
)
from mpbench.data.batches import MOST_PIXELS_A_BATCH, Selection
from mpbench.data.dataset import Indices
from mpbench.errors import InputError
from mpbench.formats.costs import Datapath
from mpbench.suite.columns import BASELINE
from mpbench.suite.energy import NoPriceError
from mpbench.suite.entries import Entry, entries_of
from mpbench.suite.group import CellGroup
from mpbench.suite.images import ScoringSet
from mpbench.tasks.base import Scores, joined_scores
from mpbench.transforms.post_training.names import parse_steps
from mpbench.transforms.steps import Convert

_SENSITIVITY_SAMPLES = 48
_ROUNDS = 8
_MOST_FITTED_MIXTURES = 4  # with post-training steps, each of which can take minutes


@dataclass(frozen=True)
class SearchResult:
    """What a search ran, and the cheapest entry that fits, if any does."""

    finding: SearchFinding
    best: Entry | None


@dataclass(frozen=True)
class _Scored:
    """How one model does on one half of the samples."""

    scores: Scores
    headline: float
    soft_headline: float


@dataclass(frozen=True)
class _Attempt:
    """A choice that was run. Its drops are those on the searched half."""

    choice: Choice
    cost: float
    drop: float  # in the task's headline
    soft_drop: float  # in its soft headline, which moves less by chance
    held_out: _Scored  # only for the report, and never to choose by

    @property
    def is_uniform(self) -> bool:
        return len(set(self.choice)) == 1


class Search:
    """Searches on one half of a model's samples, and reports on the other.

    Raises:
        InputError: The grid has more than plain specs, or there are too few samples.
    """

    def __init__(self, probe: Probe, max_drop: float, cost: Cost) -> None:
        self.probe = probe
        self.max_drop = max_drop
        self.cost = cost
        self._entries = _entries_to_mix(probe.group)
        self._specs = [conversion_of(entry).spec for entry in self._entries]
        self._steps = parse_steps(
            [step for entry in self._entries for step in entry.post_training_steps]
        )
        self._attempts: dict[Choice, _Attempt] = {}

        images = probe.group.images
        if len(images.evaluated) < 2:
            raise InputError("search needs at least two samples: one half to search, one to report")
        searched, held_out = images.halves
        self.held_out = images.scoring_set(held_out, may_calibrate=searched)
        if self._steps:  # which would flatter the samples that they were fitted to
            self.searched = images.scoring_set(searched, may_calibrate=held_out)
        else:
            self.searched = self._scoring(searched, like=self.held_out)
        drawn = images.evaluated.subset(searched).sample(_harm_samples(probe), probe.group.seed)
        if len(drawn) < len(searched):
            self._sensitivity_set = self._scoring(searched[drawn.chosen], like=self.searched)
        else:
            self._sensitivity_set = self.searched

    def run(self) -> SearchResult:
        """Runs each uniform choice, and then mixtures under a budget of harm that it bisects."""
        layer_count = len(self._layers.names)  # first, since a layer may have no price
        searched_baseline, held_out_baseline = self._baselines
        uniform = [self._attempt((number,) * layer_count) for number in range(len(self._specs))]
        soft_limit = self._soft_limit(uniform)
        if self._steps:
            self._try_fitted_mixtures(soft_limit)
        else:
            self._try_mixtures(soft_limit)

        attempts = list(self._attempts.values())
        fitting = [attempt for attempt in attempts if self._fits(attempt, soft_limit)]
        best = min(fitting, key=lambda attempt: (attempt.cost, attempt.soft_drop), default=None)
        points = [
            self._point(attempt, fits=attempt in fitting, is_best=attempt is best)
            for attempt in attempts
        ]
        group = self.probe.group
        finding = SearchFinding(
            title=f"{group.model.label} within {group.task.study_terms.gap_text(self.max_drop)}",
            origin=self.probe.origin(self._entries, self._flags()),
            terms=group.task.study_terms,
            max_drop=self.max_drop,
            cost=self.cost.describe(group.config.energy_table()),
            samples=(len(self.searched.scored), len(self.held_out.scored)),
            baseline=(searched_baseline.headline, held_out_baseline.headline),
            points=sorted(points, key=lambda point: point.cost),
        )
        return SearchResult(finding, self._entry_for(best.choice) if best else None)

    def _scoring(self, indices: Indices, like: ScoringSet) -> ScoringSet:
        """Gives a set that scores these samples, and calibrates as another does."""
        scored = Selection(self.probe.group.images.test, torch.from_numpy(indices))
        return replace(like, scored=scored)

    def _score_halves(self, entry: Entry) -> tuple[_Scored, _Scored]:
        """Scores the searched half and the held-out one, with one model if they calibrate alike."""
        model = self.probe.build_model(entry, self.searched)
        searched = self._score(model, self.searched)
        if self.held_out.calibration is not self.searched.calibration:
            model = self.probe.build_model(entry, self.held_out)
        return searched, self._score(model, self.held_out)

    def _score(self, model: nn.Module, half: ScoringSet) -> _Scored:
        task = self.probe.group.task
        by_batch, soft_sums = [], []
        for outputs, targets in self.probe.batches(model, half):
            by_batch.append(task.score(outputs, targets))
            if (soft := task.soft_headline(outputs, targets)) is not None:
                soft_sums.append(soft * len(targets))
        scores = joined_scores(by_batch)
        headline = task.headline_of(scores)
        return _Scored(
            scores, headline, sum(soft_sums) / len(half.scored) if soft_sums else headline
        )

    @cached_property
    def _baselines(self) -> tuple[_Scored, _Scored]:
        """How float32 does on the searched half, and on the held-out one."""
        return self._score_halves(Entry(BASELINE))

    @cached_property
    def _layers(self) -> LayerCosts:
        return count_costs(self.probe, self._entries, self.cost)

    @cached_property
    def _numbers_to_mix(self) -> list[int]:
        """One entry for each spec. Of `int8` and `int8+ptq`, it is the one with more steps."""
        numbers = range(len(self._entries))
        by_steps = sorted(numbers, key=lambda n: (len(self._entries[n].post_training_steps), -n))
        return sorted({self._specs[number].value: number for number in by_steps}.values())

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        """Has a column for each of `_numbers_to_mix`."""
        numbers = self._numbers_to_mix
        entries = [with_steps(self._entries[number], self._steps) for number in numbers]
        harms = measure_harms(self.probe, entries, self._layers.names, self._sensitivity_set)
        return Sensitivity(harms, self._layers.costs[:, numbers])

    def _cheapest_within(self, budget: float) -> Choice:
        columns = self._sensitivity.cheapest_within(budget)
        return tuple(self._numbers_to_mix[column] for column in columns)

    def _soft_limit(self, uniform: list[_Attempt]) -> float:
        """Returns the limit on a mixture's soft drop.

        It is `max_drop`, or the soft drop of the cheapest uniform choice that fits if that is more.
        """
        fitting = [attempt for attempt in uniform if attempt.drop <= self.max_drop]
        if not fitting:
            return self.max_drop
        cheapest = min(fitting, key=lambda attempt: attempt.cost)
        return max(self.max_drop, cheapest.soft_drop)

    def _fits(self, attempt: _Attempt, soft_limit: float) -> bool:
        if attempt.drop > self.max_drop:
            return False
        # A mixture was chosen on these very samples, so it must pass a smoother measure too.
        return attempt.is_uniform or attempt.soft_drop <= soft_limit

    def _try_mixtures(self, soft_limit: float) -> None:
        """Bisects the budget of harm on a logarithmic scale, and runs each budget's choice."""
        low, high = self._sensitivity.budget_range()
        with self.probe.group.display.working("checking mixtures", _ROUNDS + 1) as advance:
            self._attempt(self._cheapest_within(low))
            for _ in range(_ROUNDS):
                advance(1)
                budget = math.sqrt(low * high)
                attempt = self._attempt(self._cheapest_within(budget))
                if self._fits(attempt, soft_limit):
                    low = budget
                else:
                    high = budget

    def _try_fitted_mixtures(self, soft_limit: float) -> None:
        """Bisects as `_try_mixtures` does, but fits only a few, which must save something."""
        if self._cost_to_beat(soft_limit) <= self._layers.least_cost:
            return
        if len(self._numbers_to_mix) == 1:
            return
        low, high = self._sensitivity.budget_range()
        most_attempts = len(self._attempts) + _MOST_FITTED_MIXTURES
        with self.probe.group.display.working("checking mixtures", _ROUNDS) as advance:
            for _ in range(_ROUNDS):
                if len(self._attempts) == most_attempts:
                    return
                budget = math.sqrt(low * high)
                choice = self._cheapest_within(budget)
                saves = self._layers.cost_of(choice) < self._cost_to_beat(soft_limit)
                if not saves or self._fits(self._attempt(choice), soft_limit):
                    low = budget
                else:
                    high = budget
                advance(1)

    def _cost_to_beat(self, soft_limit: float) -> float:
        """Gives the least cost of the choices so far that fit."""
        attempts = self._attempts.values()
        costs = [attempt.cost for attempt in attempts if self._fits(attempt, soft_limit)]
        return min(costs, default=math.inf)

    def _attempt(self, choice: Choice) -> _Attempt:
        """Runs a choice, unless it has been run."""
        if choice not in self._attempts:
            baseline, _ = self._baselines
            scored, held_out = self._score_halves(self._entry_for(choice))
            self._attempts[choice] = _Attempt(
                choice,
                cost=self._layers.cost_of(choice),
                drop=self._drop(baseline.headline, scored.headline),
                soft_drop=self._drop(baseline.soft_headline, scored.soft_headline),
                held_out=held_out,
            )
        return self._attempts[choice]

    def _drop(self, baseline: float, figure: float) -> float:
        """Gives how much worse a figure is than float32's."""
        drop = self.probe.group.task.study_terms.sign * (baseline - figure) + 0.0  # never -0
        # Rounded, so that the subtraction's error cannot put a drop past its limit.
        return math.inf if math.isnan(drop) else float(f"{drop:.10g}")

    def _point(self, attempt: _Attempt, fits: bool, is_best: bool) -> Point:
        """Describes an attempt, with its drop on the held-out half."""
        _, baseline = self._baselines
        scored = attempt.held_out
        p_value = self.probe.group.task.compare(scored.scores, baseline.scores).get("p_value")
        names = [self._name(number, attempt.is_uniform) for number in sorted(attempt.choice)]
        return Point(
            layers=dict(Counter(names)),
            cost=attempt.cost,
            drop=attempt.drop,
            held_out_drop=self._drop(baseline.headline, scored.headline),
            p_value=math.nan if p_value is None else p_value,  # a task may have no test
            uniform=attempt.is_uniform,
            fits=fits,
            best=is_best,
        )

    def _name(self, number: int, is_uniform: bool = True) -> str:
        """Writes a spec with its steps: those that it was given, or in a mixture the grid's."""
        entry = self._entries[number]
        if not is_uniform:
            entry = with_steps(entry, self._steps)
        return with_steps_text(self._specs[number].text, entry)

    def _entry_for(self, choice: Choice) -> Entry:
        """Returns an entry with a choice's commonest spec, and rules for the other layers.

        The suite's own rules come first, so they win.
        """
        numbers = dict(zip(self._layers.names, choice, strict=True))
        commonest = max(range(len(self._specs)), key=choice.count)
        default = numbers.get("", commonest)  # no rule names the model's own forward
        exceptions = [name for name, number in numbers.items() if number != default]
        entry = self._entries[default]
        rules = dict(conversion_of(entry).layer)
        # A rule covers the layers inside its own, so those come first, whatever their spec.
        for name in sorted(numbers, key=lambda name: -name.count(".")):
            is_inside_exception = any(name.startswith(f"{outer}.") for outer in exceptions)
            if numbers[name] != default or is_inside_exception:
                rules.setdefault(pattern_for(name), rule_for(self._specs[numbers[name]]))
        entry = with_rules(entry, rules)
        entry = without_hidden_rules(entry, self._layers.network, self._layers.counted)
        return with_steps(entry, self._steps) if exceptions else entry

    def _flags(self) -> str:
        grid = ",".join(map(self._name, range(len(self._entries))))
        flags = flags_for(self._entries[0], self.probe.group, grid, for_study=True)
        flags += f" --max-drop {self.max_drop!r} --cost {self.cost}"
        figures = self.probe.group.config.energy
        if figures and self.cost is Cost.ENERGY:
            table = json.dumps(figures.model_dump(exclude_defaults=True), ensure_ascii=False)
            flags += f" --energy {shlex.quote(table)}"
        return flags


def check_prices(group: CellGroup) -> None:
    """Refuses a grid with a spec that the energy table cannot price. It needs no weights."""
    table = group.config.energy_table()
    for entry in _entries_to_mix(group):
        if conversion := entry.find(Convert):
            try:
                table.mac_picojoules(Datapath.of(conversion.spec.value))
            except NoPriceError as error:
                raise InputError(f"{conversion.spec.text} has no price: {error}") from None


def _harm_samples(probe: Probe) -> int:
    """Counts the samples that harm is measured on. Their float32 outputs stay in memory."""
    if not probe.group.images.test.may_differ_in_size:
        return _SENSITIVITY_SAMPLES
    pixels = math.prod(probe.group.model.preprocessing.input_size[1:])
    return min(_SENSITIVITY_SAMPLES, math.ceil(MOST_PIXELS_A_BATCH / pixels))


def _entries_to_mix(group: CellGroup) -> list[Entry]:
    """Lists the grid's entries, with float32 last if the grid names it."""
    config = group.config
    grid = {item.lower() for item in config.grid}
    for recipe in sorted(config.recipes):
        if any(item == recipe or item.startswith(f"{recipe}+") for item in grid):
            raise InputError(f"search chooses among specs, and {recipe!r} is a recipe")
    entries = group.plan.entries[1:]
    if BASELINE in grid:
        _, float32_entry = entries_of(config.model_copy(update={"grid": [FLOAT32_IN_GRID]}))
        entries.append(with_spec(float32_entry, FLOAT32_SPEC))
    return entries
