"""Model-based policy optimisation. Start with `agent.py`."""

from jaxwm.agents.mbpo.agent import MBPOConfig

__all__ = ["MBPOConfig"]
