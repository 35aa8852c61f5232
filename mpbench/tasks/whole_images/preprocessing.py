"""Chooses the size, mean and deviation of whole images, which are never cropped."""

from collections import Counter
from dataclasses import replace

import torch

from mpbench.data.dataset import Data, Split
from mpbench.data.inputs import STORED_SIZE, Inputs, Preprocessing, profile_of
from mpbench.errors import InputError
from mpbench.models.base import Model
from mpbench.models.factories import FactoryModel
from mpbench.models.preprocessing import with_flags
from mpbench.models.settings import ModelSettings

SQUASH = "squash"  # timm's name for resizing to `input_size`, whatever the proportions

_COMPARED_SAMPLES = 16


def as_stored(model: Model, data: Data, base: Preprocessing) -> Preprocessing:
    """Gives `base` for images at their stored size, or at the size that a factory names."""
    if isinstance(model, FactoryModel) and model.default_size and not data.test.is_ready:
        size, crop_mode = model.default_size, SQUASH
    else:
        size, crop_mode = usual_size(data.train or data.test), STORED_SIZE
    return replace(base, input_size=(base.input_size[0], *size), crop_pct=1.0, crop_mode=crop_mode)


def for_channels(model: Model, data: Data, base: Preprocessing) -> Preprocessing:
    """Gives `base` in grey, if the images are grey and the model takes that."""
    return base.with_channels(3 if model.needs_colour else profile_of(data).channels)


def usual_size(split: Split) -> tuple[int, ...]:
    """Gives the commonest height and width among a few images. A tie goes to the middle size."""
    sample = split.sample(_COMPARED_SAMPLES, seed=0)
    inputs = Inputs(sample, Preprocessing(crop_mode=STORED_SIZE), torch.empty(len(sample), 0))
    images = inputs.images(torch.arange(len(sample)))
    sizes = sorted((tuple(image.shape[1:]) for image in images), key=lambda s: (s[0] * s[1], s))
    counts = Counter(sizes)
    return max([sizes[len(sizes) // 2], *sizes], key=counts.__getitem__)


def settled(preprocessing: Preprocessing, settings: ModelSettings, data: Data) -> Preprocessing:
    """Applies the user's flags. Inputs that are ready keep their channels, size and values.

    Raises:
        InputError: A crop is asked for, or ready inputs are not images.
    """
    if settings.crop_pct not in (None, 1):
        raise InputError("masks and boxes are scored on whole images, so leave --crop-pct out")
    if data.test.is_ready:
        given = profile_of(data).preprocessing
        assert given is not None
        if len(given.input_size) != 3:
            raise InputError(f"an image is [channel, height, width], and not {given.input_size}")
        return replace(given, crop_mode=STORED_SIZE)
    flagged = with_flags(preprocessing, settings)
    if settings.img_size or settings.input_size:
        return replace(flagged, crop_mode=SQUASH)
    return flagged
