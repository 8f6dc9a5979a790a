"""Evaluates a meta-RL agent on each task of its dataset, after it has read a context of it."""

import dataclasses
import functools
import glob
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import jax
import numpy as np

from jaxwm import files
from jaxwm.agents.base import EMBEDDING
from jaxwm.agents.report import Report
from jaxwm.aliases import Array, PyTree
from jaxwm.data import rows
from jaxwm.data.formats import native
from jaxwm.data.recording import Task
from jaxwm.data.rows import Rows
from jaxwm.data.tasks import TaskLogs
from jaxwm.errors import UserError
from jaxwm.evaluation import task_pictures
from jaxwm.evaluation.episodes import SUCCESSES
from jaxwm.evaluation.evaluator import Condition, Episode, Evaluator, columns
from jaxwm.inference.actor import Actor, RandomActor
from jaxwm.integers import round_up
from jaxwm.parallel.devices import jit
from jaxwm.runs import random_streams
from jaxwm.runs.config import Config, Context
from jaxwm.runs.random_streams import Purpose
from jaxwm.runs.weights import read_weights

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
                found = columns([x.tally for x in episodes])
                name = f"tasks/{split}_{context}"
                returns = np.array(found["return"])
                row |= {f"{name}_return": returns.mean(), f"{name}_return_std": returns.std()}
                row |= {f"{name}_{x}": np.array(found[x]).mean() for x in SUCCESSES if x in found}
        return {name: float(value) for name, value in row.items()}

    def pictures(self, state: PyTree, shown: Sequence[Episode]) -> Report:
        embed = functools.partial(self.logged_embeddings, self._agent.policy(state))
        episodes = [(episode, self.task_of(episode)) for episode in shown]
        return {
            "paths": lambda: task_pictures.paths(self.pool.config, episodes),
            "embeddings": lambda: task_pictures.embedding_map(self.logs, embed),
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
        """Those of `tasks` that differ from the first. A family may have the same one twice."""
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
