"""A model as a suite builds it for a data set: its input size, its outputs and its weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import torch
from torch import nn

from mpbench.conversion.adjustments import is_adjusted, match_model_to_state
from mpbench.conversion.convert import route_all
from mpbench.data.dataset import Data
from mpbench.data.inputs import Preprocessing
from mpbench.errors import InputError, first_line
from mpbench.files import Json
from mpbench.models.base import Model
from mpbench.models.behaviour import behaviour_digest, seeded
from mpbench.models.factories import FactoryModel
from mpbench.models.outputs import main_output
from mpbench.models.preprocessing import for_request, with_flags
from mpbench.models.settings import ModelRequest, ModelSettings
from mpbench.models.states import State, misfit, weights_digest, with_names_of
from mpbench.models.weights import digest_of, read_weights
from mpbench.transforms.fine_tuning import FineTuning

# "features": pretrained, but with a random last layer, and trained before evaluation.
# "fresh": random, and trained before evaluation.
# "untrained": random, and evaluated as they are.
WeightSource = Literal["pretrained", "checkpoint", "features", "fresh", "untrained"]


@dataclass(frozen=True)
class ModelUnderTest:
    """How to build one of a suite's models. A task may subclass it to say more of the outputs."""

    label: str  # as the user typed it
    architecture: Model
    settings: ModelSettings
    weights: WeightSource
    preprocessing: Preprocessing
    output_count: int
    state: State | None = None  # a checkpoint's
    fine_tuning: FineTuning | None = None  # what mpbench fine-tuned the checkpoint's weights with

    @property
    def needs_training(self) -> bool:
        """Whether some of its weights are still random, and must not be evaluated so."""
        return self.weights in ("features", "fresh")

    @property
    def has_trained_weights(self) -> bool:
        """Whether any of its weights have been trained."""
        return self.weights not in ("fresh", "untrained")

    @property
    def has_cheap_digest(self) -> bool:
        """Whether `digest` can be had without building the model."""
        is_cached = "digest" in vars(self)
        return is_cached or not self._digest_needs_network

    @cached_property
    def digest(self) -> str:
        """A hash that identifies the starting weights, and is the same for every seed.

        Random weights are left out, or drawn from seed 0. A user's factory can change in more than
        its weights, so its hash also covers what the model computes.
        """
        if not self._digest_needs_network:
            return digest_of(self.state or {}, self.fine_tuning)
        with torch.random.fork_rng(devices=[]), seeded(0):
            torch.default_generator.manual_seed(0)
            network = self._build()
            if isinstance(self.architecture, FactoryModel):
                digest = self._behaviour_digest(network)
                return digest_of({"": digest}, self.fine_tuning) if self.fine_tuning else digest
        return weights_digest(network.state_dict())

    def create(self, seed: int) -> nn.Module:
        """Builds the model on the CPU, in evaluation mode. Random weights come from `seed`."""
        torch.manual_seed(seed)
        with seeded(seed):  # Python's and NumPy's generators, which a factory may use too
            return self._build()

    def skeleton(self) -> nn.Module:
        """Builds the model's layers. Only a user's factory may fetch weights as it does so."""
        size = self.preprocessing.input_size
        if isinstance(self.architecture, FactoryModel):
            return self.architecture.create(size, self.output_count, self.settings.pretrained)
        try:
            return self.architecture.create(size, self.output_count)
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise self._size_error(error) from None

    def example(self, samples: int = 1) -> torch.Tensor:
        """Gives a batch of random images in the model's size, the same each time."""
        generator = torch.Generator().manual_seed(0)
        return torch.randn(samples, *self.preprocessing.input_size, generator=generator)

    def run_example_on_cpu(self, network: nn.Module) -> torch.Tensor:
        """Moves a network to the CPU and evaluation mode, and returns its output for one image.

        Raises:
            InputError: It cannot take such images.
        """
        try:
            with torch.no_grad():
                return main_output(network.cpu().eval(), self.example())
        except InputError as error:
            raise InputError(f"in {self.label}, {error}") from None
        except TypeError as error:
            raise InputError(
                f"{self.label} cannot be called with a batch of images alone "
                f"({first_line(error)}); wrap it in a module that can"
            ) from None
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            raise self._size_error(error) from None

    def output_names(self, data: Data) -> list[str]:
        """Names each output, for the files of weights and exports."""
        return [f"output {index}" for index in range(self.output_count)]

    def describe_outputs(self, data: Data) -> Json:
        """Gives all that decides what the outputs mean, for a record's key."""
        return self.output_names(data)

    def with_state(self, state: State) -> tuple[Self, str | None]:
        """Returns the model with a checkpoint's weights, and why they do not fit, or None.

        Auxiliary heads, such as Inception's, serve only in training. A checkpoint may lack them or
        have them in another size, and they then stay random.
        """
        network = self.skeleton()
        expected = network.state_dict()
        auxiliary = tuple(f"{layer}." for layer in self.architecture.auxiliary_layers)
        kept = {}
        for name, tensor in with_names_of(network, state).items():
            is_auxiliary = name.startswith(auxiliary)
            if not is_auxiliary or (name in expected and tensor.shape == expected[name].shape):
                kept[name] = tensor
        match_model_to_state(network, kept)
        optional = {name: tensor for name, tensor in expected.items() if name.startswith(auxiliary)}
        return replace(self, weights="checkpoint", state=kept), misfit(network, optional | kept)

    def _behaviour_digest(self, network: nn.Module) -> str:
        return behaviour_digest(network, self.example(2))

    @property
    def _digest_needs_network(self) -> bool:
        is_fetched = self.weights in ("pretrained", "features")
        return is_fetched or isinstance(self.architecture, FactoryModel)

    def _build(self) -> nn.Module:
        size = self.preprocessing.input_size
        if self.weights == "pretrained" and not isinstance(self.architecture, FactoryModel):
            network = self.architecture.pretrained(size)
        else:
            network = self.skeleton()
        initial = network.state_dict()
        state = self.state or {}
        if self.weights == "features":
            state = {
                name: tensor
                for name, tensor in self.architecture.pretrained(size).state_dict().items()
                if name in initial and tensor.shape == initial[name].shape
            }
        match_model_to_state(network, state)
        network.load_state_dict(initial | state)
        # Only a converted layer applies the gain or the bias that post-training steps gave it.
        for layer in filter(is_adjusted, network.modules()):
            route_all(layer, precisions={})
        self.run_example_on_cpu(network)
        return network

    def _size_error(self, error: Exception) -> InputError:
        size = "x".join(map(str, self.preprocessing.input_size))
        return InputError(
            f"{self.label} cannot take {size} images ({first_line(error)}); "
            "--img-size and --in-chans set another size"
        )


def with_plain_outputs(request: ModelRequest, data: Data, output_count: int) -> ModelUnderTest:
    """Sets up a model whose outputs have no class names to match, as for a regression.

    It starts from a checkpoint's weights if there is one. With `--pretrained`, a factory's model is
    used as it comes, and any other is fine-tuned under a new last layer. Otherwise it is trained.

    Raises:
        InputError: The checkpoint does not fit, or there are no weights and nothing to train on.
    """
    label, architecture, settings = request.label, request.architecture, request.settings
    preprocessing = for_request(architecture, data, settings)
    model = ModelUnderTest(label, architecture, settings, "fresh", preprocessing, output_count)
    if settings.checkpoint:
        weights = read_weights(Path(settings.checkpoint).expanduser(), settings.use_ema)
        if weights.preprocessing:
            model = replace(model, preprocessing=with_flags(weights.preprocessing, settings))
        model = replace(model, fine_tuning=weights.fine_tuning)
        model, cause = model.with_state(weights.state)
        if cause:
            raise InputError(f"the checkpoint does not fit {label}: {cause}")
        return model
    if settings.pretrained and isinstance(architecture, FactoryModel):
        return replace(model, weights="pretrained")
    if data.train is None:
        raise InputError(f"{data.name} has no train/ split to train {label} on; give --checkpoint")
    if settings.pretrained:
        preprocessing = with_flags(architecture.preprocessing, settings)
        return replace(model, weights="features", preprocessing=preprocessing)
    return model
