"""`jaxwm export`: a small folder of what acts or predicts, or one StableHLO function."""

import dataclasses
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays
from jaxwm.aliases import PyTree, Settings
from jaxwm.envs.spec import as_goal
from jaxwm.errors import UserError
from jaxwm.inference import export_files
from jaxwm.inference.actor import decide
from jaxwm.inference.controller import load_controller
from jaxwm.inference.rollouts import require_predictor
from jaxwm.runs.run_folder import CONTROLLER
from jaxwm.runs.weights import Weights, read_weights
from jaxwm.settings import key_matches


def export(
    run: Path,
    out: Path,
    step: int | str | None = None,
    overrides: Settings | None = None,
    with_model: bool = False,
    kind: Literal["jaxwm", "stablehlo"] = "jaxwm",
    trust: bool = False,
) -> tuple[str, int]:
    """Writes a new folder, and returns what it holds and the step of its weights.

    `overrides` change how the export acts, such as the size of its planner.
    """
    export_files.require_new(out)
    if with_model and kind != "jaxwm":
        raise UserError(f"--format {kind} writes a policy alone, so it does not go with --model")
    weights = read_weights(run, step, trust)
    if CONTROLLER in weights.description:
        if overrides:
            raise UserError(f"{run} is a controller, whose settings cannot be changed")
        load_controller(weights).export(out, kind)
        return "controller", weights.step
    if overrides:
        weights = _acting_with(weights, overrides)
    if kind == "stablehlo":
        _write_stablehlo(weights, out)
        return "policy", weights.step
    agent = weights.build_agent()
    parts = {} if weights.lacks_policy else {"policy": agent.policy}
    if with_model or not parts:
        parts["model"] = require_predictor(agent, weights).weights

    def select(state: PyTree) -> list[PyTree]:
        return [part(state) for part in parts.values()]

    arrays = export_files.named(agent, select, weights.restore(agent, select))
    export_files.write_folder(weights, arrays, out)
    return " and the ".join(parts), weights.step


def _acting_with(weights: Weights, overrides: Settings) -> Weights:
    config = weights.config.override(overrides)
    for key in overrides:
        if not key_matches(key, config.agent.acting_keys):
            raise UserError(f"{key} cannot be changed in an export")
    config = config.checked()
    config.require_effective(weights.spec)
    return dataclasses.replace(weights, config=config)


def _write_stablehlo(weights: Weights, out: Path) -> None:
    if weights.config.agent.adapts:
        raise UserError("a meta-RL policy needs a context, which --format stablehlo cannot take")
    agent = export_files.portable(weights).build_agent()
    policy = jax.device_get(weights.policy(agent))
    goals = {f"goal/{x.key}": x for x in weights.spec.entries if weights.config.agent.takes_goals}

    def act(carry: PyTree, observation: Arrays, counters: jax.Array, given: Arrays) -> tuple:
        goal = {entry.key: entry.for_agent(given[name])[None] for name, entry in goals.items()}
        inputs = carry, observation | as_goal(goal), counters
        action, carry, _ = decide(agent, jax.tree.map(jnp.asarray, policy), inputs, explore=False)
        return weights.spec.action.for_environment(action[0]), carry, {}

    carry = jax.eval_shape(lambda: agent.initial_carry(1))
    further = {name: export_files.given_as(entry) for name, entry in goals.items()}
    export_files.write_stablehlo(weights, act, carry, out, further)
