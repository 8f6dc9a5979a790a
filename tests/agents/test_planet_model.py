import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

import jaxwm
from jaxwm.agents.planet.model import WorldModel, WorldModelConfig
from jaxwm.nn.layers import Network, Style
from jaxwm.nn.observation import CoderConfig, Decoder, Encoder, ImageDecoder, folded
from tests.helpers import make_spec

KEY = jax.random.key(0, impl="rbg")
CODER = CoderConfig(embedding=12, depth=2, hidden=(8,))


def test_the_defaults_have_the_papers_parameter_counts():
    config = jaxwm.load_config("planet").agent.model
    shapes = jax.eval_shape(WorldModel(config, make_spec((64, 64, 3), 6)).init, KEY)
    counts = {name: sum(x.size for x in jax.tree.leaves(tree)) for name, tree in shapes.items()}
    # PyTorch's GRU has a second set of 600 biases, which gives the usual 557,920.
    assert counts == {"encoder": 690_144, "decoder": 3_795_555, "rssm": 557_320, "reward": 86_601}


@pytest.mark.parametrize("kind", ["convolutional", "dense"])
@pytest.mark.parametrize("shape", [(8, 8, 1), (9, 200, 2), (84, 84, 9), (33, 17, 4), (256, 256, 3)])
def test_any_image_size_is_encoded_and_decoded(shape, kind):
    coder = dataclasses.replace(CODER, images=kind)
    shapes, frames = (("image", shape),), {"image": jnp.zeros((2, 5, *shape))}
    embedding, _ = jax.eval_shape(Encoder(shapes, coder, Style()).init_with_output, KEY, frames)
    decoded, _ = jax.eval_shape(Decoder(shapes, coder, Style()).init_with_output, KEY, embedding)
    assert embedding.shape == (2, 5, 12)
    chex.assert_trees_all_equal_shapes(decoded, frames)


@pytest.mark.parametrize("shape", [(84, 84, 1), (32, 64, 1)])
def test_a_marked_corner_is_reconstructed_in_its_place(shape):
    decoder, features = Decoder((("image", shape),), CODER, Style("elu")), jnp.ones((1, 4))
    target, adam = jnp.zeros(shape).at[:8, -8:].set(1), optax.adam(0.02)

    def step(carry, _):
        params, state = carry
        loss = jax.grad(lambda p: ((decoder.apply(p, features)["image"] - target) ** 2).sum())
        steps, state = adam.update(loss(params), state)
        return (optax.apply_updates(params, steps), state), None

    @jax.jit
    def fit():
        params = decoder.init(KEY, features)
        (params, _), _ = jax.lax.scan(step, (params, adam.init(params)), length=400)
        return decoder.apply(params, features)["image"][0, ..., 0]

    rows, columns = np.nonzero(np.asarray(fit()) > 0.5)
    assert len(rows) > 32 and rows.max() < 10 and columns.min() >= shape[1] - 10


@pytest.mark.parametrize(
    ("shape", "folds"),
    [((32, 32, 3), True), ((29, 32, 1), True), ((32, 64, 1), False), ((6, 6, 1), False)],
)
def test_a_folded_decoder_draws_the_same_images(shape, folds):
    decoder, rng = Network(ImageDecoder(shape, CODER, Style())), np.random.default_rng(0)
    features = rng.normal(size=(3, 4)).astype(np.float32)
    shapes = jax.eval_shape(decoder.init, KEY, features)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    assert ("in" not in folded(params)) == folds
    draw = jax.jit(decoder)
    np.testing.assert_allclose(draw(folded(params), features), draw(params, features), atol=1e-5)


def test_a_decoder_of_one_convolution_is_not_linear():
    decoder, features = Decoder((("image", (8, 8, 1)),), CODER, Style()), jnp.ones(4)
    params = decoder.init(KEY, features)  # Its biases are zero, so a linear map would be odd.
    assert (
        decoder.apply(params, features)["image"] + decoder.apply(params, -features)["image"]
    ).any()


@pytest.mark.parametrize(("shape", "seen"), [((32, 64, 3), (10, 20, 3)), ((8, 9, 1), (8, 9, 1))])
def test_large_images_are_shrunk_for_the_networks_and_enlarged_again(shape, seen):
    model = WorldModel(WorldModelConfig(image_side=10, image_bits=8), make_spec(shape))
    frames = {"image": np.zeros(shape, np.uint8)}
    frames["image"][: shape[0] // 2] = 200
    shrunk = model.preprocess(frames, None)
    restored = model.postprocess({}, shrunk)["image"]
    assert shrunk["image"].shape == seen and restored.shape == shape
    assert restored[0].min() > 180 and restored[-1].max() < 20


def test_every_key_reaches_the_embedding():
    camera = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    nested = spaces.Dict({"speed": spaces.Box(-1, 1, ()), "joints": spaces.Box(-1, 1, (3,))})
    space = spaces.Dict(
        {"left": camera, "right": camera, "gear": spaces.Discrete(4), "arm": nested}
    )
    shapes = tuple((entry.key, entry.shape) for entry in make_spec(space).entries)
    encoder, inputs = Encoder(shapes, CODER, Style("elu")), {k: jnp.ones(s) for k, s in shapes}
    gradients = jax.jit(jax.grad(lambda x: encoder.init_with_output(KEY, x)[0].sum()))(inputs)
    assert len(gradients) == 5 and all(gradient.any() for gradient in gradients.values())


class TestRSSM:
    @pytest.fixture(scope="class")
    @classmethod
    def observe(cls):
        # Belief and hidden sizes differ, which a well-known port once could not handle.
        config = WorldModelConfig(belief=7, state=3, hidden=5, head=(4,), coder=CODER)
        cls.rssm = rssm = WorldModel(config, make_spec()).rssm
        cls.params = params = jax.jit(rssm.init)(KEY, jnp.zeros((1, 12)), jnp.zeros((1, 2)))
        return jax.jit(lambda *inputs: rssm.observe(params, rssm.initial(1), *inputs)[0])

    @pytest.fixture
    def inputs(self):
        rng = np.random.default_rng(0)
        embedding, action, noise = (rng.normal(size=(1, 6, size)) for size in (12, 2, 3))
        return [embedding, action, np.zeros((1, 6), bool), noise, np.ones((1, 6), bool)]

    def test_nothing_leaks_across_an_episode_boundary(self, observe, inputs):
        inputs[2][0, 3] = True
        before = observe(*inputs).features
        inputs[0][0, :3] += 1
        inputs[1][0, :4] += 1
        after = observe(*inputs).features
        np.testing.assert_array_equal(before[0, 3:], after[0, 3:])
        assert not np.allclose(before[0, 2], after[0, 2])

    def test_the_scan_filters_known_steps_and_imagines_the_others(self, observe, inputs):
        inputs[4][0, 4:] = False
        latents, latent = observe(*inputs), self.rssm.initial()
        for t, (embedding, action, _, noise, known) in enumerate(
            zip(*(x[0] for x in inputs), strict=True)
        ):
            if known:
                latent = self.rssm.filter(self.params, latent, embedding, action, noise)
            else:
                latent, _ = self.rssm.imagine(self.params, latent, action, noise)
            np.testing.assert_allclose(latents.features[0, t], latent.features, atol=1e-5)
