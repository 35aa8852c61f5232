"""Turns Python's keywords into a suite's keys, and flags and messages back into keywords."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, get_args, get_origin

from mpbench.errors import InputError, nearest
from mpbench.formats import Format, Spec
from mpbench.suite.keys import Config

Keywords = dict[str, Any]

_STUDY_OPTIONS = ("samples", "max_drop", "cost")
_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z-]*[a-z])(?: ([a-z0-9]+)\b)?")


def check_keywords(
    function: str, keywords: Mapping[str, object], own: Collection[str], left_out: Collection[str]
) -> None:
    """Refuses a keyword that is neither one of a function's `own` nor a key that it takes."""
    keys = [key for key in Config.model_fields if key not in (*left_out, "given_in_python")]
    for name in keywords:
        if name in left_out:
            raise InputError(f"{function} works in this process alone, so it takes no {name}=")
        if name not in keys:
            hint = nearest(name.lower(), [*keys, *own])
            raise InputError(f"{function} has no keyword {name!r}{hint}")


def plain_setting(value: object) -> Any:
    """Writes paths, specs and formats as text, and any collection as a list, as YAML has them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Spec | Format):
        return str(value)
    if isinstance(value, Mapping):
        return {_plain_key(key): plain_setting(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain_setting(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain_setting, value))
    return value


def _plain_key(key: object) -> str:
    """Writes a rule's class as its pattern, and a layer's index as its name."""
    return f"type:{key.__name__}" if isinstance(key, type) else str(key)


def keywords_of(flags: str, left_out: Collection[str] = ()) -> Keywords:
    """Reads the flags that a finding prints: `--grid int8 --fold-bn` gives two keywords."""
    keywords: Keywords = {}
    words = iter(shlex.split(flags))
    for flag in words:
        key = flag.removeprefix("--").replace("-", "_")
        annotation = Config.model_fields[key].annotation if key in Config.model_fields else None
        if annotation is bool:
            keywords[key] = True
        elif get_origin(annotation) is dict:
            name, _, text = next(words).partition("=")
            keywords.setdefault(key, {})[name] = text
        elif get_origin(annotation) is list:
            items = next(words).split(",")
            keywords[key] = items if get_args(annotation) == (str,) else list(map(_number, items))
        else:
            keywords[key] = _number(next(words))
    return {key: value for key, value in keywords.items() if key not in left_out}


def keywords_text(keywords: Keywords) -> str:
    """Writes keywords as a call has them."""
    return ", ".join(f"{key}={value!r}" for key, value in keywords.items())


def in_keywords(message: str) -> str:
    """Rewords the flags in a message: `--mode train` becomes `mode='train'`."""

    def as_keyword(match: re.Match[str]) -> str:
        key, next_word = match[1].replace("-", "_"), match[2]
        if key not in (*Config.model_fields, *_STUDY_OPTIONS):
            return match[0]
        annotation = Config.model_fields[key].annotation if key in Config.model_fields else None
        if next_word and (next_word in get_args(annotation) or next_word.isdecimal()):
            return f"{key}={_number(next_word)!r}"
        keyword = f"{key}=True" if annotation is bool else f"`{key}`"
        return f"{keyword} {next_word}" if next_word else keyword

    return _FLAG.sub(as_keyword, message)


def _number(text: str) -> object:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text
