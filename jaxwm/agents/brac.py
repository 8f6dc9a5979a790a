"""Behaviour-regularised actor-critic (Wu et al. 2019), with the dual form of the KL divergence."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.parts.actor_critic import CriticUpdated
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.agents.sac import SAC, SoftConfig
from jaxwm.aliases import Params
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.heads import Critics, Features
from jaxwm.models.layers import Network
from jaxwm.settings import NonNegative, Several


@dataclasses.dataclass(frozen=True)
class DivergenceConfig:
    """The `agent.brac` section."""

    # The weight of the policy's divergence from the logged actions, in the actor's loss.
    weight: NonNegative = 0.2
    # The critics' targets also pay for the divergence from the logged actions.
    value_penalty: bool = False
    # Steps of the dual critic, which estimates the divergence, in each update.
    steps: Several = 3
    # The weight of the dual critic's slope along the action, beyond 1.
    gradient_penalty: NonNegative = 5.0
    optimiser: OptimiserConfig = OptimiserConfig(1e-4)


class UnregularisedBRAC(SAC):
    """BRAC without its divergence: SAC whose entropy bonus is the actor's alone."""

    entropy_in_target = False


class BRAC(UnregularisedBRAC):
    """The algorithm. To SAC's parameters it adds `dual`, a network that is sized like the actor."""

    def __init__(self, config: SoftConfig, brac: DivergenceConfig, action_size: int) -> None:
        super().__init__(config, action_size)
        self.brac = brac
        self.dual = Network(Critics(config.actor, config.precision))

    def init(self, state: TrainState, obs: Features, key: jax.Array) -> TrainState:
        dual_key, key = jax.random.split(key)
        dual = self.dual.init(dual_key, obs, jnp.zeros((len(obs.vector), self.action_size)))
        return super().init(state.add_params(self.brac.optimiser, dual=dual), obs, key)

    def divergence(self, dual: Params, batch: Transitions, action: jax.Array) -> jax.Array:
        """1 + log g(s, `action`) - g(s, a), [B], whose mean bounds KL(pi || logged) from below."""
        of_policy = jax.nn.softplus(self.dual(dual, batch.obs, action)[0])
        of_logged = jax.nn.softplus(self.dual(dual, batch.obs, batch.action)[0])
        return 1 + jnp.log(of_policy + 1e-8) - of_logged

    def dual_loss(
        self, dual: Params, batch: Transitions, action: jax.Array, mix: jax.Array
    ) -> jax.Array:
        """Minus that bound, plus a penalty on the slope at `mix`, [B, 1], of the way to the log."""
        between = action + mix * (batch.action - action)
        slope = jax.grad(lambda x: self.dual(dual, batch.obs, x).sum())(between)
        excess = jnp.maximum(optax.safe_norm(slope, 1e-8, axis=-1) - 1, 0)
        losses = self.brac.gradient_penalty * excess**2 - self.divergence(dual, batch, action)
        return masked_mean(losses, batch.weight)

    def update_critic(
        self, state: TrainState, batch: Transitions, next_value: jax.Array, key: jax.Array
    ) -> CriticUpdated:
        """Steps the dual critic several times, and then the critics."""
        action_key, mix_key = jax.random.split(key)
        noise = jax.random.normal(action_key, batch.action.shape)
        action = jnp.tanh(self.distribution(state.params["actor"], batch.obs).sample(noise))

        def step(state: TrainState, mix: jax.Array) -> tuple[TrainState, jax.Array]:
            dual = state.params["dual"]
            loss, grads = jax.value_and_grad(self.dual_loss)(dual, batch, action, mix)
            return state.apply_gradients(self.brac.optimiser, dual=grads), loss

        mixes = jax.random.uniform(mix_key, (self.brac.steps, len(action), 1))
        state, losses = state.scan(step, mixes)
        divergence = self.divergence(state.params["dual"], batch, action)
        if self.brac.value_penalty:
            next_value -= self.brac.weight * divergence
        state, metrics, obs_grads = super().update_critic(state, batch, next_value, key)
        more = {"loss/dual": losses[-1], "actor/divergence": masked_mean(divergence, batch.weight)}
        return state, metrics | more, obs_grads

    def action_value(self, state: TrainState, batch: Transitions, action: jax.Array) -> jax.Array:
        """Q(s, a) less the weighted divergence: [B]."""
        divergence = self.divergence(state.params["dual"], batch, action)
        return super().action_value(state, batch, action) - self.brac.weight * divergence
