"""Builds CPU kernels with the host's C++ compiler, through ninja."""

import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import ninja

from mpbench.errors import KernelError
from mpbench.files import shipped
from mpbench.kernels.cache import cached_build

FLAGS = (
    "-std=c++17",
    "-O2",
    "-ffp-contract=off",
    "-fno-trapping-math",
    "-fno-exceptions",
    "-fvisibility=hidden",
    "-fPIC",
    "-shared",
)
_CANDIDATES = ("c++", "g++", "clang++")
_REMEDY = "install g++ or clang++ (Debian: apt install g++), or set CXX"


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]  # with the flags that choose the instruction set
    macros: str  # all that it predefines, which names its version and each CPU feature in use

    @property
    def version(self) -> str:
        line = next(line for line in self.macros.splitlines() if " __VERSION__ " in line)
        version = line.split('"')[1]
        return version if "__clang__" in self.macros else f"GCC {version}"

    @property
    def vector_instructions(self) -> str:
        for macro, name in (
            ("__AVX512DQ__", "AVX-512"),
            ("__AVX2__", "AVX2"),
            ("__ARM_NEON", "NEON"),
        ):
            if f"#define {macro} " in self.macros:
                return name
        return "SSE2"

    @property
    def interleaving(self) -> "Compiler":
        """For long steps. GCC would finish each vector's before it starts the next, and stall."""
        flags = () if "__clang__" in self.macros else ("-fschedule-insns", "-fsched-pressure")
        return replace(self, command=(*self.command, *flags))

    def build(self, source: str) -> Path:
        """The shared library made from `source`."""
        ingredients = [source, self.macros, *self.command, *FLAGS]
        return cached_build(ingredients, ".so", lambda folder: self._run_ninja(source, folder))

    def _run_ninja(self, source: str, folder: Path) -> bytes:
        (folder / "kernel.cpp").write_text(source)
        # Through a link, so that no path of the user's reaches the shell.
        (folder / "csrc").symlink_to(shipped("csrc"))
        command = shlex.join([*self.command, *FLAGS, "-Icsrc"]).replace("$", "$$")
        rule = f"rule compile\n  command = {command} $in -o $out\n"
        (folder / "build.ninja").write_text(f"{rule}build kernel.so: compile kernel.cpp\n")
        done = _run([os.path.join(ninja.BIN_DIR, "ninja"), "-C", str(folder)])
        if done.returncode:
            lines = done.stdout.strip().splitlines()
            cause = next((line for line in lines if "error" in line), lines[-1])
            error = KernelError(f"{self.command[0]} could not compile a kernel: {cause}")
            error.add_note(done.stdout)
            raise error
        return (folder / "kernel.so").read_bytes()


def host_compiler() -> Compiler:
    """The compiler that CXX names, or else the first on PATH."""
    return _probe(os.environ.get("CXX", "").strip())


@cache
def _probe(chosen: str) -> Compiler:
    words = shlex.split(chosen) or [next(filter(shutil.which, _CANDIDATES), "")]
    program = shutil.which(words[0])
    if not program:
        missing = f"CXX names {words[0]!r}, which is not" if chosen else "no C++ compiler is"
        raise KernelError(f"{missing} installed; {_REMEDY}")
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    has_target = any(word.startswith(("-march=", "-mcpu=")) for word in words)
    command = (os.path.abspath(program), *words[1:], *([] if has_target else [native]))
    done = _run([*command, "-std=c++17", "-dM", "-E", "-x", "c++", os.devnull])
    if done.returncode or "__VERSION__" not in done.stdout:
        raise KernelError(f"{program} does not work as a C++17 compiler; {_REMEDY}")
    return Compiler(command, "\n".join(sorted(done.stdout.splitlines())))


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
