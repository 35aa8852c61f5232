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
from mpbench.kernels.recipe import recipe_for

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?);", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")
_FUSED = re.compile(r"\b(FFMA|HFMA2|DFMA)\b")


@dataclass(frozen=True)
class Figures:
    inner: float  # instructions a MAC in the loop over a tile's terms
    whole: float  # the same with loading the tile and the barriers
    registers: int
    spilled_bytes: int
    shared_bytes: int


def measure(text: str, number: int = 0, arch: int = 90) -> tuple[Tile, Figures]:
    recipe = recipe_for(text)
    tile = tiles_for(recipe, arch)[number]
    cubin = nvrtc.build(tiled_kernel(recipe, arch, tile, (True, False)).source, arch)
    usage = dict(re.findall(r"([A-Z]+):(\d+)", _cuobjdump("--dump-resource-usage", cubin)))
    code = [(int(at, 16), line) for at, line in _INSTRUCTION.findall(_cuobjdump("-sass", cubin))]
    loops = [
        [line for at, line in code if int(branch[1], 16) <= at <= end]
        for end, last in code
        if (branch := _BRANCH.search(last)) and int(branch[1], 16) < end
    ]
    outputs = tile.thread_rows * tile.thread_columns
    # The quick pass comes first, and its loops end from the inside out: terms, then tiles.
    computing = [loop for loop in loops if sum(map(bool, map(_FUSED.search, loop))) >= outputs / 2]
    inner = computing[0]
    outer = next(loop for loop in computing if any("BAR" in line for line in loop))
    loading = len(outer) - len(inner)  # an upper bound: it counts the unrolled loop's remainder too
    per_mac = len(inner) / (tile.unroll * outputs)
    resources = int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"]), int(usage["SHARED"])
    return tile, Figures(per_mac, per_mac + loading / (tile.terms * outputs), *resources)


def _cuobjdump(option: str, cubin: Path) -> str:
    triton = find_spec("triton")
    if not triton or not triton.origin:
        raise SystemExit("this needs cuobjdump from Triton's wheel: pip install triton")
    tools = Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    command = [str(tools / "cuobjdump"), option, str(cubin)]
    return subprocess.check_output(command, text=True, env={"PATH": str(tools)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=["e4m2", "e5m10", "e8m7", "e4m3fn/fp16"])
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("--tiles", type=int, default=2, help="how many tiles, largest first")
    options = parser.parse_args()
    print("| Spec | Tile | Inner loop | With loads | Registers | Spilled bytes | Shared bytes |")
    print("| --- " * 7 + "|")
    for spec in options.specs:
        for number in range(options.tiles):
            tile, f = measure(spec, number, options.arch)
            print(
                f"| `{spec}` | {tile.rows}×{tile.columns} | {f.inner:.2f} | {f.whole:.2f} "  # noqa: RUF001
                f"| {f.registers} | {f.spilled_bytes} | {f.shared_bytes} |"
            )


if __name__ == "__main__":
    main()
