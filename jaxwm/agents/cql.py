"""Conservative Q-learning (Kumar et al. 2020): SAC whose critics distrust unlogged actions."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Loss, continuous_size
from jaxwm.agents.parts.actor_critic import CriticUpdated
from jaxwm.agents.parts.model_free import OffPolicy, OffPolicyConfig
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.agents.sac import SAC, SoftConfig
from jaxwm.aliases import Params
from jaxwm.envs.spec import Spec
from jaxwm.nn.heads import Features
from jaxwm.nn.losses import masked_mean
from jaxwm.settings import Batch, NonNegative


@dataclasses.dataclass(frozen=True)
class ConservatismConfig:
    """The `agent.cql` section."""

    # The conservative penalty's weight beside each critic's squared error.
    weight: NonNegative = 2.0
    # Uniform actions at which the penalty is estimated, and as many of the policy's.
    samples: Batch = 10


@dataclasses.dataclass(frozen=True)
class CQLConfig(SoftConfig, OffPolicyConfig):
    """CQL on observations."""

    cql: ConservatismConfig = ConservatismConfig()

    def build(self, spec: Spec) -> OffPolicy:
        return OffPolicy(self, spec, CQL(self, self.cql, continuous_size(spec, "CQL")))


class CQL(SAC):
    """The algorithm: SAC with another loss for its critics."""

    def __init__(self, config: SoftConfig, cql: ConservatismConfig, action_size: int) -> None:
        super().__init__(config, action_size)
        self.cql = cql

    def update_critic(
        self, state: TrainState, batch: Transitions, next_value: jax.Array, key: jax.Array
    ) -> CriticUpdated:
        uniform_key, policy_key = jax.random.split(key)
        shape = (self.cql.samples, *batch.action.shape)
        policy = self.distribution(state.params["actor"], batch.obs)
        sampled, log_prob = jax.vmap(policy.squashed_sample)(jax.random.normal(policy_key, shape))
        actions = jnp.vstack([jax.random.uniform(uniform_key, shape, minval=-1), sampled])
        log_density = jnp.vstack([jnp.full(shape[:2], -self.action_size * math.log(2)), log_prob])

        def critic_loss(critic: Params, obs: Features, batch: Transitions, y: jax.Array) -> Loss:
            """sum_i (Q_i(s, a) - y)^2 + weight (log integral exp Q_i(s, .) - Q_i(s, a))."""
            q = self.critic(critic, obs, batch.action)
            error = masked_mean(((q - y) ** 2).sum(0), batch.weight)
            sampled_q = jax.vmap(lambda action: self.critic(critic, obs, action))(actions)
            gap = conservative_gap(sampled_q, log_density, q).sum(0)
            penalty = self.cql.weight * masked_mean(gap, batch.weight)
            metrics = {"loss/critic": error, "critic/value": masked_mean(q[0], batch.weight)}
            return error + penalty, metrics | {"loss/penalty": penalty}

        return self.step_critic(state, critic_loss, batch, self.bellman_target(batch, next_value))


def conservative_gap(values: jax.Array, log_density: jax.Array, logged: jax.Array) -> jax.Array:
    """log of the integral of exp Q, by importance sampling, less the `logged` Q, [C, B].

    `values`, [N, C, B], are each critic's at N actions that were drawn with `log_density`, [N, B].
    """
    return jax.nn.logsumexp(values - log_density[:, None], 0) - math.log(len(values)) - logged
