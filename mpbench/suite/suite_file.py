"""Reads a suite's YAML file, with those that it includes."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mpbench.errors import InputError, nearest
from mpbench.files import shipped

MAX_BYTES = 256 * 1024  # of a suite with its includes, and with its aliases written out
MAX_NESTING = 8  # of values, and of includes
_NOTHING = ("", "~", "null", "Null", "NULL")
_MERGED_KEYS = ("recipes", "overrides")

Keys = tuple[str | int, ...]


def find_suite(name: str, folder: Path | None) -> Path:
    """A file, from `folder` if there is one, or else a shipped suite."""
    path = folder and folder / Path(name).expanduser()
    if path and path.is_file():
        return path
    known = {path.stem: path for path in shipped("zoo_configs").glob("*.yaml")}
    if name in known:
        return known[name]
    if re.match(r"e[0-9]+m[0-9]|(fp|bf|tf|u?int|mx)[0-9a-z]+(/|:|$)", name):
        raise InputError(f"there is no suite or file {name!r}; --grid takes its specs with commas")
    neighbours = map(str, path.parent.glob("*.y*ml")) if path else ()
    raise InputError(
        f"there is no suite or file {name!r}{nearest(name.lower(), [*known, *neighbours])}"
    )


@dataclass
class SuiteReader:
    """Leaves scalars as text, so that a layer named 1.10 does not become the number 1.1."""

    places: dict[Keys, str] = field(default_factory=dict)  # the file and line of each key
    budget: int = MAX_BYTES

    def place_of(self, keys: Keys) -> str | None:
        known = (keys[:length] for length in range(len(keys), 0, -1))
        return next((self.places[one] for one in known if one in self.places), None)

    def read(self, path: Path, includers: tuple[Path, ...] = ()) -> dict[str, Any]:
        """A file's own keys replace included ones. An empty one goes back to its default."""
        own_places: dict[Keys, str] = {}
        own = self._value(path, _compose(path), (), own_places)
        names, settings = own.pop("include", None) or [], dict[str, Any]()
        for name in names if isinstance(names, list) else [names]:
            where, chain = own_places["include",], (*includers, path.resolve())
            try:
                included = find_suite(str(name), path.parent)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            if included.resolve() in chain or len(chain) > MAX_NESTING:
                raise InputError(f"{where}: the includes loop, or go over {MAX_NESTING} deep")
            settings = _merged(settings, self.read(included, chain))
        self.places |= own_places
        return _merged(settings, own)

    def _value(self, path: Path, node: yaml.Node, keys: Keys, places: dict[Keys, str]) -> Any:
        self.budget -= 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if len(keys) > MAX_NESTING or self.budget < 0:
            raise InputError(f"{_place(path, node)}: it nests too deeply or repeats too much")
        if isinstance(node, yaml.ScalarNode):
            return None if node.value in _NOTHING else node.value
        if isinstance(node, yaml.SequenceNode):
            items = (self._value(path, n, (*keys, i), places) for i, n in enumerate(node.value))
            return [item for item in items if item is not None]
        mapping, inherited = {}, {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{_place(path, key)}: a key must be a name")
            if key.value in mapping:
                raise InputError(f"{_place(path, key)}: the key {key.value!r} is there twice")
            if key.value == "<<" and isinstance(item, yaml.MappingNode):
                inherited = self._value(path, item, (*keys, "<<"), places)
                continue
            places[*keys, key.value] = _place(path, key)
            mapping[key.value] = self._value(path, item, (*keys, key.value), places)
        return mapping | {key: value for key, value in inherited.items() if key not in mapping}


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    both = [
        key for key in _MERGED_KEYS if all(isinstance(s.get(key), dict) for s in (earlier, later))
    ]
    return earlier | later | {key: earlier[key] | later[key] for key in both}


def _place(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _compose(path: Path) -> yaml.MappingNode:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 1024} KiB, too large for a suite")
    contents = path.read_bytes()
    try:
        depth = 0
        # The parser slows down with depth, so it is stopped before the tree is built.
        for event in yaml.parse(contents, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise InputError(f"{path} nests more than {MAX_NESTING} levels deep")
        root = yaml.compose(contents, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; quote a pattern that starts with *" if "alias" in str(error) else ""
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not text in UTF-8; save it as that") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} should hold keys and values, such as 'grid: [e4m2, e5m10]'")
    return root
