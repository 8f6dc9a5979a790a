"""Says what is wrong with a run that does not learn, and which key to try."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm import settings
from jaxwm.agents.base import Predictor
from jaxwm.aliases import PyTree
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.runs.config import Config

# A policy is better than random if its mean gain is this many standard errors.
_STANDARD_ERRORS = 2
# An action is pinned if it is at the same bound in this share of all decisions.
_PINNED_SHARE = 0.95
# An entropy bonus or a penalty for unlogged actions moves sound values by less than this many
# times the largest return.
_VALUE_MARGIN = 2


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What has been measured of a run, in the environment's units. None was not measured."""

    returns: Sequence[float]  # Of an evaluation's episodes.
    random_returns: Sequence[float] | None  # Of random actions in the same episodes.
    longest_episode: int  # In decisions.
    at_bounds: np.ndarray | None  # [2, A]: the share of decisions at the low and the high bound.
    reward_range: tuple[float, float] | None  # Of the steps that the agent learns from.
    terminates: bool  # Whether any of those steps does.
    value: float | None  # The critics' recent mean.
    model_error: float | None  # Over that of the guess that nothing changes.

    @property
    def beats_random(self) -> bool | None:
        """Whether the policy is clearly better than random actions."""
        if self.random_returns is None:
            return None
        gains = np.subtract(self.returns, self.random_returns)
        error = gains.std(ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else 0
        return bool(gains.mean() > _STANDARD_ERRORS * error)


class Diagnosis(NamedTuple):
    """One thing that is wrong. Its `title` is also a heading in the manual."""

    title: str
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"{self.title}: {self.finding}. {self.advice}."


def diagnose(evidence: Evidence, config: Config) -> list[Diagnosis]:
    """All that is wrong, with causes before their symptom. A healthy run has nothing."""
    checks = _constant_rewards, _impossible_values, _useless_model, _pinned_actions, _like_random
    return [diagnosis for check in checks for diagnosis in check(evidence, config)]


def _constant_rewards(evidence: Evidence, config: Config) -> Iterator[Diagnosis]:
    if not (evidence.reward_range and config.agent.learns_from_rewards) or evidence.beats_random:
        return
    low, high = evidence.reward_range
    # The same reward at every step still says something if episodes can end sooner or later.
    if low == high and not (evidence.terminates and low):
        advice = "Check the rewards in dataset.path"
        if config.steps:
            advice = (
                "Check the environment's reward. If it is rare, raise schedule.random_steps or "
                "env.action_repeat, or explore with --config plan2explore"
            )
        yield Diagnosis("Rewards that never vary", f"every step has paid {low:.4g}", advice)


def _impossible_values(evidence: Evidence, config: Config) -> Iterator[Diagnosis]:
    discount = getattr(config.agent, "discount", None)
    if evidence.value is None or discount is None or not evidence.reward_range:
        return
    horizon = 1 / (1 - discount) if discount < 1 else evidence.longest_episode
    weight = horizon * getattr(config.agent, "reward_scale", 1)
    low, high = (weight * f(0, *evidence.reward_range) for f in (min, max))
    margin = _VALUE_MARGIN * (high - low)
    if margin and not low - margin <= evidence.value <= high + margin:
        advice = f"Lower agent.discount or {_rate_key(config, 'critic.', '')}"
        if not config.scaling.rewards:
            advice = f"Set scaling.rewards=true, or l{advice[1:]}"
        finding = (
            f"the critic expects {evidence.value:.4g}, and the rewards seen allow only "
            f"{low:.4g} to {high:.4g}"
        )
        yield Diagnosis("Values that no return could reach", finding, advice)


def _useless_model(evidence: Evidence, config: Config) -> Iterator[Diagnosis]:
    # Where steps are small, a coarse decoder loses to that guess while its latents serve well.
    if (evidence.model_error or 0) >= 1 and not evidence.beats_random:
        finding = f"its squared error is {evidence.model_error:.3g} times that guess's"
        advice = (
            f"Check {_rate_key(config, 'model.', '')}, leave out noisy readings with "
            "env.observation_keys, or for a slow process raise env.action_repeat"
        )
        yield Diagnosis('A model no better than "nothing changes"', finding, advice)


def _pinned_actions(evidence: Evidence, config: Config) -> Iterator[Diagnosis]:
    if evidence.at_bounds is None:
        return
    sides, entries = np.nonzero(evidence.at_bounds >= _PINNED_SHARE)
    # Full throttle may well be right for one action of several.
    is_suspect = 2 * len(entries) > evidence.at_bounds.shape[1] or evidence.beats_random is False
    if len(entries) and is_suspect:
        first = entries.argmin()
        others = f", and {len(entries) - 1} more at theirs" if len(entries) > 1 else ""
        side = ("lower", "upper")[sides[first]]
        finding = f"entry {entries[first]} of the action stays at its {side} bound{others}"
        advice = (
            f"Unless that is the best action, lower {_rate_key(config, 'actor.', 'prior.', '')}, "
            f"or raise {_budget_key(config)}"
        )
        yield Diagnosis("Actions pinned at a bound", finding, advice)


def _like_random(evidence: Evidence, config: Config) -> Iterator[Diagnosis]:
    if evidence.random_returns is None or evidence.beats_random:
        return
    own, random = np.mean(evidence.returns), np.mean(evidence.random_returns)
    finding = f"the policy returns {own:.4g} and random actions {random:.4g}"
    if own > random:
        finding += ", a gap within the noise between episodes"
    advice = f"Raise {_budget_key(config)}, or change {_rate_key(config, 'actor.', '')}"
    if not (config.scales_observations or config.agent.takes_raw_inputs):
        advice += ", or set scaling.observations=true"
    yield Diagnosis("No better than random", finding, advice)


def _budget_key(config: Config) -> str:
    return "steps" if config.steps else "updates"


def _rate_key(config: Config, *sections: str) -> str:
    """The learning rate of the first of these sections that the agent has, or else any."""
    patterns = [*(f"agent.{x}optimiser.learning_rate" for x in sections), "agent.*learning_rate"]
    values = settings.flatten(config)
    keys = (key for pattern in patterns for key in settings.matching_keys(values, [pattern]))
    return next(keys, "the learning rate")


# Compares a world model's predictions with the guess that nothing changes.

# The model sees this many rows, and then predicts this many more from their actions alone.
CONTEXT, HORIZON = 4, 6


def can_be_checked(predictor: Predictor | None, spec: Spec) -> bool:
    """Whether it predicts vectors or features. A frame's error is mostly that of its background."""
    if predictor is None or predictor.block > 1:
        return False
    return predictor.predicts_features or (bool(spec.vectors) and not predictor.lacks_observations)


def relative_model_error(
    predictor: Predictor, spec: Spec, weights: PyTree, windows: Rows
) -> jax.Array:
    """The model's squared error on `windows`, [B, CONTEXT + HORIZON], over that of no change.

    Each entry of a vector counts in units of its own variance. Where nothing changes, it is NaN.
    """
    rows = windows.map(lambda x: x.swapaxes(0, 1))
    observations = spec.inputs_in(rows.observation)

    def observe(latent: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        latent = predictor.observe(weights, inputs[0], latent, inputs[1], None)
        return latent, latent

    def imagine(latent: PyTree, action: jax.Array) -> tuple[PyTree, jax.Array]:
        latent = predictor.step(weights, latent, action, None).latent
        if predictor.predicts_features:
            return latent, predictor.features(latent)
        return latent, _joined(spec, predictor.decode(weights, latent))

    first = predictor.observe(weights, _at(observations, 0), None, None, None)
    _, seen = jax.lax.scan(observe, first, _at((observations, rows.action), slice(1, None)))
    _, predicted = jax.lax.scan(imagine, _at(seen, CONTEXT - 2), rows.action[CONTEXT:])
    if predictor.predicts_features:
        real = jax.vmap(predictor.features)(seen)[CONTEXT - 2 :]
        unit = jnp.ones(())
    else:
        real = _joined(spec, observations)[CONTEXT - 1 :]
        spread = jnp.std(real - real[0, 0], (0, 1))
        unit = jnp.where(spread > 0, spread, jnp.inf)

    is_known = (jnp.cumsum(rows.is_first.at[0].set(False), 0) == 0) & rows.valid & ~rows.is_unseen
    total = functools.partial(jnp.sum, where=is_known[CONTEXT:, :, None])
    error, change = (total(((x - real[1:]) / unit) ** 2) for x in (predicted, real[0]))
    return jnp.where(change > 0, error / change, jnp.nan)


def _at(tree: PyTree, index: int | slice) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def _joined(spec: Spec, observation: PyTree) -> jax.Array:
    return jnp.concatenate([observation[entry.key] for entry in spec.vectors], -1)
