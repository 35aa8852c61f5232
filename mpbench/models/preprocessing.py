"""Chooses the size, crop, mean and deviation of a model's images."""

import math
from dataclasses import replace

from mpbench.data.dataset import Data
from mpbench.data.inputs import Preprocessing, per_channel, profile_of
from mpbench.errors import InputError
from mpbench.models.base import Model
from mpbench.models.factories import FactoryModel
from mpbench.models.objects import GivenModule
from mpbench.models.recorded import Recorded
from mpbench.models.settings import ModelSettings
from mpbench.models.small import OwnModel


def of_architecture(model: Model, data: Data) -> Preprocessing:
    """Gives the preprocessing of the model's published weights, with no crop for small arrays."""
    return model.preprocessing if data.test.in_files else model.preprocessing.plainly_resized()


def for_data(model: Model, data: Data) -> Preprocessing:
    """Gives the data's own size and channels, as far as it has them and the model takes them."""
    profile = profile_of(data)
    preprocessing = profile.preprocessing or model.preprocessing
    return preprocessing.with_channels(3 if model.needs_colour else profile.channels)


def for_request(model: Model, data: Data, settings: ModelSettings) -> Preprocessing:
    """Gives the data's own preprocessing under the user's flags.

    Weights that come with the user's model get one mean and deviation, however images are stored.
    Only a factory on IDX and CIFAR files keeps the measured ones, as its stored results have them.
    """
    preprocessing = for_data(model, data)
    has_weights = (
        isinstance(model, FactoryModel) and settings.pretrained and not settings.checkpoint
    )
    is_idx_or_cifar = not (data.test.in_files or data.in_npz)
    keeps_measured = is_idx_or_cifar and not isinstance(model, GivenModule)
    if has_weights and not keeps_measured and not data.test.is_ready:
        published = model.preprocessing if model.needs_colour else Preprocessing()
        published = published.with_channels(preprocessing.input_size[0])
        preprocessing = replace(preprocessing, mean=published.mean, std=published.std)
    return with_flags(preprocessing, settings)


def for_checkpoint(
    model: Model, data: Data, settings: ModelSettings, recorded: Recorded, for_imagenet: bool
) -> list[Preprocessing]:
    """Lists the preprocessings to try for a checkpoint that mpbench did not write.

    They differ only in their channels. The user's flags come first, then what the checkpoint
    records, and then the architecture's defaults. A model that takes the images at their stored
    size gets them uncropped. `for_imagenet` says that the checkpoint is taken to have ImageNet's
    outputs.
    """
    size = _size_by_flag(settings) or recorded.size
    guess = of_architecture(model, data) if for_imagenet else _likeliest(model, data, size)
    preprocessing = recorded.applied_to(guess)
    if settings.in_chans or settings.input_size:
        return [with_flags(preprocessing, settings)]
    channel_counts = list(dict.fromkeys([preprocessing.input_size[0], 3, 1]))
    statistics_given = max(len(settings.mean), len(settings.std))
    if statistics_given > 1 and statistics_given in channel_counts:  # one for each channel
        channel_counts = [statistics_given]
    return [with_flags(preprocessing.with_channels(count), settings) for count in channel_counts]


def _likeliest(model: Model, data: Data, known_size: tuple[int, ...] | None) -> Preprocessing:
    """Guesses a checkpoint's preprocessing, from the size of the data's images."""
    as_stored = for_data(model, data)
    if isinstance(model, OwnModel | FactoryModel):  # which have no published preprocessing
        return as_stored
    published = of_architecture(model, data)
    stored_size = as_stored.input_size[1:]
    size = known_size or stored_size
    if size == model.default_size or size != stored_size:
        return published
    if data.test.in_files:
        return replace(published, input_size=(published.input_size[0], *size)).plainly_resized()
    return as_stored


def check_size_is_known(
    model: Model, data: Data, settings: ModelSettings, recorded: Recorded
) -> None:
    """Raises InputError if it is unclear at what image size a checkpoint was trained."""
    if _size_by_flag(settings):
        return
    data_size = for_data(model, data).input_size[1:]
    pixel_count = math.prod(data_size)
    if recorded.settings.input_size in (pixel_count, 3 * pixel_count):
        raise InputError(
            f"the checkpoint's input_size of {recorded.settings.input_size} could be a side or "
            "the count of an image's values; give --img-size, with the size of its training"
        )
    if recorded.size or model.default_size is None:
        return
    if data_size != model.default_size:
        stored, default = ("x".join(map(str, size)) for size in (data_size, model.default_size))
        raise InputError(
            f"the checkpoint records no input size, and the images of {data.name} are {stored} "
            f"where {model} usually takes {default}; give --img-size, with the size of its training"
        )


def with_flags(preprocessing: Preprocessing, settings: ModelSettings) -> Preprocessing:
    """Overrides a preprocessing with the size, channels, statistics and crop that the user set.

    Raises:
        InputError: `--mean` or `--std` does not have one value, or one for each channel.
    """
    channels = settings.in_chans or (settings.input_size or preprocessing.input_size)[0]
    preprocessing = preprocessing.with_channels(channels)
    return replace(
        preprocessing,
        input_size=(channels, *(_size_by_flag(settings) or preprocessing.input_size[1:])),
        mean=per_channel("--mean", settings.mean, channels) or preprocessing.mean,
        std=per_channel("--std", settings.std, channels) or preprocessing.std,
        crop_pct=settings.crop_pct or preprocessing.crop_pct,
    )


def _size_by_flag(settings: ModelSettings) -> tuple[int, ...] | None:
    if settings.img_size:
        return (settings.img_size, settings.img_size)
    return settings.input_size[1:] if settings.input_size else None
