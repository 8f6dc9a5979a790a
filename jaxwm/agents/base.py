"""What the training loop asks of an agent."""

import abc
import dataclasses
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax

from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec

Arrays = dict[str, jax.Array]


class Agent(Protocol):
    """Pure functions over pytrees of arrays. The loop compiles, scans and shards them."""

    def init(self, key: jax.Array) -> Any:
        """Everything that learns: parameters, optimiser states, statistics."""

    def policy(self, state: Any) -> Any:
        """Selects, without computing, the part of the state that acting needs."""

    def initial_carry(self, count: int) -> Any:
        """The memory of `count` environments at the start of an episode, [count, ...]."""

    def act(
        self, policy: Any, carry: Any, observation: Arrays, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Any, Arrays]:
        """Decides in N environments at once, each with its own key, [N].

        Returns the action, [N, A], the new carry and extras. Two extras are reported if present:
        `predicted_reward`, [N], and `plan`, [N, H, A].
        """

    def update(self, state: Any, batch: Rows, key: jax.Array) -> tuple[Any, Arrays]:
        """Learns from the valid rows of `batch`, [B, T, ...], and returns scalar metrics."""


class Prediction(NamedTuple):
    """What a model expects of some rows, in the rows' own shapes and units."""

    observation: Any
    reward: Any


@runtime_checkable
class Predictor(Protocol):
    """An agent whose model can be shown beside reality."""

    def report(
        self, state: Any, carry: Any, rows: Rows, known: jax.Array
    ) -> tuple[Any, Prediction]:
        """Follows `rows`, [B, T, ...], seeing only the observations that `known`, [B, T], marks.

        `carry` is from `initial_carry` or from the call for the rows before these.
        """


@dataclasses.dataclass(frozen=True)
class AgentConfig(abc.ABC):
    """The `agent` section of a config. Every field needs a default."""

    @abc.abstractmethod
    def build(self, spec: Spec) -> Agent:
        """The agent for an environment. Raises `UserError` for one that it cannot handle."""
