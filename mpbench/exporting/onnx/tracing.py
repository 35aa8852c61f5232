"""Traces a converted model into a float32 graph with marks, and finds what each mark stands for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, count
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from mpbench.conversion.convert import settle
from mpbench.conversion.copies import copy_of
from mpbench.conversion.ranges import calibratable
from mpbench.conversion.routing import ROUTE, Call, describe_layer, refuse_added_layers, watching
from mpbench.errors import InputError, MpbenchError, first_line
from mpbench.exporting.onnx.codes import Activation, Constant, activation, check_sums, constant
from mpbench.exporting.onnx.limits import InexpressibleError, check_precision
from mpbench.exporting.onnx.marks import MARK, Rounding, mark_layers
from mpbench.torch_internals import tree_leaves, tree_map_only
from mpbench.transforms.model_inputs import ModelInputs, measuring
from mpbench.transforms.native import NATIVE


@dataclass(frozen=True)
class Mark:
    """A rounded tensor in the graph. Its name, such as "conv1.weight", is its own."""

    name: str
    tensor: Activation | Constant


@dataclass(frozen=True)
class Trace:
    """A model's graph, and its marks by their numbers."""

    program: ExportedProgram
    marks: dict[int, Mark]


def trace(model: nn.Module, example: ModelInputs, will_calibrate: bool = False) -> Trace:
    """Traces a copy of a model, for any batch size if the model allows that.

    Args:
        model: A converted model. It is not changed.
        example: Inputs that it takes.
        will_calibrate: Lets dynamic scales pass if calibration would fix them. Their marks are
            left out, so such a trace serves only as a check.

    Raises:
        InputError: ONNX cannot express a layer, or PyTorch cannot trace the model.
    """
    if native := getattr(model, NATIVE, None):
        raise InexpressibleError.of("the model", f"the type {native}", "export it in a spec")
    refuse_added_layers(model, "an export")
    model = copy_of(model).cpu().eval()
    example = example.to(torch.device("cpu"))
    with measuring(model):
        settle(model, example.args, example.kwargs)
        roundings = mark_layers(model)
        with watching(partial(_check_call, model)):
            program = _program(model, example)
        _check_other_roundings(model, program)
        marks: dict[int, Mark] = {}
        for number, tensor, is_constant in _marked_tensors(program):
            rounding = roundings[number]
            if rounding.is_transposed:
                tensor = tensor.mT
            if rounding.role == "weight" and rounding.precision.forward.sum is not None:
                check_sums(rounding, tensor, is_constant)
            name = _new_name(rounding, taken={mark.name for mark in marks.values()})
            target = rounding.format
            if is_constant and rounding.role != "output":
                marks[number] = Mark(name, constant(rounding, tensor))
            elif target.calibrated or not target.is_scaled:
                marks[number] = Mark(name, activation(target, tensor.dim()))
            else:
                _check_dynamic_scales(model, rounding, will_calibrate)
    return Trace(program, marks)


def _check_call(model: nn.Module, call: Call) -> None:
    """Refuses an operator that runs in an arithmetic which ONNX lacks."""
    layer = model.get_submodule(call.name)
    precision = vars(layer)[ROUTE].precisions.get(call.kind)
    if precision is not None and not precision.is_float32:
        check_precision(describe_layer(call.name, layer), call.kind, precision)


def _check_dynamic_scales(model: nn.Module, rounding: Rounding, will_calibrate: bool) -> None:
    """Refuses a tensor whose scales follow the data, unless calibration is going to fix them."""
    site = rounding.site
    route = vars(model.get_submodule(site.name))[ROUTE]
    if (site.kind, rounding.role) not in calibratable(route):
        pattern = f"{site.name}&op:{site.kind}".lstrip("&")
        remedy = f"give it a format with a :range and no blocks, or add the rule '{pattern}=fp32'"
    elif will_calibrate:
        return
    else:
        remedy = "fix them first, with mpbench.calibrate or another --calibration"
    feature = f"dynamic scales for its {rounding.role} in {rounding.format}"
    raise InexpressibleError.of(site.description, feature, remedy)


def _check_other_roundings(model: nn.Module, program: ExportedProgram) -> None:
    """Refuses what a model rounds by itself, as with a `Quantizer` or `mpbench.quantize`."""
    for node in program.graph.nodes:
        if getattr(node.target, "namespace", None) == "mpbench":
            name, _ = next(reversed(node.meta["nn_module_stack"].values()))
            layer = describe_layer(name, model.get_submodule(name))
            feature = "a rounding of its own, outside any spec"
            raise InexpressibleError.of(layer, feature, "give a layer an output= format for it")


def _new_name(rounding: Rounding, taken: set[str]) -> str:
    """Returns "conv.weight" for a layer's first call, and "conv.weight_2" for its second."""
    first = f"{rounding.site.name or rounding.site.kind}.{rounding.role}"
    names = chain([first], (f"{first}_{number}" for number in count(2)))
    return next(name for name in names if name not in taken)


def _program(model: nn.Module, example: ModelInputs) -> ExportedProgram:
    """Returns a graph with nothing done in place, so that it shows all that depends on an input."""
    try:
        try:
            program = _for_any_batch(model, example)
        except MpbenchError:
            raise
        except Exception:  # the model fixes its batch size, or its inputs have no batch axis
            inputs = example.cloned()
            program = torch.export.export(model, inputs.args, inputs.kwargs, strict=False)
        return program.run_decompositions({})
    except MpbenchError:
        raise
    except Exception as error:  # stand-ins for tensors break a model in any number of ways
        raise InputError(f"torch.export cannot trace the model ({first_line(error)})") from error


def _for_any_batch(model: nn.Module, example: ModelInputs) -> ExportedProgram:
    """Traces with a free batch size, for each input whose first axis is as long as the first's."""
    leaves = tree_leaves((example.args, example.kwargs))
    size = next(len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim())
    batch = Dim("batch")
    shapes = ShapesCollection()

    def with_free_batch(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (size,):
            return tensor.clone()
        # The tracer would take a size of 1 to be fixed.
        traced = torch.cat([tensor, tensor]) if size == 1 else tensor.clone()
        shapes[traced] = {0: batch}
        return traced

    args, kwargs = tree_map_only(Tensor, with_free_batch, (example.args, example.kwargs))
    dynamic_shapes = shapes.dynamic_shapes(model, args, kwargs)
    return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)


def _marked_tensors(program: ExportedProgram) -> Iterator[tuple[int, Tensor, bool]]:
    """Yields each mark's number, its tensor, and whether that is the same for every input.

    Any other tensor has only a shape. A constant one may be computed, as standardised weights are.
    """
    module = program.module()

    @cache
    def value_of(node: fx.Node) -> Any:
        if node.op == "get_attr":
            return attrgetter(str(node.target))(module)
        assert callable(node.target)
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        return node.target(*args, **kwargs)

    constants: set[fx.Node] = set()
    for node in module.graph.nodes:
        if node.target is MARK:
            source, number = node.args
            is_constant = source in constants
            yield number, value_of(source) if is_constant else source.meta["val"], is_constant
        elif node.op in ("get_attr", "call_function"):
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if constants.issuperset(node.all_input_nodes) and not is_random:
                constants.add(node)
