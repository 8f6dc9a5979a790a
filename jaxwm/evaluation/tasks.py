"""A run's dataset and tasks. Meta-RL is evaluated on each task, after it has read a context."""

import contextlib
import dataclasses
import functools
import glob
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import jax
import numpy as np

from jaxwm import files, machine
from jaxwm.agents.base import EMBEDDING, Agent, Report
from jaxwm.aliases import Array, PyTree, Settings
from jaxwm.backend.platforms import jit
from jaxwm.data import rows
from jaxwm.data.dataset import Dataset
from jaxwm.data.formats import native
from jaxwm.data.recording import Task
from jaxwm.data.rows import Rows
from jaxwm.data.selection import Selection, TailSplit, TaskLogs
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.envs.families import FAMILIES
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.evaluation.evaluator import SUCCESSES, Condition, Episode, Evaluator, columns
from jaxwm.evaluation.goals import GoalEvaluator
from jaxwm.inference.actor import Actor, RandomActor
from jaxwm.integers import round_up
from jaxwm.reporting import figures
from jaxwm.runs import random_streams, run_folder
from jaxwm.runs.config import Config
from jaxwm.runs.random_streams import Purpose
from jaxwm.runs.sections import Context
from jaxwm.runs.weights import TASKS_FILE, Weights, read_weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

# An agent prepares itself on at most this much of a dataset.
_MAX_COPIED_BYTES = 2**29


def open_dataset(path: str, config: Config) -> Dataset:
    """The dataset at `path`, under the config's settings."""
    needs_rewards = config.agent.needs_recorded_rewards and config.env.exists
    return Dataset(path, config.dataset, config.env.horizon, needs_rewards)


def read_rows(paths: Sequence[str], config: Config, spec: Spec) -> tuple[Rows, bool]:
    """All rows of other data, read as the config's own is, and whether they have rewards."""
    reading = dataclasses.replace(config.dataset, more_paths=tuple(paths[1:]))
    if reading.more_paths and not reading.outputs:
        raise UserError(f"only logs come in several paths; name one of {', '.join(paths)}")
    dataset = Dataset(paths[0], reading, config.env.horizon)
    return rows.concatenate(list(dataset_blocks(dataset, config, spec))), dataset.has_rewards


def dataset_blocks(dataset: Dataset, config: Config, spec: Spec, runs: int = 1) -> Iterator[Rows]:
    """Runs of whole episodes, until they outgrow the memory that each of `runs` may take."""
    room = machine.room() // runs
    size = 0
    for block in dataset.blocks(spec, config.env, config.agent.adapts):
        size += sum(array.nbytes for array in block.named().values())
        if size > room:
            raise UserError(
                f"{dataset.path} needs more than the {room / machine.GIB:.1f} GiB of memory left"
            )
        yield block
    log.info("Dataset: %s.", dataset.describe())


# The one object through which training and evaluation learn whether there are several tasks.


def tasks_of(config: Config) -> "SingleTask":
    """The object that suits the config's agent."""
    if not config.env.exists:
        return NoTask(config)
    return MultiTask(config) if config.agent.adapts else SingleTask(config)


class SingleTask:
    """The usual setting: the agent learns one task, and is evaluated on it."""

    #: The keys of the dataset that `jaxwm evaluate` may change.
    dataset_keys: tuple[str, ...] = ()

    def __init__(self, config: Config) -> None:
        self.config = config
        self._rng = random_streams.generator(config.seed, Purpose.DATASET)

    def read(self, path: str, spec: Spec, runs: int = 1) -> Selection:
        """Reads the dataset of an agent that keeps it apart from the replay."""
        blocks = self.blocks(path, spec, runs)
        selection = Selection(blocks, rows.layout(spec), self.config.dataset, self._rng)
        log.info("Using %d of its steps, and holding out %d.", *selection.sizes)
        return selection

    def blocks(self, path: str, spec: Spec, runs: int = 1) -> Iterable[Rows]:
        """Reads the dataset of an agent that puts it into the replay."""
        return dataset_blocks(open_dataset(path, self.config), self.config, spec, runs)

    def prepare(self, agent: Agent, state: PyTree) -> PyTree:
        """The state from which a new run learns, given a fresh one."""
        return state

    def save(self, folder: Path) -> None:
        """Writes into a run folder which tasks it trains on."""

    def restore(self, weights: Weights, overrides: Settings) -> None:
        """Reads the tasks on which saved `weights` are evaluated."""

    def evaluator(self, plain: Evaluator) -> Evaluator:
        """The evaluator that goes through the tasks."""
        return GoalEvaluator(**vars(plain)) if self.config.agent.takes_goals else plain

    def episodes_played(self, agent: Agent) -> int:
        """The episodes that an evaluation plays for each of `evaluation.episodes`."""
        return 1


class NoTask(SingleTask):
    """There is no environment. The dataset gives the spec, and the rows that are predicted."""

    @functools.cached_property
    def _dataset(self) -> Dataset:
        return open_dataset(str(self.config.dataset.path), self.config)

    def own_spec(self) -> Spec:
        """The spec that the dataset shows."""
        return self._dataset.own_spec()

    def read(self, path: str, spec: Spec, runs: int = 1) -> TailSplit:
        if not hasattr(self, "split"):
            blocks = dataset_blocks(self._dataset, self.config, spec, runs)
            layout = rows.layout(spec, {rows.PLACE: jax.ShapeDtypeStruct((), np.int32)})
            self.split = TailSplit(blocks, layout, self.config.dataset, self._rng)
            del self._dataset
        return self.split

    def blocks(self, path: str, spec: Spec, runs: int = 1) -> Iterable[Rows]:
        return [self.read(path, spec, runs).training_rows()]

    def prepare(self, agent: Agent, state: PyTree) -> PyTree:
        return agent.start_from(state, self.split.training_rows(self._most_rows))

    def suited_config(self, spec: Spec, runs: int = 1) -> Config:
        """The config with the defaults that its agent takes from the data."""
        split = self.read("", spec, runs)
        return self.config.suiting(split.training_rows(self._most_rows))

    @property
    def _most_rows(self) -> int:
        return _MAX_COPIED_BYTES // self.split.rows.row_bytes


class MultiTask(SingleTask):
    """Meta-RL's setting: the dataset holds several tasks, and some are held out for evaluation."""

    dataset_keys = tuple(
        f"dataset.{key}" for key in ("path", "held_out_tasks", "episode_length", "skip_faulty")
    )

    def read(self, path: str, spec: Spec, runs: int = 1) -> TaskLogs:
        config = self.config
        dataset = open_dataset(path, config)
        tasks = dataset.tasks
        if len(tasks) < 2:
            raise UserError(
                f"{path} does not hold several tasks; make them with "
                "`jaxwm dataset collect --tasks N`"
            )
        blocks = dataset_blocks(dataset, config, spec, runs)
        layout = rows.layout(spec, {rows.TASK: ()})
        self._logs = TaskLogs(blocks, layout, config.dataset, self._rng, tasks, dataset.held_out)
        self._path = files.as_path(path)
        log.info("Holding out %d of its %d tasks.", dataset.held_out, len(tasks))
        return self._logs

    def save(self, folder: Path) -> None:
        files.write_json(folder / TASKS_FILE, self._split())

    def restore(self, weights: Weights, overrides: Settings) -> None:
        """Refuses tasks that have changed unasked, and a trained task that would be held out."""
        if weights.is_export and not self.config.dataset.path:
            raise UserError("an export holds no tasks to evaluate on; set --config.dataset.path")
        path = self.config.dataset.path or str(weights.path / run_folder.DATASET)
        if "dataset.path" not in overrides and not files.as_path(path).exists():
            # It may be relative to the folder in which training ran.
            path = weights.description.get("places", {}).get("dataset.path", path)
        self.read(path, weights.spec)

        saved = files.read_json(listing := weights.path / TASKS_FILE)
        now = self._split()
        may_differ = "dataset.path" in overrides or "dataset.held_out_tasks" in overrides
        if not may_differ and any(saved[split] != tasks for split, tasks in now.items()):
            raise UserError(
                f"the dataset's tasks are no longer those in {listing}; restore them, or set "
                "dataset.path to evaluate on others"
            )
        for name, vector in now["held_out"].items():
            if saved["training"].get(name) == vector:
                raise UserError(
                    f"{name} would count as held out, but {listing} lists it for training; set "
                    "dataset.held_out_tasks"
                )

    def evaluator(self, plain: Evaluator) -> Evaluator:
        return TaskEvaluator(plain, self.config, self._logs, self._path)

    def episodes_played(self, agent: Agent) -> int:
        """One in every task with every kind of context, and those that gather the contexts."""
        kinds = self.config.evaluation.contexts
        played = sum(kind in ("policy", "random") for kind in kinds)
        return len(self._logs.tasks) * (len(kinds) + played * agent.context_episodes)

    def _split(self) -> dict[str, dict[str, list[float]]]:
        tasks = self._logs.tasks
        return {
            split: {tasks[i].name: list(tasks[i].vector) for i in numbers}
            for split, numbers in self._logs.splits.items()
        }


# Evaluates a meta-RL agent on each task of its dataset, after it has read a context of it.

# Contexts go through one compiled call, this many at a time.
_CONTEXTS_PER_CALL = 32
_STRIDE = 4

# An actor and its policy.
Player = tuple[Actor | RandomActor, PyTree]


class TaskEvaluator(Evaluator):
    """An evaluator of several tasks. Its counts of episodes are per task."""

    def __init__(self, plain: Evaluator, config: Config, logs: TaskLogs, dataset: Path) -> None:
        super().__init__(**{x.name: getattr(plain, x.name) for x in dataclasses.fields(Evaluator)})
        self.logs = logs
        self._contexts = config.evaluation.contexts
        self._agent = cast(Actor, self.actor).agent
        self._episodes = self._agent.context_episodes
        self._embed = jit(self._agent.embed, config.quick_compile)
        for task in logs.tasks:
            self.pool.call("set_task", {0: task.vector})  # It refuses one of another family.
        if "mismatched" in self._contexts and not all(map(self._others, logs.splits.values())):
            raise UserError("mismatched contexts need 2 different tasks in each split")
        self._players: dict[str, list[Player]] = {}
        if "policy" in self._contexts:
            self._players = self._load_players(config.evaluation.policies, dataset)

    def run(
        self,
        policy: PyTree,
        count: int,
        recorded: int = 0,
        filmed: int = 0,
        conditions: Sequence[Condition] = (),
    ) -> Iterator[Episode]:
        """Plays the held-out tasks, with the first kind of context."""
        conditions = self._conditions(policy, count, "held_out", self._contexts[0])
        return super().run(policy, len(conditions), recorded, filmed, conditions)

    def at_random(self, count: int) -> Iterator[Episode]:
        tasks = np.tile(self._order("held_out"), count)
        conditions = [Condition(self.logs.tasks[task].vector, {}) for task in tasks]
        return self._random_player().run(None, len(conditions), conditions=conditions)

    def further_scores(self, policy: PyTree, count: int, ended: list[Episode]) -> dict[str, float]:
        row: dict[str, Array] = {}
        for context in self._contexts:
            for split in self.logs.splits:
                episodes: Iterable[Episode] = ended
                if (split, context) != ("held_out", self._contexts[0]):
                    conditions = self._conditions(policy, count, split, context)
                    episodes = super().run(policy, len(conditions), conditions=conditions)
                found = columns([x.stats for x in episodes])
                name = f"tasks/{split}_{context}"
                returns = np.array(found["return"])
                row |= {f"{name}_return": returns.mean(), f"{name}_return_std": returns.std()}
                row |= {f"{name}_{x}": np.array(found[x]).mean() for x in SUCCESSES if x in found}
        return {name: float(value) for name, value in row.items()}

    def pictures(self, state: PyTree, shown: Sequence[Episode]) -> Report:
        embed = functools.partial(self.logged_embeddings, self._agent.policy(state))
        episodes = [(episode, self.task_of(episode)) for episode in shown]
        return {
            "paths": lambda: path_picture(self.pool.config, episodes),
            "embeddings": lambda: embedding_picture(self.logs, embed),
        }

    def logged_embeddings(self, policy: PyTree, tasks: np.ndarray) -> np.ndarray:
        """The embeddings, [N, D], of one logged context for each of `tasks`, [N]."""
        rng = random_streams.generator(self.seed, Purpose.CONTEXT)
        return self._embedded(policy, self.logs.contexts(tasks, self._episodes, rng))

    def task_of(self, episode: Episode) -> Task:
        order = self._order("held_out")
        return self.logs.tasks[order[episode.number % len(order)]]

    def _order(self, split: str) -> np.ndarray:
        """The order of the tasks: by strides, so that the few episodes that are shown differ."""
        tasks = np.array(self.logs.splits[split])
        return tasks[np.argsort(np.arange(len(tasks)) % _STRIDE, kind="stable")]

    def _conditions(self, policy: PyTree, count: int, split: str, kind: Context) -> list[Condition]:
        own = self._order(split)
        turns, places = np.divmod(np.arange(count * len(own)), len(own))
        tasks = own[places]
        if kind == "offline":
            embeddings = self.logged_embeddings(policy, tasks)
        elif kind == "mismatched":
            others = [self._others(np.roll(own, -place)) for place in range(len(own))]
            wrong = [others[p][t % len(others[p])] for p, t in zip(places, turns, strict=True)]
            embeddings = self.logged_embeddings(policy, np.array(wrong))
        else:
            players = self._players[split] if kind == "policy" else [(self.actor, policy)]
            played = self._played(tasks, players, (places + turns) % len(players))
            embeddings = self._embedded(policy, played)
        return [
            Condition(self.logs.tasks[task].vector, {EMBEDDING: embedding})
            for task, embedding in zip(tasks, embeddings, strict=True)
        ]

    def _others(self, tasks: Iterable[int]) -> list[int]:
        """The `tasks` that differ from the first. A family may have the same one twice."""
        vectors = {task: self.logs.tasks[task].vector for task in tasks}
        first = next(iter(vectors.values()))
        return [task for task, vector in vectors.items() if vector != first]

    def _played(self, tasks: np.ndarray, players: Sequence[Player], chosen: np.ndarray) -> Rows:
        """A context, [N, T, 2, ...], in which each `chosen` player, [N], explores its task."""
        steps: list[list[Rows]] = [[] for _ in tasks]
        for index, (actor, policy) in enumerate(players):
            own = np.flatnonzero(chosen == index).repeat(self._episodes)
            seed = random_streams.derive(self.seed, Purpose.CONTEXT, index)
            player = Evaluator(self.pool, actor, seed, self.max_steps, True, None, self.on_decision)
            conditions = [Condition(self.logs.tasks[task].vector, {}) for task in tasks[own]]
            ended = player.run(policy, len(own), len(own), conditions=conditions)
            for episode in sorted(ended, key=lambda episode: episode.number):
                steps[own[episode.number]].append(rows.steps_of(episode.rows))
            self.physics_errors += player.physics_errors
        contexts = [rows.concatenate(parts) for parts in steps]
        usual = self.logs.longest_episode
        longest = max(len(x.reward) for x in contexts)
        length = max(round_up(longest, usual), self._episodes * usual)  # Few shapes to compile.
        return rows.concatenate([x.padded(length).map(lambda x: x[None]) for x in contexts])

    def _embedded(self, policy: PyTree, contexts: Rows) -> np.ndarray:
        count = len(contexts.reward)
        parts = []
        contexts = contexts._replace(extras={}).padded(round_up(count, _CONTEXTS_PER_CALL))
        policy = jax.device_get(policy)
        for numbers in np.arange(len(contexts.reward)).reshape(-1, _CONTEXTS_PER_CALL):
            key = jax.random.key(random_streams.derive(self.seed, Purpose.CONTEXT, 0, numbers[0]))
            piece = contexts.map(functools.partial(np.take, indices=numbers, axis=0))
            parts.append(self._embed(policy, piece, key))
        return np.concatenate(parts)[:count]

    def _load_players(self, patterns: Sequence[str], dataset: Path) -> dict[str, list[Player]]:
        """The named policies, or for each split the behaviour policies of the other."""
        actors: dict[str, Actor] = {}

        @functools.cache
        def load(path: Path) -> Player:
            weights = read_weights(path)
            self.pool.spec.require_same(weights.spec, f"the policy in {path}")
            if (kind := repr(weights.config.agent)) not in actors:
                actors[kind] = Actor(weights.build_agent(), quick_compile=True)
            return actors[kind], weights.policy(actors[kind].agent)

        if patterns:
            found = (sorted(glob.glob(str(files.as_path(x)))) or [x] for x in patterns)
            named = [load(files.as_path(path)) for paths in found for path in paths]
            return dict.fromkeys(self.logs.splits, named)
        if not (dataset / native.POLICIES).is_dir():
            raise UserError(
                f"{dataset} has no behaviour policies to gather contexts; name run folders or "
                "exports in evaluation.policies"
            )
        splits = self.logs.splits
        return {
            split: [load(dataset / native.POLICIES / self.logs.tasks[i].name) for i in other]
            for split, other in zip(splits, reversed(splits.values()), strict=True)
        }


# The pictures of a meta-RL evaluation: paths in held-out tasks, and a map of embeddings.

_CONTEXTS_PER_TASK = 10
_SCENE_SIZE = 256


def path_picture(env: EnvConfig, episodes: Sequence[tuple[Episode, Task]]) -> "Figure | None":
    """Each recorded episode's path over its task's scene, if the family has a plane to show."""
    if env.family != "meta" or not (view := FAMILIES[env.task].view):
        return None
    panels = {}
    for episode, task in episodes:
        own = dataclasses.replace(env, task_vector=task.vector)
        with contextlib.closing(Environment(own, video_size=_SCENE_SIZE)) as scene:
            scene.reset(0)
            title = f"Episode {episode.number}: return {episode.stats.reward:.4g}"
            panels[title] = scene.render(_SCENE_SIZE), *episode.rows.observation.values()
    return figures.paths(panels, view)


def embedding_picture(logs: TaskLogs, embed: Callable[[np.ndarray], np.ndarray]) -> "Figure":
    """A map of `embed(tasks)`, [N, D], for several contexts of every task, [N]."""
    tasks = np.arange(len(logs.tasks)).repeat(_CONTEXTS_PER_TASK)
    vectors = np.array([task.vector for task in logs.tasks])[tasks]
    is_held_out = np.isin(tasks, logs.splits["held_out"])
    return figures.embedding_map(embed(tasks), vectors, is_held_out)
