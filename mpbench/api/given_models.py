"""Reads `models=`, when it holds objects or labels."""

from collections.abc import Iterator, Mapping

from torch import nn

from mpbench.errors import InputError
from mpbench.models.base import Model
from mpbench.models.contents import contents_of
from mpbench.models.objects import GivenFactory, GivenModule
from mpbench.models.registry import find_models
from mpbench.suite.key_types import as_list
from mpbench.suite.plan import Labels


def labelled_models(models: object) -> Labels:
    """Finds or copies each model. One with no label is named after its class or its function.

    Raises:
        InputError: Something is no model, or one named model has two labels.
    """
    labels: Labels = {}
    for label, model in _with_labels(models):
        architectures = _architectures(label, model)
        for architecture in architectures:
            if architecture in labels:
                raise InputError(f"models has {architecture} twice")
            labels[architecture] = label if len(architectures) == 1 else str(architecture)
    if not labels:
        raise InputError("models is empty")
    return labels


def _with_labels(models: object) -> Iterator[tuple[str, object]]:
    if isinstance(models, Mapping):
        for label, model in models.items():
            if not (isinstance(label, str) and label.strip()):
                raise InputError(f"a model's label is some text, and not {label!r}")
            yield label, model
        return
    listed: list[object] = []
    for model in models if isinstance(models, list | tuple) else [models]:
        listed += as_list(model) if isinstance(model, str) else [model]
    names = [_name_of(model) for model in listed]
    for index, (name, model) in enumerate(zip(names, listed, strict=True)):
        number = names[: index + 1].count(name)
        yield f"{name}-{number}" if names.count(name) > 1 else name, model


def _name_of(model: object) -> str:
    if isinstance(model, str):
        return model
    if isinstance(model, nn.Module):
        return type(GivenModule.unwrapped(model)).__name__
    return getattr(getattr(model, "func", model), "__name__", type(model).__name__)


def _architectures(label: str, model: object) -> list[Model]:
    if isinstance(model, str):
        return find_models(model)
    if isinstance(model, nn.Module):
        return [GivenModule.of(label, model)]
    if callable(model):
        return [GivenFactory(label, model, contents_of(model))]
    raise InputError(
        f"the model {label!r} is a {type(model).__name__}; give a name, a torch.nn.Module, or a "
        "function that builds one"
    )
