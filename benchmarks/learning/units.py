"""Trains the `cpu` variants on two plants in their own units, and on runs that are broken.

    python -m benchmarks.learning.units online|offline|broken [--plants tank stage]
        [--agents NAME ...] [--runs DIR]

Finished runs are skipped. Seeds 0, 1 and 2 have rewards times 1e-4, 1 and 1e4, and returns are
divided by that again. A score is 0 for random actions, and 1 for the plant's own controller.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxwm
from benchmarks.learning import plants
from benchmarks.learning.curves import replace_rows
from jaxwm import machine
from jaxwm.aliases import Settings
from jaxwm.runs import random_streams, status
from jaxwm.runs.random_streams import Purpose

REWARD_SCALES = 1e-4, 1.0, 1e4
# The budgets, on the tank and on the stage.
STEPS = {
    "tdmpc2": (3000, 4000),
    "dreamer": (3000, 3000),
    "plan2explore": (3000, 3000),
    "planet": (10_000, 10_000),
    "core": (5000, 5000),
    "rsac": (5000, 5000),
    "pixel_sac": (5000, 5000),
    "rad": (5000, 5000),
    "mbpo": (3000, 3000),
    "ptgood": (1500, 1500),
    "sac": (8000, 10_000),
    "td3": (10_000, 10_000),
    "ddpg": (10_000, 10_000),
    "ppo": (60_000, 100_000),
    "gail": (400_000, 400_000),
    "dac": (8000, 8000),
}
RANDOM_DATA: Settings = {"steps": 0, "dataset.collect": "random", "dataset.episodes": 100}
OFFLINE: dict[str, Settings] = {"iql": {}, "cql": {}, "tdmpc2": RANDOM_DATA | {"updates": 2000}}
UNSCALED: Settings = {"scaling.observations": False, "scaling.rewards": False}
# On the tank, by what is wrong with them.
BROKEN: dict[str, tuple[str, Settings]] = {
    "no rewards": ("sac", {"env.options.reward_scale": 0}),
    "no scaling": ("sac", UNSCALED),
    "no discount": ("ddpg", {"agent.discount": 1, "agent.critic.target_rate": 1}),
    "a rushed actor": (
        "td3",
        {"agent.actor.optimiser.learning_rate": 1, "agent.saturation_penalty": 0},
    ),
    "a frozen model": ("planet", {"agent.optimiser.learning_rate": 1e-9}),
}
BROKEN_STEPS = 3000
RESULT = "result.json"


def train(agent: str, changes: Settings, folder: Path, **labels: Any) -> None:
    """Trains one run, and writes its figures beside it."""
    config = jaxwm.load_config(f"{agent}:cpu", {"env.name": f"{plants.__name__}:make", **changes})
    if (folder / RESULT).exists():
        return
    last = jaxwm.read_metrics(jaxwm.train(config, folder))[-1]
    plant, scale = (config.env.options.get(*x) for x in (("plant", "tank"), ("reward_scale", 1)))
    episodes = range(config.evaluation.episodes)
    seeds = [random_streams.derive(config.seed, Purpose.EVALUATION_EPISODE, x, 0) for x in episodes]
    own, random = (last[f"eval/{name}"] / (scale or 1) for name in ("return", "random_return"))
    best = plants.controller_return(str(plant), seeds)
    figures = {
        "return": own,
        "random": random,
        "controller": best,
        "score": (own - random) / (best - random),
    }
    row = {"plant": plant, "agent": agent, **labels, "seed": config.seed, "reward_scale": scale}
    row |= {"budget": config.steps or config.updates}
    row |= {name: float(f"{value:.4g}") for name, value in figures.items()}
    row["diagnoses"] = "; ".join(x.partition(":")[0] for x in status.read(folder).diagnoses)
    (folder / RESULT).write_text(json.dumps(row))


def scaled_runs(plant: str) -> Iterator[Settings]:
    """The settings of a plant's three seeds."""
    for seed, scale in enumerate(REWARD_SCALES):
        yield {"seed": seed, "env.options.plant": plant, "env.options.reward_scale": scale}


def online(plant: str, agents: list[str] | None, runs: Path) -> None:
    """No key is set but the task and the budget."""
    for agent in agents or STEPS:
        budget: Settings = {"steps": STEPS[agent][list(plants.PLANTS).index(plant)]}
        for run in scaled_runs(plant):
            train(agent, run | budget, runs / f"{plant}-{agent}-seed{run['seed']}")


def offline(plant: str, agents: list[str] | None, runs: Path) -> None:
    """Each seed learns from the same random episodes twice: in the plant's units, and near 1."""
    near_one: Settings = {
        "env.options.unit_scaled": True,
        "env.options.reward_scale": 1 if plant == "tank" else 1e5,
    }
    for agent in agents or OFFLINE:
        for run in scaled_runs(plant):
            for units, changes in {"own": {}, "unit-scaled": near_one}.items():
                folder = runs / f"{plant}-{agent}-{units}-seed{run['seed']}"
                train(agent, run | OFFLINE[agent] | changes, folder, units=units)


def broken(runs: Path) -> None:
    """Each should get the diagnosis of its fault."""
    for fault, (agent, changes) in BROKEN.items():
        budget: Settings = {"steps": BROKEN_STEPS, "log_every": 500}
        train(agent, changes | budget, runs / fault.replace(" ", "-"), fault=fault)


def main() -> None:
    """Runs one part, and replaces the rows of its runs in the table."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=("online", "offline", "broken"))
    parser.add_argument("--plants", nargs="+", choices=plants.PLANTS, default=list(plants.PLANTS))
    parser.add_argument("--agents", nargs="+", choices=STEPS | OFFLINE, metavar="NAME")
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    known = {"online": list(STEPS), "offline": list(OFFLINE)}.get(options.part, [])
    if unknown := set(options.agents or ()) - set(known):
        parser.error(f"the part {options.part} has no runs of {min(unknown)}")
    machine.keep_freed_memory()
    runs = options.runs / f"units-{options.part}"
    if options.part == "broken":
        broken(runs)
    else:
        for plant in options.plants:
            (online if options.part == "online" else offline)(plant, options.agents, runs)
    rows = [json.loads(path.read_text()) for path in sorted(runs.glob(f"*/{RESULT}"))]
    header, values = list(rows[0]), [list(row.values()) for row in rows]
    replace_rows(f"units-{options.part}", header, values, key_columns=header.index("seed") + 1)


if __name__ == "__main__":
    main()
