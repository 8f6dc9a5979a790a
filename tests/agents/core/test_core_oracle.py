"""With the same weights and noise, CoRe's update does what the PyTorch baseline's does."""

from unittest import mock

import jax
import numpy as np
import pytest

import jaxwm
from tests.helpers import make_spec, random_rows

torch = pytest.importorskip("torch", reason="the oracle needs the bench extra")

from benchmarks.baselines import torch_core  # noqa: E402

TINY = {
    "env.image_size": 14,
    "schedule.batch_size": 3,
    "schedule.batch_length": 5,
    "agent.encoder.channels": (4, 3),
    "agent.encoder.features": 7,
    "agent.model.belief": 8,
    "agent.model.state": 5,
    "agent.model.hidden": 9,
    "agent.model.embedding": 10,
    "agent.model.head": (11,),
    "agent.actor.hidden": (12, 8),
    "agent.critic.hidden": (8, 12),
}
OPTIMISERS = ["", "scale_", "encoder_", "actor.", "critic.", "entropy."]
# With a large epsilon, a step follows the gradient's size and clipping, and not only its sign.
REVEALING = {
    **{f"agent.{name}optimiser.epsilon": 0.01 for name in OPTIMISERS},
    **{f"agent.{x}optimiser.learning_rate": 0.01 + i / 500 for i, x in enumerate(OPTIMISERS)},
    **{f"agent.{name}optimiser.clip": 0.3 + i / 10 for i, name in enumerate(OPTIMISERS)},
    "agent.loss.kl": 0.3,
    "agent.loss.kl_posterior_share": 0.2,
    "agent.loss.free_nats": 8.5,
    "agent.actor.period": 2,
    "agent.critic.target_period": 2,
    "agent.critic.target_rate": 0.3,
}


def from_jaxwm(state):
    """The baseline's `state_dict`."""
    params, targets = jax.device_get((state.params, state.targets))
    encoder, cell, posterior = params["encoder"]["image0"], params["cell"], params["posterior"]
    trunk, actor = encoder["trunk"], params["actor"]

    def hidden(network):
        return [network[name] for name in sorted(network) if name.startswith("hidden")]

    networks = {
        "filter.embedding": params["embedding"],
        "filter.cell_input": cell,
        "filter.posterior": posterior["head"]["network"] | {"norm": posterior["head"]["norm"]},
        "prior": params["prior"]["network"] | {"norm": params["prior"]["norm"]},
        **{name: params[name] for name in ("predictor", "reward", "inverse")},
    }
    both = jax.tree.map(lambda *x: np.concatenate(x, -1), actor["mean"], actor["spread"])
    networks["actor"] = actor["body"] | {"out": both}
    for name, heads in (("critic", params["critic"]), ("target", targets["critic"])):
        networks |= {f"{name}.{k[4:]}": x["body"] | {"out": x["out"]} for k, x in heads.items()}
    layers = {
        "filter.features": encoder["out"],
        "filter.gates.0": cell["gates"],
        "filter.gates.1": cell["norm"],
        "filter.from_embedding": posterior["embedding"],
        "filter.from_belief": posterior["belief"],
    }
    for name, network in networks.items():
        dense = hidden(network)
        layers |= {f"{name}.{2 * i}": layer for i, layer in enumerate(dense)}
        if "out" in network:
            layers[f"{name}.{2 * len(dense)}"] = network["out"]
            layers[f"{name}.{2 * len(dense) + 1}"] = network.get("norm", {})
    arrays = {name: params[name] for name in ("logit_scale", "log_temperature")}
    for name, layer in layers.items():
        arrays |= {f"{name}.{'bias' if k == 'bias' else 'weight'}": x.T for k, x in layer.items()}
    for i in range(len(trunk) // 2):
        arrays[f"filter.trunk.{2 * i}.weight"] = trunk[f"kernel{i}"].transpose(3, 2, 0, 1)
        arrays[f"filter.trunk.{2 * i}.bias"] = trunk[f"bias{i}"]
    return {name: torch.tensor(x) for name, x in arrays.items()}


def twins(overrides):
    config = jaxwm.load_config("core", overrides)
    side = config.env.image_size
    agent = config.agent.build(make_spec((side, side, 3), 6))
    shapes = jax.eval_shape(agent.init, jax.random.key(0))
    return agent, shapes, torch_core.TorchCore(config.agent, side, 6)


def test_published_sizes():
    _, shapes, baseline = twins({})
    ours = {name: sum(x.size for x in jax.tree.leaves(own)) for name, own in shapes.params.items()}
    parts = {
        "encoder": ("filter.trunk", "filter.features"),
        "embedding": "filter.embedding",
        "cell": ("filter.cell_input", "filter.gates"),
        "posterior": ("filter.from_", "filter.posterior"),
    }
    theirs = {name: x.numel() for name, x in baseline.named_parameters() if x.requires_grad}
    for name, count in ours.items():
        assert count == sum(n for k, n in theirs.items() if k.startswith(parts.get(name, name)))
    assert sum(ours.values()) == sum(theirs.values())


def test_losses_and_steps_of_three_updates():
    (agent, shapes, baseline), rng = twins(TINY | REVEALING), np.random.default_rng(0)

    def draw(leaf):  # Biases too, which start at zero and so would hide a mistake.
        scale = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.5
        return rng.normal(0, scale, leaf.shape).astype(np.float32)

    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    params, targets = jax.tree.map(draw, (shapes.params, shapes.targets))
    state = state._replace(params=params, targets=targets)
    start = from_jaxwm(state)
    baseline.load_state_dict(start)

    @jax.jit
    def update(state, rows, offsets, states, actions):
        normals = [*states, actions.reshape(2, -1, 6).swapaxes(0, 1)]
        with (
            mock.patch("jax.random.randint", return_value=offsets),
            mock.patch("jax.random.normal", side_effect=normals),
        ):
            return agent.update(state, rows, jax.random.key(0))

    torch.manual_seed(0)
    is_partly_free = []
    for index in range(3):
        rows = random_rows(agent.spec, 3, 5, seed=index)
        assert rows.is_first[:, 1:].any() and (rows.is_terminal & ~rows.is_first)[:, 1:].any()
        arrays = rows.action, rows.reward, rows.is_first, rows.is_terminal
        batch = torch_core.Batch(*map(torch.tensor, (rows.observation["image"], *arrays)))
        noise = baseline.draw_noise(batch)
        state, metrics = update(state, rows, *map(np.asarray, noise))
        losses = baseline.update(batch, noise)

        is_partly_free.append(metrics["loss/kl"] > 0.3 * max(metrics["model/kl"], 8.5) + 0.001)
        skipped = {"actor", "temperature"} if index == 1 else set()
        names = {name[5:] for name in metrics if name.startswith("loss/")}
        assert losses.keys() == names - {"model"} - skipped
        for name, loss in losses.items():
            ours = metrics[f"loss/{name}"]
            assert getattr(ours, "value", ours) == pytest.approx(loss.item(), rel=1e-4), name

    assert any(is_partly_free)  # The free nats cover some steps of a batch, and not all.
    ours = from_jaxwm(state)
    for name, theirs in baseline.state_dict().items():
        assert (ours[name] - theirs).norm() < 1e-3 * (theirs - start[name]).norm(), name


@pytest.mark.slow
def test_both_sides_run():
    ours, theirs = torch_core.work(2, overrides=TINY)
    ours()
    assert np.isfinite(theirs())
