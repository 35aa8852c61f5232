"""Whole models through `calibrate(..., steps=...)`."""

import copy
import pickle
import threading
import weakref

import pytest
import torch
from oracle import assert_same_bits
from torch import nn

import mpbench
from mpbench.conversion.adjustments import layers_with
from mpbench.errors import InputError
from mpbench.transforms.calibration_batches import BatchReservoir
from mpbench.transforms.model_inputs import ModelInputs
from mpbench.transforms.omissions import LayersLeftWarning

SIZES = torch.tensor([0.02, 1, 30, 0.3, 4, 0.1, 1, 9])


def network(activation=nn.ReLU):
    """Its first layer's outputs differ in size, and the next layer's weights make up for it."""
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        activation(),
        nn.Conv2d(8, 8, 1, bias=False),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.ConvTranspose2d(8, 4, 2, stride=2),
        nn.Flatten(),
        nn.Linear(4 * 8 * 8, 5),
    )
    with torch.no_grad():
        model[0].weight.mul_(SIZES.view(-1, 1, 1, 1))
        model[0].bias.mul_(SIZES)
        model[2].weight.div_(SIZES.view(-1, 1, 1))
    return model.eval()


def images(count=48):
    return torch.randn(count, 3, 8, 8) + 0.5


@torch.no_grad()
def error(model, original, x):
    return float((model(x) - original(x)).square().mean())


@pytest.mark.parametrize(
    "spec",
    [
        *("w4a8", "uint4/int32", "int4:block32", "e2m1fn:scaled", "e4m2/fp16"),
        *("fixed6.3/fp32", "mxfp4", "nvfp4", "int4@fp32", "int5:sr@int8"),
    ],
)
def test_the_steps_lower_the_error_on_new_samples(spec):
    model, batches, x = network(), images().split(16), images(200)
    narrow = mpbench.convert(model, spec)
    direct = mpbench.calibrate(narrow, batches)
    fitted = mpbench.calibrate(narrow, batches, steps="ptq")
    assert error(fitted, model, x) < 0.8 * error(direct, model, x)
    assert all(map(torch.equal, narrow.parameters(), model.parameters()))


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse", "dynamic"])
def test_a_fitted_model_repeats_and_is_stored_whole(method, tmp_path):
    model, batches, x = network(nn.GELU), images().split(16), images(4)
    narrow = mpbench.convert(model, "w4a8/int32")
    fitted = mpbench.calibrate(narrow, batches, method, steps="ptq")
    assert layers_with(fitted, "input_gain")
    assert hasattr(fitted[2], "added_bias")

    mpbench.export(fitted, tmp_path / "fitted.safetensors", x)
    fresh = mpbench.convert(network(nn.GELU), "w4a8/int32")
    fresh.load_state_dict(fitted.state_dict())
    for other in (
        mpbench.calibrate(narrow, batches, method, steps=["bias", "gptq", "clip", "equalize"]),
        mpbench.load(tmp_path / "fitted.safetensors", network(nn.GELU)),
        pickle.loads(pickle.dumps(fitted)),
        fresh,
    ):
        assert_same_bits(other(x), fitted(x))


def test_a_gain_is_folded_through_relu_but_not_through_gelu():
    batches, x = images().split(16), images()
    for activation, is_folded in ((nn.ReLU, True), (nn.GELU, False)):
        model = network(activation)
        narrow = mpbench.convert(model, "fp32", layers={"2": "int8"})
        fitted = mpbench.calibrate(narrow, batches, steps="equalize")
        assert layers_with(fitted, "input_gain") == ([] if is_folded else ["2"])
        assert error(fitted, model, x) < 0.01 * error(mpbench.calibrate(narrow, batches), model, x)
        assert_same_bits(mpbench.convert(fitted, "fp32")(x), mpbench.convert(model, "fp32")(x))


def test_a_gain_is_not_folded_into_an_output_that_is_read_elsewhere():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, _, self.second, *_ = network()

        def forward(self, x):
            x = self.first(x).relu()
            return self.second(x) + x

    narrow = mpbench.convert(Residual(), "fp32", layers={"second": "int8"})
    fitted = mpbench.calibrate(narrow, [images()], steps="equalize")
    assert layers_with(fitted, "input_gain") == ["second"]


def test_a_step_that_fails_on_the_held_out_samples_is_dropped():
    layer = nn.Linear(20, 5)
    x = torch.rand(16, 20) + 1
    narrow = mpbench.convert(layer, "int3@fp32")
    assert not mpbench.calibrate(narrow, [x], steps="bias").bias.equal(layer.bias)
    x[12:] *= -1
    assert mpbench.calibrate(narrow, [x], steps="bias").bias.equal(layer.bias)


def test_steps_that_help_a_layer_and_harm_the_model_are_dropped():
    class Cancelling(nn.Module):
        """Two layers' errors cancel, until the only one that can be fitted is."""

        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(20, 5, bias=False)
            self.register_buffer("twin", self.layer.weight.detach().clone())

        def forward(self, x):
            return x[:, :5] + self.layer(x) - nn.functional.linear(x, self.twin)

    model, x = Cancelling(), torch.rand(64, 20) + 1
    with pytest.warns(LayersLeftWarning) as caught:
        fitted = mpbench.calibrate(mpbench.convert(model, "int3@fp32"), [x], steps="gptq+bias")
    assert str(caught[-1].message).endswith("were dropped: 'gptq', 'bias'")
    assert_same_bits(fitted.layer.weight, model.layer.weight)


def test_float32_weights_take_the_equalised_ranges_away():
    model, x = network(), images()
    narrow = mpbench.convert(model, "int8")
    fitted = mpbench.calibrate(narrow, [x], steps="ptq")
    expected = fitted(x)
    fitted.load_state_dict(dict(fitted.state_dict()))
    assert_same_bits(fitted(x), expected)
    fitted.load_state_dict(model.state_dict())
    assert error(fitted, model, x) < 2 * error(mpbench.calibrate(narrow, [x]), model, x)


def test_gains_leave_room_in_a_format_that_overflows():
    layer, x = nn.Linear(20, 5), torch.rand(32, 20) * 0.01
    with torch.no_grad():
        layer.weight.mul_(4000)
    fitted = mpbench.calibrate(mpbench.convert(layer, "fp32@e2m2/fp32"), [x], steps="equalize")
    assert 3.5 / 8 < (x * fitted.input_gain).max() < 3.5 / 2


@pytest.mark.parametrize(("value", "message"), [(0.5, "all the same"), (torch.nan, "holds NaN")])
def test_useless_samples_are_refused(value, message):
    narrow = mpbench.convert(nn.Linear(4, 2), "e4m3/fp32")
    with pytest.raises(InputError, match=message):
        mpbench.calibrate(narrow, [torch.full((8, 4), value)], steps="ptq")


def test_fitting_twice_keeps_the_first_fits_buffers():
    model, batches, x = network(nn.GELU), images().split(16), images(200)
    once = mpbench.calibrate(mpbench.convert(model, "w6a6"), batches, steps="ptq")
    twice = mpbench.calibrate(once, batches, steps="ptq")
    assert error(twice, model, x) < 3 * error(once, model, x)


def test_layers_that_cannot_be_fitted_are_named_and_left():
    twice, tied, other = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
    other.weight = tied.weight
    computed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
    model = nn.Sequential(twice, twice, tied, other, computed, nn.Linear(6, 3))
    with pytest.warns(LayersLeftWarning, match="cannot fit these layers: '0', '2', '3', '4'$"):
        fitted = mpbench.calibrate(mpbench.convert(model, "int3"), [torch.rand(64, 6)], steps="ptq")
    assert all(map(torch.equal, fitted[:5].parameters(), model[:5].parameters()))
    assert not fitted[5].bias.equal(model[5].bias)


def test_memory_holds_the_inputs_of_one_layer_at_a_time():
    outputs, counts = [], []

    def note(layer, inputs, output):
        outputs.append(weakref.ref(output))
        counts.append(sum(reference() is not None for reference in outputs))

    peaks = []
    for depth in (4, 12):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(depth)))
        for block in model:
            block[1].register_forward_hook(note)
        mpbench.calibrate(mpbench.convert(model, "int4"), torch.randn(3, 8, 4), steps="ptq")
        peaks.append(max(counts))
    assert peaks[1] <= peaks[0] + 2  # a thread that has just ended may not have let go yet


def test_a_models_error_reaches_the_caller_and_leaves_no_thread():
    class Picky(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            if len(x) == 5:
                raise ValueError("not five")
            return y

    threads = threading.active_count()
    narrow = mpbench.convert(nn.Sequential(Picky(4, 4), nn.Linear(4, 4)), "int4")
    with pytest.raises(ValueError, match="not five"):
        mpbench.calibrate(narrow, torch.randn(21, 4).split(8), "dynamic", steps="ptq")
    assert threading.active_count() == threads


def test_a_model_in_training_keeps_its_mode_and_its_statistics():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    before = copy.deepcopy(model[1].running_mean)
    fitted = mpbench.calibrate(mpbench.convert(model, "int4"), [torch.rand(32, 4)], steps="ptq")
    assert all(module.training for module in fitted.modules())
    assert_same_bits(fitted[1].running_mean, before)


def test_the_steps_draw_their_batches_from_the_whole_loader():
    kept = BatchReservoir(samples=128)
    reused = torch.zeros(16, 1)
    for number in range(200):
        kept.offer(ModelInputs((reused.fill_(number),), {}))
    numbers = {int(batch.args[0][0]) for batch in kept.batches}
    assert len(numbers) == 8
    assert min(numbers) < 100 < max(numbers)


@pytest.mark.parametrize(
    ("settings", "count", "message"),
    [
        ({"steps": "gtpq"}, 8, "no post-training step 'gtpq'.*gptq"),
        ({"method": "ptq"}, 8, "give it as steps='ptq'"),
        ({"steps": "ptq", "samples": 1}, 8, "at least 2 samples"),
        ({"steps": "ptq"}, 1, "at least 2 samples"),
    ],
)
def test_bad_settings_are_refused(settings, count, message):
    with pytest.raises(InputError, match=message):
        mpbench.calibrate(mpbench.convert(network(), "int4"), [images(count)], **settings)
