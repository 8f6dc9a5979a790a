"""CoRe's reconstruction baseline: the same model, trained by drawing frames.

Its variants are CoRe's.
"""

from jaxwm import Config
from jaxwm.configs import core


def get_config(variant: str = "") -> Config:
    """The decoder reads the posterior, as PlaNet's does."""
    changes = {"contrastive": 0.0, "pixels": 1000.0, "predict_from": "posterior"}
    return core.with_changes(variant, {f"agent.loss.{key}": x for key, x in changes.items()})
