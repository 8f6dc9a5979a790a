"""PlaNet in plain PyTorch: the baseline for speed, and the oracle for jaxwm's losses.

It follows Hafner et al. 2019 layer for layer on 64x64 frames, and also has what the `cpu` variant
changes. Tensors are time-major and channels-first, as is usual in PyTorch.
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
from jaxwm.nn.observation import blur_matrix
from jaxwm.planning.cem import colouring

_ROWS_PER_CALL = 1000


class TorchPlanet(nn.Module):
    """Takes its sizes and weights of losses from a jaxwm config."""

    blur: Tensor
    loss_blur: Tensor
    mixing: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, config: PlanetConfig, actions: int, side: int = 64) -> None:
        super().__init__()
        self.config, self.actions, model = config, actions, config.model
        belief, state, hidden, coder = model.belief, model.state, model.hidden, model.coder
        self.activate = {"relu": nn.ReLU, "elu": nn.ELU}[model.activation](inplace=True)
        small = model.image_side or side
        if coder.images == "dense":
            encoder = self._mlp(3 * small**2, *coder.hidden, coder.embedding)
            self.encoder = nn.Sequential(nn.Flatten(), *encoder)
            self.decoder = self._mlp(belief + state, *coder.hidden, 3 * small**2)
        else:
            self.encoder, self.decoder = _convolutions(belief + state, coder.depth)
        self.cell_input = nn.Linear(state + actions, hidden)
        self.gates = nn.Linear(hidden + belief, 2 * belief)
        self.candidate = nn.Linear(hidden + belief, belief)
        self.prior = self._mlp(belief, hidden, 2 * state)
        self.posterior = self._mlp(belief + coder.embedding, hidden, 2 * state)
        self.reward = self._mlp(belief + state, *model.head, 1)

        self.rows = 0
        constants = {
            "blur": blur_matrix(small, side),
            "loss_blur": blur_matrix(config.loss.blurred_side, small),
            "mixing": colouring(config.planner.horizon, config.planner.noise_colour),
            "mean": np.zeros((3, small, small), np.float32),
            "variance": np.ones((3, small, small), np.float32),
        }
        for name, array in constants.items():
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def _mlp(self, *sizes: int) -> nn.Sequential:
        pairs = itertools.pairwise(sizes)
        return nn.Sequential(*[m for a, b in pairs for m in (nn.Linear(a, b), self.activate)][:-1])

    def transition(self, belief: Tensor, state: Tensor, action: Tensor) -> Tensor:
        """The next belief. The GRU resets before its matrix product, as TensorFlow's does."""
        x = self.activate(self.cell_input(torch.cat([state, action], -1)))
        reset, keep = self.gates(torch.cat([x, belief], -1)).sigmoid_().chunk(2, -1)
        candidate = self.candidate(torch.cat([x, reset * belief], -1)).tanh_()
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

        decoded = self.decoder(features.flatten(0, 1)).view_as(images)
        error = weights.image * functional.mse_loss(decoded, images, reduction="sum")
        if weights.blurred_image:
            blurred = self.loss_blur @ ((decoded - images) @ self.loss_blur.T)
            error += weights.blurred_image * blurred.square().sum()
        mean, std = (torch.lerp(x.detach(), x, weights.kl_posterior_share) for x in (means, stds))
        kl = kl_divergence(Normal(mean, std, False), self.normal(self.prior(beliefs))).sum(-1)
        losses = {
            "observation": error / (length * batch),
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

    def preprocess(self, pixels: Tensor, learns: bool) -> Tensor:
        """uint8 frames, [T, B, 3, H, W], as the encoder reads them."""
        model = self.config.model
        images = (pixels >> (8 - model.image_bits)).float()
        images += torch.rand_like(images) if model.dequantise else 0.5
        images = images.div_(2**model.image_bits).sub_(0.5)
        if model.image_side:
            images = self.blur @ (images @ self.blur.T)
        if not model.normalise:
            return images
        if learns:
            added, mean = len(images.flatten(0, 1)), images.mean((0, 1))
            self.rows += added
            share, shift = added / self.rows, mean - self.mean
            self.variance.lerp_((images - mean).square_().mean((0, 1)), share)
            self.variance += share * (1 - share) * shift**2
            self.mean += share * shift
        return (images - self.mean) / self.variance.mean().sqrt().clamp(0.01)

    def compile_graphs(self) -> None:
        """Has `torch.compile` make one CUDA graph of the whole loss, and one of a rollout."""
        for name in ("total_loss", "score"):
            method = getattr(self, name)
            setattr(self, name, torch.compile(method, mode="reduce-overhead", fullgraph=True))

    def total_loss(self, pixels: Tensor, noise: Tensor, *rest: Tensor) -> Tensor:
        """The sum of `losses`, from uint8 frames."""
        actions, rewards, is_first = rest
        with self._precision(pixels):
            losses = self.losses(self.preprocess(pixels, True), actions, rewards, is_first, noise)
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
        horizon, count, _ = candidates.shape
        features, rewards = [], []
        # Few large calls suit a GPU, but on a CPU their arrays would be fresh memory each time.
        group = horizon if belief.is_cuda else max(_ROWS_PER_CALL // count, 1)
        belief, state = belief.expand(count, -1), state.expand(count, -1)
        for t, action in enumerate(candidates):
            belief = self.transition(belief, state, action)
            state = self._state(self.prior(belief), noise[t])
            features.append(torch.cat([belief, state], -1))
            if len(features) == group or t == horizon - 1:
                rewards.append(self.reward(torch.stack(features)))
                features = []
        return torch.cat(rewards).float().sum((0, 2))

    def _state(self, output: Tensor, noise: Tensor) -> Tensor:
        if not self.config.sample_latents:
            return output.float().chunk(2, -1)[0]
        normal = self.normal(output)
        return torch.addcmul(normal.loc, normal.scale, noise)

    def _noise(self, like: Tensor, *batch: int) -> Tensor:
        noise = like.new_empty(*batch, self.config.model.state)
        return noise.normal_() if self.config.sample_latents else noise

    def _draw(self, mean: Tensor, std: Tensor, count: int) -> Tensor:
        """Candidates, [H, count, A], around `mean`, [H, 1, A]."""
        noise = torch.randn(len(mean), count, self.actions, device=mean.device)
        if self.config.planner.noise_colour:
            noise = torch.tensordot(self.mixing, noise, 1)
        return torch.addcmul(mean, std, noise).clamp_(-1, 1)

    @torch.inference_mode()
    def decide(self, pixels: Tensor, belief: Tensor, state: Tensor, previous: Tensor) -> Tensor:
        """Filters a frame, [1, 3, H, W], after the `previous` plan, [H, 1, A], and plans anew."""
        planner, belief = self.config.planner, self.transition(belief, state, previous[0])
        embedding = self.encoder(self.preprocess(pixels, False))
        output = self.posterior(torch.cat([belief, embedding], -1))
        state = self._state(output, self._noise(belief, 1))
        mean, std = torch.zeros_like(previous), torch.ones_like(previous)
        if planner.warm_start:
            mean[:-1] = previous[1:]
        kept = self._draw(mean, std, planner.kept_elites)
        if planner.warm_start:
            kept[:, :1] = mean
        for _ in range(planner.iterations):
            fresh = self._draw(mean, std, planner.candidates - planner.kept_elites)
            candidates = torch.cat([kept, fresh], 1)
            noise = self._noise(belief, planner.horizon, planner.candidates)
            with self._precision(pixels):
                best = self.score(belief, state, candidates, noise).topk(planner.elites).indices
            elites = candidates[:, best]
            variance, mean = torch.var_mean(elites, 1, correction=0, keepdim=True)
            std, kept = (variance + 1e-6).sqrt(), elites[:, : planner.kept_elites]
        return mean


def _convolutions(features: int, depth: int) -> tuple[nn.Sequential, nn.Sequential]:
    """The paper's encoder and decoder."""
    relu = nn.ReLU(inplace=True)
    encoder = nn.Sequential(
        nn.Conv2d(3, depth, 4, 2), relu,
        nn.Conv2d(depth, 2 * depth, 4, 2), relu,
        nn.Conv2d(2 * depth, 4 * depth, 4, 2), relu,
        nn.Conv2d(4 * depth, 8 * depth, 4, 2), relu,
        nn.Flatten(),
    )  # fmt: skip
    decoder = nn.Sequential(
        nn.Linear(features, 32 * depth), nn.Unflatten(1, (32 * depth, 1, 1)),
        nn.ConvTranspose2d(32 * depth, 4 * depth, 5, 2), relu,
        nn.ConvTranspose2d(4 * depth, 2 * depth, 5, 2), relu,
        nn.ConvTranspose2d(2 * depth, depth, 6, 2), relu,
        nn.ConvTranspose2d(depth, 3, 6, 2),
    )  # fmt: skip
    return encoder, decoder


def from_jaxwm(params: Mapping[str, Any]) -> dict[str, Tensor]:
    """A `state_dict` from jaxwm's parameters, or from gradients of the same shape."""
    rssm, encoder, decoder = (
        params["rssm"],
        params["encoder"]["image0"],
        params["decoder"]["image0"],
    )
    posterior, is_dense = rssm["posterior"], "dense" in encoder
    by_embedding = np.asarray(posterior["embedding"]["kernel"])
    if not is_dense:  # jaxwm flattens the 2x2 embedding channels-last, and PyTorch channels-first.
        by_embedding = np.stack(np.split(by_embedding, 4), 1).reshape(by_embedding.shape)
    joined = np.vstack([posterior["belief"]["kernel"], by_embedding])
    dense = {
        "cell_input": rssm["cell"]["in"],
        "gates": rssm["cell"]["gates"],
        "candidate": rssm["cell"]["candidate"],
        "posterior.0": {"kernel": joined, "bias": posterior["embedding"]["bias"]},
        "posterior.2": posterior["out"],
    }
    networks = {"prior": rssm["prior"]["network"], "reward": params["reward"]}
    if is_dense:
        networks |= {"encoder": encoder["dense"], "decoder": decoder["dense"]}
    else:
        dense["decoder.0"] = decoder["in"]
    for name, network in networks.items():
        first = int(name == "encoder")  # After the flattening.
        dense |= {f"{name}.{first + 2 * i}": network[x] for i, x in enumerate(sorted(network))}
    layers = {name: (layer["kernel"].T, layer["bias"]) for name, layer in dense.items()}
    if is_dense:  # Their pixels are channels-last too.
        (inner, bias), last = layers["encoder.1"], f"decoder.{2 * len(decoder['dense']) - 2}"
        order = np.arange(inner.shape[1]).reshape(-1, 3).T.ravel()
        layers["encoder.1"] = inner[:, order], bias
        layers[last] = layers[last][0][order], layers[last][1][order]
    for i in range(0 if is_dense else 4):
        for name, network in ((f"encoder.{2 * i}", encoder), (f"decoder.{2 * i + 2}", decoder)):
            layers[name] = network[f"kernel{i}"].transpose(3, 2, 0, 1), network[f"bias{i}"]
    return {
        f"{name}.{part}": torch.tensor(np.asarray(array))
        for name, arrays in layers.items()
        for part, array in zip(("weight", "bias"), arrays, strict=True)
    }
