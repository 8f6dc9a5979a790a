"""What is known of named Gymnasium tasks: their score ranges, and when a state is terminal.

Names are matched whole, and never by a part. A rule takes observations, a dict of [N, D], and
returns bool [N]. The rules use only operators, so they take NumPy and JAX arrays alike, and a NaN
fails every comparison and so terminates.
"""

import dataclasses
from collections.abc import Callable, Mapping

from jaxwm.aliases import Array
from jaxwm.envs.config import EnvConfig
from jaxwm.errors import unknown
from jaxwm.imports import import_object


@dataclasses.dataclass(frozen=True)
class KnownTask:
    """A Gymnasium task's termination rule, score range and options."""

    termination: str  # A name in `terminations.RULES`.
    score_range: tuple[float, float] | None = None  # D4RL's random and expert returns.
    base: str | None = None  # The Gymnasium id that this one is a variant of.
    options: Mapping[str, bool] = dataclasses.field(default_factory=dict)


_HOPPER = (-20.272305, 3234.3)
_WALKER = (1.629008, 4592.3)
_ANT = (-325.6, 3879.7)
_STAYS_UP = {"terminate_when_unhealthy": False}
_HUMANOID_EXTRAS = ("cinert", "cvel", "qfrc_actuator", "cfrc_ext")
_NO_HUMANOID_EXTRAS = {f"include_{x}_in_observation": False for x in _HUMANOID_EXTRAS}
_MUJOCO = {
    "HalfCheetah": KnownTask("never", (-280.178953, 12135.0)),
    "Hopper": KnownTask("hopper", _HOPPER),
    "Walker2d": KnownTask("walker", _WALKER),
    "Ant": KnownTask("ant", _ANT),
    "Humanoid": KnownTask("humanoid"),
    "InvertedPendulum": KnownTask("inverted_pendulum"),
    **dict.fromkeys(("HumanoidStandup", "Pusher", "Reacher", "Swimmer"), KnownTask("never")),
}
_ADROIT = {
    "Door": (-56.512833, 2880.5693087298737),
    "Hammer": (-274.856578, 12794.134825156867),
    "Pen": (96.262799, 3076.8331017826877),
    "Relocate": (-6.425911, 4233.877797728884),
}
TASKS = {
    "Pendulum-v1": KnownTask("never"),
    "MountainCarContinuous-v0": KnownTask("mountain_car"),
    **{f"{name}-v{version}": task for name, task in _MUJOCO.items() for version in (4, 5)},
    "HopperNoTermination-v5": KnownTask("never", _HOPPER, "Hopper-v5", _STAYS_UP),
    "Walker2dNoTermination-v5": KnownTask("never", _WALKER, "Walker2d-v5", _STAYS_UP),
    "AntTruncatedObs-v5": KnownTask(
        "ant", _ANT, "Ant-v5", {"include_cfrc_ext_in_observation": False}
    ),
    "HumanoidTruncatedObs-v5": KnownTask("humanoid", None, "Humanoid-v5", _NO_HUMANOID_EXTRAS),
    **{f"AdroitHand{k}-v1": KnownTask("never", x) for k, x in _ADROIT.items()},
    "FrankaKitchen-v1": KnownTask("never"),
}
# The names of the tasks on which model-free, offline and Dyna-style agents are published.
BENCHMARKS = (
    "dmc/*",
    *(f"gym/{name}" for name in TASKS if not name.startswith(("Pendulum", "MountainCar"))),
)
# Options that move a task's limits, or the entries that its rule reads.
_VOIDING_OPTIONS = ("healthy_", "exclude_current_positions", "terminate_when", "xml_file", "goal_")


def find(env: EnvConfig) -> KnownTask | None:
    """What `TASKS` knows of an environment, if anything."""
    return TASKS.get(env.task) if env.family == "gym" else None


def termination(env: EnvConfig) -> str | None:
    """The name of the task's termination rule, if it is known."""
    if env.is_control_suite:
        ends_early = env.task.startswith("lqr-")
        return None if ends_early else "never"
    if not (task := find(env)):
        return None
    if env.options.get("terminate_when_unhealthy") is False:
        return "never"
    options = env.options.keys() - {"healthy_reward"}
    is_void = any(key.startswith(_VOIDING_OPTIONS) for key in options)
    return None if is_void else task.termination


def normalised_score(env: EnvConfig, mean_return: float) -> float | None:
    """D4RL's score, on which its random policy has 0 and its expert 100 (Fu et al. 2020)."""
    if not ((task := find(env)) and task.score_range):
        return None
    low, high = task.score_range
    return 100 * (mean_return - low) / (high - low)


# When a state is terminal, for the tasks in which a model need not learn it.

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


TERMINATION_RULES: dict[str, Rule] = {
    "never": _never,
    "hopper": _hopper,
    "walker": _walker,
    "ant": _height_within(0.2, 1),
    "humanoid": _height_within(1, 2),
    "inverted_pendulum": lambda x: ~(abs(x["state"][:, 1]) <= 0.2),
    "mountain_car": _mountain_car,
}


def termination_rule(name: str) -> Rule:
    """The rule that `agent.termination` names."""
    if ":" in name:
        return import_object(name)
    if name not in TERMINATION_RULES:
        raise unknown("agent.termination", name, TERMINATION_RULES)
    return TERMINATION_RULES[name]
