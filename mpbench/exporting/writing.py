"""Writes a converted model as one safetensors file, with its weights packed in their formats."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from mpbench.conversion.copies import copy_of
from mpbench.conversion.routing import refuse_added_layers, route_of
from mpbench.errors import InputError
from mpbench.exporting.destination import check_destination, is_onnx
from mpbench.exporting.extra_state import encode_extra_state
from mpbench.exporting.file_format import Export, Header
from mpbench.exporting.loading import load
from mpbench.exporting.origin import LOADED_ORIGIN, Origin, StoredOrigin, registry_model
from mpbench.exporting.own_formats import with_own_arithmetic
from mpbench.exporting.weights import packable_weights
from mpbench.files import replacing
from mpbench.migrations.exports import has_unmarked_folds
from mpbench.transforms.folded_layers import folded_layers
from mpbench.transforms.model_inputs import (
    ModelInputs,
    device_of,
    measuring,
    results_in,
    tensors_in,
)
from mpbench.transforms.native import NATIVE


class _DifferentModelError(InputError):
    """The file would not give back the model that was exported."""


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    *inputs: object,
    origin: Origin | None = None,
    **keyword_inputs: object,
) -> None:
    """Writes a converted model to a safetensors file, with its weights packed in their formats.

    The file is kept only if `load` gives the model's own outputs from it, bit for bit. A path that
    ends in `.onnx` gets an ONNX file instead, with QuantizeLinear and DequantizeLinear nodes.

    Args:
        model: A converted or native model. It is not changed.
        path: A new file, or an earlier export, which is replaced.
        *inputs: An example, as the model takes it, which shows how it uses its weights.
        origin: For a model of the registry, which `load` can then build. A loaded model keeps its
            own, unless its layers have been changed.
        **keyword_inputs: The example's keyword arguments.

    Raises:
        InputError: There is no example, the path holds another kind of file or names another
            format, the model holds something that only a pickle could store, or the file would
            give other outputs. For ONNX, the `onnx` extra is missing, or a layer has a feature that
            ONNX cannot express. Nothing is written then.

    Example:
        >>> narrow = mpbench.convert(model, "int4")
        >>> mpbench.export(narrow, "mine.safetensors", images)
        >>> loaded = mpbench.load("mine.safetensors", MyModel())
        >>> mpbench.export(mpbench.calibrate(narrow, [images]), "mine.onnx", images)
    """
    if not (inputs or keyword_inputs):
        raise InputError("export needs an example input, as in export(model, path, images)")
    example = ModelInputs.of(model, inputs, keyword_inputs)
    loaded_origin = vars(model).get(LOADED_ORIGIN)
    if origin is None and loaded_origin and is_onnx(Path(path)):
        still_fits = _has_classes_of(loaded_origin, model, example)
        _write_onnx(model, Path(path), example, loaded_origin if still_fits else None)
        return
    if origin is None and loaded_origin:
        with suppress(_DifferentModelError):  # its layers have changed, so it gets no origin
            _write_and_check(model, Path(path), example, loaded_origin, skeleton=None)
            return
    write_export(model, Path(path), example, origin)


def write_export(
    model: nn.Module,
    path: Path,
    example: ModelInputs,
    origin: Origin | None,
    skeleton: nn.Module | None = None,
) -> None:
    """Writes an export as `export` does, with a choice of the model that checks the file.

    Args:
        model: A converted or native model.
        path: A new file, or an earlier export.
        example: Inputs that the model takes.
        origin: The model's name, classes and preprocessing, if they are known.
        skeleton: A newly built model to load the file into. By default it is the origin's model if
            the registry has that, and otherwise a copy of `model` without its weights. An ONNX file
            needs none.
    """
    stored_origin = origin.stored() if origin else None
    if is_onnx(path):
        _write_onnx(model, path, example, stored_origin)
    else:
        _write_and_check(model, path, example, stored_origin, skeleton)


def weight_bytes(model: nn.Module, *inputs: object, **keyword_inputs: object) -> int:
    """Returns the size of the tensors that `export` would write, given the same example."""
    packable = packable_weights(model, ModelInputs.of(model, inputs, keyword_inputs))
    unpacked = [value for key, value in model.state_dict().items() if key not in packable]
    unpacked_bytes = sum(tensor.nbytes for tensor in tensors_in(unpacked))
    return unpacked_bytes + sum(weight.packed_bytes() for weight in packable.values())


def _write_onnx(
    model: nn.Module, path: Path, example: ModelInputs, origin: StoredOrigin | None
) -> None:
    check_destination(path)  # which tells of a missing extra, before it is imported

    from mpbench.exporting.onnx.writing import write_onnx

    write_onnx(model, path, example, origin)


def _has_classes_of(origin: StoredOrigin, model: nn.Module, example: ModelInputs) -> bool:
    """Tells whether a loaded model still has an output for each of its origin's classes."""
    with measuring(model):
        results = results_in(example.run(copy_of(model).eval()))
    return bool(results) and results[0].shape[1:2] == (len(origin["classes"]),)


def _write_and_check(
    model: nn.Module,
    path: Path,
    example: ModelInputs,
    origin: StoredOrigin | None,
    skeleton: nn.Module | None,
) -> None:
    """Writes the file under a private name, and moves it to `path` once it has passed the check."""
    check_destination(path)
    refuse_added_layers(model, "an export")
    model = copy_of(model).eval()
    contents = _contents(model, example, origin)
    load_can_build_it = origin is not None and registry_model(origin["name"]) is not None
    if skeleton is None and not load_can_build_it:
        skeleton = _without_weights(model)
    with replacing(path) as private:
        private.write_bytes(contents.to_bytes())
        try:
            loaded = load(private, skeleton)
        except InputError as error:
            raise _DifferentModelError(str(error).replace(str(private), "the export")) from None
        _check_outputs(model, loaded.to(device_of(model)), example)


def _contents(model: nn.Module, example: ModelInputs, origin: StoredOrigin | None) -> Export:
    """Gathers the header and the tensors of a model's export."""
    # This comes first: it runs the model, which resolves any rules for the first and last layers.
    packable = packable_weights(model, example)
    tensors = {}
    extra_state = {}
    for key, value in model.state_dict().items():
        if key in packable:
            for name, part in packable[key].parts().items():
                tensors[f"{key}:{name}"] = part
        elif isinstance(value, Tensor):
            tensors[key] = value
        else:
            extra_state[key], inner_tensors = encode_extra_state(key, value)
            tensors.update(inner_tensors)
    header = Header(
        origin=origin,
        folded=None if has_unmarked_folds(model) else folded_layers(model),
        native=getattr(model, NATIVE, None),
        rules=_rules_as_text(model),
        calibrated=_calibrated_roles(model),
        weights={key: weight.entry() for key, weight in packable.items()},
        extra_state=extra_state,
    )
    # Copies, because safetensors refuses tensors that share their memory.
    copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
    return with_own_arithmetic(Export(header, copies))


def _rules_as_text(model: nn.Module) -> dict[str, dict[str, str]]:
    """Returns the arithmetic of each simulated layer, by kind of operator."""
    rules: dict[str, dict[str, str]] = {}
    for name, module in model.named_modules():
        route = route_of(module)
        if route is None:
            continue
        rules[name] = {}
        for kind, precision in route.precisions.items():
            if any(map(callable, precision.quantisers.values())):
                raise InputError(
                    "a quantiser that is a function cannot be exported; give it as a format"
                )
            rules[name][kind] = str(precision)
    return rules


def _calibrated_roles(model: nn.Module) -> dict[str, dict[str, list[str]]]:
    """Returns the roles whose ranges came from calibration, by layer and kind of operator."""
    roles: dict[str, dict[str, list[str]]] = {}
    for name, module in model.named_modules():
        route = route_of(module)
        if route is None:
            continue
        for kind, precision in route.precisions.items():
            if precision.calibrated_roles:
                roles.setdefault(name, {})[kind] = sorted(precision.calibrated_roles)
    return roles


def _without_weights(model: nn.Module) -> nn.Module:
    """Returns a copy whose state is all NaN or zero, so that whatever the file lacks will show."""
    skeleton = copy_of(model)
    for tensor in tensors_in(skeleton.state_dict()):
        tensor.detach().fill_(torch.nan if tensor.is_floating_point() else 0)
    return skeleton


def _check_outputs(model: nn.Module, loaded: nn.Module, example: ModelInputs) -> None:
    """Raises an InputError unless both models give the same bits, from the same random numbers."""
    # Each block restores the random generators, so both models draw the same numbers.
    with measuring(model):
        expected = results_in(example.run(model))
    with measuring(model):
        actual = results_in(example.run(loaded))
    if not expected:
        raise InputError("the model returns no tensors or numbers, so an export cannot be checked")
    if len(actual) != len(expected) or not all(map(_is_same, actual, expected)):
        raise _DifferentModelError(
            "the export would give other outputs than the model. If something besides their layer "
            "reads packed weights, keep that layer in fp32 with a rule; and whatever a newly built "
            "model lacks must be in the state_dict"
        )


def _is_same(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    return torch.allclose(actual, expected, rtol=0, atol=0, equal_nan=True)
