"""The one loop: run jobs, log, evaluate and save as they fall due, then move on by one tick."""

import functools
import logging
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from jaxwm.agents.schedule import Phase
from jaxwm.aliases import PyTree
from jaxwm.errors import Interrupted, UserError
from jaxwm.reporting.metrics import PHASE_MARK
from jaxwm.runs import random_streams
from jaxwm.runs.checkpoints import Saver
from jaxwm.runs.status import Heartbeat
from jaxwm.training.collector import Prompts
from jaxwm.training.forecast import Forecast
from jaxwm.training.reporter import NullReporter, Reporter
from jaxwm.training.run import Run

log = logging.getLogger(__name__)

# Turns a signal, or a callback's answer, into a request that the loop meets when it can save.

Callback = Callable[[dict[str, float]], object]
# Stands for a signal's number when a callback has asked to stop.
BY_CALLBACK = 0


def asks_to_stop(answer: Any) -> bool:
    """Whether a callback's answer is True, in Python's form or in that of an array library."""
    is_scalar = getattr(answer, "shape", None) in ((), (1,))
    return (answer.item() if is_scalar else answer) is True


class StopRequest:
    """Notes a signal. A second Ctrl-C stops at once, but not SIGTERM, which schedulers repeat."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.callback: Callback | None = None
        #: What the callback has raised. It waits until the run is saved.
        self.error: BaseException | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def show(self, row: Mapping[str, float]) -> None:
        """Gives the callback a row of metrics, unless the run is stopping already."""
        if not self.callback or self.signal is not None:
            return
        try:
            answer = self.callback(dict(row))
        except BaseException as error:
            self.error, answer = error, True
        if asks_to_stop(answer):
            self.signal = BY_CALLBACK

    def check(self) -> None:
        """Raises `Interrupted` if a signal has come."""
        if self.signal is not None:
            raise Interrupted(self.signal)

    def _receive(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.signal = number


_PREPARATION_ROWS = 100


class Loop:
    """The training loop. Every host runs it, and only the leader has a real `Reporter`.

    What is due follows from the run's counters alone, so it can stop and go on at any check.
    """

    def __init__(
        self,
        run: Run,
        reporter: NullReporter,
        saver: Saver,
        stop: StopRequest,
        heartbeat: Heartbeat,
        forecast: Forecast | None = None,
    ) -> None:
        self._forecast = forecast
        self._heartbeat = heartbeat
        self._run = run
        self._config = run.config
        self._reporter = reporter
        self._saver = saver
        self._stop = stop
        self._policy: PyTree = None  # Selected again after each update.

    def finish(self) -> None:
        """Trains to the end of the budget. A signal or a fault in the environment saves first."""
        run = self._run
        try:
            with run.hosts.failing_together():
                for phase in run.phases:
                    if not run.has_finished(phase):
                        self._finish_phase(phase)
        except (Interrupted, UserError):
            # An empty checkpoint would only tie the folder to a mistake.
            if run.has_begun:
                self._save()
                self._saver.wait()
                log.info("Saved at step %d. The same command resumes.", run.step)
            raise
        with run.stopwatch("save"):
            self._saver.wait()

    def _finish_phase(self, phase: Phase) -> None:
        """Repeats one tick: the jobs that are due, the periodic tasks, and then one decision."""
        self._run.begin(phase)
        unit = "steps" if phase.collects else "updates"
        self._reporter.progress.start(phase.name, phase.length, unit)
        overlaps = phase.collects and self._config.schedule.overlap and not self._config.env.is_jax
        while True:
            if not overlaps or self._run.position(phase) >= phase.length:
                self._run_jobs(phase)
            if not phase.collects and self._run.learner.has_stopped(phase):
                self._end_early(phase)
            self._periodic_tasks(phase)
            if self._run.has_finished(phase):
                return
            if phase.collects:
                self._check(phase, "collecting")
                self._collect(phase, overlaps)
            else:
                self._move_on(phase)

    def _run_jobs(self, phase: Phase) -> None:
        run = self._run
        has_learned = False
        updates = run.learner.counters.updates
        for _ in self._calls_due(phase):
            self._policy = None
            has_learned = True
            self._check(phase, "updating")
        if has_learned:
            self._note_round(phase, updates)

    def _calls_due(self, phase: Phase) -> Iterator[None]:
        """Makes the compiled calls of the jobs that are due, and yields after each."""
        run = self._run
        if phase.collects and run.collector.fuses:
            yield from run.collector.catch_up(phase, run.stopwatch)
            return
        position = run.scheduled_steps(phase) if phase.collects else run.position(phase)
        for job in phase.jobs:
            if self._forecast and job.due(position):
                self._forecast.await_jobs()
            yield from run.learner.catch_up(phase, job, job.due(position), run.stopwatch)

    def _note_round(self, phase: Phase, earlier_updates: int) -> None:
        run = self._run
        self._reporter.progress.mark_round(run.position(phase))
        profile = self._reporter.profile
        if profile and run.learner.counters.updates > earlier_updates and phase is run.phases[-1]:
            profile.note_round()

    def _move_on(self, phase: Phase) -> None:
        """An offline phase's tick: on to the next thing that falls due, or by a stride at most."""
        config = self._config
        milestones = self._run.milestones[phase.name]
        periods = [job.every for job in phase.jobs if job.every > 1]
        periods += [self._log_period(phase), config.eval_every, config.checkpoint_every]
        gaps = [period - milestones.position % period for period in periods]
        left = phase.length - milestones.position
        milestones.position += min(self._run.learner.stride(phase), left, *gaps)

    def _end_early(self, phase: Phase) -> None:
        milestones = self._run.milestones[phase.name]
        log.info("The %s phase is done after %d updates.", phase.name, milestones.position)
        self._log(phase)
        milestones.position = milestones.logged = phase.length

    def _log_period(self, phase: Phase) -> int:
        """The period of a phase's rows. A preparatory one may be far shorter than `log_every`."""
        every = self._config.log_every
        return every if phase.evaluates else min(every, max(phase.length // _PREPARATION_ROWS, 1))

    def _collect(self, phase: Phase, overlaps: bool) -> None:
        run = self._run
        collector, updates = run.collector, run.learner.counters.updates
        run_jobs = functools.partial(self._run_jobs, phase) if overlaps else None
        prompts = Prompts(self._acting, self._await_updates, run_jobs)
        for row in collector.advance(phase, run.position(phase), prompts, run.stopwatch):
            self._write(row)
            self._reporter.progress.latest_return = row["train/return"]
        if collector.fuses:
            self._policy = None
            self._note_round(phase, updates)
        if self._config.report.live:
            self._reporter.show_live(run.pool, collector.first_observation)

    def _periodic_tasks(self, phase: Phase) -> None:
        config = self._config
        milestones = self._run.milestones[phase.name]
        position = self._run.position(phase)

        def is_due(last: int, every: int) -> bool:
            return position // every > last // every or last < position >= phase.length

        if is_due(milestones.logged, self._log_period(phase)):
            self._log(phase)
            milestones.logged = position
        is_best = False
        if phase.evaluates and is_due(milestones.evaluated, config.eval_every):
            is_wanted = position < phase.length or phase.evaluates_at_end
            if is_wanted and not phase.learns_from_holdout:
                is_best = self._run.note_evaluation(self._evaluate(phase))
            milestones.evaluated = position
        if phase.length == 1 and not phase.evaluates:
            return  # One call, such as a round of imagination, is quicker to repeat than to save.
        has_finished = self._run.has_finished(phase)
        if is_best or has_finished or is_due(milestones.saved, config.checkpoint_every):
            milestones.saved = position
            self._save()

    def _log(self, phase: Phase) -> None:
        run = self._run
        self._await_updates()
        learned = run.learner.accumulator.take_metrics()
        faults = {
            "faults/physics_errors": run.collector.counters.physics_errors,
            "faults/skipped_updates": run.learner.counters.skipped,
        }
        if phase.collects or (phase.evaluates and not self._config.steps):
            self._write(learned | faults | run.stopwatch.take_metrics())
        elif learned:
            # The budget's counter stands still here, so these curves need an axis of their own.
            own = {f"{phase.name}{PHASE_MARK}{name}": value for name, value in learned.items()}
            self._write(own | {"phase_step": run.position(phase)})

    @random_streams.global_generators_preserved()
    def _evaluate(self, phase: Phase) -> float:
        """Evaluates, and returns the score. Other hosts wait for the leader's."""
        run = self._run
        reporter = self._reporter
        self._await_updates()
        if not isinstance(reporter, Reporter):
            while (score := run.hosts.gather(None)[0]) is None:
                run.hosts.check_in(self._stop.check)
            return score
        with run.stopwatch("eval"):
            check = functools.partial(self._check, phase, "evaluating")
            result = reporter.evaluate(self._acting, check)
        run.hosts.gather(result.score)
        self._write(result.row)
        log.info("Step %d: %s", run.step, result.summary)
        with run.stopwatch("report"):
            reporter.show_evaluation(run.step, result)
        return result.score

    def _save(self) -> None:
        """Copies the run to the host. A thread writes it."""
        run = self._run
        self._await_updates()
        self._heartbeat.beat(run.step)
        with run.stopwatch("save"):
            with run.hosts.failing_together():
                self._saver.wait()
                run.metrics_size = self._reporter.sync()
                snapshot = run.snapshot(self._saver)
            self._saver.start(snapshot)

    def _await_updates(self) -> None:
        self._run.learner.wait(self._run.stopwatch)

    def _acting(self) -> PyTree:
        run = self._run
        if self._forecast:
            self._forecast.tell(waits=True)  # Or the decision would be compiled twice.
        if self._policy is None:
            self._policy = run.devices.for_acting(run.agent.policy(run.learner.state))
        return self._policy

    def _write(self, values: dict[str, float]) -> None:
        run = self._run
        updates = run.learner.counters.updates
        seconds = round(run.stopwatch.seconds, 3)
        row = {"env_steps": run.env_steps, "updates": updates, "seconds": seconds, **values}
        self._reporter.write(row, int(values.get("phase_step", values.get("env_steps", run.step))))
        if run.hosts.is_leader and self._stop.callback:
            with random_streams.global_generators_preserved():
                self._stop.show(row)

    def _check(self, phase: Phase, activity: str) -> None:
        run = self._run
        self._reporter.progress.show(activity, run.position(phase), run.learner.counters.updates)
        self._heartbeat.beat(run.step)
        if self._forecast:
            self._forecast.tell(waits=False)
        self._saver.raise_if_failed()
        run.hosts.check_in(self._stop.check)
