"""Scores and shows a run that has no environment, by its predictions of held-out rows."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

from jaxwm.aliases import PyTree
from jaxwm.data.selection import TailSplit
from jaxwm.evaluation import free_runs, predictions, tasks
from jaxwm.evaluation.latent_runs import is_only_latent, scorer_of
from jaxwm.evaluation.reports import write_pictures
from jaxwm.inference.rollouts import Rollouts
from jaxwm.reporting import console, figures
from jaxwm.training.reporter import Reporter, Result
from jaxwm.training.run import Run

log = logging.getLogger(__name__)


class HeldOut:
    """Scores predictions of `dataset.test`, or of the last rows of a run's own dataset."""

    def __init__(self, run: Run, split: TailSplit) -> None:
        config, spec = run.config, run.pool.spec
        predictor = run.agent.predictor()
        assert predictor
        self.predictor = predictor
        context = config.evaluation.context
        if config.dataset.test:
            rows, has_rewards = tasks.read_rows(config.dataset.test, config, spec)
        elif is_only_latent(predictor):
            rows, has_rewards = split.held_out_rows(0), False
        else:
            context = context or free_runs.usual_context(split.lengths)
            rows, has_rewards = split.held_out_rows(context), spec.has_rewards
        training = functools.partial(split.training_rows, predictions.LINEAR_ROWS)
        rollouts, quick = Rollouts(predictor, spec, config.name), config.quick_compile
        self.score = scorer_of(rollouts, rows, has_rewards, context, training, quick).score


class PredictionReporter(Reporter):
    """The reporter of such a run."""

    def __init__(
        self, folder: Path, run: Run, require_newest: Callable[[], None], held_out: HeldOut
    ) -> None:
        super().__init__(folder, run, require_newest)
        self._held_out = held_out

    def evaluate(self, policy: Callable[[], PyTree], check: Callable[[], None]) -> Result:
        weights = self._weights()
        scores = self._held_out.score(weights, check)
        has_chosen = self._held_out.predictor.as_linear(weights) is not None
        self.diagnoses = list(predictions.diagnose(scores, has_chosen))
        by_column = scores.by_column()
        row = {f"eval/{name}/{k}": x for name, own in by_column.items() for k, x in own.items()}
        row |= {"eval/relative_error": scores.relative_error, "eval/rows": scores.rows}
        table = console.aligned(console.error_table(by_column))
        summary = f"errors in free runs over {scores.rows:,} held-out rows:\n{table}"
        draw = functools.partial(write_pictures, report=predictions.pictures(scores))
        return Result(-scores.relative_error, row, summary, draw)

    def _notes(self) -> list[str]:
        notes = [self._held_out.predictor.describe(self._weights())]
        if self._run.phases[-1].learns_from_holdout:
            notes.append(
                "The scores are of a trial that had not seen the held-out rows. The final model "
                "goes on from it, and learns from those too."
            )
        return list(filter(None, notes))

    def conclude(self) -> None:
        for note in self._notes():
            log.info("%s", note)
        steps = figures.picture_steps(self._folder)
        if self._run.phases[-1].learns_from_holdout and steps:
            self._write_page(figures.picture_folder(self._folder, steps[-1]))

    def _weights(self) -> PyTree:
        run = self._run
        return self._held_out.predictor.weights(run.devices.one_copy(run.learner.state))
