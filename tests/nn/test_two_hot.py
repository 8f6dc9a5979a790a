import jax
import numpy as np
import pytest

from jaxwm.nn.distributions import LinearTwoHot, TwoHot, symexp

BINS = TwoHot(5, 2.0)  # At -2, -1, 0, 1 and 2 in symlog.


def test_a_value_is_split_between_its_neighbours_and_clipped():
    values = np.array([0, np.expm1(0.25), -np.expm1(1.5), 1e9])
    expected = [[0, 0, 1, 0, 0], [0, 0, 0.75, 0.25, 0], [0.5, 0.5, 0, 0, 0], [0, 0, 0, 0, 1]]
    np.testing.assert_allclose(BINS.encode(values), expected, atol=1e-6)


def test_decoding_undoes_encoding():
    values = np.random.default_rng(0).uniform(-6, 6, 50)
    logits = np.log(BINS.encode(values) + 1e-30)
    np.testing.assert_allclose(BINS.decode(logits), values, atol=1e-5)


def test_the_cross_entropy_weights_both_neighbours():
    loss = BINS.cross_entropy(np.log([0.1, 0.1, 0.4, 0.2, 0.2]), np.expm1(0.25))
    assert loss == pytest.approx(-0.75 * np.log(0.4) - 0.25 * np.log(0.2))


def test_symexp_has_a_slope_at_zero():
    slopes = jax.vmap(jax.grad(symexp))(np.array([-1.0, 0, 1]))
    np.testing.assert_allclose(slopes, [np.e, 1, np.e], rtol=1e-6)


def test_linear_bins_split_and_average_in_the_values_own_units():
    bins = LinearTwoHot(5, np.log(9))  # At 0, ±2 and ±8.
    expected = [[0, 0, 0.75, 0.25, 0], [0.5, 0.5, 0, 0, 0], [0, 0, 0, 0, 1]]
    np.testing.assert_allclose(bins.encode(np.float32([0.5, -5, 100])), expected, atol=1e-6)
    np.testing.assert_allclose(
        bins.decode(np.log(np.float32(expected) + 1e-30)), [0.5, -5, 8], 1e-5
    )


@pytest.mark.parametrize("count", [255, 254])
def test_even_logits_predict_exactly_zero_however_large_the_outer_bins(count):
    assert LinearTwoHot(count, 20.0).decode(np.zeros(count, np.float32)) == 0
