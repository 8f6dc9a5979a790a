"""Acts with a policy, and exports it."""
