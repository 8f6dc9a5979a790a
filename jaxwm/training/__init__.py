"""The loop that collects and learns, and the commands that are built on it."""
