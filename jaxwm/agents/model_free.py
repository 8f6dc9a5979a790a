"""What every agent that acts with one feed-forward network has in common."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax

from jaxwm.agents.base import AgentConfig, Arrays
from jaxwm.agents.inputs import InputConfig, Inputs
from jaxwm.agents.learned import Learned
from jaxwm.envs.spec import Spec
from jaxwm.models.heads import Features, NetworkConfig


@dataclasses.dataclass(frozen=True)
class ModelFreeConfig(AgentConfig):
    """A subclass adds an `actor`, which is a `NetworkConfig`."""

    inputs: InputConfig = InputConfig()

    acting_keys: ClassVar[tuple[str, ...]] = ("*.convolution",)
    exploring_keys: ClassVar[tuple[str, ...]] = ()

    def unused(self, spec: Spec) -> dict[str, str]:
        return self.inputs.unused(spec) | {"schedule.batch_length": "this agent learns from steps"}

    def weight_settings(self, spec: Spec) -> dict[str, Any]:
        squash = {} if spec.action.choices else {"agent.squash": getattr(self, "squash", True)}
        return actor_settings(vars(self)["actor"]) | squash | self.inputs.weight_settings(spec)


def actor_settings(actor: NetworkConfig) -> dict[str, Any]:
    """What an actor's weights depend on, by config key."""
    return {
        f"agent.actor.{x.name}": getattr(actor, x.name) for x in dataclasses.fields(NetworkConfig)
    }


class ModelFree(abc.ABC):
    """The carry is the frame stack, and `trunk` names the convolutions that the actor reads."""

    acting_params: tuple[str, ...] = ("trunk", "actor")

    def __init__(self, config: ModelFreeConfig, spec: Spec) -> None:
        self.spec, self.inputs = spec, Inputs(config.inputs, spec)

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
