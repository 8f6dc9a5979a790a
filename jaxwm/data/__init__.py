"""Replay and datasets. Nothing here imports JAX."""
