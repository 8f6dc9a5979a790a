"""The same models in PyTorch, to be timed and compared with."""
