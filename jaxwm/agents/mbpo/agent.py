"""Model-based policy optimisation (Janner et al. 2019): SAC on real steps and imagined ones.

With a dataset, it first fits its model and pretrains offline, as MOPO does (Yu et al. 2020).
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import (
    Agent,
    AgentConfig,
    Arrays,
    Decided,
    Evaluation,
    Metrics,
    Outcome,
    Predictor,
    Report,
    continuous_size,
)
from jaxwm.agents.mbpo import dynamics
from jaxwm.agents.mbpo.dynamics import (
    Dynamics,
    DynamicsConfig,
    Examples,
    ImaginationConfig,
    Imagined,
    imagine,
    joined_steps,
)
from jaxwm.agents.parts import world_models
from jaxwm.agents.parts.model_free import network_settings
from jaxwm.agents.parts.preprocessing import Preprocessor
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.agents.sac import SAC, SoftConfig
from jaxwm.agents.schedule import UPDATE, Budget, Job, Phase
from jaxwm.aliases import Params, PyTree, Settings
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs import tasks
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError, summarise
from jaxwm.integers import ceil_div, round_up
from jaxwm.nn.distributions import Gaussian
from jaxwm.nn.heads import Features
from jaxwm.settings import FOR_COLLECTING, Needs, NonNegative

# MBPO's ensemble, for `jaxwm.load_model`.


class EnsemblePredictor(Predictor):
    """MBPO's model. A latent is an observation. Without a key, a step is the elites' mean."""

    has_doubt = True

    def __init__(
        self,
        dynamics: Dynamics,
        inputs: Preprocessor,
        terminates: Callable[[TrainState, jax.Array], jax.Array],
    ) -> None:
        self._dynamics = dynamics
        self._inputs = inputs
        self._terminates = terminates

    def weights(self, state: TrainState) -> TrainState:
        return state.subset("model", dynamics.ENDINGS)

    def observe(
        self, weights: TrainState, observation: Arrays, latent: PyTree, action: PyTree, key: PyTree
    ) -> jax.Array:
        return self._inputs.vector(observation, batch_rank=1)

    def step(
        self, weights: TrainState, latent: jax.Array, action: jax.Array, key: jax.Array | None
    ) -> Outcome:
        inputs = jnp.c_[latent, action]
        if key is None:
            change = self._dynamics.predict(weights, inputs, weights.findings["model"]).mean.mean(0)
        else:
            change = self._dynamics.sample(weights, inputs, key)
        latent += change[:, :-1]
        return Outcome(latent, change[:, -1], 1.0 - self._terminates(weights, latent))

    def doubt(self, weights: TrainState, latent: jax.Array, action: jax.Array) -> jax.Array:
        changes = self._dynamics.predict(weights, jnp.c_[latent, action], weights.findings["model"])
        return changes.mean[..., :-1].var(0).mean(-1)

    def features(self, latent: jax.Array) -> jax.Array:
        return latent

    def decode(self, weights: TrainState, latent: jax.Array) -> Arrays:
        return self._inputs.split(latent)


# The real sources of steps, by their names in `agent.mix`.
SOURCES: dict[str, Literal["dataset", "replay"]] = {"offline": "dataset", "online": "replay"}


@dataclasses.dataclass(frozen=True)
class MixConfig:
    """The proportions of a batch. A source that a phase lacks leaves its part to the others."""

    # The share of a batch that comes from the dataset.
    offline: Annotated[NonNegative, Needs("run.dataset.is_given", "there is no dataset")] = 0.05
    # The share of a batch that the run has collected.
    online: Annotated[NonNegative, FOR_COLLECTING] = 0.05
    # The share of a batch that is imagined.
    model: NonNegative = 0.95

    def sizes(self, total: int, real: tuple[str, ...]) -> dict[str, int]:
        """The steps from the model and each of the `real` sources, which add up to `total`."""
        shares = {name: getattr(self, name) for name in (*real, "model")}
        if not any(shares.values()):
            raise UserError(f"agent.mix gives no share to any of {', '.join(shares)}")
        edges = np.round(np.cumsum([0, *shares.values()]) * total / sum(shares.values()))
        return {name: int(size) for name, size in zip(shares, np.diff(edges), strict=True) if size}


@dataclasses.dataclass(frozen=True)
class MBPOConfig(SoftConfig, AgentConfig):
    """SAC's settings, and the model's."""

    # When an imagined state is terminal: a name from the table, or `module:function`. By default,
    # the task's entry in the table, and for any other task it is learned.
    termination: str | None = None
    model: DynamicsConfig = DynamicsConfig()
    imagination: ImaginationConfig = ImaginationConfig()
    mix: MixConfig = MixConfig()

    takes_raw_inputs: ClassVar[bool] = False
    benchmarks: ClassVar[tuple[str, ...]] = tasks.BENCHMARKS
    keeps_dataset = True
    acting_keys: ClassVar[tuple[str, ...]] = ("agent.precision",)
    exploring_keys: ClassVar[tuple[str, ...]] = ()

    def build(self, spec: Spec) -> "MBPO":
        return MBPO(self, spec)

    def unused(self, spec: Spec) -> dict[str, str]:
        return {
            "schedule.batch_length": "this agent learns from steps",
            "dataset.holdout": "the model has its own, agent.model.holdout",
        }

    def weight_settings(self, spec: Spec) -> dict[str, Settings]:
        plain = {"agent.squash": True, "agent.inputs.normalise": False}
        networks = {name: own | plain for name, own in network_settings(self).items()}
        keys = ("activation", "standardise_targets")
        return networks | {"model": {f"agent.model.{x}": getattr(self.model, x) for x in keys}}


class MBPOState(TrainState):
    """A `TrainState` with a buffer of imagined steps."""

    stored_as: ClassVar = {"/steps/obs/": "/steps/now/", "/steps/next_obs/": "/steps/then/"}


class MBPO(Agent):
    """MBPO. Its state is all the observation's vectors, joined in the order of their keys."""

    scores_episodes = True
    reward_metrics = ("critic/value", "imagination/reward")

    def __init__(self, config: MBPOConfig, spec: Spec) -> None:
        if spec.images:
            raise UserError(
                f"MBPO models vectors, and cannot read the image {spec.images[0].key!r}; set "
                "env.observation=state, or use PlaNet"
            )
        self.config = config
        self.spec = spec
        self._inputs = Preprocessor(spec)
        self.sizes = self._inputs.vector_size, continuous_size(spec, "MBPO")
        self.sac = SAC(config, spec.action.size)
        self.dynamics = Dynamics(config.model, *self.sizes, config.precision)
        self.endings = None if config.termination else dynamics.Endings(config.model)

    def init(self, key: jax.Array) -> TrainState:
        sac_key, model_key = jax.random.split(key)
        state = self.sac.init(MBPOState.create(), self._inputs.example(), sac_key)
        imagined = Imagined.empty(self.config.imagination, *self.sizes)
        if self.endings:
            example = self._inputs.example().vector
            state = self.endings.init(state, example, jax.random.fold_in(model_key, 1))
        return self.dynamics.init(state, model_key).with_entries(scratch={"imagined": imagined})

    def phases(self, budget: Budget) -> list[Phase]:
        """With a dataset, a fit of the model and `updates` of pretraining. Then `steps` online."""
        if self.config.termination:
            self._require_termination()
        return [*self.offline_phases(budget), self.online_phase(budget)]

    def offline_phases(self, budget: Budget) -> list[Phase]:
        """The phases that need only the dataset."""
        if not budget.has_dataset:
            return []
        fit = self._fit_job(("offline",))
        fill = self.imagine_job("offline")
        phases = [
            Phase("model", [fit], self.config.model.epochs, evaluates=False, provides="model"),
            Phase("imagination", [fill], 1, evaluates=False),
        ]
        if budget.updates:
            again = dataclasses.replace(fill, every=self.config.imagination.period)
            jobs = [self._update_job(budget, ("offline",)), again]
            phases.append(Phase("offline", jobs, budget.updates, provides="critic"))
        return phases

    def online_phase(self, budget: Budget) -> Phase:
        """The collecting phase. The model is judged on each new step before it is fitted to it."""
        config = self.config
        schedule = budget.schedule
        real = ("offline", "online") if budget.has_dataset else ("online",)
        start = schedule.random_steps
        period = config.model.refit_period
        if not budget.has_dataset:  # Nothing may be imagined before the first fit.
            start = round_up(max(start, 1), period)
        later = functools.partial(dataclasses.replace, start=start)
        jobs = [
            budget.on_rollouts("assess", self._assess_collected, period, 2),
            later(self._fit_job(real), every=period, count=config.model.epochs),
            later(self.imagine_job("online"), every=config.imagination.period),
            later(self._update_job(budget, real), every=schedule.every, count=schedule.updates),
        ]
        return Phase("online", jobs, budget.steps, collects=True)

    def imagine_job(self, source: str) -> Job:
        """One round of imagination, from the states of a real source."""
        draw = Draw("steps", self.config.imagination.starts, source=SOURCES[source])
        return Job("imagine", self.imagine, draw, moves_scales=False)

    def fit_model(self, state: TrainState, batch: PyTree, key: jax.Array) -> Updated:
        """One epoch, on equally many steps from each real source."""

        def examples(part: str) -> Examples:
            parts = [self.examples(rows) for name, rows in batch.items() if name.endswith(part)]
            return joined_steps(*parts)

        state, metrics = self.dynamics.epoch(state, examples("pool"), examples("holdout"), key)
        if not self.endings:
            return state, metrics
        pools = (rows for name, rows in batch.items() if name.endswith("pool"))
        pool = joined_steps(*map(self._inputs.transitions, pools))
        state, more = self.endings.epoch(state, pool, jax.random.fold_in(key, 1))
        return state, metrics | more

    def imagine(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        """Adds rollouts from the states of `batch` to the buffer."""
        policy = functools.partial(self.sample_action, state.params["actor"])
        terminates = functools.partial(self.terminates, state)
        parts = self.config.imagination, self.dynamics, state, policy, terminates
        steps, metrics = imagine(*parts, self._inputs.transitions(batch).obs.vector, key)
        imagined = state.scratch["imagined"].extended(steps)
        return state.with_entries(scratch={"imagined": imagined}), metrics

    def update(
        self, state: TrainState, batch: Mapping[str, Rows], key: jax.Array, imagined: int = 0
    ) -> Updated:
        """SAC's update, on the real steps of `batch` and a number of `imagined` ones."""
        sample_key, key = jax.random.split(key)
        real = map(self._inputs.transitions, batch.values())
        steps = joined_steps(state.scratch["imagined"].sample(imagined, sample_key), *real)
        state, metrics, _ = self.sac.update(state, steps, steps.next_obs, key)
        return state.count_update(), metrics

    def report(self, state: TrainState, evaluation: Evaluation) -> Report:
        return world_models.model_metrics(self.assess, state, evaluation)

    def assess(self, state: TrainState, batch: Rows) -> Metrics:
        """How well the model predicts some real steps, [B, 2, ...], in the user's units."""
        units = jnp.append(self.units(state).std, state.scales.reward_unit)
        return self.dynamics.assess(state, self.examples(batch), units)

    def units(self, state: TrainState) -> Gaussian:
        """What 0 stands for in each entry of a state, and what a step of 1 does, both [S]."""
        zeros, ones = (self._inputs.split(jnp.full(self.sizes[0], x)) for x in (0.0, 1.0))
        steps = ones | {key: scale.unit for key, scale in state.scales.vectors.items()}
        return Gaussian(*(self._inputs.vector(x, 0) for x in (state.scales.restore(zeros), steps)))

    def predictor(self) -> EnsemblePredictor:
        return EnsemblePredictor(self.dynamics, self._inputs, self.terminates)

    def policy(self, state: TrainState) -> PyTree:
        return state.subset("actor")

    def act(
        self, policy: TrainState, carry: PyTree, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        features, _ = self._inputs.observe((), observation)
        return self.sac.decide(policy.params["actor"], features, key, explore), carry, {}

    def sample_action(self, actor: Params, states: jax.Array, key: jax.Array) -> jax.Array:
        """A sample of the policy, [N, A], for each of `states`, [N, S]."""
        policy = self.sac.distribution(actor, Features(states))
        return jnp.tanh(policy.sample(jax.random.normal(key, policy.mean.shape)))

    def terminates(self, weights: TrainState, states: jax.Array) -> jax.Array:
        """Whether each of `states`, [N, S], is terminal: bool [N]."""
        if self.endings:
            return self.endings.is_terminal(weights, states)
        observation = weights.scales.restore(self._inputs.split(states))
        return jnp.asarray(tasks.termination_rule(str(self.config.termination))(observation))

    def examples(self, batch: Rows) -> Examples:
        """What the model should predict of some real steps, [B, 2, ...]."""
        return Examples.of(self._inputs.transitions(batch), batch.is_unseen[:, -1])

    def _assess_collected(self, state: TrainState, batch: Rows, _: jax.Array) -> Updated:
        return state, {f"collected/{name}": x for name, x in self.assess(state, batch).items()}

    def _fit_job(self, real: tuple[str, ...]) -> Job:
        model = self.config.model
        draws: dict[str, Draw] = {}
        size = ceil_div(model.epoch_batches * model.batch_size, len(real))
        for name in real:
            pool = Draw("steps", size, source=SOURCES[name], share=(model.holdout, 1))
            held = dataclasses.replace(
                pool, kind="survey", size=model.holdout_size, share=(0, model.holdout)
            )
            draws |= {f"{name} pool": pool, f"{name} holdout": held}
        return Job("fit", self.fit_model, draws, stops_early=True)

    def _update_job(self, budget: Budget, real: tuple[str, ...]) -> Job:
        sizes = self.config.mix.sizes(budget.schedule.batch_size, real)
        update = functools.partial(self.update, imagined=sizes.pop("model", 0))
        draws = {name: Draw("steps", size, source=SOURCES[name]) for name, size in sizes.items()}
        # The scales move only before a fit, so that the model never sees others than its own.
        return Job(UPDATE, update, draws, moves_scales=False)

    def _require_termination(self) -> None:
        name = self.config.termination
        try:
            states = jnp.zeros((3, self.sizes[0]))
            result = jax.eval_shape(self.terminates, TrainState.create(), states)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"agent.termination {name!r} fails: {summarise(error)}") from error
        if (result.shape, result.dtype) != ((3,), bool):
            raise UserError(
                f"agent.termination {name!r} must give one bool for each state, and for 3 states "
                f"gives {result.dtype} {result.shape}"
            )
