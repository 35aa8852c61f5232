"""The kernel cache, and the same bits from every compiler and instruction set."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import cases
import pytest
import torch
from neon import QemuBackend

import mpbench
from mpbench.errors import KernelError
from mpbench.kernels.cache import translation_unit
from mpbench.kernels.compiler import host_compiler
from mpbench.kernels.cpu import CpuBackend
from mpbench.kernels.launch import using_backend
from mpbench.kernels.plans import plan_for

ROUND_ONE_NUMBER = (
    "import mpbench, torch; print(mpbench.quantize(torch.tensor(239.0), 'e4m2').item())"
)
TALL = cases.Product((600, 40), (130, 40))
X86 = platform.machine() == "x86_64"


def check_backend(backend):
    """Asserts that a backend gives this machine's own bits, in each kind of CPU kernel."""
    for spec in ("e4m2", "bf16", "e5m2:sr:chunk3", "e8m15:rz"):
        for flavour in ("tiny", "wide", "special"):
            cases.check_against_cpu(backend, cases.SMALL_CONV, spec, flavour)
        cases.check_against_cpu(backend, cases.DEPTHWISE, spec, "huge")
        cases.check_against_cpu(backend, TALL, spec, "normal")


@pytest.mark.parametrize(
    "compiler",
    [
        "clang++",
        "g++ -march=x86-64",
        "g++ -march=x86-64-v3",
        pytest.param("g++ -DMP_PLAIN_BYTES=64", marks=pytest.mark.slow),
    ],
)
def test_other_compilers_and_vector_widths(compiler, monkeypatch):
    program, _, target = compiler.partition(" ")
    if not shutil.which(program) or (target and not X86):
        pytest.skip(f"no {compiler}")
    if target.endswith("v3") and host_compiler().vector_instructions != "AVX-512":
        pytest.skip("AVX2 is either this machine's own width or beyond it")

    class OtherCompilerBackend(CpuBackend):
        def _run(self, *arguments):
            with monkeypatch.context() as patch:
                patch.setenv("CXX", compiler)
                super()._run(*arguments)

    check_backend(OtherCompilerBackend())
    for shape in (cases.DEPTHWISE, cases.SMALL_CONV):  # the kernels of scales and blocks
        expected = cases.compute(shape, "nvfp4/fp16", like="fp32").results
        with using_backend("cpu", OtherCompilerBackend()):
            cases.assert_all_same(cases.compute(shape, "nvfp4/fp16", like="fp32").results, expected)


def test_neon_under_qemu(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    with QemuBackend(tmp_path) as backend:
        check_backend(backend)


@pytest.mark.skipif(not X86, reason="not x86")
def test_avx512_compiles_and_gets_its_own_cache_entry(monkeypatch):
    for text in ("e4m2", "e5m2:sr:chunk3"):
        source = translation_unit("cpu/contract.cpp", plan_for(text).prelude)
        native = host_compiler().build(source)
        with monkeypatch.context() as patch:
            patch.setenv("CXX", f"{host_compiler().command[0]} -march=x86-64-v4")
            assert host_compiler().vector_instructions == "AVX-512"
            assert host_compiler().build(source) != native


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler",
    [
        "clang++",
        "g++ -march=x86-64-v4",
        "g++ -DMP_PLAIN_BYTES=16",
        "aarch64-linux-gnu-g++ -march=armv8-a",
    ],
)
def test_tables_trees_and_exact_sums_build_everywhere(compiler, monkeypatch):
    if not (X86 and shutil.which(compiler.split()[0])):
        pytest.skip(f"no {compiler}")
    monkeypatch.setenv("CXX", compiler)
    for text in ("posit8:tree4", "posit8:sr/quire:sr", "int8/mitchell/int32"):
        source = translation_unit("cpu/contract.cpp", plan_for(text).prelude)
        assert host_compiler().build(source).read_bytes().startswith(b"\x7fELF")


def test_racing_builds_and_a_truncated_kernel_in_an_awkward_folder(tmp_path):
    cache = tmp_path / "a b'$(touch x);é"
    # No ninja on this PATH, as when an environment's bin/mpbench runs without being activated.
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("c++", "as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    environment = os.environ | {"MPBENCH_CACHE": str(cache), "PATH": str(tools), "CXX": ""}

    def start():
        command = [sys.executable, "-c", ROUND_ONE_NUMBER]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    racing = [start(), start()]
    for process in racing:
        assert process.communicate()[0] == "224.0\n"
    (kernel,) = (cache / "kernels").iterdir()
    kernel.write_bytes(kernel.read_bytes()[:5000])
    assert start().communicate()[0] == "224.0\n"


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"CXX": "no-such-compiler"}, "CXX names 'no-such-compiler'.*apt install g"),
        ({"CXX": "false"}, "does not work as a C"),
        ({"MPBENCH_CACHE": str(Path(__file__) / "below-a-file")}, "set MPBENCH_CACHE"),
    ],
)
def test_a_broken_toolchain_is_named(environment, message, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with using_backend("cpu", CpuBackend()), pytest.raises(KernelError, match=message):
        mpbench.quantize(torch.ones(1), "e4m2")


@pytest.mark.slow
def test_tensors_past_two_to_the_31_elements():
    """Needs 18 GB. The result is large first, and then the operand."""
    rows, columns = 2**16 + 3, 2**15 + 1
    a = torch.randn(rows, 1)
    b = torch.randn(1, columns)
    out = mpbench.matmul(a, b, "fp16")
    assert torch.equal(out[-2:], mpbench.matmul(a[-2:], b, "fp16"))
    ones = torch.ones(columns, 1)
    assert torch.equal(
        mpbench.matmul(out, ones, "fp16")[-2:], mpbench.matmul(out[-2:], ones, "fp16")
    )
