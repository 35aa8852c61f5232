"""Folds batch normalisation into the convolution before it."""

from collections import Counter
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mpbench.errors import InputError
from mpbench.quant.convert import Model, copy_of, precisions_in
from mpbench.quant.handlers import function_name

FOLDED = "_mpbench_folded_on"  # the size of the input that a folded model was traced on
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")


def fold_batch_norm(model: Model, *inputs: Any) -> Model:
    """A copy of `model` for evaluation, with each batch normalisation folded in where it can be.

    That is where, on `inputs`, it alone reads the output of a convolution with weights of its own.
    """
    if not inputs:
        raise InputError("folding needs an example input, as in fold_batch_norm(model, images)")
    if precisions_in(model):
        raise InputError("fold batch normalisation first, and then convert the model")
    folded = copy_of(model).eval()
    with torch.no_grad():
        with _Tracer() as tracer:
            outputs = folded(*inputs)
        tracer.uses.update(map(id, tree_leaves(outputs)))
        convolutions = {id(m.weight): m for m in folded.modules() if _is_convolution(m)}
        norms = {id(m.running_mean): m for m in folded.modules() if _remainder(m) is not None}
        replacements: dict[Any, Any] = {}
        for weight, output, mean in tracer.pairs:
            alone = all(tracer.uses[id(tensor)] == 1 for tensor in (weight, output, mean))
            if alone and id(weight) in convolutions and id(mean) in norms:
                _fold(convolutions[id(weight)], norms[id(mean)])
                replacements[norms[id(mean)]] = _remainder(norms[id(mean)])
    for parent in list(folded.modules()):
        for name, child in parent._modules.items():
            parent._modules[name] = replacements.get(child, child)
    setattr(folded, FOLDED, list(inputs[0].shape[1:]))
    return folded.eval()


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.uses: Counter[int] = Counter()
        self.pairs: list[tuple[Tensor, Tensor, Tensor]] = []  # weight, output and running mean
        self._weights: dict[int, Tensor] = {}
        self._alive: list[Tensor] = []  # so that no other tensor takes their ids

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, name = func(*args, **kwargs or {}), function_name(func)
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(out)):  # and not just its shape
            self.uses.update(map(id, tree_leaves((args, kwargs))))
        if name in _CONVOLUTIONS and len(args) > 1:
            self.uses[id(out)], self._weights[id(out)] = 0, args[1]
            self._alive.append(out)
        if name == "batch_norm" and len(args) > 1 and id(args[0]) in self._weights:
            self.pairs.append((self._weights[id(args[0])], args[0], args[1]))
        return out


def _is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and "weight" in module._parameters


def _remainder(norm: Any) -> nn.Module | None:
    """What is left of a batch normalisation once it is folded. None for other modules."""
    if getattr(norm, "running_mean", None) is None:
        return None
    if type(norm).forward is BatchNormAct2d.forward:
        return nn.Sequential(norm.drop, norm.act)
    return nn.Identity() if type(norm).forward is nn.BatchNorm2d.forward else None


def _fold(convolution: Any, norm: Any) -> None:
    gain = (norm.running_var.double() + norm.eps).rsqrt()
    gain = gain if norm.weight is None else gain * norm.weight
    own = 0 if convolution.bias is None else convolution.bias.double()
    bias = (own - norm.running_mean.double()) * gain + (0 if norm.bias is None else norm.bias)
    weight = convolution.weight
    weight.copy_(weight * gain.view(-1, *(1 for _ in weight.shape[1:])))
    convolution.bias = nn.Parameter(bias.to(weight.dtype))
