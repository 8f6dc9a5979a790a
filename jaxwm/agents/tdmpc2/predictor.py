"""TD-MPC2's world model, for `jaxwm.load_model`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays
from jaxwm.agents.parts.preprocessing import Preprocessor
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.agents.predictor import Outcome, Predictor, count_of
from jaxwm.aliases import Params, PyTree
from jaxwm.models.latent_model import LatentModel

# From weights, a frame stack and an observation, to a latent and the next frame stack.
Perceive = Callable[[Params, PyTree, Arrays], PyTree]


class TDMPC2Predictor(Predictor):
    """TD-MPC2's model, which is deterministic. A latent comes with the last real frames."""

    lacks_observations = "TD-MPC2 has no decoder"
    predicts_features = True

    def __init__(self, model: LatentModel, inputs: Preprocessor, perceive: Perceive) -> None:
        self._model = model
        self._inputs = inputs
        self._perceive = perceive

    def weights(self, state: TrainState) -> Params:
        return state.subset("encoder", "dynamics", "reward", "termination").params

    def observe(
        self, weights: Params, observation: Arrays, latent: PyTree, action: PyTree, key: PyTree
    ) -> PyTree:
        empty = self._inputs.initial_history(count_of(observation))
        return self._perceive(weights, empty if latent is None else latent[1], observation)

    def step(self, weights: Params, latent: PyTree, action: jax.Array, key: PyTree) -> Outcome:
        model = self._model
        now, history = latent
        then = model.step(weights["dynamics"], now, action)
        continues = jnp.ones(len(action))
        if model.config.termination:
            continues = jax.nn.sigmoid(-model.termination_logit(weights["termination"], then))
        return Outcome((then, history), model.reward(weights["reward"], now, action), continues)

    def features(self, latent: PyTree) -> jax.Array:
        return latent[0]
