import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxwm import UserError
from jaxwm.planning import mppi

CONFIG = mppi.MPPIConfig(horizon=2, candidates=200, proposals=1, elites=20, sharpness=5.0)
ZEROS = jnp.zeros((2, 2))
TARGET = jnp.array([[0.5, -0.2], [-0.7, 3.0]])


def search(objective, config=CONFIG, proposal=ZEROS, previous=ZEROS):
    noise = mppi.draw_noise(jax.random.key(0), (), 2, config)
    return mppi.plan(lambda x, _: objective(x), proposal[None], previous, noise, config)


def test_the_known_optimum_is_found_within_the_bounds():
    plan = search(lambda x: -((x - TARGET) ** 2).sum((1, 2)))
    np.testing.assert_allclose(plan.mean, TARGET.clip(-1, 1), atol=0.05)
    np.testing.assert_allclose(plan.actions, plan.mean, atol=0.15)
    assert plan.std.min() == pytest.approx(0.05) and abs(plan.actions).max() <= 1


def test_a_proposal_finds_what_sampling_cannot_and_nan_counts_as_zero():
    needle = TARGET.clip(-1, 1)
    plan = search(lambda x: jnp.where((x == needle).all((1, 2)), 100, jnp.nan), proposal=needle)
    np.testing.assert_array_equal(plan.actions, needle)


def test_the_search_starts_from_the_last_plan_moved_on_by_a_step():
    config = dataclasses.replace(CONFIG, iterations=1, std_range=(1e-6, 1e-6))
    plan = search(lambda x: x[:, 0, 0] ** 2, config, previous=TARGET / 4)
    np.testing.assert_allclose(plan.mean, [[-0.175, 0.75], [0, 0]], atol=1e-4)


def test_long_actions_get_further_rounds():
    assert [mppi.MPPIConfig().rounds(size) for size in (19, 20)] == [6, 8]


@pytest.mark.parametrize(
    "changes", [{"elites": 201}, {"proposals": 200}, {"std_range": (0, 1)}, {"std_range": (2, 1)}]
)
def test_contradictions_are_refused(changes):
    with pytest.raises(UserError, match=next(iter(changes))):
        dataclasses.replace(CONFIG, **changes).check()


def test_a_score_of_nan_loses_to_any_negative_one():
    plan = search(lambda x: jnp.where(x[:, 0, 0] > 0, jnp.nan, -100 - (x[:, 0, 0] + 0.5) ** 2 * 50))
    assert plan.actions[0, 0] == pytest.approx(-0.5, abs=0.2)
    assert jnp.isnan(search(lambda x: x[:, 0, 0] * jnp.nan).actions).all()
