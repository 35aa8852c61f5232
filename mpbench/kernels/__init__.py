"""Compiles, caches and launches the kernels in csrc/, and offers them as PyTorch operations."""
