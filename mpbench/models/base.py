"""What every library of models offers: names, preprocessing, and ways to build a network."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import timm
from torch import nn

from mpbench.data.inputs import Preprocessing
from mpbench.errors import InputError, first_line


@dataclass(frozen=True)
class Model(ABC):
    """A named architecture, such as `resnet18`. Each library has a subclass.

    It holds no weights. The `nn.Module` that it builds is called a network.
    """

    name: str  # within its library

    prefix = ""  # selects the library in `--models`, as "timm:" does
    # Heads that never reach the logits, so that a checkpoint may have them or not.
    auxiliary_layers: ClassVar[tuple[str, ...]] = ()
    task: ClassVar[str | None] = None  # the one task that its models serve, if they serve no other

    def __str__(self) -> str:
        return self.prefix + self.name

    @classmethod
    @abstractmethod
    def names(cls) -> list[str]:
        """Lists the library's architectures."""

    @classmethod
    def has(cls, name: str) -> bool:
        """Tells whether the library can build a model of this name."""
        return name in cls.names()

    @property
    def library_version(self) -> str:
        """Text that changes when the library's code does, so that older results are not reused."""
        return ""

    @property
    def pretrained_classes(self) -> list[str]:
        """The class of each pretrained output, as `n01440764`. Empty if there are no weights."""
        return []

    @property
    def preprocessing(self) -> Preprocessing:
        """What the model expects of photographs."""
        return Preprocessing()

    @property
    def needs_colour(self) -> bool:
        """Whether grey images are repeated to three channels for the model."""
        return True

    @property
    def default_size(self) -> tuple[int, ...] | None:
        """The height and width that the architecture was made for, if it has any."""
        return self.preprocessing.input_size[1:]

    @abstractmethod
    def create(self, input_size: tuple[int, ...], classes: int) -> nn.Module:
        """Builds the network with fresh weights, for images of (channels, height, width)."""

    def as_trained(self, recorded_name: str) -> "Model":
        """Gives the variant of this model that a weights file names, or else this model."""
        return self

    def pretrained(self, input_size: tuple[int, ...] | None = None) -> nn.Module:
        """Builds the network with its published weights, which it downloads if it must.

        Raises:
            InputError: There are no such weights, or they cannot be fetched.
        """
        try:
            return self._download(input_size or self.preprocessing.input_size)
        except Exception as error:  # each hub and HTTP library has its own
            raise InputError(f"cannot fetch the weights of {self} ({first_line(error)})") from error

    def _download(self, input_size: tuple[int, ...]) -> nn.Module:
        raise InputError("it has none")


@cache
def synsets(subset: str) -> list[str]:
    """Lists the WordNet ids of an ImageNet subset, such as `imagenet-1k`, in output order."""
    return timm.data.ImageNetInfo(subset).label_names()
