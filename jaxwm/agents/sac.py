"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018), over features."""

import dataclasses
import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxwm.agents.base import Arrays, Metrics
from jaxwm.agents.parts.critics import ActorCriticConfig, QFunctions, continuous_size
from jaxwm.agents.parts.inputs import Transitions
from jaxwm.agents.parts.off_policy import OffPolicy, OffPolicyConfig
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.maths.distributions import Gaussian, draw_each
from jaxwm.maths.reductions import least, masked_mean
from jaxwm.models.heads import Actor, Features, Network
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
    # That logarithm at the start, also after a warm start from BC.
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
    """The settings of `SoftActorCritic`, for an agent's config to inherit."""

    entropy: EntropyConfig = EntropyConfig()


@dataclasses.dataclass(frozen=True)
class SACConfig(SoftConfig, OffPolicyConfig):
    """SAC on observations."""

    def build(self, spec: Spec) -> OffPolicy:
        return OffPolicy(self, spec, SoftActorCritic(self, continuous_size(spec, "SAC")))


class SquashedActor:
    """The tanh of a Gaussian."""

    def __init__(self, config: SoftConfig, action_size: int) -> None:
        self.config, self._action_size = config, action_size
        actor = Actor(config.actor, action_size, has_spread=True, precision=config.precision)
        self._actor = Network(actor)

    def distribution(self, actor: Any, features: Features) -> Gaussian:
        """The policy before its tanh, [B, A]."""
        mean, spread = self._actor(actor, features)
        if limit := self.config.entropy.mean_limit:
            mean = limit * jnp.tanh(mean / limit)
        return Gaussian(mean, jnp.exp(self.config.entropy.log_std(spread)))

    def decide(self, actor: Any, features: Features, key: jax.Array, explore: bool) -> jax.Array:
        policy = self.distribution(actor, features)
        if not explore:
            return jnp.tanh(policy.mean)
        return jnp.tanh(policy.sample(draw_each(jax.random.normal, key, self._action_size)))


class SoftActorCritic(SquashedActor):
    """Owns the names `actor`, `critic` and `log_temperature`. See `ActorCritic` for the methods."""

    entropy_in_target = True

    def __init__(
        self, config: SoftConfig, action_size: int, reports_gradients: bool = False
    ) -> None:
        super().__init__(config, action_size)
        self._q, self._reports_gradients = QFunctions(config, reports_gradients), reports_gradients

    def init(self, state: Learned, features: Features, key: jax.Array) -> Learned:
        config, (actor_key, critic_key) = self.config, jax.random.split(key)
        state = state.adding(config.actor.optimiser, actor=self._actor.init(actor_key, features))
        log_temperature = jnp.log(jnp.float32(config.entropy.temperature))
        state = state.adding(config.entropy.optimiser, log_temperature=log_temperature)
        return self._q.init(state, features, self._action_size, critic_key)

    def update(
        self, state: Learned, batch: Transitions, lagged: Features, key: jax.Array
    ) -> tuple[Learned, Metrics, Features]:
        noise = jax.random.normal(key, (len(batch.action), 2, self._action_size))
        temperature = jnp.exp(state.params["log_temperature"])
        next_value = self._next_value(state, batch.then, lagged, noise[:, 0])
        critic_key = jax.random.fold_in(key, 1)
        state, metrics, by_features = self._fit_critics(state, batch, next_value, critic_key)

        is_due = self.config.actor.is_due(state.updates)
        state, more = state.when(is_due, lambda state: self._improve(state, batch, noise[:, 1]))
        return state, metrics | more | {"actor/temperature": temperature}, by_features

    def samples(self, state: Learned, batch: Transitions, key: jax.Array) -> Arrays:
        """What an update works with, [B, ...], for histograms. Steps with no weight are NaN."""
        noise = jax.random.normal(key, (2, *batch.action.shape))
        policy = self.distribution(state.params["actor"], batch.now)
        action, log_probability = policy.squashed_sample(noise[0])
        values = {
            "reward": batch.reward,
            "Q target": self._q.target(
                batch, self._next_value(state, batch.then, batch.then, noise[1])
            ),
            "Q value": self._q.values(state.params["critic"], batch.now, batch.action).T,
            "policy's action": action,
            "policy's log-probability": log_probability,
            "policy's deviation": policy.std,
        }
        return {name: jnp.where(batch.weight > 0, x.T, jnp.nan).T for name, x in values.items()}

    def _next_value(
        self, state: Learned, then: Features, lagged: Features, noise: jax.Array
    ) -> jax.Array:
        action, log_probability = self.distribution(state.params["actor"], then).squashed_sample(
            noise
        )
        value = self._q.values(state.targets["critic"], lagged, action).min(0)
        bonus = -jnp.exp(state.params["log_temperature"]) * log_probability * then.is_real
        return value + bonus if self.entropy_in_target else value

    def _fit_critics(
        self, state: Learned, batch: Transitions, next_value: jax.Array, key: jax.Array
    ) -> tuple[Learned, Metrics, Features]:
        return self._q.fit(state, batch, next_value)

    def _worth(self, state: Learned, batch: Transitions, action: jax.Array) -> jax.Array:
        """What the actor seeks beside entropy, [B]."""
        return least(self._q.values(state.params["critic"], batch.now, action))

    def _improve(
        self, state: Learned, batch: Transitions, noise: jax.Array
    ) -> tuple[Learned, Metrics]:
        """Steps the actor and the temperature, through the critics as they now are."""
        config, weight = self.config, batch.weight * batch.now.is_real
        target = -self._action_size if config.entropy.target is None else config.entropy.target

        def loss(actor: Any, log_temperature: jax.Array) -> tuple[jax.Array, Metrics]:
            action, log_probability = self.distribution(actor, batch.now).squashed_sample(noise)
            value = self._worth(state, batch, action)
            entropy, temperature = -masked_mean(log_probability, weight), jnp.exp(log_temperature)
            actor_loss = -masked_mean(value, weight) - stop_gradient(temperature) * entropy
            temperature_loss = temperature * stop_gradient(entropy - target)
            metrics = {"loss/actor": actor_loss, "actor/entropy": entropy}
            if self._reports_gradients:
                metrics["loss/temperature"] = temperature_loss
            return actor_loss + temperature_loss, metrics

        params = state.params["actor"], state.params["log_temperature"]
        (by_actor, by_temperature), metrics = jax.grad(loss, (0, 1), has_aux=True)(*params)
        state = state.stepped(config.actor.optimiser, actor=by_actor)
        state = state.stepped(config.entropy.optimiser, log_temperature=by_temperature)
        if limit := config.entropy.max_temperature:
            capped = jnp.minimum(state.params["log_temperature"], math.log(limit))
            state = state.holding(params={"log_temperature": capped})
        if self._reports_gradients:
            metrics["actor/gradient_norm"] = optax.tree.norm(by_actor)
            metrics["actor/temperature_gradient_norm"] = jnp.abs(by_temperature)
        return state, metrics
