"""Checks that your own agent keeps the promises on which the loop relies."""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from jaxwm.agents.schedule import UPDATE
from jaxwm.aliases import PyTree
from jaxwm.backend.platforms import jit
from jaxwm.data.rows import Rows
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import as_goal
from jaxwm.errors import UserError
from jaxwm.evaluation.evaluate import evaluate
from jaxwm.inference.actor import decide
from jaxwm.inference.exporting import export
from jaxwm.parallel.devices import Devices
from jaxwm.reporting.metrics import read_metrics
from jaxwm.runs import run_folder, weights
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.runs.config import Config
from jaxwm.training.doctor import shortened
from jaxwm.training.run import Run
from jaxwm.training.train import train
from jaxwm.training.updates import each_draw

__all__ = ["check_agent"]

# A longer run is cut down to a few rounds.
_SHORT_BUDGET = 2000
_ROUNDS = 3
_QUIET = {
    "report.page": False,
    "report.tensorboard": False,
    "report.wandb_project": None,
    "report.diagnose": False,
}


def check_agent(config: Config) -> None:
    """Trains briefly in a scratch folder, and raises `AssertionError` for a broken promise.

    - Updates are finite and change the state.
    - Rows that are not `valid` change nothing.
    - Each environment's action depends on its own inputs alone, and lies in [-1, 1].
    - A run that is stopped and resumed equals the unbroken one.
    - An export scores as the run did.

    The environment must repeat itself under a seed. Small sizes make the check quick.
    """
    config = config.checked()
    if max(config.steps, config.updates) > _SHORT_BUDGET:
        config = shortened(config, _ROUNDS)
    config = config.preset(_QUIET | {"env.repeatable": True})
    with tempfile.TemporaryDirectory() as scratch:
        whole, resumed, exported = (Path(scratch) / x for x in ("whole", "resumed", "export"))
        rows = read_metrics(train(config, whole))
        if not rows[-1]["updates"]:
            raise UserError("this config makes no update in a short run; check a smaller one")
        skipped = max(row.get("faults/skipped_updates", 0) for row in rows)
        _require(not skipped, f"{skipped} updates were not finite")
        with Pool(config.env) as pool:
            own_dataset = str(whole / run_folder.DATASET) if config.dataset.collect else None
            run = Run(config, pool, Devices(), config.dataset.path or own_dataset)
            run.resume(Checkpoints(whole))
            _check_updates(run)
            _check_acting(run)

        halfway = rows[-1]["updates"] / 2
        train(config, resumed, lambda row: row["updates"] >= halfway)
        ours, theirs = (Checkpoints(x).all()[0].arrays() for x in (train(config, resumed), whole))
        name = _difference(ours, theirs, is_exact=Devices().is_cpu)
        _require(not name, f"a resumed run ends with another {name}: keep all state in pytrees")

        export(whole, exported)
        score = evaluate(exported, overrides={"env.name": config.env.name})["mean_return"]
        is_same = np.isclose(score, rows[-1]["eval/return"], rtol=1e-3)
        _require(is_same, f"the export scores {score}, and the run {rows[-1]['eval/return']}")


def _check_updates(run: Run) -> None:
    jobs = [job for phase in run.phases for job in phase.jobs if job.name == UPDATE]
    job, state = jobs[-1], jax.device_get(run.learner.state)
    rng = np.random.default_rng(0)
    batch = each_draw(lambda x: run.learner.sources.draw(x, [rng]).map(lambda x: x[0]), job.draws)
    update = jit(job.function, quick=True)

    def after(change: int) -> dict[str, np.ndarray]:
        def padded(_: object, rows: Rows) -> Rows:
            rows = rows.map(np.copy)
            rows.valid[-1] = False
            for x in (*rows.observation.values(), rows.reward):
                x[-1] += change
            return rows

        new, _ = update(state, each_draw(padded, job.draws, batch), jax.random.key(0))
        return weights.named_arrays(jax.device_get(new))

    plain = after(0)
    has_changed = _difference(plain, weights.named_arrays(state), is_exact=True)
    _require(bool(has_changed), "an update returns the state as it was")
    name = _difference(plain, after(100), is_exact=run.devices.is_cpu)
    _require(not name, f"rows that are not valid change {name}: mask every loss with batch.valid")


def _check_acting(run: Run) -> None:
    store = run.selection.rows if run.selection else run.replay
    rows = store.read(0, int(store.written[0]) - 2, int(store.written[0]))
    policy = run.agent.policy(jax.device_get(run.learner.state))
    counters = np.array([[1, 0], [2, 0]], np.uint32)
    goals = as_goal(rows.map(lambda x: x[::-1]).observation) if run.config.agent.takes_goals else {}
    inputs = jax.device_get(run.agent.initial_carry(2)), rows.observation | goals, counters
    act = jit(functools.partial(decide, run.agent, explore=True), quick=True)
    both = np.asarray(act(policy, inputs)[0])
    shape = 2, run.pool.spec.action.size
    _require(both.shape == shape, f"for 2 environments, actions are {both.shape} and not {shape}")
    _require((np.abs(both) <= 1).all(), f"actions must lie in [-1, 1], and these do not: {both}")
    alone = act(policy, jax.tree.map(lambda x: x[[1, 1]], inputs))[0]
    is_own = np.allclose(alone, both[1], atol=1e-4)
    _require(is_own, "an action depends on the other environments: use each one's own key")


def _difference(ours: Mapping[str, PyTree], theirs: Mapping[str, PyTree], is_exact: bool) -> str:
    """The name of an array in which they differ, or no name. A GPU need not repeat its rounding."""
    tolerance = 0 if is_exact else 1e-2
    is_close = functools.partial(np.allclose, rtol=tolerance, atol=tolerance, equal_nan=True)
    return next((x for x in ours if not is_close(ours[x], theirs[x])), "")


def _require(holds: bool | np.bool_, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)
