"""Writes the ONNX file, through PyTorch's own exporter."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, DeduplicateHashedInitializersPass
from torch import nn

import mpbench
from mpbench.errors import InputError, first_line
from mpbench.exporting.destination import ONNX_PRODUCER
from mpbench.exporting.onnx.marks import MARK
from mpbench.exporting.onnx.nodes import OPSET, translation_of
from mpbench.exporting.onnx.tracing import Trace, trace
from mpbench.exporting.origin import StoredOrigin
from mpbench.files import replacing
from mpbench.transforms.model_inputs import ModelInputs

ORIGIN_KEY = "mpbench_origin"


def check_expressible(model: nn.Module, example: ModelInputs, will_calibrate: bool) -> None:
    """Raises the InputError that `write_onnx` would, for a model that is still to be calibrated."""
    with _quietly():
        trace(model, example, will_calibrate)


def write_onnx(
    model: nn.Module, path: Path, example: ModelInputs, origin: StoredOrigin | None
) -> None:
    """Writes a converted model as one ONNX file, with any origin as JSON in its metadata.

    Raises:
        InputError: ONNX cannot express a layer, or PyTorch cannot export the model.
    """
    with _quietly():
        exported = _exported(trace(model, example))
    stored = [value.const_value for value in exported.graph.initializers.values()]
    if sum(tensor.nbytes for tensor in stored if tensor) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError("the weights take more than the 2 GB that one ONNX file can hold")
    exported.producer_name = ONNX_PRODUCER
    exported.producer_version = mpbench.__version__
    if origin is not None:
        exported.metadata_props[ORIGIN_KEY] = json.dumps(origin)
    contents = ir.to_proto(exported).SerializeToString()
    onnx.checker.check_model(contents, full_check=True)
    with replacing(path) as private:
        private.write_bytes(contents)


def _exported(traced: Trace) -> ir.Model:
    program = traced.program
    try:
        onnx_program = torch.onnx.export(
            program,
            dynamo=True,
            opset_version=OPSET,
            custom_translation_table={MARK: translation_of(traced.marks)},
            output_names=["output"] if len(program.graph_signature.user_outputs) == 1 else None,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"torch.onnx cannot export the model ({first_line(cause)})") from error
    assert onnx_program is not None
    model = onnx_program.model
    _name_batch_axis(model.graph)
    # The exporter's notes on each node hold the paths of the user's source files.
    ClearMetadataAndDocStringPass()(model)
    # A layer that runs several times has a mark, and so a copy of its codes, for each call.
    DeduplicateHashedInitializersPass()(model)
    _separate_zero_points(model.graph)
    return model


def _separate_zero_points(graph: ir.Graph) -> None:
    """Gives each weight its own zero points again, where the exporter has merged equal ones.

    ONNX Runtime's option `session.x64quantprecision` rewrites them, and fails on a shared one.
    """
    for node in graph:
        if node.op_type != "DequantizeLinear" or len(node.inputs) < 3:
            continue
        codes, _, shared = node.inputs
        if codes is None or shared is None or not codes.is_initializer():
            continue
        name = f"{str(codes.name).removesuffix('.codes')}.zero_point"
        if shared.const_value is not None and name not in graph.initializers:
            tensor = ir.Tensor(shared.const_value.numpy(), shared.const_value.dtype, name=name)
            duplicate = ir.Value(
                name=name, shape=shared.shape, type=shared.type, const_value=tensor
            )
            graph.register_initializer(duplicate)
            node.replace_input_with(2, duplicate)


def _name_batch_axis(graph: ir.Graph) -> None:
    """Renames the only size that is free in the inputs, which the tracer calls s77 or the like."""
    sizes = (size for value in graph.inputs for size in value.shape or ())
    batch = next((size for size in sizes if isinstance(size, ir.SymbolicDim)), None)
    if batch is None:
        return
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(["batch" if size == batch else size for size in value.shape])


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides the exporter's warnings, its logs, and the graphs that it prints when a trace fails."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)
