"""Compiles a user's cost once, and still sees the values inside it change.

`jax.jit` would keep the setpoint of the first call. So the cost is traced for every plan, which is
quick, and the numbers in that trace become arguments of a program that is found by its structure.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxwm.aliases import PyTree
from jaxwm.errors import UserError

# Rules of differentiation are new objects in every trace, and no plan uses them.
_UNUSED_PARAMS = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})
_MAX_PROGRAMS = 64


@dataclasses.dataclass(frozen=True)
class _Trace:
    """A cost's operations. Two are equal if only the values of their constants differ."""

    structure: Hashable
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)


def penalised_by(cost: Callable, *rollouts: PyTree) -> Callable[..., jax.Array]:
    """A function from scores, [J], and such `rollouts`, [J, ...], to those less their cost."""

    def checked(*rollout: PyTree) -> jax.Array:
        value = cost(*rollout)
        if value is None:
            raise UserError("cost returned None; it must return one number")
        if not isinstance(value, jax.Array | np.ndarray | np.number | int | float):
            raise UserError(f"cost must return one number, not a {type(value).__name__}")
        if jnp.shape(value):
            raise UserError(f"cost must return one number, not {list(jnp.shape(value))}")
        return jnp.asarray(value, jnp.float32)

    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rollouts)
    try:
        traced = jax.make_jaxpr(checked)(*one)
    except jax.errors.JAXTypeError as error:
        raise UserError(
            "cost is traced by JAX, so it needs jax.numpy in place of NumPy, math or float(), and "
            "jnp.where in place of if, min and max"
        ) from error
    jaxpr, constants = _with_constants_as_inputs(traced)
    return functools.partial(_compiled(_Trace(_structure(jaxpr), jaxpr)), constants)


@functools.lru_cache(_MAX_PROGRAMS)
def _compiled(trace: _Trace) -> Callable[..., jax.Array]:
    def penalised(constants: list, scores: jax.Array, *rollouts: PyTree) -> jax.Array:
        cost = functools.partial(jax.core.eval_jaxpr, trace.jaxpr, [], *constants)
        return scores - jax.vmap(cost)(*jax.tree.leaves(rollouts))[0]

    return jax.jit(penalised)


def _with_constants_as_inputs(traced: core.ClosedJaxpr) -> tuple[core.Jaxpr, list]:
    """The same function, which takes its arrays and its numbers first, and their values."""
    jaxpr = traced.jaxpr
    inputs, values = list(jaxpr.constvars), list(traced.consts)

    def as_variable(atom: core.Var | core.Literal) -> core.Var:
        if not isinstance(atom, core.Literal):
            return atom
        values.append(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        inputs.append(core.Var(atom.aval))
        return inputs[-1]

    equations = [x.replace(invars=list(map(as_variable, x.invars))) for x in jaxpr.eqns]
    outputs = list(map(as_variable, jaxpr.outvars))
    inputs += jaxpr.invars
    unnamed = jaxpr.debug_info.with_unknown_names()
    return core.Jaxpr([], inputs, outputs, equations, jaxpr.effects, unnamed), values


def _structure(x: PyTree) -> Hashable:
    """All that decides what a jaxpr, or a parameter of one of its operations, computes."""
    if isinstance(x, tuple | list):
        return tuple(map(_structure, x))
    if not isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        return x
    if getattr(x, "consts", ()):  # Only a function under the user's own `jit` keeps arrays.
        return x
    jaxpr = getattr(x, "jaxpr", x)
    numbers: dict[core.Var, int] = {}

    def name(atom: core.Var | core.Literal) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    parts: list[Hashable] = list(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    for own in jaxpr.eqns:
        params = [pair for pair in own.params.items() if pair[0] not in _UNUSED_PARAMS]
        parts += own.primitive, _structure(params), *map(name, [*own.invars, *own.outvars])
    return *parts, *map(name, jaxpr.outvars)
