"""Which runs are scaled, and that what comes out of them is in the user's units."""

import jax
import numpy as np
import pytest

import jaxwm
from jaxwm.inference import exporting
from jaxwm.runs.weights import read_weights
from tests import helpers
from tests.helpers import QUIET, make_spec, random_rows

pytestmark = pytest.mark.usefixtures("without_pages")
CART = QUIET | {"env.name": "tests.toys:Cart"}
DATA = {"dataset.path": "data"}


@pytest.mark.parametrize("preset", helpers.ACTING_PRESETS)
def test_only_a_published_preset_on_its_own_benchmark_is_not_scaled(preset):
    def is_scaled(variant, **changes):
        return jaxwm.load_config(preset + variant, DATA | changes).scaling.observations

    for variant in ("", ":paper", ":accelerator"):
        assert is_scaled(variant) is False
        assert is_scaled(variant, **{"env.name": "tests.toys:Cart"}) is True
        assert is_scaled(variant, **{"env.name": "gym/Pendulum-v1"}) is True
    assert is_scaled(":cpu") and is_scaled(":debug")


def test_an_agent_of_your_own_is_scaled_only_if_it_asks_and_can_be(tmp_path):
    assert not helpers.small().scaling.observations
    with pytest.raises(jaxwm.UserError, match="TrainState"):
        jaxwm.train(helpers.small(scaling__rewards=True), tmp_path)


@pytest.mark.parametrize("preset", ["dreamer", "tdmpc2"])
@pytest.mark.parametrize("discount", [0.9, 0.9999])
def test_no_return_of_the_rewards_seen_lies_beyond_the_bins(preset, discount):
    changes = {"agent.discount": discount, "env.action_repeat": 8}
    spec, config = make_spec(), jaxwm.load_config(f"{preset}:debug", changes)
    agent = config.build_agent(spec)
    rows = random_rows(spec, 3, 5, extras=agent.stored_extras)
    rows = rows._replace(reward=8000 * rows.reward, is_first=np.zeros((3, 5), bool))
    state, _ = jax.jit(agent.update)(agent.init(jax.random.key(0)), rows, jax.random.key(0))
    largest = np.abs(state.scales.apply_to_reward(rows.reward)).max()
    assert largest <= 8.001
    assert largest / (1 - discount) <= 1.001 * np.expm1(config.agent.model.bin_limit)


@pytest.fixture(scope="module")
def cart(tmp_path_factory):
    config = jaxwm.load_config("sac:debug", CART | {"report.page": False})
    return jaxwm.train(config, tmp_path_factory.mktemp("cart"))


def scales_at_the_start(tmp_path, changes):
    waiting = {"steps": 10, "schedule.random_steps": 20}
    run = jaxwm.train(jaxwm.load_config("sac:debug", CART | waiting | changes), tmp_path / "next")
    return {k: x for k, x in read_weights(run).arrays.items() if k.startswith("scales/")}


@pytest.mark.parametrize(("components", "has_rewards"), [((), True), (("actor",), False)])
def test_a_warm_start_brings_the_scales_that_its_weights_need(
    cart, tmp_path, components, has_rewards
):
    changes = {"warm_start.path": cart, "warm_start.components": components}
    scales, source = scales_at_the_start(tmp_path, changes), read_weights(cart).arrays
    assert scales["scales/vectors/place/origin"] == source["scales/vectors/place/origin"] > 94
    assert scales["scales/reward/unit"] == has_rewards * source["scales/reward/unit"]
    assert source["scales/reward/unit"] > 0


def test_a_warm_start_refuses_weights_that_were_scaled_otherwise(cart, tmp_path):
    exporting.export(cart, tmp_path / "export")
    start = {"warm_start.path": tmp_path / "export"}
    with pytest.raises(jaxwm.UserError, match=r"scaling\.observations is True there"):
        scales_at_the_start(tmp_path, start | {"scaling.observations": False})
    moved = jaxwm.load_config("sac:debug", CART | {"env.options.origin": 100})
    other = jaxwm.train(moved, tmp_path / "moved")
    with pytest.raises(jaxwm.UserError, match="scale the observation 'place' differently"):
        scales_at_the_start(tmp_path, start | {"warm_start.parts.critic": str(other)})
