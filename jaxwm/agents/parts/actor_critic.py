"""The settings and the interface that off-policy algorithms share."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated

import jax
import optax

from jaxwm.agents.base import Loss, Metrics, PrecisionConfig
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState
from jaxwm.aliases import Params
from jaxwm.nn.heads import Features, NetworkConfig
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import masked_mean
from jaxwm.settings import FOR_IMAGES, Fraction, NonNegative, Period, Several, Updates

# The new state, metrics, and the gradient of the critics' loss by `batch.obs`, for an encoder.
CriticUpdated = tuple[TrainState, Metrics, Features]


@dataclasses.dataclass(frozen=True)
class ActorConfig(NetworkConfig):
    """The `agent.actor` section."""

    # Updates between the actor's steps.
    period: Period = 2
    # Updates at the start in which only the critics learn.
    delay: Updates = 0
    optimiser: OptimiserConfig = OptimiserConfig()

    def is_due(self, updates: jax.Array) -> jax.Array | bool:
        """Whether the actor steps in the update that follows `updates` others."""
        if self.period == 1 and not self.delay:
            return True
        return (updates % self.period == 0) & (updates >= self.delay)


@dataclasses.dataclass(frozen=True)
class CriticConfig(NetworkConfig):
    """The `agent.critic` section."""

    # The number of Q functions. Targets take the least of them.
    count: Several = 2
    # The share by which target networks move towards the learned ones.
    target_rate: Fraction = 0.005
    # The share by which the target convolutions move towards the learned ones.
    trunk_target_rate: Annotated[Fraction, FOR_IMAGES] = 0.05
    # Updates between moves of the target networks.
    target_period: Period = 2
    optimiser: OptimiserConfig = OptimiserConfig()

    def moves_targets(self, updates: jax.Array) -> jax.Array:
        """Whether the targets move in the update that follows `updates` others."""
        return updates % self.target_period == 0


@dataclasses.dataclass(frozen=True)
class ActorCriticConfig(PrecisionConfig):
    """The settings of an `ActorCritic`, which an agent's config inherits."""

    # The discount per decision.
    discount: Fraction = 0.99
    # Multiplies rewards for learning, and not in reports.
    reward_scale: NonNegative = 1.0
    actor: ActorConfig = ActorConfig()
    critic: CriticConfig = CriticConfig()


class ActorCritic(abc.ABC):
    """An off-policy algorithm over features: of observations, latent states or imagined steps."""

    config: ActorCriticConfig
    critic: Network
    reports_gradients = False

    @abc.abstractmethod
    def init(self, state: TrainState, obs: Features, key: jax.Array) -> TrainState:
        """Adds the networks, for features like `obs`."""

    @abc.abstractmethod
    def decide(self, actor: Params, obs: Features, key: jax.Array, explore: bool) -> jax.Array:
        """Actions, [N, A], with one key each, [N]."""

    @abc.abstractmethod
    def update(
        self, state: TrainState, batch: Transitions, target_obs: Features, key: jax.Array
    ) -> CriticUpdated:
        """One update. `target_obs` is `batch.next_obs`, or what a target encoder makes of it."""

    def bellman_target(self, batch: Transitions, next_value: jax.Array) -> jax.Array:
        """y = r + discount (1 - terminal) V(s'): [B]."""
        future = self.config.discount * ~batch.is_terminal * next_value
        return self.config.reward_scale * batch.reward + future

    def critic_loss(self, critic: Params, obs: Features, batch: Transitions, y: jax.Array) -> Loss:
        """sum_i (Q_i(s, a) - y)^2."""
        q = self.critic(critic, obs, batch.action)
        loss = masked_mean(((q - y) ** 2).sum(0), batch.weight)
        return loss, {"loss/critic": loss, "critic/value": masked_mean(q[0], batch.weight)}

    def step_critic(
        self, state: TrainState, loss: Callable[..., Loss], batch: Transitions, target: jax.Array
    ) -> CriticUpdated:
        """Steps the critics down `loss(critic, obs, batch, target)`, and moves their targets."""
        config = self.config.critic
        grad = jax.grad(loss, (0, 1), has_aux=True)
        (grads, obs_grads), metrics = grad(state.params["critic"], batch.obs, batch, target)
        if self.reports_gradients:
            metrics["critic/gradient_norm"] = optax.tree.norm(grads)
        state = state.apply_gradients(config.optimiser, critic=grads)
        rate = config.target_rate * config.moves_targets(state.updates)
        return state.update_target("critic", rate), metrics, obs_grads
