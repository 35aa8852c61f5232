"""A digest of what a user's model computes, since a user's code has no version number."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpbench.conversion.copies import copy_of
from mpbench.models.outputs import main_output
from mpbench.models.references import describe_references
from mpbench.models.states import weights_digest
from mpbench.torch_internals import TorchDispatchMode, tree_leaves, tree_map

_PLAIN_TYPES = (bool, int, float, complex, str, torch.dtype, torch.layout, torch.memory_format)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's generators for a block, and then puts their states back."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def behaviour_digest(network: nn.Module, images: Tensor, trains: bool = True) -> str:
    """Hashes a model's weights and source files, and the operators and constants that it runs.

    No computed tensor counts, as its last bits would differ from one machine to the next.

    Args:
        network: The model, on the CPU. Its weights and buffers are left as they are.
        images: A batch that the model takes.
        trains: Whether to run it in training mode too, which may draw from the global random
            generators.
    """
    lines = [
        weights_digest(network.state_dict()),
        weights_digest({name: _dense(buffer) for name, buffer in network.named_buffers()}),
        *describe_references(network),
    ]
    for training in (False, True) if trains else (False,):
        # The first trace is thrown away. It fills any cache of constants in the user's code, so
        # that the digest is the same whether or not the model has run before.
        _trace(network, images, training)
        lines += _trace(network, images, training)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def _trace(network: nn.Module, images: Tensor, training: bool) -> list[str]:
    """Lists the operators that a copy of the network runs, backward too if it is training."""
    network.zero_grad()  # a scripted model's copy passes its gradients on to the original
    network = copy_of(network).train(training)
    images = images.clone()  # the model may overwrite its input
    trace = _Trace([images, *network.parameters(), *network.buffers()])
    try:
        with torch.set_grad_enabled(training), trace:
            logits = main_output(network, images)
            if logits.requires_grad:
                logits.sum().backward()
    except Exception as error:  # a model that cannot train may still be evaluated
        trace.lines.append(type(error).__name__)
    return trace.lines


class _Trace(TorchDispatchMode):
    """Lists each operator with its arguments.

    A tensor is listed by a serial number and its shape. One that was neither `given` nor made by an
    operator is a constant, and its values are hashed too.
    """

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._numbers: dict[int, int] = {}  # by the id of a tensor's storage
        self._alive: list[object] = []  # so that no id is used twice
        for tensor in given:
            self._assign_number(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.lines.append(f"{func} {tree_map(self._describe, (args, kwargs or {}))}")
        result = func(*args, **(kwargs or {}))
        for value in tree_leaves(result):
            if isinstance(value, Tensor):
                self._assign_number(value)
        return result

    def _describe(self, value: object) -> str:
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, _PLAIN_TYPES) else type(value).__name__
        contents = ""
        if id(_memory_of(value)) not in self._numbers:
            contents = weights_digest({"": _dense(value)})
        offset = value.storage_offset() if value.layout == torch.strided else 0
        number = self._assign_number(value)
        return f"#{number}+{offset} {tuple(value.shape)} {value.dtype} {contents}"

    def _assign_number(self, tensor: Tensor) -> int:
        """Gives the serial number of a tensor's memory, and assigns the next if it has none."""
        memory = _memory_of(tensor)
        self._alive.append(memory)
        return self._numbers.setdefault(id(memory), len(self._numbers))


def _memory_of(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().clone(memory_format=torch.contiguous_format)
