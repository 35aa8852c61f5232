"""Reads and writes weights. Reading never runs code from the file."""

import argparse
import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from mpbench.errors import DamagedFileError, first_line
from mpbench.files import check_version, replacing
from mpbench.zoo.inputs import Preprocessing

WEIGHTS_VERSION = 1
_METADATA_KEY = "mpbench"

State = dict[str, Tensor]


@dataclass(frozen=True)
class Weights:
    state: State
    # Known only of the files that mpbench wrote.
    preprocessing: Preprocessing | None = None
    classes: list[str] | None = None


def save_weights(path: Path, weights: Weights) -> None:
    assert weights.preprocessing is not None
    state = {name: tensor.cpu().contiguous().clone() for name, tensor in weights.state.items()}
    header = {"preprocessing": asdict(weights.preprocessing), "classes": weights.classes}
    metadata = {_METADATA_KEY: json.dumps({"version": WEIGHTS_VERSION, **header})}
    with replacing(path) as private:
        private.write_bytes(safetensors.torch.save(state, metadata))


def read_weights(path: Path, use_ema: bool = False) -> Weights:
    """A safetensors file, a saved state dict, or a training checkpoint with one inside."""
    if not path.is_file():
        raise DamagedFileError(f"there is no checkpoint file {str(path)!r}")
    header = None
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
            saved = safetensors.torch.load_file(path)
        else:
            # timm's train.py keeps its arguments beside the weights.
            with torch.serialization.safe_globals([argparse.Namespace]):
                saved = torch.load(path, map_location="cpu", weights_only=True)
        state = _state_in(saved, use_ema)
    except Exception as error:  # damage shows as almost any type
        refused = "Unsupported global" in str(error)
        cause = "it holds Python objects, which could run code" if refused else first_line(error)
        raise DamagedFileError(
            f"cannot read the checkpoint {path} as safetensors or a state dict ({cause})"
        ) from None
    if header is None:
        return Weights(state)
    check_version(path, header["version"], WEIGHTS_VERSION)
    fields: dict[str, Any] = header["preprocessing"]
    fields = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
    return Weights(state, Preprocessing(**fields), header["classes"])


def misfit(model: nn.Module, state: State) -> str | None:
    """Why `state` is not a whole set of weights for `model`, if it is not."""
    own = model.state_dict()
    for name, tensor in own.items():
        if name not in state and not name.endswith("num_batches_tracked"):
            return f"it lacks {name!r}"
        if state.get(name, tensor).shape != tensor.shape:
            return f"its {name!r} has shape {tuple(state[name].shape)}, not {tuple(tensor.shape)}"
    return next((f"the model has no {name!r}" for name in state if name not in own), None)


def weights_digest(state: State) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _state_in(saved: Any, use_ema: bool) -> State:
    keys = (
        ("state_dict_ema", "model_ema") if use_ema else ("state_dict", "model_state_dict", "model")
    )
    inner = [saved[key] for key in keys if isinstance(saved, dict) and key in saved]
    if use_ema and not inner:
        raise ValueError("it has no averaged weights for --use-ema")
    saved = inner[0] if inner else saved
    if not isinstance(saved, dict) or not all(isinstance(v, Tensor) for v in saved.values()):
        raise ValueError("it is not a mapping of names to tensors")
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):  # of torch.compile and of DDP
        torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(saved, prefix)
    return saved
