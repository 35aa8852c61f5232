"""`metric=` and `loss=`."""

import numpy as np
import pandas
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss
from user_objects import SPEC, classified_by, measured_by, small_cnn

import mpbench
from mpbench.errors import InputError

pytestmark = pytest.mark.usefixtures("cli")  # for its empty folder


def run(model, data, **keys):
    return mpbench.run(models=model, data=data, **{"grid": SPEC, "progress": False} | keys)


def error(outputs, targets):
    return (outputs - targets).abs()


@torch.no_grad()
def outputs_of(model, data):
    """Gives the outputs in float32 and in the spec, which no suite has had a part in."""
    return [each(data.tensors[0]) for each in (model, mpbench.convert(model, SPEC))]


@pytest.fixture
def model():
    return small_cnn(1)


@pytest.fixture
def data(model):
    return measured_by(model)


def test_each_metric_has_its_figure_an_interval_and_a_paired_test(model, data, cli):
    r2 = torchmetrics.R2Score()
    metrics = {"mae": error, "mean_mae": l1_loss, "r2": r2}
    frame = run(model, data, metric=metrics, batch_size=13, grid=[SPEC, "e8m23/fp32"])

    targets = data.tensors[1]
    for row, outputs in enumerate(outputs_of(model, data)):
        assert frame.mae[row] == pytest.approx(l1_loss(outputs, targets).item(), rel=1e-4)
        whole = torchmetrics.functional.r2_score(outputs, targets).item()
        assert frame.r2[row] == pytest.approx(whole, rel=1e-4)  # and not the batches' mean
        errors = error(outputs, targets)
        half_width = 1.96 * errors.std().item() / len(errors) ** 0.5
        assert frame.mae_high[row] - frame.mae_low[row] == pytest.approx(2 * half_width, rel=0.15)
    np.testing.assert_allclose(frame.mean_mae_low, frame.mae_low, rtol=1e-5)
    assert ((frame.r2_low < frame.r2) & (frame.r2 < frame.r2_high)).all()
    assert frame.mae_diff[1] == pytest.approx(frame.mae[1] - frame.mae[0])
    assert frame.p_value[1] < 0.01
    assert frame.r2_p_value[1] < 0.01
    assert r2.total == 0

    pandas.testing.assert_frame_equal(mpbench.load_results("mpbench-runs/default"), frame)
    assert "lower mae is better" in " ".join(
        cli("report", "mpbench-runs/default", "--write=none").out.split()
    )


def accuracy(outputs, targets):
    return (outputs.argmax(1) == targets).float().mean()


@pytest.mark.parametrize(
    ("metric", "keys", "direction"),
    [
        (accuracy, {}, "higher"),
        (cross_entropy, {}, "lower"),
        (accuracy, {"higher_is_better": False}, "lower"),
    ],
)
def test_a_metrics_direction_is_found_by_trying_it(metric, keys, direction, capsys):
    model = small_cnn()
    run(model, classified_by(model), metric=metric, grid="fp32", progress=True, **keys)
    assert f"{direction} {metric.__name__} is better" in " ".join(capsys.readouterr().out.split())


def test_accuracy_as_a_metric_equals_the_built_in_one(small_data):
    keys = {"epochs": 1, "limit": 50}
    expected = run("mlp", small_data, **keys).top1
    np.testing.assert_allclose(
        100 * run("mlp", small_data, metric=accuracy, **keys).accuracy, expected
    )


def test_a_model_that_squeezes_may_end_on_a_lone_sample(model, data):
    expected = run(model, data, metric={"mae": error}, batch_size=13).mae
    images, targets = data.tensors
    squeezing = nn.Sequential(model, nn.Flatten(0))
    for metric in (error, l1_loss):
        frame = run(squeezing, (images, targets[:, 0]), metric={"mae": metric}, batch_size=13)
        np.testing.assert_allclose(frame.mae, expected, rtol=1e-6)


def test_images_as_outputs_are_scored_one_at_a_time():
    def psnr(outputs, targets):
        return -10 * mse_loss(outputs, targets).log10()

    model, images = (
        nn.Conv2d(3, 3, 1),
        torch.randn(6, 3, 6, 6) * torch.arange(1, 7).view(-1, 1, 1, 1),
    )
    expected = np.mean([psnr(model(image), image).item() for image in images])
    assert run(model, (images, images), metric=psnr).psnr[0] == pytest.approx(expected, rel=1e-5)


def test_an_overflow_is_a_result(model, data):
    images, targets = data.tensors
    frame = run(model, (images * 1e6, targets), metric=l1_loss)
    assert list(frame.status) == ["ok", "ok"]
    assert (frame.nonfinite[1], frame.p_value[1]) == (100, 0)
    assert np.isnan(frame.l1_loss[1])


def test_a_loss_trains_and_alone_is_the_metric_too(model, data):
    splits = {"train": measured_by(model, 200), "test": data}
    untrained = small_cnn(1)
    before = run(untrained, splits, loss=nn.MSELoss(), grid="fp32")
    keys = {"mode": "train", "epochs": 4, "batch_size": 20, "lr": 0.02}
    after = run(untrained, splits, loss=nn.MSELoss(), **keys)
    assert (after.loss < before.loss[0] / 2).all()


def test_a_classifier_keeps_its_metrics_under_another_loss():
    model = small_cnn()
    splits = {"train": classified_by(model), "test": classified_by(model)}
    keys = {"mode": "train", "epochs": 3, "lr": 0.1, "batch_size": 8, "grid": "fp32"}
    wrong = run(model, splits, loss=lambda *batch: -cross_entropy(*batch).clamp(max=9), **keys)
    assert wrong.top1[0] < run(model, splits, **keys).top1[0] - 20


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metric": "mae"}, "must be a function"),
        ({"metric": nn.L1Loss}, "give an instance"),
        ({"metric": {"model": error}}, "the name of another column"),
        ({"metric": lambda outputs, targets: outputs.std()}, "give higher_is_better"),
        ({"metric": lambda outputs, targets: error(outputs[:, 0], targets)}, "so they broadcast"),
        (
            {"metric": lambda *batch: error(*batch)[:2], "higher_is_better": False},
            r"gives the shape \(2, 1\)",
        ),
        ({"metric": lambda outputs: 0, "higher_is_better": True}, "failed on outputs of"),
        ({"metric": error, "mode": "train"}, "give loss="),
        ({"metric": error, "loss": lambda *_: torch.ones(()), "mode": "train"}, "the loss failed"),
    ],
)
def test_a_faulty_function_is_refused_before_any_work(model, data, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(model, {"train": measured_by(model), "test": data}, **keys)
    assert not (tmp_path / "mpbench-runs").exists()


def test_targets_that_lack_an_axis_are_paired_however_the_metric_is_written(model, data):
    images, column = data.tensors
    metrics = {
        "plain": l1_loss,
        "by_hand": lambda outputs, targets: error(outputs, targets).mean(),
        "in_numpy": lambda outputs, targets: np.abs(outputs.numpy() - targets.numpy()).mean(),
        "squeezing": lambda outputs, targets: error(outputs.squeeze(), targets).mean(),
        "indexing": lambda outputs, targets: l1_loss(outputs[:, 0], targets),
        "widening": lambda outputs, targets: error(outputs, targets[:, None]).mean(),
    }
    others = {"bias": lambda outputs, targets: (outputs - targets).mean()}
    row = run(model, (images, column[:, 0]), metric=metrics | others, grid="fp32").iloc[0]
    errors = model(images).detach() - column
    assert list(row[list(metrics)]) == pytest.approx([errors.abs().mean().item()] * 6, rel=1e-4)
    assert row.bias == pytest.approx(errors.mean().item(), abs=1e-6)

    flat = nn.Sequential(model, nn.Flatten(0))
    assert run(flat, data, metric=l1_loss, grid="fp32").l1_loss[0] == pytest.approx(row.plain)


@pytest.mark.parametrize("loss", [mse_loss, binary_cross_entropy_with_logits])
def test_targets_that_lack_an_axis_train_as_those_that_have_it(model, data, loss):
    images, column = data.tensors
    column = (column > column.median()).float()
    keys = {"loss": loss, "mode": "train", "epochs": 2, "batch_size": 13, "grid": "fp32"}
    flat, shaped = (
        run(model, {"train": (images, targets), "test": (images, targets)}, **keys).loss[0]
        for targets in (column[:, 0], column)
    )
    assert flat == shaped


def test_a_broadcast_that_no_reshaping_mends_is_refused(model, data):
    def squeezing(outputs, targets):
        return l1_loss(outputs.squeeze(), targets)

    with pytest.raises(InputError, match=r"metric squeezing failed.*Using a target size"):
        run(model, data, metric=squeezing, higher_is_better=False)
    flat = nn.Sequential(model, nn.Flatten(0)), (data.tensors[0], data.tensors[1][:, 0])
    with pytest.raises(InputError, match="reshapes only one of them"):
        run(*flat, metric=lambda outputs, targets: error(outputs, targets[:, None]).mean())
    splits = {"train": measured_by(model), "test": data}
    with pytest.raises(InputError, match=r"loss failed.*Using a target size"):
        run(model, splits, metric=error, loss=squeezing, mode="train")


@pytest.mark.parametrize(("split", "name"), [("test", "sample"), ("train", "training sample")])
def test_a_target_that_is_nan_is_refused_by_its_sample(model, data, split, name):
    splits = {"train": measured_by(model), "test": data}
    splits[split].tensors[1][17] = torch.nan
    with pytest.raises(InputError, match=f"the target of {name} 17 holds NaN"):
        run(model, splits, loss=mse_loss, mode="train")


def test_inputs_that_are_no_images_are_called_inputs(capsys):
    run(nn.Linear(4, 1), (torch.randn(9, 4), torch.randn(9)), metric=l1_loss, progress=True)
    assert "Linear: inputs of shape 4, as given." in " ".join(capsys.readouterr().out.split())
