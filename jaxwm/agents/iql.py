"""Implicit Q-learning (Kostrikov et al. 2022): Q is read only at logged actions."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from jaxwm.agents.base import continuous_size
from jaxwm.agents.parts.actor_critic import CriticUpdated
from jaxwm.agents.parts.model_free import OffPolicy, OffPolicyConfig
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.agents.sac import SoftConfig, SquashedGaussian
from jaxwm.aliases import Params
from jaxwm.envs.spec import Spec
from jaxwm.nn.heads import Critics, Features
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import masked_mean
from jaxwm.settings import Fraction, NonNegative, Range

UNUSED_KEYS = {
    f"agent.entropy.{key}": "IQL has no entropy bonus"
    for key in ("temperature", "max_temperature", "target", "optimiser")
}


@dataclasses.dataclass(frozen=True)
class ExpectileConfig:
    """The `agent.iql` section."""

    # V follows this expectile of Q over the logged actions. 0.5 is their mean.
    expectile: Fraction = 0.8
    # The actor imitates each action with the weight exp(advantage / this).
    temperature: Annotated[float, Range(1e-6)] = 0.05
    # The largest weight with which the actor imitates an action.
    max_weight: NonNegative = 100.0


@dataclasses.dataclass(frozen=True)
class IQLConfig(SoftConfig, OffPolicyConfig):
    """IQL on observations."""

    iql: ExpectileConfig = ExpectileConfig()

    def build(self, spec: Spec) -> OffPolicy:
        return OffPolicy(self, spec, IQL(self, self.iql, continuous_size(spec, "IQL")))

    def unused(self, spec: Spec) -> dict[str, str]:
        lagged = {"agent.critic.trunk_target_rate": "IQL's targets read the learned convolutions"}
        return super().unused(spec) | UNUSED_KEYS | lagged


class IQL(SquashedGaussian):
    """The algorithm. Its parameters are `actor`, `critic` and `value`, which is like a critic."""

    def __init__(self, config: SoftConfig, iql: ExpectileConfig, action_size: int) -> None:
        super().__init__(config, action_size)
        self.iql = iql
        self.value = Network(Critics(config.critic, config.precision))

    def init(self, state: TrainState, obs: Features, key: jax.Array) -> TrainState:
        config = self.config
        actor_key, value_key, critic_key = jax.random.split(key, 3)
        critic = self.critic.init(critic_key, obs, jnp.zeros((len(obs.vector), self.action_size)))
        state = state.add_params(config.actor.optimiser, actor=self.actor.init(actor_key, obs))
        state = state.add_params(config.critic.optimiser, value=self.value.init(value_key, obs))
        return state.add_params(config.critic.optimiser, critic=critic).add_targets("critic")

    def update(
        self, state: TrainState, batch: Transitions, target_obs: Features, key: jax.Array
    ) -> CriticUpdated:
        config = self.config
        q = self.critic(state.targets["critic"], batch.obs, batch.action).min(0)
        grad = jax.value_and_grad(self.value_loss, has_aux=True)
        (value_loss, advantage), grads = grad(state.params["value"], batch, q)
        state = state.apply_gradients(config.critic.optimiser, value=grads)

        is_due = config.actor.is_due(state.updates)
        state, more = state.when(is_due, lambda state: self.update_actor(state, batch, advantage))

        target = self.bellman_target(batch, self.value(state.params["value"], batch.next_obs)[0])
        state, metrics, obs_grads = self.step_critic(state, self.critic_loss, batch, target)
        return state, metrics | more | {"loss/value": value_loss}, obs_grads

    def value_loss(self, value: Params, batch: Transitions, q: jax.Array) -> tuple[jax.Array, ...]:
        """|expectile - (A < 0)| A^2, and the advantage A = Q'(s, a) - V(s), [B]."""
        advantage = q - self.value(value, batch.obs)[0]
        share = jnp.abs(self.iql.expectile - (advantage < 0))
        return masked_mean(share * advantage**2, batch.weight), advantage

    def actor_loss(self, actor: Params, batch: Transitions, advantage: jax.Array) -> jax.Array:
        """-exp(A / temperature) log pi(a | s)."""
        weight = jnp.minimum(jnp.exp(advantage / self.iql.temperature), self.iql.max_weight)
        log_prob = self.distribution(actor, batch.obs).squashed_log_probability(batch.action)
        return -masked_mean(weight * log_prob, batch.weight)

    def update_actor(self, state: TrainState, batch: Transitions, advantage: jax.Array) -> Updated:
        """Steps the actor towards the logged actions that have an `advantage`, [B]."""
        loss, grads = jax.value_and_grad(self.actor_loss)(state.params["actor"], batch, advantage)
        return state.apply_gradients(self.config.actor.optimiser, actor=grads), {"loss/actor": loss}
