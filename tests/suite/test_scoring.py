"""Which samples a score rests on, and the net under misread labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Residual

import mpbench
from mpbench.data.sources import load_data
from mpbench.models.small import mlp
from mpbench.models.weights import read_weights
from mpbench.suite import cells
from mpbench.suite.store import Store
from mpbench.transforms import calibration
from mpbench.transforms.calibration import calibrate

LABELS = Path("val/t10k-labels-idx1-ubyte")


@pytest.fixture
def checkpoint(run, small_data):
    """Trained weights, and in val/ the test split alone."""
    run("--grid=fp32", "--out=trained", "--batch-size=16")
    shutil.copytree(small_data, "val", ignore=shutil.ignore_patterns("train-*"))
    return next(Path("trained/weights").iterdir())


@pytest.fixture
def calibrations(monkeypatch):
    """Gets the pixels of each calibration, as a set of images."""
    seen = []

    def watch(model, batches, *arguments):
        seen.append({bytes(image.numpy()) for codes, _ in batches for image in codes.codes})
        return calibrate(model, batches, *arguments)

    monkeypatch.setattr(calibration, "calibrate", watch)
    return seen


def test_each_half_is_scored_with_the_other_halfs_scales(run, results, checkpoint, calibrations):
    run("--grid=int3", "--checkpoint", checkpoint, data="val")
    assert results()[1]["calibration"] == "mse on 50 samples of the other half"
    assert results()[1]["samples"] == "100"

    weights = read_weights(checkpoint)
    test = load_data("val").test
    model = mlp((1, 28, 28), 10)
    model.load_state_dict(weights.state)
    (mean,) = weights.preprocessing.mean
    (std,) = weights.preprocessing.std
    images = (torch.tensor(test.images) / 255 - mean) / std
    expected = np.full(100, -2)
    for seen in calibrations:
        half = np.array([image.tobytes() in seen for image in test.images])
        calibrated = calibrate(mpbench.convert(model, "int3"), [images[half]], "mse")
        expected[~half] = calibrated(images[~half]).argmax(1).numpy()
    store = Store(Path("mpbench-runs/default"))
    record = store.read_record(store.read_cells()[1].key)
    assert record.scores["prediction"].tolist() == expected.tolist()
    assert float(results()[1]["top1"]) == np.count_nonzero(expected == test.labels)


@pytest.mark.parametrize(
    ("limit", "source"), [(40, "60 held-out samples"), (98, "49 samples of the other half")]
)
def test_samples_past_the_limit_calibrate_if_there_are_enough(
    limit, source, run, results, checkpoint
):
    run("--grid=int8", "--checkpoint", checkpoint, f"--limit={limit}", data="val")
    assert results()[1]["calibration"] == f"mse on {source}"


def test_a_mean_image_never_holds_the_sample_that_it_centres(run, checkpoint, monkeypatch):
    overlaps = []
    evaluate = cells._evaluate

    def watch(group, model, entry, scoring_set, *settings):
        overlap = np.intersect1d(scoring_set.calibration.places, scoring_set.scored.places)
        overlaps.append(overlap.size)
        return evaluate(group, model, entry, scoring_set, *settings)

    monkeypatch.setattr(cells, "_evaluate", watch)
    run("--grid=fp16", "--checkpoint", checkpoint, "--data-dtype=int8", "--mean-image", data="val")
    assert overlaps == [0] * 4


def shift_the_labels():
    header = LABELS.read_bytes()[:8]
    labels = LABELS.read_bytes()[8:]
    LABELS.write_bytes(header + bytes((label + 1) % 10 for label in labels))


@pytest.mark.parametrize("limit", [100, 2])
def test_weights_that_only_guess_stop_their_grid(limit, run, results, checkpoint):
    flags = ["--grid=fp16", "--checkpoint", checkpoint, f"--limit={limit}"]
    run(*flags, data="val")
    shift_the_labels()
    assert "no better than chance" in run(*flags, data="val", status=1).out
    assert [row["status"] for row in results()] == ["failed", "failed"]
    assert [row["top1"] for row in results()] == ["", ""]
    assert "may count from 1" in results()[0]["error"]
    run(*flags, "--allow-chance", data="val")
    run(*flags, data="val", status=1)


def test_an_export_of_weights_that_only_guess_is_refused(cli, checkpoint):
    shift_the_labels()
    flags = ["--models=mlp", "--data=val", "--grid=int8", "--checkpoint", checkpoint]
    assert "no better than chance" in cli("export", *flags, status=2).err


def test_a_copy_of_a_scored_image_never_calibrates(run, small_data, calibrations):
    shutil.copytree(small_data, "data")
    scored = load_data("data").test.images[0].tobytes()
    training = Path("data/train-images-idx3-ubyte")
    contents = training.read_bytes()
    training.write_bytes(contents[:16] + scored + contents[16 + len(scored) :])
    run("--grid=int8", "--calibration-samples=320", data="data")
    (seen,) = calibrations
    assert len(seen) == 319
    assert scored not in seen


class Unfoldable(Residual):
    def __init__(self, num_classes=10):
        super().__init__(num_classes)
        self.block.append(torch.nn.BatchNorm2d(8))


def test_the_table_names_what_was_not_folded(run, results):
    flags = ["--grid=fp16", "--fold-bn", "--pretrained", "--allow-chance"]
    assert "fp16 (not folded: block.3)" in run(*flags, models="test_scoring:Unfoldable").out
    assert [row["notes"] for row in results()] == ["", "not folded: block.3"]


def test_a_constant_answer_is_no_better_than_chance_on_unbalanced_classes(run, checkpoint):
    header = LABELS.read_bytes()[:8]
    LABELS.write_bytes(header + bytes([3] * 82 + [5] * 18))
    state = read_weights(checkpoint).state
    state["fc3.bias"] = 1e6 * (torch.arange(10) == 3)
    torch.save(state, "constant.pt")
    printed = run("--grid=fp16", "--checkpoint=constant.pt", data="val", status=1).out
    assert "gets 82 of 100 samples right" in printed
