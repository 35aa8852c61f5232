"""Tells glibc what to do with the memory of freed tensors. Other C libraries are left alone."""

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
    the heap, and that can double a batch's time.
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
        _set_usual_limits(_GLIBC)


@contextmanager
def freeing_large_blocks() -> Iterator[None]:
    """Makes glibc give large blocks back at once, while many threads hold tensors.

    It would otherwise keep each thread's freed tensors for that thread, which adds gigabytes.
    """
    if _GLIBC is None:
        yield
        return
    _GLIBC.malloc_trim(0)  # what this thread has freed is of no use to the others
    _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2 * _MEBIBYTE)
    try:
        yield
    finally:
        _set_usual_limits(_GLIBC)


def _set_usual_limits(glibc: ctypes.CDLL) -> None:
    """Sets the limits that glibc comes to by itself, in any program with large tensors."""
    glibc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    glibc.mallopt(_M_MMAP_THRESHOLD, 32 * _MEBIBYTE)
    glibc.mallopt(_M_TRIM_THRESHOLD, 64 * _MEBIBYTE)
