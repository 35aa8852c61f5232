"""Operators other than products: against PyTorch in e8m23, and step by step against MPFR."""

import itertools
import math
from functools import partial

import gmpy2
import numpy as np
import oracle
import pytest
import torch
from cases import FLAVOURS, assert_all_same, data
from helpers import Function, outputs_and_gradients
from torch import nn
from torch.nn import functional as F

import mpbench
from mpbench.conversion.routing import logging_operators
from mpbench.errors import InputError, UnsupportedProductError
from mpbench.formats import parse_format, parse_spec
from mpbench.kernels.launch import combine
from mpbench.kernels.plans import Operation

IMAGE = (3, 4, 7, 6)
SPECS = ["e5m3", "e4m3fn/e5m5/e5m6:rz", "e5m2/e6m4:chunk3", "e5m4:kahan"]
EXACT_OPERATIONS = {
    Operation.ADD: oracle.EXACT.add,
    Operation.MULTIPLY: oracle.EXACT.mul,
    Operation.DIVIDE: oracle.EXACT.div,
}


class Reference:
    """The steps of docs/operators.md, on arrays."""

    def __init__(self, text):
        self.spec = parse_spec(text)

    def enter(self, tensor):
        return oracle.quantize(tensor.detach().cpu(), self.spec.operands)

    def step(self, function, *arrays, formats=()):
        """Computes a function exactly, and rounds it to `formats` and then to the sum's."""

        def on_numbers(*values):
            value = function(*map(gmpy2.mpfr, values))
            for target in (*formats, self.spec.sum):
                value = oracle.round_value(value, target)
            return float(value)

        with gmpy2.context(precision=400):
            return np.vectorize(on_numbers, otypes=[float])(*arrays)

    def add(self, a, b):
        return self.step(lambda x, y: x + y, a, b)

    def mul(self, a, b):
        return self.step(lambda x, y: x * y, a, b, formats=[self.spec.product or self.spec.sum])

    def div(self, a, b):
        return self.step(lambda x, y: x / y, a, b)

    def sum(self, x, axes):
        rows = np.moveaxis(x, axes, range(-len(axes), 0))
        rows = rows.reshape(*rows.shape[: -len(axes)], -1)
        sums = np.apply_along_axis(lambda terms: oracle.accumulate(terms, self.spec), -1, rows)
        return np.expand_dims(sums, axes)

    def mean(self, x, axes):
        return self.div(self.sum(x, axes), float(np.prod([x.shape[axis] for axis in axes])))


def run(module, spec, *inputs, device="cpu"):
    """Returns a random gradient of the output, and the output followed by the other gradients."""
    converted = mpbench.convert(module, spec, ops="all").to(device)
    gradient = torch.randn_like(module(*(x.clone() for x in inputs)))
    on_device = [x.to(device) for x in inputs]
    results = outputs_and_gradients(converted, on_device, gradient.to(device))
    return gradient, [result + 0.0 for result in results]  # which turns -0 into +0


def assert_equal_to(results, arrays):
    expected = [
        torch.tensor(array + 0.0).float().reshape(result.shape)
        for array, result in zip(arrays, results, strict=True)
    ]
    assert_all_same(results, expected)


def operands_of_every_flavour(name, generator):
    return torch.cat([data((50,), name, flavour, generator) for flavour in FLAVOURS])


def check_rounded_once(operation, a, b, exact_values, target, device):
    seed = 7
    expected = []
    for index, value in enumerate(exact_values):
        random_bits = oracle.splitmix(seed, index)
        expected.append(float(oracle.round_value(gmpy2.mpfr(value, 1000), target, random_bits)))
    rounded = combine(operation, a.to(device), None if b is None else b.to(device), target, seed)
    oracle.assert_same_bits(rounded + 0.0, torch.tensor(expected) + 0.0)


@pytest.mark.parametrize("name", ["e4m2", "e4m3fn:sat", "bf16:ru", "e8m23:sr", "e5m2:ro:nosub"])
@pytest.mark.parametrize("operation", [*EXACT_OPERATIONS, Operation.NARROW])
def test_each_step_is_rounded_once(operation, name, device):
    target = parse_format(name)
    generator = torch.Generator().manual_seed(0)
    a = operands_of_every_flavour(name, generator)
    b = operands_of_every_flavour(name, generator)
    b = b[torch.randperm(len(b))]
    for stride in (1, 2):
        if operation is Operation.NARROW:
            near_ties = mpbench.quantize(a, "e8m3").double() * (1 + 2**-40 * b.sign().double())
            x = near_ties[::stride]
            check_rounded_once(operation, x, None, x.tolist(), target, device)
        else:
            x, y = a[::stride], b[::stride]
            exact_values = map(EXACT_OPERATIONS[operation], x.tolist(), y.tolist())
            check_rounded_once(operation, x, y, exact_values, target, device)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(
    ("make", "view", "axes", "weight_shape"),
    [
        (partial(nn.BatchNorm2d, 4), (2, 4, 3, 2), (0, 2, 3), (1, 4, 1, 1)),
        (partial(nn.BatchNorm2d, 4), (2, 4, 3, 2), (), (1, 4, 1, 1)),
        (partial(nn.InstanceNorm2d, 4, affine=True), (2, 4, 3, 2), (2, 3), (1, 4, 1, 1)),
        (partial(nn.LayerNorm, (3, 2)), (2, 4, 3, 2), (2, 3), (1, 1, 3, 2)),
        (partial(nn.GroupNorm, 2, 4), (2, 2, 2, 6), (2, 3), (1, 2, 2, 1)),
    ],
)
def test_normalisation_rounds_where_the_manual_says(make, view, axes, weight_shape, spec, device):
    training = len(axes) > 0
    norm = make().train(training)
    ref = Reference(spec)
    for tensor in norm.state_dict().values():
        if tensor.dim() > 0:
            tensor.uniform_(0.5, 2)
    inputs = torch.randn(2, 4, 3, 2)
    gradient, results = run(norm, spec, inputs, device=device)

    x = ref.enter(inputs).reshape(view)
    weight = ref.enter(norm.weight).reshape(weight_shape)
    bias = ref.enter(norm.bias).reshape(weight_shape)
    if training:
        centred = ref.add(x, -ref.mean(x, axes))
        variance = ref.mean(ref.mul(centred, centred), axes)
    else:
        centred = ref.add(x, -ref.enter(norm.running_mean).reshape(weight_shape))
        variance = ref.enter(norm.running_var).reshape(weight_shape)
    scale = ref.step(lambda value: gmpy2.rec_sqrt(value + 1e-5), variance)
    normalised = ref.mul(centred, scale)
    out = ref.add(ref.mul(normalised, weight), bias)

    gradient = ref.enter(gradient).reshape(view)
    weighted = ref.mul(gradient, weight)
    if training:
        through_variance = ref.mul(normalised, ref.mean(ref.mul(weighted, normalised), axes))
        weighted = ref.add(ref.add(weighted, -ref.mean(weighted, axes)), -through_variance)
    shared_axes = tuple(axis for axis, size in enumerate(weight_shape) if size == 1)
    weight_gradient = ref.sum(ref.mul(gradient, normalised), shared_axes)
    bias_gradient = ref.sum(gradient, shared_axes)
    assert_equal_to(results, [out, ref.mul(weighted, scale), weight_gradient, bias_gradient])


@pytest.mark.parametrize("spec", SPECS)
def test_softmax_rounds_where_the_manual_says(spec, device):
    ref = Reference(spec)
    inputs = torch.randn(3, 9, 2)
    x = ref.enter(inputs)
    shifted = ref.add(x, -x.max(1, keepdims=True))
    powers = ref.step(gmpy2.exp, shifted)
    total = ref.sum(powers, (1,))

    gradient, results = run(nn.Softmax(1), spec, inputs, device=device)
    gradient = ref.enter(gradient)
    out = ref.div(powers, total)
    weighted_mean = ref.sum(ref.mul(gradient, out), (1,))
    assert_equal_to(results, [out, ref.mul(out, ref.add(gradient, -weighted_mean))])

    gradient, results = run(nn.LogSoftmax(1), spec, inputs, device=device)
    gradient = ref.enter(gradient)
    out = ref.add(shifted, -ref.step(gmpy2.log, total))
    spread = ref.mul(ref.step(gmpy2.exp, out), ref.sum(gradient, (1,)))
    assert_equal_to(results, [out, ref.add(gradient, -spread)])


@pytest.mark.parametrize("spec", SPECS)
def test_global_pooling_is_the_mean_of_each_channel(spec, device):
    ref = Reference(spec)
    inputs = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    _, results = run(nn.AdaptiveAvgPool2d(1), spec, inputs, device=device)
    assert_equal_to(results[:1], [ref.mean(ref.enter(inputs), (2, 3))])


def outputs_reading(position):
    """Lists the outputs that read a position, with a kernel of 3, stride 2 and padding 1."""
    return [output for output in range(3) if abs(2 * output - position) <= 1]


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("kind", [nn.AvgPool2d, nn.MaxPool2d])
def test_pooling_rounds_where_the_manual_says(kind, spec, device):
    averages = kind is nn.AvgPool2d
    ref = Reference(spec)
    inputs = torch.randn(1, 1, 6, 5)
    gradient, results = run(kind(3, 2, 1), spec, inputs, device=device)
    gradient = ref.enter(gradient)[0, 0]
    padded = np.pad(ref.enter(inputs)[0, 0], 1, constant_values=0 if averages else -math.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3))[::2, ::2]
    out = ref.mean(windows, (2, 3)) if averages else windows.max((2, 3))

    terms = np.zeros((6, 5, 2, 2))  # of each input's gradient, which up to 2 x 2 outputs read
    for i, j in np.ndindex(6, 5):
        for m, row in enumerate(outputs_reading(i)):
            for n, column in enumerate(outputs_reading(j)):
                place_in_window = (i + 1 - 2 * row) * 3 + (j + 1 - 2 * column)
                if averages:
                    terms[i, j, m, n] = ref.div(gradient[row, column], 9.0)
                elif windows[row, column].argmax() == place_in_window:
                    terms[i, j, m, n] = gradient[row, column]
    assert_equal_to(results, [out, ref.sum(terms, (2, 3))])


@pytest.mark.parametrize("spec", SPECS)
def test_elementwise_operators_round_where_the_manual_says(spec, device):
    ref = Reference(spec)
    inputs = torch.randn(5, 3), torch.rand(3) + 0.5
    a, b = map(ref.enter, inputs)

    def sigmoid(x):
        return 1 / (1 + gmpy2.exp(-x))

    # For each function, its output and its operands' gradients, from the output's gradient g.
    definitions = {
        torch.add: lambda g: (ref.add(a, b), g, ref.sum(g, (0,))),
        torch.sub: lambda g: (ref.add(a, -b), g, ref.sum(-g, (0,))),
        torch.mul: lambda g: (ref.mul(a, b), ref.mul(g, b), ref.sum(ref.mul(g, a), (0,))),
        torch.div: lambda g: (
            ref.div(a, b),
            ref.div(g, b),
            ref.sum(-ref.mul(ref.div(g, b), ref.div(a, b)), (0,)),
        ),
        lambda x, _: x * 0.3: lambda g: [ref.mul(t, float(np.float32(0.3))) for t in (a, g)],
        lambda x, _: x.sum(0): lambda g: (ref.sum(a, (0,)), np.broadcast_to(g, a.shape)),
        lambda x, _: x.mean(): lambda g: (ref.mean(a, (0, 1)), np.full(a.shape, ref.div(g, 15.0))),
        lambda x, _: x.sigmoid(): lambda g: (
            ref.step(sigmoid, a),
            ref.step(lambda x, e: e * sigmoid(x) * sigmoid(-x), a, g),
        ),
    }
    for function, define in definitions.items():
        gradient, results = run(Function(function), spec, *inputs, device=device)
        assert_equal_to(results, define(ref.enter(gradient)))


def accumulate_in_place(x):
    y = x * 2
    y += x
    y *= x
    y -= 1
    y /= 3
    y **= 2
    return y.sigmoid_().mul(1).relu_()


LIKE_PYTORCH = [
    nn.BatchNorm2d(4),
    nn.BatchNorm2d(4, affine=False, momentum=None),
    nn.BatchNorm2d(4).eval(),
    nn.InstanceNorm2d(4, track_running_stats=True),
    nn.GroupNorm(2, 4),
    nn.RMSNorm(6),
    nn.LayerNorm((7, 6), bias=False),
    nn.LocalResponseNorm(3),
    F.normalize,
    nn.Softmax(1),
    nn.LogSoftmax(-1),
    nn.Softmin(2),
    nn.Softmax2d(),
    nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    nn.AvgPool2d((2, 3), 2, 1, ceil_mode=True, count_include_pad=False),
    nn.AvgPool2d(2, divisor_override=3),
    nn.AvgPool3d(2, 1),
    nn.AdaptiveAvgPool2d((3, None)),
    nn.AdaptiveAvgPool2d(1),
    nn.AdaptiveAvgPool3d((5, 2, 9)),
    nn.AdaptiveMaxPool2d((4, 4)),
    nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    nn.MaxPool2d(2, 1, dilation=2),
    nn.MaxPool3d(2),
    lambda x: F.max_pool1d(x[0], 2) + F.avg_pool1d(x[1], 2) + F.adaptive_avg_pool1d(x[2], 3),
    lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    lambda x: F.lp_pool2d(x, 2, 2),
    nn.ReLU(),
    nn.ReLU6(),
    nn.LeakyReLU(),
    nn.ELU(),
    nn.SELU(),
    nn.GELU("tanh"),
    nn.SiLU(),
    nn.Mish(),
    nn.Hardswish(),
    nn.Hardsigmoid(),
    nn.Tanh(),
    nn.Softplus(),
    nn.Softsign(),
    nn.LogSigmoid(),
    nn.Threshold(0.1, 2),
    nn.PReLU(4),
    nn.PReLU(),
    nn.GLU(1),
    nn.Sequential(nn.BatchNorm2d(4), nn.Hardswish(inplace=True)),
    nn.Sequential(nn.GroupNorm(2, 4, affine=False), nn.ReLU(inplace=True)),
    accumulate_in_place,
    lambda x: (2 - x) / (1 + x.exp()) + 1 / (x**2 + 1) - 2**x + x * (x > 0),
    lambda x: torch.sub(x, x[0], alpha=3) + torch.pow(x.abs() + 1, x[:, :1]) + x.abs().rsqrt() / 99,
    lambda x: torch.addcmul(x, x[0], x, value=2) + x.lerp(x[1], 0.3) + x.addcdiv(x, x.exp()),
    lambda x: x.sum() + x.mean(axis=(2, 3), keepdims=True) + x.sum(-1, True) + x[0, 0, 0, 0].sum(),
    lambda x: x.var((1, 2)) + x.std((1, 2), False) + x.var(False) + torch.var_mean(x, (1, 2))[1],
    lambda x: x.norm(dim=(2, 3)) + x.norm(p=1) + torch.linalg.vector_norm(x, 3, (2, 3)),
    lambda x: torch.batch_norm(x, x[0, :, 0, 0], None, None, None, True, 0.1, 1e-5, False),
]


@pytest.mark.parametrize("spec", ["e8m23", "e8m22/fp32"])
@pytest.mark.parametrize("number", range(len(LIKE_PYTORCH)))
def test_wide_formats_give_pytorchs_results(number, spec, device):
    module = LIKE_PYTORCH[number]
    if not isinstance(module, nn.Module):
        module = Function(module)
    x = torch.randn(IMAGE, device=device)
    plain = mpbench.convert(module, "fp32").to(device)
    converted = mpbench.convert(module, spec, ops="all").to(device)
    torch.testing.assert_close(
        outputs_and_gradients(converted, [x]),
        outputs_and_gradients(plain, [x]),
        atol=2e-4,
        rtol=1e-4,
    )
    torch.testing.assert_close(converted.state_dict(), plain.state_dict())
    out = mpbench.convert(module, "e5m3", ops="all").to(device)(x)
    oracle.assert_same_bits(out, mpbench.quantize(out, "e5m3"))


def test_ops_and_rules_choose_the_kinds():
    kinds = {
        "norm": nn.LayerNorm(6),
        "pool": nn.AvgPool2d(2),
        "softmax": nn.Softmax(1),
        "activation": nn.GELU(),
        "elementwise": Function(lambda x: x + x.flip(0)),
    }
    x = torch.randn(IMAGE)
    for chosen, (kind, module) in itertools.product(kinds, kinds.items()):
        by_ops = mpbench.convert(module, "e5m3", ops=[chosen])
        by_rule = mpbench.convert(module, "fp32", layers={f"op:{chosen}": "e5m3"})
        with logging_operators() as log:
            assert torch.equal(by_ops(x), module(x)) == (kind != chosen)
        assert log == [("", kind)]
        if kind == chosen:
            assert torch.equal(by_ops(x), by_rule(x))
        else:
            with pytest.raises(InputError, match="matches no operator"):
                by_rule(x)


def test_standardising_weights_stays_in_float32():
    from timm.layers import ScaledStdConv2d

    layer = ScaledStdConv2d(4, 4, 3)
    x = torch.randn(IMAGE)
    assert torch.equal(
        mpbench.convert(layer, "e5m3", ops="all")(x), mpbench.convert(layer, "e5m3")(x)
    )


def test_what_a_kind_cannot_simulate_is_an_error():
    model = nn.Sequential(Function(lambda x: x.cumsum(0)))
    assert mpbench.convert(model, "e5m3")(torch.ones(2)).tolist() == [1, 2]
    with pytest.raises(UnsupportedProductError, match=r"layer '0'.*cumsum.*'0=fp32'"):
        mpbench.convert(model, "e5m3", ops="elementwise")(torch.ones(2))
    with pytest.raises(InputError, match="did you mean 'norm'"):
        mpbench.convert(model, "e5m3", ops="pool,nrom")


@pytest.mark.parametrize("function", [lambda x: x * torch.tensor(1j), lambda x: x.cfloat().exp()])
def test_complex_numbers_are_refused(function):
    with pytest.raises(InputError, match="complex64"):
        mpbench.convert(Function(function), "e5m3", ops="all")(torch.ones(2))
