"""A world model's steps as pure functions of whole sequences, for all that use or score it."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxwm import machine
from jaxwm.agents.base import Agent, Arrays, Outcome, Predictor
from jaxwm.aliases import PyTree
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.inference import units
from jaxwm.runs.weights import Weights

# An action's entry with its noise, and the reward and the ending that follow it.
_BYTES_PER_ACTION = 24
# A scan's results are transposed and fetched, and a step holds its networks' activations.
_STEP_COPIES = 3
_STATE_COPIES = 16
_UNCHECKED_BYTES = 64 * 2**20
# More states than this, and any frames, are decoded a step at a time, which bounds the memory.
_DECODED_AT_ONCE = 8192


class Rollouts:
    """A predictor with its spec. A `seed` is a uint32, or None for the likeliest values."""

    def __init__(self, predictor: Predictor, spec: Spec, name: object) -> None:
        self.predictor = predictor
        self.spec = spec
        self._name = name

    @property
    def lacks_rewards(self) -> str | None:
        """Why its rewards mean nothing, if they do not."""
        of_data = (
            None
            if self.spec.has_rewards
            else "its dataset had none, so give `plan` a cost or a goal"
        )
        return self.predictor.lacks_rewards or of_data

    def observed(
        self, weights: PyTree, observation: Arrays, latent: PyTree, action: PyTree, seed: PyTree
    ) -> PyTree:
        """The latents, [N, ...], at an observation. At the first, the next two are None."""
        return self.predictor.observe(weights, observation, latent, action, key_of(seed))

    def rolled_out(
        self,
        weights: PyTree,
        start: PyTree,
        actions: jax.Array,
        seed: PyTree,
        then: jax.Array | None = None,
    ) -> tuple[Outcome, PyTree]:
        """The steps, [N, T, ...], of `actions`, [N, T, A], and the last latent.

        `then`, [N, A], is the action that will follow. By default the last one is held.
        """
        predictor = self.predictor
        start, by_step = self._by_step(start, actions)

        def step(latent: PyTree, inputs: PyTree) -> tuple[PyTree, Outcome]:
            action, following, key = inputs
            outcome = predictor.step(weights, latent, action, key)
            latent = predictor.before(outcome.latent, following)
            return latent, outcome._replace(latent=None if predictor.lacks_observations else latent)

        keys = None if seed is None else jax.random.split(key_of(seed), len(by_step))
        following = jnp.concatenate([by_step[1:], by_step[-1:] if then is None else then[None]])
        last, steps = jax.lax.scan(step, start, (by_step, following, keys))
        return jax.tree.map(lambda x: x.swapaxes(0, 1).repeat(predictor.block, 1), steps), last

    def measured(
        self,
        weights: PyTree,
        start: PyTree,
        actions: jax.Array,
        measure: Callable[[PyTree], PyTree],
    ) -> PyTree:
        """`measure` of the likeliest latents after each of the model's own steps, [S, N, ...]."""

        def step(latent: PyTree, action: jax.Array) -> tuple[PyTree, PyTree]:
            latent = self.predictor.step(weights, latent, action, None).latent
            return latent, measure(latent)

        return jax.lax.scan(step, *self._by_step(start, actions))[1]

    def _by_step(self, start: PyTree, actions: jax.Array) -> tuple[PyTree, jax.Array]:
        """A start for each of `actions`, [N, T, A], and those in blocks, [S, N, block * A]."""
        (count, length, _), block = actions.shape, self.predictor.block
        if length % block:
            self.refuse(f"takes actions in blocks of {block}", f"{length} is no multiple of that")
        start = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape[1:])), start)
        return start, actions.reshape(count, length // block, -1).swapaxes(0, 1)

    def decoded(self, weights: PyTree, latents: PyTree, widths: bool = False) -> Arrays:
        """The observations of `latents`, both [N, T, ...], or the half `widths` around them."""
        function = self.predictor.half_widths if widths else self.predictor.decode
        each = functools.partial(function, weights)
        leading = jax.tree.leaves(latents)[0].shape[:2]
        if self.spec.images or math.prod(leading) > _DECODED_AT_ONCE:
            by_step = jax.lax.map(each, jax.tree.map(lambda x: x.swapaxes(0, 1), latents))
            return {key: x.swapaxes(0, 1) for key, x in by_step.items()}
        flat = each(jax.tree.map(lambda x: x.reshape(math.prod(leading), *x.shape[2:]), latents))
        return {key: x.reshape(*leading, *x.shape[1:]) for key, x in flat.items()}

    def shown(self, weights: PyTree, latents: PyTree, widths: bool = False) -> PyTree:
        """`decoded`, in the environment's own form."""
        return units.own_observations(self.spec, self.decoded(weights, latents, widths))

    def require_room(self, count: int, length: int, latent: PyTree, decodes: bool = False) -> None:
        """Refuses `count` rollouts of `length` steps that would not fit in memory."""
        state = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(latent))
        step = _BYTES_PER_ACTION * self.spec.action.size
        step += 0 if self.predictor.lacks_observations else state
        step += decodes * sum(4 * math.prod(entry.shape) for entry in self.spec.entries)
        size = count * (_STEP_COPIES * length * step + _STATE_COPIES * state)
        if size > _UNCHECKED_BYTES:
            limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
            advice = "use fewer sequences or candidates, or shorter ones"
            machine.require_room(size, f"{count * length:,} imagined steps need", advice, limit)

    def require_observations(self) -> None:
        """Refuses a model with no decoder."""
        self.refuse("predicts no observations", self.predictor.lacks_observations)

    def require_rewards(self) -> None:
        """Refuses a model whose rewards mean nothing."""
        self.refuse("predicts no rewards", self.lacks_rewards)

    def refuse(self, lack: str, reason: str | None) -> None:
        """Raises `UserError` if there is a `reason` for what the model lacks."""
        if reason:
            raise UserError(f"the model of {self._name} {lack}: {reason}")


def key_of(seed: PyTree) -> PyTree:
    """The key of a seed, or None."""
    return None if seed is None else jax.random.key(seed)


def require_predictor(agent: Agent, weights: Weights) -> Predictor:
    """The agent's world model. Raises `UserError` if it has none."""
    if not (predictor := agent.predictor()):
        name = weights.config.name or type(weights.config.agent).__name__
        raise UserError(
            f"{weights.path} is a run of {name}, which learns no world model. PlaNet, Dreamer, "
            "TD-MPC2, CoRe and MBPO do"
        )
    return predictor


def restored(weights: Weights) -> tuple[Rollouts, PyTree]:
    """The world model of a run or an export, and its own weights, on the host."""
    agent = weights.build_agent()
    predictor = require_predictor(agent, weights)
    try:
        own = weights.restore(agent, predictor.weights)
    except UserError as error:
        if not weights.is_export:
            raise
        raise UserError(f"{weights.path} holds only a policy; export with --model") from error
    return Rollouts(predictor, weights.spec, weights.path), own
