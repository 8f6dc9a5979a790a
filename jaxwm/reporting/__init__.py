"""Metrics, progress, videos and plots."""
