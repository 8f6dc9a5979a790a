"""An actor and a critic that learn from rollouts in a world model. Arrays have time first."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxwm.agents.base import Arrays
from jaxwm.agents.dreamer.model import DreamerModel
from jaxwm.agents.dreamer.networks import RMSNetwork
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.aliases import Array, Params, PyTree
from jaxwm.backend.control_flow import unrolled_scan
from jaxwm.nn.distributions import Categoricals, Gaussian
from jaxwm.nn.layers import Network, Precision
from jaxwm.nn.losses import lambda_returns, masked_mean
from jaxwm.nn.rssm import Latent
from jaxwm.settings import Fraction, Needs, NonNegative, Range, Several

_PERCENTILES = (5.0, 95.0)
_IF_CONTINUOUS = Needs("spec.action.low", "the actions are discrete")
_IF_DISCRETE = Needs("spec.action.choices", "the actions are continuous")


@dataclasses.dataclass(frozen=True)
class BehaviourConfig:
    """How the actor and the critic learn. The defaults are the paper's."""

    # Decisions in each imagined rollout.
    horizon: Several = 15
    # The λ of the returns: 0 trusts the critic after one step, and 1 only at the horizon.
    return_lambda: Fraction = 0.95
    # The actor follows the returns' gradient through the model, as in DreamerV2. That is far less
    # noisy than REINFORCE in a small batch.
    through_model: Annotated[bool, _IF_CONTINUOUS] = False
    # The weight of the actor's entropy, beside advantages divided by the range of the returns.
    entropy: NonNegative = 3e-4
    # The least standard deviation of a continuous action. The largest is 1.
    min_std: Annotated[float, Range(1e-6, 1), _IF_CONTINUOUS] = 0.1
    # The uniform share in the distribution of a discrete action.
    uniform: Annotated[Fraction, _IF_DISCRETE] = 0.01
    # The share by which the slow critic moves towards the critic in each update.
    target_rate: Fraction = 0.02
    # The share by which the running range moves towards that of a batch's returns.
    range_rate: Fraction = 0.01


class Imagination(NamedTuple):
    """H imagined steps from each of N states. Gradients reach only the actor, if anything."""

    features: jax.Array  # [H, N, F], of the states in which the actions were chosen.
    actions: jax.Array  # [H, N, A], before they are clipped.
    last_features: jax.Array  # [N, F].
    policy: Gaussian | Categoricals  # [H, N, A], from which the actions were drawn.

    def at_each_state(self, head: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """`head(features)`, [H + 1, N]. Joining the features first would copy them all."""
        return jnp.concatenate([head(self.features), head(self.last_features)[None]])


class ActorCriticLoss(NamedTuple):
    """What a rollout teaches."""

    losses: Arrays
    metrics: Arrays
    returns: jax.Array  # [N], from the rollout's first states.
    return_range: jax.Array  # [2], the new running percentiles.


class Behaviour:
    """A state holds its networks as `actor` and `critic`, and under the latter the return range."""

    def __init__(
        self, config: BehaviourConfig, model: DreamerModel, precision: Precision, prefix: str = ""
    ) -> None:
        self.config = config
        self.actor = f"{prefix}actor"
        self.critic = f"{prefix}critic"
        self._model = model
        self._action = action = model.spec.action
        self._through_model = config.through_model and not action.choices
        hidden = model.config.deep_layers
        outputs = action.size if action.choices else 2 * action.size
        self._actor = Network(RMSNetwork(hidden, outputs, precision, output_scale=0.01))
        self._critic = Network(RMSNetwork(hidden, model.bins.count, precision, output_scale=0))

    def init(self, key: jax.Array) -> dict[str, Params]:
        """Fresh parameters."""
        actor_key, critic_key = jax.random.split(key)
        features = self._model.rssm.initial(1).features
        return {
            self.actor: self._actor.init(actor_key, features),
            self.critic: self._critic.init(critic_key, features),
        }

    def start_tracking(self, state: TrainState) -> TrainState:
        """Adds the slow critic and the return range."""
        return state.add_targets(self.critic).with_entries(findings={self.critic: jnp.zeros(2)})

    def track(self, state: TrainState, actor_critic: ActorCriticLoss) -> TrainState:
        """Moves those two, after an optimiser's step."""
        state = state.with_entries(findings={self.critic: actor_critic.return_range})
        return state.update_target(self.critic, self.config.target_rate)

    def policy(
        self, params: Params, features: jax.Array, mask: Array = None
    ) -> Gaussian | Categoricals:
        """The distribution of the action, [..., A], in `features`, [..., F].

        In a task with a mask, it heeds the given one, [..., A], or else the one that is predicted.
        """
        output = self._actor(params[self.actor], features)
        if self._action.choices:
            counts = self._action.choices.counts
            mask = self._model.mask.predict(params, features) if mask is None else mask
            return Categoricals.from_logits(output, counts, self.config.uniform, mask)
        mean, spread = jnp.split(output, 2, -1)
        least = self.config.min_std
        return Gaussian(jnp.tanh(mean), least + (1 - least) * jax.nn.sigmoid(spread + 2))

    def action_noise(self, key: jax.Array, *batch: int) -> jax.Array:
        """What the policy takes to sample, [*batch, A]."""
        draw = jax.random.gumbel if self._action.choices else jax.random.normal
        return draw(key, (*batch, self._action.size))

    def rollout_noise(self, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """For `count` rollouts: that of the actions, [H, N, A], and of the states, [H, N, S]."""

        def of_step(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            action_key, state_key = jax.random.split(key)
            return self.action_noise(action_key, count), self._model.noise(state_key, count)

        return jax.vmap(of_step)(jax.random.split(key, self.config.horizon))

    def imagine(self, params: Params, start: Latent, noise: PyTree) -> Imagination:
        """Follows the actor from `start`, [N, ...]."""
        rssm, start = stop_gradient((params["rssm"], start))
        params = params if self._through_model else stop_gradient(params)

        def step(latent: Latent, noise: PyTree) -> tuple[Latent, PyTree]:
            action_noise, state_noise = noise
            features = latent.features
            policy = self.policy(params, stop_gradient(features))
            action = policy.sample(action_noise)
            latent, _ = self._model.rssm.imagine(rssm, latent, action, state_noise)
            return latent, (features, action, policy)

        last, (features, actions, policy) = unrolled_scan(step, start, noise)
        return Imagination(features, actions, last.features, policy)

    def actor_critic(
        self,
        params: Params,
        state: TrainState,
        rollout: Imagination,
        rewards: jax.Array,
        valid: jax.Array,
    ) -> ActorCriticLoss:
        """The losses for `rewards`, [H, N], of the rollouts that `valid`, [N], marks."""
        config = self.config
        chex.assert_shape(rewards, rollout.actions.shape[:2])
        model, features = self._model, stop_gradient(rollout.features)
        critic = functools.partial(self._critic, stop_gradient(params[self.critic]))
        values = rollout.at_each_state(lambda x: model.bins.decode(critic(x)))
        logits = rollout.at_each_state(functools.partial(model.discount_logit, state.params))
        discounts = stop_gradient(jax.nn.sigmoid(logits))
        differentiable = lambda_returns(rewards, discounts[1:], values[1:], config.return_lambda)
        returns, values = stop_gradient((differentiable, values))

        valid = jnp.broadcast_to(valid, returns.shape)
        seen = jnp.nanpercentile(jnp.where(valid, returns, jnp.nan), jnp.array(_PERCENTILES))
        return_range = state.findings[self.critic]
        return_range += config.range_rate * (seen - return_range)
        scale = jnp.maximum(return_range[1] - return_range[0], 1)

        if self._through_model:
            policy, gain = rollout.policy, differentiable - values[:-1]
        else:
            policy = self.policy(params, features)  # The rollout's own has no gradient.
            gain = policy.log_probability(rollout.actions) * (returns - values[:-1])
        entropy = policy.entropy()
        objective = gain / scale + config.entropy * entropy
        # The first discount counts too: a rollout may start from a terminal state.
        weights = jnp.cumprod(discounts[:-1], 0)
        errors = self.critic_error(params, state, features, returns)
        losses = {
            self.actor: masked_mean(-weights * objective, valid),
            self.critic: masked_mean(weights * errors, valid),
        }
        metrics = {
            f"{self.actor}/entropy": masked_mean(entropy, valid),
            f"{self.actor}/return_scale": scale,
            f"{self.critic}/value": masked_mean(values[:-1], valid),
            f"{self.critic}/imagined_reward": masked_mean(rewards, valid),
        }
        return ActorCriticLoss(losses, metrics, returns[0], return_range)

    def critic_error(
        self, params: Params, state: TrainState, features: jax.Array, returns: jax.Array
    ) -> jax.Array:
        """The critic's loss, [...], at `features`, [..., F], for given `returns`, [...].

        It is drawn as much towards the slow critic, which steadies it.
        """
        bins = self._model.bins
        slow = bins.decode(self._critic(state.targets[self.critic], stop_gradient(features)))
        predicted = jax.nn.log_softmax(self._critic(params[self.critic], features))
        return -jnp.sum((bins.encode(returns) + bins.encode(slow)) * predicted, -1)
