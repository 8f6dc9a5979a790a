"""With the same weights and noise, PlaNet computes what the PyTorch baseline does."""

import jax
import numpy as np
import pytest

import jaxwm
from jaxwm import settings
from jaxwm.backend import convolution
from jaxwm.nn.rssm import Latent
from tests.helpers import make_spec, random_rows

torch = pytest.importorskip("torch", reason="the oracle needs the bench extra")

from benchmarks.baselines.torch_planet import TorchPlanet, from_jaxwm  # noqa: E402

SPEC = make_spec((64, 64, 3), 6)
NARROW = {
    "model.belief": 24,
    "model.hidden": 20,
    "model.state": 6,
    "model.coder.depth": 4,
    "model.coder.embedding": 128,
    "model.coder.convolution": "native",
    "loss.free_nats": 0.1,
    "loss.global_kl": 0.1,
    "loss.overshooting_distance": 3,
    "loss.overshooting_kl": 0.7,
    "loss.overshooting_reward": 2.0,
}


def twins(overrides, preset="planet"):
    config = settings.override(jaxwm.load_config(preset).agent, overrides)
    rng = np.random.default_rng(0)
    agent, baseline = config.build(SPEC), TorchPlanet(config, 6)

    def draw(leaf):  # Biases too, which start at zero and so would hide a mistake.
        scale = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.1
        return rng.normal(0, scale, leaf.shape).astype(np.float32)

    params = jax.tree.map(draw, jax.eval_shape(agent.model.init, jax.random.key(0)))
    baseline.load_state_dict(from_jaxwm(params))
    return agent, params, baseline


@pytest.mark.parametrize("overrides", [{}, NARROW], ids=["paper", "native with every loss"])
def test_losses_and_gradients(overrides, monkeypatch):
    monkeypatch.setitem(convolution.PIXELS_PER_SLICE, "planet", 4 * 64 * 64)
    (agent, params, baseline), rng = twins(overrides), np.random.default_rng(1)
    batch = random_rows(SPEC, 2, 6)
    batch = batch._replace(is_first=np.arange(12).reshape(2, 6) == 3)
    batch.observation["image"] = (batch.observation["image"] / 256 - 0.5).astype(np.float32)
    shape = (2, 6, 1 + agent.config.loss.overshooting_distance, agent.config.model.state)
    noise = rng.normal(size=shape).astype(np.float32)
    gradients, metrics = jax.jit(jax.grad(agent.loss, has_aux=True))(params, batch, noise)

    assert_same_losses(
        baseline, np.moveaxis(batch.observation["image"], -1, 2), batch, noise, metrics, gradients
    )


def test_the_cpu_variant():
    agent, params, baseline = twins({}, "planet:cpu")
    model, normalisers = agent.model, agent.model.initial_normalisers()
    rng = np.random.default_rng(1)
    for brightest in (256, 100):  # The second batch moves the running statistics.
        pixels = rng.integers(brightest, size=(2, 6, 64, 64, 3), dtype=np.uint8)
        batch, images = random_rows(SPEC, 2, 6), model.preprocess({"image": pixels}, None)
        normalisers = {"image": normalisers["image"].update(images["image"], batch.valid)}
        batch = batch._replace(observation=model.normalise(normalisers, images))
        theirs = baseline.preprocess(torch.tensor(pixels).permute(1, 0, 4, 2, 3), True)
        np.testing.assert_allclose(
            theirs.permute(1, 0, 3, 4, 2), batch.observation["image"], atol=1e-3
        )

    noise = rng.normal(size=(2, 6, 1, 12)).astype(np.float32)
    gradients, metrics = jax.jit(jax.grad(agent.loss, has_aux=True))(params, batch, noise)
    assert_same_losses(
        baseline, np.moveaxis(batch.observation["image"], -1, 2), batch, noise, metrics, gradients
    )


def assert_same_losses(baseline, images, batch, noise, metrics, gradients):
    inputs = (images, batch.action, batch.reward, batch.is_first, noise)
    losses = baseline.losses(*(torch.tensor(x.swapaxes(0, 1)).contiguous() for x in inputs))
    losses["total"] = sum(losses.values())
    losses["total"].backward()

    assert {f"loss/{name}" for name in losses} == metrics.keys() - {"model/kl"}
    for name, loss in losses.items():
        assert loss.item() > 0
        assert metrics[f"loss/{name}"] == pytest.approx(loss.item(), rel=1e-4), name
    ours = from_jaxwm(jax.device_get(gradients))
    for name, parameter in baseline.named_parameters():
        assert (ours[name] - parameter.grad).norm() < 1e-4 * parameter.grad.norm(), name


def test_scores_of_plans():
    (agent, params, baseline), rng = twins(NARROW), np.random.default_rng(1)
    shapes = ((1, 24), (1, 6), (12, 5, 6), (12, 5, 6))
    belief, state, actions, noise = inputs = [rng.normal(size=s).astype(np.float32) for s in shapes]
    ours = agent.score(params, Latent(belief[0], state[0]), actions.swapaxes(0, 1), noise)
    np.testing.assert_allclose(ours, baseline.score(*map(torch.tensor, inputs)).detach(), rtol=1e-4)
