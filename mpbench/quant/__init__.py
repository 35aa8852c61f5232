"""Simulated operations on tensors, layers made of them, and the conversion of whole models."""

from mpbench.quant.functional import float_quantize
from mpbench.quant.layers import (
    QAffineFormats,
    QAvgPool2d,
    QBatchNorm1d,
    QBatchNorm2d,
    QConv1d,
    QConv2d,
    QConv3d,
    QConvTranspose1d,
    QConvTranspose2d,
    QConvTranspose3d,
    QLinear,
    Quantizer,
)

__all__ = [
    "QAffineFormats",
    "QAvgPool2d",
    "QBatchNorm1d",
    "QBatchNorm2d",
    "QConv1d",
    "QConv2d",
    "QConv3d",
    "QConvTranspose1d",
    "QConvTranspose2d",
    "QConvTranspose3d",
    "QLinear",
    "Quantizer",
    "float_quantize",
]
