"""Several copies of an environment, stepped together."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Self

from jaxwm.envs import rendering
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.envs.spec import Spec
from jaxwm.envs.worker import Worker


class Pool:
    """Environments by number, in this process or in one worker each. By default, all of them."""

    def __init__(
        self, config: EnvConfig, video_size: int | None = None, numbers: range | None = None
    ) -> None:
        self.config = config
        self.numbers = range(config.count) if numbers is None else numbers
        self.count = len(self.numbers)
        self.while_waiting: Callable[[], None] = lambda: None
        renders = config.renders_observations or video_size is not None
        #: What MuJoCo draws with, if it can.
        self.renderer = rendering.choose_backend(required=renders and config.family == "dmc")
        self._local: dict[int, Environment] = {}
        self._workers: dict[int, Worker] = {}
        with contextlib.ExitStack() as stack:
            for index in self.numbers:
                if config.uses_workers:
                    self._workers[index] = Worker(config, index, video_size)
                    stack.callback(self._workers[index].close)
                else:
                    rendering.direct_dm_control()
                    self._local[index] = Environment(config, index, video_size)
                    stack.callback(self._local[index].close)
            for index in self.numbers:
                spec = self._local[index].spec() if self._local else self._workers[index].receive()
                if index == self.numbers[0]:
                    self.spec: Spec = spec
                self.spec.require_same(spec, f"copy {index} of {config.name}")
            self._cleanup = stack.pop_all()

    def call(
        self, method: str, arguments: Mapping[int, Any], meanwhile: Callable[[], None] | None = None
    ) -> dict[int, Any]:
        """Calls an `Environment` method on the given environments, each with its own argument.

        `meanwhile` runs while the workers are busy.
        """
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
