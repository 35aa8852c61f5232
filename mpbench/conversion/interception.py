"""Runs a converted module under a TorchFunctionMode that sends its calls to their simulations.

A module is routed when it holds a Route, which gives its arithmetic for each kind of operator.
The mode is told only of a function and its arguments, so `THREAD` holds the rest: which module
is running, whether the mode is active, and whether the call comes from a hook or from inside a
composite operator, which is one that is simulated as the several calls that it makes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpbench.conversion.adjustments import ADJUSTABLE_FUNCTIONS, adjusted_arguments, is_adjusted
from mpbench.conversion.fx_graphs import graph_being_traced, is_jit_tracing, trace_through
from mpbench.conversion.handlers import ATTENTION, Handler, handler_of
from mpbench.conversion.kept import run_in_float32
from mpbench.conversion.memory_formats import laid_out
from mpbench.conversion.routing import ROUTE, THREAD, Call, Route, describe_layer, route_of
from mpbench.errors import InputError, UnsupportedProductError
from mpbench.formats.settings import CALIBRATED_KINDS, DEFAULT_KINDS
from mpbench.ops.operators.elementwise import is_weight
from mpbench.ops.precision import PLAIN_FLOAT32, Precision
from mpbench.ops.products import CannotSimulateError
from mpbench.torch_internals import RecomputationWrapper, base_of, own_children, own_parameters

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Every spec covers these. A lookup in a table goes with the products, as it too reads weights.
_PRODUCTS_AND_LOOKUPS = DEFAULT_KINDS
_SEQUENCES = (list, tuple)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # which PyTorch accepts too


def run_routed(module: nn.Module, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` with the arithmetic of `module`, entering the mode if it is not active.

    The mode is active when one module calls another. It is suspended while it handles a call that
    itself runs modules, as a composite operator or `backward` does. For the outermost module it
    has not been entered yet, and gradient checkpointing must be wrapped too.
    """
    if torch.compiler.is_dynamo_compiling():
        # A compiler that traced through the mode could fuse or drop what must be rounded.
        return torch.compiler.disable(run_routed)(module, function, *args, **kwargs)
    graph = THREAD.traced_graph or graph_being_traced((*args, *kwargs.values()))
    if graph is not None:
        function = partial(trace_through, graph, module, function)

    # This runs for every module, so it spares itself the cost of `THREAD.setting`.
    outer_module = THREAD.module
    was_intercepting = THREAD.intercepting
    was_in_hook = THREAD.in_hook
    try:
        THREAD.module = module
        THREAD.intercepting = True
        THREAD.in_hook = False
        if was_intercepting:
            return function(*args, **kwargs)
        if outer_module is not None:  # the mode is suspended
            with _Interception():
                return function(*args, **kwargs)
        with _ROUTED_RECOMPUTATION, _Interception():
            return function(*args, **kwargs)
    finally:
        THREAD.module = outer_module
        THREAD.intercepting = was_intercepting
        THREAD.in_hook = was_in_hook


def run_with_hooks(module: nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Makes a module's whole call, so that the products in its hooks have its arithmetic.

    Their other operators stay in float32, as most hooks only measure.
    """
    if route_of(module) is None:
        return call(*args, **kwargs)

    def call_hooks(*args: Any, **kwargs: Any) -> Any:
        THREAD.in_hook = True  # until `run_routed` enters the forward method
        return call(*args, **kwargs)

    return run_routed(module, call_hooks, *args, **kwargs)


def _with_current_route(function: Function) -> Function:
    """Binds a function to the arithmetic of the module that this thread is running, if any."""
    if THREAD.intercepting and THREAD.module is not None:
        return partial(run_routed, THREAD.module, function)
    return function


# Gradient checkpointing restores autocast and the generators to recompute, but no function mode.
_ROUTED_RECOMPUTATION = RecomputationWrapper(_with_current_route)


class _Interception(TorchFunctionMode):
    """Hands each of PyTorch's calls that does arithmetic to `_handle`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # PyTorch suspends the mode during this call, which may run modules: backward() does.
        THREAD.intercepting = False
        try:
            handler = handler_of(func)
            return _handle(handler, func, args, kwargs) if handler else func(*args, **kwargs)
        finally:
            THREAD.intercepting = True


def _handle(handler: Handler, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Runs one call in the arithmetic of the layer that it belongs to.

    The call is simulated if the layer has a spec for its kind of operator. Otherwise a product is
    kept in strict float32, with no TF32 or autocast, and any other call is left to PyTorch. A
    watcher, such as calibration, is told of the call first.
    """
    module = THREAD.module
    assert module is not None
    if handler.kind == ATTENTION:
        with THREAD.setting("in_attention", True):
            return run_routed(module, handler.run, *args, **kwargs)

    is_product = handler.kind in _PRODUCTS_AND_LOOKUPS
    if THREAD.in_hook and not is_product:
        return func(*args, **kwargs)
    _find_ends_if_needed(vars(module)[ROUTE], handler.kind)
    if not (is_product or _is_simulated_or_watched(vars(module)[ROUTE], handler.kind)):
        return func(*args, **kwargs)
    tensors = _tensors_in(args, kwargs)
    operands = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    if not operands or _is_exempt(handler, is_product, tensors, operands):
        return func(*args, **kwargs)

    layer = _owner_of_weights(module, operands) if is_product else module
    route = vars(layer)[ROUTE]
    if THREAD.pause or is_adjusted(layer):
        args, kwargs = _pause_and_adjust(handler, layer, args, kwargs)
    if THREAD.watcher and not THREAD.composite_precision:
        THREAD.watcher(Call(route.name, handler.kind, handler.function_name, tuple(args), kwargs))
    precision = THREAD.composite_precision or route.precisions.get(handler.kind, PLAIN_FLOAT32)
    if handler.kind not in CALIBRATED_KINDS:  # which has no fixed scales for a multiplier
        precision = precision.without_requant
    if not precision.is_float32:
        return _simulate_or_refuse(handler, layer, precision, args, kwargs)
    if not is_product:
        return func(*args, **kwargs)
    overwrites = handler.in_place or kwargs.get("out") is not None
    may_widen = handler.kind != "embedding" and not overwrites
    with THREAD.setting("in_kept_product", True):
        return run_in_float32(func, args, kwargs, operands, may_widen)


def _pause_and_adjust(
    handler: Handler, layer: nn.Module, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """Waits for any post-training steps to fit a layer, and applies the buffers that they left."""
    if handler.function_name not in ADJUSTABLE_FUNCTIONS or THREAD.in_hook:
        return args, kwargs
    if THREAD.pause:
        name = vars(layer)[ROUTE].name
        THREAD.pause(Call(name, handler.kind, handler.function_name, tuple(args), kwargs))
    if is_adjusted(layer):
        return adjusted_arguments(layer, args, kwargs)
    return args, kwargs


def _find_ends_if_needed(route: Route, kind: str) -> None:
    """Finds the model's first and last layers, if a rule for them decides this call's spec."""
    if route.pending_ends and kind in route.pending_ends.kinds:
        route.pending_ends.find(THREAD.calls_in_progress)


def _is_simulated_or_watched(route: Route, kind: str) -> bool:
    """Tells whether an operator other than a product needs more than PyTorch's own kernel."""
    if kind in route.precisions:
        return True
    return THREAD.composite_precision is not None or THREAD.watcher is not None


def _is_exempt(
    handler: Handler, is_product: bool, tensors: list[Tensor], operands: list[Tensor]
) -> bool:
    """Tells whether a call is no part of the arithmetic that a deployed model would do."""
    if is_product:
        return handler.function_name == "einsum" and len(tensors) == 1  # nothing is multiplied
    # Work on parameters alone, such as standardising weights, is done before deployment.
    if handler.kind == "norm":
        return is_weight(operands[0])
    return all(map(is_weight, operands))


def _owner_of_weights(module: nn.Module, operands: list[Tensor]) -> nn.Module:
    """Returns the layer whose weights these are: some parents use a child's and never call it."""
    if not own_children(module):
        return module
    weight_ids = {id(base_of(operand)) for operand in operands if is_weight(operand)}
    if not weight_ids:
        return module
    for layer in module.modules():
        for weight in own_parameters(layer).values():
            is_operand = weight is not None and id(weight) in weight_ids and weight.dim() > 1
            if is_operand and route_of(layer):
                return layer
    return module


def _simulate_or_refuse(
    handler: Handler, layer: nn.Module, precision: Precision, args: Args, kwargs: Kwargs
) -> Any:
    """Simulates a call, or raises an error that names its layer."""
    name = vars(layer)[ROUTE].name
    if is_jit_tracing() and not _can_jit_trace(handler.kind, precision):
        raise UnsupportedProductError(
            f"{describe_layer(name, layer)} calls {handler.function_name}, whose simulation "
            "torch.jit.trace cannot record"
        )
    try:
        return _simulate(handler, layer, precision, args, kwargs)
    except CannotSimulateError as circumstance:
        call = f"{handler.function_name} {circumstance}".strip()
        pattern = name or f"op:{handler.kind}"
        raise UnsupportedProductError(
            f"{describe_layer(name, layer)} calls {call}, which mpbench cannot simulate; "
            f"the rule '{pattern}=fp32' keeps it in float32"
        ) from None
    except InputError as error:
        raise InputError(f"{describe_layer(name, layer)}: {error}") from None


def _can_jit_trace(kind: str, precision: Precision) -> bool:
    """A trace records only products, and not the hook by which a function rounds gradients."""
    has_hook = torch.is_grad_enabled() and callable(precision.quantisers.get("gradient"))
    return kind in _PRODUCTS_AND_LOOKUPS and not has_hook


def _simulate(
    handler: Handler, layer: nn.Module, precision: Precision, args: Args, kwargs: Kwargs
) -> Any:
    """Runs a call's simulation, and puts the result where PyTorch would have put it."""
    kwargs = {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
    out = kwargs.pop("out", None)
    in_place = kwargs.pop("inplace", False) or handler.in_place

    if handler.composite:
        with THREAD.setting("composite_precision", precision):
            result = run_routed(layer, handler.run, *args, **kwargs)
    elif handler.kind == "linear" and THREAD.in_attention:
        # Here the sequence comes before the batch, so a scale for the first axis would mix samples.
        tokens = args[0].flatten(0, -2)
        result = handler.run(precision, tokens, *args[1:], **kwargs)
        result = result.unflatten(0, args[0].shape[:-1])
    else:
        result = handler.run(precision, *args, **kwargs)

    if out is not None:
        return out.resize_(result.shape).copy_(result)
    if in_place:
        return args[0].copy_(result)
    if handler.composite or not isinstance(result, Tensor):
        return result
    return laid_out(result, handler.kind, handler.function_name, _tensors_in(args, kwargs))


def _tensors_in(args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Lists the tensors among a call's arguments, and in those that are lists or tuples."""
    tensors = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, _SEQUENCES):
            tensors += [item for item in value if isinstance(item, Tensor)]
        elif isinstance(value, Tensor):
            tensors.append(value)
    return tensors
