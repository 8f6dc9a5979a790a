"""The state of an agent that has several networks, each under its own name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Metrics, Sometimes
from jaxwm.agents.optimiser import OptimiserConfig
from jaxwm.maths.normaliser import Normaliser


class Learned(NamedTuple):
    """Each part of an agent adds its own names, and leaves the others alone."""

    params: dict[str, Any]
    targets: dict[str, Any]  # Slow copies of some of the parameters.
    normalisers: dict[str, Normaliser]
    optimisers: dict[str, Any]
    updates: jax.Array

    @classmethod
    def empty(cls, normalisers: dict[str, Normaliser]) -> "Learned":
        """A state with no networks yet."""
        return cls({}, {}, normalisers, {}, jnp.zeros((), jnp.int32))

    def adding(self, config: OptimiserConfig, **params: Any) -> "Learned":
        """With new parameters, which share one optimiser."""
        optimiser = {_group(params): config.direction().init(params)}
        return self._replace(params=self.params | params, optimisers=self.optimisers | optimiser)

    def with_targets(self, *names: str) -> "Learned":
        """With a slow copy of each of these."""
        return self._replace(targets=self.targets | {name: self.params[name] for name in names})

    def select(self, *names: str) -> dict[str, Any]:
        """Some of the parameters."""
        return {name: self.params[name] for name in names}

    def stepped(self, config: OptimiserConfig, **gradients: Any) -> "Learned":
        """After one step of the parameters that were added together."""
        group, rate = _group(gradients), config.rate(self.updates)
        direction, optimiser = config.direction().update(gradients, self.optimisers[group])
        params = jax.tree.map(lambda x, step: x - rate * step, self.select(*gradients), direction)
        optimisers = self.optimisers | {group: optimiser}
        return self._replace(params=self.params | params, optimisers=optimisers)

    def tracked(self, name: str, rate: Any) -> "Learned":
        """After a slow copy has moved by `rate` towards its parameters."""
        target = optax.incremental_update(self.params[name], self.targets[name], rate)
        return self._replace(targets=self.targets | {name: target})

    def counted(self) -> "Learned":
        """After one more update."""
        return self._replace(updates=self.updates + 1)

    def when(
        self, is_due: Any, step: Callable[["Learned"], tuple["Learned", Metrics]]
    ) -> tuple["Learned", Metrics]:
        """`step(self)` if `is_due`. Otherwise it costs nothing, and its metrics do not count."""
        if is_due is True:
            return step(self)
        step = jax.jit(step)  # So that it is traced only once.
        unmeasured = optax.tree.zeros_like(jax.eval_shape(step, self)[1])
        state, metrics = jax.lax.cond(is_due, step, lambda state: (state, unmeasured), self)
        return state, {name: Sometimes(value, is_due) for name, value in metrics.items()}


def _group(params: dict[str, Any]) -> str:
    return "+".join(sorted(params))
