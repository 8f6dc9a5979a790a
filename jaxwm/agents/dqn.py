"""Deep Q-learning (Mnih et al. 2015) with a slowly moving target, over features."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Arrays, Metrics
from jaxwm.agents.parts.critics import ActorCriticConfig, Regression
from jaxwm.agents.parts.inputs import Transitions
from jaxwm.agents.parts.off_policy import OffPolicy, OffPolicyConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.maths.distributions import draw_each
from jaxwm.models.heads import Actor, Features, Network
from jaxwm.settings import Fraction, Period

UNUSED_KEYS = {
    "agent.actor.*": "DQN has no actor",
    "agent.critic.count": "DQN has one network",
}


@dataclasses.dataclass(frozen=True)
class DQNConfig(OffPolicyConfig):
    """DQN on observations."""

    # The probability of a random action in the end. It falls there from 1.
    exploration: Fraction = 0.05
    # The updates that this takes.
    exploration_updates: Period = 10_000

    exploring_keys = ("agent.exploration", "agent.exploration_updates")

    def build(self, spec: Spec) -> "DQN":
        return DQN(self, spec)

    def unused(self, spec: Spec) -> dict[str, str]:
        return super().unused(spec) | UNUSED_KEYS


class DeepQ(Regression):
    """Owns `critic`: one network with an output for each action."""

    def __init__(self, config: ActorCriticConfig, spec: Spec, exploration: float) -> None:
        if not spec.action.choices or len(spec.action.choices.counts) > 1:
            raise UserError(f"DQN needs one discrete action, and not {spec.describe()['action']}")
        super().__init__(config)
        self._all = Network(Actor(config.critic, spec.action.size, precision=config.precision))
        self._exploration = exploration

    def values(self, critic: Any, features: Features, action: jax.Array) -> jax.Array:
        return jnp.sum(self._all(critic, features) * action, -1)[None]

    def decide(
        self, critic: Any, features: Features, key: jax.Array, explore: bool, rate: Any = None
    ) -> jax.Array:
        """The best action, or while exploring a random one at the `rate` or the final one."""
        values = self._all(critic, features)
        choice, count = values.argmax(-1), values.shape[-1]
        if explore:
            coin, die = draw_each(jax.random.uniform, key, 2).T
            is_random = coin < (self._exploration if rate is None else rate)
            choice = jnp.where(is_random, (die * count).astype(int), choice)
        return jax.nn.one_hot(choice, count)

    def init(self, state: Learned, features: Features, key: jax.Array) -> Learned:
        critic = self._all.init(key, features)
        return state.adding(self._config.critic.optimiser, critic=critic).with_targets("critic")

    def update(
        self, state: Learned, batch: Transitions, lagged: Features, key: jax.Array
    ) -> tuple[Learned, Metrics, Features]:
        return self.fit(state, batch, self._all(state.targets["critic"], lagged).max(-1))


class DQN(OffPolicy):
    """Explores less as its updates add up."""

    def __init__(self, config: DQNConfig, spec: Spec) -> None:
        self._deep_q = DeepQ(config, spec, config.exploration)
        super().__init__(config, spec, self._deep_q)
        self.acting_params = ("trunk", "critic")
        self._rate = optax.linear_schedule(1, config.exploration, config.exploration_updates)

    def policy(self, state: Learned) -> Any:
        params, normalisers = super().policy(state)
        return params | {"updates": state.updates}, normalisers

    def decide(
        self, params: Any, features: Features, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Arrays]:
        rate = self._rate(params["updates"])
        return self._deep_q.decide(params["critic"], features, key, explore, rate), {}
