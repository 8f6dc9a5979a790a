"""The compiled part of learning: several calls of a job, without those that are not finite."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxwm.agents.base import MaskedMetric, Metrics
from jaxwm.agents.schedule import DONE, Job
from jaxwm.aliases import PyTree
from jaxwm.backend.control_flow import Changes, changed, changes_of, no_changes
from jaxwm.backend.platforms import is_for_cpu
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.nn.losses import all_finite


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outcomes:
    """What each of K updates reported of its M metrics. One that was not made is all zeros."""

    values: jax.Array  # [K, M] float32.
    is_measured: jax.Array  # [K, M] bool.
    is_applied: jax.Array  # [K] bool.
    is_skipped: jax.Array  # [K] bool: its result was not finite.
    is_done: jax.Array  # [K] bool: a job that stops early has finished.
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def each_draw(function: Callable, draws: Draw | Mapping[str, Draw], *others: PyTree) -> PyTree:
    """`function(draw, *others)` for a job's one draw, or for each of its named ones."""
    if isinstance(draws, Draw):
        return function(draws, *others)
    return {name: function(draw, *(x[name] for x in others)) for name, draw in draws.items()}


def run_updates(
    job: Job,
    capacity: int,
    state: PyTree,
    batches: PyTree,
    counters: jax.Array,
    is_full: bool = False,
) -> tuple[PyTree, Outcomes]:
    """Calls a job on the first batches of `batches`, and returns the new state.

    An update with any value that is not finite, in the state or in a metric, changes nothing.

    Args:
        job: what to call.
        capacity: K, the most updates in a call.
        state: the agent's.
        batches: [K, B, T, ...] for each of the job's draws.
        counters: the job's seed, the number of the first update, and how many to make.
        is_full: promises that all K are made. Otherwise a GPU asks the host after each.
    """
    seed, first, count = counters

    @changes_of
    def update(state: PyTree, index: jax.Array) -> tuple[PyTree, Metrics]:
        batch = each_draw(functools.partial(_batch_at, index), job.draws, batches)
        return job.function(state, batch, jax.random.fold_in(jax.random.key(seed), first + index))

    def step(index: jax.Array, carry: tuple[Changes, Outcomes]) -> tuple[Changes, Outcomes]:
        before, outcomes = carry
        result = update(changed(state, before), index.astype(count.dtype))
        kept, outcome = _guarded(job, before, *result)
        return kept, jax.tree.map(lambda every, one: every.at[index].set(one), outcomes, outcome)

    zero = jnp.zeros_like(count)
    unchanged, metrics = no_changes(update, state, zero)
    example = _outcome(job, metrics, jnp.array(True))
    start = unchanged, jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), example)
    if capacity == 1:
        changes, outcomes = step(zero, start)
    elif is_full:
        changes, outcomes = jax.lax.fori_loop(0, capacity, step, start)
    else:
        changes, outcomes = jax.lax.fori_loop(zero, count, step, start)
    return changed(state, changes), outcomes


def make_update(job: Job) -> Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, Outcomes]]:
    """One of the updates of `run_updates`, as a function of the state, a batch and a key."""
    update = changes_of(job.function)

    def guarded(state: PyTree, batch: PyTree, key: jax.Array) -> tuple[PyTree, Outcomes]:
        before, _ = no_changes(update, state, batch, key)
        kept, outcome = _guarded(job, before, *update(state, batch, key))
        return changed(state, kept), outcome

    return guarded


def _batch_at(index: jax.Array, draw: Draw, batches: Rows) -> Rows:
    # Steps get shuffled and joined, so padding for the devices would change what is random.
    return batches.map(lambda x: x[index] if draw.kind == "windows" else x[index, : draw.size])


def _guarded(
    job: Job, before: Changes, after: Changes, metrics: Metrics
) -> tuple[Changes, Outcomes]:
    """The changes to keep, which are an update's own only if all is finite, and its outcome."""
    is_finite = all_finite((after, metrics))
    # A GPU would ask the host which branch to take. A CPU would compile a kernel for every array.
    if is_for_cpu():
        kept = jax.lax.cond(is_finite, lambda: after, lambda: before)
    else:
        kept = jax.tree.map(functools.partial(jnp.where, is_finite), after, before)
    return kept, _outcome(job, metrics, is_finite)


def _outcome(job: Job, metrics: Metrics, is_finite: jax.Array) -> Outcomes:
    """The outcome of one update, without the axis K."""
    metrics = dict(metrics)
    is_done = metrics.pop(DONE) if job.stops_early else False
    names = tuple(sorted(metrics))
    listed = [metrics[name] for name in names]
    values = [x.value if isinstance(x, MaskedMetric) else x for x in listed]
    is_measured = [x.is_measured if isinstance(x, MaskedMetric) else True for x in listed]
    return Outcomes(
        values=jnp.array(values, jnp.float32),
        is_measured=jnp.array(is_measured, bool) & is_finite,
        is_applied=is_finite,
        is_skipped=~is_finite,
        is_done=jnp.logical_and(is_done, is_finite),
        names=names,
    )
