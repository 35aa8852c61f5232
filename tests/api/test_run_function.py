"""`mpbench.run` on modules and data sets."""

import copy
import csv
import logging
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import matplotlib
import numpy as np
import pandas
import pytest
import torch
from detectors import Squares, scene, write_scenes
from helpers import Residual
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.transforms.functional import to_tensor
from torchvision.tv_tensors import BoundingBoxes
from user_objects import SPEC, classified_by, record_count, small_cnn

import mpbench
from mpbench.api import spool
from mpbench.data.sources import load_data
from mpbench.errors import InputError
from mpbench.models.small import MODELS
from mpbench.models.weights import read_weights
from mpbench.report.progress import ProgressDisplay

pytestmark = pytest.mark.usefixtures("cli")  # for its empty folder

FIGURES = ["top1", "top5", "top1_diff", "top1_low", "top1_high", "p_value", "agreement", "macs"]


def run(model, data, **keys):
    return mpbench.run(models=model, data=data, **{"grid": SPEC, "progress": False} | keys)


@pytest.fixture
def model():
    return small_cnn()


@pytest.fixture
def data(model):
    return classified_by(model)


@pytest.mark.parametrize("limit", [None, 60])
def test_a_module_and_tensors_give_the_commands_figures(cli, small_data, limit):
    grid = ["e5m2", "e4m3fn/fp16", "int8", "int4"]
    flags = ["--models=mlp", "--epochs=1", "--device=cpu", "--data", small_data]
    cli("run", *flags, "--grid", ",".join(grid), *([f"--limit={limit}"] if limit else []))
    expected = mpbench.load_results("mpbench-runs/default")

    (path,) = Path("mpbench-runs/default/weights").iterdir()
    weights = read_weights(path, use_ema=False)
    model = MODELS["mlp"]((1, 28, 28), 10)
    model.load_state_dict(weights.state)
    (mean,), (std,) = weights.preprocessing.mean, weights.preprocessing.std
    files = load_data(str(small_data))
    data = {
        name: TensorDataset(
            (torch.tensor(split.images) / 255 - mean) / std, torch.tensor(split.labels)
        )
        for name, split in (("train", files.train), ("test", files.test))
    }
    frame = run({"mlp": model}, data, grid=grid, limit=limit, device="cpu", out="python")

    columns = ["model", "format", "status", "samples", "weight_bytes", "calibration", *FIGURES]
    pandas.testing.assert_frame_equal(frame[columns], expected[columns], check_exact=True)
    assert frame.top1[0] > 20
    assert frame.agreement.min() < 100


def test_names_give_the_commands_records_and_table(cli, small_data, capsys):
    flags = "--models=mlp", "--epochs=1", "--grid", SPEC, "--data", small_data
    table = cli("run", *flags).out
    frame = mpbench.run(models="mlp", epochs=1, grid=[SPEC], data=small_data)
    printed = capsys.readouterr()
    assert printed.out == table
    assert "0 cells computed, 2 reused" in printed.err
    pandas.testing.assert_frame_equal(frame, mpbench.load_results("mpbench-runs/default"))


class Items(Dataset):
    """Gives each sample as `form` makes it of an image and a label."""

    def __init__(self, data, form=lambda image, label: (image, label)):
        self.data, self.form = data, form

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.form(*self.data[index])


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def collate(items):
    images, labels = zip(*items, strict=True)
    return {"pixel_values": torch.stack(images), "labels": torch.stack(labels)}


def test_every_form_of_the_same_samples_has_the_same_records(model, data):
    expected = run(model, data, batch_size=8)
    for given in (
        DataLoader(data, 8, shuffle=True, drop_last=True),
        DataLoader(data, 8, collate_fn=collate),
        DataLoader(Stream(data), 8),
        Stream(data),
        Subset(data, range(40)),
        data.tensors,
        list(data),
        {"val": data},
        Items(data, lambda image, label: (image.double().numpy(), int(label))),
        Items(data, lambda image, label: {"image": image, "label": label, "name": "a"}),
    ):
        batch_size = None if isinstance(given, DataLoader) and given.dataset is data else 8
        frame = run(model, given, batch_size=batch_size)
        assert frame[FIGURES].equals(expected[FIGURES])
        assert record_count() == 2


def test_a_loaders_sampler_picks_the_samples(model, data):
    frame = run(model, DataLoader(data, 8, sampler=[3, 1, 20]))
    assert frame.sample_id.equals(run(model, Subset(data, [1, 3, 20])).sample_id)


@pytest.mark.parametrize("spare_bytes", [0, 2**20])
@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_every_format_gets_the_same_draw_of_random_transforms(
    model, data, generator, spare_bytes, monkeypatch
):
    monkeypatch.setattr(spool, "MOST_SPARE_BYTES", spare_bytes)
    noisy = Items(data, lambda x, label: (x + torch.randn(x.shape, generator=generator), label))
    frame = run(model, noisy, grid="e8m23/fp32")
    assert frame.top1[0] < 100
    assert frame.agreement[1] == 100


def test_samples_that_there_is_no_room_for_are_read_again(model, data, monkeypatch):
    expected = run(model, Items(data), out="spooled")
    monkeypatch.setattr(spool, "MOST_SPARE_BYTES", 0)
    assert run(model, Items(data))[FIGURES].equals(expected[FIGURES])


def test_training_redraws_the_transforms_and_is_repeatable(model, data):
    seen = []

    def noisy(image, label):
        seen.append(noise := random.random())
        return image + noise, label

    splits = {"train": Items(data, noisy), "test": classified_by(model)}
    first = run(model, splits, mode="train", epochs=1, out="first")
    draws_of_one_epoch = len(set(seen))
    run(model, splits, mode="train", epochs=2, out="longer")
    assert len(set(seen)) == draws_of_one_epoch + len(data)
    second = run(model, splits, mode="train", epochs=1, out="second")
    assert list(first.method) == ["fine-tuned"] * 2
    for name in first.weights_file:
        assert Path("first/weights", name).read_bytes() == Path("second/weights", name).read_bytes()
    assert first[FIGURES].equals(second[FIGURES])


def test_models_are_labelled_and_a_class_is_trained(model, data):
    splits = {"train": data, "test": Subset(data, range(9))}
    frame = run(
        [model, copy.deepcopy(model), Residual, "mlp"], splits, grid="fp32", allow_chance=True
    )
    assert list(frame.model) == ["Sequential-1", "Sequential-2", "Residual", "mlp"]
    assert list(frame.error) == [""] * 4
    frame = run({"<b>, $x$": nn.DataParallel(model)}, data, grid="fp32")
    assert (list(frame.model), list(frame.top1)) == (["<b>, $x$"], [100])


def test_a_segmenter_is_scored_and_trained_on_masks_of_any_size():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 5, 1))
    images = [3 * torch.randn(3, 6, width) for width in (6, 6, 8, 8, 6)]
    masks = [model(image).argmax(0).clamp(max=2) for image in images]  # it has classes to spare
    masks[0][0] = 255
    data = list(zip(images, masks, strict=True))
    frame = run(model, data, task="segmentation", grid=[SPEC, "int8"])

    expected = MulticlassJaccardIndex(5, ignore_index=255)
    for image, mask in data:
        expected.update(model(image)[None], mask[None])
    assert frame.miou[0] == pytest.approx(100 * expected.compute().item())
    assert list(frame.mac_coverage[1:]) == [100, 100]

    keys = {"task": "segmentation", "grid": "fp32", "mode": "train", "epochs": 2, "lr": 0.5}
    splits = {"train": data, "test": data}
    assert run(model, splits, **keys).miou[0] != frame.miou[0]
    idle = run(model, splits, loss=lambda logits, _: 0 * logits.sum(), weight_decay=0, **keys)
    assert idle.miou[0] == frame.miou[0]


def test_a_detector_on_a_loader_gives_the_commands_figures(cli):
    write_scenes("coco/val", "coco/annotations/instances_val.json")
    keys = "--task=detection", "--pretrained", "--grid", SPEC
    cli("run", "--models=detectors:Squares", "--data=coco", *keys)
    expected = mpbench.load_results("mpbench-runs/default")

    def item(image, objects):
        boxes, labels = zip(*objects, strict=True)
        boxes = BoundingBoxes(boxes, format="XYWH", canvas_size=image.size[::-1])
        return to_tensor(image), {"boxes": boxes, "labels": torch.tensor(labels)}

    scenes = [item(*scene(number)) for number in range(16)]
    loader = DataLoader(scenes, 4, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    frame = run(Squares(), loader, task="detection")
    assert frame["map"][0] > 20
    pandas.testing.assert_frame_equal(frame[["map", "map50"]], expected[["map", "map50"]])


def test_given_weights_get_the_same_inputs_from_folders_and_from_arrays(model):
    images = np.random.default_rng(0).integers(100, size=(24, 6, 6, 3), dtype=np.uint8)
    labels = np.arange(24) // 6
    np.savez("arrays.npz", x_test=images, y_test=labels)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"folders/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"folders/{label}/{number:02}.png")

    columns = ["status", "mean", "std", *FIGURES]
    expected = run(model, "folders", allow_chance=True)[columns]
    assert set(expected["mean"]) == {"0.485,0.456,0.406"}
    assert run(model, "arrays.npz", allow_chance=True)[columns].equals(expected)
    built = run(lambda: model, "arrays.npz", pretrained=True, allow_chance=True)
    assert built[columns].equals(expected)


def test_on_idx_files_only_a_factory_gets_their_measured_mean(small_data):
    module = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    keys = {"grid": "fp32", "limit": 10, "allow_chance": True}
    assert run(module, small_data, **keys)["mean"][0] == "0.449"
    built = run(lambda in_chans: module, small_data, pretrained=True, **keys)
    measured = load_data(str(small_data)).train.images.mean() / 255
    assert float(built["mean"][0]) == pytest.approx(measured, abs=0.01)


def test_calibration_data_needs_no_targets(model, data):
    frame = run(model, data, grid="int8", calibration_data=DataLoader(torch.randn(9, 3, 6, 6), 4))
    assert "on 9 samples" in frame.calibration[1]


def test_a_model_that_only_guesses_is_run_with_a_note(model, data, capsys):
    images, labels = data.tensors
    assert run(model, (images, (labels + 1) % 4), progress=True).top1[0] == 0
    assert "no better than chance" in capsys.readouterr().err


def test_a_failed_cell_is_a_row_whose_error_speaks_of_keywords(model, data):
    images, labels = data.tensors
    frame = run(model, (images, (labels + 1) % 4), allow_chance=False)
    assert list(frame.status) == ["failed"] * 2
    assert "allow_chance=True runs it anyway" in frame.error[0]


def test_the_saved_suite_and_the_report_need_no_objects_to_be_read(model, data, cli):
    frame = run({"mine": model}, data, limit=20, layer={nn.Linear: "fp32"})
    assert "mine" in cli("report", "mpbench-runs/default", "--write=none").out
    suite = "mpbench-runs/default/last-run.yaml"
    assert "give them again" in cli("run", suite, status=2).err
    again = mpbench.run(suite, models={"mine": model}, data=data, out="again", progress=False)
    assert again[["rules", *FIGURES]].equals(frame[["rules", *FIGURES]])
    with Path("again/results.csv").open(encoding="utf-8") as file:
        assert [row["model"] for row in csv.DictReader(file)] == ["mine"] * 2


@pytest.mark.parametrize(
    "keys",
    [{"grid": "w4a8+ptq", "fold_bn": True}, {"mode": "train", "epochs": 1}],
    ids=["fitted", "trained"],
)
def test_the_model_and_the_data_are_not_changed(model, data, keys):
    splits = {"train": data, "test": classified_by(model)}
    model.double().train()
    model[0].weight.requires_grad_(False)
    model.insert(0, nn.ReLU(inplace=True))
    before = copy.deepcopy((model.state_dict(), data.tensors))
    classes = [type(module) for module in model.modules()]
    assert set(run(model, splits, **keys).status) == {"ok"}
    torch.testing.assert_close((model.state_dict(), data.tensors), before, rtol=0, atol=0)
    assert [type(module) for module in model.modules()] == classes
    assert all(module.training for module in list(model.modules())[2:])
    assert all(weight.grad is None for weight in model.parameters())
    assert not model[1].weight.requires_grad


def settings_of_the_process():
    return {
        "threads": torch.get_num_threads(),
        "generators": (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        ),
        "backends": (
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.cudnn.conv.fp32_precision,
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.deterministic,
            torch.backends.mkldnn.enabled,
            torch.are_deterministic_algorithms_enabled(),
        ),
        "modes": (torch.get_default_dtype(), torch.is_grad_enabled()),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "process": (dict(os.environ), list(sys.path), os.getcwd(), sys.stdout, sys.stderr),
    }


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, InputError])
def test_no_setting_of_the_process_is_left_changed(model, data, error, monkeypatch, request):
    def loss(outputs, targets):
        if error and len(outputs) == 8:
            raise KeyboardInterrupt
        return nn.functional.cross_entropy(outputs, targets)

    splits = {"train": data, "test": Subset(data, range(9))}
    keys = {"mode": "train", "epochs": 1, "batch_size": 8, "threads": 2, "loss": loss}
    if error is InputError:
        keys["layer"] = {"absent": "fp32"}
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    with torch.no_grad():
        before = settings_of_the_process()
        if error:
            with pytest.raises(error):
                run(model, splits, progress=True, **keys)
        else:
            assert set(run([model, "helpers:Residual"], splits, **keys).status) == {"ok"}
        assert settings_of_the_process() == before


def test_an_interrupted_call_goes_on_from_its_finished_cells(model, data, monkeypatch, capsys):
    def interrupt(*_, reused):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProgressDisplay, "cell_ended", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(model, data)
    run(model, data, progress=True)
    assert "1 cells computed, 1 reused" in capsys.readouterr().err


def test_the_callers_modes_change_no_figure(model, data):
    expected = run(model, data, grid="int8", out="plain")
    with torch.inference_mode(), torch.autocast("cpu"):
        assert run(model, data, grid="int8")[FIGURES].equals(expected[FIGURES])


def hooked_on_itself():
    model = small_cnn()
    model.register_forward_hook(lambda module, inputs, output: output + model[4].bias)
    return model


IMAGES, LABELS = torch.zeros(4, 3, 6, 6), torch.arange(4)
REFUSED = [
    ({"grd": "fp16"}, "no keyword 'grd'.*grid"),
    ({"limit": 0}, "limit"),
    ({"grid": "e4m"}, "e4m"),
    ({"mode": "train"}, r"mode='train' needs samples to train on"),
    ({"percentile": 99}, "calibration"),
    ({"jobs": 2}, "jobs= needs other processes"),
    ({"mean": [0.5]}, "mean= is for data that mpbench reads"),
    ({"task": object()}, "task"),
    ({"higher_is_better": True}, "goes with metric="),
    ({"models": {}}, "models is empty"),
    ({"models": small_cnn().state_dict()}, "is a Tensor; give a name"),
    ({"models": mpbench.convert(small_cnn(), SPEC)}, "no float32 baseline"),
    ({"models": hooked_on_itself()}, "refers to the model itself"),
    ({"models": small_cnn().to("meta")}, "has no weights"),
    ({"models": small_cnn(2)}, "not a logit for each of the labels 0 to 3"),
    ({"models": "mlp"}, "give `checkpoint`"),
    ({"data": 3}, "not 3"),
    ({"data": []}, "has no samples"),
    ({"data": {"train": (IMAGES, LABELS)}}, "give one split to evaluate"),
    ({"data": TensorDataset(IMAGES)}, "has no targets"),
    ({"data": (IMAGES, LABELS[:3])}, "4 inputs and 3 targets"),
    ({"data": (IMAGES.byte(), LABELS)}, "not in floating point"),
    ({"data": (IMAGES, LABELS.float())}, "not a class number.*metric="),
    ({"data": (IMAGES[:, :1], LABELS)}, r"cannot take inputs of shape \(1, 6, 6\)"),
    ({"data": [(IMAGES[0], 0), (IMAGES[0, :, 1:], 1)]}, "resize them to one"),
    (
        {"data": list(DataLoader(TensorDataset(IMAGES, LABELS), 2))},
        "2 labels; if its items are batches",
    ),
    ({"data": list(DataLoader(TensorDataset(IMAGES, LABELS), 3))}, "give the DataLoader itself"),
    ({"data": Items([(1, 2)], lambda *_: 1 / 0)}, "cannot read the data.*division by zero"),
    ({"calibration_data": torch.zeros(4, 3, 5, 5), "grid": "int8"}, r"shape \(3, 5, 5\)"),
]


@pytest.mark.parametrize(("keys", "message"), REFUSED, ids=[text for _, text in REFUSED])
def test_bad_input_is_refused_in_keywords_before_any_work(model, keys, message):
    with pytest.raises(InputError, match=message) as refusal:
        mpbench.run(**{"models": model, "data": (IMAGES, LABELS), "grid": SPEC} | keys)
    assert "--" not in str(refusal.value)
    assert not Path("mpbench-runs").exists()


def test_a_model_is_not_taken_for_a_suite(model):
    with pytest.raises(InputError, match="models=model"):
        mpbench.run(model)


def test_a_constructor_may_take_a_layer_from_outside_and_a_forward_may_not(model, data):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = model

        def forward(self, images):
            return self.body(images)

    class Bypassing(Wrapper):
        def forward(self, images):
            return model(images)

    assert run(Wrapper(), data)[FIGURES].equals(run(model, data)[FIGURES])
    with pytest.raises(InputError, match="by a global or a closure"):
        run(Bypassing(), data)
