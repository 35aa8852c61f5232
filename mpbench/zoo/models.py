"""The model registry: our own models, timm's and torchvision's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import timm
import torchvision
from torch import nn

from mpbench.errors import InputError, first_line, nearest
from mpbench.zoo import small
from mpbench.zoo.inputs import Preprocessing

_WILDCARDS = frozenset("*?[")


@dataclass(frozen=True)
class Model(ABC):
    name: str  # within its library

    prefix = ""
    needs_colour = True

    def __str__(self) -> str:
        return self.prefix + self.name

    @classmethod
    @abstractmethod
    def names(cls) -> list[str]: ...

    @classmethod
    def has(cls, name: str) -> bool:
        return name in cls.names()

    @property
    def library_version(self) -> str:
        return ""

    @property
    def pretrained_classes(self) -> list[str]:
        """The synset of each output of the pretrained weights. Empty if there are none."""
        return []

    @property
    def preprocessing(self) -> Preprocessing:
        """What the model expects of photographs."""
        return Preprocessing()

    @abstractmethod
    def create(self, input_size: tuple[int, ...], classes: int) -> nn.Module:
        """The model with fresh weights."""

    def _download(self) -> nn.Module:
        raise NotImplementedError

    def pretrained(self) -> nn.Module:
        try:
            return self._download()
        except Exception as error:  # each hub and HTTP library has its own
            raise InputError(f"cannot fetch the weights of {self} ({first_line(error)})") from error


class OwnModel(Model):
    needs_colour = False

    @classmethod
    def names(cls) -> list[str]:
        return list(small.MODELS)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing((3, 32, 32))

    def create(self, input_size: tuple[int, ...], classes: int) -> nn.Module:
        return small.MODELS[self.name](input_size, classes)


class TimmModel(Model):
    prefix = "timm:"

    @classmethod
    def names(cls) -> list[str]:
        return timm.list_models()

    @classmethod
    def has(cls, name: str) -> bool:
        return name in _timm_names()

    @property
    def library_version(self) -> str:
        return timm.__version__

    @property
    def _config(self) -> dict[str, Any]:
        config = timm.get_pretrained_cfg(self.name)
        return config.to_dict() if config else {}

    @property
    def pretrained_classes(self) -> list[str]:
        config = self._config
        published = any(config.get(key) for key in ("hf_hub_id", "url", "file"))
        subset = timm.data.infer_imagenet_subset(config) if published else None
        return synsets(subset) if subset else []

    @property
    def preprocessing(self) -> Preprocessing:
        config = timm.data.resolve_data_config(pretrained_cfg=self._config or vars(Preprocessing()))
        return Preprocessing(**{field.name: config[field.name] for field in fields(Preprocessing)})

    def create(self, input_size: tuple[int, ...], classes: int) -> nn.Module:
        fixed = self._config.get("fixed_input_size") and input_size != self.preprocessing.input_size
        sized = {"img_size": input_size[1:]} if fixed else {}
        return timm.create_model(self.name, num_classes=classes, **sized)

    def _download(self) -> nn.Module:
        return timm.create_model(self.name, pretrained=True)


class TorchvisionModel(Model):
    prefix = "torchvision:"

    @classmethod
    def names(cls) -> list[str]:
        return torchvision.models.list_models(torchvision.models)

    @property
    def library_version(self) -> str:
        return torchvision.__version__

    @property
    def _weights(self) -> Any:
        return torchvision.models.get_model_weights(self.name).DEFAULT

    @property
    def pretrained_classes(self) -> list[str]:
        return synsets("imagenet-1k")

    @property
    def preprocessing(self) -> Preprocessing:
        preset = self._weights.transforms()
        (crop,), (resize,) = preset.crop_size, preset.resize_size
        # timm resizes to floor(crop / crop_pct), which must not fall just short of `resize`.
        return Preprocessing(
            (3, crop, crop),
            tuple(preset.mean),
            tuple(preset.std),
            preset.interpolation.value,
            crop / (resize + 0.01),
        )

    def create(self, input_size: tuple[int, ...], classes: int) -> nn.Module:
        # These two warn unless told how to initialise.
        options = {"init_weights": True} if self.name in ("googlenet", "inception_v3") else {}
        return torchvision.models.get_model(self.name, num_classes=classes, **options)

    def _download(self) -> nn.Module:
        return torchvision.models.get_model(self.name, weights=self._weights, progress=False)


LIBRARIES: tuple[type[Model], ...] = (OwnModel, TimmModel, TorchvisionModel)


@cache
def synsets(subset: str) -> list[str]:
    return timm.data.ImageNetInfo(subset).label_names()


@cache
def _timm_names() -> frozenset[str]:
    """Architectures, and each of them with every tag of its weights."""
    return frozenset([*timm.list_models(), *timm.list_models(include_tags=True)])


def list_models(pattern: str = "*") -> list[Model]:
    """The models that a wildcard matches. One with a dot in it selects among timm's weights."""
    libraries, bare = _split_prefix(pattern)
    return [
        library(name)
        for library in libraries
        for name in (
            sorted(_timm_names()) if library is TimmModel and "." in bare else library.names()
        )
        if fnmatchcase(name, bare)
    ]


def find_models(text: str) -> list[Model]:
    """The models that one entry of `--models` names."""
    libraries, bare = _split_prefix(text)
    if _WILDCARDS.isdisjoint(bare):
        found = [library(bare) for library in libraries if library.has(bare)][:1]
    else:
        found = list_models(text)
    if not found:
        raise InputError(f"there is no model {text!r}{nearest_model(text)}")
    return found


def nearest_model(text: str) -> str:
    models = [*list_models(), *(list_models("timm:*.*") if "." in text else [])]
    return nearest(text.lower(), (str(model) if ":" in text else model.name for model in models))


def _split_prefix(text: str) -> tuple[tuple[type[Model], ...], str]:
    text = text.lower()
    for library in LIBRARIES[1:]:
        if text.startswith(library.prefix):
            return (library,), text.removeprefix(library.prefix)
    return LIBRARIES, text
