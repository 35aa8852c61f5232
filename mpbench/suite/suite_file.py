"""Reads a suite's YAML file, with those that it includes.

A key's place is its file and line, as in "a.yaml, line 3", for error messages.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mpbench.errors import InputError, nearest
from mpbench.files import shipped
from mpbench.suite.definitions import DEFINING_KEYS, in_long_form

MAX_BYTES = 256 * 1024  # of a suite with its includes, and with its aliases written out
MAX_NESTING = 8  # of values, and of includes
OWN_FOLDER = "$FOLDER"  # at the start of a path, stands for the folder that holds the suite's file
WIDTHS_FOLDER = "accumulators"  # in an output folder, for the suites that this command writes
_NULLS = ("", "~", "null", "Null", "NULL")
# A file adds its values of these keys to those of the files it includes. Other keys are replaced.
_MERGED_KEYS = ("recipes", "overrides", *DEFINING_KEYS)
_LIKELY_SPEC = re.compile(r"e[0-9]+m[0-9]|(fp|bf|tf|u?int|mx)[0-9a-z]+(/|:|$)")
_SUITE_EXAMPLE = "grid: [e4m2, e5m10]"
_ENERGY_EXAMPLE = "multiply: {e4m3fn: 0.25}"

KeyPath = tuple[str | int, ...]  # the keys and list indices that lead to a value
Settings = dict[str, Any]  # as YAML or flags give them, before they are checked


def find_suite(name: str, folder: Path | None) -> Path:
    """Finds a suite's file, in `folder` if one is given, or else among the shipped suites.

    Raises:
        InputError: There is no such suite.
    """
    neighbours = []
    if folder is not None:
        path = folder / Path(name).expanduser()
        if path.is_file():
            return path
        neighbours = [str(neighbour) for neighbour in path.parent.glob("*.y*ml")]
    shipped_suites = {path.stem: path for path in shipped("zoo_configs").glob("*.yaml")}
    if name in shipped_suites:
        return shipped_suites[name]
    if _LIKELY_SPEC.match(name):
        raise InputError(f"there is no suite or file {name!r}; --grid takes its specs with commas")
    hint = nearest(name.lower(), [*shipped_suites, *neighbours])
    raise InputError(f"there is no suite or file {name!r}{hint}")


@dataclass
class _SuiteFile:
    path: Path
    places: dict[KeyPath, str] = field(default_factory=dict)  # the file and line of each key


class SuiteReader:
    """Reads suite files, and remembers where each key was.

    Scalars stay text, so that a layer named 1.10 does not become the number 1.1.
    """

    def __init__(self) -> None:
        self._places: dict[KeyPath, str] = {}
        self._bytes_left = MAX_BYTES

    def place_of(self, keys: KeyPath) -> str | None:
        """Names the file and line of a key, or else those of the nearest key that holds it."""
        for length in range(len(keys), 0, -1):
            if keys[:length] in self._places:
                return self._places[keys[:length]]
        return None

    def read(self, path: Path, includers: tuple[Path, ...] = ()) -> Settings:
        """Reads a file's settings on top of those that it includes. An empty value is None.

        Args:
            path: The file.
            includers: The chain of files that led to this one.
        """
        file = _SuiteFile(path)
        settings = self._value(file, _compose(path, _contents_of(path), _SUITE_EXAMPLE), keys=())
        if isinstance(settings.get("energy"), str):
            settings["energy"] = self._energy_in(file, settings["energy"], path.parent)
        for key in DEFINING_KEYS:
            if key in settings:
                settings[key] = in_long_form(key, settings[key], path.parent)
        include = settings.pop("include", None) or []
        names = include if isinstance(include, list) else [include]
        chain = (*includers, path.resolve())
        included_settings: Settings = {}
        for name in names:
            included = _find_included(str(name), file, chain)
            included_settings = merged(included_settings, self.read(included, chain))
        self._places |= file.places
        return merged(included_settings, settings)

    def read_energy(self, flag: str) -> Settings:
        """Reads the table that `--energy` names, or holds as a mapping in braces."""
        file = _SuiteFile(Path("--energy"))
        if flag.lstrip().startswith("{"):
            root = _compose(file.path, os.fsencode(flag), _ENERGY_EXAMPLE)
            table: Settings = self._value(file, root, keys=("energy",))
        else:
            table = self._energy_in(file, flag, Path())
        # The suite's own table is replaced, and so are its places.
        self._places = {keys: place for keys, place in self._places.items() if keys[0] != "energy"}
        self._places |= file.places
        return table

    def _energy_in(self, namer: _SuiteFile, name: str, folder: Path) -> Settings:
        """Reads a file of energy figures, and notes their places among those of `namer`."""
        path = folder / Path(name).expanduser()
        if not path.is_file():
            place = namer.places.get(("energy",), namer.path)
            hint = nearest(str(path), map(str, path.parent.glob("*.y*ml")))
            raise InputError(f"{place}: there is no file {str(path)!r}{hint}")
        root = _compose(path, _contents_of(path), _ENERGY_EXAMPLE)
        table = self._value(_SuiteFile(path, namer.places), root, keys=("energy",))
        given = {key: value for key, value in table.items() if value is not None}
        return {"source": path.name} | given

    def _value(self, file: _SuiteFile, node: yaml.Node, keys: KeyPath) -> Any:
        """Turns a YAML node into text, None, a list or a dictionary."""
        self._bytes_left -= 1  # an alias is charged each time that it is used
        if isinstance(node, yaml.ScalarNode):
            self._bytes_left -= len(node.value)
        if len(keys) > MAX_NESTING or self._bytes_left < 0:
            raise InputError(f"{_place(file.path, node)}: it nests too deeply or repeats too much")
        if isinstance(node, yaml.ScalarNode):
            if node.value in _NULLS:
                return None
            return _with_own_folder(node.value, file.path)
        if isinstance(node, yaml.SequenceNode):
            items = [self._value(file, item, (*keys, i)) for i, item in enumerate(node.value)]
            return [item for item in items if item is not None]
        return self._mapping(file, node, keys)

    def _mapping(self, file: _SuiteFile, node: yaml.Node, keys: KeyPath) -> Settings:
        mapping: Settings = {}
        inherited: Settings = {}  # through YAML's merge key
        for key_node, value_node in node.value:
            place = _place(file.path, key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a name")
            key = key_node.value
            if key in mapping:
                raise InputError(f"{place}: the key {key!r} is there twice")
            if key == "<<" and isinstance(value_node, yaml.MappingNode):
                inherited = self._value(file, value_node, (*keys, key))
            else:
                file.places[(*keys, key)] = place
                mapping[key] = self._value(file, value_node, (*keys, key))
        for key, value in inherited.items():
            mapping.setdefault(key, value)
        return mapping


def _with_own_folder(text: str, suite_path: Path) -> str:
    """Fills in a leading $FOLDER. For a file in `accumulators/`, it is the output folder above."""
    first_part, _, rest = text.partition("/")
    if first_part != OWN_FOLDER:
        return text
    folder = suite_path.resolve().parent
    if folder.name == WIDTHS_FOLDER and (folder.parent / "findings").is_dir():
        folder = folder.parent
    return str(folder / rest)


def _find_included(name: str, includer: _SuiteFile, chain: tuple[Path, ...]) -> Path:
    place = includer.places.get(("include",), includer.path)
    try:
        included = find_suite(name, includer.path.parent)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    if included.resolve() in chain or len(chain) > MAX_NESTING:
        raise InputError(f"{place}: the includes loop, or go over {MAX_NESTING} deep")
    return included


def merged(earlier: Settings, later: Settings) -> Settings:
    """Returns the later settings on top of the earlier. Keys that hold names keep those of both."""
    settings = earlier | later
    for key in _MERGED_KEYS:
        if isinstance(earlier.get(key), dict) and isinstance(later.get(key), dict):
            settings[key] = earlier[key] | later[key]
    return settings


def _place(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _contents_of(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 1024} KiB, too large for a suite")
    return path.read_bytes()


def _compose(path: Path, contents: bytes, example: str) -> yaml.MappingNode:
    """Parses a file into YAML's tree of nodes, which know their lines."""
    try:
        _check_depth(path, contents)
        root = yaml.compose(contents, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; quote a pattern that starts with *" if "alias" in str(error) else ""
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not text in UTF-8; save it as that") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} should hold keys and values, such as {example!r}")
    return root


def _check_depth(path: Path, contents: bytes) -> None:
    """Refuses deep nesting before the tree is built, since the parser slows down with depth."""
    depth = 0
    for event in yaml.parse(contents, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_NESTING:
            raise InputError(f"{path} nests more than {MAX_NESTING} levels deep")
