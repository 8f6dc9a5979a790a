"""Whatever happens in a worker comes back as one line that names the cause."""

import signal
import sys

import pytest

from jaxwm import UserError
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool
from tests.envs.unruly import DEEDS

NAME = r"^environment 0 \(tests.envs.unruly:Unruly\)"


def unruly(**options):
    """It has the longest time-out, so nothing here is told by waiting for that."""
    return Pool(EnvConfig("tests.envs.unruly:Unruly", options=options, workers=True, timeout=1e9))


def test_a_worker_outlives_what_it_cannot_pass_on(capfd):
    raised = {
        "exit": "SystemExit: 3",
        "interrupt": "KeyboardInterrupt",
        "cancel": "CancelledError: the robot",
        "raise the unreadable": "UnreadableError: gripper",
    }
    returned = {
        "return a generator": "its result cannot be pickled: TypeError.*generator",
        "return the unreadable": "its result cannot be read.*UnreadableError",
    }
    with unruly() as pool:
        for deed, cause in raised.items():
            with pytest.raises(UserError, match=rf"{NAME}, reset: {cause}.*\Z"):
                pool.call("reset", {0: list(DEEDS).index(deed)})
        for deed, cause in returned.items():
            with pytest.raises(UserError, match=rf"{NAME}, do: {cause}.*\Z"):
                pool.call("do", {0: deed})
    (line,) = capfd.readouterr().err.splitlines()
    assert "close: OSError: the cable is out" in line


@pytest.mark.skipif(sys.platform != "linux", reason="real-time signals")
@pytest.mark.parametrize(
    ("deed", "cause"),
    [
        ("nameless signal", f"signal {getattr(signal, 'SIGRTMIN', 0) + 3}"),
        ("kill", "signal SIGKILL, which the system sends when memory runs out"),
        ("fork", "exit status 4"),
    ],
)
def test_a_death_is_named(deed, cause, monkeypatch):
    monkeypatch.setattr("jaxwm.envs.pool._POLL_SECONDS", 0.05)
    with unruly() as pool, pytest.raises(UserError, match=f"{NAME} died in do with {cause}$"):
        pool.call("do", {0: deed})


def test_options_that_cannot_reach_a_worker_are_named(monkeypatch):
    with pytest.raises(UserError, match=f"{NAME}, setup: env.options.*lambda"):
        unruly(thing=lambda: None)
    in_a_script = type("InAScript", (), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "InAScript", in_a_script, raising=False)
    with pytest.raises(UserError, match=f"{NAME}, setup: env.options.*InAScript"):
        unruly(thing=in_a_script())
