"""Hashes all that a Python object holds and all the user's code that it reaches.

An object from a notebook has no file and no version, so only its contents can tell whether a stored
result still holds. If part of it cannot be read, its hash is a new one each time.
"""

import copyreg
import hashlib
import importlib
import importlib.util
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from mpbench.models.references import closure_of, code_blocks, globals_of, imports_in, is_installed

_PLAIN_TYPES = (type(None), type(...), bool, int, float, complex, str, bytes, range)
_MOST_VALUES = 5_000_000
_OWN_LIBRARIES = ("mpbench", "torch", "torchvision", "timm", "numpy")  # wherever they are
# What Python and its libraries keep in a class for themselves.
_BOOKKEEPING = frozenset(
    {
        *("__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__slotnames__"),
        *("__firstlineno__", "__dataclass_fields__", "__dataclass_params__", "__orig_bases__"),
        *("__parameters__", "__annotate_func__", "__annotations_cache__", "_abc_impl"),
    }
)


@dataclass(frozen=True)
class Contents:
    """What an object reaches.

    Attributes:
        digest: Changes whenever the object might act otherwise.
        unreadable: Names what could not be read, if anything. The digest is then random.
        reached: The id of each object that was visited.
    """

    digest: str
    unreadable: str | None
    reached: frozenset[int]


def contents_of(root: object, with_constructors: bool = True) -> Contents:
    """Reads an object: its attributes, its code, and the closures and globals of that code.

    Installed libraries count by their names and versions. Without constructors, it reads only what
    an object can still reach once it is built.
    """
    digest = hashlib.sha256()
    unreadable = None
    visited: dict[int, tuple[int, object]] = {}  # it keeps each value alive, so that no id recurs
    pending = [root]
    for _ in range(_MOST_VALUES):
        if not pending:
            break
        value = pending.pop()
        if not with_constructors and type(value) is FunctionType and value.__name__ == "__init__":
            continue
        if type(value) in _PLAIN_TYPES:
            digest.update(f"{value!r};".encode(errors="backslashreplace"))
        elif id(value) in visited:
            digest.update(f"again {visited[id(value)][0]};".encode())
        else:
            if not isinstance(value, tuple | frozenset):  # Python may share equal ones
                visited[id(value)] = len(visited), value
            try:
                parts = list(_parts_of(value))
            except Exception:  # an object's own way of pickling may raise anything
                unreadable = unreadable or f"a {type(value).__qualname__}"
                continue
            digest.update(f"{type(value).__qualname__} of {len(parts)};".encode())
            pending += parts
    if pending:
        unreadable = f"over {_MOST_VALUES:,} values"
    text = uuid.uuid4().hex if unreadable else digest.hexdigest()[:32]
    return Contents(text, unreadable, frozenset(visited))


def _parts_of(value: object) -> Iterator[object]:
    if isinstance(value, Tensor | np.ndarray):
        return _parts_of_array(value)
    if isinstance(value, type):
        return _parts_of_class(value)
    if isinstance(value, FunctionType):
        return _parts_of_function(value)
    if type(value) in (list, tuple, dict, set, frozenset):
        return _parts_of_container(value)
    if isinstance(value, ModuleType):  # `_parts_of_function` follows the attributes that are used
        return iter([value.__name__, _version_of(value.__name__)])
    return _parts_of_instance(value)


def _parts_of_container(container: object) -> Iterator[object]:
    if isinstance(container, dict):
        yield from container.items()
    elif isinstance(container, set | frozenset):
        yield from sorted(container, key=repr)
    elif isinstance(container, list | tuple):
        yield from container


def _parts_of_array(array: Tensor | np.ndarray) -> Iterator[object]:
    yield from (str(array.dtype), tuple(array.shape))
    if isinstance(array, Tensor):
        yield from (array.requires_grad, type(array), dict(vars(array)))
        flat = array.detach().to_dense().cpu().flatten()
        array = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    yield array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()


def _parts_of_class(cls: type) -> Iterator[object]:
    yield from (cls.__module__, cls.__qualname__, _version_of(cls.__module__))
    if _is_users(cls.__module__):
        yield cls.__bases__
        yield from (item for item in vars(cls).items() if item[0] not in _BOOKKEEPING)


def _parts_of_function(function: FunctionType) -> Iterator[object]:
    module_name = function.__globals__.get("__name__", "__main__")
    yield from (module_name, function.__qualname__, _version_of(module_name))
    yield from (getattr(function, "__wrapped__", None), closure_of(function))
    if not _is_users(module_name):
        yield function.__code__.co_firstlineno  # which tells a library's lambdas apart
        return
    yield from (function.__defaults__, function.__kwdefaults__, dict(vars(function)))
    blocks = list(code_blocks(function.__code__))
    for code in blocks:
        constants = tuple(item for item in code.co_consts if not isinstance(item, CodeType))
        yield code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, constants
    named = globals_of(function)
    yield named
    values = [*named.values(), *closure_of(function).values(), *_imported_by(function)]
    names = list(dict.fromkeys(name for code in blocks for name in code.co_names))
    yield from _attributes_used([value for value in values if isinstance(value, ModuleType)], names)


def _imported_by(function: FunctionType) -> Iterator[ModuleType]:
    """Imports those of the user's modules that a function imports for itself."""
    for code in code_blocks(function.__code__):
        for relative_name in imports_in(code):
            try:
                name = importlib.util.resolve_name(
                    relative_name, function.__globals__.get("__package__")
                )
                top_name = name.partition(".")[0]
                spec = importlib.util.find_spec(top_name)
                if spec and _is_users(top_name, spec.origin):
                    yield from map(importlib.import_module, (top_name, name))
            except ImportError:  # it names an attribute, or is in a branch that never runs
                continue


def _attributes_used(modules: list[ModuleType], names: list[str]) -> Iterator[object]:
    """Gives the attributes of these names that the user's modules have, at any depth."""
    for module in modules:  # which grows
        if not _is_users(module.__name__):
            continue
        for name in filter(vars(module).__contains__, names):
            value = vars(module)[name]
            yield name, value
            if isinstance(value, ModuleType) and value not in modules:
                modules.append(value)


def _parts_of_instance(value: object) -> Iterator[object]:
    yield type(value)
    if isinstance(value, nn.Module):  # some of which refuse to be pickled
        yield vars(value)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, property):
        yield from (value.fget, value.fset)
    elif isinstance(value, cached_property):
        yield value.func
    elif isinstance(value, Enum):
        yield from (value.name, value.value)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    else:
        yield from _pickled_parts(value)


def _pickled_parts(value: object) -> Iterator[object]:
    """Gives what pickle would store of an object. A built-in or a cached function has its name."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduction = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduction, str):
        yield from (reduction, getattr(value, "__module__", None))
        yield getattr(value, "__wrapped__", None)
        return
    for part in reduction:
        yield list(part) if isinstance(part, Iterator) else part


def _version_of(module_name: str) -> str:
    package = sys.modules.get(str(module_name).partition(".")[0])
    return str(getattr(package, "__version__", ""))


def _is_users(module_name: str, source: str | None = None) -> bool:
    """Tells whether a module's code may change with no new version: it is not installed."""
    package = str(module_name).partition(".")[0]
    if package in _OWN_LIBRARIES:
        return False
    source = source or getattr(sys.modules.get(module_name), "__file__", None)
    if package == "__main__":
        return True
    if source is None:
        return package not in sys.stdlib_module_names
    return source not in ("built-in", "frozen") and not is_installed(source)
