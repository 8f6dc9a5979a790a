"""The base of the agents that act with one feed-forward network, and their encoder."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Agent, AgentConfig, Arrays, Decided, PrecisionConfig
from jaxwm.agents.parts.actor_critic import ActorCritic, ActorCriticConfig
from jaxwm.agents.parts.preprocessing import CropConfig, Preprocessor, Transitions
from jaxwm.agents.parts.train_state import Normalisers, TrainState, Updated
from jaxwm.agents.schedule import Budget, Job, Phase
from jaxwm.aliases import Params, PyTree, Settings
from jaxwm.backend.convolution import Form
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs import tasks
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.nn.heads import Features, NetworkConfig, Trunk
from jaxwm.nn.layers import Network, Precision
from jaxwm.nn.normalisers import Normaliser
from jaxwm.settings import FOR_IMAGES, FOR_VECTORS, Needs, Several, Updates, Width

_MIN_STD = 0.1
_LIMIT = 10.0
_SURVEYED_STEPS = 2**17


@dataclasses.dataclass(frozen=True)
class InputConfig(CropConfig):
    """The `agent.inputs` section."""

    # Standardises vectors with the statistics of all steps so far, and clips them to 10.
    normalise: bool = False
    # The statistics of vectors freeze once they hold this many steps.
    normalise_until: Annotated[Updates, Needs("normalise"), FOR_VECTORS] = 100_000_000
    # Frames of each camera that are stacked.
    frames: Annotated[Several, FOR_IMAGES] = 3
    # Pads where a stride would miss the last row or column, and starts from full kernels, so that
    # the convolutions read every pixel. By default, unless the frame is cropped.
    keep_edges: Annotated[bool | None, FOR_IMAGES] = None
    # Channels of each convolution.
    channels: Annotated[Width, FOR_IMAGES] = 32
    # How convolutions are computed. Every form gives the same values.
    convolution: Annotated[Form, FOR_IMAGES] = "auto"

    def weight_settings(self, spec: Spec) -> Settings:
        """The settings that weights depend on."""
        keys = ["normalise"] if spec.vectors else []
        if spec.images:
            keys += ["frames", "crop", "keep_edges"]
        return {f"agent.inputs.{key}": getattr(self, key) for key in keys}


class Inputs(Preprocessor):
    """Encodes raw features for an actor or a critic."""

    def __init__(self, config: InputConfig, spec: Spec, precision: Precision = "float32") -> None:
        super().__init__(spec, config.frames)
        self.config = config
        self.precision = precision
        self._normalises = config.normalise and bool(spec.vectors)
        channels = 4 * (config.channels,)
        keeps_edges = config.keep_edges is not False
        self._trunk = Network(Trunk(channels, (2,), 0, config.convolution, precision, keeps_edges))

    def raw_features(self, observation: Arrays, maps: tuple[jax.Array, ...]) -> Features:
        """Also has the privileged state, unless this is a saved policy that acts without one."""
        given = [observation[x.key] for x in self.spec.privileged if x.key in observation]
        privileged = jnp.concatenate(given, -1) if given else None
        return super().raw_features(observation, maps)._replace(privileged=privileged)

    def initial_state(self) -> TrainState:
        """A state that has only the normaliser."""
        if not self._normalises:
            return TrainState.create()
        return TrainState.create({"vector": Normaliser.create((self.vector_size,))})

    def init_trunk(self, key: jax.Array) -> tuple[Params, Features]:
        """Convolutions for each camera, and features of the shapes that they give."""
        raw = self.example()
        trunk = {
            f"image{i}": self._trunk.init(jax.random.fold_in(key, i), self._cropped(frames, None))
            for i, frames in enumerate(raw.maps)
        }
        return trunk, self.encode(trunk, {}, raw)

    def encode(
        self, trunk: Params, normalisers: Normalisers, raw: Features, key: jax.Array | None = None
    ) -> Features:
        """The features that heads read. With a `key`, as in training, crops are random."""
        vector = raw.vector
        if "vector" in normalisers:
            vector = jnp.clip(normalisers["vector"].normalise(vector, _MIN_STD), -_LIMIT, _LIMIT)
        maps = []
        for index, frames in enumerate(raw.maps):
            cropped = self._cropped(frames, None if key is None else jax.random.fold_in(key, index))
            maps.append(self._trunk(trunk[f"image{index}"], cropped))
        return raw._replace(vector=vector, maps=tuple(maps))

    def fit_normaliser(self, state: TrainState, batch: Rows, _: jax.Array) -> Updated:
        """Takes in the observations from which the steps of `batch` were taken."""
        normaliser = state.normalisers["vector"]
        vector = self.vector({key: x[:, -2] for key, x in batch.observation.items()}, 1)
        is_open = normaliser.rows < self.config.normalise_until
        normaliser = normaliser.update(vector, batch.valid[:, -1] & is_open)
        return state.with_entries(normalisers={"vector": normaliser}), {}

    def phases_before(self, budget: Budget, keeps_dataset: bool = True) -> list[Phase]:
        """The phase that fits the normaliser to the dataset, if there are both."""
        if not (self._normalises and budget.has_dataset):
            return []
        size = min(budget.training_steps or _SURVEYED_STEPS, _SURVEYED_STEPS)
        draw = Draw("survey", size, source="dataset" if keeps_dataset else "replay")
        return [Phase("statistics", [Job("fit", self.fit_normaliser, draw)], 1, evaluates=False)]

    def online_jobs(self, budget: Budget, every: int) -> list[Job]:
        """The job that keeps the normaliser up to date with collected steps, if there is one."""
        job = budget.on_rollouts("statistics", self.fit_normaliser, every, length=2)
        return [job] if self._normalises else []

    def _cropped(self, frames: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.config.window(frames, key) / 255


@dataclasses.dataclass(frozen=True)
class ModelFreeConfig(PrecisionConfig, AgentConfig):
    """The settings of a `ModelFree` agent. A subclass adds an `actor`, a `NetworkConfig`."""

    inputs: InputConfig = InputConfig()

    takes_raw_inputs: ClassVar[bool] = False
    benchmarks: ClassVar[tuple[str, ...]] = (*tasks.BENCHMARKS, "meta/*")
    acting_keys: ClassVar[tuple[str, ...]] = ("agent.precision", "agent.inputs.convolution")
    exploring_keys: ClassVar[tuple[str, ...]] = ()

    def defaults_for(self, env: EnvConfig) -> Settings:
        return self.inputs.defaults_for(env, "agent.inputs", "agent.inputs.keep_edges")

    def describe_image(self, shape: tuple[int, ...]) -> str:
        return self.inputs.describe(shape)

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = {"schedule.batch_length": "this agent learns from steps"}
        if self.inputs.normalise and not spec.vectors:
            keys["agent.inputs.normalise"] = "there are no vectors"
        return keys

    def weight_settings(self, spec: Spec) -> dict[str, Settings]:
        components: dict[str, Settings] = network_settings(self) | {"trunk": {}}
        if not spec.action.choices:
            components["actor"]["agent.squash"] = getattr(self, "squash", True)
        return {name: own | self.inputs.weight_settings(spec) for name, own in components.items()}


def network_settings(config: AgentConfig) -> dict[str, Settings]:
    """For each section that is a network, what its weights depend on, by config key."""
    keys = [field.name for field in dataclasses.fields(NetworkConfig)]
    found = {
        name: {f"agent.{name}.{key}": getattr(section, key) for key in keys}
        for name, section in vars(config).items()
        if isinstance(section, NetworkConfig)
    }
    if entropy := getattr(config, "entropy", None):
        for key in ("log_std_range", "initial_log_std", "mean_limit"):
            found["actor"][f"agent.entropy.{key}"] = getattr(entropy, key)
    return found


class ModelFree(Agent):
    """An agent whose carry is its frame stack. Its actor reads the convolutions named `trunk`."""

    acting_params: tuple[str, ...] = ("trunk", "actor")

    def __init__(self, config: ModelFreeConfig, spec: Spec) -> None:
        self.spec = spec
        self.inputs = Inputs(config.inputs, spec, config.precision)

    def policy(self, state: TrainState) -> PyTree:
        return state.select(*self.acting_params), state.subset("vector").normalisers

    def initial_carry(self, count: int) -> PyTree:
        return self.inputs.initial_history(count)

    def act(
        self, policy: PyTree, carry: PyTree, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        params, normalisers = policy
        raw, carry = self.inputs.observe(carry, observation)
        obs = self.inputs.encode(params["trunk"], normalisers, raw)
        action, extras = self.decide(params, obs, key, explore)
        if not explore:
            extras |= self.evaluation_extras(policy, raw, action)
        return action, carry, extras

    @abc.abstractmethod
    def decide(
        self, params: Params, obs: Features, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Arrays]:
        """The action, [N, A], and extras. There is one key per environment, [N]."""

    def evaluation_extras(self, policy: PyTree, raw: Features, action: jax.Array) -> Arrays:
        """Further extras, for evaluations to report."""
        return {}


# Simulator steps between refreshes of the normaliser.
_STATISTICS_PERIOD = 100


@dataclasses.dataclass(frozen=True)
class OffPolicyConfig(ActorCriticConfig, ModelFreeConfig):
    """The settings of an off-policy agent on observations."""


class OffPolicy(ModelFree):
    """An `ActorCritic` and its encoder. Only the critics train the convolutions."""

    def __init__(self, config: OffPolicyConfig, spec: Spec, learner: ActorCritic) -> None:
        super().__init__(config, spec)
        self.config = config
        self.learner = learner

    def init(self, key: jax.Array) -> TrainState:
        trunk_key, learner_key = jax.random.split(key)
        trunk, obs = self.inputs.init_trunk(trunk_key)
        state = self.inputs.initial_state().add_params(self.config.critic.optimiser, trunk=trunk)
        return self.learner.init(state.add_targets("trunk"), self.for_critics(obs), learner_key)

    def phases(self, budget: Budget) -> list[Phase]:
        """The normaliser's start, `updates` offline, and `steps` online."""
        statistics = self.inputs.online_jobs(budget, _STATISTICS_PERIOD)
        learning = budget.off_policy_phases(self.update, self.draws(budget), statistics)
        return self.inputs.phases_before(budget, self.config.keeps_dataset) + learning

    def draws(self, budget: Budget) -> Draw | Mapping[str, Draw]:
        """The batch that `update` is given."""
        hindsight = budget.hindsight * self.spec.judges_goals
        return Draw("steps", budget.schedule.batch_size, self.inputs.length, hindsight=hindsight)

    def for_critics(self, obs: Features) -> Features:
        """Features of real observations, in the form that the critics read."""
        return obs

    def decide(
        self, params: Params, obs: Features, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Arrays]:
        return self.learner.decide(params["actor"], obs, key, explore), {}

    def update(self, state: TrainState, batch: PyTree, key: jax.Array) -> Updated:
        return self.learn(state, self.inputs.transitions(batch), key)

    def learn(self, state: TrainState, raw: Transitions, key: jax.Array) -> Updated:
        """Encodes raw features, updates the learner, and passes its gradient to the encoder."""
        obs_key, next_key, key = jax.random.split(key, 3)
        critic = self.config.critic
        trunk = state.params["trunk"]

        def encode(trunk: Params, obs: Features, key: jax.Array) -> Features:
            return self.inputs.encode(trunk, state.normalisers, obs, key)

        obs, pull_back = jax.vjp(lambda trunk: encode(trunk, raw.obs, obs_key), trunk)
        batch = raw._replace(obs=obs, next_obs=encode(trunk, raw.next_obs, next_key))
        target_obs = encode(state.targets["trunk"], raw.next_obs, next_key)
        state, metrics, obs_grads = self.learner.update(state, batch, target_obs, key)

        state = state.apply_gradients(critic.optimiser, trunk=pull_back(obs_grads)[0])
        rate = critic.moves_targets(state.updates) * critic.trunk_target_rate
        return state.update_target("trunk", rate).count_update(), metrics
