"""Threads change no digit of a fit, and leave nothing behind."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hard import kinds
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import negbin as nb
from negbin import parallel

DRAW = kinds.plain(np.random.default_rng(0), n=220_000, p=4)  # Several blocks.


def fit(**options):
    result = nb.Model(DRAW.y, DRAW.X, **options).fit()
    return [*result.params, *result.bse, result.theta, result.llf]


def state():
    return set(threading.enumerate()), [library["num_threads"] for library in threadpool_info()]


def test_the_number_of_threads_changes_no_digit():
    answers = []
    for threads in (1, 2, 5):
        with threadpool_limits(threads, user_api="blas"):
            answers.append(fit())
    assert_array_equal(answers, [answers[0]] * 3)


def test_fits_in_several_threads_get_the_lone_answer_and_restore_blas():
    alone, before = fit(), state()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: fit(), range(8)))
    assert_array_equal(answers, [alone] * 8)
    assert state() == before


def test_the_first_fits_of_a_process_may_start_together():
    def hold(seconds):
        together.wait()
        with parallel.single_threaded_blas():
            time.sleep(seconds)
            return parallel._blas_libraries()

    together, before = threading.Barrier(8, timeout=10), state()
    for _ in range(3):
        parallel._blas_libraries.cache_clear()
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(hold, np.linspace(0, 0.05, 8)))
        assert parallel._blas_libraries.cache_info().misses == 1
        assert all(libraries is found[0] for libraries in found)
        assert state() == before


@pytest.mark.parametrize("calls", [1, 2, 5, 9])
def test_ctrl_c_leaves_no_thread_running_and_no_blas_setting_changed(calls):
    countdown = iter(range(calls - 1, -1000, -1))

    class Interrupted(nb.families.NegativeBinomial):
        def row_terms(self, y, eta):
            # Calls on every thread count, as the scheduler decides which thread takes a block.
            if next(countdown) == 0:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return super().row_terms(y, eta)

    # A shell ignores Ctrl-C on behalf of its background jobs.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with threadpool_limits(3, user_api="blas"):
            before = state()
            with pytest.raises(KeyboardInterrupt):
                fit(family=Interrupted())
            assert state() == before
    finally:
        signal.signal(signal.SIGINT, handler)


def blas_threads():
    return {blas["num_threads"] for blas in threadpool_info() if blas["user_api"] == "blas"}


def overlap(observe):
    """Hold the limit in two threads, the first of which ends first, and observe each step."""

    def holding():
        with parallel.single_threaded_blas():
            yield observe()
            yield observe()
        yield observe()

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as two:
        first, second = (one, holding()), (two, holding())
        order = [first, second, first, first, second, second]
        return [pool.submit(next, steps).result() for pool, steps in order]


def test_the_last_of_two_overlapping_fits_lifts_the_limit():
    # Not a `with` block, under which no other thread could set a limit.
    limits = threadpool_limits(3, user_api="blas")
    try:
        with threadpool_limits(3, user_api="blas"):
            pass
        assert overlap(blas_threads) == [{1}] * 5 + [{3}]
    finally:
        with limits:
            pass


def test_the_users_limit_works_after_a_fit_in_a_thread_that_lives_on():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fit).result()
        with threadpool_limits(3, user_api="blas"):
            assert blas_threads() == {3}


class PerThreadBlas(threading.local):
    """Like MKL, whose limit holds for the thread that sets it."""

    num_threads = 4

    def get_num_threads(self):
        return self.num_threads

    def set_num_threads(self, threads):
        self.num_threads = threads


def test_a_limit_that_holds_for_one_thread_is_set_and_lifted_in_each(monkeypatch):
    blas = PerThreadBlas()
    libraries = [parallel._Blas(blas)]
    monkeypatch.setattr(parallel, "_blas_libraries", lambda: libraries)
    assert overlap(blas.get_num_threads) == [1, 1, 1, 4, 1, 4]

    together = threading.Barrier(4, timeout=10)

    def observe(_):
        together.wait()
        return [blas.num_threads]

    assert parallel.fold(observe, range(4), list.__add__) == [1] * 4
    assert blas.num_threads == 4


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"])
def test_without_a_blas_to_ask_the_environment_sets_the_threads(monkeypatch, variable):
    monkeypatch.setattr(parallel, "_blas_libraries", list)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "environ", {variable: "3"})
    with parallel.single_threaded_blas() as threads:
        assert threads == 3


def test_a_slow_cached_property_blocks_no_other_instance():
    together = threading.Barrier(2, timeout=10)

    class Slow:
        @parallel.cached_property
        def place(self):
            return together.wait()

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda slow: slow.place + slow.place, [Slow(), Slow()])) == {0, 2}
