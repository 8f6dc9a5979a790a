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
    """A function's operations. Two are equal if only the values of their constants differ."""

    structure: Hashable
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)


class _Program:
    """The one object for all equal traces, so that `jax.jit` can compare them by identity."""

    def __init__(self, trace: _Trace) -> None:
        self.jaxpr = trace.jaxpr


_program_of = functools.lru_cache(_MAX_PROGRAMS)(_Program)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A user's function as an argument for a compiled call. Its numbers are the leaves."""

    constants: list
    program: _Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: PyTree) -> jax.Array:
        leaves = *self.constants, *jax.tree.leaves(arguments)
        return jax.core.eval_jaxpr(self.program.jaxpr, [], *leaves)[0]


def traced(name: str, function: Callable, *arguments: PyTree) -> Traced:
    """Traces the "cost", which gives one number, or the "constraint", on `arguments`' shapes."""
    wanted = "one number" if name == "cost" else "numbers that are at most 0 where it holds"

    def checked(*given: PyTree) -> jax.Array:
        value = function(*given)
        if value is None:
            raise UserError(f"{name} returned None; it must return {wanted}")
        parts = value if name != "cost" and isinstance(value, tuple | list) else [value]
        for part in parts:
            if not isinstance(part, jax.Array | np.ndarray | np.number | int | float):
                raise UserError(f"{name} must return {wanted}, not a {type(part).__name__}")
            if name != "cost" and jnp.result_type(part) == np.bool_:
                raise UserError(f"{name} must return {wanted}, such as x - limit, not x <= limit")
        if name != "cost":
            return jnp.concatenate([jnp.ravel(x) for x in parts], dtype=jnp.float32)
        if jnp.shape(value):
            raise UserError(f"cost must return one number, not {list(jnp.shape(value))}")
        return jnp.asarray(value, jnp.float32)

    try:
        closed = jax.make_jaxpr(checked)(*arguments)
    except jax.errors.JAXTypeError as error:
        raise UserError(
            f"{name} is traced by JAX, so it needs jax.numpy in place of NumPy, math or float(), "
            "and jnp.where in place of if, min and max"
        ) from error
    jaxpr, constants = _with_constants_as_inputs(closed)
    return Traced(constants, _program_of(_Trace(_structure(jaxpr), jaxpr)))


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
