"""Measurements of mpbench itself."""
