"""Reroutes the products that a module's methods call, whatever the module's type.

A routed module keeps its place in the tree and its state. Only its class changes, to a subclass
whose methods run inside a TorchFunctionMode. Every module does so by itself, because gradient
checkpointing and users both call submodules without passing through the root.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpbench.errors import InputError, UnsupportedProductError
from mpbench.quant.functional import Precision
from mpbench.quant.products import CannotSimulateError, function_name, simulation_of

ROUTE = "_mpbench_route"


@dataclass
class Route:
    """What becomes of one module's products."""

    name: str
    precision: Precision
    # Runs before the module's next forward call, with the module and the call's arguments.
    prepare: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None] | None = None
    # If set, gets the route's name at each product.
    log: list[str] | None = None


class _Thread(threading.local):
    module: nn.Module | None = None  # whose method is running
    listening = False  # whether the mode sees PyTorch's calls


_THREAD = _Thread()


class _Rerouting(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # PyTorch suspends the mode during this call, which may run modules: backward() does.
        _THREAD.listening = False
        try:
            simulation = simulation_of(func)
            if simulation is None:
                return func(*args, **kwargs)
            return _multiply(func, simulation, args, kwargs)
        finally:
            _THREAD.listening = True


def _multiply(func: Any, simulation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = list(_tensors([*args, *kwargs.values()]))
    if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
        return func(*args, **kwargs)
    assert _THREAD.module is not None
    module = _owner(_THREAD.module, tensors)
    route: Route = getattr(module, ROUTE)
    if route.log is not None:
        route.log.append(route.name)
    if route.precision.is_baseline:
        return func(*args, **kwargs)
    try:
        return simulation(route.precision, *args, **kwargs)
    except CannotSimulateError as how:
        call = f"{function_name(func)} {how}".strip()
        remedy = f"; the rule '{route.name}=fp32' keeps it in float32" if route.name else ""
        raise UnsupportedProductError(
            f"{_describe(module)} calls {call}, which mpbench cannot simulate yet{remedy}"
        ) from None
    except InputError as error:
        raise InputError(f"{_describe(module)}: {error}") from None


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))


def _owner(module: nn.Module, tensors: list[Tensor]) -> nn.Module:
    """The module whose weights these are: some parents use a child's without ever calling it."""
    if module._modules:
        weights = {id(t if t._base is None else t._base) for t in tensors}
        for inner in module.modules():
            matrices = (p for p in inner._parameters.values() if p is not None and p.dim() > 1)
            if getattr(inner, ROUTE, None) and not weights.isdisjoint(map(id, matrices)):
                return inner
    return module


def _describe(module: nn.Module) -> str:
    name, kind = getattr(module, ROUTE).name, type(module).__name__
    return f"layer {name!r} ({kind})" if name else f"the model's own forward ({kind})"


def _routed_method(method: Callable[..., Any]) -> Callable[..., Any]:
    is_forward = method.__name__ == "forward"

    @functools.wraps(method)
    def routed(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        route = self.__dict__.get(ROUTE)
        if route is None:  # a slice of a Sequential, say; the modules inside have their own
            return method(self, *args, **kwargs)
        if is_forward and route.prepare:
            route.prepare(self, args, kwargs)
        outer, was_listening = _THREAD.module, _THREAD.listening
        try:
            _THREAD.module, _THREAD.listening = self, True
            if was_listening:
                return method(self, *args, **kwargs)
            with _Rerouting():
                return method(self, *args, **kwargs)
        finally:
            _THREAD.module, _THREAD.listening = outer, was_listening

    return routed


class _Routed:
    """Keeps a routed module routed through pickling, and out of TorchScript."""

    _plain_class: ClassVar[type]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        rebuild, arguments, *rest = super().__reduce_ex__(protocol)
        plain = tuple(self._plain_class if item is type(self) else item for item in arguments)
        return (_rebuild, (rebuild, plain), *rest)

    def __prepare_scriptable__(self) -> None:
        raise UnsupportedProductError("torch.jit.script would run a converted model unrounded")


@functools.cache
def _routed_class(plain: type) -> type:
    """Covers methods such as forward_features too. PyTorch's own modules need only forward."""
    names = {"forward"}
    for base in plain.__mro__:
        if not base.__module__.startswith("torch."):
            names.update(name for name in vars(base) if not hasattr(nn.Module, name))
    methods = {name: inspect.getattr_static(plain, name) for name in names if name[:2] != "__"}
    namespace: dict[str, Any] = {
        name: _routed_method(method)
        for name, method in methods.items()
        if inspect.isfunction(method)
    }
    namespace |= {"_plain_class": plain, "__module__": plain.__module__}
    if own_copy := getattr(plain, "__deepcopy__", None):
        namespace["__deepcopy__"] = lambda self, memo: attach(
            own_copy(self, memo), vars(self)[ROUTE]
        )
    return type(plain.__name__, (_Routed, plain), namespace)


def _reclass(module: nn.Module) -> nn.Module:
    if not isinstance(module, _Routed):
        module.__class__ = _routed_class(type(module))  # type: ignore[arg-type]
    return module


def _rebuild(rebuild: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    return _reclass(rebuild(*arguments))


def check_routable(name: str, module: nn.Module) -> None:
    """Refuses the modules whose products would escape."""
    where = f"layer {name!r}" if name else "the model"
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"{where} is TorchScript; convert the Python module that it came from")
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        raise InputError(f"{where} is lazy and has no weights yet; run the model once first")
    if "forward" in vars(module):
        raise InputError(
            f"{where} has had its forward replaced, as by torch.compile; convert first"
        )


def attach(module: nn.Module, route: Route) -> nn.Module:
    """Routes `module` in place."""
    vars(module)[ROUTE] = route
    return _reclass(module)
