"""The mathematics of `jaxwm fit`, against independent values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

from jaxwm.agents.sysid import agent, linear, optimiser
from jaxwm.agents.sysid.linear import Series, Structure
from jaxwm.agents.sysid.model import StateSpace
from jaxwm.errors import UserError

POLES = 0.9, 0.6


def logged(numerator, rows=1500, noise=0.01):
    """A plant of order 2. `numerator[0]` is how a row's input acts on that row's output."""
    rng = np.random.default_rng(0)
    u = rng.normal(size=rows)
    y = signal.lfilter(numerator, np.poly(POLES), u) + noise * rng.normal(size=rows)
    return Series(y[:, None], np.roll(u, 1)[:, None], np.arange(rows) == 0)


@pytest.mark.parametrize(
    ("numerator", "delays", "feedthrough"),
    [([0, 0.3], [0], False), ([0.3, 0.1], [0], True), ([0] * 21 + [0.3], range(14, 21), False)],
)
def test_the_timing_of_a_plant_is_found(numerator, delays, feedthrough):
    structure = linear.choose_structure(logged(numerator))
    assert structure.delay in delays and structure.feedthrough == feedthrough


def test_feedback_is_not_taken_for_feedthrough():
    rng, y, u = np.random.default_rng(0), [0.0], []
    for _ in range(1000):
        u.append(-0.8 * y[-1] + 0.02 * rng.normal())
        y.append(0.9 * y[-1] + 0.5 * u[-1] + 0.1 * rng.normal())
    series = Series(np.c_[y], np.c_[[0, *u]], np.arange(1001) == 0)
    assert not linear.choose_structure(series).feedthrough


def test_the_closed_form_finds_the_poles_and_predicts():
    series = logged([0, 0.3])
    structure = linear.choose_structure(series)
    model = linear.fit(series, structure)
    poles = np.sort(1 + np.linalg.eigvals(model.dynamics[: structure.states]))[::-1]
    np.testing.assert_allclose(poles, POLES, atol=0.005)
    predicted = linear.simulate(model, structure, series.outputs[None, :30], series.inputs[None])
    assert np.std(predicted[0] - series.outputs[30:]) < 0.02


def test_a_glitch_is_removed_and_the_response_to_a_pulse_is_kept():
    outputs, inputs = np.sin(np.arange(500.0) / 9)[:, None], np.zeros((500, 1))
    inputs[100] = 5
    outputs[101] += 9
    faulty = outputs + 9 * (np.arange(500) == 300)[:, None]
    series, _ = Series(faulty, inputs, np.arange(500) == 0).without_glitches()
    np.testing.assert_allclose(series.outputs, outputs, atol=0.1)


def test_too_few_rows_are_refused():
    with pytest.raises(UserError, match="needs 40 rows"):
        linear.choose_structure(logged([0, 1], rows=30))


@pytest.fixture(scope="module")
def problem():
    """Two windows with a delay and feedthrough, of which one holds the start of an episode."""
    rng = np.random.default_rng(0)
    model = StateSpace(Structure(2, 2, 1, True), inputs=2, outputs=2, hidden=4)
    constants = jax.tree.map(lambda x: rng.uniform(0.1, 0.5, x.shape), model.blank_constants())
    is_first = np.arange(24).reshape(2, 12) == 6
    values = jnp.asarray(rng.normal(size=(2, 2, 12, 2)))
    runs = model.runs(constants, *values, jnp.asarray(is_first), jnp.array([12, 3]))
    return model, constants.rate, runs, jnp.asarray(rng.normal(0, 0.3, model.size))


def test_no_run_reads_across_an_episodes_start(problem):
    assert problem[2].horizon.T.tolist() == [
        [-1, -1, -1, 0, 1, -1, -1, -1, -1, 0, 1, -1],
        [-1, -1, -1, 0, 1, 2, 3, 0, 1, 2, 3, -1],
    ]


def test_the_recursion_gives_the_derivatives_of_automatic_differentiation(problem):
    model, rate, runs, flat = problem
    _, ours = jax.jit(model.linearised)(model.unflatten(flat), rate, runs)
    expected = jax.jit(jax.jacfwd(lambda x: model.errors(model.unflatten(x), rate, runs)))(flat)
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize(("pole", "expected"), [(0.99, 0), (1.001, 2**15 * np.log(1.001) - 4)])
def test_instability_is_the_logarithm_of_the_growth(pole, expected):
    model = StateSpace(Structure(2, 1, 0, False), 1, 1, 2)
    params = model.unflatten(np.zeros(model.size, np.float32))
    params["dynamics"]["linear"][:2] = np.diag([pole - 1, -0.5])
    assert model.instability(params, jnp.ones(2)) == pytest.approx(expected, abs=0.02)


def test_an_undamped_step_solves_ridge_regression_and_a_bad_one_is_not_taken():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 3)), rng.normal(size=20)
    search = optimiser.Search(np.zeros((3, 3)), np.float32(1e-6))

    def step(after):
        return optimiser.step(search, optimiser.Linearised(-y, x, x), after, np.zeros(3), 2.0, 0.5)

    expected = np.linalg.solve(x.T @ x + 2 * np.eye(3), x.T @ y)
    np.testing.assert_allclose(step(lambda change: x @ change - y)[0], expected, rtol=1e-4)
    change, after = step(lambda _: np.full(20, np.nan))
    assert not change.any() and after.damping > search.damping


def test_intervals_widen_with_the_horizon_and_cover_nine_tenths():
    horizons = np.tile([1, 2, 4, -1], 5000)
    errors = np.random.default_rng(0).normal(size=20_000) * np.where(horizons < 0, 99, horizons)
    intervals, _ = agent._intervals(errors[:, None], np.zeros((20_000, 1)), horizons)
    widths = intervals.half_widths(jnp.array([1, 3, 7, 100]), jnp.zeros((4, 1)))
    np.testing.assert_allclose(widths[:, 0], 1.645 * np.array([1, 2, 4, 4]), rtol=0.03)
