import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxwm.backend.convolution import convolve, is_native, transpose
from jaxwm.backend.platforms import jit

FORMS = "native", "matmul"
LAYOUT = "NHWC", "HWIO", "NHWC"


def assert_same_with_gradients(ours, plain, *shapes):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]

    def value_and_gradients(layer, *inputs):
        y, pull_back = jax.vjp(layer, *inputs)
        return y, *pull_back(jnp.sin(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    run = jit(value_and_gradients, quick=True, static_argnums=0)
    for found, expected in zip(run(ours, *inputs), run(plain, *inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding"),
    [
        ((14, 14), (4, 4, 16, 5), 2, 0),
        ((9, 15), (4, 4, 3, 2), 2, 0),  # Odd sides leave a row and a column unread.
        ((6, 6), (4, 4, 3, 2), 2, 0),  # PlaNet's last, which is a matrix product.
        ((12, 13), (7, 5, 2, 3), 2, 0),
        ((12, 11), (5, 5, 16, 2), 2, 1),  # The padding is half a block.
        ((6, 8), (6, 6, 3, 2), 2, 2),
        ((9, 8), (3, 3, 3, 2), 2, 0),
        ((10, 11), (3, 2, 3, 2), 3, 1),
        ((12, 13), (4, 4, 2, 2), 5, 0),  # The stride steps over pixels.
        ((6, 7), (3, 3, 16, 2), 1, 1),
        ((7, 9), (5, 1, 3, 4), 1, 0),
    ],
)
def test_a_convolution_has_the_value_and_gradients_of_jaxs_own(form, size, kernel, stride, padding):
    def plain(x, kernel, bias):
        geometry = (stride, stride), [(padding, padding)] * 2
        return jax.lax.conv_general_dilated(x, kernel, *geometry, None, None, LAYOUT) + bias

    def ours(*inputs):
        return convolve(form, *inputs, stride, padding)

    assert_same_with_gradients(ours, plain, (3, *size, kernel[2]), kernel, kernel[3])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("size", "kernel"),
    [
        ((1, 1), (5, 5, 4, 3)),
        ((2, 3), (5, 6, 1, 3)),
        ((5, 5), (5, 5, 16, 4)),  # Its native weight gradient is padded.
        ((13, 13), (6, 6, 3, 4)),
    ],
)
def test_a_transpose_has_the_value_and_gradients_of_jaxs_own(form, size, kernel):
    def plain(x, kernel, bias):
        return jax.lax.conv_transpose(x, kernel, (2, 2), "VALID", transpose_kernel=True) + bias

    shapes = (3, *size, kernel[3]), kernel, kernel[2]
    assert_same_with_gradients(lambda *inputs: transpose(form, *inputs), plain, *shapes)


def test_a_cpu_can_take_the_first_decoder_layers_gradient_in_bfloat16():
    def total(kernel):
        x = jnp.ones((4, 1, 1, 1024), jnp.bfloat16)
        return transpose("auto", x, kernel, jnp.zeros(128)).astype(jnp.float32).sum()

    assert (jax.jit(jax.grad(total))(np.ones((5, 5, 128, 1024), np.float32)) == 4).all()


@pytest.mark.parametrize("side", [3, 4])
def test_the_forms_agree_on_the_gradients_of_several_seeds(side):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype("f") for s in ((3, 2, 9, 8, 2), (3, side, side, 2, 4)))

    def gradients(form):
        def loss(x, kernel):
            return jnp.sin(convolve(form, x, kernel, jnp.zeros(4))).sum()

        return jax.jit(jax.vmap(jax.grad(jax.checkpoint(loss), (0, 1))))(x, kernel)

    chex.assert_trees_all_close(*map(gradients, FORMS), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("platform", "by_default"), [("cpu", False), ("tpu", True)])
def test_only_an_accelerator_gets_the_native_form_by_default(platform, by_default, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert list(map(is_native, ("auto", *FORMS))) == [by_default, True, False]
