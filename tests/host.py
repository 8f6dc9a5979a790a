"""One host of a test cluster: two simulated devices, and sockets on loopback only.

`python -m tests.host ARGUMENT...` is the `jaxwm` command. `cluster` instead keeps two processes
that run the functions sent to them.
"""

import contextlib
import functools
import pickle
import socket
import subprocess
import sys
from multiprocessing.connection import Connection

import jax
from jax._src.lib import _jax

from jaxwm.main import main
from jaxwm.parallel import hosts

SECONDS = 600


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextlib.contextmanager
def cluster():
    """Yields `call(function, *arguments)`, which returns each host's result or error.

    A host that exits instead gives its status.
    """
    address, connections, processes = free_address(), [], []
    with contextlib.ExitStack() as stack:
        for index in range(2):
            ours, theirs = socket.socketpair()
            code = f"from tests.host import serve; serve({address!r}, {index}, {theirs.fileno()})"
            with theirs:
                process = subprocess.Popen([sys.executable, "-c", code], pass_fds=[theirs.fileno()])
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
            connections.append(stack.enter_context(Connection(ours.detach())))

        def call(function, *arguments):
            for connection in connections:
                connection.send((function, arguments))
            assert all(connection.poll(SECONDS) for connection in connections), "a host hangs"
            return list(map(_outcome, connections, processes))

        yield call


def _outcome(connection, process):
    try:
        return connection.recv()
    except EOFError:
        return process.wait()


def serve(address, index, descriptor):
    prepare()
    hosts.join(address, 2, index)
    connection = Connection(descriptor)
    while True:
        function, arguments = pickle.loads(connection.recv_bytes())
        try:
            connection.send(function(*arguments))
        except Exception as error:
            connection.send(error)


def prepare():
    jax.config.update("jax_num_cpu_devices", 2)
    hosts.SILENT_SECONDS = 4
    hosts._AHEAD_SECONDS = 3
    # Gloo would listen wherever the machine's name points.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")


if __name__ == "__main__":
    prepare()
    sys.exit(main())
