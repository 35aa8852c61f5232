"""Fits a model to a data set: its inputs, its outputs, and where its weights come from."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from mpbench.errors import InputError, first_line
from mpbench.suite.entries import Entry, entries_of
from mpbench.suite.keys import Config
from mpbench.suite.records import key_of
from mpbench.train.loop import logits_of
from mpbench.zoo.data import Data
from mpbench.zoo.inputs import Preprocessing, own_preprocessing
from mpbench.zoo.models import FactoryModel, Model, source_digest, synsets
from mpbench.zoo.weights import State, Weights, misfit, read_weights, weights_digest


@dataclass(frozen=True)
class Subject:
    label: str  # as the user typed it
    model: Model
    config: Config  # with the model's overrides
    # "features" is pretrained weights under a fresh classifier. "untrained" ones stay fresh.
    weights: Literal["pretrained", "checkpoint", "features", "fresh", "untrained"]
    preprocessing: Preprocessing
    classes: int
    outputs: list[int]  # the model's output for each class of the data
    state: State | None = None

    @cached_property
    def entries(self) -> list[Entry]:
        return entries_of(self.config)

    @property
    def needs_training(self) -> bool:
        return self.weights in ("features", "fresh")

    @property
    def has_cheap_digest(self) -> bool:
        built = isinstance(self.model, FactoryModel) or self.weights in ("pretrained", "features")
        return not built or "digest" in vars(self)

    @cached_property
    def digest(self) -> str:
        """Of the weights that no seed decides. A user's code has no version, so it counts too."""
        if not isinstance(self.model, FactoryModel):
            fetched = self.weights in ("pretrained", "features")
            return weights_digest(self.create(0).state_dict() if fetched else self.state or {})
        network = self.create(0)
        with torch.no_grad():
            answers = logits_of(network, self.example(2))
        modules = {base.__module__ for m in network.modules() for base in type(m).__mro__}
        # Rounded, so that the last bits, which differ from one machine to the next, do not count.
        sources, answers = sorted(map(source_digest, modules)), answers.to(torch.bfloat16)
        return key_of({"own": [weights_digest(network.state_dict()), answers.tolist(), sources]})

    def create(self, seed: int) -> nn.Module:
        """The model with its own weights; fresh ones come from `seed`."""
        size, state = self.preprocessing.input_size, self.state or {}
        torch.manual_seed(seed)
        if self.weights == "pretrained" and not isinstance(self.model, FactoryModel):
            network = self.model.pretrained(size)
        else:
            network = self.skeleton()
        own = network.state_dict()
        if self.weights == "features":
            known = self.model.pretrained(size).state_dict().items()
            state = {name: t for name, t in known if name in own and t.shape == own[name].shape}
        network.load_state_dict(own | state)
        self.try_out(network)
        return network

    def skeleton(self) -> nn.Module:
        """The model's layers, with nothing downloaded."""
        size = self.preprocessing.input_size
        if isinstance(self.model, FactoryModel):
            return self.model.create(size, self.classes, self.config.pretrained)
        try:
            return self.model.create(size, self.classes)
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise self._size_error(error) from None

    def example(self, samples: int = 1) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randn(samples, *self.preprocessing.input_size, generator=generator)

    def try_out(self, network: nn.Module) -> None:
        try:
            with torch.no_grad():
                shape = tuple(logits_of(network.cpu().eval(), self.example()).shape)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise self._size_error(error) from None
        if shape != (1, self.classes):
            raise InputError(
                f"{self.label} gives outputs of shape {shape[1:]} where {self.classes} classes are "
                "expected; if they are the right ones, give --num-classes and --class-map"
            )

    def _size_error(self, error: Exception) -> InputError:
        size = "x".join(map(str, self.preprocessing.input_size))
        return InputError(
            f"{self.label} cannot take {size} images ({first_line(error)}); "
            "--img-size and --in-chans set another size"
        )


def plan_subject(label: str, model: Model, data: Data, config: Config) -> Subject:
    """Fetches no weights, and trains none."""
    own = _for_the_data(label, model, data, config)
    if data.synthetic:
        return _for_timing(own, config)
    if config.checkpoint:
        weights = read_weights(Path(config.checkpoint).expanduser(), config.use_ema)
        return _from_checkpoint(own, data, weights)
    if config.pretrained and isinstance(model, FactoryModel):
        return replace(_imagenet_first(own, data)[0], weights="pretrained")
    known = model.pretrained_classes
    if config.pretrained and not known:
        raise InputError(f"{label} has no pretrained weights")
    preprocessing = _resized(model.preprocessing, config)
    outputs = _outputs(data, known, config)
    if outputs and (config.mode == "eval" or config.pretrained):
        return Subject(label, model, config, "pretrained", preprocessing, len(known), outputs)
    if data.train is None:
        raise InputError(_why_untrained(label, model, data, config))
    return (
        replace(own, weights="features", preprocessing=preprocessing) if config.pretrained else own
    )


def _for_timing(own: Subject, config: Config) -> Subject:
    """The model in its own size. Only zeros make its weights matter, so random ones will do."""
    classes = config.num_classes or len(own.model.pretrained_classes) or own.classes
    own = replace(own, preprocessing=_resized(own.model.preprocessing, config), classes=classes)
    if not config.checkpoint:
        return replace(own, weights="pretrained" if config.pretrained else "untrained")
    weights = read_weights(Path(config.checkpoint).expanduser(), config.use_ema)
    if weights.preprocessing and weights.classes:
        own = replace(
            own, preprocessing=_resized(weights.preprocessing, config), classes=len(weights.classes)
        )
    if cause := misfit(own.skeleton(), weights.state):
        raise InputError(f"the checkpoint does not fit {own.label}: {cause}")
    return replace(own, weights="checkpoint", state=weights.state, outputs=[0] * len(own.outputs))


def _why_untrained(label: str, model: Model, data: Data, config: Config) -> str:
    known, lacking = model.pretrained_classes, f"and {data.name} has no train/ split to train on"
    if not known:
        own = ", or --pretrained if it loads its own" * isinstance(model, FactoryModel)
        return f"{label} has no pretrained weights, {lacking}; give --checkpoint{own}"
    if config.num_classes not in (None, len(known)):
        return f"{label}'s weights have {len(known)} classes, not {config.num_classes}, {lacking}"
    stranger = next(name for name in data.classes if name not in known)
    remedy = "name the classes by ImageNet synset, or give --class-map or --checkpoint"
    if all(map(str.isdecimal, data.classes)):
        remedy = f"if the labels are the numbers of its outputs, give --num-classes {len(known)}"
    return f"{label}'s weights have no class {stranger!r}, {lacking}; {remedy}"


def _outputs(data: Data, known: list[str], config: Config) -> list[int] | None:
    """Where the data's classes are among a model's, if they all are."""
    if config.num_classes not in (None, len(known)):
        return None
    place = {name: index for index, name in enumerate(known)}
    if data.mapped and (len(data.classes) == len(known) or config.num_classes):
        place = {name: index for index, name in enumerate(data.classes[: len(known)])}
    elif config.num_classes and data.train is None:
        place |= {str(index): index for index in range(len(known))}
    return [place[name] for name in data.classes] if place.keys() >= set(data.classes) else None


def _resized(preprocessing: Preprocessing, config: Config) -> Preprocessing:
    channels, *sides = config.input_size or preprocessing.input_size
    sides = [config.img_size] * 2 if config.img_size else sides
    found = preprocessing.with_channels(config.in_chans or channels)
    channels = found.input_size[0]
    for flag, values in (("--mean", config.mean), ("--std", config.std)):
        if len(values) not in (0, 1, channels):
            raise InputError(f"{flag} has {len(values)} values for {channels} channel(s)")
    mean, std = (tuple(v * (channels // len(v))) if v else None for v in (config.mean, config.std))
    return replace(
        found,
        input_size=(channels, *sides),
        mean=mean or found.mean,
        std=std or found.std,
        crop_pct=config.crop_pct or found.crop_pct,
    )


def _for_the_data(label: str, model: Model, data: Data, config: Config) -> Subject:
    preprocessing = own_preprocessing(data, model.needs_colour) or model.preprocessing
    outputs = list(map(int, data.classes) if data.numbered else range(len(data.classes)))
    count = max(outputs) + 1
    if (config.num_classes or count) < count:
        raise InputError(f"--num-classes is {config.num_classes}, and {data.name} has {count}")
    sized, classes = _resized(preprocessing, config), config.num_classes or count
    return Subject(label, model, config, "fresh", sized, classes, outputs)


def _imagenet_first(own: Subject, data: Data) -> list[Subject]:
    """What weights from elsewhere may have outputs for: ImageNet's classes, or the data's own."""
    imagenet = own.model.pretrained_classes or synsets("imagenet-1k")
    outputs = _outputs(data, imagenet, own.config)
    if not outputs:
        return [own]
    preprocessing = _resized(own.model.preprocessing, own.config)
    return [replace(own, preprocessing=preprocessing, classes=len(imagenet), outputs=outputs), own]


def _from_checkpoint(own: Subject, data: Data, weights: Weights) -> Subject:
    choices = _imagenet_first(own, data)
    if weights.preprocessing and weights.classes:
        outputs = _outputs(
            data, weights.classes, own.config.model_copy(update={"num_classes": None})
        )
        if not outputs:
            stranger = next(name for name in data.classes if name not in weights.classes)
            raise InputError(f"the checkpoint has no class {stranger!r}, which {data.name} has")
        sized, classes = _resized(weights.preprocessing, own.config), len(weights.classes)
        choices = [replace(own, preprocessing=sized, classes=classes, outputs=outputs)]
    for choice in choices:
        if not (cause := misfit(choice.skeleton(), weights.state)):
            if choice is own:
                _check_class_order(data)
            return replace(choice, weights="checkpoint", state=weights.state)
    hint = f"; with no --class-map, labels up to {own.classes - 1} mean {own.classes} outputs"
    raise InputError(
        f"the checkpoint does not fit {own.label} on {data.name}: {cause}{hint * data.numbered}"
    )


def _check_class_order(data: Data) -> None:
    """torchvision numbers class folders in plain order, and timm with numbers read as numbers."""

    def as_timm(name: str) -> list[str | int]:
        return [int(s) if s.isdecimal() else s for s in re.split(r"(\d+)", name.lower())]

    if not data.mapped and list(data.classes) != sorted(data.classes, key=as_timm):
        raise InputError(
            f"timm and torchvision put the classes of {data.name} in different orders; "
            "give --class-map, with the order that the checkpoint was trained in"
        )
