"""The interface between an agent and the rest: its methods, its report and its world model."""

import abc
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.schedule import Budget, Phase
from jaxwm.aliases import Array, PyTree, Settings
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn.layers import Precision

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Evaluation(NamedTuple):
    """The episodes of one evaluation, each [T, ...], and the means to examine them."""

    scored: Sequence[Rows]  # In training, all of them if the agent `scores_episodes`.
    shown: Sequence[Rows]  # The first few, for pictures.
    extras: Sequence[Sequence[Mapping[str, np.ndarray]]]  # Of each decision in those.
    windows: Draw | None  # The batch of an agent that learns from windows alone.
    training_batch: Callable[[], Rows | None]  # One such batch, [B, T, ...], if there is one.
    # Plays other actions from the start of the first episode, if the environment allows it.
    replay: Callable[[Sequence[np.ndarray]], Rows] | None
    compile: Callable[[Callable], Callable]  # `jax.jit`, kept from one evaluation to the next.
    context: int  # These three are the config's `report` keys.
    plan_step: int
    frames: bool


class Video(NamedTuple):
    """Rows of clips, each uint8 [T, H, W, C], that play side by side."""

    clips: Sequence[Sequence[np.ndarray]]
    titles: Sequence[str] = ()  # Of the rows.
    fps: int = 30
    still: Literal["strip", "middle"] | None = None  # The frames that also make one PNG file.
    saves_frames: bool = False


class Traces(NamedTuple):
    """For each title, a real and a predicted value, both [T], by decision from `first`."""

    pairs: Mapping[str, tuple[np.ndarray, np.ndarray]]
    first: int = 0


class Histograms(NamedTuple):
    """For each title, values of any shape. NaN is left out."""

    samples: Mapping[str, np.ndarray]


# By name: a number, which becomes the metric `eval/<name>`, or a function that makes a picture.
# That is called only if pictures are wanted, and one that fails leaves the others.
Report = dict[str, float | Callable[[], "Video | Traces | Histograms | Figure | None"]]


# What an agent's world model offers to `jaxwm.load_model`.


class Outcome(NamedTuple):
    """What a model expects of one action in each of N states."""

    latent: PyTree
    reward: jax.Array  # [N].
    continues: jax.Array  # [N], the probability that the new state is not terminal.


class Predictor(abc.ABC):
    """Pure functions of N latent states, which are pytrees of [N, ...], in the agent's own units.

    With a `key` they sample, and without one they take the likeliest value.
    """

    #: Why it cannot `decode`, if it cannot.
    lacks_observations: str | None = None
    #: Why the rewards of `step` mean nothing, if they do not.
    lacks_rewards: str | None = None
    #: Whether `step` is trained to give the very `features` that `observe` then would.
    predicts_features = False
    #: Whether it has `half_widths`, and whether it has `doubt`.
    has_intervals = has_doubt = False
    #: The decisions in one `step`, whose action has all of theirs, joined.
    block = 1

    @abc.abstractmethod
    def weights(self, state: PyTree) -> PyTree:
        """Selects, without computing, the part of the agent's state that the others need."""

    @abc.abstractmethod
    def observe(
        self,
        weights: PyTree,
        observation: dict[str, jax.Array],
        latent: PyTree,
        action: jax.Array | None,
        key: jax.Array | None,
    ) -> PyTree:
        """The latent at `observation`. At an episode's first, `latent` and `action` are None."""

    @abc.abstractmethod
    def step(
        self, weights: PyTree, latent: PyTree, action: jax.Array, key: jax.Array | None
    ) -> Outcome:
        """What follows `action`, [N, A], without an observation."""

    @abc.abstractmethod
    def features(self, latent: PyTree) -> jax.Array:
        """The latent as one vector, [N, F]."""

    def decode(self, weights: PyTree, latent: PyTree) -> dict[str, jax.Array]:
        """The observations, [N, ...], as the replay would hold them."""
        raise NotImplementedError(self.lacks_observations)

    def half_widths(self, weights: PyTree, latent: PyTree) -> dict[str, jax.Array]:
        """How far the real observations lie from the decoded ones, in 9 cases of 10, at most."""
        raise NotImplementedError

    def doubt(self, weights: PyTree, latent: PyTree, action: jax.Array) -> jax.Array:
        """[N]: the variance among its members of what follows `action`, in standardised units."""
        raise NotImplementedError

    def distance_to(self, weights: PyTree, goal: "Arrays") -> Callable[[PyTree], jax.Array]:
        """The function that says how far each of N latents is from an observation, [1, ...].

        A recurrent latent also holds the way that led to it, so predicted vectors compare better.
        """
        if not self.lacks_observations and all(x.ndim == 2 for x in goal.values()):

            def between_vectors(latent: PyTree) -> jax.Array:
                gaps = [x - goal[key] for key, x in self.decode(weights, latent).items()]
                return jnp.sum(jnp.concatenate(gaps, -1) ** 2, -1)

            return between_vectors
        target = self.features(self.observe(weights, goal, None, None, None))
        return lambda latent: jnp.sum((self.features(latent) - target) ** 2, -1)

    def before(self, latent: PyTree, action: jax.Array) -> PyTree:
        """`latent`, once the next `action` is known, for readings that respond to it at once."""
        return latent

    def as_linear(self, weights: PyTree) -> PyTree:
        """The weights of the linear model that it has learnt beside its own, or None."""
        return None

    def describe(self, weights: PyTree) -> str | None:
        """A sentence on what it has made of the data, if it has made a choice."""
        return None


def normal_or_zeros(key: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal noise, or without a key its mean."""
    return jnp.zeros(shape) if key is None else jax.random.normal(key, shape)


def count_of(observation: dict[str, jax.Array]) -> int:
    """N, for observations of [N, ...]."""
    return len(next(iter(observation.values())))


# The interface between an agent and the training loop.

Arrays = dict[str, jax.Array]
# Scalars, or `MaskedMetric`s, named `group/name`.
Metrics = dict[str, PyTree]
# A scalar to minimise, and metrics.
Loss = tuple[jax.Array, Metrics]
# Actions, [N, A], the new carry, and extras, [N, ...].
Decided = tuple[jax.Array, PyTree, Arrays]

# The key under which a meta-RL agent finds its task's embedding beside an observation.
EMBEDDING = " embedding"


class MaskedMetric(NamedTuple):
    """A metric that only some updates measure. The others are left out of its mean."""

    value: jax.Array
    is_measured: jax.Array | bool


class Prediction(NamedTuple):
    """What a model expects of some rows, in the rows' own shapes and units."""

    observation: dict[str, Array]
    reward: Array


class Agent:
    """Pure functions over pytrees of arrays, which the loop compiles, scans and shards."""

    #: Those extras of `act` that go into the replay, and come back in batches. Each has its shape,
    #: or a `jax.ShapeDtypeStruct` if it is not stored as float32.
    stored_extras: Mapping[str, tuple[int, ...] | jax.ShapeDtypeStruct] = {}
    #: Those `stored_extras` that only a window's first row needs. A batch may have them as
    #: [B, 1, ...], and they take no room on the devices.
    start_extras: tuple[str, ...] = ()
    #: Whether `report` needs every episode of an evaluation, and not only those that are shown.
    scores_episodes = False
    #: The episodes that `embed` reads.
    context_episodes = 1
    #: The largest reward whose value its networks can hold. Scaled rewards stay within it.
    reward_limit = math.inf
    #: The metrics that are rewards or values, and so are reported in the environment's units.
    reward_metrics: tuple[str, ...] = ("critic/value",)

    @abc.abstractmethod
    def init(self, key: jax.Array) -> PyTree:
        """Everything that learns: parameters, optimiser states, statistics."""

    @abc.abstractmethod
    def update(self, state: PyTree, batch: PyTree, key: jax.Array) -> tuple[PyTree, Metrics]:
        """Learns from the valid rows of `batch`, [B, T, ...]. Returns the new state and metrics."""

    @abc.abstractmethod
    def act(
        self, policy: PyTree, carry: PyTree, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        """Decides in N environments at once, each with its own key, [N]."""

    def start_from(self, state: PyTree, rows: Rows) -> PyTree:
        """With no environment: a fresh state, prepared on the host from the training `rows`."""
        return state

    def policy(self, state: PyTree) -> PyTree:
        """Selects, without computing, the part of the state that acting needs."""
        return state

    def initial_carry(self, count: int) -> PyTree:
        """The memory of `count` environments at the start of an episode, [count, ...]."""
        return ()

    def with_action(self, carry: PyTree, action: jax.Array) -> PyTree:
        """`carry`, had `action`, [N, A], been taken. By default, it sets a field of that name."""
        return carry._replace(action=action) if hasattr(carry, "action") else carry

    def predictor(self) -> Predictor | None:
        """The agent's world model, for `jaxwm.load_model`, if it has one."""
        return None

    def phases(self, budget: Budget) -> Sequence[Phase]:
        """The schedule of training. By default, `update` runs on windows of the replay."""
        draw = Draw("windows", budget.schedule.batch_size, budget.schedule.batch_length)
        return budget.off_policy_phases(self.update, draw)

    def is_reward(self, extra: str) -> bool:
        """Whether an extra of `act`, [N], is summed over each episode and reported as a return."""
        return extra.endswith("_reward")

    def report(self, state: PyTree, evaluation: Evaluation) -> Report:
        """Pictures and further metrics of an evaluation. It runs on the host, uncompiled."""
        return {}

    @property
    def has_report(self) -> bool:
        """Whether `report` has anything to say, so that episodes must be recorded for it."""
        return type(self).report is not Agent.report

    def embed(self, policy: PyTree, steps: Rows, key: jax.Array) -> jax.Array:
        """For meta-RL: the embedding, [B, D], of the valid `steps`, [B, T, 2, ...], of B tasks."""
        return jnp.zeros((len(steps.reward), 0))


@dataclasses.dataclass(frozen=True)
class AgentConfig(abc.ABC):
    """The `agent` section of a config. Every field needs a default.

    Where a key is named, the name of a section stands for all its keys.
    """

    # Whether by default it gets every entry of an observation as an input, and nothing is scaled.
    takes_raw_inputs: ClassVar[bool] = True
    # Patterns for the names of the environments that its published settings were made for.
    benchmarks: ClassVar[tuple[str, ...]] = ()
    # Whether it maximises the environment's reward. An imitator does not.
    learns_from_rewards: ClassVar[bool] = True
    # Whether the dataset is a source of its own. Otherwise it is put into the replay.
    keeps_dataset: ClassVar[bool] = False
    # Whether the agent infers its task through `embed`, and its dataset holds several tasks.
    adapts: ClassVar[bool] = False
    # Whether it takes an environment's `clean_image` as a target, and not as a further camera.
    reads_clean_image: ClassVar[bool] = False
    # Whether `act` finds a goal beside each observation, and is scored on reaching it.
    takes_goals: ClassVar[bool] = False
    # Whether its draws take the budget's `hindsight`.
    takes_hindsight: ClassVar[bool] = False
    # Why it cannot act, if it learns only a model.
    lacks_policy: ClassVar[str | None] = None
    # The keys that `defaults_for_data` sets. A stored run keeps their values.
    data_keys: ClassVar[tuple[str, ...]] = ()
    # The keys that `jaxwm evaluate` may change, always and with --stochastic.
    acting_keys: ClassVar[tuple[str, ...]] = ("agent",)
    exploring_keys: ClassVar[tuple[str, ...]] = ("agent.exploration",)

    @abc.abstractmethod
    def build(self, spec: Spec) -> Agent:
        """The agent for an environment. Raises `UserError` for one that it cannot handle."""

    @property
    def needs_recorded_rewards(self) -> bool:
        """Whether a dataset must have rewards."""
        return self.learns_from_rewards

    def defaults_for(self, env: EnvConfig) -> Settings:
        """By config key, the values for those of its keys that are left at none."""
        return {}

    def defaults_for_data(self, rows: Rows, chosen: Settings) -> Settings:
        """The `data_keys` that suit the training `rows`, [N, ...], and the `chosen` values."""
        return {}

    def describe_image(self, shape: tuple[int, ...]) -> str:
        """What its networks see of a frame of this shape, [H, W, C], for the start-up summary."""
        return str(shape)

    def unused(self, spec: Spec) -> dict[str, str]:
        """The keys that would do nothing, and why, beyond what each field's `Needs` says."""
        return {}

    def is_weight(self, entry: str) -> bool:
        """Whether a warm start takes this top-level entry of the agent's state."""
        return "optimiser" not in entry and entry not in ("scratch", "updates")

    def weight_settings(self, spec: Spec) -> dict[str, Settings]:
        """By component, the settings that give its weights their meaning, for a warm start."""
        return {}

    def for_one_update(self, rows_per_decision: float) -> Settings:
        """Changes with which a dry run makes only one update, and so reads this many rows."""
        return {}


def build_agent(config: AgentConfig, spec: Spec) -> Agent:
    """The agent that `config` builds, if it is a whole `Agent`."""
    agent = config.build(spec)
    name = type(agent).__name__
    if not isinstance(agent, Agent):
        raise UserError(
            f"{type(config).__name__}.build gave a {name}, which must inherit jaxwm.Agent"
        )
    has_own_jobs = type(agent).phases is not Agent.phases
    for method in ("init", "act") if has_own_jobs else ("init", "update", "act"):
        if getattr(getattr(agent, method), "__isabstractmethod__", False):
            raise UserError(f"{name} has no method {method}; an Agent needs init, update and act")
    if len(inspect.signature(agent.report).parameters) != 2:
        raise UserError(f"{name}.report must take (state, evaluation)")
    return agent


def phases(agent: Agent, budget: Budget) -> list[Phase]:
    """The agent's phases that the budget gives a length."""
    return [phase for phase in agent.phases(budget) if phase.length]


def continuous_size(spec: Spec, agent: str) -> int:
    """The length of an action, for an agent that refuses discrete ones."""
    if spec.action.choices:
        raise UserError(
            f"{agent} needs continuous actions, and this environment's are discrete; Dreamer, PPO, "
            "DQN, BC, GAIL and PlaNet take those"
        )
    return spec.action.size


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrecisionConfig:
    """A setting that an agent's config inherits."""

    # The type in which hidden layers compute. Parameters, outputs and losses stay in float32.
    precision: Precision = "float32"
