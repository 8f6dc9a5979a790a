"""DreamerV3's world model, as pure functions of a dict of parameters."""

import dataclasses
from typing import Annotated, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.agents.dreamer.networks import (
    Arrays,
    BlockCell,
    CategoricalHead,
    CategoricalPosterior,
    Coding,
    Decoder,
    Encoder,
    RMSNetwork,
    fan_in_normal,
)
from jaxwm.aliases import Params, PyTree
from jaxwm.backend import control_flow
from jaxwm.backend.convolution import Form, count_camera_slices
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn.distributions import LinearTwoHot, symexp, symlog
from jaxwm.nn.heads import MaskHead
from jaxwm.nn.layers import Dense, Network, Precision
from jaxwm.nn.normalisers import Normaliser
from jaxwm.nn.rssm import RSSM, Latent
from jaxwm.settings import FOR_IMAGES, FOR_VECTORS, Fraction, Range, Several, Width

_PRIOR_LAYERS = 2


class Sizes(NamedTuple):
    """What `DreamerModelConfig.size` stands for."""

    belief: int
    hidden: int
    classes: int
    depth: int


SIZES = {
    "1M": Sizes(512, 64, 4, 4),
    "12M": Sizes(2048, 256, 16, 16),
    "25M": Sizes(3072, 384, 24, 24),
    "50M": Sizes(4096, 512, 32, 32),
    "100M": Sizes(6144, 768, 48, 48),
    "200M": Sizes(8192, 1024, 64, 64),
    "400M": Sizes(12288, 1536, 96, 96),
}


@dataclasses.dataclass(frozen=True)
class DreamerModelConfig:
    """Sizes of the networks. The defaults are the paper's."""

    # One of the paper's sizes. It gives the defaults of the next four keys.
    size: Literal["1M", "12M", "25M", "50M", "100M", "200M", "400M"] = "200M"
    # Size of the recurrent belief h. It must be a multiple of `blocks`.
    belief: Width | None = None
    # Width of every hidden layer, also of the actor and the critic.
    hidden: Width | None = None
    # The classes of each categorical variable.
    classes: Annotated[int, Range(2, 256)] | None = None
    # The convolutions have 2, 3, 4 and 4 times this many channels.
    depth: Annotated[Width | None, FOR_IMAGES] = None
    # The categorical variables in the stochastic state.
    variables: Width = 32
    # The blocks of the GRU.
    blocks: Width = 8
    # Hidden layers of the actor, the critic, and the encoder and decoder of vectors.
    layers: Several = 3
    # Standardises vectors before their symlog, in which 98 and 103 would look almost the same.
    normalise: Annotated[bool, FOR_VECTORS] = False
    # The uniform share in each categorical distribution, which keeps the KL bounded.
    uniform: Fraction = 0.01
    # The bins over which rewards and values are predicted.
    bins: Annotated[int, Range(2, 2**16)] = 255
    # The outermost bins, in symlog: rewards and values are clipped to exp(this) - 1.
    bin_limit: Annotated[float, Range(0.1, 80)] = 20.0
    # Learns by reconstruction. Otherwise by R2-Dreamer's loss, and it predicts no observations.
    decoder: bool = True
    # How convolutions are computed. Every form gives the same values.
    convolution: Annotated[Form, FOR_IMAGES] = "auto"

    def check(self) -> None:
        """Refuses a belief that the blocks do not divide."""
        if self.sizes.belief % self.blocks:
            raise UserError(
                f"agent.model.belief ({self.sizes.belief}) must be a multiple of "
                f"agent.model.blocks ({self.blocks})"
            )

    @property
    def sizes(self) -> Sizes:
        """The sizes that `size` stands for, except where a key sets one."""
        chosen = {name: getattr(self, name) for name in Sizes._fields}
        return SIZES[self.size]._replace(**{k: x for k, x in chosen.items() if x is not None})

    @property
    def deep_layers(self) -> tuple[int, ...]:
        """The widths of a network with `layers` hidden ones."""
        return (self.sizes.hidden,) * self.layers


class DreamerModel:
    """The encoder, the RSSM, the heads, and either a decoder or a projection to the embedding."""

    def __init__(
        self,
        config: DreamerModelConfig,
        spec: Spec,
        precision: Precision,
        encoder: nn.Module | None = None,
    ) -> None:
        self.config = config
        self.spec = spec
        self.bins = LinearTwoHot(config.bins, config.bin_limit)
        belief, hidden, classes, depth = config.sizes
        images = tuple((entry.key, entry.shape) for entry in spec.images)
        vectors = tuple((entry.key, entry.shape[0]) for entry in spec.vectors)
        coding = Coding(images, vectors, config.deep_layers, depth, config.convolution, precision)
        self._encoder = Network(encoder or Encoder(coding))
        embedding_size = coding.embedding_size
        if encoder:
            outputs, _ = jax.eval_shape(
                encoder.init_with_output, jax.random.key(0), self._example()
            )
            embedding_size = outputs.shape[-1]

        def state_head(layers: int) -> CategoricalHead:
            widths = (hidden,) * layers
            return CategoricalHead(widths, config.variables, classes, config.uniform, precision)

        posterior = CategoricalPosterior(hidden, belief + embedding_size, state_head(0))
        self.rssm = RSSM(
            belief_size=belief,
            state_size=config.variables * classes,
            cell=Network(BlockCell(hidden, config.blocks, precision)),
            prior_head=Network(state_head(_PRIOR_LAYERS)),
            posterior_head=Network(posterior),
        )
        self._decoder = Network(Decoder(coding))
        projection = Dense(embedding_size, fan_in_normal(), precision, use_bias=False)
        self._projection = Network(projection)
        self._reward = Network(RMSNetwork((hidden,), config.bins, precision, output_scale=0))
        self._continuation = Network(RMSNetwork((hidden,), 1, precision))
        self.mask = MaskHead(spec, hidden)

    def init(self, key: jax.Array) -> Params:
        """Fresh parameters."""
        keys = jax.random.split(key, 5)
        observation = self._example()
        latent = self.rssm.initial(1)
        params = {
            "encoder": self._encoder.init(keys[0], observation),
            "reward": self._reward.init(keys[1], latent.features),
            "continuation": self._continuation.init(keys[2], latent.features),
        }
        if self.config.decoder:
            params["decoder"] = self._decoder.init(keys[3], latent)
        else:
            params["projection"] = self._projection.init(keys[3], latent.features)
        params |= self.mask.init(jax.random.fold_in(keys[2], 1), latent.features)
        action = jnp.zeros((1, self.spec.action.size))
        return params | {"rssm": self.rssm.init(keys[4], self.encode(params, observation), action)}

    def noise(self, key: jax.Array, *batch: int) -> jax.Array:
        """What the RSSM takes to sample states, [*batch, state]."""
        return jax.random.gumbel(key, (*batch, self.rssm.state_size))

    def initial_normalisers(self) -> dict[str, Normaliser]:
        """One for each vector that is not one-hot, or none if vectors are taken as they come."""
        entries = self.spec.vectors if self.config.normalise else ()
        return {x.key: Normaliser.create(x.shape) for x in entries if not x.choices}

    def normalise(self, normalisers: dict[str, Normaliser], observation: Arrays) -> Arrays:
        """Raw observations, [..., *shape], as `encode` and `squared_error` take them."""
        return observation | {k: x.normalise(observation[k]) for k, x in normalisers.items()}

    def restore(self, normalisers: dict[str, Normaliser], decoded: Arrays) -> Arrays:
        """The inverse of `normalise`."""
        return decoded | {k: x.restore(decoded[k]) for k, x in normalisers.items()}

    def encode(self, params: Params, observation: Arrays) -> jax.Array:
        """The embedding, [..., E], of observations, [..., *shape]."""
        return self._encoder(params["encoder"], self.spec.inputs_in(observation))

    def encode_batch(self, params: Params, observation: Arrays) -> jax.Array:
        """`encode` for a training batch, [B, T, *shape]."""
        slices = self._slices(observation)
        inputs = self.spec.inputs_in(observation)
        return control_flow.map_slices(self._encoder, slices, params["encoder"], inputs)

    def decode(self, params: Params, latent: Latent) -> Arrays:
        """The observations, [..., *shape], that a latent predicts."""
        return {
            key: jnp.round(255 * x).astype(jnp.uint8) if self._is_image(key) else symexp(x)
            for key, x in self._decoder(params["decoder"], latent).items()
        }

    def squared_error(
        self, params: Params, latents: Latent, observation: Arrays, weights: jax.Array
    ) -> jax.Array:
        """The decoder's squared error, summed over everything with `weights`, [B, T]."""

        def error(decoder: Params, latents: Latent, targets: PyTree) -> jax.Array:
            observation, weights = targets
            total = jnp.zeros(())
            for key, decoded in self._decoder(decoder, latents).items():
                real = observation[key]
                squares = (decoded - (real / 255 if self._is_image(key) else symlog(real))) ** 2
                total += jnp.sum(weights * squares.sum(range(2, squares.ndim)))
            return total

        slices = self._slices(observation)
        return control_flow.sum_slices(
            error, slices, params["decoder"], latents, (observation, weights)
        )

    def project(self, params: Params, features: jax.Array) -> jax.Array:
        """Without a decoder: what `features`, [..., F], say of the embedding, [..., E]."""
        return self._projection(params["projection"], features).astype(jnp.float32)

    def reward_logits(self, params: Params, features: jax.Array) -> jax.Array:
        """Of the action that led to `features`, [..., F]: [..., bins]."""
        return self._reward(params["reward"], features)

    def reward(self, params: Params, features: jax.Array) -> jax.Array:
        """The expected reward, [...], of the action that led to `features`, [..., F]."""
        return self.bins.decode(self.reward_logits(params, features))

    def discount_logit(self, params: Params, features: jax.Array) -> jax.Array:
        """The logit, [...], of the discount times the chance that a state is not terminal."""
        return self._continuation(params["continuation"], features)[..., 0]

    def _example(self) -> Arrays:
        return {entry.key: jnp.zeros((1, *entry.shape), entry.dtype) for entry in self.spec.entries}

    def _is_image(self, key: str) -> bool:
        return any(entry.key == key for entry in self.spec.images)

    def _slices(self, observation: Arrays) -> int:
        frames = [observation[entry.key] for entry in self.spec.images]
        return count_camera_slices(self.config.convolution, "dreamer", frames)
