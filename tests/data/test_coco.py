"""COCO's JSON as labelling tools lay it out, and as people get it wrong."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from detectors import write_scenes
from PIL import Image
from torchvision.tv_tensors import BoundingBoxes

from mpbench.data.box_sets import load_box_data
from mpbench.data.dataset import ReadyInput
from mpbench.data.given_boxes import data_with_boxes
from mpbench.data.given_targets import Examples
from mpbench.errors import InputError

FILE = Path("set/annotations/instances_val.json")


@pytest.fixture
def coco(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_scenes("set/val", FILE, range(6))


@pytest.mark.parametrize(
    ("images", "annotations"),
    [
        ("{}2017", "annotations/instances_{}2017.json"),
        ("images/{}2017", "annotations/instances_{}2017.json"),
        ("{}", "{}/_annotations.coco.json"),
        ("{}/data", "{}/labels.json"),
        ("{}", "{}.json"),
    ],
)
def test_layouts_with_splits_give_the_same_data(coco, images, annotations):
    for split, numbers in {"val": range(6), "train": range(0, 40, 10)}.items():
        write_scenes(f"other/{images}".format(split), f"other/{annotations}".format(split), numbers)
    Path(f"other/{annotations}".format("val")).with_name("captions_val.json").write_text(
        FILE.read_text()
    )
    for name in ("other", f"other/{annotations}".format("val")):
        data = load_box_data(name)
        assert data.test.fingerprint == load_box_data("set").test.fingerprint
        assert (data.name, len(data.train)) == ("other", 4)


@pytest.mark.parametrize(
    ("images", "annotations"),
    [("images", "result.json"), (".", "a.json"), ("images/default", "annotations/default.json")],
)
def test_layouts_with_one_file_give_the_same_data(coco, images, annotations):
    write_scenes(f"other/{images}", f"other/{annotations}", range(6))
    Path("other/classes.json").write_text('["red"]')
    data = load_box_data("other")
    assert data.test.fingerprint == load_box_data("set").test.fingerprint
    assert data.train is None
    assert data.classes[:3] == ("unused 0", "unused 1", "red")


@pytest.mark.parametrize("folder", ["", "val\\", "C:\\labelling\\", "/upload/1/"])
def test_a_file_as_tools_save_it_gives_the_same_data(coco, folder):
    clean = load_box_data("set").test.fingerprint
    for image in coco["images"]:
        image["file_name"] = folder + image["file_name"]
    for item in coco["annotations"]:
        item |= {"iscrowd": None, "image_id": str(item["image_id"]), "segmentation": []}
    coco["images"].reverse()
    FILE.write_text(json.dumps(coco, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert load_box_data("set").test.fingerprint == clean


def _as_corners(coco):
    for item in coco["annotations"]:
        left, top, width, height = item["bbox"]
        item["bbox"] = [left, top, left + width, top + height]


def _as_shares(coco):
    for item in coco["annotations"]:
        item["bbox"] = [value / 32 for value in item["bbox"]]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (_as_corners, "left, top, right and bottom"),
        (_as_shares, "between 0 and 1"),
        (lambda coco: coco["annotations"][1].pop("bbox"), "annotations.1.bbox"),
        (lambda coco: coco["annotations"][1].update(bbox=[1, 1, -2, 2]), "annotations.1.bbox.2"),
        (lambda coco: coco["annotations"][1].update(image_id=99), "image_id 99"),
        (lambda coco: coco["annotations"][1].update(category_id=3), "category_id 3"),
        (lambda coco: coco["annotations"].clear(), "no objects"),
        (lambda coco: coco["images"][1].update(id=0), "two images with the id 0"),
        (lambda coco: coco["images"][1].update(file_name="0.png"), "one file for several"),
        (lambda coco: coco["images"][1].update(file_name="gone.png"), "1 of the 6 images"),
        (
            lambda coco: Image.new("RGB", (5, 7)).save("set/val/1.png"),
            "24x24 pixels, and it is 5x7",
        ),
        (lambda coco: FILE.with_name("more_val.json").write_text(json.dumps(coco)), "give one"),
    ],
)
def test_a_spoilt_data_set_is_refused_by_cause(coco, spoil, cause):
    spoil(coco)
    FILE.write_text(json.dumps(coco))
    with pytest.raises(InputError, match=cause):
        load_box_data("set")


def test_a_folder_with_no_boxes_is_refused(coco):
    with pytest.raises(InputError, match="has no boxes"):
        load_box_data("set/val")


class Blank(ReadyInput):
    digest = b""

    def load(self):
        return torch.zeros(3, 20, 30)


def given(*targets):
    examples = Examples(np.array([Blank() for _ in targets], object), targets)
    return data_with_boxes("mine", examples, None, ()).test.annotations


def test_a_datasets_targets_are_read_in_each_of_torchvisions_conventions():
    typed = BoundingBoxes([[2, 3, 10, 5]], format="XYWH", canvas_size=(20, 30))
    *same, empty, wrapped_empty = given(
        {"boxes": torch.tensor([[2, 3, 12, 8]]), "labels": torch.tensor([4])},
        {"boxes": typed, "labels": [4]},
        [{"bbox": [2, 3, 10, 5], "category_id": 4}],
        [],
        {"image_id": 7},
    )
    assert [boxes.objects.tolist() for boxes in same] == [[[2, 3, 12, 8, 0, 4]]] * 3
    assert empty.objects.shape == wrapped_empty.objects.shape == (0, 6)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (3, "not a dict of boxes"),
        ({"boxes": [[2, 3, 12, 8]]}, "four numbers"),
        ({"boxes": [[12, 3, 2, 8]], "labels": [1]}, "not left, top"),
        ({"boxes": [[2, 3, 12, 8]], "labels": [-1]}, "no class's number"),
    ],
)
def test_a_datasets_bad_target_is_refused_by_cause(target, cause):
    with pytest.raises(InputError, match=cause):
        given(target)
