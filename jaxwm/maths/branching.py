"""A branch that suits the device, and still saves its work when several runs are batched."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxwm.maths import platforms


def branch(condition: jax.Array, costly: Callable[[], Any], cheap: Callable[[], Any]) -> Any:
    """`jax.lax.cond`. Under `vmap` that would always run both sides, and this only if one must.

    A GPU runs both sides. To choose, it would have to stop and send the condition to the host.
    """
    if platforms.target() == "gpu":
        return jax.tree.map(functools.partial(jnp.where, condition), costly(), cheap())
    return jax.lax.cond(_for_any(condition), lambda: jax.lax.cond(condition, costly, cheap), cheap)


@custom_vmap
def _for_any(condition: jax.Array) -> jax.Array:
    return condition


@_for_any.def_vmap
def _over_batch(size: int, is_batched: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return _for_any(condition.any()), False
