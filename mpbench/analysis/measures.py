"""Figures that summarise a tensor: its share of true values, and its noise against a reference."""

import math

from torch import Tensor

from mpbench.analysis.findings import MOST_DECIBELS

_MOST_NOISE = 10.0 ** (MOST_DECIBELS // 10)
_LEAST_NOISE = 10.0 ** -(MOST_DECIBELS // 10)


def percent(mask: Tensor) -> float:
    """Gives the share of true values, in percent. It is 0 for an empty tensor."""
    return 100 * int(mask.sum()) / max(mask.numel(), 1)


def noise(values: Tensor, reference: Tensor, signal: Tensor | None = None) -> float:
    """Returns sum((values - reference)²) / sum(signal²). The signal defaults to the reference.

    An error that is not finite gives infinity. A zero signal gives 1, or 0 if there is no error.
    """
    if signal is None:
        signal = reference
    error = float((values.double() - reference).square().sum())
    power = float(signal.double().square().sum())
    if not math.isfinite(error):
        return math.inf
    if not power:
        return 1.0 if error else 0.0
    return error / power


def decibels(values: Tensor | None, reference: Tensor | None) -> float | None:
    """Gives the signal-to-noise ratio within ±MOST_DECIBELS, or None if a tensor is missing.

    It is also None if the shapes differ, as they do where a detector has proposed other boxes.
    """
    if values is None or reference is None or values.shape != reference.shape:
        return None
    return -10 * math.log10(min(max(noise(values, reference), _LEAST_NOISE), _MOST_NOISE))
