"""What a converted model runs in place of each of PyTorch's functions.

Functions are looked up by name, so that one entry finds `torch.mm`, `Tensor.mm`, `Tensor.mm_` and
`torch.ops.aten.mm`. A name after `functional.` is for a Python function of `torch.nn.functional`
whose arguments differ from those of the built-in function of that name.

A function's kind is its usual job in a CNN. So `mean` is a `pool`, as in global average pooling,
while `sum` and the vector `norm` are `elementwise`; the kind `norm` is for normalisation.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

from torch import Tensor

from mpbench.conversion import composites
from mpbench.ops import coded, embedding, products
from mpbench.ops.functional import linear
from mpbench.ops.operators import elementwise, normalisation, pooling
from mpbench.ops.precision import Precision
from mpbench.ops.subscripts import einsum

ATTENTION = "attention"  # not a kind of its own: its steps have theirs

Function = Callable[..., Any]

# The axes of samples that a normalisation's statistics span, besides the spatial ones.
_ACROSS_THE_BATCH = (0,)
_WITHIN_A_SAMPLE = ()


@dataclass(frozen=True)
class Handler:
    """How one of PyTorch's functions is simulated.

    Attributes:
        kind: The kind of operator, which rules choose by.
        run: Takes a Precision, and then the call's arguments.
        composite: If set, `run` takes no Precision. It calls PyTorch's functions, which are
            intercepted in turn.
        in_place: Whether the result overwrites the first argument.
        function_name: The function's name, as it was called.
    """

    kind: str
    run: Function
    composite: bool = False
    in_place: bool = False
    function_name: str = ""


def function_name(function: Function) -> str:
    """Returns a function's name without any overload, as in `mm` for `aten.mm.default`."""
    return getattr(function, "__name__", "").partition(".")[0]


@lru_cache(maxsize=4096)
def handler_of(function: Function) -> Handler | None:
    """Returns a function's handler, or None if it does no arithmetic that a spec can cover."""
    if getattr(function, "namespace", "aten") == "mpbench":
        return None
    called_name = function_name(function)
    name = _out_of_place_name(called_name)
    handler = _look_up(function, name)
    if handler is None:
        return None
    return replace(handler, in_place=name != called_name, function_name=called_name)


def _out_of_place_name(name: str) -> str:
    """Returns `add` for `add_`, `__add__` for `__iadd__`, and any other name as it is."""
    if name in ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"):
        return name.replace("__i", "__", 1)
    return name if name.endswith("__") else name.removesuffix("_")


def _look_up(function: Function, name: str) -> Handler | None:
    if name in _POINTWISE_KINDS:
        kind = _POINTWISE_KINDS[name]
        return Handler(kind, partial(_activate if kind == "activation" else _pointwise, function))
    if isinstance(function, FunctionType):  # written in Python
        if name in _OPENED_KINDS:
            return Handler(_OPENED_KINDS[name], composites.opened(function), composite=True)
        if f"functional.{name}" in _HANDLERS:
            return _HANDLERS[f"functional.{name}"]
    return _HANDLERS.get(name)


def _refuse(*args: Any, **kwargs: Any) -> Tensor:
    raise products.CannotSimulateError


def _pointwise(function: Function, precision: Precision, *args: Any, **kwargs: Any) -> Tensor:
    """Evaluates PyTorch's own function, on its floating-point tensors in float64."""
    positions = range(len(args))
    operands: dict[Any, Tensor] = {}  # by position or keyword
    constants: dict[Any, Any] = {}
    for key, value in (*enumerate(args), *kwargs.items()):
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            operands[key] = value
        else:
            constants[key] = value
    operand_keys = list(operands)

    # The backward pass keeps this function, so it must not hold the operands themselves.
    def call_on(*tensors: Tensor) -> Tensor:
        arguments = constants | dict(zip(operand_keys, tensors, strict=True))
        positional = [arguments.pop(position) for position in positions]
        return function(*positional, **arguments)

    return elementwise.evaluate(precision, call_on, *operands.values())


@dataclass(frozen=True)
class _Activation:
    """A function of one tensor, with its other arguments."""

    function: Function
    args: tuple[Any, ...] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)
    settings: str  # those arguments as text, which tells -0.0 from 0.0

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x, *self.args, **self.kwargs)


def _activate(function: Function, precision: Precision, *args: Any, **kwargs: Any) -> Tensor:
    """Evaluates an activation, which can be tabled if its settings are plain numbers or text."""
    settings = args[1:]
    is_plain = all(
        type(value) in (bool, int, float, str) for value in (*settings, *kwargs.values())
    )
    if not (is_plain and args and isinstance(args[0], Tensor)):
        return _pointwise(function, precision, *args, **kwargs)
    activation = _Activation(function, settings, kwargs, repr((settings, kwargs)))
    return elementwise.activate(precision, activation, args[0])


def _divide(precision: Precision, *args: Any, rounding_mode: Any = None, **kwargs: Any) -> Tensor:
    if rounding_mode:
        raise products.CannotSimulateError("with a rounding mode")
    return elementwise.divide(precision, *args, **kwargs)


def _reflected(
    run: Function, precision: Precision, input: Tensor, other: Any, **kwargs: Any
) -> Tensor:
    """Runs an operator such as `__rsub__`, whose operands come in the other order."""
    return run(precision, other, input, **kwargs)


def _builtin_norm(
    sample_axes: tuple[int, ...], precision: Precision, *args: Any, **kwargs: Any
) -> Tensor:
    """Runs `torch.batch_norm` or `torch.instance_norm`, whose weights precede their statistics."""
    if kwargs:
        raise products.CannotSimulateError("with keyword arguments")
    x, weight, bias, mean, variance, *settings, _cudnn_enabled = args
    return normalisation.by_channel(
        sample_axes, precision, x, mean, variance, weight, bias, *settings
    )


def _functional_instance_norm(precision: Precision, *args: Any, **kwargs: Any) -> Tensor:
    kwargs["training"] = kwargs.pop("use_input_stats")
    return normalisation.by_channel(_WITHIN_A_SAMPLE, precision, *args, **kwargs)


def _with_indices(max_pool: Function, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    kwargs["return_indices"] = True
    return max_pool(*args, **kwargs)


_ACTIVATIONS = """
    relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh
    softplus softsign log_sigmoid threshold _threshold hardshrink softshrink tanhshrink
    special_expit
"""
_MATHEMATICAL_FUNCTIONS = """
    pow __pow__ __rpow__ square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf erfc
    special_erf sin cos tan atan atan2 sinh cosh hypot logaddexp logit asin acos asinh acosh atanh
    remainder fmod __mod__ __rmod__ xlogy
"""
_UNSIMULATED_SUMS = """
    cumsum prod cumprod logsumexp logcumsumexp nansum nanmean trace sum_to_size index_add
    scatter_add fold cosine_similarity pairwise_distance linalg_norm linalg_matrix_norm
"""
_UNSIMULATED_PRODUCTS = """
    conv_tbc _convolution_mode cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu
    cudnn_convolution_add_relu mkldnn_convolution mkldnn_linear thnn_conv2d deform_conv2d
    _addmm_activation matrix_power linalg_matrix_power _scaled_mm scaled_mm _grouped_mm grouped_mm
    scaled_grouped_mm linear_cross_entropy cdist _sparse_mm _sparse_addmm sspaddmm smm hspmm spmm
    flex_attention _native_multi_head_attention _transformer_encoder_layer_fwd
    kron cross linalg_cross matrix_exp linalg_matrix_exp cov corrcoef affine_grid linalg_solve
    linalg_inv inverse fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2
    fft_rfftn fft_irfft fft_irfft2 fft_irfftn
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""

# Functions of each element, which are themselves evaluated in float64 and then rounded.
_POINTWISE_KINDS = {
    **dict.fromkeys(_ACTIVATIONS.split(), "activation"),
    **dict.fromkeys(_MATHEMATICAL_FUNCTIONS.split(), "elementwise"),
}

# PyTorch's Python functions that are opened up: their own code runs, with each call intercepted.
_OPENED_KINDS = {
    "multi_head_attention_forward": ATTENTION,
    "local_response_norm": "norm",
    "normalize": "norm",
    "norm": "elementwise",
    "softmin": "softmax",
    "gumbel_softmax": "softmax",
    "lp_pool1d": "pool",
    "lp_pool2d": "pool",
    "lp_pool3d": "pool",
}

# By kind, and then by the names of the functions that share a simulation, with spaces between.
Table = dict[str, dict[str, Any]]


def _convolutions() -> dict[str, Function]:
    simulations: dict[str, Function] = {"convolution _convolution": products.convolution}
    for rank in (1, 2, 3):
        for name, is_transposed in (("conv", False), ("conv_transpose", True)):
            simulations[f"{name}{rank}d"] = partial(products.convolve_over, rank, is_transposed)
    return simulations


def _poolings() -> dict[str, Function]:
    simulations: dict[str, Function] = {"mean": elementwise.mean}
    for rank in (1, 2, 3):
        for name in ("avg_pool", "adaptive_avg_pool", "max_pool", "adaptive_max_pool"):
            pool = partial(getattr(pooling, name), rank)
            simulations[f"{name}{rank}d"] = pool
            if "max" in name:
                simulations[f"{name}{rank}d_with_indices"] = partial(_with_indices, pool)
    return simulations


_SIMULATIONS: Table = {
    "conv": _convolutions(),
    "linear": {
        # A first layer may be given an image's 8-bit codes in place of floats.
        "linear": partial(coded.first_layer, linear),
        "bilinear": products.bilinear,
    },
    "matmul": {
        "matmul __matmul__ linalg_matmul mm bmm mv dot vdot": products.matmul,
        "__rmatmul__": products.reversed_matmul,
        # The subscripts of the factors and of the result, or None for a matrix product.
        "addmm baddbmm addmv": partial(products.add_product, None),
        "addbmm": partial(products.add_product, "bik bkj ij"),
        "addr": partial(products.add_product, "i j ij"),
        "linalg_multi_dot chain_matmul": products.chain,
        "outer ger": products.outer,
        "inner": products.inner,
        "tensordot": products.tensordot,
        "linalg_vecdot": products.vecdot,
        "einsum": einsum,
        _UNSIMULATED_PRODUCTS: _refuse,
    },
    "embedding": {
        "functional.embedding": embedding.embedding,
        "functional.embedding_bag": embedding.embedding_bag,
        "embedding embedding_bag": _refuse,
    },
    "norm": {
        "functional.batch_norm": partial(normalisation.by_channel, _ACROSS_THE_BATCH),
        "functional.instance_norm": _functional_instance_norm,
        "batch_norm": partial(_builtin_norm, _ACROSS_THE_BATCH),
        "instance_norm": partial(_builtin_norm, _WITHIN_A_SAMPLE),
        "group_norm": normalisation.group_norm,
        "layer_norm": normalisation.layer_norm,
        "rms_norm": normalisation.rms_norm,
        "batch_norm_stats native_batch_norm native_layer_norm": _refuse,
    },
    "pool": _poolings(),
    "softmax": {
        # The first argument says whether the logarithm is taken.
        "softmax special_softmax": partial(normalisation.softmax, False),
        "log_softmax special_log_softmax": partial(normalisation.softmax, True),
    },
    "activation": {"rrelu": _refuse},
    "elementwise": {
        "sum": elementwise.total,
        "add __add__ __radd__": elementwise.add,
        "sub subtract __sub__": elementwise.subtract,
        "rsub __rsub__": partial(_reflected, elementwise.subtract),
        "mul multiply __mul__ __rmul__": elementwise.multiply,
        "div divide true_divide __truediv__ __div__": _divide,
        "__rdiv__ __rtruediv__": partial(_reflected, _divide),
        _UNSIMULATED_SUMS: _refuse,
    },
}

_COMPOSITES: Table = {
    ATTENTION: {"scaled_dot_product_attention": composites.attention},
    "activation": {"prelu": composites.prelu, "glu": composites.glu},
    "elementwise": {
        "addcmul": composites.addcmul,
        "addcdiv": composites.addcdiv,
        "lerp": composites.lerp,
        "var": composites.var,
        "std": composites.std,
        "var_mean": composites.var_mean,
        "std_mean": composites.std_mean,
        "linalg_vector_norm": composites.vector_norm,
    },
}


def _by_name(table: Table, composite: bool) -> dict[str, Handler]:
    handlers = {}
    for kind, simulations in table.items():
        for names, run in simulations.items():
            for name in names.split():
                handlers[name] = Handler(kind, run, composite)
    return handlers


_HANDLERS = _by_name(_SIMULATIONS, composite=False) | _by_name(_COMPOSITES, composite=True)
