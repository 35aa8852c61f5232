"""The text of a layer's arithmetic, as in `e5m10,weight=e4m3`, and the kinds of operator.

A kind is a class of operators that a rule can name, such as `conv` or `norm`. A role is what a
tensor is to its layer, such as its `weight`. A key is the name before a setting's equals sign.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mpbench.errors import InputError, nearest
from mpbench.formats.base import Format
from mpbench.formats.numbers import FixedPoint, FloatingPoint
from mpbench.formats.parse import parse_format, parse_spec
from mpbench.formats.specs import Spec

PRODUCT_KINDS = ("conv", "linear", "matmul")
OTHER_KINDS = ("norm", "pool", "softmax", "activation", "elementwise")
DEFAULT_KINDS = (*PRODUCT_KINDS, "embedding")
KINDS = (*DEFAULT_KINDS, *OTHER_KINDS)

CALIBRATED_KINDS = ("conv", "linear")  # whose inputs get fixed ranges
ROLES = ("input", "weight", "bias", "output", "gradient")
_PASSES = ("spec", "backward")
RULE_KEYS = (*_PASSES, *ROLES)
OPTIMIZER_KEYS = ("grad", "momentum", "acc", "weight")
CALIBRATION_METHODS = ("minmax", "percentile", "mse")


@dataclass(frozen=True)
class LayerSettings:
    """What a rule sets for its layers. Without a spec, the others amend the model's own."""

    spec: Spec | None = None
    backward: Spec | None = None
    input: Format | None = None
    weight: Format | None = None
    bias: Format | None = None
    output: Format | None = None
    gradient: Format | None = None

    @classmethod
    def parse(cls, text: str) -> "LayerSettings":
        """Reads text such as `e5m10,weight=e4m3`."""
        texts = parse_rule(text)
        specs = {key: parse_spec(texts[key]) for key in _PASSES if key in texts}
        formats = {role: parse_format(texts[role]) for role in ROLES if role in texts}
        return cls(spec=specs.get("spec"), backward=specs.get("backward"), **formats)

    def __str__(self) -> str:
        return settings_text(_given_fields(self))


@dataclass(frozen=True)
class OptimizerFormats:
    """The formats of an optimizer's gradients, moments, master weights (`acc`) and weights."""

    grad: Format | None = None
    momentum: Format | None = None
    acc: Format | None = None
    weight: Format | None = None

    @classmethod
    def parse(cls, text: str) -> "OptimizerFormats":
        """Reads text such as `acc=e8m15,weight=bf16`. A lone format sets `momentum` and `acc`."""
        texts = parse_optimizer_formats(text)
        return cls(**{key: parse_format(name) for key, name in texts.items()})

    def __str__(self) -> str:
        return settings_text(_given_fields(self))


def parse_ops(ops: str | Iterable[str] | None) -> tuple[str, ...]:
    """Reads the kinds of operator that a spec covers besides products and lookups.

    "pool,norm" and ["pool", "norm"] both give ("norm", "pool"), and "all" gives `OTHER_KINDS`.
    """
    is_list = isinstance(ops, Iterable) and not isinstance(ops, str)
    text = ",".join(map(str, ops or ())) if is_list else str(ops or "")
    names = {name.strip().lower() for name in text.split(",")} - {""}
    choices = (*OTHER_KINDS, "all", "products")
    unknown = names.difference(choices, DEFAULT_KINDS)
    if unknown:
        name = min(unknown)
        raise InputError(f"there is no kind of operator {name!r}{nearest(name, choices)}")
    return tuple(kind for kind in OTHER_KINDS if kind in names or "all" in names)


def parse_rule(value: object) -> dict[str, Any]:
    """Reads what a rule sets, by RULE_KEYS, from text, a mapping, a LayerSettings or a lone value.

    "e5m10,weight=e4m3" gives {"spec": "e5m10", "weight": "e4m3"}. Text is checked and stays text.
    Specs, formats and functions are returned unchecked.
    """
    if isinstance(value, LayerSettings):
        return _given_fields(value)
    if isinstance(value, Spec | Format | FloatingPoint | FixedPoint):
        return {"spec": value}
    return _settings(value, RULE_KEYS, bare_keys=("spec",))


def parse_optimizer_formats(value: str | Mapping[str, Any]) -> dict[str, Any]:
    """Reads an optimizer's formats, by OPTIMIZER_KEYS. A lone one sets `momentum` and `acc`."""
    return _settings(value, OPTIMIZER_KEYS, bare_keys=("momentum", "acc"))


def settings_text(settings: Mapping[str, object]) -> str:
    """Writes settings as text such as `e5m10,weight=e4m3`."""
    parts = [str(value) if key == "spec" else f"{key}={value}" for key, value in settings.items()]
    return ",".join(parts)


def spelled_alike(settings: Mapping[str, str]) -> dict[str, str]:
    """Returns the settings in one spelling, so that two that mean the same are equal."""
    return {key: str(parse_spec(text)) for key, text in settings.items()}


def _given_fields(settings: LayerSettings | OptimizerFormats) -> dict[str, Any]:
    return {key: value for key, value in vars(settings).items() if value is not None}


def _settings(value: object, keys: tuple[str, ...], bare_keys: tuple[str, ...]) -> dict[str, Any]:
    """Checks settings, and puts them in the order of `keys`."""
    pairs: Iterable[tuple[object, object]]
    if isinstance(value, str):
        pairs = _split_settings(value, bare_keys)
    elif isinstance(value, Mapping) and value:
        pairs = value.items()
    else:
        raise InputError(f"expected a spec such as 'e4m2', or some of {', '.join(keys)}")
    settings = {}
    for name, setting in pairs:
        key = _key_of(name, keys)
        if key in settings:
            raise InputError(f"{key!r} is set twice")
        settings[key] = _checked_setting(key, setting)
    return {key: settings[key] for key in keys if key in settings}


def _split_settings(text: str, bare_keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """Splits text into names and settings. A setting with no name is for each of `bare_keys`."""
    pairs = []
    for part in text.split(","):
        name, _, setting = part.rpartition("=")
        if name:
            pairs.append((name, setting))
        else:
            pairs.extend((key, setting) for key in bare_keys)
    return pairs


def _key_of(name: object, keys: tuple[str, ...]) -> str:
    key = str(name).strip().lower()
    if key == "forward" and "spec" in keys:
        return "spec"
    if key not in keys:
        choices = f", only {', '.join(keys)}"
        if keys == RULE_KEYS:
            choices += "; another layer needs a rule of its own, such as a second --layer"
        raise InputError(f"there is no setting {name!r}{nearest(key, keys, cutoff=0.6) or choices}")
    return key


def _checked_setting(key: str, setting: object) -> object:
    if isinstance(setting, list | dict):
        raise InputError(f"a spec is text such as 'e4m2', not {type(setting).__name__}")
    if not isinstance(setting, str):
        return setting
    if key in _PASSES:
        parse_spec(setting)
    else:
        parse_format(setting)
    return setting.strip().lower()
