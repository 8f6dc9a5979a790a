"""When a state is terminal, for the tasks in which a model need not learn it.

A rule takes observations, a dict of [N, D], and returns bool [N]. These use only operators, so they
take NumPy and JAX arrays alike, and a NaN fails every comparison and so terminates.
"""

from collections.abc import Callable, Mapping

from jaxwm.aliases import Array
from jaxwm.errors import unknown
from jaxwm.imports import import_object

Rule = Callable[[Mapping[str, Array]], Array]


def _never(observation: Mapping[str, Array]) -> Array:
    values = next(iter(observation.values()))[:, 0]
    return values < values


def _hopper(observation: Mapping[str, Array]) -> Array:
    state = observation["state"]
    return ~((state[:, 0] > 0.7) & (abs(state[:, 1]) < 0.2) & (abs(state[:, 1:]) < 100).all(-1))


def _walker(observation: Mapping[str, Array]) -> Array:
    height, angle = observation["state"][:, :2].T
    return ~((height > 0.8) & (height < 2) & (abs(angle) < 1))


def _mountain_car(observation: Mapping[str, Array]) -> Array:
    position, velocity = observation["state"].T
    return ~((position < 0.45) | (velocity < 0))


def _height_within(low: float, high: float) -> Rule:
    return lambda x: ~((x["state"][:, 0] >= low) & (x["state"][:, 0] <= high))


RULES: dict[str, Rule] = {
    "never": _never,
    "hopper": _hopper,
    "walker": _walker,
    "ant": _height_within(0.2, 1),
    "humanoid": _height_within(1, 2),
    "inverted_pendulum": lambda x: ~(abs(x["state"][:, 1]) <= 0.2),
    "mountain_car": _mountain_car,
}


def find(name: str) -> Rule:
    """The rule that `agent.termination` names."""
    if ":" in name:
        return import_object(name)
    if name not in RULES:
        raise unknown("agent.termination", name, RULES)
    return RULES[name]
