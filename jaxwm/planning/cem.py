"""The cross-entropy method over action sequences, for one environment. Batch it with `vmap`.

The defaults are PlaNet's planner. Warm starts, correlated noise and kept elites are from iCEM
(Pinneri et al. 2020).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.aliases import PyTree
from jaxwm.backend.control_flow import spread
from jaxwm.errors import UserError
from jaxwm.nn.distributions import as_gumbel
from jaxwm.settings import Batch, Needs, NonNegative, Range, Several

_IF_CONTINUOUS = Needs("spec.action.low", "the actions are discrete")


@dataclasses.dataclass(frozen=True)
class CEMConfig:
    """The size and manner of the search."""

    # Decisions in each plan that the planner scores.
    horizon: Several = 12
    # The planner's rounds of sampling and refitting, for each decision.
    iterations: Several = 10
    # Action sequences that the planner scores in each round.
    candidates: Batch = 1000
    # The number of best sequences to which the planner fits its next round's distribution.
    elites: Batch = 100
    # The number of best sequences that compete again in the planner's next round.
    kept_elites: Annotated[int, Range(0, 10**6)] = 0
    # Starts the planner from the previous decision's plan, moved on by one step.
    warm_start: bool = False
    # The planner's noise has power 1 / frequency ** this over time: 0 is white, 2 a random walk.
    noise_colour: NonNegative = 0.0
    # Multiplies the noise of the planner's first round. At 2, most of its actions lie on a bound.
    noise_scale: Annotated[float, Range(1e-3, 1e3), _IF_CONTINUOUS] = 1.0

    def check(self) -> None:
        """Refuses counts that contradict each other."""
        if not self.kept_elites <= self.elites <= self.candidates:
            raise UserError(
                f"the planner needs kept_elites ({self.kept_elites}) <= elites ({self.elites}) "
                f"<= candidates ({self.candidates})"
            )


@dataclasses.dataclass(frozen=True)
class Continuous:
    """Searches [-1, 1] with a Gaussian: a mean and a standard deviation, each [H, A]."""

    first_std: float = 1.0

    def start(self, guess: jax.Array, scale: float = 1.0) -> PyTree:
        """The first distribution, around `guess`, [H, A]. Zeros favour nothing."""
        return guess, jnp.full_like(guess, scale * self.first_std)

    def sample(self, distribution: PyTree, noise: jax.Array) -> jax.Array:
        """Turns standard normal `noise`, [J, H, A], into actions."""
        mean, std = distribution
        return jnp.clip(mean + std * noise, -1, 1)

    def fit(self, elites: jax.Array) -> PyTree:
        """The distribution of `elites`, [K, H, A]."""
        return elites.mean(0), jnp.sqrt(elites.var(0) + 1e-6)

    def mode(self, distribution: PyTree) -> jax.Array:
        """The likeliest plan, [H, A]."""
        return distribution[0]


@dataclasses.dataclass(frozen=True)
class Refining(Continuous):
    """For a warm start: some candidates stay very near the mean, and others stray far."""

    def start(self, guess: jax.Array, scale: float = 1.0) -> PyTree:
        # A plan that has been moved on lacks its last action, so the one before is held.
        return super().start(jnp.concatenate([guess[:-1], guess[-2:][:1]]), scale)

    def sample(self, distribution: PyTree, noise: jax.Array) -> jax.Array:
        scales = np.geomspace(0.1, 2, len(noise), dtype=np.float32)
        return super().sample(distribution, noise * scales[:, None, None])


@dataclasses.dataclass(frozen=True)
class Categorical:
    """Searches one-hot blocks of the given sizes with unnormalised probabilities, [H, A]."""

    counts: tuple[int, ...]

    def start(self, guess: jax.Array, scale: float = 1.0) -> jax.Array:
        return 1 + guess

    def sample(self, distribution: jax.Array, noise: jax.Array) -> jax.Array:
        # Gumbel noise made from the normal noise keeps its correlation in time.
        return self.mode(jnp.log(distribution) + as_gumbel(noise))

    def fit(self, elites: jax.Array) -> jax.Array:
        return elites.mean(0) + 1e-3

    def mode(self, distribution: jax.Array) -> jax.Array:
        blocks = jnp.split(distribution, np.cumsum(self.counts)[:-1], -1)
        return jnp.concatenate([jax.nn.one_hot(b.argmax(-1), b.shape[-1]) for b in blocks], -1)


Space = Continuous | Categorical
Objective = Callable[[jax.Array, jax.Array], jax.Array]


def plan(
    objective: Objective,
    space: Space,
    previous: jax.Array,
    key: jax.Array,
    config: CEMConfig,
    scan: Callable = jax.lax.scan,
) -> jax.Array:
    """The sequence of actions, [H, A], that has scored best. It is NaN if none has a score.

    A score of NaN or minus infinity forbids a sequence.

    Args:
        objective: takes candidates, [J, H, A], and a key to their scores, [J].
        space: the kind of action.
        previous: [H, A], the plan of one decision ago, or zeros. Only a warm start reads it.
        key: for the candidates and the objective.
        config: the size and manner of the search.
        scan: runs the rounds. `python_scan` calls `objective` with real arrays, and not traced.
    """
    return scored_plan(objective, space, previous, key, config, scan)[0]


def scored_plan(
    objective: Objective,
    space: Space,
    previous: jax.Array,
    key: jax.Array,
    config: CEMConfig,
    scan: Callable = jax.lax.scan,
) -> tuple[jax.Array, jax.Array]:
    """`plan`, and its score."""
    mean, best = search(objective, space, previous, key, config, scan)
    # The objective gets as many sequences as in a round, and needs no second program.
    finalists = jnp.broadcast_to(best, (config.candidates, *best.shape)).at[1:].set(mean)
    return winner(finalists, objective(finalists, jax.random.fold_in(key, config.iterations)))


@jax.jit
def winner(finalists: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The better of the first two `finalists`, [J, H, A], and its score. NaN if both are forbidden.

    The elites may lie on both sides of what is forbidden, so their mean has to be scored too.
    """
    scores = _ranked(scores[:2])
    return jnp.where(scores.max() > -jnp.inf, finalists[scores.argmax()], jnp.nan), scores.max()


def search(
    objective: Objective,
    space: Space,
    previous: jax.Array,
    key: jax.Array,
    config: CEMConfig,
    scan: Callable = jax.lax.scan,
) -> tuple[jax.Array, jax.Array]:
    """The rounds of `plan`. Returns the last elites' mean and the best candidate, each [H, A]."""
    chex.assert_shape(previous, (config.horizon, None))

    def improve(state: Search, key: jax.Array) -> tuple[Search, None]:
        candidates, objective_key = _propose(space, config, state, key)
        return _refit(space, config, state, candidates, objective(candidates, objective_key)), None

    state, _ = scan(improve, *_start(space, config, previous, key))
    return space.mode(state.distribution), state.best


class Search(NamedTuple):
    """What one round leaves for the next."""

    distribution: PyTree
    kept: jax.Array  # [kept elites, H, A].
    best: jax.Array  # [H, A].
    record: jax.Array  # Its score.


# Under `python_scan`, each of these is one call in place of dozens.
_compiled = functools.partial(jax.jit, static_argnums=(0, 1))


@_compiled
def _start(
    space: Space, config: CEMConfig, previous: jax.Array, key: jax.Array
) -> tuple[Search, jax.Array]:
    """The state before the first round, and each round's key."""
    guess = jnp.zeros_like(previous)
    if config.warm_start:
        guess = guess.at[:-1].set(previous[1:])
    first_key, rounds_key = jax.random.split(key)
    distribution = space.start(guess, config.noise_scale)
    noise = coloured_noise(first_key, (config.kept_elites, *guess.shape), config.noise_colour)
    kept = space.sample(distribution, noise)
    if config.warm_start:
        kept = kept.at[:1].set(space.mode(distribution))
    keys = jax.random.split(rounds_key, config.iterations)
    return Search(distribution, kept, guess, jnp.float32(-jnp.inf)), keys


@_compiled
def _propose(
    space: Space, config: CEMConfig, state: Search, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A round's candidates, [J, H, A], and the key for their objective."""
    draw_key, objective_key = jax.random.split(key)
    shape = config.candidates - config.kept_elites, *state.best.shape
    fresh = space.sample(state.distribution, coloured_noise(draw_key, shape, config.noise_colour))
    return spread(jnp.concatenate([state.kept, fresh])), objective_key


@_compiled
def _refit(
    space: Space, config: CEMConfig, state: Search, candidates: jax.Array, scores: jax.Array
) -> Search:
    chex.assert_shape(scores, (config.candidates,))
    scores, places = jax.lax.top_k(_ranked(scores), config.elites)
    elites = candidates[places]
    best = jnp.where(scores[0] >= state.record, elites[0], state.best)
    record = jnp.maximum(scores[0], state.record).astype(state.record.dtype)
    return Search(space.fit(elites), elites[: config.kept_elites], best, record)


def _ranked(scores: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(scores), -jnp.inf, scores)


def python_scan(step: Callable, carry: PyTree, inputs: jax.Array) -> tuple[PyTree, None]:
    """`jax.lax.scan` as a plain loop, for a `step` that has no output."""
    for own in inputs:
        carry, _ = step(carry, own)
    return carry, None


def coloured_noise(key: jax.Array, shape: tuple[int, ...], colour: float) -> jax.Array:
    """Standard normal noise, [J, H, A], whose power along H is 1 / frequency ** colour."""
    white = jax.random.normal(key, shape)
    return jnp.einsum("ts,jsa->jta", colouring(shape[1], colour), white) if colour else white


def colouring(horizon: int, colour: float) -> np.ndarray:
    """[H, H]: the matrix that gives white noise this colour."""
    # The period is twice the horizon, so that a plan's end is not tied to its start.
    frequency = np.maximum(np.fft.rfftfreq(2 * horizon), 1 / (2 * horizon))
    by_lag = np.fft.irfft((frequency / frequency[0]) ** -colour)
    lags = np.abs(np.subtract.outer(np.arange(horizon), np.arange(horizon)))
    return np.linalg.cholesky(by_lag[lags] / by_lag[0] + 1e-9 * np.eye(horizon)).astype(np.float32)
