"""Hugging Face's DETR as a detector for mpbench. It needs `pip install transformers`.

In this folder:

    mpbench run --task detection --models detr:resnet50 --pretrained --data COCO --grid e5m10,int8
"""

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import normalize, resize
from transformers import DetrForObjectDetection

MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]


class Detr(nn.Module):
    """Takes images from 0 to 1, and gives a dict of boxes, scores and labels for each."""

    def __init__(self, name: str) -> None:
        super().__init__()
        # Kernels from the Hub would replace layers with code that mpbench cannot convert.
        self.detr = DetrForObjectDetection.from_pretrained(name, use_kernels=False)

    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        """Gives all 100 of DETR's detections, with boxes in the pixels of `images`."""
        resized = resize(images, [800], max_size=1333)
        outputs = self.detr(pixel_values=normalize(resized, MEAN, STD))
        scores, labels = outputs.logits.softmax(2)[..., :-1].max(2)  # the last class is "none"
        height, width = images.shape[2:]
        size = torch.tensor([width, height, width, height], device=images.device)
        boxes = box_convert(outputs.pred_boxes, "cxcywh", "xyxy") * size
        return [
            {"boxes": boxes[index], "scores": scores[index], "labels": labels[index]}
            for index in range(len(images))
        ]


def resnet50() -> nn.Module:
    """Builds DETR with its weights for COCO, whose labels are COCO's category ids."""
    return Detr("facebook/detr-resnet-50")
