"""PlaNet's networks, and the preprocessing between raw observations and them."""

import dataclasses
from collections.abc import Callable
from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.aliases import Array, Params, PyTree
from jaxwm.backend import control_flow, convolution
from jaxwm.envs.spec import Spec
from jaxwm.nn import rssm
from jaxwm.nn.distributions import LinearTwoHot
from jaxwm.nn.heads import MaskHead
from jaxwm.nn.layers import MLP, Activation, Network, Precision, Style
from jaxwm.nn.normalisers import Normaliser
from jaxwm.nn.observation import (
    CoderConfig,
    Decoder,
    Encoder,
    dither,
    enlarge,
    fitted,
    folded,
    postprocess,
    preprocess,
    shrink,
)
from jaxwm.settings import FOR_IMAGES, Layers, Needs, Range, Width

Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class WorldModelConfig:
    """Sizes and preprocessing. The defaults are the paper's."""

    # Size of the recurrent belief h.
    belief: Width = 200
    # Size of the stochastic state s.
    state: Width = 30
    # Width of the RSSM's hidden layers.
    hidden: Width = 200
    # Added to the state's standard deviation.
    min_std: Annotated[float, Range(1e-6)] = 0.1
    # Hidden layers of the reward and continuation heads.
    head: Layers = (200, 200)
    # Predicts the reward as a choice among this many bins; otherwise as one number. Where rewards
    # are rare, a number is mostly noise, but the bins' odds still say which states come closer.
    reward_bins: Annotated[int, Range(3, 2**16)] | None = None
    # The outermost bins, in symlog: 3 stands for a reward of 19. Larger rewards are clipped.
    reward_limit: Annotated[float, Range(1e-3, 80), Needs("reward_bins")] = 3.0
    # Predicts whether the episode goes on, so that plans stop earning after an ending.
    continuation: bool = False
    # The activation of every hidden layer.
    activation: Activation = "relu"
    # The type in which layers compute. Parameters, latents and losses stay in float32.
    precision: Precision = "float32"
    # Bits kept of each colour channel.
    image_bits: Annotated[int, Range(1, 8), FOR_IMAGES] = 5
    # Spreads each colour level with uniform noise; otherwise takes its middle.
    dequantise: Annotated[bool, FOR_IMAGES] = True
    # Blurs and shrinks each larger image until its shorter side is this many pixels.
    image_side: Annotated[Annotated[int, Range(5, 2**16)] | None, FOR_IMAGES] = None
    # Standardises observations with running statistics of the training batches.
    normalise: bool = False
    coder: CoderConfig = CoderConfig()

    def shrunk(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in which the networks see an image, [H, W, C], or a vector."""
        if len(shape) < 3 or self.image_side is None:
            return shape
        return *fitted(shape[:2], self.image_side), shape[2]


class WorldModel:
    """Pure functions of a dict of parameters, with one entry per network."""

    def __init__(
        self, config: WorldModelConfig, spec: Spec, encoder: nn.Module | None = None
    ) -> None:
        self.config = config
        self.spec = spec
        style = Style(config.activation, config.precision)
        cell = Network(rssm.Cell(config.hidden, style))
        prior = Network(rssm.Prior(config.hidden, config.state, config.min_std, style))
        posterior = Network(rssm.Posterior(config.hidden, config.state, config.min_std, style))
        self.rssm = rssm.RSSM(config.belief, config.state, cell, prior, posterior)
        self._shapes = {entry.key: config.shrunk(entry.shape) for entry in spec.entries}
        self._encoder = Network(
            encoder or Encoder(tuple(self._shapes.items()), config.coder, style)
        )
        self._decoder = Network(Decoder(tuple(self._shapes.items()), config.coder, style))
        self._continuation = Network(MLP(config.head, 1, style))
        self._reward = Network(MLP(config.head, config.reward_bins or 1, style))
        bins = config.reward_bins
        self._bins = LinearTwoHot(bins, config.reward_limit) if bins else None
        self.mask = MaskHead(spec, config.hidden)
        self.image_keys = [entry.key for entry in spec.images]

    def init(self, key: jax.Array) -> Params:
        """Fresh parameters."""
        keys = [jax.random.fold_in(key, index) for index in range(5)]
        observation = {name: jnp.zeros((1, *shape)) for name, shape in self._shapes.items()}
        features = self.rssm.initial(1).features
        params = {
            "encoder": self._encoder.init(keys[1], observation),
            "decoder": self._decoder.init(keys[2], features),
            "reward": self._reward.init(keys[3], features),
        }
        if self.config.continuation:
            params["continuation"] = self._continuation.init(keys[4], features)
        params |= self.mask.init(jax.random.fold_in(key, len(keys)), features)
        action = jnp.zeros((1, self.spec.action.size))
        return params | {"rssm": self.rssm.init(keys[0], self.encode(params, observation), action)}

    def initial_normalisers(self) -> dict[str, Normaliser]:
        """One per key, or none if observations are not normalised."""
        shapes = self._shapes if self.config.normalise else {}
        return {name: Normaliser.create(shape) for name, shape in shapes.items()}

    def preprocess(self, observation: Arrays, key: jax.Array | None) -> Arrays:
        """Takes uint8 images, [..., H, W, C], to floats, with no noise if there is no key."""
        observation = dict(observation)
        for index, name in enumerate(self.image_keys):
            noise: Array = 0.5
            if self.config.dequantise and key is not None:
                noise = dither(jax.random.fold_in(key, index), observation[name].shape)
            observation[name] = preprocess(observation[name], self.config.image_bits, noise)
            if observation[name].shape[-3:] != self._shapes[name]:
                observation[name] = shrink(observation[name], self._shapes[name][:2])
        return observation

    def normalise(self, normalisers: dict[str, Normaliser], observation: Arrays) -> Arrays:
        """Preprocessed observations as the encoder reads them and the decoder writes them."""
        return observation | {k: n.normalise(observation[k]) for k, n in normalisers.items()}

    def postprocess(self, normalisers: dict[str, Normaliser], decoded: Arrays) -> Arrays:
        """The decoder's output as raw observations."""
        decoded = decoded | {k: n.restore(decoded[k]) for k, n in normalisers.items()}
        for entry in self.spec.images:
            image = decoded[entry.key]
            if image.shape[-3:] != entry.shape:
                image = enlarge(image, entry.shape[:2])
            decoded[entry.key] = postprocess(image, self.config.image_bits)
        return decoded

    def encode(self, params: Params, observation: Arrays) -> jax.Array:
        """The embedding, [..., E], of observations, [..., *shape]."""
        return self._encoder(params["encoder"], self.spec.inputs_in(observation))

    def decode(self, params: Params, features: jax.Array) -> Arrays:
        """The observations, [..., *shape], that `features`, [..., F], predict."""
        return self._decoder(params["decoder"], features)

    def reward(self, params: Params, features: jax.Array) -> jax.Array:
        """The reward, [...], of the action that led to `features`, [..., F]."""
        output = self._reward(params["reward"], features)
        return self._bins.decode(output) if self._bins else output[..., 0]

    def reward_error(self, params: Params, features: jax.Array, reward: jax.Array) -> jax.Array:
        """The cross-entropy or else the squared error, [...], of predicting `reward`, [...]."""
        if self._bins:
            return self._bins.cross_entropy(self._reward(params["reward"], features), reward)
        return (self.reward(params, features) - reward) ** 2

    def continuation_logit(self, params: Params, features: jax.Array) -> jax.Array:
        """The log-odds, [...], that the state of `features`, [..., F], is not terminal."""
        return self._continuation(params["continuation"], features)[..., 0]

    def encode_batch(self, params: Params, observation: Arrays) -> jax.Array:
        """`encode` for a training batch, [B, T, *shape]."""
        slices = self._slices(observation)
        inputs = self.spec.inputs_in(observation)
        return control_flow.map_slices(self._encoder, slices, params["encoder"], inputs)

    def error(
        self,
        params: Params,
        features: jax.Array,
        observation: Arrays,
        weights: jax.Array,
        cost: Callable[[str, jax.Array], jax.Array],
    ) -> jax.Array:
        """The sum over keys and steps of `weights * cost(key, decoded - observed)`, both [B, T]."""

        def error(decoder: Params, features: jax.Array, targets: PyTree) -> jax.Array:
            observation, weights = targets
            total = jnp.zeros(())
            for name, decoded in self._decoder(decoder, features).items():
                total += jnp.sum(weights * cost(name, decoded - observation[name]))
            return total

        slices = self._slices(observation)
        targets = observation, weights
        decoder = {name: folded(x) for name, x in params["decoder"].items()}
        return control_flow.sum_slices(error, slices, decoder, features, targets)

    def _slices(self, observation: Arrays) -> int:
        frames = [observation[name] for name in self.image_keys]
        return convolution.count_camera_slices(self.config.coder.convolution, "planet", frames)
