"""An agent that collects in two phases, with a fit between them."""

import dataclasses

import jax.numpy as jnp
import pytest

import jaxwm
from jaxwm.agents.schedule import Job, Phase
from jaxwm.runs.checkpoints import Checkpoints
from tests.helpers import assert_same_run, small, stopping_at

pytestmark = pytest.mark.usefixtures("without_pages")


class Counting(jaxwm.Agent):
    """Counts the calls of each phase's job."""

    def init(self, key):
        return dict.fromkeys(("explore", "fit", "exploit"), jnp.zeros(()))

    def act(self, policy, carry, observation, key, explore):
        return jnp.tile(jnp.array([1.0, 0]), (len(key), 1)), carry, {}

    def phases(self, budget):
        def counting(name, every):
            return [Job("update", lambda x, *_: (x | {name: x[name] + 1}, {}), {}, every)]

        first = budget.steps // 4
        return [
            Phase("explore", counting("explore", 7), first, collects=True),
            Phase("fit", counting("fit", 1), 3, evaluates=False),
            Phase("exploit", counting("exploit", 20), budget.steps - first, collects=True),
        ]


@dataclasses.dataclass(frozen=True)
class CountingConfig(jaxwm.AgentConfig):
    def build(self, spec):
        return Counting()


def configure(**changes):
    return dataclasses.replace(small(report__tensorboard=False, **changes), agent=CountingConfig())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return jaxwm.train(configure(report__page=False), tmp_path_factory.mktemp("unbroken"))


def test_each_collecting_phase_counts_its_own_steps(unbroken):
    newest = Checkpoints(unbroken).all()[0]
    calls = [newest.arrays()[f"state/{name}"] for name in ("explore", "fit", "exploit")]
    assert newest.step == 120 and calls == [30 // 7, 3, 90 // 20]


def test_a_run_resumes_in_any_of_them(unbroken, tmp_path):
    stops = []
    while True:
        try:
            with stopping_at(23):
                jaxwm.train(configure(), tmp_path)
            break
        except jaxwm.Interrupted:
            stops.append(Checkpoints(tmp_path).all()[0].step)
    assert min(stops) < 30 and any(30 < step < 120 for step in stops)
    assert_same_run(unbroken, tmp_path)


def test_a_phase_that_the_run_has_left_cannot_grow(tmp_path):
    jaxwm.train(configure(), tmp_path)
    with pytest.raises(jaxwm.UserError, match="moved on from its explore phase"):
        jaxwm.train(configure(steps=200), tmp_path)
