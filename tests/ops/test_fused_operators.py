"""Operators that run in one pass, against their separate steps and against MPFR."""

from functools import partial

import oracle
import pytest
import torch
from cases import FLAVOURS, data
from emulation import EmulatedBackend, EmulatedCard
from helpers import Function
from torch import nn
from torch.nn import functional as F

import mpbench
from mpbench.formats import parse_format, parse_spec
from mpbench.kernels import cuda_shapes, nvrtc
from mpbench.kernels.cpu import CpuBackend
from mpbench.kernels.fusion import Chain, Fusion
from mpbench.kernels.launch import fuse, using_backend
from mpbench.kernels.layout import DOUBLE, FLOAT
from mpbench.kernels.plans import fusion_plan
from mpbench.ops.operators.fused import FusedSteps
from mpbench.ops.precision import Precision

# The processor's own binary16, float32 lanes with two formats, and float64 lanes.
SPECS = ["e5m10", "e4m3fn/e5m6", "e5m4:ru"]
ACTIVATIONS = [
    F.relu,
    partial(F.relu6, inplace=True),
    F.hardswish,
    F.silu,
    partial(F.gelu, approximate="tanh"),
    partial(F.leaky_relu, negative_slope=0.1),
    partial(F.leaky_relu, negative_slope=0.3),
    partial(F.threshold, threshold=1.0, value=0.0),
    partial(F.threshold, threshold=1.0, value=-0.0),
]


class CountingBackend(CpuBackend):
    """Counts the chains that it runs."""

    chains = 0

    def fuse(self, *arguments):
        self.chains += 1
        super().fuse(*arguments)


def of_every_flavour(shape, spec):
    """Returns values that mix ties, tiny and huge numbers, zeros of both signs, and NaN."""
    generator = torch.Generator().manual_seed(torch.randint(2**30, ()).item())
    kinds = torch.stack([data(shape, spec, flavour, generator) for flavour in FLAVOURS])
    return kinds.gather(0, torch.randint(len(kinds), (1, *shape)))[0]


def batch_norm(channels, spec):
    norm = nn.BatchNorm2d(channels).eval()
    with torch.no_grad():
        for tensor in (norm.weight, norm.bias, norm.running_mean):
            tensor.normal_()
            tensor[::3] = of_every_flavour(tensor[::3].shape, spec)
        norm.running_var.uniform_(0, 3)
    return norm


def check_against_steps(module, spec, *inputs, device="cpu"):
    """An input that needs a gradient takes the separate steps."""
    converted = mpbench.convert(module, spec, ops="all").to(device)
    inputs = [x.to(device) for x in inputs]
    expected = converted(*(x.detach().requires_grad_() * 1 for x in inputs)).detach()
    with torch.no_grad():
        actual = converted(*inputs)
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))


def check_every_chain(spec, device="cpu"):
    x = of_every_flavour((2, 19, 9, 9), spec)
    y = of_every_flavour(x.shape, spec)
    channels_last = x.contiguous(memory_format=torch.channels_last)
    for image in (x, channels_last, x[:, :, :1, :3], x[..., ::2]):
        check_against_steps(batch_norm(19, spec), spec, image, device=device)
        check_against_steps(Function(F.hardswish), spec, image, device=device)
    for function in (torch.add, torch.mul):
        for a, b in [(x, y), (x, -x), (channels_last, y), (x, y[..., :1, :1]), (y[0, 0, 0], x)]:
            check_against_steps(Function(function), spec, a, b, device=device)


@pytest.mark.parametrize("spec", SPECS)
def test_chains_give_the_bits_of_their_steps(spec, device):
    check_every_chain(spec, device)


@pytest.mark.parametrize("spec", ["e4m3fn/e5m6", "e5m4:ru"])
def test_chains_on_the_emulated_gpu(spec):
    with using_backend("cpu", EmulatedBackend(EmulatedCard())):
        check_every_chain(spec)


@pytest.mark.parametrize("chain", Chain)
def test_chains_compile_for_cuda(chain):
    total = parse_format("e8m7:rz" if chain is Chain.ADD else "e5m10")
    kernel = cuda_shapes.fusion_kernel(fusion_plan(Fusion(chain, parse_format("e4m3fn"), total)))
    assert nvrtc.build(kernel.source, 89).read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize("spec", SPECS)
def test_normalising_rounds_as_mpfr_does(spec, device):
    operand, total = parse_spec(spec).operands, parse_spec(spec).sum
    x = of_every_flavour((200,), spec)
    others = mpbench.quantize(torch.randn(4, 200), operand)
    expected = []
    for value, (mean, scale, weight, bias) in zip(x.tolist(), others.T.tolist(), strict=True):
        value = oracle.round_value(oracle.EXACT.plus(value), operand)
        value = oracle.round_value(oracle.EXACT.sub(value, mean), total)
        value = oracle.round_value(oracle.EXACT.mul(value, scale), total)
        value = oracle.round_value(oracle.EXACT.mul(value, weight), total)
        expected.append(float(oracle.round_value(oracle.EXACT.add(value, bias), total)))
    others = others.to(device)
    actual = fuse(Fusion(Chain.NORMALISE, operand, total), x.to(device), others[0], other_gap=200)
    oracle.assert_same_bits(actual + 0.0, torch.tensor(expected) + 0.0)


@pytest.mark.parametrize("spec", ["e5m10", "e8m7"])
def test_tables_give_each_activation_of_every_value(spec, device):
    every_code = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = every_code.view(torch.float16 if spec == "e5m10" else torch.bfloat16).float()
    for activation in ACTIVATIONS:
        check_against_steps(Function(activation), spec, values.clone(), device=device)


def test_a_function_that_depends_on_the_layout_gets_no_table():
    fused = FusedSteps.for_call(Precision.parse("e5m10"), torch.ones(1))
    assert fused.look_up(lambda x: x * x.stride(0), torch.ones(3)) is None


@pytest.mark.parametrize(
    ("operand", "total", "lane"),
    [
        ("e5m10", "e5m10", FLOAT),
        ("e4m3fn", "e5m10", FLOAT),
        ("e5m11", "e5m11", DOUBLE),  # an addition would be rounded twice
        ("e5m10", "e5m4", DOUBLE),  # likewise, as the operands are wider than the sum
        ("e7m7", "e7m7", DOUBLE),  # a product could pass float32's range
        ("e5m4:ru", "e5m4:ru", DOUBLE),
    ],
)
def test_float32_lanes_are_taken_only_where_they_are_exact(operand, total, lane):
    assert Fusion(Chain.ADD, parse_format(operand), parse_format(total)).lane is lane


@pytest.mark.parametrize(
    ("spec", "chains"),
    [("e5m10", 3), ("e5m10:sr", 0), ("e5m10/fp32", 0), ("int8", 0), ("e5m10/e5m6/e5m10", 0)],
)
def test_which_specs_are_fused(spec, chains):
    model = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), Function(lambda x: x * x + 0.1)).eval()
    converted = mpbench.convert(model, spec, ops="all")
    backend = CountingBackend()
    with using_backend("cpu", backend):
        converted(torch.randn(2, 4, 3, 3))
        assert backend.chains == 0
        with torch.no_grad():
            converted(torch.randn(2, 4, 3, 3))
    assert backend.chains == chains
