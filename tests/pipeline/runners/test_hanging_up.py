import threading

import grpc

from pipeline.runners import base


def test_a_worker_that_hangs_up_after_its_job_is_quiet_but_a_strangers_thread_is_not(monkeypatch):
    reported, over = [], threading.Event()
    monkeypatch.setattr(threading, "excepthook", lambda failure: reported.append(failure.thread.name))

    def hang_up():
        over.wait()
        raise grpc.RpcError

    worker, stranger = (threading.Thread(target=hang_up, name=name) for name in ("worker", "stranger"))
    with base.intercepted():
        worker.start()
    stranger.start()
    over.set()
    worker.join()
    stranger.join()
    assert reported == ["stranger"]
