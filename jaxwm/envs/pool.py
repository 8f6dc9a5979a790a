"""Several copies of an environment, stepped together."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from jaxwm.envs import rendering
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.envs.spec import Spec
from jaxwm.envs.worker import Worker


class Pool:
    """Environments by number, in this process or in one worker each. By default, all of them.

    Those that are written in JAX share one object in this process, however many they are.
    `before_workers` may refuse to start any more than it takes to find that out.
    """

    def __init__(
        self,
        config: EnvConfig,
        video_size: int | None = None,
        numbers: range | None = None,
        before_workers: Callable[[], None] = lambda: None,
    ) -> None:
        self.config = config
        self.numbers = range(config.count) if numbers is None else numbers
        self.count = len(self.numbers)
        self.while_waiting: Callable[[], None] = lambda: None
        renders = config.renders_observations or video_size is not None
        #: What MuJoCo draws with, if it can.
        self.renderer = rendering.choose_backend(required=renders and config.is_control_suite)
        self._video_size = video_size
        self._local: dict[int, Environment] = {}
        self._workers: dict[int, Worker] = {}
        self._cleanup = contextlib.ExitStack()
        with self._cleanup:
            first = self.numbers[:1]
            if config.family == "factory" and not config.is_jax and first:
                self._open(first)
                self._note_if_jax(first[0])
            if not self.config.is_jax:
                before_workers()
            self._open(first if self.config.is_jax else self.numbers)
            if config.may_have_own_limit and first:
                limit = self._ask(first[0], "time_limit")
                self.config = dataclasses.replace(self.config, episode_steps=limit)
            self._cleanup = self._cleanup.pop_all()

    @property
    def compiled(self) -> Any:
        """The `JaxEnvironment`, if the environments are written in JAX."""
        return self._local[self.numbers[0]].compiled()

    def _open(self, numbers: range) -> None:
        """Builds those of the environments that do not exist yet. Workers start side by side."""
        new = [index for index in numbers if index not in (self._local or self._workers)]
        for index in new:
            if self.config.uses_workers:
                self._workers[index] = Worker(self.config, index, self._video_size)
                self._cleanup.callback(self._workers[index].close)
            else:
                rendering.direct_dm_control()
                self._local[index] = Environment(self.config, index, self._video_size)
                self._cleanup.callback(self._local[index].close)
        for index in new:
            spec = self._local[index].spec() if self._local else self._workers[index].receive()
            if index == self.numbers[0]:
                self.spec: Spec = spec
            self.spec.require_same(spec, f"copy {index} of {self.config.name}")

    def _ask(self, index: int, method: str) -> Any:
        if not self._workers:
            return getattr(self._local[index], method)()
        self._workers[index].send(method)
        return self._workers[index].receive()

    def _note_if_jax(self, index: int) -> None:
        if self._ask(index, "is_jax"):
            self.config = dataclasses.replace(self.config, has_jax_factory=True)
            if self._workers:
                self._cleanup.close()
                self._workers.clear()

    def call(
        self, method: str, arguments: Mapping[int, Any], meanwhile: Callable[[], None] | None = None
    ) -> dict[int, Any]:
        """Calls an `Environment` method on the given environments, each with its own argument.

        `meanwhile` runs while the workers are busy.
        """
        if self.config.is_jax:
            for index in arguments.keys() - self._local.keys():
                self._local[index] = self._local[self.numbers[0]].twin()
        for index in arguments.keys() & self._workers.keys():
            self._workers[index].send(method, arguments[index])
        if meanwhile:
            meanwhile()
        if self._local:
            return {i: getattr(self._local[i], method)(value) for i, value in arguments.items()}
        self.while_waiting()
        return {index: self._workers[index].receive() for index in arguments}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
