"""LeWorldModel's settings, its update, and how it plans to a goal."""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.lax import stop_gradient

from jaxwm.agents.base import Agent, AgentConfig, Arrays, Decided, Loss, PrecisionConfig, Predictor
from jaxwm.agents.lewm import losses
from jaxwm.agents.lewm.model import LatentModel
from jaxwm.agents.lewm.networks import ModelConfig
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState, Updated
from jaxwm.agents.schedule import UPDATE, Budget, Job, Phase
from jaxwm.aliases import Params, PyTree, Settings
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import GOAL_PREFIX, Spec
from jaxwm.errors import UserError
from jaxwm.nn.losses import masked_mean
from jaxwm.nn.normalisers import Normaliser
from jaxwm.planning import cem
from jaxwm.settings import NonNegative, Several, Width

# Updates between two measurements of what BatchNorm uses outside training.
_STATISTICS_PERIOD = 100
# The planner's actions lie within this many standard deviations of the data's mean.
_REACH = 3.0

# The weight of the map's penalty on steps that are too long.
_STIFFNESS = 30.0


@dataclasses.dataclass(frozen=True)
class LeWMConfig(PrecisionConfig, AgentConfig):
    """The settings of LeWorldModel. The defaults are the paper's."""

    # The decisions in a block of actions, which is one step of the model.
    block: Several = 5
    model: ModelConfig = ModelConfig()
    # The weight of SIGReg, beside the predictions' mean squared error.
    sigreg: NonNegative = 0.09
    # The random directions along which SIGReg compares the latents with a normal distribution.
    directions: Width = 1024
    # Also learns a map of the latents on which distance counts steps, and plans to be near the goal
    # on that at every step. Otherwise only a plan's last latent counts.
    step_map: bool = False
    # The weight of inverse dynamics: telling a block's summed actions from the latents before and
    # after it. Without that, latents may hold only what stays the same throughout an episode.
    inverse: NonNegative = 0.0
    optimiser: OptimiserConfig = OptimiserConfig(5e-5, clip=1.0)
    # AdamW's decay of the weights.
    weight_decay: NonNegative = 1e-3
    # Its horizon counts blocks.
    planner: cem.CEMConfig = cem.CEMConfig(horizon=5, iterations=30, candidates=300, elites=30)
    # The blocks of a plan that are carried out before the next is made.
    replan_every: Several = 5

    takes_raw_inputs: ClassVar[bool] = False
    benchmarks: ClassVar[tuple[str, ...]] = ("gym/TwoRooms-v0", "dmc/reacher-*")
    learns_from_rewards: ClassVar[bool] = False
    keeps_dataset: ClassVar[bool] = True
    takes_goals: ClassVar[bool] = True
    acting_keys: ClassVar[tuple[str, ...]] = (
        "agent.planner",
        "agent.replan_every",
        "agent.precision",
    )
    exploring_keys: ClassVar[tuple[str, ...]] = ()

    def check(self) -> None:
        """Refuses to follow a plan beyond its end."""
        if self.replan_every > self.planner.horizon:
            raise UserError(
                f"agent.replan_every ({self.replan_every}) must be at most agent.planner.horizon "
                f"({self.planner.horizon})"
            )

    def build(self, spec: Spec) -> "LeWM":
        if spec.mask:
            raise UserError("LeWorldModel plans blocks of actions, and so cannot heed a mask")
        return LeWM(self, spec)

    def unused(self, spec: Spec) -> dict[str, str]:
        return {"schedule.batch_length": "a window has agent.model.history + 1 frames"}

    def for_one_update(self, rows_per_decision: float) -> Settings:
        # Its own dataset needs only a few episodes, which must each hold a window.
        return {"dataset.episodes": 2, "evaluation.max_steps": 10 * self.block * self.model.history}

    def weight_settings(self, spec: Spec) -> dict[str, Settings]:
        return {"predictor": {"agent.block": self.block, "agent.model.heads": self.model.heads}}


class Carry(NamedTuple):
    """An environment's plan, and how far it has been carried out."""

    plan: jax.Array  # [horizon * block, A], in the search's own units.
    left: jax.Array  # The actions that are still to be taken before the next plan.
    goal: jax.Array  # A checksum, to notice a new one.


class LeWM(Agent):
    """It finds its goal beside each observation."""

    reward_metrics = ()

    def __init__(self, config: LeWMConfig, spec: Spec) -> None:
        self.config = config
        self.spec = spec
        self.model = LatentModel(
            config.model, spec, config.block, config.step_map, config.inverse > 0, config.precision
        )

    def init(self, key: jax.Array) -> TrainState:
        params, normalisers = self.model.init(key)
        state = TrainState.create(normalisers)
        if self.config.step_map:  # Its gradient must not be clipped together with the model's.
            state = state.add_params(self.config.optimiser, map=params.pop("map"))
        return state.add_params(self.config.optimiser, **params)

    def policy(self, state: TrainState) -> PyTree:
        return self.model.weights(state)

    def predictor(self) -> Predictor:
        return self.model

    def phases(self, budget: Budget) -> list[Phase]:
        """Updates on windows of one episode, whose frames are a block apart."""
        if budget.steps:
            raise UserError(
                "LeWorldModel collects nothing, so steps must be 0; its budget is updates"
            )
        size, length = budget.schedule.batch_size, self.config.model.history + 1
        block, in_pairs = self.config.block, self.config.step_map
        draw = Draw("windows", size, length, "dataset", stride=block, in_pairs=in_pairs)
        period = max(min(_STATISTICS_PERIOD, budget.updates), 1)
        jobs = [Job(UPDATE, self.update, draw), Job("statistics", self.measure, draw, period)]
        return [Phase("offline", jobs, budget.updates)]

    def update(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        config = self.config
        taken = batch.action[:, 1:].reshape(len(batch.action), -1, self.spec.action.size)
        valid = jnp.broadcast_to(batch.valid[:, :1], taken.shape[:2])
        actions = state.normalisers["action"].update(taken, valid)
        noise_key, dropout_key = jax.random.split(key)
        directions = jax.random.normal(noise_key, (config.model.latent, config.directions))
        gradient = jax.grad(self.loss, has_aux=True)
        grads, metrics = gradient(state.params, actions, batch, directions, dropout_key)

        shrink = 1 - config.weight_decay * config.optimiser.rate(state.updates)
        state = state._replace(params=optax.tree.scale(shrink, state.params))
        if config.step_map:
            state = state.apply_gradients(config.optimiser, map=grads.pop("map"))
        metrics["model/gradient_norm"] = optax.tree.norm(grads)
        state = state.apply_gradients(config.optimiser, **grads)
        return state.with_entries(normalisers={"action": actions}).count_update(), metrics

    def loss(
        self,
        params: Params,
        actions: Normaliser,
        batch: Rows,
        directions: jax.Array,
        key: jax.Array | None,
    ) -> Loss:
        """The squared error, SIGReg, inverse dynamics and the map's loss, which moves no latent."""
        latents, predicted, _ = self.model.of_windows(params, actions, batch, key)
        valid = batch.valid[:, 0]
        error = masked_mean(jnp.mean((predicted - latents[:, 1:]) ** 2, (1, 2)), valid)
        sigreg = losses.sigreg(latents, directions, valid)
        loss = error + self.config.sigreg * sigreg
        metrics = {"loss/prediction": error, "loss/sigreg": sigreg}
        if self.config.inverse:
            misses = self.model.inverse_errors(params, actions, latents, batch.action[:, 1:])
            metrics["loss/inverse"] = masked_mean(jnp.mean(misses**2, (1, 2)), valid)
            loss += self.config.inverse * metrics["loss/inverse"]
        metrics["loss/model"] = loss
        if to_map := self.model.map:
            places = (to_map(params["map"], stop_gradient(x)) for x in (latents, predicted))
            metrics["loss/map"] = losses.step_map_loss(*places, valid, _STIFFNESS)  # type: ignore[call-arg]
        return loss + metrics.get("loss/map", 0), metrics

    def measure(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        """BatchNorm's statistics, without dropout. A running mean would lag behind the weights."""
        *_, moments = self.model.of_windows(state.params, state.normalisers["action"], batch, None)
        return state.with_entries(normalisers=moments), {}

    def initial_carry(self, count: int) -> Carry:
        length = self.config.planner.horizon * self.config.block
        plan = jnp.zeros((count, length, self.spec.action.size))
        return Carry(plan, jnp.zeros(count, jnp.int32), jnp.zeros(count))

    def act(
        self, policy: PyTree, carry: Carry, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        period = self.config.replan_every * self.config.block

        def decide(inputs: PyTree) -> tuple[jax.Array, Carry]:
            carry, observation, key = inputs
            now = self.spec.inputs_in(observation)
            goal = {name: observation[GOAL_PREFIX + name] for name in now}
            checksum = _checksum(goal)
            is_due = (carry.left == 0) | (checksum != carry.goal)
            search = functools.partial(self.plan, policy, now, goal, carry.plan, key)
            plan = jax.lax.cond(is_due, search, lambda: carry.plan)
            left = jnp.where(is_due, period, carry.left) - 1
            rest = jnp.zeros_like(plan).at[:-1].set(plan[1:])
            return self._actions(policy, plan[0]), Carry(rest, left, checksum)

        # One at a time, so that only those environments plan whose turn it is.
        action, carry = jax.lax.map(decide, (carry, observation, key))
        return action, carry, {}

    def plan(
        self, weights: TrainState, now: Arrays, goal: Arrays, rest: jax.Array, key: jax.Array
    ) -> jax.Array:
        """Searches from one observation to another, given the `rest` of the last plan, [T, A]."""
        config, model = self.config, self.model
        now, goal = jax.tree.map(lambda x: x[None], (now, goal))
        start, distance = (
            model.observe(weights, now, None, None, None),
            model.distance_to(weights, goal),
        )

        def objective(candidates: jax.Array, _: jax.Array) -> jax.Array:
            def step(context: PyTree, block: jax.Array) -> tuple[PyTree, jax.Array]:
                context = model.step(weights, context, block, None).latent
                return context, distance(context)

            count = len(candidates)
            actions = self._actions(weights, candidates.reshape(count, *rest.shape))
            blocks = actions.reshape(candidates.shape).swapaxes(0, 1)
            contexts = jax.tree.map(lambda x: x.repeat(count, 0), start)
            distances = jax.lax.scan(step, contexts, blocks)[1]
            return -(distances.sum(0) if config.step_map else distances[-1])

        choices = self.spec.action.choices
        space = (
            cem.Categorical(choices.counts * config.block)
            if choices
            else cem.Continuous(1 / _REACH)
        )
        # A warm start moves its plan on by one step, and this one has been moved on already.
        previous = jnp.roll(rest.reshape(config.planner.horizon, -1), 1, 0)
        return cem.search(objective, space, previous, key, config.planner)[0].reshape(rest.shape)

    def _actions(self, weights: TrainState, searched: jax.Array) -> jax.Array:
        """The search's own values, [..., A], as actions within their bounds."""
        if self.spec.action.choices:
            return searched
        return weights.normalisers["action"].restore(_REACH * searched).clip(-1, 1)


def _checksum(observation: Arrays) -> jax.Array:
    values = jnp.concatenate([x.ravel() for x in observation.values()], dtype=jnp.float32)
    return jnp.sum(values * np.cos(np.arange(len(values), dtype=np.float32)))
