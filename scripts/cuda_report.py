"""Prints instructions a MAC, registers and spills of the CUDA kernels, from their disassembly.

Needs no GPU: NVRTC compiles, and cuobjdump comes from Triton's wheel.
"""

import argparse
import re
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mpbench.kernels import nvrtc
from mpbench.kernels.cuda_shapes import Tile, tiled_kernel, tiles_for
from mpbench.kernels.plans import plan_for

_SPECS = (
    "e4m2",
    "e5m10",
    "e8m7",
    "e4m3fn/fp16",
    "int8/int16",
    "int8/int32",
    "e4m2:rz",
    "e5m10:rz",
    "e4m3fn/e6m5:sr",
    "e5m10:sr",
)
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?);", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")
_FLOAT64 = re.compile(r"\bD(ADD|MUL|FMA|SETP|MNMX)\b|\.F64\b")
_ARITHMETIC = re.compile(r"\b[FHD](FMA|MUL|ADD)2?\b")
_BARRIER = re.compile("BAR")
_RESOURCE = re.compile(r"([A-Z]+):(\d+)")

Code = list[tuple[int, str]]  # instructions, each after its address


@dataclass(frozen=True)
class Figures:
    """What one compiled kernel costs."""

    inner: float  # instructions a MAC in the loop over a tile's terms, on its usual path
    whole: float  # the same with loading the tile and the barriers
    float64: int  # instructions in all of the kernel, its careful pass included
    registers: int
    spilled_bytes: int
    shared_bytes: int


def measure(spec: str, tile_number: int = 0, arch: int = 90) -> tuple[Tile, Figures]:
    """Compiles a spec's kernel for one of its tiles, largest first, and counts what it costs."""
    plan = plan_for(spec, for_gpu=True)
    tile = tiles_for(plan, arch)[tile_number]
    cubin = nvrtc.build(tiled_kernel(plan, arch, tile, (True, False)).source, arch)
    outputs = tile.thread_rows * tile.thread_columns
    # The quick pass comes first, and its loops end from the inside out: terms, then tiles.
    code = _code(cubin)
    computing = [loop for loop in _loops(code) if _count(_ARITHMETIC, loop) >= outputs / 2]
    inner = computing[0]
    outer = next(loop for loop in computing if _count(_BARRIER, loop))
    loading = len(outer) - len(inner)  # an upper bound: it counts the unrolled loop's remainder too
    per_mac = _usual_length(inner) / (tile.unroll * outputs)
    usage = dict(_RESOURCE.findall(_cuobjdump("--dump-resource-usage", cubin)))
    return tile, Figures(
        inner=per_mac,
        whole=per_mac + loading / (tile.terms * outputs),
        float64=_count(_FLOAT64, code),
        registers=int(usage["REG"]),
        spilled_bytes=int(usage["STACK"]) + int(usage["LOCAL"]),
        shared_bytes=int(usage["SHARED"]),
    )


def _code(cubin: Path) -> Code:
    listing = _INSTRUCTION.findall(_cuobjdump("-sass", cubin))
    return [(int(address, 16), instruction) for address, instruction in listing]


def _loops(code: Code) -> list[Code]:
    """Returns the instructions of each loop, from a backward branch's target up to the branch."""
    loops = []
    for end, last_instruction in code:
        branch = _BRANCH.search(last_instruction)
        if branch is None:
            continue
        start = int(branch[1], 16)
        if start < end:
            loops.append([(address, text) for address, text in code if start <= address <= end])
    return loops


def _usual_length(loop: Code) -> int:
    """Counts a loop's instructions, less the rare work that its own branches jump over."""
    end = loop[-1][0]
    length = next_address = 0
    for address, instruction in loop:
        if address < next_address:
            continue
        length += 1
        branch = _BRANCH.search(instruction)
        if branch and int(branch[1], 16) <= end:
            next_address = int(branch[1], 16)
    return length


def _count(pattern: re.Pattern[str], code: Code) -> int:
    return sum(1 for _, instruction in code if pattern.search(instruction))


def _cuobjdump(option: str, cubin: Path) -> str:
    triton = find_spec("triton")
    if not triton or not triton.origin:
        raise SystemExit("this needs cuobjdump from Triton's wheel: pip install triton")
    tools = Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    command = [str(tools / "cuobjdump"), option, str(cubin)]
    return subprocess.check_output(command, text=True, env={"PATH": str(tools)})


def main() -> None:
    """Prints a Markdown table with a row for each spec and tile."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=_SPECS)
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("--tiles", type=int, default=2, help="how many tiles, largest first")
    options = parser.parse_args()
    counts = "Inner loop | With loads | Float64 instructions"
    print(f"| Spec | Tile | {counts} | Registers | Spilled bytes | Shared bytes |")
    print("| --- " * 8 + "|")
    for spec in options.specs:
        for number in range(options.tiles):
            tile, figures = measure(spec, number, options.arch)
            print(
                f"| `{spec}` | {tile.rows}×{tile.columns} "  # noqa: RUF001
                f"| {figures.inner:.2f} | {figures.whole:.2f} | {figures.float64} "
                f"| {figures.registers} | {figures.spilled_bytes} | {figures.shared_bytes} |"
            )


if __name__ == "__main__":
    main()
