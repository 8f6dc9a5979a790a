"""PTGOOD (McInroe et al. 2024): fine-tune MBPO on data that a planner seeks out for being new."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Arrays, Decided, Loss, Metrics
from jaxwm.agents.mbpo import dynamics
from jaxwm.agents.mbpo.agent import MBPO, SOURCES, MBPOConfig, MixConfig
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState, Updated
from jaxwm.agents.schedule import Budget, Job, Phase
from jaxwm.aliases import Params, PyTree
from jaxwm.backend.control_flow import map_rows, spread
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.integers import ceil_div
from jaxwm.nn import layers
from jaxwm.nn.distributions import Gaussian
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import masked_mean
from jaxwm.nn.normalisers import Normaliser
from jaxwm.settings import (
    FOR_COLLECTING,
    Batch,
    Count,
    Fraction,
    Layers,
    Needs,
    NoneOrSeveral,
    NonNegative,
    Period,
    Range,
    Several,
    Width,
)

# How unfamiliar a state and action are: their rate under a conditional entropy bottleneck.
#
# The bottleneck is that of Fischer 2020, and its use for exploration that of McInroe et al. 2024.

# Keeps a component from collapsing onto one point.
_MIN_COMPONENT_STD = 1e-3


@dataclasses.dataclass(frozen=True)
class NoveltyConfig:
    """The `agent.novelty` section."""

    # Hidden layers of the forward and the backward encoder.
    hidden: Layers = (256, 128, 64)
    # The size of the bottleneck's code.
    size: Width = 8
    # The weight of the residual information, against the contrastive term.
    beta: NonNegative = 0.01
    # The backward encoder sees each input multiplied by a random factor within this of 1.
    jitter: Fraction = 0.01
    # State-action pairs in a batch. For the encoders, half are real and half imagined.
    batch_size: Batch = 512
    # Updates of the encoders.
    updates: Period = 30_000
    # Gaussians in the learned marginal. With 0 it is a standard normal.
    components: NoneOrSeveral = 32
    # Updates of the marginal.
    marginal_updates: Annotated[Period, Needs("components")] = 50_000
    # Simulator steps after which the encoders and marginal train again, from the collected states.
    refresh_period: Annotated[Count | None, FOR_COLLECTING] = None
    optimiser: OptimiserConfig = OptimiserConfig(1e-3)


class Mixture(NamedTuple):
    """A mixture of diagonal Gaussians."""

    logits: jax.Array  # [C].
    means: jax.Array  # [C, Z].
    log_stds: jax.Array  # [C, Z].

    def log_probability(self, codes: jax.Array) -> jax.Array:
        """The log-density, [B], of `codes`, [B, Z]."""
        components = Gaussian(self.means, jnp.exp(self.log_stds) + _MIN_COMPONENT_STD)
        joint = components.log_probability(codes[:, None]) + jax.nn.log_softmax(self.logits)
        return jax.nn.logsumexp(joint, -1)


def bottleneck_loss(
    own: Gaussian, other: Gaussian, noise: jax.Array, beta: float
) -> tuple[jax.Array, jax.Array]:
    """One direction's loss, and its bound on the information in nats. All arrays are [K, Z].

    With z_i sampled from `own`, the loss is the mean over i of
    beta (log own_i(z_i) - log other_i(z_i)) - log(other_i(z_i) / sum_j other_j(z_i)).
    """
    codes = own.sample(noise)
    scores = other.log_probability(codes[:, None])
    residual = (own.log_probability(codes) - scores.diagonal()).mean()
    contrast = -jax.nn.log_softmax(scores).diagonal().mean()
    return beta * residual + contrast, jnp.log(len(codes)) - contrast


class Novelty:
    """The networks `encoders` and `marginal`, which rate states and actions, [B, S + A].

    `units(state)` is what the first S entries stand for. Their scaler is kept in the user's units,
    since the run's own scales widen as it explores, and would make what is new look familiar.
    """

    def __init__(
        self,
        config: NoveltyConfig,
        input_size: int,
        units: Callable[[TrainState], Gaussian] = lambda _: Gaussian(jnp.zeros(0), jnp.ones(0)),
    ) -> None:
        self.config = config
        self._units = units
        self._input_size = input_size
        self._encoders = Network(layers.GaussianEnsemble(config.hidden, config.size, "relu"))

    def init(self, state: TrainState, key: jax.Array) -> TrainState:
        """Adds the two encoders, as an ensemble of two with a scaler, and the marginal."""
        config = self.config
        zeros = jnp.zeros((config.components, config.size))
        encoders = self._encoders.init(key, jnp.zeros((2, 1, self._input_size)))
        state = state.add_params(config.optimiser, encoders=encoders)
        if config.components:
            state = state.add_params(config.optimiser, marginal=Mixture(zeros[:, 0], zeros, zeros))
        return state.with_entries(normalisers={"encoders": Normaliser.create((self._input_size,))})

    def encode(self, state: TrainState, inputs: jax.Array) -> Gaussian:
        """The forward encoder's distribution of codes, [B, Z]."""
        forward = layers.ensemble_members(state.params["encoders"], jnp.arange(1))
        scaled = self._standardised(state, state.normalisers["encoders"], inputs)
        return jax.tree.map(lambda x: x[0], self._codes(forward, scaled[None]))

    def _standardised(self, state: TrainState, scaler: Normaliser, inputs: jax.Array) -> jax.Array:
        centre, unit = self._input_units(state)
        unit = jnp.where(unit > 0, unit, 1)
        scaler = Normaliser(scaler.rows, (scaler.mean - centre) / unit, scaler.variance / unit**2)
        return scaler.normalise_varying(inputs)

    def _input_units(self, state: TrainState) -> Gaussian:
        centre, unit = self._units(state)
        actions = 0, self._input_size - len(unit)
        return Gaussian(jnp.pad(centre, actions), jnp.pad(unit, actions, constant_values=1))

    def _codes(self, encoders: Params, inputs: jax.Array) -> Gaussian:
        # Two views differ by under 1%, which a TPU's usual product would round away.
        with jax.default_matmul_precision("highest"):
            return self._encoders(encoders, inputs)

    def rate(self, state: TrainState, inputs: jax.Array) -> jax.Array:
        """log e(z | x) - log m(z) at the encoder's mean, [B]. High means unfamiliar."""
        code = self.encode(state, inputs)
        size = self.config.size
        marginal = state.params.get("marginal", Gaussian(jnp.zeros(size), jnp.ones(size)))
        return code.log_probability(code.mean) - marginal.log_probability(code.mean)

    def fit_encoders(self, state: TrainState, inputs: jax.Array, key: jax.Array) -> Updated:
        """One update. The first takes over the model's scaler."""
        config = self.config
        own = state.normalisers["encoders"]
        view_key, noise_key = jax.random.split(key)
        of_model, _ = state.normalisers["model"].split(self._input_size)
        centre, unit = self._input_units(state)
        first = Normaliser(
            of_model.rows, centre + unit * of_model.mean, unit**2 * of_model.variance
        )
        scaler = optax.tree.where(own.rows == 0, first, own)
        x = self._standardised(state, scaler, inputs)
        limits = 1 - config.jitter, 1 + config.jitter
        factors = jax.random.uniform(view_key, x.shape, x.dtype, *limits)
        noise = jax.random.normal(noise_key, (2, len(x), config.size))

        def loss(encoders: Params) -> Loss:
            views = self._codes(encoders, jnp.stack([x, x * factors]))
            swapped = jax.tree.map(lambda x: x[::-1], views)
            both_ways = jax.vmap(bottleneck_loss, (0, 0, 0, None))
            losses, bounds = both_ways(views, swapped, noise, config.beta)
            total = losses.sum()
            return total, {"loss/encoders": total, "novelty/information": bounds.mean()}

        grads, metrics = jax.grad(loss, has_aux=True)(state.params["encoders"])
        state = state.with_entries(normalisers={"encoders": scaler})
        return state.apply_gradients_apart(config.optimiser, encoders=grads), metrics

    def fit_marginal(self, state: TrainState, inputs: jax.Array) -> Updated:
        """One update by maximum likelihood. The first puts the components on codes of `inputs`."""
        codes = self.encode(state, inputs).mean
        mixture = state.params["marginal"]
        shape = mixture.means.shape
        log_std = jnp.log(codes.std(0) / 2 + _MIN_COMPONENT_STD)
        start = Mixture(mixture.logits, jnp.resize(codes, shape), jnp.broadcast_to(log_std, shape))
        mixture = optax.tree.where(mixture.means.any(), mixture, start)
        loss, grads = jax.value_and_grad(lambda m: -m.log_probability(codes).mean())(mixture)
        state = state.with_entries(params={"marginal": mixture})
        state = state.apply_gradients_apart(self.config.optimiser, marginal=grads)
        return state, {"loss/marginal": loss}


# PTGOOD's search (McInroe et al. 2024): pick the first action whose subtree scores best.

# From states, [N, S], and a key to actions, [N, A].
Propose = Callable[[jax.Array, jax.Array], jax.Array]
# From states, actions and a key to the next states, [N, S], and which have ended, bool [N].
Advance = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
# From states and actions to scores, [N].
Score = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class TreeConfig:
    """The shape of the tree, and how it is scored."""

    # Actions proposed at each node of the search tree.
    width: Several = 10
    # Levels of actions in the search tree, the first included.
    depth: Several = 5
    # The most nodes that a search tree may have. Memory grows with this times `env.count`.
    max_nodes: Annotated[int, Range(1, 10**8)] = 200_000
    # The discount for each level of the search tree.
    discount: Fraction = 0.99
    # How the search tree is scored. "signed" gives a node after an ending its level's lowest score.
    # "released" is the authors' code: an absolute first term, no discount on the second, and zero
    # at an ending. "random" picks any first action, as a control.
    scoring: Literal["signed", "released", "random"] = "signed"

    def check(self) -> None:
        """Refuses a tree over the limit."""
        # The levels and the exponent are capped, so that an absurd depth is refused at once.
        levels = min(self.depth, self.max_nodes + 1)
        nodes = sum(self.width ** min(level + 1, 64) for level in range(levels))
        if nodes > self.max_nodes:
            raise UserError(
                f"a tree of width {self.width} and depth {self.depth} has more nodes than "
                f"agent.planner.max_nodes ({self.max_nodes:,})"
            )


def tree_search(
    propose: Propose,
    advance: Advance,
    score: Score,
    root: jax.Array,
    key: jax.Array,
    config: TreeConfig,
) -> tuple[jax.Array, jax.Array]:
    """The first actions, [width, A], from the state `root`, [S], and their values, [width].

    A value adds, for each level, the mean score of the action's descendants there. The nodes of a
    level are stored so that each parent's children are neighbours.
    """
    chex.assert_rank(root, 1)
    width = config.width
    keys = jax.random.split(key, (config.depth, 2))
    states = jnp.tile(root, (width, 1))
    alive = jnp.ones(width, bool)
    first = actions = propose(states, keys[0, 0])
    if config.scoring == "random":
        return first, jax.random.uniform(keys[0, 1], (width,))
    is_signed = config.scoring == "signed"
    values = score(states, actions) if is_signed else jnp.abs(score(states, actions))
    for level in range(1, config.depth):
        states, ended = advance(states, actions, keys[level, 1])
        alive = alive & ~ended if is_signed else ~ended
        states = spread(states.repeat(width, 0))
        alive = alive.repeat(width)
        actions = propose(states, keys[level, 0])
        scores = score(states, actions)
        counts = alive & jnp.isfinite(scores)
        lowest = jnp.where(counts.any(), scores.min(where=counts, initial=jnp.inf), 0)
        scores = jnp.where(counts, scores, lowest if is_signed else 0)
        weight = config.discount ** (level if is_signed else level - 1)
        values += weight * scores.reshape(width, -1).mean(1)
    return first, values


@dataclasses.dataclass(frozen=True)
class PlannerConfig(TreeConfig):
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
        return state.subset("actor", "model", dynamics.ENDINGS, "encoders", "marginal", "baseline")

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

        return tree_search(propose, advance, score, root, key, self._planner)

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
