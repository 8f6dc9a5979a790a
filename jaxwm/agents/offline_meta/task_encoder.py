"""The task encoder of offline meta-RL, and the three objectives that can train it."""

import dataclasses
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.aliases import Array, Params
from jaxwm.key_rules import Needs
from jaxwm.maths.contrastive import metric_loss
from jaxwm.maths.reductions import masked_mean
from jaxwm.models import ensemble
from jaxwm.models.layers import MLP, Network, Precision, Style
from jaxwm.models.task_encoders import Context, PooledEncoder, RecurrentEncoder
from jaxwm.settings import Period, Several, Width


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
            name: Network(ensemble.GaussianEnsemble(hidden, size, "relu", precision))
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
            nll = ensemble.twice_nll(predicted, jax.lax.collapse(targets, 0, 2)).sum(0).mean(-1)
            bounds = ensemble.bound_penalty(params[name]) / self.config.members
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
