"""The agent interface, and one module or package for each algorithm."""
