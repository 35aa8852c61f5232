"""The kernels that find scales, and the shortcuts for scaled sums, against general paths."""

import pytest
import torch
from cases import assert_all_same
from emulation import EmulatedBackend, EmulatedCard
from torch import nn

import mpbench
from mpbench.formats import parse_format
from mpbench.kernels import cuda_shapes, nvrtc
from mpbench.kernels.launch import BACKENDS, copy_into, using_backend
from mpbench.kernels.plans import Operation, plan_for, rounding_plan, scaling_plan
from mpbench.kernels.scale_rules import scale_rule
from mpbench.kernels.scaling import range_scales
from mpbench.kernels.shortcuts import terms_exact_in_float32
from mpbench.ops import block_sums, scaled_conv_gradients, whole_sums
from mpbench.ops.passes import Pass
from mpbench.ops.scales import Along, simulate, split

LAYERS = {
    "strided": lambda: (nn.Conv2d(40, 20, 3, 2, 1), (2, 40, 7, 9)),
    "pointwise": lambda: (nn.Conv2d(72, 35, 1), (2, 72, 5, 7)),
    "depthwise": lambda: (nn.Conv2d(35, 35, 3, 1, 1, groups=35), (2, 35, 9, 10)),
    "few channels a group": lambda: (nn.Conv2d(38, 57, 3, 2, 2, groups=19), (1, 38, 6, 7)),
    "long": lambda: (nn.Conv1d(600, 3, 4, padding="same", dilation=3), (1, 600, 5)),
    "linear": lambda: (nn.Linear(2100, 37), (3, 2100)),
    "tokens": lambda: (nn.Linear(70, 150), (2, 150, 70)),
}


def layer_and_input(name, flavour):
    torch.manual_seed(1)
    layer, shape = LAYERS[name]()
    x = torch.randn(shape) * torch.randn(shape).exp()
    if flavour == "special":
        x = x.relu()
        x.view(-1)[[5, -7]] = torch.tensor([torch.inf, torch.nan])
        layer.weight.data.view(-1)[1] = torch.nan
    if flavour == "largest":  # so that every term has one sign, and the sums pass 2^24
        x = 1 + torch.rand(shape) / 50
        layer.weight.data = -1 - torch.rand_like(layer.weight) / 50
        x[-1] = 0
        x.view(-1)[0] = 1
    return layer, x


def results_of(spec, name, flavour, device="cpu"):
    layer, x = layer_and_input(name, flavour)
    x = x.to(device).requires_grad_()
    model = mpbench.convert(layer, spec).to(device)
    out = model(x)
    out.backward(torch.randn(out.shape).to(device))
    return [out.detach().cpu(), x.grad.cpu(), model.weight.grad.cpu()]


def counting(monkeypatch, module, name):
    calls = []
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(1) or function(*a, **k))
    return calls


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("spec", "module", "function"),
    [
        *((spec, whole_sums, "_in_parts") for spec in ("int8/int32", "w4a8/int32", "uint8/int32")),
        *(
            (spec, block_sums, "sum_blocks")
            for spec in ("mxfp4/fp16", "nvfp4/e5m10:chunk3", "int4@mxint8:sr/e5m10:sr")
        ),
    ],
)
def test_a_shortcut_gives_the_bits_of_one_contraction_after_another(
    spec, module, function, name, monkeypatch
):
    calls = counting(monkeypatch, module, function)
    for flavour in ("normal", "special", "largest"):
        calls.clear()
        actual = results_of(spec, name, flavour)
        assert calls
        with monkeypatch.context() as patch:
            patch.setattr(Pass, "may_join_contractions", False)
            expected = results_of(spec, name, flavour)
        assert_all_same(actual, expected)
        assert [part.stride() for part in actual] == [part.stride() for part in expected]


@pytest.mark.parametrize("name", ["strided", "depthwise", "few channels a group", "linear"])
@pytest.mark.parametrize("spec", ["mxfp4/fp16", "int4@mxint8:sr/e5m10:sr:chunk3"])
def test_cuda_sums_blocks_as_the_cpu_does(spec, name, device):
    backend = EmulatedBackend(EmulatedCard()) if device == "cpu" else BACKENDS["cuda"]
    for flavour in ("normal", "special"):
        expected = results_of(spec, name, flavour)
        with using_backend(device, backend):
            assert_all_same(results_of(spec, name, flavour, device), expected)


@pytest.mark.parametrize(
    ("spec", "terms", "length"),
    [
        ("int8/int32", 133_144, 1040),
        ("int8/int32", 133_145, 0),  # which may saturate
        ("uint8/int32", 9, 258),
        ("int8/int16", 2, 1040),
        ("int8/int16", 3, 0),
        ("int8/int12/int32", 9, 0),
        ("int8/mitchell/int32", 9, 0),
        ("int8/fp16", 9, 0),
        ("e2m1fn:scaled/fixed24.12", 1, 0),
    ],
)
def test_only_sums_that_cannot_round_lose_their_order(spec, terms, length):
    assert terms_exact_in_float32(plan_for(spec).computes, terms) == length


def rule_of(text):
    target = parse_format(text)
    return scale_rule(target.scale, target.element, target.round_up)


def backend_for(emulated):
    return EmulatedBackend(EmulatedCard()) if emulated else BACKENDS["cpu"]


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize(
    ("shape", "order", "apart"),
    [
        ((3, 70_001), (0, 1), (0,)),
        ((2, 37, 5, 9), (0, 1, 2, 3), (0, 1)),
        ((2, 5, 9, 150), (0, 3, 1, 2), (0, 1)),
        ((7, 50, 3), (2, 0, 1), (2,)),
        ((4, 3), (0, 1), ()),
    ],
)
def test_a_range_is_that_of_the_finite_elements_in_any_layout(shape, order, apart, emulated):
    x = (torch.randn(shape) * torch.randn(shape).exp()).permute(order)[..., 1:]
    x[torch.rand(x.shape) < 0.05] = torch.nan
    x[torch.rand(x.shape) < 0.05] = -torch.inf
    rule = rule_of("uint8")
    with using_backend("cpu", backend_for(emulated)):
        found = range_scales(x, apart, rule)
    finite = x.nan_to_num(0, 0, 0)
    shared = [axis for axis in range(x.dim()) if axis not in apart]
    lows, highs = finite.amin(shared).clamp(max=0), finite.amax(shared).clamp(min=0)
    ranges = zip(lows.flatten().tolist(), highs.flatten().tolist(), strict=True)
    actual = zip(found.scale.flatten().tolist(), found.zero_point.flatten().tolist(), strict=True)
    assert list(actual) == [rule.reference(low, high, 0) for low, high in ranges]


@pytest.mark.parametrize("text", ["mxfp4:ceil:sr", "nvfp4", "uint4:block16", "nf4", "uint8"])
def test_rounding_in_one_pass_equals_elements_times_scales_on_each_device(text):
    target = parse_format(text)
    x = torch.randn(2, 70, 19) * torch.randn(2, 70, 19).mul(4).exp()
    x[0, :32] = 0
    x[1, 3, :2] = torch.tensor([torch.nan, torch.inf])
    for view, axis in ((x, 1), (x.mT, 2), (x.mT.contiguous(), 2)):
        along = Along((0,), axis, is_convolved=view.is_contiguous())
        values = split(view, target, along, seed=5).values()
        expected = values.flatten(axis, axis + 1).narrow(axis, 0, 70)
        for emulated in (False, True):
            with using_backend("cpu", backend_for(emulated)):
                assert_all_same([simulate(view, target, along, seed=5) + 0], [expected + 0])


@pytest.mark.parametrize("shape", [(2, 16, 4, 4), (3, 37, 7, 7), (1, 17, 40, 30), (2, 5, 9, 9)])
def test_a_copy_with_the_channels_last_has_every_element(shape):
    x = torch.randn(shape)
    padded = torch.zeros(shape[0], shape[2] + 2, shape[3] + 2, shape[1]).movedim(-1, 1)
    copy_into(padded[..., 1:-1, 1:-1], x)
    assert padded.equal(nn.functional.pad(x, [1] * 4))


@pytest.mark.parametrize("arch", [75, 89, 100])
def test_the_scale_kernels_compile_for_gpus(arch):
    text = {75: "mxfp4:sr", 89: "nvfp4", 100: "uint4:block16"}[arch]
    with_zero_point = rounding_plan(parse_format("uint8").element, Operation.RESCALE, True)
    for kernel in (
        cuda_shapes.extremes_kernel(),
        cuda_shapes.scaling_kernel(scaling_plan(rule_of(text))),
        cuda_shapes.rounding_kernel(with_zero_point),
    ):
        assert nvrtc.build(kernel.source, arch).read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["strided", "pointwise", "depthwise", "few channels a group"])
@pytest.mark.parametrize("spec", ["fp8-hybrid/e6m9:sr", "uint8/int16", "e4m3fn:scaled/h100"])
def test_a_weight_gradient_over_windows_equals_that_over_copied_taps(spec, name, monkeypatch):
    calls = counting(monkeypatch, scaled_conv_gradients, "_weight_gradient_over_windows")
    actual = [results_of(spec, name, flavour) for flavour in ("normal", "special")]
    assert len(calls) == 2
    monkeypatch.setattr(scaled_conv_gradients, "_taps_round_alike", lambda *_: False)
    for results, flavour in zip(actual, ("normal", "special"), strict=True):
        assert_all_same(results, results_of(spec, name, flavour))


def test_pytorch_gets_a_matrix_with_rows_of_whole_blocks():
    """Its last bits, and so a stored export's, depend on the rows' alignment."""
    values = simulate(torch.randn(3, 37), parse_format("nvfp4"), Along((0,), 1), seed=0)
    assert (values.shape, values.stride()) == ((3, 37), (48, 1))
