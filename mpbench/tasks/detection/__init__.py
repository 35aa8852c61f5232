"""Object detection, scored by COCO's mean average precision."""
