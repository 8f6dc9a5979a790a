"""Optimisers of a given function, ignorant of models."""
