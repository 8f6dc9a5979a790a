"""With the same weights and noise, TD-MPC2 computes what the PyTorch baseline does."""

import jax
import numpy as np
import pytest

from jaxwm import settings
from jaxwm.agents.tdmpc2 import TDMPC2Config
from tests.helpers import make_spec, random_rows

torch = pytest.importorskip("torch", reason="the oracle needs the bench extra")

from benchmarks.baselines.torch_tdmpc2 import Batch, TorchTDMPC2, from_jaxwm  # noqa: E402

SPEC = make_spec((24,), 6)
NARROW = {
    "model.encoder": (20, 12),
    "model.hidden": 24,
    "model.latent": 16,
    "model.q_count": 3,
    "model.termination": True,
    "model.dropout": 0.2,
    "prior.entropy": 0.01,
    "prior.scale_rate": 0.5,
    "optimiser.clip": 0.5,
    "planner.candidates": 40,
    "planner.proposals": 5,
    "planner.elites": 8,
}
PAPER = pytest.param({}, marks=pytest.mark.full)
SIZES = pytest.mark.parametrize("overrides", [PAPER, NARROW], ids=["5M", "terminating"])


class Replayed:
    """Gives the baseline the numbers that jaxwm drew, in the order in which it asks."""

    def __init__(self, *arrays):
        self.left = [torch.tensor(np.asarray(x)) for x in arrays]

    def normal(self, like, *shape):
        assert self.left[0].shape == shape
        return self.left.pop(0)

    def pair(self, like, count):
        return self.left.pop(0).long()

    def gumbel(self, like):
        return self.left.pop(0)

    def dropout(self, x, rate):
        return x * self.left.pop(0).flatten(1, 2)


def twins(overrides):
    config = settings.override(TDMPC2Config(), overrides)
    rng = np.random.default_rng(0)
    agent, baseline = config.build(SPEC), TorchTDMPC2(config, 24, 6)

    def draw(path, leaf):  # Biases too, which start at zero and so would hide a mistake.
        kind = path[-1].key
        spread = 2 * leaf.shape[-2] ** -0.5 if kind == "kernel" else 0.1
        if [x.key for x in path[:2]] == ["prior", "out"]:
            spread /= 10  # Near the tanh's limits, 1 - a^2 would be all rounding.
        return rng.normal(kind == "scale", spread, leaf.shape).astype(np.float32)

    shapes = jax.eval_shape(agent.init, jax.random.key(0))
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    params, targets = (jax.tree.map_with_path(draw, x) for x in (state.params, state.targets))
    baseline.load_state_dict(from_jaxwm(params | {"target_q": targets["q"]}))
    state = state.with_entries(params=params, targets=targets, findings={"prior": np.float32(1)})
    return agent, state, baseline


def assert_close(ours, theirs, name):
    assert (ours - theirs).norm() < 1e-4 * theirs.norm(), name


@SIZES
def test_losses_gradients_and_the_step(overrides):
    agent, state, baseline = twins(overrides)
    batch = random_rows(SPEC, 8, 4)
    batch = batch._replace(
        is_first=np.zeros((8, 4), bool), is_terminal=np.arange(32).reshape(8, 4) % 8 == 3
    )
    key = jax.random.key(1)
    after, metrics = jax.device_get(jax.jit(agent.update)(state, batch, key))

    noise = jax.device_get(agent.update_noise(jax.random.split(key)[1], 8, 3))
    prior_keep = np.ones((agent.model.sizes.q_count, *noise.prior_keep.shape[1:]), np.float32)
    prior_keep[noise.prior_pair] = noise.prior_keep
    baseline.chance = Replayed(
        noise.target_action.swapaxes(0, 1),
        noise.target_pair,
        noise.model_keep.swapaxes(1, 2),
        noise.prior_action.swapaxes(0, 1),
        prior_keep.swapaxes(1, 2),
        noise.prior_pair,
    )
    steps = (x[:, 1:] for x in (batch.action, batch.reward, batch.is_terminal))
    arrays = (*batch.observation.values(), *steps)
    tensors = (torch.tensor(x.swapaxes(0, 1), dtype=torch.float32) for x in arrays)
    losses = baseline.update(baseline.optimisers(), Batch(*tensors))

    assert not baseline.chance.left
    for name, loss in losses.items():
        assert metrics[f"loss/{name}"] == pytest.approx(loss.item(), rel=1e-4), name
    assert after.findings["prior"] == pytest.approx(baseline.scale.item(), rel=1e-4)
    assert baseline.scale > 1
    # After one step, Adam's mean is a tenth of the clipped gradient.
    means = {k: x for adam in after.optimisers.values() for k, x in adam[1].mu.items()}
    gradients = from_jaxwm(means)
    before, stepped = (from_jaxwm(x.params | {"target_q": x.targets["q"]}) for x in (state, after))
    for name, parameter in baseline.named_parameters():
        if parameter.requires_grad:
            assert_close(10 * gradients[name], parameter.grad, name)
        # Adam turns the rounding of a tiny gradient into a whole step.
        step = parameter - before[name]
        assert (stepped[name] - parameter).norm() < 0.02 * step.norm(), name


@SIZES
def test_a_decision(overrides):
    agent, state, baseline = twins(overrides | {"model.bin_limit": 3.0})
    rng = np.random.default_rng(1)
    observation = rng.normal(size=(1, 24)).astype(np.float32)
    previous = rng.uniform(-1, 1, (3, 6)).astype(np.float32)
    carry = agent.initial_carry(1)._replace(plan=previous[None])
    key = jax.random.key(2)
    inputs = state.params, carry, {SPEC.entries[0].key: observation}, key[None]
    action, carry, _ = jax.jit(agent.act, static_argnums=4)(*inputs, False)

    proposals, noise = jax.device_get(agent.plan_noise(jax.random.split(key)[0]))
    pairs, last_actions = noise.objective
    rounds = zip(noise.candidates.swapaxes(1, 2), last_actions, pairs, strict=True)
    baseline.chance = Replayed(*proposals, *(x for own in rounds for x in own), noise.choice)
    theirs, mean, _ = baseline.decide(torch.tensor(observation), torch.tensor(previous))

    assert not baseline.chance.left
    np.testing.assert_allclose(action[0], theirs, atol=1e-4)
    np.testing.assert_allclose(carry.plan[0], mean, atol=1e-4)
