"""Times a model's batches, in turns with its float32 baseline.

A machine's speed drifts, so only times from the same moment compare. The model's own batches cost
nothing to time. Now and then the baseline takes a turn on the batch that has just run, and that
gives one ratio. Turns are extra work, so they keep to a budget.
"""

import math
import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mpbench.heap import heap_end

Item = TypeVar("Item")
Shape = tuple[int, ...]
Work = Callable[[Tensor, Tensor], object]  # computes a batch, from its inputs and targets

_BUDGET = 0.1  # of the time that all other work takes
_STEADY_BUDGET = 0.02  # keeps some turns going to the end of a long run
_FREE_SECONDS = 0.1  # that a timer may spend whatever the budget, since nobody waits for them
_GOOD_SPREAD = 5.0  # percent; no more turns are needed
_SEVERAL_RATIOS = 6  # enough to show their own scatter
_MANY_RATIOS = 40  # more would not be worth their time
_RECENT = 12  # times of one shape, from which its scatter is judged
_MOST_HEAP_GROWTH = 2**24  # bytes; a batch that faults in more is still warming up
_MAD_TO_SD = 1.4826  # for a normal distribution
_MEDIAN_ERROR = 1.2533  # a median's standard error, over a mean's


@dataclass(frozen=True)
class Speed:
    """What a timer found. A figure is None if there was too little to time."""

    samples_per_sec: float | None
    slowdown: float | None
    slowdown_spread: float | None  # about two standard errors, in percent of the slowdown
    timing_seconds: float  # of the work that was done only to be timed


@dataclass
class Baseline:
    """A float32 model that takes turns with others, and the budget that their timers share.

    Attributes:
        work: Computes a batch in float32.
        prepare: Is called before each turn, and is not timed.
        seconds: Its times after a warm-up, for each shape of batch that it has run.
    """

    work: Work
    prepare: Callable[[], object] = lambda: None
    seconds: dict[Shape, list[float]] = field(default_factory=dict)
    spent: float = 0
    _start: float = field(default_factory=lambda: perf_counter())

    @property
    def credit(self) -> float:
        """The seconds that timing may still take. It is negative after an overdraft."""
        return _BUDGET * (perf_counter() - self._start - self.spent) - self.spent


@dataclass(frozen=True)
class _Batch:
    shape: Shape
    seconds: float
    # The first of each shape builds kernels and primitives, and any may grow the heap.
    is_warm: bool


@dataclass(frozen=True)
class _Turn:
    shape: Shape
    seconds: float
    follows: int  # the index of the model's last batch before it
    usual_seconds: float | None  # of the baseline's earlier batches of this shape


class Timer:
    """Times one model's batches. With a baseline, it finds the slowdown too.

    Args:
        device: Where the work runs.
        baseline: What the model takes turns with.
        is_baseline: Whether the model is that baseline itself, which needs no turns.
    """

    def __init__(
        self, device: torch.device, baseline: Baseline | None = None, is_baseline: bool = False
    ) -> None:
        self._device = device
        self._baseline = baseline
        self._is_baseline = is_baseline
        self._takes_turns = baseline is not None and not is_baseline
        self._spent = 0.0
        self._generators_in_use = threading.Lock()
        self.restart()

    def restart(self) -> None:
        """Forgets all that was timed."""
        self._batches: list[_Batch] = []
        self._warm_seconds: dict[Shape, list[float]] = {}
        self._turns: list[_Turn] = []
        self._seconds = 0.0
        self.load_state_dict((0, 0.0))

    def state_dict(self) -> tuple[float, ...]:
        """Gives the samples, their seconds and then the ratios, for a checkpoint."""
        return *self._totals(), *self._ratios()

    def load_state_dict(self, state: Sequence[float]) -> None:
        """Takes over what an earlier process timed. This one still has to warm up."""
        self._earlier_samples, self._earlier_seconds, *self._earlier_ratios = state

    def between_turns(self, batches: Iterable[Item]) -> Iterator[Item]:
        """Yields the batches, for a thread that may draw random numbers while it makes them.

        None is made during a turn, which would put those numbers back along with its own.
        """
        remaining = iter(batches)
        while True:
            with self._generators_in_use:
                batch = next(remaining, None)
            if batch is None:
                return
            yield batch

    @contextmanager
    def timing(self, inputs: Tensor) -> Iterator[None]:
        """Times the block, in which the model computes these inputs."""
        shape = _shape_of(inputs)
        heap_before = heap_end()
        start = device_time(self._device)
        yield
        seconds = device_time(self._device) - start
        is_warm = shape in self._warm_seconds and heap_end() - heap_before <= _MOST_HEAP_GROWTH
        self._batches.append(_Batch(shape, seconds, is_warm))
        self._seconds += seconds
        histories = [self._warm_seconds]
        if self._baseline and self._is_baseline:
            histories.append(self._baseline.seconds)
        for history in histories:
            times = history.setdefault(shape, [])
            if is_warm:
                times.append(seconds)

    def offer_turn(self, inputs: Tensor, targets: Tensor) -> None:
        """Lets the baseline compute the batch that was just timed, if a turn is due."""
        batch = self._batches[-1]
        # A turn waits for two warm batches, so that it has some on each side.
        if not (self._takes_turns and batch.is_warm and len(self._warm_seconds[batch.shape]) > 1):
            return
        cost = self._cost_of_turn(batch.shape)
        is_steady = self._spent + cost <= _STEADY_BUDGET * self._seconds
        if is_steady or self._is_worth(cost):
            with self._extra_work():
                self._take_turn(inputs, targets)

    def finish(self, work: Work, inputs: Tensor, targets: Tensor) -> None:
        """Repeats a batch and its turn, if there were too few batches and the budget allows it.

        Args:
            work: Computes a batch with the model, and must change nothing.
            inputs: Those of a batch that was timed.
            targets: That batch's.
        """
        shape = _shape_of(inputs)
        lacks_turn = self._takes_turns and not self._turns and self._ends_warm(shape)
        if lacks_turn and self._is_worth(self._cost_of_turn(shape)):
            with self._extra_work():
                self._take_turn(inputs, targets)
        while self._takes_turns or self._is_baseline:
            cost = self._last_seconds(shape)
            if self._takes_turns:
                cost += self._cost_of_turn(shape)
            if not self._is_worth(cost, repeats=True):
                return
            with self._extra_work():
                with self.timing(inputs):
                    work(inputs, targets)
                if self._takes_turns and self._ends_warm(shape):
                    self._take_turn(inputs, targets)

    @property
    def speed(self) -> Speed:
        """The figures so far."""
        samples, seconds = self._totals()
        is_warm = seconds > 0
        if not is_warm:  # a rough figure is better than none
            samples, seconds = sum(batch.shape[0] for batch in self._batches), self._seconds
        per_second = samples / seconds if seconds else None
        if self._is_baseline and per_second:
            return Speed(per_second, 1.0, 0.0 if is_warm else None, self._spent)
        ratios = self._ratios()
        return Speed(per_second, median(ratios) if ratios else None, self._spread(), self._spent)

    def _is_worth(self, cost: float, repeats: bool = False) -> bool:
        """Tells whether one more measurement is needed, and there are so many seconds for it."""
        assert self._baseline
        count = len(self._turns) + len(self._earlier_ratios)
        if self._is_baseline:
            count = sum(map(len, self._warm_seconds.values()))
        if count >= _MANY_RATIOS:
            return False
        if count == 0 and self._baseline.credit > 0:  # later timers make up for any overdraft
            return True
        is_free = cost <= _FREE_SECONDS / 3 and self._spent + cost <= _FREE_SECONDS
        if is_free and count < 2 * _SEVERAL_RATIOS:
            return True
        # Repeats cost the most, so a figure that is merely noisy is not worth the budget.
        is_affordable = cost <= self._baseline.credit and not (repeats and count >= _SEVERAL_RATIOS)
        if self._is_baseline or not (is_free or is_affordable):
            return False
        spread = self._spread()
        return spread is None or spread > _GOOD_SPREAD

    def _ends_warm(self, shape: Shape) -> bool:
        """Tells whether a turn now would have a warm batch of its shape to be compared with."""
        return any(batch.is_warm and batch.shape == shape for batch in self._batches[-2:])

    def _last_seconds(self, shape: Shape) -> float:
        return next(batch.seconds for batch in reversed(self._batches) if batch.shape == shape)

    def _cost_of_turn(self, shape: Shape) -> float:
        """Estimates a turn's seconds. A baseline that was never timed is as slow as the model."""
        assert self._baseline
        if shape not in self._baseline.seconds:
            return 2 * self._last_seconds(shape)  # with its warm-up
        return median(self._baseline.seconds[shape][-_RECENT:] or [self._last_seconds(shape)])

    def _take_turn(self, inputs: Tensor, targets: Tensor) -> None:
        baseline = self._baseline
        assert baseline
        shape = _shape_of(inputs)
        earlier = baseline.seconds.get(shape, [])[-_RECENT:]
        try:
            baseline.prepare()
            if shape not in baseline.seconds:
                baseline.work(inputs, targets)
                baseline.seconds[shape] = []
            heap_before = heap_end()
            start = device_time(self._device)
            baseline.work(inputs, targets)
            seconds = device_time(self._device) - start
        except Exception:  # such as no memory left, which must not fail or alter the model's run
            self._takes_turns = False
            return
        if heap_end() - heap_before > _MOST_HEAP_GROWTH:
            return
        baseline.seconds[shape].append(seconds)
        usual_seconds = median(earlier) if earlier else None
        self._turns.append(_Turn(shape, seconds, len(self._batches) - 1, usual_seconds))

    @contextmanager
    def _extra_work(self) -> Iterator[None]:
        """Charges the block to the budget, and puts back the random numbers that it draws."""
        assert self._baseline
        gpus = [self._device] if self._device.type == "cuda" else []
        with self._generators_in_use, torch.random.fork_rng(devices=gpus):
            start = perf_counter()
            python_state, numpy_state = random.getstate(), np.random.get_state()
            yield
            random.setstate(python_state)
            np.random.set_state(numpy_state)
        seconds = perf_counter() - start
        self._spent += seconds
        self._baseline.spent += seconds

    def _totals(self) -> tuple[float, float]:
        """Counts the samples and their seconds, where each batch takes the median of its shape."""
        seconds_by_shape = {shape: times for shape, times in self._warm_seconds.items() if times}
        in_warm_shapes = sum(
            batch.shape[0] for batch in self._batches if batch.shape in seconds_by_shape
        )
        if 2 * in_warm_shapes < sum(batch.shape[0] for batch in self._batches):
            # Most images have a size of their own, so only the very first batch is a warm-up.
            seconds_by_shape = defaultdict(list)
            for batch in self._batches[1:]:
                seconds_by_shape[batch.shape].append(batch.seconds)
        samples, seconds = self._earlier_samples, self._earlier_seconds
        for shape, times in seconds_by_shape.items():
            samples += shape[0] * len(times)
            seconds += median(times) * len(times)
        return samples, seconds

    def _ratios(self) -> list[float]:
        """Gives, for each turn, the median of the model's like batches around it over its time."""
        ratios = list(self._earlier_ratios)
        for turn in self._turns:
            around = self._batches[max(turn.follows - 1, 0) : turn.follows + 3]
            alike = [batch for batch in around if batch.is_warm and batch.shape == turn.shape]
            ratios.append(median(batch.seconds for batch in alike) / turn.seconds)
        return ratios

    def _spread(self) -> float | None:
        """Estimates two standard errors of the slowdown, in percent."""
        logarithms = [math.log(ratio) for ratio in self._ratios()]
        count = len(logarithms)
        if count >= _SEVERAL_RATIOS:
            middle = median(logarithms)
            deviation = _MAD_TO_SD * median(abs(value - middle) for value in logarithms)
            # Like Student's t, it is wider where the deviation comes from few values.
            return 100 * (2 + 8 / count) * _MEDIAN_ERROR * deviation / math.sqrt(count)

        # A few ratios may agree by chance, so each side's scatter from batch to batch counts too.
        own_scatter = _scatter(self._warm_seconds.values())
        if not (self._baseline and self._turns) or own_scatter is None:
            return None
        baseline_scatter = _scatter(self._baseline.seconds.values()) or own_scatter
        error = 2 * math.hypot(own_scatter / 2, baseline_scatter) / math.sqrt(count)
        if count > 1:
            return 100 * max(error, (max(logarithms) - min(logarithms)) / count)
        turn = self._turns[0]
        if turn.usual_seconds is None:  # nothing shows whether this one turn was disturbed
            return None
        return 100 * max(error, abs(math.log(turn.seconds / turn.usual_seconds)))


def device_time(device: torch.device) -> float:
    """Reads the clock, in seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()


def _shape_of(inputs: Tensor) -> Shape:
    # A user's loader may give any object that has a length and a method `to`.
    return tuple(inputs.shape) if isinstance(inputs, Tensor) else (len(inputs),)


def _scatter(times_by_shape: Iterable[list[float]]) -> float | None:
    """Estimates a time's relative standard deviation, or gives None if there are too few.

    It goes by the steps from each time to the next, so a slow drift does not count.
    """
    steps = [
        abs(math.log(later / earlier))
        for times in times_by_shape
        for earlier, later in pairwise(times[-_RECENT:])
    ]
    return _MAD_TO_SD * median(steps) / math.sqrt(2) if len(steps) > 1 else None
