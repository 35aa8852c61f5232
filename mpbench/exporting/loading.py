"""Gives back the model that an export holds."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mpbench.conversion.adjustments import match_model_to_state
from mpbench.conversion.convert import precisions_in, route_all
from mpbench.conversion.copies import copy_of
from mpbench.conversion.kept import widened
from mpbench.errors import DamagedFileError, InputError, first_line
from mpbench.exporting.destination import is_onnx
from mpbench.exporting.extra_state import decode_extra_state
from mpbench.exporting.file_format import (
    DAMAGE_ERRORS,
    Export,
    Header,
    WeightEntry,
    damaged_export,
    read_export,
)
from mpbench.exporting.origin import LOADED_ORIGIN, build_model
from mpbench.exporting.own_formats import adopt_own_arithmetic
from mpbench.exporting.packing import PART_NAMES, Parts, unpack
from mpbench.formats import parse_format
from mpbench.migrations.exports import infer_folded_layers
from mpbench.models.states import misfit
from mpbench.ops.precision import LoadedWeight, Precision
from mpbench.ops.scales import out_of_blocks
from mpbench.torch_internals import map_own_tensors
from mpbench.transforms.folded_layers import shape_as_folded
from mpbench.transforms.native import to_native, undo_native

Precisions = dict[str, dict[str, Precision]]  # by layer, and then by kind of operator


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Reads an exported model. No code in the file is run.

    Args:
        path: A file that `export` wrote, in this release or an earlier one.
        model: Supplies the layers of a model that is not in the registry. It is copied, and its
            weights, dtypes and arithmetic do not matter.

    Returns:
        The model, on the CPU and in evaluation mode. Its `origin` is a dict of its `name`,
        `classes` and `preprocessing`, or None if the file does not give them.

    Raises:
        InputError: The file is missing, damaged, ONNX or no export, or it does not fit the model.

    Example:
        >>> resnet = mpbench.load("resnet18.safetensors")
        >>> mine = mpbench.load("mine.safetensors", MyModel())
    """
    if not (model is None or isinstance(model, nn.Module)):
        raise InputError(f"load takes a model that has been built, not {model!r}")
    if not Path(path).is_file():
        raise InputError(f"there is no file {str(path)!r}")
    export = _read(Path(path))
    try:
        export = adopt_own_arithmetic(export)
        loaded = build_model(export.header.origin) if model is None else copy_of(model).cpu()
        loaded = _with_exported_layers(loaded, export)
        _load_state_and_arithmetic(loaded, export)
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except DAMAGE_ERRORS as error:
        raise damaged_export(Path(path), first_line(error)) from None
    loaded.origin = export.header.origin  # type: ignore[assignment]
    vars(loaded)[LOADED_ORIGIN] = export.header.origin
    return loaded.eval()


def _read(path: Path) -> Export:
    try:
        return read_export(path)  # whatever the suffix, since release 0.1.0 allowed any
    except DamagedFileError:
        if not is_onnx(path):
            raise
    raise InputError(
        f"{path} is an ONNX file, which is for a runtime such as onnxruntime; "
        "load reads exports that end in .safetensors"
    )


def _with_exported_layers(model: nn.Module, export: Export) -> nn.Module:
    """Returns the model in float32 arithmetic, folded and cast as the exported one was.

    The model that it is given is changed too.
    """
    header = export.header
    if precisions_in(model):
        route_all(model, precisions={})
    undo_native(model)
    for name, module in model.named_modules():
        if name in header.rules and not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            # `convert` widened half types to float32, even in buffers that no file holds.
            map_own_tensors(module, widened)
    folded = header.folded
    if folded is None:
        folded = infer_folded_layers(model, export.tensors)
    shape_as_folded(model, folded)
    return to_native(model, header.native) if header.native else model


def _load_state_and_arithmetic(model: nn.Module, export: Export) -> None:
    """Unpacks the export's weights into a model, and gives its layers their arithmetic."""
    precisions = _parse_rules(export.header)
    model_state = model.state_dict()
    state: dict[str, Any] = dict(export.tensors)
    for key, encoded in export.header.extra_state.items():
        state[key] = decode_extra_state(encoded, state)
    for key, entry in export.header.weights.items():
        parts = _take_parts(state, key)
        state[key] = _unpack_weight(entry, parts, model_state.get(key), precisions)
    match_model_to_state(model, state)
    cause = misfit(model, state)
    if cause:
        raise InputError(f"it does not fit the model: {cause}")
    for key, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if key in state:  # or else loading would round the file's values to the model's dtype
            tensor.data = tensor.data.to(state[key].dtype)
    model.load_state_dict(model.state_dict() | state)
    if precisions:
        route_all(model, precisions)


def _parse_rules(header: Header) -> Precisions:
    precisions: Precisions = {}
    for layer, rules in header.rules.items():
        precisions[layer] = {}
        for kind, text in rules.items():
            roles = frozenset(header.calibrated.get(layer, {}).get(kind, ()))
            precisions[layer][kind] = replace(Precision.parse(text), calibrated_roles=roles)
    return precisions


def _take_parts(tensors: dict[str, Tensor], key: str) -> Parts:
    """Removes a packed weight's parts from `tensors`, and returns them."""
    parts = {}
    for name in PART_NAMES:
        if f"{key}:{name}" in tensors:
            # A copy, because the tensors that were read may be mapped from the file.
            parts[name] = tensors.pop(f"{key}:{name}").clone()
    return parts


def _unpack_weight(
    entry: WeightEntry, parts: Parts, models_weight: Tensor | None, precisions: Precisions
) -> Tensor:
    """Returns a packed weight's values, in the shape of the model's weight if the sizes match.

    It also adds the file's scales to the layer's entry in `precisions`, since rounding the values
    anew could choose other scales.
    """
    target = parse_format(entry.format)
    scaled = unpack(parts, target, entry.shape, entry.axis)
    values = out_of_blocks(scaled.values(), entry.axis, entry.shape[entry.axis])
    if models_weight is not None and models_weight.numel() == values.numel():
        values = values.reshape(models_weight.shape)
    if target.is_scaled:
        by_kind = precisions[entry.layer]
        loaded = LoadedWeight(parts, values.contiguous())
        by_kind[entry.kind] = replace(
            by_kind[entry.kind], weight_scale=scaled.scale, loaded_weight=loaded
        )
    return values
