"""Reads the steps that a user hands to a meta-RL policy."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxwm.aliases import PyTree
from jaxwm.data import fitting, recording, rows
from jaxwm.envs.environment import Step, checked_reward
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError

_FORM = "(observation, action, reward, next observation, terminated)"


def read_context(steps: Iterable[Sequence[PyTree]], spec: Spec) -> rows.Rows:
    """Steps in the environment's own units as pairs of rows, [N, 2, ...]."""
    singles = []
    for number, step in enumerate(steps):
        try:
            singles += _pair(step, spec)
        except UserError as error:
            raise UserError(f"step {number} of the context: {error}") from error
    if not singles:
        raise UserError(f"the context is empty; it needs steps of {_FORM}")
    return rows.steps_of(rows.stack(rows.layout(spec), singles))


def _pair(step: Sequence[PyTree], spec: Spec) -> list[rows.Rows]:
    if not isinstance(step, tuple | list) or len(step) != 5:
        raise UserError(f"expected {_FORM}")
    obs, action, reward, next_obs, terminated = step
    taken = recording.numbers("this step", "action", [action]).reshape(1, -1)
    (is_terminal,) = recording.flags("this step", "terminated", [terminated], 1)
    try:
        if not np.isfinite(taken).all():
            raise UserError("is not finite")
        (scaled,) = fitting.scaled_actions(taken, spec.action, is_scaled=False, may_exceed=True)
    except UserError as error:
        raise UserError(f"the action {error}") from error
    outcome = Step(spec.encode(next_obs), checked_reward(reward), 1, is_terminal, is_terminal)
    return [rows.single(Step(spec.encode(obs)), None), rows.single(outcome, scaled.clip(-1, 1))]
