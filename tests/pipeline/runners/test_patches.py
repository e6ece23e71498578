"""Each patch beside the library's own behaviour. If the second half of a test fails, the patch can go."""

import sys
import threading
from contextlib import nullcontext

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import fn_runner, worker_handlers
from apache_beam.runners.worker import statecache
from apache_beam.transforms.environments import EmbeddedPythonGrpcEnvironment

from pipeline.runners import patches
from tests.support import ROOT


def test_beams_servers_ask_for_every_interface_and_get_loopback(monkeypatch):
    """The servers are stand-ins, so that nothing really listens on every interface."""

    class Server:
        def add_insecure_port(self, address):
            addresses.add(address)
            return 1

        def __getattr__(self, name):
            return lambda *_: None

    monkeypatch.setattr("grpc.server", lambda *_, **__: Server())
    for patch, expected in [(patches.grpc_on_loopback, "127.0.0.1:0"), (nullcontext, "[::]:0")]:
        addresses = set()
        with patch():
            worker_handlers.GrpcServer(None, None, None)
        assert addresses == {expected}


class CountAndResume(beam.DoFn, beam.RestrictionProvider):
    """Takes five bundles, as a source that defers its remainder does."""

    def initial_restriction(self, element):
        return beam.io.restriction_trackers.OffsetRange(0, 5)

    def create_tracker(self, restriction):
        return beam.io.restriction_trackers.OffsetRestrictionTracker(restriction)

    def restriction_size(self, element, restriction):
        return restriction.size()

    def process(self, element, tracker=beam.DoFn.RestrictionParam()):  # noqa: B008
        if tracker.try_claim(tracker.current_restriction().start):
            beam.metrics.Metrics.counter("test", "bundles").inc()
            tracker.defer_remainder()


def test_the_local_runner_holds_the_metrics_of_every_bundle_unless_they_are_dropped():
    def bundles_remembered():
        pipeline = beam.Pipeline(fn_runner.FnApiRunner())
        _ = pipeline | beam.Impulse() | beam.ParDo(CountAndResume())
        return sum(counter.committed for counter in pipeline.run().metrics().query()["counters"])

    with patches.metrics_dropped():
        assert bundles_remembered() == 0
    assert bundles_remembered() == 5


def test_beam_looks_at_every_module_to_weigh_a_value_unless_it_is_weighed_alone(monkeypatch):
    class Module:
        looks = 0

        @property
        def __dict__(self):
            Module.looks += 1
            return {}

    monkeypatch.setitem(sys.modules, "watched", Module())
    with patches.state_weighed_alone():
        weight = statecache.get_deep_size([bytes(1000)])
    assert Module.looks == 0
    assert statecache.get_deep_size([bytes(1000)]) == weight > 1000
    assert Module.looks > 0


def test_beam_times_a_bundle_from_a_thread_that_python_waits_for_unless_bundles_are_untimed():
    def count_threads(_):
        beam.metrics.Metrics.counter("test", "threads").inc(sum(not thread.daemon for thread in threading.enumerate()))

    def threads_in_a_bundle():
        pipeline = beam.Pipeline(fn_runner.FnApiRunner())
        _ = pipeline | beam.Impulse() | beam.Map(count_threads)
        (counter,) = pipeline.run().metrics().query()["counters"]
        return counter.committed

    before = sum(not thread.daemon for thread in threading.enumerate())
    with patches.bundles_untimed():
        assert threads_in_a_bundle() == before
    assert threads_in_a_bundle() == before + 1


def test_a_worker_prints_its_failure_unless_it_is_quieted(capsys, caplog):
    def printed():
        pipeline = beam.Pipeline(fn_runner.FnApiRunner(EmbeddedPythonGrpcEnvironment.default()))
        _ = pipeline | beam.Impulse() | beam.Map(lambda _: 1 / 0)
        with patches.grpc_on_loopback(), pytest.raises(RuntimeError, match="ZeroDivisionError"):
            pipeline.run()
        return capsys.readouterr().err

    with patches.quiet_workers():
        assert "ZeroDivisionError" not in printed()
    assert "ZeroDivisionError" in printed()


def test_no_module_of_the_product_imports_a_test_library():
    for package in ("earshot", "pipeline", "policy_state", "transforms"):
        assert not [file for file in (ROOT / package).rglob("*.py") if "unittest" in file.read_text()]
