"""Fits jax-sysid to the records in an npz file, and prints its free-run error on the test.

    PEER benchmarks/baselines/jax_sysid_tanks.py RECORDS SEED

The sizes and settings are those of its example of a residual network: 3 states, 5 units in each
network, penalties of 1e-4, and up to 2,000 steps of L-BFGS. The first 50 rows give the state.
"""

import sys
from typing import Any

import jax
import numpy as np
from jax_sysid.models import Model

STATES, UNITS, CONTEXT = 3, 5, 50


def _layer(x: Any, linear: Any, inner: Any, outer: Any) -> Any:
    return linear @ x + outer @ jax.nn.sigmoid(inner @ x)


def _step(x: Any, u: Any, params: list) -> Any:
    return _layer(jax.numpy.hstack([x, u, 1]), *params[:3])


def _read(x: Any, u: Any, params: list) -> Any:
    return _layer(jax.numpy.hstack([x, 1]), *params[3:])


def main() -> None:
    """Fits the record `train`, whose columns are the input and the output, and scores `test`."""
    jax.config.update("jax_enable_x64", True)
    records, normal = np.load(sys.argv[1]), np.random.default_rng(int(sys.argv[2])).normal
    mean, std = records["train"].mean(0), records["train"].std(0)
    (u, y), (test_u, test_y) = (np.hsplit((records[x] - mean) / std, 2) for x in ("train", "test"))

    # The deviations of the columns for the state, for any input, and for the bias.
    dynamics = [
        0.5 * np.eye(STATES, STATES + 2) + normal(0, [0] * STATES + [0.1, 0], (STATES, STATES + 2)),
        normal(0, [0.1] * STATES + [0.5, 0], (UNITS, STATES + 2)),
        normal(0, 0.5, (STATES, UNITS)),
    ]
    output = [
        normal(0, [0.1] * STATES + [0], (1, STATES + 1)),
        normal(0, [0.5] * STATES + [0], (UNITS, STATES + 1)),
        normal(0, 0.5, (1, UNITS)),
    ]
    model = Model(STATES, 1, 1, state_fcn=jax.jit(_step), output_fcn=jax.jit(_read))
    model.init(params=dynamics + output)
    model.loss(rho_x0=1e-4, rho_th=1e-4)
    model.optimization(adam_epochs=0, lbfgs_epochs=2000, iprint=-1)
    model.fit(y, u)
    start = model.learn_x0(test_u[:CONTEXT], test_y[:CONTEXT], RTS_epochs=10)
    errors = (model.predict(start, test_u)[0] - test_y)[CONTEXT:]
    print(std[1] * np.sqrt(np.mean(errors**2)))


if __name__ == "__main__":
    main()
