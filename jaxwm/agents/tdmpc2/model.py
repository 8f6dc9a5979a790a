"""TD-MPC2's networks: a deterministic latent model with no decoder, Q functions and a policy."""

import dataclasses
import functools
from typing import Annotated, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.aliases import Params
from jaxwm.backend.control_flow import map_members
from jaxwm.backend.convolution import Form, convolve, map_frames, pad_to_cover
from jaxwm.backend.layers import reshaped
from jaxwm.errors import UserError
from jaxwm.nn.distributions import Gaussian, LinearTwoHot, TwoHot
from jaxwm.nn.heads import Features
from jaxwm.nn.layers import NORM_EPSILON, Dense, LayerNorm, Network, Precision, standardise
from jaxwm.settings import FOR_IMAGES, FOR_VECTORS, Layers, Range, Width

_KERNEL_INIT = nn.initializers.normal(0.02)
# PyTorch's default, which the authors' convolutions keep.
_CONVOLUTION_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
# The side and the stride of each convolution.
_CONVOLUTIONS = ((7, 2), (5, 2), (3, 2), (3, 1))
_SIMPLEX = 8
_LOG_STD_RANGE = (-10.0, 2.0)
# Beyond this, tanh(softplus(x)) rounds to 1.
_MISH_LIMIT = 20.0


Output = Literal["linear", "starts_at_zero", "simnorm", "standardised"]


class Sizes(NamedTuple):
    """What `LatentModelConfig.size` stands for."""

    encoder: tuple[int, ...]
    hidden: int
    latent: int
    q_count: int


SIZES = {
    "small": Sizes((128,), 128, 64, 2),
    "1M": Sizes((256,), 384, 128, 2),
    "5M": Sizes((256,), 512, 512, 5),
    "19M": Sizes((1024,) * 2, 1024, 768, 5),
    "48M": Sizes((1792,) * 3, 1792, 768, 5),
    "317M": Sizes((4096,) * 4, 4096, 1376, 8),
}


@dataclasses.dataclass(frozen=True)
class LatentModelConfig:
    """Sizes of the networks. The defaults are the paper's."""

    # One of the paper's sizes, or `small`. It gives the defaults of the next four keys.
    size: Literal["small", "1M", "5M", "19M", "48M", "317M"] = "5M"
    # The encoder's hidden layers for vectors.
    encoder: Annotated[Layers | None, FOR_VECTORS] = None
    # Width of the two hidden layers of every other network.
    hidden: Width | None = None
    # Size of the latent state. SimNorm needs a multiple of 8.
    latent: Width | None = None
    # Bounds the latent with SimNorm. Otherwise it has zero mean and unit variance over its entries.
    simnorm: bool = True
    # The Q functions, of which each use draws two.
    q_count: Annotated[int, Range(2, 1000)] | None = None
    # Channels of each convolution.
    channels: Annotated[Width, FOR_IMAGES] = 32
    # Pads where a stride would miss the last row or column, so that the encoder reads every pixel.
    # By default, except for dm_control, where it is the paper's encoder.
    keep_edges: Annotated[bool | None, FOR_IMAGES] = None
    # How convolutions are computed. Every form gives the same values.
    convolution: Annotated[Form, FOR_IMAGES] = "auto"
    # The share of each Q function's first layer that is dropped in training.
    dropout: Annotated[float, Range(0, 0.99)] = 0.01
    # The bins over which rewards and values are predicted.
    bins: Annotated[int, Range(2, 2**16)] = 101
    # The outermost bins, in symlog: rewards and values are clipped to exp(this) - 1.
    bin_limit: Annotated[float, Range(0.1, 80)] = 10.0
    # Takes means over the bins' own values, and so predicts the expected return. A mean in symlog
    # undervalues a state that may either end or go on.
    linear_bins: bool = False
    # Predicts whether a state is terminal, so that plans stop earning after an ending.
    termination: bool = False

    def check(self) -> None:
        """Refuses a latent that SimNorm cannot divide."""
        if self.simnorm and self.sizes.latent % _SIMPLEX:
            raise UserError(f"agent.model.latent ({self.latent}) must be a multiple of {_SIMPLEX}")

    @property
    def sizes(self) -> Sizes:
        """The sizes that `size` stands for, except where a key sets one."""
        chosen = {name: getattr(self, name) for name in Sizes._fields}
        return SIZES[self.size]._replace(**{k: x for k, x in chosen.items() if x is not None})


@jax.custom_jvp
def mish(x: jax.Array) -> jax.Array:
    """x tanh(softplus(x)), with one exponential in place of three costly functions."""
    return x * _mish_gates(x)[0]


@mish.defjvp
def _mish_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    gate, sigmoid = _mish_gates(x)
    return x * gate, tangent * (gate + x * sigmoid * (1 - gate**2))


def _mish_gates(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """tanh(softplus(x)) and sigmoid(x)."""
    exp = jnp.exp(jnp.minimum(x, _MISH_LIMIT))
    grown = exp * (exp + 2)
    return grown / (grown + 2), exp / (exp + 1)


def simnorm(x: jax.Array) -> jax.Array:
    """A softmax over each run of 8 entries of [..., L], in float32."""
    runs = reshaped(x.astype(jnp.float32), *x.shape[:-1], x.shape[-1] // _SIMPLEX, _SIMPLEX)
    return reshaped(nn.softmax(runs), *x.shape)


def _normalised(x: jax.Array, name: str) -> jax.Array:
    return LayerNorm(NORM_EPSILON, name=name)(x)


class LatentEncoder(nn.Module):
    """Raw features, [N, ...], to latents, [N, L]."""

    config: LatentModelConfig
    precision: Precision

    @nn.compact
    def __call__(self, raw: Features) -> jax.Array:
        sizes = self.config.sizes
        parts = [self._convolved(stack, f"image{i}") for i, stack in enumerate(raw.maps)]
        if has_vector := raw.vector.shape[-1] > 0:
            x = raw.vector
            for index, width in enumerate(sizes.encoder):
                x = Dense(width, _KERNEL_INIT, self.precision, name=f"hidden{index}")(x)
                x = mish(_normalised(x, f"norm{index}"))
            parts.append(x)
        x = jnp.concatenate(parts, -1)
        # At the paper's sizes, one camera's features are the latent.
        if has_vector or len(parts) > 1 or x.shape[-1] != sizes.latent:
            x = Dense(sizes.latent, _KERNEL_INIT, self.precision, name="out")(x)
            x = _normalised(x, "out_norm") if self.config.simnorm else x
        return simnorm(x) if self.config.simnorm else standardise(x)

    def _convolved(self, stack: jax.Array, name: str) -> jax.Array:
        """uint8 [N, H, W, C] to [N, F], through those convolutions that the frame has room for.

        A later one is also left out if it would leave fewer features than the latent has.
        """
        x = (stack / 255 - 0.5).astype(self.precision)
        inputs, outputs = stack.shape[-1], self.config.channels
        is_first = True
        for layer, (side, stride) in enumerate(_CONVOLUTIONS):
            if min(x.shape[1:3]) < side:
                continue
            padded = x if self.config.keep_edges is False else pad_to_cover(x, side, stride)
            rows, columns = ((length - side) // stride + 1 for length in padded.shape[1:3])
            if rows * columns * outputs < self.config.sizes.latent and not is_first:
                continue
            x = padded if is_first else nn.relu(padded)
            shape = (side, side, inputs, outputs)
            kernel = self.param(f"{name}_kernel{layer}", _CONVOLUTION_INIT, shape)
            bias = self.param(f"{name}_bias{layer}", nn.initializers.zeros, (outputs,))
            x = convolve(self.config.convolution, x, kernel, bias, stride)
            inputs, is_first = outputs, False
        # Channels first, so that SimNorm compares places and not channels.
        return x.transpose(0, 3, 1, 2).reshape(len(stack), -1)


class Head(nn.Module):
    """Two hidden layers on a latent, [..., L], and perhaps an action, to float32 [..., size].

    The two inputs broadcast, so candidates that start from one latent share its product.
    """

    hidden: int
    size: int
    precision: Precision
    output: Output = "linear"

    @nn.compact
    def __call__(
        self, latent: jax.Array, action: jax.Array | None = None, keep: jax.Array | None = None
    ) -> jax.Array:
        """`keep`, [..., hidden], multiplies the first linear layer's output, for dropout."""
        dense = functools.partial(Dense, self.hidden, _KERNEL_INIT, self.precision)
        x = dense(name="latent")(latent)
        if action is not None:
            x += dense(use_bias=False, name="action")(action)
        x = mish(_normalised(x if keep is None else x * keep, "norm0"))
        x = mish(_normalised(dense(name="hidden")(x), "norm1"))
        start = nn.initializers.zeros if self.output == "starts_at_zero" else _KERNEL_INIT
        x = Dense(self.size, start, self.precision, name="out")(x).astype(jnp.float32)
        if self.output == "simnorm":
            return simnorm(_normalised(x, "out_norm"))
        return standardise(x) if self.output == "standardised" else x


class LatentModel:
    """The networks. `q`'s parameters are stacked, with the members on their first axis."""

    def __init__(self, config: LatentModelConfig, action_size: int, precision: Precision) -> None:
        self.config = config
        self.sizes = sizes = config.sizes
        self.bins = (LinearTwoHot if config.linear_bins else TwoHot)(config.bins, config.bin_limit)
        self._encoder = Network(LatentEncoder(config, precision))
        kind: Output = "simnorm" if config.simnorm else "standardised"
        self.step = Network(Head(sizes.hidden, sizes.latent, precision, kind))
        #: The logits of a reward, or of one Q function's value.
        self.logits = Network(Head(sizes.hidden, config.bins, precision, "starts_at_zero"))
        self._termination = Network(Head(sizes.hidden, 1, precision))
        self._prior = Network(Head(sizes.hidden, 2 * action_size, precision))
        self._action_size = action_size

    def init(self, key: jax.Array, raw: Features) -> Params:
        """Fresh parameters, for raw features like these."""
        keys = jax.random.split(key, 6)
        latent = jnp.zeros((1, self.sizes.latent))
        action = jnp.zeros((1, self._action_size))
        q_keys = jax.random.split(keys[0], self.sizes.q_count)
        members = [self.logits.init(own, latent, action) for own in q_keys]
        params = {
            "encoder": self._encoder.init(keys[1], raw),
            "dynamics": self.step.init(keys[2], latent, action),
            "reward": self.logits.init(keys[3], latent, action),
            "q": jax.tree.map(lambda *x: jnp.stack(x), *members),
            "prior": self._prior.init(keys[4], latent),
        }
        if self.config.termination:
            params["termination"] = self._termination.init(keys[5], latent)
        return params

    def encode(self, params: Params, raw: Features) -> jax.Array:
        """The latents, [N, L], of raw features, [N, ...]."""
        pixels = sum(x.shape[1] * x.shape[2] for x in raw.maps)
        return map_frames(self.config.convolution, "tdmpc2", self._encoder, params, raw, pixels)

    def reward(self, params: Params, latent: jax.Array, action: jax.Array) -> jax.Array:
        """The reward, [...], of `action`, [..., A], in `latent`, [..., L]."""
        return self.bins.decode(self.logits(params, latent, action))

    def termination_logit(self, params: Params, latent: jax.Array) -> jax.Array:
        """The log-odds, [...], that `latent`, [..., L], is terminal."""
        return self._termination(params, latent)[..., 0]

    def prior(self, params: Params, latent: jax.Array) -> Gaussian:
        """The policy before its tanh, [..., A]."""
        mean, spread = jnp.split(self._prior(params, latent), 2, -1)
        low, high = _LOG_STD_RANGE
        return Gaussian(mean, jnp.exp(low + (high - low) * (jnp.tanh(spread) + 1) / 2))

    def draw_pair(self, key: jax.Array) -> jax.Array:
        """The numbers of two different Q functions, [2]."""
        count = self.sizes.q_count
        first, gap = jax.random.randint(key, (2,), jnp.arange(2), count)
        return jnp.stack([first, (first + gap) % count])

    def pair_values(
        self,
        members: Params,
        pair: jax.Array,
        latent: jax.Array,
        action: jax.Array,
        keep: jax.Array | None = None,
    ) -> jax.Array:
        """The values, [2, ...], that a `pair` of the members gives. The others are not run."""
        if self.sizes.q_count > 2:
            members = jax.tree.map(lambda x: x[pair], members)

        def value(member: Params, keep: jax.Array | None) -> jax.Array:
            return self.bins.decode(self.logits(member, latent, action, keep))

        return map_members(value, members, keep)
