import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from jaxwm.backend import layers
from jaxwm.backend.platforms import jit
from tests.backend.test_convolution import assert_same_with_gradients


@pytest.fixture(params=["cpu", "gpu"])
def either_form(request, monkeypatch):
    monkeypatch.setattr(layers, "is_for_cpu", lambda: request.param == "cpu")


@pytest.mark.parametrize("batch", [(), (5,), (2, 3)])
def test_a_linear_layer_has_the_plain_value_and_gradients(either_form, batch):
    shapes = (*batch, 4), (4, 6), (6,)
    assert_same_with_gradients(lambda *x: layers.affine(*x), lambda x, w, b: x @ w + b, *shapes)


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_layer_norm_equals_flaxs(either_form, batch):
    def plain(x, scale, bias):
        return nn.LayerNorm(0.01).apply({"params": {"scale": scale, "bias": bias}}, x)

    assert_same_with_gradients(lambda *x: layers.normalised(*x, 0.01), plain, (*batch, 6), 6, 6)


@pytest.mark.parametrize("scale", [(6,), (3, 6)])
def test_rms_norm_equals_its_definition(either_form, scale):
    def plain(x, scale):
        return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 0.01) * scale

    assert_same_with_gradients(
        lambda *x: layers.normalised(*x, None, 0.01), plain, (2, 3, 6), scale
    )


def test_a_penalty_on_the_gradient_can_be_differentiated():
    def penalty(affine, norm):
        def of(x, w, b):
            return jax.grad(lambda x: jnp.tanh(norm(affine(x, w, b), b, b)).sum())(x)

        return of

    def plain_norm(x, scale, bias):
        return nn.standardize(x, epsilon=0.01) * scale + bias

    ours = penalty(layers.affine, lambda *x: layers.normalised(*x, 0.01))
    plain = penalty(lambda x, w, b: x @ w + b, plain_norm)
    assert_same_with_gradients(ours, plain, (5, 4), (4, 6), (6,))


def test_a_barrier_lasts_until_kernels_are_fused():
    """It does only while XLA has a pass of the name that `jit` turns off."""
    program = jit(lambda x: layers.unfused(jnp.tanh(x)).T + 1, quick=False)
    assert "opt-barrier" in program.lower(jnp.ones((4, 4))).compile().as_text()


def test_a_tiny_loop_may_hold_a_barrier():
    def counted(x):
        return jax.lax.fori_loop(0, 5, lambda _, x: layers.unfused(x) + 1, x)

    assert jit(counted, quick=False)(jnp.zeros(2)).tolist() == [5, 5]
