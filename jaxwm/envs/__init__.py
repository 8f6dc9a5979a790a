"""Environment adapters and worker processes. Nothing here imports JAX."""
