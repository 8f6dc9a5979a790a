"""The one loop: update, log, evaluate and save as they fall due, then collect one tick."""

import logging
from typing import Any

from jaxwm.errors import Interrupted, UserError
from jaxwm.training import evaluation, seeds
from jaxwm.training.checkpoints import Checkpoints
from jaxwm.training.evaluation import Evaluator
from jaxwm.training.reporter import Reporter
from jaxwm.training.run import Run
from jaxwm.training.signals import StopRequest

log = logging.getLogger(__name__)


class Loop:
    """What is due follows from the run's counters alone, so it can stop and go on at any check."""

    def __init__(
        self,
        run: Run,
        evaluator: Evaluator,
        reporter: Reporter,
        checkpoints: Checkpoints,
        stop: StopRequest,
    ) -> None:
        self._run, self._config, self._checkpoints = run, run.config, checkpoints
        self._evaluator, self._reporter, self._stop = evaluator, reporter, stop
        self._evaluator.on_decision = lambda: self._check("evaluating")
        self._policy: Any = None

    def finish(self) -> None:
        """Trains to the end of the budget. A signal or a fault in the environment saves first."""
        try:
            while True:
                self._update()
                self._periodic_tasks()
                if self._run.is_finished:
                    return
                self._check("collecting")
                self._collect()
        except (Interrupted, UserError):
            if self._run.env_steps:  # An empty checkpoint would only tie the folder to a mistake.
                self._save()
                log.info("Saved at step %d. The same command resumes.", self._run.env_steps)
            raise

    def _update(self) -> None:
        run = self._run
        due = self._config.schedule.updates_due(run.scheduled_steps)
        for _ in run.learner.catch_up(due, run.stopwatch):
            self._policy = None
            if run.learner.counters.updates >= due:
                self._reporter.progress.mark_round(run.env_steps)
            self._check("updating")

    def _collect(self) -> None:
        run = self._run
        is_random = run.scheduled_steps < self._config.schedule.random_steps
        for tally in run.collector.tick(None if is_random else self._acting(), run.stopwatch):
            row = {"train/return": tally.reward, "train/length": tally.simulator_steps}
            if tally.predicted_reward is not None:
                row["train/predicted_return"] = tally.predicted_reward
            self._write(row)
            self._reporter.progress.latest_return = tally.reward
        self._reporter.show_live(run.pool, run.collector.observations[0])

    def _periodic_tasks(self) -> None:
        config, milestones, steps = self._config, self._run.milestones, self._run.env_steps

        def is_due(last: int, every: int) -> bool:
            return steps // every > last // every or last < steps >= config.steps

        if is_due(milestones.logged, config.log_every):
            self._log()
        is_best = is_due(milestones.evaluated, config.eval_every) and self._evaluate()
        if is_best or self._run.is_finished or is_due(milestones.saved, config.checkpoint_every):
            milestones.saved = steps
            self._save()

    def _log(self) -> None:
        run = self._run
        faults = {
            "faults/physics_errors": run.collector.counters.physics_errors,
            "faults/skipped_updates": run.learner.counters.skipped,
        }
        self._write(run.learner.take_metrics() | faults | run.stopwatch.take_metrics())
        run.milestones.logged = run.env_steps

    @seeds.global_generators_preserved()
    def _evaluate(self) -> bool:
        """Returns whether the policy is the best so far."""
        run, milestones, reporter = self._run, self._run.milestones, self._reporter
        with run.stopwatch("eval"):
            self._evaluator.physics_errors, count = 0, self._config.evaluation.episodes
            ended = self._evaluator.run(self._acting(), count, reporter.episodes_shown)
            episodes = sorted(ended, key=lambda episode: episode.number)
        row = evaluation.summarise([episode.tally for episode in episodes])
        self._write(row | {"eval/physics_errors": self._evaluator.physics_errors})
        score = row["eval/return"]
        log.info("Step %d: evaluation return %.1f over %d episodes.", run.env_steps, score, count)
        with run.stopwatch("report"):
            state = run.devices.for_acting(run.learner.state)
            reporter.show_evaluation(run.env_steps, state, episodes[: reporter.episodes_shown])
        is_best = milestones.best_return is None or score > milestones.best_return
        milestones.evaluated, milestones.latest_return = run.env_steps, score
        if is_best:
            milestones.best_return = score
        return is_best

    def _save(self) -> None:
        with self._run.stopwatch("save"):
            self._run.metrics_size = self._reporter.metrics.sync()
            self._run.save(self._checkpoints)

    def _acting(self) -> Any:
        if self._policy is None:
            self._policy = self._run.devices.for_acting(
                self._run.agent.policy(self._run.learner.state)
            )
        return self._policy

    def _write(self, values: dict[str, float]) -> None:
        run, updates = self._run, self._run.learner.counters.updates
        seconds = round(run.stopwatch.seconds, 3)
        self._reporter.write(
            {"env_steps": run.env_steps, "updates": updates, "seconds": seconds, **values}
        )

    def _check(self, activity: str) -> None:
        run = self._run
        self._reporter.progress.show(activity, run.env_steps, run.learner.counters.updates)
        self._stop.check()
