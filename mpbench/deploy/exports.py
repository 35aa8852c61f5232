"""A converted model as one safetensors file, with its weights packed in their formats."""

import json
import os
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpbench.deploy.fold import FOLDED, fold_batch_norm
from mpbench.deploy.native import NATIVE, to_native
from mpbench.deploy.packing import Parts, pack, unpack
from mpbench.errors import DamagedFileError, InputError, first_line
from mpbench.files import check_version, replacing
from mpbench.formats import FLOAT32, FloatFormat, Format, parse_format
from mpbench.kernels import conv, matmul, transposed
from mpbench.kernels.layer import WEIGHT
from mpbench.kernels.scaled import Arranged, arrange
from mpbench.kernels.scales import Along, out_of_blocks, split
from mpbench.quant.convert import copy_of, route_all, settle, sparing_generators
from mpbench.quant.precision import Precision
from mpbench.quant.reroute import ROUTE, Call, route_of, watching
from mpbench.quant.tables import served_in
from mpbench.zoo.inputs import MAX_SIDE, Preprocessing
from mpbench.zoo.labels import MAX_CLASSES
from mpbench.zoo.models import LIBRARIES
from mpbench.zoo.weights import misfit

EXPORT_VERSION = 1
_METADATA_KEY = "mpbench_export"


@dataclass(frozen=True)
class Origin:
    """What `load` needs to build a model of the registry, and its users to feed it."""

    name: str
    classes: list[str]
    preprocessing: Preprocessing


@dataclass(frozen=True)
class _Packable:
    layer: str
    kind: str
    format: Format
    arranged: Arranged

    def parts(self) -> Parts:
        view, along = self.arranged.view.detach().float().cpu(), self.arranged.along
        found = split(view, self.format, along, seed=0)
        return pack(found, self.format, along, view.shape[along.axis])


def export(
    model: nn.Module, path: str | os.PathLike[str], *inputs: Any, origin: Origin | None = None
) -> None:
    """Writes a converted model. `inputs` are an example, which shows how it uses its weights."""
    if not inputs:
        raise InputError("export needs an example input, as in export(model, path, images)")
    if Path(path).is_dir():
        raise InputError(f"export writes a file, and {str(path)!r} is a folder")
    model = copy_of(model).eval()
    packable = _packable(model, inputs)
    routes = {name: route.precisions for name, m in model.named_modules() if (route := route_of(m))}
    if any(
        callable(q) for own in routes.values() for p in own.values() for q in p.quantisers.values()
    ):
        raise InputError("a quantiser that is a function cannot be exported; give it as a format")
    state = model.state_dict().items()
    tensors = {key: t.cpu().contiguous().clone() for key, t in state if key not in packable}
    weights = {}
    for key, one in packable.items():
        tensors |= {f"{key}:{part}": t.contiguous() for part, t in one.parts().items()}
        place = {"layer": one.layer, "kind": one.kind, "axis": one.arranged.along.axis}
        weights[key] = place | {"format": str(one.format), "shape": one.arranged.view.shape}
    header = {
        "version": EXPORT_VERSION,
        "origin": origin and asdict(origin),
        "folded_on": getattr(model, FOLDED, None),
        "native": getattr(model, NATIVE, None),
        "rules": {name: {kind: str(p) for kind, p in own.items()} for name, own in routes.items()},
        "weights": weights,
    }
    with replacing(Path(path)) as private:
        private.write_bytes(safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(header)}))
        _check_outputs(model, *_read(private), inputs)


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """The exported model, on the CPU and in evaluation mode. No code in the file is run.

    `model` supplies the layers of one that is not in the registry; its weights do not matter.
    """
    if not (model is None or isinstance(model, nn.Module)):
        raise InputError(f"load takes a model that has been built, not {model!r}")
    if not Path(path).is_file():
        raise InputError(f"there is no file {str(path)!r}")
    header, tensors = _read(Path(path))
    try:
        with torch.random.fork_rng(devices=[]):
            network = _build(header["origin"]) if model is None else copy_of(model).cpu()
        if header["folded_on"]:
            network = fold_batch_norm(network, torch.zeros(1, *_input_size(header["folded_on"])))
        return _fill(
            to_native(network, header["native"]) if header["native"] else network, header, tensors
        )
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise DamagedFileError(f"{path} is a damaged export ({first_line(error)})") from None


def weight_bytes(model: nn.Module, *inputs: Any) -> int:
    """The size of the tensors that `export` would write."""
    packable = _packable(model, inputs)
    total = sum(t.nbytes for key, t in model.state_dict().items() if key not in packable)
    for one in packable.values():
        view, along = one.arranged.view.detach().float().cpu(), one.arranged.along
        total += -(-view.numel() * one.format.bits // 8)
        if not isinstance(one.format, FloatFormat):
            # The scales alone are packed here, with an axis of no elements.
            parts = pack(split(view, one.format, along, 0), one.format, along, length=0)
            total += sum(tensor.nbytes for tensor in parts.values())
    return total


def _packable(model: nn.Module, inputs: Any) -> dict[str, _Packable]:
    """The weights, by key, that one layer's products take as they are, and nothing else does."""
    if not any(map(route_of, model.modules())):
        return {}
    uses: dict[int, set[tuple[str, str, str, int]]] = defaultdict(set)
    partners: dict[tuple[str, str], set[int]] = defaultdict(set)

    def watch(call: Call) -> None:
        for place, value in enumerate(call.args):
            if isinstance(value, Tensor):
                base = value if value._base is None else value._base
                uses[id(base)].add(
                    (call.name, call.kind, call.function, place if base is value else -1)
                )
        partners[call.name, call.kind].add(id(call.args[1]) if call.args[1:] else 0)

    with torch.no_grad(), sparing_generators(model):
        settle(model, inputs)
        was_training = model.training
        with watching(watch):
            model.eval()(*inputs)
        model.train(was_training)
    found, named = {}, list(model.named_parameters(remove_duplicate=False))
    for key, weight in named:
        if len(uses[id(weight)]) != 1 or sum(weight is other for _, other in named) != 1:
            continue
        ((layer, kind, function, place),) = uses[id(weight)]
        module = model.get_submodule(key.rpartition(".")[0])
        precision = getattr(module, ROUTE).precisions.get(kind) if route_of(module) else None
        if not precision or place != 1 or len(partners[layer, kind]) > 1 or not weight.numel():
            continue
        target, groups = precision.format("weight"), [getattr(module, "groups", None)]
        if kind == "embedding":
            target, arranged = served_in(precision, weight), Arranged(weight, Along((0,), 1))
        elif function == "linear" and weight.dim() == 2:
            arranged = arrange(matmul, WEIGHT, weight)
        elif isinstance(module, nn.modules.conv._ConvNd) and kind == "conv":
            arranged = arrange(transposed if module.transposed else conv, WEIGHT, weight, groups)
        else:
            continue
        if target != FLOAT32 and not target.stochastic:
            found[key] = _Packable(key.rpartition(".")[0], kind, target, arranged)
    return found


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
        version = header and int(header["version"])
        tensors = safetensors.torch.load_file(path)
    except Exception as error:  # damage shows as almost any type
        raise DamagedFileError(
            f"{path} is not a whole safetensors file ({first_line(error)})"
        ) from None
    if not header:
        raise InputError(f"{path} was not written by `mpbench export`")
    check_version(path, version, EXPORT_VERSION)
    return header, tensors


def _input_size(size: list[int]) -> tuple[int, ...]:
    if not all(0 < side <= MAX_SIDE for side in size) or len(size) > 4:
        raise ValueError(f"an input size of {size}")
    return tuple(size)


def _build(origin: dict[str, Any] | None) -> nn.Module:
    name = origin["name"] if origin else ""
    for library in LIBRARIES:
        bare = name.removeprefix(library.prefix)
        if origin and name.startswith(library.prefix) and library.has(bare):
            size = _input_size(origin["preprocessing"]["input_size"])
            return library(bare).create(size, len(origin["classes"][:MAX_CLASSES]))
    raise InputError(
        f"{name or 'its model'} is not in the registry; pass one, as in load(path, model)"
    )


def _fill(model: nn.Module, header: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    rules = {
        name: {kind: Precision.parse(text) for kind, text in own.items()}
        for name, own in header["rules"].items()
    }
    own_state, state = model.state_dict(), {k: t for k, t in tensors.items() if ":" not in k}
    for key, about in header["weights"].items():
        parts = {k.partition(":")[2]: t for k, t in tensors.items() if k.startswith(f"{key}:")}
        target, shape, axis = parse_format(about["format"]), about["shape"], about["axis"]
        found = unpack(parts, target, shape, axis)
        values = out_of_blocks(found.values(), axis, shape[axis])
        fits = key in own_state and own_state[key].numel() == values.numel()
        state[key] = values.reshape(own_state[key].shape) if fits else values
        precision = rules[about["layer"]][about["kind"]]
        if isinstance(target, FloatFormat) and about["kind"] != "embedding":
            continue
        # Scales that were found again from the rounded weights could differ from these.
        own_sums = precision.forward.sum is not None and about["kind"] != "embedding"
        precision = (
            replace(precision, weight_scale=found.scale)
            if own_sums
            else precision.amended(weight=FLOAT32)
        )
        rules[about["layer"]][about["kind"]] = precision
    if cause := misfit(model, state):
        raise InputError(f"it does not fit the model: {cause}")
    for key in header["weights"]:  # a table that trained in fp16 may be served in other values
        model.get_parameter(key).data = model.get_parameter(key).data.float()
    model.load_state_dict(own_state | state)
    if rules:
        route_all(model, rules)
    model.origin = header["origin"]
    return model.eval()


def _check_outputs(model: nn.Module, header: Any, tensors: Any, inputs: Any) -> None:
    """The file must give the model's own outputs, or it is not written."""
    runs = []
    for one in (model, _fill(copy_of(model), header, tensors)):
        with torch.no_grad(), sparing_generators(model):
            runs.append([t for t in tree_leaves(one(*inputs)) if isinstance(t, Tensor)])
    if not all(a.isclose(b, 0, 0, equal_nan=True).all() for a, b in zip(*runs, strict=True)):
        raise InputError(
            "packed weights would change this model's outputs: something besides their layer reads "
            "them; keep that layer in fp32 with a rule"
        )
