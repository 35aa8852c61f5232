"""The cache of compiled kernels, shared safely by processes and by machines."""

import hashlib
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from mpbench.errors import KernelError
from mpbench.files import cache_dir, replacing, shipped

_DIGEST_BYTES = hashlib.sha256().digest_size


def kernel_dir() -> Path:
    return cache_dir() / "kernels"


def check_kernel_dir() -> None:
    try:
        kernel_dir().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(error) from None


def _unusable(error: OSError) -> KernelError:
    return KernelError(
        f"cannot keep kernels in {kernel_dir()}: {error}; set MPBENCH_CACHE to another folder"
    )


def translation_unit(entry: str, prelude: str) -> str:
    """The source that specialises `entry`, a path inside csrc/."""
    lanes = "cpu/lanes.h" if entry.startswith("cpu/") else "cuda/lanes.cuh"
    return (
        f'#include "{lanes}"\n#include "arithmetic.h"\n'
        f'namespace mpbench {{\n{prelude}\n}}\n#include "{entry}"\n'
    )


def cached_build(ingredients: list[str], suffix: str, build: Callable[[Path], bytes]) -> Path:
    """The file that `build` makes in a private folder, made now unless a whole one is there.

    `ingredients` must cover all that decides its contents, besides csrc/. The file ends with its
    own SHA-256, which loaders ignore: mapping a truncated library would kill the process.
    """
    key = hashlib.sha256("\0".join([_sources_digest(), *ingredients]).encode()).hexdigest()
    path = kernel_dir() / f"{key[:32]}{suffix}"
    try:
        if not _is_whole(path):
            with tempfile.TemporaryDirectory(prefix="mpbench-") as folder:
                binary = build(Path(folder))
            with replacing(path) as private:
                private.write_bytes(binary + hashlib.sha256(binary).digest())
    except OSError as error:
        raise _unusable(error) from error
    return path


def _is_whole(path: Path) -> bool:
    contents = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(contents[:-_DIGEST_BYTES]).digest() == contents[-_DIGEST_BYTES:]


@cache
def _sources_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(shipped("csrc").rglob("*.*")):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()
