"""Detection's figures against pycocotools' own, and suites of detectors."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from detectors import CATEGORIES, Squares, scene, write_scenes
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor

import mpbench
from mpbench.models.torchvision_tasks import TorchvisionDetector
from mpbench.tasks.base import joined_scores
from mpbench.tasks.detection.precision import AveragePrecision
from mpbench.tasks.detection.task import Detection
from mpbench.transforms.detections import detection_gap, padded_rows

SQUARES = "--task detection --models detectors:Squares --pretrained --data coco"


@pytest.fixture
def command(cli):
    """Runs a command line on the CPU, and gives all that it printed, with single spaces."""

    def command(line, status=0):
        printed = cli(*line.split(), "--device=cpu", status=status)
        return " ".join((printed.out + printed.err).split())

    return command


def results():
    return pd.read_csv("mpbench-runs/default/results.csv")


@pytest.fixture
def coco(cli):
    return write_scenes("coco/val2017", "coco/annotations/instances_val2017.json")


def official(dataset, results):
    """Gives mAP and mAP50 by pycocotools' usual steps."""
    truth = COCO()
    truth.dataset = {"info": {}, **dataset}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[:2]


def official_of_rows(detections, objects):
    def items(by_image, fifth_column):
        for image, rows in enumerate(by_image):
            for left, top, right, bottom, fifth, label in rows.tolist():
                bbox = [left, top, right - left, bottom - top]
                yield {
                    "image_id": image,
                    "category_id": int(label),
                    "bbox": bbox,
                    fifth_column: fifth,
                }

    annotations = [
        {"id": i + 1, "area": 1, **item} for i, item in enumerate(items(objects, "iscrowd"))
    ]
    images = [{"id": image} for image in range(len(objects))]
    dataset = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": i} for i in range(5)],
    }
    return official(dataset, list(items(detections, "score")))


def random_rows(seed, images=12):
    """Makes objects with crowds, and detections with repeats, wrong labels and many ties."""
    generator = np.random.default_rng(seed)
    detections, objects = [], []
    for image in range(images):
        count = generator.integers(7)
        near = generator.integers(40, size=(count, 2))
        boxes = np.hstack([near, near + generator.integers(8, 40, size=(count, 2))])
        rows = np.column_stack(
            [boxes, generator.random(count) < 0.2, generator.integers(4, size=count)]
        )
        found = rows.repeat(70 if image == 3 else generator.integers(4), axis=0).astype(float)
        found[:, :4] += generator.integers(-3, 4, size=(len(found), 4))
        found[:, 4] = generator.integers(1, 9, size=len(found)) / 8
        found[generator.random(len(found)) < 0.2, 5] = generator.integers(5)
        detections.append(torch.tensor(found).float())
        objects.append(torch.tensor(rows).double())
    return detections, objects


def scores_of(detections, objects):
    batches = [slice(0, 1), slice(1, 6), slice(6, None)]
    return joined_scores(
        [Detection().score(padded_rows(detections[at]), padded_rows(objects[at])) for at in batches]
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_metrics_are_those_of_pycocotools(seed):
    rows = random_rows(seed)
    figures = Detection().summarise(scores_of(*rows))
    assert [figures["map"], figures["map50"]] == pytest.approx(official_of_rows(*rows), abs=1e-9)
    assert 0 < figures["map"] < figures["map50"] < 100


@pytest.mark.parametrize("seed", range(4))
def test_a_redraw_scores_as_a_data_set_with_those_images_would(seed):
    detections, objects = random_rows(seed)
    for found in detections:  # since copies of an image would interleave their ties
        found[:, 4] = torch.rand(len(found))
    counts = np.random.default_rng(seed).multinomial(12, np.full(12, 1 / 12))
    drawn = np.arange(12).repeat(counts)
    expected = official_of_rows([detections[i] for i in drawn], [objects[i] for i in drawn])
    (precisions,) = AveragePrecision(scores_of(detections, objects)).of_draws(counts[None])
    assert [precisions.mean(), precisions[0]] == pytest.approx(expected, abs=1e-9)


def test_the_paired_test_tells_a_loss_from_none():
    detections, objects = random_rows(0, images=40)
    baseline = scores_of(detections, objects)
    same = Detection().compare(dict(baseline), baseline)
    assert same["p_value"] == same["map50_p_value"] == 1
    assert same["map_low"] < Detection().headline_of(baseline) < same["map_high"]
    blind = [found[found[:, 5] != 1] for found in detections]
    assert Detection().compare(scores_of(blind, objects), baseline)["p_value"] < 0.01


def test_a_detection_that_is_not_finite_finds_nothing_and_is_counted():
    objects = torch.tensor([[[0.0, 0, 9, 9, 0, 1]]] * 2).double()
    detections = torch.tensor([[[0.0, 0, 9, 9, 0.5, 1]], [[0.0, 0, 9, 9, torch.nan, 1]]])
    figures = Detection().summarise(Detection().score(detections, objects))
    assert figures == pytest.approx({"map": 5100 / 101, "map50": 5100 / 101, "nonfinite": 50})


def test_the_gap_between_detections_ignores_their_order():
    rows = random_rows(1)[0][3][None]
    assert detection_gap(rows.flip(1), rows) == 0
    nudge = torch.tensor([0.1, 0, 0.1, 0, 0, 0])
    assert 0 < detection_gap(rows + nudge, rows) < detection_gap(rows + 5 * nudge, rows)
    assert detection_gap(rows[:, :0], rows) == 1


def official_of_model(model, coco, size=None):
    results = []
    for number in range(16):
        image = scene(number)[0]
        shown = image.resize(size, resample=2) if size else image
        (found,) = model(to_tensor(shown)[None])
        scale = torch.tensor(image.size).double() / torch.tensor(shown.size)
        boxes = box_convert(found["boxes"] * scale.repeat(2), "xyxy", "xywh").tolist()
        for bbox, score, label in zip(
            boxes, found["scores"].tolist(), found["labels"].tolist(), strict=True
        ):
            results.append({"image_id": number, "category_id": label, "bbox": bbox, "score": score})
    return official(coco, results)


def test_a_suite_gives_each_format_the_figures_of_pycocotools(cli, command, coco):
    printed = command(f"run {SQUARES} --grid e5m10,e4m1")
    assert "mAP50" in printed
    rows = results().set_index("format")
    for name, model in {"fp32": Squares(), "e4m1": mpbench.convert(Squares(), "e4m1")}.items():
        assert [*rows.loc[name, ["map", "map50"]]] == [*official_of_model(model, coco).round(4)]
    assert rows["map_low"]["fp32"] < rows["map"]["fp32"] < rows["map_high"]["fp32"]
    assert rows["p_value"]["e4m1"] < 0.05 < rows["p_value"]["e5m10"]
    cli("report", "mpbench-runs/default", "--write=html")
    assert "mAP" in Path("mpbench-runs/default/report.html").read_text()


def test_boxes_follow_an_image_that_is_resized(command, coco):
    command(f"run {SQUARES} --grid e5m10 --input-size 3 24 32")
    assert results()["map"][0] == official_of_model(Squares(), coco, (32, 24))[0].round(4)


def test_rules_calibration_and_post_training_steps_serve_detectors(command, coco):
    command(f"run {SQUARES} --grid int8,w4a8+ptq --layer head=fp16")
    rows = results()
    assert (rows["mac_coverage"] == 100).all()
    assert rows["map_diff"].abs().max() < 10 < rows["map"].min()


def test_explain_search_and_export_serve_detectors(command, coco):
    printed = command(f"explain {SQUARES} --grid e4m1")
    assert "mAP" in printed
    assert "colours" in printed
    printed = command(f"search {SQUARES} --grid e4m1,e5m10")
    assert "mAP" in printed
    command(f"export {SQUARES} --grid int8 --out squares.safetensors")
    (found,) = mpbench.load("squares.safetensors", Squares())(to_tensor(scene(3)[0])[None])
    assert set(found["labels"].tolist()) == {label for _, label in scene(3)[1]}


def test_a_class_map_names_the_labels_of_a_model_that_counts_from_zero(command, coco):
    line = f"run {SQUARES} --grid e5m10".replace("Squares", "CountingFromZero")
    assert "--class-map" in command(line, status=1)
    Path("names.txt").write_text("\n".join(CATEGORIES.values()))
    command(f"{line} --class-map names.txt")
    assert results()["map"][0] == official_of_model(Squares(), coco)[0].round(4)


def test_a_model_whose_boxes_are_not_in_pixels_gets_no_figure(command, coco):
    line = f"run {SQUARES} --grid e5m10".replace("Squares", "InShares")
    assert "finds 0 of 40 objects" in command(line, status=1)


@pytest.mark.parametrize(
    ("fewest", "box", "label", "message"),
    [(5, [1.0, 1, 7, 7], 0, "mislabels"), (10, [0.1, 0.1, 0.9, 0.9], 1, "finds 0 of 10")],
)
def test_few_objects_stop_a_detector_that_fails_on_them_all(cli, fewest, box, label, message):
    class Constant(torch.nn.Module):
        def forward(self, images):
            found = {"boxes": [box], "labels": [label], "scores": [0.9]}
            return [{key: torch.tensor(value) for key, value in found.items()} for _ in images]

    target = {"boxes": torch.tensor([[1.0, 1, 7, 7]]), "labels": torch.tensor([1])}
    data = [(torch.rand(3, 8, 8), target) for _ in range(fewest)]
    keys = {"task": "detection", "grid": "fp32", "progress": False}
    assert message in mpbench.run(models=Constant(), data=data, **keys).error[0]
    assert mpbench.run(models=Constant(), data=data[1:], **keys)["map"][0] == 0


def test_a_changed_box_is_not_answered_from_an_older_record(command, coco):
    command(f"run {SQUARES} --grid e5m10")
    before = results()["map"][0]
    coco["annotations"][0]["bbox"][0] += 5
    Path("coco/annotations/instances_val2017.json").write_text(json.dumps(coco))
    command(f"run {SQUARES} --grid e5m10")
    assert results()["map"][0] != before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{SQUARES} --mode train", "evaluated, and not trained"),
        (SQUARES.replace("--pretrained", ""), "no weights without --pretrained"),
        (SQUARES.replace("detectors:Squares", "resnet18"), "is a classifier"),
        (SQUARES.replace("detectors:Squares", "torch.nn:Identity"), "needs a dict of boxes"),
        ("--models ssdlite320_mobilenet_v3_large --data coco", "have no class 'red'"),
        ("--models lenet5 --data coco", "--task detection"),
    ],
)
def test_what_does_not_fit_is_refused_by_cause(command, coco, flags, cause):
    assert cause in command(f"run {flags} --grid e5m10", status=2)


def _zoo(*names):
    return [pytest.param(name, marks=pytest.mark.zoo) for name in names]


@pytest.mark.parametrize(
    "name",
    [
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        *_zoo("maskrcnn_resnet50_fpn", "keypointrcnn_resnet50_fpn", "retinanet_resnet50_fpn_v2"),
        *_zoo("fcos_resnet50_fpn", "ssd300_vgg16", "ssdlite320_mobilenet_v3_large"),
    ],
)
def test_torchvisions_detectors_load_their_weights_and_are_simulated_whole(
    command, coco, name, monkeypatch, tmp_path
):
    """Its published weights cannot be fetched here, so random ones stand in its cache."""
    weights = torchvision.models.get_model_weights(name).DEFAULT
    network = TorchvisionDetector(name).create((3, 64, 64), len(weights.meta["categories"]))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), Path("hub/checkpoints", Path(weights.url).name))
    coco["categories"] = [{"id": 2, "name": "person"}]
    coco["annotations"] = [{**item, "category_id": 2} for item in coco["annotations"]]
    Path("coco/annotations/instances_val2017.json").write_text(json.dumps(coco))
    flags = "--data coco --grid bf16/fp32,int8 --limit 2 --calibration-samples 2 --allow-chance"
    size = "" if name.startswith("ssd") else "--img-size 64"
    command(f"run --models {name} {flags} {size}")
    rows = results()
    assert [*rows["status"]] == ["ok"] * 3
    assert [*rows["mac_coverage"]] == [100] * 3
    loaded = TorchvisionDetector(name).pretrained().state_dict()
    assert all(tensor.equal(loaded[key]) for key, tensor in network.state_dict().items())
