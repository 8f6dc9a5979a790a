"""Actors, critics and a predictor of masks over features, and the convolutions that make those."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.nn.initializers import orthogonal

from jaxwm.aliases import Array, Params
from jaxwm.backend.convolution import Form, convolve, pad_to_cover
from jaxwm.envs.spec import Spec
from jaxwm.nn.layers import MLP, Activation, Dense, LayerNorm, Network, Precision, Style
from jaxwm.nn.losses import masked_mean
from jaxwm.settings import Layers

# The pixel networks are those of SAC+AE (Yarats et al. 2021). `precision` is that of the hidden
# layers. Outputs are always float32: near a value of 100, bfloat16 has steps of 0.5.

_PROJECTION = 50


class Features(NamedTuple):
    """The input of an actor or a critic, for B states."""

    vector: jax.Array  # [B, D].
    maps: tuple[jax.Array, ...] = ()  # Per camera, [B, H, W, C]. Each head projects its own.
    absorbing: Array = None  # [B], 1 in DAC's absorbing state and otherwise 0.
    privileged: Array = None  # [B, P], which only `Critics` read.
    mask: Array = None  # [B, A], positive for the discrete actions that are allowed.

    @property
    def is_real(self) -> Array:
        """1 for a state that is not the absorbing one, [B] or a scalar."""
        return 1 if self.absorbing is None else 1 - self.absorbing


@dataclasses.dataclass(frozen=True)
class NetworkConfig:
    """A multilayer perceptron."""

    # The widths of the hidden layers.
    hidden: Layers = (256, 256)
    # The activation of each hidden layer.
    activation: Activation = "relu"
    # Puts LayerNorm before each activation.
    layer_norm: bool = False

    def body(self, precision: Precision, gain: float) -> MLP:
        """The hidden layers, as a submodule of the caller."""
        style = Style(self.activation, precision, gain, self.layer_norm)
        return MLP(self.hidden, None, style, name="body")


class Trunk(nn.Module):
    """Images in [0, 1], [B, H, W, C], through as many 3x3 convolutions as fit."""

    channels: tuple[int, ...]
    strides: tuple[int, ...]  # Of the first layers. The others have 1.
    padded: int  # How many of the first layers are.
    convolution: Form
    precision: Precision = "float32"
    keeps_edges: bool = False

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        inputs = images.shape[3]
        x = images.astype(self.precision)
        layers = itertools.zip_longest(self.channels, self.strides, fillvalue=1)
        # A centre tap starts blind to the border, and to every pixel that a stride steps over.
        start = orthogonal(math.sqrt(2)) if self.keeps_edges else centre_tap
        for layer, (width, stride) in enumerate(layers):
            x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))) if layer < self.padded else x
            if min(x.shape[1:3]) >= 3:
                x = pad_to_cover(x, 3, stride) if self.keeps_edges else x
                kernel = self.param(f"kernel{layer}", start, (3, 3, inputs, width))
                bias = self.param(f"bias{layer}", nn.initializers.zeros, (width,))
                x = nn.relu(convolve(self.convolution, x, kernel, bias, stride))
                inputs = width
        return x


class Join(nn.Module):
    """Features, and an action if there is one, [B, A], as one vector, [B, X].

    With an action, the absorbing state is all zeros but for a last entry of 1.
    """

    precision: Precision = "float32"

    @nn.compact
    def __call__(self, features: Features, action: jax.Array | None = None) -> jax.Array:
        parts = [features.vector]
        for index, maps in enumerate(features.maps):
            projection = Dense(_PROJECTION, orthogonal(), self.precision, name=f"projection{index}")
            x = projection(maps.reshape(len(maps), -1))
            parts.append(jnp.tanh(LayerNorm(name=f"norm{index}")(x)))
        joined = jnp.concatenate(parts if action is None else [*parts, action], -1)
        if action is None or features.absorbing is None:
            return joined
        real = joined * features.is_real[:, None]
        return jnp.concatenate([real, features.absorbing[:, None]], -1)


class Scalar(nn.Module):
    """An MLP with one output: [B, X] to [B]."""

    config: NetworkConfig
    precision: Precision
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.config.body(self.precision, self.gain)(x)
        return Dense(1, orthogonal(), name="out")(x)[:, 0]


class Critics(nn.Module):
    """`count` values, [count, B], of features alone or with an action."""

    config: NetworkConfig
    precision: Precision
    count: int = 1
    gain: float = 1.0

    @nn.compact
    def __call__(self, features: Features, action: jax.Array | None = None) -> jax.Array:
        if features.privileged is not None:
            features = features._replace(vector=jnp.c_[features.vector, features.privileged])
        x = Join(self.precision, name="join")(features, action)
        names = [f"head{index}" for index in range(self.count)]
        return jnp.stack([Scalar(self.config, self.precision, self.gain, name=n)(x) for n in names])


class ActorNetwork(nn.Module):
    """The mean or logits of an action, [B, size], and with `has_spread` a second such output.

    Agents share this actor, so that weights cloned by BC fit the others. The spread starts at
    zero for all inputs, whatever the weights before it.
    """

    config: NetworkConfig
    size: int
    precision: Precision
    has_spread: bool = False
    gain: float = 1.0

    @nn.compact
    def __call__(self, features: Features) -> jax.Array | tuple[jax.Array, jax.Array]:
        x = Join(self.precision, name="join")(features)
        x = self.config.body(self.precision, self.gain)(x)
        mean = Dense(self.size, orthogonal(0.01), name="mean")(x)
        if not self.has_spread:
            return mean
        return mean, Dense(self.size, nn.initializers.zeros, name="spread")(x)


def centre_tap(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The delta-orthogonal kernel of Xiao et al. 2018."""
    centre = orthogonal(math.sqrt(2))(key, shape[2:])
    return jnp.zeros(shape).at[shape[0] // 2, shape[1] // 2].set(centre)


# Predicts an action mask, so that a world model imagines only actions that it could have seen.


class MaskHead:
    """A network from a latent's features, under the name `mask`. Without a mask it is nothing."""

    def __init__(self, spec: Spec, hidden: int) -> None:
        self._spec = spec
        self._network = Network(MLP((hidden,), spec.action.size, Style("elu")))

    def init(self, key: jax.Array, features: jax.Array) -> Params:
        """The predictor's parameters by name, for `features`, [1, F]."""
        return {"mask": self._network.init(key, features)} if self._spec.mask else {}

    def predict(self, params: Params, features: jax.Array) -> jax.Array | None:
        """The actions, [..., A], that are likely to be allowed in `features`, [..., F]."""
        return self._network(params["mask"], features) > 0 if self._spec.mask else None

    def losses(
        self, params: Params, features: jax.Array, observation: Params, valid: jax.Array
    ) -> dict[str, jax.Array]:
        """The cross-entropy by name, for `features`, [B, T, F], and the rows that are `valid`."""
        if not self._spec.mask:
            return {}
        logits = self._network(params["mask"], features)
        errors = optax.sigmoid_binary_cross_entropy(logits, self._spec.mask_in(observation) > 0)
        return {"mask": masked_mean(jnp.sum(errors, -1), valid)}
