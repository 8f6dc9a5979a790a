"""LeWorldModel's networks as functions of a `TrainState`, for learning, plans and `load_model`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays, Outcome, Predictor
from jaxwm.agents.lewm import losses
from jaxwm.agents.lewm.networks import Encoder, ModelConfig, Projector, Transformer
from jaxwm.agents.parts.preprocessing import Preprocessor
from jaxwm.agents.parts.train_state import Normalisers, TrainState
from jaxwm.aliases import Params, PyTree
from jaxwm.backend.convolution import map_frames
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.nn.heads import Features
from jaxwm.nn.layers import MLP, Network, Precision, Style
from jaxwm.nn.normalisers import Normaliser

_HEAD_HIDDEN, _MAP_SIZE = (128, 128), 32


class Context(NamedTuple):
    """The last H latents of N rollouts, the newest last. All have had equally many steps."""

    latents: jax.Array  # [N, H, L].
    conditions: list[jax.Array]  # For each block, [N, H - 1, 6 L]: of the actions between those.
    length: jax.Array  # [N], how many of the latents there are so far.


class LatentModel(Predictor):
    """One step takes a `block` of actions. With a map, distances are counted in such steps."""

    lacks_observations = "LeWorldModel has no decoder"
    lacks_rewards = "LeWorldModel learns none, so give `plan` a goal"
    predicts_features = True

    def __init__(
        self,
        config: ModelConfig,
        spec: Spec,
        block: int,
        has_map: bool,
        has_inverse: bool,
        precision: Precision,
    ) -> None:
        self.config = config
        self.block = block
        self._spec = spec
        self._inputs = Preprocessor(spec)
        self._encoder = Network(Encoder(config.encoder, precision))
        self._projector = Network(Projector(config, precision))
        self._transformer = Network(Transformer(config, precision))
        head = functools.partial(MLP, _HEAD_HIDDEN, style=Style("silu"))
        self.map = Network(head(_MAP_SIZE)) if has_map else None
        self._inverse = Network(head(spec.action.size)) if has_inverse else None

    def init(self, key: jax.Array) -> tuple[Params, Normalisers]:
        """Fresh parameters, and the statistics of the actions and of both projectors."""
        keys, config = jax.random.split(key, 6), self.config
        raw, actions = (
            self._inputs.example(),
            jnp.zeros((1, 1, self.block * self._spec.action.size)),
        )
        encoder = self._encoder.init(keys[0], raw)
        features = jnp.zeros(jax.eval_shape(self._encoder, encoder, raw).shape)
        latent, moments = jnp.zeros((1, 1, config.latent)), Normaliser.create((config.hidden,))
        params = {
            "encoder": encoder,
            "encoder_projector": self._projector.init(keys[1], features, moments),
            "predictor": self._transformer.init(keys[2], latent, actions, None),
            "predictor_projector": self._projector.init(keys[3], latent, moments),
        }
        params |= {"map": self.map.init(keys[4], latent)} if self.map else {}
        if self._inverse:
            params["inverse"] = self._inverse.init(keys[5], jnp.zeros((1, 2 * config.latent)))
        normalisers = dict.fromkeys(("encoder_projector", "predictor_projector"), moments)
        return params, normalisers | {"action": Normaliser.create((self._spec.action.size,))}

    def of_windows(
        self, params: Params, actions: Normaliser, batch: Rows, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, Normalisers]:
        """A batch's latents, [B, T + 1, L], their predictions, [B, T, L], and its statistics."""
        size, length = batch.valid.shape
        frames = {k: x.reshape(size * length, *x.shape[2:]) for k, x in batch.observation.items()}
        features = self._features(params, frames).reshape(size, length, -1)
        latents, own = self._projector(params["encoder_projector"], features, batch.valid)
        taken = self._standardised(actions, batch.action[:, 1:])
        features = self._transformer(params["predictor"], latents[:, :-1], taken, key)
        predicted, other = self._projector(
            params["predictor_projector"], features, batch.valid[:, 1:]
        )
        return latents, predicted, {"encoder_projector": own, "predictor_projector": other}

    def inverse_errors(
        self, params: Params, actions: Normaliser, latents: jax.Array, blocks: jax.Array
    ) -> jax.Array:
        """Guessed minus taken actions, [B, T, A], for the blocks between latents, [B, T + 1, L].

        Two frames hardly show the order of a block's actions, so only their sum is asked for.
        """
        assert self._inverse
        taken = actions.normalise(blocks.reshape(*blocks.shape[:2], self.block, -1))
        change = jnp.concatenate([latents[:, :-1], jnp.diff(latents, axis=1)], -1)
        return self._inverse(params["inverse"], change) - taken.sum(2) / self.block**0.5

    def weights(self, state: TrainState) -> TrainState:
        return state.subset(*(name for name in state.params if name != "inverse"), "action")

    def observe(
        self, weights: TrainState, observation: Arrays, latent: PyTree, action: PyTree, key: PyTree
    ) -> Context:
        """As in the paper's plans, a context starts from one observation."""
        config = self.config
        now = self._project(weights, "encoder", self._features(weights.params, observation))
        condition = jnp.zeros((len(now), config.history - 1, 6 * config.latent))
        latents = now[:, None].repeat(config.history, 1)
        return Context(latents, [condition] * config.depth, jnp.ones(len(now), jnp.int32))

    def step(self, weights: TrainState, latent: Context, action: jax.Array, key: PyTree) -> Outcome:
        """`action` is a block, [N, block * A]."""
        params, history = weights.params["predictor"], self.config.history
        taken = self._standardised(weights.normalisers["action"], action)[:, None]
        newest = self._transformer(params, taken, method="conditions")
        conditions = [jnp.concatenate(x, 1) for x in zip(latent.conditions, newest, strict=True)]

        def from_last(length: int) -> Callable[[], jax.Array]:
            own = jax.tree.map(lambda x: x[:, -length:], (latent.latents, conditions))
            return lambda: self._transformer(params, *own, None, True, method="transform")

        features = jax.lax.switch(latent.length[0] - 1, [from_last(n + 1) for n in range(history)])
        latents = jnp.concatenate(
            [latent.latents, self._project(weights, "predictor", features)], 1
        )
        latents, conditions = jax.tree.map(lambda x: x[:, 1:], (latents, conditions))
        after = Context(latents, conditions, jnp.minimum(latent.length + 1, history))
        return Outcome(after, jnp.zeros(len(action)), jnp.ones(len(action)))

    def features(self, latent: Context) -> jax.Array:
        return latent.latents[:, -1]

    def distance_to(self, weights: TrainState, goal: Arrays) -> Callable[[PyTree], jax.Array]:
        if not (to_map := self.map):
            return super().distance_to(weights, goal)

        def place(latent: Context) -> jax.Array:
            return to_map(weights.params["map"], self.features(latent))

        target = place(self.observe(weights, goal, None, None, None))
        return lambda latent: losses.distance(place(latent), target)

    def _features(self, params: Params, observation: Arrays) -> jax.Array:
        frames = tuple(observation[entry.key] for entry in self._spec.images)
        raw = Features(self._inputs.vector(observation, batch_rank=1), frames)
        if self.config.encoder.kind != "vit":
            return self._encoder(params["encoder"], raw)
        pixels = sum(x.shape[1] * x.shape[2] for x in frames)
        return map_frames("auto", "lewm", self._encoder, params["encoder"], raw, pixels)

    def _project(self, weights: TrainState, owner: str, features: jax.Array) -> jax.Array:
        name = f"{owner}_projector"
        return self._projector(weights.params[name], features, weights.normalisers[name])[0]

    def _standardised(self, statistics: Normaliser, blocks: jax.Array) -> jax.Array:
        actions = blocks.reshape(*blocks.shape[:-1], self.block, -1)
        return statistics.normalise(actions).reshape(blocks.shape)
