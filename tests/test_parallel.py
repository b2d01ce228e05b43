"""Threads change no digit of a fit, and leave nothing behind."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hard import kinds
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import negbin as nb

DRAW = kinds.plain(np.random.default_rng(0), n=150_000, p=4)  # Several blocks.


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


@pytest.mark.parametrize("calls", [1, 2, 5, 9])
def test_ctrl_c_leaves_no_thread_running_and_no_blas_setting_changed(calls):
    countdown = iter(range(calls - 1, -1000, -1))

    class Interrupted(nb.families.NegativeBinomial):
        def row_terms(self, y, eta):
            if threading.current_thread() is not threading.main_thread() and next(countdown) == 0:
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
