"""Behaviour-regularised actor-critic (Wu et al. 2019), with the dual form of the KL divergence."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Metrics
from jaxwm.agents.parts.inputs import Transitions
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.agents.sac import SoftActorCritic, SoftConfig
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.heads import Critics, Features, Network
from jaxwm.settings import NonNegative, Several


@dataclasses.dataclass(frozen=True)
class DivergenceConfig:
    """The `agent.brac` section."""

    # The weight of the policy's divergence from the logged actions, in the actor's loss.
    weight: NonNegative = 0.2
    # The critics' targets pay for it too.
    value_penalty: bool = False
    # Steps of the dual critic, which estimates it, in each update.
    steps: Several = 3
    # The weight of that critic's slope along the action, beyond 1.
    gradient_penalty: NonNegative = 5.0
    optimiser: OptimiserConfig = OptimiserConfig(1e-4)


class Unregularised(SoftActorCritic):
    """BRAC without its divergence: SAC whose entropy bonus is the actor's alone."""

    entropy_in_target = False


class Regularised(Unregularised):
    """Also owns `dual`, a network that is sized like the actor."""

    def __init__(self, config: SoftConfig, own: DivergenceConfig, action_size: int) -> None:
        super().__init__(config, action_size)
        self._own = own
        self._dual = Network(Critics(config.actor, precision=config.precision))

    def init(self, state: Learned, features: Features, key: jax.Array) -> Learned:
        dual_key, key = jax.random.split(key)
        action = jnp.zeros((len(features.vector), self._action_size))
        state = state.adding(self._own.optimiser, dual=self._dual.init(dual_key, features, action))
        return super().init(state, features, key)

    def divergence(self, dual: Any, batch: Transitions, action: jax.Array) -> jax.Array:
        """[B], whose mean bounds KL(policy || logged) from below, for the policy's `action`."""
        ours, logged = (
            jax.nn.softplus(self._dual(dual, batch.now, x)[0]) for x in (action, batch.action)
        )
        return 1 + jnp.log(ours + 1e-8) - logged

    def dual_loss(
        self, dual: Any, batch: Transitions, action: jax.Array, mix: jax.Array
    ) -> jax.Array:
        """Tightens the bound, with the slope measured at `mix`, [B, 1], of the way to the log."""
        between = action + mix * (batch.action - action)
        slope = jax.grad(lambda x: self._dual(dual, batch.now, x).sum())(between)
        excess = jnp.maximum(optax.safe_norm(slope, 1e-8, axis=-1) - 1, 0)
        losses = self._own.gradient_penalty * excess**2 - self.divergence(dual, batch, action)
        return masked_mean(losses, batch.weight)

    def _fit_critics(
        self, state: Learned, batch: Transitions, next_value: jax.Array, key: jax.Array
    ) -> tuple[Learned, Metrics, Features]:
        own, (action_key, mix_key) = self._own, jax.random.split(key)
        noise = jax.random.normal(action_key, batch.action.shape)
        action = jnp.tanh(self.distribution(state.params["actor"], batch.now).sample(noise))

        def step(state: Learned, mix: jax.Array) -> tuple[Learned, jax.Array]:
            gradient = jax.value_and_grad(self.dual_loss)
            loss, by_dual = gradient(state.params["dual"], batch, action, mix)
            return state.stepped(own.optimiser, dual=by_dual), loss

        state, losses = state.scan(step, jax.random.uniform(mix_key, (own.steps, len(action), 1)))
        divergence = self.divergence(state.params["dual"], batch, action)
        if own.value_penalty:
            next_value -= own.weight * divergence
        state, metrics, by_features = self._q.fit(state, batch, next_value)
        more = {"loss/dual": losses[-1], "actor/divergence": masked_mean(divergence, batch.weight)}
        return state, metrics | more, by_features

    def _worth(self, state: Learned, batch: Transitions, action: jax.Array) -> jax.Array:
        divergence = self.divergence(state.params["dual"], batch, action)
        return super()._worth(state, batch, action) - self._own.weight * divergence
