"""The one front end for pixels and vectors: it stacks and crops frames, and joins vectors."""

import dataclasses
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import Arrays
from jaxwm.aliases import PyTree, Settings
from jaxwm.data.rows import Rows
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.nn import observation
from jaxwm.nn.heads import Features
from jaxwm.settings import FOR_IMAGES, Needs, NoneOrSeveral, Range, Several

# 84 of 100 pixels, as in RAD (Laskin et al. 2020).
_PUBLISHED_CROP = 0.84
# DrQ's shift (Kostrikov et al. 2021). A small frame is usually a board, where each cell has its
# own meaning, and is not shifted.
_MAX_SHIFT = 4
_PIXELS_PER_SHIFT = 16
_MIN_SHIFTED_SIDE = 32


@dataclasses.dataclass(frozen=True)
class CropConfig:
    """How frames are stacked and cropped: at the centre to act, and at random to train."""

    # Frames of each camera that are stacked.
    frames: Annotated[Several, FOR_IMAGES] = 1
    # The share of a frame's height and width that is kept. Where it is none: all of it, but 0.84
    # for a dm_control body that its camera keeps in the middle.
    crop: Annotated[Annotated[float, Range(0.5, 1)] | None, FOR_IMAGES] = None
    # Trains on crops at random offsets.
    random_crop: Annotated[bool, FOR_IMAGES] = True
    # Pixels by which the edges are repeated before a random crop is taken. By default up to 4
    # around an uncropped frame of at least 32x32, or 3 for TD-MPC2 on dm_control.
    padding: Annotated[NoneOrSeveral | None, Needs("random_crop"), FOR_IMAGES] = None

    def defaults_for(self, env: EnvConfig, section: str, edges_key: str) -> Settings:
        """The published crop where frames have a margin for it. Elsewhere every pixel counts."""
        crop = self.crop or (_PUBLISHED_CROP if env.has_margin else 1.0)
        defaults: Settings = {f"{section}.crop": crop, edges_key: crop == 1}
        if env.has_margin or crop < 1:
            defaults[f"{section}.padding"] = 0
        return defaults

    @property
    def has_room(self) -> bool:
        """Whether a window can move."""
        return (self.crop or 1) < 1 or self.padding != 0

    def size(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The window's height and width, for frames of [..., H, W, C]."""
        return tuple(round((self.crop or 1) * side) for side in shape[-3:-1])

    def shift(self, shape: tuple[int, ...]) -> int:
        """`padding`, or its default for frames of [..., H, W, C]."""
        side = min(shape[-3:-1])
        usual = min(side // _PIXELS_PER_SHIFT, _MAX_SHIFT) if side >= _MIN_SHIFTED_SIDE else 0
        return usual if self.padding is None else self.padding

    def window(self, frames: jax.Array, key: jax.Array | None) -> jax.Array:
        """[B, ..., H, W, C] to [B, ..., *size, C]. With a `key`, as in training, at B offsets."""
        size = self.size(frames.shape)
        if key is None or not self.random_crop:
            return observation.crop(frames, size, None)
        shift = self.shift(frames.shape)
        widths = [(0, 0)] * (frames.ndim - 3) + [(shift, shift), (shift, shift), (0, 0)]
        return observation.crop(jnp.pad(frames, widths, mode="edge"), size, key)

    def describe(self, shape: tuple[int, ...]) -> str:
        """What the networks see of a frame, [H, W, C]."""
        size = self.size(shape)
        notes = [str((*size, shape[2] * self.frames))]
        if size != shape[:2]:
            notes.append(f"cropped from {shape[0]}x{shape[1]}")
        if self.frames > 1:
            notes.append(f"{self.frames} frames stacked")
        if self.random_crop and (shift := self.shift(shape)):
            notes.append(f"shifted by up to {shift} in training")
        return ", ".join(notes)


class Transitions(NamedTuple):
    """A batch of B steps."""

    obs: Features
    action: jax.Array  # [B, A].
    reward: jax.Array  # [B].
    next_obs: Features
    is_terminal: jax.Array  # [B] bool. A time limit is not terminal.
    weight: jax.Array  # [B], in every mean. Zero for padding.


class FrameHistory(NamedTuple):
    """The frames before the current one, per camera [N, frames - 1, H, W, C]."""

    frames: tuple[jax.Array, ...]
    is_empty: jax.Array  # [N] bool.


class Preprocessor:
    """Makes raw features: a stack of uint8 frames for each camera, and one vector."""

    def __init__(self, spec: Spec, frames: int = 1) -> None:
        self.spec = spec
        self.frames = frames if spec.images else 1
        self.vector_size = sum(entry.shape[0] for entry in spec.vectors)
        #: The rows that hold one step.
        self.length = self.frames + 1

    def initial_history(self, count: int) -> FrameHistory | tuple[()]:
        """The carry for the start of an episode."""
        if self.frames == 1:
            return ()
        shapes = [(count, self.frames - 1, *entry.shape) for entry in self.spec.images]
        frames = tuple(jnp.zeros(shape, jnp.uint8) for shape in shapes)
        return FrameHistory(frames, jnp.ones(count, bool))

    def example(self) -> Features:
        """Raw features of zeros, [1, ...]."""
        observation = {e.key: jnp.zeros((1, *e.shape), e.dtype) for e in self.spec.stored}
        return self.observe(self.initial_history(1), observation)[0]

    def observe(self, history: PyTree, observation: Arrays) -> tuple[Features, PyTree]:
        """The raw features for acting on `observation`, [N, ...], and the next history."""
        newest = tuple(observation[entry.key] for entry in self.spec.images)
        if self.frames == 1:
            return self.raw_features(observation, newest), history
        windows = []
        for earlier, frame in zip(history.frames, newest, strict=True):
            earlier = jax.vmap(jnp.where)(history.is_empty, frame[:, None], earlier)
            windows.append(jnp.concatenate([earlier, frame[:, None]], 1))
        stacks = tuple(jnp.concatenate(jnp.unstack(x, axis=1), -1) for x in windows)
        history = FrameHistory(tuple(x[:, 1:] for x in windows), jnp.zeros_like(history.is_empty))
        return self.raw_features(observation, stacks), history

    def transitions(self, batch: Rows) -> Transitions:
        """The step that ends each window of `batch`, [B, length, ...], with raw features."""

        def features(rows: Rows) -> Features:
            newest = {key: x[:, -1] for key, x in rows.observation.items()}
            cameras = (rows.observation[entry.key] for entry in self.spec.images)
            stacks = tuple(observation.stack_frames(x, rows.is_first) for x in cameras)
            return self.raw_features(newest, stacks)

        obs = features(batch.map(lambda x: x[:, :-1]))
        next_obs = features(batch.map(lambda x: x[:, 1:]))
        last = batch.map(lambda x: x[:, -1])
        weight = last.valid.astype(jnp.float32)
        return Transitions(obs, last.action, last.reward, next_obs, last.is_terminal, weight)

    def raw_features(self, observation: Arrays, maps: tuple[jax.Array, ...]) -> Features:
        """The raw features of `observation`, [N, ...], whose frames are stacked in `maps`."""
        vector = self.vector(observation, batch_rank=1)
        return Features(vector, maps, mask=self.spec.mask_in(observation))

    def vector(self, observation: Arrays, batch_rank: int) -> jax.Array:
        """All the vectors of an observation with `batch_rank` leading axes, joined: [..., D]."""
        batch = next(iter(observation.values())).shape[:batch_rank]
        parts = [observation[entry.key] for entry in self.spec.vectors]
        return jnp.concatenate(parts, -1) if parts else jnp.zeros((*batch, 0))

    def split(self, vector: jax.Array) -> Arrays:
        """The inverse of `vector`."""
        edges = np.cumsum([entry.shape[0] for entry in self.spec.vectors])[:-1]
        keys = [entry.key for entry in self.spec.vectors]
        return dict(zip(keys, jnp.split(vector, edges, -1), strict=True))
