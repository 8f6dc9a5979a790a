"""Evaluates an `Adapter` on each task of its dataset, after it has read a context of that task."""

import functools
import glob
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from jaxwm import files
from jaxwm.agents.base import EMBEDDING, Adapter
from jaxwm.data import rows
from jaxwm.data.formats import native
from jaxwm.data.recording import Task
from jaxwm.data.rows import Rows
from jaxwm.data.tasks import TaskLogs
from jaxwm.errors import UserError
from jaxwm.evaluation.evaluator import Condition, Episode, Evaluator, columns
from jaxwm.inference.actor import Actor
from jaxwm.parallel.devices import jit
from jaxwm.runs import random_streams
from jaxwm.runs.config import Config, Context
from jaxwm.runs.random_streams import Purpose
from jaxwm.runs.weights import read_weights

# Contexts go through one compiled call, this many at a time.
_CONTEXTS_PER_CALL = 32
_STRIDE = 4


class TaskEvaluator(Evaluator):
    """Counts of episodes are per task."""

    def __init__(self, plain: Evaluator, config: Config, logs: TaskLogs, dataset: Path) -> None:
        super().__init__(**vars(plain))
        self.logs, self._contexts = logs, config.evaluation.contexts
        agent = cast(Adapter, cast(Actor, self.actor).agent)
        self._episodes, self._embed = agent.context_episodes, jit(agent.embed, config.quick_compile)
        for task in logs.tasks:
            self.pool.call("set_task", {0: task.vector})  # It refuses one of another family.
        if "mismatched" in self._contexts and not all(map(self._others, logs.splits.values())):
            raise UserError("mismatched contexts need 2 different tasks in each split")
        self._players: dict[str, list[tuple[Actor, Any]]] = {}
        if "policy" in self._contexts:
            self._players = self._load_players(config.evaluation.policies, dataset)

    def run(
        self,
        policy: Any,
        count: int,
        recorded: int = 0,
        filmed: int = 0,
        conditions: Sequence[Condition] = (),
    ) -> Iterator[Episode]:
        """On the held-out tasks, with the first kind of context."""
        conditions = self._conditions(policy, count, "held_out", self._contexts[0])
        return super().run(policy, len(conditions), recorded, filmed, conditions)

    def further_scores(self, policy: Any, count: int, ended: Sequence[Episode]) -> dict[str, float]:
        row: dict[str, Any] = {}
        for context in self._contexts:
            for split in self.logs.splits:
                episodes: Any = ended
                if (split, context) != ("held_out", self._contexts[0]):
                    conditions = self._conditions(policy, count, split, context)
                    episodes = super().run(policy, len(conditions), conditions=conditions)
                found, name = columns([x.tally for x in episodes]), f"tasks/{split}_{context}"
                returns = np.array(found["return"])
                row |= {f"{name}_return": returns.mean(), f"{name}_return_std": returns.std()}
                if "success" in found:
                    row[f"{name}_success"] = np.array(found["success"]).mean()
        return {name: float(value) for name, value in row.items()}

    def logged_embeddings(self, policy: Any, tasks: np.ndarray) -> np.ndarray:
        """[N, D], each of a context from the log of one of `tasks`, [N]."""
        rng = random_streams.generator(self.seed, Purpose.CONTEXT)
        return self._embedded(policy, self.logs.contexts(tasks, self._episodes, rng))

    def task_of(self, episode: Episode) -> Task:
        """Of one that `run` has yielded."""
        order = self._order("held_out")
        return self.logs.tasks[order[episode.number % len(order)]]

    def _order(self, split: str) -> np.ndarray:
        """Episodes go through the tasks by strides, so that the few that are shown differ."""
        tasks = np.array(self.logs.splits[split])
        return tasks[np.argsort(np.arange(len(tasks)) % _STRIDE, kind="stable")]

    def _conditions(self, policy: Any, count: int, split: str, context: Context) -> list[Condition]:
        own = self._order(split)
        turns, places = np.divmod(np.arange(count * len(own)), len(own))
        tasks = own[places]
        if context == "offline":
            embeddings = self.logged_embeddings(policy, tasks)
        elif context == "mismatched":
            others = [self._others(np.roll(own, -place)) for place in range(len(own))]
            wrong = [others[p][t % len(others[p])] for p, t in zip(places, turns, strict=True)]
            embeddings = self.logged_embeddings(policy, np.array(wrong))
        else:
            players = self._players[split] if context == "policy" else [(self.actor, policy)]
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

    def _played(self, tasks: np.ndarray, players: Sequence[Any], chosen: np.ndarray) -> Rows:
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
        longest, usual = max(len(x.reward) for x in contexts), self.logs.longest_episode
        length = max(longest + -longest % usual, self._episodes * usual)  # Few shapes to compile.
        return rows.concatenate([x.padded(length).map(lambda x: x[None]) for x in contexts])

    def _embedded(self, policy: Any, contexts: Rows) -> np.ndarray:
        count, parts = len(contexts.reward), []
        contexts = contexts._replace(extras={}).padded(count + -count % _CONTEXTS_PER_CALL)
        policy = jax.device_get(policy)
        for numbers in np.arange(len(contexts.reward)).reshape(-1, _CONTEXTS_PER_CALL):
            key = jax.random.key(random_streams.derive(self.seed, Purpose.CONTEXT, 0, numbers[0]))
            piece = contexts.map(functools.partial(np.take, indices=numbers, axis=0))
            parts.append(self._embed(policy, piece, key))
        return np.concatenate(parts)[:count]

    def _load_players(
        self, patterns: Sequence[str], dataset: Path
    ) -> dict[str, list[tuple[Actor, Any]]]:
        """The named policies, or for each split the behaviour policies of the other."""
        actors: dict[str, Actor] = {}

        @functools.cache
        def load(path: Path) -> tuple[Actor, Any]:
            weights = read_weights(path)
            self.pool.spec.require_same(weights.spec, f"the policy in {path}")
            if (kind := repr(weights.config.agent)) not in actors:
                agent = weights.config.agent.build(weights.spec)
                actors[kind] = Actor(agent, quick_compile=True)
            agent = actors[kind].agent
            return actors[kind], weights.policy(agent)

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


def for_config(plain: Evaluator, config: Config, logs: Any, dataset: str | None) -> Evaluator:
    """`plain`, or for an `Adapter` one that goes through the tasks of its `logs`."""
    if not config.agent.adapts:
        return plain
    return TaskEvaluator(plain, config, logs, files.as_path(str(dataset)))
