"""Builds small LiteRT models from float32 scales and codes, and runs LiteRT's reference kernels."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

_TYPES = {np.dtype("int8"): schema.TensorType.INT8, np.dtype("int32"): schema.TensorType.INT32}
_ACTIVATIONS = schema.ActivationFunctionType
ACTIVATIONS = {None: _ACTIVATIONS.NONE, "relu": _ACTIVATIONS.RELU, "relu6": _ACTIVATIONS.RELU6}


@dataclass
class Activation:
    """An int8 tensor between two operators."""

    index: int
    scale: float
    zero_point: int


class Graph:
    """A chain of operators on NHWC tensors."""

    def __init__(self, shape, scale, zero_point):
        self.model = schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()])
        self.graph = schema.SubGraphT(tensors=[], operators=[], inputs=[0])
        self.last = self._activation(shape, scale, zero_point)

    def layer(self, kind, options, weight, weight_scales, bias, scale, zero_point):
        """Adds a convolution, a depthwise one or a linear layer. LiteRT finds the multipliers."""
        axis = 3 if kind == "DEPTHWISE_CONV_2D" else 0
        bias_scales = self.last.scale * weight_scales
        constants = [self._constant(weight, weight_scales, axis), self._constant(bias, bias_scales)]
        self._operator(kind, options, constants, scale, zero_point)

    def move(self, kind, options=None, constant=None):
        """Adds an operator that keeps its input's scale."""
        constants = [] if constant is None else [self._constant(np.array(constant, "int32"))]
        self._operator(kind, options, constants, self.last.scale, self.last.zero_point)

    def run(self, codes):
        self.graph.outputs = [self.last.index]
        self.model.subgraphs = [self.graph]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        interpreter = Interpreter(
            model_content=bytes(builder.Output()),
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        )
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, np.ascontiguousarray(codes, "int8"))
        interpreter.invoke()
        return interpreter.get_tensor(self.last.index)

    def _operator(self, kind, options, constants, scale, zero_point):
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code))
        inputs = [self.last.index, *constants]
        self.last = self._activation([], scale, zero_point)  # LiteRT works its shape out
        operator = schema.OperatorT(len(self.graph.operators), inputs, [self.last.index])
        if options is not None:
            name = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)
            operator.builtinOptions = options
        self.graph.operators.append(operator)

    def _activation(self, shape, scale, zero_point):
        quantisation = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero_point])
        tensor = schema.TensorT(list(shape), schema.TensorType.INT8, quantization=quantisation)
        self.graph.tensors.append(tensor)
        return Activation(len(self.graph.tensors) - 1, scale, zero_point)

    def _constant(self, array, scales=None, axis=0):
        self.model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        tensor = schema.TensorT(list(array.shape), _TYPES[array.dtype], len(self.model.buffers) - 1)
        if scales is not None:
            tensor.quantization = schema.QuantizationParametersT(
                scale=list(scales), zeroPoint=[0] * len(scales), quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1
