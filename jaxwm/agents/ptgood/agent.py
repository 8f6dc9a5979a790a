"""PTGOOD (McInroe et al. 2024): fine-tune MBPO on data that a planner seeks out for being new."""

import dataclasses
import functools
from typing import Annotated

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays, Decided, Metrics
from jaxwm.agents.mbpo import endings
from jaxwm.agents.mbpo.agent import MBPO, SOURCES, MBPOConfig, MixConfig
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.agents.ptgood.novelty import Novelty, NoveltyConfig
from jaxwm.agents.schedule import Budget, Job, Phase
from jaxwm.aliases import PyTree
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.integers import ceil_div
from jaxwm.key_rules import Needs
from jaxwm.maths.reductions import masked_mean
from jaxwm.maths.slicing import map_rows
from jaxwm.planning import tree
from jaxwm.settings import Fraction, NonNegative


@dataclasses.dataclass(frozen=True)
class PlannerConfig(tree.TreeConfig):
    """The `agent.planner` section."""

    # The deviation of the planner's noise on each of the policy's proposals.
    noise: NonNegative = 0.3
    # The probability that a collected step is planned. With 0, this is MBPO's fine-tuning.
    probability: Fraction = 1.0


@dataclasses.dataclass(frozen=True)
class PTGOODConfig(MBPOConfig):
    """MBPO's settings, the rate's and the planner's."""

    mix: MixConfig = MixConfig(1, 1, 1)
    novelty: NoveltyConfig = NoveltyConfig()
    planner: Annotated[PlannerConfig, Needs("planner.probability")] = PlannerConfig()

    exploring_keys = ("agent.planner",)
    online_keys = (*MBPOConfig.online_keys, "agent.novelty.refresh_period")

    def build(self, spec: Spec) -> "PTGOOD":
        return PTGOOD(self, spec)

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = super().unused(spec)
        if self.planner.scoring == "random":
            keys["agent.planner.depth"] = keys["agent.planner.discount"] = "no tree is scored"
        return keys


class PTGOOD(MBPO):
    """MBPO that plans for novelty, and not for reward, while it collects."""

    def __init__(self, config: PTGOODConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.novelty = Novelty(config.novelty, sum(self.sizes), self.units)
        self._planner = config.planner

    def init(self, key: jax.Array) -> TrainState:
        novelty_key, key = jax.random.split(key)
        state = self.novelty.init(super().init(key), novelty_key)
        return state.with_entries(findings={"baseline": jnp.zeros(())})

    def offline_phases(self, budget: Budget) -> list[Phase]:
        """MBPO's phases, and then the rate's: its encoders, its marginal, and its mean."""
        if not budget.has_dataset:
            raise UserError(
                "PTGOOD fine-tunes from a dataset: set dataset.path, or dataset.collect"
            )

        def fitting(job: Job) -> Phase:
            once = dataclasses.replace(job, count=1)
            phase = Phase(job.name, [once], int(job.count), evaluates=False)
            return dataclasses.replace(phase, provides=job.name, builds_on="encoders")

        pretraining = super().offline_phases(budget)
        *fits, baseline = self._novelty_jobs("offline")
        return [
            *(dataclasses.replace(x, evaluates_at_end=False) for x in pretraining),
            Phase("rollouts", [self.imagine_job("offline")], 1, evaluates=False),
            *map(fitting, fits),
            Phase("baseline", [baseline], 1),
        ]

    def online_phase(self, budget: Budget) -> Phase:
        phase = super().online_phase(budget)
        period = self.novelty.config.refresh_period
        if period is None:
            return phase
        later = functools.partial(dataclasses.replace, start=budget.schedule.random_steps)
        refresh = [later(job, every=period) for job in self._novelty_jobs("online")]
        return dataclasses.replace(phase, jobs=[*phase.jobs, *refresh])

    def fit_encoders(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        """One update, on the real steps of `batch` and imagined ones."""
        sample_key, key = jax.random.split(key)
        real = self.examples(batch).inputs
        missing = self.novelty.config.batch_size - len(real)
        imagined = self._imagined_inputs(state, missing, sample_key)
        return self.novelty.fit_encoders(state, jnp.concatenate([real, imagined]), key)

    def fit_marginal(self, state: TrainState, _: PyTree, key: jax.Array) -> Updated:
        """One update, on imagined steps: what the pretrained policy is expected to do."""
        inputs = self._imagined_inputs(state, self.novelty.config.batch_size, key)
        return self.novelty.fit_marginal(state, inputs)

    def fit_baseline(self, state: TrainState, *_: PyTree) -> Updated:
        """The mean rate of all imagined steps."""
        steps = state.scratch["imagined"].steps
        rate = functools.partial(self.novelty.rate, state)
        rates = map_rows(rate, jnp.c_[steps.obs.vector, steps.action])
        baseline = masked_mean(rates, steps.weight > 0)
        return state.with_entries(findings={"baseline": baseline}), {"novelty/baseline": baseline}

    def assess(self, state: TrainState, batch: Rows) -> Metrics:
        rates = self.novelty.rate(state, self.examples(batch).inputs)
        is_fitted = state.normalisers["encoders"].rows > 0
        rate = jnp.where(is_fitted, masked_mean(rates, batch.valid[:, -1]), jnp.nan)
        return super().assess(state, batch) | {"rate": rate}

    def policy(self, state: TrainState) -> PyTree:
        return state.subset("actor", "model", endings.NAME, "encoders", "marginal", "baseline")

    def act(
        self, policy: TrainState, carry: PyTree, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        plain, carry, _ = super().act(policy, carry, observation, key, explore)
        if not (explore and self._planner.probability):
            return plain, carry, {}

        def decide(state: jax.Array, plain: jax.Array, key: jax.Array) -> jax.Array:
            coin_key, key = jax.random.split(key)
            actions, values = self.plan(policy, state, key)
            plans = jax.random.uniform(coin_key) < self._planner.probability
            return jnp.where(plans, actions[values.argmax()], plain)

        states = self._inputs.vector(observation, batch_rank=1)
        return jax.vmap(decide)(states, plain, key), carry, {}

    def plan(
        self, policy: TrainState, root: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The proposals at the state `root`, [width, A], and their values, [width]."""

        def propose(states: jax.Array, key: jax.Array) -> jax.Array:
            policy_key, noise_key = jax.random.split(key)
            actions = self.sample_action(policy.params["actor"], states, policy_key)
            noise = self._planner.noise * jax.random.normal(noise_key, actions.shape)
            return jnp.clip(actions + noise, -1, 1)

        def advance(states: jax.Array, actions: jax.Array, key: jax.Array) -> PyTree:
            elite = jax.random.choice(key, policy.findings["model"], (1,))
            states += self.dynamics.predict(policy, jnp.c_[states, actions], elite).mean[0, :, :-1]
            return states, self.terminates(policy, states)

        def score(states: jax.Array, actions: jax.Array) -> jax.Array:
            return self.novelty.rate(policy, jnp.c_[states, actions]) - policy.findings["baseline"]

        return tree.search(propose, advance, score, root, key, self._planner)

    def _novelty_jobs(self, source: str) -> list[Job]:
        config = self.novelty.config
        real = Draw("steps", ceil_div(config.batch_size, 2), source=SOURCES[source])
        jobs = [Job("encoders", self.fit_encoders, real, count=config.updates, moves_scales=False)]
        if config.components:
            jobs.append(Job("marginal", self.fit_marginal, {}, count=config.marginal_updates))
        return [*jobs, Job("baseline", self.fit_baseline, {})]

    def _imagined_inputs(self, state: TrainState, size: int, key: jax.Array) -> jax.Array:
        steps = state.scratch["imagined"].sample(size, key)
        return jnp.c_[steps.obs.vector, steps.action]
