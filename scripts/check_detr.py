"""Scores DETR by its own pipeline and pycocotools, to compare with a suite's float32 row.

python scripts/check_detr.py annotations/instances_val2017.json val2017
"""

import sys
from pathlib import Path

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert
from transformers import AutoImageProcessor, DetrForObjectDetection

NAME = "facebook/detr-resnet-50"


@torch.no_grad()
def main(annotations: str, images: str) -> None:
    """Prints pycocotools' summary."""
    processor = AutoImageProcessor.from_pretrained(NAME)
    model = DetrForObjectDetection.from_pretrained(NAME).eval()
    truth = COCO(annotations)
    results = []
    for image_id, item in truth.imgs.items():
        image = Image.open(Path(images, item["file_name"])).convert("RGB")
        outputs = model(**processor(images=image, return_tensors="pt"))
        sizes = [(image.height, image.width)]
        (found,) = processor.post_process_object_detection(outputs, 0.0, sizes)
        boxes = box_convert(found["boxes"], "xyxy", "xywh").tolist()
        scores, labels = found["scores"].tolist(), found["labels"].tolist()
        for box, score, label in zip(boxes, scores, labels, strict=True):
            results.append(
                {"image_id": image_id, "bbox": box, "score": score, "category_id": label}
            )
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    print(f"mAP {100 * evaluation.stats[0]:.2f}, mAP50 {100 * evaluation.stats[1]:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
