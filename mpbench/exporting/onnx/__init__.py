"""Writes a converted model as ONNX, with QuantizeLinear and DequantizeLinear (QDQ) nodes."""
