"""The CUDA kernels give the CPU's bits: emulated everywhere, and on a GPU where there is one."""

import itertools
import os
import subprocess
import sys

import cases
import pytest
import torch
from emulation import EmulatedBackend, EmulatedCard, force_kernel
from oracle import assert_same_bits
from torch import nn

import mpbench
from mpbench.errors import KernelError
from mpbench.kernels.compiler import host_compiler
from mpbench.kernels.cuda import CudaBackend
from mpbench.kernels.launch import BACKENDS, using_backend

# Several blocks of every tile each way, and more terms than one offset table holds.
SPANNING = [
    cases.Product((131, 5), (261, 5)),
    cases.Conv((2, 30, 5, 4), (5, 30, 3, 3), stride=(2, 1), padding=(1, 1)),
    cases.Conv((2, 6, 12, 12), (4, 3, 1, 2), groups=2),
]
# A spec, and the number of one of its tiles or None for the direct kernel.
TILES = [
    *itertools.product(["e4m2", "fp16"], [0, 1, 2, 3, 4, None]),
    ("bf16", 0),
    ("e4m3fn/fp16", 1),
    ("e4m2:kahan", 0),
    ("e5m2:sr:chunk3", 0),
    ("e8m15:rz", 2),
    ("e5m2:sr:chunk3", None),
    ("e8m23", 0),
    ("fp16/fp16", 3),
    ("e4m3fn/h100", 0),
    ("bf16/a100:promote16", 2),
    ("fp16/unit:terms5:bits12", None),
]


def backend_for(device):
    """Returns a new CUDA backend, which for CPU tensors is emulated."""
    return EmulatedBackend(EmulatedCard()) if device == "cpu" else CudaBackend()


@pytest.mark.parametrize(("spec", "number"), TILES)
def test_every_tile(spec, number, device):
    # Between them, the tiles load a and b in all four combinations of directions.
    along_terms = (number in (0, 3, 4), number in (2, 3, 4))
    backend = force_kernel(backend_for(device), number, along_terms)
    for shape in SPANNING:
        for flavour in ("normal", "special"):
            cases.check_against_cpu(backend, shape, spec, flavour, device)
    for flavour in ("tiny", "huge", "wide"):
        cases.check_against_cpu(backend, cases.SMALL_CONV, spec, flavour, device)


@pytest.mark.parametrize("spec", cases.SPECS)
def test_every_spec(spec, device):
    number = None if "terms3" in spec else -2  # no tile holds whole runs of three terms
    backend = force_kernel(backend_for(device), number)
    for flavour in cases.FLAVOURS:
        cases.check_against_cpu(backend, cases.SMALL_CONV, spec, flavour, device)


@pytest.mark.parametrize("spec", ["e4m2", "fp16"])
def test_awkward_shapes_with_the_products_own_choice_of_kernel(spec, device):
    backend = backend_for(device)
    for shape in [*cases.AWKWARD, *SPANNING]:
        cases.check_against_cpu(backend, shape, spec, "special", device)


def test_bf16_before_ampere_takes_float_lanes():
    backend = force_kernel(EmulatedBackend(EmulatedCard(arch=75)), 0)
    cases.check_against_cpu(backend, SPANNING[1], "bf16", "wide")


@pytest.mark.parametrize("spec", ["e4m2", "e4m3fnuz", "bf16:sr"])
def test_rounding_a_view_under_emulation(spec):
    x = cases.data((3, 50, 41), spec, "special", torch.Generator().manual_seed(0)).mT[:, ::2]
    torch.manual_seed(1)
    expected = mpbench.quantize(x, spec)
    torch.manual_seed(1)
    with using_backend("cpu", backend_for("cpu")):
        assert_same_bits(mpbench.quantize(x, spec), expected)


@pytest.mark.parametrize("spec", ["e4m2", "bf16:sr"])
def test_other_operators_under_emulation(spec):
    model = mpbench.convert(nn.Sequential(nn.LayerNorm(7), nn.Softmax(-1)), spec, ops="all")
    x = torch.randn(3, 7, requires_grad=True)
    runs = []
    for backend in (BACKENDS["cpu"], backend_for("cpu")):
        torch.manual_seed(1)
        with using_backend("cpu", backend):
            out = model(x)
            runs.append([out, *torch.autograd.grad(out, x, x.detach())])
    cases.assert_all_same(*runs)


@pytest.mark.parametrize("spec", ["e4m2/e4m2:ra", "mxfp4/e4m2:ra"])
def test_a_kernel_that_fails_its_self_check_is_never_used(spec):
    class FaultyCard(EmulatedCard):
        def load(self, source):
            return super().load(source.replace("Mode::Away", "Mode::Up"))

    with using_backend("cpu", EmulatedBackend(FaultyCard())):
        for _ in range(2):
            with pytest.raises(KernelError, match="failed its self-check"):
                mpbench.matmul(torch.ones(2), torch.ones(2), spec)


def test_no_stray_access_under_address_sanitizer():
    command = [host_compiler().command[0], "-print-file-name=libasan.so"]
    runtime = subprocess.check_output(command, text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("the compiler has no shared AddressSanitizer runtime")
    environment = os.environ | {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    process = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]


def run_kernels_under_address_sanitizer():
    """Runs in a process of its own, which has the sanitizer's runtime preloaded."""
    card = EmulatedCard(flags=["-fsanitize=address"])
    tiles = [("fp16/a100", 0), ("e4m2", 0), ("fp16", 1), ("e4m2", 2), ("fp16", 4), ("e4m2", None)]
    for spec, number in tiles:
        for shape in (*SPANNING[:2], cases.DILATED):
            backend = force_kernel(EmulatedBackend(card), number)
            cases.check_against_cpu(backend, shape, spec, "special")
    with using_backend("cpu", EmulatedBackend(card)):
        for shape in (SPANNING[0], cases.DILATED, cases.DEPTHWISE):
            cases.compute(shape, "mxfp4/fp16", like="fp32")


if __name__ == "__main__":
    run_kernels_under_address_sanitizer()
