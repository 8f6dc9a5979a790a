"""PlaNet in plain PyTorch: the baseline for speed, and the oracle for jaxwm's losses.

It follows Hafner et al. 2019 layer for layer, on 64x64 frames. Tensors are time-major and
channels-first, as is usual in PyTorch.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional

from jaxwm.agents.planet import PlanetConfig


class TorchPlanet(nn.Module):
    """Takes its sizes and weights of losses from a jaxwm config."""

    def __init__(self, config: PlanetConfig, actions: int) -> None:
        super().__init__()
        self.config, self.actions, model = config, actions, config.model
        belief, state, hidden, depth = model.belief, model.state, model.hidden, model.coder.depth
        embedding = 32 * depth
        self.encoder = nn.Sequential(
            nn.Conv2d(3, depth, 4, 2), nn.ReLU(),
            nn.Conv2d(depth, 2 * depth, 4, 2), nn.ReLU(),
            nn.Conv2d(2 * depth, 4 * depth, 4, 2), nn.ReLU(),
            nn.Conv2d(4 * depth, 8 * depth, 4, 2), nn.ReLU(),
            nn.Flatten(),
        )  # fmt: skip
        self.decoder = nn.Sequential(
            nn.Linear(belief + state, embedding), nn.Unflatten(1, (embedding, 1, 1)),
            nn.ConvTranspose2d(embedding, 4 * depth, 5, 2), nn.ReLU(),
            nn.ConvTranspose2d(4 * depth, 2 * depth, 5, 2), nn.ReLU(),
            nn.ConvTranspose2d(2 * depth, depth, 6, 2), nn.ReLU(),
            nn.ConvTranspose2d(depth, 3, 6, 2),
        )  # fmt: skip
        self.cell_input = nn.Linear(state + actions, hidden)
        self.gates = nn.Linear(hidden + belief, 2 * belief)
        self.candidate = nn.Linear(hidden + belief, belief)
        self.prior = _mlp(belief, hidden, 2 * state)
        self.posterior = _mlp(belief + embedding, hidden, 2 * state)
        self.reward = _mlp(belief + state, *model.head, 1)

    def transition(self, belief: Tensor, state: Tensor, action: Tensor) -> Tensor:
        """The next belief. The GRU resets before its matrix product, as TensorFlow's does."""
        x = functional.relu(self.cell_input(torch.cat([state, action], -1)))
        reset, keep = torch.sigmoid(self.gates(torch.cat([x, belief], -1))).chunk(2, -1)
        candidate = torch.tanh(self.candidate(torch.cat([x, reset * belief], -1)))
        return torch.lerp(candidate.float(), belief, keep.float())

    def normal(self, output: Tensor) -> Normal:
        """A head's output as a distribution."""
        mean, std = output.float().chunk(2, -1)
        return Normal(mean, functional.softplus(std) + self.config.model.min_std, False)

    def losses(
        self, images: Tensor, actions: Tensor, rewards: Tensor, is_first: Tensor, noise: Tensor
    ) -> dict[str, Tensor]:
        """The weighted losses of a batch, [T, B, ...]. `noise` is [T, B, 1 + distance, state]."""
        weights, (length, batch) = self.config.loss, rewards.shape
        embeddings = self.encoder(images.flatten(0, 1)).unflatten(0, (length, batch))
        belief = images.new_zeros(batch, self.config.model.belief)
        state, steps = images.new_zeros(batch, self.config.model.state), []
        for t in range(length):
            goes_on = ~is_first[t, :, None]
            belief = self.transition(belief * goes_on, state * goes_on, actions[t] * goes_on)
            posterior = self.normal(self.posterior(torch.cat([belief, embeddings[t]], -1)))
            state = posterior.loc + posterior.scale * noise[t, :, 0]
            steps.append((belief, state, posterior.loc, posterior.scale))
        beliefs, states, means, stds = map(torch.stack, zip(*steps, strict=True))
        posterior, features = Normal(means, stds, False), torch.cat([beliefs, states], -1)

        decoded = self.decoder(features.flatten(0, 1))
        squared_error = functional.mse_loss(decoded, images.flatten(0, 1), reduction="sum")
        kl = kl_divergence(posterior, self.normal(self.prior(beliefs))).sum(-1)
        losses = {
            "observation": weights.image * squared_error / (length * batch),
            "reward": weights.reward * functional.mse_loss(self.reward(features)[..., 0], rewards),
            "kl": weights.kl * functional.relu(kl - weights.free_nats).mean(),
        }
        if weights.global_kl:
            global_kl = kl_divergence(posterior, Normal(0.0, 1.0)).sum(-1)
            losses["global_kl"] = weights.global_kl * global_kl.mean()
        if weights.overshooting_distance:
            sequences = (beliefs, states.detach(), means.detach(), stds.detach())
            losses |= self._overshooting(*sequences, actions, rewards, is_first, noise)
        return losses

    def _overshooting(self, *sequences: Tensor) -> dict[str, Tensor]:
        """One start at a time: slow, but plainly the definition."""
        beliefs, states, means, stds, actions, rewards, is_first, noise = sequences
        weights, kls, errors = self.config.loss, [], []
        for start in range(len(rewards)):
            belief, state = beliefs[start], states[start]
            for t in range(start + 1, min(start + weights.overshooting_distance + 1, len(rewards))):
                belief = self.transition(belief, state, actions[t])
                prior = self.normal(self.prior(belief))
                state = prior.loc + prior.scale * noise[start, :, t - start]
                if t - start >= 2:
                    same_episode = ~is_first[start + 1 : t + 1].any(0)
                    kl = kl_divergence(Normal(means[t], stds[t]), prior).sum(-1)
                    reward = self.reward(torch.cat([belief, state], -1))[:, 0]
                    kls.append(functional.relu(kl - weights.free_nats)[same_episode])
                    errors.append((reward - rewards[t])[same_episode] ** 2)
        return {
            "overshooting_kl": weights.overshooting_kl * torch.cat(kls).mean(),
            "overshooting_reward": weights.overshooting_reward * torch.cat(errors).mean(),
        }

    def preprocess(self, pixels: Tensor) -> Tensor:
        """uint8 to dequantised floats in [-0.5, 0.5)."""
        bits = self.config.model.image_bits
        images = (pixels >> (8 - bits)).float()
        return images.add_(torch.rand_like(images)).div_(2**bits).sub_(0.5)

    def compile_graphs(self) -> None:
        """Has `torch.compile` make one CUDA graph of the whole loss, and one of a rollout."""
        for name in ("total_loss", "score"):
            method = getattr(self, name)
            setattr(self, name, torch.compile(method, mode="reduce-overhead", fullgraph=True))

    def total_loss(self, pixels: Tensor, noise: Tensor, *rest: Tensor) -> Tensor:
        """The sum of `losses`, from uint8 frames."""
        actions, rewards, is_first = rest
        with self._precision(pixels):
            losses = self.losses(self.preprocess(pixels), actions, rewards, is_first, noise)
        return torch.stack(list(losses.values())).sum()

    def _precision(self, like: Tensor) -> torch.autocast:
        is_half = self.config.model.precision == "bfloat16"
        return torch.autocast(like.device.type, torch.bfloat16, is_half)

    def update(self, optimiser: torch.optim.Optimizer, pixels: Tensor, *rest: Tensor) -> Tensor:
        """One gradient step on uint8 frames, actions, rewards and `is_first`."""
        noise = torch.randn(*pixels.shape[:2], 1, self.config.model.state, device=pixels.device)
        optimiser.zero_grad()
        loss = self.total_loss(pixels, noise, *rest)
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), self.config.optimiser.clip or float("inf"))
        optimiser.step()
        return loss.detach()

    def score(self, belief: Tensor, state: Tensor, candidates: Tensor, noise: Tensor) -> Tensor:
        """The imagined return, [J], of `candidates`, [H, J, A], from one latent, [1, ...]."""
        count = candidates.shape[1]
        belief, state = belief.expand(count, -1), state.expand(count, -1)
        total = belief.new_zeros(count)
        for action, step_noise in zip(candidates, noise, strict=True):
            belief = self.transition(belief, state, action)
            prior = self.normal(self.prior(belief))
            state = torch.addcmul(prior.loc, prior.scale, step_noise)
            total += self.reward(torch.cat([belief, state], -1))[:, 0]
        return total

    @torch.inference_mode()
    def decide(self, pixels: Tensor, belief: Tensor, state: Tensor, action: Tensor) -> Tensor:
        """Filters one frame, [1, 3, 64, 64], plans, and returns the next action, [A]."""
        planner, device = self.config.planner, pixels.device
        belief, embedding = (
            self.transition(belief, state, action),
            self.encoder(self.preprocess(pixels)),
        )
        state = self.normal(self.posterior(torch.cat([belief, embedding], -1))).sample()
        shape = (planner.horizon, planner.candidates)
        mean = belief.new_zeros(planner.horizon, 1, self.actions)
        std = torch.ones_like(mean)
        for _ in range(planner.iterations):
            candidates = (mean + std * torch.randn(*shape, self.actions, device=device)).clamp_(
                -1, 1
            )
            noise = torch.randn(*shape, state.shape[-1], device=device)
            with self._precision(pixels):
                best = self.score(belief, state, candidates, noise).topk(planner.elites).indices
            variance, mean = torch.var_mean(candidates[:, best], 1, correction=0, keepdim=True)
            std = (variance + 1e-6).sqrt()
        return mean[0, 0]


def from_jaxwm(params: Mapping[str, Any]) -> dict[str, Tensor]:
    """A `state_dict` from jaxwm's parameters, or from gradients of the same shape."""
    rssm, encoder, decoder = (
        params["rssm"],
        params["encoder"]["image0"],
        params["decoder"]["image0"],
    )
    posterior = rssm["posterior"]
    # jaxwm flattens the 2x2 embedding channels-last, and PyTorch channels-first.
    by_embedding = np.asarray(posterior["embedding"]["kernel"])
    by_embedding = by_embedding.reshape(4, -1, by_embedding.shape[1]).swapaxes(0, 1)
    joined = np.vstack([posterior["belief"]["kernel"], *by_embedding])
    dense = {
        "decoder.0": decoder["in"],
        "cell_input": rssm["cell"]["in"],
        "gates": rssm["cell"]["gates"],
        "candidate": rssm["cell"]["candidate"],
        "posterior.0": {"kernel": joined, "bias": posterior["embedding"]["bias"]},
        "posterior.2": posterior["out"],
    }
    for name, network in (("prior", rssm["prior"]["network"]), ("reward", params["reward"])):
        dense |= {f"{name}.{2 * i}": network[layer] for i, layer in enumerate(sorted(network))}
    layers = {name: (layer["kernel"].T, layer["bias"]) for name, layer in dense.items()}
    for i in range(4):
        for name, network in ((f"encoder.{2 * i}", encoder), (f"decoder.{2 * i + 2}", decoder)):
            layers[name] = network[f"kernel{i}"].transpose(3, 2, 0, 1), network[f"bias{i}"]
    return {
        f"{name}.{part}": torch.tensor(np.asarray(array))
        for name, arrays in layers.items()
        for part, array in zip(("weight", "bias"), arrays, strict=True)
    }


def _mlp(*sizes: int) -> nn.Sequential:
    layers = [m for a, b in itertools.pairwise(sizes) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
