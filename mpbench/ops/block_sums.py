"""Sums all the blocks of a product, scales them and adds them up, in one launch.

Its bits are those of one contraction for each block.
"""

import ctypes
from functools import lru_cache

from torch import Tensor

from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.jobs import contraction_job
from mpbench.kernels.launch import backend_of, plan_on
from mpbench.kernels.layout import BLOCK_SCALES, Ints, Loops, contiguous_strides, pack_axes
from mpbench.ops.passes import SEEDS_PER_CALL, Pass
from mpbench.ops.scales import Scaled

_LONGEST_BLOCK = 256  # kBlockTerms in csrc/cpu/panel.h


def applies(this_pass: Pass, a: Scaled, b: Scaled, within_block: int) -> bool:
    """Tells whether the kernel can take these factors."""
    spec = this_pass.spec
    if spec.accumulator.unit or spec.table or spec.requant:
        return False
    is_short = a.elements.shape[within_block] <= _LONGEST_BLOCK
    return is_short and this_pass.may_join_contractions


def sum_blocks(
    this_pass: Pass,
    role: int,
    a: Scaled,
    b: Scaled,
    across_blocks: list[int],
    within_block: int,
    shape: Ints,
) -> Tensor:
    """Returns the total over some axes of each block's sum times its scales, in this shape."""
    tensors = a.elements, b.elements, a.scale, b.scale
    layouts = tuple((tensor.shape, tensor.stride()) for tensor in tensors)
    loops, template = _loops(layouts, tuple(across_blocks), within_block, shape)
    scales = BLOCK_SCALES.from_buffer_copy(template)
    scales.a, scales.b = a.scale.data_ptr(), b.scale.data_ptr()
    out = a.elements.new_empty(shape)
    plan = plan_on(out.device, Arithmetic(a.format, b.format, this_pass.spec))
    job = contraction_job(plan, loops, a.elements, b.elements, None, out, this_pass.sum_seed(role))
    backend_of(out.device).sum_blocks(plan, plan.lane.block_contraction(job, scales), out.device)
    return out


@lru_cache(maxsize=4096)
def _loops(
    layouts: tuple[tuple[Ints, Ints], ...], across_blocks: Ints, within_block: int, shape: Ints
) -> tuple[Loops, ctypes.Structure]:
    """Sorts the axes of the two factors and their two scales into the kinds of loop."""
    elements: dict[str, list[Ints]] = {"batch": [], "rows": [], "columns": []}
    scales: dict[str, list[Ints]] = {"batch": [], "rows": [], "columns": []}
    summed: dict[int, Ints] = {}
    for axis, out_stride in enumerate(contiguous_strides(shape)):
        sizes = [sizes[axis] for sizes, _ in layouts]
        strides = [steps[axis] if sizes[axis] > 1 else 0 for sizes, steps in layouts]
        if axis == within_block or axis in across_blocks:
            summed[axis] = (max(sizes), *strides)
            continue
        kind = "rows" if sizes[1] == 1 else "columns" if sizes[0] == 1 else "batch"
        elements[kind].append((shape[axis], *strides[:2], out_stride))
        scales[kind].append((shape[axis], *strides[2:]))
    terms = pack_axes([summed[within_block][:3]])
    batch, rows, columns = map(pack_axes, elements.values())
    loops = Loops(shape, batch, rows, columns, terms)
    blocks = pack_axes(summed[axis] for axis in across_blocks)
    return loops, BLOCK_SCALES(None, None, SEEDS_PER_CALL, *map(pack_axes, scales.values()), blocks)
