"""What the tests of several hosts run in each process."""

import contextlib
import os
import signal
import sys
import threading
import time
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils

import jaxwm
from jaxwm.parallel.devices import Devices
from jaxwm.parallel.hosts import Hosts
from jaxwm.training import train as training
from jaxwm.training.learner import Learner
from tests import bucket, helpers


def own(value):
    """A list holds a value for each host."""
    return value[jax.process_index()] if isinstance(value, list) else value


def train(name, changes, folder, stop=None, store=None):
    """Returns each local device's copy of the final state, and the rows in this host's replay."""
    stopping = helpers.stopping_at(own(stop)) if own(stop) else contextlib.nullcontext()
    with (
        stopping,
        bucket.serving(store) if store else contextlib.nullcontext(),
        mock.patch("jaxwm.training.reporter.write_page"),
        mock.patch.object(training, "Loop", side_effect=training.Loop) as loop,
    ):
        jaxwm.train(jaxwm.load_config(name, own(changes)), own(folder))
    run = loop.call_args.args[0]
    leaves = jax.tree.leaves(run.learner.state)
    copies = [[np.asarray(x.addressable_data(i)) for x in leaves] for i in range(2)]
    return {"copies": copies, "rows": run.replay.written.tolist()}


def train_and_record(name, changes, folder):
    """Also returns every job's last call: its state, global batches, counters and result."""
    calls, compile_update = {}, Devices.compile_update

    def recording(devices, update, quick, name):
        program = compile_update(devices, update, quick, name)

        def call(state, batches, counters):
            before = jax.tree.map(np.array, state)
            result = jax.block_until_ready(program(state, batches, counters))
            whole = multihost_utils.process_allgather(batches, True)
            calls[name] = (before, whole, counters), jax.tree.map(np.array, result)
            return result

        return program if name.endswith("/totals") else call

    with mock.patch.object(Devices, "compile_update", recording):
        return train(name, changes, folder) | {"calls": calls}


def train_seeds(name, changes, seeds, folder):
    with mock.patch("jaxwm.training.reporter.write_page"):
        return jaxwm.train_seeds(jaxwm.load_config(name, changes), seeds, folder)


def fail(errors):
    with Hosts(jax.devices()).failing_together():
        raise own(errors)


def gather(values):
    return Hosts(jax.devices()).gather(own(values))


def count_exchanges(name, changes, folder):
    with mock.patch.object(Hosts, "_exchange", autospec=True, side_effect=Hosts._exchange) as spy:
        train(name, changes, folder)
    return spy.call_count


def fail_before_an_update(name, changes, folder):
    """Host 1 fails between an exchange and the compiled call that host 0 goes on to make."""
    if jax.process_index():
        mock.patch.object(Learner, "_queue", side_effect=jaxwm.UserError("a bad disk")).start()
    train(name, changes, folder)


def fail_behind_a_queued_call():
    """On an accelerator the call returns at once, so host 0 reaches the next exchange."""
    hosts = Hosts(jax.devices())
    with hosts.failing_together():
        if jax.process_index():
            raise jaxwm.UserError("a bad disk")
        with hosts.calling():
            pass


def fail_unheard():
    """Host 0, which holds the store, fails. Host 1 waits for ever in something uncounted."""
    hosts = Hosts(jax.devices())
    with mock.patch("jaxwm.parallel.hosts._FAILURE_SECONDS", 0.5), hosts.failing_together():
        if jax.process_index():
            threading.Event().wait()
        raise jaxwm.UserError("a bad disk")


def outlive(how):
    """Host 1 is killed or exits, while host 0 is busy with something other than an exchange."""
    Hosts(jax.devices()).meet()
    if jax.process_index():
        os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else sys.exit(0)
    with mock.patch.multiple("jaxwm.parallel.hosts", SILENT_SECONDS=1, _STUCK_SECONDS=1):
        time.sleep(30 if how == "killed" else 6)
    sys.exit(0)


def fail_within_a_call():
    """Both do, as when an agent cannot be traced, and host 0 takes longer."""
    hosts = Hosts(jax.devices())
    with hosts.failing_together(), hosts.calling():
        time.sleep(own([1.5, 0]))
        raise jaxwm.UserError("a bad shape")
