"""Scores a world model on recorded rows: it reads a few, and predicts the rest from the actions."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxwm.agents.base import Arrays
from jaxwm.agents.sysid import linear
from jaxwm.agents.sysid.linear import Series
from jaxwm.aliases import Json, PyTree
from jaxwm.backend.platforms import jit
from jaxwm.data.rows import Rows
from jaxwm.errors import UserError
from jaxwm.inference.rollouts import Rollouts

USUAL_CONTEXT = 50
# Runs go through one compiled call in pieces of this many, and of this many steps.
_RUNS, _STEPS, _STEPS_OF_FRAMES = 32, 256, 8
_STARTS = 64
_MAX_HORIZON = 256
_SAMPLES = 32
# With samples, intervals are checked on the first steps of a few runs.
_SAMPLED_RUNS, _SAMPLED_STEPS = 16, 2048
_MAX_LINEAR_COLUMNS = 128
_REWARD = "reward"

MODEL, LINEAR, UNCHANGED = "model", "linear model", "nothing changes"


class Trace(NamedTuple):
    """One free run, each array [T, C]. For a frame, `real` is 0 and the others are errors."""

    real: np.ndarray
    predicted: dict[str, np.ndarray]  # By the three names above, where there is such a model.
    interval: tuple[np.ndarray, np.ndarray] | None


@dataclasses.dataclass(frozen=True)
class Scores:
    """Root mean square errors in C columns, in their own units."""

    columns: list[str]
    context: int
    rows: int  # That were predicted.
    errors: dict[str, np.ndarray]  # [C], of running free to the end of each episode.
    by_horizon: dict[str, np.ndarray]  # [H, C], from many starts.
    coverage: np.ndarray | None  # [C]: the share of the rows within the 90% intervals.
    longest: Trace

    @property
    def relative_error(self) -> float:
        """The model's error over that of no change, as a mean over the columns that change."""
        changes = self.errors[UNCHANGED] > 0
        return (
            float(np.mean(self.errors[MODEL][changes] / self.errors[UNCHANGED][changes]))
            if changes.any()
            else 0.0
        )

    def by_column(self) -> dict[str, dict[str, float]]:
        """Under the name of each figure, its value in each column that has one."""
        names = {MODEL: "rmse", LINEAR: "linear_rmse", UNCHANGED: "unchanged_rmse"}
        figures = {names[kind]: x for kind, x in self.errors.items()}
        figures |= {} if self.coverage is None else {"coverage": self.coverage}
        return {
            name: {k: x for k, x in zip(self.columns, own.tolist(), strict=True) if not np.isnan(x)}
            for name, own in figures.items()
        }

    def to_json(self) -> dict[str, Json]:
        """What `jaxwm evaluate --dataset --json` prints."""
        curves = self.by_horizon[MODEL]
        horizons = [2**n for n in range(len(curves).bit_length())]
        by_horizon = dict(
            zip(self.columns, curves[np.subtract(horizons, 1)].T.tolist(), strict=True)
        )
        counts = {"rows": self.rows, "context": self.context}
        return counts | self.by_column() | {"horizons": horizons, "rmse_by_horizon": by_horizon}


def usual_context(lengths: np.ndarray) -> int:
    """The rows that a model reads first, for episodes of these lengths."""
    return min(max(int(np.median(np.repeat(lengths, lengths))) // 4, 1), USUAL_CONTEXT)


def episode_lengths(rows: Rows) -> np.ndarray:
    """The rows of each episode in [N, ...]."""
    return np.diff(np.flatnonzero(rows.is_first), append=len(rows.is_first))


class FreeRuns:
    """Scores weights on `rows`, [N, ...]. A linear model is fitted to `training()`, if needed."""

    def __init__(
        self,
        rollouts: Rollouts,
        rows: Rows,
        has_rewards: bool,
        context: int | None,
        training: Callable[[], Rows | None],
        quick: bool = False,
    ) -> None:
        self._rollouts, self._rows, self._training = rollouts, rows, training
        spec = rollouts.spec
        decodes = not rollouts.predictor.lacks_observations
        self._vectors, self._images = (x * decodes for x in (spec.vectors, spec.images))
        self._has_rewards = has_rewards and not rollouts.lacks_rewards
        if not (decodes or self._has_rewards):
            rollouts.require_observations()
        names = [
            f"{x.key}[{i}]" if x.shape[0] > 1 else x.key
            for x in self._vectors
            for i in range(x.shape[0])
        ]
        names = list(spec.columns.outputs) if spec.columns and decodes else names
        self._columns = names + [_REWARD] * self._has_rewards + [x.key for x in self._images]

        lengths = episode_lengths(rows)
        self._context = context or usual_context(lengths)
        is_long = lengths > self._context
        if not is_long.any():
            raise UserError(
                f"the model reads {self._context} rows before it predicts, and no episode is "
                "longer; lower evaluation.context"
            )
        order = np.argsort(-lengths[is_long], kind="stable")
        #: The first predicted row of each episode, and how many are, from the longest.
        self._firsts = np.flatnonzero(rows.is_first)[is_long][order] + self._context
        self._counts = lengths[is_long][order] - self._context
        self._observe = jit(rollouts.observed, quick=True)
        self._advance = jit(self._advanced, quick)

    def score(self, weights: PyTree, check: Callable[[], None] = lambda: None) -> Scores:
        """The scores of a predictor's `weights`. It calls `check` now and then."""
        squares: dict[str, np.ndarray] = {}
        covered = np.zeros((2, len(self._columns)))
        longest = None
        for number, trace in enumerate(self._traces(weights, self._firsts, self._counts, check)):
            if trace.interval is None and number < _SAMPLED_RUNS:
                trace = trace._replace(interval=self._sampled(weights, number))
            longest = longest or trace
            for kind, predicted in trace.predicted.items():
                squares[kind] = squares.get(kind, 0) + np.sum((predicted - trace.real) ** 2, 0)
            if trace.interval:
                low, high = trace.interval
                real = trace.real[: len(low)]
                covered += np.sum([(low <= real) & (real <= high), np.isfinite(low)], 1)
        assert longest
        count = int(self._counts.sum())
        errors = {kind: np.sqrt(total / count) for kind, total in squares.items()}
        coverage = covered[0] / np.where(covered[1], covered[1], np.nan) if covered.any() else None
        by_horizon = self._by_horizon(weights, check)
        return Scores(self._columns, self._context, count, errors, by_horizon, coverage, longest)

    def _by_horizon(self, weights: PyTree, check: Callable[[], None]) -> dict[str, np.ndarray]:
        usual = int(np.median(np.repeat(self._counts, self._counts)))
        steps = min(max(usual // 2, 1), _MAX_HORIZON)
        spans = zip(self._firsts, self._counts - steps + 1, strict=True)
        starts = np.concatenate([first + np.arange(count) for first, count in spans])
        starts = np.unique(starts[np.arange(_STARTS) * len(starts) // _STARTS])
        traces = list(self._traces(weights, starts, np.full(len(starts), steps), check))
        return {
            kind: np.sqrt(np.mean([(x.predicted[kind] - x.real) ** 2 for x in traces], 0))
            for kind in traces[0].predicted
        }

    def _traces(
        self, weights: PyTree, firsts: np.ndarray, counts: np.ndarray, check: Callable[[], None]
    ) -> Iterator[Trace]:
        """The runs that start at `firsts`. `counts` must not rise."""
        plain = self._rollouts.predictor.as_linear(weights)
        for start in range(0, len(firsts), _RUNS):
            check()
            own, lengths = firsts[start : start + _RUNS], counts[start : start + _RUNS]
            places = self._places(own, 0, lengths[0])
            predicted, widths = self._predicted(weights, own, lengths)
            others = {UNCHANGED: self._unchanged(places)}
            if plain is not None:
                others[LINEAR] = self._predicted(plain, own, lengths)[0]
            elif self._linear:
                others[LINEAR] = self._linear(self._places(own, -self._context, lengths[0]))
            real = self._with_frames(self._values(self._rows)[places], 0)
            for i, length in enumerate(lengths):
                mean = predicted[i, :length]
                interval = (
                    None
                    if widths is None
                    else (mean - widths[i, :length], mean + widths[i, :length])
                )
                kinds = {MODEL: mean} | {
                    k: others[k][i, :length] for k in (LINEAR, UNCHANGED) if k in others
                }
                yield Trace(real[i, :length], kinds, interval)

    def _predicted(
        self, weights: PyTree, firsts: np.ndarray, counts: np.ndarray, seed: int | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Predictions, [B, T, C], and any half widths."""
        rows, spec, count = self._rows, self._rollouts.spec, len(firsts)
        firsts, counts = np.resize(firsts, _RUNS), np.resize(counts, _RUNS)
        seeds = np.random.default_rng(seed)

        def next_seed() -> np.ndarray | None:
            return None if seed is None else seeds.integers(2**32, size=(), dtype=np.uint32)

        latent = None
        for places in self._places(firsts, -self._context, 0).T:
            observation = {key: x[places] for key, x in spec.inputs_in(rows.observation).items()}
            action = None if latent is None else rows.action[places]
            latent = self._observe(weights, observation, latent, action, next_seed())
        parts = []
        size = _STEPS_OF_FRAMES if self._images else _STEPS
        for step in range(0, counts[0], size):
            # After its end, a run holds its last action.
            places = np.minimum(
                self._places(firsts, step, step + size + 1), (firsts + counts - 1)[:, None]
            )
            frames = {x.key: rows.observation[x.key][places[:, :-1]] for x in self._images}
            latent, part = self._advance(weights, latent, rows.action[places], frames, next_seed())
            parts.append(jax.tree.map(lambda x: np.asarray(x)[:count], part))
        return jax.tree.map(lambda *x: np.concatenate(x, 1, dtype=float)[:, : counts[0]], *parts)

    def _advanced(
        self, weights: PyTree, latent: PyTree, actions: jax.Array, frames: Arrays, seed: PyTree
    ) -> tuple[PyTree, tuple[jax.Array, jax.Array | None]]:
        rollouts = self._rollouts
        steps, last = rollouts.rolled_out(weights, latent, actions[:, :-1], seed, actions[:, -1])
        decoded = rollouts.decoded(weights, steps.latent) if self._vectors or frames else {}
        parts = [decoded[x.key] for x in self._vectors] + [
            steps.reward[..., None]
        ] * self._has_rewards
        parts += [_distance(decoded[x.key], frames[x.key]) for x in self._images]
        widths = None
        if rollouts.predictor.has_intervals:
            each = rollouts.decoded(weights, steps.latent, widths=True)
            widths = jax.numpy.concatenate([each[x.key] for x in self._vectors], -1)
        return last, (jax.numpy.concatenate(parts, -1), widths)

    def _sampled(self, weights: PyTree, number: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The middle 90% of the samples of one run, if the model's samples differ."""
        if not (self._vectors or self._has_rewards):
            return None
        firsts = np.full(_SAMPLES, self._firsts[number])
        counts = np.full(_SAMPLES, min(self._counts[number], _SAMPLED_STEPS))
        samples = self._predicted(weights, firsts, counts, seed=number)[0]
        samples[..., len(self._columns) - len(self._images) :] = np.nan
        low, high = np.quantile(samples, [0.05, 0.95], 0, method="weibull")
        return (low, high) if (high > low).any() else None

    def _unchanged(self, places: np.ndarray) -> np.ndarray:
        last = places[:, :1] - 1
        values = self._values(self._rows)[last].repeat(places.shape[1], 1)
        cameras = (self._rows.observation[x.key] for x in self._images)
        errors = [
            np.stack([_distance(x[a], x[b]) for a, b in zip(last, places, strict=True)])
            for x in cameras
        ]
        return np.concatenate([values, *errors], -1)

    @functools.cached_property
    def _linear(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """From the places of a context and what follows, to a linear model's predictions."""
        size = len(self._columns) - len(self._images)
        training = self._training() if 0 < size <= _MAX_LINEAR_COLUMNS else None
        with contextlib.suppress(UserError):  # There may be too few rows.
            if training is not None:
                series, moments = Series.standardised(
                    training._replace(observation={"": self._values(training)})
                )
                structure = linear.choose_structure(series)
                return functools.partial(
                    self._simulated, linear.fit(series, structure), structure, moments
                )
        return None

    def _simulated(
        self, model: linear.Linear, structure: linear.Structure, moments: tuple, places: np.ndarray
    ) -> np.ndarray:
        mean, std, input_mean, input_std = moments
        outputs = (self._values(self._rows)[places[:, : self._context]] - mean) / std
        inputs = (self._rows.action[places] - input_mean) / input_std
        return self._with_frames(
            linear.simulate(model, structure, outputs, inputs) * std + mean, np.nan
        )

    def _values(self, rows: Rows) -> np.ndarray:
        """The columns that are not frames, [N, ...]."""
        parts = [rows.observation[x.key] for x in self._vectors] + [
            rows.reward[:, None]
        ] * self._has_rewards
        return np.hstack([np.zeros((len(rows.reward), 0), np.float32), *parts])

    def _with_frames(self, values: np.ndarray, filler: float) -> np.ndarray:
        widths = (0, 0), (0, 0), (0, len(self._images))
        return np.pad(values.astype(float), widths, constant_values=filler)

    def _places(self, firsts: np.ndarray, start: int, stop: int) -> np.ndarray:
        return np.minimum(firsts[:, None] + np.arange(start, stop), len(self._rows.reward) - 1)


def _distance(first: PyTree, second: PyTree) -> PyTree:
    """[..., 1]: the root mean square difference of frames, [..., H, W, C], in levels of a byte."""
    return (((first.astype(np.float32) - second) ** 2).mean((-3, -2, -1)) ** 0.5)[..., None]
