"""Scores a world model that predicts only its own latents, against those of the recorded rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import Arrays, Predictor
from jaxwm.aliases import PyTree
from jaxwm.backend.platforms import jit
from jaxwm.data.rows import Rows
from jaxwm.errors import UserError
from jaxwm.evaluation.free_runs import MODEL, UNCHANGED, FreeRuns, Scores, Trace, episode_lengths
from jaxwm.inference.rollouts import Rollouts

_STARTS, _RUNS_PER_CALL = 128, 16
_STEPS = 5  # Of the model, each of which may be a block of decisions.


class LatentRuns:
    """Predicts a few steps from single rows of `rows`, [N, ...]. Errors are the latent's."""

    def __init__(self, rollouts: Rollouts, rows: Rows, quick: bool = False) -> None:
        self._rollouts, self._rows = rollouts, rows
        block, lengths = rollouts.predictor.block, episode_lengths(rows)
        self._span = block * min(_STEPS, (int(lengths.max()) - 1) // block)
        if not self._span:
            raise UserError(f"a step of the model is {block} decisions, and no episode has as many")
        left = np.repeat(np.cumsum(lengths), lengths) - np.arange(lengths.sum())
        starts = np.flatnonzero(left > self._span)
        self._starts = starts[np.arange(_STARTS) * len(starts) // _STARTS]
        self._errors = jit(self._squared_errors, quick)

    def score(self, weights: PyTree, check: Callable[[], None] = lambda: None) -> Scores:
        """The scores of a predictor's `weights`. It calls `check` now and then."""
        rows, block, parts = self._rows, self._rollouts.predictor.block, []
        observation = self._rollouts.spec.inputs_in(rows.observation)
        for starts in self._starts.reshape(-1, _RUNS_PER_CALL):
            check()
            places = starts + np.arange(self._span + 1)[:, None]
            seen = {key: x[places[::block]] for key, x in observation.items()}
            parts.append(self._errors(weights, seen, rows.action[places[1:].T]))
        # Every row of a block has the error at its end.
        squares = np.concatenate(parts, -1, dtype=float).repeat(block, 1)[..., None]
        by_kind = dict(zip((MODEL, UNCHANGED), squares, strict=True))
        errors = {kind: np.sqrt(x.mean((0, 1))) for kind, x in by_kind.items()}
        by_horizon = {kind: np.sqrt(x.mean(1)) for kind, x in by_kind.items()}
        first = {kind: np.sqrt(x[:, 0]) for kind, x in by_kind.items()}
        count = len(np.unique(self._starts[:, None] + np.arange(self._span)))
        trace = Trace(np.zeros((self._span, 1)), first, None)
        return Scores(["latent"], 1, count, errors, by_horizon, None, trace)

    def _squared_errors(self, weights: PyTree, seen: Arrays, actions: jax.Array) -> jax.Array:
        """[2, S, B]: of the model and of no change, for `seen`, [S + 1, B, ...], and [B, T, A]."""
        rollouts, features = self._rollouts, self._rollouts.predictor.features
        latents = jax.lax.map(lambda x: rollouts.observed(weights, x, None, None, None), seen)
        real, start = jax.vmap(features)(latents), jax.tree.map(lambda x: x[0], latents)
        predicted = rollouts.measured(weights, start, actions, features)
        return jnp.stack([jnp.mean((x - real[1:]) ** 2, -1) for x in (predicted, real[:1])])


def is_only_latent(predictor: Predictor) -> bool:
    """Whether it predicts nothing that a dataset records."""
    return bool(predictor.lacks_observations and predictor.lacks_rewards)


def scorer_of(
    rollouts: Rollouts,
    rows: Rows,
    has_rewards: bool,
    context: int | None,
    training: Callable[[], Rows | None],
    quick: bool,
) -> FreeRuns | LatentRuns:
    """What scores a model on `rows`. The arguments are those of `FreeRuns`."""
    if not is_only_latent(rollouts.predictor):
        return FreeRuns(rollouts, rows, has_rewards, context, training, quick)
    if context:
        raise UserError("evaluation.context would do nothing: this model starts from one row")
    return LatentRuns(rollouts, rows, quick)
