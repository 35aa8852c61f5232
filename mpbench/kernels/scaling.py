"""Launches the kernels that find scales: the extremes of large groups, and the scales of blocks.

A block is a stretch of elements along one axis that share a scale. A group that shares one across
several axes is first reduced to a short block of its extremes, which has the same scale.
"""

import ctypes
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from mpbench.formats import Scale
from mpbench.kernels.jobs import point_to_table
from mpbench.kernels.launch import backend_of
from mpbench.kernels.layout import (
    ELEMENT_BYTES,
    EXTREMES,
    SCALING,
    Ints,
    contiguous_strides,
    pack_axes,
)
from mpbench.kernels.plans import EXTREMES_PLAN, KernelPlan, scaling_plan
from mpbench.kernels.scale_rules import ScaleRule

_MOST_MEMBERS = 32  # of a group, for one lane to go through
_ELEMENTS_OF_TASK, _ELEMENTS_OF_THREAD = 2**16, 64  # in a slice, on the CPU and on a GPU
_SEED_STEP = 0x9E3779B97F4A7C15  # what one more in an element's index adds, as in `random_word`
_SHORT_AXIS = 8


class Found(NamedTuple):
    """The scales of blocks, in a tensor of their shape with one element a block."""

    scale: Tensor  # in float64
    zero_point: Tensor | None
    elements: Tensor | None = None  # if they were asked for


def range_scales(x: Tensor, apart: Ints, rule: ScaleRule) -> Found:
    """Finds one scale for each index of some axes, from the finite range along all the others."""
    plan = scaling_plan(rule)
    steps = _range_steps(plan, x.shape, x.stride(), apart, x.is_cpu)
    device = x.device
    for template in steps.reductions:
        job = EXTREMES.from_buffer_copy(template)
        ends = x.new_empty(2 * job.slices * job.axes.count)
        job.source, job.ends = x.data_ptr(), ends.data_ptr()
        if job.axes.count:
            backend_of(device).find_extremes(EXTREMES_PLAN, job, device)
        x = ends
    job = SCALING.from_buffer_copy(steps.scaling)
    job.source = x.data_ptr()
    return _find(plan, rule, job, x.new_empty(steps.scale_shape, dtype=torch.float64))


@dataclass(frozen=True)
class _RangeSteps:
    """The jobs that reduce each group to a few extremes, and the one that scales those."""

    reductions: list[ctypes.Structure]
    scaling: ctypes.Structure
    scale_shape: Ints


@lru_cache(maxsize=4096)
def _range_steps(
    plan: KernelPlan, shape: Ints, strides: Ints, apart: Ints, on_cpu: bool
) -> _RangeSteps:
    axes = list(enumerate(zip(shape, strides, strict=True)))
    shared = [axis for number, axis in axes if number not in apart]
    groups = pack_axes(axis for number, axis in axes if number in apart)
    members = pack_axes(sorted(shared, key=lambda axis: -axis[1]))
    slice_elements = _ELEMENTS_OF_TASK if on_cpu else _ELEMENTS_OF_THREAD
    reductions = []
    while members.rank > 1 or members.count > _MOST_MEMBERS:
        slices = max(math.ceil(members.count / slice_elements), 1)
        reductions.append(EXTREMES(slices=slices, axes=groups, members=members))
        groups, members = pack_axes([(groups.count, 2 * slices)]), pack_axes([(2 * slices, 1)])
    scaling = SCALING.from_buffer_copy(plan.job)
    scaling.axes, scaling.members = groups, members
    scale_shape = tuple(size if number in apart else 1 for number, size in enumerate(shape))
    return _RangeSteps(reductions, scaling, scale_shape)


def scale_blocks(
    blocks: Tensor,
    axis: int,
    rule: ScaleRule,
    tensor_scale: Tensor | None = None,
    seed: int | None = None,
) -> Found:
    """Finds the scales of blocks that each run along the whole of an axis.

    Args:
        blocks: The tensor, in float32.
        axis: The axis within a block.
        rule: How a scale follows from a block's range.
        tensor_scale: nvfp4's, which broadcasts to the tensor.
        seed: If given, the elements are rounded too, with this seed, and with no -0.
    """
    elements = None if seed is None else torch.empty_like(blocks)
    layout = _Layout.of(blocks, elements, tensor_scale, axis, blocks.shape[axis])
    plan = scaling_plan(rule)
    (part,) = _parts(plan, layout)
    scale = blocks.new_empty_strided(part.scale_shape, part.scale_strides, dtype=torch.float64)
    job = part.job_for(blocks, elements, tensor_scale, seed or 0)
    return _find(plan, rule, job, scale)._replace(elements=elements)


def _find(plan: KernelPlan, rule: ScaleRule, job: ctypes.Structure, scale: Tensor) -> Found:
    """Runs a job that writes its scales to `scale`, and any zero points to a tensor like it."""
    job.scales = scale.data_ptr()
    zero_point = None
    if rule.sort is Scale.ZERO_POINT:
        zero_point = torch.empty_like(scale, dtype=torch.float32)
        job.zero_points = zero_point.data_ptr()
    _launch(plan, rule, job, scale.device)
    return Found(scale, zero_point)


def round_blocks(
    x: Tensor,
    axis: int,
    block: int,
    rule: ScaleRule,
    tensor_scale: Tensor | None,
    seed: int,
    keep_zero_sign: bool,
) -> Tensor:
    """Rounds a tensor in blocks of this length, and returns its elements times their scales.

    A short last block takes random bits as if it had been padded to the others' length.
    """
    block = min(block, x.shape[axis])
    values = x.new_empty(x.shape) if x.shape[axis] % block else torch.empty_like(x)
    plan = scaling_plan(rule)
    for part in _parts(plan, _Layout.of(x, values, tensor_scale, axis, block)):
        job = part.job_for(x, values, tensor_scale, seed)
        job.rescales = True
        job.keep_zero_sign = keep_zero_sign and rule.element.has_negative_zero
        _launch(plan, rule, job, x.device)
    return values


def _launch(plan: KernelPlan, rule: ScaleRule, job: ctypes.Structure, device: torch.device) -> None:
    if job.axes.count:
        point_to_table(job.grid, rule.element, plan, device)
        backend_of(device).scale(plan, job, device)


class _Layout(NamedTuple):
    """All that decides the loops of a tensor in blocks."""

    shape: Ints
    source_strides: Ints
    target_strides: Ints
    tensor_scale_strides: Ints
    axis: int
    block: int

    @classmethod
    def of(
        cls, x: Tensor, target: Tensor | None, tensor_scale: Tensor | None, axis: int, block: int
    ) -> "_Layout":
        target_strides = (x if target is None else target).stride()
        scale_strides = (
            (0,) * x.dim() if tensor_scale is None else tensor_scale.expand_as(x).stride()
        )
        return cls(x.shape, x.stride(), target_strides, scale_strides, axis, block)


@dataclass(frozen=True)
class _Part:
    """The blocks of one length: either the whole ones, or the short ones at the end."""

    template: ctypes.Structure
    source_start: int
    target_start: int
    logical_start: int
    scale_shape: Ints  # if the part has one block along the axis
    scale_strides: Ints

    def job_for(
        self, x: Tensor, target: Tensor | None, tensor_scale: Tensor | None, seed: int
    ) -> ctypes.Structure:
        job = SCALING.from_buffer_copy(self.template)
        job.source = x.data_ptr() + ELEMENT_BYTES * self.source_start
        job.seed = seed + _SEED_STEP * self.logical_start
        if target is not None:
            job.target = target.data_ptr() + ELEMENT_BYTES * self.target_start
        if tensor_scale is not None:
            job.tensor_scales = tensor_scale.data_ptr()
        return job


@lru_cache(maxsize=4096)
def _parts(plan: KernelPlan, layout: _Layout) -> list[_Part]:
    length, block = layout.shape[layout.axis], layout.block
    if length == block:
        return [_part(plan, layout, start=0, count=1, length=block)]
    whole, rest = divmod(length, block)
    parts = [_part(plan, layout, start=0, count=whole, length=block)]
    if rest:
        parts.append(_part(plan, layout, start=whole * block, count=1, length=rest))
    return parts


def _part(plan: KernelPlan, layout: _Layout, start: int, count: int, length: int) -> _Part:
    """Plans `count` blocks of this length along the axis, from its element `start` on."""
    assert isinstance(plan.computes, ScaleRule)
    axis = layout.axis
    sizes = list(layout.shape)
    sizes[axis] += -sizes[axis] % max(layout.block, 1)
    # Only stochastic rounding needs each element's logical index. Without it, more axes merge.
    is_stochastic = plan.computes.element.stochastic
    logical = contiguous_strides(tuple(sizes)) if is_stochastic else (0,) * len(sizes)
    by_tensor = layout.source_strides, layout.target_strides, layout.tensor_scale_strides, logical
    strides: list[Ints] = list(zip(*by_tensor, strict=True))
    within = strides[axis]
    sizes[axis] = count
    strides[axis] = tuple(length * stride for stride in within)
    order = _loop_order(sizes, [target for _, target, _, _ in strides])
    job = SCALING.from_buffer_copy(plan.job)
    job.axes = pack_axes((sizes[i], *strides[i]) for i in order)
    job.members = pack_axes([(length, *within)])
    in_order = dict(zip(order, contiguous_strides(tuple(sizes[i] for i in order)), strict=True))
    source_start, target_start, _, logical_start = (start * stride for stride in within)
    scale_strides = tuple(in_order[i] for i in range(len(sizes)))
    return _Part(job, source_start, target_start, logical_start, tuple(sizes), scale_strides)


def _loop_order(sizes: list[int], strides: list[int]) -> list[int]:
    """Orders the axes across blocks as the target lies, but for a last one too short for lanes."""
    order = sorted(range(len(sizes)), key=lambda i: (sizes[i] > 1, -strides[i]))
    if sizes[order[-1]] < _SHORT_AXIS and strides[order[-1]] != 1:
        order.sort(key=lambda i: sizes[i] == max(sizes))
    return order
