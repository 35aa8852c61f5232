"""Follows a user's model to the source files and the numbers that its code refers to.

These go into the model's digest, which decides whether stored results are reused. A trace of one
call is not enough for that, since a number such as stochastic depth's rate may decide a branch that
the call does not take.
"""

import argparse
import dis
import functools
import hashlib
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace

import numpy as np
from torch import nn

_LIBRARIES = ("torch", "torchvision", "timm", "builtins", "mpbench")
_HOLDERS_OF_SETTINGS = (nn.Module, argparse.Namespace, SimpleNamespace)


@dataclass(frozen=True)
class _Reference:
    """A value that the model can reach, named by the path to it, such as `model.drop_rate`."""

    name: str
    value: object
    # All the names that the referring function uses. If the value is a Python module, only its
    # attributes of these names are followed.
    attributes: tuple[str, ...] = ()


def source_digest(module_name: str) -> str:
    """Hashes an imported module's file. The hash is empty if it has none."""
    source = getattr(sys.modules.get(module_name), "__file__", None)
    if not source or not Path(source).is_file():
        return ""
    return hashlib.sha256(Path(source).read_bytes()).hexdigest()[:16]


def describe_references(network: nn.Module) -> list[str]:
    """Lists the numbers that a model can reach, and the digests of the files on the way.

    Text is left out, since paths and the names of devices differ from one machine to the next.
    """
    classes = {base for module in network.modules() for base in type(module).__mro__}
    walk = _Walk({base.__module__ for base in classes})
    numbers = walk.numbers_from(_Reference("model", network))
    # A script's code counts by its contents, so that editing the script's grid keeps its records.
    return numbers + sorted({source_digest(name) for name in walk.module_names - {"__main__"}})


class _Walk:
    """Visits what a model holds and what the user's code names, and stops at libraries."""

    def __init__(self, module_names: set[str]) -> None:
        self.module_names = set(module_names)
        # A package that defines layers of the model is the user's even if it is installed.
        self._packages = {name.partition(".")[0] for name in module_names} - set(_LIBRARIES)

    def numbers_from(self, start: _Reference) -> list[str]:
        """Lists each number within reach as `name=value`, and adds to `module_names` on the way."""
        numbers = []
        visited: dict[object, object] = {}  # it keeps each value alive, so that no id recurs
        pending = deque([start])
        while pending:
            reference = pending.popleft()
            value = reference.value
            key = (id(value), reference.attributes if isinstance(value, ModuleType) else ())
            if isinstance(value, int | float | np.number):
                numbers.append(f"{reference.name}={value!r}")
            elif isinstance(value, tuple) or key not in visited:  # Python may share equal tuples
                visited[key] = value
                pending.extend(self._references_in(reference))
        return numbers

    def _references_in(self, reference: _Reference) -> Iterator[_Reference]:
        value = reference.value
        if isinstance(value, FunctionType):
            yield from self._named_by(value)
            return
        for name, part in self._parts_of(value, reference.attributes).items():
            if not name.startswith("__") or callable(part):
                yield _Reference(f"{reference.name}.{name}", part, reference.attributes)

    def _parts_of(self, value: object, attributes: tuple[str, ...]) -> dict[str, object]:
        """Gives a value's items and attributes by name, leaving out the insides of libraries."""
        if isinstance(value, ModuleType):
            if not self._note_if_users(value.__name__):
                return {}
            return {name: vars(value)[name] for name in attributes if name in vars(value)}
        if isinstance(value, type):
            return (
                {**vars(value), "bases": value.__bases__}
                if self._note_if_users(value.__module__)
                else {}
            )
        parts = _contents_of(value)
        if self._note_if_users(type(value).__module__) or isinstance(value, _HOLDERS_OF_SETTINGS):
            parts |= {**getattr(value, "__dict__", {}), "class": type(value)}
        return parts

    def _named_by(self, function: FunctionType) -> Iterator[_Reference]:
        """Yields what a user's function can read: its defaults, closure, globals and imports."""
        if hasattr(function, "__wrapped__"):
            yield _Reference(function.__qualname__, function.__wrapped__)
        if not self._note_if_users(function.__globals__.get("__name__", "")):
            return
        blocks = list(code_blocks(function.__code__))
        names = tuple(dict.fromkeys(name for code in blocks for name in code.co_names))
        values: dict[str, object] = {"defaults": (function.__defaults__, function.__kwdefaults__)}
        values |= closure_of(function) | globals_of(function)
        package = function.__globals__.get("__package__")
        for code in blocks:
            for name in imports_in(code):
                values[f"import {name}"] = self._import(name, package)
        for name, value in values.items():
            yield _Reference(f"{function.__qualname__}.{name}", value, names)

    def _import(self, name: str, package: str | None) -> ModuleType | None:
        """Imports what a function imports for itself, unless that is a library."""
        try:
            name = importlib.util.resolve_name(name, package)
            top_name = name.partition(".")[0]
            spec = importlib.util.find_spec(top_name)
            if spec is None or not self._is_users(top_name, spec.origin):
                return None
            return importlib.import_module(name)
        except Exception:  # the user's module may raise anything, in a branch that never runs
            return None

    def _note_if_users(self, module_name: str) -> bool:
        """Tells whether a module is the user's, and if so notes that its source counts."""
        source = getattr(sys.modules.get(module_name), "__file__", None)
        if not self._is_users(str(module_name).partition(".")[0], source):
            return False
        self.module_names.add(module_name)
        return True

    def _is_users(self, package: str, source: str | None) -> bool:
        if package in _LIBRARIES:
            return False
        if source is None or not Path(source).is_file():
            return package not in sys.stdlib_module_names
        if package in self._packages and package not in sys.stdlib_module_names:
            return True
        return not is_installed(source)


def _contents_of(value: object) -> dict[str, object]:
    """Gives what one of Python's own containers or wrappers holds."""
    if isinstance(value, dict):
        # Other keys, such as the ids of hooks, may differ from one build to the next.
        return {
            key if isinstance(key, str) else str(index): item
            for index, (key, item) in enumerate(value.items())
        }
    if isinstance(value, list | tuple):
        return {str(index): item for index, item in enumerate(value)}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType):
        return {"func": value.__func__, "self": value.__self__}
    if isinstance(value, staticmethod | classmethod):
        return {"func": value.__func__}
    if isinstance(value, property):
        return {"get": value.fget}
    return {}


def code_blocks(code: CodeType) -> Iterator[CodeType]:
    """Gives a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for nested in filter(inspect.iscode, code.co_consts):
        yield from code_blocks(nested)


def imports_in(code: CodeType) -> Iterator[str]:
    """Gives the modules that import statements name, with a relative one's leading dots."""
    instructions = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname != "EXTENDED_ARG"
    ]
    module_name = ""
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            # Before an import, Python pushes the count of dots, and then the names to take.
            dots = instructions[index - 2].argval
            module_name = "." * dots + instruction.argval
            yield module_name
        elif instruction.opname == "IMPORT_FROM":  # the name may be a module of a package
            yield f"{module_name.removesuffix('.')}.{instruction.argval}"


def globals_of(function: FunctionType) -> dict[str, object]:
    """Gives the globals that a function reads, and none that only share an attribute's name."""
    return {
        instruction.argval: function.__globals__.get(instruction.argval)
        for code in code_blocks(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    }


def closure_of(function: FunctionType) -> dict[str, object]:
    """Gives the variables that a function has from the functions around it."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # the variable was never set
            continue
    return values


@functools.cache
def is_installed(source: str) -> bool:
    """Tells whether a file belongs to the standard library or to an installed package."""
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(Path(source).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)
