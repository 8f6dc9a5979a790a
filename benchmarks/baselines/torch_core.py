"""CoRe's update in plain PyTorch: the baseline for speed.

It takes sizes, weights of losses and optimisers from a jaxwm config, and has only the default
switches: one camera, and no gate, decoder or CURL. Tensors are batch-major. Frames stay
channels-last, as the replay holds them and as PyTorch's fastest convolutions want them.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional

import jaxwm
from benchmarks.speed.timing import Call
from benchmarks.speed.workload import random_replay, updates
from jaxwm.agents.core.agent import CoreConfig
from jaxwm.agents.parts.train_state import OptimiserConfig
from jaxwm.envs.spaces import read_spec
from jaxwm.parallel.devices import Devices

ACTIONS = 6
ROWS = 10_000  # They overflow a CPU's cache.


class Batch(NamedTuple):
    """Row t's action and reward led to its frame."""

    pixels: Tensor  # [B, T, H, W, 3] uint8.
    action: Tensor  # [B, T, A].
    reward: Tensor  # [B, T].
    is_first: Tensor  # [B, T].
    is_terminal: Tensor  # [B, T].


class Noise(NamedTuple):
    """All that is random in an update."""

    offsets: list[list[int]]  # [B, 2], of the crops.
    states: Tensor  # [3, B, T, state]: the model's posterior and prior, and SAC's posterior.
    actions: Tensor  # [2, B, T - 1, A]: for the critics' target, and for the actor.


class Filter(nn.Module):
    """From frames to latent states: the part that the model's loss and the critics' both train."""

    def __init__(self, config: CoreConfig, side: int, actions: int) -> None:
        super().__init__()
        encoder, model, inputs = config.encoder, config.model, 3
        self.trunk = nn.Sequential()
        for width, stride in itertools.zip_longest(encoder.channels, encoder.strides, fillvalue=1):
            self.trunk.extend([nn.Conv2d(inputs, width, 3, stride), nn.ReLU(inplace=True)])
            inputs, side = width, (side - 3) // stride + 1
        self.trunk.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.features = nn.Linear(inputs * side**2, encoder.features)
        self.embedding = _mlp(encoder.features, model.embedding, model.embedding)
        hidden = model.layers * [model.hidden]
        self.cell_input = _mlp(model.state + actions, *hidden).append(nn.ELU())
        self.gates = nn.Sequential(
            nn.Linear(model.hidden + model.belief, 3 * model.belief, bias=False),
            nn.LayerNorm(3 * model.belief),
        )
        # The posterior's first layer is split, so that the embedding's part leaves the loop.
        self.from_embedding = nn.Linear(model.embedding, model.hidden)
        self.from_belief = nn.Linear(model.belief, model.hidden, bias=False)
        self.posterior = _mlp(*hidden, 2 * model.state).append(nn.LayerNorm(2 * model.state))

    def encode(self, images: Tensor) -> Tensor:
        """[B, T, h, w, 3] in [0, 1] to features, [B, T, F]."""
        maps = self.trunk(images.flatten(0, 1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return _standardise(self.features(maps.flatten(1))).unflatten(0, images.shape[:2])

    def transition(self, belief: Tensor, state: Tensor, action: Tensor) -> Tensor:
        """The next belief, [B, belief]."""
        x = self.cell_input(torch.cat([state, action], -1))
        reset, candidate, update = self.gates(torch.cat([x, belief], -1)).chunk(3, -1)
        return torch.lerp(belief, torch.tanh(reset.sigmoid() * candidate), (update - 1).sigmoid())

    def forward(self, features: Tensor, batch: Batch, noise: Tensor) -> list[Tensor]:
        """Beliefs, and the posterior's samples, means and deviations, each [B, T, ...]."""
        projected = self.from_embedding(_standardise(self.embedding(features)))
        belief = features.new_zeros(len(features), self.from_belief.in_features)
        goes_on, steps = ~batch.is_first[..., None], list[tuple[Tensor, ...]]()
        for t, seen in enumerate(projected.unbind(1)):
            if t:
                belief = self.transition(belief, steps[-1][1], batch.action[:, t]) * goes_on[:, t]
            mean, std = _gaussian(self.posterior(functional.elu(seen + self.from_belief(belief))))
            steps.append((belief, torch.addcmul(mean, std, noise[:, t]), mean, std))
        return [torch.stack(x, 1) for x in zip(*steps, strict=True)]


class Adam:
    """Clips and steps. Two of these may share parameters, and each has its own moments."""

    def __init__(self, config: OptimiserConfig, parameters: Iterable[Tensor]) -> None:
        self.parameters, self.clip = list(parameters), config.clip or math.inf
        self.adam = torch.optim.Adam(
            self.parameters, config.learning_rate, (config.beta1, 0.999), config.epsilon, fused=True
        )

    def step(self) -> None:
        """Uses up the gradients."""
        nn.utils.clip_grad_norm_(self.parameters, self.clip, foreach=True)
        self.adam.step()
        self.adam.zero_grad()


class TorchCore(nn.Module):
    """The networks and their optimisers, for square frames of `side` pixels."""

    def __init__(self, config: CoreConfig, side: int, actions: int, device: str = "cpu") -> None:
        super().__init__()
        self.config, self.crop, self.updates = config, config.view.size((side, side, 3))[0], 0
        model, size = config.model, config.model.state + config.model.belief
        self.filter = Filter(config, self.crop, actions)
        self.prior = _mlp(model.belief, *(model.layers + 1) * [model.hidden], 2 * model.state)
        self.prior.append(nn.LayerNorm(2 * model.state))
        self.predictor = _mlp(size, *model.layers * [model.embedding], config.encoder.features)
        self.reward = _mlp(size, *model.head, 1)
        self.inverse = _mlp(2 * size, *model.head, actions)
        self.logit_scale = nn.Parameter(torch.ones(()))
        self.actor = _mlp(size, *config.actor.hidden, 2 * actions, relu=True)
        self.critic = nn.ModuleList(
            _mlp(size + actions, *config.critic.hidden, 1, relu=True)
            for _ in range(config.critic.count)
        )
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.entropy.temperature)))
        self.to(device)

        world = nn.ModuleList([self.filter, self.prior, self.predictor, self.reward, self.inverse])
        self.optimisers = {
            "model": Adam(config.optimiser, world.parameters()),
            "scale": Adam(config.scale_optimiser, [self.logit_scale]),
            "critic": Adam(config.critic.optimiser, self.critic.parameters()),
            "filter": Adam(config.encoder_optimiser, self.filter.parameters()),
            "actor": Adam(config.actor.optimiser, self.actor.parameters()),
            "temperature": Adam(config.entropy.optimiser, [self.log_temperature]),
        }

    def draw_noise(self, batch: Batch) -> Noise:
        """Fresh noise for one update."""
        (count, length, actions), device = batch.action.shape, batch.action.device
        return Noise(
            torch.randint(batch.pixels.shape[2] - self.crop + 1, (count, 2)).tolist(),
            torch.randn(3, count, length, self.config.model.state, device=device),
            torch.randn(2, count, length - 1, actions, device=device),
        )

    def update(self, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        """Steps the model, the critics, the actor and the temperature, and returns the losses."""
        crops = [
            frames[:, top : top + self.crop, left : left + self.crop]
            for frames, (top, left) in zip(batch.pixels, noise.offsets, strict=True)
        ]
        images = torch.stack(crops).float().div_(255)
        # Rows from which a step starts, and those at which it ends. None leads into a new episode.
        sequence, time = (~batch.is_first[:, 1:]).nonzero(as_tuple=True)
        now, then = (sequence, time), (sequence, time + 1)

        losses = self.model_losses(images, batch, noise, now, then)
        self._descend(torch.stack(list(losses.values())).sum(), "model", "scale")

        beliefs, _, means, _ = self.filter(self.filter.encode(images), batch, noise.states[2])
        states = torch.cat([means, beliefs], -1)
        target = self.critic_target(states.detach()[then], batch, then, noise.actions[0][now])
        errors = _values(self.critic, states[now], batch.action[then]) - target
        losses["critic"] = errors.square().sum(0).mean()
        self._descend(losses["critic"], "critic", "filter")

        if self.updates % self.config.actor.period == 0:
            losses |= self.improve(states.detach()[now], noise.actions[1][now])
        if self.updates % self.config.critic.target_period == 0:
            for slow, fast in zip(self.target.parameters(), self.critic.parameters(), strict=True):
                slow.lerp_(fast.detach(), self.config.critic.target_rate)
        self.updates += 1
        return {name: loss.detach() for name, loss in losses.items()}

    def model_losses(
        self, images: Tensor, batch: Batch, noise: Noise, now: Any, then: Any
    ) -> dict[str, Tensor]:
        """The weighted losses on `images`, [B, T, h, w, 3]. `now` and `then` index N steps."""
        weights, features = self.config.loss, self.filter.encode(images)
        beliefs, samples, means, stds = self.filter(features, batch, noise.states[0])
        states, belief = torch.cat([samples, beliefs], -1), beliefs[then]
        state, posterior = states[then], (means[then], stds[then])

        mean, std = _gaussian(self.prior(belief))
        guess = torch.cat([torch.addcmul(mean, std, noise.states[1][then]), belief], -1)
        predicted = _standardise(self.predictor(guess))
        logits = (functional.softplus(self.logit_scale) * features[then]) @ predicted.T
        labels = torch.arange(len(logits), device=logits.device)

        def kl(q: Iterable[Tensor], p: Iterable[Tensor]) -> Tensor:
            nats = kl_divergence(*(Normal(loc, scale, False) for loc, scale in (q, p))).sum(-1)
            return nats.clamp(min=weights.free_nats).mean()

        to_prior = kl(map(Tensor.detach, posterior), (mean, std))
        to_posterior = kl(posterior, (mean.detach(), std.detach()))
        action = self.inverse(torch.cat([states[now], state], -1)).tanh()
        both_ways = [functional.cross_entropy(x, labels) for x in (logits, logits.T)]
        losses = {
            "contrastive": torch.stack(both_ways).mean(),
            "kl": torch.lerp(to_prior, to_posterior, weights.kl_posterior_share),
            "reward": functional.huber_loss(self.reward(state)[:, 0], batch.reward[then]),
            "inverse": 0.5 * (action - batch.action[then]).square().sum(-1).mean(),
        }
        return {name: getattr(weights, name) * loss for name, loss in losses.items()}

    def policy(self, states: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions, [N, A], for `states`, [N, X], and their log-densities, [N]."""
        config, (mean, spread) = self.config.entropy, self.actor(states).chunk(2, -1)
        (low, high), limit = config.log_std_range, config.mean_limit
        assert limit
        offset = math.log((config.initial_log_std - low) / (high - config.initial_log_std))
        log_std = low + (high - low) * torch.sigmoid(2 * spread + offset)
        u = torch.addcmul(limit * torch.tanh(mean / limit), log_std.exp(), noise)
        normal = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        squash = 2 * (math.log(2) - u - functional.softplus(-2 * u))
        return u.tanh(), (normal - squash).sum(-1)

    @torch.no_grad()
    def critic_target(self, states: Tensor, batch: Batch, then: Any, noise: Tensor) -> Tensor:
        """The soft return, [N], of the steps that end in `states`, [N, X]."""
        action, log_density = self.policy(states, noise)
        value = _values(self.target, states, action).amin(0)
        value -= self.log_temperature.exp() * log_density
        future = self.config.discount * ~batch.is_terminal[then] * value
        return self.config.reward_scale * batch.reward[then] + future

    def improve(self, states: Tensor, noise: Tensor) -> dict[str, Tensor]:
        """Steps the actor and the temperature on `states`, [N, X], and returns their losses."""
        action, log_density = self.policy(states, noise)
        entropy, temperature = -log_density.mean(), self.log_temperature.exp()
        value = _values(self.critic, states, action).amin(0).mean()
        losses = {
            "actor": -value - temperature.detach() * entropy,
            "temperature": temperature * (entropy.detach() + action.shape[1]),
        }
        self._descend(losses["actor"] + losses["temperature"], "actor", "temperature")
        if limit := self.config.entropy.max_temperature:
            self.log_temperature.detach().clamp_(max=math.log(limit))
        return losses

    def _descend(self, loss: Tensor, *names: str) -> None:
        # Naming the inputs spares the actor's step the gradient of the critics' weights.
        loss.backward(inputs=[x for name in names for x in self.optimisers[name].parameters])
        for name in names:
            self.optimisers[name].step()


def work(
    calls: int, device: str = "cpu", overrides: Mapping[str, Any] | None = None
) -> tuple[Call, Call]:
    """Ours and PyTorch's: `calls` updates from uint8 frames on the host.

    PyTorch is spared the drawing: it uploads one batch every time.
    """
    config = jaxwm.load_config("core", overrides or {})
    agent, schedule, side = config.agent, config.schedule, config.env.image_size
    assert isinstance(agent, CoreConfig)
    frames = gymnasium.spaces.Box(0, 255, (side, side, 3), np.uint8)
    spec = read_spec(frames, gymnasium.spaces.Box(-1, 1, (ACTIONS,)), None)
    replay, model = random_replay(spec, ROWS), TorchCore(agent, side, ACTIONS, device)
    indices = replay.sample([np.random.default_rng(0)], schedule.batch_size, schedule.batch_length)
    rows = replay.gather(indices)
    arrays = rows.observation["image"], rows.action, rows.reward, rows.is_first, rows.is_terminal

    def theirs() -> float:
        for _ in range(calls):
            batch = Batch(*(torch.from_numpy(x[0]).to(device) for x in arrays))
            losses = model.update(batch, model.draw_noise(batch))
        return losses["critic"].item()

    return updates(config, spec, replay, Devices(jax.devices(device)[:1]), calls), theirs


def _mlp(*sizes: int, relu: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True) if relu else nn.ELU()]
    return nn.Sequential(*layers[:-1])


def _standardise(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


def _gaussian(output: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = output.chunk(2, -1)
    return mean, log_std.clamp(-10, 10).exp()


def _values(critics: nn.ModuleList, states: Tensor, actions: Tensor) -> Tensor:
    """[N, X] and [N, A] to each critic's values, [C, N]."""
    x = torch.cat([states, actions], -1)
    return torch.stack([critic(x)[:, 0] for critic in critics])
