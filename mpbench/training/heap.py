"""Keeps the memory of one batch for the next, so that batches take equal times."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # as in glibc's malloc.h
_NEVER = -1
_DEFAULT_MMAP_MAX = 65536
_MEBIBYTE = 2**20
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def heap_end() -> int:
    """Gives the address where the heap ends, which rises as it grows. It is 0 without glibc."""
    if _GLIBC is None:
        return 0
    _GLIBC.sbrk.restype = ctypes.c_void_p
    return int(_GLIBC.sbrk(ctypes.c_ssize_t(0)))


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Makes glibc reuse the blocks of large tensors, and not give them back to the system.

    Otherwise some batches find their pages and others fault them in again, by the chance layout of
    the heap, and that can double a batch's time. Afterwards glibc has the limits that it comes to
    by itself in any program with large tensors.
    """
    if device.type != "cpu" or _GLIBC is None:
        yield
        return
    set_option = _GLIBC.mallopt
    set_option(_M_MMAP_MAX, 0)
    set_option(_M_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        set_option(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        set_option(_M_MMAP_THRESHOLD, 32 * _MEBIBYTE)
        set_option(_M_TRIM_THRESHOLD, 64 * _MEBIBYTE)
