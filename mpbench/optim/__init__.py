"""Optimisation in low precision."""
