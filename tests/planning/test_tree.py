"""The tree search, against a plain recursive one on a model with a known score."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxwm import UserError
from jaxwm.agents.ptgood import TreeConfig, tree_search

MOVES = np.array([-1.0, 0.5, 2.0])


def propose(states, key):
    return jnp.resize(MOVES, (len(states), 1))


def advance(states, actions, key):
    return states + actions, (states + actions)[:, 0] < -0.9


def score(states, actions):
    return jnp.sin(3 * states + actions)[:, 0]


def nodes(state, action, alive, level):
    """(score, alive so far, alive now) of each descendant at `level` below a node."""
    if not level:
        return [(np.sin(3 * state + action), alive, state >= -0.9)]
    state += action
    return [x for move in MOVES for x in nodes(state, move, alive and state >= -0.9, level - 1)]


@pytest.mark.parametrize("scoring", ["signed", "released"])
def test_values_equal_the_recursive_definition(scoring):
    expected = np.sin(MOVES) if scoring == "signed" else np.abs(np.sin(MOVES))
    for level in (1, 2, 3):
        scores, alive, alive_now = np.transpose(
            [nodes(0, x, True, level) for x in MOVES], (2, 0, 1)
        )
        if scoring == "signed":
            expected += 0.5**level * np.where(alive, scores, scores[alive > 0].min()).mean(1)
        else:
            expected += 0.5 ** (level - 1) * (scores * alive_now).mean(1)
    config = TreeConfig(width=3, depth=4, discount=0.5, scoring=scoring)
    actions, values = tree_search(propose, advance, score, jnp.zeros(1), jax.random.key(0), config)
    assert actions[:, 0].tolist() == MOVES.tolist()
    np.testing.assert_allclose(values, expected, atol=1e-5)


def test_ending_never_beats_a_familiar_state():
    config, key = TreeConfig(width=3, depth=3), jax.random.key(0)
    _, values = tree_search(
        propose,
        advance,
        lambda s, a: -5 - 0.1 * a[:, 0] ** 2 * (s[:, 0] != 0),
        jnp.zeros(1),
        key,
        config,
    )
    assert values.argmin() == 0


def test_the_control_picks_each_root_equally_often():
    config = TreeConfig(width=3, scoring="random")
    keys = jax.random.split(jax.random.key(0), 3000)
    values = jax.vmap(
        lambda key: tree_search(propose, advance, score, jnp.zeros(1), key, config)[1]
    )(keys)
    assert np.bincount(values.argmax(1)) / 3000 == pytest.approx([1 / 3] * 3, abs=0.03)


def test_a_tree_over_the_limit_is_refused():
    TreeConfig(width=4, depth=4, max_nodes=340).check()
    for options in ({"width": 4, "depth": 4, "max_nodes": 339}, {"depth": 10**9}):
        with pytest.raises(UserError, match="max_nodes"):
            TreeConfig(**options).check()
