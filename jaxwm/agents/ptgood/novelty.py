"""How unfamiliar a state and action are: their rate under a conditional entropy bottleneck.

The bottleneck is that of Fischer 2020, and its use for exploration that of McInroe et al. 2024.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Metrics
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.maths.distributions import Gaussian
from jaxwm.maths.normaliser import Normaliser
from jaxwm.models import ensemble
from jaxwm.models.heads import Network
from jaxwm.settings import Batch, Count, Fraction, Layers, NoneOrSeveral, NonNegative, Period, Width

# Keeps a component from collapsing onto one point.
_MIN_COMPONENT_STD = 1e-3


@dataclasses.dataclass(frozen=True)
class NoveltyConfig:
    """The `agent.novelty` section."""

    # Hidden layers of the forward and the backward encoder.
    hidden: Layers = (256, 128, 64)
    # The size of a code.
    size: Width = 8
    # The weight of the residual information, against the contrastive term.
    beta: NonNegative = 0.01
    # The second view multiplies each input by a random factor within this of 1.
    jitter: Fraction = 0.01
    # State-action pairs in a batch. For the encoders, half are real and half imagined.
    batch_size: Batch = 512
    # Updates of the encoders.
    updates: Period = 30_000
    # Gaussians in the learned marginal. With 0 it is a standard normal.
    components: NoneOrSeveral = 32
    # Updates of the marginal.
    marginal_updates: Period = 50_000
    # Simulator steps after which both are trained on again, from the collected states.
    refresh_period: Count | None = None
    optimiser: OptimiserConfig = OptimiserConfig(1e-3)


class Mixture(NamedTuple):
    """Diagonal Gaussians."""

    logits: jax.Array  # [C].
    means: jax.Array  # [C, Z].
    log_stds: jax.Array  # [C, Z].

    def log_probability(self, codes: jax.Array) -> jax.Array:
        """[B, Z] to [B]."""
        components = Gaussian(self.means, jnp.exp(self.log_stds) + _MIN_COMPONENT_STD)
        joint = components.log_probability(codes[:, None]) + jax.nn.log_softmax(self.logits)
        return jax.nn.logsumexp(joint, -1)


def bottleneck_loss(
    own: Gaussian, other: Gaussian, noise: jax.Array, beta: float
) -> tuple[Any, Any]:
    """One direction's loss, and its bound on the information in nats. All arrays are [K, Z].

    With z_i sampled from `own`, the loss is the mean over i of
    beta (log own_i(z_i) - log other_i(z_i)) - log(other_i(z_i) / sum_j other_j(z_i)).
    """
    codes = own.sample(noise)
    scores = other.log_probability(codes[:, None])
    residual = (own.log_probability(codes) - scores.diagonal()).mean()
    contrast = -jax.nn.log_softmax(scores).diagonal().mean()
    return beta * residual + contrast, jnp.log(len(codes)) - contrast


class Novelty:
    """Owns the names `encoders` and `marginal`. Inputs are states and actions, [B, S + A]."""

    def __init__(self, config: NoveltyConfig, input_size: int) -> None:
        self.config, self._input_size = config, input_size
        self._encoders = Network(ensemble.GaussianEnsemble(config.hidden, config.size, "relu"))

    def init(self, state: Learned, key: jax.Array) -> Learned:
        """Adds the two encoders, as an ensemble of two with a scaler, and the marginal."""
        config, zeros = self.config, jnp.zeros((self.config.components, self.config.size))
        encoders = self._encoders.init(key, jnp.zeros((2, 1, self._input_size)))
        state = state.adding(config.optimiser, encoders=encoders)
        if config.components:
            state = state.adding(config.optimiser, marginal=Mixture(zeros[:, 0], zeros, zeros))
        return state.holding(normalisers={"encoders": Normaliser.create((self._input_size,))})

    def encode(self, state: Learned, inputs: jax.Array) -> Gaussian:
        """The forward encoder, [B, Z]."""
        forward = ensemble.members(state.params["encoders"], jnp.arange(1))
        scaled = state.normalisers["encoders"].normalise_varying(inputs)
        return jax.tree.map(lambda x: x[0], self._codes(forward, scaled[None]))

    def _codes(self, encoders: Any, inputs: jax.Array) -> Gaussian:
        # Two views differ by under 1%, which a TPU's usual product would round away.
        with jax.default_matmul_precision("highest"):
            return self._encoders(encoders, inputs)

    def rate(self, state: Learned, inputs: jax.Array) -> jax.Array:
        """log e(z | x) - log m(z) at the encoder's mean, [B]. High means unfamiliar."""
        code, size = self.encode(state, inputs), self.config.size
        marginal = state.params.get("marginal", Gaussian(jnp.zeros(size), jnp.ones(size)))
        return code.log_probability(code.mean) - marginal.log_probability(code.mean)

    def fit_encoders(
        self, state: Learned, inputs: jax.Array, key: jax.Array
    ) -> tuple[Learned, Metrics]:
        """One update. The first takes over the model's scaler."""
        config, own = self.config, state.normalisers["encoders"]
        view_key, noise_key = jax.random.split(key)
        scaler = optax.tree.where(own.rows == 0, state.normalisers["model"], own)
        x = scaler.normalise_varying(inputs)
        limits = 1 - config.jitter, 1 + config.jitter
        factors = jax.random.uniform(view_key, x.shape, x.dtype, *limits)
        noise = jax.random.normal(noise_key, (2, len(x), config.size))

        def loss(encoders: Any) -> tuple[jax.Array, Metrics]:
            views = self._codes(encoders, jnp.stack([x, x * factors]))
            swapped = jax.tree.map(lambda x: x[::-1], views)
            both_ways = jax.vmap(bottleneck_loss, (0, 0, 0, None))
            losses, bounds = both_ways(views, swapped, noise, config.beta)
            total = losses.sum()
            return total, {"loss/encoders": total, "novelty/information": bounds.mean()}

        gradient, metrics = jax.grad(loss, has_aux=True)(state.params["encoders"])
        state = state.holding(normalisers={"encoders": scaler})
        return state.stepped_apart(config.optimiser, encoders=gradient), metrics

    def fit_marginal(self, state: Learned, inputs: jax.Array) -> tuple[Learned, Metrics]:
        """One update by maximum likelihood. The first puts the components on codes of `inputs`."""
        codes, mixture = self.encode(state, inputs).mean, state.params["marginal"]
        shape, log_std = mixture.means.shape, jnp.log(codes.std(0) / 2 + _MIN_COMPONENT_STD)
        start = Mixture(mixture.logits, jnp.resize(codes, shape), jnp.broadcast_to(log_std, shape))
        mixture = optax.tree.where(mixture.means.any(), mixture, start)
        loss, gradient = jax.value_and_grad(lambda m: -m.log_probability(codes).mean())(mixture)
        state = state.holding(params={"marginal": mixture})
        return state.stepped_apart(self.config.optimiser, marginal=gradient), {
            "loss/marginal": loss
        }
