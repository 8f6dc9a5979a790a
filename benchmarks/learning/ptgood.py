"""Asks of `ptgood:cpu` whether the rate finds novelty, the planner uses it, and fine-tuning works.

    python -m benchmarks.learning.ptgood [--seeds 0 1 2] [--runs DIR]

Each seed is pretrained once, and three arms are fine-tuned from that: the planner, plain samples of
the policy, and the planner's noisy proposals with one picked at random. Finished runs are skipped.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxwm
from benchmarks.learning.curves import write_curves, write_table
from jaxwm.agents.parts.preprocessing import Preprocessor
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.agents.ptgood import Novelty
from jaxwm.agents.scaling import ScaledAgent
from jaxwm.data.dataset import Dataset
from jaxwm.data.rows import Rows
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import Spec
from jaxwm.evaluation.evaluator import Evaluator
from jaxwm.inference.actor import Actor, RandomActor
from jaxwm.nn.normalisers import Normaliser, Scales
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.runs.run_folder import DATASET
from jaxwm.runs.weights import read_weights

ARMS: dict[str, dict[str, Any]] = {
    "planner": {},
    "policy": {"agent.planner.probability": 0},
    "random-root": {"agent.planner.scoring": "random"},
}
EPISODES = 8
# These episodes start from other states than the dataset's and the evaluations'.
SEED_OFFSET = 1000
GRID: dict[str, Any] = {"bins": 20, "range": [(-np.pi, np.pi), (-20, 20)]}


def joined(episodes: Iterable[Rows]) -> np.ndarray:
    """Each state and action, [N, 6]: x, cos, sin, two speeds, and the force."""
    steps = (
        np.c_[x.observation["position"][:-1], x.observation["velocity"][:-1], x.action[1:]]
        for x in episodes
    )
    return np.vstack(list(steps))


def pairs(evaluator: Evaluator, policy: Any) -> np.ndarray:
    """Those of some new episodes."""
    return joined(x.rows for x in evaluator.run(policy, EPISODES, recorded=EPISODES))


def upright(count: int, rng: np.random.Generator) -> np.ndarray:
    """Slow states with the pole within 0.2 rad of the top, and any action, [count, 6]."""
    x, angle, *speeds, action = rng.uniform(-1, 1, (5, count)) * np.c_[[0.5, 0.2, 0.5, 0.5, 1]]
    return np.stack([x, np.cos(angle), np.sin(angle), *speeds, action], 1).astype(np.float32)


def cells(angles_and_speeds: np.ndarray) -> np.ndarray:
    """Which cells of the grid over the pole's angle and speed hold one of the states, [N, 5+]."""
    angle, speed = np.arctan2(*angles_and_speeds[:, [2, 1]].T), angles_and_speeds[:, 4]
    return np.histogram2d(angle, speed, **GRID)[0] > 0


def auroc(novel: Any, familiar: Any) -> float:
    """The probability that a novel pair scores higher than a familiar one."""
    return float(stats.mannwhitneyu(novel, familiar).statistic / len(novel) / len(familiar))


def refitted(novelty: Novelty, seen: jax.Array, key: jax.Array) -> TrainState:
    """Fresh encoders and a marginal that know only the pairs `seen`, [N, 6]."""
    config, keys = novelty.config, jax.random.split(key, 3)
    scaler = Normaliser.create((6,)).update(seen, jnp.ones(len(seen), bool))

    def batch(key: jax.Array) -> jax.Array:
        return jax.random.choice(jax.random.fold_in(key, 0), seen, (config.batch_size,))

    state, _ = novelty.init(TrainState.create({"model": scaler}), keys[0]).scan(
        lambda state, key: novelty.fit_encoders(state, batch(key), key),
        jax.random.split(keys[1], config.updates),
    )
    return state.scan(
        lambda state, key: novelty.fit_marginal(state, batch(key)),
        jax.random.split(keys[2], config.marginal_updates),
    )[0]


def scaled(scales: Scales, spec: Spec, pairs: np.ndarray) -> np.ndarray:
    """States and actions side by side, [N, S + A], as an agent with these `scales` sees them."""
    inputs = Preprocessor(spec)
    states, actions = np.split(pairs, [inputs.vector_size], 1)
    seen = scales.apply(inputs.split(jax.numpy.asarray(states)))
    return np.c_[inputs.vector(seen, batch_rank=1), actions]


def probe(pretrained: Path) -> dict[str, float]:
    """With all frozen: the rate's AUROC, and the rate and new cells that each arm reaches."""
    weights = read_weights(pretrained)
    config, agent = weights.config, weights.build_agent()
    assert isinstance(agent, ScaledAgent)
    policy, seed = weights.policy(agent), config.seed + SEED_OFFSET
    novelty, (fitted, scales) = vars(agent.agent)["novelty"], policy
    fitted = fitted._replace(scales=scales)

    def rate(state: TrainState, pairs: np.ndarray) -> jax.Array:
        """Of states and actions side by side, in the task's own units."""
        if state is fitted:
            pairs = scaled(scales, weights.spec, pairs)
        return jax.jit(novelty.rate)(state, pairs)

    recorded = joined(Dataset(pretrained / DATASET).blocks(weights.spec))
    known = cells(recorded)
    with Pool(config.env) as pool:
        familiar = pairs(Evaluator(pool, RandomActor(pool.spec), seed, 1000), None)
        novel = upright(len(familiar), np.random.default_rng(seed))
        seen, unseen = (x[x[:, 1] < 0] for x in (recorded, familiar))
        lower = jax.jit(refitted, static_argnums=0)(novelty, seen, jax.random.key(seed, impl="rbg"))
        found = {
            "auroc": auroc(rate(fitted, novel), rate(fitted, familiar)),
            "share of the dataset near the top": float(np.mean(recorded[:, 1] > np.cos(0.2))),
            "auroc if fitted below the horizontal": auroc(rate(lower, novel), rate(lower, unseen)),
        }
        for arm, changes in ARMS.items():
            actor = Actor(config.override(changes).build_agent(weights.spec))
            collected = pairs(Evaluator(pool, actor, seed, 1000, explore=True), policy)
            found[f"{arm} rate"] = float(rate(fitted, collected).mean())
            found[f"{arm} new cells"] = int((cells(collected) & ~known).sum())
    return found


def outcome(arm: str, folder: Path) -> dict[str, float]:
    """A fine-tuned run's returns, and the model's error on its evaluation's states."""
    rows = read_metrics(folder)
    (steps, returns), (_, errors) = series(rows, "eval/return"), series(rows, "eval/state_error")
    return {
        "first return": returns[0],
        "first error": errors[0],
        f"{arm} return": returns[-1],
        f"{arm} mean of curve": float(np.trapezoid(returns, steps)) / steps[-1],
        f"{arm} error": errors[-1],
    }


def main() -> None:
    """Runs every seed, and writes each arm's curves and one table."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--runs", type=Path, default=Path("runs/benchmarks"), help="for run folders"
    )
    options = parser.parse_args()
    folders, table = {arm: dict[int, Path]() for arm in ARMS}, {}
    for seed in options.seeds:
        config = jaxwm.load_config("ptgood:cpu", {"seed": seed})
        pretrained = jaxwm.train(config.override({"steps": 0}), options.runs / f"ptgood-seed{seed}")
        table[seed] = probe(pretrained)
        loaded = {"warm_start.path": pretrained, "dataset.path": pretrained / DATASET}
        for arm, changes in ARMS.items():
            workdir = options.runs / f"ptgood-{arm}-seed{seed}"
            folders[arm][seed] = jaxwm.train(config.override(loaded | changes), workdir)
            table[seed] |= outcome(arm, workdir)
    for arm in ARMS:
        write_curves(f"ptgood-{arm}", folders[arm])
    rows = [[name, *(f"{own[name]:.4g}" for own in table.values())] for name in table[seed]]
    write_table("ptgood", ["measure", *(f"seed {seed}" for seed in table)], rows)
    print(*(" ".join(f"{cell:>12}" for cell in [*row[1:], row[0]]) for row in rows), sep="\n")


if __name__ == "__main__":
    main()
