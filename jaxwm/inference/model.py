"""A trained world model on its own: filter, imagine and plan in the environment's units."""

import dataclasses
import functools
import math
import numbers
import os
import zlib
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxwm import machine
from jaxwm.agents.base import Agent, Outcome, Predictor
from jaxwm.aliases import Array, PyTree
from jaxwm.backend.platforms import jit
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.envs.config import episode_limit
from jaxwm.envs.spaces import read_spec
from jaxwm.envs.spec import ActionSpec, Choices, Entry
from jaxwm.errors import UserError
from jaxwm.inference import costs, units
from jaxwm.integers import ceil_div
from jaxwm.planning import cem
from jaxwm.runs import run_folder
from jaxwm.runs.weights import Weights, read_weights

_ELITE_SHARE = 0.1
_MAX_HORIZON = 1000
_MAX_CANDIDATES = 10**6
# An action's entry with its noise, and the reward and the ending that follow it.
_BYTES_PER_ACTION = 24
# A scan's results are transposed and fetched, and a step holds its networks' activations.
_STEP_COPIES = 3
_STATE_COPIES = 16
_UNCHECKED_BYTES = 64 * 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class LatentState:
    """What a model believes of the world, or of each of a batch of worlds."""

    #: The belief as one vector, [F] or [N, F], for probes and plots.
    features: np.ndarray
    _arrays: PyTree = dataclasses.field(repr=False)  # The predictor's own, always [N, ...].
    _owner: int = dataclasses.field(repr=False)  # A checksum of the model's weights.

    @property
    def _count(self) -> int | None:
        return len(self.features) if self.features.ndim == 2 else None


@dataclasses.dataclass(frozen=True, eq=False)
class Future:
    """What a model expects of T actions, [T, ...] or [N, T, ...]. Row t follows action t."""

    #: The probability that each step's own state is not terminal.
    continues: np.ndarray
    #: The state after the last action, from which to go on.
    latent: LatentState
    _observations: Callable[[], Any] = dataclasses.field(repr=False)
    _rewards: Callable[[], np.ndarray] = dataclasses.field(repr=False)

    @functools.cached_property
    def observations(self) -> Any:
        """In the environment's form, such as a dict of arrays. They are decoded on first use."""
        return self._observations()

    @property
    def rewards(self) -> np.ndarray:
        """The reward of each decision, summed over the action repeat."""
        return self._rewards()


class Model:
    """A trained world model. All that it takes and gives is in the environment's form and units.

    Without a `seed`, its methods take the likeliest value of whatever is random. With one, they
    sample, and the same seed gives the same sample.
    """

    def __init__(self, weights: Weights) -> None:
        agent = weights.build_agent()
        self._predictor = predictor = require_predictor(agent, weights)
        self._source = dataclasses.replace(weights, arrays={})
        self._spec = weights.spec
        try:
            own = weights.restore(agent, predictor.weights)
        except UserError as error:
            if not weights.is_export:
                raise
            raise UserError(f"{weights.path} holds only a policy; export with --model") from error
        self._weights = jax.device_put(own)
        self._checksum = hash(tuple(zlib.crc32(x.tobytes()) for x in jax.tree.leaves(own)))
        compiled = functools.partial(jit, quick=weights.config.quick_compile)
        self._observe = compiled(self._observed)
        self._roll_out = compiled(self._rolled_out)
        self._decode = compiled(self._decoded)
        self._try_out = compiled(self._tried_out, static_argnames="decodes")
        self._features = compiled(predictor.features)
        #: The simulator steps that one of its steps stands for.
        self.action_repeat = weights.config.env.action_repeat

    def observe(
        self,
        observation: Any,
        latent: LatentState | None = None,
        action: Any = None,
        *,
        seed: int | None = None,
    ) -> LatentState:
        """The state at an episode's first `observation`, or after `action` was taken in `latent`.

        For a batch of N states, the observation and the action are [N, ...].
        """
        if (latent is None) != (action is None):
            raise UserError("observe takes a latent and the action taken in it, or neither")
        count = None if latent is None else self._checked(latent)._count
        if self._source.config.env.distraction.paired:
            observation = units.with_clean_image(observation)
        observation = units.read_observations(self._spec, observation, count)
        before = None if latent is None else latent._arrays
        if latent is not None:
            layout = () if count is None else (count,)
            action = units.read_actions(self._spec.action, action, layout).reshape(count or 1, -1)
        after = self._observe(self._weights, observation, before, action, _seed(seed))
        return self._latent(after, is_batch=count is not None)

    def imagine(self, latent: LatentState, actions: Any, *, seed: int | None = None) -> Future:
        """What follows `actions`, [T, ...], or each of N sequences of them, [N, T, ...]."""
        count = self._checked(latent)._count
        action = self._spec.action
        layouts: list[tuple] = [("T",), ("N", "T")] if count is None else [(count, "T")]
        if shape := getattr(actions, "shape", ()):  # Checking a huge array would copy it.
            self._require_room(1, math.prod(shape) // math.prod(action.source_shape), latent)
        scaled = units.read_actions(action, actions, *layouts)
        is_batch = scaled.ndim == 3
        scaled = scaled if is_batch else scaled[None]
        self._require_room(len(scaled), scaled.shape[1], latent)
        steps, last = self._roll_out(self._weights, latent._arrays, scaled, _seed(seed))

        def observations() -> Any:
            self._require_observations()
            self._require_room(len(scaled), scaled.shape[1], latent, decodes=True)
            return _fetched(self._decode(self._weights, steps.latent), is_batch)

        def rewards() -> np.ndarray:
            self._require_rewards()
            return _fetched(steps.reward, is_batch)

        continues = _fetched(steps.continues, is_batch)
        return Future(continues, self._latent(last, is_batch), observations, rewards)

    def decode(self, latent: LatentState) -> Any:
        """The observation that the model expects in a state, or in each of a batch."""
        self._require_observations()
        one_step = jax.tree.map(lambda x: x[:, None], self._checked(latent)._arrays)
        decoded = _fetched(self._decode(self._weights, one_step), is_batch=True)
        return jax.tree.map(lambda x: x[0, 0] if latent._count is None else x[:, 0], decoded)

    def plan(
        self,
        latent: LatentState,
        cost: Callable[[Any, jax.Array], jax.Array] | None = None,
        horizon: int = 12,
        *,
        candidates: int = 500,
        iterations: int = 8,
        seed: int = 0,
        action_mask: Any = None,
    ) -> np.ndarray:
        """The actions, [horizon, ...], of least cost, or of most predicted reward without a cost.

        `cost(observations, actions)` gets one rollout, [horizon, ...], and returns a JAX scalar.
        The search is the cross-entropy method, on the model's likeliest states. The plan is one
        that it has scored. A cost of infinity or NaN forbids a plan, and `UserError` says if all
        are. With masked actions, `action_mask` says which are allowed first.
        """
        if self._checked(latent)._count is not None:
            raise UserError("plan takes one state, and this is a batch")
        if not (cost is None or callable(cost)):
            raise UserError(f"cost must be a function, not {cost!r}; give a horizon as horizon=N")
        _require_whole("horizon", horizon, 1, _MAX_HORIZON)
        _require_whole("candidates", candidates, 1, _MAX_CANDIDATES)
        _require_whole("iterations", iterations, 1, _MAX_HORIZON)
        self._require_observations() if cost else self._require_rewards()
        self._require_room(candidates, horizon, latent, decodes=bool(cost))
        action = self._spec.action
        if self._spec.mask and action_mask is None:
            raise UserError("this model's actions are masked, so plan needs action_mask=")
        mask = self._spec.mask_in(units.read_mask(self._spec, None, action_mask, None))

        inputs = self._weights, latent._arrays, None if mask is None or not mask.any() else mask
        penalised = None

        def objective(sequences: Array, _: object = None) -> jax.Array:
            nonlocal penalised
            scores, rollouts = self._try_out(*inputs, sequences, decodes=bool(cost))
            if not cost:
                return scores
            penalised = penalised or costs.penalised_by(cost, *rollouts)
            return penalised(scores, *rollouts)

        space = cem.Categorical(action.choices.counts) if action.choices else cem.Continuous()
        elites = max(int(_ELITE_SHARE * candidates), 1)
        search = cem.CEMConfig(horizon, iterations, candidates, elites)
        start: Array = np.zeros((horizon, action.size), np.float32)
        key = _compiled_key(_seed(seed))
        finalists = np.array(
            cem.search(objective, space, start, key, search, cem.python_scan)[::-1]
        )
        best = np.asarray(cem.winner(finalists, objective(finalists)))
        if np.isnan(best).any():
            raise UserError("found no plan: every candidate's cost was infinite or NaN")
        return action.decode(best)

    def as_env(
        self,
        starts: gymnasium.Env | str | os.PathLike[str],
        *,
        max_steps: int | None = None,
        stochastic: bool = True,
    ) -> gymnasium.Env:
        """The model as a Gymnasium environment, whose steps are decisions.

        Args:
            starts: an environment or a dataset, which gives each first observation.
            max_steps: truncates episodes. By default, at the run's time limit or at 1,000 steps.
            stochastic: samples states and endings. Otherwise it takes the likeliest.
        """
        self._require_observations()
        self._require_rewards()
        if max_steps is not None:
            _require_whole("max_steps", max_steps, 1, 10**18)
        return ModelEnv(self, self._source, starts, max_steps, stochastic)

    def _observed(
        self, weights: PyTree, observation: PyTree, latent: PyTree, action: PyTree, seed: PyTree
    ) -> PyTree:
        return self._predictor.observe(weights, observation, latent, action, _key(seed))

    def _rolled_out(
        self, weights: PyTree, start: PyTree, actions: jax.Array, seed: PyTree
    ) -> tuple[Outcome, PyTree]:
        """The steps, [N, T, ...], of `actions`, [N, T, A], and the last latent."""
        count, length, _ = actions.shape

        def step(latent: PyTree, inputs: PyTree) -> tuple[PyTree, Outcome]:
            outcome = self._predictor.step(weights, latent, *inputs)
            kept = None if self._predictor.lacks_observations else outcome.latent
            return outcome.latent, outcome._replace(latent=kept)

        keys = None if seed is None else jax.random.split(_key(seed), length)
        start = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape[1:])), start)
        last, steps = jax.lax.scan(step, start, (actions.swapaxes(0, 1), keys))
        return jax.tree.map(lambda x: x.swapaxes(0, 1), steps), last

    def _decoded(self, weights: PyTree, latents: PyTree) -> PyTree:
        """The observations of `latents`, both [N, T, ...]. A step at a time bounds the memory."""
        by_step = jax.tree.map(lambda x: x.swapaxes(0, 1), latents)
        decoded = jax.lax.map(functools.partial(self._predictor.decode, weights), by_step)
        return units.own_observations(self._spec, {k: x.swapaxes(0, 1) for k, x in decoded.items()})

    def _tried_out(
        self, weights: PyTree, start: PyTree, mask: PyTree, sequences: jax.Array, decodes: bool
    ) -> tuple[jax.Array, tuple]:
        """The scores, [J], of `sequences`, [J, H, A], or if it `decodes` what their cost reads.

        Either way, a sequence whose first action is masked scores minus infinity.
        """
        steps, _ = self._rolled_out(weights, start, sequences, None)
        scores = jnp.zeros(len(sequences))
        rollouts: tuple = ()
        if decodes:
            actions = self._spec.action.for_environment(sequences)
            rollouts = self._decoded(weights, steps.latent), actions
        else:
            reached = jnp.cumprod(steps.continues[:, :-1], 1)
            scores = steps.reward[:, 0] + jnp.sum(reached * steps.reward[:, 1:], 1)
        if mask is not None:
            scores = jnp.where((sequences[:, 0] * (mask == 0)).any(-1), -jnp.inf, scores)
        return scores, rollouts

    def _latent(self, arrays: PyTree, is_batch: bool) -> LatentState:
        return LatentState(_fetched(self._features(arrays), is_batch), arrays, self._checksum)

    def _checked(self, latent: LatentState) -> LatentState:
        if not isinstance(latent, LatentState):
            kind = type(latent).__name__
            raise UserError(f"expected a state from `observe` or `imagine`, got {kind}")
        if latent._owner != self._checksum:
            raise UserError("this state is another model's; get one from this model's `observe`")
        return latent

    def _require_room(
        self, count: int, length: int, latent: LatentState, decodes: bool = False
    ) -> None:
        """Refuses `count` rollouts of `length` steps that would not fit in memory."""
        state = _size(latent._arrays) // (latent._count or 1)
        step = _BYTES_PER_ACTION * self._spec.action.size
        step += 0 if self._predictor.lacks_observations else state
        step += decodes * sum(4 * math.prod(entry.shape) for entry in self._spec.entries)
        size = count * (_STEP_COPIES * length * step + _STATE_COPIES * state)
        if size > _UNCHECKED_BYTES:
            limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
            advice = "use fewer sequences or candidates, or shorter ones"
            machine.require_room(size, f"{count * length:,} imagined steps need", advice, limit)

    def _require_observations(self) -> None:
        if reason := self._predictor.lacks_observations:
            raise UserError(f"the model of {self._source.path} predicts no observations: {reason}")

    def _require_rewards(self) -> None:
        if reason := self._predictor.lacks_rewards:
            raise UserError(f"the model of {self._source.path} predicts no rewards: {reason}")


def load_model(
    path: str | os.PathLike[str], step: int | str | None = None, *, trust: bool = False
) -> Model:
    """Loads the world model of a run folder, or of an export that was made with `--model`.

    `step` picks a checkpoint, by number or as "best". With `trust`, it imports the code that
    somebody else's folder names.
    """
    return Model(read_weights(path, step, trust))


def require_predictor(agent: Agent, weights: Weights) -> Predictor:
    """The agent's world model. Raises `UserError` if it has none."""
    if not (predictor := agent.predictor()):
        name = weights.config.name or type(weights.config.agent).__name__
        raise UserError(
            f"{weights.path} is a run of {name}, which learns no world model. PlaNet, Dreamer, "
            "TD-MPC2, CoRe and MBPO do"
        )
    return predictor


def _size(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _require_whole(name: str, value: object, low: int, high: int) -> None:
    if not (isinstance(value, numbers.Integral) and low <= int(value) <= high):
        raise UserError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")


def _seed(seed: int | None) -> np.ndarray | None:
    if seed is None:
        return None
    _require_whole("seed", seed, 0, 2**32 - 1)
    return np.array(seed, np.uint32)


def _key(seed: PyTree) -> PyTree:
    return None if seed is None else jax.random.key(seed)


_compiled_key = jax.jit(_key)  # One call in place of several.


def _fetched(tree: PyTree, is_batch: bool) -> PyTree:
    """A copy on the host, without its first axis unless that is the user's own batch."""
    return jax.tree.map(lambda x: np.array(x) if is_batch else np.array(x)[0], tree)


# A world model as a Gymnasium environment.


class ModelEnv(gymnasium.Env):
    """Each episode starts from a real observation, and is imagined from there."""

    def __init__(
        self,
        model: "Model",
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
