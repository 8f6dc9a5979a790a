"""Implicit Q-learning (Kostrikov et al. 2022): Q is read only at logged actions."""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Metrics
from jaxwm.agents.parts.critics import QFunctions, continuous_size
from jaxwm.agents.parts.inputs import Transitions
from jaxwm.agents.parts.off_policy import OffPolicy, OffPolicyConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.agents.sac import SoftConfig, SquashedActor
from jaxwm.envs.spec import Spec
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.heads import Critics, Features, Network
from jaxwm.settings import Fraction, NonNegative, Range

UNUSED_KEYS = dict.fromkeys(
    (f"agent.entropy.{key}" for key in ("*temperature", "target", "optimiser.*")),
    "IQL has no entropy bonus",
)


@dataclasses.dataclass(frozen=True)
class ExpectileConfig:
    """The `agent.iql` section."""

    # V follows this expectile of Q over the logged actions. 0.5 is their mean.
    expectile: Fraction = 0.8
    # The actor imitates each action with the weight exp(advantage / this).
    temperature: Annotated[float, Range(1e-6)] = 0.05
    # The largest such weight.
    max_weight: NonNegative = 100.0


@dataclasses.dataclass(frozen=True)
class IQLConfig(SoftConfig, OffPolicyConfig):
    """IQL on observations."""

    iql: ExpectileConfig = ExpectileConfig()

    def build(self, spec: Spec) -> OffPolicy:
        return OffPolicy(self, spec, Implicit(self, self.iql, continuous_size(spec, "IQL")))

    def unused(self, spec: Spec) -> dict[str, str]:
        lagged = {"agent.critic.trunk_target_rate": "IQL's targets read the learned convolutions"}
        return super().unused(spec) | UNUSED_KEYS | lagged


class Implicit(SquashedActor):
    """Owns `actor`, `critic` and `value`, which is sized and optimised as a critic is."""

    def __init__(self, config: SoftConfig, own: ExpectileConfig, action_size: int) -> None:
        super().__init__(config, action_size)
        self._own, self._q = own, QFunctions(config)
        self._value = Network(Critics(config.critic, precision=config.precision))

    def init(self, state: Learned, features: Features, key: jax.Array) -> Learned:
        config, keys = self.config, jax.random.split(key, 3)
        state = state.adding(config.actor.optimiser, actor=self._actor.init(keys[0], features))
        state = state.adding(config.critic.optimiser, value=self._value.init(keys[1], features))
        return self._q.init(state, features, self._action_size, keys[2])

    def update(
        self, state: Learned, batch: Transitions, lagged: Features, key: jax.Array
    ) -> tuple[Learned, Metrics, Features]:
        q = self._q.values(state.targets["critic"], batch.now, batch.action).min(0)

        def value_loss(value: Any) -> tuple[jax.Array, jax.Array]:
            advantage = q - self._value(value, batch.now)[0]
            share = jnp.abs(self._own.expectile - (advantage < 0))
            return masked_mean(share * advantage**2, batch.weight), advantage

        gradient = jax.value_and_grad(value_loss, has_aux=True)
        (loss, advantage), by_value = gradient(state.params["value"])
        state = state.stepped(self.config.critic.optimiser, value=by_value)

        is_due = self.config.actor.is_due(state.updates)
        state, more = state.when(is_due, lambda state: self._imitate(state, batch, advantage))
        next_value = self._value(state.params["value"], batch.then)[0]
        state, metrics, by_features = self._q.fit(state, batch, next_value)
        return state, metrics | more | {"loss/value": loss}, by_features

    def _imitate(
        self, state: Learned, batch: Transitions, advantage: jax.Array
    ) -> tuple[Learned, Metrics]:
        weight = jnp.minimum(jnp.exp(advantage / self._own.temperature), self._own.max_weight)

        def loss(actor: Any) -> jax.Array:
            policy = self.distribution(actor, batch.now)
            return -masked_mean(
                weight * policy.squashed_log_probability(batch.action), batch.weight
            )

        value, by_actor = jax.value_and_grad(loss)(state.params["actor"])
        return state.stepped(self.config.actor.optimiser, actor=by_actor), {"loss/actor": value}
