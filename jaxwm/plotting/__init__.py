"""Figures and tables across runs."""
