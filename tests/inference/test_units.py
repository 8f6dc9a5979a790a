import jax
import numpy as np
import pytest
from gymnasium import spaces

from jaxwm.envs.spaces import read_spec
from jaxwm.inference import units

OBSERVATIONS = spaces.Dict(
    stack=spaces.Box(0, 255, (2, 3, 8, 9), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-5, 5, (2, 2))]),
    board=spaces.Box(0, 1, (8, 8, 2), np.bool_),
    dials=spaces.MultiDiscrete([[2, 3]], start=[[1, -2]]),
)


def test_observations_come_back_in_the_environments_own_form():
    spec = read_spec(OBSERVATIONS, spaces.Discrete(2), None)
    OBSERVATIONS.seed(0)
    samples = [OBSERVATIONS.sample() for _ in range(3)]
    batch = jax.tree.map(lambda *x: np.stack(x), *samples)
    encoded = units.read_observations(spec, batch, 3)
    np.testing.assert_equal(jax.device_get(units.own_observations(spec, encoded)), batch)
    for entry in spec.entries:
        traced = jax.jit(entry.for_agent)(entry._find(samples[1]))
        np.testing.assert_array_equal(traced, entry.encode(samples[1]))
        np.testing.assert_array_equal(traced, encoded[entry.key][1])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([[0, -3]]), np.float32([[4, -1]])),
        spaces.Discrete(3, start=5),
        spaces.MultiDiscrete([2, 3], start=[0, -1]),
        spaces.MultiBinary(2),
    ],
)
def test_actions_come_back_in_the_environments_own_units(space):
    spec = read_spec(spaces.Discrete(2), space, None).action
    space.seed(0)
    actions = np.array([space.sample() for _ in range(6)])
    scaled = units.read_actions(spec, actions, ("T",))
    np.testing.assert_allclose(jax.jit(spec.for_environment)(scaled), actions, atol=1e-6)
    np.testing.assert_allclose(spec.decode(scaled), actions, atol=1e-6)
    np.testing.assert_allclose([spec.decode(x) for x in scaled], actions, atol=1e-6)
