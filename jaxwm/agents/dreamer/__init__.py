"""DreamerV3 (Hafner et al. 2025): learn a world model, and an actor and a critic inside it."""

from jaxwm.agents.dreamer.agent import Dreamer, DreamerConfig

__all__ = ["Dreamer", "DreamerConfig"]
