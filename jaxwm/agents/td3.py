"""TD3 (Fujimoto et al. 2018), and as a setting of it DDPG (Lillicrap et al. 2016)."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from jaxwm.agents.base import continuous_size
from jaxwm.agents.parts.actor_critic import ActorCritic, CriticUpdated
from jaxwm.agents.parts.model_free import OffPolicy, OffPolicyConfig
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.aliases import Params
from jaxwm.envs.spec import Spec
from jaxwm.nn.distributions import draw_each
from jaxwm.nn.heads import ActorNetwork, Critics, Features
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import masked_mean
from jaxwm.settings import Fraction, Needs, NonNegative

_SATURATED = 2.0


@dataclasses.dataclass(frozen=True)
class NoiseConfig:
    """The `agent.noise` section. Deviations are for actions in [-1, 1]."""

    # The deviation of the noise that is added while collecting.
    exploration: NonNegative = 0.1
    # The probability of a uniformly random action while collecting.
    random_action: Fraction = 0.0
    # The deviation of the noise that smooths the target's action.
    target: NonNegative = 0.2
    # The largest noise on the target's action.
    target_limit: Annotated[NonNegative, Needs("target")] = 0.5


@dataclasses.dataclass(frozen=True)
class TD3Config(OffPolicyConfig):
    """TD3 on observations. With one critic and no target noise it is DDPG."""

    # The weight of a penalty on the square of what the actor's output has beyond 2, before its
    # tanh. Out there the critics' gradient no longer reaches it, and it could never come back.
    saturation_penalty: NonNegative = 0.0
    noise: NoiseConfig = NoiseConfig()

    takes_hindsight = True
    exploring_keys = ("agent.noise.exploration", "agent.noise.random_action")

    def build(self, spec: Spec) -> OffPolicy:
        size = continuous_size(spec, "TD3, like DDPG,")
        return OffPolicy(self, spec, TD3(self, size))


class TD3(ActorCritic):
    """The algorithm. Its parameters are `actor` and `critic`."""

    config: TD3Config

    def __init__(self, config: TD3Config, action_size: int) -> None:
        self.config = config
        self.noise = config.noise
        self.action_size = action_size
        self.actor = Network(ActorNetwork(config.actor, action_size, config.precision))
        self.critic = Network(Critics(config.critic, config.precision, config.critic.count))

    def init(self, state: TrainState, obs: Features, key: jax.Array) -> TrainState:
        actor_key, critic_key = jax.random.split(key)
        critic = self.critic.init(critic_key, obs, jnp.zeros((len(obs.vector), self.action_size)))
        state = state.add_params(self.config.actor.optimiser, actor=self.actor.init(actor_key, obs))
        state = state.add_params(self.config.critic.optimiser, critic=critic)
        return state.add_targets("actor", "critic")

    def decide(self, actor: Params, obs: Features, key: jax.Array, explore: bool) -> jax.Array:
        action = jnp.tanh(self.actor(actor, obs))
        if not explore:
            return action
        noise = draw_each(jax.random.normal, key, self.action_size + 1)
        action = jnp.clip(action + self.noise.exploration * noise[:, 1:], -1, 1)
        uniform = jax.scipy.stats.norm.cdf(noise)
        return jnp.where(uniform[:, :1] < self.noise.random_action, 2 * uniform[:, 1:] - 1, action)

    def update(
        self, state: TrainState, batch: Transitions, target_obs: Features, key: jax.Array
    ) -> CriticUpdated:
        config = self.config
        target = self.bellman_target(batch, self.next_value(state, batch, target_obs, key))
        state, metrics, obs_grads = self.step_critic(state, self.critic_loss, batch, target)

        is_due = config.actor.is_due(state.updates)
        state, more = state.when(is_due, lambda state: self.update_actor(state, batch))
        rate = config.critic.target_rate * config.critic.moves_targets(state.updates)
        return state.update_target("actor", rate), metrics | more, obs_grads

    def next_value(
        self, state: TrainState, batch: Transitions, target_obs: Features, key: jax.Array
    ) -> jax.Array:
        """V(s') = min_i Q'_i(s', pi'(s') + clipped noise): [B]."""
        noise = self.noise.target * jax.random.normal(key, batch.action.shape)
        noise = jnp.clip(noise, -self.noise.target_limit, self.noise.target_limit)
        action = jnp.clip(jnp.tanh(self.actor(state.targets["actor"], target_obs)) + noise, -1, 1)
        return self.critic(state.targets["critic"], target_obs, action).min(0)

    def actor_loss(self, actor: Params, critic: Params, batch: Transitions) -> jax.Array:
        """-Q_1(s, pi(s)), and the penalty on a saturated tanh."""
        output = self.actor(actor, batch.obs)
        loss = -self.critic(critic, batch.obs, jnp.tanh(output))[0]
        if weight := self.config.saturation_penalty:
            loss += weight * jnp.sum(jax.nn.relu(jnp.abs(output) - _SATURATED) ** 2, -1)
        return masked_mean(loss, batch.weight * batch.obs.is_real)

    def update_actor(self, state: TrainState, batch: Transitions) -> Updated:
        """Steps the actor, through the critics as they now are."""
        params = state.params
        loss, grads = jax.value_and_grad(self.actor_loss)(params["actor"], params["critic"], batch)
        return state.apply_gradients(self.config.actor.optimiser, actor=grads), {"loss/actor": loss}
