"""Times stable-worldmodel's LeWM, at the sizes that `benchmarks.speed.lewm` sends as JSON.

It needs `pip install stable-worldmodel transformers opencv-python-headless`, and not jaxwm.
"""

import itertools
import json
import statistics
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import gymnasium
import torch
from stable_worldmodel.solver.cem import CEMSolver
from stable_worldmodel.wm.lewm.lewm import LeWM
from stable_worldmodel.wm.lewm.module import MLP, Embedder, Predictor
from stable_worldmodel.wm.loss import SIGReg
from torch import nn
from transformers import ViTConfig, ViTModel

ACTION_SIZE = 2


class Convolutions(nn.Module):
    """jaxwm's small encoder, behind the interface of a ViT."""

    def __init__(self, patch: int, channels: list[int]) -> None:
        super().__init__()
        pairs = itertools.pairwise([3, *channels])
        sides = [patch] + [2] * len(channels)
        sizes = zip(pairs, sides, strict=False)
        layers = [x for pair, k in sizes for x in (nn.Conv2d(pair[0], pair[1], k, k), nn.ReLU())]
        self.layers = nn.Sequential(*layers, nn.Flatten())

    def forward(self, frames: torch.Tensor, **_: object) -> Any:
        return types.SimpleNamespace(last_hidden_state=self.layers(frames)[:, None])


def build(agent: Any, side: int) -> LeWM:
    """The model that the `agent` section of a jaxwm config describes."""
    sizes, own = agent["model"], agent["model"]["encoder"]
    latent, hidden = sizes["latent"], sizes["hidden"]
    encoder: nn.Module = Convolutions(own["patch"], own["channels"])
    features = own["channels"][-1] * (side // own["patch"] >> len(own["channels"]) - 1) ** 2
    if own["kind"] == "vit":
        features = 64 * own["heads"]
        vit = ViTConfig(
            hidden_size=features,
            num_hidden_layers=own["depth"],
            num_attention_heads=own["heads"],
            intermediate_size=4 * features,
            image_size=side,
            patch_size=own["patch"],
        )
        encoder = ViTModel(vit, add_pooling_layer=False)
    predictor = Predictor(
        num_frames=sizes["history"],
        depth=sizes["depth"],
        heads=sizes["heads"],
        dim_head=sizes["head_size"],
        mlp_dim=hidden,
        input_dim=latent,
        hidden_dim=latent,
        dropout=sizes["dropout"],
    )
    projectors = (MLP(x, hidden, latent, nn.BatchNorm1d) for x in (features, latent))
    return LeWM(encoder, predictor, Embedder(agent["block"] * ACTION_SIZE, 10, latent), *projectors)


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    """After one call that is not timed."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    """Prints the seconds of an update and of a plan."""
    request = json.loads(sys.argv[1])
    agent, side, size = request["agent"], request["side"], request["batch_size"]
    model, length = build(agent, side), agent["model"]["history"] + 1
    sigreg, optimiser = SIGReg(num_proj=agent["directions"]), torch.optim.AdamW(model.parameters())
    frames = torch.randint(256, (size, length, 3, side, side), dtype=torch.uint8)
    actions = torch.randn(size, length - 1, agent["block"] * ACTION_SIZE)

    def update() -> None:
        batch = model.encode({"pixels": (frames / 255 - 0.45) / 0.225, "action": actions})
        latents = batch["emb"]
        error = (model.predict(latents[:, :-1], batch["act_emb"]) - latents[:, 1:]).square().mean()
        optimiser.zero_grad()
        (error + agent["sigreg"] * sigreg(latents.transpose(0, 1))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    seconds = {"update": median_seconds(update, request["repeats"])}
    search = agent["planner"]
    solver = CEMSolver(
        model.eval(), 1, search["candidates"], 1, search["iterations"], search["elites"]
    )
    shape = types.SimpleNamespace(horizon=search["horizon"], action_block=agent["block"])
    solver.configure(
        action_space=gymnasium.spaces.Box(-1, 1, (1, ACTION_SIZE)), n_envs=1, config=shape
    )
    seen = {
        "pixels": frames[:1, :1] / 255,
        "goal": frames[:1, 1:2] / 255,
        "action": actions[:1, :1],
    }
    seconds["plan"] = median_seconds(lambda: solver.solve(dict(seen)), request["repeats"])
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
