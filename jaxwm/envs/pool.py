"""Several copies of an environment, stepped together."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

from jaxwm.envs import rendering
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.envs.spec import Spec
from jaxwm.envs.worker import Worker


class Pool:
    """`config.count` environments, in this process or in one worker each."""

    def __init__(self, config: EnvConfig, video_size: int | None = None) -> None:
        self.config, self.count = config, config.count
        renders = config.renders_observations or video_size is not None
        rendering.choose_backend(required=renders and config.family == "dmc")
        self._local: list[Environment] = []
        self._workers: list[Worker] = []
        with contextlib.ExitStack() as stack:
            for index in range(config.count):
                if config.workers or (config.workers is None and config.count > 1):
                    self._workers.append(Worker(config, index, video_size))
                    stack.callback(self._workers[-1].close)
                else:
                    self._local.append(Environment(config, index, video_size))
                    stack.callback(self._local[-1].close)
            specs = [env.spec() for env in self._local] or [w.receive() for w in self._workers]
            self.spec: Spec = specs[0]
            for index, spec in enumerate(specs):
                self.spec.require_same(spec, f"copy {index} of {config.name}")
            self._cleanup = stack.pop_all()

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        """Calls an `Environment` method on the given environments, each with its own argument."""
        if self._local:
            return {i: getattr(self._local[i], method)(value) for i, value in arguments.items()}
        for index, value in arguments.items():
            self._workers[index].send(method, value)
        return {index: self._workers[index].receive() for index in arguments}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
