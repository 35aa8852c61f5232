"""Fits a model to a data set: its inputs, its outputs, and where its weights come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from mpbench.errors import InputError, first_line
from mpbench.quant.rules import Rules, layers_with_weights
from mpbench.suite.config import Config
from mpbench.train.loop import logits_of
from mpbench.zoo.data import Data
from mpbench.zoo.inputs import Preprocessing, own_preprocessing
from mpbench.zoo.models import Model, find_models, synsets
from mpbench.zoo.weights import State, misfit, read_weights

MAX_CELLS = 100_000


@dataclass(frozen=True)
class Subject:
    label: str  # as the user typed it
    model: Model
    weights: Literal["pretrained", "checkpoint", "fresh"]
    preprocessing: Preprocessing
    classes: int
    outputs: list[int]  # the model's output for each class of the data
    state: State | None = None

    def create(self, seed: int) -> nn.Module:
        """The model with its own weights; fresh ones come from `seed`."""
        if self.weights == "pretrained":
            return self.model.pretrained()
        torch.manual_seed(seed)
        try:
            network = self.skeleton()
            with torch.no_grad():
                logits_of(network.eval(), torch.zeros(1, *self.preprocessing.input_size))
        except (RuntimeError, AssertionError, ValueError) as error:
            size = "x".join(map(str, self.preprocessing.input_size))
            raise InputError(
                f"{self.label} cannot take {size} images ({first_line(error)})"
            ) from None
        if self.state is not None:
            network.load_state_dict(network.state_dict() | self.state)
        return network

    def skeleton(self) -> nn.Module:
        return self.model.create(self.preprocessing.input_size, self.classes)


def plan_subjects(config: Config, named: dict[str, Model], data: Data) -> list[Subject]:
    """Raises for all that can be known to be wrong before any weights are fetched or trained."""
    if config.mode == "train" and data.train is None:
        raise InputError(f"--mode train needs a training split, and {data.name} has no train/")
    checkpoint = read_weights(Path(config.checkpoint).expanduser()) if config.checkpoint else None
    subjects = [
        _from_checkpoint(label, model, data, *checkpoint)
        if checkpoint
        else _plan(label, model, data, config)
        for label, model in named.items()
    ]
    if config.layer:
        rules = Rules.parse("fp32", None, config.layer)
        for subject in subjects:
            network = subject.skeleton()
            try:
                rules.assign(network, layers_with_weights(network))
            except InputError as error:
                raise InputError(f"in {subject.label}, {error}") from None
    return subjects


def name_models(config: Config) -> dict[str, Model]:
    """The suite's models by label, which is the name as typed unless that was a wildcard."""
    labels: dict[Model, str] = {}
    for text in config.models:
        for model in find_models(text):
            labels.setdefault(model, text if text.lower() == model.name else str(model))
    if len(labels) * len(config.grid) > MAX_CELLS:
        raise InputError(f"the suite has more than {MAX_CELLS} cells")
    return {label: model for model, label in labels.items()}


def _outputs(data: Data, model_classes: list[str]) -> list[int] | None:
    """Where the data's classes are among the model's, if they all are."""
    place = {name: index for index, name in enumerate(model_classes)}
    return [place[name] for name in data.classes] if place.keys() >= set(data.classes) else None


def _for_the_data(label: str, model: Model, data: Data) -> Subject:
    preprocessing = own_preprocessing(data, model.needs_colour) or model.preprocessing
    count = len(data.classes)
    return Subject(label, model, "fresh", preprocessing, count, list(range(count)))


def _plan(label: str, model: Model, data: Data, config: Config) -> Subject:
    known = model.pretrained_classes
    if config.mode == "eval" and (outputs := _outputs(data, known)):
        return Subject(label, model, "pretrained", model.preprocessing, len(known), outputs)
    if data.train is None:
        stranger = next(name for name in data.classes if name not in known)
        cause = f"weights with no class {stranger!r}" if known else "no pretrained weights"
        raise InputError(
            f"{label} has {cause}, and {data.name} has no train/ split to train on; "
            "give --checkpoint, or name the class folders by ImageNet synset for a pretrained model"
        )
    return _for_the_data(label, model, data)


def _from_checkpoint(
    label: str, model: Model, data: Data, state: State, saved: Preprocessing | None
) -> Subject:
    """The checkpoint has an output for each class of the data, or for each of ImageNet's."""
    own = _for_the_data(label, model, data)
    if saved and not data.test.in_files and saved.input_size != own.preprocessing.input_size:
        raise InputError(f"the checkpoint was trained on images of another size than {data.name}'s")
    choices = [(own.preprocessing, own.classes, own.outputs)]
    imagenet = model.pretrained_classes or synsets("imagenet-1k")
    if outputs := _outputs(data, imagenet):
        choices.insert(0, (model.preprocessing, len(imagenet), outputs))
    for preprocessing, classes, outputs in choices:
        subject = Subject(
            label, model, "checkpoint", saved or preprocessing, classes, outputs, state
        )
        if not (cause := misfit(subject.skeleton(), state)):
            return subject
    raise InputError(f"the checkpoint does not fit {label} on {data.name}: {cause}")
