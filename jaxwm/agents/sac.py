"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import dataclasses
import math
from typing import Annotated

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxwm.agents.base import Arrays, Loss, continuous_size
from jaxwm.agents.parts.actor_critic import ActorCritic, ActorCriticConfig, CriticUpdated
from jaxwm.agents.parts.model_free import OffPolicy, OffPolicyConfig
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState, Updated
from jaxwm.aliases import Params
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn.distributions import Gaussian, draw_each
from jaxwm.nn.heads import ActorNetwork, Critics, Features
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import least, masked_mean
from jaxwm.settings import Range


@dataclasses.dataclass(frozen=True)
class EntropyConfig:
    """The `agent.entropy` section."""

    # The entropy's weight at the start. A learning rate of 0 keeps it there.
    temperature: Annotated[float, Range(1e-12)] = 0.1
    # The entropy that the temperature steers to. By default, minus the length of an action.
    target: float | None = None
    # The limits of the logarithm of the policy's deviation, before the tanh.
    log_std_range: tuple[float, float] = (-5.0, 2.0)
    # The logarithm of the policy's deviation at the start, also after a warm start from BC.
    initial_log_std: float = -0.5
    # Squashes the policy's mean to within this, before the tanh.
    mean_limit: Annotated[float, Range(1e-6)] | None = None
    # The temperature never rises above this.
    max_temperature: Annotated[float, Range(1e-12)] | None = None
    optimiser: OptimiserConfig = OptimiserConfig(1e-4, beta1=0.5)

    def check(self) -> None:
        """Refuses a start outside the limits."""
        if not self.log_std_range[0] < self.initial_log_std < self.log_std_range[1]:
            raise UserError(
                f"agent.entropy.initial_log_std ({self.initial_log_std}) must lie inside "
                f"agent.entropy.log_std_range {self.log_std_range}"
            )

    def log_std(self, spread: jax.Array) -> jax.Array:
        """Squashes a network's output into the limits, so that 0 gives the initial value."""
        low, high = self.log_std_range
        offset = math.atanh(2 * (self.initial_log_std - low) / (high - low) - 1)
        return low + (high - low) * (jnp.tanh(spread + offset) + 1) / 2


@dataclasses.dataclass(frozen=True)
class SoftConfig(ActorCriticConfig):
    """The settings of `SAC`, for an agent's config to inherit."""

    entropy: EntropyConfig = EntropyConfig()


@dataclasses.dataclass(frozen=True)
class SACConfig(SoftConfig, OffPolicyConfig):
    """SAC on observations."""

    takes_hindsight = True

    def build(self, spec: Spec) -> OffPolicy:
        return OffPolicy(self, spec, SAC(self, continuous_size(spec, "SAC")))


class SquashedGaussian(ActorCritic):
    """Critics, and an actor whose action is the tanh of a Gaussian."""

    config: SoftConfig

    def __init__(self, config: SoftConfig, action_size: int) -> None:
        self.config = config
        self.action_size = action_size
        self.actor = Network(
            ActorNetwork(config.actor, action_size, config.precision, has_spread=True)
        )
        self.critic = Network(Critics(config.critic, config.precision, config.critic.count))

    def distribution(self, actor: Params, obs: Features) -> Gaussian:
        """The policy before its tanh, [B, A]."""
        mean, spread = self.actor(actor, obs)
        if limit := self.config.entropy.mean_limit:
            mean = limit * jnp.tanh(mean / limit)
        return Gaussian(mean, jnp.exp(self.config.entropy.log_std(spread)))

    def decide(self, actor: Params, obs: Features, key: jax.Array, explore: bool) -> jax.Array:
        policy = self.distribution(actor, obs)
        if not explore:
            return jnp.tanh(policy.mean)
        return jnp.tanh(policy.sample(draw_each(jax.random.normal, key, self.action_size)))


class SAC(SquashedGaussian):
    """The algorithm. Its parameters are `actor`, `critic` and `log_temperature`."""

    entropy_in_target = True

    def init(self, state: TrainState, obs: Features, key: jax.Array) -> TrainState:
        config = self.config
        actor_key, critic_key = jax.random.split(key)
        critic = self.critic.init(critic_key, obs, jnp.zeros((len(obs.vector), self.action_size)))
        log_temperature = jnp.log(jnp.float32(config.entropy.temperature))
        state = state.add_params(config.actor.optimiser, actor=self.actor.init(actor_key, obs))
        state = state.add_params(config.entropy.optimiser, log_temperature=log_temperature)
        return state.add_params(config.critic.optimiser, critic=critic).add_targets("critic")

    def update(
        self, state: TrainState, batch: Transitions, target_obs: Features, key: jax.Array
    ) -> CriticUpdated:
        noise = jax.random.normal(key, (len(batch.action), 2, self.action_size))
        critic_key = jax.random.fold_in(key, 1)
        next_value = self.next_value(state, batch.next_obs, target_obs, noise[:, 0])
        state, metrics, obs_grads = self.update_critic(state, batch, next_value, critic_key)
        metrics["actor/temperature"] = jnp.exp(state.params["log_temperature"])

        is_due = self.config.actor.is_due(state.updates)
        state, more = state.when(is_due, lambda state: self.update_actor(state, batch, noise[:, 1]))
        return state, metrics | more, obs_grads

    def next_value(
        self, state: TrainState, next_obs: Features, target_obs: Features, noise: jax.Array
    ) -> jax.Array:
        """V(s') = min_i Q'_i(s', a') - temperature log pi(a' | s'), with a' ~ pi(s'): [B]."""
        action, log_prob = self.distribution(state.params["actor"], next_obs).squashed_sample(noise)
        value = self.critic(state.targets["critic"], target_obs, action).min(0)
        bonus = -jnp.exp(state.params["log_temperature"]) * log_prob * next_obs.is_real
        return value + bonus if self.entropy_in_target else value

    def update_critic(
        self, state: TrainState, batch: Transitions, next_value: jax.Array, key: jax.Array
    ) -> CriticUpdated:
        """Steps the critics towards the Bellman target."""
        target = self.bellman_target(batch, next_value)
        return self.step_critic(state, self.critic_loss, batch, target)

    def action_value(self, state: TrainState, batch: Transitions, action: jax.Array) -> jax.Array:
        """Q(s, a) = min_i Q_i(s, a), which the actor seeks beside entropy: [B]."""
        return least(self.critic(state.params["critic"], batch.obs, action))

    def actor_loss(
        self, params: Params, state: TrainState, batch: Transitions, noise: jax.Array
    ) -> Loss:
        """The actor's -Q(s, a) - temperature H, plus the temperature's (H - target) temperature.

        Here a ~ pi(s), and H is the policy's entropy.
        """
        weight = batch.weight * batch.obs.is_real
        action, log_prob = self.distribution(params["actor"], batch.obs).squashed_sample(noise)
        value = self.action_value(state, batch, action)
        entropy = -masked_mean(log_prob, weight)
        temperature = jnp.exp(params["log_temperature"])
        actor_loss = -masked_mean(value, weight) - stop_gradient(temperature) * entropy

        target = self.config.entropy.target
        excess = entropy - (-self.action_size if target is None else target)
        temperature_loss = temperature * stop_gradient(excess)
        metrics = {"loss/actor": actor_loss, "actor/entropy": entropy}
        if self.reports_gradients:
            metrics["loss/temperature"] = temperature_loss
        return actor_loss + temperature_loss, metrics

    def update_actor(self, state: TrainState, batch: Transitions, noise: jax.Array) -> Updated:
        """Steps the actor and the temperature, through the critics as they now are."""
        entropy = self.config.entropy
        params = state.select("actor", "log_temperature")
        grads, metrics = jax.grad(self.actor_loss, has_aux=True)(params, state, batch, noise)
        state = state.apply_gradients(self.config.actor.optimiser, actor=grads["actor"])
        state = state.apply_gradients(entropy.optimiser, log_temperature=grads["log_temperature"])
        if entropy.max_temperature:
            capped = jnp.minimum(state.params["log_temperature"], math.log(entropy.max_temperature))
            state = state.with_entries(params={"log_temperature": capped})
        if self.reports_gradients:
            metrics["actor/gradient_norm"] = optax.tree.norm(grads["actor"])
            metrics["actor/temperature_gradient_norm"] = jnp.abs(grads["log_temperature"])
        return state, metrics

    def samples(self, state: TrainState, batch: Transitions, key: jax.Array) -> Arrays:
        """The values that an update works with, [B, ...]. Those of padding are NaN."""
        noise = jax.random.normal(key, (2, *batch.action.shape))
        policy = self.distribution(state.params["actor"], batch.obs)
        action, log_prob = policy.squashed_sample(noise[0])
        next_value = self.next_value(state, batch.next_obs, batch.next_obs, noise[1])
        unit = state.scales.reward_unit
        values = {
            "reward": unit * batch.reward,
            "Q target": unit * self.bellman_target(batch, next_value),
            "Q value": unit * self.critic(state.params["critic"], batch.obs, batch.action).T,
            "policy's action": action,
            "policy's log-probability": log_prob,
            "policy's deviation": policy.std,
        }
        return {name: jnp.where(batch.weight > 0, x.T, jnp.nan).T for name, x in values.items()}
