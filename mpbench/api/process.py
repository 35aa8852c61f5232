"""Keeps a call and its caller from changing each other's settings of the process."""

import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


@contextmanager
def isolated_settings() -> Iterator[None]:
    """Gives a block PyTorch's default modes, and afterwards puts back whatever it changed.

    That covers what libraries change as they are imported.
    """
    with ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's, as timm is imported
        restore.callback(_set_environment, dict(os.environ))
        restore.callback(_set_path, list(sys.path))
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())

        import torch

        gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        restore.enter_context(torch.random.fork_rng(devices=gpus))  # `manual_seed` seeds them all
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.enable_grad())
        restore.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":
            restore.enter_context(torch.device("cpu"))
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _set_path(folders: list[str]) -> None:
    sys.path[:] = folders
