"""Runs one environment in a process of its own.

The worker is a fresh interpreter, not a `multiprocessing` child: it must not import the user's
main script again, nor inherit the parent's devices and GL context.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.errors import UserError

# Importing a simulator on a cold disk may take far longer than any step.
_MIN_SETUP_SECONDS = 120.0
_CLOSE_SECONDS = 5.0


class Worker:
    """The parent's end: `send` a call to an `Environment` method, then `receive` its result."""

    def __init__(self, config: EnvConfig, index: int, video_size: int | None) -> None:
        self._name, self._timeout = f"environment {index} ({config.name})", config.timeout
        self._call: str | None = None
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                env={
                    **os.environ,
                    "JAX_PLATFORMS": "cpu",
                    "PYTHONPATH": os.pathsep.join(sys.path),
                },
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self.send("setup", config, index, video_size)

    def send(self, method: str, *arguments: Any) -> None:
        """Starts a call without waiting for it."""
        self._call = method
        try:
            self._connection.send((method, arguments))
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        """Waits for the result of the last call."""
        timeout = max(self._timeout, _MIN_SETUP_SECONDS if self._call == "setup" else 0)
        try:
            if not self._connection.poll(timeout):
                self._connection.close()  # A late answer would pass for that of the next call.
                raise UserError(
                    f"{self._name} hung in {self._call}: no answer within {timeout:g} s "
                    "(env.timeout)"
                )
            result = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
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

    def _death(self) -> UserError:
        if self._connection.closed:
            return UserError(f"{self._name} hung earlier, and cannot be used again")
        try:
            status = self._process.wait(_CLOSE_SECONDS)
        except subprocess.TimeoutExpired:
            return UserError(f"{self._name} closed its connection in {self._call}")
        cause = f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        return UserError(f"{self._name} died in {self._call} with {cause}")


def serve(descriptor: int) -> None:
    """The worker's end: answers calls until the parent hangs up."""
    # Schedulers signal every process of a job, and the parent needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.set_inheritable(descriptor, False)
    connection, env = Connection(descriptor), None
    try:
        while True:
            method, arguments = connection.recv()
            try:
                if env is None:
                    env, method, arguments = Environment(*arguments), "spec", ()
                connection.send(getattr(env, method)(*arguments))
            except UserError as error:
                connection.send(error)
    except (EOFError, OSError):
        if env is not None:
            env.close()


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever written: this returns when the parent is gone.
    os.killpg(0, signal.SIGKILL)
