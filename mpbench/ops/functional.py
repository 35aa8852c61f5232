"""Rounding, products and convolutions in a spec, with the signatures of PyTorch's own."""

from functools import lru_cache

from torch import Tensor

from mpbench.errors import InputError
from mpbench.formats import Spec
from mpbench.formats.numbers import FixedPoint, FloatingPoint, Number, format_of
from mpbench.ops.checks import PerAxis, as_float32, can_broadcast, check_broadcast, per_axis
from mpbench.ops.geometry import ConvGeometry, TransposedGeometry
from mpbench.ops.library import conv_op, linear_op, transposed_op
from mpbench.ops.matmul import MATMUL
from mpbench.ops.precision import Precision, round_to
from mpbench.ops.transposed import TransposedConv

_precision_of_text = lru_cache(maxsize=256)(Precision.parse)  # parsing outlasts a small product


def quantize(x: Tensor, spec: Number) -> Tensor:
    """Rounds a tensor to a format. Gradients pass through, except where a fixed range clips.

    Args:
        x: A float32, float16 or bfloat16 tensor.
        spec: The format, as text such as "e4m3fn:sr" or as a value.

    Returns:
        A new float32 tensor.

    Raises:
        InputError: There is no such format, or `x` is not a dense tensor of those types.

    Example:
        >>> quantize(torch.tensor([0.3, 5.1]), "e4m2")
        tensor([0.3125, 5.0000])
    """
    (x,) = as_float32(x)
    return round_to(x, format_of(spec))


def float_quantize(
    x: Tensor,
    exp: int,
    man: int,
    rounding: str = "nearest",
    subnormals: bool = True,
    saturate: bool = False,
) -> Tensor:
    """Rounds a tensor to the IEEE-style format with these widths, as `quantize` does.

    Args:
        x: A float32, float16 or bfloat16 tensor.
        exp: The exponent bits.
        man: The fraction bits, without the hidden one.
        rounding: The rounding mode, such as "nearest" or "stochastic".
        subnormals: Whether the format has subnormal values.
        saturate: Whether an overflow gives the largest value, and not infinity.

    Returns:
        A new float32 tensor.

    Raises:
        InputError: A width is out of range, or there is no such rounding mode.

    Example:
        >>> float_quantize(torch.tensor([0.3, 5.1]), exp=4, man=2)
        tensor([0.3125, 5.0000])
    """
    target = format_of(FloatingPoint(exp, man, subnormals, saturate), rounding)
    (x,) = as_float32(x)
    return round_to(x, target)


def fixed_point_quantize(x: Tensor, wl: int, fl: int, rounding: str = "nearest") -> Tensor:
    """Rounds a tensor to two's complement fixed point, which saturates, as `quantize` does.

    Args:
        x: A float32, float16 or bfloat16 tensor.
        wl: The word length: all the bits, with the sign.
        fl: The fraction length: the bits after the point.
        rounding: The rounding mode, such as "nearest" or "stochastic".

    Returns:
        A new float32 tensor.

    Raises:
        InputError: A length is out of range, or there is no such rounding mode.

    Example:
        >>> fixed_point_quantize(torch.tensor([0.3, 9.0]), wl=8, fl=4)
        tensor([0.3125, 7.9375])
    """
    (x,) = as_float32(x)
    return round_to(x, format_of(FixedPoint(wl, fl), rounding))


def matmul(
    a: Tensor,
    b: Tensor,
    spec: Spec | Number | Precision,
    backward: Spec | Number | None = None,
    *,
    initial: Tensor | None = None,
) -> Tensor:
    """Multiplies as `torch.matmul` does, in the arithmetic of a spec.

    Args:
        a: The first factor, which is rounded as a layer's input is.
        b: The second factor, which is rounded as a layer's weight is.
        spec: The arithmetic, as text such as "e4m3fn/fp16" or as a value.
        backward: The arithmetic of the gradients, by default `spec`.
        initial: What each sum starts from, in place of zero. It broadcasts to the result.

    Returns:
        The product, in float32.

    Raises:
        InputError: A spec is bad, or the tensors' shapes, types or devices do not fit.

    Example:
        >>> matmul(torch.ones(20), torch.ones(20), "e4m2")  # 8 + 1 rounds back to 8
        tensor(8.)
    """
    is_text = isinstance(spec, str) and isinstance(backward, str | None)
    precision = (_precision_of_text if is_text else Precision.parse)(spec, backward)
    a, b, initial = as_float32(a, b, initial)
    a, b, _ = precision.prepare(a, b, None)  # `initial` is not rounded as a bias
    return _product(precision, a, b, initial, starts=initial is not None)


def product(precision: Precision, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Simulates `a @ b + bias`, where the bias broadcasts to the result."""
    a, b, bias = precision.prepare(*as_float32(a, b, bias))
    return _product(precision, a, b, bias)


def linear(
    precision: Precision, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Simulates `F.linear`."""
    x, weight, bias = precision.prepare(*as_float32(input, weight, bias))
    return _product(precision, x, weight.t(), bias)


def _product(
    precision: Precision, a: Tensor, b: Tensor, bias: Tensor | None, starts: bool = False
) -> Tensor:
    """Multiplies operands from `Precision.prepare`. With `starts`, the bias begins each sum.

    A vector becomes a matrix, and the result loses the added axis.
    """
    _check_factors(a, b)
    a_is_vector = a.dim() == 1
    b_is_vector = b.dim() == 1
    x = a[None] if a_is_vector else a
    weight = b[None] if b_is_vector else b.mT
    if bias is not None:
        if b_is_vector:
            bias = bias[..., None]
        if a_is_vector and bias.dim() > 0:
            bias = bias.unsqueeze(-2)
        check_broadcast(bias, MATMUL.output_shape(x, weight))
    out = precision.run(linear_op, x, weight, bias, starts=starts)
    if a_is_vector:
        out = out.squeeze(-2)
    if b_is_vector:
        out = out.squeeze(-1)
    return out


def _check_factors(a: Tensor, b: Tensor) -> None:
    summed_axis_of_b = 0 if b.dim() == 1 else -2
    if a.dim() == 0 or b.dim() == 0 or a.shape[-1] != b.shape[summed_axis_of_b]:
        raise InputError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if not can_broadcast(a.shape[:-2], b.shape[:-2]):
        raise InputError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} do not broadcast")


def convolve(
    precision: Precision,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Simulates `F.conv1d`, `2d` or `3d`, according to the weight."""
    x, weight, bias = _convolution_operands(
        precision, input, weight, bias, groups, transposed=False
    )
    axes = weight.dim() - 2
    strides = per_axis("stride", stride, axes, least=1)
    dilations = per_axis("dilation", dilation, axes, least=1)
    reaches = [(weight.shape[2 + i] - 1) * dilations[i] for i in range(axes)]
    if padding == "same" and max(strides) == 1:
        before = tuple(reach // 2 for reach in reaches)
        after = tuple(reach - reach // 2 for reach in reaches)
    elif padding == "valid":
        before = after = (0,) * axes
    elif isinstance(padding, str):
        raise InputError(f"padding is 'valid', or 'same' at stride 1, not {padding!r} at {stride}")
    else:
        before = after = per_axis("padding", padding, axes, least=0)
    for i in range(axes):
        if not 0 <= reaches[i] < before[i] + x.shape[2 + i] + after[i]:
            kernel = tuple(weight.shape[2:])
            raise InputError(f"a kernel of {kernel} does not fit an input of {tuple(x.shape[2:])}")
    geometry = ConvGeometry(groups, strides, before, after, dilations)
    out = precision.run(conv_op, x, weight, bias, geometry.to_list())
    return out if input.dim() == x.dim() else out[0]


def convolve_transposed(
    precision: Precision,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """Simulates `F.conv_transpose1d`, `2d` or `3d`, according to the weight."""
    x, weight, bias = _convolution_operands(precision, input, weight, bias, groups, transposed=True)
    axes = weight.dim() - 2
    geometry = TransposedGeometry(
        groups,
        per_axis("stride", stride, axes, least=1),
        per_axis("padding", padding, axes, least=0),
        per_axis("output_padding", output_padding, axes, least=0),
        per_axis("dilation", dilation, axes, least=1),
    )
    for i in range(axes):
        if geometry.output_padding[i] >= max(geometry.stride[i], geometry.dilation[i]):
            raise InputError("output_padding must be less than the stride or the dilation")
    output_shape = TransposedConv(geometry).output_shape(x, weight)
    if min(*output_shape[2:], *x.shape[2:], *weight.shape[2:]) < 1:
        raise InputError(f"padding {padding} leaves no output from {tuple(x.shape[2:])}")
    out = precision.run(transposed_op, x, weight, bias, geometry.to_list())
    return out if input.dim() == x.dim() else out[0]


def _convolution_operands(
    precision: Precision,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    transposed: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checks and prepares the operands, and gives the input a batch axis if it has none."""
    x, weight, bias = precision.prepare(*as_float32(x, weight, bias))
    if x.dim() == weight.dim() - 1:
        x = x[None]
    if not _can_convolve(x, weight, groups, transposed):
        raise InputError(
            f"cannot convolve an input of shape {tuple(x.shape)} with weights of shape "
            f"{tuple(weight.shape)} in {groups} group(s)"
        )
    output_channels = weight.shape[1] * groups if transposed else weight.shape[0]
    if bias is not None and bias.shape != (output_channels,):
        raise InputError(f"a bias of shape {tuple(bias.shape)} for {output_channels} channels")
    return x, weight, bias


def _can_convolve(x: Tensor, weight: Tensor, groups: int, transposed: bool) -> bool:
    if weight.dim() <= 2 or x.dim() != weight.dim():
        return False
    if groups < 1 or weight.shape[0] % groups != 0:
        return False
    input_channels = weight.shape[0] if transposed else weight.shape[1] * groups
    return x.shape[1] == input_channels
