"""Models that a Python program hands over as objects: a module, or a function that builds one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

import timm
import torch
from torch import nn

from mpbench.conversion.copies import copy_of
from mpbench.conversion.subclass import check_routable
from mpbench.data.inputs import Preprocessing
from mpbench.errors import InputError, first_line
from mpbench.models.contents import Contents, contents_of
from mpbench.models.factories import FactoryModel, check_not_simulated
from mpbench.models.outputs import main_output


@dataclass(frozen=True)
class GivenFactory(FactoryModel):
    """A function or a class that builds a model, and is called as `package.module:factory` is."""

    build: Callable[..., object] = field(compare=False)
    contents: Contents = field(compare=False)

    @property
    def library_version(self) -> str:
        """A hash of its code and of all that the code reaches."""
        return self.contents.digest

    @property
    def factory(self) -> Callable[..., object]:
        """The user's function or class."""
        return self.build

    def create(
        self, input_size: tuple[int, ...], classes: int, pretrained: bool = False
    ) -> nn.Module:
        """Calls the factory, and copies the result, which may be a model that the user keeps."""
        return copy_of(super().create(input_size, classes, pretrained)).cpu()


@dataclass(frozen=True)
class GivenModule(FactoryModel):
    """A module whose weights are taken as trained. It holds a copy, on the CPU and in float32."""

    network: nn.Module = field(compare=False)
    contents: Contents = field(compare=False)

    @classmethod
    def of(cls, name: str, module: nn.Module) -> "GivenModule":
        """Copies a module as it is now.

        Raises:
            InputError: It cannot be copied or converted, or is converted already.
        """
        module = cls.unwrapped(module)
        _check_module(name, module)
        try:
            network = copy_of(module).cpu().float().eval()
        except Exception as error:  # the user's attributes may raise anything
            raise InputError(f"{name} cannot be copied ({first_line(error)})") from error
        # A copy's constructors never run, so they may name the layers that they were built from.
        reached = contents_of(network, with_constructors=False).reached
        originals = chain(module.modules(), module.parameters(), module.buffers())
        if any(id(original) in reached for original in originals):
            raise InputError(
                f"a hook or a method of {name} refers to the model itself, or to a part of it, by "
                "a global or a closure, so a copy would run the original's layers; reach them "
                "through self, or remove the hook"
            )
        return cls(name, network, contents_of(network))

    @classmethod
    def unwrapped(cls, module: nn.Module) -> nn.Module:
        """Takes off what `torch.compile` and PyTorch's parallel wrappers put around a model."""
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            return cls.unwrapped(module.module)
        children = dict(module.named_children())
        return cls.unwrapped(children["_orig_mod"]) if list(children) == ["_orig_mod"] else module

    @property
    def library_version(self) -> str:
        """A hash of its weights, its attributes and its code."""
        return self.contents.digest

    @property
    def factory(self) -> Callable[..., object]:
        """A function that makes another copy."""
        return lambda: copy_of(self.network)

    @property
    def preprocessing(self) -> Preprocessing:
        """What timm records in its models, or else ImageNet's at the first layer's channels."""
        preprocessing = Preprocessing()
        if getattr(self.network, "pretrained_cfg", None):
            recorded = timm.data.resolve_model_data_config(self.network)
            preprocessing = Preprocessing(**{name: recorded[name] for name in vars(preprocessing)})
        return preprocessing.with_channels(3 if self.needs_colour else 1)

    def output_shape(self, input_size: tuple[int, ...]) -> tuple[int, ...]:
        """Runs a copy on one input, and gives the shape of that sample's output.

        Raises:
            InputError: It cannot take such an input.
        """
        try:
            with torch.no_grad():
                return tuple(
                    main_output(copy_of(self.network), torch.zeros(1, *input_size)).shape[1:]
                )
        except InputError as error:
            raise InputError(f"in {self}, {error}") from None
        except Exception as error:  # the user's code may raise anything
            raise InputError(
                f"{self} cannot take inputs of shape {input_size} ({first_line(error)})"
            ) from error

    @property
    def needs_colour(self) -> bool:
        """Whether its first convolution takes three channels."""
        convolutions = (layer for layer in self.network.modules() if isinstance(layer, nn.Conv2d))
        return getattr(next(convolutions, None), "in_channels", None) == 3


def _check_module(name: str, module: nn.Module) -> None:
    check_not_simulated(name, module)
    try:
        for layer_name, layer in module.named_modules():
            check_routable(layer_name, layer)
    except InputError as error:
        raise InputError(f"in {name}, {error}") from None
    if any(tensor.device == torch.device("meta") for tensor in module.parameters()):
        raise InputError(f"{name} is on the meta device, so it has no weights")
