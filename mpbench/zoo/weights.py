"""Reads and writes weights. Reading never runs code from the file."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from mpbench.errors import InputError, first_line
from mpbench.files import replacing
from mpbench.zoo.inputs import Preprocessing

WEIGHTS_VERSION = 1
_METADATA_KEY = "mpbench"

State = dict[str, Tensor]


def save_weights(model: nn.Module, preprocessing: Preprocessing, path: Path) -> None:
    state = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
    header = json.dumps({"version": WEIGHTS_VERSION, "preprocessing": asdict(preprocessing)})
    with replacing(path) as private:
        private.write_bytes(safetensors.torch.save(state, {_METADATA_KEY: header}))


def read_weights(path: Path) -> tuple[State, Preprocessing | None]:
    """A safetensors file or a saved state dict, and the preprocessing if mpbench wrote the file."""
    if not path.is_file():
        raise InputError(f"there is no checkpoint file {str(path)!r}")
    try:
        if path.suffix.lower() != ".safetensors":
            return _state_in(torch.load(path, map_location="cpu", weights_only=True)), None
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
        state = _state_in(safetensors.torch.load_file(path))
    except Exception as error:  # damage shows as almost any type
        cause = "it holds Python objects" if "weights_only" in str(error) else first_line(error)
        raise InputError(
            f"cannot read the checkpoint {path} as safetensors or a state dict ({cause})"
        ) from None
    if header is None:
        return state, None
    if header["version"] > WEIGHTS_VERSION:
        raise InputError(
            f"{path} has format version {header['version']}; upgrade mpbench to read it"
        )
    settings = {
        k: tuple(v) if isinstance(v, list) else v for k, v in header["preprocessing"].items()
    }
    return state, Preprocessing(**settings)


def misfit(model: nn.Module, state: State) -> str | None:
    """Why `state` is not a whole set of weights for `model`, if it is not."""
    own = model.state_dict()
    for name, tensor in own.items():
        if name not in state and not name.endswith("num_batches_tracked"):
            return f"it lacks {name!r}"
        if state.get(name, tensor).shape != tensor.shape:
            return f"its {name!r} has shape {tuple(state[name].shape)}, not {tuple(tensor.shape)}"
    return next((f"the model has no {name!r}" for name in state if name not in own), None)


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _state_in(saved: object) -> State:
    if isinstance(saved, dict):
        saved = next((saved[key] for key in ("state_dict", "model") if key in saved), saved)
    if not isinstance(saved, dict) or not all(isinstance(v, Tensor) for v in saved.values()):
        raise ValueError("it is not a mapping of names to tensors")
    torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(saved, "module.")
    return saved
