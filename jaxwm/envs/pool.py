"""Several copies of an environment, stepped together, in this process or in one worker each.

A worker is a fresh interpreter, not a `multiprocessing` child: it must not import the user's
main script again, nor inherit the parent's devices and GL context.
"""

import contextlib
import dataclasses
import logging
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

from jaxwm.envs import rendering
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.envs.goal_episodes import make_environment
from jaxwm.envs.goals import GoalSteps, Verdicts
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError, summarise

log = logging.getLogger(__name__)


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
        self._spare: Pool | None = None
        self._cleanup = contextlib.ExitStack()
        with self._cleanup:
            # With no environment, the numbers only name streams, and the owner gives the spec.
            numbers = self.numbers if config.exists else range(0)
            first = numbers[:1]
            if config.family == "factory" and not config.is_jax and first:
                self._open(first)
                self._note_if_jax(first[0])
            if not self.config.is_jax:
                before_workers()
            self._open(first if self.config.is_jax else numbers)
            if config.may_have_own_limit and first:
                limit = self._ask(first[0], "time_limit")
                self.config = dataclasses.replace(self.config, episode_steps=limit)
            if first and self.spec.images and not config.renders_observations:
                self.config = dataclasses.replace(self.config, has_images=True)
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
                self._local[index] = make_environment(self.config, index, self._video_size)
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

    def judge_goals(self, steps: GoalSteps) -> Verdicts:
        """`Environment.judge_goals`. Workers may be in a step, so a further copy is asked."""
        if self._local:
            return self._local[self.numbers[0]].judge_goals(steps)
        if not self._spare:
            config = dataclasses.replace(self.config, count=1, workers=True)
            self._spare = self._cleanup.enter_context(Pool(config))
        return self._spare.call("judge_goals", {0: steps})[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()


# Runs one environment in a process of its own.

# Importing a simulator on a cold disk may take far longer than any step.
_MIN_SETUP_SECONDS = 120.0
_CLOSE_SECONDS = 5.0
_POLL_SECONDS = 1.0
_UNSENDABLE = "env.options must hold only plain values and what a worker can import"


class _Fault(NamedTuple):
    """An answer in place of a result. The parent adds the environment's name and the call."""

    cause: str


class Worker:
    """The parent's end: `send` a call to an `Environment` method, then `receive` its result."""

    def __init__(self, config: EnvConfig, index: int, video_size: int | None) -> None:
        self._name = f"environment {index} ({config.name})"
        self._timeout = config.timeout
        self._renders = config.renders_observations or video_size is not None
        self._call: str | None = "setup"
        setup = self._pickled(config, index, video_size)
        variables = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                env=os.environ | variables,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        # `Connection.poll` would set one of these up anew for every answer.
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)
        self._send(setup)

    def send(self, method: str, *arguments: object) -> None:
        """Starts a call without waiting for it."""
        self._call = method
        self._send(self._pickled(*arguments))

    def receive(self) -> Any:
        """Waits for the result of the last call."""
        try:
            self._await_answer()
            answer = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None
        try:
            result = pickle.loads(answer)
        except Exception as error:
            result = _Fault(f"its result cannot be read outside its worker: {summarise(error)}")
        if isinstance(result, _Fault):
            result = UserError(f"{self._name}, {self._call}: {result.cause}")
        self._call = None
        if isinstance(result, UserError):
            raise result
        return result

    def close(self) -> None:
        """Lets the environment close itself, then ends the worker and whatever it started."""
        self._connection.close()
        try:
            self._process.wait(_CLOSE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _pickled(self, *arguments: object) -> bytes:
        try:
            return pickle.dumps((self._call, arguments))
        except Exception as error:
            cause = f"{_UNSENDABLE}: {summarise(error)}"
            raise UserError(f"{self._name}, {self._call}: {cause}") from error

    def _send(self, request: bytes) -> None:
        try:
            self._connection.send_bytes(request)
        except OSError:
            raise self._death() from None

    def _await_answer(self) -> None:
        """Waits for an answer in short polls, since one of more than 24 days would overflow."""
        timeout = max(self._timeout, _MIN_SETUP_SECONDS if self._call == "setup" else 0)
        deadline = time.monotonic() + timeout
        while not self._poller.poll(1000 * min(timeout, _POLL_SECONDS)):
            # A process that the environment has forked keeps a dead worker's connection open.
            if self._process.poll() is not None:
                raise self._death()
            if time.monotonic() >= deadline:
                self._connection.close()  # A late answer would pass for that of the next call.
                raise UserError(
                    f"{self._name} hung in {self._call}: no answer within {timeout:g} s "
                    f"(env.timeout){rendering.advice_for_a_hang() if self._renders else ''}"
                )

    def _death(self) -> UserError:
        if self._connection.closed:
            return UserError(f"{self._name} hung earlier, and cannot be used again")
        try:
            status = self._process.wait(_CLOSE_SECONDS)
        except subprocess.TimeoutExpired:
            return UserError(f"{self._name} closed its connection in {self._call}")
        return UserError(f"{self._name} died in {self._call} with {_describe_status(status)}")


def _describe_status(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    if status == -signal.SIGKILL:
        return "signal SIGKILL, which the system sends when memory runs out"
    names = {number.value: number.name for number in signal.Signals}
    return f"signal {names.get(-status, -status)}"


def serve(descriptor: int) -> None:
    """The worker's end: answers calls until the parent hangs up."""
    # Schedulers signal every process of a job, and the parent needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    server = _Server()
    with contextlib.suppress(EOFError, OSError):
        while True:
            connection.send_bytes(server.answer(connection.recv_bytes()))
    server.close()


class _Server:
    """Turns each request into an answer, whatever the environment does."""

    def __init__(self) -> None:
        self._env: Environment | None = None

    def answer(self, request: bytes) -> bytes:
        try:
            method, arguments = pickle.loads(request)
        except Exception as error:
            return pickle.dumps(_Fault(f"{_UNSENDABLE}: {summarise(error)}"))
        result = self._result(method, arguments)
        try:
            return pickle.dumps(result)
        except Exception as error:
            return pickle.dumps(_Fault(f"its result cannot be pickled: {summarise(error)}"))

    def close(self) -> None:
        try:
            if self._env:
                self._env.close()
        except UserError as error:
            log.warning("%s", error)

    def _result(self, method: str, arguments: tuple) -> object:
        try:
            if self._env:
                return getattr(self._env, method)(*arguments)
            rendering.direct_dm_control()
            self._env = make_environment(*arguments)
            return self._env.spec()
        except UserError as error:
            return error
        except BaseException as error:  # Signals are ignored here, so even an interrupt is a fault.
            return _Fault(summarise(error))


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever written: this returns when the parent is gone.
    os.killpg(0, signal.SIGKILL)
