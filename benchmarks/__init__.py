"""Measurements of speed and of returns. Their figures are in `results`."""
