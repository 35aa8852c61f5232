"""Makes a user's function pair each output with its own target.

Outputs of shape [N, 1] and targets of shape [N] broadcast, so that each output meets every target.
Reshaping the targets mends that, but would break a function that squeezes the outputs itself. The
two are told apart by trial: a function that broadcasts cannot notice the targets' order.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Function = Callable[["Tensor", "Tensor"], Any]  # of a batch's outputs and targets

_BROADCAST_WARNING = "Using a target size"  # how that of PyTorch's losses begins
_MADE_UP_SAMPLES = 11


class Paired:
    """Calls a function, with the targets in the outputs' shape if it needs them so."""

    def __init__(self, function: Function) -> None:
        self._function = function
        # By the shapes of a sample's output and target. None means that the trial did not tell.
        self._reshapes: dict[tuple[tuple[int, ...], ...], bool | None] = {}
        self._checked_shapes: set[tuple[int, ...]] = set()

    def __call__(self, outputs: Tensor, targets: Tensor) -> Any:
        """Gives the function's result.

        Raises:
            ValueError: It broadcasts, or may, in a way that cannot be mended.
        """
        if not differ_by_unit_axes(outputs, targets):
            return self._function(outputs, targets)
        if outputs.shape == targets.shape:
            values = self._function(outputs, targets)
            self._check_keeps_pairs(outputs)
            return values
        reshaped = targets.reshape(outputs.shape)
        shapes = tuple(outputs.shape[1:]), tuple(targets.shape[1:])
        if shapes not in self._reshapes:
            self._reshapes[shapes] = self._needs_reshaping(outputs, targets, reshaped)
        if self._reshapes[shapes] is None:  # as for a mean error, to which no order matters
            figures = [_figure(self._function, outputs, each) for each in (targets, reshaped)]
            if _differ(*figures):
                raise ValueError("they may broadcast; give the targets the shape of the outputs")
        return self._function(outputs, reshaped if self._reshapes[shapes] else targets)

    def _check_keeps_pairs(self, batch: Tensor) -> None:
        """Refuses a function that makes equal shapes broadcast, by reshaping only one of them."""
        shape = tuple(batch.shape[1:])
        if shape in self._checked_shapes or math.prod(shape) > 1:
            return
        if not notices_order(self._function, batch, batch):
            flat, column = batch.reshape(-1), batch.reshape(-1, 1)
            if any(
                notices_order(self._function, *pair) for pair in ((column, flat), (flat, column))
            ):
                raise ValueError("it reshapes only one of them, so they broadcast")
        self._checked_shapes.add(shape)

    def _needs_reshaping(self, outputs: Tensor, targets: Tensor, reshaped: Tensor) -> bool | None:
        if notices_order(self._function, outputs, targets):
            return False
        return True if notices_order(self._function, outputs, reshaped) else None


def differ_by_unit_axes(outputs: Tensor, targets: Tensor) -> bool:
    """Tells whether two batches have the same shape, but for any axes of size 1."""
    return outputs.squeeze().shape == targets.squeeze().shape


def notices_order(function: Function, outputs: Tensor, targets: Tensor) -> bool:
    """Tells whether the targets' order matters to a function, on made-up batches like these."""
    import torch

    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(_MADE_UP_SAMPLES, *outputs.shape[1:], generator=generator)
    bits = (draws < 0.5).to(outputs)
    # Probabilities, logits and positive values, since a function may take only one of those.
    for made_up, right in ((0.1 + 0.8 * bits, bits), (10 * bits - 5, bits), (bits + 1, bits + 1)):
        in_order = right.reshape(-1, *targets.shape[1:]).to(targets)
        if _differ(*(_figure(function, made_up, each) for each in (in_order, in_order.roll(1, 0)))):
            return True
    return False


@contextmanager
def refusing_broadcasts(samples: int) -> Iterator[None]:
    """Makes PyTorch's warning of a broadcast an error, and hides those that each call repeats."""
    with warnings.catch_warnings(action="ignore"):
        if samples > 1:  # a `squeeze()` of a lone sample sets it off, and does no harm
            warnings.filterwarnings("error", _BROADCAST_WARNING)
        yield


def _figure(function: Function, outputs: Tensor, targets: Tensor) -> float:
    """Gives the mean of a function's values, or NaN if it fails."""
    import torch

    try:
        with torch.no_grad(), refusing_broadcasts(len(outputs)):
            values = function(outputs.clone(), targets.clone())
        return float(torch.as_tensor(values, dtype=torch.float64).mean())
    except Exception:  # the user's code may raise anything
        return math.nan


def _differ(first: float, second: float) -> bool:
    if math.isnan(first) or math.isnan(second):
        return False
    return not math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-5)
