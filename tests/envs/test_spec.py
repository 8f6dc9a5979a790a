import dataclasses
import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from jaxwm import UserError
from jaxwm.envs.spaces import read_spec
from jaxwm.envs.spec import Spec
from tests.helpers import make_spec

VECTOR = spaces.Box(-1, 1, (2,))
LEAVES = st.sampled_from(
    [
        VECTOR,
        spaces.Box(-5, 5, (), np.float64),
        spaces.Box(-5, 5, (2, 3), np.int32),
        spaces.Box(0, 255, (8, 9, 3), np.uint8),
        spaces.Box(0, 1, (2, 8, 8)),
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(3),
    ]
)
NESTS = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.text("aé .$", min_size=1, max_size=3), inner, min_size=1).map(
            spaces.Dict
        )
    ),
    max_leaves=6,
)


@given(NESTS)
def test_any_nest_is_encoded_as_declared_and_survives_json(space):
    spec = make_spec(space)
    space.seed(0)
    encoded = spec.encode(space.sample())
    assert list(encoded) == sorted(encoded)
    assert [(x.shape, x.dtype) for x in encoded.values()] == [
        (e.shape, e.dtype) for e in spec.entries
    ]
    stored = Spec.from_json(json.loads(json.dumps(dataclasses.asdict(spec))))
    assert dataclasses.asdict(stored) == dataclasses.asdict(spec)


def test_key_order_does_not_matter():
    parts = [("z", spaces.Discrete(4)), ("arm", spaces.Dict({"angle": spaces.Box(-9, 9, ())}))]
    spec = make_spec(spaces.Dict(parts))
    assert spec == make_spec(spaces.Dict(parts[::-1]))
    encoded = spec.encode({"z": 2, "arm": {"angle": 1.5}})
    np.testing.assert_equal(encoded, {"arm/angle": [1.5], "z": [0, 0, 1, 0]})


@pytest.mark.parametrize(
    ("shape", "corner", "high", "dtype", "channels"),
    [
        ((32, 64, 3), np.s_[0, -1], 255, np.uint8, 3),
        ((3, 32, 64), np.s_[:, 0, -1], 255, np.uint8, 3),
        ((32, 64), np.s_[0, -1], 255, np.uint8, 1),
        ((9, 32, 64), np.s_[:, 0, -1], 1, np.float32, 9),
        ((2, 32, 64, 3), np.s_[:, 0, -1], 255, np.float64, 6),
        ((32, 64, 1), np.s_[0, -1], 1, np.uint8, 1),
    ],
)
def test_a_marked_corner_stays_put_in_every_layout(shape, corner, high, dtype, channels):
    frame, expected = np.zeros(shape, dtype), np.zeros((32, 64, channels), np.uint8)
    frame[corner], expected[0, -1] = high, 255
    encoded = make_spec(spaces.Box(0, high, shape, dtype)).encode(frame)["image"]
    frame[:] = 0  # Environments reuse their buffers.
    np.testing.assert_array_equal(encoded, expected, strict=True)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        ((64, 64, 3), np.zeros((63, 64, 3), np.uint8), r"'image'.*\(64, 64, 3\).*\(63, 64, 3\)"),
        ((8, 8, 3), np.full((8, 8, 3), 0.5), "pixels from 0 to 255, got float64 from 0.5"),
        ((8, 8, 3), np.full((8, 8, 3), np.nan), "pixels from 0 to 255"),
        (spaces.Box(0, 1, (8, 8, 1)), np.full((8, 8, 1), 200, np.uint8), "pixels from 0 to 1"),
        ((2,), [0, np.inf], "inf at index 1"),
        ((1,), None, "expected numbers"),
        (spaces.Discrete(3), 3, "values within"),
    ],
)
def test_a_wrong_observation_is_named(space, value, message):
    with pytest.raises(UserError, match=message):
        make_spec(space).encode(value)


def test_uneven_bounds_map_each_dimension_and_always_hold():
    box = spaces.Box(np.float32([0, -5, 2]), np.float32([800, 5, 2]))
    action = read_spec(VECTOR, box, None).action
    decoded = [action.decode(np.full(3, x, np.float32)) for x in (-1, 0, 1, 100)]
    np.testing.assert_array_equal(decoded, [[0, -5, 2], [400, 0, 2], [800, 5, 2], [800, 5, 2]])
    assert all(map(box.contains, decoded))


def test_an_infinite_bound_asks_for_a_range():
    box = spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf]))
    with pytest.raises(UserError, match=r"action 1 has an infinite bound.*env\.action_limit"):
        read_spec(VECTOR, box, None)
    assert read_spec(VECTOR, box, 7).action.decode(np.ones(2)).tolist() == [1, 7]


@pytest.mark.parametrize(
    ("space", "count"),
    [
        (spaces.Discrete(3, start=-1), 3),
        (spaces.MultiDiscrete([2, 3]), 6),
        (spaces.MultiBinary(2), 4),
        (spaces.Box(-1, 1, (2,), np.int8), 9),
    ],
)
def test_discrete_actions_are_legal_and_all_reachable(space, count):
    action, rng = read_spec(VECTOR, space, None).action, np.random.default_rng(0)
    decoded = [action.decode(action.sample(rng)) for _ in range(200)]
    assert all(map(space.contains, decoded)) and len(set(map(str, decoded))) == count


def test_what_cannot_be_used_is_refused_by_name():
    with pytest.raises(UserError, match="is only Text"):
        make_spec(spaces.Dict({"mission": spaces.Text(5)}))
    with pytest.raises(UserError, match="action space is Dict"):
        read_spec(VECTOR, spaces.Dict({"arm": VECTOR}), None)
    with pytest.raises(UserError, match="'a/b'"):
        make_spec(spaces.Dict({"a/b": VECTOR, "a": spaces.Dict({"b": VECTOR})}))
