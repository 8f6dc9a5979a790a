"""What the training loop asks of an agent."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import jax

from jaxwm.agents.schedule import Budget, Phase
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec

Arrays = dict[str, jax.Array]

# The key under which an `Adapter` finds its task's embedding beside an observation.
EMBEDDING = " embedding"


class Sometimes(NamedTuple):
    """A metric that only some updates measure. The others are left out of its mean."""

    value: jax.Array
    is_measured: jax.Array


Metrics = dict[str, Any]  # Scalars, and `Sometimes`.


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

        Returns the action, [N, A], the new carry and extras. An extra named `*_reward`, [N], is
        summed over each episode and reported, and one named `plan`, [N, H, A], is filmed. Those
        that the agent's `stored_extras` gives shapes for go into the replay.
        """

    def update(self, state: Any, batch: Any, key: jax.Array) -> tuple[Any, Metrics]:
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


@runtime_checkable
class Assessor(Protocol):
    """An agent that has more to say of an evaluation than its return."""

    def assess(self, state: Any, batch: Rows) -> Metrics:
        """Means over the valid steps of `batch`, [B, 2, ...]. One that is NaN is not reported.

        An agent that learns from windows gets a batch of those instead.
        """


@runtime_checkable
class Illustrator(Protocol):
    """An agent that draws its own videos, and shows the numbers inside its update."""

    def illustrate(self, state: Any, rows: Rows, known: jax.Array, key: Any) -> Arrays:
        """uint8 clips, [B, T, H, W, C], of `rows`, [B, T, ...], each under "<order> <title>".

        An open loop sees only what `known`, [B, T], marks. With a `key`, as in training.
        """

    def samples(self, state: Any, batch: Rows, key: jax.Array) -> Arrays:
        """Values for histograms, from a training batch. NaN is left out."""


class Adapter(Protocol):
    """An agent that infers its task. Without an `EMBEDDING` it acts under a fixed random one."""

    context_episodes: int

    def embed(self, policy: Any, steps: Rows, key: jax.Array) -> jax.Array:
        """The embedding, [B, D], of the valid `steps`, [B, T, 2, ...], of each of B tasks."""


@dataclasses.dataclass(frozen=True)
class AgentConfig(abc.ABC):
    """The `agent` section of a config. Every field needs a default."""

    # Whether the dataset is a source of its own. Otherwise it is put into the replay.
    keeps_dataset: ClassVar[bool] = False
    # Whether it is an `Adapter`, whose dataset holds several tasks.
    adapts: ClassVar[bool] = False
    # Whether it takes an environment's `clean_image` as a target, and not as a further camera.
    reads_clean_image: ClassVar[bool] = False
    # Patterns for the keys that `jaxwm evaluate` may change, always and with --stochastic.
    acting_keys: ClassVar[tuple[str, ...]] = ("agent.*",)
    exploring_keys: ClassVar[tuple[str, ...]] = ("agent.exploration",)
    # The keys that do nothing in a run that collects no steps, and in one without a dataset.
    online_keys: ClassVar[tuple[str, ...]] = ()
    offline_keys: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def build(self, spec: Spec) -> Agent:
        """The agent for an environment. Raises `UserError` for one that it cannot handle."""

    def defaults_for(self, env: EnvConfig) -> dict[str, Any]:
        """By config key, the values for those of its keys that are left at none."""
        return {}

    def describe_image(self, shape: tuple[int, ...]) -> str:
        """What its networks see of a frame of this shape, [H, W, C], for the start-up summary."""
        return str(shape)

    def unused(self, spec: Spec) -> dict[str, str]:
        """Patterns for the config keys that would do nothing in this environment, and why."""
        return {}

    def weight_settings(self, spec: Spec) -> dict[str, dict[str, Any]]:
        """By component, the settings that give its weights their meaning, for a warm start."""
        return {}


def phases(agent: Any, budget: Budget) -> Sequence[Phase]:
    """Those of the agent's own `phases(budget)`, or else `update` on windows of the replay."""
    if hasattr(agent, "phases"):
        declared = agent.phases(budget)
    else:
        draw = Draw("windows", budget.schedule.batch_size, budget.schedule.batch_length)
        declared = budget.off_policy_phases(agent.update, draw)
    return [phase for phase in declared if phase.length]


def stored_extras(agent: Any) -> Mapping[str, tuple[int, ...]]:
    """The shapes of the extras that the agent wants back in its batches."""
    return getattr(agent, "stored_extras", {})
