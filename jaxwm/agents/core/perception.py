"""From stored rows to features, for CoRe and its baselines: stacks, crops, a gate and encoders."""

import dataclasses
from typing import Annotated, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays
from jaxwm.agents.parts.preprocessing import CropConfig, Preprocessor
from jaxwm.aliases import Params
from jaxwm.backend import control_flow
from jaxwm.backend.convolution import Form, convolve, count_camera_slices
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import CLEAN_IMAGE, Spec
from jaxwm.errors import UserError
from jaxwm.nn import observation
from jaxwm.nn.heads import Features, Trunk, centre_tap
from jaxwm.nn.layers import MLP, Network, Style, standardise
from jaxwm.settings import FOR_IMAGES, FOR_VECTORS, Layers, Needs, NoneOrSeveral, Width

# CoRe's view of an observation: an optional gate, convolutions, and a network for vectors.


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
        x = frames.astype(self.style.precision)
        inputs = frames.shape[3]
        for layer, width in enumerate(self.config.gate_channels):
            kernel = self.param(f"kernel{layer}", centre_tap, (5, 5, inputs, width))
            bias = self.param(f"bias{layer}", nn.initializers.zeros, (width,))
            x = nn.elu(convolve(self.config.convolution, x, kernel, bias, 1, padding=2))
            inputs = width
        logits = self.style.dense(1, "out")(x).astype(jnp.float32)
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


_IF_MOVABLE = Needs("has_room", "the crop cannot move")


@dataclasses.dataclass(frozen=True)
class ViewConfig(CropConfig):
    """The `agent.view` section."""

    # One random crop serves a whole sequence.
    same_crop_over_time: Annotated[bool, Needs("random_crop"), _IF_MOVABLE] = True


class Perception(Preprocessor):
    """CoRe's encoder. It reads a view: cropped uint8 stacks `image<i>`, and one `vector`."""

    names = ("gate", "encoder", "vectors")  # Of its parameters.

    def __init__(self, view: ViewConfig, config: EncoderConfig, style: Style, spec: Spec) -> None:
        seen = tuple(entry for entry in spec.entries if entry.key != CLEAN_IMAGE)
        super().__init__(dataclasses.replace(spec, entries=seen), view.frames)
        self.config = config
        self.has_clean_image = seen != spec.entries
        #: The rows that a batch needs before its first step.
        self.lead = self.frames - 1
        self._view = view
        self._style = style
        self._gate = Network(Gate(config, style))
        self._encoder = Network(FrameEncoder(config, style))
        *hidden, size = config.vector_hidden or (0,)
        self._vectors = Network(MLP(tuple(hidden), size, style))

    def init(self, key: jax.Array) -> tuple[Params, jax.Array]:
        """The parameters, and features of the shape that they give, [1, 1, F]."""
        view = self.view_of(self.example())
        params: Params = {name: {} for name in self.names}
        for index, entry in enumerate(self.spec.images):
            encoder_key, gate_key = jax.random.split(jax.random.fold_in(key, index + 1))
            name = f"image{index}"
            stack = view[name][0] / 255
            params["encoder"][name] = self._encoder.init(encoder_key, stack)
            if self.config.gate != "off":
                params["gate"][name] = self._gate.init(gate_key, stack[..., : entry.shape[2]])
        if self.spec.vectors and self.config.vector_hidden:
            params["vectors"] = self._vectors.init(jax.random.fold_in(key, 0), view["vector"])
        return params, self.features(params, view)

    def view_of(self, raw: Features) -> Arrays:
        """The view, [N, 1, ...], for acting on raw features, [N, ...]."""
        view = {f"image{i}": self._crop(x[:, None], None) for i, x in enumerate(raw.maps)}
        return view | {"vector": raw.vector[:, None]}

    def viewed(self, batch: Rows, key: jax.Array | None, per_frame: bool = False) -> Rows:
        """The rows, [B, T, ...], of `batch`, [B, lead + T, ...], with a view as their observation.

        A `key` crops at random. The view gains `target<i>`: the newest frame or its clean twin.
        """
        rows = batch.map(lambda x: x[:, self.lead :])
        view = {"vector": self.vector(rows.observation, batch_rank=2)}
        for index, entry in enumerate(self.spec.images):
            own = None if key is None else jax.random.fold_in(key, index)
            stacks = observation.stack_each(
                batch.observation[entry.key], batch.is_first, self.frames
            )
            target = rows.observation[CLEAN_IMAGE if self.has_clean_image else entry.key]
            view[f"image{index}"] = self._crop(stacks, own, per_frame)
            view[f"target{index}"] = self._crop(target, own, per_frame)
        return rows._replace(observation=view)

    def features(self, params: Params, view: Arrays) -> jax.Array:
        """The features, float32 [B, T, F], of a view, [B, T, ...]."""
        vector = view["vector"]
        if params["vectors"]:
            vector = self._style.activate(self._vectors(params["vectors"], vector))
        return jnp.concatenate([*self.image_features(params, view), vector], -1)

    def image_features(self, params: Params, view: Arrays) -> list[jax.Array]:
        """Each camera's features, standardised, [B, T, features]."""
        parts = []
        for index in range(len(self.spec.images)):
            own = {name: params[name].get(f"image{index}") for name in ("gate", "encoder")}
            stacks = view[f"image{index}"]
            features = control_flow.map_slices(self._encode, self.slices(stacks), own, stacks)
            parts.append(standardise(features))
        return parts

    def masks(self, gate: Params, stacks: jax.Array) -> jax.Array:
        """A mask for each frame of a stack in [0, 1], [..., H, W, frames * C], in that shape."""
        frames = jnp.split(stacks.reshape(-1, *stacks.shape[-3:]), self.frames, -1)
        masks = [jnp.broadcast_to(self._gate(gate, x), x.shape) for x in frames]
        return jnp.concatenate(masks, -1).reshape(stacks.shape)

    def slices(self, frames: jax.Array) -> int:
        """The slices in which a network should take [B, T, H, W, C]."""
        return count_camera_slices(self.config.convolution, "core", [frames])

    def _encode(self, params: Params, stacks: jax.Array) -> jax.Array:
        x = stacks.reshape(-1, *stacks.shape[2:]) / 255
        if params["gate"]:
            x *= self.masks(params["gate"], x)
        return self._encoder(params["encoder"], x).reshape(*stacks.shape[:2], -1)

    def _crop(self, x: jax.Array, key: jax.Array | None, per_frame: bool = False) -> jax.Array:
        if self._view.same_crop_over_time and not per_frame:
            return self._view.window(x, key)
        windows = self._view.window(x.reshape(-1, *x.shape[2:]), key)
        return windows.reshape(*x.shape[:2], *windows.shape[1:])
