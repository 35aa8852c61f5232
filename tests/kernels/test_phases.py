"""On a GPU, a strided convolution's input gradient runs in phases, with the same bits."""

import math

import cases
import pytest
import torch
from emulation import EmulatedBackend, EmulatedCard, force_kernel

from mpbench.kernels.launch import using_backend
from mpbench.ops.passes import Pass

STRIDED = [
    cases.SMALL_CONV,
    cases.DILATED,
    cases.Conv((2, 3, 5, 5), (2, 3, 1, 1), stride=(2, 2)),  # phases with no taps
    cases.Conv((1, 2, 9, 2), (2, 2, 4, 2), (4, 3), padding=(3, 1), dilation=(2, 1)),
    cases.Conv((2, 8, 4, 5), (16, 1, 3, 3), stride=(2, 2), padding=(1, 1), groups=8),
    cases.Conv((1, 1, 6), (150, 1, 5), stride=(2,), padding=(2,), dilation=(1,)),
    cases.Conv((2, 3, 5, 5), (2, 3, 1, 1), stride=(3, 3), padding=(2, 2)),
    cases.Transposed((2, 4, 3, 2), (4, 3, 3, 2), (2, 3), (1, 0), (1, 2), groups=2),
]


def emulated(tile_number=None):
    return force_kernel(EmulatedBackend(EmulatedCard()), tile_number)


@pytest.mark.parametrize(
    ("spec", "tile_number"),
    [("e4m2:sr", None), ("e4m2:sr", -2), ("fp16", -2), ("e4m2:kahan", None)],
)
def test_phases_change_no_bit(spec, tile_number):
    backend = emulated(tile_number)
    for shape in STRIDED:
        for flavour in ("normal", "special"):
            cases.check_against_cpu(backend, shape, spec, flavour)


@pytest.mark.parametrize("spec", ["e5m2:scaled/e6m9", "e5m2:scaled:sr/e6m9:sr", "int8/int32"])
def test_scaled_gradients_need_no_mirrored_copy(spec, monkeypatch):
    backend = emulated()
    for shape in [*STRIDED, cases.DEPTHWISE, cases.SAME_PADDING]:
        for flavour in ("normal", "special"):
            with monkeypatch.context() as patch:
                patch.setattr(Pass, "may_rearrange", False)
                expected = cases.compute(shape, spec, flavour, like="e5m2").results
            on_cpu = cases.compute(shape, spec, flavour, like="e5m2").results
            cases.assert_all_same(on_cpu, expected)
            with using_backend("cpu", backend):
                on_gpu = cases.compute(shape, spec, flavour, like="e5m2").results
            cases.assert_all_same(on_gpu, expected)


@pytest.mark.parametrize("spec", ["e4m2:sr", "e5m2:scaled/e6m9"])
def test_the_input_gradient_takes_as_many_products_as_the_output(spec, monkeypatch):
    backend = emulated()
    products = []

    def count(plan, job, device):
        loops = job.batch, job.rows, job.columns, job.terms
        products.append(math.prod(axes.count for axes in loops))

    monkeypatch.setattr(backend, "contract", count)
    shape = cases.Conv((2, 3, 8, 8), (4, 3, 3, 3), stride=(2, 2), padding=(1, 1))
    x = torch.randn(shape.x, requires_grad=True)
    with using_backend("cpu", backend):
        out = shape.run(cases.Precision.parse(spec), x, torch.randn(shape.weight), None)
        out.backward(torch.ones_like(out))
    forward, *phases = products
    assert len(phases) == 4
    assert sum(phases) == forward
