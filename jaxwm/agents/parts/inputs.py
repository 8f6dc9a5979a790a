"""The encoder of the model-free agents: convolutions for frames, and a normaliser for vectors."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays
from jaxwm.agents.parts.preprocessing import CropConfig, Preprocessor
from jaxwm.agents.parts.train_state import Normalisers, TrainState, Updated
from jaxwm.agents.schedule import Budget, Job, Phase
from jaxwm.aliases import Params, Settings
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.key_rules import FOR_IMAGES, FOR_VECTORS, Needs
from jaxwm.maths.normaliser import Normaliser
from jaxwm.models.convolution import Form
from jaxwm.models.heads import Features, Trunk
from jaxwm.models.layers import Network, Precision
from jaxwm.settings import Several, Updates, Width

_MIN_STD = 0.1
_LIMIT = 10.0
_SURVEYED_STEPS = 2**17


@dataclasses.dataclass(frozen=True)
class InputConfig(CropConfig):
    """The `agent.inputs` section."""

    # Standardises vectors with the statistics of all steps so far, and clips them to 10.
    normalise: bool = False
    # The statistics of vectors freeze once they hold this many steps.
    normalise_until: Annotated[Updates, Needs("normalise"), FOR_VECTORS] = 100_000_000
    # Frames of each camera that are stacked.
    frames: Annotated[Several, FOR_IMAGES] = 3
    # Pads where a stride would miss the last row or column, and starts from full kernels, so that
    # the convolutions read every pixel. By default, unless the frame is cropped.
    keep_edges: Annotated[bool | None, FOR_IMAGES] = None
    # Channels of each convolution.
    channels: Annotated[Width, FOR_IMAGES] = 32
    # How convolutions are computed. Every form gives the same values.
    convolution: Annotated[Form, FOR_IMAGES] = "auto"

    def weight_settings(self, spec: Spec) -> Settings:
        """The settings that weights depend on."""
        keys = ["normalise"] if spec.vectors else []
        if spec.images:
            keys += ["frames", "crop", "keep_edges"]
        return {f"agent.inputs.{key}": getattr(self, key) for key in keys}


class Inputs(Preprocessor):
    """Encodes raw features for an actor or a critic."""

    def __init__(self, config: InputConfig, spec: Spec, precision: Precision = "float32") -> None:
        super().__init__(spec, config.frames)
        self.config = config
        self.precision = precision
        self._normalises = config.normalise and bool(spec.vectors)
        channels = 4 * (config.channels,)
        keeps_edges = config.keep_edges is not False
        self._trunk = Network(Trunk(channels, (2,), 0, config.convolution, precision, keeps_edges))

    def raw_features(self, observation: Arrays, maps: tuple[jax.Array, ...]) -> Features:
        """Also has the privileged state, unless this is a saved policy that acts without one."""
        given = [observation[x.key] for x in self.spec.privileged if x.key in observation]
        privileged = jnp.concatenate(given, -1) if given else None
        return super().raw_features(observation, maps)._replace(privileged=privileged)

    def initial_state(self) -> TrainState:
        """A state that has only the normaliser."""
        if not self._normalises:
            return TrainState.create()
        return TrainState.create({"vector": Normaliser.create((self.vector_size,))})

    def init_trunk(self, key: jax.Array) -> tuple[Params, Features]:
        """Convolutions for each camera, and features of the shapes that they give."""
        raw = self.example()
        trunk = {
            f"image{i}": self._trunk.init(jax.random.fold_in(key, i), self._cropped(frames, None))
            for i, frames in enumerate(raw.maps)
        }
        return trunk, self.encode(trunk, {}, raw)

    def encode(
        self, trunk: Params, normalisers: Normalisers, raw: Features, key: jax.Array | None = None
    ) -> Features:
        """The features that heads read. With a `key`, as in training, crops are random."""
        vector = raw.vector
        if "vector" in normalisers:
            vector = jnp.clip(normalisers["vector"].normalise(vector, _MIN_STD), -_LIMIT, _LIMIT)
        maps = []
        for index, frames in enumerate(raw.maps):
            cropped = self._cropped(frames, None if key is None else jax.random.fold_in(key, index))
            maps.append(self._trunk(trunk[f"image{index}"], cropped))
        return raw._replace(vector=vector, maps=tuple(maps))

    def fit_normaliser(self, state: TrainState, batch: Rows, _: jax.Array) -> Updated:
        """Takes in the observations from which the steps of `batch` were taken."""
        normaliser = state.normalisers["vector"]
        vector = self.vector({key: x[:, -2] for key, x in batch.observation.items()}, 1)
        is_open = normaliser.rows < self.config.normalise_until
        normaliser = normaliser.update(vector, batch.valid[:, -1] & is_open)
        return state.with_entries(normalisers={"vector": normaliser}), {}

    def phases_before(self, budget: Budget, keeps_dataset: bool = True) -> list[Phase]:
        """The phase that fits the normaliser to the dataset, if there are both."""
        if not (self._normalises and budget.has_dataset):
            return []
        size = min(budget.training_steps or _SURVEYED_STEPS, _SURVEYED_STEPS)
        draw = Draw("survey", size, source="dataset" if keeps_dataset else "replay")
        return [Phase("statistics", [Job("fit", self.fit_normaliser, draw)], 1, evaluates=False)]

    def online_jobs(self, budget: Budget, every: int) -> list[Job]:
        """The job that keeps the normaliser up to date with collected steps, if there is one."""
        job = budget.on_rollouts("statistics", self.fit_normaliser, every, length=2)
        return [job] if self._normalises else []

    def _cropped(self, frames: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.config.window(frames, key) / 255
