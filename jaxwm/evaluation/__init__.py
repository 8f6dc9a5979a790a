"""Scores a policy in seeded episodes, and draws what its agent reports."""
