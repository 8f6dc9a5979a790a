"""The fit of MBPO's Gaussian ensemble in plain PyTorch: the baseline for speed.

It takes its sizes from a jaxwm config. The M members are the first axis of every parameter, so each
layer is one batched product.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional

import jaxwm
from benchmarks.speed.timing import Call
from benchmarks.speed.workload import random_replay, updates
from jaxwm.agents.mbpo.agent import MBPOConfig
from jaxwm.agents.mbpo.dynamics import DynamicsConfig
from jaxwm.envs.spaces import read_spec
from jaxwm.parallel.devices import Devices

STATES, ACTIONS = 11, 3  # Hopper's.
ROWS = 100_000  # Enough to fill the holdout.

# Inputs, [N, S + A], and targets, [N, S + 1]: the change of state, and the reward.
Examples = tuple[Tensor, Tensor]


class TorchEnsemble(nn.Module):
    """The members, their optimiser, and the state of a fit."""

    def __init__(
        self, config: DynamicsConfig, states: int, actions: int, device: str = "cpu"
    ) -> None:
        super().__init__()
        self.config, members, optimiser = config, config.members, config.optimiser
        self.activate = getattr(functional, config.activation)
        sizes = list(itertools.pairwise([states + actions, *config.hidden, 2 * (states + 1)]))
        self.kernels = nn.ParameterList(torch.randn(members, a, b) / a**0.5 for a, b in sizes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, b) for _, b in sizes)
        self.low = nn.Parameter(torch.full((members, 1, states + 1), -10.0))
        self.high = nn.Parameter(torch.full((members, 1, states + 1), 0.5))
        self.to(device)
        # Adam adds the decay to the gradient, which is cheaper than a term in the loss.
        self.adam = torch.optim.Adam(
            self.parameters(),
            optimiser.learning_rate,
            (optimiser.beta1, 0.999),
            optimiser.epsilon,
            config.weight_decay,
            fused=True,
        )
        self.scaler: tuple[Tensor, Tensor] | None = None
        self.best = [x.detach().clone() for x in self.parameters()]
        self.least = torch.full((members,), math.inf, device=device)
        self.epochs = self.stalled = 0

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """[M, B, S + A] or [B, S + A] to means and unbounded log-variances, [M, B, S + 1]."""
        assert self.scaler
        std, mean = self.scaler
        x = ((inputs - mean) / std).expand(self.config.members, -1, -1)
        for layer, (kernel, bias) in enumerate(zip(self.kernels, self.biases, strict=True)):
            x = torch.baddbmm(bias, self.activate(x) if layer else x, kernel)
        return x.chunk(2, -1)

    def step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """One gradient step on each member's batch, [M, B, ...]. The loss sums over members."""
        mean, raw = self(inputs)
        capped = self.high - functional.softplus(self.high - raw)
        log_variance = self.low + functional.softplus(capped - self.low)
        surprise = (mean - targets).square() * torch.exp(-log_variance) + log_variance
        loss = surprise.mean((1, 2)).sum() + 0.01 * (self.high - self.low).sum()
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        return loss.detach()

    @torch.no_grad()
    def errors(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Each member's mean squared error, [M]."""
        return (self(inputs)[0] - targets).square().mean((1, 2))

    def epoch(self, pool: Examples, holdout: Examples, rows: Tensor) -> Tensor:
        """A step on each of the pool's `rows`, [steps, M, B], and then a look at the holdout.

        Returns a member's mean loss. The last epoch of a fit restores each one's best weights.
        """
        config, weights = self.config, [x.detach() for x in self.parameters()]
        if not self.scaler:
            self.scaler = torch.std_mean(pool[0], 0, correction=0)
        elif not self.epochs:  # A new fit has a new holdout.
            self.least = self.errors(*holdout)
        losses = [self.step(pool[0][batch], pool[1][batch]) for batch in rows]

        errors = self.errors(*holdout)
        improved = errors < (1 - config.improvement) * self.least
        self.least = torch.where(improved, errors, self.least)
        self.elites = self.least.argsort()[: config.elites]
        self.epochs, self.stalled = self.epochs + 1, 0 if improved.any() else self.stalled + 1
        for best, weight in zip(self.best, weights, strict=True):
            best[improved] = weight[improved]
        if self.stalled >= config.patience or self.epochs >= config.epochs:
            self.epochs = self.stalled = 0
            for best, weight in zip(self.best, weights, strict=True):
                weight.copy_(best)
        return torch.stack(losses).mean() / config.members


def work(
    calls: int, device: str = "cpu", overrides: Mapping[str, Any] | None = None
) -> tuple[Call, Call]:
    """Ours and PyTorch's: `calls` gradient steps from examples on the host.

    Training runs only whole epochs, so `calls` must be a multiple of `agent.model.epoch_batches`.
    On both sides a step then bears its share of judging the epoch on the holdout. PyTorch is spared
    the drawing: it uploads one pool and one holdout for every epoch, and picks batches from those.
    """
    config = jaxwm.load_config("mbpo", overrides or {})
    assert isinstance(config.agent, MBPOConfig)
    model = config.agent.model
    epochs, rest = divmod(calls, model.epoch_batches)
    if rest or epochs < 1:
        raise ValueError(f"calls must be a multiple of {model.epoch_batches}, not {calls}")
    spec = read_spec(Box(-np.inf, np.inf, (STATES,)), Box(-1, 1, (ACTIONS,)), None)
    replay, ensemble = random_replay(spec, ROWS), TorchEnsemble(model, STATES, ACTIONS, device)

    size = model.epoch_batches * model.batch_size
    rows = replay.read(0, 0, size + model.holdout_size + 1)
    (states,) = rows.observation.values()
    inputs = torch.from_numpy(np.c_[states[:-1], rows.action[1:]])
    targets = torch.from_numpy(np.c_[np.diff(states, axis=0), rows.reward[1:]])
    shape = model.epoch_batches, model.members, model.batch_size

    def theirs() -> float:
        for _ in range(epochs):
            x, y = inputs.to(device), targets.to(device)
            batches = torch.randint(size, shape, device=device)
            loss = ensemble.epoch((x[:size], y[:size]), (x[size:], y[size:]), batches)
        return loss.item()

    devices = Devices(jax.devices(device)[:1])
    return updates(config, spec, replay, devices, epochs, "fit"), theirs
