"""Builds an `Agent`, also from a plain object with the methods that release 0.1.0 asked for."""

import inspect

from jaxwm.agents.base import Agent, AgentConfig
from jaxwm.agents.parts import reports
from jaxwm.agents.report import Evaluation, Report
from jaxwm.aliases import PyTree
from jaxwm.envs.spec import Spec


def build_agent(config: AgentConfig, spec: Spec) -> Agent:
    """The agent that `config` builds, with a default for each optional method that it lacks."""
    agent = config.build(spec)
    is_current = isinstance(agent, Agent) and not _earlier_hooks(agent)
    return agent if is_current else _Wrapped(agent)  # type: ignore[abstract]


def _earlier_hooks(agent: object) -> dict[str, PyTree]:
    """By name, the methods that came before `report(state, evaluation)`, unless it has that."""
    names = ("report", "illustrate", "samples", "assess")
    hooks = {name: getattr(agent, name) for name in names if hasattr(agent, name)}
    if getattr(type(agent), "report", None) is Agent.report:
        del hooks["report"]
    if "report" in hooks and len(inspect.signature(hooks["report"]).parameters) == 2:
        return {}
    return hooks


class _Wrapped(Agent):
    """An agent with another object's methods, whose earlier hooks are called from `report`."""

    has_report = False

    def __init__(self, own: object) -> None:
        self._hooks = _earlier_hooks(own)
        for name in vars(Agent):
            if not name.startswith("_") and hasattr(own, name):
                setattr(self, name, getattr(own, name))
        self.has_report = bool(self._hooks) or hasattr(own, "report")
        if self._hooks:
            vars(self).pop("report", None)  # Leaves the one below.
            self.scores_episodes = "assess" in self._hooks

    def report(self, state: PyTree, evaluation: Evaluation) -> Report:
        hooks = self._hooks
        report: Report = {}
        if "assess" in hooks:
            report |= reports.model_metrics(hooks["assess"], state, evaluation)
        if "illustrate" in hooks and "samples" in hooks:
            draw = hooks["illustrate"], hooks["samples"]
            report |= reports.illustrations(*draw, state, evaluation)
        elif "report" in hooks:
            report |= reports.predictions(hooks["report"], self.initial_carry(1), state, evaluation)
        return report
