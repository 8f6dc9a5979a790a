"""From observations to features: stacked, cropped frames and standardised vectors."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays, Metrics
from jaxwm.agents.parts.frames import CropConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.agents.schedule import Budget, Job, Phase
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.maths import images
from jaxwm.maths.normaliser import Normaliser
from jaxwm.models.convolution import Form
from jaxwm.models.heads import Features, Network, Trunk
from jaxwm.models.layers import Precision
from jaxwm.settings import Several, Updates, Width

_MIN_STD, _LIMIT = 0.1, 10.0
_SURVEYED_STEPS = 2**17
_IMAGE_KEYS = ("frames", "crop", "random_crop", "padding", "keep_edges", "channels", "convolution")


@dataclasses.dataclass(frozen=True)
class InputConfig(CropConfig):
    """The `agent.inputs` section."""

    # Standardises vectors with the statistics of all steps so far, and clips them to 10.
    normalise: bool = False
    # The statistics freeze once they hold this many steps.
    normalise_until: Updates = 100_000_000
    # Frames of each camera that are stacked.
    frames: Several = 3
    # Pads where a stride would miss the last row or column, and starts from full kernels, so that
    # the convolutions read every pixel. By default, unless the frame is cropped.
    keep_edges: bool | None = None
    # Channels of each convolution.
    channels: Width = 32
    # How convolutions are computed. Every form gives the same values.
    convolution: Form = "auto"

    def unused(self, spec: Spec) -> dict[str, str]:
        """The keys that would do nothing, and why."""
        keys: dict[str, str] = {}
        if not spec.images:
            keys |= {f"agent.inputs.{key}": "there are no images" for key in _IMAGE_KEYS}
        elif not self.random_crop:
            keys["agent.inputs.padding"] = "agent.inputs.random_crop is off"
        if not self.normalise:
            keys["agent.inputs.normalise_until"] = "agent.inputs.normalise is off"
        elif not spec.vectors:
            keys["agent.inputs.normalise*"] = "there are no vectors"
        return keys

    def weight_settings(self, spec: Spec) -> dict[str, Any]:
        """The settings that weights depend on."""
        keys = ["normalise"] if spec.vectors else []
        if spec.images:
            keys += ["frames", "crop", "keep_edges"]
        return {f"agent.inputs.{key}": getattr(self, key) for key in keys}


class Transitions(NamedTuple):
    """B steps, each from `now` to `then`."""

    now: Features
    action: jax.Array  # [B, A].
    reward: jax.Array  # [B].
    then: Features
    is_terminal: jax.Array  # [B] bool. A time limit is not terminal.
    weight: jax.Array  # [B], in every mean. Zero for padding.


class History(NamedTuple):
    """The frames before the current one, per camera [N, frames - 1, H, W, C]."""

    frames: tuple[jax.Array, ...]
    is_empty: jax.Array  # [N] bool.


class Inputs:
    """Raw features hold stacks of uint8 frames and plain vectors. `encode` finishes them."""

    def __init__(self, config: InputConfig, spec: Spec, precision: Precision = "float32") -> None:
        self.config, self._spec, self.precision = config, spec, precision
        self._frames = config.frames if spec.images else 1
        self._vector_size = sum(entry.shape[0] for entry in spec.vectors)
        self._normalises = config.normalise and bool(spec.vectors)
        layers, keeps_edges = (4 * (config.channels,), (2,), 0), config.keep_edges is not False
        self._trunk = Network(Trunk(*layers, config.convolution, precision, keeps_edges))
        #: The rows that hold one step.
        self.length = self._frames + 1

    def initial_state(self) -> Learned:
        """A state that has only the normaliser."""
        shapes = {"vector": (self._vector_size,)} if self._normalises else {}
        return Learned.empty({name: Normaliser.create(shape) for name, shape in shapes.items()})

    def init_trunk(self, key: jax.Array) -> tuple[dict[str, Any], Features]:
        """Convolutions for each camera, and features of the shapes that they give."""
        observation = {e.key: jnp.zeros((1, *e.shape), e.dtype) for e in self._spec.entries}
        raw, _ = self.observe(self.initial_history(1), observation)
        trunk = {
            f"image{i}": self._trunk.init(jax.random.fold_in(key, i), self._cropped(frames, None))
            for i, frames in enumerate(raw.maps)
        }
        return trunk, self.encode(trunk, {}, raw)

    def initial_history(self, count: int) -> History | tuple[()]:
        """The carry for the start of an episode."""
        if self._frames == 1:
            return ()
        shapes = ((count, self._frames - 1, *entry.shape) for entry in self._spec.images)
        return History(
            tuple(jnp.zeros(shape, jnp.uint8) for shape in shapes), jnp.ones(count, bool)
        )

    def observe(self, history: Any, observation: Arrays) -> tuple[Features, Any]:
        """The raw features for acting on `observation`, [N, ...], and the next history."""
        newest = tuple(observation[entry.key] for entry in self._spec.images)
        if self._frames == 1:
            return Features(self._vector(observation), newest), history
        stacks, kept = [], []
        for earlier, frame in zip(history.frames, newest, strict=True):
            earlier = jax.vmap(jnp.where)(history.is_empty, frame[:, None], earlier)
            frames = jnp.concatenate([earlier, frame[:, None]], 1)
            stacks.append(jnp.concatenate(jnp.unstack(frames, axis=1), -1))
            kept.append(frames[:, 1:])
        history = History(tuple(kept), jnp.zeros_like(history.is_empty))
        return Features(self._vector(observation), tuple(stacks)), history

    def transitions(self, batch: Rows) -> Transitions:
        """Steps, [B, length, ...], with raw features."""

        def features(rows: Rows) -> Features:
            vector = self._vector({key: x[:, -1] for key, x in rows.observation.items()})
            cameras = (rows.observation[entry.key] for entry in self._spec.images)
            return Features(vector, tuple(images.stack_frames(x, rows.is_first) for x in cameras))

        now = features(batch.map(lambda x: x[:, :-1]))
        then = features(batch.map(lambda x: x[:, 1:]))
        last = batch.map(lambda x: x[:, -1])
        weight = last.valid.astype(jnp.float32)
        return Transitions(now, last.action, last.reward, then, last.is_terminal, weight)

    def encode(
        self, trunk: Any, normalisers: dict[str, Normaliser], raw: Features, key: Any = None
    ) -> Features:
        """What heads read. With a `key`, as in training, crops are random."""
        vector, maps = raw.vector, []
        if "vector" in normalisers:
            vector = jnp.clip(normalisers["vector"].normalise(vector, _MIN_STD), -_LIMIT, _LIMIT)
        for index, frames in enumerate(raw.maps):
            cropped = self._cropped(frames, None if key is None else jax.random.fold_in(key, index))
            maps.append(self._trunk(trunk[f"image{index}"], cropped))
        return Features(vector, tuple(maps), raw.absorbing)

    def fit_normaliser(self, state: Learned, batch: Rows, _: jax.Array) -> tuple[Learned, Metrics]:
        """Takes in the observations from which the steps of `batch` were taken."""
        normaliser = state.normalisers["vector"]
        vector = self._vector({key: x[:, -2] for key, x in batch.observation.items()})
        is_open = normaliser.rows < self.config.normalise_until
        normaliser = normaliser.update(vector, batch.valid[:, -1] & is_open)
        return state.holding(normalisers={"vector": normaliser}), {}

    def phases_before(self, budget: Budget, source: Any = "dataset") -> list[Phase]:
        """Fits the normaliser, if there is one, to the dataset, if there is one."""
        if not (self._normalises and budget.has_dataset):
            return []
        size = min(budget.training_steps or _SURVEYED_STEPS, _SURVEYED_STEPS)
        draw = Draw("survey", size, source=source)
        return [Phase("statistics", [Job("fit", self.fit_normaliser, draw)], 1, evaluates=False)]

    def online_jobs(self, budget: Budget, every: int) -> list[Job]:
        """Keeps the normaliser, if there is one, up to date with the collected steps."""
        job = budget.on_rollouts("statistics", self.fit_normaliser, every, length=2)
        return [job] if self._normalises else []

    def _vector(self, observation: Arrays) -> jax.Array:
        count = len(next(iter(observation.values())))
        parts = [observation[entry.key] for entry in self._spec.vectors]
        return jnp.concatenate(parts, -1) if parts else jnp.zeros((count, 0))

    def _cropped(self, frames: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.config.window(frames, key) / 255
