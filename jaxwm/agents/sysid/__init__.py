"""System identification: a small simulator from a log, as `jaxwm fit` learns it."""

from jaxwm.agents.sysid.agent import SysID, SysIDConfig

__all__ = ["SysID", "SysIDConfig"]
