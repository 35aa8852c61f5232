"""Scenes of coloured squares with their boxes, and a small detector that finds them."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

CELL = 8
CATEGORIES = {2: "red", 5: "green", 7: "blue"}


def scene(number):
    """Gives an image and its objects, as a bbox and a category id each."""
    generator = np.random.default_rng(number)
    rows, columns = 3, 3 + number % 3 // 2
    pixels = generator.integers(90, size=(rows * CELL, columns * CELL, 3), dtype="u1")
    objects = []
    for cell in generator.permutation(rows * columns)[: number % 4 + 1]:
        top, left = (CELL * int(place) for place in divmod(cell, columns))
        channel = generator.integers(3)
        pixels[top : top + CELL, left : left + CELL, channel] += generator.integers(
            10, 160, dtype="u1"
        )
        objects.append(
            ([left, top, CELL, int(generator.integers(6, 10)) + 0.1], [*CATEGORIES][channel])
        )
    return Image.fromarray(pixels), objects


def write_scenes(images, annotations, numbers=range(16)):
    """Writes images and COCO's JSON, and returns the JSON's contents."""
    categories = [{"id": number, "name": name} for number, name in CATEGORIES.items()]
    coco = {"images": [], "annotations": [], "categories": categories}
    for folder in (Path(images), Path(annotations).parent):
        folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        image, objects = scene(number)
        image.save(Path(images, f"{number}.png"))
        size = {"width": image.width, "height": image.height}
        coco["images"].append({"id": number, "file_name": f"{number}.png", **size})
        for bbox, category in objects:
            item = {"image_id": number, "category_id": category, "bbox": bbox, "iscrowd": 0}
            coco["annotations"].append({"id": len(coco["annotations"]) + 1, "area": 1, **item})
    Path(annotations).write_text(json.dumps(coco))
    return coco


class Squares(nn.Module):
    """Scores each cell by how far one colour stands above the others."""

    labels = tuple(CATEGORIES)

    def __init__(self):
        super().__init__()
        self.colours = nn.Conv2d(3, 3, CELL, stride=CELL, bias=False)
        self.head = nn.Conv2d(3, 3, 1, bias=False)
        self.colours.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, CELL, CELL) / CELL**2
        self.head.weight.data = (1.5 * torch.eye(3) - 0.5)[..., None, None]

    def forward(self, images):
        scores, channels = self.head(self.colours(images)).max(1)
        detections = []
        for image_scores, image_channels in zip(scores, channels, strict=True):
            kept = ~(image_scores < 0.03)
            corners = CELL * kept.nonzero().flip(1).float()
            labels = torch.tensor(self.labels, device=images.device)[image_channels[kept]]
            boxes = torch.cat([corners, corners + CELL], 1)
            detections.append({"boxes": boxes, "scores": image_scores[kept], "labels": labels})
        return detections


class CountingFromZero(Squares):
    labels = (0, 1, 2)


class InShares(Squares):
    def forward(self, images):
        return [{**found, "boxes": found["boxes"] / 32} for found in super().forward(images)]
