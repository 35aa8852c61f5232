"""Tar and Parquet shards, on disk and by name."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from helpers import accuracy_figures
from packing import samples, write_folders, write_parquet, write_tar, write_webdataset
from pictures import classes_in, noise, plan

from mpbench.data import hub, shards, workers
from mpbench.data.calibration_sets import load_calibration_data
from mpbench.data.class_names import imagenet_synsets
from mpbench.data.image_files import open_image
from mpbench.data.parquet_shards import ParquetShard
from mpbench.data.sources import load_data
from mpbench.data.tar_shards import TarShard
from mpbench.errors import InputError
from mpbench.models.base import synsets
from mpbench.tasks.classification.heads import check_head, fresh_head

PETS = ("cat", "dog", "fish")
TRAIN = samples("train", [0, 1, 2] * 8)
VAL = samples("val", [2, 1, 0] * 4)
SYNSETS = synsets("imagenet-1k")
DESCRIPTIONS = timm.data.ImageNetInfo("imagenet-1k").label_descriptions()
DESCRIPTIONS[517] = "crane2"  # as ILSVRC/imagenet-1k tells it from the bird


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shards, "cache_dir", lambda: tmp_path / ".cache")


def write_pets():
    """Writes one data set as folders, and shuffled as tar, compressed tar and Parquet shards."""
    for split, in_order in (("train", TRAIN), ("validation", VAL)):
        write_folders(f"folders/{split}", in_order, PETS)
        for number in range(2):
            part = in_order[::-1][number::2]
            write_webdataset(f"tar/pets-{split}-{number:02}.tar", part)
            write_webdataset(f"gzip/{split}/{number}.tar.gz", part)
            write_parquet(f"parquet/data/{split}-{number:05}-of-00002.parquet", part, PETS)
    for folder in ("tar", "gzip"):
        Path(folder, "classnames.txt").write_text("\n".join(PETS))
    write_parquet("parquet/data/test-00000-of-00001.parquet", samples("test", [-1] * 3), PETS)


def contents_of(split):
    return [image.read_bytes() for image in split.images]


def refusal(name):
    with pytest.raises(InputError) as error:
        load_data(str(name))
    return str(error.value)


@pytest.mark.parametrize("source", ["tar", "gzip", "parquet"])
def test_shards_hold_what_folders_do(source):
    write_pets()
    expected, data = load_data("folders"), load_data(source)
    assert data.classes == PETS
    for split, folders in ((data.test, expected.test), (data.train, expected.train)):
        assert split.fingerprint == folders.fingerprint
        assert contents_of(split) == contents_of(folders)
    assert load_calibration_data(source).split.fingerprint == expected.train.fingerprint


def test_folders_tar_and_parquet_give_the_same_table(run, results):
    write_pets()
    tables = []
    for source in ("folders", "tar", "parquet"):
        flags = ["--grid=int8", "--limit=9", "--calibration-samples=6", "--allow-chance"]
        run(*flags, f"--out={source}-out", data=source)
        rows = results(f"{source}-out")
        weights = [path.read_bytes() for path in Path(f"{source}-out/weights").iterdir()]
        tables.append((accuracy_figures(rows), [row["sample_id"] for row in rows], weights))
    assert len(tables[0][0]) == 2
    assert tables[0][2]
    assert tables[0] == tables[1] == tables[2]


def test_files_and_shards_can_be_mixed_in_one_run(run, results):
    write_pets()
    run("--grid=int8", "--allow-chance", "--calibration-data=tar/*train*", data="folders")
    assert "samples of tar" in results()[1]["calibration"]


@pytest.mark.slow
def test_workers_read_shards(run, results):
    write_pets()
    flags = ["--grid=int8,fp16", "--allow-chance", "--threads=1"]
    run(*flags, "--out=alone", data="folders")
    for source in ("tar", "parquet"):
        run(*flags, "--jobs=2", f"--out={source}-out", data=source)
        assert accuracy_figures(results(f"{source}-out")) == accuracy_figures(results("alone"))


@pytest.mark.parametrize(
    ("name", "test_count", "train_count"),
    [
        ("tar/pets-validation-01.tar", 6, 0),
        ("tar/pets-validation-{00..01}.tar", 12, 0),
        ("tar/pets-{train,validation}-00.tar", 6, 12),
        ("tar/*-train-*", 24, 0),
        ("parquet/**/[tv]*-00000-*.parquet", 6, 12),
        ("gzip/validation", 12, 0),
    ],
)
def test_patterns_pick_shards(name, test_count, train_count):
    write_pets()
    data = load_data(name)
    assert (len(data.test), len(data.train or [])) == (test_count, train_count)


def test_each_row_group_is_read_once_in_any_order(monkeypatch):
    write_parquet("val.parquet", TRAIN, PETS)
    blocks = []
    images_in = ParquetShard.images_in
    monkeypatch.setattr(
        ParquetShard,
        "images_in",
        lambda shard, block: blocks.append(block) or images_in(shard, block),
    )
    open_image(load_data("val.parquet").test.images[0])
    assert blocks == [0]
    for _ in range(2):
        for image in np.random.default_rng(0).permutation(load_data("val.parquet").test.images):
            open_image(image)
    assert sorted(blocks) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_uncompressed_row_groups_are_read_in_place(use_dictionary):
    copy = replace(VAL[0], name="val_002b.png")  # which a dictionary holds once, further back
    rows = [replace(sample, label=0) for sample in (*VAL[:3], copy, *VAL[3:])]
    write_parquet("val.parquet", rows, compression="none", use_dictionary=use_dictionary)
    assert contents_of(load_data("val.parquet").test) == [row.contents for row in rows]
    assert len(list(Path(".cache").rglob("*.images"))) == int(use_dictionary)


def test_a_shard_is_scanned_again_only_if_it_changed(monkeypatch):
    write_webdataset("val.tar", VAL)
    before = load_data("val.tar").test.fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(TarShard, "scan", Mock(side_effect=AssertionError))
        assert load_data("val.tar").test.fingerprint == before
    write_webdataset("val.tar", [replace(VAL[0], label=0), *VAL[1:]])
    assert load_data("val.tar").test.fingerprint != before


@pytest.mark.parametrize("source", ["wds", "parquet", "class-tars"])
def test_imagenet_meets_the_pretrained_outputs(source):
    labels = [999, 134, 517, 0]
    for split in ("train", "validation"):
        part = samples(split, labels)
        write_folders(f"folders/{split}", part, SYNSETS)
        write_webdataset(f"wds/imagenet1k-{split}-00.tar", part, SYNSETS)
        write_parquet(f"parquet/data/{split}-00000-of-00001.parquet", part, DESCRIPTIONS)
        for sample in part:
            path = f"class-tars/{split}/{SYNSETS[sample.label]}.tar"
            write_tar(path, {sample.name: sample.contents})
    classifier = plan("timm:resnet18", source)
    assert (classifier.weights, classifier.class_outputs) == ("pretrained", sorted(labels))
    assert load_data(source).test.fingerprint == load_data("folders").test.fingerprint


def test_descriptions_become_synsets_only_when_that_is_certain():
    short_names = [description.split(",")[0] for description in DESCRIPTIONS]
    assert imagenet_synsets(short_names) == SYNSETS
    assert imagenet_synsets([short_names[1], short_names[0], *short_names[2:]]) is None
    assert imagenet_synsets([DESCRIPTIONS[7], DESCRIPTIONS[0]]) == [SYNSETS[7], SYNSETS[0]]
    assert imagenet_synsets(["banana", "lemon"]) is None
    assert imagenet_synsets([DESCRIPTIONS[0], "crane"]) is None


def test_the_schemas_order_of_classes_is_the_outputs():
    classes = ("shirt", "bag", "coat", "bag")
    write_parquet("test.parquet", VAL, classes, columns=("img", "fine_label"))
    data = load_data("test.parquet")
    assert data.classes == ("shirt", "bag 1", "coat", "bag 3")
    head = fresh_head(data, Mock(num_classes=None))
    check_head(head, data)
    assert head.class_outputs == [0, 1, 2, 3]


def test_labels_in_json_and_members_in_any_order():
    first, second, third = VAL[:3]
    members = {
        "./a/1.v2.png": first.contents,
        "./a/1.v3.png": third.contents,
        "./2.input.png": second.contents,
        "./a/._1.v2.png": b"macOS's",
        "./__MACOSX/2.png": b"macOS's",
        "./2.target.cls": b"10\r\n",
        "./a/1.v2.json": b'{"label": 2.0}',
        "./a/1.v3.cls": b"7",
        "./README.txt": b"notes",
    }
    data = load_data(str(write_tar("shard.tar", members)))
    assert (data.classes, data.numbered) == (("2", "7", "10"), True)
    assert contents_of(data.test) == [first.contents, third.contents, second.contents]


def test_info_json_gives_the_splits_and_their_lengths():
    write_webdataset("wds/a.tar", TRAIN)
    write_webdataset("wds/b.tar", VAL)

    def describe(filenames, lengths):
        splits = {
            "train": {"filenames": ["a.tar"], "shard_lengths": [24]},
            "validation": {"filenames": filenames, "shard_lengths": lengths},
        }
        Path("wds/_info.json").write_text(json.dumps({"splits": splits}))

    describe(["b.tar"], [12])
    assert len(load_data("wds").train) == 24
    describe(["b.tar"], [13])
    assert "has 12 images, and _info.json says 13" in refusal("wds")
    describe(["b.tar", "c.tar"], [12, 12])
    assert "c.tar is missing" in refusal("wds")
    Path("wds/a.tar").unlink()  # as when only one split is downloaded
    describe(["b.tar"], [12])
    assert load_data("wds").train is None


def test_unpacked_images_win_over_an_archive_and_an_illustration_does_not():
    write_webdataset("data/all.tar", VAL)
    noise("data/assets/teaser.png")
    assert len(load_data("data").test) == 12
    shutil.rmtree("data/assets")
    classes_in("data", PETS)
    assert len(load_data("data").test) == 3


@pytest.mark.parametrize("name", ["val.tar", "val.tar.gz", "val.parquet"])
def test_broken_downloads_are_refused(name):
    path = (write_parquet if "parquet" in name else write_webdataset)(name, VAL)
    whole = path.read_bytes()
    for broken in (whole[:2048], whole[:2048] + bytes(2**21)):  # with space set aside for the rest
        path.write_bytes(broken)
        assert "cut short" in refusal(name)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert "Git LFS pointer" in refusal(name)
    path.write_bytes(b"")
    assert "is empty" in refusal(name)


def test_a_damaged_header_does_not_end_a_tar_quietly():
    path = write_webdataset("val.tar", VAL)
    whole = path.read_bytes()
    path.write_bytes(whole[:2048] + b"?" * 512 + whole[2560:])
    assert "damaged" in refusal(path)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"cat/1.png": b"x"}, "cat/1.png of .* has no label"),
        ({"1.png": b"x", "1.json": b'{"label": [1, 2]}'}, "needs one class"),
        ({"1.png": b"x", "1.cls": b"-1"}, "has no label"),
        ({"1.png": b"x", "1.json": b"{"}, "1.json of .* is not JSON"),
        ({"1.png": b"x", "1.mask.png": b"y", "1.cls": b"0"}, "both 1.png and 1.mask.png"),
        ({"n01440764.tar": b"x"}, "holds other tar files"),
        ({"data_batch_1": b"x"}, "holds no images"),
    ],
)
def test_unclear_tars_are_refused(members, cause):
    with pytest.raises(InputError, match=cause):
        load_data(str(write_tar("shard.tar", members)))


def test_unclear_sets_of_shards_are_refused():
    write_pets()
    assert "both tar and Parquet" in refusal("{tar/*,parquet/data/*}")
    assert "no tar or Parquet file matches" in refusal("tar/pets-train-{00..02}.tar")
    assert "over 100,000 shards" in refusal("tar/{0..999999999}.tar")
    assert "has no label" in refusal("parquet/data/test-*")
    shutil.copytree("parquet/data", "parquet/other")
    assert "different data sets" in refusal("parquet")
    Path("parquet/data/validation-00001-of-00002.parquet").unlink()
    assert "has 1 of the 2 shards" in refusal("parquet/data")
    write_parquet("parquet/data/validation-00001-of-00002.parquet", VAL, PETS[::-1])
    assert "name their classes differently" in refusal("parquet/data")
    shutil.rmtree("gzip/validation")
    assert "none for val or test" in refusal("gzip")
    shutil.copy("tar/pets-train-00.tar", "tar/pets-validation-00.tar")
    assert "same images to train and to evaluate on" in refusal("tar")


def test_bad_rows_are_refused():
    write_parquet("paths.parquet", [replace(VAL[0], contents=None)])
    assert "only the path 'val_000.png'" in refusal("paths.parquet")
    write_parquet("beyond.parquet", VAL, PETS[:2])
    assert "the label 2, and 2 class names" in refusal("beyond.parquet")
    write_parquet("text.parquet", [replace(VAL[0], contents=b"text")])
    with pytest.raises(InputError, match=r"val_000.png of .*text.parquet"):
        open_image(load_data("text.parquet").test.images[0])


def test_a_full_disk_is_named(monkeypatch):
    image = load_data(str(write_parquet("val.parquet", VAL))).test.images[0]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=0))
    with pytest.raises(InputError, match="set MPBENCH_CACHE"):
        open_image(image)


def test_calibration_shards_need_no_labels():
    write_tar("photos.tar", {sample.name: sample.contents for sample in VAL})
    write_parquet("photos.parquet", [replace(sample, label=-1) for sample in VAL], PETS)
    for name in ("photos.tar", "photos.parquet"):
        assert contents_of(load_calibration_data(name).split) == [s.contents for s in VAL]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """The library, offline. It takes a folder named like `owner/pets` for the hub's repository."""
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")
    write_pets()
    shutil.copytree("parquet", "owner/pets")
    return library


def test_what_the_library_writes_is_read(datasets):
    features = datasets.Features(jpg=datasets.Image(), kind=datasets.ClassLabel(names=list(PETS)))
    columns = {
        "jpg": [{"bytes": sample.contents, "path": sample.name} for sample in VAL],
        "kind": [sample.label for sample in VAL],
    }
    datasets.Dataset.from_dict(columns, features).to_parquet("written.parquet")
    data = load_data("written.parquet")
    assert (data.classes, data.test.fingerprint) == (PETS, load_data("folders").test.fingerprint)


def test_data_sets_by_name(datasets):
    expected = load_data("folders")
    shutil.copytree("tar", "owner/wds", ignore=shutil.ignore_patterns("*.txt"))
    for name in ("hf:owner/pets", "hfds/owner/pets", "hf:owner/pets/default", "hf:owner/wds"):
        data = load_data(name)
        assert data.test.fingerprint == expected.test.fingerprint
        assert data.train.fingerprint == expected.train.fingerprint
    assert load_data("hf:owner/pets:train").test.fingerprint == expected.train.fingerprint
    assert "did you mean 'validation'" in refusal("hf:owner/pets:val")
    assert "not of the form" in refusal("hf:pets")
    assert "cannot fetch hf:owner/pets/other" in refusal("hf:owner/pets/other")


def test_a_card_may_name_the_classes(datasets):
    write_parquet("owner/card/data/test-00000-of-00001.parquet", VAL)
    label = {"name": "label", "dtype": {"class_label": {"names": list(PETS)}}}
    card = {"dataset_info": {"features": [{"name": "image", "dtype": "image"}, label]}}
    Path("owner/card/README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    assert load_data("hf:owner/card").classes == PETS


def test_a_large_training_split_is_fetched_only_if_asked_for(datasets, monkeypatch, capsys):
    monkeypatch.setattr(hub, "MAX_UNASKED_BYTES", 100)
    assert load_data("hf:owner/pets").train is None
    assert "hf:owner/pets:train+validation" in capsys.readouterr().err
    assert len(load_data("hf:owner/pets:train+validation").train) == 24
    assert len(load_calibration_data("hf:owner/pets").split) == 12


def test_a_data_sets_script_is_never_run(datasets, monkeypatch):
    Path("owner/pets/pets.py").write_text("open('ran', 'w')")
    assert "scripts are no longer supported" in refusal("hf:owner/pets")
    monkeypatch.setattr(hub, "version", lambda _: "3.6.0")
    assert "datasets 4 or later" in refusal("hf:owner/pets")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("has_gpu", "torch_threads", "cores", "expected"),
    [(False, 1, 16, 1), (True, 1, 16, 4), (True, 1, 2, 2), (True, 8, 16, 8)],
)
def test_a_gpu_gets_several_decoding_threads(monkeypatch, has_gpu, torch_threads, cores, expected):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: has_gpu)
    monkeypatch.setattr(torch, "get_num_threads", lambda: torch_threads)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    assert workers.decoding_threads() == expected


def test_the_thread_that_reads_ahead_sees_the_workers_thread_count():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    counts = (torch.get_num_threads() for _ in range(1))
    seen = list(workers.ahead_of(torch.device("cuda"), counts))
    torch.set_num_threads(before)
    assert seen == [3]
