"""CoRe's world model: an RSSM that picks the next features out of a batch, and draws no pixels."""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxwm.agents.base import Arrays, Metrics
from jaxwm.agents.core.perception import Perception
from jaxwm.data.rows import Rows
from jaxwm.errors import UserError
from jaxwm.maths import slicing
from jaxwm.maths.contrastive import info_nce
from jaxwm.maths.distributions import Gaussian
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.heads import Network
from jaxwm.models.layers import MLP, Style, standardise
from jaxwm.models.normed_rssm import NoMemory, NormedCell, NormedPosterior, StateHead
from jaxwm.models.observation import CoderConfig, ImageDecoder
from jaxwm.models.rssm import RSSM, Latent
from jaxwm.settings import Fraction, Layers, NonNegative, Range, Width

Source = Literal["prior", "posterior"]


@dataclasses.dataclass(frozen=True)
class CoreModelConfig:
    """The `agent.model` section."""

    # `memoryless` has no belief. With `none`, SAC reads the encoder's features.
    kind: Literal["recurrent", "memoryless", "none"] = "recurrent"
    # Size of the belief.
    belief: Width = 200
    # Size of the stochastic state.
    state: Width = 64
    # Makes that state one-hot blocks of this size, with straight-through gradients.
    classes: Annotated[int, Range(2, 2**16)] | None = None
    # Hidden layers of the cell, the posterior and the feature predictor. The prior has one more.
    layers: Annotated[int, Range(1, 100)] = 2
    # The width of the cell's, the posterior's and the prior's.
    hidden: Width = 400
    # Width of the embedding, and of the hidden layers that make it and that predict features.
    embedding: Width = 256
    # Hidden layers of the reward and inverse-dynamics heads.
    head: Layers = (128, 128)
    # Channels of the pixel decoder next to the image. Its dense layer has 32 times as many.
    decoder_depth: Width = 32
    # Feeds the cell with each state's mean instead of a sample.
    propagate_means: bool = False
    # The heads read the posterior's mean instead of a sample.
    decode_means: bool = False
    # SAC reads the posterior's mean instead of a sample.
    control_means: bool = True

    def check(self) -> None:
        """Refuses blocks that do not fill the state."""
        if self.state % (self.classes or 1):
            raise UserError(f"agent.model.classes must divide agent.model.state ({self.state})")


@dataclasses.dataclass(frozen=True)
class CoreLossConfig:
    """The `agent.loss` section. A head whose weight is 0 is not built."""

    # InfoNCE between predicted and encoded features.
    contrastive: NonNegative = 1.0
    # The state from which features are predicted. The prior has not seen them.
    predict_from: Source = "prior"
    # What the softmax chooses among: predictions for given features, the reverse, or both.
    softmax_over: Literal["both", "predictions", "features"] = "both"
    # The steps that serve as negatives in training.
    negatives: Literal["all", "same_sequence", "other_sequences"] = "all"
    # KL from the posterior to the prior.
    kl: NonNegative = 0.01
    # The share of that KL's gradient that reaches the posterior. The rest reaches the prior.
    kl_posterior_share: Fraction = 0.5
    # Each step's KL is free up to this many nats.
    free_nats: NonNegative = 1.0
    # `likelihood` replaces the KL by the prior's surprise at the posterior's mean.
    divergence: Literal["kl", "likelihood"] = "kl"
    # Huber loss of the reward.
    reward: NonNegative = 1.0
    # The state from which it is predicted.
    reward_from: Source = "posterior"
    # Half the squared error of the action between two states.
    inverse: NonNegative = 1.0
    # Huber loss of frames that are decoded from the predicted features, averaged over pixels.
    pixels: NonNegative = 0.0
    # The decoder only watches: its gradient reaches nothing else.
    pixels_as_probe: bool = False

    @property
    def trains_model(self) -> bool:
        """Whether any weight is positive."""
        return any((self.contrastive, self.kl, self.reward, self.inverse, self.pixels))


class Filtered(NamedTuple):
    """Sequences after filtering, [B, T, ...]."""

    latent: Latent
    posterior: Any
    sample: jax.Array  # From the posterior.


class CoreModel:
    """Owns `embedding`, `cell`, `posterior`, `prior` and the heads. Row t's action led to row t."""

    filtering = ("embedding", "cell", "posterior")

    def __init__(
        self,
        config: CoreModelConfig,
        weights: CoreLossConfig,
        style: Style,
        perception: Perception,
        action_size: int,
    ) -> None:
        self.config, self._weights, self._style = config, weights, style
        self._perception, self._action_size = perception, action_size
        self._remembers, hidden = config.kind == "recurrent", config.layers * (config.hidden,)
        state = config.state, config.classes, style
        self.rssm = RSSM(
            config.belief if self._remembers else config.state + action_size,
            config.state,
            NormedCell(hidden, style) if self._remembers else NoMemory(),
            StateHead((*hidden, config.hidden), *state),
            NormedPosterior(hidden, *state, self._remembers),
            steps_at_start=False,
            feeds_means=config.propagate_means,
        )
        self._embedding = Network(MLP((config.embedding,), config.embedding, style))
        self._reward = Network(MLP(config.head, 1, style))
        self._inverse = Network(MLP(config.head, action_size, style))

    def init(self, key: jax.Array, features: jax.Array, view: Arrays) -> dict[str, Any]:
        """Parameters for `features` like [1, 1, F] of a `view` like this."""
        weights, keys = self._weights, jax.random.split(key, 6)
        embedding, action = jnp.zeros((1, self.config.embedding)), jnp.zeros((1, self._action_size))
        params = self.rssm.init(keys[0], embedding, action)
        params["embedding"] = self._embedding.init(keys[1], features)
        state = self._joined(*self.rssm.initial(1))
        if weights.contrastive or weights.pixels:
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
        self, params: Any, features: jax.Array, rows: Rows, key: jax.Array, known: Any = None
    ) -> Filtered:
        """Follows [B, T, ...]. Each sequence begins as an episode does."""
        start = self.rssm.initial(len(features))
        return self._observe(params, start, (features, rows.action, ~_follows(rows)), key, known)

    def step(
        self,
        params: Any,
        latent: Latent,
        features: jax.Array,
        action: jax.Array,
        is_first: jax.Array,
        key: jax.Array,
    ) -> tuple[jax.Array, Latent]:
        """One step of `filter` for one environment: what SAC reads, and the new latent."""
        start = jax.tree.map(lambda x: x[None], latent)
        inputs = features[None, None], action[None, None], is_first[None, None]
        filtered = self._observe(params, start, inputs, key)
        return jax.tree.map(lambda x: x[0, 0], (self.control_state(filtered), filtered.latent))

    def _observe(
        self, params: Any, start: Latent, inputs: Any, key: jax.Array, known: Any = None
    ) -> Filtered:
        features, action, is_first = inputs
        embedding = standardise(self._embedding(params["embedding"], features))
        noise = jax.random.normal(key, (*is_first.shape, self.config.state))
        latent, posterior = self.rssm.observe(
            params, start, embedding, action, is_first, noise, known
        )
        return Filtered(latent, posterior, posterior.sample(noise))

    def control_state(self, filtered: Filtered) -> jax.Array:
        """What SAC reads, [B, T, X]."""
        state = filtered.posterior.mean if self.config.control_means else filtered.sample
        return self._joined(filtered.latent.belief, state)

    def head_states(self, params: Any, filtered: Filtered, key: jax.Array) -> tuple[Arrays, Any]:
        """What the heads read of the posterior and of the prior, [B, T, X], and that prior."""
        belief, prior = filtered.latent.belief, self.rssm.prior(params, filtered.latent.belief)
        state = filtered.posterior.mean if self.config.decode_means else filtered.sample
        guess = prior.sample(jax.random.normal(key, state.shape))
        return {
            "posterior": self._joined(belief, state),
            "prior": self._joined(belief, guess),
        }, prior

    def predict(self, params: Any, states: jax.Array, size: int) -> jax.Array:
        """The features that `states`, [..., X], lead the model to expect, [..., size]."""
        return standardise(self._predictor(size)(params["predictor"], states))

    def decode(self, decoder: Any, predicted: jax.Array, view: Arrays) -> Arrays:
        """[B, T, F] to a frame in [0, 1] for each of the view's targets."""
        return {name: x(decoder[name], predicted) for name, x in self._decoders(view).items()}

    def loss(
        self, params: Any, rows: Rows, key: jax.Array, is_training: bool = True
    ) -> tuple[jax.Array, Metrics]:
        """The weighted sum of the losses on viewed `rows`, [B, T, ...], and each as a metric."""
        weights, (filter_key, prior_key) = self._weights, jax.random.split(key)
        features = self._perception.features(params, rows.observation)
        filtered = self.filter(params, features, rows, filter_key)
        states, prior = self.head_states(params, filtered, prior_key)
        is_step = rows.valid & _follows(rows)
        is_seen = is_step & ~rows.is_unseen
        losses, metrics = {}, {"model/kl": masked_mean(filtered.posterior.kl(prior), is_seen)}

        if weights.contrastive or weights.pixels:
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
            reward = self._reward(params["reward"], states[weights.reward_from])[..., 0]
            losses["reward"] = masked_mean(optax.huber_loss(reward, rows.reward), is_step)
        if weights.inverse:
            pairs = jnp.concatenate([states["posterior"][:, :-1], states["posterior"][:, 1:]], -1)
            error = jnp.tanh(self._inverse(params["inverse"], pairs)) - rows.action[:, 1:]
            losses["inverse"] = masked_mean(0.5 * (error**2).sum(-1), is_seen[:, 1:])

        losses = {name: getattr(weights, name) * value for name, value in losses.items()}
        losses["model"] = jnp.stack(list(losses.values())).sum()
        return losses["model"], metrics | {f"loss/{name}": x for name, x in losses.items()}

    def _pixel_loss(self, decoder: Any, read: jax.Array, view: Arrays, counts: jax.Array) -> Any:
        def total(decoder: Any, predicted: jax.Array, targets: Any) -> jax.Array:
            frames, shares = targets
            errors = (
                optax.huber_loss(decoded, frames[name] / 255).mean((2, 3, 4))
                for name, decoded in self.decode(decoder, predicted, frames).items()
            )
            return jnp.sum(shares * sum(errors))

        frames = {name: view[name] for name in decoder}
        slices = max(map(self._perception.slices, frames.values()))
        targets = frames, counts / jnp.maximum(counts.sum(), 1)
        return slicing.sum_slices(total, slices, decoder, read, targets)

    def _joined(self, belief: jax.Array, state: jax.Array) -> jax.Array:
        return jnp.concatenate([state, belief], -1) if self._remembers else state

    def _predictor(self, size: int) -> Network:
        return Network(MLP(self.config.layers * (self.config.embedding,), size, self._style))

    def _decoders(self, view: Arrays) -> dict[str, Network]:
        depth, form = self.config.decoder_depth, self._perception.convolution
        config = CoderConfig(32 * depth, depth, convolution=form)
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


def balanced_kl(posterior: Any, prior: Any, config: CoreLossConfig) -> jax.Array:
    """Each step's divergence, [B, T], whose gradient the two sides share (Hafner et al. 2021)."""
    share = config.kl_posterior_share
    q, p = optax.scale_gradient(posterior, share), optax.scale_gradient(prior, 1 - share)
    if config.divergence == "kl":
        return jnp.maximum(q.kl(p), config.free_nats)
    assert isinstance(p, Gaussian)
    return jnp.mean(jnp.log(p.std) + (q.mean - p.mean) ** 2 / (2 * p.std**2), -1)


def _follows(rows: Rows) -> jax.Array:
    """[B, T]: whether a row continues the one before it in its sequence."""
    return ~rows.is_first & (jnp.arange(rows.is_first.shape[1]) > 0)
