"""The loop, collection, evaluation, checkpoints and devices."""
