import numpy as np
import pytest

from jaxwm.reporting.metrics import MAX_POINTS, History


@pytest.mark.parametrize("count", [1, MAX_POINTS, MAX_POINTS + 1, 5 * MAX_POINTS + 3])
def test_a_curve_stays_short_and_each_point_is_the_mean_of_the_rows_up_to_it(count):
    values = np.random.default_rng(count).random(count)
    rows = [{"env_steps": step, "updates": 0, "a/b": x} for step, x in enumerate(values, 1)]
    curve = History(rows).curve("a/b")
    assert min(count, MAX_POINTS // 2) <= len(curve.x) <= MAX_POINTS and curve.x[-1] == count
    parts = np.split(values, curve.x[:-1].astype(int))
    np.testing.assert_allclose(curve.mean, [part.mean() for part in parts])
    np.testing.assert_allclose(curve.total, [part.sum() for part in parts])
