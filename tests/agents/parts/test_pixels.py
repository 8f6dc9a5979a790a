"""Every pixel reaches the networks, at every size, from the first update on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxwm
from jaxwm.agents.parts.model_free import Inputs
from jaxwm.nn.heads import Features
from jaxwm.nn.layers import Style
from jaxwm.nn.observation import ImageEncoder
from tests.helpers import make_spec

SHAPES = [(8, 8, 1), (10, 10, 4), (9, 22, 1), (37, 32, 1)]


def trunk_of(shape):
    """The model-free agents' convolutions as they start, and a function of one stack of frames."""
    config = jaxwm.load_config("dqn:cpu", {"env.name": "my:board", "agent.inputs.frames": 1})
    inputs = Inputs(config.agent.inputs, make_spec(shape))

    def encode(trunk, frame):
        return inputs.encode(trunk, {}, Features(jnp.zeros((1, 0)), (frame[None],))).maps[0].sum()

    return jax.jit(lambda key: inputs.init_trunk(key)[0])(jax.random.key(0)), encode


def unseen_cells(function, shape):
    frame = np.random.default_rng(0).uniform(0, 255, shape)
    return np.argwhere(~np.any(jax.jit(jax.grad(function))(frame), -1)).tolist()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_model_free_features_depend_on_every_cell(shape):
    trunk, encode = trunk_of(shape)
    assert unseen_cells(lambda frame: encode(trunk, frame), shape) == []


@pytest.mark.parametrize("shape", SHAPES[2:], ids=str)
def test_planets_embedding_depends_on_every_cell(shape):
    config = jaxwm.load_config("planet", {"env.name": "my:board", "agent.model.coder.depth": 8})
    encoder = ImageEncoder(config.agent.model.coder, Style())
    params = jax.jit(encoder.init)(jax.random.key(0), jnp.zeros((1, *shape)))
    assert unseen_cells(lambda frame: encoder.apply(params, frame[None] / 255).sum(), shape) == []


@pytest.mark.parametrize("cell", [(0, 0), (9, 0), (9, 9), (4, 5)], ids=str)
def test_one_set_cell_gives_every_convolution_a_gradient(cell):
    trunk, encode = trunk_of((10, 10, 4))
    frame = jnp.zeros((10, 10, 4)).at[(*cell, 0)].set(255)
    assert all(map(np.any, jax.tree.leaves(jax.jit(jax.grad(encode))(trunk, frame))))


def test_dm_control_keeps_the_published_crop_and_encoders():
    rad, planet = (jaxwm.load_config(name).agent for name in ("rad", "planet"))
    assert (rad.view.crop, rad.view.padding, rad.encoder.keep_edges) == (0.84, 0, False)
    assert planet.model.coder.keep_edges is False
