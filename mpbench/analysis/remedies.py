"""Measures the remedies that suit a spec's faults, and offers the cheapest that is seen to work."""

import sys
from dataclasses import dataclass, field, replace

from torch import nn

from mpbench.analysis.candidates import Candidate, candidates_for, cast_directly
from mpbench.analysis.editing import conversion_of, loss_scale_of, with_steps
from mpbench.analysis.findings import LayerStudy, Trial
from mpbench.analysis.flags import flags_for, without_hidden_rules
from mpbench.analysis.layers import References
from mpbench.analysis.measures import decibels
from mpbench.analysis.probe import Probe, Widths, product_precision, routes_of
from mpbench.conversion.audit import Audit
from mpbench.conversion.convert import precisions_in
from mpbench.formats import FLOAT32
from mpbench.suite.columns import BASELINE
from mpbench.suite.entries import Entry
from mpbench.tasks.base import joined_scores

_HARMLESS_POINTS = 1
_HARMLESS_SHARE = 0.01  # of float32's figure, for a metric that is not in percent
_HARMLESS_DECIBELS = 20
_LEAST_GAIN_DECIBELS = 3
_MOST_FITS = 5  # of remedies with post-training steps, each of which can take minutes
_ENOUGH = 0.9  # a remedy that gains this share of the best one's gain is near the best


@dataclass(frozen=True)
class Verdict:
    """Whether a spec does harm, and what mends it. The fields are those of `ExplainFinding`."""

    score: float
    goal: float
    scored_samples: int
    harmless: bool
    remedies: list[Trial] = field(default_factory=list)
    remedy: Trial | None = None


@dataclass(frozen=True)
class Remedies:
    """Scores an entry, and changes to it, with the scales and batches that a run would have."""

    probe: Probe
    entry: Entry
    references: References
    model: nn.Module  # the entry's, calibrated for the first scoring set
    counted: Audit  # each layer's MACs and kinds of operator

    def find(self, layers: list[LayerStudy]) -> Verdict:
        """Scores the spec and, if it does harm, each remedy. `layers` starts with the worst."""
        verdict = self._find(layers)
        return replace(
            verdict,
            score=self._sign * verdict.score,
            goal=self._sign * verdict.goal,
            remedies=[self._signed(trial) for trial in verdict.remedies],
            remedy=verdict.remedy and self._signed(verdict.remedy),
        )

    @property
    def _sign(self) -> int:
        """Until `find` returns, scores are multiplied by this, so that more is better."""
        group = self.probe.group
        return 1 if group.training else group.task.study_terms.sign

    def _signed(self, trial: Trial) -> Trial:
        return replace(trial, score=self._sign * trial.score)

    def _find(self, layers: list[LayerStudy]) -> Verdict:
        group = self.probe.group
        unchanged = self._measure(Candidate("as it is", self.entry), self.model)
        if group.training:
            goal: float = _HARMLESS_DECIBELS
            harmless_score = goal
            samples = len(self.references.batch.targets)
        else:
            goal = self._measure(Candidate(BASELINE, Entry(BASELINE))).score
            in_points = group.task.study_terms.unit == "%"
            margin = _HARMLESS_POINTS if in_points else _HARMLESS_SHARE * abs(goal)
            harmless_score = goal - margin
            samples = len(group.images.evaluated)
        if not layers or unchanged.score >= harmless_score:
            return Verdict(unchanged.score, goal, samples, harmless=True)

        candidates = candidates_for(self.entry, layers, group.training)
        trials = self._measure_all(candidates, harmless_score)
        return Verdict(
            unchanged.score,
            goal,
            samples,
            harmless=False,
            remedies=[unchanged, *trials],
            remedy=_choose(unchanged, trials, goal, harmless_score, group.training),
        )

    def _measure_all(self, candidates: list[Candidate], harmless_score: float) -> list[Trial]:
        """Measures the direct casts, and then from the cheapest a few that have to be fitted.

        Once a remedy leaves no harm, only cheaper ones are fitted, besides the steps on their own.
        """
        direct = [candidate for candidate in candidates if not candidate.needs_fit]
        to_fit = self._cheapest_first(
            [candidate for candidate in candidates if candidate.needs_fit]
        )
        trials = []
        display = self.probe.group.display
        with display.working("trying remedies", len(direct) + len(to_fit)) as advance:
            for candidate in direct:
                trials.append(self._measure(candidate))
                advance(1)
            fits_left = _MOST_FITS
            for bits, candidate in to_fit:
                harmless = [trial for trial in trials if trial.score >= harmless_score]
                is_cheaper = all(bits < trial.bits for trial in harmless)
                is_wanted = is_cheaper or self._adds_only_steps(candidate)
                if is_wanted and fits_left:
                    trials.append(self._measure(candidate))
                    fits_left -= 1
                elif is_wanted and self.entry.post_training_steps:  # or else that has been measured
                    trials.append(self._measure(cast_directly(candidate)))
                advance(1)
        return trials

    def _adds_only_steps(self, candidate: Candidate) -> bool:
        return with_steps(candidate.entry, self.entry.post_training_steps) == self.entry

    def _cheapest_first(self, to_fit: list[Candidate]) -> list[tuple[float, Candidate]]:
        """Pairs candidates with their bits a MAC, after any that meet the cause."""
        if not (to_fit and self.probe.can_fit):
            return []
        priced = []
        for candidate in to_fit:
            bits, _ = self._cost(self.probe.converted(self._runnable(candidate)))
            priced.append((bits, candidate))
        return sorted(priced, key=lambda pair: (not pair[1].meets_cause, pair[0]))

    def _runnable(self, candidate: Candidate) -> Entry:
        return without_hidden_rules(candidate.entry, self.model, self.counted)

    def _measure(self, candidate: Candidate, built: nn.Module | None = None) -> Trial:
        """Scores a candidate. `built` is its model for the first scoring set, if there is one."""
        group = self.probe.group
        entry = self._runnable(candidate)
        model, score = self._gradient_snr(entry) if group.training else self._evaluate(entry, built)
        bits, narrow_macs = self._cost(model)
        flags = flags_for(entry, group)
        trial = Trial(candidate.words, score, flags, bits, narrow_macs, candidate.meets_cause)
        return self._signed(trial)

    def _gradient_snr(self, entry: Entry) -> tuple[nn.Module, float]:
        """Returns the entry's model, and the SNR of its whole gradient on one batch."""
        model = self.probe.build_model(entry, self.probe.group.images.whole)
        batch = self.references.batch.scaled_for(model, loss_scale_of(entry))
        snr = decibels(batch.run(model).whole_gradient, self.references.in_float32.whole_gradient)
        assert snr is not None
        return model, snr

    def _evaluate(self, entry: Entry, built: nn.Module | None) -> tuple[nn.Module, float]:
        """Returns the model of the last scoring set, and the main metric over all the sets."""
        group = self.probe.group
        scores = []
        for number, scoring_set in enumerate(group.images.scoring_sets(entry.calibrates)):
            if number == 0 and built is not None:
                model = built
            else:
                model = self.probe.build_model(entry, scoring_set)
            scores += [group.task.score(*batch) for batch in self.probe.batches(model, scoring_set)]
        return model, group.task.headline_of(joined_scores(scores))

    def _cost(self, model: nn.Module) -> tuple[float, float]:
        """Gives the bits a MAC, and the percentage of MACs whose operands got no wider."""
        if not precisions_in(model):
            return 2 * FLOAT32.bits, 0
        counted = self.probe.count_macs(model)
        routes = routes_of(model)
        narrow_bits, _ = conversion_of(self.entry).spec.value.bits
        bits = narrow_macs = 0.0
        for name, layer in counted.layers.items():
            precision = product_precision(routes, counted, name)
            forward = Widths.of_forward(precision)
            operand_bits, mac_bits = forward.operand, forward.total
            if self.probe.group.training:  # two of a step's three products are in the backward pass
                backward = Widths(*precision.backward.bits)
                operand_bits = (operand_bits + 2 * backward.operand) / 3
                mac_bits = (mac_bits + 2 * backward.total) / 3
            share = layer.macs / max(counted.macs, 1)
            bits += share * mac_bits
            if operand_bits <= narrow_bits:
                narrow_macs += 100 * share
        return bits, narrow_macs


def _choose(
    unchanged: Trial, trials: list[Trial], goal: float, harmless_score: float, training: bool
) -> Trial | None:
    """Picks the remedy to offer, or returns None if none helps.

    A remedy that keeps most MACs narrow, and wins back half of the lost score, rules out those that
    cost more bits than any such. Among those that come near the best, or leave no harm, one that
    widens the overflowing sums is preferred, and then the one with the fewest bits.
    """
    # Gains count from no skill at all: an accuracy of 0, or twice float32's error.
    useless = goal - abs(goal)
    start = max(unchanged.score, -sys.float_info.max)
    if training or any(trial.score > useless for trial in trials):
        start = max(start, useless)

    def gain(trial: Trial) -> float:
        return min(trial.score, goal) - start

    def preference(trial: Trial) -> tuple[bool, bool, float, float]:
        costs_bits = trial.bits > unchanged.bits
        return not trial.meets_cause, costs_bits, round(trial.bits, 1), -trial.score

    least_gain = _LEAST_GAIN_DECIBELS if training else 0
    helpful = [trial for trial in trials if gain(trial) > least_gain]
    if not helpful:
        return None
    half_the_gap = (goal - start) / 2
    narrow = [trial for trial in helpful if trial.narrow_macs > 50 and gain(trial) >= half_the_gap]
    most_bits = max(trial.bits for trial in narrow or helpful)
    eligible = [trial for trial in helpful if trial.bits <= most_bits]
    enough_gain = min(_ENOUGH * max(map(gain, eligible)), harmless_score - start)
    return min((trial for trial in eligible if gain(trial) >= enough_gain), key=preference)
