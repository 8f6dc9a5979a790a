"""SAC on stacked frames, with CoRe's encoder and no augmentation.

Its variants are CoRe's.
"""

from jaxwm import Config
from jaxwm.configs import rad


def get_config(variant: str = "") -> Config:
    """RAD, with every crop in the centre."""
    return rad.get_config(variant).preset({"agent.view.random_crop": False})
