"""An environment that does what no worker can simply pass on. It imports no JAX."""

import asyncio
import os
import signal
import sys
import time

from jaxwm.envs.environment import Environment
from tests.toys import Counter


class UnreadableError(Exception):
    """Pickle calls this with one argument."""

    def __init__(self, first, second):
        super().__init__(first)


def fork_and_die():
    if not os.fork():
        time.sleep(600)
    os._exit(4)


def throw(error):
    raise error


DEEDS = {
    "exit": lambda: sys.exit(3),
    "interrupt": lambda: throw(KeyboardInterrupt()),
    "cancel": lambda: throw(asyncio.CancelledError("the robot")),
    "raise the unreadable": lambda: throw(UnreadableError("gripper", 2)),
    "return the unreadable": lambda: UnreadableError("gripper", 2),
    "return a generator": lambda: (x for x in ()),
    "nameless signal": lambda: os.kill(os.getpid(), signal.SIGRTMIN + 3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "fork": fork_and_die,
}


class Unruly(Counter):
    """The seed of a reset picks a deed. The added call `do` returns a deed's result unchecked."""

    def __init__(self, thing=None):
        super().__init__()
        Environment.do = lambda _, deed: DEEDS[deed]()

    def reset(self, *, seed=None, options=None):
        list(DEEDS.values())[seed]()
        return super().reset(seed=seed)

    def close(self):
        raise OSError("the cable is out")
