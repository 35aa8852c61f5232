"""`--calibration-data`: images to calibrate on, with no labels."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from pictures import classes_in, noise
from PIL import Image

import mpbench
from mpbench.data.calibration_sets import load_calibration_data
from mpbench.data.sources import load_data
from mpbench.models.small import mlp

INT8 = ("--grid=int8", "--epochs=1", "--calibration-samples=16")


def save_images(folder, images):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image[0]).save(Path(folder, f"{number:03}.png"))


@pytest.fixture
def photos(cli, small_data):
    """A flat folder of 24 images that are not scored."""
    save_images("photos", load_data(str(small_data)).train.images[:24])
    return "--calibration-data=photos"


@pytest.mark.parametrize(
    ("files", "taken"),
    [
        (["a.png", "b.jpg"], ["a.png", "b.jpg"]),
        (["a.png", "x/y/z/b.png", ".hidden/c.png"], ["a.png", "x/y/z/b.png"]),
        (["cat/a.png", "test/b.png", "train/c.png"], ["cat/a.png", "test/b.png", "train/c.png"]),
        (["train/cat/a.png", "val/cat/b.png"], ["train/cat/a.png"]),
        (["val/a.png"], ["val/a.png"]),
    ],
)
def test_a_folder_of_any_layout_is_read(files, taken, tmp_path):
    for name in files:
        noise(tmp_path / name)
    (tmp_path / "notes.csv").write_text("no,labels\n")
    images = load_calibration_data(str(tmp_path)).split.images
    assert [path.relative_to(tmp_path).as_posix() for path in images] == taken


def test_a_sample_is_seeded_and_spans_the_folders(tmp_path):
    classes_in(tmp_path, ["many"], count=30)
    classes_in(tmp_path, ["few"], count=2)
    split = load_calibration_data(str(tmp_path)).split
    first, again, other = (list(split.sample(4, seed).images) for seed in (0, 0, 1))
    assert [path.parent.name for path in first] == ["few", "few", "many", "many"]
    assert first == again != other


def test_arrays_give_their_training_split(small_data):
    assert len(load_calibration_data(str(small_data)).split) == 320
    assert len(load_calibration_data("fashion-mnist-subset").split) == 6000


def test_a_record_follows_the_contents_and_the_column_the_name(run, photos, results):
    run(*INT8, photos)
    assert [row["calibration"] for row in results()] == ["", "mse on 16 samples of photos"]
    shutil.copytree("photos", "copy")
    assert "0 cells computed" in run(*INT8, "--calibration-data=copy").err
    assert results()[1]["calibration"] == "mse on 16 samples of copy"
    for path in Path("copy").iterdir():  # so dark that the scales clip every scored image
        Image.open(path).point(lambda shade: 70 + shade // 64).save(path)
    assert "1 cells computed" in run(*INT8, "--calibration-data=copy").err
    assert float(results()[1]["agreement"]) < 70


def test_a_splits_folder_is_named_with_its_data_set(run, photos, results):
    shutil.copytree("photos", "pets/train")
    run(*INT8, "--calibration-data=pets/train")
    assert results()[1]["calibration"] == "mse on 16 samples of pets/train"


def test_copies_of_scored_images_are_passed_over(run, cli, small_data, results):
    data = load_data(str(small_data))
    save_images("mixed/scored", data.test.images[:20])
    assert "every image" in run(*INT8, "--calibration-data=mixed", status=2).err
    save_images("mixed/other", data.train.images[:5])
    run(*INT8, "--calibration-data=mixed")
    assert results()[1]["calibration"] == "mse on 5 samples of mixed"


def test_it_serves_a_mean_image(run, photos, results):
    run("--grid=fp16", "--epochs=1", "--data-dtype=int8", "--mean-image", photos)
    assert results()[1]["calibration"] == "mean image on 24 samples of photos"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--calibration-data=nowhere"], "no data set or folder 'nowhere'"),
        (["--calibration-data=empty"], "empty holds no images"),
        (["--calibration-data=damaged"], "cannot read the image damaged/a.png"),
        (["--calibration-data=synthetic"], "synthetic ones are noise"),
        (["--calibration-data=photos", "--grid=e4m2"], "applies to none of e4m2"),
    ],
)
def test_bad_calibration_data_stops_a_run_before_any_work(flags, cause, run, photos):
    Path("empty").mkdir()
    damaged = noise("damaged/a.png", side=28)
    damaged.write_bytes(damaged.read_bytes()[:400])
    grid = [] if len(flags) > 1 else ["--grid=int8"]
    assert cause in run(*grid, *flags, status=2).err
    assert not Path("mpbench-runs").exists()


def test_export_needs_no_labels(run, cli, photos, small_data):
    run("--grid=fp32", "--epochs=1")
    (weights,) = Path("mpbench-runs/default/weights").iterdir()
    flags = ["export", "--models=mlp", "--checkpoint", weights, "--grid=int4", photos]
    cli(*flags, "--out=labelled.safetensors", "--data", small_data)
    cli(*flags, "--out=unlabelled.safetensors")
    images = torch.randn(4, 1, 28, 28)
    labelled, unlabelled = (
        mpbench.load(f"{name}.safetensors")(images) for name in ("labelled", "unlabelled")
    )
    assert torch.equal(labelled, unlabelled)


def test_export_asks_for_classes_that_no_weights_name(cli, photos):
    network = mlp((1, 28, 28), 7)
    torch.save(network.state_dict(), "plain.pt")
    flags = ["export", "--models=mlp", "--checkpoint=plain.pt", "--grid=int8", photos]
    assert "give --num-classes" in cli(*flags, status=2).err
    cli(*flags, "--num-classes=7")
    assert mpbench.load("model.safetensors")(torch.zeros(1, 1, 28, 28)).shape == (1, 7)


def test_studies_pass_it_on(study, photos):
    study("search", "mlp", "--grid=int8", "--epochs=1", "--max-drop=50", photos)
    best = yaml.safe_load(Path("mpbench-runs/default/best.yaml").read_text())
    assert best["calibration_data"] == str(Path("photos").absolute())
    printed = study("explain", "mlp", "--grid=int2", "--epochs=1", photos)
    assert "--calibration-data photos" in printed.out
