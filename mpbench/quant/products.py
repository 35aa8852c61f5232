"""Which of PyTorch's functions multiply, and what a converted model runs in their place."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from mpbench.errors import InputError
from mpbench.quant.functional import Precision, convolve, linear, product

Simulation = Callable[..., Tensor]


class CannotSimulateError(Exception):
    """A call that multiplies in a way that has no simulation."""


def _matmul(precision: Precision, *factors: Tensor, **named: Tensor | None) -> Tensor:
    """matmul, mm, bmm, mv and dot, whose two factors go by different names."""
    if named.pop("out", None) is not None:
        raise CannotSimulateError("with out=")
    first = [named.pop("input")] if "input" in named else []
    a, b, *rest = *first, *factors, *named.values()
    if rest:
        raise CannotSimulateError("with an output type")
    assert a is not None
    assert b is not None
    return product(precision, a, b)


def _reversed_matmul(precision: Precision, b: Tensor, a: Tensor) -> Tensor:
    return product(precision, a, b)


def _add_matmul(
    precision: Precision, *operands: Tensor, beta: float = 1, alpha: float = 1, **named: Any
) -> Tensor:
    """addmm, baddbmm and addmv, whose addend is a bias."""
    if beta != 1 or alpha != 1 or named or len(operands) != 3:
        raise CannotSimulateError("with alpha, beta or named operands")
    bias, a, b = operands
    return product(precision, a, b, bias)


def _convolve(
    axes: int, precision: Precision, input: Tensor, weight: Tensor, *rest: Any, **named: Any
) -> Tensor:
    if weight.dim() != axes + 2:
        raise InputError(f"conv{axes}d cannot take weights of shape {tuple(weight.shape)}")
    return convolve(precision, input, weight, *rest, **named)


def _refuse(*arguments: Any, **named: Any) -> Tensor:
    raise CannotSimulateError


_MATMULS = "matmul __matmul__ linalg_matmul mm bmm mv dot vdot"
_NOT_SIMULATED = """
    conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc convolution _convolution
    _convolution_mode cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu
    cudnn_convolution_add_relu mkldnn_convolution mkldnn_linear thnn_conv2d deform_conv2d
    bilinear einsum tensordot inner outer ger addr addr_ addbmm addbmm_ addmm_ addmv_ baddbmm_
    _addmm_activation linalg_vecdot linalg_multi_dot chain_matmul matrix_power linalg_matrix_power
    _scaled_mm scaled_mm _grouped_mm grouped_mm scaled_grouped_mm linear_cross_entropy cdist
    _sparse_mm _sparse_addmm sspaddmm smm hspmm spmm
    scaled_dot_product_attention multi_head_attention_forward flex_attention
    _native_multi_head_attention _transformer_encoder_layer_fwd
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""

# By name, so that torch.mm, Tensor.mm and torch.ops.aten.mm are all found.
_SIMULATIONS: dict[str, Simulation] = {
    **dict.fromkeys(_NOT_SIMULATED.split(), _refuse),
    **dict.fromkeys(_MATMULS.split(), _matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_matmul),
    **{f"conv{axes}d": partial(_convolve, axes) for axes in (1, 2, 3)},
    "__rmatmul__": _reversed_matmul,
    "linear": linear,
}


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "").partition(".")[0]


@lru_cache(maxsize=4096)
def simulation_of(function: Callable[..., Any]) -> Simulation | None:
    """None for a function that is not a product, and so stays in float32."""
    if getattr(function, "namespace", None) == "mpbench":
        return None
    return _SIMULATIONS.get(function_name(function))
