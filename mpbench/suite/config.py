"""A suite's settings, from a YAML file and from flags. Nothing here imports torch."""

from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from mpbench.errors import InputError, nearest
from mpbench.files import shipped
from mpbench.formats import expand_grid, parse_spec

DEFAULT_SUITE = "default"
MAX_FILE_BYTES = 256 * 1024
MAX_NESTING = 8
_NOTHING = ("", "~", "null", "Null", "NULL")


def _entries(value: Any) -> Any:
    """A list, from a list or from text with commas."""
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("it takes a list of names")
    entries = [entry.strip() for item in items for entry in item.split(",") if entry.strip()]
    if not entries:
        raise ValueError("it is empty")
    return entries


def _rules(value: Any) -> Any:
    """A mapping of patterns to specs, from a mapping or from a list of PATTERN=SPEC."""
    rules: dict[str, Any] = {}
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):
            pattern, _, spec = item.rpartition("=")
            if not pattern:
                raise ValueError(f"a rule is PATTERN=SPEC, as in 'fc=fp32', not {item!r}")
            item = {pattern.strip(): spec}
        if not isinstance(item, dict):
            raise ValueError("it maps patterns to specs, as in 'fc: fp32'")
        for pattern, spec in item.items():
            rules.setdefault(pattern, spec)  # the first match wins
    return rules


def _spec(text: str) -> str:
    parse_spec(text)
    return text.strip().lower()


SpecText = Annotated[str, AfterValidator(_spec)]
Count = Annotated[int, Field(gt=0, lt=2**31)]
Text = Annotated[str, Field(min_length=1)]


class Config(BaseModel):
    """Each field is a key of a suite file and a flag of `mpbench run`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    models: Annotated[list[str], BeforeValidator(_entries)]
    grid: Annotated[list[str], BeforeValidator(_entries), AfterValidator(expand_grid)]
    data: Text = "fashion-mnist-subset"
    mode: Literal["eval", "train"] = "eval"
    layer: Annotated[dict[str, SpecText], BeforeValidator(_rules)] = {}
    backward: SpecText | None = None
    checkpoint: Text | None = None
    epochs: Count = 3
    lr: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.05
    limit: Count | None = None
    batch_size: Count = 64
    device: Text = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    out: Text

    def as_yaml(self) -> str:
        """A suite file that repeats the run."""
        settings = {key: value for key, value in self if value not in (None, {}) and key != "out"}
        return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def load_config(suite: str | None, flags: dict[str, Any]) -> Config:
    """Flags that are not None win over the suite's keys."""
    path = _find_suite(DEFAULT_SUITE if suite is None else suite, may_be_file=suite is not None)
    settings, lines = _read_suite(path)
    given = {key: value for key, value in flags.items() if value is not None}
    try:
        return Config(**{"out": str(Path("mpbench-runs", path.stem)), **settings, **given})
    except ValidationError as errors:
        error = errors.errors()[0]
    key = str(error["loc"][0])
    flag = f"--{key.replace('_', '-')}"
    if error["type"] == "missing":
        raise InputError(f"{path} has no {key!r}; add that key or give {flag}")
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise InputError(f"{flag if key in given else f'{path}, line {lines[key]}: {key}'}: {cause}")


def _find_suite(name: str, may_be_file: bool) -> Path:
    if may_be_file and Path(name).expanduser().is_file():
        return Path(name).expanduser()
    known = {path.stem: path for path in shipped("zoo_configs").glob("*.yaml")}
    if name in known:
        return known[name]
    neighbours = map(str, Path(name).parent.glob("*.y*ml"))
    raise InputError(f"there is no suite or file {name!r}{nearest(name, [*known, *neighbours])}")


def _read_suite(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The file's settings, and the line of each."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES // 1024} KiB, too large for a suite")
    try:
        root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; quote a pattern that starts with *" if "alias" in str(error) else ""
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not text in UTF-8; save it as that") from None
    except RecursionError:
        raise InputError(f"{path} nests more than {MAX_NESTING} levels deep") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} should hold keys and values, such as 'grid: [e4m2, e5m10]'")
    settings = _Reader(path).value(root, 0)
    lines = {key.value: key.start_mark.line + 1 for key, _ in root.value}
    for key in settings:
        if key not in Config.model_fields:
            hint = nearest(key.lower(), Config.model_fields)
            raise InputError(f"{path}, line {lines[key]}: there is no key {key!r}{hint}")
    return {key: value for key, value in settings.items() if value not in _NOTHING}, lines


class _Reader:
    """Leaves scalars as text, so that a layer named 1.10 does not become the number 1.1."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.budget = MAX_FILE_BYTES  # aliases may not make more than a file could hold

    def value(self, node: yaml.Node, depth: int) -> Any:
        self.budget -= 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if depth > MAX_NESTING or self.budget < 0:
            raise self.error(node, "it nests too deeply or repeats too much")
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        mapping = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key, "a key must be a name")
            if key.value in mapping:
                raise self.error(key, f"the key {key.value!r} is there twice")
            mapping[key.value] = self.value(item, depth + 1)
        return mapping

    def error(self, node: yaml.Node, cause: str) -> InputError:
        return InputError(f"{self.path}, line {node.start_mark.line + 1}: {cause}")
