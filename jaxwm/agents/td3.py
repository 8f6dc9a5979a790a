"""TD3 (Fujimoto et al. 2018), as a function of features.

With one critic and no target noise it is DDPG (Lillicrap et al. 2016).
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Metrics
from jaxwm.agents.parts.critics import ActorCriticConfig, QFunctions, continuous_size
from jaxwm.agents.parts.inputs import Transitions
from jaxwm.agents.parts.off_policy import OffPolicy, OffPolicyConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.envs.spec import Spec
from jaxwm.maths.distributions import draw_each
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.heads import Actor, Features, Network
from jaxwm.settings import Fraction, NonNegative


@dataclasses.dataclass(frozen=True)
class NoiseConfig:
    """The `agent.noise` section. Deviations are for actions in [-1, 1]."""

    # The deviation of the noise that is added while collecting.
    exploration: NonNegative = 0.1
    # The probability of a uniformly random action instead.
    random_action: Fraction = 0.0
    # The deviation of the noise that smooths the target's action.
    target: NonNegative = 0.2
    # The largest such noise.
    target_limit: NonNegative = 0.5


@dataclasses.dataclass(frozen=True)
class TD3Config(OffPolicyConfig):
    """TD3 or DDPG on observations."""

    noise: NoiseConfig = NoiseConfig()

    exploring_keys = ("agent.noise.exploration", "agent.noise.random_action")

    def build(self, spec: Spec) -> OffPolicy:
        size = continuous_size(spec, "TD3, like DDPG,")
        return OffPolicy(self, spec, TwinDelayed(self, self.noise, size))

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = {} if self.noise.target else {"agent.noise.target_limit": "agent.noise.target is 0"}
        return super().unused(spec) | keys


class TwinDelayed:
    """Owns the names `actor` and `critic`. See `ActorCritic` for the methods."""

    def __init__(self, config: ActorCriticConfig, noise: NoiseConfig, action_size: int) -> None:
        self.config, self._noise, self._action_size = config, noise, action_size
        self._actor = Network(Actor(config.actor, action_size, precision=config.precision))
        self._q = QFunctions(config)

    def init(self, state: Learned, features: Features, key: jax.Array) -> Learned:
        actor_key, critic_key = jax.random.split(key)
        actor = self._actor.init(actor_key, features)
        state = state.adding(self.config.actor.optimiser, actor=actor).with_targets("actor")
        return self._q.init(state, features, self._action_size, critic_key)

    def decide(self, actor: Any, features: Features, key: jax.Array, explore: bool) -> jax.Array:
        action, size = jnp.tanh(self._actor(actor, features)), self._action_size
        if not explore:
            return action
        noise = draw_each(jax.random.normal, key, size + 1)
        action = jnp.clip(action + self._noise.exploration * noise[:, 1:], -1, 1)
        uniform = jax.scipy.stats.norm.cdf(noise)
        return jnp.where(uniform[:, :1] < self._noise.random_action, 2 * uniform[:, 1:] - 1, action)

    def update(
        self, state: Learned, batch: Transitions, lagged: Features, key: jax.Array
    ) -> tuple[Learned, Metrics, Features]:
        config, limit = self.config, self._noise.target_limit
        noise = jnp.clip(
            self._noise.target * jax.random.normal(key, batch.action.shape), -limit, limit
        )
        action = jnp.clip(jnp.tanh(self._actor(state.targets["actor"], lagged)) + noise, -1, 1)
        next_value = self._q.values(state.targets["critic"], lagged, action).min(0)
        state, metrics, by_features = self._q.fit(state, batch, next_value)

        is_due = config.actor.is_due(state.updates)
        state, more = state.when(is_due, lambda state: self._improve(state, batch))
        rate = config.critic.target_rate * config.critic.moves_targets(state.updates)
        return state.tracked("actor", rate), metrics | more, by_features

    def _improve(self, state: Learned, batch: Transitions) -> tuple[Learned, Metrics]:
        """Steps the actor up the first critic."""

        def loss(actor: Any) -> jax.Array:
            action = jnp.tanh(self._actor(actor, batch.now))
            value = self._q.values(state.params["critic"], batch.now, action)[0]
            return -masked_mean(value, batch.weight * batch.now.is_real)

        value, gradient = jax.value_and_grad(loss)(state.params["actor"])
        return state.stepped(self.config.actor.optimiser, actor=gradient), {"loss/actor": value}
