"""Counts the MACs of one operation, from its name and its arguments at PyTorch's dispatcher.

A MAC is one multiply-accumulate. The positions in `args` are those of each operation's schema,
which for `torch.ops.mpbench` is in ops/library.py.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from mpbench.torch_internals import tree_leaves

_MATRIX_PRODUCTS = ("mm", "bmm", "mv", "dot", "vdot", "_scaled_mm", "_int_mm", "_grouped_mm")
_PRODUCTS_WITH_ADDEND = ("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation")
# Rarer kernels that multiply. Each counts one MAC per output: too few, but an escape shows.
_OTHER_PRODUCTS = re.compile(
    r"conv(?!ert)|linear(?![123]d)|attention|transformer|rnn|lstm|gru|dist(_forward|_backward)?$"
    r"|(^|_|sp|add)[sb]?mm(_|$)|matmul|^addr$|^_fft_|cross$|matrix_exp|_solve|_inv_"
)


def simulated_macs(name: str, args: Sequence[Any], out: Any) -> int:
    """Counts the MACs of an operation under `torch.ops.mpbench`."""
    if not name.endswith("_backward"):
        x, weight = args[:2]
        return _product_macs(name, x, weight, out)
    gradient, x, weight, _, needs_gradient = args[4:9]
    products = _count_factors(needs_gradient)
    return products * _product_macs(name.removesuffix("_backward"), x, weight, gradient)


def pytorch_macs(name: str, args: Sequence[Any], out: Any) -> int:
    """Counts the MACs of one of PyTorch's own operations."""
    if name in _MATRIX_PRODUCTS:
        return _matrix_macs(args[0], args[1])
    if name in _PRODUCTS_WITH_ADDEND:
        return _matrix_macs(args[1], args[2])
    if name in ("convolution", "_convolution"):
        x, weight = args[:2]
        return _convolution_macs(x, weight, out, transposed=args[6])
    if name == "convolution_backward":
        gradient, x, weight = args[:3]
        products = _count_factors(needs_gradient=args[10])
        return products * _convolution_macs(x, weight, gradient, transposed=args[7])
    if name.startswith("_scaled_dot_product"):
        if "backward" in name:  # the gradient comes first, and each product gives two
            return 2 * _attention_macs(*args[1:4])
        return _attention_macs(*args[:3])
    if _OTHER_PRODUCTS.search(name):
        return sum(tensor.numel() for tensor in nested_tensors(out))
    return 0


def is_counted_roughly(name: str) -> bool:
    """Tells whether an operation that has MACs is one of the rarer kernels, with too few."""
    is_matrix_product = name in _MATRIX_PRODUCTS or name in _PRODUCTS_WITH_ADDEND
    is_convolution = name in ("convolution", "_convolution", "convolution_backward")
    return not (is_matrix_product or is_convolution or name.startswith("_scaled_dot_product"))


def possible_kinds(name: str) -> set[str]:
    """Returns which of conv, linear and matmul can reach the dispatcher under this name."""
    if name in _MATRIX_PRODUCTS or name in _PRODUCTS_WITH_ADDEND:
        return {"linear", "matmul"}
    if "linear" in name or "attention" in name:
        return {"linear", "matmul"}
    return {"conv"} if name.lstrip("_").startswith("convolution") else {"matmul"}


def nested_tensors(values: Any) -> Iterator[Tensor]:
    """Yields the tensors in any nest of sequences, mappings and dataclasses."""
    for value in tree_leaves(values):
        if isinstance(value, Tensor):
            yield value
        elif is_dataclass(value):
            yield from nested_tensors([getattr(value, field.name) for field in fields(value)])


def _count_factors(needs_gradient: Sequence[bool]) -> int:
    """Counts a backward pass's products: one each for the input's and the weight's gradients."""
    return list(needs_gradient[:2]).count(True)


def _product_macs(name: str, x: Tensor, weight: Tensor, out: Tensor) -> int:
    if name == "einsum" and weight.numel() > 1:  # times a lone 1, it is a plain sum
        return math.prod(torch.broadcast_shapes(x.shape, weight.shape))
    if name == "linear":
        return out.numel() * x.shape[-1]
    if name.startswith("conv"):
        return _convolution_macs(x, weight, out, transposed=name == "conv_transpose")
    return 0


def _matrix_macs(a: Tensor, b: Tensor) -> int:
    columns = b.shape[-1] if b.dim() > 1 else 1
    return a.numel() * columns


def _convolution_macs(x: Tensor, weight: Tensor, out: Tensor, transposed: bool) -> int:
    positions = x.numel() if transposed else out.numel()
    return positions * math.prod(weight.shape[1:])


def _attention_macs(query: Tensor, key: Tensor, value: Tensor) -> int:
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    return pairs * (query.shape[-1] + value.shape[-1])
