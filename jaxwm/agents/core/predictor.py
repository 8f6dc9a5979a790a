"""CoRe's world model, for `jaxwm.load_model`."""

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays
from jaxwm.agents.core.model import CoreLossConfig, CoreModel
from jaxwm.agents.core.perception import Perception
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.agents.predictor import Outcome, Predictor, count_of, normal_or_zeros
from jaxwm.aliases import Params, PyTree
from jaxwm.envs.spec import CLEAN_IMAGE

_NETWORKS = (*Perception.names, *CoreModel.filtering, "prior", "reward", "predictor", "decoder")


class CorePredictor(Predictor):
    """A latent comes with the last frames that were seen. Its episodes never end."""

    def __init__(self, model: CoreModel, perception: Perception, loss: CoreLossConfig) -> None:
        self._model = model
        self._perception = perception
        if not loss.pixels:
            self.lacks_observations = "it has no decoder, since agent.loss.pixels was 0"
        elif vectors := perception.spec.vectors:
            self.lacks_observations = f"CoRe's decoder draws frames, and not {vectors[0].key!r}"
        if not loss.reward:
            self.lacks_rewards = "it has no reward head, since agent.loss.reward was 0"

    def weights(self, state: TrainState) -> Params:
        return state.subset(*_NETWORKS).params

    def observe(
        self, weights: Params, observation: Arrays, latent: PyTree, action: PyTree, key: PyTree
    ) -> PyTree:
        perception, rssm, count = self._perception, self._model.rssm, count_of(observation)
        is_first = jnp.full((count, 1), latent is None)
        if latent is None:
            latent = rssm.initial(count), perception.initial_history(count)
            action = jnp.zeros((count, perception.spec.action.size))
        before, history = latent
        raw, history = perception.observe(history, observation)
        features = perception.features(weights, perception.view_of(raw))
        embedding = self._model.embed(weights, features)
        noise = normal_or_zeros(key, (count, 1, rssm.state_size))
        after, _ = rssm.observe(weights, before, embedding, action[:, None], is_first, noise)
        return jax.tree.map(lambda x: x[:, 0], after), history

    def step(self, weights: Params, latent: PyTree, action: jax.Array, key: PyTree) -> Outcome:
        before, history = latent
        noise = normal_or_zeros(key, before.state.shape)
        latent = self._model.rssm.imagine(weights, before, action, noise)[0], history
        reward = jnp.zeros(len(action))
        if not self.lacks_rewards:
            reward = self._model.reward(weights, self.features(latent))
        return Outcome(latent, reward, jnp.ones(len(action)))

    def features(self, latent: PyTree) -> jax.Array:
        return self._model.joined(*latent[0])

    def decode(self, weights: Params, latent: PyTree) -> Arrays:
        """The model sees a crop, so the edges of a frame repeat those of the crop."""
        perception = self._perception
        view = perception.view_of(perception.example())
        size = jax.eval_shape(perception.features, weights, view).shape[-1]
        predicted = self._model.predict(weights, self.features(latent), size)
        crops = {
            f"target{index}": view[f"image{index}"][..., : camera.shape[2]]
            for index, camera in enumerate(perception.spec.images)
        }
        decoded = self._model.decode(weights["decoder"], predicted, crops)
        observation = {}
        for name, camera in zip(crops, perception.spec.images, strict=True):
            slack = [a - b for a, b in zip(camera.shape, decoded[name].shape[1:], strict=True)]
            frame = jnp.pad(decoded[name], [(0, 0), *((x // 2, x - x // 2) for x in slack)], "edge")
            observation[camera.key] = jnp.round(255 * frame.clip(0, 1)).astype(jnp.uint8)
            if perception.has_clean_image:
                observation[CLEAN_IMAGE] = observation[camera.key]
        return observation
