"""A bar appears only for long work that someone is watching. The clock is the test's own."""

import io
import itertools
import sys

import pytest
from support import load

import negbin as nb
from negbin import progress
from negbin.progress import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def drawn(monkeypatch):
    """Run some work while each look at the clock finds it later, and return what was drawn."""

    def run(work, seconds, screen=Terminal):
        monkeypatch.setattr(progress, "monotonic", itertools.count(0, seconds).__next__)
        monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
        monkeypatch.setattr(sys, "stderr", stream := screen())
        work()
        return stream.getvalue()

    return run


def count_to_ten():
    assert list(progress.tracked(range(10), "counting")) == list(range(10))


def test_a_bar_appears_after_two_seconds_with_the_steps_done_so_far(drawn):
    assert "4/10" in drawn(count_to_ten, 0.5).split("\r")[1]


def test_short_work_draws_nothing(drawn):
    assert drawn(count_to_ten, 0.1) == ""


def test_a_log_gets_no_bar(drawn):
    assert drawn(count_to_ten, 5, io.StringIO) == ""


def closed_stream():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("stream", [None, object(), closed_stream()])
def test_long_work_needs_nothing_of_the_error_stream(monkeypatch, stream):
    monkeypatch.setattr(progress, "monotonic", itertools.count(0, 5).__next__)
    monkeypatch.setattr(sys, "stderr", stream)
    count_to_ten()


def test_the_bar_is_erased_when_the_work_is_interrupted(drawn):
    def interrupted():
        with pytest.raises(KeyboardInterrupt), Progress("waiting", 3) as bar:  # noqa: PT012
            bar.advance()
            raise KeyboardInterrupt

    text = drawn(interrupted, 5)
    assert "waiting" in text
    assert not text.split("\r")[-2].strip()


@pytest.mark.parametrize(
    ("label", "call"),
    [
        ("profiles", lambda fit: fit.conf_int(method="profile")),
        ("anova", lambda fit: fit.anova()),
        ("drop1", lambda fit: fit.drop1("bootstrap", 9)),
        ("add1", lambda fit: fit.add1("Age + Lrn")),
        ("step", lambda fit: fit.step()),
        ("bootstrap", lambda fit: fit.with_cov("bootstrap", replicates=3)),
    ],
)
def test_each_kind_of_refitting_has_a_bar(drawn, label, call):
    fit = nb.fit("Days ~ Eth + Sex", load("quine"), link="sqrt")
    assert label in drawn(lambda: call(fit), 5)
