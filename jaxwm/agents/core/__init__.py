"""CoRe and its pixel baselines. Start with `agent.py`."""

from jaxwm.agents.core.agent import CoreConfig

__all__ = ["CoreConfig"]
