"""Describes a layer's vectors in JSON: its operation, its arithmetic and its files."""

from dataclasses import asdict

from mpbench.exporting.vectors.encodings import Encoding, encoding_of, rounding_to
from mpbench.exporting.vectors.tensors import LayerVectors, sum_register
from mpbench.files import Json
from mpbench.formats import Format, Spec
from mpbench.formats.float_format import Requant
from mpbench.ops.block_scaled_sums import applies_block_scales
from mpbench.ops.conv import Conv
from mpbench.ops.einsum import Einsum
from mpbench.ops.passes import INPUT, WEIGHT
from mpbench.ops.transposed import TransposedConv


def layer_entry(vectors: LayerVectors, folder: str) -> dict[str, Json]:
    """Returns the manifest's entry for one call of a layer, whose files are in this folder."""
    run = vectors.call.this_pass
    sides = {"input": run.formats[INPUT], "weight": run.formats[WEIGHT]}
    spec = run.spec.with_sides(**{role: _without_range(side) for role, side in sides.items()})
    entry: dict[str, Json] = {
        "name": vectors.call.name,
        "folder": folder,
        "spec": str(spec),
        "operation": _operation(vectors),
        "order_of_terms": _order_of_terms(vectors),
        "block": vectors.block or None,
        "product": _product(vectors.spec),
        "sum": _sum(vectors),
        "bias": _place_of_bias(vectors),
    }
    if vectors.clamp:
        roundings = 2 if run.spec.requant is Requant.TWICE else 1
        lowest, highest = vectors.clamp
        entry["requantisation"] = {"roundings": roundings, "lowest": lowest, "highest": highest}
    if vectors.followed:
        entry["followed_outputs"] = vectors.followed
    entry["tensors"] = {
        name: {"shape": coded.patterns.shape, "encoding": coded.encoding.name}
        for name, coded in vectors.tensors.items()
    }
    return entry


def encodings_in(vectors: LayerVectors) -> list[Encoding]:
    """Lists the encodings that a layer's entry names."""
    stages = [encoding_of(stage) for stage in vectors.spec.stages]
    return [*(coded.encoding for coded in vectors.tensors.values()), *stages]


def _without_range(target: Format) -> Format:
    return target.with_range(None) if target.calibrated else target


def _operation(vectors: LayerVectors) -> Json:
    product = vectors.call.product
    if isinstance(product, Conv):
        return {"type": "convolution", **asdict(product.geometry)}
    if isinstance(product, TransposedConv):
        return {"type": "transposed convolution", **asdict(product.geometry)}
    if isinstance(product, Einsum):
        return {"type": "einsum", "summed_axes": product.summed}
    return {"type": "matrix product"}


def _order_of_terms(vectors: LayerVectors) -> list[str]:
    """Names the loops of a sum, slowest first."""
    product = vectors.call.product
    if isinstance(product, Einsum):
        *outer, last = [f"axis {axis}" for axis in product.summed] or ["no axis"]
        return [*outer, "block", f"{last} in block"] if vectors.block else [*outer, last]
    taps = []
    if isinstance(product, Conv | TransposedConv):
        taps = [f"kernel axis {axis}" for axis in range(2, vectors.call.weight.dim())]
    return ["block", *taps, "channel in block"] if vectors.block else ["channel", *taps]


def _product(spec: Spec) -> Json:
    if spec.table:
        return {"type": "table"}
    if spec.product:
        return {"type": "rounded", **rounding_to(spec.product)}
    return {"type": "exact"}


def _sum(vectors: LayerVectors) -> Json:
    spec = vectors.spec
    accumulator = spec.accumulator
    assert spec.sum is not None
    fields: dict[str, Json] = {"type": "in order", **rounding_to(spec.sum)}
    if accumulator.unit:
        fields = {
            "type": "matrix unit",
            "unit": str(accumulator),
            "encoding": encoding_of(sum_register(spec)).name,
            "applies_block_scales": applies_block_scales(spec),
        }
    elif accumulator.is_exact:
        fields["type"] = "exact"
    elif accumulator.compensated:
        fields["type"] = "kahan"
    elif accumulator.tree:
        fields |= {"type": "tree", "run": accumulator.tree}
    elif accumulator.chunk:
        fields |= {"type": "chunk", "run": accumulator.chunk}
    launches = vectors.sums.contractions
    fields |= {"terms": launches[0].loops.terms.count, "sums_for_an_output": len(launches)}
    if any(stage.stochastic for stage in spec.stages):
        fields["seeds"] = [str(launch.run.sum_seed(launch.role)) for launch in launches]
    return fields | {"in_words": vectors.call.this_pass.spec.accumulator.describe()}


def _place_of_bias(vectors: LayerVectors) -> str | None:
    if "bias" not in vectors.tensors:
        return None
    if vectors.clamp:
        return "after the sum, in int32"
    if vectors.call.this_pass.is_scaled:
        return "after the scales, in float32"
    return "first term" if vectors.call.this_pass.starts else "last term"
