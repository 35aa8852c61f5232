"""Logs a training run for TensorBoard."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mpbench.errors import InputError
from mpbench.quant.convert import sparing_generators
from mpbench.quant.precision import BASELINE
from mpbench.quant.reroute import route_of
from mpbench.quant.rules import layers_with_weights


def check_installed() -> None:
    if not find_spec("tensorboard"):
        raise InputError("logging needs the tensorboard extra: pip install tensorboard")


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        check_installed()
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run replaces what the stopped one logged after its last checkpoint.
        self.writer: Any = SummaryWriter(str(folder), purge_step=first_step)

    @contextmanager
    def histograms(self, model: nn.Module, step: int) -> Iterator[None]:
        """Watches one step. The step computes what it would have without this."""
        with ExitStack() as hooks:
            for name in layers_with_weights(model):
                watch = partial(self._watch, name or "model", step)
                hooks.enter_context(model.get_submodule(name).register_forward_hook(watch))
            yield

    def _watch(self, name: str, step: int, layer: nn.Module, _: Any, output: Any) -> Any:
        weight, route = getattr(layer, "weight", None), route_of(layer)
        if not isinstance(output, Tensor) or weight is None:
            return output
        kind = "linear" if weight.dim() == 2 else "conv"
        precision = route.precisions.get(kind, BASELINE) if route else BASELINE

        def log(role: str, before: str, after: str, tensor: Tensor) -> None:
            with torch.no_grad(), sparing_generators(layer):
                self._histogram(f"{name}/{before}", tensor, step)
                self._histogram(f"{name}/{after}", precision.rounded(role, tensor.float()), step)

        log("weight", "weight_stored", "weight_rounded", weight)
        self._histogram(f"{name}/output", output, step)
        output = output.clone()  # whose gradient comes before any rounding of the layer's
        if output.requires_grad:
            output.register_hook(partial(log, "gradient", "gradient", "gradient_rounded"))
        return output

    def _histogram(self, tag: str, tensor: Tensor, step: int) -> None:
        finite = tensor.detach()[tensor.isfinite()].double()
        if len(finite):
            self.writer.add_histogram(tag, finite.cpu().numpy(), step, bins=64)
