"""Segmentation's scores, against torchmetrics and SciPy, and every command on its models."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import scenes
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from scenes import MIXED_SIZES, save, write_scenes
from scipy.stats import bootstrap
from torch.nn.functional import cross_entropy, interpolate
from torchmetrics.classification import MulticlassAccuracy, MulticlassJaccardIndex
from torchvision.transforms.functional import normalize, to_tensor

import mpbench
from mpbench.data.masks import VOID
from mpbench.models.small_segmenter import SmallUNet
from mpbench.tasks.segmentation.task import Segmentation

CAMVID = Path(__file__).parents[3] / "shared" / "data" / "camvid"
BY_COLOUR = ("--models=scenes:by_colour", "--task=segmentation", "--pretrained")
TRAINING = ("--opt=adamw", "--lr=0.03", "--epochs=4", "--batch-size=2")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    counts = (("train", 8), ("val", 8))
    return write_scenes(tmp_path_factory.mktemp("scenes"), counts=counts, sizes=MIXED_SIZES)


@pytest.fixture
def command(cli, data):
    def command(name, *flags, status=0):
        printed = cli(name, "--data", data, "--device=cpu", *flags, status=status)
        return " ".join((printed.out + printed.err).split())

    return command


def normalised(image):
    return normalize(to_tensor(image), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@torch.no_grad()
def torchmetrics_figures(model, folder, classes, preprocess=normalised):
    """Scores a folder's validation images with no code of mpbench's."""
    miou = MulticlassJaccardIndex(classes, ignore_index=255)
    accuracy = MulticlassAccuracy(classes, average="micro", ignore_index=255)
    for path in sorted(Path(folder, "images", "val").iterdir()):
        mask = torch.tensor(np.array(Image.open(Path(folder, "masks", "val", f"{path.stem}.png"))))
        logits = model.eval()(preprocess(Image.open(path))[None])
        logits = logits["out"] if isinstance(logits, dict) else logits
        predictions = interpolate(logits, mask.shape, mode="bilinear").argmax(1)
        for metric in (miou, accuracy):
            metric.update(predictions, mask[None].long())
    return [100 * float(metric.compute()) for metric in (miou, accuracy)]


def figures_of(row):
    return [float(row["miou"]), float(row["pixel_accuracy"])]


def noisy_logits(masks, classes=4, noise=1.0):
    right = torch.nn.functional.one_hot(masks.clamp(min=0), classes).permute(0, 3, 1, 2)
    return right + noise * torch.randn(right.shape)


def test_the_metrics_and_the_loss_equal_torchmetrics_and_pytorch():
    masks = torch.randint(-1, 4, (5, 6, 7))
    masks[0] = VOID
    logits = noisy_logits(masks, classes=6)
    logits[:, 5] = -9  # so class 4 is only predicted, and class 5 is not even that
    task = Segmentation()
    figures = task.summarise(task.score(logits, masks))
    miou = MulticlassJaccardIndex(6, ignore_index=VOID)(logits, masks)
    accuracy = MulticlassAccuracy(6, average="micro", ignore_index=VOID)(logits, masks)
    assert figures_of(figures) == pytest.approx([100 * float(miou), 100 * float(accuracy)])
    torch.testing.assert_close(
        task.loss(logits, masks), cross_entropy(logits, masks, ignore_index=VOID)
    )
    assert task.loss(logits[:1], masks[:1]) == 0


def test_a_pixel_that_is_not_finite_is_wrong():
    masks = torch.tensor([[[0, 0, 1, 1]]])
    logits = noisy_logits(masks, classes=2, noise=0)
    logits[0, 0, 0, 0] = torch.inf
    task = Segmentation()
    expected = {"miou": 75, "pixel_accuracy": 75, "nonfinite": 100}
    assert task.summarise(task.score(logits, masks)) == expected


def test_an_output_that_is_no_class_of_the_data_adds_none_to_the_mean():
    logits = noisy_logits(torch.tensor([[[0, 2, 1, 1]]]), classes=3, noise=0)
    task = Segmentation(scored_outputs=(0, 1))
    assert task.headline_of(task.score(logits, torch.tensor([[[0, 0, 1, 1]]]))) == 75


def test_intervals_and_paired_tests_agree_with_scipys_bootstrap():
    masks = torch.randint(4, (60, 6, 6))
    logits = noisy_logits(masks, noise=0.7)
    task = Segmentation()
    baseline = task.score(logits, masks)
    scores = task.score(logits + 0.1 * torch.randn_like(logits), masks)

    def miou(part, images):
        return 100 * (part["intersections"][images].sum(0) / part["unions"][images].sum(0)).mean()

    def accuracy(part, images):
        return 100 * part["intersections"][images].sum() / part["pixels"][images].sum()

    figures = task.compare(scores, baseline)
    columns = [(miou, "miou", "p_value"), (accuracy, "pixel_accuracy", "pixel_accuracy_p_value")]
    for metric, name, p_value in columns:
        ours, theirs = (
            bootstrap(
                [np.arange(60)],
                lambda images, metric=metric, part=part: metric(part, images),
                n_resamples=2000,
                method="percentile",
                random_state=1,
            )
            for part in (scores, baseline)
        )
        interval = figures[f"{name}_low"], figures[f"{name}_high"]
        assert interval == pytest.approx(tuple(ours.confidence_interval), abs=0.3)
        gaps = ours.bootstrap_distribution - theirs.bootstrap_distribution
        turned = min(np.mean(gaps <= 0), np.mean(gaps >= 0))
        assert figures[p_value] == pytest.approx(min(2 * turned, 1), abs=0.08)


@pytest.mark.parametrize(("images", "p_value"), [(1, 1), (3, 0.25), (20, 2 / 1001)])
def test_a_few_images_prove_no_gap(images, p_value):
    masks = torch.randint(4, (images, 6, 6))
    task = Segmentation()
    worse, perfect = (task.score(noisy_logits(masks, noise=noise), masks) for noise in (2, 0))
    figures = task.compare(worse, perfect)
    assert figures["p_value"] == p_value
    assert (figures["miou_low"] is None) == (images == 1)


def test_a_suites_figures_equal_torchmetrics_on_images_of_several_sizes(command, results, data):
    command("run", *BY_COLOUR, "--grid=e4m1/fp32,int8,w4a8+ptq")
    rows = results()
    for row, spec in zip(rows, ["fp32", "e4m1/fp32"], strict=False):
        expected = torchmetrics_figures(mpbench.convert(scenes.by_colour(), spec), data, 3)
        assert figures_of(row) == pytest.approx(expected, abs=1e-3)
    for row in rows:
        assert 60 < float(row["miou_low"]) < float(row["miou"]) < float(row["miou_high"])
        assert row["mac_coverage"] == "100.0"
    assert "1,000 bootstrap resamples" in Path("mpbench-runs/default/results.md").read_text()
    assert "0 cells computed" in command("run", *BY_COLOUR, "--grid=e4m1/fp32,int8,w4a8+ptq")
    assert results() == rows


def test_the_small_model_implies_the_task_trains_and_reloads(command, results, data):
    command("run", "--models=unet_small", "--grid=fp32", *TRAINING, "--lr=0.01", "--epochs=8")
    (weights,) = Path("mpbench-runs/default/weights").iterdir()
    model = SmallUNet(3, 3)
    model.load_state_dict(load_file(weights))
    expected = torchmetrics_figures(model, data, 3)
    assert expected[0] > 40
    assert figures_of(results()[0]) == pytest.approx(expected, abs=1e-3)
    command("run", "--models=unet_small", "--grid=fp32", "--checkpoint", weights, "--out=again")
    assert figures_of(results("again")[0]) == figures_of(results()[0])


def test_a_factory_trains_in_a_format(command, results):
    flags = ("--models=scenes:trainable", "--task=segmentation", "--augment=crop,flip")
    command("run", *flags, "--mode=train", "--grid=bf16/fp32", *TRAINING)
    baseline, simulated = (float(row["miou"]) for row in results())
    assert min(baseline, simulated) > 80
    assert "gradient SNR" in command("explain", *flags, "--mode=train", "--grid=bf16/fp32")


def test_one_logit_serves_for_two_classes(cli, results):
    write_scenes("two", classes=(), save_mask=lambda mask, path: save(mask == 1, path))
    flags = ("--models=scenes:one_logit", "--task=segmentation", "--data=two", "--device=cpu")
    cli("run", *flags, "--grid=fp32", *TRAINING, "--epochs=10")
    assert float(results()[0]["miou"]) > 75


def test_classes_in_another_order_stop_the_run_until_a_class_map_matches_them(command, results):
    flags = ("--models=scenes:by_colour_in_another_order", *BY_COLOUR[1:], "--grid=fp32")
    assert "no better than chance" in command("run", *flags, status=1)
    Path("outputs.txt").write_text("Blue\ndark\nred")
    command("run", *flags, "--class-map=outputs.txt")
    command("run", *BY_COLOUR, "--grid=fp32", "--out=plain")
    assert figures_of(results()[0]) == figures_of(results("plain")[0])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--models=resnet18"], "give --task segmentation"),
        (["--models=resnet18", "--task=segmentation"], "resnet18 is a classifier"),
        (["--models=scenes:classifier", "--task=segmentation"], "[image, class, height, width]"),
        (["--models=scenes:one_logit", "--task=segmentation"], "3 classes are expected"),
        (["--models=unet_small", "--task=classification"], "is a model for segmentation"),
        (["--models=unet_small", "--data=mnist"], "mnist is no folder"),
        (["--models=unet_small", "--crop-pct=0.9"], "leave --crop-pct out"),
    ],
)
def test_what_does_not_fit_the_task_is_refused_before_any_work(command, flags, cause):
    assert cause in command("run", *flags, status=2)
    assert not Path("mpbench-runs").exists()


def test_explain_and_search_give_figures_that_run_repeats(command, cli, results):
    command("run", *BY_COLOUR, "--grid=e2m1/fp32", "--out=studied")
    baseline, lossy = (float(row["miou"]) for row in results("studied"))
    explained = command("explain", *BY_COLOUR, "--grid=e2m1/fp32", "--out=studied")
    assert f"{lossy:.1f}%" in explained
    assert "Remedy:" in explained
    command("search", *BY_COLOUR, "--grid=e2m1/fp32,int8", "--max-drop=1", "--out=studied")
    cli("run", "studied/best.yaml", "--out=best")
    assert float(results("best")[1]["miou"]) > baseline - 2 > lossy
    cli("report", "studied", "--out=shown", "--write=md,html")
    for text in ("mIoU", "Explain: ", "Search: "):
        assert text in Path("shown/report.md").read_text()
    assert "mIoU by model and format" in Path("shown/report.html").read_text()


def test_accumulators_and_vectors_take_images_of_several_sizes(command):
    assert "bits hold every sum" in command("accumulators", *BY_COLOUR, "--grid=int8")
    flags = (*BY_COLOUR, "--grid=int8/int32", "--only=head")
    command("vectors", *flags, "--samples=6", "--out=vectors")
    assert [6, 3, 8, 12] in lists_in(json.loads(Path("vectors/manifest.json").read_text()))
    assert "only 6 of the images" in command("vectors", *flags, "--samples=7", status=2)


def lists_in(document):
    if isinstance(document, dict):
        return [found for value in document.values() for found in lists_in(value)]
    if isinstance(document, list):
        return [document, *(found for value in document for found in lists_in(value))]
    return []


def test_exports_score_as_the_suite_does(command, results, data):
    command("run", *BY_COLOUR, "--grid=int4")
    command("export", *BY_COLOUR, "--grid=int4", "--out=model.safetensors")
    loaded = mpbench.load("model.safetensors", scenes.by_colour())
    assert torchmetrics_figures(loaded, data, 3) == pytest.approx(
        figures_of(results()[1]), abs=1e-3
    )


@pytest.mark.slow
def test_an_onnx_export_gives_the_same_logits(command):
    flags = ("--models=unet_small", "--grid=int8", *TRAINING, "--allow-chance")
    command("export", *flags, "--out=model.safetensors")
    command("export", *flags, "--out=model.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession("model.onnx", options)
    images = normalised(scenes.scene("v00")[0])[None]
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    expected = mpbench.load("model.safetensors", SmallUNet(3, 3)).eval()(images).detach().numpy()
    assert np.abs(logits - expected).max() < 0.05 * np.abs(expected).max()


@pytest.mark.parametrize(
    "name",
    [
        "lraspp_mobilenet_v3_large",
        pytest.param("deeplabv3_mobilenet_v3_large", marks=pytest.mark.zoo),
        pytest.param("fcn_resnet50", marks=pytest.mark.zoo),
    ],
)
def test_torchvisions_families_load_local_weights_and_are_covered(name, cli, results, monkeypatch):
    published = torchvision.models.get_model_weights(name).DEFAULT
    auxiliary = {} if name.startswith("lraspp") else {"aux_loss": True}
    model = torchvision.models.get_model(name, weights_backbone=None, **auxiliary)
    for module in model.modules():  # so that random weights give outputs that follow the image
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model(torch.randn(2, 3, 64, 64))
    monkeypatch.setattr(torch.hub, "get_dir", lambda: "hub")
    path = Path("hub", "checkpoints", Path(published.url).name)
    path.parent.mkdir(parents=True)
    torch.save(model.state_dict(), path)
    classes = published.meta["categories"]
    write_scenes("voc", counts=[("val", 1)], sizes=[(24, 26)], classes=classes)
    with torch.no_grad():  # the mask is what torchvision's own pipeline predicts
        logits = model.eval()(published.transforms()(Image.open("voc/images/val/v00.png"))[None])
    predictions = interpolate(logits["out"], (24, 26), mode="bilinear").argmax(1)
    save(predictions[0].byte().numpy(), "voc/masks/val/v00.png")
    assert len(predictions.unique()) > 1

    flags = ("--models", name, "--data=voc", "--device=cpu")
    cli("run", *flags, "--grid=fp32", "--out=published")
    assert figures_of(results("published")[0]) == [100, 100]
    cli("run", *flags, "--grid=bf16/fp32", "--checkpoint", path)
    baseline, simulated = results()
    assert figures_of(baseline) == [100, 100]
    assert (simulated["status"], simulated["mac_coverage"]) == ("ok", "100.0")


@pytest.mark.slow
@pytest.mark.skipif(not CAMVID.is_dir(), reason="needs CamVid")
def test_the_shipped_suite_passes_35_miou_on_camvid_as_torchmetrics_scores_it(cli, results):
    cli("run", "segmentation", "--data", CAMVID, "--device=cpu", "--grid=fp32", "--out=camvid")
    (weights,) = Path("camvid/weights").iterdir()
    model = SmallUNet(3, 11)
    model.load_state_dict(load_file(weights))
    figures = figures_of(results("camvid")[0])
    assert figures[0] >= 35
    assert figures == pytest.approx(torchmetrics_figures(model, CAMVID, 11), abs=1e-3)
