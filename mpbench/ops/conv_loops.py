"""The loops of a convolution and its three gradients, each one contraction over staged operands.

Staging rounds a tensor into a buffer that holds its padding too, so a window of the convolution is
only a set of strides. Tensors are seen as [sample, group, channel, *pixels], and weights as
[group, output channel, input channel, *taps]. Each `Axis` gives a loop's size, and its strides in
the two factors, `a` and `b`, and in the result. A tap is one position of the convolution's kernel,
and a contraction is a sum of products.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from mpbench.kernels.launch import Operand, Staging
from mpbench.kernels.layout import Axis, Ints, Loops, Phase, contiguous_strides, pack_axes

FIRST_SPATIAL = 3  # the axis of the first pixels or taps, in a tensor that is seen in groups

# The CPU's vector lanes run along the groups if there are this many, with this few channels each.
_MANY_GROUPS = 8
_FEW_CHANNELS = 4


@dataclass(frozen=True)
class Stretch:
    """Some places along one axis of an input's gradient, and the taps that are summed there."""

    places: range
    taps: range


@dataclass(frozen=True)
class Window:
    """A convolution along one spatial axis."""

    inputs: int
    taps: int
    stride: int
    before: int  # the padding at the near end
    after: int
    dilation: int
    unused: int = 0  # outputs left off the end

    @property
    def padded(self) -> int:
        """The length of the input with its padding."""
        return self.before + self.inputs + self.after

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return (self.taps - 1) * self.dilation

    @property
    def outputs(self) -> int:
        """The length of the output."""
        return (self.padded - self.reach - 1) // self.stride + 1 - self.unused

    def inputs_at(self, places: range, mirrored: bool) -> range:
        """Returns the input pixels that these places of the input's gradient belong to."""
        if not mirrored:
            return places
        last = self.inputs - 1
        return range(last - places.start, last - places.stop, -places.step)

    def spread_place(self, pixel: int, tap: int) -> int:
        """Returns the stride times the output that reads an input pixel at a tap, if any does."""
        return self.before + pixel - tap * self.dilation

    def phases(self, mirrored: bool) -> list[Stretch]:
        """Splits the input's gradient into pixels a stride apart, which the same taps read."""
        tap_step = self.stride // math.gcd(self.stride, self.dilation)
        phases = []
        for first in range(min(self.stride, self.inputs)):
            places = range(first, self.inputs, self.stride)
            pixel = self.inputs_at(places, mirrored).start
            taps = [t for t in range(self.taps) if self.spread_place(pixel, t) % self.stride == 0]
            phases.append(
                Stretch(places, range(taps[0], self.taps, tap_step) if taps else range(0))
            )
        return phases


@dataclass(frozen=True)
class StagedLoops:
    """The loops of a contraction, and where they expect the elements of its two factors."""

    loops: Loops
    a: Staging
    b: Staging


@dataclass(frozen=True)
class Convolution:
    """A convolution of tensors with known shapes, which caches the loops of each contraction."""

    samples: int
    groups: int
    group_inputs: int  # the input channels of one group
    group_outputs: int
    windows: tuple[Window, ...]
    groups_last: bool  # stages groups side by side, for the CPU to put them in its vector lanes

    @cached_property
    def x_shape(self) -> Ints:
        """The shape of the input, in groups."""
        pixels = [window.inputs for window in self.windows]
        return (self.samples, self.groups, self.group_inputs, *pixels)

    @cached_property
    def y_shape(self) -> Ints:
        """The shape of the output, in groups."""
        pixels = [window.outputs for window in self.windows]
        return (self.samples, self.groups, self.group_outputs, *pixels)

    @cached_property
    def weight_shape(self) -> Ints:
        """The shape of the weight, in groups."""
        taps = [window.taps for window in self.windows]
        return (self.groups, self.group_outputs, self.group_inputs, *taps)

    @property
    def spread_shape(self) -> Ints:
        """The shape of the output's gradient once it is spread out by the stride, and padded."""
        pixels = [window.padded + window.reach for window in self.windows]
        return (self.samples, self.groups, self.group_outputs, *pixels)

    @cached_property
    def pytorch_settings(self) -> tuple[Ints, Ints, Ints, bool, Ints, int]:
        """The arguments of `torch.convolution` that follow the bias."""
        settings = [(window.stride, window.before, window.dilation) for window in self.windows]
        stride, padding, dilation = zip(*settings, strict=True)
        transposed = False
        output_padding = (0,) * len(self.windows)
        return stride, padding, dilation, transposed, output_padding, self.groups

    @cached_property
    def extra_padding(self) -> list[int]:
        """What the far ends have more than the near ones, as `pad` takes it, or else nothing."""
        margins = []
        for window in reversed(self.windows):
            margins += [0, window.after - window.before]
        return margins if any(margins) else []

    @cached_property
    def output(self) -> StagedLoops:
        """The weight times the input, summed over the input channels and the taps."""
        weight = self._dense_staging(self.weight_shape, group_axis=0)
        x = self._input_staging()
        a, b = weight.strides, x.strides
        out = contiguous_strides(self.y_shape)
        pixels = []
        taps = []
        for i, window in enumerate(self.windows, FIRST_SPATIAL):
            pixels.append(Axis(window.outputs, b=b[i] * window.stride, out=out[i]))
            taps.append(Axis(window.taps, a=a[i], b=b[i] * window.dilation))
        groups = Axis(self.groups, a=a[0], b=b[1], out=out[1], bias=self.group_outputs)
        loops = Loops(
            _without_groups(self.y_shape, group_axis=1),
            batch=pack_axes([groups]),
            rows=pack_axes([Axis(self.group_outputs, a=a[1], out=out[2], bias=1)]),
            columns=pack_axes([Axis(self.samples, b=b[0], out=out[0]), *pixels]),
            terms=pack_axes([Axis(self.group_inputs, a=a[2], b=b[2]), *taps]),
            padded=x.size > math.prod(self.x_shape),
        )
        return StagedLoops(loops, weight, x)

    @cached_property
    def input_gradient(self) -> StagedLoops:
        """The weight times the output's gradient, summed over the output channels and the taps.

        The gradient is spread out by the stride, so the taps that it leaves out meet padding.
        """
        return self._input_gradient(mirrored=False)

    @cached_property
    def mirrored_input_gradient(self) -> StagedLoops:
        """The same, with the result's pixels in reverse order."""
        return self._input_gradient(mirrored=True)

    @cached_property
    def weight_gradient(self) -> StagedLoops:
        """The output's gradient times the input, summed over the samples and the pixels."""
        gradient = self._dense_staging(self.y_shape, group_axis=1)
        x = self._input_staging()
        a, b = gradient.strides, x.strides
        out = contiguous_strides(self.weight_shape)
        pixels = []
        taps = []
        for i, window in enumerate(self.windows, FIRST_SPATIAL):
            pixels.append(Axis(window.outputs, a=a[i], b=b[i] * window.stride))
            taps.append(Axis(window.taps, b=b[i] * window.dilation, out=out[i]))
        loops = Loops(
            _without_groups(self.weight_shape, group_axis=0),
            batch=pack_axes([Axis(self.groups, a=a[1], b=b[1], out=out[0])]),
            rows=pack_axes([Axis(self.group_outputs, a=a[2], out=out[1])]),
            columns=pack_axes([Axis(self.group_inputs, b=b[2], out=out[2]), *taps]),
            terms=pack_axes([Axis(self.samples, a=a[0], b=b[0]), *pixels]),
            padded=x.size > math.prod(self.x_shape),
        )
        return StagedLoops(loops, gradient, x)

    @cached_property
    def bias_gradient(self) -> Loops:
        """The output's gradient, staged as for the weight's, summed over samples and pixels."""
        b = self.weight_gradient.a.strides
        channels = [
            Axis(self.groups, b=b[1], out=self.group_outputs),
            Axis(self.group_outputs, b=b[2], out=1),
        ]
        terms = [Axis(self.samples, b=b[0])]
        for i, window in enumerate(self.windows, FIRST_SPATIAL):
            terms.append(Axis(window.outputs, b=b[i]))
        return Loops(
            (self.groups * self.group_outputs,),
            batch=pack_axes([]),
            rows=pack_axes([]),
            columns=pack_axes(channels),
            terms=pack_axes(terms),
        )

    def _input_gradient(self, mirrored: bool) -> StagedLoops:
        weight = self._dense_staging(self.weight_shape, group_axis=0)
        buffer = self._dense_staging(self.spread_shape, group_axis=1)
        spread_strides = list(buffer.strides[:FIRST_SPATIAL])
        first_written = 0  # an offset into the buffer
        for i, window in enumerate(self.windows, FIRST_SPATIAL):
            spread_strides.append(buffer.strides[i] * window.stride)
            first_written += buffer.strides[i] * window.reach
        gradient = Staging(buffer.size, tuple(spread_strides), first_written)

        whole = [Stretch(range(window.inputs), range(window.taps)) for window in self.windows]
        loops = self._input_gradient_phase(whole, weight, buffer, mirrored).loops
        if any(window.stride > 1 for window in self.windows):
            stretches = product(*(window.phases(mirrored) for window in self.windows))
            phases = (self._input_gradient_phase(s, weight, buffer, mirrored) for s in stretches)
            loops = replace(loops, phases=tuple(phases))
        return StagedLoops(loops, weight, gradient)

    def _input_gradient_phase(
        self, stretches: Sequence[Stretch], weight: Staging, buffer: Staging, mirrored: bool
    ) -> Phase:
        """Returns the input gradient's loops over some pixels and taps of each axis."""
        a, b = weight.strides, buffer.strides
        out = contiguous_strides(self.x_shape)
        # A term's number counts the output channels and the taps, as a transposed weight lies.
        numbers = contiguous_strides((1, 1, self.group_outputs, *self.weight_shape[FIRST_SPATIAL:]))
        pixels = []
        taps = []
        a_start = b_start = first_output = first_term = 0
        for i, (window, stretch) in enumerate(zip(self.windows, stretches, strict=True)):
            axis = FIRST_SPATIAL + i
            places, met = stretch.places, stretch.taps
            inputs = window.inputs_at(places, mirrored)
            pixels.append(Axis(len(places), b=b[axis] * inputs.step, out=out[axis] * places.step))
            tap_strides = a[axis], -b[axis] * window.dilation, numbers[axis]
            taps.append(Axis(len(met), *(stride * met.step for stride in tap_strides)))
            a_start += a[axis] * met.start
            b_start += b[axis] * (window.reach + window.spread_place(inputs.start, met.start))
            first_output += out[axis] * places.start
            first_term += numbers[axis] * met.start
        groups = Axis(self.groups, a=a[0], b=b[1], out=out[1], bias=self.group_inputs)
        loops = Loops(
            _without_groups(self.x_shape, group_axis=1),
            batch=pack_axes([groups]),
            rows=pack_axes([Axis(self.group_inputs, a=a[2], out=out[2], bias=1)]),
            columns=pack_axes([Axis(self.samples, b=b[0], out=out[0]), *pixels]),
            terms=pack_axes([Axis(self.group_outputs, a=a[1], b=b[2], out=numbers[2]), *taps]),
            b_start=b_start,
            padded=buffer.size > math.prod(self.y_shape),
        )
        return Phase(loops, a_start, first_output, first_term)

    def _input_staging(self) -> Staging:
        """Puts the input in the middle of a buffer that has room for its padding."""
        pixels = [window.padded for window in self.windows]
        padded_shape = (self.samples, self.groups, self.group_inputs, *pixels)
        buffer = self._dense_staging(padded_shape, group_axis=1)
        start = 0
        for i, window in enumerate(self.windows, FIRST_SPATIAL):
            start += window.before * buffer.strides[i]
        return Staging(buffer.size, buffer.strides, start)

    def _dense_staging(self, shape: Ints, group_axis: int) -> Staging:
        """Lays a shape out with no gaps: in order, but for the groups if they come last."""
        if not self.groups_last:
            return Staging(math.prod(shape), contiguous_strides(shape))
        other_sizes = shape[:group_axis] + shape[group_axis + 1 :]
        strides = [stride * self.groups for stride in contiguous_strides(other_sizes)]
        strides.insert(group_axis, 1)
        return Staging(math.prod(shape), tuple(strides))


def over_windows(
    samples: int, weight_shape: Ints, groups: int, windows: tuple[Window, ...], on_cpu: bool
) -> Convolution:
    """Returns the convolution with these windows, in the layout that suits its device."""
    group_inputs = weight_shape[1]
    group_outputs = weight_shape[0] // groups
    has_few_channels = min(group_inputs, group_outputs) <= _FEW_CHANNELS
    groups_last = on_cpu and groups >= _MANY_GROUPS and has_few_channels
    return Convolution(samples, groups, group_inputs, group_outputs, windows, groups_last)


def stage(operand: Operand, grouped_shape: Ints, staging: Staging) -> Operand:
    """Rounds an operand into the buffer that a contraction reads."""
    return Operand(operand.tensor.view(grouped_shape), operand.format, operand.seed).staged(staging)


def _without_groups(shape: Ints, group_axis: int) -> Ints:
    """Returns the shape with its groups and their channels as one axis again."""
    channels = shape[group_axis] * shape[group_axis + 1]
    return (*shape[:group_axis], channels, *shape[group_axis + 2 :])
