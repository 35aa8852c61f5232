"""Simulated operations on tensors, and the conversion of whole models onto them."""
