"""Tensor cores, against recordings of real ones, exact integers, and the GPU that is at hand."""

import ctypes
import math

import cases
import numpy as np
import oracle
import pytest
import torch
from conftest import SHARED_IMAGES
from emulation import EmulatedBackend, EmulatedCard
from oracle import assert_same_bits

import mpbench
from mpbench.formats import parse_spec
from mpbench.formats.units import GPUS
from mpbench.kernels import nvrtc
from mpbench.kernels.cuda import Gpu
from mpbench.kernels.launch import BACKENDS, using_backend

RECORDINGS = SHARED_IMAGES.parent / "tensor-cores" / "recorded.npz"
PAIRS = [f"{name}/{gpu}" for gpu, names in GPUS.items() for name in names]
CARDS = {80: "a100", 89: "ada", 90: "h100", 100: "b200"}

# d[16, 8] = a[16, 16] b[8, 16]^T + d. The fragments are laid out as the PTX manual gives for
# mma.m16n8k16: a lane's quad is its row, and its place in the quad its pair of columns.
MMA = r"""
struct Job { const unsigned *a, *b; float* d; };
extern "C" __global__ void run(const Job job) {
  const int warp = blockIdx.x * 8 + threadIdx.x / 32, row = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
  const unsigned *a = job.a + warp * 128 + row * 8 + pair, *b = job.b + warp * 64 + row * 8 + pair;
  float* d = job.d + warp * 128 + row * 8 + 2 * pair;
  asm("mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[64]), "+f"(d[65])
      : "r"(a[0]), "r"(a[64]), "r"(a[4]), "r"(a[68]), "r"(b[0]), "r"(b[4]));
}
"""  # noqa: E501


def expected_product(a, b, text, initial=None):
    spec = parse_spec(text)
    x, w = (oracle.quantize(t, spec.operands) for t in (a, b))
    c = np.zeros((len(a), b.shape[1])) if initial is None else initial.expand(len(a), b.shape[1])
    c = c if spec.unit or initial is None else oracle.quantize(c, spec.sum)
    sums = [
        oracle.accumulate(zip(x[m], w[:, n], strict=True), spec, initial=float(c[m, n]))
        for m, n in np.ndindex(*c.shape)
    ]
    return torch.tensor(sums, dtype=torch.float32).view(c.shape)


@pytest.mark.skipif(not RECORDINGS.exists(), reason="needs Khattak and Mikaitis's recordings")
@pytest.mark.parametrize("emulated", [False, True])
def test_every_recorded_case(emulated):
    assert len(PAIRS) == 17
    backend = EmulatedBackend(EmulatedCard()) if emulated else BACKENDS["cpu"]
    with np.load(RECORDINGS) as recorded, using_backend("cpu", backend):
        for pair in PAIRS:
            a, b, c, d = (
                torch.tensor(recorded[f"{pair.replace('/', '.')}.{key}"]) for key in "abcd"
            )
            found = mpbench.matmul(a[:, None], b[..., None], pair, initial=c.view(400, 1, 1))
            assert_same_bits(found.flatten(), d.flatten() + 0.0)
            if not c.any():
                assert_same_bits(mpbench.matmul(a[:, None], b[..., None], pair), found)


@pytest.mark.parametrize("spec", [*PAIRS, "e5m2/h100:promote96", "e8m23/unit:terms100:bits40"])
def test_long_sums_equal_exact_integers(spec, device):
    generator = torch.Generator().manual_seed(0)
    for flavour in ("normal", "sparse", "wide"):
        a, b = (cases.data(shape, spec, flavour, generator) for shape in ((2, 531), (531, 3)))
        found = mpbench.matmul(a.to(device), b.to(device), spec)
        assert_same_bits(found, expected_product(a, b, spec))


@pytest.mark.parametrize("spec", ["fp16/h100", "e4m3fn/ada", "fp16/h100:bits5"])
def test_the_lanes_that_add_integers_equal_the_wide_ones(spec, device):
    # Full significands of one sign bring a run's sum to the edge of 32 bits.
    a, b = torch.randn(150, 300, device=device), torch.randn(300, 270, device=device)
    for x, y in ((a, b), (a.relu(), b), (2 - a.abs() / 99, 2 - b.abs() / 99)):
        wide = mpbench.matmul(x, y, spec, initial=x.new_zeros(()))
        assert_same_bits(mpbench.matmul(x, y, spec), wide)


@pytest.mark.parametrize(
    ("spec", "a", "b", "expected"),
    [
        ("fp16/a100", [1, math.inf], [1, -2], -math.inf),
        ("fp16/a100", [math.inf, math.inf], [1, -1], math.nan),
        ("fp16/a100", [0, 1], [math.inf, 1], math.nan),
        ("fp16/v100", [math.inf, *[1] * 8], [1] * 9, math.inf),
        ("bf16/a100", [2**100], [-(2**100)], -math.inf),
        ("bf16/a100", [2**100, 2**100], [2**100, -(2**100)], 0),
        ("fp16/v100", [1, *[2**-12] * 4], [1, *[2**-12] * 4], 1),
        ("fp16/a100", [1, *[2**-12] * 4], [1, *[2**-12] * 4], 1 + 2**-22),
        ("e4m3fn/h100", [1] * 20000, [1] * 20000, 16384),
        ("e4m3fn/h100:promote128", [1] * 20000, [1] * 20000, 20000),
    ],
)
def test_stated_meanings(spec, a, b, expected, device):
    a, b = (torch.tensor(v, dtype=torch.float32, device=device) for v in (a, b))
    assert_same_bits(mpbench.matmul(a, b, spec), torch.tensor(float(expected)))


@pytest.mark.parametrize("spec", ["fp16", "e4m2:kahan", "e5m3:chunk4", "e4m3fn/h100:promote32"])
def test_sums_start_from_the_initial_value(spec, device):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(5, 40), torch.randn(40, 70)
    for shape, flavour in (((5, 70), "special"), ((5, 1), "huge"), ((70,), "normal")):
        c = cases.data(shape, spec, flavour, generator)
        expected = expected_product(a, b, spec, c)
        assert_same_bits(
            mpbench.matmul(a.to(device), b.to(device), spec, initial=c.to(device)), expected
        )
    with using_backend("cpu", EmulatedBackend(EmulatedCard())):
        assert_same_bits(mpbench.matmul(a, b, spec, initial=c), expected)


@pytest.mark.parametrize("spec", ["fp16", "fp16/fp32", "fp16/a100", "mxint8/fp16"])
@pytest.mark.parametrize(("a", "b", "c"), [((4,), (2, 4, 3), (2, 3)), ((3, 4), (4,), (3,))])
def test_the_initial_value_broadcasts_and_has_a_gradient(a, b, c, spec):
    a, b, c = (torch.randint(-3, 4, shape).float().requires_grad_() for shape in (a, b, c))
    outs = mpbench.matmul(a, b, spec, initial=c), a @ b + c
    assert torch.equal(*outs)
    assert all(map(torch.equal, *(torch.autograd.grad(out.sum(), (a, b, c)) for out in outs)))


@pytest.mark.parametrize("arch", CARDS)
def test_the_matrix_instruction_compiles(arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    assert nvrtc.build(MMA.replace("TYPE", "bf16"), arch).read_bytes().startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_the_model_equals_this_cards_matrix_instruction(name, dtype):
    gpu = Gpu(torch.device("cuda", 0))
    if gpu.arch not in CARDS:
        pytest.skip(f"there is no model of sm_{gpu.arch}")
    a, b, c = (torch.randn(256, *shape, device="cuda") for shape in ((16, 16), (8, 16), (16, 8)))
    a, b, d = a.to(dtype), b.to(dtype), c.clone()
    job = (ctypes.c_void_p * 3)(a.data_ptr(), b.data_ptr(), d.data_ptr())
    gpu.launch(gpu.load(MMA.replace("TYPE", name.replace("fp", "f"))), len(a) // 8, job)
    assert_same_bits(mpbench.matmul(a, b.mT, f"{name}/{CARDS[gpu.arch]}", initial=c), d)
