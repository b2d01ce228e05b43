"""One seeded data set, in memory and in awkward partitions."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest

from negbin.progress import Progress

dd = pytest.importorskip("dask.dataframe")


@pytest.fixture(scope="package")
def data():
    rng, n = np.random.default_rng(7), 900
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "z": np.sort(rng.uniform(1, 9, n)),
            "g": np.r_[rng.choice(["b", "C"], 300), rng.choice(["a", "b", "C"], n - 300)],
            "k": np.r_[rng.integers(2, 4, 300), rng.integers(0, 4, n - 300)],
            "firm": rng.integers(0, 40, n),
            "town": rng.choice([f"t{i}" for i in range(25)], n),
            "w": rng.choice([0, 0.5, 1, 2], n),
            "f": rng.integers(1, 4, n),
            "t": rng.uniform(0.5, 2, n),
        },
        index=pd.RangeIndex(100, 100 + n, name="id"),
    )
    mu = frame.t * np.exp(0.8 + 0.4 * frame.x + 0.05 * frame.z + 0.3 * (frame.g == "a"))
    counts = rng.negative_binomial(2, 2 / (2 + mu))
    frame = frame.assign(y=counts * (rng.random(n) > 0.2), positive=counts + 1)
    frame.loc[[105, 700, 701], "x"] = np.nan
    frame.loc[[110, 950], "g"] = None
    return frame


@pytest.fixture(scope="package")
def split():
    """Cut a frame so that the first partition is empty, and the second lacks some levels."""

    def split(frame):
        parts = [frame.iloc[a:b] for a, b in [(0, 0), (0, 300), (300, 301), (301, len(frame))]]
        return dd.from_map(lambda i: parts[i], range(4), meta=parts[0], enforce_metadata=False)

    return split


@pytest.fixture(scope="package")
def parts(data, split):
    return split(data)


@pytest.fixture(autouse=True)
def quick_scheduler(request):
    """Partitions this small run quicker without threads."""
    if "client" in request.fixturenames:
        yield
        return
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def bars(monkeypatch):
    """The finished progress bars, by their description."""
    finished = defaultdict(list)
    monkeypatch.setattr(Progress, "__exit__", lambda bar, *_: finished[bar.description].append(bar))
    return finished
