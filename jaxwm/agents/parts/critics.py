"""What off-policy learners share: settings, and the regression of Q on a bootstrapped target."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Metrics
from jaxwm.agents.parts.inputs import Transitions
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.precision import PrecisionConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.heads import Critics, Features, Network, NetworkConfig
from jaxwm.settings import Fraction, NonNegative, Period, Several, Updates


@dataclasses.dataclass(frozen=True)
class ActorConfig(NetworkConfig):
    """The `agent.actor` section."""

    # Updates between its steps.
    period: Period = 2
    # Updates at the start in which only the critics learn.
    delay: Updates = 0
    optimiser: OptimiserConfig = OptimiserConfig()

    def is_due(self, updates: jax.Array) -> Any:
        """Whether the actor steps in the update that follows `updates` others."""
        if self.period == 1 and not self.delay:
            return True
        return (updates % self.period == 0) & (updates >= self.delay)


@dataclasses.dataclass(frozen=True)
class CriticConfig(NetworkConfig):
    """The `agent.critic` section."""

    # Q functions. Targets take the least of them.
    count: Several = 2
    # The share by which target networks move towards the learned ones.
    target_rate: Fraction = 0.005
    # The same for the convolutions.
    trunk_target_rate: Fraction = 0.05
    # Updates between those moves.
    target_period: Period = 2
    optimiser: OptimiserConfig = OptimiserConfig()

    def moves_targets(self, updates: jax.Array) -> jax.Array:
        """Whether the targets move in the update that follows `updates` others."""
        return updates % self.target_period == 0


@dataclasses.dataclass(frozen=True)
class ActorCriticConfig(PrecisionConfig):
    """Settings that an agent's config inherits."""

    # The discount per decision.
    discount: Fraction = 0.99
    # Multiplies rewards for learning, and not in reports.
    reward_scale: NonNegative = 1.0
    actor: ActorConfig = ActorConfig()
    critic: CriticConfig = CriticConfig()


class ActorCritic(Protocol):
    """An off-policy learner over features, from wherever they come."""

    def init(self, state: Learned, features: Features, key: jax.Array) -> Learned:
        """Adds the networks, for features like these."""

    def decide(self, actor: Any, features: Features, key: jax.Array, explore: bool) -> jax.Array:
        """Actions, [N, A], with one key each, [N]."""

    def update(
        self, state: Learned, batch: Transitions, lagged: Features, key: jax.Array
    ) -> tuple[Learned, Metrics, Features]:
        """One update. Also returns the gradient of the critics' loss by `batch.now`.

        `lagged` is what the target critics read of the next states: `batch.then`, or the output of
        a slow copy of the encoder.
        """


class Regression(abc.ABC):
    """Fits `critic` to targets, and moves its slow copy."""

    def __init__(self, config: ActorCriticConfig, reports_gradients: bool = False) -> None:
        self._config, self._reports_gradients = config, reports_gradients

    @abc.abstractmethod
    def values(self, critic: Any, features: Features, action: jax.Array) -> jax.Array:
        """Each Q function's, [C, B]."""

    def target(self, batch: Transitions, next_value: jax.Array) -> jax.Array:
        """r + discount (1 - terminal) `next_value`, [B]."""
        future = self._config.discount * ~batch.is_terminal * next_value
        return self._config.reward_scale * batch.reward + future

    def fit(
        self,
        state: Learned,
        batch: Transitions,
        next_value: jax.Array,
        penalty: Callable[[Any, Features, jax.Array], jax.Array] | None = None,
    ) -> tuple[Learned, Metrics, Features]:
        """Steps each critic towards the `target`, and down `penalty(critic, features, values)`."""
        config, weight, target = self._config, batch.weight, self.target(batch, next_value)

        def loss(critic: Any, features: Features) -> tuple[jax.Array, Metrics]:
            values = self.values(critic, features, batch.action)
            error = masked_mean(((values - target) ** 2).sum(0), weight)
            metrics = {"loss/critic": error, "critic/value": masked_mean(values[0], weight)}
            if penalty:
                metrics["loss/penalty"] = penalty(critic, features, values)
            return error + metrics.get("loss/penalty", 0), metrics

        gradient = jax.grad(loss, (0, 1), has_aux=True)
        (by_critic, by_features), metrics = gradient(state.params["critic"], batch.now)
        if self._reports_gradients:
            metrics["critic/gradient_norm"] = optax.tree.norm(by_critic)
        state = state.stepped(config.critic.optimiser, critic=by_critic)
        rate = config.critic.target_rate * config.critic.moves_targets(state.updates)
        return state.tracked("critic", rate), metrics, by_features


class QFunctions(Regression):
    """Critics that read an action."""

    def __init__(self, config: ActorCriticConfig, reports_gradients: bool = False) -> None:
        super().__init__(config, reports_gradients)
        critics = Critics(config.critic, config.critic.count, precision=config.precision)
        self._network = Network(critics)

    def init(self, state: Learned, features: Features, action_size: int, key: jax.Array) -> Learned:
        """Adds them."""
        critic = self._network.init(key, features, jnp.zeros((len(features.vector), action_size)))
        return state.adding(self._config.critic.optimiser, critic=critic).with_targets("critic")

    def values(self, critic: Any, features: Features, action: jax.Array) -> jax.Array:
        return self._network(critic, features, action)


def continuous_size(spec: Spec, agent: str) -> int:
    """The length of an action. Discrete ones are refused."""
    if spec.action.choices:
        raise UserError(
            f"{agent} needs continuous actions, and this environment's are discrete; PPO, DQN, BC, "
            "GAIL and PlaNet take those"
        )
    return spec.action.size
