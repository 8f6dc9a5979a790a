"""Recurrent SAC: CoRe's encoder and filter, trained by the critics alone.

Its variants are CoRe's.
"""

from jaxwm import Config
from jaxwm.configs import core


def get_config(variant: str = "") -> Config:
    """The model has no loss."""
    losses = ("contrastive", "kl", "reward", "inverse")
    return core.with_changes(variant, {f"agent.loss.{name}": 0.0 for name in losses})
