"""Decodes images on several threads, and ahead of a GPU, so that it does not wait for them."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Batch = TypeVar("Batch")

_LEAST_THREADS_FOR_A_GPU = 4


def decoding_threads() -> int:
    """Gives how many images are decoded at once. Pillow lets go of the interpreter as it works.

    A process that feeds a GPU gets several, even where `OMP_NUM_THREADS=1` holds PyTorch to one.
    """
    if not torch.cuda.is_initialized():
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0))
    return max(torch.get_num_threads(), min(_LEAST_THREADS_FOR_A_GPU, cores))


def ahead_of(device: torch.device, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yields the batches. For a GPU, each is made while the one before it is in use.

    On the CPU that would only take cores from the model, and spoil its timing.
    """
    if device.type == "cpu":
        yield from batches
        return
    remaining = iter(batches)
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, remaining, None)
        while (batch := upcoming.result()) is not None:
            upcoming = thread.submit(next, remaining, None)
            yield batch
