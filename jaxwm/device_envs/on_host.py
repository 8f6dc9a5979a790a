"""Steps a JAX environment from Python, for videos and whatever else takes one step at a time."""

import copy
import importlib
from typing import Any, Self

import gymnasium
import jax
import numpy as np

from jaxwm.aliases import Array, PyTree
from jaxwm.device_envs import playground
from jaxwm.device_envs.environment import JaxEnvironment, numbers, reset_key
from jaxwm.device_envs.forms import adapt
from jaxwm.device_envs.physics import Physics
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.simulators import StepResult, resized_frame
from jaxwm.errors import UserError


class PhysicsError(Exception):
    """The simulation has left the finite numbers. `Environment` knows this error by its name."""


class JaxSimulator:
    """A `Simulator` around what a factory has returned, or else around a Playground task."""

    def __init__(self, config: EnvConfig, env: Any = None) -> None:
        form = adapt(playground.load(config) if env is None else env, config)
        #: The same environment, for compiled loops.
        self.compiled = JaxEnvironment(form, config)
        self.observation_space: gymnasium.Space = form.observation_space
        self.action_space: gymnasium.Space = form.action_space
        self.time_limit = form.time_limit
        self._config = config
        self._reset = jax.jit(self._traced_reset)
        self._step = jax.jit(self._traced_step)
        self._physics: Physics = ()
        self._renderers: dict[int, Any] = {}

    def twin(self) -> Self:
        """Another copy, which shares this one's programs and renderers."""
        return copy.copy(self)

    def reset(self, seed: int) -> PyTree:
        self._physics, observation = self._reset(np.uint32(seed))
        return _finite(jax.device_get(observation))

    def step(self, action: np.ndarray | int) -> StepResult:
        self._physics, result = self._step(self._physics, np.asarray(action))
        observation, reward, terminated, truncated, info = jax.device_get(result)
        _finite((observation, reward))
        return observation, reward, bool(terminated), bool(truncated), info

    def render(self, size: int) -> np.ndarray:
        env = self.compiled.form.env
        state = self.compiled.layout.unpack(self._physics)
        if hasattr(env, "mj_model") and hasattr(state, "data"):
            return self._draw_with_mujoco(env.mj_model, state.data, size)
        # gymnax and Brax each have a `render` of another kind.
        is_of_library = hasattr(env, "step_env") or hasattr(state, "pipeline_state")
        if is_of_library or not hasattr(env, "render"):
            raise UserError("to be filmed, it needs an image, or a render(state) that returns one")
        return resized_frame(np.asarray(env.render(state)), size)

    def close(self) -> None:
        while self._renderers:
            self._renderers.popitem()[1].close()

    def _traced_reset(self, seed: Array) -> tuple[Physics, PyTree]:
        state, observation = self.compiled.form.reset(reset_key(seed))
        return self.compiled.layout.pack(state), observation

    def _traced_step(self, physics: Physics, action: Array) -> tuple[Physics, PyTree]:
        layout = self.compiled.layout
        after = self.compiled.form.step(layout.unpack(physics), action)
        offered = {**after.info, **after.metrics}
        info = numbers(after.metrics) | {key: offered[key] for key in self._config.info_targets}
        result = after.observation, after.reward, after.terminated, after.truncated, info
        return layout.pack(after.state), result

    def _draw_with_mujoco(self, model: Any, data: Any, size: int) -> np.ndarray:
        mujoco = importlib.import_module("mujoco")
        if size not in self._renderers:
            self._renderers[size] = mujoco.Renderer(model, size, size)
        posed = mujoco.MjData(model)
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            setattr(posed, name, np.asarray(getattr(data, name)))
        mujoco.mj_forward(model, posed)
        self._renderers[size].update_scene(posed, 0 if model.ncam else -1)
        return self._renderers[size].render()


def _finite(values: PyTree) -> PyTree:
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(values)):
        raise PhysicsError("an observation or a reward is not finite")
    return values
