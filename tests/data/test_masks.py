"""Segmentation data: its layouts, its masks as users save them, and its training batches."""

import shutil

import numpy as np
import pytest
import torch
from pictures import noise
from PIL import ExifTags, Image
from scenes import CLASSES, COLOURS, MIXED_SIZES, save, scene, write_scenes

from mpbench.data.batches import Coding, InOrder
from mpbench.data.calibration_sets import load_calibration_data
from mpbench.data.given_targets import Examples
from mpbench.data.inputs import STORED_SIZE, Inputs, Preprocessing
from mpbench.data.mask_batches import ShuffledWithMasks
from mpbench.data.mask_sets import load_mask_data
from mpbench.data.masks import VOID, MaskTargets
from mpbench.errors import InputError
from mpbench.tasks.classification.task import Classification
from mpbench.tasks.segmentation.task import Segmentation

VAL = ("v00", "v01", "v02")
PALETTE = np.array([*COLOURS, *[[224, 224, 192]] * 253], "u1")


def masks_of(split):
    return [mask.load().tolist() for mask in split.annotations]


def expected_masks(names=VAL):
    masks = [scene(name)[1].astype(int) for name in names]
    return [np.where(mask == 255, VOID, mask).tolist() for mask in masks]


def with_palette(places, colours):
    image = Image.fromarray(places.astype("u1"))
    image.putpalette(np.array(colours, "u1").tobytes())
    return image


def turned(pixels, path):
    """Saves pixels on their side, as a phone does, with the tag that sets them upright."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(np.rot90(pixels), path, exif=exif)


def with_own_palette(mask, path):
    """Numbers the colours in the order that they appear, as an image editor does."""
    order = np.array(list(dict.fromkeys(mask.ravel())))
    save(with_palette((mask[..., None] == order).argmax(2), PALETTE[order]), path)


LAYOUTS = [
    ("images/{split}/{name}.png", "masks/{split}/{name}.png"),
    ("{split}/Images/{name}.JPG", "{split}/Labels/{name}_mask.PNG"),
    ("{split}/{name}.png", "{split}annot/{name}.png"),
    ("img_dir/{split}/{name}.bmp", "ann_dir/{split}/{name}.tif"),
    (
        "leftImg8bit/{split}/ulm/{name}_leftImg8bit.png",
        "gtFine/{split}/ulm/{name}_gtFine_labelTrainIds.png",
    ),
]


@pytest.mark.parametrize(("images", "masks"), LAYOUTS)
def test_each_layout_gives_the_same_masks_and_only_images_to_calibrate_on(tmp_path, images, masks):
    folder = str(write_scenes(tmp_path, images, masks))
    data = load_mask_data(folder)
    assert (data.classes, len(data.train)) == (CLASSES, 4)
    assert masks_of(data.test) == expected_masks()
    assert list(load_calibration_data(folder).split.images) == list(data.train.images)
    with pytest.raises(InputError, match="give --task segmentation"):
        Classification().load_data(folder, None)


def test_classes_that_are_named_like_masks_are_still_classified(tmp_path):
    noise(tmp_path / "image" / "1.png")
    noise(tmp_path / "mask" / "2.png")
    assert Classification().load_data(str(tmp_path), None).classes == ("image", "mask")


@pytest.mark.parametrize("place", [".", "VOCdevkit", "VOCdevkit/VOC2012"])
def test_pascal_voc_has_its_own_classes_and_lists(tmp_path, place):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    write_scenes(root, "JPEGImages/{name}.jpg", "SegmentationClass/{name}.png", classes=())
    save(scene("unlisted")[0], root / "JPEGImages" / "unlisted.jpg")
    lists = root / "ImageSets" / "Segmentation"
    lists.mkdir(parents=True)
    (lists / "train.txt").write_text("t00\nt01\n")
    (lists / "trainval.txt").write_text("t00\nt01\nv02\nv00\n")
    (lists / "val.txt").write_bytes(b"\xef\xbb\xbfv02 \r\nv00\r\n\r\n")
    data = load_mask_data(str(tmp_path / place))
    assert (len(data.classes), data.classes[15], len(data.train)) == (21, "person", 2)
    assert masks_of(data.test) == expected_masks(["v02", "v00"])


def test_lists_beside_the_folders_keep_training_images_from_being_scored(tmp_path):
    write_scenes(tmp_path, "images/{name}.png", "masks/{name}.png")
    assert len(load_mask_data(str(tmp_path)).test) == 7
    (tmp_path / "Val.TXT").write_text("v00\nv01.png\nimages/v02.png\n")
    assert masks_of(load_mask_data(str(tmp_path)).test) == expected_masks()
    (tmp_path / "Val.TXT").write_text("v07\n")
    with pytest.raises(InputError, match="names 'v07'"):
        load_mask_data(str(tmp_path))


def with_grey_palette(mask, path):
    shades, places = np.unique(mask, return_inverse=True)
    save(with_palette(places.reshape(mask.shape), shades.repeat(3)), path)


SAVED_FORMS = {
    "palette.png": lambda mask, path: save(with_palette(mask, PALETTE), path),
    "grey-palette.png": with_grey_palette,
    "16-bit.png": lambda mask, path: save(mask.astype("u2"), path),
    "16-bit-void.png": lambda mask, path: save(
        np.where(mask == 255, 65535, mask.astype("u2")), path
    ),
    "rgb.png": lambda mask, path: save(Image.fromarray(mask).convert("RGB"), path),
    "rgba.png": lambda mask, path: save(Image.fromarray(mask).convert("RGBA"), path),
    "alpha.png": lambda mask, path: save(Image.fromarray(mask).convert("LA"), path),
    "turned.png": turned,
    "lossless.webp": lambda mask, path: save(mask, path, lossless=True),
    **{f"grey.{extension}": save for extension in ("gif", "bmp", "tiff", "pgm")},
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_masks_read_the_same_however_they_are_saved(tmp_path, form):
    masks = "masks/{split}/{name}." + form.partition(".")[2]
    write_scenes(tmp_path, masks=masks, save_mask=SAVED_FORMS[form])
    assert masks_of(load_mask_data(str(tmp_path)).test) == expected_masks()


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_black_and_white_are_two_classes(tmp_path, mode):
    def save_mask(mask, path):
        save(Image.fromarray(mask == 1).convert(mode), path)

    data = load_mask_data(str(write_scenes(tmp_path, classes=(), save_mask=save_mask)))
    assert masks_of(data.test) == [(scene(name)[1] == 1).astype(int).tolist() for name in VAL]


REFUSED_FORMS = {
    "in colours": ("png", lambda mask, path: save(PALETTE[mask], path)),
    "jpg has lossy": ("jpg", save),
    "webp has lossy": ("webp", save),
    "different colours": ("png", with_own_palette),
    "shades of grey": ("png", lambda mask, path: save(mask.clip(max=2) * 100, path)),
    "floats": ("tif", lambda mask, path: save(mask.astype("f4"), path)),
    "16x24 pixels, and its image is 24x16": ("png", lambda mask, path: save(mask.T, path)),
    "only the class 0": ("png", lambda mask, path: save(mask * 0, path)),
    "is void": ("png", lambda mask, path: save(mask | 255, path)),
}


@pytest.mark.parametrize("cause", REFUSED_FORMS)
def test_masks_that_hold_no_class_numbers_are_refused_by_cause(tmp_path, cause):
    extension, save_mask = REFUSED_FORMS[cause]
    classes = CLASSES if cause == "is void" else ()
    masks = "masks/{split}/{name}." + extension
    write_scenes(tmp_path, masks=masks, classes=classes, save_mask=save_mask)
    with pytest.raises(InputError, match=cause):
        load_mask_data(str(tmp_path))


DAMAGE = {
    "v01.png has no mask": lambda folder: (folder / "masks/val/v01.png").unlink(),
    "could be v01.png's mask": lambda folder: save(scene("")[1], folder / "masks/val/v01.bmp"),
    "has the class 2": lambda folder: (folder / "classes.txt").write_text("dark\nred"),
    "classes.txt is empty": lambda folder: (folder / "classes.txt").write_text("\n"),
    "no folder of masks": lambda folder: shutil.rmtree(folder / "masks/val"),
    "no image files of masks": lambda folder: shutil.rmtree(folder / "masks"),
    "cannot read": lambda folder: (folder / "masks/train/t00.png").write_bytes(b"\x89PNG"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_incomplete_data_is_refused_by_cause(tmp_path, cause):
    DAMAGE[cause](write_scenes(tmp_path))
    with pytest.raises(InputError, match=cause):
        load_mask_data(str(tmp_path))


def test_an_edited_mask_makes_other_data(tmp_path):
    before = load_mask_data(str(write_scenes(tmp_path))).test.fingerprint
    save(scene("another")[1], tmp_path / "masks/val/v00.png")
    assert load_mask_data(str(tmp_path)).test.fingerprint != before


def inputs_and_coding(split, size=(16, 24)):
    preprocessing = Preprocessing((3, *size), (0.0,) * 3, (1.0,) * 3, crop_mode=STORED_SIZE)
    targets = MaskTargets(split.annotations.tolist(), range(3))
    return Inputs(split, preprocessing, targets), Coding(preprocessing)


def test_a_turned_photograph_is_set_upright_to_meet_its_mask(tmp_path):
    image, _ = scene("v00")
    turned(image, write_scenes(tmp_path) / "images/val/v00.png")
    inputs, _ = inputs_and_coding(load_mask_data(str(tmp_path)).test)
    assert inputs.images(torch.tensor([0]))[0].permute(1, 2, 0).tolist() == image.tolist()


def test_a_batch_ends_where_the_size_changes(tmp_path):
    data = load_mask_data(str(write_scenes(tmp_path, sizes=MIXED_SIZES)))
    inputs, coding = inputs_and_coding(data.train)
    shapes = [tuple(masks.shape) for _, masks in InOrder(inputs, 8, coding)]
    assert shapes == [(1, 16, 24), (1, 20, 17), (2, 16, 24)]


def test_images_and_masks_are_cropped_and_flipped_together(tmp_path):
    write_scenes(tmp_path, sizes=MIXED_SIZES)
    for path in (tmp_path / "masks/train").iterdir():
        shades = np.array(Image.open(path)) + 1  # which turns void to black, as padding is
        save(shades, tmp_path / "images/train" / path.name)
    inputs, coding = inputs_and_coding(load_mask_data(str(tmp_path)).train, size=(18, 20))
    batches = ShuffledWithMasks(inputs, 4, coding, seed=0, augment=("crop", "flip"))
    ((codes, masks),) = batches
    batches.set_epoch(1)
    ((_, next_masks),) = batches
    assert masks.shape == (4, 18, 20)
    assert torch.equal(codes.codes[:, 0].long() - 1, masks)
    assert not torch.equal(masks, next_masks)


def given_data(targets, classes=()):
    examples = Examples(np.empty(len(targets), object), targets)
    return Segmentation().data_of_targets("mine", examples, classes=classes)


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        Image.fromarray,
        lambda mask: with_palette(mask, PALETTE),
        lambda mask: torch.tensor(mask)[None].float(),
        lambda mask: torch.tensor(mask).long().masked_fill(torch.tensor(mask == 255), -100),
    ],
)
def test_a_datasets_masks_are_read_in_any_usual_form(form):
    data = given_data([form(scene(name)[1]) for name in VAL])
    assert data.classes == ("0", "1", "2")
    assert masks_of(data.test) == expected_masks()


def test_255_is_a_class_in_a_dataset_that_has_more():
    assert masks_of(given_data([torch.tensor([[-1, 255, 299]])]).test) == [[[VOID, 255, 299]]]


def test_a_crop_that_is_all_void_is_no_error_once_the_classes_are_known():
    assert masks_of(given_data([torch.tensor([[255]])], CLASSES).test) == [[[VOID]]]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (3, "a class number for each pixel"),
        (torch.zeros(3, 4, 4), r"shape \(3, 4, 4\)"),
        (torch.tensor([[0, 1 / 255]]), "fractions"),
        (torch.tensor([[0, 255]]), "as 0 and 1"),
        ({"boxes": []}, "not a tensor"),
    ],
)
def test_a_datasets_other_targets_are_refused_by_cause(target, cause):
    with pytest.raises(InputError, match=cause):
        given_data([target])
