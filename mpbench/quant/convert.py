"""Converts a whole model to a spec."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mpbench.errors import InputError
from mpbench.quant.reroute import ROUTE, Route, attach, check_routable
from mpbench.quant.rules import Rules, layers_with_weights

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    spec: str,
    backward: str | None = None,
    layers: Mapping[str, str] | None = None,
) -> Model:
    """A copy of `model` whose convolutions, linear layers and matrix products run in `spec`.

    `backward` is the spec of the backward pass, by default the forward one. `layers` maps patterns
    of module names to other specs: a pattern covers the modules that it matches and all inside
    them, the first match wins, and `first` and `last` are the first and last layers that multiply.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    rules = Rules.parse(spec, backward, layers)
    for name, module in model.named_modules():
        check_routable(name, module)
    converted = _copy(model)
    _route(converted, rules, layers_with_weights(converted))
    if rules.uses_ends:
        getattr(converted, ROUTE).prepare = partial(_find_ends, rules)
    return converted


def _copy(model: Model) -> Model:
    # deepcopy refuses tensors with a history, such as the weight that weight_norm leaves behind.
    held = (value for module in model.modules() for value in vars(module).values())
    detached = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(model, detached)


def _route(
    model: nn.Module, rules: Rules, multiplying: list[str], log: list[str] | None = None
) -> None:
    precisions = rules.assign(model, multiplying)
    for name, module in model.named_modules():
        attach(module, Route(name, precisions[module], log=log))


def _find_ends(
    rules: Rules, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Layers need not run in the order of their definition, so a copy tries the first input."""
    multiplying: list[str] = []
    trial = _copy(model).eval()
    _route(trial, Rules.parse("fp32", None, None), [], multiplying)

    def spare(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value

    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(devices=gpus):
        trial.forward(*map(spare, args), **{key: spare(value) for key, value in kwargs.items()})
    _route(model, rules, multiplying)
