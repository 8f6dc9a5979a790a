"""World-model reinforcement learning in JAX.

The names here are imported on first use, so that worker processes start without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxwm.errors import Interrupted, RunError, UserError

if TYPE_CHECKING:
    from jaxwm.agents.base import Agent, AgentConfig
    from jaxwm.data.rows import Rows
    from jaxwm.envs.spec import Spec
    from jaxwm.evaluation.evaluate import evaluate
    from jaxwm.inference.controller import Controller
    from jaxwm.inference.model import Model, load_model
    from jaxwm.inference.policy import Policy, load_policy
    from jaxwm.reporting.metrics import read_metrics
    from jaxwm.runs.config import Config
    from jaxwm.runs.config_files import load_config
    from jaxwm.training.train import train, train_seeds

__version__ = "0.2.0"
__all__ = [
    "Agent",
    "AgentConfig",
    "Config",
    "Controller",
    "Interrupted",
    "Model",
    "Policy",
    "Rows",
    "RunError",
    "Spec",
    "UserError",
    "evaluate",
    "load_config",
    "load_model",
    "load_policy",
    "read_metrics",
    "train",
    "train_seeds",
]

_HOMES = {
    "Agent": "agents.base",
    "AgentConfig": "agents.base",
    "Config": "runs.config",
    "Controller": "inference.controller",
    "Model": "inference.model",
    "Policy": "inference.policy",
    "Rows": "data.rows",
    "Spec": "envs.spec",
    "evaluate": "evaluation.evaluate",
    "load_config": "runs.config_files",
    "load_model": "inference.model",
    "load_policy": "inference.policy",
    "read_metrics": "reporting.metrics",
    "train": "training.train",
    "train_seeds": "training.train",
}


def __getattr__(name: str) -> Any:
    if name in ("extend", "testing"):
        return importlib.import_module(f"jaxwm.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxwm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxwm.{_HOMES[name]}"), name)
