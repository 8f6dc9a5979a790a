"""Branches, scans and maps, each in the form that suits the device."""

import functools
import operator
from collections.abc import Callable
from typing import TypeVar

import chex
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jax.sharding import PartitionSpec

from jaxwm.aliases import Params, PyTree
from jaxwm.backend import platforms
from jaxwm.backend.platforms import is_for_cpu
from jaxwm.integers import ceil_div, round_up

AXIS = "work"


def device_count() -> int:
    """The devices among which the program being traced may divide its work."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[AXIS] if AXIS in mesh.auto_axes else 1


def spread(x: jax.Array) -> jax.Array:
    """`x`, split along its first axis if the caller has devices to spare. Values are unchanged.

    GPUs do not split it: launches bound a search there, and each round would add two collectives.
    """
    if device_count() > 1 and platforms.target() != "gpu":
        return jax.lax.with_sharding_constraint(x, PartitionSpec(AXIS))
    return x


def divided(tree: PyTree) -> PyTree:
    """Arrays of [N, ...], split along N among the caller's devices, if their number divides it."""
    count = device_count()
    if count == 1 or len(jax.tree.leaves(tree)[0]) % count:
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec(AXIS))


# A branch that suits the device, and still saves its work when several runs are batched.

Side = Callable[[], PyTree]


def branch(condition: jax.Array, costly: Side, cheap: Side) -> PyTree:
    """`jax.lax.cond`, which under `vmap` runs the `costly` side only if some run needs it.

    A GPU runs both sides. To choose, it would have to stop and send the condition to the host.
    """
    if runs_both_sides():
        return jax.tree.map(functools.partial(jnp.where, condition), costly(), cheap())
    return jax.lax.cond(
        for_any_run(condition), lambda: jax.lax.cond(condition, costly, cheap), cheap
    )


def runs_both_sides() -> bool:
    """Whether `branch` selects a result. `benchmarks/speed/alone.py` times the alternative."""
    return platforms.target() == "gpu"


@custom_vmap
def for_any_run(condition: jax.Array) -> jax.Array:
    """`condition`, or under `vmap` whether it holds for any run."""
    return condition


@for_any_run.def_vmap
def _over_batch(size: int, is_batched: list[bool], condition: jax.Array) -> tuple[jax.Array, bool]:
    return for_any_run(condition.any()), False


# Passes around only the leaves of a tree that a function replaces.
#
# A leaf that goes through a loop, a branch or a compiled call gets copied, even if it is untouched.
# That matters when the state holds a large buffer which most updates only read.

Changes = dict[int, jax.Array]  # New leaves, by their position in the flattened tree.
Changing = Callable[..., tuple[Changes, PyTree]]


def changes_of(function: Callable[..., tuple[PyTree, PyTree]]) -> Changing:
    """Turns `(tree, ...) -> (tree, other)` into `(tree, ...) -> (changes, other)`, traced once."""

    def changing(tree: PyTree, *arguments: PyTree) -> tuple[Changes, PyTree]:
        leaves = jax.tree.leaves(tree)
        result, other = function(tree, *arguments)
        chex.assert_trees_all_equal_structs(tree, result)
        pairs = enumerate(zip(leaves, jax.tree.leaves(result), strict=True))
        return {index: new for index, (old, new) in pairs if new is not old}, other

    return jax.jit(changing)


def no_changes(changing: Changing, tree: PyTree, *arguments: PyTree) -> tuple[Changes, PyTree]:
    """A result of `changing` with the leaves as they are, and zeros for the other."""
    changes, other = jax.eval_shape(changing, tree, *arguments)
    leaves = jax.tree.leaves(tree)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), other)
    return {index: leaves[index] for index in changes}, zeros


def changed(tree: PyTree, changes: Changes) -> PyTree:
    """`tree` with the changes applied."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [changes.get(i, leaf) for i, leaf in enumerate(leaves)])


# Scans over time that launch few kernels on an accelerator.
#
# A step of a recurrent model is microseconds of arithmetic there, so the number of kernels decides
# its speed. On a CPU these are plain scans, which compile sooner and do no work twice.

Carry = TypeVar("Carry")
Step = Callable[[Params, Carry, PyTree], tuple[Carry, PyTree]]

# Compiling takes longer with every step that is written out.
_MAX_UNROLLED_STEPS = 32
_COSTLY = "costly"


def costly(x: jax.Array) -> jax.Array:
    """`x`, marked so that the backward pass of a loop on a CPU does not compute it again."""
    return checkpoint_name(x, _COSTLY)


def _keeping_products(step: Callable) -> Callable:
    """`step`, whose backward pass repeats its cheap arithmetic. That costs less than storing it."""
    policies = jax.checkpoint_policies
    policy = policies.save_from_both_policies(
        policies.dots_saveable, policies.save_only_these_names(_COSTLY)
    )
    return jax.checkpoint(step, prevent_cse=False, policy=policy)


def unrolled_scan(
    step: Callable[[Carry, PyTree], tuple[Carry, PyTree]], start: Carry, inputs: PyTree
) -> tuple[Carry, PyTree]:
    """`jax.lax.scan`, with steps written out so that they share the kernels that stack them."""
    if is_for_cpu():
        return jax.lax.scan(_keeping_products(step), start, inputs)
    length = len(jax.tree.leaves(inputs)[0])
    blocks = ceil_div(length, _MAX_UNROLLED_STEPS)
    unroll = max(length // blocks, 1)
    return jax.lax.scan(step, start, inputs, unroll=unroll)


def recur(step: Step[Carry], params: Params, start: Carry, inputs: PyTree) -> PyTree:
    """The outputs, [T, ...], of `carry, output = step(params, carry, input)` over T `inputs`.

    The carry must be floats, and whatever needs a gradient must reach `step` as an argument.

    On an accelerator, the backward scan carries only the gradient of the carry. Each weight's
    gradient is then one product over all steps, which devices sum once and not at every step.
    """
    if is_for_cpu():
        return unrolled_scan(functools.partial(step, params), start, inputs)[1]
    return _recur(step, params, start, inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(step: Step[Carry], params: Params, start: Carry, inputs: PyTree) -> PyTree:
    return unrolled_scan(functools.partial(step, params), start, inputs)[1]


def _forward(step: Step[Carry], params: Params, start: Carry, inputs: PyTree) -> tuple:
    def nudged_step(carry: Carry, pair: PyTree) -> tuple[Carry, PyTree]:
        own_input, nudge = pair
        new_carry, output = step(params, carry, own_input)
        return jax.tree.map(jnp.add, new_carry, nudge), (output, carry)

    def run(start: Carry, nudges: Carry) -> tuple[PyTree, Carry]:
        return unrolled_scan(nudged_step, start, (inputs, nudges))[1]

    # The gradient by a zero that is added to each step's result is the gradient by that result.
    length = len(jax.tree.leaves(inputs)[0])
    nudges = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(length, *x.shape)), start)
    outputs, through_time, carries = jax.vjp(run, start, nudges, has_aux=True)
    return outputs, (through_time, params, carries, inputs)


def _backward(step: Step[Carry], saved: tuple, output_grads: PyTree) -> tuple:
    through_time, params, carries, inputs = saved
    start_grad, carry_grads = through_time(output_grads)

    # With every carry and its gradient known, the steps no longer depend on each other.
    def all_steps(params: Params, inputs: PyTree) -> tuple[Carry, PyTree]:
        return jax.vmap(step, (None, 0, 0))(params, carries, inputs)

    _, within_steps = jax.vjp(all_steps, params, inputs)
    param_grads, input_grads = within_steps((carry_grads, output_grads))
    return param_grads, start_grad, input_grads


_recur.defvjp(_forward, _backward)


# Runs a per-frame network over a batch of sequences, a few time steps at a time.
#
# On a CPU a slice's activations stay in the cache, and the batch's never exist all at once. Slicing
# along time leaves the batch axis whole, so it can still be sharded.

# From parameters and trees of [B, T, ...] to an array.
Network = Callable[..., jax.Array]


def count_slices(batch: int, time: int, frames_per_slice: int) -> int:
    """The fewest equal slices of `time` that hold at most `frames_per_slice`, or one step, each."""
    steps = max(1, frames_per_slice // batch)
    return next(n for n in range(1, time + 1) if time % n == 0 and time // n <= steps)


def map_slices(function: Network, slices: int, params: Params, xs: PyTree) -> jax.Array:
    """`function(params, xs)` from a tree of [B, T, ...] to [B, T, ...]."""
    if slices == 1:
        return function(params, xs)
    ys = jax.lax.map(_keeping_products(functools.partial(function, params)), _split(xs, slices))
    return ys.swapaxes(0, 1).reshape(ys.shape[1], -1, *ys.shape[3:])


def map_rows(function: Callable[[PyTree], jax.Array], xs: PyTree, size: int = 8192) -> jax.Array:
    """`function(xs)` from a tree of [B, ...] to [B], on `size` rows at a time."""
    count = len(jax.tree.leaves(xs)[0])
    if count <= size:
        return function(xs)
    pieces = jnp.arange(round_up(count, size)).reshape(-1, size) % count
    values = jax.lax.map(lambda rows: function(jax.tree.map(lambda x: x[rows], xs)), pieces)
    return values.reshape(-1)[:count]


def sum_slices(
    function: Network, slices: int, params: Params, xs: PyTree, targets: PyTree
) -> jax.Array:
    """The scalar `function(params, xs, targets)`, which must be a sum over [B, T].

    Each slice's gradient is taken straight after its value, so nothing is stored or repeated.
    `targets` are constants: they get no gradient.
    """
    targets = jax.lax.stop_gradient(targets)
    if slices == 1:
        return function(params, xs, targets)
    return _sum(function, params, _split(xs, slices), _split(targets, slices))


def map_members(function: Network, members: Params, inputs: PyTree) -> jax.Array:
    """`function(member, its inputs)` for each of a small ensemble, [M, ...]."""
    if not is_for_cpu():
        return jax.vmap(function)(members, inputs)
    count = len(jax.tree.leaves(members)[0])
    own = (jax.tree.map(operator.itemgetter(i), (members, inputs)) for i in range(count))
    return jnp.stack([function(*pair) for pair in own])


def sum_members(function: Network, shared: PyTree, members: Params, constants: PyTree) -> jax.Array:
    """The sum of the scalar `function(shared, member, its constants)` over an ensemble, [M, ...].

    A CPU takes one member at a time, which spares it most of an update's fresh memory.
    """
    constants = jax.lax.stop_gradient(constants)
    if is_for_cpu():
        return _sum(function, shared, members, constants)
    return jax.vmap(function, (None, 0, 0))(shared, members, constants).sum()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum(function: Network, params: Params, xs: PyTree, targets: PyTree) -> jax.Array:
    return jax.lax.map(lambda pair: function(params, *pair), (xs, targets)).sum()


def _sum_forward(function: Network, params: Params, xs: PyTree, targets: PyTree) -> tuple:
    def step(total: Params, pair: PyTree) -> tuple[Params, PyTree]:
        value, (param_grads, x_grad) = jax.value_and_grad(function, (0, 1))(params, *pair)
        return jax.tree.map(jnp.add, total, param_grads), (value, x_grad)

    zeros = jax.tree.map(jnp.zeros_like, params)
    param_grads, (values, x_grads) = jax.lax.scan(step, zeros, (xs, targets))
    return values.sum(), (param_grads, x_grads)


def _sum_backward(_: Network, grads: PyTree, scale: jax.Array) -> tuple[Params, PyTree, None]:
    param_grads, x_grads = jax.tree.map(lambda grad: (scale * grad).astype(grad.dtype), grads)
    return param_grads, x_grads, None


_sum.defvjp(_sum_forward, _sum_backward)


def _split(tree: PyTree, slices: int) -> PyTree:
    """Splits [B, T, ...] into [slices, B, T / slices, ...]."""

    def split(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), slices, x.shape[1] // slices, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(split, tree)
