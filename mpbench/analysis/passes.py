"""Runs a model on one batch, and keeps what chosen layers saw."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from mpbench.conversion.convert import precisions_in
from mpbench.models.outputs import main_output
from mpbench.ops.coded import Codes
from mpbench.ops.seeds import separate_rounding_seeds
from mpbench.optim.scaling import INITIAL_SCALE
from mpbench.torch_internals import tree_leaves
from mpbench.training.checkpoint import PythonGenerators

_MOST_HALVINGS = 30


@dataclass
class LayerCall:
    """One call of a layer. A layer that is never called has no output."""

    name: str
    output: Tensor | None = None
    gradient: Tensor | None = None  # of the output, times the loss scale

    def keep_output(self, output: object) -> object:
        """Stores the first tensor of the layer's output, and hooks the output for its gradient.

        It returns the output that the model should go on with.
        """
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        if tensors:
            self.output = tensors[0].detach().clone()  # a later layer may work in place
        if isinstance(output, Tensor) and output.requires_grad:
            # The copy's hook sees the gradient before the layer rounds it.
            output = output.clone()
            output.register_hook(self._keep_gradient)
        return output

    def _keep_gradient(self, gradient: Tensor) -> None:
        self.gradient = gradient.clone()


@dataclass
class Observed:
    """What one run of a batch gave."""

    outputs: Tensor  # the model's
    calls: list[LayerCall]  # in the order in which they ended
    gradients: dict[str, Tensor] = field(default_factory=dict)  # by parameter, with no loss scale

    def calls_of(self, name: str) -> list[LayerCall]:
        """Lists a layer's calls, or one with no output if it was never called."""
        return [call for call in self.calls if call.name == name] or [LayerCall(name)]

    def weight_gradient(self, name: str) -> Tensor | None:
        """Gives the gradient of a layer's `weight`, if it has one."""
        return self.gradients.get(f"{name}.weight" if name else "weight")

    @property
    def whole_gradient(self) -> Tensor:
        """The gradients of all the parameters, in one vector."""
        return torch.cat([gradient.flatten() for gradient in self.gradients.values()])


@dataclass(frozen=True)
class Batch:
    """Samples that are run again and again, in one arithmetic after another."""

    images: Codes | Tensor
    targets: Tensor
    loss: Callable[[Tensor, Tensor], Tensor]  # the task's
    device: torch.device
    seed: int
    loss_scale: float | None = None  # None for the forward pass alone

    def run(self, model: nn.Module, names: Iterable[str] = ()) -> Observed:
        """Runs the model, and keeps the outputs and gradients of the named layers.

        With a loss scale it runs the backward pass too, which replaces the model's gradients.
        Every call has the same dropout masks, whatever the model's arithmetic.
        """
        python_generators = PythonGenerators()
        state = python_generators.state_dict()
        torch.manual_seed(self.seed)
        try:
            with separate_rounding_seeds(self.seed):
                return self._observe(model, names)
        finally:
            python_generators.load_state_dict(state)

    def _observe(self, model: nn.Module, names: Iterable[str]) -> Observed:
        calls: list[LayerCall] = []

        def keep(name: str, layer: nn.Module, inputs: object, output: object) -> object:
            call = LayerCall(name)
            calls.append(call)
            return call.keep_output(output)

        with ExitStack() as hooks, torch.set_grad_enabled(bool(self.loss_scale)):
            for name in names:
                layer = model.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
            outputs = main_output(model, self.images.to(self.device))
        observed = Observed(outputs.detach().cpu(), calls)
        if self.loss_scale:
            model.zero_grad()
            loss = self.loss(outputs, self.targets.to(self.device))
            (loss * self.loss_scale).backward()
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    observed.gradients[name] = parameter.grad / self.loss_scale
        return observed

    def scaled_for(self, model: nn.Module, loss_scale: str | float) -> "Batch":
        """Returns the batch with the loss scale that training would use.

        A number is used as it is. "off" gives 1, and so does a format that hides overflow.
        "dynamic" halves the initial scale until the model's gradients are finite.
        """
        if isinstance(loss_scale, float):
            return replace(self, loss_scale=loss_scale)
        hides_overflow = any(precision.hides_overflow for precision in precisions_in(model))
        if loss_scale == "off" or hides_overflow:
            return replace(self, loss_scale=1.0)
        for halvings in range(_MOST_HALVINGS):
            batch = replace(self, loss_scale=INITIAL_SCALE / 2**halvings)
            observed = batch.run(model)
            # No smaller scale mends a forward pass that is not finite.
            if observed.whole_gradient.isfinite().all() or not observed.outputs.isfinite().all():
                break
        return batch
