"""The forms that accelerators get compute what the plain ones do."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxwm
from benchmarks.speed import hlo
from jaxwm.backend import arrays, control_flow, layers
from jaxwm.backend.platforms import is_for_cpu
from jaxwm.parallel.devices import Devices
from jaxwm.parallel.lockstep import Lockstep
from tests.helpers import make_spec, random_rows, some_devices

KEY = jax.random.key(0)


def in_both_forms(function, *arguments):
    results = []
    for is_cpu in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(control_flow, "is_for_cpu", lambda is_cpu=is_cpu: is_cpu)
            patch.setattr(control_flow, "_MAX_UNROLLED_STEPS", 3)
            results.append(jax.jit(lambda *x: function(*x))(*arguments))
    return results


def test_a_linear_recurrence_has_the_gradients_worked_out_by_hand():
    def last(weight, start, inputs):
        def step(weight, carry, x):
            return weight * carry + x, weight * carry + x

        return control_flow.recur(step, weight, start, inputs)[-1]

    # The result is w^4 s + w^3 x0 + w^2 x1 + w x2 + x3.
    arguments = 2.0, 3.0, jnp.array([1.0, 5, 7, 9])
    for value, grads in in_both_forms(jax.value_and_grad(last, (0, 1, 2)), *arguments):
        assert value == 48 + 8 + 20 + 14 + 9
        assert (grads[0], grads[1], grads[2].tolist()) == (96 + 12 + 20 + 7, 16, [8, 4, 2, 1])


@pytest.mark.parametrize(
    ("preset", "changes"), [("planet", {}), ("core", {"agent.model.classes": 2})]
)
def test_a_world_models_gradients_are_the_same(preset, changes):
    agent = jaxwm.load_config(f"{preset}:debug", changes).agent.build(make_spec())
    params = jax.jit(agent.init)(jax.random.key(0, impl="rbg")).params
    rows = random_rows(agent.spec, 3, 7)

    def loss(params):
        if preset == "core":
            return agent.model.loss(params, agent.perception.viewed(rows, None), KEY)[0]
        return agent.loss(params, rows, jax.random.normal(KEY, (3, 7, 1, 4)))[0]

    plain, ours = in_both_forms(jax.value_and_grad(loss), params)
    chex.assert_trees_all_close(plain, ours, rtol=1e-4, atol=1e-5)


def test_a_gpu_takes_a_delayed_step_without_a_branch_and_with_the_same_result(monkeypatch):
    agent = jaxwm.load_config("sac:debug").agent.build(make_spec())
    start, batch = jax.jit(agent.init)(jax.random.key(0, impl="rbg")), random_rows(agent.spec, 4, 2)
    results = []
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr("jaxwm.backend.platforms.target", lambda platform=platform: platform)
        update = jax.jit(lambda state: agent.update(state, batch, KEY))
        assert ("stablehlo.case" in update.lower(start).as_text()) == (platform == "cpu")
        first = update(start)
        results.append((first, update(first[0])))
    (due, _), (not_due, _) = results[1]
    chex.assert_trees_all_equal(due.params["actor"], not_due.params["actor"])
    chex.assert_trees_all_close(*results, rtol=1e-5, atol=1e-6)


def test_the_platform_is_that_of_the_mesh_and_not_of_the_machine():
    for platform in ("cpu", "gpu"):
        device = jax.sharding.AbstractDevice("any", None, platform)
        mesh = jax.sharding.AbstractMesh((1,), ("work",), abstract_device=device)
        with jax.sharding.use_abstract_mesh(mesh):
            assert is_for_cpu() == (platform == "cpu")


def test_a_bfloat16_layers_gradient_is_summed_in_float32():
    x = jnp.ones((1001, 2), jnp.bfloat16)  # In bfloat16, 1001 is 1000.

    def total(kernel, bias):
        y = layers.affine(x, kernel, bias)
        assert y.dtype == jnp.bfloat16
        return y.astype(jnp.float32).sum()

    grads = jax.grad(total, (0, 1))(jnp.ones((2, 3)), jnp.ones(3))
    assert {value for grad in grads for value in grad.ravel().tolist()} == {1001}


def test_its_gradients_match_float32_to_second_order():
    x, kernel, bias = (jax.random.normal(KEY, shape) / 2 for shape in ((5, 4), (4, 3), (3,)))

    def penalty(kernel, bias, dtype):
        def score(x):
            return jnp.tanh(layers.affine(x.astype(dtype), kernel, bias).astype(jnp.float32)).sum()

        return (jax.grad(score)(x) ** 2).sum()

    gradient = jax.jit(jax.grad(penalty, (0, 1)), static_argnums=2)
    pair = (gradient(kernel, bias, dtype) for dtype in ("bfloat16", "float32"))
    chex.assert_trees_all_close(*pair, rtol=0.02, atol=0.02)


def scaled(frames, kernel, bias):
    return frames * kernel + bias


def frame_gradient(kernel, frames):
    def total(kernel):
        y = layers.mixed_on_frames(scaled, frames.astype(jnp.bfloat16), kernel, jnp.zeros(()))
        return y.astype(jnp.float32).sum()

    return jax.grad(total)(kernel)


@pytest.mark.parametrize("count", [4, 7], ids=["divisible", "padded"])
def test_devices_sum_a_convolutions_gradient_in_float32(count):
    frames = np.zeros((count, 1), np.float32)
    frames[0], frames[-1] = 256, 1  # In bfloat16, 257 is 256.
    program = Devices(some_devices(4)).compile_update(frame_gradient, True, "")
    compiled = program.lower(jnp.ones(()), frames).compile()
    assert "all-reduce" in {x.operation for x, _ in hlo.executed(compiled.as_text())}
    assert compiled(np.ones((), np.float32), frames) == 257


def test_so_do_the_devices_of_each_seed():
    program = Lockstep(some_devices(4), 2).program("", frame_gradient, quick=True)
    frames = np.array([[[256], [1]], [[512], [1]]], np.float32)
    assert program(np.ones(2, np.float32), frames).tolist() == [257, 513]


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_norms_are_those_of_each_array_however_they_are_grouped(platform, monkeypatch):
    monkeypatch.setattr("jaxwm.backend.platforms.target", lambda: platform)
    rng = np.random.default_rng(0)
    shapes = {"a": (3, 4), "b": (), "c": (9,), "d": (2, 5, 7), "e": (3, 4), "f": (31,)}
    tree = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    squares = {name: np.sum(x**2) for name, x in tree.items()}

    chex.assert_trees_all_close(arrays.leaf_norms(tree), jax.tree.map(np.sqrt, squares), rtol=1e-5)
    assert arrays.global_norm(tree) == pytest.approx(np.sqrt(sum(squares.values())))
