"""Packs a tensor's values as the bits of their format, with no gaps, and unpacks them again.

A code is the bit pattern of one value.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mpbench.errors import InputError
from mpbench.formats import FloatFormat, Format, KernelFormat, Scale, Specials, TableFormat
from mpbench.kernels.scale_rules import MAX_SHARED_EXPONENT, NVFP4_SCALE
from mpbench.ops.scales import Along, Scaled, in_blocks

Parts = dict[str, Tensor]  # the tensors that stand for one weight, by the names in PART_NAMES
PART_NAMES = ("codes", "scale", "zero_point", "offset", "tensor_scale")
_BYTES_PER_CODE = 4  # before packing


def encode(values: Tensor, target: KernelFormat) -> NDArray[np.int64]:
    """Returns the bit pattern of each value, which must be one of the format's own.

    A float has its sign, exponent and fraction. Fixed point and integers are two's complement.

    Raises:
        InputError: A value is NaN, and the format has no NaN.
    """
    x = values.flatten().double().numpy()
    if np.isnan(x).any() and not _has_nan(target):
        raise InputError(f"a weight is NaN, which {target.bits} bits of this format cannot hold")
    if isinstance(target, TableFormat):
        by_code = np.array(target.table.by_code)
        codes_in_order = by_code.argsort()  # with NaN last, where a search for it ends too
        return codes_in_order[np.searchsorted(by_code, x, sorter=codes_in_order)]
    finite = np.nan_to_num(x, nan=0, posinf=0, neginf=0)
    if is_twos_complement(target):
        return np.ldexp(finite, -target.step_exponent).astype(np.int64) % 2**target.bits
    is_subnormal = np.abs(finite) < target.min_normal
    exponents = np.where(is_subnormal, target.min_exponent, np.frexp(finite)[1] - 1)
    # A normal value's leading 1 carries into the exponent's field, where a subnormal has 0.
    significands = np.ldexp(np.abs(finite), target.man - exponents).astype(np.int64)
    codes = significands + ((exponents.astype(np.int64) - target.min_exponent) << target.man)
    codes = np.where(np.isinf(x), target.top_code + 1, codes)
    sign_bit = 1 << (target.bits - 1)
    codes = np.where(np.signbit(x), codes + sign_bit, codes)
    nan_code = sign_bit - 1 if target.has_negative_zero else sign_bit
    return np.where(np.isnan(x), nan_code, codes)


def decode(codes: NDArray[np.int64], target: KernelFormat) -> Tensor:
    """Returns the float32 value of each bit pattern, undoing `encode`."""
    if isinstance(target, TableFormat):
        return torch.tensor(target.table.by_code)[torch.from_numpy(codes)]
    sign_bit = 1 << (target.bits - 1)
    if is_twos_complement(target):
        integers = np.where(codes < sign_bit, codes, codes - 2**target.bits)
        return torch.from_numpy(np.ldexp(integers, target.step_exponent)).float()
    unsigned_codes = codes % sign_bit
    # Subnormals have the same step as the first binade of normal values.
    binades = np.maximum((unsigned_codes >> target.man) - 1, 0)
    significands = unsigned_codes - (binades << target.man)
    magnitudes = np.ldexp(significands, binades + target.step_exponent)
    magnitudes[unsigned_codes > target.top_code] = math.nan
    if target.specials in (Specials.IEEE, Specials.P3109):
        magnitudes[unsigned_codes == target.top_code + 1] = math.inf
    if not target.has_negative_zero:
        magnitudes[codes == sign_bit] = math.nan
    return torch.from_numpy(np.where(codes < sign_bit, magnitudes, -magnitudes)).float()


def bytes_for(bits: int) -> int:
    """Returns the number of whole bytes that hold so many bits."""
    return (bits + 7) // 8


def pack_bits(codes: NDArray[np.int64], bits: int) -> Tensor:
    """Packs codes of up to 32 bits into bytes. The first code has the first byte's lowest bits."""
    bytes_of_codes = codes.astype("<u4").view(np.uint8).reshape(-1, _BYTES_PER_CODE)
    bits_of_codes = np.unpackbits(bytes_of_codes, axis=1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(bits_of_codes, bitorder="little"))


def unpack_bits(packed: Tensor, bits: int, count: int) -> NDArray[np.int64]:
    """Returns the `count` codes that `pack_bits` packed.

    Raises:
        ValueError: `packed` is not that many codes' bytes.
    """
    if packed.dtype is not torch.uint8 or packed.shape != (bytes_for(count * bits),):
        raise ValueError("packed weights have the wrong size")
    all_bits = np.unpackbits(packed.numpy(), count=count * bits, bitorder="little")
    bytes_of_codes = np.packbits(all_bits.reshape(count, bits), axis=1, bitorder="little")
    padded = np.pad(bytes_of_codes, ((0, 0), (0, _BYTES_PER_CODE - bytes_for(bits))))
    return padded.view("<u4")[:, 0].astype(np.int64)


def pack(scaled: Scaled, target: Format, along: Along, length: int) -> Parts:
    """Returns the codes of a rounded weight, and its scales in the types that its format gives.

    Args:
        scaled: The weight's elements and scales.
        target: The format that it was rounded to.
        along: Has the summed axis, along which any blocks run.
        length: The length of that axis, without the padding of its last block.
    """
    elements = scaled.elements
    if scaled.zero_point is not None:
        elements = elements + scaled.zero_point
    elements = elements.flatten(along.axis, along.axis + 1).narrow(along.axis, 0, length)
    parts = {"codes": pack_bits(encode(elements, scaled.format), target.bits)}
    if not target.is_scaled:
        return parts
    if target.scale is Scale.POWER_OF_TWO:
        exponents = scaled.scale.frexp().exponent - 1
        parts["scale"] = (exponents + MAX_SHARED_EXPONENT).byte()
    elif scaled.tensor_scale is not None:
        block_codes = encode((scaled.scale / scaled.tensor_scale).float(), NVFP4_SCALE)
        parts["scale"] = torch.from_numpy(block_codes).byte().view(scaled.scale.shape)
        parts["tensor_scale"] = scaled.tensor_scale.float()
    else:
        # PyTorch's 4-bit embedding tables keep their scales and offsets in fp16.
        dtype = torch.float16 if target.scale is Scale.ROW and target.bits == 4 else torch.float32
        parts["scale"] = scaled.scale.to(dtype)
        if scaled.offset is not None:
            parts["offset"] = scaled.offset.to(dtype)
        if scaled.zero_point is not None:
            integer_dtype = torch.uint8 if target.bits <= 8 else torch.int32
            parts["zero_point"] = scaled.zero_point.to(integer_dtype)
    return parts


def unpack(parts: Parts, target: Format, shape: list[int], axis: int) -> Scaled:
    """Returns the elements and scales of a weight of this shape, undoing `pack`."""
    codes = unpack_bits(parts["codes"], target.bits, math.prod(shape))
    elements = decode(codes, target.element).view(shape)
    if not target.is_scaled:
        scale_of_one = torch.ones((), dtype=torch.float64)
        return Scaled(in_blocks(elements, axis, block=0), target.element, scale_of_one)
    scale = _unpack_scale(parts, target)
    zero_point = _optional_part(parts, "zero_point")
    offset = _optional_part(parts, "offset")
    tensor_scale = _optional_part(parts, "tensor_scale")
    elements = in_blocks(elements, axis, target.block)
    if zero_point is not None:
        elements = elements - zero_point
    return Scaled(elements, target.element, scale, zero_point, offset, tensor_scale)


def _unpack_scale(parts: Parts, target: Format) -> Tensor:
    """Returns the scales in float64, with nvfp4's scale for the tensor multiplied in."""
    if target.scale is Scale.POWER_OF_TWO:
        exponents = parts["scale"].long().numpy() - MAX_SHARED_EXPONENT
        return torch.from_numpy(np.ldexp(1.0, exponents))
    if target.scale is Scale.NVFP4:
        block_scales = decode(parts["scale"].long().numpy(), NVFP4_SCALE)
        return block_scales.double() * parts["tensor_scale"]
    return parts["scale"].double()


def _optional_part(parts: Parts, name: str) -> Tensor | None:
    return parts[name].float() if name in parts else None


def _has_nan(target: KernelFormat) -> bool:
    if isinstance(target, TableFormat):
        return target.table.has_nan
    return target.specials not in (Specials.NONE, Specials.TWOS_COMPLEMENT)


def is_twos_complement(target: FloatFormat) -> bool:
    """Tells whether a format is fixed point or an integer, which have one exponent bit here."""
    return target.exp == 1 and target.specials is not Specials.P3109
