"""The task encoder of offline meta-RL, and the three objectives that can train it."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Metrics
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.maths.contrastive import metric_loss
from jaxwm.maths.reductions import masked_mean
from jaxwm.models import ensemble
from jaxwm.models.heads import Network
from jaxwm.models.layers import MLP, Precision, Style
from jaxwm.models.task_encoders import Context, PooledEncoder, RecurrentEncoder
from jaxwm.settings import Period, Several, Width


@dataclasses.dataclass(frozen=True)
class TaskEncoderConfig:
    """The `agent.encoder` section."""

    # `stochastic` adds learned noise to each step's code, and `recurrent` reads steps in order.
    kind: Literal["deterministic", "stochastic", "recurrent"] = "stochastic"
    # Episodes in a context.
    episodes: Several = 1
    # Size of the embedding.
    size: Width = 5
    # Width of its hidden layers, and of the decoder's or the classifier's.
    hidden: Width = 64
    # Size to which the recurrent encoder takes each of the state, the action and the reward.
    input_size: Width = 5
    # The stochastic encoder keeps its noise when it embeds a context for acting.
    noisy_acting: bool = False
    # Predicts the context's next states and rewards, sets tasks apart, or names the task.
    objective: Literal["reconstruction", "metric", "classifier"] = "reconstruction"
    # Members of each of the decoder's two ensembles.
    members: Several = 1
    # The classifier's outputs: the number of training tasks.
    classes: Width = 20
    # When it steps: in each update, in one of `period`, `repeats` times in each, or only before.
    schedule: Literal["plain", "delayed", "repeated", "pretrained"] = "delayed"
    # Updates between delayed steps.
    period: Period = 2
    # Repeated steps in each update, each on a fresh context.
    repeats: Several = 2
    # Steps of pretraining. A warm start that brings `encoder` takes their place.
    pretraining: Period = 100_000
    optimiser: OptimiserConfig = OptimiserConfig()

    def unused(self) -> dict[str, str]:
        """The keys that would do nothing, and why."""
        needs = {
            "input_size": ("kind", "recurrent"),
            "noisy_acting": ("kind", "stochastic"),
            "members": ("objective", "reconstruction"),
            "classes": ("objective", "classifier"),
            "period": ("schedule", "delayed"),
            "repeats": ("schedule", "repeated"),
            "pretraining": ("schedule", "pretrained"),
        }
        return {
            f"agent.encoder.{key}": f"agent.encoder.{switch} is not {value}"
            for key, (switch, value) in needs.items()
            if getattr(self, switch) != value
        }


class TaskEncoder:
    """Owns `encoder`, which holds the network and its objective's heads."""

    def __init__(
        self, config: TaskEncoderConfig, state_size: int, precision: Precision = "float32"
    ) -> None:
        self.config, hidden = config, 2 * (config.hidden,)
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

    def init(self, state: Learned, context: Context, key: jax.Array) -> Learned:
        """Adds it, for contexts like this."""
        keys, noise = jax.random.split(key, 3), self.noise(context, None)
        params, embedding = {"network": self._network.init(keys[0], context, noise)}, noise[:, 0]
        if self.config.objective == "classifier":
            params["classifier"] = self._classifier.init(keys[1], embedding)
        if self.config.objective == "reconstruction":
            inputs = self._decoder_inputs(embedding, context.now, context.action)
            for own_key, (name, decoder) in zip(keys[1:], self._decoders.items(), strict=True):
                params[name] = decoder.init(own_key, inputs)
        return state.adding(self.config.optimiser, encoder=params)

    def noise(self, context: Context, key: jax.Array | None) -> jax.Array:
        """[B, T, size]: standard normal, or without a key zero."""
        shape = (*context.valid.shape, self.config.size)
        return jnp.zeros(shape) if key is None else jax.random.normal(key, shape)

    def embed(self, params: Any, context: Context, noise: jax.Array) -> jax.Array:
        """[B, size]."""
        return self._network(params["network"], context, noise)

    def predict_reward(
        self, params: Any, embedding: jax.Array, now: jax.Array, action: jax.Array
    ) -> jax.Array:
        """The decoder's mean, [B], for one step of each task."""
        inputs = self._decoder_inputs(embedding, now[:, None], action[:, None])
        return self._decoders["reward"](params["reward"], inputs).mean.mean(0)[:, 0]

    def loss(self, params: Any, embedding: jax.Array, context: Context, task: jax.Array) -> Any:
        """The objective, for the `embedding`, [B, size], of a context of each `task`, [B]."""
        if self.config.objective == "metric":
            return metric_loss(embedding, task)
        if self.config.objective == "classifier":
            logits = self._classifier(params["classifier"], embedding)
            return optax.softmax_cross_entropy_with_integer_labels(logits, task).mean()
        inputs, total = self._decoder_inputs(embedding, context.now, context.action), jnp.zeros(())
        for name, decoder in self._decoders.items():
            targets = jax.lax.collapse(getattr(context, name), 0, 2)
            surprise = ensemble.surprise(decoder(params[name], inputs), targets).sum(0).mean(-1)
            bounds = ensemble.bound_penalty(params[name]) / self.config.members
            total += masked_mean(surprise, context.valid.ravel()) + bounds
        return total

    def fit(
        self, state: Learned, context: Context, task: jax.Array, noise: jax.Array
    ) -> tuple[Learned, Metrics]:
        """One step. Its shift is how far it moves the embedding of this same context."""

        def loss(params: Any) -> tuple[jax.Array, jax.Array]:
            embedding = self.embed(params, context, noise)
            return self.loss(params, embedding, context, task), embedding

        (value, before), gradients = jax.value_and_grad(loss, has_aux=True)(state.params["encoder"])
        step = state.stepped_apart if self.config.schedule == "pretrained" else state.stepped
        state = step(self.config.optimiser, encoder=gradients)
        moved = self.embed(state.params["encoder"], context, noise) - before
        shift = jnp.linalg.norm(moved, axis=-1).mean()
        return state, {"loss/encoder": value, "encoder/shift": shift}

    def _decoder_inputs(self, embedding: jax.Array, now: jax.Array, action: jax.Array) -> jax.Array:
        """[members, B * T, X]. Every member sees the same rows."""
        rows = jnp.concatenate([embedding[:, None].repeat(now.shape[1], 1), now, action], -1)
        return jax.lax.collapse(rows, 0, 2)[None].repeat(self.config.members, 0)
