"""jaxwm's side of a speed comparison: a replay of noise, and the calls that training makes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

import jaxwm
from benchmarks.speed.timing import Call
from jaxwm.agents.base import Agent, phases
from jaxwm.agents.schedule import UPDATE
from jaxwm.data.draws import Sources
from jaxwm.data.replay import Replay
from jaxwm.data.rows import blank, layout
from jaxwm.envs.spaces import read_spec
from jaxwm.envs.spec import Spec
from jaxwm.inference.actor import Actor
from jaxwm.parallel.devices import Devices
from jaxwm.reporting.timing import Stopwatch
from jaxwm.training.learner import Learner

# A walker's.
STATE_SIZE, ACTIONS = 24, 6
ROWS = 20_000  # They overflow a CPU's cache.
# Calls of each kind in a turn. On a GPU, updates queue up behind one another, as in training.
CALLS = {"cpu": 1, "gpu": 20}

# For a rehearsal: every layer of PlaNet, at sizes that say nothing about speed.
TINY = {
    "schedule.batch_size": 2,
    "schedule.batch_length": 2,
    "agent.model.belief": 8,
    "agent.model.hidden": 8,
    "agent.model.head": (8,),
    "agent.model.coder.depth": 2,
    "agent.model.coder.embedding": 64,
    "agent.planner.horizon": 2,
    "agent.planner.iterations": 2,
    "agent.planner.candidates": 8,
    "agent.planner.elites": 2,
}
TINY_TDMPC2 = {
    "schedule.batch_size": 2,
    "agent.model.size": "small",
    "agent.planner.candidates": 64,
}

Work = dict[str, Call]


def random_replay(spec: Spec, rows: int, extras: Mapping[str, Any] | None = None) -> Replay:
    """One long episode of noise, which costs as much to learn from as anything else."""
    rng, replay = np.random.default_rng(0), Replay(layout(spec, extras), rows, 1)
    frames = {e.key: rng.integers(256, size=(rows, *e.shape), dtype=np.uint8) for e in spec.images}
    vectors = {e.key: rng.normal(size=(rows, *e.shape)) for e in spec.vectors}
    episode = blank(replay.layout, rows)._replace(
        observation=frames | vectors,
        action=rng.uniform(-1, 1, (rows, spec.action.size)),
        reward=rng.random(rows),
        is_first=np.arange(rows) == 0,
    )
    replay.extend(0, episode)
    return replay


def prepared(
    config: jaxwm.Config, spec: Spec, replay: Replay, devices: Devices
) -> tuple[Agent, Learner]:
    """The config's agent, and a learner with a fresh state."""
    agent = config.agent.build(spec)
    learner = Learner(agent, config, Sources(replay), devices)
    learner.initialise()
    return agent, learner


def updates(
    config: jaxwm.Config,
    spec: Spec,
    replay: Replay,
    devices: Devices,
    calls: int,
    job: str = UPDATE,
) -> Call:
    """Runs a job of the last phase `calls` times, drawing included, and waits for the result."""
    agent, learner = prepared(config, spec, replay, devices)
    phase = phases(agent, config.budget())[-1]
    chosen = {x.name: x for x in phase.jobs}[job]
    # A job that stops early would skip the rest of what is due, so it gets one call at a time.
    rounds = [1] * calls if chosen.stops_early else [calls]

    def call() -> None:
        for count in rounds:
            due = learner.counters.done.get(f"{phase.name}/{job}", 0) + count
            if not list(learner.catch_up(phase, chosen, due, Stopwatch())):
                raise RuntimeError(f"the replay is too small for a batch of {job}")
        learner.accumulator.fetch()
        if learner.counters.skipped:
            raise RuntimeError(f"{job} was not finite, so it did not do its usual work")

    return call


def spec_of(config: jaxwm.Config) -> Spec:
    """Frames of the config's size, or states."""
    side = config.env.image_size
    frames, states = Box(0, 255, (side, side, 3), np.uint8), Box(-1, 1, (STATE_SIZE,))
    observations = frames if config.env.renders_observations else states
    return read_spec(observations, Box(-1, 1, (ACTIONS,)), None)


def jaxwm_work(config: jaxwm.Config, replay: Replay, devices: Devices, calls: int) -> Work:
    """The calls that training makes, drawing from the replay included."""
    agent, learner = prepared(config, spec_of(config), replay, devices)
    actor, policy = Actor(agent, devices=devices), devices.for_acting(agent.policy(learner.state))
    carry = actor.initial_carry(1)
    observation = {key: x[0] for key, x in replay.read(0, 0, 1).observation.items()}

    def plan() -> None:
        for _ in range(calls):
            actor.act(policy, carry, [observation], [0], [1], explore=False)

    return {"update": updates(config, spec_of(config), replay, devices, calls), "plan": plan}
