"""PlaNet (Hafner et al. 2019): learn a latent model from replay, and plan in it."""

from jaxwm.agents.planet.agent import PlaNet, PlanetConfig

__all__ = ["PlaNet", "PlanetConfig"]
