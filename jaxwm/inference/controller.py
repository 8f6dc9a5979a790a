"""A world model and a cost as a policy: model predictive control, in one compiled call."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm import files
from jaxwm.agents.base import Arrays
from jaxwm.aliases import PyTree
from jaxwm.backend.platforms import jit
from jaxwm.data import stored
from jaxwm.data.rows import blank, layout
from jaxwm.errors import UserError, unknown
from jaxwm.inference import export_files, planner, units
from jaxwm.inference.actor import decision_keys
from jaxwm.inference.planner import Problem, Search, Situation, Tried
from jaxwm.inference.rollouts import Rollouts, require_predictor, restored
from jaxwm.planning import cem
from jaxwm.runs import run_folder
from jaxwm.runs.run_folder import CONTROLLER
from jaxwm.runs.weights import Weights

log = logging.getLogger(__name__)

_COST_FILE = "cost.jaxexport"
# The share of the elites that compete again, led by the last decision's plan.
_KEPT_SHARE = 0.3
_NOISE_COLOUR = 1.0

# From the shapes of tried candidates and a setpoint, to a pytree that scores such candidates.
MakeJudge = Callable[[Tried, PyTree], PyTree]


class ControllerState(NamedTuple):
    """What a controller remembers within one episode."""

    #: Whether the last plan keeps the constraint. If not, it is the one that breaks it least.
    is_feasible: bool
    #: The last plan, [horizon, ...], whose first action was returned.
    plan: Any
    #: The setpoint, which holds until another is given.
    setpoint: np.ndarray | None
    seed: int
    decisions: int
    memory: PyTree


class Memory(NamedTuple):
    """What one decision leaves for the next, in the model's own units."""

    latent: PyTree
    action: jax.Array  # [1, A], with the disturbances.
    plan: jax.Array  # [H, U].


class Purpose(NamedTuple):
    """What a controller minimises."""

    make_judge: MakeJudge
    has_cost: bool
    has_constraint: bool
    takes_setpoint: bool


class Controller:
    """Plans at every step, from its last plan. Make one with `Model.controller`."""

    def __init__(
        self,
        source: Weights,
        rollouts: Rollouts,
        weights: PyTree,
        problem: Problem,
        purpose: Purpose,
        setpoint: Any,
    ) -> None:
        if rollouts.spec.mask:
            raise UserError("a controller takes no masks; use plan(action_mask=)")
        search = Search.create(rollouts, problem, purpose.has_cost, purpose.has_constraint)
        kept = max(int(_KEPT_SHARE * search.config.elites), 1)
        manner = {"kept_elites": kept, "warm_start": True, "noise_colour": _NOISE_COLOUR}
        self._search = search._replace(config=dataclasses.replace(search.config, **manner))  # type: ignore[arg-type]
        self._source, self._spec, self._weights = source, rollouts.spec, weights
        self._problem, self._purpose = problem, purpose
        self._setpoint = self._read_setpoint(setpoint, None)
        self._decide = jit(
            functools.partial(self._decided, self._search), source.config.quick_compile
        )

        observation = self._spec.inputs_in(blank(layout(self._spec), 1).observation)
        latent = jax.eval_shape(rollouts.observed, weights, observation, None, None, None)
        rollouts.require_room(problem.candidates, problem.horizon, latent, search.decodes)
        plan = np.zeros((problem.horizon, search.controls.size), np.float32)
        memory = Memory(latent, np.zeros((1, self._spec.action.size), np.float32), plan)  # type: ignore[arg-type]
        self._blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), memory)
        self._blank_forecast = (
            np.zeros((problem.horizon, count), np.float32)
            if (count := self._spec.disturbances)
            else None
        )
        situation = Situation(weights, latent, None, self._blank_forecast, None)
        try_out = functools.partial(search.tried_out, is_rewarded=False)
        candidates = jax.ShapeDtypeStruct((problem.candidates, *plan.shape), np.float32)
        self._like = jax.eval_shape(try_out, situation, candidates)
        if self._setpoint is not None or not purpose.takes_setpoint:
            # Compiling now keeps it out of the first decision, for which a machine may be waiting.
            self._act_on(observation, self.initial_state(), self._blank_forecast)
        #: The simulator steps for which each action should be held.
        self.action_repeat = source.config.env.action_repeat

    def initial_state(self, seed: int = 0) -> ControllerState:
        """The state for a new episode. The same seed and observations give the same actions."""
        planner.require_whole("seed", seed, 0, 2**32 - 1)
        return ControllerState(True, None, self._setpoint, seed, 0, self._blank)

    def act(
        self,
        observation: Any,
        state: ControllerState,
        *,
        setpoint: Any = None,
        disturbances: Any = None,
        taken: Any = None,
    ) -> tuple[Any, ControllerState]:
        """The action for an observation, and the next state.

        Args:
            observation: as the environment gives it, or a log's outputs.
            state: from `initial_state`, or from the last call.
            setpoint: a new third argument for the cost.
            disturbances: their present values, [W], or a forecast from now on, [T, W].
            taken: the action that led to this observation, if it was not the controller's own.
        """
        if not isinstance(state, ControllerState):
            raise UserError(f"expected a state from `initial_state`, got {type(state).__name__}")
        state = state._replace(setpoint=self._read_setpoint(setpoint, state.setpoint))
        if state.setpoint is None and self._purpose.takes_setpoint:
            raise UserError("the cost takes a setpoint, so give setpoint= here or to `controller`")
        if taken is not None:
            action = np.array(state.memory.action)
            own = units.read_controls(self._spec, taken, ())
            action[0, : len(own)] = own
            state = state._replace(memory=state.memory._replace(action=jnp.asarray(action)))
        if self._source.config.env.distraction.paired:
            observation = units.with_clean_image(observation)
        forecast = units.read_forecast(self._spec, disturbances, self._problem.horizon)
        after = self._act_on(
            units.read_observations(self._spec, observation, None), state, forecast
        )
        if state.is_feasible and not after.is_feasible:
            log.warning("No plan keeps the constraint, so the controller breaks it least.")
        return self._search.controls.decode(np.asarray(after.memory.plan)[0]), after

    def export(
        self, out: str | os.PathLike[str], format: Literal["jaxwm", "stablehlo"] = "jaxwm"
    ) -> None:
        """Writes a new folder for `load_policy`, or for a runtime that reads StableHLO.

        Any value that the cost reads, other than its setpoint, is stored as it is now.
        """
        if format not in ("jaxwm", "stablehlo"):
            raise unknown("format", format, ("jaxwm", "stablehlo"))
        if self._setpoint is None and self._purpose.takes_setpoint:
            raise UserError("to export it, give `controller` a first setpoint=")
        export_files.require_new(folder := files.as_path(out))
        judge = self._purpose.make_judge(self._like, self._setpoint)
        (self._write_stablehlo if format == "stablehlo" else self._write)(judge, folder)

    def _act_on(
        self, observation: PyTree, state: ControllerState, forecast: PyTree
    ) -> ControllerState:
        judge = self._purpose.make_judge(self._like, state.setpoint)
        counters = np.array([state.seed, state.decisions], np.uint32)
        given = observation, forecast, state.setpoint
        memory, score = self._decide(self._weights, judge, state.memory, counters, *given)
        if not (score := float(score)) > -np.inf:
            raise UserError("found no plan: every candidate's cost was infinite or NaN")
        plan = self._search.controls.decode(np.asarray(memory.plan))
        return ControllerState(
            planner.is_feasible(score),
            plan,
            state.setpoint,
            state.seed,
            state.decisions + 1,
            memory,
        )

    def _decided(
        self,
        search: Search,
        weights: PyTree,
        judge: Callable[[Tried, PyTree], jax.Array],
        memory: Memory,
        counters: jax.Array,
        observation: Arrays,
        forecast: PyTree,
        setpoint: PyTree,
    ) -> tuple[Memory, jax.Array]:
        observed = functools.partial(search.rollouts.observed, weights, observation)
        first = observed(None, None, None), jnp.zeros_like(memory.plan)
        later = observed(memory.latent, memory.action, None), memory.plan
        latent, previous = jax.tree.map(
            functools.partial(jnp.where, counters[1] == 0), first, later
        )
        situation = Situation(weights, latent, None, forecast, self._problem.caution or None)

        def objective(sequences: jax.Array, _: jax.Array) -> jax.Array:
            return judge(
                search.tried_out(situation, sequences, not self._purpose.has_cost), setpoint
            )

        key = decision_keys(counters[None])[0]
        plan, score = cem.scored_plan(objective, search.space, previous, key, search.config)
        # Without a constraint, even the worst cost is feasible.
        score = score if self._purpose.has_constraint else jnp.where(score > -jnp.inf, 0, score)
        return Memory(latent, search.whole_actions(plan, forecast)[:1], plan), score

    def _read_setpoint(self, setpoint: Any, earlier: np.ndarray | None) -> np.ndarray | None:
        if setpoint is None:
            return earlier
        if not self._purpose.takes_setpoint:
            raise UserError("to take a setpoint, the cost needs it as a third argument")
        value = units.finite_array("the setpoint", setpoint).astype(np.float32)
        if earlier is not None and value.shape != earlier.shape:
            raise UserError(f"the setpoint had shape {earlier.shape}, and now has {value.shape}")
        return value

    def _write(self, judge: Callable, out: Path) -> None:
        shapes, structure = jax.tree.flatten((self._like, self._setpoint))
        flat = jax.jit(lambda *leaves: judge(*jax.tree.unflatten(structure, leaves)))
        with _without_source_paths():
            exported = jax.export.export(flat, platforms=("cpu", "cuda", "tpu"))(*shapes)
        cost = bytes(exported.serialize())
        limits = self._problem.limits and (self._search.controls.low, self._search.controls.high)
        section = {
            "problem": dataclasses.asdict(dataclasses.replace(self._problem, limits=limits)),
            "purpose": self._purpose[1:],
            "setpoint": None if self._setpoint is None else self._setpoint.tolist(),
            "cost": hashlib.sha256(cost).hexdigest(),
        }
        predictor = self._search.rollouts.predictor
        arrays = export_files.named(self._source.build_agent(), predictor.weights, self._weights)
        export_files.write_folder(
            self._source, arrays, out, {CONTROLLER: section}, {_COST_FILE: cost}
        )

    def _write_stablehlo(self, judge: Callable, out: Path) -> None:
        source, spec = export_files.portable(self._source), self._spec
        predictor = require_predictor(source.build_agent(), source)
        search = self._search._replace(rollouts=Rollouts(predictor, spec, source.path))
        weights = jax.device_get(self._weights)
        further = {"disturbances": self._blank_forecast, "setpoint": self._setpoint}

        def decide(
            memory: Memory, observation: Arrays, counters: jax.Array, given: Arrays
        ) -> tuple:
            forecast = given.get("disturbances")
            forecast = None if forecast is None else units.scaled_disturbances(spec, forecast)
            own = jax.tree.map(jnp.asarray, weights), judge, memory, counters[0], observation
            memory, score = self._decided(search, *own, forecast, given.get("setpoint"))
            is_feasible = planner.is_feasible(score).astype(jnp.int32)
            return (
                search.controls.for_environment(memory.plan[0]),
                memory,
                {"is_feasible": is_feasible},
            )

        given = {name: x for name, x in further.items() if x is not None}
        export_files.write_stablehlo(source, decide, self._blank, out, given)


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """JAX would note in an export which of the user's files each operation came from."""
    option = "jax_traceback_in_locations_limit"
    usual = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, usual)


def purpose_of(cost: Callable | None, constraint: Callable | None, margin: float | None) -> Purpose:
    """That of a user's functions, which are traced anew for each decision."""
    planner.require_functions(cost, constraint)
    make = functools.partial(planner.judge_of, cost, constraint, margin)
    takes_setpoint = planner.takes_setpoint(cost) or planner.takes_setpoint(constraint)
    return Purpose(make, cost is not None, constraint is not None, takes_setpoint)


def load_controller(weights: Weights) -> Controller:
    """The controller in an export."""
    if not weights.is_trusted:
        run_folder.refuse_untrusted(weights.path, [_COST_FILE])
    section = weights.description[CONTROLLER]
    with stored.reading(path := weights.path / _COST_FILE):
        if hashlib.sha256(content := path.read_bytes()).hexdigest() != section["cost"]:
            raise UserError(f"{path} is not the cost that was exported")
        cost = jax.export.deserialize(bytearray(content))
        problem = Problem(**section["problem"])
    judge = jax.tree_util.Partial(lambda *given: cost.call(*jax.tree.leaves(given)))
    rollouts, own = restored(weights)
    purpose = Purpose(lambda *_: judge, *section["purpose"])
    return Controller(weights, rollouts, jax.device_put(own), problem, purpose, section["setpoint"])
