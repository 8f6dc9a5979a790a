"""The state of an agent that has several networks, each under its own name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Metrics, Sometimes
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.maths.branching import branch
from jaxwm.maths.changes import changed, changes_of, no_changes
from jaxwm.maths.normaliser import Normaliser


class Learned(NamedTuple):
    """Each part of an agent adds its own names, and leaves the others alone."""

    params: dict[str, Any]
    targets: dict[str, Any]  # Slow copies of some of the parameters.
    normalisers: dict[str, Normaliser]
    findings: dict[str, Any]  # Results that no gradient changes, such as an ensemble's elites.
    # A warm start takes none of the rest.
    optimisers: dict[str, Any]
    scratch: dict[str, Any]
    updates: jax.Array

    @classmethod
    def empty(cls, normalisers: dict[str, Normaliser]) -> "Learned":
        """A state with no networks yet."""
        return cls({}, {}, normalisers, {}, {}, {}, jnp.zeros((), jnp.int32))

    def holding(self, **entries: dict[str, Any]) -> "Learned":
        """With entries added or replaced, as in `holding(params={"actor": actor})`."""
        return self._replace(**{field: getattr(self, field) | x for field, x in entries.items()})

    def part(self, *names: str) -> "Learned":
        """Only the parameters, normalisers and findings of these names."""
        params, normalisers, findings = (
            {name: x for name, x in entries.items() if name in names}
            for entries in (self.params, self.normalisers, self.findings)
        )
        return Learned(params, {}, normalisers, findings, {}, {}, self.updates)

    def adding(self, config: OptimiserConfig, **params: Any) -> "Learned":
        """With new parameters, which share one optimiser."""
        optimiser = {_group(params): config.direction().init(params)}
        return self.holding(params=params, optimisers=optimiser)

    def with_targets(self, *names: str) -> "Learned":
        """With a slow copy of each of these."""
        return self.holding(targets=self.select(*names))

    def select(self, *names: str) -> dict[str, Any]:
        """Some of the parameters."""
        return {name: self.params[name] for name in names}

    def stepped(self, config: OptimiserConfig, **gradients: Any) -> "Learned":
        """After one step of the parameters that were added together."""
        return self._stepped(config, config.rate(self.updates), gradients)

    def stepped_apart(self, config: OptimiserConfig, **gradients: Any) -> "Learned":
        """The same for parameters fitted between updates, whose rate follows their own steps."""
        steps = optax.tree.get(self.optimisers[_group(gradients)], "count")
        return self._stepped(config, config.rate(steps), gradients)

    def _stepped(self, config: OptimiserConfig, rate: Any, gradients: dict[str, Any]) -> "Learned":
        group = _group(gradients)
        direction, optimiser = config.direction().update(gradients, self.optimisers[group])
        params = jax.tree.map(lambda x, step: x - rate * step, self.select(*gradients), direction)
        return self.holding(params=params, optimisers={group: optimiser})

    def tracked(self, name: str, rate: Any) -> "Learned":
        """After a slow copy has moved by `rate` towards its parameters."""
        target = optax.incremental_update(self.params[name], self.targets[name], rate)
        return self.holding(targets={name: target})

    def counted(self) -> "Learned":
        """After one more update."""
        return self._replace(updates=self.updates + 1)

    def when(
        self, is_due: Any, step: Callable[["Learned"], tuple["Learned", Metrics]]
    ) -> tuple["Learned", Metrics]:
        """`step(self)` if `is_due`. Otherwise nothing changes, and its metrics do not count."""
        if is_due is True:
            return step(self)
        changing = changes_of(step)
        changes, metrics = branch(
            is_due, lambda: changing(self), lambda: no_changes(changing, self)
        )
        return changed(self, changes), {name: Sometimes(x, is_due) for name, x in metrics.items()}

    def scan(
        self, step: Callable[["Learned", Any], tuple["Learned", Any]], xs: Any
    ) -> tuple["Learned", Any]:
        """`jax.lax.scan` from this state, which carries only what `step` changes."""
        changing = changes_of(step)
        start, _ = no_changes(changing, self, jax.tree.map(lambda x: x[0], xs))
        changes, results = jax.lax.scan(lambda now, x: changing(changed(self, now), x), start, xs)
        return changed(self, changes), results


def _group(params: dict[str, Any]) -> str:
    return "+".join(sorted(params))
