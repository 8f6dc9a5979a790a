"""Model predictive path integral control (Williams et al. 2015), as TD-MPC2 uses it.

It plans for one environment. Batch it with `vmap`.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxwm.aliases import PyTree
from jaxwm.backend.control_flow import spread
from jaxwm.errors import UserError
from jaxwm.settings import Batch, NoneOrSeveral, NonNegative, Range, Several

# An action with at least this many entries is long.
LONG_ACTION = 20


@dataclasses.dataclass(frozen=True)
class MPPIConfig:
    """The size and manner of the search. The defaults are TD-MPC2's."""

    # Decisions in each plan, after which Q values the rest.
    horizon: Several = 3
    # The planner's rounds of sampling and refitting, for each decision.
    iterations: Several = 6
    # Further rounds for an action of 20 entries or more.
    long_action_iterations: NoneOrSeveral = 2
    # Action sequences that the planner scores in each round.
    candidates: Batch = 512
    # How many of the candidates are rollouts of the policy prior.
    proposals: Annotated[int, Range(0, 10**6)] = 24
    # The number of best sequences to which the planner fits its next round's distribution.
    elites: Batch = 64
    # Elites are weighted by the softmax of this times their scores.
    sharpness: NonNegative = 0.5
    # The limits of the search's standard deviation. Each decision starts from the upper one.
    std_range: tuple[float, float] = (0.05, 2.0)

    def check(self) -> None:
        """Refuses counts and limits that contradict each other."""
        if self.elites > self.candidates or self.proposals >= self.candidates:
            raise UserError(
                f"the planner's candidates ({self.candidates}) must be at least its elites "
                f"({self.elites}), and more than its proposals ({self.proposals})"
            )
        if not 0 < self.std_range[0] <= self.std_range[1]:
            raise UserError(f"the planner's std_range {self.std_range} must be positive and rise")

    def rounds(self, action_size: int) -> int:
        """The iterations for an action of this length."""
        return self.iterations + self.long_action_iterations * (action_size >= LONG_ACTION)


class Noise(NamedTuple):
    """All that is random in a search of I rounds."""

    candidates: jax.Array  # [I, candidates - proposals, H, A], standard normal.
    objective: PyTree  # [I, ...], for the objective in each round.
    choice: jax.Array  # [elites], standard Gumbel.


class Plan(NamedTuple):
    """The last round's distribution, and one of its elites. Each is [H, A]."""

    mean: jax.Array
    std: jax.Array
    actions: jax.Array


def draw_noise(key: jax.Array, objective: PyTree, action_size: int, config: MPPIConfig) -> Noise:
    """The noise of one search, around that of its `objective`."""
    normal_key, choice_key = jax.random.split(key)
    fresh = config.candidates - config.proposals
    shape = (config.rounds(action_size), fresh, config.horizon, action_size)
    choice = jax.random.gumbel(choice_key, (config.elites,))
    return Noise(jax.random.normal(normal_key, shape), objective, choice)


def plan(
    objective: Callable[[jax.Array, PyTree], jax.Array],
    proposals: jax.Array,
    previous: jax.Array,
    noise: Noise,
    config: MPPIConfig,
) -> Plan:
    """Finds actions in [-1, 1] with a high objective.

    A score of NaN or minus infinity forbids a sequence. If all are forbidden, `actions` is NaN.

    Args:
        objective: takes candidates, [J, H, A], and one round's noise to their scores, [J].
        proposals: [P, H, A], sequences that compete in every round.
        previous: [H, A], the mean of one decision ago, or zeros.
        noise: from `draw_noise`, which `jaxwm.extend` calls `mppi_noise`.
        config: the size and manner of the search.
    """
    return search(objective, proposals, moved_on(previous), noise, config)


def moved_on(previous: jax.Array) -> jax.Array:
    """A plan, [H, A], one decision later. Its last action is zero."""
    return jnp.zeros_like(previous).at[:-1].set(previous[1:])


def search(
    objective: Callable[[jax.Array, PyTree], jax.Array],
    proposals: jax.Array,
    guess: jax.Array,
    noise: Noise,
    config: MPPIConfig,
) -> Plan:
    """`plan`, whose first round samples around `guess`, [H, A]."""
    chex.assert_shape(proposals, (config.proposals, *guess.shape))

    def improve(search: Plan, inputs: PyTree) -> tuple[Plan, None]:
        normal, objective_noise = inputs
        fresh = jnp.clip(search.mean + search.std * normal, -1, 1)
        candidates = spread(jnp.concatenate([proposals, fresh]))
        scores = objective(candidates, objective_noise)
        chex.assert_shape(scores, (config.candidates,))
        lowest = jnp.finfo(scores.dtype).min
        scores = jnp.nan_to_num(jnp.where(jnp.isnan(scores), lowest, scores))
        scores, best = jax.lax.top_k(scores, config.elites)
        elites = candidates[best]
        logits = jnp.where(scores > lowest, jnp.nan_to_num(config.sharpness * scores), lowest)
        weights = jax.nn.softmax(logits)[:, None, None]
        mean = jnp.sum(weights * elites, 0)
        std = jnp.sqrt(jnp.sum(weights * (elites - mean) ** 2, 0))
        chosen = elites[jnp.argmax(logits + noise.choice)]
        chosen = jnp.where(scores[0] > lowest, chosen, search.actions)
        return Plan(mean, jnp.clip(std, *config.std_range), chosen), None

    start = Plan(guess, jnp.full_like(guess, config.std_range[1]), jnp.full_like(guess, jnp.nan))
    return jax.lax.scan(improve, start, (noise.candidates, noise.objective))[0]
