import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxwm.inference import costs

ROLLOUTS = np.array([[1, 2, 3], [0, -1, 5]], np.float32)
EACH = jax.jit(lambda cost, rollouts: jax.vmap(cost)(rollouts))


def summed_in_a_loop(x, goal):
    return jax.lax.scan(lambda total, y: (total + jnp.abs(y - goal), None), 0.0, x)[0]


def under_its_own_jit(x, goal):
    goals = np.full(3, goal, np.float32)
    return jax.jit(lambda x: jnp.abs(x - goals).sum())(x)


# Each is the distance from a goal, and says whether one program serves every goal.
COSTS = {
    "number": (lambda x, goal: jnp.abs(x - goal).sum(), True),
    "array": (lambda x, goal: jnp.abs(x - np.full(3, goal)).sum(), True),
    "jax array": (lambda x, goal: jnp.abs(x - jnp.array([goal] * 3)).sum(), True),
    "own derivative": (lambda x, goal: (jax.nn.relu(x - goal) + jax.nn.relu(goal - x)).sum(), True),
    "loop": (summed_in_a_loop, False),
    "jit": (under_its_own_jit, False),
}


def scores(cost):
    return -EACH(costs.traced("cost", cost, ROLLOUTS[0]), ROLLOUTS)


@pytest.mark.parametrize(("cost", "shares_program"), COSTS.values(), ids=COSTS)
def test_a_cost_sees_its_goal_change_and_is_compiled_again_only_if_it_must(cost, shares_program):
    EACH.clear_cache()
    for goal, expected in (0.5, [-4.5, -6.5]), (2.0, [-2, -8]):
        np.testing.assert_allclose(scores(lambda x, goal=goal: cost(x, goal)), expected)
    assert not shares_program or EACH._cache_size() == 1


def test_a_change_of_index_power_or_order_is_another_cost():
    found = [
        scores(cost).tolist()
        for cost in (
            lambda x: x[0] - x[1] ** 2,
            lambda x: x[2] - x[1] ** 2,
            lambda x: x[0] - x[1] ** 3,
            lambda x: -(x[1] ** 2) + x[0] * x[0],
            lambda x: 3,
            lambda x: 4,
        )
    ]
    assert found == [[3, 1], [1, -4], [7, -1], [3, 1], [-3, -3], [-4, -4]]
