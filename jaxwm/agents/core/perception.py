"""From stored rows to features, for CoRe and its baselines: stacks, crops, a gate and encoders."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays
from jaxwm.agents.parts.frames import CropConfig
from jaxwm.agents.parts.inputs import InputConfig, Inputs
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import CLEAN_IMAGE, Spec
from jaxwm.maths import images, slicing
from jaxwm.models.convolution import Native, choose_form
from jaxwm.models.gated_encoder import EncoderConfig, FrameEncoder, Gate
from jaxwm.models.heads import Network
from jaxwm.models.layers import MLP, Style, standardise

# On a CPU, more pixels than this go through the convolutions in slices.
_PIXELS_PER_SLICE = 2**19


@dataclasses.dataclass(frozen=True)
class ViewConfig(CropConfig):
    """The `agent.view` section."""

    # One offset serves a whole sequence.
    same_crop_over_time: bool = True


class Perception:
    """Owns `gate`, `encoder` and `vectors`. A view holds cropped uint8 stacks, and one `vector`."""

    names = ("gate", "encoder", "vectors")

    def __init__(self, view: ViewConfig, encoder: EncoderConfig, style: Style, spec: Spec) -> None:
        self._view, self._config = view, encoder
        seen = dataclasses.replace(
            spec, entries=tuple(e for e in spec.entries if e.key != CLEAN_IMAGE)
        )
        self.cameras, self._vectors = seen.images, seen.vectors
        self.has_clean_image, self.convolution = seen != spec, encoder.convolution
        self._stacker = Inputs(InputConfig(frames=view.frames), seen)
        self._gate, self._encoder = (
            Network(Gate(encoder, style)),
            Network(FrameEncoder(encoder, style)),
        )
        *hidden, size = encoder.vector_hidden or (0,)
        self._vector_network, self._style = Network(MLP(tuple(hidden), size, style)), style
        #: The rows that a batch needs before its first step.
        self.lead = view.frames - 1 if self.cameras else 0

    def init(self, key: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        """The parameters, and features of the shape that they give, [1, 1, F]."""
        blank = {e.key: jnp.zeros((1, *e.shape), e.dtype) for e in (*self.cameras, *self._vectors)}
        view, _ = self.observe(self.initial_history(1), blank)
        params: dict[str, Any] = {name: {} for name in self.names}
        for index, entry in enumerate(self.cameras):
            keys, stack = (
                jax.random.split(jax.random.fold_in(key, index + 1)),
                view[f"image{index}"][0] / 255,
            )
            params["encoder"][f"image{index}"] = self._encoder.init(keys[0], stack)
            if self._config.gate != "off":
                params["gate"][f"image{index}"] = self._gate.init(
                    keys[1], stack[..., : entry.shape[2]]
                )
        if self._vectors and self._config.vector_hidden:
            params["vectors"] = self._vector_network.init(
                jax.random.fold_in(key, 0), view["vector"]
            )
        return params, self.features(params, view)

    def initial_history(self, count: int) -> Any:
        """The frame stack at the start of an episode."""
        return self._stacker.initial_history(count)

    def observe(self, history: Any, observation: Arrays) -> tuple[Arrays, Any]:
        """The view, [N, 1, ...], for acting on `observation`, [N, ...], and the next history."""
        raw, history = self._stacker.observe(history, observation)
        view = {f"image{i}": self._crop(x[:, None], None) for i, x in enumerate(raw.maps)}
        return view | {"vector": raw.vector[:, None]}, history

    def viewed(self, batch: Rows, key: jax.Array | None, per_frame: bool = False) -> Rows:
        """[B, lead + T, ...] to [B, T, ...] with a view as observation. A `key` crops at random.

        The view gains `target<i>`: the newest frame or its clean twin, cropped as the input is.
        """
        rows = batch.map(lambda x: x[:, self.lead :])
        vectors = [rows.observation[entry.key] for entry in self._vectors]
        view = {"vector": jnp.concatenate([*vectors, jnp.zeros((*rows.valid.shape, 0))], -1)}
        for index, entry in enumerate(self.cameras):
            own = None if key is None else jax.random.fold_in(key, index)
            stacks = images.stack_each(batch.observation[entry.key], batch.is_first, self.lead + 1)
            target = rows.observation.get(CLEAN_IMAGE, rows.observation[entry.key])
            view[f"image{index}"] = self._crop(stacks, own, per_frame)
            view[f"target{index}"] = self._crop(target, own, per_frame)
        return rows._replace(observation=view)

    def features(self, params: Any, view: Arrays) -> jax.Array:
        """[B, T, ...] to float32 [B, T, F]."""
        vector = view["vector"]
        if params["vectors"]:
            vector = self._style.activate(self._vector_network(params["vectors"], vector))
        return jnp.concatenate([*self.image_features(params, view), vector], -1)

    def image_features(self, params: Any, view: Arrays) -> list[jax.Array]:
        """Each camera's, standardised, [B, T, features]."""
        parts = []
        for index in range(len(self.cameras)):
            own = {name: params[name].get(f"image{index}") for name in ("gate", "encoder")}
            stacks = view[f"image{index}"]
            features = slicing.map_slices(self._encode, self.slices(stacks), own, stacks)
            parts.append(standardise(features))
        return parts

    def masks(self, gate: Any, stacks: jax.Array) -> jax.Array:
        """A mask for each frame of a stack in [0, 1], [..., H, W, frames * C], in that shape."""
        frames = jnp.split(stacks.reshape(-1, *stacks.shape[-3:]), self.lead + 1, -1)
        masks = [jnp.broadcast_to(self._gate(gate, x), x.shape) for x in frames]
        return jnp.concatenate(masks, -1).reshape(stacks.shape)

    def slices(self, frames: jax.Array) -> int:
        """The slices in which a network should take [B, T, H, W, C]."""
        if choose_form(self.convolution) == Native():
            return 1
        batch, time, height, width, _ = frames.shape
        return slicing.count_slices(batch, time, _PIXELS_PER_SLICE // (height * width))

    def _encode(self, params: Any, stacks: jax.Array) -> jax.Array:
        x = stacks.reshape(-1, *stacks.shape[2:]) / 255
        if params["gate"]:
            x *= self.masks(params["gate"], x)
        return self._encoder(params["encoder"], x).reshape(*stacks.shape[:2], -1)

    def _crop(self, x: jax.Array, key: jax.Array | None, per_frame: bool = False) -> jax.Array:
        if self._view.same_crop_over_time and not per_frame:
            return self._view.window(x, key)
        windows = self._view.window(x.reshape(-1, *x.shape[2:]), key)
        return windows.reshape(*x.shape[:2], *windows.shape[1:])
