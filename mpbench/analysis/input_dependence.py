"""Tells the tensors that a model computes from its input from those that it holds.

A weight need not be a parameter, since it may be standardised first. And what a convolution takes
as its weight may come from the input, as a dynamic convolution's does.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage, strided

from mpbench.torch_internals import TorchDispatchMode, tree_leaves


class InputDependence(TorchDispatchMode):
    """Within its block, follows some inputs through every operation.

    It marks memory, so a write into a view reaches the tensor that it is a view of.
    """

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._marked: WeakSet[UntypedStorage] = WeakSet()
        self._marked.update(_storages(list(inputs)))

    def varies(self, tensor: Tensor) -> bool:
        """Tells whether another input might give this tensor other values."""
        return any(storage in self._marked for storage in _storages(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A first layer may multiply an image's codes, which are not the input that was marked.
        is_product = func.namespace == "mpbench" and func.__name__.startswith(("conv", "linear"))
        if is_product or any(storage in self._marked for storage in _storages((args, kwargs))):
            self._marked.update(_storages(result))
        return result


def _storages(nest: object) -> list[UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout is strided]
