"""What every agent that acts with one feed-forward network has in common."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax

from jaxwm.agents.base import AgentConfig, Arrays
from jaxwm.agents.parts.inputs import InputConfig, Inputs
from jaxwm.agents.parts.precision import PrecisionConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.models.heads import Features, NetworkConfig


@dataclasses.dataclass(frozen=True)
class ModelFreeConfig(PrecisionConfig, AgentConfig):
    """A subclass adds an `actor`, which is a `NetworkConfig`."""

    inputs: InputConfig = InputConfig()

    acting_keys: ClassVar[tuple[str, ...]] = ("agent.precision", "*.convolution")
    exploring_keys: ClassVar[tuple[str, ...]] = ()

    def defaults_for(self, env: EnvConfig) -> dict[str, Any]:
        return self.inputs.defaults_for(env, "agent.inputs", "agent.inputs.keep_edges")

    def describe_image(self, shape: tuple[int, ...]) -> str:
        return self.inputs.describe(shape)

    def unused(self, spec: Spec) -> dict[str, str]:
        return self.inputs.unused(spec) | {"schedule.batch_length": "this agent learns from steps"}

    def weight_settings(self, spec: Spec) -> dict[str, dict[str, Any]]:
        inputs, networks = self.inputs.weight_settings(spec), network_settings(self)
        if not spec.action.choices:
            networks["actor"]["agent.squash"] = getattr(self, "squash", True)
        return {name: own | inputs for name, own in {**networks, "trunk": {}}.items()}


def network_settings(config: AgentConfig) -> dict[str, dict[str, Any]]:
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


class ModelFree(abc.ABC):
    """The carry is the frame stack, and `trunk` names the convolutions that the actor reads."""

    acting_params: tuple[str, ...] = ("trunk", "actor")

    def __init__(self, config: ModelFreeConfig, spec: Spec) -> None:
        self.spec, self.inputs = spec, Inputs(config.inputs, spec, config.precision)

    def policy(self, state: Learned) -> Any:
        normalisers = {name: x for name, x in state.normalisers.items() if name == "vector"}
        return state.select(*self.acting_params), normalisers

    def initial_carry(self, count: int) -> Any:
        return self.inputs.initial_history(count)

    def act(
        self, policy: Any, carry: Any, observation: Arrays, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Any, Arrays]:
        params, normalisers = policy
        raw, carry = self.inputs.observe(carry, observation)
        features = self.inputs.encode(params["trunk"], normalisers, raw)
        action, extras = self.decide(params, features, key, explore)
        return action, carry, extras | ({} if explore else self.remarks(policy, raw, action))

    @abc.abstractmethod
    def decide(
        self, params: Any, features: Features, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Arrays]:
        """The action, [N, A], and extras. There is one key per environment, [N]."""

    def remarks(self, policy: Any, raw: Features, action: jax.Array) -> Arrays:
        """Further extras, for evaluations to report."""
        return {}
