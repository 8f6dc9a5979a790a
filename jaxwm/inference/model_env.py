"""A world model as a Gymnasium environment."""

import dataclasses
import os
from typing import Any, Protocol

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from jaxwm.aliases import PyTree
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.envs.config import episode_limit
from jaxwm.envs.spaces import read_spec
from jaxwm.envs.spec import ActionSpec, Choices, Entry
from jaxwm.errors import UserError
from jaxwm.inference import units
from jaxwm.integers import ceil_div
from jaxwm.runs import run_folder
from jaxwm.runs.weights import Weights


class Simulating(Protocol):
    """What the environment needs of a `Model`."""

    def observe(self, observation: Any) -> Any: ...

    def imagine(self, latent: Any, actions: Any, *, seed: int | None) -> Any: ...


class ModelEnv(gymnasium.Env):
    """Each episode starts from a real observation, and is imagined from there."""

    def __init__(
        self,
        model: Simulating,
        source: Weights,
        starts: gymnasium.Env | str | os.PathLike[str],
        max_steps: int | None,
        stochastic: bool,
    ) -> None:
        spec, env = source.spec, source.config.env
        if env.family == "gym" and ":" in env.name and not (max_steps or source.is_trusted):
            run_folder.refuse_untrusted(source.path, [env.name])  # Its module has the time limit.
        self._model = model
        self._max_steps = max_steps or ceil_div(episode_limit(env), env.action_repeat)
        self._is_stochastic = stochastic
        self._latent: PyTree = None
        self._real: gymnasium.Env | None = None
        self.action_space = _action_space(spec.action)
        leaves = {entry.path: _entry_space(entry) for entry in spec.entries}
        self.observation_space = units.nested(leaves, (spaces.Dict, spaces.Tuple))
        if isinstance(starts, str | os.PathLike):
            blocks = Dataset(os.fspath(starts), DatasetConfig(strict=False)).blocks(spec)
            firsts = [{k: x[own.is_first] for k, x in own.observation.items()} for own in blocks]
            if not firsts:
                raise UserError(f"{starts} holds no episode to start from")
            joined = jax.tree.map(lambda *parts: np.concatenate(parts), *firsts)
            self._firsts = jax.device_get(units.own_observations(spec, joined))
        elif isinstance(starts, gymnasium.Env):
            theirs = read_spec(starts.observation_space, starts.action_space, env.action_limit, env)
            theirs = dataclasses.replace(theirs, mask=spec.mask)
            theirs.require_same(spec, f"the model of {source.path}")
            self._real = starts
            # A model predicts only its inputs.
            if not (theirs.left_out or env.observation_keys or spec.stored != spec.entries):
                self.observation_space = starts.observation_space
        else:
            kind = type(starts).__name__
            raise UserError(
                f"starts must be a Gymnasium environment or a dataset's path, not {kind}"
            )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if self._real:
            observation, _ = self._real.reset(seed=self._next_seed(), options=options)
        else:
            number = self.np_random.integers(len(jax.tree.leaves(self._firsts)[0]))
            observation = jax.tree.map(lambda x: x[number], self._firsts)
        self._latent = self._model.observe(observation)
        self._steps = 0
        return _within(self.observation_space, observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self._latent is None:
            raise UserError("the model's environment needs a reset before its first step")
        if isinstance(self.action_space, spaces.Box):
            action = np.clip(action, self.action_space.low, self.action_space.high)
        seed = self._next_seed() if self._is_stochastic else None
        future = self._model.imagine(self._latent, [action], seed=seed)
        self._latent = future.latent
        self._steps += 1
        threshold = self.np_random.random() if self._is_stochastic else 0.5
        terminated = bool(future.continues[0] <= threshold)
        observation = jax.tree.map(lambda x: x[0], future.observations)
        observation = _within(self.observation_space, observation)
        return observation, float(future.rewards[0]), terminated, self._steps >= self._max_steps, {}

    def close(self) -> None:
        if self._real:
            self._real.close()

    def _next_seed(self) -> int:
        return int(self.np_random.integers(2**32))


def _within(space: Any, value: PyTree) -> PyTree:
    """A copy of `value` with the space's types, and inside its bounds."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inside: Any = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        # An empty array is no part of what an agent sees.
        parts = {
            name: part.sample() if part.shape == (0,) else _within(part, value[name])
            for name, part in inside
        }
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)
        value = np.clip(value if space.dtype.kind == "f" else np.rint(value), *bounds)
    converted = np.array(value, space.dtype)
    return converted[()] if isinstance(space, spaces.Discrete) else converted


def _entry_space(entry: Entry) -> spaces.Space:
    if entry.choices:
        return _discrete_space(entry.choices, entry.source_shape)
    if entry.kind == "vector":
        return spaces.Box(-np.inf, np.inf, entry.source_shape)
    dtype = np.uint8 if entry.image_scale == 1 else np.float32
    return spaces.Box(0, 255 / entry.image_scale, entry.source_shape, dtype)


def _action_space(action: ActionSpec) -> spaces.Space:
    if action.choices:
        return _discrete_space(action.choices, action.source_shape)
    low, high = (
        np.reshape(x, action.source_shape).astype(action.source_dtype)
        for x in (action.low, action.high)
    )
    return spaces.Box(low, high, dtype=low.dtype.type)


def _discrete_space(choices: Choices, shape: tuple[int, ...]) -> spaces.Space:
    if not shape:
        return spaces.Discrete(choices.counts[0], start=choices.starts[0])
    counts, starts = (np.reshape(x, shape) for x in (choices.counts, choices.starts))
    return spaces.MultiDiscrete(counts, start=starts)
