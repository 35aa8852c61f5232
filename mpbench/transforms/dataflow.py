"""Records which of PyTorch's calls read each other's results, in one call of a model."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from mpbench.conversion.adjustments import channel_axis, operands_first
from mpbench.conversion.handlers import function_name
from mpbench.conversion.routing import THREAD, Call
from mpbench.torch_internals import tree_leaves
from mpbench.transforms.model_inputs import ModelInputs, tensors_in


@dataclass(eq=False)
class Node:
    """One call of a PyTorch function.

    Attributes:
        function: Its name, without the underscore of an in-place form.
        parameters: The names of the model's parameters among its arguments.
        sources: The calls that made its other tensors, as far as they are known.
        settings: Its arguments that are no tensors, in order.
        layer: For a convolution or linear layer, the name of the layer that it belongs to.
        kind: For those, `conv` or `linear`.
        weight: For those, the name of the parameter that is its weight, if one is.
        bias: Likewise for its bias.
        input_channels: For those, how many its input has.
        elements: The size of its result.
        readers: How often that result is used.
        read_by: The calls that use it. To return it from the model is a use with no call.
    """

    function: str
    parameters: list[str]
    sources: list["Node"] = field(repr=False)
    settings: list[object] = field(default_factory=list)
    layer: str | None = None
    kind: str = ""
    weight: str | None = None
    bias: str | None = None
    input_channels: int = 0
    elements: int = 0
    readers: int = 0
    read_by: list["Node"] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Dataflow:
    """A model's convolutions and linear layers as they ran, and how often it read each weight."""

    products: list[Node]
    parameter_reads: Counter[str]

    def is_only_reader(self, node: Node) -> bool:
        """Tells whether a call's parameters can change without changing any other call."""
        return all(self.parameter_reads[name] == 1 for name in node.parameters)


def trace_dataflow(float32_model: nn.Module, inputs: ModelInputs) -> Dataflow:
    """Runs a converted model whose layers are all in float32. No activation is kept."""
    recorder = _Recorder(float32_model)
    with THREAD.setting("pause", recorder.expect_product), recorder:
        output = inputs.run(float32_model)
    recorder.read(tensors_in(output))  # to return a tensor is to use it
    return recorder.dataflow


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.dataflow = Dataflow([], Counter())
        self._parameter_names = {id(value): name for name, value in model.named_parameters()}
        self._makers = WeakIdKeyDictionary()
        self._expected: Call | None = None

    def expect_product(self, call: Call) -> None:
        self._expected = call

    def read(self, tensors: list[Tensor]) -> tuple[list[str], list[Node]]:
        """Counts a use of each tensor. Returns the parameters' names, and the others' makers."""
        names = self._parameter_names
        parameters = [names[id(tensor)] for tensor in tensors if id(tensor) in names]
        self.dataflow.parameter_reads.update(parameters)
        sources = [self._makers[tensor] for tensor in tensors if tensor in self._makers]
        for source in sources:
            source.readers += 1
        return parameters, sources

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        name = function_name(func)
        results = tensors_in(output)
        if not results and name != "__setitem__":  # only a look at a shape
            return output
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        settings = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        node = Node(name.removesuffix("_"), *self.read(tensors), settings)
        for source in node.sources:
            source.read_by.append(node)
        for result in results:
            self._makers[result] = node
            node.elements += result.numel()
        if self._expected is not None and self._expected.function == name:
            (x, weight, bias, *_), _ = operands_first(args, kwargs)
            node.layer = self._expected.name
            node.kind = self._expected.kind
            node.weight = self._parameter_names.get(id(weight))
            node.bias = self._parameter_names.get(id(bias))
            node.input_channels = x.shape[channel_axis(weight)]
            self.dataflow.products.append(node)
            self._expected = None
        return output
