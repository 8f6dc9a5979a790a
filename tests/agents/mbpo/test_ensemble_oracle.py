"""With the same weights and batches, MBPO's ensemble is fitted as the PyTorch baseline's is."""

from unittest import mock

import jax
import numpy as np
import optax
import pytest

import jaxwm
from jaxwm.agents.mbpo.dynamics import Dynamics, Examples
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.agents.schedule import DONE

torch = pytest.importorskip("torch", reason="the oracle needs the bench extra")

from benchmarks.baselines import torch_ensemble  # noqa: E402
from benchmarks.speed import workload  # noqa: E402

TINY = {
    "agent.model.members": 3,
    "agent.model.elites": 2,
    "agent.model.hidden": (8, 9),
    "agent.model.batch_size": 5,
    "agent.model.epoch_batches": 4,
    "agent.model.holdout_size": 7,
    "agent.model.patience": 1,
    "agent.actor.hidden": (8,),
    "agent.critic.hidden": (8,),
    "agent.imagination.starts": 11,
}


def from_jaxwm(params):
    """The baseline's `state_dict`."""
    arrays = {name: params[name] for name in ("low", "high")}
    layers = sorted(name.removesuffix("_bias") for name in params if name.endswith("_bias"))
    for i, name in enumerate(layers):
        arrays |= {f"kernels.{i}": params[f"{name}_kernel"], f"biases.{i}": params[f"{name}_bias"]}
    return {name: torch.tensor(np.asarray(x)) for name, x in arrays.items()}


def twins(overrides):
    config = jaxwm.load_config(
        "mbpo", overrides | {"agent.model.standardise_targets": False}
    ).agent.model
    return Dynamics(config, 11, 3, "float32"), torch_ensemble.TorchEnsemble(config, 11, 3)


def test_published_sizes():
    dynamics, baseline = twins({})
    params = jax.eval_shape(dynamics.init, TrainState.create(), jax.random.key(0)).params["model"]
    theirs = sorted(tuple(x.shape) for x in baseline.parameters())
    assert sorted(x.shape for x in params.values()) == theirs


def test_losses_and_weights_over_several_fits():
    # With a large epsilon, a step follows the gradient's size, and not only its sign.
    changes = {"weight_decay": 0.01, "optimiser.epsilon": 0.01, "optimiser.learning_rate": 0.02}
    dynamics, baseline = twins(TINY | {f"agent.model.{k}": x for k, x in changes.items()})
    state, rng = dynamics.init(TrainState.create(), jax.random.key(0)), np.random.default_rng(0)
    start = from_jaxwm(state.params["model"])
    baseline.load_state_dict(start)

    def examples(count):
        inputs, targets = (rng.normal(1, 2, (count, n)).astype(np.float32) for n in (14, 12))
        return Examples(inputs, targets, np.ones_like(targets))

    @jax.jit
    def epoch(state, pool, holdout, rows):
        with mock.patch("jax.random.randint", return_value=rows):
            return dynamics.epoch(state, pool, holdout, jax.random.key(0))

    decays = []  # The baseline leaves this term to Adam, so its losses lack it.
    baseline.adam.register_step_pre_hook(
        lambda *_: decays.append(
            sum(0.005 * x.square().sum().item() for x in baseline.parameters())
        )
    )
    holdout, ends = examples(7), []
    for _ in range(12):
        pool, rows = examples(20), rng.integers(20, size=(4, 3, 5))
        state, metrics = epoch(state, pool, holdout, rows)
        pairs = (tuple(map(torch.tensor, x[:2])) for x in (pool, holdout))
        loss = baseline.epoch(*pairs, torch.tensor(rows)).item() + np.mean(decays[-4:]) / 3
        assert metrics["loss/model"] == pytest.approx(loss, rel=1e-4)
        assert state.findings["model"].tolist() == baseline.elites.tolist()
        ours = from_jaxwm(state.params["model"])
        for name, theirs in baseline.state_dict().items():
            assert (ours[name] - theirs).norm() < 1e-3 * (theirs - start[name]).norm(), name
        ends.append(bool(metrics[DONE]))
        assert ends[-1] == (baseline.epochs == 0)
        holdout = examples(7) if ends[-1] else holdout
    assert any(ends[:-1]) and not all(ends[1:])


def test_a_call_is_one_gradient_step_on_both_sides(monkeypatch):
    made = {}

    def keep(module, name):
        build = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x: made.setdefault(name, build(*x)))

    keep(workload, "Learner")
    keep(torch_ensemble, "TorchEnsemble")
    # Fits end after every other epoch, which must not cut a call short.
    for call in torch_ensemble.work(12, overrides=TINY | {"agent.model.epochs": 2}) * 2:
        call()
    assert optax.tree.get(made["Learner"].state.optimisers["model"], "count") == 24
    assert {x["step"].item() for x in made["TorchEnsemble"].adam.state.values()} == {24}
    with pytest.raises(ValueError, match="multiple of 64"):
        torch_ensemble.work(1)
