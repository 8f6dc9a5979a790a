"""Finds out whether an environment starts alike from the same seed, as evaluation relies on."""

import logging

import numpy as np

from jaxwm.envs.environment import Step
from jaxwm.envs.pool import Pool
from jaxwm.envs.rendering import PIXEL_TOLERANCE
from jaxwm.runs import random_streams

log = logging.getLogger(__name__)

# An environment with only a few starts may repeat one by chance.
_TRIALS = 4
_DECISIONS = 2


@random_streams.global_generators_preserved()
def check(pool: Pool) -> None:
    """Warns of an environment that ignores its seed, and refuses a wrapper that spoils it.

    Environment 0 is reset several times. It is stepped only if its actions may be repeated.
    """
    if pool.config.repeatable is False or pool.config.is_jax:
        return
    first, *others = (_opening(pool) for _ in range(_TRIALS))
    if not all(_are_alike(first, other) for other in others):
        pool.call("refuse_unsteady_wrapper", {0: None})
        log.warning(
            "%s does not start alike from the same seed, so evaluation will not repeat: one "
            "checkpoint will get different scores. Draw its randomness from the seed that "
            "reset(seed=...) is given, or set env.repeatable=false if that cannot be done.",
            pool.config.name,
        )


def _opening(pool: Pool) -> list[np.ndarray]:
    """The observations and rewards of an episode's first decisions."""
    rng, values = np.random.default_rng(0), []
    step = pool.call("reset", {0: 0})[0]
    for decisions_left in range(_DECISIONS * pool.config.repeats_actions, -1, -1):
        if not isinstance(step, Step):
            break
        values += [*step.observation.values(), np.array(step.reward)]
        if step.is_last or not decisions_left:
            break
        action = pool.spec.action.sample(rng, pool.spec.mask_in(step.observation))
        step = pool.call("step", {0: action})[0]
    return values


def _are_alike(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return len(first) == len(second) and all(
        np.allclose(x, y, atol=PIXEL_TOLERANCE if x.dtype == np.uint8 else 1e-6)
        for x, y in zip(first, second, strict=True)
    )
