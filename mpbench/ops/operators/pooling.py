"""Average and max pooling over one, two or three axes, adaptive or not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from mpbench.ops.checks import PerAxis, as_float32, per_axis
from mpbench.ops.operators.steps import Saved, Steps, operate
from mpbench.ops.precision import Precision

OutputSize = int | Sequence[int | None]  # None keeps an axis as it is
Maxima = Tensor | tuple[Tensor, Tensor | None]  # with their indices, if those were asked for


@dataclass(frozen=True)
class _Axis:
    """The input positions that each output reads. Those outside the input are padding."""

    inputs: int
    windows: tuple[range, ...]


@lru_cache(maxsize=1024)
def _inputs_of_outputs(axis: _Axis, device: torch.device) -> Tensor:
    """Returns a table with a row for each output, of the input positions that it reads."""
    return _index_table(axis.windows, axis.inputs, device)


@lru_cache(maxsize=1024)
def _outputs_of_inputs(axis: _Axis, device: torch.device) -> Tensor:
    """Returns a table with a row for each input position, of the outputs that read it."""
    readers = []
    for position in range(axis.inputs):
        readers.append([output for output, read in enumerate(axis.windows) if position in read])
    return _index_table(readers, len(axis.windows), device)


def _index_table(lists: Sequence[Sequence[int]], end: int, device: torch.device) -> Tensor:
    """Returns lists of indices as rows of one width. The index `end` stands for a zero term."""
    width = max(1, *map(len, lists))
    rows = []
    for indices in lists:
        row = [index if 0 <= index < end else end for index in indices]
        rows.append(row + [end] * (width - len(row)))
    with torch.inference_mode(False):  # it is cached, and training may use it next
        return torch.tensor(rows, device=device)


@lru_cache(maxsize=1024)
def _window_sizes(axis: _Axis, counted_padding: int, device: torch.device) -> Tensor:
    """Counts each window's positions that lie in the input, or in this much padding around it."""
    counted = range(-counted_padding, axis.inputs + counted_padding)
    sizes = []
    for window in axis.windows:
        sizes.append(len([position for position in window if position in counted]))
    with torch.inference_mode(False):
        return torch.tensor(sizes, device=device)


def _gather(
    x: Tensor,
    axes: Sequence[_Axis],
    table_of: Callable[[_Axis, torch.device], Tensor],
    filler: int = 0,
) -> Tensor:
    """Turns each of the last axes into two: a position, and the terms of its sum.

    The terms are those in the position's row of `table_of(axis)`, with `filler` for padding.
    """
    x = functional.pad(x, [0, 1] * len(axes), value=filler)
    first = x.dim() - len(axes)
    for dim, axis in reversed(list(enumerate(axes, first))):
        table = table_of(axis, x.device)
        x = x.index_select(dim, table.flatten()).unflatten(dim, table.shape)
    return x


def _sum_terms(steps: Steps, gathered: Tensor, axes: Sequence[_Axis]) -> Tensor:
    """Sums over the second axis of each pair that `_gather` made."""
    term_axes = list(range(gathered.dim() - 2 * len(axes) + 1, gathered.dim(), 2))
    return steps.total(gathered, term_axes).squeeze(term_axes)


@dataclass(frozen=True)
class _Average:
    axes: Sequence[_Axis]
    divisors: Tensor

    def forward(self, steps: Steps, x: Tensor) -> tuple[Tensor, Saved]:
        sums = _sum_terms(steps, self._windows_of(x), self.axes)
        return steps.divide(sums, self.divisors), ()

    def _windows_of(self, x: Tensor) -> Tensor:
        if any(axis.windows != (range(axis.inputs),) for axis in self.axes):
            return _gather(x, self.axes, _inputs_of_outputs)
        # In global pooling the one window is the input itself.
        sizes = [size for axis in self.axes for size in (1, axis.inputs)]
        return x.view(*x.shape[: -len(self.axes)], *sizes)

    def backward(self, steps: Steps, gradient: Tensor) -> list[Tensor]:
        shares = steps.divide(gradient, self.divisors)
        return [_sum_terms(steps, _gather(shares, self.axes, _outputs_of_inputs), self.axes)]


@dataclass
class _Maximum:
    axes: Sequence[_Axis]
    pool: Callable[[Tensor], tuple[Tensor, Tensor]]  # PyTorch's, giving maxima and their indices
    indices: Tensor | None = None

    def forward(self, steps: Steps, x: Tensor) -> tuple[Tensor, Saved]:
        out, self.indices = self.pool(x)
        return out, (self.indices,)

    def backward(self, steps: Steps, gradient: Tensor, indices: Tensor) -> list[Tensor]:
        """Gives each input the gradients of those outputs that read it and chose it."""
        shape = []
        for axis in self.axes:
            shape += [axis.inputs, 1]
        input_indices = torch.arange(math.prod(shape), device=gradient.device).view(shape)
        chosen = _gather(indices, self.axes, _outputs_of_inputs, filler=-1) == input_indices
        terms = _gather(gradient, self.axes, _outputs_of_inputs).where(chosen, 0)
        return [_sum_terms(steps, terms, self.axes)]


def _output_sizes(
    pool: Callable[..., Tensor], x: Tensor, rank: int, *settings: PerAxis | None
) -> torch.Size:
    """Lets PyTorch pool an empty batch, which checks the settings too."""
    empty_batch = x.new_empty((0, 1, *x.shape[-rank:]))
    return pool(empty_batch, *settings).shape[-rank:]


def _sliding_axes(
    x: Tensor,
    output_sizes: torch.Size,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
) -> list[_Axis]:
    rank = len(output_sizes)
    kernel_sizes = per_axis("pooling", kernel_size, rank, least=0)
    strides = per_axis("pooling", stride or kernel_size, rank, least=0)
    paddings = per_axis("pooling", padding, rank, least=0)
    dilations = per_axis("pooling", dilation, rank, least=0)
    axes = []
    for i, inputs in enumerate(x.shape[-rank:]):
        span = kernel_sizes[i] * dilations[i]
        starts = range(-paddings[i], output_sizes[i] * strides[i] - paddings[i], strides[i])
        windows = tuple(range(start, start + span, dilations[i]) for start in starts)
        axes.append(_Axis(inputs, windows))
    return axes


def _adaptive_axes(x: Tensor, rank: int, output_size: OutputSize) -> list[_Axis]:
    output_sizes = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    return [
        _adaptive_axis(inputs, outputs or inputs)
        for inputs, outputs in zip(x.shape[-rank:], output_sizes, strict=True)
    ]


def _adaptive_axis(inputs: int, outputs: int) -> _Axis:
    """Gives each output an equal share of the inputs, widened to whole positions."""
    windows = []
    for output in range(outputs):
        start = output * inputs // outputs
        stop = ((output + 1) * inputs + outputs - 1) // outputs
        windows.append(range(start, stop))
    return _Axis(inputs, tuple(windows))


def _average(
    precision: Precision,
    x: Tensor,
    axes: list[_Axis],
    counted_padding: Sequence[int],
    divisor: int | None = None,
) -> Tensor:
    """Divides each window's sum by `divisor`, or else by the size of the window."""
    divisors = x.new_full((), divisor or 1)
    if not divisor:
        for axis, padding in zip(axes, counted_padding, strict=True):
            divisors = divisors[..., None] * _window_sizes(axis, padding, x.device)
    return operate(_Average(axes, divisors), precision, ("input", x))


def _maximum(operator: _Maximum, precision: Precision, x: Tensor, with_indices: bool) -> Maxima:
    out = operate(operator, precision, ("input", x))
    return (out, operator.indices) if with_indices else out


def avg_pool(
    rank: int,
    precision: Precision,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Simulates `F.avg_pool1d`, `2d` or `3d`, as `rank` says."""
    (x,) = as_float32(input)
    pool = getattr(functional, f"avg_pool{rank}d")
    sizes = _output_sizes(pool, x, rank, kernel_size, stride or kernel_size, padding, ceil_mode)
    counted_padding = per_axis("padding", padding if count_include_pad else 0, rank, least=0)
    axes = _sliding_axes(x, sizes, kernel_size, stride, padding, dilation=1)
    return _average(precision, x, axes, counted_padding, divisor_override)


def adaptive_avg_pool(
    rank: int, precision: Precision, input: Tensor, output_size: OutputSize
) -> Tensor:
    """Simulates `F.adaptive_avg_pool1d`, `2d` or `3d`, as `rank` says."""
    (x,) = as_float32(input)
    return _average(precision, x, _adaptive_axes(x, rank, output_size), counted_padding=[0] * rank)


def max_pool(
    rank: int,
    precision: Precision,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """Simulates `F.max_pool1d`, `2d` or `3d`, as `rank` says."""
    (x,) = as_float32(input)
    pool = getattr(functional, f"max_pool{rank}d")
    settings = kernel_size, stride, padding, dilation, ceil_mode
    sizes = _output_sizes(pool, x, rank, *settings)
    axes = _sliding_axes(x, sizes, kernel_size, stride, padding, dilation)
    operator = _Maximum(axes, lambda rounded: pool(rounded, *settings, return_indices=True))
    return _maximum(operator, precision, x, return_indices)


def adaptive_max_pool(
    rank: int,
    precision: Precision,
    input: Tensor,
    output_size: OutputSize,
    return_indices: bool = False,
) -> Maxima:
    """Simulates `F.adaptive_max_pool1d`, `2d` or `3d`, as `rank` says."""
    (x,) = as_float32(input)
    pool = getattr(functional, f"adaptive_max_pool{rank}d")
    axes = _adaptive_axes(x, rank, output_size)
    operator = _Maximum(axes, lambda rounded: pool(rounded, output_size, return_indices=True))
    return _maximum(operator, precision, x, return_indices)
