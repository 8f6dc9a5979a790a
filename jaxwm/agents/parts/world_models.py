"""What world models share: the hooks for a variant, an RSSM's predictor, and ready-made reports."""

import abc
import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import (
    Arrays,
    Evaluation,
    Histograms,
    Outcome,
    Prediction,
    Predictor,
    Report,
    Traces,
    Video,
    count_of,
)
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.aliases import Params, PyTree
from jaxwm.data import rows
from jaxwm.data.rows import Rows
from jaxwm.integers import round_up
from jaxwm.nn.rssm import RSSM, Latent


class LatentHooks:
    """Methods for a subclass to override. They may read `self.config` and `self.spec`."""

    def encoder(self) -> nn.Module | None:
        """A network in place of the usual encoder, from a dict of observations to [..., E]."""
        return None

    def extra_params(self, key: jax.Array, latent: Latent) -> dict[str, Params]:
        """Further networks by name, which learn with the model. `latent`, [1, ...], is a sample."""
        return {}

    def latent_losses(self, params: Params, batch: Rows, latents: Latent) -> Arrays:
        """Further scalar losses by name, on the `latents`, [B, T, ...], that were filtered."""
        return {}


class RSSMPredictor(Predictor):
    """The predictor of a model that filters with the RSSM in its parameters' `rssm`."""

    def __init__(self, rssm: RSSM, action_size: int) -> None:
        self._rssm = rssm
        self._action_size = action_size

    @abc.abstractmethod
    def embed(self, weights: TrainState, observation: Arrays) -> jax.Array:
        """The embedding, [..., E], of observations as the replay holds them, [..., *shape]."""

    @abc.abstractmethod
    def noise(self, key: jax.Array, count: int) -> jax.Array:
        """What the RSSM takes to sample `count` states, [count, state]."""

    @abc.abstractmethod
    def outcome(self, params: Params, latent: Latent) -> Outcome:
        """What the heads say of `latent`, [..., *]."""

    def observe(
        self, weights: TrainState, observation: Arrays, latent: PyTree, action: PyTree, key: PyTree
    ) -> Latent:
        if latent is None or action is None:
            latent = self._rssm.initial(count_of(observation))
            action = jnp.zeros((count_of(observation), self._action_size))
        embedding, noise = self.embed(weights, observation), self._noise_or_zeros(key, latent)
        return self._rssm.filter(weights.params["rssm"], latent, embedding, action, noise)

    def step(self, weights: TrainState, latent: Latent, action: jax.Array, key: PyTree) -> Outcome:
        noise = self._noise_or_zeros(key, latent)
        latent, _ = self._rssm.imagine(weights.params["rssm"], latent, action, noise)
        return self.outcome(weights.params, latent)

    def features(self, latent: Latent) -> jax.Array:
        return latent.features

    def predict(
        self, state: TrainState, carry: PyTree, rows: Rows, known: jax.Array
    ) -> tuple[PyTree, Prediction]:
        """The function that `predictions` takes. It follows the likeliest latent states."""
        embedding = self.embed(state, rows.observation)
        noise = jnp.zeros((*known.shape, self._rssm.state_size))
        latents, _ = self._rssm.observe(
            state.params["rssm"], carry.latent, embedding, rows.action, rows.is_first, noise, known
        )
        carry = carry._replace(latent=jax.tree.map(lambda x: x[:, -1], latents))
        reward = self.outcome(state.params, latents).reward
        return carry, Prediction(self.decode(state, latents), reward)

    def _noise_or_zeros(self, key: jax.Array | None, latent: Latent) -> jax.Array:
        return jnp.zeros_like(latent.state) if key is None else self.noise(key, len(latent.state))


# Ready-made parts for an agent's `report`.

# Episodes of every length go through one compiled call, in pieces of these sizes.
_STEPS_PER_METRICS_CALL = 1024
_ROWS_PER_PREDICTION_CALL = 32
_CLIP_ROWS_STEP = 64
# How much is shown.
_MAX_RECONSTRUCTED_ROWS = 1001
_OPEN_LOOP_ROWS = 50
_MAX_VECTOR_PANELS = 11
_MAX_CLIP_ROWS = 256
_MAX_SEQUENCES = 16

Comparison = tuple[Rows, Prediction]


def model_metrics(assess: Callable, state: PyTree, evaluation: Evaluation) -> Report:
    """The mean of each of `assess(state, batch)` over the scored episodes, if it is finite.

    The batch holds steps, [B, 2, ...], or windows if the agent learns from those.
    """
    if not evaluation.scored:
        return {}
    joined = rows.concatenate(evaluation.scored)
    windows: np.ndarray = np.flatnonzero(~joined.is_first)[:, None] + [-1, 0]
    size = _STEPS_PER_METRICS_CALL
    if draw := evaluation.windows:
        # One batch of the training size, since a contrastive loss depends on it. Windows that
        # overlapped would offer a frame as its own negative.
        size = draw.size
        count = len(joined.reward) // draw.length
        chosen = np.arange(min(size, count)) * count // max(min(size, count), 1)
        windows = chosen[:, None] * draw.length + np.arange(draw.length)
    means = dict[str, float]()
    for start in range(0, len(windows), size):
        own = windows[start : start + size]
        batch = joined.map(operator.itemgetter(own)).padded(size)
        for name, value in evaluation.compile(assess)(state, batch).items():
            means[name] = means.get(name, 0) + float(value) * len(own) / len(windows)
    return {name: mean for name, mean in means.items() if np.isfinite(mean)}


def predicted_rewards(evaluation: Evaluation) -> Traces | None:
    """Each episode's rewards beside the extra `predicted_reward`, if the agent gives it."""
    pairs = {}
    for number, extras in enumerate(evaluation.extras):
        if extras and "predicted_reward" in extras[0]:
            predicted = np.array([own["predicted_reward"] for own in extras])
            pairs[f"Episode {number}"] = evaluation.shown[number].reward[1:], predicted
    return Traces(pairs) if pairs else None


def predictions(predict: Callable, carry: PyTree, state: PyTree, evaluation: Evaluation) -> Report:
    """A world model beside reality: reconstructions, an open loop, and the extra `plan`, [H, A].

    `predict(state, carry, rows, known)` follows `rows`, [1, T, ...], and sees only the observations
    that `known`, [1, T], marks. It returns the carry for the next rows, and a `Prediction`.
    """

    def compare(real: Rows, known: int) -> Comparison:
        length = len(real.reward)
        padded = real.padded(round_up(length, _ROWS_PER_PREDICTION_CALL))
        memory = jax.device_get(carry)
        parts = []
        for numbers in np.arange(len(padded.reward)).reshape(-1, 1, _ROWS_PER_PREDICTION_CALL):
            piece = padded.map(operator.itemgetter(numbers))
            result = evaluation.compile(predict)(state, memory, piece, numbers < known)
            memory, part = jax.device_get(result)
            parts.append(part)
        return real, jax.tree.map(lambda *x: np.concatenate(x, 1)[0, :length], *parts)

    def reconstructions() -> Video:
        heads = [real.map(lambda x: x[:_MAX_RECONSTRUCTED_ROWS]) for real in evaluation.shown]
        clips = _cameras([compare(real, _MAX_RECONSTRUCTED_ROWS) for real in heads])
        return Video(clips, saves_frames=evaluation.frames)

    @functools.cache
    def open_loop() -> Comparison:
        length = evaluation.context + _OPEN_LOOP_ROWS
        return compare(evaluation.shown[0].map(lambda x: x[:length]), evaluation.context)

    if not evaluation.shown:
        return {}
    report: Report = {"rewards": lambda: predicted_rewards(evaluation)}
    if any(x.ndim == 4 for x in evaluation.shown[0].observation.values()):
        report["evaluation"] = reconstructions
    report["open_loop"] = lambda: Video(_cameras([open_loop()]), fps=8, still="strip")
    report["open_loop_values"] = lambda: _values(open_loop(), 0)
    extras = evaluation.extras[0]
    if not (extras and "plan" in extras[0] and evaluation.replay):
        return report
    decision = max(min(evaluation.plan_step, len(extras) - len(extras[0]["plan"])), 0)
    actions = [*evaluation.shown[0].action[1 : decision + 1], *extras[decision]["plan"]]
    replay = evaluation.replay

    @functools.cache
    def plan() -> Comparison:
        return jax.tree.map(lambda x: x[decision:], compare(replay(actions), decision + 1))

    report["plan"] = lambda: Video(_cameras([plan()]), fps=8, still="strip", saves_frames=True)
    return report | {"plan_values": lambda: _values(plan(), decision)}


def illustrations(
    illustrate: Callable, samples: Callable, state: PyTree, evaluation: Evaluation
) -> Report:
    """An agent's own videos of the shown episodes and of a training batch, and histograms.

    `illustrate(state, rows, known, key)` gives uint8 clips, [1, T, H, W, C], of `rows`, each under
    "<order> <title>". An open loop sees only what `known`, [1, T], marks. There is a `key` for
    training data. `samples(state, batch, key)` gives the values for histograms.
    """
    training_batch = functools.cache(evaluation.training_batch)

    def column(real: Rows, length: int, key: jax.Array | None) -> dict[str, np.ndarray]:
        known = np.arange(length)[None] < evaluation.context
        padded = real.padded(length).map(lambda x: x[None])
        clips = jax.device_get(evaluation.compile(illustrate)(state, padded, known, key))
        return {title: x[0, : x.shape[1] - length + len(real.reward)] for title, x in clips.items()}

    def video(columns: Sequence[dict[str, np.ndarray]]) -> Video:
        clips = [[own[title] for own in columns] for title in columns[0]]
        titles = [title.partition(" ")[2] for title in columns[0]]
        return Video(clips, titles, fps=20, still="middle", saves_frames=evaluation.frames)

    def of_episodes() -> Video:
        heads = [real.map(lambda x: x[:_MAX_CLIP_ROWS]) for real in evaluation.shown]
        length = round_up(max(len(real.reward) for real in heads), _CLIP_ROWS_STEP)
        return video([column(real, length, None) for real in heads])

    def of_batch() -> Video | None:
        if (batch := training_batch()) is None:
            return None
        size, length = batch.reward.shape
        sequences = [batch.map(operator.itemgetter(i)) for i in range(min(size, _MAX_SEQUENCES))]
        return video([column(x, length, jax.random.key(i)) for i, x in enumerate(sequences)])

    def histograms() -> Histograms | None:
        if (batch := training_batch()) is None:
            return None
        values = evaluation.compile(samples)(state, batch, jax.random.key(0))
        return Histograms(jax.device_get(values))

    return {"validation": of_episodes, "batch": of_batch, "histograms": histograms}


def _cameras(comparisons: Sequence[Comparison]) -> list[list[np.ndarray]]:
    """A column per episode, and for each camera a real row above a predicted one."""
    keys = [key for key, x in comparisons[0][0].observation.items() if x.ndim == 4]
    return [[x[side].observation[key] for x in comparisons] for key in keys for side in (0, 1)]


def _values(comparison: Comparison, first: int) -> Traces:
    """The real and the predicted reward, and the first entries of the vectors."""
    real, predicted = comparison
    entries = (
        (f"{key}[{i}]", (x[:, i], predicted.observation[key][:, i]))
        for key, x in real.observation.items()
        if x.ndim == 2 and key in predicted.observation
        for i in range(x.shape[1])
    )
    pairs = {"reward": (real.reward, predicted.reward)}
    return Traces(pairs | dict(itertools.islice(entries, _MAX_VECTOR_PANELS)), first)
