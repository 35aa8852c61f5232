"""All that a stopped training run needs to go on bit for bit. Reading one runs no code."""

from pathlib import Path
from typing import Any

import torch

from mpbench.errors import DamagedFileError, first_line
from mpbench.files import check_version, replacing

CHECKPOINT_VERSION = 1


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as private, private.open("wb") as file:
        torch.save({"mpbench_checkpoint": CHECKPOINT_VERSION, **state}, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = int(state.pop("mpbench_checkpoint"))
    except Exception as error:  # damage shows as almost any type
        raise DamagedFileError(
            f"{path} is not a whole checkpoint of mpbench's ({first_line(error)})"
        ) from None
    check_version(path, version, CHECKPOINT_VERSION)
    return state


class Generators:
    """PyTorch's own generators, and those of a data loader."""

    def __init__(self, device: torch.device, loader: Any) -> None:
        own = [
            getattr(one, "generator", None) for one in (loader, getattr(loader, "sampler", None))
        ]
        self._all = [torch.default_generator, *filter(None, own)]
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            self._all.append(torch.cuda.default_generators[index])

    def state_dict(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._all]

    def load_state_dict(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._all, states, strict=False):
            generator.set_state(state)
