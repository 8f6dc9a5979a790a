"""PTGOOD: fine-tuning on data that a planner seeks out. Start with `agent.py`."""

from jaxwm.agents.ptgood.agent import PTGOODConfig

__all__ = ["PTGOODConfig"]
