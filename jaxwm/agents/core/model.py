"""CoRe's world model: an RSSM that picks the next features out of a batch, and draws no pixels."""

import dataclasses
from typing import Annotated, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxwm.agents.base import Arrays, Loss
from jaxwm.agents.core.perception import Perception
from jaxwm.aliases import Array, Params, PyTree
from jaxwm.backend import control_flow
from jaxwm.data.rows import Rows
from jaxwm.errors import UserError
from jaxwm.nn.distributions import Gaussian, OneHots
from jaxwm.nn.layers import MLP, NORM_EPSILON, LayerNorm, Network, Style, standardise
from jaxwm.nn.losses import info_nce, masked_mean
from jaxwm.nn.observation import CoderConfig, ImageDecoder
from jaxwm.nn.rssm import RSSM, Latent
from jaxwm.settings import Fraction, Layers, Needs, NonNegative, Range, Width

# CoRe's cell and heads for the RSSM, which normalise their outputs (Srivastava et al. 2021).

_LOG_STD_LIMIT = 10


class NormedCell(nn.Module):
    """Hidden layers, then a GRU with one normalised product, which starts by keeping most."""

    hidden: tuple[int, ...]
    style: Style

    @nn.compact
    def __call__(self, latent: Latent, action: jax.Array) -> jax.Array:
        belief = latent.belief
        x = self.style.hidden_layers(jnp.concatenate([latent.state, action], -1), self.hidden)
        gates = self.style.dense(3 * belief.shape[-1], "gates", use_bias=False)
        normed = LayerNorm(NORM_EPSILON, name="norm")(gates(jnp.concatenate([x, belief], -1)))
        reset, candidate, update = jnp.split(normed, 3, -1)
        share = nn.sigmoid(update - 1)
        return share * jnp.tanh(nn.sigmoid(reset) * candidate) + (1 - share) * belief


class NoMemory(nn.Module):
    """Stands in for a cell: the belief is only the last state and action."""

    @nn.compact
    def __call__(self, latent: Latent, action: jax.Array) -> jax.Array:
        return jnp.concatenate([latent.state, action], -1)


class StateHead(nn.Module):
    """[..., D] to the distribution of [..., size]: Gaussian, or one-hot blocks of `classes`."""

    hidden: tuple[int, ...]
    size: int
    classes: int | None
    style: Style

    @nn.compact
    def __call__(self, x: jax.Array) -> Gaussian | OneHots:
        size = self.size if self.classes else 2 * self.size
        output = MLP(self.hidden, size, self.style, name="network")(x)
        output = LayerNorm(NORM_EPSILON, name="norm")(output)
        if self.classes:
            return OneHots(nn.log_softmax(output.reshape(*x.shape[:-1], -1, self.classes)))
        mean, log_std = jnp.split(output, 2, -1)
        return Gaussian(mean, jnp.exp(jnp.clip(log_std, -_LOG_STD_LIMIT, _LOG_STD_LIMIT)))


class NormedPosterior(nn.Module):
    """A `StateHead` on [embedding, belief], whose first layer is split as in `Posterior`."""

    hidden: tuple[int, ...]
    size: int
    classes: int | None
    style: Style
    reads_belief: bool

    def setup(self) -> None:
        self.embedding = self.style.dense(self.hidden[0], None)
        self.belief = self.style.dense(self.hidden[0], None, use_bias=False)
        self.head = StateHead(self.hidden[1:], self.size, self.classes, self.style)

    def project(self, embedding: jax.Array) -> jax.Array:
        """The part that does not depend on the recurrence: [..., E] to [..., hidden]."""
        return self.embedding(embedding)

    def __call__(self, belief: jax.Array, projected: jax.Array) -> Gaussian | OneHots:
        x = projected + self.belief(belief) if self.reads_belief else projected
        return self.head(self.style.activate(x))


Source = Literal["prior", "posterior"]
Negatives = Literal["all", "same_sequence", "other_sequences"]

IF_TRAINED = Needs("agent.trains_model", "the model has no loss")
_IF_CONTRASTIVE = Needs("contrastive")
_IF_KL = Needs("kl")
_IF_POSTERIOR_READ = Needs("agent.loss.reads_posterior", "no head reads the posterior")


@dataclasses.dataclass(frozen=True)
class CoreModelConfig:
    """The `agent.model` section."""

    # The world model. `memoryless` has no belief. With `none`, SAC reads the encoder's features.
    kind: Literal["recurrent", "memoryless", "none"] = "recurrent"
    # Size of the belief.
    belief: Annotated[Width, Needs("kind", one_of=("recurrent",))] = 200
    # Size of the stochastic state.
    state: Width = 64
    # Makes the stochastic state one-hot blocks of this size, with straight-through gradients.
    classes: Annotated[int, Range(2, 2**16)] | None = None
    # Hidden layers of the cell, the posterior and the feature predictor. The prior has one more.
    layers: Annotated[int, Range(1, 100)] = 2
    # The width of the hidden layers of the cell, the posterior and the prior.
    hidden: Width = 400
    # Width of the embedding, and of the hidden layers that make it and that predict features.
    embedding: Width = 256
    # Hidden layers of the reward and inverse-dynamics heads.
    head: Annotated[Layers, Needs("agent.loss.has_heads", "there are no such heads")] = (128, 128)
    # Channels of the pixel decoder next to the image. Its dense layer has 32 times as many.
    decoder_depth: Annotated[Width, Needs("agent.loss.pixels")] = 32
    # Feeds the cell with each state's mean instead of a sample.
    propagate_means: bool = False
    # The heads read the posterior's mean instead of a sample.
    decode_means: Annotated[bool, _IF_POSTERIOR_READ] = False
    # SAC reads the posterior's mean instead of a sample.
    control_means: bool = True

    def check(self) -> None:
        """Refuses blocks that do not fill the state."""
        if self.state % (self.classes or 1):
            raise UserError(f"agent.model.classes must divide agent.model.state ({self.state})")


@dataclasses.dataclass(frozen=True)
class CoreLossConfig:
    """The `agent.loss` section. A head whose weight is 0 is not built."""

    # The weight of InfoNCE between predicted and encoded features.
    contrastive: NonNegative = 1.0
    # The state from which features are predicted. The prior has not seen them.
    predict_from: Annotated[Source, Needs("predicts_features", "nothing is predicted")] = "prior"
    # What InfoNCE's softmax chooses among: predictions for given features, the reverse, or both.
    softmax_over: Annotated[Literal["both", "predictions", "features"], _IF_CONTRASTIVE] = "both"
    # The steps that serve as negatives in training.
    negatives: Annotated[Negatives, _IF_CONTRASTIVE] = "all"
    # The weight of the KL from the posterior to the prior.
    kl: NonNegative = 0.01
    # The share of the KL's gradient that reaches the posterior. The rest reaches the prior.
    kl_posterior_share: Annotated[Fraction, _IF_KL] = 0.5
    # Each step's KL is free up to this many nats.
    free_nats: Annotated[NonNegative, Needs("divergence", one_of=("kl",)), _IF_KL] = 1.0
    # `likelihood` replaces the KL by the prior's negative log-density at the posterior's mean.
    divergence: Annotated[Literal["kl", "likelihood"], _IF_KL] = "kl"
    # The weight of the Huber loss of the reward.
    reward: NonNegative = 1.0
    # The state from which the reward is predicted.
    reward_from: Annotated[Source, Needs("reward")] = "posterior"
    # The weight of half the squared error of the action that is predicted between two states.
    inverse: NonNegative = 1.0
    # The weight of the Huber loss, per pixel, of frames decoded from the predicted features.
    pixels: NonNegative = 0.0
    # The decoder only watches: its gradient reaches nothing else.
    pixels_as_probe: Annotated[bool, Needs("pixels")] = False

    @property
    def trains_model(self) -> bool:
        """Whether any weight is positive."""
        return any((self.contrastive, self.kl, self.reward, self.inverse, self.pixels))

    @property
    def predicts_features(self) -> bool:
        """Whether a loss needs the encoder's features predicted."""
        return bool(self.contrastive or self.pixels)

    @property
    def has_heads(self) -> bool:
        """Whether the reward or the action is predicted."""
        return bool(self.reward or self.inverse)

    @property
    def reads_posterior(self) -> bool:
        """Whether any prediction is made from the posterior."""
        for_features = self.predicts_features and self.predict_from == "posterior"
        for_reward = self.reward and self.reward_from == "posterior"
        return bool(for_features or for_reward or self.inverse)


class Filtered(NamedTuple):
    """Sequences after filtering, [B, T, ...]."""

    latent: Latent
    posterior: Gaussian | OneHots
    sample: jax.Array  # From the posterior.


class CoreModel:
    """The model, with the parameters `embedding`, `cell`, `posterior`, `prior` and the heads'."""

    filtering = ("embedding", "cell", "posterior")

    def __init__(
        self, config: CoreModelConfig, weights: CoreLossConfig, style: Style, perception: Perception
    ) -> None:
        self.config = config
        self._weights = weights
        self._style = style
        self._perception = perception
        self._remembers = config.kind == "recurrent"
        action_size = perception.spec.action.size
        hidden = config.layers * (config.hidden,)
        state = config.state, config.classes, style
        self.rssm = RSSM(
            config.belief if self._remembers else config.state + action_size,
            config.state,
            Network(NormedCell(hidden, style) if self._remembers else NoMemory()),
            Network(StateHead((*hidden, config.hidden), *state)),
            Network(NormedPosterior(hidden, *state, self._remembers)),
            steps_at_start=False,
            feeds_means=config.propagate_means,
        )
        self._embedding = Network(MLP((config.embedding,), config.embedding, style))
        self._reward = Network(MLP(config.head, 1, style))
        self._inverse = Network(MLP(config.head, action_size, style))

    def init(self, key: jax.Array, features: jax.Array, view: Arrays) -> Params:
        """Parameters for `features` like [1, 1, F] of a `view` like this."""
        weights = self._weights
        keys = jax.random.split(key, 6)
        action = jnp.zeros((1, self._perception.spec.action.size))
        params = self.rssm.init(keys[0], jnp.zeros((1, self.config.embedding)), action)
        params["embedding"] = self._embedding.init(keys[1], features)
        state = self.joined(*self.rssm.initial(1))
        if weights.predicts_features:
            params["predictor"] = self._predictor(features.shape[-1]).init(keys[2], state)
        if weights.reward:
            params["reward"] = self._reward.init(keys[3], state)
        if weights.inverse:
            params["inverse"] = self._inverse.init(keys[4], jnp.tile(state, 2))
        if weights.pixels:
            params["decoder"] = {
                name: decoder.init(jax.random.fold_in(keys[5], index), features)
                for index, (name, decoder) in enumerate(self._decoders(view).items())
            }
        return params

    def filter(
        self, params: Params, features: jax.Array, rows: Rows, key: jax.Array, known: Array = None
    ) -> Filtered:
        """Filters sequences, [B, T, ...], each of which begins as an episode does."""
        start = self.rssm.initial(len(features))
        return self._observe(params, start, (features, rows.action, ~_follows(rows)), key, known)

    def step(
        self, params: Params, latent: Latent, inputs: PyTree, key: jax.Array
    ) -> tuple[jax.Array, Latent]:
        """SAC's state and the new latent, after one environment's features, action and is_first."""
        start = jax.tree.map(lambda x: x[None], latent)
        filtered = self._observe(params, start, jax.tree.map(lambda x: x[None, None], inputs), key)
        return jax.tree.map(lambda x: x[0, 0], (self.control_state(filtered), filtered.latent))

    def _observe(
        self, params: Params, start: Latent, inputs: PyTree, key: jax.Array, known: Array = None
    ) -> Filtered:
        features, action, is_first = inputs
        embedding = self.embed(params, features)
        noise = jax.random.normal(key, (*is_first.shape, self.config.state))
        latent, posterior = self.rssm.observe(
            params, start, embedding, action, is_first, noise, known
        )
        return Filtered(latent, posterior, posterior.sample(noise))

    def embed(self, params: Params, features: jax.Array) -> jax.Array:
        """What the posterior reads, [..., E], of `features`, [..., F]."""
        return standardise(self._embedding(params["embedding"], features))

    def reward(self, params: Params, states: jax.Array) -> jax.Array:
        """The reward, [...], of the action that led to `states`, [..., X]."""
        return self._reward(params["reward"], states)[..., 0]

    def control_state(self, filtered: Filtered) -> jax.Array:
        """What SAC reads, [B, T, X]."""
        state = filtered.posterior.mean if self.config.control_means else filtered.sample
        return self.joined(filtered.latent.belief, state)

    def head_states(
        self, params: Params, filtered: Filtered, key: jax.Array
    ) -> tuple[Arrays, PyTree]:
        """What the heads read of the posterior and of the prior, [B, T, X], and that prior."""
        belief = filtered.latent.belief
        prior = self.rssm.prior(params, belief)
        state = filtered.posterior.mean if self.config.decode_means else filtered.sample
        guess = prior.sample(jax.random.normal(key, state.shape))
        states = {"posterior": self.joined(belief, state), "prior": self.joined(belief, guess)}
        return states, prior

    def predict(self, params: Params, states: jax.Array, size: int) -> jax.Array:
        """The features that `states`, [..., X], lead the model to expect, [..., size]."""
        return standardise(self._predictor(size)(params["predictor"], states))

    def decode(self, decoder: Params, predicted: jax.Array, view: Arrays) -> Arrays:
        """Frames in [0, 1] for each of the view's targets, from `predicted` features, [B, T, F]."""
        return {name: x(decoder[name], predicted) for name, x in self._decoders(view).items()}

    def loss(self, params: Params, rows: Rows, key: jax.Array, is_training: bool = True) -> Loss:
        """The weighted sum of the losses on viewed `rows`, [B, T, ...], and each as a metric."""
        weights = self._weights
        filter_key, prior_key = jax.random.split(key)
        features = self._perception.features(params, rows.observation)
        filtered = self.filter(params, features, rows, filter_key)
        states, prior = self.head_states(params, filtered, prior_key)
        is_step = rows.valid & _follows(rows)
        is_seen = is_step & ~rows.is_unseen
        losses = {}
        metrics = {"model/kl": masked_mean(filtered.posterior.kl(prior), is_seen)}

        if weights.predicts_features:
            source = states[weights.predict_from]
            if weights.pixels_as_probe and not weights.contrastive:
                source = stop_gradient(source)  # The predictor is then a part of the probe.
            predicted = self.predict(params, source, features.shape[-1])
            counts = is_seen if weights.predict_from == "prior" else rows.valid & ~rows.is_unseen
        if weights.contrastive:
            scale = metrics["model/logit_scale"] = jax.nn.softplus(params["logit_scale"])
            negatives = weights.negatives if is_training else "all"
            losses["contrastive"] = contrastive_loss(
                scale * features, predicted, counts, weights.softmax_over, negatives
            )
        if weights.pixels:
            is_shared = weights.pixels_as_probe and weights.contrastive
            read = stop_gradient(predicted) if is_shared else predicted
            losses["pixels"] = self._pixel_loss(params["decoder"], read, rows.observation, counts)
        if weights.kl:
            losses["kl"] = masked_mean(balanced_kl(filtered.posterior, prior, weights), is_seen)
        if weights.reward:
            reward = self.reward(params, states[weights.reward_from])
            losses["reward"] = masked_mean(optax.huber_loss(reward, rows.reward), is_step)
        if weights.inverse:
            pairs = jnp.concatenate([states["posterior"][:, :-1], states["posterior"][:, 1:]], -1)
            error = jnp.tanh(self._inverse(params["inverse"], pairs)) - rows.action[:, 1:]
            losses["inverse"] = masked_mean(0.5 * (error**2).sum(-1), is_seen[:, 1:])

        losses = {name: getattr(weights, name) * value for name, value in losses.items()}
        losses["model"] = jnp.stack(list(losses.values())).sum()
        return losses["model"], metrics | {f"loss/{name}": x for name, x in losses.items()}

    def _pixel_loss(
        self, decoder: Params, read: jax.Array, view: Arrays, counts: jax.Array
    ) -> Array:
        def total(decoder: Params, predicted: jax.Array, targets: PyTree) -> jax.Array:
            frames, shares = targets
            errors = (
                optax.huber_loss(decoded, frames[name] / 255).mean((2, 3, 4))
                for name, decoded in self.decode(decoder, predicted, frames).items()
            )
            return jnp.sum(shares * sum(errors))

        frames = {name: view[name] for name in decoder}
        slices = max(map(self._perception.slices, frames.values()))
        targets = frames, counts / jnp.maximum(counts.sum(), 1)
        return control_flow.sum_slices(total, slices, decoder, read, targets)

    def joined(self, belief: jax.Array, state: jax.Array) -> jax.Array:
        """What the heads and SAC read of a latent, [..., X]."""
        return jnp.concatenate([state, belief], -1) if self._remembers else state

    def _predictor(self, size: int) -> Network:
        return Network(MLP(self.config.layers * (self.config.embedding,), size, self._style))

    def _decoders(self, view: Arrays) -> dict[str, Network]:
        depth = self.config.decoder_depth
        config = CoderConfig(32 * depth, depth, convolution=self._perception.config.convolution)
        style = dataclasses.replace(self._style, activation="relu")
        targets = {name: x for name, x in view.items() if name.startswith("target")}
        return {
            name: Network(ImageDecoder(x.shape[2:], config, style)) for name, x in targets.items()
        }


def contrastive_loss(
    features: jax.Array, predicted: jax.Array, counts: jax.Array, over: str, negatives: str
) -> jax.Array:
    """InfoNCE on dot products of two [B, T, F], among the steps that `counts`, [B, T], marks."""
    batch, time, size = features.shape
    logits = jnp.inner(features.reshape(-1, size), predicted.reshape(-1, size), precision="highest")
    sequence = jnp.arange(batch * time) // time
    is_same = sequence[:, None] == sequence
    competes = {"all": True, "same_sequence": is_same, "other_sequences": ~is_same}[negatives]
    sides = {"both": [logits, logits.T], "predictions": [logits], "features": [logits.T]}[over]
    return jnp.stack([info_nce(side, counts.ravel(), competes) for side in sides]).mean()


def balanced_kl(
    posterior: Gaussian | OneHots, prior: Gaussian | OneHots, config: CoreLossConfig
) -> jax.Array:
    """Each step's divergence, [B, T], whose gradient the two sides share (Hafner et al. 2021)."""
    q = optax.scale_gradient(posterior, config.kl_posterior_share)
    p = optax.scale_gradient(prior, 1 - config.kl_posterior_share)
    if config.divergence == "kl":
        return jnp.maximum(q.kl(p), config.free_nats)
    assert isinstance(p, Gaussian)
    return jnp.mean(jnp.log(p.std) + (q.mean - p.mean) ** 2 / (2 * p.std**2), -1)


def _follows(rows: Rows) -> jax.Array:
    """Whether each row, [B, T], continues the one before it in its sequence."""
    return ~rows.is_first & (jnp.arange(rows.is_first.shape[1]) > 0)
