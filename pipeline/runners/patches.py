"""Every place where Earshot changes a library's behaviour from outside, because the library has no setting for it.

Each patch holds only within its block. tests/pipeline/runners/test_patches.py runs the library with and without each
one, so it fails both when a patch stops working and when it is no longer needed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import grpc
from apache_beam.runners.portability.fn_api_runner import fn_runner
from apache_beam.runners.worker import sdk_worker, statecache, statesampler

from pipeline.broker.jvm import LOOPBACK


def grpc_on_loopback() -> AbstractContextManager[None]:
    """Make gRPC servers reachable from this machine alone. Beam's listen on every interface and take no login."""
    new_server = grpc.server

    def new_local_server(*arguments: Any, **options: Any) -> Any:
        server = new_server(*arguments, **options)
        add_port = server.add_insecure_port
        server.add_insecure_port = lambda address: add_port(address.replace("[::]", LOOPBACK))
        return server

    return _replaced(grpc, "server", new_local_server)


def metrics_dropped() -> AbstractContextManager[None]:
    """Keep an endless job's memory flat. Beam's local runner holds every bundle's metrics until the job ends."""
    return _replaced(fn_runner, "consolidate_monitoring_infos", lambda _: [])


def state_weighed_alone() -> AbstractContextManager[None]:
    """Make writing state cheap. To weigh a value for its cache, Beam first lists the globals of every loaded module."""
    weigh = partial(statecache.objsize.get_deep_size, exclude_modules_globals=False)
    return _replaced(statecache, "objsize", SimpleNamespace(get_deep_size=weigh))


def bundles_untimed() -> AbstractContextManager[None]:
    """Let Ctrl-C end the process. Beam times each bundle from a new thread, which Python waits for at exit.

    An interrupt that comes as the thread starts leaves it running for ever. Earshot reads none of the times.
    """

    class Untimed(statesampler.StateSampler):
        def start(self) -> None:
            statesampler.set_current_tracker(self)  # through which counters find their step

        def stop_if_still_running(self) -> None:
            statesampler.set_current_tracker(None)

    return _replaced(statesampler, "StateSampler", Untimed)


def quiet_workers() -> AbstractContextManager[None]:
    """Keep a failed bundle's traceback off the terminal. Beam's worker prints it, where no log filter can reach."""
    return _replaced(sdk_worker, "print", lambda *_, **__: None)


@contextmanager
def _replaced(module: ModuleType, name: str, value: object) -> Iterator[None]:
    names = vars(module)
    before = names.get(name)  # None where the module uses a builtin of that name
    names[name] = value
    try:
        yield
    finally:
        if before is None:
            del names[name]
        else:
            names[name] = before
