"""Measures what a diagnosis needs: random actions' return, the rewards, the model's error."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxwm.data.draws import Draw
from jaxwm.evaluation import model_check
from jaxwm.evaluation.diagnoses import Diagnosis, Evidence, diagnose
from jaxwm.evaluation.evaluator import Episode, Evaluator
from jaxwm.parallel.devices import jit
from jaxwm.runs import random_streams
from jaxwm.runs.random_streams import Purpose
from jaxwm.training.run import Run

# Early in a run, much would look wrong that only needs time.
_EARLIEST_SHARE = 0.5
_WINDOWS = 128
_WINDOWS_OF_FRAMES = 16


class Examiner:
    """Examines a run at its evaluations. Nothing that it does changes what is learned."""

    def __init__(self, run: Run, evaluator: Evaluator) -> None:
        self._run = run
        self._evaluator = evaluator
        self._predictor = predictor = run.agent.predictor()
        if predictor and model_check.can_be_checked(predictor, run.pool.spec):
            check = functools.partial(model_check.relative_error, predictor, run.pool.spec)
            self._check_model = jit(check, quick=True)
        else:
            self._predictor = None

    def examine(
        self, episodes: Sequence[Episode], latest: Mapping[str, float]
    ) -> tuple[dict[str, float], list[Diagnosis]]:
        """Further metrics of an evaluation, and what is wrong. `latest` has the run's metrics."""
        run, config = self._run, self._run.config
        random_returns = self._random_returns(len(episodes))
        metrics = {"eval/random_return": float(np.mean(random_returns))} if random_returns else {}
        if run.step < _EARLIEST_SHARE * (config.steps or config.updates):
            return metrics, []
        if (model_error := self._model_error()) is not None:
            metrics["eval/relative_model_error"] = model_error
        decisions = [episode.tally.decisions for episode in episodes]
        at_bounds = sum(episode.at_bounds for episode in episodes) / max(sum(decisions), 1)
        rewards, terminates = self._rewards()
        values = (latest.get(name) for name in ("critic/value", "critic/target"))
        is_of_task = config.agent.learns_from_rewards
        evidence = Evidence(
            returns=[episode.tally.reward for episode in episodes],
            random_returns=random_returns,
            longest_episode=max(decisions),
            at_bounds=None if run.pool.spec.action.choices else np.asarray(at_bounds),
            reward_range=(float(rewards.min()), float(rewards.max())) if len(rewards) else None,
            terminates=terminates,
            value=next(filter(None, values), None) if is_of_task else None,
            model_error=model_error,
        )
        return metrics, diagnose(evidence, config)

    def _random_returns(self, count: int) -> list[float] | None:
        """Those of an evaluation's episodes, which are played once in a run."""
        config, scores = self._run.config, self._run.scores
        # A factory may drive hardware, which only a run that explores it anyway may shake.
        if not (config.steps or config.dataset.collect or config.env.repeats_actions):
            return None
        if scores.random is None or len(scores.random) != count:
            ended = self._evaluator.at_random(config.evaluation.episodes)
            scores.random = [x.tally.reward for x in sorted(ended, key=lambda x: x.number)]
        return scores.random

    def _rewards(self) -> tuple[np.ndarray, bool]:
        """The rewards of all steps in the replay and the dataset, and whether any terminates."""
        run = self._run
        rewards, terminates = [], False
        for store in (run.replay, *([run.selection.rows] if run.selection else [])):
            slots, _ = store.slots_since(np.zeros_like(store.written))
            arrays = store.take(slots, ("reward", "is_first", "is_terminal"))
            rewards.append(arrays["reward"][~arrays["is_first"]])
            terminates |= bool(arrays["is_terminal"].any())
        return np.concatenate(rewards), terminates

    def _model_error(self) -> float | None:
        """On windows of the training data. A good policy's own episodes may hardly change."""
        run, sources = self._run, self._run.learner.sources
        size = _WINDOWS_OF_FRAMES if run.pool.spec.images else _WINDOWS
        length = model_check.CONTEXT + model_check.HORIZON
        draw = Draw("windows", size, length, "dataset" if run.selection else "replay")
        if not (self._predictor and length <= sources.store(draw).ring_size):
            return None
        if not sources.can_draw(draw):
            return None
        rng = random_streams.generator(run.config.seed, Purpose.REPORT, run.step, 1)
        windows = sources.draw(draw, [rng])._replace(extras={}).map(lambda x: x[0])
        weights = self._predictor.weights(run.devices.one_copy(run.learner.state))
        error = float(self._check_model(weights, windows))
        return error if math.isfinite(error) else None
