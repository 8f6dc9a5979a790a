"""DreamerV3's world model, for `jaxwm.load_model`."""

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.agents.predictor import Outcome, Predictor, count_of
from jaxwm.models.dreamer_model import DreamerModel
from jaxwm.models.rssm import Latent

_NETWORKS = ("encoder", "rssm", "reward", "continuation", "decoder")


class DreamerPredictor(Predictor):
    """Without a key, each categorical variable takes its likeliest class."""

    def __init__(self, model: DreamerModel, discount: float) -> None:
        self._model = model
        self._discount = discount
        if not model.config.decoder:
            self.lacks_observations = "it has no decoder, since agent.model.decoder was false"

    def weights(self, state: TrainState) -> TrainState:
        return state.subset(*_NETWORKS, *state.normalisers)

    def observe(
        self,
        weights: TrainState,
        observation: Arrays,
        latent: Latent | None,
        action: jax.Array | None,
        key: jax.Array | None,
    ) -> Latent:
        model, count = self._model, count_of(observation)
        if latent is None or action is None:
            latent = model.rssm.initial(count)
            action = jnp.zeros((count, model.spec.action.size))
        embedding = model.encode(weights.params, model.normalise(weights.normalisers, observation))
        return model.rssm.filter(
            weights.params["rssm"], latent, embedding, action, self._noise(key, latent)
        )

    def step(
        self, weights: TrainState, latent: Latent, action: jax.Array, key: jax.Array | None
    ) -> Outcome:
        model = self._model
        latent, _ = model.rssm.imagine(
            weights.params["rssm"], latent, action, self._noise(key, latent)
        )
        discount = jax.nn.sigmoid(model.discount_logit(weights.params, latent.features))
        continues = jnp.minimum(discount / self._discount, 1)
        return Outcome(latent, model.reward(weights.params, latent.features), continues)

    def features(self, latent: Latent) -> jax.Array:
        return latent.features

    def decode(self, weights: TrainState, latent: Latent) -> Arrays:
        return self._model.restore(weights.normalisers, self._model.decode(weights.params, latent))

    def _noise(self, key: jax.Array | None, latent: Latent) -> jax.Array:
        if key is None:
            return jnp.zeros_like(latent.state)
        return self._model.noise(key, len(latent.state))
