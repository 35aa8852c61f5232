"""Tiny segmentation data, in which a pixel's colour gives its class away, and models for it."""

import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

CLASSES = ("dark", "red", "blue")
COLOURS = np.array([[40, 40, 40], [220, 40, 40], [40, 60, 220]])
MIXED_SIZES = ((16, 24), (20, 17), (16, 24), (16, 24))


def scene(name, size=(16, 24)):
    """Gives a noisy image of patches, and its mask, whose top row is void."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    patches = generator.permutation(np.arange(6, dtype="u1") % 3).reshape(2, 3)
    mask = np.array(Image.fromarray(patches).resize(size[::-1], Image.Resampling.NEAREST))
    image = (COLOURS[mask] + generator.normal(0, 50, (*size, 3))).clip(0, 255).astype("u1")
    mask[0] = 255
    return image, mask


def save(pixels, path, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)


def write_scenes(
    folder,
    images="images/{split}/{name}.png",
    masks="masks/{split}/{name}.png",
    counts=(("train", 4), ("val", 3)),
    sizes=((16, 24),),
    classes=CLASSES,
    save_mask=save,
):
    """Writes a data set. `images` and `masks` are patterns for the files' paths."""
    for split, count in counts:
        for number in range(count):
            name = f"{split[0]}{number:02}"
            image, mask = scene(name, sizes[number % len(sizes)])
            save(image, Path(folder, images.format(split=split, name=name)))
            save_mask(mask, Path(folder, masks.format(split=split, name=name)))
    if classes:
        Path(folder, "classes.txt").write_text("\n".join(classes))
    return Path(folder)


class ByColour(nn.Module):
    """Segments scenes with no training, at half their resolution, and returns a dict."""

    def __init__(self, order):
        super().__init__()
        self.blur = nn.Conv2d(3, 3, 2, stride=2, bias=False)
        self.head = nn.Conv2d(3, len(order), 1)
        weights = torch.tensor([[-0.6, 0.1, -0.5], [1.1, -0.3, -0.4], [-0.4, 0.2, 0.9]])
        self.blur.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, 2, 2) / 4
        self.head.weight.data = weights[list(order), :, None, None]
        self.head.bias.data = torch.tensor([-0.9, -0.2, 0.0])[list(order)]

    def forward(self, images):
        return {"aux": images, "out": self.head(self.blur(images))}


def by_colour():
    return ByColour((0, 1, 2))


def by_colour_in_another_order():
    return ByColour((2, 0, 1))


def trainable(num_classes):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, num_classes, 1)
    return nn.Sequential(*layers)


def one_logit():
    return trainable(1)


def classifier():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
