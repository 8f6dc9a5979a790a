"""MBPO's ensemble, for `jaxwm.load_model`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays
from jaxwm.agents.mbpo import endings
from jaxwm.agents.mbpo.dynamics import Dynamics
from jaxwm.agents.parts.preprocessing import Preprocessor
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.agents.predictor import Outcome, Predictor
from jaxwm.aliases import PyTree


class EnsemblePredictor(Predictor):
    """Its latent is the observation itself. Without a key it takes the mean of the elites."""

    def __init__(
        self,
        dynamics: Dynamics,
        inputs: Preprocessor,
        terminates: Callable[[TrainState, jax.Array], jax.Array],
    ) -> None:
        self._dynamics = dynamics
        self._inputs = inputs
        self._terminates = terminates

    def weights(self, state: TrainState) -> TrainState:
        return state.subset("model", endings.NAME)

    def observe(
        self, weights: TrainState, observation: Arrays, latent: PyTree, action: PyTree, key: PyTree
    ) -> jax.Array:
        return self._inputs.vector(observation, batch_rank=1)

    def step(
        self, weights: TrainState, latent: jax.Array, action: jax.Array, key: jax.Array | None
    ) -> Outcome:
        inputs = jnp.c_[latent, action]
        if key is None:
            change = self._dynamics.predict(weights, inputs, weights.findings["model"]).mean.mean(0)
        else:
            change = self._dynamics.sample(weights, inputs, key)
        latent += change[:, :-1]
        return Outcome(latent, change[:, -1], 1.0 - self._terminates(weights, latent))

    def features(self, latent: jax.Array) -> jax.Array:
        return latent

    def decode(self, weights: TrainState, latent: jax.Array) -> Arrays:
        return self._inputs.split(latent)
