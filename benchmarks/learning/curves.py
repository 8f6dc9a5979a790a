"""Trains each learning benchmark over seeds, and writes its curves to `benchmarks/results`.

    python -m benchmarks.learning.curves [NAME ...] [--seeds 0 1 2] [--runs DIR]
        [--pendulum-file PATH]

Finished runs are skipped and stopped ones resumed. A return is that of the final checkpoint.
"""

import argparse
import contextlib
import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxwm
from benchmarks.stand_in import cpu_as_gpu
from jaxwm import machine
from jaxwm.envs.pool import Pool
from jaxwm.evaluation import evaluate
from jaxwm.evaluation.evaluator import Evaluator
from jaxwm.inference.actor import RandomActor
from jaxwm.reporting.metrics import axis_of, read_metrics

RESULTS = Path(__file__).parents[1] / "results"
DEMONSTRATIONS = 10


class Benchmark(NamedTuple):
    """A config with some keys changed."""

    source: str
    overrides: Mapping[str, Any] = {}
    expert: str | None = None  # The benchmark whose policy, of the same seed, is imitated.
    seeds: tuple[int, ...] = (0, 1, 2)
    is_as_on_gpu: bool = False  # Takes a GPU's forms of scans and convolutions, on any device.


OFTEN = {"eval_every": 10_000}
CARTPOLE = {"env.name": "dmc/cartpole-swingup"}
CROPPED_CARTPOLE = CARTPOLE | {"agent.view.crop": 8 / 9}
EASY = {"env.distraction.difficulty": "easy"}
INVERTED = {"env.name": "gym/InvertedPendulum-v5"}
HOPPER = {"env.name": "gym/Hopper-v5", "eval_every": 200_000, "checkpoint_every": 200_000}
OFFLINE = {"steps": 0, "updates": 20_000, "eval_every": 5000, "checkpoint_every": 5000}
# With cartpole-swingup, the six of PlaNet's paper.
PLANET_TASKS = ("reacher-easy", "cheetah-run", "finger-spin", "ball_in_cup-catch", "walker-walk")
FROM_STATE = {"env.observation": "state"}
PLAYGROUND = {"env.name": "playground/CartpoleSwingup"}
PIXELS = {"env.observation": "pixels"}
BREAKOUT = {
    "env.name": "benchmarks.learning.minatar_game:MinAtar",
    "steps": 50_000,
    "eval_every": 10_000,
    "evaluation.episodes": 100,
}
INVADERS = BREAKOUT | {"env.options.game": "space_invaders"}
# `dqn:cpu` is sized for a small grid.
DQN_FOR_MINATAR = {
    "schedule.random_steps": 1000,
    "schedule.every": 4,
    "schedule.updates": 2,
    "agent.discount": 0.98,
    "agent.exploration": 0.05,
    "agent.exploration_updates": 5000,
    "agent.critic.hidden": (128, 128),
    "agent.critic.target_rate": 0.01,
    "agent.critic.optimiser.learning_rate": 5e-4,
}
# All three kinds of distraction. Reconstruction's returns on seed 100 chose this level and budget.
MEDIUM = {"env.distraction.difficulty": "medium", "steps": 100_000, "eval_every": 25_000}
HUMANOID = {"env.name": "dmc/humanoid-walk", "steps": 500_000, "eval_every": 50_000}
BOARD = {"env.name": "benchmarks.learning.board:Board", "evaluation.episodes": 100}
BOARDS = {"blank": BOARD, "cluttered": BOARD | {"env.options.clutter": 0.1}}
BOARD_STEPS = {"dqn": 2000, "ppo": 8192, "planet": 8000}
# What the `accelerator` variants change, at the sizes and update ratios of the `cpu` ones.
OVERLAPPED = {"schedule.overlap": True, "replay.on_device": True}
AS_ON_GPU: dict[str, tuple[str, dict[str, Any]]] = {
    "planet-cartpole-state": (
        "planet:cpu",
        {
            **FROM_STATE,
            "env.count": 8,
            "schedule.random_steps": 8000,
            "schedule.every": 10,
            "schedule.updates": 3,
            "agent.model.precision": "bfloat16",
        },
    ),
    "dreamer-cartpole-swingup": ("dreamer:cpu", {"agent.precision": "bfloat16"}),
    "tdmpc2-walker-walk": ("tdmpc2:cpu", {"env.count": 8, "agent.precision": "bfloat16"}),
}
BENCHMARKS = {
    **{
        f"{name}-gpu-path": Benchmark(source, OVERLAPPED | changes, is_as_on_gpu=True)
        for name, (source, changes) in AS_ON_GPU.items()
    },
    "planet-cartpole-state": Benchmark("planet:cpu", FROM_STATE),
    **{
        f"planet-{task}": Benchmark(
            "planet:cpu", FROM_STATE | {"env.name": f"dmc/{task}", "steps": 100_000}, seeds=(0,)
        )
        for task in PLANET_TASKS
        if task != "reacher-easy"
    },
    "planet-reacher-easy": Benchmark(
        "planet:cpu", FROM_STATE | {"env.name": "dmc/reacher-easy"}, seeds=(0,)
    ),
    "planet-cheetah-run-short": Benchmark(
        "planet:cpu", FROM_STATE | {"env.name": "dmc/cheetah-run"}, seeds=(0,)
    ),
    "planet-cartpole-pixels": Benchmark("planet:cpu"),
    "planet-cartpole-convolutional": Benchmark("planet:convolutional"),
    "planet-walker-convolutional": Benchmark(
        "planet:convolutional", {"env.name": "dmc/walker-walk"}, seeds=(0,)
    ),
    **{
        f"tdmpc2-{task}": Benchmark("tdmpc2:cpu", {"env.name": f"dmc/{task}"}, seeds=(0,))
        for task in ("cartpole-swingup", *PLANET_TASKS, "quadruped-walk")
        if task != "walker-walk"
    },
    "tdmpc2-walker-walk": Benchmark("tdmpc2:cpu", OFTEN),
    **{
        f"tdmpc2-{task.lower()}": Benchmark("tdmpc2:cpu", {"env.name": f"gym/{task}-v5"} | OFTEN)
        for task in ("Hopper", "Walker2d", "HalfCheetah")
    },
    "tdmpc2-humanoid-walk": Benchmark("tdmpc2:cpu", HUMANOID, seeds=(0,)),
    "tdmpc2-humanoid-walk-following": Benchmark(
        "tdmpc2:cpu", HUMANOID | {"agent.prior.follow_planner": 1.0}, seeds=(0,)
    ),
    "tdmpc2-cheetah-run-following": Benchmark(
        "tdmpc2:cpu", {"env.name": "dmc/cheetah-run", "agent.prior.follow_planner": 1.0}, seeds=(0,)
    ),
    "tdmpc2-finger-spin-pixels": Benchmark(
        "tdmpc2:cpu",
        {"env.name": "dmc/finger-spin", "env.observation": "pixels", "steps": 50_000},
        seeds=(0,),
    ),
    "dreamer-cartpole-swingup": Benchmark("dreamer:cpu"),
    "dreamer-walker-walk": Benchmark("dreamer:cpu", {"env.name": "dmc/walker-walk"}, seeds=(0,)),
    "dreamer-cartpole": Benchmark(
        "dreamer:cpu", {"env.name": "gym/CartPole-v1", "steps": 20_000, "eval_every": 2500}
    ),
    "dreamer-cartpole-pixels": Benchmark("dreamer:cpu", PIXELS, seeds=(0,)),
    "dreamer-cartpole-no-decoder": Benchmark(
        "dreamer:cpu", PIXELS | {"agent.model.decoder": False}, seeds=(0,)
    ),
    "dreamer-breakout": Benchmark("dreamer:cpu", BREAKOUT, seeds=(0,)),
    "dqn-breakout": Benchmark("dqn:cpu", BREAKOUT | DQN_FOR_MINATAR, seeds=(0,)),
    "dreamer-space-invaders": Benchmark("dreamer:cpu", INVADERS, seeds=(0,)),
    "dqn-space-invaders": Benchmark("dqn:cpu", INVADERS | DQN_FOR_MINATAR, seeds=(0,)),
    "plan2explore-mountain-car": Benchmark("plan2explore:cpu"),
    "plan2explore-mountain-car-random": Benchmark("plan2explore:cpu", {"agent.explores": False}),
    **{
        f"{x}-cartpole": Benchmark(f"{x}:cpu", CROPPED_CARTPOLE, seeds=(0,))
        for x in ("core", "rad")
    },
    **{f"{name}-distracted": Benchmark(f"{name}:distracted") for name in ("core", "recon", "rad")},
    **{
        f"{name}-medium": Benchmark(f"{name}:distracted", MEDIUM | changes)
        for name, changes in {"core": {}, "recon": {"agent.loss.pixels": 20.0}, "rad": {}}.items()
    },
    "core-undistracted": Benchmark(
        "core:distracted", {"env.distraction.difficulty": "none"}, seeds=(0,)
    ),
    **{
        f"core-distracted-{kind}": Benchmark(
            "core:distracted",
            EASY | {f"env.distraction.{x}": False for x in (other, "background")},
            seeds=(0,),
        )
        for kind, other in (("camera", "colour"), ("colour", "camera"))
    },
    "core-cartpole-easy": Benchmark("core:cpu", CROPPED_CARTPOLE | EASY, seeds=(0,)),
    **{f"{name}-pendulum": Benchmark(f"{name}:cpu") for name in ("sac", "td3", "ddpg")},
    **{f"{name}-pendulum": Benchmark(f"{name}:cpu") for name in ("cql", "iql")},
    "ppo-playground": Benchmark("ppo:on_device", PLAYGROUND, seeds=(0,)),
    **{
        f"{name}-playground": Benchmark(
            f"{name}:cpu", PLAYGROUND | {"steps": 50_000, "eval_every": 10_000}, seeds=(0,)
        )
        for name in ("tdmpc2", "dreamer")
    },
    "dqn-grid": Benchmark("dqn:cpu"),
    **{
        f"{agent}-{kind}-board": Benchmark(f"{agent}:cpu", board | {"steps": steps})
        for agent, steps in BOARD_STEPS.items()
        for kind, board in BOARDS.items()
    },
    "sac-cartpole": Benchmark("sac:cpu", CARTPOLE),
    "sac-inverted-pendulum": Benchmark("sac:cpu", INVERTED),
    "ppo-cartpole": Benchmark("ppo:cpu"),
    "ppo-hopper": Benchmark("ppo:cpu", HOPPER | {"steps": 1_000_000}, seeds=(0,)),
    "dac-inverted-pendulum": Benchmark("dac:cpu", INVERTED, "sac-inverted-pendulum"),
    "mbpo-pendulum": Benchmark("mbpo:cpu", {"eval_every": 500}),
    "sac-pendulum-short": Benchmark("sac:cpu", {"steps": 4000, "eval_every": 500}),
    "mbpo-pendulum-offline": Benchmark("mbpo:cpu", OFFLINE),
}


def train(name: str, seed: int, options: argparse.Namespace) -> Path:
    """One seed's run folder, after the expert's and its demonstrations if it needs them."""
    benchmark, data = BENCHMARKS[name], {}
    if benchmark.expert:
        expert = train(benchmark.expert, seed, options)
        data["dataset.path"] = recorded = expert / "demonstrations"
        if not (recorded / f"episode-{DEMONSTRATIONS - 1:06d}.npz").exists():
            evaluate.score(evaluate.Request(expert, {}, DEMONSTRATIONS, record=recorded))
    elif benchmark.overrides.get("updates"):
        data["dataset.path"] = options.pendulum_file
    config = jaxwm.load_config(benchmark.source, {**benchmark.overrides, **data, "seed": seed})
    with cpu_as_gpu() if benchmark.is_as_on_gpu else contextlib.nullcontext():
        return jaxwm.train(config, options.runs / f"{name}-seed{seed}")


def final_return(folder: Path) -> float:
    """Of a finished run."""
    return read_metrics(folder)[-1]["eval/return"]


def random_return(name: str, seed: int) -> float:
    """Of uniformly random actions, in the episodes on which that seed's run is evaluated."""
    config = jaxwm.load_config(BENCHMARKS[name].source, BENCHMARKS[name].overrides)
    with Pool(config.env) as pool:
        evaluator = Evaluator(pool, RandomActor(pool.spec), seed, config.evaluation.max_steps)
        episodes = evaluator.run(None, config.evaluation.episodes)
        return float(np.mean([episode.stats.reward for episode in episodes]))


def write_table(name: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Writes `benchmarks/results/NAME.csv`."""
    RESULTS.mkdir(exist_ok=True)
    with (RESULTS / f"{name}.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def replace_rows(name: str, header: Iterable[str], rows: list[Any], key_columns: int) -> None:
    """Puts `rows` into that table, in place of those that start with the same columns."""

    def key(row: Any) -> tuple[str, ...]:
        return tuple(map(str, row[:key_columns]))

    path, replaced = RESULTS / f"{name}.csv", set(map(key, rows))
    earlier = list(csv.reader(path.read_text().splitlines()))[1:] if path.exists() else []
    write_table(
        name, header, sorted([x for x in earlier if key(x) not in replaced] + rows, key=key)
    )


def write_curves(name: str, folders: Mapping[int, Path]) -> None:
    """Every evaluation of every seed."""
    points = []
    for seed, folder in folders.items():
        rows = read_metrics(folder)
        step, _ = axis_of(rows)
        evaluations = (row for row in rows if "eval/return" in row)
        points += [
            (x[step], round(x["eval/return"], 2), seed, round(x["seconds"])) for x in evaluations
        ]
    write_table(name, ("step", "reward", "seed", "seconds"), points)


def run(name: str, options: argparse.Namespace) -> str:
    """Trains one benchmark, writes its curves, and returns its line of the summary."""
    seeds = options.seeds or BENCHMARKS[name].seeds
    folders = {seed: train(name, seed, options) for seed in seeds}
    write_curves(name, folders)
    finals = np.array([final_return(folder) for folder in folders.values()])
    line = f"{name}: mean {finals.mean():.1f} over seeds {list(seeds)}: {finals.round(1)}"
    if expert := BENCHMARKS[name].expert:
        low = np.array([random_return(expert, seed) for seed in seeds])
        high = np.array([final_return(train(expert, seed, options)) for seed in seeds])
        scores = (finals - low) / (high - low)
        line += f"; score {scores.mean():.3f}: {scores.round(3)}, with random at {low.mean():.0f}"
    return line


def main() -> None:
    """Runs the named benchmarks, or all that have their data."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    add("--seeds", type=int, nargs="+", help="default: 0 1 2, or 0 alone for the long ones")
    add("--runs", type=Path, default=Path("runs/benchmarks"), help="for run folders")
    add("--pendulum-file", type=Path, metavar="PATH", help="AgileRL's pendulum_random_v1.1.0.h5")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"unknown benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    lacking = set() if options.pendulum_file else {"mbpo-pendulum-offline"}
    if lacking & set(options.names):
        parser.error("mbpo-pendulum-offline needs --pendulum-file")
    names = options.names or [name for name in BENCHMARKS if name not in lacking]
    machine.keep_freed_memory()
    print(*[run(name, options) for name in names], sep="\n")


if __name__ == "__main__":
    main()
