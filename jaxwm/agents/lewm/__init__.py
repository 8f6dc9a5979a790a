"""LeWorldModel (Maes et al. 2026): a model of latents, learnt without rewards, to reach goals."""

from jaxwm.agents.lewm.agent import LeWMConfig

__all__ = ["LeWMConfig"]
