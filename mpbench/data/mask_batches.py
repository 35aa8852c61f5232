"""Training batches of images with masks, which are cropped and flipped together."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from mpbench.data.batches import Samples, Shuffled, crop_margin
from mpbench.data.inputs import Inputs
from mpbench.data.masks import VOID, MaskTargets


class ShuffledWithMasks(Shuffled):
    """Gives each image and its mask in the model's `input_size`.

    An image has the scale that it is evaluated at. If it then has another size, it is cropped or
    padded at a random place. Padding is black, and void in the mask.
    """

    def _augmented(
        self, inputs: Samples, indices: Tensor, generator: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        size = self._coding.preprocessing.input_size[1:]
        margin = crop_margin(size) if "crop" in self._augment else 0
        images, masks = [], []
        for index, image in zip(indices, inputs.images(indices), strict=True):
            mask = _resized(inputs.targets_at(index[None]), image.shape[1:])
            padding = _random_window(image.shape[1:], size, margin, generator)
            image, mask = pad(image, padding), pad(mask, padding, value=VOID)
            if "flip" in self._augment and generator.random() < 0.5:
                image, mask = image.flip(-1), mask.flip(-1)
            images.append(image)
            masks.append(mask)
        return torch.stack(images), torch.cat(masks)


def shuffling_for(inputs: Inputs) -> type[Shuffled]:
    """Gives the kind of training batches that suits some samples' targets."""
    return ShuffledWithMasks if isinstance(inputs.targets, MaskTargets) else Shuffled


def _resized(masks: Tensor, size: torch.Size) -> Tensor:
    if masks.shape[1:] == size:
        return masks
    return interpolate(masks[None].float(), size, mode="nearest-exact")[0].long()


def _random_window(
    stored: tuple[int, ...], wanted: tuple[int, ...], margin: int, generator: np.random.Generator
) -> list[int]:
    """Gives the padding that takes an image to the wanted size. A negative amount crops."""
    padding = []
    for side, wanted_side in zip(reversed(stored), reversed(wanted), strict=True):
        lacking = wanted_side - side
        reach = min(margin, min(side, wanted_side) - 1)  # so that some of the image stays
        before = int(generator.integers(min(lacking, 0) - reach, max(lacking, 0) + reach + 1))
        padding += [before, lacking - before]
    return padding
