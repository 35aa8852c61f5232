"""Counts each layer's MACs by the arithmetic that they run in, for a model's cost.

The formats are read from each product at PyTorch's dispatcher, so rules, the formats of single
tensors and layers in float32 all count as they really run.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mpbench.conversion.convert import settle
from mpbench.conversion.copies import sparing_generators
from mpbench.conversion.handlers import function_name
from mpbench.conversion.macs import is_counted_roughly, nested_tensors, pytorch_macs, simulated_macs
from mpbench.conversion.routing import THREAD, Call, watching
from mpbench.formats import FLOAT32, Format, Scale
from mpbench.formats.costs import Datapath, MacCount, bits_given_up
from mpbench.formats.settings import PRODUCT_KINDS
from mpbench.ops.layers import layer_of_operation
from mpbench.ops.operators.elementwise import is_weight
from mpbench.ops.passes import INPUT, WEIGHT, Pass
from mpbench.ops.product_layer import Arranged
from mpbench.ops.rounding import arrange_operand
from mpbench.torch_internals import TorchDispatchMode

_BLOCK_SCALE_BITS = 8  # a power of two's, or nvfp4's e4m3fn
_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


def count_by_arithmetic(model: nn.Module, example: Tensor) -> dict[str, list[MacCount]]:
    """Runs a model that is in evaluation mode, and gives a count for each product, by layer.

    A model that is not converted has all its products under the empty name.
    """
    counter = _ArithmeticCounter()
    with sparing_generators(model), torch.no_grad(), _without_fused_attention():
        settle(model, [example])
        with watching(counter.note_operator), counter:
            model(example)
    return dict(counter.layers)


@contextmanager
def _without_fused_attention() -> Iterator[None]:
    """Has nn.MultiheadAttention run its products one by one, so that they can be counted."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class _ArithmeticCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[str, list[MacCount]] = defaultdict(list)
        self._layer = ""
        self._in_product = True

    def note_operator(self, call: Call) -> None:
        self._layer = call.name
        self._in_product = call.kind in PRODUCT_KINDS

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # under inference mode, matmul and its like have yet to be split
            out = func.decompose(*args, **kwargs)
        if out is not NotImplemented:
            return out
        out = func(*args, **kwargs)
        name = function_name(func).removesuffix("_")
        if func.namespace == "mpbench":
            # A simulated normalisation or pooling is an einsum too, and has no MACs in float32.
            macs = simulated_macs(name, args, out)
            if macs and (self._in_product or name != "einsum"):
                self.layers[self._layer].append(_simulated_count(name, args, macs))
        elif (macs := pytorch_macs(name, args, out)) and not _is_simulations_own_work():
            self.layers[self._layer].append(_pytorch_count(name, args, macs))
        return out


def _is_simulations_own_work() -> bool:
    """Tells whether a product is none of the model's, as the rotation of a layer's input is."""
    in_handler = THREAD.module is not None and not THREAD.intercepting
    return in_handler and not THREAD.in_kept_product


def _pytorch_count(name: str, args: Sequence[Any], macs: int) -> MacCount:
    """Describes one of PyTorch's own products, which adds 16-bit floats in float32."""
    dtype = next(nested_tensors(args)).dtype
    bits = 8 * dtype.itemsize
    factors = _TYPE_NAMES.get(dtype, str(dtype))
    datapath = Datapath(factors, "fp64" if dtype is torch.float64 else "fp32")
    if is_counted_roughly(name):  # so no table may price it
        datapath = Datapath(factors, name, is_fused=True)
    return MacCount(datapath, macs, bits, bits, sum_bits=max(bits, FLOAT32.bits))


def _simulated_count(name: str, args: Sequence[Any], macs: int) -> MacCount:
    """Describes a product under `torch.ops.mpbench`, whose schema is in ops/library.py."""
    x, weight, _bias, key, _backward_key, _seed, *settings = args
    product = layer_of_operation(name, settings)
    this_pass = Pass.from_key(key)
    inputs, weights = this_pass.formats[INPUT], this_pass.formats[WEIGHT]
    sides = [
        (weights, arrange_operand(product, WEIGHT, weight, weights)),
        (inputs, arrange_operand(product, INPUT, x, inputs)),
    ]
    spec = this_pass.spec.with_sides(input=inputs, weight=weights)
    given_up = bits_given_up(spec)
    if is_weight(x) and not is_weight(weight):  # as in `w @ x`
        sides.reverse()
        spec = spec.with_sides(input=weights, weight=inputs)
    weight_bits, input_bits = (target.bits + _scale_share(target, side) for target, side in sides)
    block_sums = max(macs * _block_count(*side) // side[1].view.numel() for side in sides)
    are_powers_of_two = {inputs.scale, weights.scale} <= {None, Scale.POWER_OF_TWO}
    return MacCount(
        Datapath.of(spec),
        macs,
        weight_bits,
        input_bits,
        sum_bits=spec.bits[1],
        given_up=given_up,
        block_sums=block_sums,
        block_scalings=0 if are_powers_of_two else block_sums,
    )


def _scale_share(target: Format, operand: Arranged) -> float:
    """Gives the bits of an operand's scales, zero points and offsets, for each of its elements."""
    if target.scale is None:
        return 0
    blocks = _block_count(target, operand)
    if target.scale is Scale.POWER_OF_TWO:
        bits = blocks * _BLOCK_SCALE_BITS
    elif target.scale is Scale.NVFP4:
        tensor_scales = 1 if operand.along.is_weight else _scale_count(target, operand)
        bits = blocks * _BLOCK_SCALE_BITS + tensor_scales * FLOAT32.bits
    else:
        bits = (blocks or _scale_count(target, operand)) * _float_scale_bits(target)
    return bits / operand.view.numel()


def _float_scale_bits(target: Format) -> int:
    """Gives the bits of one scale, with its zero point or offset."""
    if target.scale is Scale.ROW:  # uint4row holds both in fp16
        return FLOAT32.bits if target.bits == 4 else 2 * FLOAT32.bits
    return FLOAT32.bits + (target.bits if target.scale is Scale.ZERO_POINT else 0)


def _block_count(target: Format, operand: Arranged) -> int:
    """Counts an operand's blocks, a short last one too. A format without blocks has none."""
    if not target.block:
        return 0
    length = operand.view.shape[operand.along.axis]
    return operand.view.numel() // length * math.ceil(length / target.block)


def _scale_count(target: Format, operand: Arranged) -> int:
    """Counts the scales that are for whole samples or channels."""
    if isinstance(target.calibrated, tuple):  # one fixed range
        return 1
    return math.prod(operand.view.shape[axis] for axis in operand.along.scaled_apart)
