"""Integer sums, directed rounding and stochastic rounding give the same bits in float32 lanes."""

import math

import cases
import pytest
import torch
from emulation import EmulatedBackend, EmulatedCard, force_kernel
from oracle import assert_same_bits

import mpbench
from mpbench.kernels import launch
from mpbench.kernels.layout import DOUBLE, FLOAT
from mpbench.kernels.plans import contraction_plan, general_plan, plan_for

# A spec, its lane on a CPU, and its lane on a GPU.
LANES = [
    ("int8/int16", FLOAT, FLOAT),
    ("int8/int24:wrap", FLOAT, FLOAT),
    ("uint8/int32", FLOAT, FLOAT),
    ("int8/int16/int24", FLOAT, FLOAT),
    ("fixed8.4/fixed16.8", FLOAT, FLOAT),
    ("int12/int32", DOUBLE, FLOAT),
    ("int13/int32", DOUBLE, DOUBLE),
    ("int8/int32:chunk4", DOUBLE, DOUBLE),
    ("e4m2:rz", FLOAT, FLOAT),
    ("e5m10:ru", DOUBLE, FLOAT),
    ("e5m10:sr", FLOAT, FLOAT),
    ("e4m3fn/e6m5:sr", FLOAT, FLOAT),
    ("fp16/fp16:sr", DOUBLE, FLOAT),
    ("e6m9:sr", FLOAT, FLOAT),
    ("e7m8:sr", DOUBLE, DOUBLE),
    ("e4m3/e5m22:rz", DOUBLE, DOUBLE),
]


@pytest.mark.parametrize(("spec", "on_cpu", "on_gpu"), LANES)
def test_the_choice_of_lane(spec, on_cpu, on_gpu):
    assert plan_for(spec).lane is on_cpu
    assert plan_for(spec, for_gpu=True).lane is on_gpu


def gpu_plan(arithmetic, for_gpu):
    """Returns a GPU's plan, even for the CPU's kernels, which get through far more terms."""
    return contraction_plan(arithmetic, for_gpu=True)


def emulated(tile_number):
    return launch.using_backend("cpu", force_kernel(EmulatedBackend(EmulatedCard()), tile_number))


@pytest.mark.parametrize("spec", ["e5m10:sr", "e6m9:sr3", "fp16/fp16:sr", "e5m10:rd"])
def test_long_sums_whose_additions_are_inexact(spec, monkeypatch):
    """An addition's error decides a stochastic rounding about once in 2^14 steps."""
    shape = cases.Product((60, 300), (130, 300))
    for flavour in cases.FLAVOURS:
        monkeypatch.setattr(launch, "contraction_plan", general_plan)
        expected = cases.compute(shape, spec, flavour).results
        monkeypatch.setattr(launch, "contraction_plan", gpu_plan)
        cases.assert_all_same(cases.compute(shape, spec, flavour).results, expected)


@pytest.mark.parametrize("spec", ["e5m10:sr", "e5m10:sr1", "e5m10:rd"])
def test_tiny_terms_beside_a_power_of_two(spec, monkeypatch):
    """Float32 loses each term, and the step below a power of two is half the one above."""
    a = torch.full((64, 600), 2.0**-9)
    a[:, 0] = 32
    b = torch.full((600, 64), -(2.0**-7)) * torch.tensor([1, -1, 1.5, -1.5]).repeat(16)
    b[0] = 32

    def product():
        torch.manual_seed(0)
        return mpbench.matmul(a, b, spec)

    with emulated(-2):
        on_gpu = product()
    on_cpu = product()
    monkeypatch.setattr(launch, "contraction_plan", general_plan)
    assert_same_bits(on_cpu, product())
    assert_same_bits(on_gpu, product())


def integer_sums(a, b, bits, wraps):
    """Returns a @ b, added term by term in int64."""
    half = 1 << (bits - 1)
    sums = torch.zeros(len(a), b.shape[1], dtype=torch.int64)
    for column, row in zip(a.long().T, b.long(), strict=True):
        sums += torch.outer(column, row)
        sums = (sums + half) % (2 * half) - half if wraps else sums.clamp(-half, half - 1)
    return sums


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize(
    ("operand_bits", "bits"), [(8, 5), (8, 16), (8, 24), (8, 25), (8, 26), (8, 32), (12, 32)]
)
def test_integer_sums_that_reach_their_ends_and_come_back(operand_bits, bits, wraps, monkeypatch):
    top = 2 ** (operand_bits - 1) - 1
    generator = torch.Generator().manual_seed(0)
    a = torch.randint(top * 7 // 8, top + 1, (4, 5200), generator=generator).float()
    b = torch.randint(top * 7 // 8, top + 1, (5200, 8), generator=generator).float()
    a[:, 0] = b[0] = top  # so that every scale is 1
    b[:, ::2] *= -1
    a[1, 2600:] *= -1
    a[2, 1::2] *= -1
    spec = f"int{operand_bits}/int{bits}" + (":wrap" if wraps else "")
    expected = integer_sums(a, b, bits, wraps).float()
    a[3, 700] = expected[3] = math.nan

    monkeypatch.setattr("mpbench.ops.passes.Pass.may_join_contractions", False)
    assert_same_bits(mpbench.matmul(a, b, spec), expected)
    with emulated(None):
        assert_same_bits(mpbench.matmul(a, b, spec), expected)


def test_a_split_sum_in_the_largest_tile():
    backend = force_kernel(EmulatedBackend(EmulatedCard()), 0)
    for flavour in ("normal", "nan"):
        cases.check_against_cpu(backend, cases.Product((9, 1100), (5, 1100)), "int8/int32", flavour)
