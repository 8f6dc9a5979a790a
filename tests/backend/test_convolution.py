import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxwm.backend.convolution import Matmul, Native, Sliding, choose_form


@pytest.mark.parametrize(
    ("method", "size", "kernel"),
    [
        ("convolve", (12, 12), (4, 4, 3, 5)),
        ("convolve", (9, 15), (4, 4, 3, 2)),  # Odd sides leave a row and a column unread.
        ("convolve", (9, 8), (3, 3, 3, 2)),
        ("convolve densely", (6, 7), (3, 3, 3, 2)),
        ("convolve densely", (7, 9), (5, 1, 3, 4)),
        ("transpose", (1, 1), (5, 5, 4, 3)),
        ("transpose", (5, 5), (6, 6, 2, 3)),
        ("transpose", (2, 4), (5, 6, 1, 3)),
    ],
)
def test_the_forms_agree_in_value_and_gradient(method, size, kernel):
    rng, (method, *densely) = np.random.default_rng(0), method.split()
    outputs = kernel[3] if method == "convolve" else kernel[2]
    inputs = [
        rng.normal(size=shape).astype(np.float32) for shape in ((2, *size, 3), kernel, outputs)
    ]

    def value_and_gradients(form):
        def layer(x, kernel, bias):
            return form.leave(
                getattr(form, method)(form.enter(x), kernel, bias, *[1] * len(densely))
            )

        y, pull_back = jax.vjp(layer, *inputs)
        return y, pull_back(jnp.sin(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    run = jax.jit(value_and_gradients, static_argnums=0)
    for form in (Matmul(), Sliding()):
        chex.assert_trees_all_close(run(form), run(Native()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("is_transposed", "size", "kernel"),
    [
        (False, (14, 14), (4, 4)),
        (False, (6, 6), (4, 4)),  # PlaNet's last, which is a matrix product.
        (False, (7, 11), (4, 3)),
        (True, (1, 1), (5, 5)),
        (True, (2, 3), (5, 6)),
        (True, (5, 5), (5, 5)),  # Its weight gradient is padded.
        (True, (13, 13), (6, 6)),
    ],
)
def test_the_native_form_has_the_gradients_of_jaxs_own_convolutions(is_transposed, size, kernel):
    rng = np.random.default_rng(0)
    shapes = (3, *size, 4), (*kernel, 4, 4), (4,)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]

    def plain(x, kernel, bias):
        if is_transposed:
            return jax.lax.conv_transpose(x, kernel, (2, 2), "VALID", transpose_kernel=True) + bias
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (2, 2), "VALID", None, None, layout) + bias

    def value_and_gradients(layer):
        y, pull_back = jax.vjp(layer, *inputs)
        return y, *pull_back(jnp.sin(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    ours = Native().transpose if is_transposed else Native().convolve
    run = jax.jit(value_and_gradients, static_argnums=0)
    for found, expected in zip(run(ours), run(plain), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("form", [Native(), Matmul()], ids=["native", "matmul"])
def test_a_cpu_can_take_the_first_decoder_layers_gradient_in_bfloat16(form):
    def total(kernel):
        x = form.enter(jnp.ones((4, 1, 1, 1024), jnp.bfloat16))
        return form.transpose(x, kernel, jnp.zeros(128)).astype(jnp.float32).sum()

    assert (jax.jit(jax.grad(total))(np.ones((5, 5, 128, 1024), np.float32)) == 4).all()


def test_sliding_gradients_of_several_seeds():
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype("f") for s in ((3, 2, 7, 8, 2), (3, 3, 3, 2, 4)))

    def gradients(form):
        def loss(x, kernel):
            return jnp.sin(form.convolve(x, kernel, jnp.zeros(()))).sum()

        return jax.jit(jax.vmap(jax.grad(jax.checkpoint(loss), (0, 1))))(x, kernel)

    chex.assert_trees_all_close(gradients(Sliding()), gradients(Native()), rtol=1e-4, atol=1e-4)


def test_a_cpu_gets_matrix_products_and_an_accelerator_the_native_form(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert (choose_form("auto"), choose_form("native")) == (Matmul(), Native())
    for version, form in (((0, 10, 2), Matmul()), ((0, 12, 1), Sliding())):
        monkeypatch.setattr(jax, "__version_info__", version)
        assert (choose_form("auto", True), choose_form("matmul", True)) == (form, Matmul())
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert choose_form("auto", is_dense=True) == Native()
    assert (choose_form("auto"), choose_form("matmul")) == (Native(), Matmul())
