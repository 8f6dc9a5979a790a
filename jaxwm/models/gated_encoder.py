"""CoRe's view of an observation: an optional gate, convolutions, and a network for vectors."""

import dataclasses
from typing import Annotated, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.errors import UserError
from jaxwm.key_rules import FOR_IMAGES, FOR_VECTORS, Needs
from jaxwm.models.convolution import Form, choose_form, pad
from jaxwm.models.heads import Trunk, centre_tap
from jaxwm.models.layers import Style
from jaxwm.settings import Layers, NoneOrSeveral, Width


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    """The `agent.encoder` section."""

    # Channels of each 3x3 convolution. Those that a small frame has no room for are left out.
    channels: Annotated[Layers, FOR_IMAGES] = (32, 32, 32, 32)
    # The strides of the first convolutions. Later ones have 1.
    strides: Annotated[Layers, FOR_IMAGES] = (2,)
    # How many of the first convolutions are padded by a pixel.
    padded: Annotated[NoneOrSeveral, FOR_IMAGES] = 0
    # Pads where a stride would miss the last row or column, and starts from full kernels, so that
    # the convolutions read every pixel. By default, unless the frame is cropped.
    keep_edges: Annotated[bool | None, FOR_IMAGES] = None
    # Size of each camera's features.
    features: Annotated[Width, FOR_IMAGES] = 50
    # Layers for vectors, such as proprioception. The last joins the features.
    vector_hidden: Annotated[Layers, FOR_VECTORS] = (200, 200, 200)
    # Multiplies frames by a learned mask. A `bounded` one, the authors', stays above 0.27.
    gate: Literal["off", "free", "bounded"] = "off"
    # Channels of the gate's 5x5 convolutions.
    gate_channels: Annotated[Layers, Needs("gate", none_of=("off",))] = (16, 16, 16)
    # How convolutions are computed. Every form gives the same values.
    convolution: Annotated[Form, FOR_IMAGES] = "auto"

    def check(self) -> None:
        """Refuses settings for layers that do not exist."""
        if max(len(self.strides), self.padded) > len(self.channels):
            raise UserError("agent.encoder.strides and padded name more layers than its channels")


class Gate(nn.Module):
    """Frames, [N, H, W, C], to masks in (0, 1), [N, H, W, 1]."""

    config: EncoderConfig
    style: Style

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        form = choose_form(self.config.convolution, is_dense=True)
        x = form.enter(frames.astype(self.style.precision))
        inputs = frames.shape[3]
        for layer, width in enumerate(self.config.gate_channels):
            kernel = self.param(f"kernel{layer}", centre_tap, (5, 5, inputs, width))
            bias = self.param(f"bias{layer}", nn.initializers.zeros, (width,))
            x = nn.elu(form.convolve(pad(x, 2), kernel, bias, 1))
            inputs = width
        logits = self.style.dense(1, "out")(form.leave(x)).astype(jnp.float32)
        return nn.sigmoid(nn.elu(logits) if self.config.gate == "bounded" else logits)


class FrameEncoder(nn.Module):
    """Frames in [0, 1], [N, H, W, C], to features, [N, features]."""

    config: EncoderConfig
    style: Style

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        config = self.config
        layers = config.channels, config.strides, config.padded
        options = config.convolution, self.style.precision, config.keep_edges is not False
        maps = Trunk(*layers, *options, name="trunk")(frames)
        return self.style.dense(config.features, "out")(maps.reshape(len(maps), -1))
