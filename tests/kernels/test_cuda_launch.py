"""Compiling with NVRTC, and launching through the driver."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cases
import cuda_report
import pytest
import torch
from oracle import assert_same_bits

import mpbench
from mpbench.errors import KernelError
from mpbench.formats import parse_format, parse_spec
from mpbench.kernels import cuda_shapes, nvrtc
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.compiler import host_compiler
from mpbench.kernels.cuda import Gpu
from mpbench.kernels.plans import Operation, contraction_plan, plan_for, rounding_plan
from mpbench.ops.conv import convolution_for
from mpbench.ops.geometry import ConvGeometry

pytest.importorskip("cuda.bindings.nvrtc")

ARCHS = [75, 80, 86, 89, 90, 100]


def assert_compiles(kernel, arch):
    """Asserts that NVRTC makes machine code of a kernel."""
    assert nvrtc.build(kernel.source, arch).read_bytes().startswith(b"\x7fELF")


def kernels_of(text, arch, tile_numbers):
    """Yields two of a spec's rounding kernels, its direct kernel, and some tiled ones."""
    # Each architecture takes its turn with one of the operations besides plain rounding.
    other_operation = list(Operation)[1 + ARCHS.index(arch)]
    for operation in (Operation.ROUND, other_operation):
        yield cuda_shapes.rounding_kernel(rounding_plan(parse_spec(text).operands, operation))
    plan = plan_for(text, for_gpu=True)
    yield cuda_shapes.direct_kernel(plan)
    tiles = cuda_shapes.tiles_for(plan, arch)
    for number in tile_numbers:
        yield cuda_shapes.tiled_kernel(plan, arch, tiles[number], along_terms=(True, False))


@pytest.mark.parametrize("arch", ARCHS)
def test_every_kernel_compiles(arch):
    # Each architecture takes its turn with the slow-to-compile tiles and the rarer specs.
    turn = ARCHS.index(arch)
    rarer = ["e4m2:kahan", "e5m2:sr:chunk3", "e8m15:ro", "e4m3fn/fp16", "fp16/a100", "e5m2/b200"]
    tile_numbers = {"e4m2": turn % 5, "fp16": -2, "bf16": -1, rarer[turn]: -3}
    for text, number in tile_numbers.items():
        for kernel in kernels_of(text, arch, [number]):
            assert_compiles(kernel, arch)


@pytest.mark.parametrize("text", ["posit8:sr/quire", "hif8:tree4", "int8/mitchell/int32"])
def test_tables_trees_and_exact_sums_compile(text):
    plan = plan_for(text)
    tile = cuda_shapes.tiles_for(plan, 89)[-1]
    assert_compiles(cuda_shapes.tiled_kernel(plan, 89, tile, along_terms=(True, False)), 89)
    assert_compiles(cuda_shapes.rounding_kernel(rounding_plan(plan.computes.a)), 89)


@pytest.mark.parametrize(("arch", "has_one_row"), [(75, True), (90, False)])
def test_the_sums_of_blocks_compile(arch, has_one_row):
    plan = plan_for("mxfp4/fp16", for_gpu=True)
    assert_compiles(cuda_shapes.block_sums_kernel(plan, has_one_row), arch)


def test_a_unit_that_rounds_its_initial_value_compiles():
    spec = parse_spec("e4m3fn/h100:out-fp16")
    plan = contraction_plan(Arithmetic(spec.operands, spec.operands, spec, starts=True))
    assert_compiles(cuda_shapes.direct_kernel(plan), 90)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("text", cases.KINDS)
def test_every_tile_of_every_kind_compiles(text, arch):
    tile_count = len(cuda_shapes.tiles_for(plan_for(text, for_gpu=True), arch))
    for kernel in kernels_of(text, arch, range(tile_count)):
        assert_compiles(kernel, arch)


@pytest.mark.parametrize(("text", "most"), [("e4m2", 10), ("e5m10", 1.5), ("e4m3fn/e8m23", 1.5)])
def test_instructions_for_each_mac(text, most):
    pytest.importorskip("triton")
    _, figures = cuda_report.measure(text)
    assert 0.5 < figures.inner <= most
    assert figures.spilled_bytes == 0


@pytest.mark.parametrize("text", ["int8/int32", "int8/int16", "e5m10:rz", "e4m3fn/e6m5:sr"])
def test_common_specs_need_no_float64(text):
    pytest.importorskip("triton")
    _, figures = cuda_report.measure(text, arch=89)
    assert figures.float64 == 0
    assert figures.spilled_bytes == 0


def test_the_report_counts_float64_instructions():
    pytest.importorskip("triton")
    _, figures = cuda_report.measure("e8m23:rd", tile_number=-1, arch=89)
    assert figures.float64 > 0


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_old_one_an_error():
    source = cuda_shapes.rounding_kernel(rounding_plan(parse_format("e4m2"))).source
    assert b".target sm_" in nvrtc.build(source, 990).read_bytes()
    with pytest.raises(KernelError, match="needs sm_75"):
        nvrtc.build(source, 61)


def test_a_compile_error_quotes_the_compiler():
    with pytest.raises(KernelError, match="no_such_type"):
        nvrtc.build("no_such_type x;", 90)


@pytest.mark.parametrize(
    ("x", "weight", "groups", "part", "expected"),
    [
        ((64, 128, 28, 28), (128, 128, 3, 3), 1, "output", "rows = 128"),
        ((64, 64, 56, 56), (64, 64, 3, 3), 1, "output", "rows = 64, columns = 256"),
        ((64, 96, 28, 28), (96, 1, 3, 3), 96, "output", "direct.cu"),
        ((64, 96, 28, 28), (96, 1, 3, 3), 96, "weight_gradient", "rows = 1,"),
        ((64, 64, 56, 56), (64, 64, 3, 3), 1, "weight_gradient", "rows = 16"),
    ],
)
def test_layers_get_a_fitting_kernel(x, weight, groups, part, expected):
    geometry = ConvGeometry(groups, (1, 1), (1, 1), (1, 1), (1, 1))
    loops = getattr(convolution_for(geometry, x, weight, on_cpu=False), part).loops
    assert expected in cuda_shapes.contraction_kernel(plan_for("e4m2"), loops, 90, 132).source


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
def test_launching_through_the_real_bindings_on_a_fake_driver(tmp_path):
    source = Path(__file__).with_name("fake_driver.cpp")
    library = tmp_path / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([host_compiler().command[0], *flags, source, "-o", library], check=True)
    # With an empty cache, NVRTC compiles the kernel while the driver is loaded.
    cache = str(tmp_path / "cache")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MPBENCH_CACHE": cache}
    command = [sys.executable, __file__, library]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]


def launch_on_the_second_gpu_from_another_thread(library):
    """Runs in a process of its own, where the fake driver takes the real one's place."""
    driver = ctypes.CDLL(library)
    properties = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    with mock.patch.multiple(
        torch.cuda,
        get_device_properties=lambda device: properties,
        current_stream=lambda device: SimpleNamespace(cuda_stream=7000 + device.index),
    ):
        gpu = Gpu(torch.device("cuda", 1))
        plan = plan_for("e4m2")
        function = gpu.load(cuda_shapes.direct_kernel(plan).source)
        ctypes.c_long.in_dll(driver, "argument_bytes").value = ctypes.sizeof(plan.job)
        with ThreadPoolExecutor(1) as thread:
            for _ in range(2):
                thread.submit(gpu.launch, function, 2**31 - 1, plan.job).result()
    launched = list((ctypes.c_long * 10).in_dll(driver, "launched"))
    assert launched == [101, 7001, 2**31 - 1, 1, 1, 256, 1, 1, 0, 1]
    assert bytes(type(plan.job).in_dll(driver, "argument")) == bytes(plan.job)


@pytest.mark.gpu
def test_work_follows_the_current_stream_and_never_waits():
    a = torch.randn(300, 300, device="cuda")
    expected = mpbench.matmul(a * 2, a, "e4m2")
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Capture fails if anything waits for the host, and misses work on another stream.
    with torch.cuda.graph(graph):
        actual = mpbench.matmul(a * 2, a, "e4m2")
    actual.zero_()
    graph.replay()
    assert_same_bits(actual, expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU at most")
def test_a_tensor_on_the_second_gpu_is_computed_there():
    cases.check_against_oracle(cases.SMALL_CONV, "e4m2", device="cuda:1")
    assert torch.cuda.current_device() == 0


if __name__ == "__main__":
    launch_on_the_second_gpu_from_another_thread(sys.argv[1])
