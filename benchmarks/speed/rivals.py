"""PyTorch's side of a speed comparison: one update on a fixed batch, and one decision."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.baselines.torch_planet import TorchPlanet
from benchmarks.baselines.torch_tdmpc2 import Batch, TorchTDMPC2
from jaxwm.agents.planet import PlanetConfig
from jaxwm.agents.tdmpc2 import TDMPC2Config
from jaxwm.data.rows import Rows


class Rival(NamedTuple):
    """A baseline's calls. They return a loss and an action that are still on the device."""

    update: Callable[[], torch.Tensor]
    decide: Callable[[], torch.Tensor]
    compile: Callable[[], None]


def planet(config: PlanetConfig, rows: Rows, device: str) -> Rival:
    """PlaNet, on `rows` of frames, [T, B, ...]."""
    actions = rows.action.shape[-1]
    # PyTorch's own replay would hold channels-first frames, so the layout is changed beforehand.
    pixels = np.moveaxis(rows.observation["image"], -1, 2)
    model = TorchPlanet(config, actions, pixels.shape[-1]).to(device)
    rate, epsilon = config.optimiser.learning_rate, config.optimiser.epsilon
    adam = torch.optim.Adam(model.parameters(), rate, eps=epsilon, fused=True)
    batch = _tensors(device, pixels, rows.action, rows.reward, rows.is_first)
    frame = batch[0][0, :1].cpu()
    shapes = (1, config.model.belief), (1, config.model.state), (config.planner.horizon, 1, actions)
    carry = [torch.zeros(shape, device=device) for shape in shapes]
    return Rival(
        update=lambda: model.update(adam, *batch),
        decide=lambda: model.decide(frame.to(device), *carry),
        compile=model.compile_graphs,
    )


def tdmpc2(config: TDMPC2Config, rows: Rows, device: str) -> Rival:
    """TD-MPC2, on `rows` of states, [T + 1, B, ...]."""
    (states,) = rows.observation.values()
    actions = rows.action.shape[-1]
    model = TorchTDMPC2(config, states.shape[-1], actions).to(device)
    optimisers = model.optimisers()
    steps = rows.action[1:], rows.reward[1:], rows.is_terminal[1:].astype(np.float32)
    batch = Batch(*_tensors(device, states, *steps))
    state = batch.observation[0, :1].cpu()
    previous = torch.zeros(config.planner.horizon, actions, device=device)

    def update() -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()  # Both of its graphs belong to one step.
        return model.update(optimisers, batch)["prior"].detach()

    return Rival(update, lambda: model.decide(state.to(device), previous)[0], model.compile_graphs)


# By the class of the agent's config.
RIVALS: dict[type, Callable[[Any, Rows, str], Rival]] = {PlanetConfig: planet, TDMPC2Config: tdmpc2}


def _tensors(device: str, *arrays: np.ndarray) -> list[torch.Tensor]:
    return [torch.tensor(x).contiguous().to(device) for x in arrays]
