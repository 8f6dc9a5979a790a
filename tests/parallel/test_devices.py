"""What is compiled for several devices."""

import os
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxwm
from benchmarks.speed import hlo, scaling
from jaxwm.agents.base import phases
from jaxwm.data import rows
from jaxwm.data.draws import Sources
from jaxwm.data.replay import Replay
from jaxwm.envs.spaces import read_spec
from jaxwm.inference.actor import Actor
from jaxwm.parallel.devices import Devices
from jaxwm.training.learner import Learner
from tests.helpers import ACTING_PRESETS, make_spec, random_rows, some_devices

PIXELS = {"env.observation": "pixels", "agent.inputs.convolution": "native"}


def with_32_devices(function, *arguments):
    code = f"from tests.parallel.test_devices import {function.__name__} as f; f(*{arguments})"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"JAX_NUM_CPU_DEVICES": "32"}, check=True
    )


def collectives(program):
    return [x for x, _ in hlo.executed(program.as_text()) if x.operation in hlo.COLLECTIVES]


def inspect_updates():
    planet = jaxwm.load_config("planet", {"agent.model.coder.convolution": "native"})
    sac = jaxwm.load_config("sac", PIXELS)
    for config, side, share in ((planet, 64, 7 / 50), (sac, 100, 1 / 8)):
        spec = make_spec((side, side, 3), 6)
        one, eight = (scaling.compiled_update(config, spec, count) for count in (1, 8))
        assert {x.operation for x in collectives(eight)} == {"all-reduce"}
        state = jax.eval_shape(config.agent.build(spec).init, jax.random.key(0))
        largest = max(leaf.size for leaf in jax.tree.leaves(state))
        summed = [np.prod(shape) for x in collectives(eight) for _, shape in x.results]
        assert max(summed) <= largest, "only gradients and scalars are summed"
        flops = [program.cost_analysis()["flops"] for program in (one, eight)]
        assert flops[1] / flops[0] == pytest.approx(share, rel=0.1)


@pytest.mark.slow
@pytest.mark.full
def test_an_update_on_eight_devices_divides_its_work_and_never_gathers_images():
    with_32_devices(inspect_updates)


def lower_published_configs(count):
    for name in ACTING_PRESETS:
        config = jaxwm.load_config(name, {} if name == "planet" else {"dataset.collect": "random"})
        config = jaxwm.load_config(name) if name == "ppo" else config
        side = config.env.image_size
        spec = make_spec((side, side, 3) if config.env.renders_observations else (17,), 6)
        if name == "dqn":
            spec = read_spec(spaces.Box(0, 4, (2,)), spaces.Discrete(5), None)
        agent = config.agent.build(spec)
        layout = rows.layout(spec, {rows.TASK: ()} if config.agent.adapts else agent.stored_extras)
        state = jax.eval_shape(agent.init, jax.random.key(0))
        sources = Sources(Replay(layout, 1, 1))
        sources.store = lambda _, replay=sources.replay: replay
        learner = Learner(agent, config, sources, Devices(some_devices(count)))
        for phase in phases(agent, config.budget(999, 101, 20, 200)):
            for job in phase.jobs:
                lowered = learner.lower(phase, job, state)
                assert f"mhlo.num_partitions = {count}" in lowered.as_text()


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("count", [4, 8, 32])
def test_every_published_config_lowers_for_many_devices(count):
    with_32_devices(lower_published_configs, count)


@pytest.mark.parametrize("envs", [4, 1], ids=["by environment", "by candidate"])
def test_acting_is_divided_among_devices_and_decides_the_same(envs):
    config = jaxwm.load_config("planet:debug", {"agent.planner.candidates": 202})
    agent = config.agent.build(spec := make_spec())
    policy = jax.device_get(agent.policy(jax.jit(agent.init)(jax.random.key(0))))
    counters = np.array([(seed, 0) for seed in range(envs)], np.uint32)
    inputs = (
        jax.device_get(agent.initial_carry(envs)),
        random_rows(spec, envs).observation,
        counters,
    )
    results, largest_product = [], []
    for count in (1, 4):
        devices = Devices(some_devices(count))
        arguments = devices.for_acting(devices.replicate(policy)), inputs
        program = Actor(agent, devices=devices).programs[True].lower(*arguments).compile()
        results.append(jax.device_get(program(*arguments)))
        products = [x for x, _ in hlo.executed(program.as_text()) if x.operation == "dot"]
        largest_product.append(max(x.bytes for x in products))
    chex.assert_trees_all_close(*results, rtol=1e-4, atol=1e-5)
    assert largest_product[1] / largest_product[0] == pytest.approx(0.25, abs=0.01)
