"""Conservative Q-learning (Kumar et al. 2020): SAC whose critics distrust unlogged actions."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Metrics
from jaxwm.agents.parts.critics import continuous_size
from jaxwm.agents.parts.inputs import Transitions
from jaxwm.agents.parts.off_policy import OffPolicy, OffPolicyConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.agents.sac import SoftActorCritic, SoftConfig
from jaxwm.envs.spec import Spec
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.heads import Features
from jaxwm.settings import Batch, NonNegative


@dataclasses.dataclass(frozen=True)
class ConservatismConfig:
    """The `agent.cql` section."""

    # The penalty's weight beside each critic's squared error.
    weight: NonNegative = 2.0
    # Uniform actions at which it is estimated, and as many of the policy's.
    samples: Batch = 10


@dataclasses.dataclass(frozen=True)
class CQLConfig(SoftConfig, OffPolicyConfig):
    """CQL on observations."""

    cql: ConservatismConfig = ConservatismConfig()

    def build(self, spec: Spec) -> OffPolicy:
        return OffPolicy(self, spec, Conservative(self, self.cql, continuous_size(spec, "CQL")))


class Conservative(SoftActorCritic):
    """Each critic also lowers the soft maximum of Q over actions, and raises the logged one's."""

    def __init__(self, config: SoftConfig, own: ConservatismConfig, action_size: int) -> None:
        super().__init__(config, action_size)
        self._own = own

    def _fit_critics(
        self, state: Learned, batch: Transitions, next_value: jax.Array, key: jax.Array
    ) -> tuple[Learned, Metrics, Features]:
        uniform_key, policy_key = jax.random.split(key)
        shape = (self._own.samples, *batch.action.shape)
        policy = self.distribution(state.params["actor"], batch.now)
        sampled, log_density = jax.vmap(policy.squashed_sample)(
            jax.random.normal(policy_key, shape)
        )
        actions = jnp.vstack([jax.random.uniform(uniform_key, shape, minval=-1), sampled])
        log_density = jnp.vstack([jnp.full(shape[:2], -shape[2] * math.log(2)), log_density])

        def penalty(critic: Any, features: Features, logged: jax.Array) -> jax.Array:
            values = jax.vmap(lambda action: self._q.values(critic, features, action))(actions)
            gaps = conservative_gap(values, log_density, logged).sum(0)
            return self._own.weight * masked_mean(gaps, batch.weight)

        return self._q.fit(state, batch, next_value, penalty)


def conservative_gap(values: jax.Array, log_density: jax.Array, logged: jax.Array) -> jax.Array:
    """log of the integral of exp Q, by importance sampling, less the `logged` Q, [C, B].

    `values`, [N, C, B], are each critic's at N actions that were drawn with `log_density`, [N, B].
    """
    return jax.nn.logsumexp(values - log_density[:, None], 0) - math.log(len(values)) - logged
