"""Finds the weights of a converted model that can be stored in their formats, and packs them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mpbench.conversion.convert import settle
from mpbench.conversion.routing import Call, route_of, watching
from mpbench.exporting.file_format import WeightEntry
from mpbench.exporting.packing import Parts, bytes_for, pack, unpack
from mpbench.formats import FLOAT32, Format
from mpbench.ops.embedding import table_format
from mpbench.ops.layers import layer_for_arranging
from mpbench.ops.matmul import MATMUL
from mpbench.ops.passes import WEIGHT
from mpbench.ops.precision import LoadedWeight
from mpbench.ops.product_layer import Arranged
from mpbench.ops.scales import Along, Scaled, split
from mpbench.torch_internals import AnyConvolution, base_of
from mpbench.transforms.model_inputs import ModelInputs, measuring, tensors_in


@dataclass(frozen=True)
class PackableWeight:
    """A weight that a file can hold as codes and scales.

    Attributes:
        layer: The name of the layer that holds it.
        kind: The kind of operator that takes it.
        format: What the layer rounds it to.
        arranged: The weight as the layer's kernel sees it.
        loaded: Its codes, scales and values in the export that the model came from, if any.
    """

    layer: str
    kind: str
    format: Format
    arranged: Arranged
    loaded: LoadedWeight | None

    def entry(self) -> WeightEntry:
        """Returns what a file's header says of the weight."""
        shape = list(self.arranged.view.shape)
        return WeightEntry(self.layer, self.kind, self.arranged.along.axis, str(self.format), shape)

    def parts(self) -> Parts:
        """Returns the tensors that stand for the weight in a file."""
        along = self.arranged.along
        return pack(self._scaled(), self.format, along, self.arranged.view.shape[along.axis])

    def packed_bytes(self) -> int:
        """Returns the size of `parts`, without the work of packing the elements."""
        code_bytes = bytes_for(self.arranged.view.numel() * self.format.bits)
        if not self.format.is_scaled:
            return code_bytes
        # A length of 0 packs no elements, which leaves only the scales.
        scales = pack(self._scaled(), self.format, self.arranged.along, length=0)
        return code_bytes + sum(tensor.nbytes for tensor in scales.values())

    def _scaled(self) -> Scaled:
        by_row = self.kind == "embedding"
        return rounded_weight(self.arranged, self.format, self.loaded, by_row)


def rounded_weight(
    arranged: Arranged, target: Format, loaded: LoadedWeight | None, by_row: bool = False
) -> Scaled:
    """Rounds a weight as its layer does, into elements and scales.

    A weight that is unchanged since it was loaded from an export keeps that file's scales. With
    `by_row`, as in an embedding table, each unchanged row does.
    """
    view = arranged.view.detach().float().cpu()
    along = arranged.along
    fresh = split(view, target, along, seed=0)
    if loaded is None:
        return fresh
    loaded_values = loaded.values_on(arranged.view.device).cpu()
    if loaded_values.numel() != view.numel():
        return fresh
    stored = unpack(loaded.parts, target, list(view.shape), along.axis)
    unchanged = view == loaded_values.view(view.shape)
    if not by_row:
        return stored if unchanged.all() else fresh
    return _merge_rows(unchanged.all(1).view(-1, 1, 1), stored, fresh)


def _merge_rows(is_unchanged: Tensor, stored: Scaled, fresh: Scaled) -> Scaled:
    """Returns a table with the stored form of its unchanged rows, and the others rounded anew."""

    def merge(stored_part: Tensor | None, fresh_part: Tensor | None) -> Tensor | None:
        if stored_part is None or fresh_part is None:
            return fresh_part
        return torch.where(is_unchanged, stored_part, fresh_part)

    return replace(
        fresh,
        elements=torch.where(is_unchanged, stored.elements, fresh.elements),
        scale=torch.where(is_unchanged, stored.scale, fresh.scale),
        zero_point=merge(stored.zero_point, fresh.zero_point),
        offset=merge(stored.offset, fresh.offset),
        tensor_scale=merge(stored.tensor_scale, fresh.tensor_scale),
    )


@dataclass(frozen=True)
class _Use:
    """One way in which a simulated operator takes a tensor."""

    layer: str
    kind: str
    function: str
    as_weight: bool  # the tensor itself, and no view of it, is passed only as the weight


class _Uses:
    """Notes how simulated operators use each tensor during one call of the model, by its id."""

    def __init__(self) -> None:
        self._uses_of_tensor: dict[int, set[_Use]] = defaultdict(set)
        self._weights_of_layer: dict[tuple[str, str], set[int]] = defaultdict(set)  # by kind too

    def note(self, call: Call) -> None:
        weight = call.args[1] if len(call.args) > 1 else call.kwargs.get("weight")
        self._weights_of_layer[call.name, call.kind].add(id(weight))
        tensors = tensors_in((call.args, call.kwargs))
        weight_appears_once = [id(tensor) for tensor in tensors].count(id(weight)) == 1
        for tensor in tensors:
            base = base_of(tensor)
            as_weight = weight_appears_once and tensor is weight and base is tensor
            self._uses_of_tensor[id(base)].add(_Use(call.name, call.kind, call.function, as_weight))

    def sole_use(self, weight: Tensor) -> _Use | None:
        """Returns a tensor's use, if it is one layer's only weight and is used in no other way."""
        uses = self._uses_of_tensor[id(weight)]
        if len(uses) != 1:
            return None
        (use,) = uses
        is_only_weight = len(self._weights_of_layer[use.layer, use.kind]) == 1
        return use if use.as_weight and is_only_weight else None


def packable_weights(model: nn.Module, inputs: ModelInputs) -> dict[str, PackableWeight]:
    """Finds the weights that can be stored already rounded, by running the model on `inputs`.

    Such a weight is used by one layer only, whole and as its weight, and is always rounded alike.

    Returns:
        The weights, by their keys in the model's `state_dict`.
    """
    if not any(map(route_of, model.modules())):
        return {}
    uses = _watch_uses(model, inputs)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    name_counts = Counter(map(id, parameters.values()))
    packable = {}
    for key, weight in parameters.items():
        use = uses.sole_use(weight)
        is_shared = name_counts[id(weight)] > 1
        if use is None or is_shared or not weight.numel():
            continue
        name = key.rpartition(".")[0]
        packable_weight = _as_packable(name, model.get_submodule(name), weight, use)
        if packable_weight is not None:
            packable[key] = packable_weight
    return packable


def _watch_uses(model: nn.Module, inputs: ModelInputs) -> _Uses:
    """Runs the model once in evaluation mode, and then puts each module's mode back."""
    uses = _Uses()
    modes = {module: module.training for module in model.modules()}
    with measuring(model):
        settle(model, inputs.args, inputs.kwargs)
        with watching(uses.note):
            inputs.run(model.eval())
    for module, training in modes.items():
        module.training = training
    return uses


def _as_packable(name: str, module: nn.Module, weight: Tensor, use: _Use) -> PackableWeight | None:
    """Describes a weight for packing, or gives None if it must be stored as it is.

    That is so if it is not rounded, is rounded at random or by a user's function, or is used by an
    operator other than a convolution, a linear layer or an embedding.
    """
    route = route_of(module)
    if route is None or use.kind not in route.precisions:
        return None
    precision = route.precisions[use.kind]
    target = precision.format("weight")
    if use.kind == "embedding":
        target = table_format(precision, weight)
        arranged = Arranged(weight, Along(scaled_apart=(0,), axis=1))
    elif use.function == "linear" and weight.dim() == 2:
        arranged = MATMUL.arrange(WEIGHT, weight)
    elif isinstance(module, AnyConvolution) and use.kind == "conv":
        arranged = layer_for_arranging(module, weight.dim()).arrange(WEIGHT, weight)
    else:
        return None
    if target == FLOAT32 or target.stochastic or target.is_opaque:
        return None
    return PackableWeight(name, use.kind, target, arranged, precision.loaded_weight)
