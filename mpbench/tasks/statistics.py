"""How much of an accuracy, or of a gap between two, is the luck of the sample.

The exact tests are cached: each takes SciPy a millisecond, and a table repeats many counts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

SIGNIFICANCE = 0.05
RESAMPLES = 1000

# From how often each sample was drawn, as [resample, sample], to the figure of each resample.
Statistic = Callable[[NDArray[np.float64]], NDArray[np.float64]]

_RESAMPLES_AT_ONCE = 100


@dataclass(frozen=True)
class StatisticsTerms:
    """The words in a report's "Methods" for a task's intervals and its paired test."""

    intervals: str
    paired_test: str


BOOTSTRAP_TERMS = StatisticsTerms(
    intervals=f"the middle 95% of {RESAMPLES:,} bootstrap resamples of the samples",
    paired_test="a two-sided paired bootstrap test",
)


@dataclass(frozen=True)
class Bootstrap:
    """A figure on each of many redraws of the samples. Every model gets the same redraws."""

    values: NDArray[np.float64]

    @classmethod
    def of(cls, statistic: Statistic, samples: int) -> "Bootstrap":
        """Draws so many samples with replacement, again and again."""
        generator = np.random.default_rng(0)
        chances = np.full(samples, 1 / samples)
        parts = []
        for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
            counts = generator.multinomial(samples, chances, size=_RESAMPLES_AT_ONCE)
            parts.append(statistic(counts.astype(np.float64)))
        return cls(np.concatenate(parts))

    def interval(self) -> tuple[float, float]:
        """Gives the ends of the figure's 95% percentile interval."""
        low, high = np.nanquantile(self.values, [SIGNIFICANCE / 2, 1 - SIGNIFICANCE / 2])
        return float(low), float(high)

    def p_value(self, baseline: "Bootstrap") -> float:
        """Gives the two-sided paired p-value: twice the share of redraws where the gap turns."""
        gaps = np.nan_to_num(self.values - baseline.values)
        turned = min(np.count_nonzero(gaps <= 0), np.count_nonzero(gaps >= 0))
        return min(2 * (int(turned) + 1) / (len(gaps) + 1), 1)


def bootstrap_columns(metrics: tuple[str, ...]) -> tuple[str, ...]:
    """Names the columns of each metric's interval and paired test. The first is the headline."""
    columns: list[str] = []
    for name in metrics:
        p_value = "p_value" if name == metrics[0] else f"{name}_p_value"
        columns += [f"{name}_low", f"{name}_high", p_value]
    return tuple(columns)


def bootstrap_figures(
    bootstraps: Mapping[str, Bootstrap],
    baselines: Mapping[str, Bootstrap] | None,
    samples: int,
) -> dict[str, float | None]:
    """Fills `bootstrap_columns`. With no baselines, the paired tests are None.

    Redraws of a few `samples` are too much alike. So one sample gets no interval, and a p-value is
    at least the chance that every sample's gap has the same sign by luck.
    """
    least_p = 0.5 ** (samples - 1)
    values: list[float | None] = []
    for name, bootstrap in bootstraps.items():
        is_defined = samples > 1 and not np.isnan(bootstrap.values).all()
        values += bootstrap.interval() if is_defined else (None, None)
        values.append(max(bootstrap.p_value(baselines[name]), least_p) if baselines else None)
    return dict(zip(bootstrap_columns(tuple(bootstraps)), values, strict=True))


@cache
def wilson_interval(correct: int, samples: int) -> tuple[float, float]:
    """Gives the ends of an accuracy's 95% Wilson interval, in percent."""
    from scipy.stats import binomtest  # whose import would slow down `mpbench --help`

    interval = binomtest(correct, samples).proportion_ci(1 - SIGNIFICANCE, method="wilson")
    return 100 * float(interval.low), 100 * float(interval.high)


@cache
def mcnemar_p(gained: int, lost: int) -> float:
    """Gives the p-value of McNemar's exact two-sided test.

    Args:
        gained: The samples that only the first of two models gets right.
        lost: Those that only the second does.
    """
    from scipy.special import bdtr

    # The chance that fair coin tosses split the disagreements at least this unevenly, either way.
    return min(2 * float(bdtr(min(gained, lost), gained + lost, 0.5)), 1)
