"""Finds the models that a name or a wildcard means, among all the libraries."""

import re
from fnmatch import fnmatchcase

from mpbench.errors import InputError, nearest
from mpbench.models.base import Model
from mpbench.models.factories import FactoryModel
from mpbench.models.small import OwnModel
from mpbench.models.small_segmenter import OwnSegmenter
from mpbench.models.timm_models import TimmModel
from mpbench.models.torchvision_models import TorchvisionModel
from mpbench.models.torchvision_tasks import TorchvisionDetector, TorchvisionSegmenter

# A name with no prefix means the model of the first library that has it.
LIBRARIES: tuple[type[Model], ...] = (
    *(OwnModel, OwnSegmenter, TimmModel),
    *(TorchvisionModel, TorchvisionSegmenter, TorchvisionDetector),
)

_FACTORY_NAME = re.compile(r"\w[\w.]*:[\w.]+")


def find_models(text: str, task: str | None = None) -> list[Model]:
    """Gives the models that one entry of `--models` names.

    A wildcard means the models that are made for `task` if it matches any, or else the classifiers
    if it matches any.

    Raises:
        InputError: It names none.
    """
    libraries, name = _split_prefix(text)
    has_prefix = libraries is not LIBRARIES
    if not has_prefix and _FACTORY_NAME.fullmatch(text):
        if not callable(FactoryModel(text).factory):
            raise InputError(f"{text} is not a function or a class")
        return [FactoryModel(text)]
    if is_wildcard(name):
        matching = list_models(text)
        for_task = [model for model in matching if model.task == task]
        models = for_task or [model for model in matching if not model.task] or matching
    else:
        models = [library(name) for library in libraries if library.has(name)][:1]
    if not models:
        raise InputError(f"there is no model {text!r}{nearest_model(text)}")
    return models


def list_models(pattern: str = "*") -> list[Model]:
    """Lists the models that a wildcard matches.

    A pattern with a dot, such as `resnet18.*`, matches timm's names with the tags of their weights.
    """
    libraries, wildcard = _split_prefix(pattern)
    models = []
    for library in libraries:
        if library is TimmModel and "." in wildcard:
            names = sorted(TimmModel.names_with_tags())
        else:
            names = library.names()
        models += [library(name) for name in names if fnmatchcase(name, wildcard)]
    return models


def is_wildcard(text: str) -> bool:
    """Tells whether a name has any of the shell's wildcards in it."""
    return any(sign in text for sign in "*?[")


def nearest_model(text: str) -> str:
    """Gives a clause for an error message, which suggests the model that `text` may mean."""
    models = list_models("timm:*.*" if "." in text else "*")
    return nearest(text.lower(), (str(model) if ":" in text else model.name for model in models))


def _split_prefix(text: str) -> tuple[tuple[type[Model], ...], str]:
    """Gives the libraries that a name may be in, and the name without its prefix."""
    text = text.lower()
    for library in LIBRARIES:
        if library.prefix and text.startswith(library.prefix):
            sharing = tuple(other for other in LIBRARIES if other.prefix == library.prefix)
            return sharing, text.removeprefix(library.prefix)
    return LIBRARIES, text
