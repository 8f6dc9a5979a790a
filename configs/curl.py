"""CURL (Laskin et al. 2020): RAD, and a contrastive loss between two crops of a frame.

Its variants are CoRe's.
"""

from jaxwm import Config
from jaxwm.configs import rad


def get_config(variant: str = "") -> Config:
    """RAD, with CURL's loss."""
    return rad.get_config(variant).preset({"agent.curl.enabled": True})
