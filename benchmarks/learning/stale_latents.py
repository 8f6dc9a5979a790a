"""Measures what it costs Dreamer that its stored latents are never refreshed.

    python -m benchmarks.learning.stale_latents gradients RUN [--batches 32]
    python -m benchmarks.learning.stale_latents returns RUN [--seed 0]

`gradients` filters the whole replay of RUN again with its last weights. The same batches, with the
same noise, then start from those latents and from others. Each change of the gradient is given as
a share of the variance that the gradient has from batch to batch.

`returns` trains `dreamer:cpu` unscaled into RUN, and filters its whole replay again every 250
updates.
"""

import argparse
import functools
import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxwm
from benchmarks.learning.curves import final_return
from jaxwm import machine
from jaxwm.agents.dreamer.agent import Dreamer
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.agents.schedule import Phase
from jaxwm.aliases import Array, Settings
from jaxwm.data import chunks, rows
from jaxwm.data.replay import Replay
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.runs.weights import read_weights
from jaxwm.training.loop import Loop

UNSCALED: Settings = {"scaling.observations": False, "scaling.rewards": False}
REFRESH_STEPS = 1000
PADDED_ROWS = 2048  # The replay is padded to a multiple, so that few lengths are compiled.
BATCH_SIZE = 16
LENGTHS = 16, 64  # Those of `dreamer:cpu`, and of the authors' code.


def stored_rows(folder: Path, agent: Dreamer, streams: int) -> rows.Rows:
    """The replay of a run's newest checkpoint, [streams, T, ...], cut to its shortest stream."""
    checkpoints = Checkpoints(folder)
    newest = checkpoints.all()[0]
    layout = rows.layout(agent.spec, agent.stored_extras)
    replay = Replay(layout, newest.manifest()["ring_size"] * streams, streams)
    chunks.load(checkpoints.replay_folder, newest.chunks(), replay)
    length = int((replay.written - replay.oldest).min())
    return replay.gather(replay.ending_at(np.arange(streams), replay.written - 1, length))


@functools.partial(jax.jit, static_argnums=0)
def refreshed(agent: Dreamer, state: TrainState, data: rows.Rows, seed: int) -> dict[str, Array]:
    """The extras that the present weights would have stored."""
    model, streams = agent.model, len(data.valid)
    embedding = model.encode(state.params, data.observation)
    noise = model.noise(jax.random.key(seed), *data.valid.shape)
    start = model.rssm.initial(streams)
    latents, _ = model.rssm.observe(
        state.params["rssm"], start, embedding, data.action, data.is_first, noise
    )
    one_hots = latents.state.reshape(*data.valid.shape, agent.config.model.variables, -1)
    # A row holds the latent in which its action was chosen, which is that of the row before.
    extras = {"belief": latents.belief, "classes": one_hots.argmax(-1)}
    return {
        name: jax.numpy.roll(x, 1, axis=1).astype(data.extras[name].dtype)
        for name, x in extras.items()
    }


def refresh(agent: Dreamer, state: TrainState, replay: Replay, seed: int) -> None:
    """Overwrites the latents of a replay that has not wrapped."""
    length = int(replay.written.min())
    indices = replay.ending_at(
        np.arange(len(replay.written)), 0 * replay.written + length - 1, length
    )
    data = replay.gather(indices).padded(length + -length % PADDED_ROWS, axis=1)
    data = data._replace(observation=agent.model.normalise(state.normalisers, data.observation))
    for name, values in refreshed(agent, state, data, seed).items():
        replay._arrays[f"extras/{name}"][indices.slots] = values[:, :length]


def refreshed_return(folder: Path, seed: int) -> float:
    """The final return of `dreamer:cpu`, had its latents been refreshed."""
    write_row = Loop._log

    def write_row_and_refresh(loop: Loop, phase: Phase) -> None:
        write_row(loop, phase)
        run = loop._run
        assert isinstance(run.agent, Dreamer)
        refresh(run.agent, run.learner.state, run.learner.sources.replay, run.step)

    config = jaxwm.load_config("dreamer:cpu", UNSCALED | {"seed": seed, "log_every": REFRESH_STEPS})
    with mock.patch.object(Loop, "_log", write_row_and_refresh):
        return final_return(jaxwm.train(config, folder))


def compare(
    agent: Dreamer, state: TrainState, data: rows.Rows, length: int, batches: int
) -> dict[str, dict[str, float]]:
    """For each kind of start, the mean loss and the change from the gradient of a refreshed one."""
    starts = {
        "refreshed": refreshed(agent, state, data, seed=0),
        "refreshed_again": refreshed(agent, state, data, seed=1),
        "stored": data.extras,
        "zeros": jax.tree.map(np.zeros_like, data.extras),
    }

    @jax.jit
    def loss_and_gradient(batch: rows.Rows, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise = agent.noise(key, BATCH_SIZE, length)
        (loss, _), grads = jax.value_and_grad(agent.loss, has_aux=True)(
            state.params, state, batch, noise
        )
        return loss, ravel_pytree(grads)[0]

    rng = np.random.default_rng(0)
    streams = rng.integers(len(data.valid), size=(batches, BATCH_SIZE, 1))
    times = rng.integers(1, data.valid.shape[1] - length, streams.shape) + np.arange(length)
    losses, gradients = {}, {}
    for name, extras in starts.items():
        drawn = data._replace(extras=extras).map(lambda x: np.asarray(x)[streams, times])
        keys = jax.random.split(jax.random.key(0), batches)
        losses[name], gradients[name] = jax.lax.map(lambda x: loss_and_gradient(*x), (drawn, keys))
    variance = gradients["refreshed"].var(0).sum()
    changes = {name: x - gradients["refreshed"] for name, x in gradients.items()}
    return {
        name: {
            "loss": round(float(losses[name].mean()), 3),
            "gradient_change": round(float((change**2).mean(0).sum() / variance), 4),
            "mean_gradient_change": round(float((change.mean(0) ** 2).sum() / variance), 4),
        }
        for name, change in changes.items()
    }


def main() -> None:
    """Prints one JSON object for each length of sequence, or one with the return."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("measure", choices=("gradients", "returns"))
    parser.add_argument("run", type=Path, help="a run of Dreamer from state")
    parser.add_argument("--batches", type=int, default=32, help="how many are compared")
    parser.add_argument("--seed", type=int, default=0, help="of the run that `returns` trains")
    options = parser.parse_args()
    if options.measure == "returns":
        machine.keep_freed_memory()
        print(json.dumps({"return": refreshed_return(options.run, options.seed)}))
        return
    weights = read_weights(options.run)
    agent = weights.config.override({"agent.precision": "float32"}).agent.build(weights.spec)
    if not (isinstance(agent, Dreamer) and agent.stored_extras) or weights.is_export:
        parser.error(f"{options.run} is no run of a Dreamer that stores its latents")
    state = weights.restore(agent, lambda state: state)
    data = stored_rows(options.run, agent, weights.config.env.count)
    scales = weights.restore(weights.build_agent(), lambda state: state.scales)
    observation = agent.model.normalise(state.normalisers, scales.apply(data.observation))
    data = data._replace(observation=observation, reward=scales.apply_to_reward(data.reward))
    for length in LENGTHS:
        print(json.dumps({"length": length} | compare(agent, state, data, length, options.batches)))


if __name__ == "__main__":
    main()
