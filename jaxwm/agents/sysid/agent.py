"""Fits a linear model and then networks to free runs, and keeps whichever predicts better.

Each of K members leaves out every K-th block of rows. Its errors there choose between the two
kinds, and set the intervals.
"""

import dataclasses
import logging
import operator
from typing import Annotated, ClassVar, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import Agent, AgentConfig, Arrays, Decided, Metrics
from jaxwm.agents.parts.preprocessing import Preprocessor
from jaxwm.agents.schedule import UPDATE, Budget, Job, Phase
from jaxwm.agents.sysid import glitches, linear, optimiser, sizes
from jaxwm.agents.sysid.linear import Series, Structure
from jaxwm.agents.sysid.model import Constants, Runs, StateSpace, product
from jaxwm.agents.sysid.predictor import (
    OCTAVES,
    Ensemble,
    Intervals,
    Simulator,
    SysIDPredictor,
    octave,
)
from jaxwm.aliases import Array, Params, PyTree, Settings
from jaxwm.data.draws import Draw
from jaxwm.data.rows import PLACE, Rows
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.integers import ceil_div
from jaxwm.settings import Needs, NonNegative, Range, Updates

log = logging.getLogger(__name__)

_LINEAR, _NETWORK = 0, 1
# The linear model's updates: at the start, and again when the held-out rows join.
_LINEAR_UPDATES, _LINEAR_UPDATES_AFTER_TRIAL = 30, 10
# At first the networks are held this much closer to the linear model, which halves in 8 updates.
_EARLY_DECAY, _EARLY_HALF_LIFE = 20, 8
# Steps shorten as the curvature of ever more batches is kept: that of one in 40 of all so far.
_MEMORY_SHARE, _MEMORY_RANGE = 40, (0.5, 0.98)
# Neighbouring rows have much the same derivatives, so this many for each parameter are enough.
_CURVATURE_ROWS = 4
_INSTABILITY_WEIGHT = 0.05
# The members leave out about this many blocks in all. One that is short says little about new rows.
_BLOCKS, _BLOCK_ROWS = 15, (40, 1000)
# Each window of a check is cut into runs of this share of its length.
_CHECK_RUNS = 1, 1, 1, 1, 1 / 4, 1 / 16, 1 / 64, 1 / 256
_CHECK_NUMBERS, _ROWS_PER_CHECK_PERIOD = 2**16, 4000
_COVERAGE = 0.9
# No error counts as less than this, in deviations of its column, or than this share of the usual.
_ROUNDING, _LEAST_SHARE = 1e-4, 0.01
# Networks must cut the typical error to this share, since they extrapolate worse. Their root mean
# square error may be a little higher, since averaging the members lowers it.
_NEEDED_GAIN, _ALLOWED_LOSS = 0.9, 1.5


@dataclasses.dataclass(frozen=True)
class SysIDConfig(AgentConfig):
    """The settings of `jaxwm fit`. Those that are none follow from the log."""

    # The size of the state.
    states: Annotated[int, Range(1, 100)] | None = None
    # The rows from which a state is estimated.
    past: Annotated[int, Range(1, 200)] | None = None
    # Further rows before an input has any effect. With 0, it acts on the next row.
    delay: Annotated[int, Range(0, 1000)] | None = None
    # Whether a row's inputs also act on that same row's outputs.
    feedthrough: bool | None = None
    # Units in the network of the dynamics. That of the outputs has half as many.
    hidden: Annotated[int, Range(2, 256)] | None = None
    # Models that are averaged. Each leaves out another part of the rows.
    members: Annotated[int, Range(2, 20)] | None = None
    # Draws the networks towards the linear model, as strongly as this many rows would.
    decay: NonNegative = 15.0
    # The first updates, which leave out `dataset.holdout`. The others learn from all rows.
    trial_updates: Annotated[Updates | None, Needs("run.dataset.holdout")] = None

    keeps_dataset: ClassVar[bool] = True
    learns_from_rewards: ClassVar[bool] = False
    lacks_policy: ClassVar[str] = "it has learnt only a simulator"
    acting_keys: ClassVar[tuple[str, ...]] = ()
    data_keys: ClassVar[tuple[str, ...]] = (
        *(f"agent.{name}" for name in (*Structure._fields, "hidden", "members", "trial_updates")),
        *("schedule.batch_size", "schedule.batch_length", "updates"),
    )

    def build(self, spec: Spec) -> "SysID":
        if spec.images:
            raise UserError("sysid learns from numbers; for frames, use PlaNet or Dreamer")
        if None in (*self.structure, self.hidden, self.members):
            raise UserError("sysid learns from a dataset alone, so env.name must be none")
        return SysID(self, spec)

    @property
    def structure(self) -> Structure:
        """The sizes and the timing, once the log has settled them."""
        return Structure._make(getattr(self, name) for name in Structure._fields)

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = "scaling", "warm_start", "dataset.subsample", "dataset.span", "dataset.reward"
        return dict.fromkeys(keys, "sysid fits all of a log's rows, from its own linear start")

    def defaults_for_data(self, rows: Rows, chosen: Settings) -> Settings:
        if any(x.ndim > 2 for x in rows.observation.values()):
            return {}
        return sizes.suiting(
            Series.standardised(rows)[0].without_glitches()[0], self.structure, chosen
        )


class State(NamedTuple):
    """The simulator as of the last check, and the two fits that go on. D is a member's size."""

    simulator: Simulator
    fits: Array  # [2, K, D], the linear members and those with networks.
    start: Array  # [K, D], the closed-form model.
    optimisers: optimiser.Search  # [2, K, ...].
    rows: Array  # In the log.
    updates: jax.Array


class SysID(Agent):
    """The agent of `jaxwm fit`."""

    def __init__(self, config: SysIDConfig, spec: Spec) -> None:
        self.config = config
        self.members = config.members or 0
        self.vectors = Preprocessor(spec, 1)
        outputs = sum(entry.shape[0] for entry in spec.entries)
        self.model = StateSpace(config.structure, spec.action.size, outputs, config.hidden or 0)

    def init(self, key: jax.Array) -> State:
        size, count = self.model.size, self.members
        members = self.model.unflatten(jnp.zeros((count, size)))
        ensemble = Ensemble(
            members,
            Intervals(jnp.ones((OCTAVES, self.model.outputs)), jnp.ones(self.model.outputs)),
        )
        return State(
            Simulator(self.model.blank_constants(), ensemble, ensemble, jnp.array(True)),
            fits=jnp.zeros((2, count, size)),
            start=jax.random.normal(key, (count, size)),
            optimisers=optimiser.Search.create((2, count), size),
            rows=jnp.zeros((), jnp.int32),
            updates=jnp.zeros((), jnp.int32),
        )

    def start_from(self, state: State, rows: Rows) -> State:
        raw, moments = Series.standardised(rows)
        series, limits = raw.without_glitches()
        if count := np.count_nonzero(raw.outputs != series.outputs):
            log.info("%d lone readings are far from both neighbours, and are not learnt.", count)
        found = linear.fit(series, self.config.structure)
        constants = Constants._make([*moments, limits, found.summary, found.rate, found.backcast])
        start = np.stack([self.model.around(found, noise) for noise in np.asarray(state.start)])
        ensemble = state.simulator.linear._replace(members=self.model.unflatten(start))
        constants = jax.tree.map(np.float32, constants)
        simulator = state.simulator._replace(constants=constants, chosen=ensemble, linear=ensemble)
        rows_in_log = np.array(len(rows.reward), np.int32)
        return state._replace(
            simulator=simulator, fits=np.stack([start, start]), start=start, rows=rows_in_log
        )

    def phases(self, budget: Budget) -> list[Phase]:
        """With held-out rows, a trial that is scored on them, and then a fit to all rows."""
        schedule, trial = budget.schedule, self.config.trial_updates or 0
        if schedule.batch_length < self.model.memory + 3:
            raise UserError(f"schedule.batch_length must be at least {self.model.memory + 3}")
        if trial > budget.updates:
            raise UserError(f"agent.trial_updates ({trial}) must be at most updates")
        columns = self.model.inputs + self.model.outputs
        longest = min(budget.training_steps + budget.holdout_steps, _CHECK_NUMBERS // columns)
        period = sizes.CHECK_PERIOD * max(ceil_div(longest, _ROWS_PER_CHECK_PERIOD), 1)
        longest = max(longest, schedule.batch_length)

        def phase(name: str, length: int, source: Literal["dataset", "all"]) -> Phase:
            batch = Draw("tiles", schedule.batch_size, schedule.batch_length, source)
            long = Draw("tiles", len(_CHECK_RUNS), longest, source)
            every = max(x for x in range(1, period + 1) if length % x == 0)  # It ends with one.
            jobs = [Job(UPDATE, self.update, batch), Job("check", self.check, long, every)]
            return Phase(name, jobs, length)

        source: Literal["dataset", "all"] = "all" if trial else "dataset"
        return [phase("trial", trial, "dataset"), phase("fit", budget.updates - trial, source)]

    def update(self, state: State, batch: Rows, key: jax.Array) -> tuple[State, Metrics]:
        """One step for each member: of the linear model at first, and then of the networks."""
        model, count = self.model, state.updates
        since_trial = count - (self.config.trial_updates or 0)
        is_early = count < _LINEAR_UPDATES
        is_linear = is_early | (since_trial >= 0) & (since_trial < _LINEAR_UPDATES_AFTER_TRIAL)
        kind = jnp.where(is_linear, _LINEAR, _NETWORK)
        is_free = ~(is_linear & model.is_of_network)
        early = _EARLY_DECAY * 0.5 ** ((count - _LINEAR_UPDATES) / _EARLY_HALF_LIFE)
        decay = jnp.where(is_linear, 1, self.config.decay * (1 + early)) / state.rows
        memory = jnp.clip(1 - _MEMORY_SHARE / (count + 1), *_MEMORY_RANGE)

        size, length = batch.reward.shape
        runs, folds = self._runs(state, batch, jnp.full(size, length))
        rate, rows = state.simulator.constants.rate, size * length
        stride = max(rows * model.outputs // (_CURVATURE_ROWS * model.size), 1)
        sampled = stride * jnp.arange(rows // stride)
        sampled += jax.random.randint(key, sampled.shape, 0, stride)

        def penalty(flat: jax.Array) -> jax.Array:
            return _INSTABILITY_WEIGHT * model.instability(model.unflatten(flat), rate)

        def improve(member: jax.Array, flat: jax.Array, anchor: jax.Array, search: PyTree) -> tuple:
            errors, jacobian = model.linearised(model.unflatten(flat), rate, runs)
            errors, jacobian = errors.reshape(rows, -1), jacobian.reshape(rows, -1, model.size)
            horizons = jnp.where(folds == member, -1, runs.horizon).ravel()
            is_used = horizons[:, None] >= 0
            # Each error counts in units of the usual one at its horizon, as in a likelihood.
            units, usual = _error_sizes(errors, horizons)
            weights = is_used / units[octave(horizons)] / jnp.sqrt(jnp.maximum(is_used.sum(), 1))

            def residuals_after(change: jax.Array) -> jax.Array:
                errors = model.errors(model.unflatten(flat + change), rate, runs)
                return jnp.append(weights * errors.reshape(rows, -1), penalty(flat + change))

            jacobian = jnp.where(is_used[..., None] & is_free, weights[..., None] * jacobian, 0)
            excess, slope = jax.value_and_grad(penalty)(flat)
            parts = jacobian, jacobian[sampled] * stride**0.5
            slopes = (jnp.vstack([x.reshape(-1, model.size), slope]) for x in parts)
            linearised = optimiser.Linearised(jnp.append(weights * errors, excess), *slopes)
            pull = flat - anchor, decay, memory
            change, search = optimiser.step(search, linearised, residuals_after, *pull)
            return flat + change, search, usual

        anchors = jnp.where(is_linear, state.start, state.fits[_LINEAR])
        own = state.fits[kind], anchors, jax.tree.map(lambda x: x[kind], state.optimisers)
        flat, search, errors = jax.vmap(improve)(jnp.arange(self.members), *own)
        fits = jnp.where(is_early, flat, state.fits.at[kind].set(flat))
        optimisers = jax.tree.map(lambda x, new: x.at[kind].set(new), state.optimisers, search)
        state = state._replace(fits=fits, optimisers=optimisers, updates=count + 1)
        return state, {"model/training_error": errors.mean()}

    def check(self, state: State, batch: Rows, key: jax.Array) -> tuple[State, Metrics]:
        """Runs both kinds free on long windows, chooses one, and sets the intervals."""
        longest = np.maximum(np.multiply(_CHECK_RUNS, batch.reward.shape[1]), 8).astype(np.int32)
        runs, folds = self._runs(state, batch, jnp.asarray(longest))
        rate = state.simulator.constants.rate
        members = self.model.unflatten(state.fits)
        each = jax.vmap(jax.vmap(lambda own: self.model.errors(own, rate, runs)))(members)
        is_own = folds == jnp.arange(self.members)[:, None, None]
        errors = jnp.sum(each, 1, where=is_own[..., None]).reshape(2, folds.size, -1)
        horizons = jnp.where(runs.restarts, -1, runs.horizon).ravel()
        spreads = each.std(1).reshape(errors.shape)
        intervals, usual = jax.vmap(_intervals, (0, 0, None))(errors, spreads, horizons)

        # The mean square alone would turn on one rare event, which a single member has not seen.
        roots = jnp.sqrt(jnp.abs(errors) + _ROUNDING).mean(1, where=horizons[:, None] >= 0)
        typical = jnp.exp(2 * jnp.log(roots).mean(1))
        is_better = typical[_NETWORK] < _NEEDED_GAIN * typical[_LINEAR]
        is_linear = ~(is_better & (usual[_NETWORK] < _ALLOWED_LOSS * usual[_LINEAR]))
        both = Ensemble(members, intervals)
        kinds = jnp.where(is_linear, _LINEAR, _NETWORK), _LINEAR
        chosen, plain = (jax.tree.map(operator.itemgetter(kind), both) for kind in kinds)
        simulator = Simulator(state.simulator.constants, chosen, plain, is_linear)
        metrics = {"model/linear_error": typical[_LINEAR], "model/network_error": typical[_NETWORK]}
        return state._replace(simulator=simulator), metrics

    def _runs(self, state: State, batch: Rows, longest: jax.Array) -> tuple[Runs, jax.Array]:
        """A batch as free runs, and the member, [T, B], that leaves out each row."""
        constants, members = state.simulator.constants, self.members
        outputs = constants.outputs(self.vectors.vector(batch.observation, batch_rank=2))
        inputs = constants.inputs(batch.action)
        outputs = glitches.removed(outputs, inputs, batch.is_first, constants.glitch_limits)
        runs = self.model.runs(constants, outputs, inputs, batch.is_first, longest)
        block = jnp.clip(state.rows // (max(_BLOCKS // members, 1) * members), *_BLOCK_ROWS)
        return runs, batch.extras[PLACE].T // jnp.minimum(block, state.rows // members) % members

    def act(
        self, policy: PyTree, carry: PyTree, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        raise UserError(f"sysid has no policy: {self.config.lacks_policy}")

    def policy(self, state: State) -> Params:
        return state.simulator.chosen.members

    def predictor(self) -> SysIDPredictor:
        return SysIDPredictor(self.model, self.vectors)


def _error_sizes(errors: jax.Array, horizons: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The root mean square of `errors`, [N, P]: by horizon, [OCTAVES, P], and as one number.

    Rows with a negative horizon are left out.
    """
    chex.assert_shape(horizons, (len(errors),))
    is_within = (horizons >= 0) & (octave(horizons) == jnp.arange(OCTAVES)[:, None])
    counts = is_within.sum(1, keepdims=True)
    squares = product(is_within.astype(errors.dtype), errors**2)
    overall = jnp.sqrt(squares.sum(0) / jnp.maximum(counts.sum(), 1)) + _ROUNDING
    # An octave may have few runs, and a lucky one must not make its errors count for much.
    by_octave = jax.lax.cummax(jnp.sqrt(squares / jnp.maximum(counts, 1)))
    return jnp.maximum(by_octave, _LEAST_SHARE * overall), jnp.exp(jnp.log(overall).mean())


def _intervals(
    errors: jax.Array, spreads: jax.Array, horizons: jax.Array
) -> tuple[Intervals, jax.Array]:
    """Those that cover 90% of `errors`, where members differ by `spreads`, and the errors' size.

    Both arrays are [N, P].
    """
    units, usual = _error_sizes(errors, horizons)
    plain = Intervals(units, jnp.ones(errors.shape[1]))
    scores = jnp.abs(errors) / plain.half_widths(horizons, spreads)
    factor = jnp.nanquantile(jnp.where(horizons[:, None] < 0, jnp.nan, scores), _COVERAGE, 0)
    return Intervals(units, jnp.nan_to_num(factor, nan=1)), usual
