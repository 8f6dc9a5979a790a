"""Returns, over seeds."""
