"""Timing in turns with the baseline, on a clock that only the pretend work moves."""

import random
from itertools import cycle

import numpy as np
import pytest
import torch

from mpbench.training import timing
from mpbench.training.timing import Baseline, Timer

CPU = torch.device("cpu")
BATCH = torch.zeros(32, 1)


class Machine:
    """A clock, and work that takes so many seconds a sample on it."""

    def __init__(self):
        self.now = 0.0
        self.heap_end = 0
        self.pace = lambda: 1.0

    def work(self, seconds_a_sample, warm_up=0.0):
        shapes = set()

        def compute(inputs, _targets):
            self.now += seconds_a_sample * len(inputs) * self.pace()
            if inputs.shape not in shapes:
                self.now += warm_up
            shapes.add(inputs.shape)

        return compute


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(timing, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(timing, "heap_end", lambda: machine.heap_end)
    return machine


def timed(timer, work, batches):
    for inputs in batches:
        with timer.timing(inputs):
            work(inputs, None)
        timer.offer_turn(inputs, None)
    timer.finish(work, max(batches, key=len), None)
    return timer.speed


def timed_baseline(machine, batches, seconds_a_sample=0.02):
    baseline = Baseline(machine.work(seconds_a_sample))
    timed(Timer(CPU, baseline, is_baseline=True), baseline.work, batches)
    return baseline


def test_neither_side_is_timed_while_it_warms_up(machine):
    baseline = Baseline(machine.work(0.01, warm_up=5))
    speed = timed(Timer(CPU, baseline), machine.work(0.03, warm_up=50), [BATCH] * 8 + [BATCH[:5]])
    assert speed.slowdown == pytest.approx(3)
    assert speed.samples_per_sec == pytest.approx(1 / 0.03)


def test_a_batch_or_a_turn_that_grows_the_heap_does_not_count(machine):
    def growing_at_first(seconds, calls):
        remaining = iter(range(calls))

        def compute(_inputs, _targets):
            machine.now += seconds
            if next(remaining, None) is not None:
                machine.heap_end += 2**30
                machine.now += 1

        return compute

    timer = Timer(CPU, Baseline(growing_at_first(1, calls=2)))
    speed = timed(timer, growing_at_first(8, calls=7), [BATCH] * 12)
    assert (speed.slowdown, speed.samples_per_sec) == (8, 4)


def test_a_machine_that_has_slowed_since_the_baseline_ran_changes_nothing(machine):
    baseline = timed_baseline(machine, [BATCH] * 30)
    machine.pace = lambda: 2.0
    speed = timed(Timer(CPU, baseline), machine.work(0.06), [BATCH] * 30)
    assert speed.slowdown == pytest.approx(3)
    assert speed.slowdown_spread < 1


def test_a_few_stalls_move_no_figure(machine):
    baseline = timed_baseline(machine, [BATCH] * 200)
    machine.pace = cycle([1.0] * 10 + [9.0]).__next__
    speed = timed(Timer(CPU, baseline), machine.work(0.06), [BATCH] * 200)
    assert speed.slowdown == pytest.approx(3)
    assert speed.samples_per_sec == pytest.approx(1 / 0.06)


def test_a_lone_turn_that_was_disturbed_has_a_wide_spread(machine):
    baseline = timed_baseline(machine, [BATCH] * 8)
    baseline.work = machine.work(0.04)
    assert timed(Timer(CPU, baseline), machine.work(0.022), [BATCH] * 8).slowdown_spread > 30


@pytest.mark.parametrize(("noise", "least", "most"), [(0.02, 0, 0.05), (0.3, 0.8, 1)])
def test_the_spread_follows_the_noise(machine, noise, least, most):
    generator = random.Random(0)
    machine.pace = lambda: generator.lognormvariate(0, noise)
    speeds = []
    for _ in range(100):
        baseline = timed_baseline(machine, [BATCH] * 8)
        speeds.append(timed(Timer(CPU, baseline), machine.work(0.04), [BATCH] * 8))
    usable = [speed.slowdown for speed in speeds if speed.slowdown_spread <= 10]
    assert least <= 1 - len(usable) / 100 <= most
    assert sum(abs(slowdown / 2 - 1) > 0.15 for slowdown in usable) <= 1


@pytest.mark.parametrize("slowdown", [1, 1.2, 3, 20])
@pytest.mark.parametrize("batches", [1, 2, 8, 100])
def test_a_group_of_cells_keeps_to_its_budget(machine, slowdown, batches):
    generator = random.Random(0)
    machine.pace = lambda: generator.uniform(0.7, 1)  # so that more turns are always wanted
    baseline = timed_baseline(machine, [BATCH] * batches)
    work = machine.work(0.02 * slowdown)
    speeds = [timed(Timer(CPU, baseline), work, [BATCH] * batches) for _ in range(30)]
    overdraft = 0.02 * len(BATCH) * (1 + slowdown)
    assert baseline.spent <= 0.1 * (machine.now - baseline.spent) + overdraft
    assert all(speed.samples_per_sec for speed in speeds)
    if batches * slowdown > 20:
        assert all(speed.slowdown for speed in speeds)


def test_one_short_batch_is_repeated_until_its_figure_is_sound(machine):
    baseline = timed_baseline(machine, [BATCH], 1e-5)
    speed = timed(Timer(CPU, baseline), machine.work(4e-5, warm_up=0.01), [BATCH])
    assert speed.slowdown == pytest.approx(4)
    assert speed.slowdown_spread < 1
    assert speed.timing_seconds <= 0.1


def test_images_of_mixed_sizes_are_compared_only_with_their_like(machine):
    def by_width(factor):
        def compute(inputs, _targets):
            machine.now += factor * inputs.shape[1]

        return compute

    batches = [torch.zeros(1, width) for width in (1, 7, 3, 7, 1, 1, 3) * 30]
    speed = timed(Timer(CPU, Baseline(by_width(1))), by_width(3), batches)
    assert speed.slowdown == pytest.approx(3)
    assert speed.samples_per_sec == pytest.approx(7 / (3 * 23), rel=0.01)

    all_different = [torch.zeros(1, width) for width in range(1, 22)]
    speed = timed(Timer(CPU), by_width(1), all_different)
    assert speed.samples_per_sec == pytest.approx(20 / sum(range(2, 22)))


def test_a_baseline_that_runs_out_of_memory_costs_only_the_slowdown(machine):
    def too_large(_inputs, _targets):
        raise torch.OutOfMemoryError

    speed = timed(Timer(CPU, Baseline(too_large)), machine.work(0.5), [BATCH] * 8)
    assert (speed.samples_per_sec, speed.slowdown, speed.slowdown_spread) == (2, None, None)


def test_turns_draw_no_random_numbers(machine):
    def draw(*_batch):
        machine.now += 1
        return torch.rand(1).item(), random.random(), np.random.random()

    def draws_after(batches):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        if batches:
            assert timed(Timer(CPU, Baseline(draw)), machine.work(1), batches).slowdown
        return draw()

    assert draws_after([BATCH] * 8) == draws_after([])


def test_a_resumed_timer_keeps_its_figures_and_warms_up_again(machine):
    first = Timer(CPU, Baseline(machine.work(0.01)))
    before = timed(first, machine.work(0.03), [BATCH] * 200)
    resumed = Timer(CPU, Baseline(machine.work(0.01, warm_up=9)))
    resumed.load_state_dict(first.state_dict())
    assert resumed.speed.slowdown == before.slowdown
    assert resumed.speed.slowdown_spread == before.slowdown_spread
    after = timed(resumed, machine.work(0.03, warm_up=99), [BATCH] * 3)
    assert after.samples_per_sec == pytest.approx(before.samples_per_sec)


def test_a_restart_forgets_the_batches_that_were_too_large(machine):
    timer = Timer(CPU, Baseline(machine.work(0.01)))
    timed(timer, machine.work(0.09), [BATCH] * 50)
    timer.restart()
    speed = timed(timer, machine.work(0.02), [BATCH[:16]] * 20)
    assert (speed.slowdown, speed.samples_per_sec) == pytest.approx((2, 50))


def test_a_gpu_is_waited_for_on_both_sides_of_a_batch(machine, monkeypatch):
    queued = [7.0]

    def synchronize(_device):
        machine.now += sum(queued)
        queued.clear()

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    speed = timed(Timer(torch.device("cuda")), lambda *_: queued.append(4.0), [BATCH])
    assert speed.samples_per_sec == 8
