"""Rounding, products and convolutions in a spec, with the signatures of PyTorch's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mpbench.errors import InputError
from mpbench.formats import Spec, parse_format, parse_spec
from mpbench.kernels.matmul import output_shape
from mpbench.kernels.ops import conv_op, draw_seed, linear_op, round_op

_EXACT_IN_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Precision:
    """The arithmetic of one layer."""

    forward: Spec
    backward: Spec

    @classmethod
    def parse(cls, spec: str, backward: str | None = None) -> "Precision":
        return cls(parse_spec(spec), parse_spec(spec if backward is None else backward))

    @cached_property
    def is_baseline(self) -> bool:
        return self.forward.is_baseline and self.backward.is_baseline

    @cached_property
    def _texts(self) -> tuple[str, str]:
        return str(self.forward), str(self.backward)

    def arguments(self) -> tuple[str, str, Tensor | None]:
        """What an operation takes for one call."""
        return *self._texts, draw_seed(self.forward.stochastic)


def quantize(x: Tensor, spec: str) -> Tensor:
    """A new float32 tensor: `x` rounded to a format. Gradients pass straight through."""
    target = parse_format(spec)
    (x,) = _as_float32(x)
    return round_op(x, str(target), draw_seed(target.stochastic))


def matmul(a: Tensor, b: Tensor, spec: str, backward: str | None = None) -> Tensor:
    """`torch.matmul` in the arithmetic of `spec`. Its gradients use `backward`, or else `spec`."""
    return product(Precision.parse(spec, backward), a, b)


def product(precision: Precision, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias`, where the bias broadcasts to the result."""
    a, b, bias = _as_float32(a, b, bias)
    if not a.dim() or not b.dim() or a.shape[-1] != b.shape[-min(b.dim(), 2)]:
        raise InputError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if not _broadcast(a.shape[:-2], b.shape[:-2]):
        raise InputError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} do not broadcast")
    x = a if a.dim() > 1 else a[None]
    weight = b.mT if b.dim() > 1 else b[None]
    if bias is not None:
        bias = bias[..., None] if b.dim() == 1 else bias
        _check_bias(bias, x, weight)
    out: Tensor = linear_op(x, weight, bias, *precision.arguments())
    out = out.squeeze(-2) if a.dim() == 1 else out
    return out.squeeze(-1) if b.dim() == 1 else out


def linear(
    precision: Precision, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return product(precision, input, weight.t(), bias)


def convolve(
    precision: Precision,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """`conv1d`, `conv2d` or `conv3d`, according to the weight."""
    x, weight, bias = _as_float32(input, weight, bias)
    axes = weight.dim() - 2
    if x.dim() == axes + 1:
        return convolve(precision, x[None], weight, bias, stride, padding, dilation, groups)[0]
    fits = axes > 0 and x.dim() == weight.dim() and groups > 0 and weight.shape[0] % groups == 0
    if not fits or x.shape[1] != weight.shape[1] * groups:
        raise InputError(
            f"cannot convolve an input of shape {tuple(x.shape)} with weights of shape "
            f"{tuple(weight.shape)} in {groups} group(s)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InputError(f"a bias of shape {tuple(bias.shape)} for {weight.shape[0]} channels")
    strides, dilations = (
        _per_axis("stride", stride, axes, 1),
        _per_axis("dilation", dilation, axes, 1),
    )
    reaches = [(taps - 1) * d for taps, d in zip(weight.shape[2:], dilations, strict=True)]
    if padding == "same" and max(strides) == 1:
        pads = [(reach // 2, reach - reach // 2) for reach in reaches]
    elif isinstance(padding, str) and padding != "valid":
        raise InputError(f"padding is 'valid', or 'same' at stride 1, not {padding!r} at {stride}")
    else:
        amounts = 0 if isinstance(padding, str) else padding
        pads = [(amount, amount) for amount in _per_axis("padding", amounts, axes, 0)]
    settings = [groups]
    for i in range(axes):
        if not 0 <= reaches[i] < x.shape[2 + i] + sum(pads[i]):
            kernel, pixels = tuple(weight.shape[2:]), tuple(x.shape[2:])
            raise InputError(f"a kernel of {kernel} does not fit an input of {pixels}")
        settings += [strides[i], *pads[i], dilations[i]]
    return conv_op(x, weight, bias, *precision.arguments(), settings)


def _as_float32(first: Tensor, *others: Tensor | None) -> list[Any]:
    tensors = [first, *others]
    for i, tensor in enumerate(tensors):
        if tensor is None and i == 2:
            continue
        if not isinstance(tensor, Tensor):
            raise InputError(f"expected a torch.Tensor, not {type(tensor).__name__}")
        if tensor.dtype not in _EXACT_IN_FLOAT32:
            raise InputError(
                f"mpbench takes float32, float16 and bfloat16 tensors, not {tensor.dtype}; "
                "convert it with .float()"
            )
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise InputError("mpbench takes dense tensors, not sparse or nested ones")
        if tensor.device != first.device:
            raise InputError(f"the tensors are on two devices, {first.device} and {tensor.device}")
        if tensor.dtype is not torch.float32:
            tensors[i] = tensor.float()
    return tensors


def _broadcast(first: Sequence[int], second: Sequence[int]) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(first[::-1], second[::-1], strict=False))


def _check_bias(bias: Tensor, x: Tensor, weight: Tensor) -> None:
    shape = output_shape(x, weight)
    sizes = zip(bias.shape[::-1], shape[::-1], strict=False)
    if bias.dim() > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise InputError(f"a bias of shape {tuple(bias.shape)} does not fit a result of {shape}")


def _per_axis(name: str, value: int | Sequence[int], axes: int, least: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in (1, axes) or min(values) < least:
        raise InputError(f"{name} {value} must be {least} or more, for each of {axes} axes")
    return values * (axes // len(values))
