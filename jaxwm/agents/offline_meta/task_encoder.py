"""The task encoder of offline meta-RL, its three objectives, and the relabelling of contexts."""

import dataclasses
from typing import Annotated, Literal, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState, Updated
from jaxwm.aliases import Array, Params
from jaxwm.nn import layers
from jaxwm.nn.layers import MLP, Dense, Network, Precision, Style
from jaxwm.nn.losses import masked_mean, metric_loss
from jaxwm.settings import Fraction, Layers, Needs, NonNegative, Period, Several, Width

_VARIANCE_RANGE = (0.1, 10.0)


class Context(NamedTuple):
    """T steps of each of B tasks."""

    obs: jax.Array  # [B, T, S].
    action: jax.Array  # [B, T, A].
    reward: jax.Array  # [B, T, 1].
    next_obs: jax.Array  # [B, T, S].
    is_terminal: jax.Array  # [B, T, 1].
    valid: jax.Array  # [B, T] bool: false for padding, wherever it lies.


class PooledEncoder(nn.Module):
    """The mean of each step's code, [B, size], in (-1, 1). The order of steps does not matter."""

    hidden: int
    size: int
    is_stochastic: bool
    precision: Precision = "float32"

    @nn.compact
    def __call__(self, context: Context, noise: jax.Array) -> jax.Array:
        """`noise`, [B, T, size], is standard normal, or zero."""
        steps = jnp.concatenate(context[:-1], -1)
        body = MLP((self.hidden,), self.hidden, Style(precision=self.precision), name="body")
        hidden = nn.relu(body(steps))
        # Observations are not normalised, and a usual last layer would start with the tanh flat.
        codes = Dense(self.size, nn.initializers.normal(2e-3), name="codes")(hidden)
        chex.assert_equal_shape([codes, noise])
        if self.is_stochastic:
            log_variance = self.param("log_variance", nn.initializers.zeros, (self.size,))
            codes += jnp.sqrt(jnp.clip(jnp.exp(log_variance), *_VARIANCE_RANGE)) * noise
        valid = context.valid[..., None]
        return jnp.sum(valid * jnp.tanh(codes), 1) / jnp.maximum(valid.sum(1), 1)


class RecurrentEncoder(nn.Module):
    """A GRU's summary, [B, size], after it has read the episodes back to back."""

    hidden: int
    size: int
    input_size: int

    @nn.compact
    def __call__(self, context: Context, noise: jax.Array) -> jax.Array:
        """Ignores `noise`, which only the pooled encoder adds."""
        inputs = {"now": context.obs, "action": context.action, "reward": context.reward}
        parts = [nn.relu(Dense(self.input_size, name=name)(x)) for name, x in inputs.items()]

        def step(cell: nn.GRUCell, memory: jax.Array, x: jax.Array, valid: jax.Array) -> tuple:
            return jnp.where(valid[:, None], cell(memory, x)[0], memory), None

        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False}, in_axes=1)
        cell = nn.GRUCell(self.hidden, name="cell")
        start = jnp.zeros((len(noise), self.hidden))
        memory, _ = scan(cell, start, jnp.concatenate(parts, -1), context.valid)
        return Dense(self.size, name="out")(memory)


@dataclasses.dataclass(frozen=True)
class TaskEncoderConfig:
    """The `agent.encoder` section."""

    # The task encoder. `stochastic` adds noise to each step's code; `recurrent` reads in order.
    kind: Literal["deterministic", "stochastic", "recurrent"] = "stochastic"
    # Episodes in a context.
    episodes: Several = 1
    # Size of the task embedding.
    size: Width = 5
    # Width of the encoder's hidden layers, and of the decoder's or the classifier's.
    hidden: Width = 64
    # Size to which the recurrent encoder takes each of the state, the action and the reward.
    input_size: Annotated[Width, Needs("kind", one_of=("recurrent",))] = 5
    # The stochastic encoder keeps its noise when it embeds a context for acting.
    noisy_acting: Annotated[bool, Needs("kind", one_of=("stochastic",))] = False
    # What trains the encoder: predicting states and rewards, separating tasks, or naming them.
    objective: Literal["reconstruction", "metric", "classifier"] = "reconstruction"
    # Members of each of the decoder's two ensembles.
    members: Annotated[Several, Needs("objective", one_of=("reconstruction",))] = 1
    # The number of training tasks, for the classifier and for relabelling.
    classes: Annotated[Width, Needs("agent.counts_tasks", "nothing counts the tasks")] = 20
    # When the encoder steps: each update, one in `period`, `repeats` times in each, or before.
    schedule: Literal["plain", "delayed", "repeated", "pretrained"] = "delayed"
    # Updates between the steps of a delayed encoder.
    period: Annotated[Period, Needs("schedule", one_of=("delayed",))] = 2
    # Steps of a repeated encoder in each update, each on a fresh context.
    repeats: Annotated[Several, Needs("schedule", one_of=("repeated",))] = 2
    # Steps of pretraining. A warm start that brings `encoder` takes their place.
    pretraining: Annotated[Period, Needs("schedule", one_of=("pretrained",))] = 100_000
    optimiser: OptimiserConfig = OptimiserConfig()


class TaskEncoder:
    """The encoder and its objective's heads, whose parameters are `encoder`."""

    def __init__(
        self, config: TaskEncoderConfig, state_size: int, precision: Precision = "float32"
    ) -> None:
        self.config = config
        hidden = 2 * (config.hidden,)
        self._network = Network(
            RecurrentEncoder(config.hidden, config.size, config.input_size)
            if config.kind == "recurrent"
            else PooledEncoder(config.hidden, config.size, config.kind == "stochastic", precision)
        )
        self._classifier = Network(MLP(hidden, config.classes, Style(precision=precision)))
        self._decoders = {
            name: Network(layers.GaussianEnsemble(hidden, size, "relu", precision))
            for name, size in (("then", state_size), ("reward", 1))
        }

    def init(self, state: TrainState, context: Context, key: jax.Array) -> TrainState:
        """Adds the parameters, for contexts like this."""
        keys = jax.random.split(key, 3)
        noise = self.noise(context, None)
        embedding = noise[:, 0]
        params = {"network": self._network.init(keys[0], context, noise)}
        if self.config.objective == "classifier":
            params["classifier"] = self._classifier.init(keys[1], embedding)
        if self.config.objective == "reconstruction":
            inputs = self._decoder_inputs(embedding, context.obs, context.action)
            for own_key, (name, decoder) in zip(keys[1:], self._decoders.items(), strict=True):
                params[name] = decoder.init(own_key, inputs)
        return state.add_params(self.config.optimiser, encoder=params)

    def noise(self, context: Context, key: jax.Array | None) -> jax.Array:
        """The encoder's noise, [B, T, size]: standard normal, or without a key zero."""
        shape = (*context.valid.shape, self.config.size)
        return jnp.zeros(shape) if key is None else jax.random.normal(key, shape)

    def embed(self, params: Params, context: Context, noise: jax.Array) -> jax.Array:
        """The embedding of each task's context, [B, size]."""
        return self._network(params["network"], context, noise)

    def predict_reward(
        self, params: Params, embedding: jax.Array, obs: jax.Array, action: jax.Array
    ) -> jax.Array:
        """The decoder's mean, [B], for one step of each task."""
        inputs = self._decoder_inputs(embedding, obs[:, None], action[:, None])
        return self._decoders["reward"](params["reward"], inputs).mean.mean(0)[:, 0]

    def loss(
        self, params: Params, embedding: jax.Array, context: Context, task: jax.Array
    ) -> Array:
        """The objective, for the `embedding`, [B, size], of a context of each `task`, [B]."""
        if self.config.objective == "metric":
            return metric_loss(embedding, task)
        if self.config.objective == "classifier":
            logits = self._classifier(params["classifier"], embedding)
            return optax.softmax_cross_entropy_with_integer_labels(logits, task).mean()
        inputs = self._decoder_inputs(embedding, context.obs, context.action)
        total = jnp.zeros(())
        for name, targets in (("then", context.next_obs), ("reward", context.reward)):
            predicted = self._decoders[name](params[name], inputs)
            nll = layers.twice_nll(predicted, jax.lax.collapse(targets, 0, 2)).sum(0).mean(-1)
            bounds = layers.bound_penalty(params[name]) / self.config.members
            total += masked_mean(nll, context.valid.ravel()) + bounds
        return total

    def fit(
        self, state: TrainState, context: Context, task: jax.Array, noise: jax.Array
    ) -> Updated:
        """One step. Its shift is how far it moves the embedding of this same context."""

        def loss(params: Params) -> tuple[jax.Array, jax.Array]:
            embedding = self.embed(params, context, noise)
            return self.loss(params, embedding, context, task), embedding

        (value, before), grads = jax.value_and_grad(loss, has_aux=True)(state.params["encoder"])
        is_apart = self.config.schedule == "pretrained"
        step = state.apply_gradients_apart if is_apart else state.apply_gradients
        state = step(self.config.optimiser, encoder=grads)
        moved = self.embed(state.params["encoder"], context, noise) - before
        shift = jnp.linalg.norm(moved, axis=-1).mean()
        return state, {"loss/encoder": value, "encoder/shift": shift}

    def _decoder_inputs(self, embedding: jax.Array, obs: jax.Array, action: jax.Array) -> jax.Array:
        """The rows that the decoders read, [members, B * T, X], alike for every member."""
        rows = jnp.concatenate([embedding[:, None].repeat(obs.shape[1], 1), obs, action], -1)
        return jax.lax.collapse(rows, 0, 2)[None].repeat(self.config.members, 0)


# Contexts that show one task's rewards under another task's behaviour.
#
# Each task's log comes from its own policy, so an encoder can tell tasks apart by where that policy
# goes, and then fails on the contexts of any other. Swapping the behaviour leaves it only the
# rewards to go by, as in MBML (Li et al. 2020). Where the tasks' rewards do not differ, that would
# leave it nothing, so the contexts then stay as they are.


@dataclasses.dataclass(frozen=True)
class RelabelConfig:
    """The `agent.relabel` section."""

    # The share of training contexts whose steps come from another task's log, with the rewards
    # that a learned model gives them in their own task. The encoder then cannot go by behaviour.
    share: Fraction = 0.0
    # Relabels only while that changes the rewards by this share of their variance, beyond what
    # the model's own error explains. With none, always.
    least_change: NonNegative | None = 0.1
    # The widths of the hidden layers of the model that relabels rewards.
    hidden: Layers = (64, 64)
    optimiser: OptimiserConfig = OptimiserConfig(3e-3)


class Relabeller:
    """A model of every training task's reward, whose parameters are `reward_model`."""

    def __init__(self, config: RelabelConfig, tasks: int, precision: Precision) -> None:
        self.config = config
        self._tasks = tasks
        self._network = Network(MLP(config.hidden, 1, Style("elu", precision)))

    def init(self, state: TrainState, context: Context, key: jax.Array) -> TrainState:
        """Adds the parameters, for contexts like this."""
        params = self._network.init(key, self._inputs(context, jnp.zeros(len(context.obs), int)))
        return state.add_params(self.config.optimiser, reward_model=params)

    def fit(self, state: TrainState, context: Context, task: jax.Array) -> Updated:
        """One step on the real rewards of a context of each `task`, [B]."""

        def squared_error(params: Params) -> jax.Array:
            error = self._network(params, self._inputs(context, task)) - context.reward
            return masked_mean(error[..., 0] ** 2, context.valid)

        loss, grads = jax.value_and_grad(squared_error)(state.params["reward_model"])
        state = state.apply_gradients(self.config.optimiser, reward_model=grads)
        return state, {"loss/reward_model": loss}

    def relabel(
        self,
        state: TrainState,
        context: Context,
        task: jax.Array,
        error: jax.Array | float = 0.0,
        sources: int = 1,
    ) -> Context:
        """`context`, in which a share of the tasks, [B], have the steps of other tasks.

        Every second one of those has an equal part from each of the next `sources` tasks, and the
        others have all from the next. `error` is the model's mean squared one, on real rewards.
        """
        count = round(self.config.share * len(task))
        rows, steps = np.ogrid[:count, : context.valid.shape[1]]
        lenders = (rows + 1 + (rows % 2) * (steps * sources // steps.size)) % len(task)
        borrowed = jax.tree.map(lambda x: x[lenders, steps], context)
        reward = self._network(state.params["reward_model"], self._inputs(borrowed, task[:count]))
        relabelled = borrowed._replace(reward=reward)
        mixed = jax.tree.map(lambda new, old: old.at[:count].set(new), relabelled, context)
        if self.config.least_change is None:
            return mixed
        real, valid = borrowed.reward[..., 0], borrowed.valid
        change = masked_mean((reward[..., 0] - real) ** 2, valid)
        variance = masked_mean((real - masked_mean(real, valid)) ** 2, valid)
        rewards_differ = change > 2 * error + self.config.least_change * variance
        return optax.tree.where(rewards_differ, mixed, context)

    def _inputs(self, context: Context, task: jax.Array) -> jax.Array:
        """Each step beside its task's number as a one-hot vector, [B, T, X]."""
        names = jax.nn.one_hot(task, self._tasks)[:, None].repeat(context.obs.shape[1], 1)
        return jnp.concatenate([context.obs, context.action, context.next_obs, names], -1)
