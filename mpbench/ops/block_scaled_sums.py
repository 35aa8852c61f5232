"""Prepares sums for a matrix unit that applies the scales of its factors' blocks itself.

Each block takes its full length in an instruction, so a short one ends in zeros. Those change no
bit, so where all the blocks are short, as in a depthwise layer, a smaller unit does the same sum.
"""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from mpbench.errors import InputError
from mpbench.formats import Format, MatrixUnitSum, Scale, Spec
from mpbench.kernels.block_scales import PackedFormat, pack
from mpbench.kernels.scale_rules import NVFP4_SCALE
from mpbench.ops.scales import Scaled


def applies_block_scales(spec: Spec) -> bool:
    """Tells whether the spec's sum is such a unit."""
    unit = spec.accumulator.unit
    return unit is not None and unit.block_scaled


def check_formats(spec: Spec, a: Format, b: Format) -> None:
    """Raises an InputError unless the spec's unit can multiply factors in these formats."""
    assert spec.accumulator.unit is not None
    spec.accumulator.unit.check_factor(a)
    spec.accumulator.unit.check_factor(b)
    if a.scale is not b.scale:
        raise InputError(
            f"a block-scaled instruction takes one sort of scale, and {a.name} and {b.name} differ"
        )


def places_for(spec: Spec, block: int, length: int) -> int:
    """Returns how many terms each block must take, if the longest has `length` elements."""
    unit = spec.accumulator.unit
    assert unit is not None
    if unit.terms % block or block.bit_count() != 1 or unit.interleaved:
        return block
    return 1 << (length - 1).bit_length()


def for_places(spec: Spec, block: int, places: int) -> Spec:
    """Returns the spec whose unit takes as many blocks at once, with `places` terms for each."""
    unit = spec.accumulator.unit
    assert unit is not None
    smaller = replace(unit, terms=unit.terms * places // block, group=min(unit.group, places))
    chunk = spec.accumulator.chunk * places // block
    return replace(spec, accumulator=MatrixUnitSum(smaller, chunk))


def packed(scaled: Scaled, target: Format, within_block: int, places: int) -> Scaled:
    """Moves the blocks' scales into the elements. Only nvfp4's scale for the tensor is left.

    Args:
        scaled: A factor, as `split` gives it.
        target: Its format.
        within_block: The axis along a block.
        places: The length that this axis is padded to.
    """
    tensor_scale = _tensor_scale(scaled, target)
    elements = pack(scaled.elements, scaled.scale / tensor_scale)
    missing = places - elements.shape[within_block]
    if missing:
        later_axes = elements.dim() - 1 - within_block
        elements = pad(elements, [0, 0] * later_axes + [0, missing])
    return Scaled(elements, PackedFormat.of(target), tensor_scale)


def _tensor_scale(scaled: Scaled, target: Format) -> Tensor:
    if target.scale is not Scale.NVFP4:
        return scaled.scale.new_ones([1] * scaled.scale.dim())
    if scaled.tensor_scale is not None:
        return scaled.tensor_scale
    # An exported weight brings only the products of its two scales. Unless a range fixed the
    # tensor's, the block with the largest magnitude has the largest scale that there is.
    top_scale = scaled.scale.max()
    if isinstance(target.calibrated, tuple):
        magnitude = top_scale.new_tensor(target.calibrated).abs().max().float().double()
        top_scale = magnitude / top_scale.new_tensor(target.element.largest)
    tensor_scale = top_scale / top_scale.new_tensor(NVFP4_SCALE.largest)
    return tensor_scale.float().double().view([1] * scaled.scale.dim())
