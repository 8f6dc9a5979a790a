"""Tells an expert's steps from the policy's, and pays the policy for being mistaken."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.nn import sigmoid, softplus

from jaxwm.agents.base import Metrics
from jaxwm.agents.parts.inputs import Inputs, Transitions
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.heads import Features, Join, Network, NetworkConfig, Scalar
from jaxwm.models.layers import Activation
from jaxwm.settings import Batch, Fraction, NonNegative, Several

# Of the logit, with D = sigmoid(logit) the probability of "expert".
REWARDS = {
    "positive": softplus,  # -log(1 - D)
    "logit": lambda logit: logit,  # log D - log(1 - D)
    "negative": lambda logit: -softplus(-logit),  # log D
}


@dataclasses.dataclass(frozen=True)
class DiscriminatorConfig(NetworkConfig):
    """The `agent.discriminator` section."""

    # The activation of each hidden layer.
    activation: Activation = "tanh"
    # The reward: -log(1 - D), which pays for staying alive; the logit; or log D, which pays for
    # ending early.
    reward: Literal["positive", "logit", "negative"] = "positive"
    # The share of the environment's own reward in what the agent learns from.
    environment_weight: Fraction = 0.0
    # Judges actions as well as observations.
    sees_actions: bool = True
    # The weight of the gradient penalty.
    gradient_penalty: NonNegative = 10.0
    # The weight of a bonus for the entropy of D.
    entropy_weight: NonNegative = 0.0
    # Its gradient steps in each update of the agent.
    steps: Several = 1
    # Expert steps in each of those, and as many of the policy's.
    batch_size: Batch = 128
    optimiser: OptimiserConfig = OptimiserConfig(1e-4, decay="halving")


class Discriminator:
    """Owns the name `discriminator`, and convolutions of its own. It takes raw features."""

    def __init__(self, config: DiscriminatorConfig, inputs: Inputs) -> None:
        self.config, self._inputs = config, inputs
        self._join = Network(Join(inputs.precision))
        self._logit = Network(Scalar(config, precision=inputs.precision))

    def init(self, state: Learned, action: jax.Array, absorbing: Any, key: jax.Array) -> Learned:
        """Adds its parameters, for an `action`, [1, A], and a flag, [1] or None, like these."""
        keys = jax.random.split(key, 3)
        trunk, features = self._inputs.init_trunk(keys[0])
        example = features._replace(absorbing=absorbing), self._seen(action)
        join = self._join.init(keys[1], *example)
        head = self._logit.init(keys[2], self._join(join, *example))
        params = {"trunk": trunk, "join": join, "head": head}
        return state.adding(self.config.optimiser, discriminator=params)

    def reward(self, params: Any, normalisers: Any, raw: Features, action: jax.Array) -> jax.Array:
        """The imitation reward, [B]."""
        logit = self._logit(params["head"], self._input(params, normalisers, raw, action, None))
        return REWARDS[self.config.reward](logit)

    def mix(self, imitation: jax.Array, steps: Transitions) -> tuple[jax.Array, Metrics]:
        """The reward to learn from, [B], and the mean of each kind."""
        share = self.config.environment_weight
        mixed = (1 - share) * imitation + share * steps.reward if share else imitation
        rewards = {"environment": steps.reward, "imitation": imitation, "mixed": mixed}
        return mixed, {f"reward/{k}": masked_mean(x, steps.weight) for k, x in rewards.items()}

    def update(
        self, state: Learned, expert: Transitions, policy: Transitions, key: jax.Array
    ) -> tuple[Learned, Metrics]:
        """Takes `steps` gradient steps. Each batch holds `steps * batch_size` transitions."""
        count, size = self.config.steps, self.config.batch_size

        def step(state: Learned, inputs: Any) -> tuple[Learned, Metrics]:
            params = state.params["discriminator"]
            gradient, metrics = jax.grad(self.loss, has_aux=True)(
                params, state.normalisers, *inputs
            )
            return state.stepped(self.config.optimiser, discriminator=gradient), metrics

        batches = jax.tree.map(
            lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), (expert, policy)
        )
        state, metrics = jax.lax.scan(step, state, (*batches, jax.random.split(key, count)))
        return state, jax.tree.map(jnp.mean, metrics)

    def loss(
        self, params: Any, normalisers: Any, expert: Transitions, policy: Transitions, key: Any
    ) -> tuple[jax.Array, Metrics]:
        """Cross-entropy, and the penalty of Gulrajani et al. 2017 on the whole input."""
        config, keys = self.config, jax.random.split(key, 3)
        x_expert = self._input(params, normalisers, expert.now, expert.action, keys[0])
        x_policy = self._input(params, normalisers, policy.now, policy.action, keys[1])
        logits = self._logit(params["head"], jnp.concatenate([x_expert, x_policy]))
        f_expert, f_policy = jnp.split(logits, 2)

        metrics = {
            "loss/discriminator": masked_mean(softplus(-f_expert), expert.weight)
            + masked_mean(softplus(f_policy), policy.weight),
            "discriminator/expert": masked_mean(sigmoid(f_expert), expert.weight),
            "discriminator/policy": masked_mean(sigmoid(f_policy), policy.weight),
            "discriminator/entropy": masked_mean(
                softplus(logits) - sigmoid(logits) * logits,
                jnp.concatenate([expert.weight, policy.weight]),
            ),
        }
        if config.gradient_penalty:
            share = jax.random.uniform(keys[2], (len(x_expert), 1))
            between = share * x_policy + (1 - share) * x_expert
            slope = jax.grad(lambda x: self._logit(params["head"], x).sum())(between)
            # The norm has no derivative at zero.
            excess = (jnp.sqrt((slope**2).sum(-1) + 1e-12) - 1) ** 2
            penalty = masked_mean(excess, expert.weight * policy.weight)
            metrics["loss/gradient_penalty"] = config.gradient_penalty * penalty
        bonus = config.entropy_weight * metrics["discriminator/entropy"]
        total = metrics["loss/discriminator"] + metrics.get("loss/gradient_penalty", 0) - bonus
        return total, metrics

    def _input(
        self, params: Any, normalisers: Any, raw: Features, action: jax.Array, key: Any
    ) -> jax.Array:
        features = self._inputs.encode(params["trunk"], normalisers, raw, key)
        return self._join(params["join"], features, self._seen(action))

    def _seen(self, action: jax.Array) -> jax.Array:
        return action if self.config.sees_actions else action[:, :0]
