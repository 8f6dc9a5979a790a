"""Offline meta-RL. Start with `agent.py`."""

from jaxwm.agents.offline_meta.agent import OfflineMetaConfig

__all__ = ["OfflineMetaConfig"]
