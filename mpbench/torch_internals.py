"""Every private name of PyTorch's that mpbench needs, each behind a name of ours.

PyTorch may remove any of them in any release. Importing this module looks for them all, so a
missing one gives a single clear error, and not a wrong result or a failure deep inside a run.
"""

import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from mpbench.errors import TorchVersionError

Class = TypeVar("Class", bound=type)
Metadata = dict[str, Any]  # one module's entry in the metadata of a `state_dict`


def _missing(name: str) -> TorchVersionError:
    return TorchVersionError(
        f"mpbench needs {name}, which torch {torch.__version__} does not have; "
        "upgrade mpbench, or install an earlier torch"
    )


def _find(name: str) -> Any:
    """Returns the object with this dotted name, or raises a TorchVersionError."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise _missing(name) from None


def _require(instance: object, class_name: str, *attributes: str) -> None:
    for attribute in attributes:
        if not hasattr(instance, attribute):
            raise _missing(f"{class_name}.{attribute}")


_require(Tensor, "torch.Tensor", "_base", "_version", "_values", "_make_subclass")
_require(Node, "torch.autograd.graph.Node", "_sequence_nr")
_require(nn.Module().state_dict(), "torch.nn.Module.state_dict()", "_metadata")
_require(
    nn.Module(),
    "torch.nn.Module",
    "_apply",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_buffers",
    "_call_impl",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_load_from_state_dict",
    "_modules",
    "_parameters",
    "_save_to_state_dict",
)

# Names that are used as they are. The type checker reads the imports.
if TYPE_CHECKING:
    from torch._prims_common import suggest_memory_format as suggest_memory_format
    from torch.nn.modules import batchnorm, conv
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only

    AnyBatchNorm = batchnorm._BatchNorm
    AnyBatchOrInstanceNorm = batchnorm._NormBase
    AnyConvolution = conv._ConvNd
else:
    suggest_memory_format = _find("torch._prims_common.suggest_memory_format")
    TorchDispatchMode = _find("torch.utils._python_dispatch.TorchDispatchMode")
    tree_leaves = _find("torch.utils._pytree.tree_leaves")
    tree_map = _find("torch.utils._pytree.tree_map")
    tree_map_only = _find("torch.utils._pytree.tree_map_only")

    # Other libraries derive layers from these, so a list of the public classes would miss some.
    AnyBatchNorm = _find("torch.nn.modules.batchnorm._BatchNorm")
    AnyBatchOrInstanceNorm = _find("torch.nn.modules.batchnorm._NormBase")
    AnyConvolution = _find("torch.nn.modules.conv._ConvNd")

# What `torch.backends.cudnn.conv.fp32_precision` and its kin call, with a backend and an operator.
get_fp32_precision: Callable[[str, str], str] = _find("torch._C._get_fp32_precision_getter")
set_fp32_precision: Callable[[str, str, str], None] = _find("torch._C._set_fp32_precision_setter")
count_dispatch_modes: Callable[[], int] = _find("torch._C._len_torch_dispatch_stack")

_get_cudnn_enabled = _find("torch._C._get_cudnn_enabled")
_set_cudnn_enabled = _find("torch._C._set_cudnn_enabled")
_get_nnpack_enabled = _find("torch._C._get_nnpack_enabled")
_set_nnpack_enabled = _find("torch._C._set_nnpack_enabled")
_current_autograd_node = _find("torch._C._current_autograd_node")
_get_sequence_nr = _find("torch._C._autograd._get_sequence_nr")
_foreach_div_ = _find("torch._foreach_div_")
_CheckpointFrame = _find("torch.utils.checkpoint._CheckpointFrame")
_CheckpointFunction = _find("torch.utils.checkpoint.CheckpointFunction")


@contextmanager
def without_cudnn_or_nnpack() -> Iterator[None]:
    """Turns both libraries off. The public `cudnn.flags` would reset other settings too."""
    had_cudnn = _get_cudnn_enabled()
    had_nnpack = _get_nnpack_enabled()
    try:
        _set_cudnn_enabled(False)
        _set_nnpack_enabled(False)
        yield
    finally:
        _set_cudnn_enabled(had_cudnn)
        _set_nnpack_enabled(had_nnpack)


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, or itself if it is no view."""
    base = tensor._base
    return tensor if base is None else base


def is_view(tensor: Tensor) -> bool:
    """Tells whether a tensor is a view of another."""
    return tensor._base is not None


def write_count(tensor: Tensor) -> int:
    """Returns how often a tensor, or any view of it, has been changed in place."""
    return tensor._version


def stored_values(tensor: Tensor) -> Tensor:
    """Returns a dense tensor itself, or the values of a sparse one without coalescing it."""
    return tensor._values() if tensor.is_sparse else tensor


def divide_each(tensors: list[Tensor], divisor: float) -> None:
    """Divides the tensors in place, with few kernel launches on a GPU."""
    _foreach_div_(tensors, divisor)


class AnnotatedTensor(Tensor):
    """A base for tensors that carry attributes. Every operation on one gives a plain tensor."""

    __torch_function__ = _find("torch._C._disabled_torch_function_impl")

    @classmethod
    def holding(cls, values: Tensor) -> Self:
        """Returns a tensor of this class that shares the memory of `values`, and is no view."""
        return Tensor._make_subclass(cls, values)


def running_autograd_node() -> Node | None:
    """Returns the node whose backward pass this thread is running, if there is one."""
    return _current_autograd_node()


def next_node_number() -> int:
    """Returns the number that this thread's next autograd node will get."""
    return _get_sequence_nr()


def node_number(node: Node) -> int:
    """Returns an autograd node's place in the order in which its thread made nodes."""
    return node._sequence_nr()


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Returns a module's live table of children, which lists a shared child under each name."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Returns a module's live table of parameters, including those that are None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns a module's live table of buffers, including those that are None."""
    return module._buffers


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Returns a module's live tables of forward pre-hooks and of forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def has_backward_hooks(module: nn.Module) -> bool:
    """Tells whether any hook sees the gradients of a module's output."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def map_own_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replaces a module's parameters and buffers as `Module.to` does, but not its children's."""
    module._apply(function, recurse=False)


def with_state_metadata(
    save: Callable[[nn.Module, Metadata], None], load: Callable[[nn.Module, Metadata], None]
) -> Callable[[Class], Class]:
    """Makes a decorator for a module class that keeps data in the metadata of a `state_dict`.

    The public `state_dict` hooks would be pickled with each module, under our internal names.

    Args:
        save: Adds to a module's entry in the metadata, once its tensors are saved.
        load: Reads that entry, once the module's tensors are loaded.
    """

    def decorate(cls: Any) -> Any:
        def save_state(module: Any, state: Any, prefix: str, keep_vars: bool) -> None:
            super(cls, module)._save_to_state_dict(state, prefix, keep_vars)
            if hasattr(state, "_metadata"):
                save(module, state._metadata[prefix[:-1]])

        def load_state(module: Any, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
            super(cls, module)._load_from_state_dict(state, prefix, metadata, *rest)
            load(module, metadata)

        cls._save_to_state_dict = save_state
        cls._load_from_state_dict = load_state
        return cls

    return decorate


def before_loading_state(
    prepare: Callable[[nn.Module, Mapping[str, Any], str], None],
) -> Callable[[Class], Class]:
    """Makes a decorator for a module class whose buffers depend on the state that it loads.

    Args:
        prepare: Takes the module, the state and the prefix of the module's keys in it.
    """

    def decorate(cls: Any) -> Any:
        load_state = cls._load_from_state_dict

        def prepare_and_load(module: Any, state: Any, prefix: str, *rest: Any) -> None:
            prepare(module, state, prefix)
            load_state(module, state, prefix, *rest)

        cls._load_from_state_dict = prepare_and_load
        return cls

    return decorate


def around_hooked_calls(run: Callable[..., Any]) -> Callable[[Class], Class]:
    """Makes a decorator for a module class that must be active while its forward hooks run.

    Args:
        run: Makes each call of a module that has such hooks, as `run(module, call, *args,
            **kwargs)`. `call(*args, **kwargs)` runs the hooks and the forward method.
    """

    def decorate(cls: Any) -> Any:
        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = super(cls, module)._call_impl
            if module._forward_hooks or module._forward_pre_hooks:
                return run(module, call, *args, **kwargs)
            return call(*args, **kwargs)

        cls._call_impl = call_module
        return cls

    return decorate


class RecomputationWrapper:
    """While entered, wraps each function that gradient checkpointing keeps to run again.

    PyTorch has no hook for this, so two of its methods are replaced while any thread is inside
    the context. The last thread to leave puts them back.

    Args:
        wrap: Takes the function, and returns the one to keep in its place. It is called in every
            thread that checkpoints meanwhile, so it must leave other threads' functions alone.
    """

    def __init__(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        def init_frame(frame: Any, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
            self._plain_init(frame, wrap(recompute_fn), *args, **kwargs)

        def forward(ctx: Any, run_function: Any, *args: Any) -> Any:
            return self._plain_forward(ctx, wrap(run_function), *args)

        self._wrapping_init = init_frame  # for use_reentrant=False
        self._wrapping_forward = staticmethod(forward)  # for use_reentrant=True
        self._lock = threading.Lock()
        self._entries = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._entries == 0:
                self._plain_init = vars(_CheckpointFrame)["__init__"]
                self._plain_forward = vars(_CheckpointFunction)["forward"]
                _CheckpointFrame.__init__ = self._wrapping_init
                _CheckpointFunction.forward = self._wrapping_forward
            self._entries += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entries -= 1
            if self._entries == 0:
                _CheckpointFrame.__init__ = self._plain_init
                _CheckpointFunction.forward = self._plain_forward
