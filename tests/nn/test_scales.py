"""The statistics that take data out of its units."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxwm.nn.normalisers import RewardScale, Scales, VectorScale


def vector_scale(*batches):
    scale = VectorScale.create(batches[0].shape[1])
    for batch in batches:
        padded = np.vstack([batch, np.full_like(batch[:1], 1e30)])
        scale = scale.update(padded, np.arange(len(padded)) < len(batch))
    return scale


def reward_unit(*batches, usual=1, limit=np.inf):
    scale = RewardScale.create()
    for batch in map(np.float32, batches):
        scale = scale.update(np.append(batch, 1e30), np.append(batch == batch, False), usual, limit)
    return float(scale.unit)


def test_readings_of_any_offset_and_scale_are_standardised_as_in_float64():
    offsets, spreads = [0, 1e-3, 350, 1e6, -4.7e8, 0], [1e-6, 1e-6, 10, 2, 1e6, 1e6]
    values = np.random.default_rng(0).normal(offsets, spreads, (3000, 6)).astype(np.float32)
    scale, exact = vector_scale(*np.split(values, 30)), values.astype(float)
    expected = (exact - exact.mean(0)) / exact.std(0)
    np.testing.assert_allclose(scale.apply(values), expected, atol=1e-4)
    assert (np.abs(scale.restore(scale.apply(values)) - exact) < 1e-4 * np.array(spreads)).all()


def test_a_constant_reading_is_zero_and_comes_back_exactly():
    values = np.tile(np.float32([0, 1e-6, 48.1, 1e6 + 0.1]), (7, 1))
    scale = vector_scale(values, values[:3])
    assert not scale.apply(values + 5).any()
    np.testing.assert_array_equal(scale.restore(jnp.ones(4)), values[0])


def test_a_rare_reading_stays_within_ten_and_an_unseen_one_within_a_hundred():
    values = np.zeros((10_000, 1), np.float32)
    values[-1] = 3e-5
    scale = vector_scale(*np.split(values, 10))
    np.testing.assert_allclose(scale.apply(np.float32([[3e-5], [1]])), [[10], [100]], rtol=1e-3)


def test_a_batch_of_padding_changes_nothing():
    empty = VectorScale.create(1).update(np.ones((2, 1), np.float32), np.zeros(2, bool))
    scale = empty.update(np.float32([[5], [9]]), np.ones(2, bool))
    np.testing.assert_allclose(scale.apply(np.float32([[5], [9]])), [[-1], [1]])


@pytest.mark.parametrize(
    ("batches", "options", "unit"),
    [
        ([[0.2, 0.8]], {}, 0.8),
        ([[-3e-6, -1e-6]], {}, 3e-6),
        ([[1, 1], [4000, 8000]], {}, 8000),
        ([[4, 8]], {"usual": 8}, 1),
        ([[0] * 35 + [-6]], {}, 3),  # Three times the root mean square.
        ([[0] * 9999 + [100]], {}, 10),
        ([[0] * 9999 + [100]], {"limit": 4}, 25),
        ([[0, 0]], {}, 0),
    ],
)
def test_the_unit_of_rewards(batches, options, unit):
    assert reward_unit(*batches, **options) == pytest.approx(unit, rel=1e-5)


def test_rewards_are_zero_until_one_is_not():
    assert Scales(reward=RewardScale.create()).apply_to_reward(jnp.zeros(())) == 0
