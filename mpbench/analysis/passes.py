"""Runs a model on one batch, and keeps what chosen layers saw."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mpbench.quant.reroute import Call, watching
from mpbench.train.loop import logits_of


@dataclass
class Seen:
    """One call of a layer. A layer that is never called has only its products."""

    name: str
    inputs: Any = None
    output: Tensor | None = None
    gradient: Tensor | None = None  # of the output, times the loss scale
    operations: list[Call] = field(default_factory=list)


@dataclass
class Observed:
    logits: Tensor
    calls: list[Seen]  # in the order in which they ended
    gradients: dict[str, Tensor] = field(default_factory=dict)  # of the weights, with no scale

    def calls_of(self, name: str) -> list[Seen]:
        return [seen for seen in self.calls if seen.name == name] or [Seen(name)]

    @property
    def whole_gradient(self) -> Tensor:
        return torch.cat([gradient.flatten() for gradient in self.gradients.values()])


@dataclass(frozen=True)
class Batch:
    images: Any
    labels: Tensor
    device: torch.device
    seed: int
    loss_scale: float | None = None  # None for the forward pass alone

    def run(
        self, model: nn.Module, names: Iterable[str] = (), keep_inputs: bool = False
    ) -> Observed:
        running: dict[str, list[Seen]] = {name: [] for name in names}
        ended: list[Seen] = []

        def begin(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
            running[name].append(Seen(name, copied((args, kwargs)) if keep_inputs else None))

        def end(name: str, layer: nn.Module, args: Any, output: Any) -> Any:
            ended.append(running[name].pop())
            return _kept(ended[-1], output)

        def watch(call: Call) -> None:
            if keep_inputs and call.name in running:
                running[call.name] = running[call.name] or [Seen(call.name)]
                kept = Call(call.name, call.kind, call.function, copied(call.args), call.kwargs)
                running[call.name][-1].operations.append(kept)

        torch.manual_seed(self.seed)
        with ExitStack() as hooks, watching(watch), torch.set_grad_enabled(bool(self.loss_scale)):
            for name in running:
                layer, before = model.get_submodule(name), partial(begin, name)
                hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(partial(end, name)))
            logits = logits_of(model, self.images.to(self.device))
        found = Observed(logits.detach().cpu(), [*ended, *chain(*running.values())])
        if self.loss_scale:
            model.zero_grad()
            loss = nn.functional.cross_entropy(logits, self.labels.to(self.device))
            (loss * self.loss_scale).backward()
            weights = ((key, w.grad) for key, w in model.named_parameters() if w.grad is not None)
            found.gradients = {key: gradient / self.loss_scale for key, gradient in weights}
        return found


def copied(values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)


def first_tensor(values: Any) -> Tensor | None:
    return next((value for value in tree_leaves(values) if isinstance(value, Tensor)), None)


def noise(found: Tensor, right: Tensor) -> float:
    """The squared error as a share of the signal's power."""
    error = float((found.double() - right).square().sum())
    signal = float(right.double().square().sum())
    return math.inf if not math.isfinite(error) else error / signal if signal else float(error > 0)


def decibels(found: Tensor | None, right: Tensor | None) -> float | None:
    """The signal-to-noise ratio, within ±200."""
    if found is None or right is None:
        return None
    return -10 * math.log10(min(max(noise(found, right), 1e-20), 1e20))


def _kept(seen: Seen, output: Any) -> Any:
    seen.output = copied(first_tensor(output))
    if isinstance(output, Tensor) and output.requires_grad:
        output = output.clone()  # whose gradient comes before any rounding of the layer's
        output.register_hook(lambda gradient: setattr(seen, "gradient", gradient.clone()))
    return output
