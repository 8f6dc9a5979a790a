"""A trained world model on its own: filter, imagine and plan in the environment's units."""

import dataclasses
import functools
import math
import os
import zlib
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np

from jaxwm.aliases import Array, PyTree
from jaxwm.backend.platforms import jit
from jaxwm.errors import UserError
from jaxwm.inference import planner, rollouts, units
from jaxwm.inference.controller import Controller, purpose_of
from jaxwm.inference.model_env import ModelEnv
from jaxwm.inference.planner import Judge, Problem, Search, Situation, require_whole
from jaxwm.planning import cem
from jaxwm.runs.weights import Weights, read_weights

# From one rollout's observations and actions, to a number or numbers.
Function = Callable[..., Any]

_USUAL_HORIZON, _USUAL_BLOCKS = 12, 5


@dataclasses.dataclass(frozen=True, eq=False)
class LatentState:
    """What a model believes of the world, or of each of a batch of worlds."""

    #: The belief as one vector, [F] or [N, F], for probes and plots.
    features: np.ndarray
    _arrays: PyTree = dataclasses.field(repr=False)  # The predictor's own, always [N, ...].
    _owner: int = dataclasses.field(repr=False)  # A checksum of the model's weights.
    _action: Array = dataclasses.field(default=None, repr=False)  # The last one, [N, A].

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
    _observations: Callable[[bool], Any] = dataclasses.field(repr=False)
    _rewards: Callable[[], np.ndarray] = dataclasses.field(repr=False)

    @functools.cached_property
    def observations(self) -> Any:
        """In the environment's form, such as a dict of arrays. They are decoded on first use."""
        return self._observations(False)

    @property
    def intervals(self) -> tuple[Any, Any]:
        """For a model from `jaxwm fit`: the lower and the upper ends of 90% intervals."""
        pair = self.observations, self._observations(True)
        return jax.tree.map(np.subtract, *pair), jax.tree.map(np.add, *pair)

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
        self._rollouts, own = rollouts.restored(weights)
        self._source = dataclasses.replace(weights, arrays={})
        self._spec = weights.spec
        self._weights = jax.device_put(own)
        self._checksum = hash(tuple(zlib.crc32(x.tobytes()) for x in jax.tree.leaves(own)))
        compiled = functools.partial(jit, quick=weights.config.quick_compile)
        self._observe = compiled(self._rollouts.observed)
        self._roll_out = compiled(self._rollouts.rolled_out)
        self._decode = compiled(self._rollouts.shown, static_argnames="widths")
        self._try_out = compiled(Search.tried_out, static_argnums=(0, 3))
        self._features = compiled(self._rollouts.predictor.features)
        #: For a model of a log: the names of its `outputs`, `inputs` and `disturbances`, in order,
        #: and the `period` of its rows.
        self.columns = weights.spec.columns
        #: The simulator steps that one of its steps stands for.
        self.action_repeat = weights.config.env.action_repeat
        #: The actions that it takes at once. `imagine` and `plan` need a multiple of this.
        self.block = self._rollouts.predictor.block

    def observe(
        self,
        observation: Any,
        latent: LatentState | None = None,
        action: Any = None,
        *,
        seed: int | None = None,
        disturbances: Any = None,
    ) -> LatentState:
        """The state at an episode's first `observation`, or after `action` was taken in `latent`.

        For a batch of N states, the observation and the action are [N, ...]. A log's
        `disturbances` are those that were measured as the action was taken.
        """
        if (latent is None) != (action is None):
            raise UserError("observe takes a latent and the action taken in it, or neither")
        if latent is None and disturbances is not None:
            raise UserError("disturbances go with an action, so a first observation takes none")
        count = None if latent is None else self._checked(latent)._count
        observation = units.read_observations(self._spec, self._with_frames(observation), count)
        before = None if latent is None else latent._arrays
        if latent is not None:
            layout = () if count is None else (count,)
            action = units.read_whole_actions(self._spec, action, disturbances, layout)
            action = action.reshape(count or 1, -1)
        after = self._observe(self._weights, observation, before, action, _seed(seed))
        return self._latent(after, count is not None, action)

    def imagine(
        self,
        latent: LatentState,
        actions: Any,
        *,
        seed: int | None = None,
        disturbances: Any = None,
    ) -> Future:
        """What follows `actions`, [T, ...], or each of N sequences of them, [N, T, ...].

        A log's `disturbances` are [W], [T, W] or [N, T, W], or else the actions' last entries.
        """
        count, start, own = self._checked(latent)._count, latent._arrays, self._rollouts
        layouts: list[tuple] = [("T",), ("N", "T")] if count is None else [(count, "T")]
        if shape := getattr(actions, "shape", ()):  # Checking a huge array would copy it.
            own.require_room(
                1, math.prod(shape) // math.prod(self._spec.action.source_shape), start
            )
        scaled = units.read_whole_actions(self._spec, actions, disturbances, *layouts)
        is_batch = scaled.ndim == 3
        scaled = scaled if is_batch else scaled[None]
        own.require_room(len(scaled), scaled.shape[1], start)
        steps, last = self._roll_out(self._weights, start, scaled, _seed(seed))

        def observations(widths: bool) -> Any:
            own.require_observations()
            if widths and not own.predictor.has_intervals:
                own.refuse("has no intervals", "take the quantiles of samples, with a seed")
            own.require_room(len(scaled), scaled.shape[1], start, decodes=True)
            return _fetched(self._decode(self._weights, steps.latent, widths=widths), is_batch)

        def rewards() -> np.ndarray:
            own.require_rewards()
            return _fetched(steps.reward, is_batch)

        continues = _fetched(steps.continues, is_batch)
        return Future(continues, self._latent(last, is_batch, scaled[:, -1]), observations, rewards)

    def decode(self, latent: LatentState) -> Any:
        """The observation that the model expects in a state, or in each of a batch."""
        self._rollouts.require_observations()
        one_step = jax.tree.map(lambda x: x[:, None], self._checked(latent)._arrays)
        decoded = _fetched(self._decode(self._weights, one_step), is_batch=True)
        return jax.tree.map(lambda x: x[0, 0] if latent._count is None else x[:, 0], decoded)

    def plan(
        self,
        latent: LatentState,
        cost: Function | None = None,
        horizon: int | None = None,
        *,
        goal: Any = None,
        constraint: Function | None = None,
        margin: float | None = None,
        caution: float = 0.0,
        limits: tuple[Any, Any] | None = None,
        disturbances: Any = None,
        candidates: int = 500,
        iterations: int = 8,
        seed: int = 0,
        action_mask: Any = None,
    ) -> np.ndarray:
        """The actions, [horizon, ...], of least cost, or else of most predicted reward.

        The search is the cross-entropy method, on the model's likeliest states. The plan is one
        that it has scored. `UserError` says if it finds none that is allowed.

        Args:
            latent: where the plan starts.
            cost: takes one rollout's observations and actions, [horizon, ...], to a JAX scalar.
                Infinity or NaN forbids a plan.
            horizon: the decisions in the plan. By default 12, or for LeWorldModel five blocks.
            goal: an observation. The distance from it after each step adds to the cost.
            constraint: takes the same to numbers, all of which must be at most 0.
            margin: where it can, the plan keeps the constraint even if the observations are off by
                this many half widths of their intervals. By default 1.5, if the model has those.
            caution: adds this times the variance among an ensemble's members to the cost.
            limits: (low, high) for the actions. By default their bounds, or the range of the log.
            disturbances: a log's, as [W] or as a forecast, [T, W]. The last value is held. By
                default, that is the last one that the state has seen.
            candidates: the sequences that are scored in each round.
            iterations: the rounds.
            seed: for the candidates.
            action_mask: with masked actions, those that are allowed first.
        """
        if self._checked(latent)._count is not None:
            raise UserError("plan takes one state, and this is a batch")
        planner.require_functions(cost, constraint)
        if horizon is None:
            horizon = _USUAL_HORIZON if self.block == 1 else _USUAL_BLOCKS * self.block
        problem = Problem(horizon, candidates, iterations, caution, margin, limits)
        goal = None if goal is None else units.read_goal(self._spec, self._with_frames(goal), None)
        search = Search.create(self._rollouts, problem, bool(cost), bool(constraint), bool(goal))
        self._rollouts.require_room(candidates, horizon, latent._arrays, search.decodes)
        if self._spec.mask and action_mask is None:
            raise UserError("this model's actions are masked, so plan needs action_mask=")
        mask = self._spec.mask_in(units.read_mask(self._spec, None, action_mask, None))
        mask = None if mask is None or not mask.any() else mask
        if disturbances is None and self._spec.disturbances and latent._action is not None:
            forecast: Array = latent._action[:, -self._spec.disturbances :].repeat(horizon, 0)
        else:
            forecast = units.read_forecast(self._spec, disturbances, horizon)
        situation = Situation(self._weights, latent._arrays, mask, forecast, caution or None, goal)
        judge = None

        def objective(sequences: Array, _: object = None) -> jax.Array:
            nonlocal judge
            tried = self._try_out(search, situation, sequences, not (cost or goal))
            if not search.decodes:
                return tried.scores
            judge = judge or jax.device_put(planner.judge_of(cost, constraint, margin, tried))
            return _judged(judge, tried)

        start: Array = np.zeros((horizon, search.controls.size), np.float32)
        key = _compiled_key(_seed(seed))
        found = cem.search(objective, search.space, start, key, search.config, cem.python_scan)
        finalists = np.array(found[::-1])
        best, score = map(np.asarray, cem.winner(finalists, objective(finalists)))
        if np.isnan(best).any():
            raise UserError("found no plan: every candidate's cost was infinite or NaN")
        if constraint and not planner.is_feasible(score):
            raise UserError("found no plan that keeps the constraint")
        return search.controls.decode(best)

    def controller(
        self,
        cost: Function | None = None,
        horizon: int = 12,
        *,
        setpoint: Any = None,
        constraint: Function | None = None,
        margin: float | None = None,
        caution: float = 0.0,
        limits: tuple[Any, Any] | None = None,
        candidates: int = 128,
        iterations: int = 4,
    ) -> Controller:
        """A policy that plans at every step, from its last plan. The arguments are as for `plan`.

        The cost and the constraint may take a setpoint as a third argument. This is the first one.
        """
        problem = Problem(horizon, candidates, iterations, caution, margin, limits)
        purpose = purpose_of(cost, constraint, margin)
        return Controller(self._source, self._rollouts, self._weights, problem, purpose, setpoint)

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
        self._rollouts.require_observations()
        self._rollouts.require_rewards()
        if max_steps is not None:
            require_whole("max_steps", max_steps, 1, 10**18)
        return ModelEnv(self, self._source, starts, max_steps, stochastic)

    def _with_frames(self, observation: Any) -> Any:
        is_paired = self._source.config.env.distraction.paired
        return units.with_clean_image(observation) if is_paired else observation

    def _latent(self, arrays: PyTree, is_batch: bool, action: Array = None) -> LatentState:
        features = _fetched(self._features(arrays), is_batch)
        return LatentState(features, arrays, self._checksum, action)

    def _checked(self, latent: LatentState) -> LatentState:
        if not isinstance(latent, LatentState):
            kind = type(latent).__name__
            raise UserError(f"expected a state from `observe` or `imagine`, got {kind}")
        if latent._owner != self._checksum:
            raise UserError("this state is another model's; get one from this model's `observe`")
        return latent


def load_model(
    path: str | os.PathLike[str], step: int | str | None = None, *, trust: bool = False
) -> Model:
    """Loads the world model of a run folder, or of an export that was made with `--model`.

    `step` picks a checkpoint, by number or as "best". With `trust`, it imports the code that
    somebody else's folder names.
    """
    return Model(read_weights(path, step, trust))


def _seed(seed: int | None) -> np.ndarray | None:
    if seed is None:
        return None
    require_whole("seed", seed, 0, 2**32 - 1)
    return np.array(seed, np.uint32)


_compiled_key = jax.jit(rollouts.key_of)  # One call in place of several.
_judged = jax.jit(Judge.__call__)


def _fetched(tree: PyTree, is_batch: bool) -> PyTree:
    """A copy on the host, without its first axis unless that is the user's own batch."""
    return jax.tree.map(lambda x: np.array(x) if is_batch else np.array(x)[0], tree)
