"""Users' own models, which a function or a class of theirs builds."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable

import torch
from torch import nn

from mpbench.attributes import attribute_of
from mpbench.conversion.convert import precisions_in
from mpbench.data.inputs import Preprocessing
from mpbench.errors import InputError, first_line, nearest
from mpbench.models.base import Model
from mpbench.models.references import source_digest
from mpbench.quant import Quantizer


class FactoryModel(Model):
    """A model that is named `package.module:factory`.

    The factory gets those of timm's arguments that it names: `num_classes`, `in_chans`,
    `img_size` and `pretrained`. Their defaults say what the model usually takes.
    """

    @classmethod
    def names(cls) -> list[str]:
        """Lists nothing, as factories are known only once the user names them."""
        return []

    @property
    def library_version(self) -> str:
        """A hash of the factory's file."""
        return source_digest(self.name.partition(":")[0])

    @property
    def preprocessing(self) -> Preprocessing:
        """ImageNet's preprocessing, at the factory's default size and channels."""
        channels = 1 if self._defaults.get("in_chans") == 1 else 3
        height, width = self.default_size or (224, 224)
        return Preprocessing((3, height, width)).with_channels(channels)

    @property
    def needs_colour(self) -> bool:
        """Whether the factory has no `in_chans`, or has 3 as its default."""
        return self._defaults.get("in_chans", 3) == 3

    @property
    def default_size(self) -> tuple[int, ...] | None:
        """The default of the factory's `img_size`, if it has one."""
        size = self._defaults.get("img_size")
        if isinstance(size, int):
            return (size, size)
        if isinstance(size, tuple | list) and len(size) == 2:
            return tuple(size)
        return None

    @property
    def factory(self) -> Callable[..., object]:
        """The user's function or class, imported from the working folder if it is not installed.

        Raises:
            InputError: The module cannot be imported, or has no such name.
        """
        module_name, _, attribute = self.name.partition(":")
        if os.getcwd() not in sys.path:  # last, so that it hides no installed package
            sys.path.append(os.getcwd())
        try:
            module = importlib.import_module(module_name)
        except Exception as error:  # the user's module may raise anything
            hint = nearest(f"{module_name}:", ["timm:", "torchvision:"], cutoff=0.7)
            raise InputError(f"cannot import {module_name!r} ({first_line(error)}){hint}") from None
        return attribute_of(module, attribute)

    def create(
        self, input_size: tuple[int, ...], classes: int, pretrained: bool = False
    ) -> nn.Module:
        """Calls the factory.

        Raises:
            InputError: It fails, or gives something other than a plain PyTorch model.
        """
        channels, *sides = input_size  # a Dataset's inputs may have any number of sides
        offered = {
            "num_classes": classes,
            "in_chans": channels,
            "img_size": sides[0] if len(set(sides)) == 1 else tuple(sides),
            "pretrained": pretrained,
        }
        factory = self.factory
        try:
            named = inspect.signature(factory).parameters
            network = factory(**{name: value for name, value in offered.items() if name in named})
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"{self} failed ({first_line(error)})") from error
        if not isinstance(network, nn.Module):
            raise InputError(f"{self} returned {type(network).__name__}, not a torch.nn.Module")
        check_not_simulated(str(self), network)
        self._shape_lazy_layers(network, input_size)
        return network

    @property
    def _defaults(self) -> dict[str, object]:
        parameters = inspect.signature(self.factory).parameters
        return {name: parameter.default for name, parameter in parameters.items()}

    def _shape_lazy_layers(self, network: nn.Module, input_size: tuple[int, ...]) -> None:
        """Runs a model once if it has lazy layers, which get their shapes from a first call."""
        if not any(map(nn.parameter.is_lazy, [*network.parameters(), *network.buffers()])):
            return
        modes = {module: module.training for module in network.modules()}
        try:
            with torch.no_grad():
                network.eval()(torch.zeros(1, *input_size))
        except Exception as error:  # the user's code may raise anything
            size = "x".join(map(str, input_size))
            raise InputError(f"{self} cannot take {size} images ({first_line(error)})") from error
        for module, training in modes.items():
            module.training = training
        for name, value in network.state_dict(keep_vars=True).items():
            if nn.parameter.is_lazy(value):
                raise InputError(f"{self} never runs its lazy {name!r}, so that has no shape")


def check_not_simulated(name: str, network: nn.Module) -> None:
    """Refuses a model that has been converted, or that has quantizers of its own."""
    has_quantizers = any(isinstance(module, Quantizer) for module in network.modules())
    if precisions_in(network) or has_quantizers:
        raise InputError(
            f"{name} has simulated layers of its own, so there would be no float32 baseline; "
            "give a suite PyTorch's plain layers, or train this one with mpbench.utils.trainer"
        )
