"""OptimMP, loss scaling, the trainer and WAGE."""

import copy
import math

import pytest
import torch
from helpers import Residual
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mpbench
from mpbench import quantize
from mpbench.errors import InputError
from mpbench.formats.wage import Wage
from mpbench.optim import LossScaler, OptimMP
from mpbench.optim.wage import WageSGD, convert_to_wage, squared_error
from mpbench.train.evaluate import score
from mpbench.utils import trainer
from mpbench.zoo.small import lenet5, wage_small


def samples(count=16):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(count, 3, 9, 9, generator=generator), torch.arange(count) % 10)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_optimmp_rounds_each_part_at_its_point(kind, device):
    settings = {"lr": 0.1, **({"momentum": 0.9} if kind == "SGD" else {})}
    weight = nn.Parameter(torch.randn(30, device=device))
    master = nn.Parameter(weight.detach().clone())
    plain, inner = (getattr(torch.optim, kind)([w], **settings) for w in (master, weight))
    optimizer = OptimMP(inner, "e4m2", "e5m2", lambda x: quantize(x, "e6m5"), "e8m10")
    for _ in range(4):
        weight.grad = torch.randn_like(weight)
        master.grad = quantize(weight.grad, "e5m2")
        optimizer.step(), plain.step()
        master.data = quantize(master.data, "e8m10")
        for name in set(plain.state[master]) - {"step"}:
            plain.state[master][name] = quantize(plain.state[master][name], "e6m5")
        assert_identical(weight.data, quantize(master.data, "e4m2"))
        assert_identical(optimizer.state[weight], plain.state[master])


@pytest.mark.parametrize(("master", "expected"), [("e8m15", 0.75), (None, 1)])
def test_a_master_copy_keeps_small_updates(master, expected):
    weight = nn.Parameter(torch.ones(()))
    optimizer = OptimMP(torch.optim.SGD([weight], 0.01), weight_quant="e4m2", acc_quant=master)
    for _ in range(25):
        optimizer.step(lambda: (optimizer.zero_grad(), weight.backward()))
    assert weight.item() == expected


def test_the_master_copy_follows_weights_that_the_user_changes():
    weight = nn.Parameter(torch.ones(2))
    optimizer = OptimMP(torch.optim.SGD([weight], 0.1), weight_quant="e4m2", acc_quant="e8m15")
    weight.grad = torch.ones(2)
    optimizer.step()
    weight.data[0] = 5
    optimizer.step()
    assert optimizer.masters[weight].tolist() == pytest.approx([4.9, 0.8], abs=1e-3)


def test_the_trainer_refuses_another_models_optimizer_and_takes_any_target():
    model = Residual()
    with pytest.raises(InputError, match="make the optimizer after it"):
        trainer(
            mpbench.convert(model, "e5m3"), samples(), optimizer=torch.optim.SGD(model.parameters())
        )
    pairs = TensorDataset(samples().tensors[0], torch.randn(16, 10))
    first, second = trainer(model, pairs, pairs, 2, loss=nn.functional.mse_loss)
    assert second["loss"] < first["loss"]
    assert first["train_accuracy"] is first["test_accuracy"] is None


def test_optimmp_has_groups_schedulers_and_copies():
    a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer = OptimMP(torch.optim.SGD([a], 0.5), "e5m5", acc_quant="e8m15")
    optimizer.add_param_group({"params": [b], "lr": 0.25})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
        a.grad, b.grad = torch.ones(2), torch.ones(2)
        optimizer.step(), scheduler.step()
    assert (a[0].item(), b[0].item()) == (0.25, 0.625)
    assert_identical(copy.deepcopy(optimizer).state_dict(), optimizer.state_dict())


def test_loss_scaling_saves_small_gradients_and_skips_overflow(device):
    def step(scaler):
        layer = mpbench.convert(nn.Linear(1, 1, bias=False), "e4m2").to(device)
        nn.init.zeros_(layer.weight)
        loss = layer(torch.ones(1, device=device)).sum() * 2**-12
        return scaler.step(loss, torch.optim.SGD(layer.parameters(), 1)), layer.weight.item()

    assert step(LossScaler(1, dynamic=False)) == (True, 0)
    scaler, static = LossScaler(2**21), LossScaler(2**21, dynamic=False)
    assert [step(scaler) for _ in range(3)] == [(False, 0), (False, 0), (True, -(2**-12))]
    assert (scaler.scale, scaler.skipped) == (2**19, 2)
    assert (step(static), static.scale, static.skipped) == ((False, 0), 2**21, 1)
    for _ in range(199):
        step(scaler)
    assert scaler.scale == 2**20


def train_stochastically(epochs, device, seed=0, **settings):
    torch.manual_seed(seed)
    model = mpbench.convert(nn.Sequential(nn.Dropout(0.1), Residual()), "e5m4:sr", ops="all")
    adam = torch.optim.AdamW(model.to(device).parameters(), 0.01)
    optimizer = OptimMP(adam, "e5m4:sr", None, "e8m7:sr", "e8m12:sr")
    settings |= {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "progress": False}
    loader = DataLoader(samples(), 8, shuffle=True)
    history = trainer(model, loader, samples(), epochs, 0, 8, optimizer, device, 2**19, **settings)
    return history, model.state_dict(), optimizer.state_dict()


def test_four_steps_equal_two_a_checkpoint_and_two_more(tmp_path, device):
    whole = train_stochastically(2, device)
    assert whole[0][-1]["steps"] == 4
    assert 0 < whole[0][-1]["skipped_steps"] < 3
    train_stochastically(1, device, checkpoint=tmp_path / "run.pt")
    resumed = train_stochastically(2, device, seed=5, checkpoint=tmp_path / "run.pt")
    assert resumed[0] == whole[0]
    assert_identical(resumed[1:], whole[1:])


def test_bad_checkpoints_are_refused_and_kept(tmp_path):
    path, model = tmp_path / "run.pt", Residual()
    trainer(model, samples(), num_epochs=1, checkpoint=path)
    whole = path.read_bytes()
    with pytest.raises(InputError, match="another run's checkpoint"):
        trainer(Residual(num_classes=11), samples(), checkpoint=path)
    with pytest.raises(InputError, match="trained in other specs"):
        trainer(mpbench.convert(model, "e5m3"), samples(), checkpoint=path)
    assert path.read_bytes() == whole
    path.write_bytes(whole[:-100])
    with pytest.raises(InputError, match="not a whole checkpoint"):
        trainer(model, samples(), checkpoint=path)
    torch.save({"mpbench_checkpoint": 2}, path)
    with pytest.raises(InputError, match="format version 2"):
        trainer(model, samples(), checkpoint=path)


def test_tensorboard_gets_every_histogram_and_changes_nothing(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logged = train_stochastically(2, "cpu", log_dir=tmp_path)
    assert_identical(logged[1:], train_stochastically(2, "cpu")[1:])
    log = events.EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in log.Scalars("loss")] == [0, 1, 2, 3]
    kinds = ("weight_stored", "weight_rounded", "output", "gradient", "gradient_rounded")
    assert {f"1.stem/{kind}" for kind in kinds} <= set(log.Tags()["histograms"])
    trainer(mpbench.convert(Residual(), "e5m4"), samples(), None, 1, log_dir=tmp_path / "plain")
    log = events.EventAccumulator(str(tmp_path / "plain")).Reload()
    for pair in (kinds[:2], kinds[3:]):
        before, after = (log.Histograms(f"fc/{kind}")[0].histogram_value.max for kind in pair)
        assert before != after == quantize(torch.tensor(before), "e5m4").item()


def test_a_run_that_diverges_stops_early_with_its_statistics_whole(capsys):
    model = mpbench.convert(Residual(), "e2m1")
    nn.init.constant_(model.stem.weight, 3)
    history = trainer(model, samples(200), num_epochs=5, batch_size=2)
    assert history.divergence == "the loss was not finite for 30 steps, up to step 30"
    assert "diverged" in capsys.readouterr().err
    assert model.block[1].running_mean.isfinite().all()


@pytest.mark.parametrize(
    ("spec", "init_scale", "expected"),
    [("e5m5", "auto", 1024), ("e5m5:sat", "auto", 1), ("fp32", "auto", 1), ("e5m5", None, 1)],
)
def test_scaling_is_off_where_overflow_would_go_unseen(spec, init_scale, expected):
    history = trainer(mpbench.convert(Residual(), spec), samples(), None, 1, init_scale=init_scale)
    assert history[0]["loss_scale"] == expected


def test_ties_and_logits_that_are_not_finite():
    logits = torch.tensor([[1, 1, 0], [0, 1, math.nan], [0, math.inf, 0], [0, 0, 1]])
    found = [t.tolist() for t in score(logits, torch.tensor([1, 1, 1, 1]))]
    assert found == [[0, -1, -1, 2], [True, False, False, True], [True, False, False, False]]


def test_a_wage_step_is_the_papers():
    def fixed(x, bits):
        sigma = 2.0 ** (1 - bits)
        return (x.clamp(sigma - 1, 1 - sigma) / sigma).round() * sigma

    def shift(x):
        return 2.0 ** round(math.log2(x))

    layers = nn.Linear(300, 40, bias=False), nn.ReLU(), nn.Linear(40, 10, bias=False)
    model = convert_to_wage(nn.Sequential(*layers), Wage(2, 6, 8, 5))
    stored = [w.detach().double() for w in model.parameters()]
    assert all(torch.equal(w, fixed(w, 8)) and 0.7 < w.abs().max() <= 0.75 for w in stored)
    x, labels = 2 * torch.rand(7, 300) - 1, torch.arange(7)
    w1, w2 = (fixed(w, 2) / max(shift(0.75 / math.sqrt(3 / w.shape[1])), 1) for w in stored)
    a0 = fixed(x.double(), 6)
    hidden = a0 @ w1.T
    a1 = fixed(hidden.relu(), 6)
    out = fixed(a1 @ w2.T, 6)
    e2 = out - nn.functional.one_hot(labels, 10)
    e2 = fixed(e2 / shift(e2.abs().max()), 5)
    e1 = e2 @ w2 * (hidden > 0) * (hidden <= 1 - 2**-5)
    e1 = fixed(e1 / shift(e1.abs().max()), 5)

    assert torch.equal(model(x).double(), out)
    squared_error(model(x), labels).backward()
    WageSGD(model.parameters(), Wage(2, 6, 8, 5), lr=8).step()
    for weight, before, g in zip(model.parameters(), stored, (e1.T @ a0, e2.T @ a1), strict=True):
        assert torch.equal(weight.grad.double(), g)
        steps, wanted = (before - weight) * 128, 8 * g / shift(g.abs().max())
        assert ((steps == wanted.floor()) | (steps == wanted.ceil())).all()
        assert abs((steps - wanted).mean()) < 2 / math.sqrt(g.numel())


def test_wage_refuses_biases_and_batch_normalisation():
    with pytest.raises(InputError, match="no biases, and layer 'conv1'"):
        convert_to_wage(lenet5((1, 28, 28), 10), Wage())
    with pytest.raises(InputError, match="no batch normalisation"):
        convert_to_wage(wage_small((1, 8, 8), 4).append(nn.BatchNorm1d(4, affine=False)), Wage())
