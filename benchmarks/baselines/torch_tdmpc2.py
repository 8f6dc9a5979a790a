"""TD-MPC2 from state in PyTorch: a baseline for speed, and an oracle for the tests.

It does the work of the authors' code: every Q function runs although two are used, and every
candidate has its own copy of the first latent. Arrays are time-major.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxwm.agents.tdmpc2 import TDMPC2Config


class Batch(NamedTuple):
    """B sequences of T steps."""

    observation: Tensor  # [T + 1, B, D].
    action: Tensor  # [T, B, A].
    reward: Tensor  # [T, B].
    is_terminal: Tensor  # [T, B], as floats.


class Chance:
    """Where the baseline gets its random numbers. A test replaces it."""

    def normal(self, like: Tensor, *shape: int) -> Tensor:
        """Standard normal noise."""
        return torch.randn(shape, device=like.device)

    def pair(self, like: Tensor, count: int) -> Tensor:
        """Two different numbers below `count`."""
        return torch.randperm(count, device=like.device)[:2]

    def gumbel(self, like: Tensor) -> Tensor:
        """Standard Gumbel noise."""
        return -torch.empty_like(like).exponential_().log()

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        """`x` with a share of its entries dropped."""
        return functional.dropout(x, rate)


class SimNorm(nn.Module):
    """A softmax over each run of 8 entries."""

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, 8)).softmax(-1).flatten(-2)


def _network(inputs: int, hidden: tuple[int, ...], outputs: int, is_latent: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [nn.Linear(inputs, width), nn.LayerNorm(width), nn.Mish()]
        inputs = width
    layers.append(nn.Linear(inputs, outputs))
    return nn.Sequential(*layers, *([nn.LayerNorm(outputs), SimNorm()] if is_latent else []))


class Ensemble(nn.Module):
    """K Q functions as batched products: [N, D] to [K, N, bins]."""

    def __init__(self, count: int, inputs: int, hidden: int, bins: int) -> None:
        super().__init__()
        shapes = (inputs, hidden), (hidden, hidden), (hidden, bins)
        self.kernels = nn.ParameterList(0.02 * torch.randn(count, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(count, 1, shape[1]) for shape in shapes)
        self.scales = nn.ParameterList(torch.ones(count, 1, hidden) for _ in range(2))
        self.shifts = nn.ParameterList(torch.zeros(count, 1, hidden) for _ in range(2))

    def forward(self, x: Tensor, chance: Chance, dropout: float) -> Tensor:
        x = x.expand(len(self.kernels[0]), *x.shape)
        for layer in range(2):
            x = torch.baddbmm(self.biases[layer], x, self.kernels[layer])
            if layer == 0 and dropout:
                x = chance.dropout(x, dropout)
            x = functional.layer_norm(x, x.shape[-1:])
            x = functional.mish(torch.addcmul(self.shifts[layer], x, self.scales[layer]))
        return torch.baddbmm(self.biases[2], x, self.kernels[2])


class TorchTDMPC2(nn.Module):
    """The networks, their update and the planner."""

    centres: Tensor
    scale: Tensor

    def __init__(self, config: TDMPC2Config, inputs: int, actions: int) -> None:
        super().__init__()
        self.config, self.actions, self.chance = config, actions, Chance()
        model, sizes = config.model, config.model.sizes
        hidden, joined = (sizes.hidden, sizes.hidden), sizes.latent + actions
        self.encoder = _network(inputs, sizes.encoder, sizes.latent, True)
        self.dynamics = _network(joined, hidden, sizes.latent, True)
        self.reward = _network(joined, hidden, model.bins, False)
        self.prior = _network(sizes.latent, hidden, 2 * actions, False)
        self.termination = _network(sizes.latent, hidden, 1, False) if model.termination else None
        self.q, self.target_q = (
            Ensemble(sizes.q_count, joined, sizes.hidden, model.bins) for _ in range(2)
        )
        self.target_q.requires_grad_(False).load_state_dict(self.q.state_dict())
        centres = torch.linspace(-model.bin_limit, model.bin_limit, model.bins)
        self.register_buffer("centres", centres, persistent=False)
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def optimisers(self) -> tuple[torch.optim.Adam, torch.optim.Adam]:
        """The model's and the prior's. The networks must be on their device."""
        model, prior = self.config.optimiser, self.config.prior.optimiser
        heads = filter(None, (self.dynamics, self.reward, self.termination, self.q))
        encoder_rate = model.learning_rate * self.config.encoder_rate
        groups: list[dict[str, Any]] = [
            {"params": list(self.encoder.parameters()), "lr": encoder_rate},
            {"params": [x for head in heads for x in head.parameters()]},
        ]
        return (
            torch.optim.Adam(groups, model.learning_rate, eps=model.epsilon, fused=True),
            torch.optim.Adam(
                self.prior.parameters(), prior.learning_rate, eps=prior.epsilon, fused=True
            ),
        )

    def compile_graphs(self) -> None:
        """Has `torch.compile` make CUDA graphs of the two losses and of a whole decision."""
        for name in ("model_losses", "prior_loss", "decide"):
            setattr(self, name, torch.compile(getattr(self, name), mode="reduce-overhead"))

    def _precision(self, like: Tensor) -> torch.autocast:
        return torch.autocast(like.device.type, torch.bfloat16, self.config.precision == "bfloat16")

    def _decode(self, logits: Tensor) -> Tensor:
        x = (logits.float().softmax(-1) * self.centres).sum(-1)
        return x.sign() * x.abs().expm1()

    def _cross_entropy(self, logits: Tensor, value: Tensor) -> Tensor:
        limit, bins = self.config.model.bin_limit, self.config.model.bins
        x = (value.sign() * value.abs().log1p()).clamp(-limit, limit)
        place = ((x + limit) * (bins - 1) / (2 * limit))[..., None]
        below = place.floor().clamp(max=bins - 2)
        target = place.new_zeros(*value.shape, bins)
        target = target.scatter(-1, below.long(), below + 1 - place)
        target = target.scatter(-1, below.long() + 1, place - below)
        return -(target * logits.float().log_softmax(-1)).sum(-1)

    def _act(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """An action of the prior, and its entropy term."""
        mean, spread = self.prior(latent).float().chunk(2, -1)
        log_std = -10 + 6 * (spread.tanh() + 1)
        noise = self.chance.normal(mean, *mean.shape)
        action = (mean + log_std.exp() * noise).tanh()
        surprise = (noise**2 / 2 + log_std + math.log(2 * math.pi) / 2).sum(-1)
        return action, self.actions * surprise + (1 - action**2 + 1e-6).log().sum(-1)

    def _q_logits(self, q: Ensemble, latent: Tensor, action: Tensor, dropout: float) -> Tensor:
        inputs = torch.cat([latent, action], -1)
        return q(inputs.flatten(0, -2), self.chance, dropout).unflatten(1, inputs.shape[:-1])

    def _pair(self, q: Ensemble, latent: Tensor, action: Tensor, dropout: float = 0) -> Tensor:
        logits = self._q_logits(q, latent, action, dropout)
        return self._decode(logits[self.chance.pair(logits, len(logits))])

    def _decayed(self, values: Tensor) -> Tensor:
        weights = self.config.loss.decay ** torch.arange(len(values), device=values.device)
        return (weights * values.mean(1)).mean()

    def model_losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """The weighted losses, and the latents, [T + 1, B, L]."""
        config = self.config
        with self._precision(batch.action):
            with torch.no_grad():
                encoded = self.encoder(batch.observation[1:])
                value = self._pair(self.target_q, encoded, self._act(encoded)[0]).amin(0)
                target = batch.reward + config.discount * (1 - batch.is_terminal) * value
            rollout = [self.encoder(batch.observation[0])]
            for action in batch.action:
                rollout.append(self.dynamics(torch.cat([rollout[-1], action], -1)))
            latents = torch.stack(rollout)
            reward = self.reward(torch.cat([latents[:-1], batch.action], -1))
            q = self._q_logits(self.q, latents[:-1], batch.action, config.model.dropout)
            losses = {
                "consistency": self._decayed(((latents[1:] - encoded) ** 2).mean(-1)),
                "reward": self._decayed(self._cross_entropy(reward, batch.reward)),
                "value": self._decayed(self._cross_entropy(q, target).mean(0)),
            }
            if self.termination:
                logit = self.termination(latents[1:])[..., 0]
                error = functional.binary_cross_entropy_with_logits(logit, batch.is_terminal)
                losses["termination"] = error
        return {k: getattr(config.loss, k) * x for k, x in losses.items()}, latents.detach()

    def prior_loss(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """The prior's loss, and the new running scale."""
        config = self.config.prior
        with self._precision(latents):
            action, entropy = self._act(latents)
            value = self._pair(self.q, latents, action, self.config.model.dropout).mean(0)
        ordered = value[0].detach().sort().values
        low, high = (_percentile(ordered, share) for share in (0.05, 0.95))
        scale = self.scale.lerp((high - low).clamp(min=1), config.scale_rate)
        return -self._decayed(value / scale + config.entropy * entropy), scale

    def update(self, optimisers: tuple[torch.optim.Adam, ...], batch: Batch) -> dict[str, Tensor]:
        """One step of the model, one of the prior and one of the targets. Returns the losses."""
        model_adam, prior_adam = optimisers
        losses, latents = self.model_losses(batch)
        _step(model_adam, torch.stack(list(losses.values())).sum(), self.config.optimiser.clip)
        self.q.requires_grad_(False)
        losses["prior"], scale = self.prior_loss(latents)
        _step(prior_adam, losses["prior"], self.config.prior.optimiser.clip)
        self.q.requires_grad_(True)
        with torch.no_grad():
            self.scale.copy_(scale)
            targets, learned = tuple(self.target_q.parameters()), tuple(self.q.parameters())
            torch._foreach_lerp_(targets, learned, self.config.target_rate)
        return losses

    def _score(self, latent: Tensor, candidates: Tensor) -> Tensor:
        total = candidates.new_zeros(candidates.shape[1])
        weight = torch.ones_like(total)
        for action in candidates:
            inputs = torch.cat([latent, action], -1)
            total = total + weight * self._decode(self.reward(inputs))
            latent = self.dynamics(inputs)
            weight = weight * self.config.discount
            if self.termination:
                weight = weight * (self.termination(latent)[:, 0].sigmoid() <= 0.5)
        return total + weight * self._pair(self.q, latent, self._act(latent)[0]).mean(0)

    @torch.no_grad()
    def decide(self, observation: Tensor, previous: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The action, [A], and the last mean and deviation, from [1, D] and the `previous` mean."""
        planner = self.config.planner
        with self._precision(observation):
            start = self.encoder(observation)
            latent = start.repeat(planner.proposals, 1)
            proposals = [self._act(latent)[0]]
            for _ in range(planner.horizon - 1):
                latent = self.dynamics(torch.cat([latent, proposals[-1]], -1))
                proposals.append(self._act(latent)[0])
            start = start.repeat(planner.candidates, 1)
            mean = torch.cat([previous[1:], torch.zeros_like(previous[:1])])[:, None]
            std = torch.full_like(mean, planner.std_range[1])
            shape = planner.horizon, planner.candidates - planner.proposals, self.actions
            for _ in range(planner.rounds(self.actions)):
                fresh = (mean + std * self.chance.normal(mean, *shape)).clamp(-1, 1)
                candidates = torch.cat([torch.stack(proposals), fresh], 1)
                scores, best = self._score(start, candidates).nan_to_num(0).topk(planner.elites)
                elites = candidates[:, best]
                weights = (planner.sharpness * scores).softmax(0)[:, None]
                mean = (weights * elites).sum(1, keepdim=True)
                variance = (weights * (elites - mean) ** 2).sum(1, keepdim=True)
                std = variance.sqrt().clamp(*planner.std_range)
        chosen = (weights[:, 0].log() + self.chance.gumbel(scores)).argmax(0, keepdim=True)
        return elites[0, chosen][0], mean[:, 0], std[:, 0]


def _percentile(ordered: Tensor, share: float) -> Tensor:
    place = share * (len(ordered) - 1)
    return ordered[math.floor(place)].lerp(ordered[math.ceil(place)], place % 1)


def _step(optimiser: torch.optim.Adam, loss: Tensor, clip: float | None) -> None:
    optimiser.zero_grad()
    loss.backward()
    parameters = [x for group in optimiser.param_groups for x in group["params"]]
    nn.utils.clip_grad_norm_(parameters, clip or math.inf)
    optimiser.step()


def from_jaxwm(params: Mapping[str, Any]) -> dict[str, Tensor]:
    """Entries of a `state_dict`, from some of jaxwm's networks or from their gradients."""
    arrays = {}
    for name, network in params.items():
        layers = _layers(network)
        for index, (dense, norm) in enumerate(layers):
            if name in ("q", "target_q"):
                arrays[f"{name}.kernels.{index}"] = dense["kernel"]
                arrays[f"{name}.biases.{index}"] = dense["bias"][:, None]
                if norm:
                    arrays[f"{name}.scales.{index}"] = norm["scale"][:, None]
                    arrays[f"{name}.shifts.{index}"] = norm["bias"][:, None]
                continue
            arrays[f"{name}.{3 * index}.weight"] = dense["kernel"].T
            arrays[f"{name}.{3 * index}.bias"] = dense["bias"]
            if norm:
                arrays[f"{name}.{3 * index + 1}.weight"] = norm["scale"]
                arrays[f"{name}.{3 * index + 1}.bias"] = norm["bias"]
    return {name: torch.tensor(np.asarray(array)) for name, array in arrays.items()}


def _layers(network: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each linear layer's parameters, in order, with those of the LayerNorm after it."""
    if "latent" in network:
        kernels = [network[name]["kernel"] for name in ("latent", "action") if name in network]
        first = {"kernel": np.concatenate(kernels, -2), "bias": network["latent"]["bias"]}
        hidden = [first, network["hidden"]]
    else:
        hidden = [network[name] for name in sorted(network) if name.startswith("hidden")]
    layers = [(dense, network[f"norm{index}"]) for index, dense in enumerate(hidden)]
    return [*layers, (network["out"], network.get("out_norm"))]
