"""The base of every agent that acts with one feed-forward network."""

import abc
import dataclasses
from typing import ClassVar

import jax

from jaxwm.agents.base import Agent, AgentConfig, Arrays, Decided
from jaxwm.agents.parts.inputs import InputConfig, Inputs
from jaxwm.agents.parts.precision import PrecisionConfig
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.aliases import Params, PyTree, Settings
from jaxwm.envs import tasks
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.models.heads import Features, NetworkConfig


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
