"""What an agent declares of its training: phases, and in each the jobs that fall due."""

import dataclasses
import fractions
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated

import jax

from jaxwm.aliases import PyTree
from jaxwm.data.draws import Draw
from jaxwm.errors import UserError
from jaxwm.integers import ceil_div
from jaxwm.settings import FOR_COLLECTING, Batch, Count, Natural, Period

# The job that the run's `updates` count.
UPDATE = "update"
# The metric by which a job that stops early says that it has.
DONE = "done"

Update = Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]]


@dataclasses.dataclass(frozen=True)
class ScheduleConfig:
    """When the agent learns, and from what: `updates` updates after every `every` steps."""

    # Simulator steps of uniformly random actions before the first update.
    random_steps: Annotated[Natural, FOR_COLLECTING] = 5000
    # Simulator steps between rounds of updates, summed over environments.
    every: Annotated[Count, FOR_COLLECTING] = 1000
    # Updates in each round.
    updates: Annotated[Period, FOR_COLLECTING] = 100
    # Sequences or transitions in a batch, over all devices.
    batch_size: Batch = 50
    # Rows in a sequence.
    batch_length: Batch = 50
    # The most updates in one compiled call. By default, as many as fit 32 MiB of batches,
    # or 128 inside the loop of a JAX environment.
    updates_per_call: Batch | None = None
    # Makes the updates that are due while the environments take their next step. That step's
    # action then comes from weights that are one tick old.
    overlap: Annotated[bool, FOR_COLLECTING] = False


@dataclasses.dataclass(frozen=True)
class Job:
    """Calls `function(state, batch, key)` `count` times at each multiple of `every` from `start`.

    The batch is `Rows` for one draw, and a dict of them for a dict of draws. Periods are in the
    phase's unit. A fraction of a call is carried over. The first round has `burst` more calls. A
    job that `stops_early` skips the rest of a round once its metric `done` is true. Offline, that
    ends the phase. Unless it `moves_scales`, its batches leave the run's scaling as it is.
    """

    name: str
    function: Update
    draws: Draw | Mapping[str, Draw]
    every: int = 1
    count: int | fractions.Fraction = 1
    start: int = 0
    stops_early: bool = False
    burst: int = 0
    moves_scales: bool = True

    @property
    def listed_draws(self) -> list[Draw]:
        """The job's draws, without their names."""
        return [self.draws] if isinstance(self.draws, Draw) else list(self.draws.values())

    def due(self, position: int) -> int:
        """How many calls should have been made by `position` in the phase."""
        rounds_skipped = max(self.start - 1, 0) // self.every
        rounds = position // self.every - rounds_skipped
        return self.burst + int(rounds * self.count) if rounds > 0 else 0


@dataclasses.dataclass(frozen=True)
class Phase:
    """A stretch of a run. Jobs that fall due together run in their order here."""

    name: str
    jobs: Sequence[Job]
    length: int  # Its own simulator steps if it collects, or else calls of a job with no period.
    collects: bool = False
    evaluates: bool = True
    provides: str | None = None  # The component that it trains.
    builds_on: str | None = None  # Another, whose training would make that one worthless.
    evaluates_at_end: bool = True  # False if a later phase evaluates the same policy.

    @property
    def learns_from_holdout(self) -> bool:
        """Whether it trains on the held-out rows too, so that no score on them would be fair."""
        return any(draw.source == "all" for job in self.jobs for draw in job.listed_draws)

    def is_covered_by(self, loaded: Collection[str]) -> bool:
        """Whether a warm start that has brought these components can skip it."""
        return self.provides in loaded and self.builds_on in (None, *loaded)


@dataclasses.dataclass(frozen=True)
class Budget:
    """The sizes of a run, on which an agent bases its phases."""

    schedule: ScheduleConfig
    steps: int
    updates: int
    envs: int
    action_repeat: int
    has_dataset: bool
    # Of a dataset that is kept apart from the replay.
    training_steps: int = 0
    holdout_steps: int = 0
    # Of one that holds several tasks: those for training, and the most decisions in an episode.
    tasks: int = 0
    longest_episode: int = 0
    # The share of a batch that gets other goals, where the environment can judge them.
    hindsight: float = 0.0

    def on_rollouts(self, name: str, function: Update, steps: int, length: int) -> Job:
        """A job that gets each decision once, in rollouts of `steps` rounded up to whole ticks."""
        tick = self.envs * self.action_repeat
        ticks = ceil_div(steps, tick)
        return Job(name, function, Draw("rollout", ticks * self.envs, length), ticks * tick)

    def off_policy_phases(
        self,
        update: Update,
        draws: Draw | Mapping[str, Draw],
        online: Sequence[Job] = (),
        burst: int = 0,
    ) -> list[Phase]:
        """`updates` on the dataset alone, then `steps` of collecting beside the `online` jobs."""
        schedule = self.schedule
        timing = schedule.every, schedule.updates, schedule.random_steps
        job = Job(UPDATE, update, draws, *timing, burst=burst)
        # No part of a dataset is more recent than another.
        even = dataclasses.replace(draws, recency=1) if isinstance(draws, Draw) else draws
        return [
            Phase("offline", [Job(UPDATE, update, even)], self.updates),
            Phase("online", [*online, job], self.steps, collects=True),
        ]

    def require_online(self, agent: str) -> None:
        """Refuses offline updates for an agent that learns only from its own steps."""
        if self.updates:
            raise UserError(f"{agent} learns only while it collects, so updates must be 0")

    def require_dataset(self, agent: str) -> None:
        """Refuses to imitate nothing."""
        if not self.has_dataset:
            raise UserError(
                f"{agent} needs demonstrations: set dataset.path to episodes from `jaxwm evaluate "
                "--record`, or dataset.collect=expert to train an expert first"
            )
