"""A state-space model that is linear plus small networks, and its derivatives along a free run.

    x[t] = x[t - 1] + rate f(x[t - 1], u[t - delay]),    y[t] = h(x[t], u[t + 1] with feedthrough)

A linear encoder estimates a run's first state from the rows before it, as in SUBNET (Beintema et
al. 2023). All values are standardised, and the parameters are those of one member.
"""

import functools
import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxwm.agents.sysid.linear import Linear, Structure
from jaxwm.aliases import Array, Params

# Only a run that diverges gets this far, and it then stays finite.
_STATE_LIMIT = 1000.0
# Over 2 ** 15 steps, the linear part may grow by a factor of about e ** 4.
_SQUARINGS, _ALLOWED_GROWTH = 15, 4.0


class Constants(NamedTuple):
    """What the linear fit has fixed. `Linear` describes the last three."""

    output_mean: jax.Array  # [P].
    output_std: jax.Array  # [P].
    input_mean: jax.Array  # [M].
    input_std: jax.Array  # [M].
    glitch_limits: jax.Array  # [P + M].
    summary: jax.Array
    rate: jax.Array
    backcast: jax.Array

    def outputs(self, values: jax.Array) -> jax.Array:
        """Standardises [..., P]."""
        return (values - self.output_mean) / self.output_std

    def inputs(self, values: jax.Array) -> jax.Array:
        """Standardises [..., M]."""
        return (values - self.input_mean) / self.input_std


class Runs(NamedTuple):
    """Free runs, end to end in B windows of T rows. Every array is [T, B, ...]."""

    summary: jax.Array  # [..., F], of the rows up to this one.
    restarts: jax.Array  # Whether this row's state comes from the encoder.
    horizon: jax.Array  # Rows since the last restart, or -1 where there is no prediction.
    inputs: jax.Array  # [..., M], those that act on this row's state.
    direct: jax.Array  # [..., M or 0], those that act on its reading.
    outputs: jax.Array  # [..., P].


def product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x @ matrix` in full float32. A GPU's rounding would add up along a run."""
    return jnp.matmul(x, matrix, precision="highest")


def with_one(*parts: jax.Array) -> jax.Array:
    """Joins [..., D] arrays, and a 1 for the bias."""
    return jnp.concatenate([*parts, jnp.ones((*parts[0].shape[:-1], 1))], -1)


def _block(params: Params, x: jax.Array, inputs: jax.Array) -> jax.Array:
    joined = with_one(x, inputs)
    hidden = jnp.tanh(product(joined, params["hidden"]))
    return product(joined, params["linear"]) + product(hidden, params["out"])


class StateSpace:
    """Pure functions of one member's `encoder`, `dynamics` and `output`."""

    def __init__(self, structure: Structure, inputs: int, outputs: int, hidden: int) -> None:
        self.structure = structure
        self.inputs, self.outputs, self.hidden = inputs, outputs, hidden
        self.direct = inputs * structure.feedthrough
        #: The rows that a state depends on.
        self.memory = structure.past + structure.delay
        states = structure.states

        def block(inputs: int, hidden: int, size: int) -> dict[str, tuple[int, int]]:
            joined = states + inputs + 1
            return {"linear": (joined, size), "hidden": (joined, hidden), "out": (hidden, size)}

        self._shapes = {
            "encoder": (3 * states, states),
            "dynamics": block(inputs, hidden, states),
            "output": block(self.direct, hidden // 2, outputs),
        }
        #: The parameters of one member.
        self.size = sum(
            map(math.prod, jax.tree.leaves(self._shapes, lambda x: isinstance(x, tuple)))
        )

    def unflatten(self, flat: Array) -> Params:
        """The parameters, each [..., rows, columns], that `flat`, [..., size], holds."""
        shapes, structure = jax.tree.flatten(self._shapes, lambda x: isinstance(x, tuple))
        edges = np.cumsum([0, *map(math.prod, shapes)])
        spans = zip(shapes, edges, edges[1:], strict=False)
        parts = [flat[..., a:b].reshape(*flat.shape[:-1], *shape) for shape, a, b in spans]
        return jax.tree.unflatten(structure, parts)

    def around(self, linear: Linear, noise: np.ndarray) -> np.ndarray:
        """[size]: the linear model, with silent networks made from normal `noise`, [size]."""
        params = self.unflatten(flat := np.zeros(self.size, np.float32))
        params["encoder"][:] = linear.encoder
        for name, matrix in ("dynamics", linear.dynamics / linear.rate), ("output", linear.output):
            params[name]["linear"][:] = matrix
            params[name]["hidden"][:] = self.unflatten(noise)[name]["hidden"] / len(matrix) ** 0.5
        return flat

    @property
    def is_of_network(self) -> np.ndarray:
        """[size]: the parameters that a linear model lacks."""
        params = self.unflatten(flat := np.zeros(self.size, bool))
        for block in params["dynamics"], params["output"]:
            block["hidden"][:] = block["out"][:] = True
        return flat

    def blank_constants(self) -> Constants:
        """Constants of the right shapes."""
        states, past, *_ = self.structure
        columns = self.inputs + self.outputs
        moments = [f(size) for size in (self.outputs, self.inputs) for f in (jnp.zeros, jnp.ones)]
        summary = jnp.zeros((past * columns + 1, 3 * states))
        backcast = jnp.zeros((self.outputs + 1, self.memory * columns))
        return Constants._make([*moments, jnp.ones(columns), summary, jnp.ones(states), backcast])

    def summarise(self, constants: Constants, outputs: jax.Array, inputs: jax.Array) -> jax.Array:
        """The encoder's [..., F], from the last `past` outputs and the first `past` inputs.

        Those are [..., rows, P] and [..., rows, M], and the inputs start `delay` rows earlier.
        """
        past = self.structure.past
        rows = jnp.concatenate([outputs[..., -past:, :], inputs[..., :past, :]], -1)
        return product(with_one(rows.reshape(*rows.shape[:-2], -1)), constants.summary)

    def encode(self, params: Params, summary: jax.Array) -> jax.Array:
        """The state, [..., X], after the rows of a `summary`, [..., F]."""
        return product(summary, params["encoder"])

    def step(self, params: Params, rate: jax.Array, x: jax.Array, inputs: jax.Array) -> jax.Array:
        """The state that follows `x`, [..., X], under `inputs`, [..., M]."""
        moved = x + rate * _block(params["dynamics"], x, inputs)
        return moved.clip(-_STATE_LIMIT, _STATE_LIMIT)

    def read(self, params: Params, x: jax.Array, direct: jax.Array) -> jax.Array:
        """The outputs, [..., P], in the state `x`, [..., X]."""
        return _block(params["output"], x, direct)

    def instability(self, params: Params, rate: jax.Array) -> jax.Array:
        """Near 0 if the linear part is stable, and else about the logarithm of its growth.

        A mode that grows slowly is not seen in a training run, and would ruin a longer one.
        """

        def squared(_: int, carry: tuple) -> tuple[jax.Array, jax.Array]:
            power, log_size = carry
            size = jnp.sqrt(jnp.sum(power**2) + 1e-20)
            return product(power, power) / size**2, 2 * (log_size + jnp.log(size))

        transition = jnp.eye(len(rate)) + rate * params["dynamics"]["linear"][: len(rate)]
        _, growth = jax.lax.fori_loop(0, _SQUARINGS, squared, (transition, jnp.zeros(())))
        return jax.nn.softplus(growth - _ALLOWED_GROWTH)

    def runs(
        self,
        constants: Constants,
        outputs: jax.Array,
        inputs: jax.Array,
        is_first: jax.Array,
        longest: jax.Array,
    ) -> Runs:
        """Windows of rows, [B, T, ...], as runs of at most `longest`, [B], steps.

        A run starts as soon as its episode has given the encoder enough rows.
        """
        chex.assert_equal_shape_prefix([outputs, inputs, is_first], 2)
        outputs, inputs, is_first = (x.swapaxes(0, 1) for x in (outputs, inputs, is_first))
        time = jnp.arange(len(outputs))
        age = time[:, None] - jax.lax.cummax(jnp.where(is_first, time[:, None], 0)) - self.memory
        horizon = jnp.where(age < 0, -1, age % (longest + 1))
        restarts = horizon <= 0
        if self.direct:  # An episode's last row lacks the inputs that were logged beside it.
            horizon = jnp.where(jnp.roll(is_first.at[0].set(True), -1, 0), -1, horizon)
        delayed = jnp.roll(inputs, self.structure.delay, 0)
        earlier = jnp.maximum(time[:, None] + jnp.arange(1 - self.structure.past, 1), 0)
        summary = self.summarise(
            constants, *(x[earlier].swapaxes(1, 2) for x in (outputs, delayed))
        )
        direct = jnp.roll(inputs, -1, 0)[..., : self.direct]
        return Runs(summary, restarts, horizon, delayed, direct, outputs)

    def states(self, params: Params, rate: jax.Array, runs: Runs) -> jax.Array:
        """The state in each row, [T, B, X]."""

        def step(x: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
            encoded, restarts, inputs = row
            x = jnp.where(restarts[:, None], encoded, self.step(params, rate, x, inputs))
            return x, x

        encoded = self.encode(params, runs.summary)
        return jax.lax.scan(step, encoded[0], (encoded, runs.restarts, runs.inputs))[1]

    def errors(self, params: Params, rate: jax.Array, runs: Runs) -> jax.Array:
        """The predicted less the real outputs, [T, B, P]."""
        return self.read(params, self.states(params, rate, runs), runs.direct) - runs.outputs

    def linearised(self, params: Params, rate: jax.Array, runs: Runs) -> tuple[jax.Array, ...]:
        """`errors`, and their derivatives by the flattened parameters, [T, B, P, parameters].

        A state's derivatives follow from the last one's (Williams and Zipser 1989). That takes far
        less arithmetic than differentiating the whole run once for each parameter.
        """
        states = self.states(params, rate, runs)
        size = self.structure.states

        def flat(tree: Params) -> jax.Array:
            return jax.vmap(lambda x: ravel_pytree(x)[0])(tree)

        def step(earlier: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
            before, x, run = row

            def moved(own: Params) -> jax.Array:
                stepped = self.step(own, rate, before, run.inputs)
                return jnp.where(run.restarts, self.encode(own, run.summary), stepped)

            by_state = jax.jacrev(self.step, 2)(params, rate, before, run.inputs) * ~run.restarts
            own = {name: params[name] for name in ("dynamics", "encoder")}
            now = flat(jax.jacrev(moved)(own)) + chained(by_state, earlier)
            by_output, by_x = jax.jacrev(self.read, (0, 1))(
                {"output": params["output"]}, x, run.direct
            )
            return now, jnp.concatenate([chained(by_x, now), flat(by_output)], -1)

        def chained(outer: jax.Array, inner: jax.Array) -> jax.Array:
            return functools.reduce(jnp.add, (outer[:, i, None] * inner[i] for i in range(size)))

        count = sum(x.size for x in jax.tree.leaves([params["dynamics"], params["encoder"]]))
        start = jnp.zeros((states.shape[1], size, count))
        rows = jnp.roll(states, 1, 0), states, runs
        _, jacobian = jax.lax.scan(jax.vmap(step), start, rows)
        return self.read(params, states, runs.direct) - runs.outputs, jacobian
