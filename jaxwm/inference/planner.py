"""What `Model.plan` and a controller share: trying out candidates, and ranking them."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.aliases import PyTree
from jaxwm.envs.spec import ActionSpec
from jaxwm.errors import UserError
from jaxwm.inference import costs, units
from jaxwm.inference.costs import Traced
from jaxwm.inference.rollouts import Rollouts
from jaxwm.planning import cem

_ELITE_SHARE = 0.1
_MAX_HORIZON = 1000
_MAX_CANDIDATES = 10**6
#: In half widths of the 90% interval. For normal errors, this leaves under 1% beyond it.
USUAL_MARGIN = 1.5
# A plan that lacks its margin scores about this, and one that breaks the constraint about that.
_TIGHT, _BROKEN = -1e22, -1e26


@dataclasses.dataclass(frozen=True)
class Problem:
    """The settings of a search, as the user has given them."""

    horizon: int
    candidates: int
    iterations: int
    caution: float = 0.0
    margin: float | None = None
    limits: Any = None


class Situation(NamedTuple):
    """Where a search starts."""

    weights: PyTree
    start: PyTree  # One latent, [1, ...].
    mask: PyTree  # [1, A], or None.
    forecast: PyTree  # [H, W] as an agent's actions, or None.
    caution: PyTree  # A number, or None for 0.
    goal: PyTree = None  # One observation, [1, ...].


class Tried(NamedTuple):
    """J candidates, and what the model expects of them, in the environment's form."""

    scores: jax.Array  # [J], before any cost.
    observations: PyTree  # [J, H, ...], or None if nothing reads them.
    actions: PyTree
    half_widths: PyTree


class Judge(NamedTuple):
    """A user's cost and constraint."""

    cost: Traced | None
    constraint: Traced | None
    margin: float

    def __call__(self, tried: Tried, setpoint: PyTree = None) -> jax.Array:
        """[J]: any plan that keeps the constraint beats any other, and then any with a margin."""

        def each(function: Traced, observations: PyTree) -> jax.Array:
            return jax.vmap(function, (0, 0, None))(observations, tried.actions, setpoint)

        scores = tried.scores - each(self.cost, tried.observations) if self.cost else tried.scores
        if not (constraint := self.constraint):
            return scores

        def excess(side: float) -> jax.Array:
            moved = tried.observations
            if side:
                moved = jax.tree.map(
                    lambda x, y: x + side * self.margin * y, moved, tried.half_widths
                )
            return jnp.maximum(each(constraint, moved), 0).reshape(len(scores), -1).sum(1)

        def ranked(base: float, excess: jax.Array, others: jax.Array) -> jax.Array:
            return jnp.where(excess == 0, others, base * (1 + jnp.log(excess) / 200))

        kept = scores.clip(_TIGHT / 4)
        if tried.half_widths is not None:
            kept = ranked(_TIGHT, excess(1) + excess(-1), kept)
        return jnp.where(scores > -jnp.inf, ranked(_BROKEN, excess(0), kept), -jnp.inf)


def is_feasible(score: PyTree) -> PyTree:
    """Whether a `Judge`'s score is that of a plan that keeps the constraint."""
    return score > _BROKEN / 4


class Search(NamedTuple):
    """All that fixes the programs of a search. It can be a static argument."""

    rollouts: Rollouts
    config: cem.CEMConfig
    controls: ActionSpec  # What is chosen, within its limits.
    decodes: bool
    has_margin: bool

    @classmethod
    def create(
        cls,
        rollouts: Rollouts,
        problem: Problem,
        has_cost: bool,
        has_constraint: bool,
        has_goal: bool = False,
    ) -> "Search":
        """Checks a problem against a model."""
        require_whole("horizon", problem.horizon, 1, _MAX_HORIZON)
        require_whole("candidates", problem.candidates, 1, _MAX_CANDIDATES)
        require_whole("iterations", problem.iterations, 1, _MAX_HORIZON)
        for name, value in ("caution", problem.caution), ("margin", problem.margin or 0):
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise UserError(f"{name} must be a number from 0, not {value!r}")
        predictor = rollouts.predictor
        if has_cost or has_constraint:
            rollouts.require_observations()
        if not (has_cost or has_goal):
            rollouts.require_rewards()
        if problem.caution and not predictor.has_doubt:
            rollouts.refuse("takes no caution", "it is no ensemble, as those of MBPO and sysid are")
        if problem.margin and not has_constraint:
            raise UserError("margin needs a constraint")
        if problem.margin and not predictor.has_intervals:
            rollouts.refuse("takes no margin", "it has no intervals, as that of `jaxwm fit` has")
        elites = max(int(_ELITE_SHARE * problem.candidates), 1)
        config = cem.CEMConfig(problem.horizon, problem.iterations, problem.candidates, elites)
        has_margin = has_constraint and predictor.has_intervals and problem.margin != 0
        controls = units.controls_within(rollouts.spec, problem.limits)
        return cls(rollouts, config, controls, has_cost or has_constraint, has_margin)

    @property
    def space(self) -> cem.Space:
        """The kind of action."""
        choices = self.controls.choices
        if choices:
            return cem.Categorical(choices.counts)
        return cem.Refining() if self.config.warm_start else cem.Continuous()

    def whole_actions(self, chosen: jax.Array, forecast: PyTree) -> jax.Array:
        """The model's actions, [..., H, A], for the search's own, [..., H, U]."""
        action, controls = self.rollouts.spec.action, self.controls
        if controls != action:
            padding = action.low[controls.size :]
            low, high = (
                action.scale(np.array(x + padding))[: controls.size]
                for x in (controls.low, controls.high)
            )
            chosen = chosen * (high - low) / 2 + (high + low) / 2
        if forecast is None:
            return chosen
        measured = jnp.broadcast_to(forecast, (*chosen.shape[:-1], forecast.shape[-1]))
        return jnp.concatenate([chosen, measured], -1)

    def tried_out(self, situation: Situation, sequences: jax.Array, is_rewarded: bool) -> Tried:
        """Rolls out `sequences`, [J, H, U]. One whose first action is masked scores -inf."""
        rollouts, (weights, start, mask, forecast, caution, goal) = self.rollouts, situation
        actions = self.whole_actions(sequences, forecast)
        steps, _ = rollouts.rolled_out(weights, start, actions, None)
        scores = jnp.zeros(len(sequences))
        if is_rewarded:
            reached = jnp.cumprod(steps.continues[:, :-1], 1)
            scores = steps.reward[:, 0] + jnp.sum(reached * steps.reward[:, 1:], 1)
        if goal is not None:
            distance = rollouts.predictor.distance_to(weights, goal)
            scores -= rollouts.measured(weights, start, actions, distance).sum(0)
        if caution is not None:
            before = jax.tree.map(
                lambda x, y: jnp.roll(y, 1, 1).at[:, 0].set(x), start, steps.latent
            )
            doubts = jax.vmap(rollouts.predictor.doubt, (None, 1, 1))(weights, before, actions)
            scores -= caution * doubts.sum(0)
        if mask is not None:
            scores = jnp.where((sequences[:, 0] * (mask == 0)).any(-1), -jnp.inf, scores)
        if not self.decodes:
            return Tried(scores, None, None, None)
        half_widths = (
            rollouts.shown(weights, steps.latent, widths=True) if self.has_margin else None
        )
        own = self.controls.for_environment(sequences)
        return Tried(scores, rollouts.shown(weights, steps.latent), own, half_widths)


def judge_of(
    cost: Callable | None,
    constraint: Callable | None,
    margin: float | None,
    like: Tried,
    setpoint: PyTree = None,
) -> Judge:
    """Traces the user's functions, for rollouts of the shapes in `like`."""
    pair = like.observations, like.actions
    one = *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), pair), setpoint

    def traced(name: str, function: Callable | None) -> Traced | None:
        if function is None:
            return None
        count = 3 if setpoint is not None and takes_setpoint(function) else 2
        return costs.traced(name, lambda *given: function(*given[:count]), *one)

    usual = USUAL_MARGIN if margin is None else float(margin)
    return Judge(traced("cost", cost), traced("constraint", constraint), usual)


def takes_setpoint(function: Callable | None) -> bool:
    """Whether it has a third argument with no default, or one that is named so."""
    third = list(inspect.signature(function).parameters.values())[2:3] if function else []
    return any(
        x.name == "setpoint" or (x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD)
        for x in third
    )


def require_functions(cost: object, constraint: object) -> None:
    """Refuses a cost or a constraint that cannot be called."""
    if not (cost is None or callable(cost)):
        raise UserError(f"cost must be a function, not {cost!r}; give a horizon as horizon=N")
    if not (constraint is None or callable(constraint)):
        raise UserError(f"constraint must be a function, not {constraint!r}")


def require_whole(name: str, value: object, low: int, high: int) -> None:
    """Refuses anything but a whole number in a range."""
    if not (isinstance(value, numbers.Integral) and low <= int(value) <= high):
        raise UserError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
