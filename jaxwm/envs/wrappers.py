"""Refuses wrappers whose state would change a score, since no checkpoint or export holds it."""

import copy
import random
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from jaxwm.errors import UserError

_STATISTICS = re.compile(r"Running(Mean|Stat|Norm|Moment)")
# JAX wrappers keep their statistics in the state, and so are known only by name.
_JAX_NORMALISER = re.compile(r"Normali[sz]e(Vec)?(Obs|Rew)")


def layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers from the outermost in, and then the environment itself."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        own = getattr(env, "__dict__", {})
        env = next((own[x] for x in ("env", "_env") if hasattr(own.get(x), "step")), None)


def refuse_stateful(env: Any, is_jax: bool) -> None:
    """Refuses a wrapper that keeps running statistics, unless they are frozen."""
    for wrapper in list(layers(env))[:-1]:
        kinds = (type(x).__name__ for x in vars(wrapper).values())
        is_named = is_jax and _JAX_NORMALISER.search(type(wrapper).__name__)
        is_moving = vars(wrapper).get("_update_running_mean", True)
        if is_moving and (is_named or any(map(_STATISTICS.search, kinds))):
            raise _refusal(wrapper, "keeps running statistics")


def refuse_unsteady(env: Any) -> None:
    """Refuses the innermost wrapper that does not start alike, if the environment itself does."""
    innermost, *around = reversed(list(layers(env)))
    if hasattr(innermost, "observation_space") and around and _starts_alike(innermost):
        for wrapper in around:
            if not _starts_alike(wrapper):
                raise _refusal(wrapper, "changes what one seed's episode shows from time to time")


def _starts_alike(env: Any) -> bool:
    def start(seed: int) -> Any:
        # Noise from the global generators is no state.
        random.seed(seed)
        np.random.seed(seed)
        return copy.deepcopy(env.reset(seed=seed)[0])

    first, _, again = map(start, (0, 1, 0))
    return data_equivalence(first, again)


def _refusal(wrapper: Any, fault: str) -> UserError:
    return UserError(
        f"its wrapper {type(wrapper).__name__} {fault}, so one policy would get different scores "
        "in its run, in `evaluate` and once exported. Leave it out: jaxwm scales readings and "
        "rewards itself. env.stateful_wrappers=true accepts it"
    )
