"""Deep Q-learning (Mnih et al. 2015), with a target network that moves slowly."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Arrays, Loss
from jaxwm.agents.parts.actor_critic import ActorCritic, ActorCriticConfig, CriticUpdated
from jaxwm.agents.parts.model_free import OffPolicy, OffPolicyConfig
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.aliases import Array, Params, PyTree
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn.distributions import draw_each, masked
from jaxwm.nn.heads import ActorNetwork, Features
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import masked_mean
from jaxwm.settings import Fraction, Period

UNUSED_KEYS = {"agent.actor": "DQN has no actor", "agent.critic.count": "DQN has one network"}


@dataclasses.dataclass(frozen=True)
class DQNConfig(OffPolicyConfig):
    """DQN on observations."""

    # The probability of a random action in the end. It falls there from 1.
    exploration: Fraction = 0.05
    # Updates over which the probability of a random action falls.
    exploration_updates: Period = 10_000

    takes_hindsight = True
    exploring_keys = ("agent.exploration", "agent.exploration_updates")

    def build(self, spec: Spec) -> "DQNAgent":
        return DQNAgent(self, spec)

    def unused(self, spec: Spec) -> dict[str, str]:
        return super().unused(spec) | UNUSED_KEYS


class DQN(ActorCritic):
    """The algorithm. Its `critic` has an output for each action, and also serves as the actor."""

    def __init__(self, config: ActorCriticConfig, spec: Spec, epsilon: float) -> None:
        if not spec.action.choices or len(spec.action.choices.counts) > 1:
            raise UserError(f"DQN needs one discrete action, and not {spec.describe()['action']}")
        self.config = config
        self.epsilon = epsilon
        self.critic = Network(ActorNetwork(config.critic, spec.action.size, config.precision))

    def init(self, state: TrainState, obs: Features, key: jax.Array) -> TrainState:
        critic = self.critic.init(key, obs)
        return state.add_params(self.config.critic.optimiser, critic=critic).add_targets("critic")

    def decide(
        self, critic: Params, obs: Features, key: jax.Array, explore: bool, epsilon: Array = None
    ) -> jax.Array:
        """The best action, or while exploring a random one with probability `epsilon`."""
        q = masked(self.critic(critic, obs), obs.mask)
        choice = q.argmax(-1)
        if explore:
            coin, die = draw_each(jax.random.uniform, key, 2).T
            is_random = coin < (self.epsilon if epsilon is None else epsilon)
            allowed = jnp.cumsum(jnp.ones_like(q) if obs.mask is None else obs.mask > 0, -1)
            random = jnp.argmax(allowed > die[:, None] * allowed[:, -1:], -1)
            choice = jnp.where(is_random, random, choice)
        return jax.nn.one_hot(choice, q.shape[-1])

    def update(
        self, state: TrainState, batch: Transitions, target_obs: Features, key: jax.Array
    ) -> CriticUpdated:
        next_q = self.critic(state.targets["critic"], target_obs)
        best = masked(next_q, target_obs.mask).argmax(-1, keepdims=True)
        target = self.bellman_target(batch, jnp.take_along_axis(next_q, best, -1)[:, 0])
        return self.step_critic(state, self.critic_loss, batch, target)

    def critic_loss(self, critic: Params, obs: Features, batch: Transitions, y: jax.Array) -> Loss:
        """(Q(s, a) - y)^2, with y = r + discount (1 - terminal) max_a' Q'(s', a')."""
        q = jnp.sum(self.critic(critic, obs) * batch.action, -1)
        loss = masked_mean((q - y) ** 2, batch.weight)
        return loss, {"loss/critic": loss, "critic/value": masked_mean(q, batch.weight)}


class DQNAgent(OffPolicy):
    """DQN on observations, which explores less as its updates add up."""

    acting_params = ("trunk", "critic")
    learner: DQN

    def __init__(self, config: DQNConfig, spec: Spec) -> None:
        super().__init__(config, spec, DQN(config, spec, config.exploration))
        self._epsilon = optax.linear_schedule(1, config.exploration, config.exploration_updates)

    def policy(self, state: TrainState) -> PyTree:
        params, normalisers = super().policy(state)
        return params | {"updates": state.updates}, normalisers

    def decide(
        self, params: Params, obs: Features, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Arrays]:
        epsilon = self._epsilon(params["updates"])
        return self.learner.decide(params["critic"], obs, key, explore, epsilon), {}
