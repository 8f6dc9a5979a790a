"""How unfamiliar a state and action are: their rate under a conditional entropy bottleneck.

The bottleneck is that of Fischer 2020, and its use for exploration that of McInroe et al. 2024.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Loss
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.aliases import Params
from jaxwm.key_rules import Needs
from jaxwm.maths.distributions import Gaussian
from jaxwm.maths.normaliser import Normaliser
from jaxwm.models import ensemble
from jaxwm.models.layers import Network
from jaxwm.settings import Batch, Count, Fraction, Layers, NoneOrSeveral, NonNegative, Period, Width

# Keeps a component from collapsing onto one point.
_MIN_COMPONENT_STD = 1e-3


@dataclasses.dataclass(frozen=True)
class NoveltyConfig:
    """The `agent.novelty` section."""

    # Hidden layers of the forward and the backward encoder.
    hidden: Layers = (256, 128, 64)
    # The size of the bottleneck's code.
    size: Width = 8
    # The weight of the residual information, against the contrastive term.
    beta: NonNegative = 0.01
    # The backward encoder sees each input multiplied by a random factor within this of 1.
    jitter: Fraction = 0.01
    # State-action pairs in a batch. For the encoders, half are real and half imagined.
    batch_size: Batch = 512
    # Updates of the encoders.
    updates: Period = 30_000
    # Gaussians in the learned marginal. With 0 it is a standard normal.
    components: NoneOrSeveral = 32
    # Updates of the marginal.
    marginal_updates: Annotated[Period, Needs("components")] = 50_000
    # Simulator steps after which the encoders and marginal train again, from the collected states.
    refresh_period: Count | None = None
    optimiser: OptimiserConfig = OptimiserConfig(1e-3)


class Mixture(NamedTuple):
    """A mixture of diagonal Gaussians."""

    logits: jax.Array  # [C].
    means: jax.Array  # [C, Z].
    log_stds: jax.Array  # [C, Z].

    def log_probability(self, codes: jax.Array) -> jax.Array:
        """The log-density, [B], of `codes`, [B, Z]."""
        components = Gaussian(self.means, jnp.exp(self.log_stds) + _MIN_COMPONENT_STD)
        joint = components.log_probability(codes[:, None]) + jax.nn.log_softmax(self.logits)
        return jax.nn.logsumexp(joint, -1)


def bottleneck_loss(
    own: Gaussian, other: Gaussian, noise: jax.Array, beta: float
) -> tuple[jax.Array, jax.Array]:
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
    """The networks `encoders` and `marginal`, which rate states and actions, [B, S + A].

    `units(state)` is what the first S entries stand for. Their scaler is kept in the user's units,
    since the run's own scales widen as it explores, and would make what is new look familiar.
    """

    def __init__(
        self,
        config: NoveltyConfig,
        input_size: int,
        units: Callable[[TrainState], Gaussian] = lambda _: Gaussian(jnp.zeros(0), jnp.ones(0)),
    ) -> None:
        self.config = config
        self._units = units
        self._input_size = input_size
        self._encoders = Network(ensemble.GaussianEnsemble(config.hidden, config.size, "relu"))

    def init(self, state: TrainState, key: jax.Array) -> TrainState:
        """Adds the two encoders, as an ensemble of two with a scaler, and the marginal."""
        config = self.config
        zeros = jnp.zeros((config.components, config.size))
        encoders = self._encoders.init(key, jnp.zeros((2, 1, self._input_size)))
        state = state.add_params(config.optimiser, encoders=encoders)
        if config.components:
            state = state.add_params(config.optimiser, marginal=Mixture(zeros[:, 0], zeros, zeros))
        return state.with_entries(normalisers={"encoders": Normaliser.create((self._input_size,))})

    def encode(self, state: TrainState, inputs: jax.Array) -> Gaussian:
        """The forward encoder's distribution of codes, [B, Z]."""
        forward = ensemble.members(state.params["encoders"], jnp.arange(1))
        scaled = self._standardised(state, state.normalisers["encoders"], inputs)
        return jax.tree.map(lambda x: x[0], self._codes(forward, scaled[None]))

    def _standardised(self, state: TrainState, scaler: Normaliser, inputs: jax.Array) -> jax.Array:
        centre, unit = self._input_units(state)
        unit = jnp.where(unit > 0, unit, 1)
        scaler = Normaliser(scaler.rows, (scaler.mean - centre) / unit, scaler.variance / unit**2)
        return scaler.normalise_varying(inputs)

    def _input_units(self, state: TrainState) -> Gaussian:
        centre, unit = self._units(state)
        actions = 0, self._input_size - len(unit)
        return Gaussian(jnp.pad(centre, actions), jnp.pad(unit, actions, constant_values=1))

    def _codes(self, encoders: Params, inputs: jax.Array) -> Gaussian:
        # Two views differ by under 1%, which a TPU's usual product would round away.
        with jax.default_matmul_precision("highest"):
            return self._encoders(encoders, inputs)

    def rate(self, state: TrainState, inputs: jax.Array) -> jax.Array:
        """log e(z | x) - log m(z) at the encoder's mean, [B]. High means unfamiliar."""
        code = self.encode(state, inputs)
        size = self.config.size
        marginal = state.params.get("marginal", Gaussian(jnp.zeros(size), jnp.ones(size)))
        return code.log_probability(code.mean) - marginal.log_probability(code.mean)

    def fit_encoders(self, state: TrainState, inputs: jax.Array, key: jax.Array) -> Updated:
        """One update. The first takes over the model's scaler."""
        config = self.config
        own = state.normalisers["encoders"]
        view_key, noise_key = jax.random.split(key)
        of_model, _ = state.normalisers["model"].split(self._input_size)
        centre, unit = self._input_units(state)
        first = Normaliser(
            of_model.rows, centre + unit * of_model.mean, unit**2 * of_model.variance
        )
        scaler = optax.tree.where(own.rows == 0, first, own)
        x = self._standardised(state, scaler, inputs)
        limits = 1 - config.jitter, 1 + config.jitter
        factors = jax.random.uniform(view_key, x.shape, x.dtype, *limits)
        noise = jax.random.normal(noise_key, (2, len(x), config.size))

        def loss(encoders: Params) -> Loss:
            views = self._codes(encoders, jnp.stack([x, x * factors]))
            swapped = jax.tree.map(lambda x: x[::-1], views)
            both_ways = jax.vmap(bottleneck_loss, (0, 0, 0, None))
            losses, bounds = both_ways(views, swapped, noise, config.beta)
            total = losses.sum()
            return total, {"loss/encoders": total, "novelty/information": bounds.mean()}

        grads, metrics = jax.grad(loss, has_aux=True)(state.params["encoders"])
        state = state.with_entries(normalisers={"encoders": scaler})
        return state.apply_gradients_apart(config.optimiser, encoders=grads), metrics

    def fit_marginal(self, state: TrainState, inputs: jax.Array) -> Updated:
        """One update by maximum likelihood. The first puts the components on codes of `inputs`."""
        codes = self.encode(state, inputs).mean
        mixture = state.params["marginal"]
        shape = mixture.means.shape
        log_std = jnp.log(codes.std(0) / 2 + _MIN_COMPONENT_STD)
        start = Mixture(mixture.logits, jnp.resize(codes, shape), jnp.broadcast_to(log_std, shape))
        mixture = optax.tree.where(mixture.means.any(), mixture, start)
        loss, grads = jax.value_and_grad(lambda m: -m.log_probability(codes).mean())(mixture)
        state = state.with_entries(params={"marginal": mixture})
        state = state.apply_gradients_apart(self.config.optimiser, marginal=grads)
        return state, {"loss/marginal": loss}
