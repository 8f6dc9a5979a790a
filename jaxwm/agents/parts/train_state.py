"""Everything that an agent learns, as one immutable pytree, and the optimiser that changes it."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import MaskedMetric, Metrics
from jaxwm.aliases import Array, Params, PyTree
from jaxwm.backend.control_flow import branch, changed, changes_of, no_changes
from jaxwm.nn.normalisers import Normaliser, Scales
from jaxwm.settings import RESUMABLE, Fraction, Needs, NonNegative, Range, Updates

_IF_DECAYING = Needs("decay_updates")


@dataclasses.dataclass(frozen=True)
class OptimiserConfig:
    """An optimiser's settings. Periods count the agent's updates, even those that skip it."""

    # The peak learning rate.
    learning_rate: Annotated[NonNegative, RESUMABLE] = 3e-4
    # Adam's decay of the mean gradient.
    beta1: Annotated[float, Range(0, 0.9999)] = 0.9
    # Adam's epsilon.
    epsilon: Annotated[float, Range(1e-30)] = 1e-8
    # The largest global norm of a gradient.
    clip: Annotated[Annotated[float, Range(1e-30)] | None, RESUMABLE] = None
    # Updates over which the learning rate rises linearly to its peak.
    warmup_updates: Updates = 0
    # The curve along which the learning rate falls.
    decay: Annotated[Literal["cosine", "linear", "halving"], RESUMABLE, _IF_DECAYING] = "cosine"
    # Updates over which the learning rate falls, or between its halvings. 0 keeps it constant.
    decay_updates: Annotated[Updates, RESUMABLE] = 0
    # The share of its peak below which the learning rate never falls.
    final_fraction: Annotated[Fraction, RESUMABLE, _IF_DECAYING] = 0.0

    def rate(self, done: jax.Array | int) -> jax.Array:
        """The learning rate after `done` updates."""
        rate = self.learning_rate * jnp.minimum((done + 1) / max(self.warmup_updates, 1), 1)
        period = self.decay_updates
        final = self.final_fraction
        if not period:
            return rate
        if self.decay == "halving":
            return rate * jnp.maximum(0.5 ** (done // period), final)
        if self.decay == "linear":
            return rate * optax.linear_schedule(1, final, period)(done)
        return rate * optax.cosine_decay_schedule(1, period, final)(done)

    def has_stopped(self, done: int) -> bool:
        """Whether the rate has decayed to zero after `done` updates."""
        reaches_zero = self.decay != "halving" and self.final_fraction == 0
        return reaches_zero and 0 < self.decay_updates <= done

    def direction(self) -> optax.GradientTransformation:
        """Clipping and Adam, before the learning rate."""
        clip = optax.clip_by_global_norm(self.clip) if self.clip else optax.identity()
        return optax.chain(clip, optax.scale_by_adam(self.beta1, eps=self.epsilon))


Normalisers = dict[str, Normaliser]
# The state after an update, and that update's metrics.
Updated = tuple["TrainState", Metrics]


class TrainState(NamedTuple):
    """Networks and what trains them, by name. Each part of an agent adds its own names."""

    params: dict[str, Params]
    targets: dict[str, Params]  # Target networks: slow copies of some of the parameters.
    normalisers: Normalisers
    findings: dict[str, PyTree]  # Results that no gradient changes, such as an ensemble's elites.
    # A warm start takes none of the rest.
    optimisers: dict[str, optax.OptState]
    scratch: dict[str, PyTree]
    updates: jax.Array
    # Between the environment's units and those of the batches. Only `ScaledAgent` changes them.
    scales: Scales = Scales()

    @classmethod
    def create(cls, normalisers: Normalisers | None = None) -> Self:
        """A state with no networks yet."""
        return cls({}, {}, normalisers or {}, {}, {}, {}, jnp.zeros((), jnp.int32))

    def with_entries(self, **entries: PyTree) -> Self:
        """A copy with entries added or replaced, as in `with_entries(params={"actor": actor})`."""
        return self._replace(**{field: getattr(self, field) | x for field, x in entries.items()})

    def add_params(self, config: OptimiserConfig, **params: Params) -> Self:
        """Adds parameters, which share one optimiser."""
        optimiser = config.direction().init(params)
        return self.with_entries(params=params, optimisers={_group(params): optimiser})

    def add_targets(self, *names: str) -> Self:
        """Adds a target network for each of these parameters."""
        return self.with_entries(targets=self.select(*names))

    def select(self, *names: str) -> dict[str, Params]:
        """The parameters of these names."""
        return {name: self.params[name] for name in names}

    def subset(self, *names: str) -> "TrainState":
        """A state with only the parameters, normalisers and findings of these names."""
        params, normalisers, findings = (
            {name: x for name, x in entries.items() if name in names}
            for entries in (self.params, self.normalisers, self.findings)
        )
        return TrainState(params, {}, normalisers, findings, {}, {}, self.updates)

    def apply_gradients(self, config: OptimiserConfig, **grads: Params) -> Self:
        """Takes one optimiser step on parameters that were added together."""
        return self._apply(config, config.rate(self.updates), grads)

    def apply_gradients_apart(self, config: OptimiserConfig, **grads: Params) -> Self:
        """`apply_gradients` for a fit between updates, whose rate follows its own steps."""
        steps = optax.tree.get(self.optimisers[_group(grads)], "count")
        return self._apply(config, config.rate(steps), grads)

    def _apply(self, config: OptimiserConfig, rate: jax.Array, grads: Params) -> Self:
        group = _group(grads)
        params = self.select(*grads)
        direction, optimiser = config.direction().update(grads, self.optimisers[group], params)
        params = jax.tree.map(lambda x, step: x - rate * step, params, direction)
        return self.with_entries(params=params, optimisers={group: optimiser})

    def update_target(self, name: str, rate: jax.Array | float) -> Self:
        """Moves a target network by `rate` towards its parameters (Polyak averaging)."""
        target = optax.incremental_update(self.params[name], self.targets[name], rate)
        return self.with_entries(targets={name: target})

    def count_update(self) -> Self:
        """Adds one to `updates`."""
        return self._replace(updates=self.updates + 1)

    def when(self, is_due: Array, step: Callable[["TrainState"], Updated]) -> Updated:
        """`step(self)` if `is_due`. Otherwise nothing changes, and its metrics do not count."""
        if is_due is True:
            return step(self)
        changing = changes_of(step)
        changes, metrics = branch(
            is_due, lambda: changing(self), lambda: no_changes(changing, self)
        )
        masked = {name: MaskedMetric(value, is_due) for name, value in metrics.items()}
        return changed(self, changes), masked

    def scan(self, step: Callable[..., tuple[Self, PyTree]], xs: PyTree) -> tuple[Self, PyTree]:
        """`jax.lax.scan` from this state, which carries only what `step` changes."""
        changing = changes_of(step)
        start, _ = no_changes(changing, self, jax.tree.map(lambda x: x[0], xs))
        changes, results = jax.lax.scan(lambda now, x: changing(changed(self, now), x), start, xs)
        return changed(self, changes), results


def _group(params: dict[str, Params]) -> str:
    return "+".join(sorted(params))
