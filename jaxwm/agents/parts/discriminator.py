"""The discriminator of GAIL and DAC, which tells an expert's steps from the policy's."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax.nn import sigmoid, softplus

from jaxwm.agents.base import Loss, Metrics
from jaxwm.agents.parts.model_free import Inputs
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import Normalisers, OptimiserConfig, TrainState, Updated
from jaxwm.aliases import Array, Params, PyTree
from jaxwm.nn.heads import Features, Join, NetworkConfig, Scalar
from jaxwm.nn.layers import Activation, Network
from jaxwm.nn.losses import masked_mean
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
    # The discriminator judges actions as well as observations.
    sees_actions: bool = True
    # The weight of the gradient penalty.
    gradient_penalty: NonNegative = 10.0
    # The weight of a bonus for the entropy of D.
    entropy_weight: NonNegative = 0.0
    # The discriminator's gradient steps in each update of the agent.
    steps: Several = 1
    # Expert steps in each batch of the discriminator, and as many of the policy's.
    batch_size: Batch = 128
    optimiser: OptimiserConfig = OptimiserConfig(1e-4, decay="halving")


class Discriminator:
    """D(s, a), on raw features. Its parameters, `discriminator`, include its own convolutions."""

    def __init__(self, config: DiscriminatorConfig, inputs: Inputs) -> None:
        self.config = config
        self._inputs = inputs
        self._join = Network(Join(inputs.precision))
        self._logit = Network(Scalar(config, inputs.precision))

    def init(self, state: TrainState, absorbing: Array, key: jax.Array) -> TrainState:
        """Adds its parameters, for features whose flag is like `absorbing`, [1] or None."""
        trunk_key, join_key, head_key = jax.random.split(key, 3)
        trunk, obs = self._inputs.init_trunk(trunk_key)
        obs = obs._replace(absorbing=absorbing)
        action = self._seen(jnp.zeros((1, self._inputs.spec.action.size)))
        join = self._join.init(join_key, obs, action)
        head = self._logit.init(head_key, self._join(join, obs, action))
        params = {"trunk": trunk, "join": join, "head": head}
        return state.add_params(self.config.optimiser, discriminator=params)

    def reward(
        self, params: Params, normalisers: Normalisers, raw: Features, action: jax.Array
    ) -> jax.Array:
        """The imitation reward, [B], under all the agent's `params`."""
        own = params["discriminator"]
        obs = self._inputs.encode(own["trunk"], normalisers, raw)
        logit = self._logit(own["head"], self._join(own["join"], obs, self._seen(action)))
        return REWARDS[self.config.reward](logit)

    def mix(self, imitation: jax.Array, steps: Transitions) -> tuple[jax.Array, Metrics]:
        """The reward to learn from, [B], and the mean of each kind."""
        share = self.config.environment_weight
        mixed = (1 - share) * imitation + share * steps.reward if share else imitation
        rewards = {"environment": steps.reward, "imitation": imitation, "mixed": mixed}
        return mixed, {f"reward/{k}": masked_mean(x, steps.weight) for k, x in rewards.items()}

    def update(
        self, state: TrainState, expert: Transitions, policy: Transitions, key: jax.Array
    ) -> Updated:
        """Takes `steps` gradient steps. Each batch holds `steps * batch_size` transitions."""
        count = self.config.steps
        size = self.config.batch_size

        def step(state: TrainState, inputs: PyTree) -> Updated:
            params = state.params["discriminator"]
            grads, metrics = jax.grad(self.loss, has_aux=True)(params, state.normalisers, *inputs)
            return state.apply_gradients(self.config.optimiser, discriminator=grads), metrics

        batches = jax.tree.map(
            lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), (expert, policy)
        )
        state, metrics = jax.lax.scan(step, state, (batches, jax.random.split(key, count)))
        return state, jax.tree.map(jnp.mean, metrics)

    def loss(
        self, params: Params, normalisers: Normalisers, batches: list[Transitions], key: jax.Array
    ) -> Loss:
        """-log D(expert) - log(1 - D(policy)), and the penalty of Gulrajani et al. 2017."""
        config = self.config
        expert, policy = batches
        expert_key, policy_key, mix_key = jax.random.split(key, 3)

        def joined(steps: Transitions, key: jax.Array) -> jax.Array:
            obs = self._inputs.encode(params["trunk"], normalisers, steps.obs, key)
            return self._join(params["join"], obs, self._seen(steps.action))

        x_expert = joined(expert, expert_key)
        x_policy = joined(policy, policy_key)
        logits = self._logit(params["head"], jnp.concatenate([x_expert, x_policy]))
        f_expert, f_policy = jnp.split(logits, 2)
        loss = masked_mean(softplus(-f_expert), expert.weight)
        loss += masked_mean(softplus(f_policy), policy.weight)
        weight = jnp.concatenate([expert.weight, policy.weight])
        metrics = {
            "loss/discriminator": loss,
            "discriminator/expert": masked_mean(sigmoid(f_expert), expert.weight),
            "discriminator/policy": masked_mean(sigmoid(f_policy), policy.weight),
        }
        entropy = masked_mean(softplus(logits) - sigmoid(logits) * logits, weight)
        if config.gradient_penalty:
            share = jax.random.uniform(mix_key, (len(x_expert), 1))
            between = share * x_policy + (1 - share) * x_expert
            slope = jax.grad(lambda x: self._logit(params["head"], x).sum())(between)
            # The norm has no derivative at zero.
            excess = (jnp.sqrt((slope**2).sum(-1) + 1e-12) - 1) ** 2
            penalty = config.gradient_penalty * masked_mean(excess, expert.weight * policy.weight)
            metrics["loss/gradient_penalty"] = penalty
            loss += penalty
        return loss - config.entropy_weight * entropy, metrics | {"discriminator/entropy": entropy}

    def _seen(self, action: jax.Array) -> jax.Array:
        return action if self.config.sees_actions else action[:, :0]
