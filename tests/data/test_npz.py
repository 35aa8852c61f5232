"""Arrays in .npz files, as people save them."""

from pathlib import Path

import numpy as np
import pytest
from helpers import accuracy_figures

from mpbench.data import shards
from mpbench.data.calibration_sets import load_calibration_data
from mpbench.data.sources import load_data
from mpbench.errors import InputError

IMAGES, OTHERS = np.random.default_rng(0).integers(256, size=(2, 6, 3, 5, 7), dtype=np.uint8)
LAST = IMAGES.transpose(0, 2, 3, 1)
LABELS = np.array([2, 0, 1, 1, 0, 2])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shards, "cache_dir", lambda: tmp_path / ".cache")


def saved(*unnamed, **arrays):
    np.savez_compressed("data.npz", *unnamed, **arrays)
    return "data.npz"


@pytest.mark.parametrize(
    "keys",
    [
        "x_test y_test x_train y_train",
        "val_images val_labels train_images train_labels test_images test_labels",
        "testX testY trainX trainY",
        "X_valid Y_valid train_data train_targets",
    ],
)
def test_splits_by_their_keys(keys):
    arrays = [IMAGES, LABELS, OTHERS, LABELS, OTHERS, -LABELS]
    data = load_data(saved(**dict(zip(keys.split(), arrays, strict=False))))
    assert np.array_equal(data.test.images, IMAGES)
    assert np.array_equal(data.train.images, OTHERS)
    assert np.array_equal(load_calibration_data("data.npz").split.images, OTHERS)


@pytest.mark.parametrize(
    "images",
    [
        LAST,
        np.asfortranarray(LAST),
        IMAGES.astype(">i4"),
        IMAGES.astype(np.float32),
        LAST / 255,
        (LAST / 255).astype(np.float16),
    ],
)
def test_pixels_come_back_exactly(images):
    assert np.array_equal(load_data(saved(images=images, labels=LABELS)).test.images, IMAGES)


@pytest.mark.parametrize("images", [IMAGES[:, 0], IMAGES[:, :1], LAST[..., :1]])
def test_grey_images(images):
    assert np.array_equal(load_data(saved(images, LABELS)).test.images, IMAGES[:, :1])


@pytest.mark.parametrize(
    "labels",
    [LABELS[:, None], LABELS[None], np.eye(3)[LABELS], LABELS * 1.0, np.array(list("abc"))[LABELS]],
)
def test_labels_in_any_shape(labels):
    data = load_data(saved(x=IMAGES, y=labels))
    assert (data.test.labels.tolist(), len(data.classes)) == (LABELS.tolist(), 3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x": IMAGES / 127.5 - 1}, "black and white are unknown"),
        ({"x": IMAGES / 300}, "black and white are unknown"),
        ({"x": IMAGES * np.nan}, "black and white are unknown"),
        ({"x": IMAGES.astype(np.uint16) * 257}, "black and white are unknown"),
        ({"x": IMAGES.reshape(6, -1)}, r"the shape \(6, 105\)"),
        ({"x": IMAGES[..., :3]}, "channels are unclear"),
        ({"x": IMAGES[:5]}, "5 images in 'x', and 6 labels"),
        ({"x": IMAGES.astype(object)}, "pickled"),
        ({"y": LABELS.astype(object)}, "pickled"),
        ({"y": np.ones((6, 3))}, "not one-hot"),
        ({"y": LABELS - 1}, "whole numbers from 0"),
        ({"y": LABELS / 2}, "whole numbers from 0"),
        ({"images": IMAGES}, "both 'x' and 'images'"),
        ({"x_test": IMAGES}, "no labels for 'x_test'"),
    ],
)
def test_what_is_unclear_is_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        load_data(saved(**{"x": IMAGES, "y": LABELS} | changes))


def test_a_file_that_is_cut_short_is_refused():
    path = Path(saved(IMAGES, LABELS))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cut short"):
        load_data("data.npz")


def test_calibration_arrays_need_no_labels():
    assert np.array_equal(load_calibration_data(saved(LAST)).split.images, IMAGES)


def test_arrays_give_the_table_of_idx_files(run, results, small_data):
    data = load_data(str(small_data))
    test, train = data.test, data.train
    arrays = {"x_test": test.images[:, 0], "y_test": test.labels}
    name = saved(**arrays, x_train=train.images[:, 0], y_train=train.labels)
    run("--grid=int8", "--out=idx")
    run("--grid=int8", "--out=npz", data=name)
    assert accuracy_figures(results("npz")) == accuracy_figures(results("idx"))
    assert results("npz")[0]["sample_id"] == results("idx")[0]["sample_id"]
