"""Runs a model on some samples, and writes the vectors of its chosen layers."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor, nn

import mpbench
from mpbench.conversion.audit import audit
from mpbench.conversion.copies import copy_of
from mpbench.conversion.patterns import ModuleTree, kinds_in_pattern, places_in
from mpbench.conversion.product_calls import ProductCall, computing_products
from mpbench.conversion.routing import Operator
from mpbench.errors import InputError, nearest
from mpbench.exporting.vectors import texts
from mpbench.exporting.vectors.folder import (
    MANIFEST,
    VERSION,
    VERSION_KEY,
    c_name,
    folder_name,
    replacing_vectors,
)
from mpbench.exporting.vectors.manifest import encodings_in, layer_entry
from mpbench.exporting.vectors.tensors import LayerVectors, layer_vectors
from mpbench.files import Json
from mpbench.formats.settings import PRODUCT_KINDS
from mpbench.formats.specs import ARITHMETIC_VERSION
from mpbench.transforms.model_inputs import ModelInputs, measuring

MOST_RUNNING_SUMS = 1024
_HOW_TO_GET_A_SUM = "give it a spec with a sum, such as w8a8/int32:requant or mxfp4/fp16"


@dataclass(frozen=True)
class WrittenLayer:
    """The vectors of one call of a layer, as they were written."""

    name: str
    folder: Path
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]


def write_vectors(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *inputs: object,
    only: str | Iterable[str] = (),
    running_sums: int = 0,
    origin: Mapping[str, Json] | None = None,
    **keyword_inputs: object,
) -> list[WrittenLayer]:
    """Writes the codes that go into a model's layers and come out of them, to test hardware with.

    Args:
        model: A converted model. It is not changed.
        folder: A new or empty folder, or one with earlier vectors, which are replaced.
        *inputs: The samples, as the model takes them.
        only: Patterns of layers, as in a rule. By default it is every layer with a sum of its own.
        running_sums: How many outputs of each layer to follow term by term, up to 1,024.
        origin: Anything that the manifest should say of the model and the samples.
        **keyword_inputs: The model's keyword arguments.

    Returns:
        The layers, in the order that they ran.

    Raises:
        InputError: A pattern matches no layer with a sum, a value has no code, or the folder holds
            other files. Nothing is written then.

    Example:
        >>> narrow = mpbench.calibrate(mpbench.convert(folded, "w8a8/int32:requant"), loader)
        >>> mpbench.write_vectors(narrow, "vectors", images[:1], only="layer1.*", running_sums=4)
    """
    if not (inputs or keyword_inputs):
        raise InputError("vectors need samples, as in write_vectors(model, folder, images)")
    if not (isinstance(running_sums, int) and 0 <= running_sums <= MOST_RUNNING_SUMS):
        raise InputError(f"running_sums is from 0 to {MOST_RUNNING_SUMS}, not {running_sums!r}")
    model = copy_of(model).eval()
    samples = ModelInputs.of(model, inputs, keyword_inputs)
    chosen = chosen_operators(model, samples, [only] if isinstance(only, str) else list(only))
    with replacing_vectors(Path(folder)) as temporary:
        writer = _Writer(temporary, chosen, running_sums)
        with measuring(model), computing_products(writer.compute):
            samples.run(model)
        writer.write_manifest(origin)
    return [replace(layer, folder=Path(folder) / layer.folder) for layer in writer.written]


def chosen_operators(model: nn.Module, samples: ModelInputs, patterns: list[str]) -> set[Operator]:
    """Finds the products that match any of the patterns and have a sum of their own.

    Raises:
        InputError: A pattern matches none.
    """
    with_sums = set()

    def note(call: ProductCall) -> Tensor:
        if _has_vectors(call):
            with_sums.add(Operator(call.name, call.kind))
        return call.run()

    with measuring(model):
        copied = samples.cloned()
        counts = audit(model, *copied.args, backward=False, **copied.kwargs)
        with computing_products(note):
            samples.run(model)
    if not with_sums:
        raise InputError(
            f"PyTorch adds this model's products, in no fixed order; {_HOW_TO_GET_A_SUM}"
        )
    tree = ModuleTree(model, [name for name, count in counts.layers.items() if count.macs])
    chosen = set()
    for pattern in patterns:
        try:
            modules = tree.covered_by(places_in(pattern))
        except InputError:
            hint = nearest(pattern, sorted(layer for layer, _ in with_sums))
            raise InputError(f"the pattern {pattern!r} matches no layer{hint}") from None
        kinds = kinds_in_pattern(pattern, PRODUCT_KINDS)
        matches = {
            each for each in with_sums if tree.by_name[each.layer] in modules and each.kind in kinds
        }
        if not matches:
            raise InputError(f"no layer that matches {pattern!r} multiplies with a sum of its own")
        chosen |= matches
    return chosen or with_sums


def _has_vectors(call: ProductCall) -> bool:
    has_terms = call.x.numel() > 0 and call.weight.numel() > 0
    return call.kind in PRODUCT_KINDS and has_terms and not call.this_pass.on_pytorch


class _Writer:
    """Writes each chosen layer's files as it runs, so that memory holds one layer's codes."""

    def __init__(self, folder: Path, chosen: set[Operator], running_sums: int) -> None:
        self.written: list[WrittenLayer] = []
        self._folder = folder
        self._chosen = chosen
        self._running_sums = running_sums
        self._entries: list[Json] = []
        self._encodings: dict[str, Json] = {}

    def compute(self, call: ProductCall) -> Tensor:
        if not (_has_vectors(call) and Operator(call.name, call.kind) in self._chosen):
            return call.run()
        vectors = layer_vectors(call, self._running_sums)
        name = folder_name(call.name, {layer.folder.name for layer in self.written})
        files = _write_files(vectors, self._folder / name)
        self._entries.append(layer_entry(vectors, name) | {"files": files})
        self._encodings |= {each.name: each.described() for each in encodings_in(vectors)}
        shapes = tuple(call.x.shape), tuple(vectors.output.shape)
        self.written.append(WrittenLayer(call.name, Path(name), *shapes))
        return vectors.output

    def write_manifest(self, origin: Mapping[str, Json] | None) -> None:
        manifest = {
            VERSION_KEY: VERSION,
            "mpbench": mpbench.__version__,
            "arithmetic_version": ARITHMETIC_VERSION,
            "origin": origin,
            "layers": self._entries,
            "encodings": self._encodings,
        }
        (self._folder / MANIFEST).write_text(
            json.dumps(manifest, indent=1) + "\n", encoding="ascii"
        )


def _write_files(vectors: LayerVectors, folder: Path) -> list[str]:
    """Writes one layer's folder, and returns the names of its files."""
    folder.mkdir()
    for name, coded in vectors.tensors.items():
        np.save(folder / f"{name}.npy", coded.as_array())
        (folder / f"{name}.memh").write_bytes(texts.memh_text(coded))
    (folder / "layer.vh").write_text(texts.verilog_constants(vectors), encoding="ascii")
    if texts.is_integer_layer(vectors):
        header = texts.c_header(vectors, c_name(folder.name))
        (folder / "layer.h").write_text(header, encoding="ascii")
    return sorted(path.name for path in folder.iterdir())
