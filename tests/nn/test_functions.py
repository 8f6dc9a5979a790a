import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, ndimage, stats

from jaxwm.backend import control_flow
from jaxwm.nn import observation
from jaxwm.nn.distributions import Gaussian
from jaxwm.nn.losses import least, masked_mean
from jaxwm.nn.normalisers import Normaliser


class TestCompiledAndNot(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_kl_equals_its_integral(self):
        def integral(q, p):
            return integrate.quad(lambda x: q.pdf(x) * (q.logpdf(x) - p.logpdf(x)), -20, 20)[0]

        expected = integral(stats.norm(1, 0.5), stats.norm(-1, 2))
        expected += integral(stats.norm(0, 1.5), stats.norm(0.3, 0.7))
        q = Gaussian(jnp.array([1.0, 0.0]), jnp.array([0.5, 1.5]))
        p = Gaussian(jnp.array([-1.0, 0.3]), jnp.array([2.0, 0.7]))
        np.testing.assert_allclose(self.variant(Gaussian.kl)(q, p), expected, rtol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_masked_mean_ignores_what_is_masked(self):
        mean, values = self.variant(masked_mean), jnp.array([1.0, jnp.nan, 4.0])
        assert mean(values, jnp.array([True, False, True])) == 2.5
        assert mean(values, jnp.zeros(3, bool)) == 0

    @chex.variants(with_jit=True, without_jit=True)
    def test_preprocessing_keeps_the_top_bits(self):
        preprocess = self.variant(observation.preprocess, static_argnums=1)
        result = preprocess(jnp.array([0, 7, 8, 255], jnp.uint8), 5, jnp.array([0, 0.5, 0, 0.75]))
        np.testing.assert_array_equal(result, [-0.5, -0.484375, -0.46875, 0.4921875])


def test_wrong_shapes_are_refused():
    with pytest.raises(AssertionError):
        masked_mean(jnp.zeros((2, 3)), jnp.ones(3, bool))
    with pytest.raises(AssertionError):
        Gaussian(jnp.zeros((2, 3)), jnp.ones((2, 3))).sample(jnp.zeros(3))


@pytest.mark.parametrize("bits", [1, 5, 8])
def test_postprocessing_inverts_preprocessing_and_clips(bits):
    pixels, level = np.arange(256, dtype=np.uint8), 2 ** (8 - bits)
    restored = observation.postprocess(observation.preprocess(pixels, bits, 0.9), bits)
    np.testing.assert_array_equal(restored, pixels // level * level)
    assert observation.postprocess(jnp.array([-3.0, 3.0]), bits).tolist() == [0, 256 - level]


def test_dither_is_uniform_and_unrelated_across_pixels_frames_and_keys():
    one, other = (
        np.asarray(observation.dither(jax.random.key(i), (40, 64, 64, 3))) for i in (0, 1)
    )
    assert one.min() >= 0 and observation.preprocess(np.uint8(255), 8, one.max()) < 0.5
    assert stats.kstest(one.ravel(), "uniform").pvalue > 0.001
    for neighbour in (other, *(np.roll(one, 1, axis) for axis in range(4))):
        counts, *_ = np.histogram2d(one.ravel(), neighbour.ravel(), 16, [(0, 1), (0, 1)])
        assert stats.chisquare(counts.ravel()).pvalue > 0.001


def test_normaliser_matches_numpy_on_the_valid_rows():
    rng = np.random.default_rng(0)
    values = rng.normal([1000, -2], [3, 0.1], (3, 4, 5, 2)).astype(np.float32)
    values[1] += 4
    valid, normaliser = rng.random((3, 4, 5)) < 0.7, Normaliser.create((2,))
    for batch, mask in zip(values, valid, strict=True):
        normaliser = normaliser.update(batch, mask)
    kept = values[valid].astype(np.float64)
    expected = (kept - kept.mean(0)) / kept.std(0)
    np.testing.assert_allclose(normaliser.normalise(kept), expected, atol=1e-3)
    np.testing.assert_allclose(normaliser.restore(expected), kept, atol=1e-3)


def test_a_constant_entry_stays_finite_and_pixels_share_a_scale():
    frames = np.zeros((2, 2, 2, 1), np.float32)
    constant = Normaliser.create((2, 2, 1)).update(frames, np.ones(2, bool))
    assert not constant.normalise(frames).any()
    frames[1, 0, 0] = 4
    varying = Normaliser.create((2, 2, 1)).update(frames, np.ones(2, bool))
    assert varying.normalise(frames[1] + 1).ravel().tolist() == [3, 1, 1, 1]


@pytest.mark.parametrize("slices", [1, 2, 6])
def test_slicing_changes_neither_value_nor_gradient(slices):
    rng = np.random.default_rng(0)
    weights, x, target = rng.normal(size=(4, 4)), *rng.normal(size=(2, 3, 6, 4))

    def layer(weights, x):
        return jnp.tanh(x @ weights)

    def error(weights, x, target):
        return jnp.sum((layer(weights, x) - target) ** 2)

    def whole(weights, x):
        return 3 * error(weights, layer(weights, x), target)

    def sliced(weights, x):
        hidden = control_flow.map_slices(layer, slices, weights, x)
        return 3 * control_flow.sum_slices(error, slices, weights, hidden, target)

    results = [jax.jit(jax.value_and_grad(f, (0, 1)))(weights, x) for f in (whole, sliced)]
    chex.assert_trees_all_close(*results, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(sliced(weights, x), results[0][0], rtol=1e-5)


@pytest.mark.parametrize(
    ("batch", "time", "frames", "slices"),
    [(50, 50, 100, 25), (50, 50, 10, 50), (4, 7, 20, 7), (2, 8, 99, 1)],
)
def test_slice_counts(batch, time, frames, slices):
    assert control_flow.count_slices(batch, time, frames) == slices


def test_shrinking_is_a_gaussian_blur_sampled_at_the_new_pixels_centres():
    image = np.random.default_rng(0).random((2, 45, 36, 2), np.float32)
    blurred = ndimage.gaussian_filter(image, (0, 3, 3, 0))[:, 1::3, 1::3]
    shrunk = observation.shrink(image, (15, 12))
    np.testing.assert_allclose(shrunk[:, 4:-4, 4:-4], blurred[:, 4:-4, 4:-4], atol=1e-4)
    np.testing.assert_allclose(observation.shrink(np.ones((9, 9, 1)), (4, 4)), 1, rtol=1e-6)


def test_enlarging_restores_the_contrast_that_shrinking_took():
    wave = np.cos(np.arange(32) * np.pi / 8)[:, None, None] * np.ones((32, 32, 1))
    shrunk = observation.shrink(wave, (10, 10))
    assert abs(shrunk[2:-2]).max() < 0.5
    np.testing.assert_allclose(observation.enlarge(shrunk, (32, 32))[6:-6], wave[6:-6], atol=0.6)
    assert abs(observation.enlarge(shrunk, (32, 32))[6:-6]).max() > 1.3 * abs(shrunk[2:-2]).max()


def test_enlarging_does_not_turn_a_decoders_noise_into_a_checkerboard():
    noise = np.random.default_rng(0).normal(size=(20, 10, 10, 3))
    assert observation.enlarge(noise, (32, 32)).std() < 4


def test_the_least_value_takes_the_whole_gradient():
    values = jnp.array([[1.0, 5.0, 2.0], [3.0, -4.0, 2.0]])
    np.testing.assert_array_equal(least(values), (1, -4, 2))
    np.testing.assert_array_equal(
        jax.grad(lambda x: least(x).sum())(values), [[1, 0, 1], [0, 1, 0]]
    )
