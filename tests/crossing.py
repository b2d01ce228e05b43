"""Every kind of model, data on which to fit it, and every member of a fit as plain numbers."""

import dataclasses
import warnings
from collections.abc import Mapping
from functools import cache
from numbers import Number

import numpy as np
import pandas as pd

import negbin as nb


class Kind:
    """A model: its function, formula and keywords. ``{}`` stands where terms may be added."""

    def __init__(self, function, formula, **options):
        self.function, self.formula, self.options = function, formula, options

    def fit(self, data, terms="", **options):
        if self.function is nb.truncated:
            data = data[data["y"] != 0]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", nb.NegbinWarning)
            return self.function(self.formula.format(terms), data, **{**self.options, **options})


# One line adds a model to the crossing of conditions and methods, and to the tests of saving.
MODELS = {
    "nb2": Kind(nb.fit, "y ~ x + g{}"),
    "glm_nb": Kind(nb.glm_nb, "y ~ x * g{}"),
    "poisson": Kind(nb.fit, "y ~ x + I(x^2) + g{}", family="poisson"),
    "nb1": Kind(nb.glm_nb, "y ~ x + g{}", family="nb1"),
    "nbp": Kind(nb.fit, "y ~ x + g{}", family="nbp"),
    "fixed_theta": Kind(nb.fit, "y ~ x + g{}", theta=2.0),
    "sqrt_link": Kind(nb.fit, "y ~ x + g{}", link="sqrt"),
    "dispersion": Kind(nb.fit, "y ~ x + g{}", dispersion="~ z"),
    "weighted": Kind(nb.fit, "y ~ x + g{}", weights="w"),
    "clustered": Kind(nb.fit, "y ~ x + g{}", cluster="site"),
    "quasipoisson": Kind(nb.fit, "y ~ x + g{}", family="quasipoisson"),
    "survey": Kind(nb.fit, "y ~ x + g{}", weights="w", cluster="site", strata="I(site % 2)"),
    "hac": Kind(nb.fit, "y ~ x + g{}", cov_type="HAC", time="site", maxlags=2),
    "truncated": Kind(nb.truncated, "y ~ x + g{}"),
    "hurdle": Kind(nb.hurdle, "y ~ x + g{} | z"),
    "zeroinfl": Kind(nb.zeroinfl, "y ~ x + g{} | z"),
    "absorbed": Kind(nb.fit, "y ~ x + g{}", absorb="site"),
    "absorbed_clustered": Kind(nb.fit, "y ~ x + g{}", absorb="site + block", cluster="site"),
    "smooth": Kind(nb.fit, "y ~ x + g{} + s(u, bs='cr', k=4)", knots={"u": (-2, -0.5, 0.5, 2)}),
    "random_intercept": Kind(nb.fit, "y ~ x + g{} + (1 | site)"),
    "random_slopes": Kind(nb.fit, "y ~ x + g{} + (1 + x | site)", method="reml"),
    "crossed": Kind(nb.glm_nb, "y ~ x + g{} + (1 | site) + (1 | block)"),
    "random_hurdle": Kind(nb.hurdle, "y ~ x + g{} + (1 | site) | z + (1 | site)"),
}


@cache
def table(n=150):
    """Rows on which every model has a maximum inside its range."""
    rng = np.random.default_rng(11)
    data = pd.DataFrame({name: rng.uniform(-1.5, 1.5, n) for name in "xzu"})
    data = data.assign(g=rng.choice(list("abc"), n), site=np.arange(n) % 10)
    data = data.assign(o=rng.uniform(0, 0.5, n), f=rng.integers(1, 3, n), w=rng.uniform(1, 2, n))
    effects = np.linspace(-0.8, 0.8, 10)[data["site"]]
    mu = np.exp(1.6 + data["o"] + 0.4 * data["x"] + 0.4 * (data["g"] == "b") + effects)
    is_zero = rng.random(n) < 0.08 * np.exp(0.5 * data["z"])
    data["y"] = np.where(is_zero, 0, rng.negative_binomial(5, 5 / (5 + mu)))
    data["block"] = np.digitize(data["o"], [0.1, 0.25, 0.4])
    data["twin"] = 1.0 * (data["g"] == "b")
    return data.set_axis(pd.Index([f"row {number}" for number in range(n)]))


NEW = table().head(4)


@cache
def axes():
    from matplotlib.figure import Figure

    return Figure().add_subplot()


def plots(fit):
    ax = axes()
    fit.plot.rootogram(8, ax=ax)
    drawn = [line.get_ydata() for line in ax.lines]
    for artist in (*ax.lines, *ax.patches, *ax.collections):
        artist.remove()
    return drawn


def slope(fit):
    return next(name for name in fit.params.index if "x" in name)


# How to call a member, where reading it or calling it without arguments will not do.
CALLS = {
    "add1": lambda fit: fit.add1("u"),
    "anova": lambda fit: fit.anova()[["df", "statistic", "pvalue"]],
    "check": lambda fit: fit.check("u"),
    "delta_method": lambda fit: fit.delta_method(lambda b: np.exp(b[slope(fit)])),
    # A test depends on 1 / df, which is also all that a differenced information pins down.
    "df": lambda fit: 1 / fit.df,
    "emmeans": lambda fit: [(means := fit.emmeans("g")), means.pairs("none")],
    "empirical_bayes": lambda fit: fit.empirical_bayes(by="site"),
    "evaluate": lambda fit: fit.evaluate(table()[table()["y"] > 0], weights="w"),
    "f_test": lambda fit: fit.f_test(np.eye(len(fit.params))[:1]).pvalue,
    "get_distribution": lambda fit: fit.get_distribution(NEW).cdf(3),
    "get_margeff": lambda fit: [
        fit.get_margeff(variables="g"),
        fit.get_margeff("mean", variables="g"),
    ],
    "get_prediction": lambda fit: fit.get_prediction(NEW).summary_frame(obs=True),
    "margins": lambda fit: fit.margins("g"),
    "plot": plots,
    "predict": lambda fit: [fit.predict(NEW, which) for which in ("mean", "variance", "prob")],
    "random": lambda fit: [
        [each.sd for each in fit.random.values()],
        fit.get_prediction(NEW, groups="average").summary_frame(),
        fit.get_distribution(NEW.assign(site=99)).sf(9),
    ],
    "resid_quantile": lambda fit: fit.resid_quantile(seed=0),
    "simulate": lambda fit: fit.simulate(2, seed=0, newdata=NEW),
    # The check of k compares neighbouring rows, and the repeats of a row are its neighbours.
    "smooths": lambda fit: fit.smooths.drop(columns=["k_index", "k_pvalue"]),
    "step": lambda fit: fit.step({"lower": ".", "upper": ". ~ . + u"}, k=50).llf,
    "summary": lambda fit: bool(fit.summary().as_text()),
    "t_test": lambda fit: fit.t_test(f"{slope(fit)} = 0.5"),
    "tidy": lambda fit: fit.tidy().set_index("term"),
    "update": lambda fit: fit.update(". ~ . - g").llf,
    "wald_test": lambda fit: fit.wald_test(f"{slope(fit)} = 0"),
    "with_cov": lambda fit: [fit.with_cov(cluster="site").bse],
}
# These describe the call or the solver's path, and not the model.
_NOT_OF_THE_MODEL = {"aliased", "dropped", "family", "formula", "history", "save"}
MEMBERS = [n for n in dir(nb.Results) if not n.startswith("_") and n not in _NOT_OF_THE_MODEL]


def answers(fit, members=MEMBERS):
    """Return each member's numbers by their labels, or its error if it is refused."""
    found = {}
    for name in members:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", nb.NegbinWarning)
            try:
                value = CALLS[name](fit) if name in CALLS else getattr(fit, name)
                found[name] = dict(_numbers(value() if callable(value) else value, ()))
            except nb.NegbinError as error:
                found[name] = error
    return found


def _numbers(value, path):
    if isinstance(value, pd.Series) and value.dtype == float:
        yield from zip(
            [(*path, label) for label in value.index.tolist()], value.tolist(), strict=True
        )
        return
    if hasattr(value, "summary_frame"):
        value = value.summary_frame()
    elif dataclasses.is_dataclass(value):
        value = {name: held for name, held in vars(value).items() if not name.startswith("_")}
    if isinstance(value, Number | np.bool_):
        yield path, float(value)
    elif isinstance(value, pd.Series | pd.DataFrame | Mapping):
        for label, held in value.items():
            yield from _numbers(held, (*path, label))
    elif isinstance(value, list | tuple | np.ndarray):
        yield from _numbers(dict(enumerate(value)), path)
    elif hasattr(value, "tidy"):
        yield from _numbers(value.tidy(), path)


def disagreements(found, expected, tolerance):
    """Yield a sentence for each member that lacks an expected number, or has another."""
    for name, wanted in expected.items():
        got = found[name]
        if isinstance(got, Exception) or isinstance(wanted, Exception):
            if type(got) is not type(wanted):
                yield f"{name}: {str(got)[:150]} against {str(wanted)[:150]}"
            continue
        pairs = np.array([(got.get(label, -12345.0), number) for label, number in wanted.items()])
        is_same = np.isclose(*pairs.reshape(-1, 2).T, tolerance, tolerance, equal_nan=True)
        if not is_same.all():
            at = int(is_same.argmin())
            yield f"{name}{list(wanted)[at]}: {pairs[at, 0]} against {pairs[at, 1]}"
