"""Start `earshot` commands as forks of a process that has already imported everything.

A live study is four processes, whose imports take longer than most tests' studies. A fork is still a process of its
own, with its own signals, environment and command line. But it does not read PYTHONPATH or find a package that was
installed since, and its parent is not whoever started it.
"""

import atexit
import functools
import gc
import importlib
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from types import SimpleNamespace

from pipeline.allocation import tune_allocation

IMPORTED = [
    "tests.pipeline.connectors.loopback.sitecustomize",
    "pipeline.cli",
    "pipeline.live.supervisor",
    "pipeline.live.graph",
    "pipeline.runners.flink",
    "pipeline.runners.local",
    "pipeline.runners.local_kafka",
    "apprise",
    "matplotlib.backends.backend_svg",
    "matplotlib.figure",
    "pandas",
    "pyarrow.dataset",
    "scipy.special",
    "websockets.sync.client",
]


class Fork:
    """As much of `subprocess.Popen` as the tests and `up` use, for a command that has `-m pipeline` in it."""

    def __init__(self, command, *, server=None, cwd=".", env=None, start_new_session=False, text=True, **streams):
        self.args, self.returncode, self.stdin, self._captured = list(map(str, command)), None, None, {}
        self._connection = Client(server or _server())
        self._connection.send((self.args, os.path.abspath(cwd), dict(env or os.environ), start_new_session))
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            with self._opened(name, streams.pop(name, None) or number) as file:
                send_handle(self._connection, file.fileno(), None)
        assert not streams
        self.pid = self._connection.recv()

    def _opened(self, name, stream):
        if stream == subprocess.PIPE and name == "stdin":
            theirs, ours = os.pipe()
            self.stdin = os.fdopen(ours, "wb")
            return os.fdopen(theirs)
        if stream == subprocess.PIPE:
            stream = self._captured[name] = tempfile.TemporaryFile("a+")  # noqa: SIM115
        return os.fdopen(os.dup(stream if isinstance(stream, int) else stream.fileno()))

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not self._connection.poll(timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._connection:
                self.returncode = self._connection.recv()
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        for file in self._captured.values():
            file.seek(0)
        return [self._captured[name].read() if name in self._captured else None for name in ("stdout", "stderr")]

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        for file in self._captured.values():
            file.close()


@functools.cache
def _server():
    """The address of this process's server, which ends with it."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    with socket.create_server(address := f"{folder.name}/forks", family=socket.AF_UNIX) as listener:
        command, root = [sys.executable, "-m", __name__, str(listener.fileno())], Path(__file__).parent.parent
        plain = os.environ | {"PYTHONPATH": ""}  # whatever the test that happens to come first has set
        server = subprocess.Popen(command, cwd=root, env=plain, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    atexit.register(server.communicate)
    return address


def _serve(listener):
    """Fork for each request until standard input ends. Returns only in a fork, with its connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none has to be waited for
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        connection = Connection(listener.accept()[0].detach())
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def _become_the_command(connection):
    """Take on the request's surroundings. Returns in a second fork, while the first stays to report its end."""
    from setproctitle import setproctitle

    command, cwd, environment, start_new_session = connection.recv()
    streams = [recv_handle(connection) for _ in range(3)]
    if pid := os.fork():
        with suppress(OSError):  # whoever asked may have been killed
            connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    if start_new_session:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    setproctitle(" ".join(command))  # first, as it finds its way by the environment
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir, sys.argv = None, command[command.index("pipeline") :]
    with connection:
        connection.send(os.getpid())


if __name__ == "__main__":
    tune_allocation()
    logging.disable(logging.WARNING)  # Beam warns when imported
    for module in IMPORTED:
        importlib.import_module(module)
    logging.disable(logging.NOTSET)
    logging.root.handlers.clear()

    from pipeline import cli
    from pipeline.live import supervisor

    listener = socket.socket(fileno=int(sys.argv[1]))
    forking = functools.partial(Fork, server=listener.getsockname())
    supervisor.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": forking})
    cli.build_app()
    gc.freeze()
    _become_the_command(_serve(listener))
    cli.main()
