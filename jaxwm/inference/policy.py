"""A trained policy on its own, with no simulator or replay."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import EMBEDDING
from jaxwm.aliases import PyTree
from jaxwm.backend.platforms import jit
from jaxwm.data.fitting import read_context
from jaxwm.envs.spec import Observation, as_goal
from jaxwm.errors import UserError
from jaxwm.inference import units
from jaxwm.inference.actor import Actor, require_finite
from jaxwm.inference.controller import load_controller
from jaxwm.runs.run_folder import CONTROLLER
from jaxwm.runs.weights import Weights, read_weights

_SEEDS = 2**32


class PolicyState(NamedTuple):
    """What a policy remembers within one episode, or in a batch within each of N."""

    seed: Any  # A number, or [N].
    decisions: Any
    carry: PyTree
    embedding: np.ndarray | None = None
    goal: Observation | None = None


class Policy:
    """A trained policy, which acts in the environment's own observation and action units."""

    def __init__(self, weights: Weights) -> None:
        config = weights.config
        agent = weights.build_agent()
        self._spec = weights.spec
        self._actor = Actor(agent, config.quick_compile)
        self._weights = weights.policy(agent)
        self._is_paired = config.env.distraction.paired
        self._takes_goals = config.agent.takes_goals
        self._embed = jit(agent.embed, config.quick_compile) if config.agent.adapts else None
        #: The simulator steps for which each action should be held.
        self.action_repeat = config.env.action_repeat

    def initial_state(
        self, seed: int | Sequence[int] = 0, context: Iterable[Sequence[Any]] | None = None
    ) -> PolicyState:
        """The state for a new episode. The same seed and observations give the same actions.

        With N seeds, it is the state of a batch of N episodes.

        A meta-RL policy infers its task from the `context`: steps in the environment's own units,
        each (observation, action, reward, next observation, terminated). Without one it explores.
        """
        seeds = np.array(seed)
        if seeds.ndim > 1 or not seeds.size or not ((seeds >= 0) & (seeds < _SEEDS)).all():
            raise UserError(f"seed must be from 0 to 2**32 - 1, or a list of such, not {seed}")
        own, decisions = (seeds, np.zeros_like(seeds)) if seeds.ndim else (seed, 0)
        state = PolicyState(own, decisions, self._actor.initial_carry(seeds.size))
        if context is None:
            return state
        if not self._embed:
            raise UserError("this policy has learned one task, and takes no context")
        steps = read_context(context, self._spec)
        # Lengths are rounded up to a power of two, so that few have to be compiled.
        batch = steps.padded(1 << (len(steps.reward) - 1).bit_length()).map(lambda x: x[None])
        embedding = self._embed(self._weights, batch, jax.random.key(seeds.flat[0]))
        return state._replace(embedding=np.asarray(embedding)[0])

    def act(
        self,
        observation: Any,
        state: PolicyState,
        *,
        stochastic: bool = False,
        taken: Any = None,
        is_first: Sequence[bool] | None = None,
        action_mask: Any = None,
        goal: Any = None,
    ) -> tuple[Any, PolicyState]:
        """The action for an observation, and the next state. In a batch, both are [N, ...].

        Args:
            observation: as the environment gives it, or as a vector of environments does.
            state: from `initial_state`, or from the last call.
            stochastic: explores as in training.
            taken: the action that led to this observation, if it was not the policy's own.
            is_first: in a batch, [N], where a new episode starts. Its seed is N more than the last.
            action_mask: the actions that are allowed, if the environment gives them beside the
                observation, as in its `info`.
            goal: for LeWorldModel, the observation to reach. It holds until another is given.
        """
        count = len(state.seed) if np.ndim(state.seed) else None
        if is_first is not None:
            state = _restarted(state, np.asarray(is_first), count)
        carry = state.carry
        if taken is not None:
            layout = () if count is None else (count,)
            action = units.read_actions(self._spec.action, taken, layout).reshape(count or 1, -1)
            carry = self._actor.keep(self._actor.agent.with_action(carry, jnp.asarray(action)))
        if self._is_paired:
            observation = units.with_clean_image(observation)
        batch = units.read_observations(self._spec, observation, count)
        batch |= units.read_mask(self._spec, observation, action_mask, count)
        if goal is not None:
            if not self._takes_goals:
                raise UserError("this policy has learned its task, and takes no goal")
            state = state._replace(goal=as_goal(units.read_goal(self._spec, goal, count)))
        if self._takes_goals and not state.goal:
            raise UserError("this policy needs goal=, the observation that it is to reach")
        batch |= state.goal or {}
        if state.embedding is not None:
            batch[EMBEDDING] = np.tile(state.embedding, (count or 1, 1))
        counters = np.array([state.seed, state.decisions], np.uint32).reshape(2, -1).T
        actions, carry, _ = self._actor.act_on(self._weights, (carry, batch, counters), stochastic)
        require_finite(actions)
        state = state._replace(decisions=state.decisions + 1, carry=carry)
        return self._spec.action.decode(actions if count else actions[0]), state


def _restarted(state: PolicyState, is_first: np.ndarray, count: int | None) -> PolicyState:
    if count is None or is_first.shape != (count,) or is_first.dtype != bool:
        raise UserError(
            "is_first is for a batch, and needs one true or false for each of its seeds"
        )
    ends = is_first & (state.decisions > 0)
    return state._replace(
        seed=(state.seed + count * ends) % _SEEDS, decisions=state.decisions * ~ends
    )


def load_policy(
    path: str | os.PathLike[str], step: int | str | None = None, *, trust: bool = False
) -> Policy:
    """Loads a run folder or an export. `step` picks a checkpoint, by number or as "best".

    With `trust`, it imports the code that somebody else's folder names. The export of a
    `Controller` gives that controller.
    """
    weights = read_weights(path, step, trust)
    is_controller = CONTROLLER in weights.description
    return cast(Policy, load_controller(weights)) if is_controller else Policy(weights)
