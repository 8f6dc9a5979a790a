"""PlaNet's networks, and the preprocessing between raw observations and them."""

import dataclasses
import functools
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.envs.spec import Spec
from jaxwm.maths import images, slicing
from jaxwm.maths.normaliser import Normaliser
from jaxwm.models import convolution, rssm
from jaxwm.models.layers import MLP, Activation, Precision, Style
from jaxwm.models.observation import CoderConfig, Decoder, Encoder
from jaxwm.settings import Layers, Range, Width

Arrays = dict[str, jax.Array]

# 50 frames of 64x64 were the fastest slice on a CPU with a 32 MB cache.
_PIXELS_PER_SLICE = 50 * 64 * 64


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
    # Predicts whether the episode goes on, so that plans stop earning after an ending.
    continuation: bool = False
    # The activation of every hidden layer.
    activation: Activation = "relu"
    # The type in which layers compute. Parameters, latents and losses stay in float32.
    precision: Precision = "float32"
    # Bits kept of each colour channel.
    image_bits: Annotated[int, Range(1, 8)] = 5
    # Spreads each colour level with uniform noise; otherwise takes its middle.
    dequantise: bool = True
    # Blurs and shrinks each larger image until its shorter side is this many pixels.
    image_side: Annotated[int, Range(5, 2**16)] | None = None
    # Standardises observations with running statistics of the training batches.
    normalise: bool = False
    coder: CoderConfig = CoderConfig()

    def shrunk(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in which the networks see an image, [H, W, C], or a vector."""
        if len(shape) < 3 or self.image_side is None:
            return shape
        height, width, channels = shape
        scale = min(self.image_side / min(height, width), 1)
        return round(height * scale), round(width * scale), channels


class WorldModel:
    """Pure functions of a dict of parameters, with one entry per network."""

    def __init__(self, config: WorldModelConfig, spec: Spec) -> None:
        self.config, self.spec = config, spec
        style = Style(config.activation, config.precision)
        head = (config.hidden, config.state, config.min_std, style)
        cell = rssm.Cell(config.hidden, style)
        self.rssm = rssm.RSSM(
            config.belief, config.state, cell, rssm.Prior(*head), rssm.Posterior(*head)
        )
        self._shapes = {entry.key: config.shrunk(entry.shape) for entry in spec.entries}
        shapes = tuple(self._shapes.items())
        self._networks: dict[str, nn.Module] = {
            "encoder": Encoder(shapes, config.coder, style),
            "decoder": Decoder(shapes, config.coder, style),
            "reward": MLP(config.head, 1, style),
        }
        if config.continuation:
            self._networks["continuation"] = MLP(config.head, 1, style)
        self.image_keys = [entry.key for entry in spec.entries if entry.kind == "image"]

    def init(self, key: jax.Array) -> dict[str, Any]:
        """Fresh parameters."""
        observation = {name: jnp.zeros((1, *shape)) for name, shape in self._shapes.items()}
        features = self.rssm.initial(1).features
        params = {
            name: network.init(
                jax.random.fold_in(key, index + 1), observation if name == "encoder" else features
            )["params"]
            for index, (name, network) in enumerate(self._networks.items())
        }
        embedding, action = self.encode(params, observation), jnp.zeros((1, self.spec.action.size))
        return {**params, "rssm": self.rssm.init(jax.random.fold_in(key, 0), embedding, action)}

    def initial_normalisers(self) -> dict[str, Normaliser]:
        """One per key, or none if observations are not normalised."""
        shapes = self._shapes if self.config.normalise else {}
        return {name: Normaliser.create(shape) for name, shape in shapes.items()}

    def preprocess(self, observation: Arrays, key: jax.Array | None) -> Arrays:
        """Takes uint8 images, [..., H, W, C], to floats, with no noise if there is no key."""
        observation = dict(observation)
        for index, name in enumerate(self.image_keys):
            noise: Any = 0.5
            if self.config.dequantise and key is not None:
                noise = images.dither(jax.random.fold_in(key, index), observation[name].shape)
            observation[name] = images.preprocess(observation[name], self.config.image_bits, noise)
            if observation[name].shape[-3:] != self._shapes[name]:
                observation[name] = images.shrink(observation[name], self._shapes[name][:2])
        return observation

    def normalise(self, normalisers: dict[str, Normaliser], observation: Arrays) -> Arrays:
        """Preprocessed observations as the encoder reads them and the decoder writes them."""
        return observation | {k: n.normalise(observation[k]) for k, n in normalisers.items()}

    def postprocess(self, normalisers: dict[str, Normaliser], decoded: Arrays) -> Arrays:
        """The decoder's output as raw observations."""
        decoded = decoded | {k: n.restore(decoded[k]) for k, n in normalisers.items()}
        for entry in self.spec.entries:
            if entry.kind == "image":
                image = decoded[entry.key]
                if image.shape[-3:] != entry.shape:
                    image = images.enlarge(image, entry.shape[:2])
                decoded[entry.key] = images.postprocess(image, self.config.image_bits)
        return decoded

    def encode(self, params: Any, observation: Arrays) -> jax.Array:
        """Observations, [..., *shape], to [..., E]."""
        return self._apply("encoder", params["encoder"], observation)

    def decode(self, params: Any, features: jax.Array) -> Arrays:
        """[..., F] to observations, [..., *shape]."""
        return self._apply("decoder", params["decoder"], features)

    def reward(self, params: Any, features: jax.Array) -> jax.Array:
        """[..., F] to the reward of the action that led there, [...]."""
        return self._apply("reward", params["reward"], features)[..., 0]

    def continuation_logit(self, params: Any, features: jax.Array) -> jax.Array:
        """[..., F] to the log-odds that the state is not terminal, [...]."""
        return self._apply("continuation", params["continuation"], features)[..., 0]

    def encode_batch(self, params: Any, observation: Arrays) -> jax.Array:
        """`encode` for a training batch, [B, T, *shape]."""
        encoder = functools.partial(self._apply, "encoder")
        return slicing.map_slices(
            encoder, self._slices(observation), params["encoder"], observation
        )

    def squared_error(
        self, params: Any, features: jax.Array, observation: Arrays, weights: Arrays
    ) -> jax.Array:
        """The decoder's squared error, summed over everything with each key's [B, T] `weights`."""

        def error(decoder: Any, features: jax.Array, targets: Any) -> jax.Array:
            observation, weights = targets
            total = jnp.zeros(())
            for name, decoded in self._apply("decoder", decoder, features).items():
                squares = (decoded - observation[name]) ** 2
                total += jnp.sum(weights[name] * squares.sum(range(2, squares.ndim)))
            return total

        slices, targets = self._slices(observation), (observation, weights)
        return slicing.sum_slices(error, slices, params["decoder"], features, targets)

    def _slices(self, observation: Arrays) -> int:
        is_native = convolution.choose_form(self.config.coder.convolution) == convolution.Native()
        if is_native or not self.image_keys:
            return 1
        batch, time, height, width, _ = max(
            (observation[name].shape for name in self.image_keys), key=lambda s: s[2] * s[3]
        )
        return slicing.count_slices(batch, time, _PIXELS_PER_SLICE // (height * width))

    def _apply(self, name: str, params: Any, inputs: Any) -> Any:
        return self._networks[name].apply({"params": params}, inputs)
