"""Gathers the values that a tensor takes, in bounded memory, and chooses a range for them."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from mpbench.formats import Format
from mpbench.formats.base import ChannelRanges, FixedRange, Range
from mpbench.ops.precision import round_to
from mpbench.transforms.channel_observers import ChannelObserver

# A bin is a float32 without its last 13 bits. So it is at most 2^-10 of its values wide, however
# far away an outlier lies.
_DROPPED_BITS = 13
_BINS_PER_SIGN = 2 ** (31 - _DROPPED_BITS)
_SHRINK = 0.99  # from each candidate range to the next
_MOST_CANDIDATES = 2000


def choose_range(
    inputs: Iterable[Tensor], target: Format, method: str, percentile: float, by_channel: bool
) -> FixedRange | None:
    """Chooses a format's fixed range from the values that a tensor takes.

    Args:
        inputs: The tensor in each batch. They are read once, and none is kept.
        target: The format that the range is for.
        method: `minmax`, `percentile` or `mse`, as for `calibrate`.
        percentile: For the method `percentile`.
        by_channel: Whether each index of axis 1 gets a range.

    Returns:
        What `target.with_range` takes, which is None if no finite value but zero was seen.
    """
    observer = Observer(target, method, percentile)
    for x in inputs:
        observer.note(x, by_channel)
    return observer.chosen_range()


class Observer:
    """Stands in a quantiser's place, and notes the finite values that pass through unchanged.

    Its arguments are those of `choose_range`, and the ends of any `clamp` that comes next.
    """

    def __init__(
        self, target: Format, method: str, percentile: float, clamp: Range | None = None
    ) -> None:
        self.target = target
        self._clamp = clamp
        self._method = method
        self._percentile = percentile
        # By the number of channels, or None for whole tensors. There are several only if one
        # module runs convolutions of different sorts, which then share one range.
        self._parts: dict[int | None, _TensorObserver | ChannelObserver] = {}

    @property
    def saw_only_zeros(self) -> bool:
        """Whether the observer was called, but never with a finite value other than zero."""
        return bool(self._parts) and not any(part.has_range for part in self._parts.values())

    def __call__(self, x: Tensor) -> Tensor:
        """Notes the values of `x` as a whole, and returns it."""
        self.note(x.clamp(*self._clamp) if self._clamp else x, by_channel=False)
        return x

    def note(self, x: Tensor, by_channel: bool) -> None:
        """Notes the values of `x`, as a whole or for each index of axis 1."""
        channels = x.shape[1] if by_channel and x.shape[1] > 1 else None
        if channels not in self._parts:
            keep_histogram = self._method != "minmax"
            if channels is None:
                self._parts[channels] = _TensorObserver(keep_histogram)
            else:
                self._parts[channels] = ChannelObserver(channels, keep_histogram)
        if x.numel():
            self._parts[channels].note(x.detach().float())

    def chosen_range(self) -> FixedRange | None:
        """Returns the range for what was seen, or None if that was no finite value but zero."""
        ranges = [self._range_of(part) for part in self._parts.values() if part.has_range]
        if not ranges:
            return None
        if len(self._parts) == 1:
            return ranges[0]
        pairs = [fixed.overall if isinstance(fixed, ChannelRanges) else fixed for fixed in ranges]
        return min(low for low, _ in pairs), max(high for _, high in pairs)

    def _range_of(self, part: "_TensorObserver | ChannelObserver") -> FixedRange:
        if self._method == "percentile":
            return part.percentile_range(self._percentile)
        if self._method == "mse":
            return part.least_error_range(self.target)
        return part.whole_range()


class _TensorObserver:
    """Gathers the finite values of whole tensors.

    Args:
        keep_histogram: Whether to count the values in bins, besides noting the least and greatest.
    """

    def __init__(self, keep_histogram: bool) -> None:
        self.low = 0.0  # a range always holds zero
        self.high = 0.0
        self._keep_histogram = keep_histogram
        # The numbers of the bins that hold values. A bin's number is its upper edge's magnitude, as
        # bits, with the values' sign. So zero has bin 0 to itself.
        self._bins = torch.zeros(0, dtype=torch.int64)
        self._counts = torch.zeros(0, dtype=torch.int64)

    @property
    def has_range(self) -> bool:
        """Whether any finite value other than zero has passed."""
        return self.low < self.high

    def note(self, x: Tensor) -> None:
        """Notes the values of a float32 tensor that is not empty."""
        low, high = map(float, x.aminmax())
        if not math.isfinite(high - low):
            finite = x[x.isfinite()]
            if finite.numel():
                self.note(finite)
            return
        self.low = min(self.low, low)
        self.high = max(self.high, high)
        if self._keep_histogram:
            self._count(x.flatten())

    def whole_range(self) -> Range:
        """Returns the range of all that was seen."""
        return self.low, self.high

    def percentile_range(self, percentile: float) -> Range:
        """Returns the narrowest range that holds this percentage of the magnitudes."""
        magnitudes, order = self._bins.abs().sort()
        cumulative_counts = self._counts[order].cumsum(0).double()
        holds_enough = cumulative_counts >= cumulative_counts[-1] * (percentile / 100)
        last_bin = magnitudes[holds_enough & (magnitudes > 0)][0]
        return self._clipped_at(float(_floats_from_bits(last_bin << _DROPPED_BITS)))

    def least_error_range(self, target: Format) -> Range:
        """Returns the range under which rounding to `target` has the least squared error."""
        nonzero = self._bins != 0  # zeros have no error under any scale
        bins = self._bins[nonzero]
        counts = self._counts[nonzero].double()
        half_bin = 1 << (_DROPPED_BITS - 1)
        centres = _floats_from_bits((bins.abs() << _DROPPED_BITS) - half_bin) * bins.sign()
        centres = centres.clamp(self.low, self.high)

        def squared_error(values: Tensor) -> float:
            return float((values.double() - centres).square() @ counts)

        best = (self.low, self.high)
        least_error = math.inf
        for step in range(_MOST_CANDIDATES):
            candidate = self._clipped_at(max(-self.low, self.high) * _SHRINK**step)
            if squared_error(centres.clamp(*candidate)) >= least_error:
                break  # clipping alone loses more, here and in every narrower range
            error = squared_error(round_to(centres, target.with_range(candidate)))
            if error < least_error:
                best = candidate
                least_error = error
        return best

    def _count(self, values: Tensor) -> None:
        """Adds finite values to the histogram."""
        bits = values.abs().view(torch.int32)
        magnitudes = (bits + (2**_DROPPED_BITS - 1)) >> _DROPPED_BITS  # rounded up
        bins = magnitudes.where(values > 0, -magnitudes)
        counts = (bins + _BINS_PER_SIGN).bincount(minlength=2 * _BINS_PER_SIGN).cpu()
        counts[self._bins + _BINS_PER_SIGN] += self._counts
        (filled,) = counts.nonzero(as_tuple=True)
        self._bins = filled - _BINS_PER_SIGN
        self._counts = counts[filled]

    def _clipped_at(self, magnitude: float) -> Range:
        """Returns the range that was seen, cut off at plus and minus a float32 magnitude."""
        limit = float(torch.tensor(magnitude, dtype=torch.float32))
        return max(self.low, -limit), min(self.high, limit)


def _floats_from_bits(bits: Tensor) -> Tensor:
    return bits.int().view(torch.float32)
