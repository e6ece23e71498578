"""Flink's and Dataflow's workers run each bundle on any of their threads, and all must round as a replay does."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from threadpoolctl import ThreadpoolController

from policy_state.arrays import one_thread


class User:
    """Of this module, so that the libraries are looked up here and not taken from an earlier test."""


@pytest.fixture
def blas():
    """On two threads. They are set from a thread that then ends, because a living one would keep control of them."""
    libraries = ThreadpoolController().select(user_api="blas")
    with ThreadPoolExecutor(1) as pool:
        limit = pool.submit(libraries.limit, limits=2).result()
    yield libraries
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limit.restore_original_limits).result()


def threads_of(blas):
    return {library["num_threads"] for library in blas.info()}


@pytest.mark.parametrize("overlapping", [False, True])
def test_the_limit_holds_for_a_second_thread_and_is_lifted_afterwards(blas, overlapping):
    user, entered, left = User(), Event(), Event()

    def second():
        with one_thread(user):
            entered.set()
            left.wait()
            return threads_of(blas)

    with ThreadPoolExecutor(1) as pool:
        with one_thread(user), one_thread(user):
            first = threads_of(blas)
            if overlapping:
                seen = pool.submit(second)
                entered.wait(0.2)
        left.set()
        seen = seen if overlapping else pool.submit(second)
        assert first == seen.result() == {1}
    assert threads_of(blas) == {2}
