"""CoRe, reconstruction and recurrent SAC on the dot: their returns, and what their states hold.

    python -m benchmarks.learning.core [core] [recon] [rsac] [--seeds 0 1 2] [--runs DIR]

Finished runs are skipped. Every figure is from new episodes, and so from unseen textures. Those for
the probes and for InfoNCE have random actions, which cover the whole square.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxwm
from benchmarks.learning.curves import final_return, write_curves, write_table
from jaxwm.agents.core.agent import CoRe
from jaxwm.data import rows
from jaxwm.envs.dot import Dot
from jaxwm.envs.environment import Step
from jaxwm.runs import random_streams
from jaxwm.runs.weights import read_weights

ARMS = ("core", "recon", "rsac")
EPISODES, SEQUENCES, LENGTH = 192, 16, 16
RIDGE = 1e-3


def random_episodes(spec: jaxwm.Spec) -> tuple[rows.Rows, np.ndarray, np.ndarray]:
    """Rows, [EPISODES, 51, ...], and the positions of the dot and of the blobs in each."""
    env, rng, episodes, dots, blobs = Dot(), np.random.default_rng(0), [], [], []
    for number in range(EPISODES):
        frame, action, reward, is_last, steps = (
            env.reset(seed=2**31 + number)[0],
            None,
            0.0,
            False,
            [],
        )
        while True:
            steps.append(rows.single(Step(spec.encode(frame), reward, 1, is_last), action))
            dots.append(env.position)
            blobs.append(
                env.blobs.reshape(2, 3, 2).mean(0).ravel()
            )  # Two have each kind of colour.
            if is_last:
                break
            frame, reward, _, is_last, _ = env.step(action := spec.action.sample(rng))
        episodes.append(rows.stack(rows.layout(spec), steps))
    joined = jax.tree.map(lambda *x: np.stack(x), *episodes)
    shape = (*joined.reward.shape, -1)
    return joined, np.reshape(dots, shape), np.reshape(blobs, shape)


def explained(states: np.ndarray, targets: np.ndarray) -> float:
    """R^2 of a ridge regression from [E, T, X] to [E, T, Y], on the half that it has not seen."""
    (x, x_held), (y, y_held) = (np.split(a.reshape(-1, a.shape[2]), 2) for a in (states, targets))
    mean, std = x.mean(0), x.std(0) + 1e-6
    x, x_held = (x - mean) / std, (x_held - mean) / std
    weights = np.linalg.solve(x.T @ x + RIDGE * len(x) * np.eye(x.shape[1]), x.T @ (y - y.mean(0)))
    return float(1 - ((x_held @ weights + y.mean(0) - y_held) ** 2).mean() / y_held.var(0).mean())


def contrastive(agent: CoRe, state: Any, episodes: rows.Rows, shuffles: bool) -> float:
    """InfoNCE among 240 steps of 16 episodes, with each sequence's own actions or another's."""
    assess, losses = jax.jit(agent.assess), []
    for index, chosen in enumerate(np.arange(EPISODES).reshape(-1, SEQUENCES)):
        window = np.s_[chosen, 3 * index : 3 * index + LENGTH]
        batch = episodes.map(lambda x: x[window])  # noqa: B023
        batch = batch._replace(action=np.roll(batch.action, int(shuffles), 0))
        losses.append(assess(state, batch)["loss_contrastive"])
    return float(np.mean(losses))


def reference_returns(config: jaxwm.Config) -> tuple[float, float]:
    """Of random actions and of the best ones, in the episodes on which a run is evaluated."""
    env, rng, totals = Dot(), np.random.default_rng(0), np.zeros(2)
    for number in range(config.evaluation.episodes):
        for is_best in (0, 1):
            env.reset(
                seed=random_streams.derive(
                    config.seed, random_streams.Purpose.EVALUATION_EPISODE, number, 0
                )
            )
            is_last = False
            while not is_last:
                action = env.straight_to_centre() if is_best else rng.uniform(-1, 1, 2)
                _, reward, _, is_last, _ = env.step(action)
                totals[is_best] += reward / config.evaluation.episodes
    return totals[0], totals[1]


def measure(folder: Path) -> dict[str, Any]:
    """One row of the table."""
    weights = read_weights(folder)
    agent = weights.config.agent.build(weights.spec)
    assert isinstance(agent, CoRe)
    state = jax.device_put(weights.restore(agent, lambda state: state))
    episodes, dots, blobs = random_episodes(weights.spec)
    viewed = agent.perception.viewed(episodes, None)
    filtered = jax.jit(agent.states)
    states = np.asarray(filtered(state.params, viewed, jax.random.key(0)), float)
    # With another episode's frames, what is left of the dot comes from adding up actions.
    frames = jax.tree.map(lambda x: np.roll(x, 1, 0), viewed.observation)
    blind = filtered(state.params, viewed._replace(observation=frames), jax.random.key(0))
    pixels = episodes.observation["image"][:, :, ::3, ::3].reshape(*dots.shape[:2], -1)
    (low, high), score = reference_returns(weights.config), final_return(folder)
    has_contrastive = agent.config.loss.contrastive > 0
    values = {
        "return": score,
        "score": (score - low) / (high - low),
        "dot_r2": explained(states, dots),
        "blobs_r2": explained(states, blobs),
        "dot_r2_wrong_frames": explained(np.asarray(blind, float), dots),
        "blobs_r2_from_pixels": explained(pixels.astype(float), blobs),
        "info_nce": contrastive(agent, state, episodes, False) if has_contrastive else None,
        "shuffled": contrastive(agent, state, episodes, True) if has_contrastive else None,
    }
    return {name: None if x is None else round(float(x), 3) for name, x in values.items()}


def main() -> None:
    """Trains the named arms, or all three, and writes each one's curves and table."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("arms", nargs="*", metavar="ARM", help=", ".join(ARMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    if unknown := set(options.arms) - set(ARMS):
        parser.error(f"unknown arm {min(unknown)}; choose from {', '.join(ARMS)}")
    for arm in options.arms or ARMS:
        folders, table = {x: options.runs / f"{arm}-dot-seed{x}" for x in options.seeds}, []
        for seed, folder in folders.items():
            jaxwm.train(jaxwm.load_config(f"{arm}:cpu", {"seed": seed}), folder)
            table.append({"seed": seed, **measure(folder)})
            print(arm, table[-1], flush=True)
        write_curves(f"{arm}-dot", folders)
        write_table(f"{arm}-dot-probes", table[0], [row.values() for row in table])


if __name__ == "__main__":
    main()
