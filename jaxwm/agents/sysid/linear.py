"""Fits a linear state-space model in closed form, and finds a log's order, delay and time scale.

The method is N4SID (Van Overschee and De Moor 1994). It runs on the host, since a finely sampled
log needs float64.
"""

from typing import NamedTuple

import numpy as np

from jaxwm.agents.sysid import glitches
from jaxwm.data.rows import Rows
from jaxwm.errors import UserError

# A regression has at most this many rows, and this many numbers.
_MAX_ROWS, _MAX_NUMBERS = 20_000, 2_000_000
_MAX_PAST = 16
_ROWS_PER_COEFFICIENT = 6
_MAX_DELAY = 100
_MAX_ORDER = 12
_TRIAL_RUNS, _TRIAL_STEPS = 256, 128
# Reading a row's own inputs must cut the error of the next reading to this share.
_FEEDTHROUGH_GAIN = 0.8
# Directions with less than this share of the largest variance hold only rounding.
_RIDGE = 1e-10
MIN_ROWS = 40


class Series(NamedTuple):
    """Standardised rows of whole episodes. As in `Rows`, a row's inputs led to its outputs."""

    outputs: np.ndarray  # [N, P].
    inputs: np.ndarray  # [N, M].
    is_first: np.ndarray  # [N].

    @classmethod
    def standardised(cls, rows: Rows) -> tuple["Series", tuple[np.ndarray, ...]]:
        """The vectors and actions of `rows`, [N, ...], and the mean and deviation of each."""
        outputs = np.hstack([x for _, x in sorted(rows.observation.items())], dtype=float)
        taken = rows.action[~rows.is_first].astype(float)
        moments = [f(x, 0) for x in (outputs, taken) for f in (np.mean, _deviation)]
        inputs = (rows.action - moments[2]) / moments[3]
        return cls((outputs - moments[0]) / moments[1], inputs, rows.is_first), tuple(moments)

    def without_glitches(self) -> tuple["Series", np.ndarray]:
        """The series as a model should learn it, and the limits, [P + M], that found them."""
        limits = glitches.limits(self.outputs, self.inputs)
        return self._replace(outputs=glitches.removed(*self, limits)), limits

    @property
    def lengths(self) -> np.ndarray:
        """The rows of each episode."""
        return np.diff(np.flatnonzero(self.is_first), append=len(self.is_first))

    @property
    def usual_length(self) -> int:
        """The length of the episode that a row usually lies in."""
        return int(np.median(np.repeat(self.lengths, self.lengths)))

    def places(self, before: int, after: int, most: int) -> np.ndarray:
        """Up to `most` rows, evenly spread, that have so many steps of their episode each side."""
        age = np.arange(len(self.is_first)) - np.flatnonzero(self.is_first).repeat(self.lengths)
        found = np.flatnonzero((age >= before) & (age + after < self.lengths.repeat(self.lengths)))
        count = min(len(found), most)
        return found[np.arange(count) * len(found) // max(count, 1)]


class Structure(NamedTuple):
    """The sizes of a model, and the timing of its inputs."""

    states: int
    past: int  # The rows from which a state is estimated.
    delay: int  # Further rows before an input has any effect.
    feedthrough: bool  # Whether the next row's inputs, logged beside a reading, affect it.


class Linear(NamedTuple):
    """x' = x + [x, u', 1] dynamics, and y = [x, u, 1] output, where u needs feedthrough.

    The state is [past, 1] summary encoder. It has unit variance, and so has each summary.
    """

    summary: np.ndarray  # [past * (P + M) + 1, F].
    encoder: np.ndarray  # [F, X].
    dynamics: np.ndarray  # [X + M + 1, X].
    output: np.ndarray  # [X + M or 0 + 1, P].
    rate: np.ndarray  # [X], the usual change of each state in one row.
    backcast: np.ndarray  # [P + 1, (past + delay) * (P + M)], the likeliest past of a reading.

    @property
    def time_constant(self) -> float:
        """The rows in which its slowest mode falls to 1 / e."""
        change = self.dynamics[: len(self.rate)]
        slowest = np.abs(1 + np.linalg.eigvals(change)).max()
        return float(1 / max(1 - slowest, 1e-6))


def fit(series: Series, structure: Structure) -> Linear:
    """The linear model of this structure. It is never unstable."""
    return _realised(series, structure, _summary(series, structure))


def choose_structure(
    series: Series,
    states: int | None = None,
    past: int | None = None,
    delay: int | None = None,
    feedthrough: bool | None = None,
) -> Structure:
    """The structure that suits the series, with a value for each part that is none."""
    rows, outputs = series.outputs.shape
    if rows < MIN_ROWS or series.usual_length < 6:
        raise UserError(
            f"a model needs {MIN_ROWS} rows to learn from, in stretches of 6 or more, and there "
            f"are {rows:,} in stretches of about {series.usual_length:,}"
        )
    affordable = rows // (_ROWS_PER_COEFFICIENT * (outputs + series.inputs.shape[1]))
    past = past or max(min(affordable, series.usual_length // 12, _MAX_PAST), 1)
    if feedthrough is None:
        feedthrough = not delay and _has_feedthrough(series, min(past, 4))
    delays = [delay] if delay is not None else {0, 0 if feedthrough else _delay(series, past)}
    most = min(max(_MAX_ORDER, 3 * outputs), past * outputs)
    # Each further state has to cut the error by a share, which is larger in a short log. So does a
    # delay, which smooth inputs can feign.
    price = 1 + max(5 / np.sqrt(rows), 0.04) / np.sqrt(outputs)
    costs = {}
    for own in sorted(delays):
        summary = _summary(series, Structure(1, past, own, feedthrough))
        for order in [states] if states else range(outputs, most + 1):
            option = Structure(order, past, own, feedthrough)
            error = _trial(series, option, _realised(series, option, summary), past + max(delays))
            costs[option] = np.nan_to_num(error, nan=np.inf) * price ** (order + bool(own))
    return min(costs, key=costs.__getitem__)


def simulate(
    model: Linear, structure: Structure, outputs: np.ndarray, inputs: np.ndarray
) -> np.ndarray:
    """What follows `outputs`, [B, C, P], under `inputs`, [B, C + T, M]: [B, T, P]."""
    count, _, size = outputs.shape
    earlier = (_affine(outputs[:, 0]) @ model.backcast).reshape(count, -1, size + inputs.shape[2])
    outputs = np.concatenate([earlier[:, :-1, :size], outputs], 1)
    inputs = np.concatenate([earlier[..., size:], inputs[:, 1:], inputs[:, -1:]], 1)
    now, delay = outputs.shape[1], structure.delay
    past = outputs[:, now - structure.past :], inputs[:, now - structure.past - delay : now - delay]
    state = _affine(np.concatenate(past, 2).reshape(count, -1)) @ model.summary @ model.encoder
    steps = inputs.shape[1] - 1 - now
    pushes = _affine(inputs[:, now - delay :][:, :steps]) @ model.dynamics[structure.states :]
    transition = np.eye(structure.states) + model.dynamics[: structure.states]
    states = np.empty((count, steps, structure.states))
    for step in range(steps):
        states[:, step] = state = state @ transition + pushes[:, step]
    return _affine(states, *[inputs[:, now + 1 :]] * structure.feedthrough) @ model.output


def _deviation(values: np.ndarray, axis: int) -> np.ndarray:
    return np.where(np.ptp(values, axis) > 0, values.std(axis), 1)


def _affine(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([*parts, np.ones((*parts[0].shape[:-1], 1))], -1)


def _around(values: np.ndarray, places: np.ndarray, first: int, last: int) -> np.ndarray:
    """The rows from `first` to `last` after each of `places`: [places, rows, columns]."""
    return values[places[:, None] + np.arange(first, last + 1)]


def _flat(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([x.reshape(len(x), -1) for x in parts], 1)


def _regress(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    gram = inputs.T @ inputs
    ridge = _RIDGE * np.trace(gram) / len(gram) * np.eye(len(gram))
    return np.linalg.solve(gram + ridge, inputs.T @ targets)


def _residual(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return targets - inputs @ _regress(inputs, targets)


def _whitening(values: np.ndarray) -> np.ndarray:
    """[D, D]: gives centred `values`, [N, D], unit covariance."""
    variances, axes = np.linalg.eigh(values.T @ values / len(values))
    return axes / np.sqrt(np.abs(variances) + _RIDGE * max(variances[-1], 1))


def _size(errors: np.ndarray) -> float:
    """The geometric mean, over all other axes, of the root mean square along the first."""
    return float(np.exp(np.log(np.mean(errors**2, 0) + 1e-12).mean() / 2))


def _places(series: Series, before: int, after: int) -> np.ndarray:
    width = (before + after) * (series.outputs.shape[1] + series.inputs.shape[1])
    places = series.places(before, after, min(_MAX_ROWS, max(_MAX_NUMBERS // width, 8 * width)))
    if len(places) < 10:
        raise UserError(f"too few stretches of the log have the {before + after + 1} rows needed")
    return places


def _has_feedthrough(series: Series, lags: int) -> bool:
    places = _places(series, lags, 1)
    past = _around(series.outputs, places, -lags, -1), _around(series.inputs, places, 1 - lags, 0)
    known, target = _affine(_flat(*past)), series.outputs[places]
    fuller = np.hstack([known, series.inputs[places + 1]])
    count = series.inputs.shape[1]
    at_once, next_row = _regress(fuller, target)[-count:], _regress(known, target)[-count - 1 : -1]
    # A feedback loop also ties an input to the reading beside it, but with the opposite sign.
    is_causal = np.sum(at_once * next_row) > 0
    gain = _size(_residual(fuller, target)) / _size(_residual(known, target))
    return bool(is_causal and gain < _FEEDTHROUGH_GAIN)


def _delay(series: Series, lags: int) -> int:
    """Somewhat fewer than the newest inputs that tell nothing of the next reading."""
    count = series.inputs.shape[1]
    longest = min(_MAX_DELAY, series.usual_length // 8, len(series.inputs) // 12) // count
    places = _places(series, lags + longest, 0)
    inputs = _around(series.inputs, places, 1 - lags - longest, 0)
    known = _affine(_flat(_around(series.outputs, places, -lags, -1)))
    columns = np.hstack([known, _flat(inputs), series.outputs[places]])
    # One factorisation gives the error of every model that leaves out the newest inputs.
    gram = columns.T @ columns
    factor = np.linalg.cholesky(gram + _RIDGE * len(places) * np.eye(len(gram)))
    size = series.outputs.shape[1]
    left = np.cumsum(factor[-size:, ::-1] ** 2, 1)[:, size - 1 :: count][:, : longest + 1]
    dropped = count * np.arange(longest + 1)
    scores = np.log(left).mean(0) - 3 * dropped / len(places)  # Akaike's would be 2.
    found = int(scores.argmin())
    # A slow plant's first response hides in the noise, and states can stand in for a short delay.
    return 0 if found == longest or found < 7 else 3 * found // 4


def _past(series: Series, structure: Structure, places: np.ndarray) -> np.ndarray:
    inputs = _around(series.inputs, places - structure.delay, 1 - structure.past, 0)
    outputs = _around(series.outputs, places, 1 - structure.past, 0)
    return _affine(_flat(np.concatenate([outputs, inputs], 2)))


def _summary(series: Series, structure: Structure) -> np.ndarray:
    """[D + 1, D]: mixtures of the past, those first that say most about the future."""
    _, steps, delay, feedthrough = structure
    places = _places(series, steps + delay, steps + 1)
    past = _past(series, structure, places)[:, :-1]
    inputs = _affine(_flat(_around(series.inputs, places - delay, 1, steps + feedthrough)))
    future = _residual(inputs, _flat(_around(series.outputs, places, 1, steps)))
    unexplained = _residual(inputs, past)
    whitening = _whitening(unexplained)
    cross = (unexplained @ whitening).T @ future
    mixtures = whitening @ np.linalg.svd(cross)[0]
    mixtures /= np.maximum(np.std(past @ mixtures, 0), 1)
    return np.vstack([mixtures, -past.mean(0) @ mixtures])


def _realised(series: Series, structure: Structure, mixtures: np.ndarray) -> Linear:
    states, past, delay, feedthrough = structure
    summary = np.pad(mixtures, ((0, 0), (0, 3 * states)))[:, : 3 * states]
    places = _places(series, past + delay, 1)
    now, then = (_past(series, structure, places + x) @ summary[:, :states] for x in (0, 1))
    # These coordinates keep slow states apart from fast ones, such as a position from its speed.
    basis = _whitening(now)
    basis = basis @ np.linalg.eigh(basis.T @ (then - now).T @ (then - now) @ basis)[1]
    now, change = now @ basis, (then - now) @ basis
    inputs = series.inputs[places + 1 - delay]

    transition = np.eye(states) + _regress(_affine(now, inputs), change)[:states]
    poles, modes = np.linalg.eig(transition)
    if np.abs(poles).max() > 1:
        transition = np.real(modes * poles / np.maximum(np.abs(poles), 1) @ np.linalg.pinv(modes))
    free = transition - np.eye(states)
    dynamics = np.vstack([free, _regress(_affine(inputs), change - now @ free)])
    readings = series.outputs[places]
    output = _regress(_affine(now, *[series.inputs[places + 1]] * feedthrough), readings)
    earlier = (_around(x, places, 1 - past - delay, 0) for x in (series.outputs, series.inputs))
    backcast = _regress(_affine(readings), _flat(np.concatenate(list(earlier), 2)))
    encoder = np.pad(basis, ((0, 2 * states), (0, 0)))
    return Linear(summary, encoder, dynamics, output, change.std(0) + 1e-6, backcast)


def _trial(series: Series, structure: Structure, model: Linear, context: int) -> float:
    """The size of its errors in free runs."""
    steps = max(min(_TRIAL_STEPS, (series.usual_length - context) // 2), 1)
    places = series.places(context, steps, _TRIAL_RUNS)
    outputs, inputs = (_around(x, places, -context, steps) for x in series[:2])
    errors = simulate(model, structure, outputs[:, : context + 1], inputs) - outputs[:, -steps:]
    return _size(errors.reshape(-1, errors.shape[2]))
